//! Test sets that others wrote: ONNX's operator tests, and published models. `cargo xtask conformance` runs both.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use unspool::{
    Batching, DType, Device, ExportOptions, Model, NamedTensors, OnnxRuntime, Session, Tensor,
    arrays,
};

use crate::support::{Tolerance, assert_refused, devices, gpu, path};

/// The expected results are ONNX Runtime's, whose float32 errors add to ours through a deep model.
const WHOLE_MODELS: Tolerance = Tolerance {
    relative: 1e-3,
    ..Tolerance::DEFAULT
};

/// The zeros of these spectra are sums of terms that reach 2,000, whose last bit is worth 1e-4.
const TRANSFORMS: Tolerance = Tolerance {
    absolute: 1e-4,
    ..Tolerance::ONNX
};

const QUANTISED: &str = "ddddocr-int8";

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

/// Runs two copies of an example as a batch. The weights of a layer have to be shared.
fn second_of_two(model: Model) -> unspool::Result<Runner> {
    let is_layer = |name: &String| {
        ["Conv", "RNN", "GRU", "LSTM"]
            .iter()
            .any(|part| name.contains(part))
    };
    let batched = if model.operators().keys().any(is_layer) {
        1
    } else {
        model.inputs().len()
    };
    let shared = Vec::from_iter(
        model.inputs()[batched..]
            .iter()
            .map(|port| port.name.clone()),
    );
    let batching = shared
        .iter()
        .fold(Batching::new(), |all, name| all.shared(name));
    let mut session = Session::new(&model.batch(batching)?, &Device::cpu())?;
    Ok(Box::new(move |inputs| {
        let tensors = inputs.iter().map(|(name, tensor)| (name, tensor.clone()));
        let (common, own): (Vec<_>, Vec<_>) =
            tensors.partition(|(name, _)| shared.iter().any(|it| it == name));
        Ok(session.run_examples([own.clone(), own], &common)?.remove(1))
    }))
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
        let name = case.file_name().unwrap().to_string_lossy();
        let is_transform = name.starts_with("dft") || name.starts_with("stft");
        match mismatch(
            case,
            if is_transform { TRANSFORMS } else { tolerance },
            start,
        ) {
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

fn operator_tests() -> Vec<PathBuf> {
    let cases = cases("target/operator-tests");
    assert!(cases.len() > 1000, "run the tests with `cargo xtask test`");
    cases
}

#[test]
fn onnx_operator_tests_pass_on_the_gpu() {
    let mut cases = operator_tests();
    // A GPU computes float64 in float32, in which this input is -1.
    let is_at_pole = |case: &PathBuf| case.ends_with("log1p_near_negative_one_float64");
    let at_pole = cases.remove(cases.iter().position(is_at_pole).unwrap());
    let outcome = mismatch(&at_pole, Tolerance::ONNX, &on(gpu()));
    assert_refused(outcome, &["float64", "use the CPU"]);
    check(
        &format!("operator tests on {}", gpu()),
        &cases,
        Tolerance::ONNX,
        &on(gpu()),
    );
}

#[test]
fn onnx_operator_tests_pass_on_the_cpu_after_an_export_and_in_a_batch() {
    let cases = operator_tests();
    check(
        "operator tests on the CPU",
        &cases,
        Tolerance::ONNX,
        &on(Device::cpu()),
    );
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
    let has_input = |case: &&PathBuf| {
        !arrays::read_npz(case.join("inputs-0.npz"))
            .unwrap()
            .is_empty()
    };
    let with_inputs: Vec<_> = cases.iter().filter(has_input).cloned().collect();
    check(
        "operator tests as the second of a batch",
        &with_inputs,
        Tolerance::ONNX,
        &second_of_two,
    );
}

#[test]
#[ignore = "needs 100 MB of models; run `cargo xtask long`"]
fn published_models_pass_on_both_devices_and_in_onnx_runtime_after_an_export() {
    let mut cases = cases("target/published");
    cases.retain(|case| !case.ends_with(QUANTISED));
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

/// The last bit of a float decides which way a quantiser rounds, and ONNX Runtime also rounds the
/// LSTM's state, so two right runs of this model differ in each score. Their distance is compared.
#[test]
#[ignore = "needs a published model; run `cargo xtask long`"]
fn a_published_quantised_model_stays_near_onnx_runtime() {
    let case = path("target/published").join(QUANTISED);
    let model = Model::load(case.join("model.onnx")).unwrap();
    let [inputs, expected] = ["inputs", "expected"]
        .map(|stem| arrays::read_npz(case.join(format!("{stem}-0.npz"))).unwrap());
    let scores = |outputs: &NamedTensors| outputs[&model.outputs()[0].name].to_vec::<f64>();
    let expected = scores(&expected);
    let mut runtime = OnnxRuntime::new(&model.to_onnx(&ExportOptions::new()).unwrap()).unwrap();
    let on_devices = devices().map(|device| on(device)(model.clone()).unwrap()(&inputs));
    for outputs in on_devices.into_iter().chain([runtime.run(inputs.iter())]) {
        let got = scores(&outputs.unwrap());
        assert_eq!(got.len(), expected.len());
        let errors: f64 = got
            .iter()
            .zip(&expected)
            .map(|(a, b)| (a - b).powi(2))
            .sum();
        let distance = (errors / expected.iter().map(|it| it * it).sum::<f64>()).sqrt();
        assert!(distance < 0.02, "the relative distance is {distance}");
    }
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
