//! The command never harms a user's files, nor runs any.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;
use unspool::arrays;

use crate::{unspool, workplace};

const RUN: &str = "run data/lstm.safetensors --device cpu --input data/batch.npz";

fn contents(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut files = BTreeMap::new();
    for entry in folder.read_dir().unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            files.extend(contents(&path));
        } else {
            files.insert(path.clone(), fs::read(path).unwrap());
        }
    }
    files
}

/// Checks that each line fails with `reason` before it opens a device, and changes no file.
#[track_caller]
fn check_refused(folder: &TempDir, reason: &str, lines: &[&str]) {
    let before = contents(folder.path());
    for line in lines {
        let (_, err) = unspool(folder, &[], line, 1);
        assert!(
            err.starts_with("error: cannot write") && err.contains(reason),
            "{line}\n{err}"
        );
        assert!(contents(folder.path()) == before, "{line}");
    }
}

#[test]
fn an_input_is_not_an_output_under_any_name() {
    let folder = workplace();
    let at = |name: &str| folder.path().join(name);
    unspool(
        &folder,
        &[],
        "export data/lstm.safetensors --weights external-data --output m.onnx",
        0,
    );
    symlink("data/lstm.safetensors", at("soft")).unwrap();
    symlink("data/lstm.safetensors", at("soft.onnx.data")).unwrap();
    fs::hard_link(at("data/lstm.safetensors"), at("hard")).unwrap();
    fs::copy(at("m.onnx"), at("copy.onnx")).unwrap();
    let lines = [
        "export data/lstm.safetensors --output data/lstm.safetensors",
        "export data/lstm.safetensors --output ./data/../data/lstm.safetensors",
        "export data/lstm.safetensors --output soft",
        "export data/lstm.safetensors --output hard",
        "export data/lstm.safetensors --output soft.onnx --weights external-data",
        "export m.onnx --output m.onnx.data",
        "export m.onnx --output m.onnx --weights inputs",
        "export copy.onnx --output m.onnx --weights external-data",
        "batch data/lstm.safetensors --output soft",
        "batch m.onnx --output m.onnx",
        "inspect m.onnx --dot m.onnx",
        "run m.onnx --input data/batch.npz --output m.onnx",
        "run m.onnx --input data/batch.npz --output m.onnx.data",
        "run m.onnx --input data/batch.npz --output data/batch.npz",
        "run m.onnx --input input=data/fortran.npy --output data/fortran.npy",
    ];
    check_refused(&folder, "it is the input", &lines);
}

#[test]
fn an_onnx_file_may_be_replaced_by_its_own_export() {
    let folder = workplace();
    let results = |line: &str| {
        unspool(&folder, &[], &format!("{line} --output out.npz"), 0);
        arrays::read_npz(folder.path().join("out.npz")).unwrap()
    };
    let expected = results(RUN);
    for line in [
        "export data/lstm.safetensors --weights external-data --output m.onnx",
        "export m.onnx --weights external-data --output m.onnx",
        "export m.onnx --output ./m.onnx",
    ] {
        unspool(&folder, &[], line, 0);
    }
    assert_eq!(
        results("run m.onnx --device cpu --input data/batch.npz"),
        expected
    );
}

#[test]
fn an_output_that_cannot_be_written_is_refused_before_the_work() {
    let folder = workplace();
    let kept = folder.path().join("kept");
    fs::write(&kept, "earlier").unwrap();
    fs::set_permissions(&kept, fs::Permissions::from_mode(0o444)).unwrap();
    let run = |output: &str| format!("{RUN} --output {output}");
    check_refused(
        &folder,
        "read-only",
        &[
            &run("kept"),
            "demo --output kept",
            "export absent.onnx --output kept",
        ],
    );
    check_refused(&folder, "folder", &[&run("data"), &run("new/")]);
    check_refused(&folder, "absent/out.npz", &[&run("absent/out.npz")]);
    let error = arrays::write_npz(&kept, []).unwrap_err();
    assert!(error.to_string().contains("read-only"), "{error}");
}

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
fn sparse_array(path: &Path, kind: &str, shape: &str, bytes: u64) {
    let header = format!("{{'descr': '{kind}', 'fortran_order': False, 'shape': ({shape}), }}");
    let header = format!("{header:117}\n");
    fs::write(
        path,
        [b"\x93NUMPY\x01\x00\x76\x00", header.as_bytes()].concat(),
    )
    .unwrap();
    let file = fs::File::options().write(true).open(path).unwrap();
    file.set_len(128 + bytes).unwrap();
}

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

#[test]
fn check_runs_no_python_from_the_current_folder() {
    let folder = workplace();
    fs::create_dir(folder.path().join("onnxruntime")).unwrap();
    for name in [
        "pathlib.py",
        "linecache.py",
        "sitecustomize.py",
        "onnxruntime/__init__.py",
    ] {
        fs::write(folder.path().join(name), "open('ran', 'w')").unwrap();
    }
    let wheels = std::env::var("PYTHONPATH").unwrap_or_default();
    for path in [wheels.clone(), format!(":.:{wheels}")] {
        let line = "check data/lstm.safetensors --input data/batch.npz";
        let (out, _) = unspool(&folder, &[("PYTHONPATH", &path)], line, 0);
        assert!(out.contains("ONNX Runtime"), "{out}");
        assert!(!folder.path().join("ran").exists());
    }
}
