//! Test sets that others wrote: ONNX's operator tests, and published models. `cargo xtask conformance` runs both.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use unspool::{Device, ExportOptions, Model, NamedTensors, OnnxRuntime, Session, arrays};

use crate::support::{devices, path};

/// ONNX's own tests allow 1e-3, which is about the spacing of float16.
const TOLERANCE: f64 = 1e-3;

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

fn is_right(
    case: &Path,
    start: &dyn Fn(Model) -> unspool::Result<Runner>,
) -> unspool::Result<bool> {
    let (mut run, mut right) = (start(Model::load(case.join("model.onnx"))?)?, true);
    for index in
        (0..).take_while(|index| *index == 0 || case.join(format!("inputs-{index}.npz")).exists())
    {
        let [inputs, expected] = ["inputs", "expected"]
            .map(|stem| arrays::read_npz(case.join(format!("{stem}-{index}.npz"))).unwrap());
        let got = run(&inputs)?;
        let same_types = expected.iter().all(|(name, want)| {
            (got[name].dtype(), got[name].shape()) == (want.dtype(), want.shape())
        });
        right &= same_types && got.largest_difference(&expected) <= TOLERANCE;
    }
    Ok(right)
}

fn check(title: &str, cases: &[PathBuf], start: &dyn Fn(Model) -> unspool::Result<Runner>) {
    let (mut wrong, mut refused) = (Vec::new(), Vec::new());
    for case in cases {
        match is_right(case, start) {
            Ok(true) => {}
            Ok(false) => wrong.push(case.file_name().unwrap()),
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
    devices()
        .into_iter()
        .for_each(|device| check(&format!("operator tests on {device}"), &cases, &on(device)));
    let again = |model: Model| {
        on(Device::cpu())(Model::from_onnx(
            model.to_onnx(&ExportOptions::new().opset(18))?.to_bytes()?,
        )?)
    };
    check("operator tests exported and imported again", &cases, &again);
}

#[test]
#[ignore = "needs 100 MB of models; run `cargo xtask conformance`"]
fn published_models_pass_on_both_devices_and_in_onnx_runtime_after_an_export() {
    let cases = cases("target/published");
    assert_eq!(cases.len(), 8);
    devices().into_iter().for_each(|device| {
        check(
            &format!("published models on {device}"),
            &cases,
            &on(device),
        )
    });
    check(
        "published models exported to ONNX Runtime",
        &cases,
        &|model| {
            let mut runtime = OnnxRuntime::new(&model.to_onnx(&ExportOptions::new())?)?;
            Ok(Box::new(move |inputs| runtime.run(inputs.iter())))
        },
    );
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
