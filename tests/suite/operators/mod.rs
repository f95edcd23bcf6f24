//! Imported operators against ONNX Runtime or a plain reference: on both devices, exported, and in
//! ragged batches. ONNX's own tests, in `conformance`, have fixed sizes and few attributes.

mod functions;
pub mod fused;
pub mod quantised;
pub mod sequences;
mod signal;
mod spatial;

use fastrand::Rng;
use prost::Message;
use unspool::{
    Batching, DType, ExportOptions, Model, NamedTensors, OnnxRuntime, Port, Session, Tensor,
};
use unspool_onnx_proto::{GraphProto, ModelProto, OperatorSetId};

use crate::support::onnx::{block, file, load};
use crate::support::{Tolerance, assert_close, check_export, devices, random, run};

/// A small file, whose input axes labelled `n` differ between examples.
pub struct Case {
    pub file: ModelProto,
    lengths: Vec<usize>,
    text: String,
}

impl Case {
    /// See [`block`]. The outputs are the names that start with `y`.
    pub fn new(opset: i64, inputs: &str, nodes: &str, constants: &[(&str, Tensor)]) -> Self {
        Self::with_blocks(opset, inputs, nodes, constants, &[])
    }

    pub fn with_blocks(
        opset: i64,
        inputs: &str,
        nodes: &str,
        constants: &[(&str, Tensor)],
        blocks: &[GraphProto],
    ) -> Self {
        let results = nodes
            .lines()
            .filter_map(|line| Some(line.trim().split_once(" = ")?.0));
        let outputs = results
            .flat_map(|names| names.split(','))
            .filter(|name| name.starts_with('y'));
        let outputs = Vec::from_iter(outputs).join(" ");
        let mut file = file(opset, block(inputs, nodes, &outputs, blocks), constants);
        file.opset_import.push(OperatorSetId {
            domain: Some("com.microsoft".into()),
            version: 1,
        });
        Self {
            file,
            lengths: vec![7, 12, 4],
            text: nodes.into(),
        }
    }

    pub fn lengths(self, lengths: &[usize]) -> Self {
        Self {
            lengths: lengths.into(),
            ..self
        }
    }

    fn examples(&self, model: &Model) -> Vec<NamedTensors> {
        let mut rng = Rng::with_seed(0);
        let mut input = |port: &Port, length: usize| {
            let shape = Vec::from_iter(
                port.axes
                    .iter()
                    .flatten()
                    .map(|axis| axis.size().unwrap_or(length)),
            );
            let tensor = match port.dtype {
                dtype if dtype.is_float() => random(&mut rng, &shape),
                DType::U8 | DType::I8 => integers(&mut rng, &shape, 0..256),
                DType::Bool => integers(&mut rng, &shape, 0..2),
                _ => integers(&mut rng, &shape, 0..3),
            };
            (port.name.clone(), tensor.cast(port.dtype))
        };
        let example = |&length: &usize| {
            model
                .inputs()
                .iter()
                .map(|port| input(port, length))
                .collect()
        };
        self.lengths.iter().map(example).collect()
    }

    pub fn in_onnx_runtime(&self) -> OnnxRuntime {
        let saved = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(saved.path(), self.file.encode_to_vec()).unwrap();
        OnnxRuntime::load(saved.path()).unwrap_or_else(|error| panic!("{}: {error}", self.text))
    }

    /// Against ONNX Runtime on the same file.
    #[track_caller]
    pub fn check(&self) {
        let mut runtime = self.in_onnx_runtime();
        self.check_against(|inputs| {
            runtime
                .run(inputs.iter())
                .unwrap_or_else(|error| panic!("{}: {error}", self.text))
        });
    }

    #[track_caller]
    pub fn check_against(&self, reference: impl FnMut(&NamedTensors) -> NamedTensors) {
        let model = load(&self.file).unwrap_or_else(|error| panic!("{}: {error}", self.text));
        let examples = self.examples(&model);
        let expected: Vec<_> = examples.iter().map(reference).collect();
        check_alone_and_batched(&model, &examples, &expected, &self.text);
    }
}

pub fn integers(rng: &mut Rng, shape: &[usize], range: std::ops::Range<i64>) -> Tensor {
    let values = (0..shape.iter().product()).map(|_| rng.i64(range.clone()));
    Tensor::new(shape, values.collect()).unwrap()
}

/// Checks both devices and the export, on each example alone and on all in a batch that is ragged in `n`.
#[track_caller]
pub fn check_alone_and_batched(
    model: &Model,
    examples: &[NamedTensors],
    expected: &[NamedTensors],
    what: &str,
) {
    let mut axes = model
        .inputs()
        .iter()
        .flat_map(|port| port.axes.iter().flatten());
    let is_ragged = axes.any(|axis| axis.label() == Some("n"));
    let batching = if is_ragged {
        Batching::new().ragged("n")
    } else {
        Batching::new()
    };
    let batched = model
        .batch(batching)
        .unwrap_or_else(|error| panic!("{what}: {error}"));
    let exported = batched
        .to_onnx(&ExportOptions::new())
        .unwrap()
        .to_bytes()
        .unwrap();
    let [gpu, cpu] = devices();
    let batches = [
        (&batched, &gpu),
        (&batched, &cpu),
        (&Model::from_onnx(exported).unwrap(), &cpu),
    ];
    for device in [&gpu, &cpu] {
        for (inputs, expected) in examples.iter().zip(expected) {
            let got = run(model, device, inputs).unwrap_or_else(|error| panic!("{what}: {error}"));
            assert_close(&got, expected, format_args!("{what} on {device}"));
        }
    }
    for (model, device) in batches {
        let mut session = Session::new(model, device).unwrap();
        let results = session.run_examples(examples.iter().map(NamedTensors::iter), &[]);
        let results = results.unwrap_or_else(|error| panic!("{what}, batched: {error}"));
        assert_eq!(results.len(), expected.len());
        for (got, expected) in results.iter().zip(expected) {
            Tolerance::DEFAULT.assert(got, expected, format_args!("{what}, batched on {device}"));
        }
    }
    check_export(model, &ExportOptions::new(), &examples[0], &expected[0]);
}
