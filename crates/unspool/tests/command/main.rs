//! The `unspool` command, as a user runs it.

#![cfg(feature = "cli")]

mod files;
mod released;
#[cfg(unix)]
mod unix;
mod warnings;

use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;
use unspool::{DType, ErrorKind, Model, Tensor, arrays};
use unspool_ir::internal::FileBytes;

fn checkout() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// A folder to work in, with a copy of the fixtures in `data`.
fn workplace() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    std::fs::create_dir(folder.path().join("data")).unwrap();
    for file in checkout()
        .join("tests/data")
        .read_dir()
        .unwrap()
        .map(Result::unwrap)
        .filter(|entry| entry.path().is_file())
    {
        std::fs::copy(
            file.path(),
            folder.path().join("data").join(file.file_name()),
        )
        .unwrap();
    }
    folder
}

/// Runs a command line, which must exit with `code`. Gives its stdout and stderr.
#[track_caller]
fn unspool(
    folder: &TempDir,
    environment: &[(&str, &str)],
    line: &str,
    code: i32,
) -> (String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_unspool"));
    let done = command
        .args(line.split(' '))
        .envs(environment.iter().copied())
        .current_dir(folder)
        .output()
        .unwrap();
    let [out, err] = [done.stdout, done.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(done.status.code(), Some(code), "unspool {line}\n{out}{err}");
    (out, err)
}

#[test]
fn every_command_in_the_docs_works() {
    let pages = checkout()
        .join("docs")
        .read_dir()
        .unwrap()
        .map(|page| page.unwrap().path())
        .chain([checkout().join("README.md")]);
    let mut count = 0;
    for page in pages.filter(|page| page.extension().is_some_and(|extension| extension == "md")) {
        let (folder, text) = (workplace(), std::fs::read_to_string(page).unwrap());
        for line in text
            .lines()
            .filter_map(|line| line.strip_prefix("unspool "))
        {
            unspool(&folder, &[], line, 0);
            count += 1;
        }
    }
    assert!(count >= 10);
}

#[test]
fn the_demo_compares_the_devices_and_keeps_its_export_if_asked() {
    let folder = workplace();
    let (out, _) = unspool(&folder, &[], "demo --output demo.onnx", 0);
    assert!(
        out.contains("between GPU and CPU") && out.contains(" ms"),
        "{out}"
    );
    let (out, _) = unspool(&folder, &[], "inspect demo.onnx --graph --dot demo.dot", 0);
    assert!(
        [
            "input:1=batch",
            "LSTM: 1",
            "lengths: int64[batch]",
            "= LSTM<Both>("
        ]
        .iter()
        .all(|part| out.contains(part)),
        "{out}"
    );
    assert!(
        std::fs::read_to_string(folder.path().join("demo.dot"))
            .unwrap()
            .starts_with("digraph")
    );
}

#[test]
fn without_an_adapter_the_cpu_path_works_and_the_gpu_is_an_error() {
    let (folder, none) = (workplace(), &[("WGPU_ADAPTER_NAME", "no such adapter")]);
    let run = "run data/lstm.safetensors --input data/batch.npz --output out.npz";
    assert!(unspool(&folder, none, run, 0).1.contains("device: CPU"));
    assert!(
        unspool(&folder, none, &format!("{run} --device gpu"), 1)
            .1
            .contains("no GPU adapter")
    );
    assert!(
        unspool(&folder, none, "demo", 0)
            .0
            .contains("no GPU adapter")
    );
    assert_eq!(
        arrays::read_npz(folder.path().join("out.npz")).unwrap()["h_n"].shape(),
        [1, 3, 8]
    );
}

#[test]
fn errors_exit_with_1_and_wrong_usage_with_2() {
    let folder = workplace();
    std::fs::write(folder.path().join("out.npz"), "earlier").unwrap();
    let (_, err) = unspool(
        &folder,
        &[],
        "run data/lstm.safetensors --input input=data/fortran.npy --input lenghts=data/fortran.npy --output out.npz",
        1,
    );
    assert!(err.contains("error: there is no input 'lenghts'"), "{err}");
    assert_eq!(
        std::fs::read_to_string(folder.path().join("out.npz")).unwrap(),
        "earlier"
    );
    unspool(
        &folder,
        &[],
        "export data/lstm.safetensors --dynamic-axis input --output out.onnx",
        2,
    );
    unspool(&folder, &[], "bench data/lstm.safetensors --runs 0", 2);
    assert!(
        unspool(
            &folder,
            &[],
            "export data/lstm.safetensors --dynamic-axis a:0:0 --print",
            0
        )
        .1
        .contains("warning: dynamic axes are given for 'a:0'")
    );
}

#[test]
fn bench_reports_its_counters_as_json() {
    let (out, _) = unspool(
        &workplace(),
        &[],
        "bench data/lstm.safetensors --device gpu --runs 2 --dim time=3 --json --profile --tune",
        0,
    );
    let report: serde_json::Value = serde_json::from_str(&out).unwrap();
    assert_eq!(
        [
            &report["dispatches"],
            &report["submits"],
            &report["readbacks"]
        ],
        [2, 1, 1]
    );
    assert!(
        ["median_ms", "min_ms", "peak_bytes"]
            .iter()
            .all(|key| report[key].as_f64() > Some(0.0)),
        "{out}"
    );
    assert!(
        report["kernels"][1].is_object() && report["tunings"][3].is_object(),
        "{out}"
    );
}

/// A float32 tensor of rank 3 as an ONNX `TensorProto`: its sizes, its type, and its raw data.
fn proto(tensor: &Tensor) -> Vec<u8> {
    let sizes = tensor.shape().iter().flat_map(|&size| [8, size as u8]);
    sizes
        .chain([16, 1, 74, 4 * tensor.len() as u8])
        .chain(tensor.to_file_bytes())
        .collect()
}

#[test]
fn check_reads_a_test_folder_and_fails_past_the_tolerance() {
    let folder = workplace();
    let (set, x) = (
        folder.path().join("case/test_data_set_0"),
        Tensor::new([1, 1, 4], vec![0.5_f32; 4]).unwrap(),
    );
    std::fs::create_dir_all(&set).unwrap();
    arrays::write_npz(folder.path().join("x.npz"), [("input", &x)]).unwrap();
    unspool(
        &folder,
        &[],
        "export data/lstm.safetensors --no-lengths --output case/model.onnx",
        0,
    );
    unspool(
        &folder,
        &[],
        "run case/model.onnx --input x.npz --output y.npz",
        0,
    );
    let expected = arrays::read_npz(folder.path().join("y.npz")).unwrap();
    std::fs::write(set.join("input_0.pb"), proto(&x)).unwrap();
    std::fs::write(set.join("output_0.pb"), proto(&expected["output"])).unwrap();
    assert!(
        unspool(&folder, &[], "check case", 0)
            .0
            .contains("expected / GPU   expected / ONNX Runtime   expected / CPU")
    );
    std::fs::write(set.join("output_0.pb"), proto(&expected["c_n"])).unwrap();
    assert!(unspool(&folder, &[], "check case", 1).0.contains("FAILED"));
    let (_, err) = unspool(&folder, &[("PATH", "")], "check case/model.onnx", 0);
    assert!(
        std::env::var_os("ORT_DYLIB_PATH").is_some()
            || err.contains("column is missing") && err.contains("pip install onnxruntime"),
        "{err}"
    );
}

#[test]
fn made_up_inputs_past_the_limit_are_refused_with_its_kind() {
    let model = Model::build(|g| {
        g.output(
            "y",
            g.input("x", DType::F32, ["n", "n", "n", "n", "n", "n", "n"])
                .relu(),
        )
    });
    let error = unspool::for_bindings::check(&model.unwrap(), None, None).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Limit, "{error}");
}

