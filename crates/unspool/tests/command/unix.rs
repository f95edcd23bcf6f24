//! Pipes, signals and limits on memory, which need a Unix shell.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use tempfile::TempDir;
use unspool::arrays;

use crate::files::RUN;
use crate::{unspool, workplace};

/// A shell line in which `unspool` is the command.
fn shell(folder: &TempDir, line: &str) -> std::process::Output {
    Command::new("sh")
        .args([
            "-c",
            &line.replace("unspool", "\"$0\""),
            env!("CARGO_BIN_EXE_unspool"),
        ])
        .current_dir(folder)
        .output()
        .unwrap()
}

#[test]
fn arrays_come_and_go_through_pipes() {
    let folder = workplace();
    unspool(&folder, &[], &format!("{RUN} --output direct.npz"), 0);
    let line = "cat data/batch.npz | unspool run data/lstm.safetensors --device cpu \
        --input /dev/stdin --output /dev/stdout | cat > piped.npz";
    shell(&folder, line);
    let read = |name| arrays::read_npz(folder.path().join(name)).unwrap();
    assert_eq!(read("piped.npz"), read("direct.npz"));
}

#[test]
fn an_interrupted_command_leaves_no_temporary_file() {
    for (name, number) in [("INT", 2), ("TERM", 15)] {
        let folder = tempfile::tempdir().unwrap();
        // The data is written first. The command then waits for a reader of this pipe.
        assert!(shell(&folder, "mkfifo m.onnx").status.success());
        let mut command = Command::new(env!("CARGO_BIN_EXE_unspool"))
            .arg("export")
            .arg(crate::checkout().join("tests/data/lstm.safetensors"))
            .args(["--weights", "external-data", "--output", "m.onnx"])
            .current_dir(&folder)
            .spawn()
            .unwrap();
        let entries = || folder.path().read_dir().unwrap().flatten();
        while !entries().any(|entry| entry.metadata().is_ok_and(|file| file.len() > 0)) {
            assert_eq!(command.try_wait().unwrap(), None);
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        shell(&folder, &format!("kill -{name} {}", command.id()));
        assert_eq!(command.wait().unwrap().signal(), Some(number));
        assert_eq!(
            Vec::from_iter(entries().map(|entry| entry.file_name())),
            ["m.onnx"]
        );
    }
}

/// An array of zeros that takes no room on disk, with `bytes` after its header.
#[cfg(target_os = "linux")]
fn sparse_array(path: &std::path::Path, kind: &str, shape: &str, bytes: u64) {
    let header = format!("{{'descr': '{kind}', 'fortran_order': False, 'shape': ({shape}), }}");
    let header = format!("{header:117}\n");
    std::fs::write(
        path,
        [b"\x93NUMPY\x01\x00\x76\x00", header.as_bytes()].concat(),
    )
    .unwrap();
    let file = std::fs::File::options().write(true).open(path).unwrap();
    file.set_len(128 + bytes).unwrap();
}

/// Only Linux counts all of a process's allocations against `ulimit -d`.
#[test]
#[cfg(target_os = "linux")]
fn large_files_in_little_memory_are_errors_that_say_why() {
    let folder = workplace();
    let error_of = |arguments: &str| {
        let line =
            format!("ulimit -d 500000; unspool run {arguments} --device cpu --output out.npz");
        let done = shell(&folder, &line);
        let err = String::from_utf8(done.stderr).unwrap();
        assert_eq!(done.status.code(), Some(1), "{err}");
        err
    };
    let cases = [
        ("<f4", "2, 1000000000", 8_000_000_000, "too large"),
        // An int8 element takes eight bytes in memory.
        ("|i1", "1000000000,", 1_000_000_000, "too large"),
        ("<c8", "200000000,", 1_600_000_000, "'<c8'"),
        ("<f4", "500000000,", 1_000_000_000, "cut short"),
        ("<f4", "500000000,", 2_000_000_000, "out of memory"),
    ];
    for (kind, shape, bytes, reason) in cases {
        sparse_array(&folder.path().join("x.npy"), kind, shape, bytes);
        let err = error_of("data/lstm.safetensors --input input=x.npy");
        assert!(err.contains("x.npy") && err.contains(reason), "{err}");
    }
    assert!(error_of("x.npy").contains("out of memory"));
}
