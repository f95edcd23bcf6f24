//! Reads ONNX as a graph, decomposing its operators into Unspool's few primitives.
//!
//! Declared output and intermediate shapes are never believed, and neither is it assumed that equally labelled
//! axes are equal: published files get both wrong.
//!
//! This crate is internal to Unspool: only what the `unspool` crate re-exports is stable.

mod attributes;
mod call;
mod data_files;
mod elements;
mod importer;
mod layer_inputs;
mod ops;
mod tensors;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use prost::Message;
use prost::bytes::Bytes;
use unspool_ir::{
    Draft, Graph, Labels, Result, Tensor, bail, ensure, error, limits::MAX_DEPTH, verify,
};
pub use unspool_onnx_proto::Metadata;
use unspool_onnx_proto::{GraphProto, ModelProto, TensorProto};

pub use data_files::data_files;

/// The newest opset that is read.
pub const MAX_OPSET: i64 = 29;

/// An imported file.
pub struct Decoded {
    /// The model.
    pub graph: Graph,
    /// How often each ONNX operator occurs.
    pub operators: BTreeMap<String, usize>,
    /// What the file says about itself.
    pub metadata: Metadata,
}

/// The names of the operators that are read, each with the oldest opset in which it is.
pub fn operators() -> impl Iterator<Item = (&'static str, i64)> {
    ops::OPERATORS
        .iter()
        .map(|operator| (operator.0, operator.1))
}

/// Imports a model. External data is read from beside the file at `path`, and refused without one.
pub fn decode(bytes: Vec<u8>, path: Option<&Path>) -> Result<Decoded> {
    let model =
        ModelProto::decode(Bytes::from(bytes)).map_err(|cause| match cause.to_string() {
            cause if cause.ends_with("recursion limit reached") => {
                error!(
                    Limit,
                    "branches and loops nest deeper than the limit of {MAX_DEPTH}"
                )
            }
            cause => error!(Damaged, "not a whole ONNX file: {cause}"),
        })?;
    let Some(body) = &model.graph else {
        bail!(Damaged, "not an ONNX model: it has no graph")
    };
    let mut operators = BTreeMap::new();
    count_operators(body, &mut operators);
    let standard = model
        .opset_import
        .iter()
        .find(|import| is_standard(import.domain()));
    let opset = standard.map_or(1, |import| import.version);
    refuse_unsupported(&operators, opset)?;
    ensure!(
        standard.is_some() || model.ir_version < 3,
        Damaged,
        "the file does not say which opset it uses"
    );
    ensure!(
        opset <= MAX_OPSET,
        Unsupported,
        "opset {opset} is not supported; the newest that is, is {MAX_OPSET}"
    );

    let draft = Draft::new(Labels::Untrusted);
    importer::Importer::new(&draft, opset, path).model(body, model.ir_version)?;
    let graph = draft.finish()?;
    verify(&graph)?;
    Ok(Decoded {
        graph,
        operators,
        metadata: Metadata::of(&model),
    })
}

/// Reads one tensor, as the `.pb` files of ONNX's test layout hold it. Gives its name too.
pub fn decode_tensor(bytes: Vec<u8>) -> Result<(String, Tensor)> {
    let proto = TensorProto::decode(Bytes::from(bytes))
        .map_err(|cause| error!(Damaged, "not an ONNX tensor: {cause}"))?;
    Ok((proto.name.clone(), tensors::read(&proto, None)?))
}

fn is_standard(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}

fn count_operators(graph: &GraphProto, counts: &mut BTreeMap<String, usize>) {
    for node in &graph.node {
        let name = if is_standard(&node.domain) {
            node.op_type.clone()
        } else {
            format!("{}.{}", node.domain, node.op_type)
        };
        *counts.entry(name).or_default() += 1;
        node.attribute
            .iter()
            .filter_map(|attribute| attribute.graph.as_ref())
            .for_each(|inner| count_operators(inner, counts));
    }
}

fn refuse_unsupported(operators: &BTreeMap<String, usize>, opset: i64) -> Result<()> {
    let refusal = |name: &String| match ops::find(name) {
        Some(&(_, since, _)) if opset < since => Some(format!(
            "{name} (in opset {opset}; it is read from {since} on)"
        )),
        Some(_) => None,
        None => Some(name.escape_debug().to_string()),
    };
    let refused: BTreeSet<_> = operators.keys().filter_map(refusal).collect();
    let quantises = |name: &String| {
        ["Quant", "Dequant", "QLinear", "Integer", "NBits"]
            .iter()
            .any(|mark| name.contains(mark))
    };
    let reason = if refused.iter().any(quantises) {
        "quantised models are not supported; "
    } else {
        ""
    };
    ensure!(
        refused.is_empty(),
        Unsupported,
        "{reason}unsupported operators: {}",
        Vec::from_iter(refused).join(", ")
    );
    Ok(())
}
