//! Writes a graph of plain tensors as ONNX, in forms that ONNX Runtime runs. One graph always gives the same bytes.
//!
//! This crate is internal to Unspool: only what the `unspool` crate re-exports is stable.

mod control;
mod elementwise;
mod lanes;
mod layout;
mod messages;
mod operators;
mod products;
mod recurrent;
mod rows;
mod shapes;
mod text;
mod tidy;
mod windows;
mod writer;

use std::collections::HashMap;
use std::io::Write;
use std::ops::RangeInclusive;

use prost::Message;
use unspool_ir::internal::{DTypeInternals, FileBytes};
use unspool_ir::{Axis, Graph, Result, Tensor, ensure};
use unspool_onnx_proto::{Entry, Metadata, ModelProto, OperatorSetId};

/// The opsets that can be written.
pub const OPSETS: RangeInclusive<i64> = 13..=28;

/// A protobuf message ends at 2 GiB. The rest is room for the nodes.
const MAX_EMBEDDED_BYTES: u64 = (2 << 30) - (64 << 20);
/// Smaller tensors stay in the model, where shape inference can read them.
const MIN_EXTERNAL_BYTES: u64 = 1024;

/// How to write a graph.
pub struct Options {
    /// One of [`OPSETS`].
    pub opset: i64,
    /// Whether each node's doc string says where it came from.
    pub origins: bool,
    /// The declared axes of each output.
    pub output_axes: Vec<Vec<Axis>>,
    /// What the file says about itself.
    pub metadata: Metadata,
}

/// An ONNX model whose initializers have no data yet.
pub struct Encoded {
    model: ModelProto,
    /// One for each initializer.
    tensors: Vec<Tensor>,
    /// What each `Constant` node gives, for printing.
    literals: HashMap<String, Tensor>,
}

/// Translates a graph.
pub fn encode(graph: &Graph, options: &Options) -> Result<Encoded> {
    let opset = options.opset;
    ensure!(
        OPSETS.contains(&opset),
        Unsupported,
        "expected an opset from {} to {}, found {opset}",
        OPSETS.start(),
        OPSETS.end()
    );
    let written = writer::Writer::new(graph, options).finish()?;
    let mut model = ModelProto {
        ir_version: ir_version(opset),
        producer_name: "unspool".into(),
        producer_version: env!("CARGO_PKG_VERSION").into(),
        graph: Some(written.graph),
        opset_import: vec![OperatorSetId {
            domain: Some(String::new()),
            version: opset,
        }],
        ..ModelProto::default()
    };
    options.metadata.write_to(&mut model);
    Ok(Encoded {
        model,
        tensors: written.tensors,
        literals: written.literals,
    })
}

fn ir_version(opset: i64) -> i64 {
    // IR version 7 came with opset 13, and each later one with the opset listed here.
    let later = [15, 19, 21, 23, 24, 25, 28];
    7 + later.iter().filter(|&&since| opset >= since).count() as i64
}

fn file_bytes(tensor: &Tensor) -> u64 {
    (tensor.len() * tensor.dtype().file_bytes()) as u64
}

impl Encoded {
    /// Whether the weights are too large for one file.
    pub fn needs_external_data(&self) -> bool {
        self.tensors.iter().map(file_bytes).sum::<u64>() > MAX_EMBEDDED_BYTES
    }

    /// The bytes of the model. With `external`, large tensors go to that writer, whose file name is given.
    pub fn to_bytes(&self, mut external: Option<(&str, &mut dyn Write)>) -> Result<Vec<u8>> {
        ensure!(
            external.is_some() || !self.needs_external_data(),
            Limit,
            "the weights exceed ONNX's limit of 2 GiB for one file"
        );
        let mut model = self.model.clone();
        let mut offset = 0;
        let initializers = model.graph.iter_mut().flat_map(|it| &mut it.initializer);
        for (proto, tensor) in initializers.zip(&self.tensors) {
            let length = file_bytes(tensor);
            let Some((location, file)) = external.as_mut().filter(|_| length >= MIN_EXTERNAL_BYTES)
            else {
                proto.raw_data = Some(tensor.to_file_bytes().into());
                continue;
            };
            let entries = [
                ("location", location.to_string()),
                ("offset", offset.to_string()),
                ("length", length.to_string()),
            ];
            proto.external_data = entries
                .map(|(key, value)| Entry {
                    key: key.into(),
                    value,
                })
                .into();
            proto.is_external = true;
            // Readers map the file, so each tensor starts on a cache line.
            let padding = length.next_multiple_of(64) - length;
            file.write_all(&tensor.to_file_bytes())?;
            file.write_all(&[0; 64][..padding as usize])?;
            offset += length + padding;
        }
        Ok(model.encode_to_vec())
    }
}