#[test]
fn inspect_prints_the_schedule_and_the_kernels() {
    let folder = workplace();
    let inspect = |flags: &str, code| {
        unspool(
            &folder,
            &[],
            &format!("inspect data/lstm.safetensors {flags}"),
            code,
        )
    };
    for device in ["cpu", "gpu"] {
        let (out, _) = inspect(&format!("--schedule --device {device}"), 0);
        assert!(
            out.contains(": kernel ") && out.contains("= LSTM") && out.contains(": return "),
            "{out}"
        );
    }
    let (out, _) = inspect("--kernels --device gpu", 0);
    for part in [
        "==== step, ",
        "==== persistent, 8 units",
        "@compute",
        "fn tanh_float(",
    ] {
        assert!(out.contains(part), "{part}");
    }
    assert!(
        inspect("--kernels --device cpu", 1)
            .1
            .contains("--device gpu")
    );
}

#[test]
fn map_gives_each_example_of_a_file_what_run_gives_it() {
    let folder = workplace();
    unspool(
        &folder,
        &[],
        "export data/lstm.safetensors --no-lengths --dim batch=1 --output one.onnx",
        0,
    );
    let examples = arrays::read_npz(folder.path().join("data/examples.npz")).unwrap();
    let with_batch = |x: &Tensor| x.reshape([x.shape()[0], 1, 4]).unwrap();
    let [long, short] = ["arr_0", "arr_1"].map(|name| with_batch(&examples[name]));
    let write = |name, arrays: &[(&str, &Tensor)]| {
        arrays::write_npz(folder.path().join(name), arrays.iter().copied()).unwrap()
    };
    write("all.npz", &[("long", &long), ("short/input", &short)]);
    write("short.npz", &[("input", &short)]);
    unspool(
        &folder,
        &[],
        "map one.onnx --input all.npz --output mapped.npz --device cpu --memory-budget 1000000",
        0,
    );
    unspool(
        &folder,
        &[],
        "run one.onnx --input short.npz --output alone.npz --device cpu",
        0,
    );
    let [mapped, alone] =
        ["mapped.npz", "alone.npz"].map(|name| arrays::read_npz(folder.path().join(name)).unwrap());
    assert_eq!(mapped["long/output"].shape(), [5, 1, 8]);
    for (name, expected) in alone.iter() {
        let pairs = mapped[&format!("short/{name}")]
            .to_vec::<f32>()
            .into_iter()
            .zip(expected.to_vec::<f32>());
        assert!(
            pairs
                .into_iter()
                .all(|(got, want)| (got - want).abs() <= 1e-4 * want.abs()),
            "{name}"
        );
    }

    let (_, error) = unspool(
        &folder,
        &[],
        "map one.onnx --input short.npz --output mapped.npz",
        1,
    );
    assert!(error.contains("found no example"), "{error}");
    let (_, error) = unspool(
        &folder,
        &[],
        "map one.onnx --input data/examples.npz --output mapped.npz --device cpu",
        1,
    );
    assert!(
        error.contains("example 0: expected input 'input' to have the shape [time, 1, 4]"),
        "{error}"
    );
}
