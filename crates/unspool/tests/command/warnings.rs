//! What the command warns about.

use unspool::{DType, ExportOptions, Model, Tensor, Var, arrays};

use crate::{unspool, workplace};

#[test]
fn a_float64_input_on_the_gpu_is_warned_about_whatever_is_made_of_it() {
    let folder = workplace();
    let x = Tensor::from([1.0, 1.0 + 1e-12]);
    arrays::write_npz(folder.path().join("x.npz"), [("x", &x)]).unwrap();
    let warns = |dtype, function: fn(Var) -> Var, device: &str| {
        let model = Model::build(|g| g.output("y", function(g.input("x", dtype, ["n"])))).unwrap();
        model
            .export(folder.path().join("m.onnx"), &ExportOptions::new())
            .unwrap();
        let line = format!("run m.onnx --input x.npz --output y.npz --device {device}");
        let (_, err) = unspool(&folder, &[], &line, 0);
        err.contains("warning") && err.contains("float64")
    };
    assert!(warns(DType::F64, |x| x.gt(1.0), "gpu"));
    assert!(warns(DType::F64, |x| x.argmax(0), "gpu"));
    assert!(warns(DType::F64, |x| x.cast(DType::I64), "gpu"));
    assert!(!warns(DType::F64, |x| x.gt(1.0), "cpu"));
    assert!(!warns(DType::F32, |x| x.gt(1.0), "gpu"));

    // An input that is only passed on keeps its digits, or else is warned about.
    let warned = warns(DType::F64, |x| x, "gpu");
    assert!(warned || arrays::read_npz(folder.path().join("y.npz")).unwrap()["y"] == x);
}

#[test]
fn writing_one_module_of_a_state_dict_names_the_others() {
    for command in ["export", "batch"] {
        let line = format!("{command} data/modules.safetensors --prefix gru --output m.onnx");
        let (_, err) = unspool(&workplace(), &[], &line, 0);
        assert_eq!(err.matches("'embedding.weight'").count(), 1, "{err}");
        assert!(
            err.contains("'linear.bias'") && !err.contains("'gru."),
            "{err}"
        );
    }
}

#[test]
fn a_saved_tuning_is_used_unless_it_is_stale_or_damaged() {
    let folder = workplace();
    let bench = |flags: &str| {
        let line = format!(
            "bench data/lstm.safetensors --device gpu --runs 1 --dim time=3 --json {flags}"
        );
        let (out, err) = unspool(&folder, &[("UNSPOOL_CACHE", "cache")], line.trim(), 0);
        let report: serde_json::Value = serde_json::from_str(&out).unwrap();
        (
            report,
            err.contains("warning: ignoring the tuning in cache"),
        )
    };
    let (tuned, warned) = bench("--tune --save");
    assert!(!warned);
    let candidates = tuned["tunings"].as_array().unwrap();
    // These do the default's work on one layer.
    assert!(!tuned["best"].as_str().unwrap().contains("stacks"));
    let (later, warned) = bench("");
    assert_eq!((&later["tuning"], warned), (&tuned["best"], false));

    let file = folder.path().join(tuned["saved"].as_str().unwrap());
    let saved = std::fs::read_to_string(&file).unwrap();
    let stale = saved.replacen('\n', "\nan older ", 1).into_bytes();
    for content in [stale, saved[..saved.len() / 2].into(), vec![0xff, 0]] {
        std::fs::write(&file, content).unwrap();
        let (report, warned) = bench("");
        assert_eq!((&report["tuning"], warned), (&candidates[0]["name"], true));
    }
}
