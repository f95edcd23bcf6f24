//! Test sets that others wrote: ONNX's operator tests, and published models. `cargo xtask conformance` runs both.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use unspool::{
    DType, Device, ExportOptions, Model, NamedTensors, OnnxRuntime, Session, Tensor, arrays,
};

use crate::support::{Tolerance, devices, path};

/// The expected results are ONNX Runtime's, whose float32 errors add to ours through a deep model.
const WHOLE_MODELS: Tolerance = Tolerance {
    relative: 1e-3,
    ..Tolerance::DEFAULT
};

fn cases(folder: &str) -> Vec<PathBuf> {
    let entries = path(folder)
        .read_dir()
        .expect("run the tests with `cargo xtask test`")
        .map(|entry| entry.unwrap().path());
    entries
        .filter(|case| case.join("model.onnx").exists())
        .collect::<BTreeSet<_>>()
        .into_iter()
        .collect()
}

type Runner = Box<dyn FnMut(&NamedTensors) -> unspool::Result<NamedTensors>>;

fn on(device: Device) -> impl Fn(Model) -> unspool::Result<Runner> {
    move |model| {
        Session::new(&model, &device).map(|mut session| {
            Box::new(move |inputs: &NamedTensors| session.run(inputs.iter())) as _
        })
    }
}

/// What is wrong with the results of a case, if anything.
fn mismatch(
    case: &Path,
    tolerance: Tolerance,
    start: &dyn Fn(Model) -> unspool::Result<Runner>,
) -> unspool::Result<Option<String>> {
    let mut run = start(Model::load(case.join("model.onnx"))?)?;
    for index in
        (0..).take_while(|index| *index == 0 || case.join(format!("inputs-{index}.npz")).exists())
    {
        let [inputs, expected] = ["inputs", "expected"]
            .map(|stem| arrays::read_npz(case.join(format!("{stem}-{index}.npz"))).unwrap());
        let got = run(&inputs)?;
        let other_type = expected
            .iter()
            .find(|(name, want)| got[name].dtype() != want.dtype())
            .map(|(name, want)| format!("'{name}' is not {}", want.dtype()));
        if let Some(mismatch) = other_type.or_else(|| tolerance.mismatch(&got, &expected)) {
            return Ok(Some(mismatch));
        }
    }
    Ok(None)
}

fn check(
    title: &str,
    cases: &[PathBuf],
    tolerance: Tolerance,
    start: &dyn Fn(Model) -> unspool::Result<Runner>,
) {
    let (mut wrong, mut refused) = (Vec::new(), Vec::new());
    for case in cases {
        match mismatch(case, tolerance, start) {
            Ok(None) => {}
            Ok(Some(mismatch)) => wrong.push((case.file_name().unwrap(), mismatch)),
            Err(error) => refused.push((case.file_name().unwrap(), error.to_string())),
        }
    }
    println!(
        "{title}: {} passed, {} wrong, {} refused",
        cases.len() - wrong.len() - refused.len(),
        wrong.len(),
        refused.len()
    );
    assert!(
        wrong.is_empty() && refused.is_empty(),
        "wrong: {wrong:#?}\nrefused: {refused:#?}"
    );
}

#[test]
fn onnx_operator_tests_pass_on_both_devices_and_after_an_export() {
    let cases = cases("target/operator-tests");
    assert!(cases.len() > 600);
    devices().into_iter().for_each(|device| {
        check(
            &format!("operator tests on {device}"),
            &cases,
            Tolerance::ONNX,
            &on(device),
        )
    });
    let again = |model: Model| {
        on(Device::cpu())(Model::from_onnx(
            model.to_onnx(&ExportOptions::new().opset(18))?.to_bytes()?,
        )?)
    };
    check(
        "operator tests exported and imported again",
        &cases,
        Tolerance::ONNX,
        &again,
    );
}

#[test]
#[ignore = "needs 100 MB of models; run `cargo xtask long`"]
fn published_models_pass_on_both_devices_and_in_onnx_runtime_after_an_export() {
    let cases = cases("target/published");
    assert_eq!(cases.len(), 8);
    devices().into_iter().for_each(|device| {
        check(
            &format!("published models on {device}"),
            &cases,
            WHOLE_MODELS,
            &on(device),
        )
    });
    check(
        "published models exported to ONNX Runtime",
        &cases,
        WHOLE_MODELS,
        &|model| {
            let mut runtime = OnnxRuntime::new(&model.to_onnx(&ExportOptions::new())?)?;
            Ok(Box::new(move |inputs| runtime.run(inputs.iter())))
        },
    );
}

#[test]
fn the_reference_runs_the_graph_as_built() {
    let model = Model::build(|g| {
        g.output("y", g.scalar_input("x", DType::I64) + g.range(1000).sum(0));
    })
    .unwrap();
    let peak_bytes = |device: Device| {
        let mut session = Session::new(&model, &device).unwrap();
        let outputs = session.run([("x", Tensor::scalar(1_i64))]).unwrap();
        assert_eq!(outputs["y"], Tensor::scalar(499_501_i64));
        session.counters().peak_bytes
    };
    // The optimiser folds the range away.
    assert!(peak_bytes(Device::cpu()) < 8000);
    assert!(peak_bytes(Device::reference()) >= 8000);
}

#[test]
fn the_docs_table_of_operators_is_the_importers() {
    let docs = std::fs::read_to_string(path("docs/operators.md")).unwrap();
    let table = docs
        .split("\n## ")
        .find(|section| section.starts_with("Operators"))
        .unwrap();
    let listed: BTreeSet<_> = table
        .lines()
        .filter(|line| line.starts_with('|'))
        .flat_map(|line| line.split('`').skip(1).step_by(2))
        .collect();
    assert_eq!(
        listed,
        unspool_onnx_decode::operators()
            .map(|(name, _)| name)
            .collect()
    );
    assert!(unspool_onnx_decode::operators().all(|(_, since)| since <= 7));
}
