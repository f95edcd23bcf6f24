//! The command never harms a user's files, nor runs any.

use std::collections::BTreeMap;
use std::fs;
#[cfg(unix)]
use std::os::unix::fs::symlink as link;
// Windows allows symbolic links only to some users.
#[cfg(not(unix))]
use std::fs::hard_link as link;
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use unspool::arrays;

use crate::{unspool, workplace};

pub const RUN: &str = "run data/lstm.safetensors --device cpu --input data/batch.npz";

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
    link(at("data/lstm.safetensors"), at("soft")).unwrap();
    link(at("data/lstm.safetensors"), at("soft.onnx.data")).unwrap();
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
    let mut permissions = kept.metadata().unwrap().permissions();
    permissions.set_readonly(true);
    fs::set_permissions(&kept, permissions).unwrap();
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
    let separator = if cfg!(windows) { ";" } else { ":" };
    for path in [wheels.clone(), ["", ".", &wheels].join(separator)] {
        let line = "check data/lstm.safetensors --input data/batch.npz";
        let (out, _) = unspool(&folder, &[("PYTHONPATH", &path)], line, 0);
        assert!(out.contains("ONNX Runtime"), "{out}");
        assert!(!folder.path().join("ran").exists());
    }
}
