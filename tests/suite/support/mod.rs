//! What the tests share: devices, random tensors, and comparisons.

pub mod cells;
mod compare;
pub mod graphs;
pub mod onnx;
pub mod programs;
pub mod recurrent;

use std::path::PathBuf;
use std::sync::LazyLock;

use fastrand::Rng;
use unspool::{Builder, Device, ExportOptions, Model, NamedTensors, OnnxRuntime, Session, Tensor};
use unspool_ir::internal::BuilderInternals;
use unspool_ir::{Draft, Graph, Labels};

pub use compare::Tolerance;

pub fn gpu() -> Device {
    static GPU: LazyLock<Device> =
        LazyLock::new(|| Device::gpu().expect("run the tests with `cargo xtask test`"));
    GPU.clone()
}

pub fn devices() -> [Device; 2] {
    [gpu(), Device::cpu()]
}

/// A path in the checkout.
pub fn path(relative: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR"))
        .join("..")
        .join(relative)
}

/// PyTorch's inputs or results, of the module `lstm` if it has its own.
pub fn pytorch(names: &[&str]) -> NamedTensors {
    let all = unspool::Weights::load(path("tests/data/results.safetensors")).unwrap();
    let find = |name| all.module("lstm").get(name).or_else(|_| all.get(name));
    names
        .iter()
        .map(|&name| (name, find(name).unwrap()))
        .collect()
}

/// From -1 to 1.
pub fn random(rng: &mut Rng, shape: &[usize]) -> Tensor {
    scaled(rng, shape, 1.0)
}

pub fn scaled(rng: &mut Rng, shape: &[usize], scale: f32) -> Tensor {
    Tensor::new(
        shape,
        (0..shape.iter().product())
            .map(|_| (2.0 * rng.f32() - 1.0) * scale)
            .collect(),
    )
    .unwrap()
}

pub fn floats(values: &[f32]) -> Tensor {
    values.into()
}

pub fn ints(values: &[i64]) -> Tensor {
    values.into()
}

pub fn named<const N: usize>(tensors: [(&str, Tensor); N]) -> NamedTensors {
    tensors.into_iter().collect()
}

pub fn graph(build: impl FnOnce(Builder)) -> Graph {
    let draft = Draft::new(Labels::Trusted);
    build(Builder::for_draft(&draft));
    draft.finish().unwrap()
}

/// The model, exported and loaded again.
pub fn reloaded(model: &Model) -> Model {
    Model::from_onnx(
        model
            .to_onnx(&ExportOptions::new())
            .unwrap()
            .to_bytes()
            .unwrap(),
    )
    .unwrap()
}

pub fn run(model: &Model, device: &Device, inputs: &NamedTensors) -> unspool::Result<NamedTensors> {
    Session::new(model, device)?.run(inputs.iter())
}

#[track_caller]
pub fn assert_close(got: &NamedTensors, expected: &NamedTensors, what: impl std::fmt::Display) {
    Tolerance::DEFAULT.assert(got, expected, what);
}

/// ONNX Runtime loses the other sizes of an empty loop output. This puts the expected ones back.
pub fn with_empty_shapes_of(expected: &NamedTensors, outputs: NamedTensors) -> NamedTensors {
    let restore = |(name, tensor): (String, Tensor)| match expected.get(&name) {
        Some(want) if want.is_empty() && tensor.is_empty() => {
            (name, tensor.reshape(want.shape()).unwrap())
        }
        _ => (name, tensor),
    };
    outputs.into_iter().map(restore).collect()
}

/// Checks that the error says each of `parts`.
#[track_caller]
pub fn assert_refused<T>(result: unspool::Result<T>, parts: &[&str]) {
    let Err(error) = result else {
        panic!("expected an error that says {parts:?}")
    };
    assert!(
        parts.iter().all(|part| error.to_string().contains(part)),
        "expected {parts:?} in: {error}"
    );
}

/// Checks both devices against the float64 reference, and gives its outputs.
#[track_caller]
pub fn check_devices(model: &Model, inputs: &NamedTensors) -> NamedTensors {
    check_devices_within(Tolerance::DEFAULT, model, inputs)
}

/// [`check_devices`] with another tolerance.
#[track_caller]
pub fn check_devices_within(
    tolerance: Tolerance,
    model: &Model,
    inputs: &NamedTensors,
) -> NamedTensors {
    let expected = run(model, &Device::reference(), inputs).unwrap();
    for device in devices() {
        let got = run(model, &device, inputs).unwrap();
        tolerance.assert(&got, &expected, &device);
        assert!(
            got.iter()
                .zip(expected.iter())
                .all(|((_, a), (_, b))| (a.dtype(), a.shape()) == (b.dtype(), b.shape())),
            "{got:?}"
        );
    }
    expected
}

/// Checks an export against `expected`: in ONNX Runtime, and imported again.
#[track_caller]
pub fn check_export(
    model: &Model,
    options: &ExportOptions,
    inputs: &NamedTensors,
    expected: &NamedTensors,
) {
    let export = model.to_onnx(options).unwrap();
    let outside = OnnxRuntime::new(&export).and_then(|mut runtime| runtime.run(inputs.iter()));
    let outside = outside.unwrap_or_else(|error| panic!("{error}\n{export}"));
    assert_close(
        &with_empty_shapes_of(expected, outside),
        expected,
        format_args!("{export}ONNX Runtime"),
    );
    let imported = Model::from_onnx(export.to_bytes().unwrap()).unwrap();
    assert_close(
        &run(&imported, &Device::cpu(), inputs).unwrap(),
        expected,
        "imported again",
    );
}

/// Checks both devices and the export against the float64 reference, and gives its outputs.
#[track_caller]
pub fn check_everywhere(model: &Model, inputs: &NamedTensors) -> NamedTensors {
    let expected = check_devices(model, inputs);
    check_export(model, &ExportOptions::new(), inputs, &expected);
    expected
}

/// Checks that both devices refuse these inputs with an error that says each of `parts`.
#[track_caller]
pub fn check_refused(model: &Model, inputs: &NamedTensors, parts: &[&str]) {
    for device in devices() {
        assert_refused(run(model, &device, inputs), parts);
    }
}
