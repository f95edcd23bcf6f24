//! Reads ONNX as a graph, decomposing its operators into Unspool's few primitives.
//!
//! Declared output and intermediate shapes are never believed, and neither is it assumed that equally labelled
//! axes are equal: published files get both wrong.
//!
//! This crate is internal to Unspool: only what the `unspool` crate re-exports is stable.

mod attributes;
mod call;
mod census;
mod data_files;
mod elements;
mod float_reads;
mod functions;
mod importer;
mod layer_inputs;
mod nodes;
mod ops;
mod order;
mod tensors;
mod unranked;

use std::collections::BTreeMap;
use std::path::Path;

use prost::Message;
use prost::bytes::Bytes;
use unspool_ir::{Graph, Result, Tensor, bail, ensure, error, limits::MAX_DEPTH};
pub use unspool_onnx_proto::Metadata;
use unspool_onnx_proto::{ModelProto, TensorProto};

use census::Census;
pub use data_files::data_files;
pub use unranked::Unranked;

/// The newest opset that is read.
pub const MAX_OPSET: i64 = 29;

/// An imported file.
pub struct Decoded {
    /// The model, or only its outline if it is `unranked`.
    pub graph: Graph,
    /// The file, if an input has no declared rank.
    pub unranked: Option<Unranked>,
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
    let mut model = parse(bytes)?;
    let metadata = Metadata::of(&model);
    let Some(mut body) = model.graph.take() else {
        bail!(Damaged, "not an ONNX model: it has no graph")
    };
    let stated_opset = standard_opset(&model);
    let opset = stated_opset.unwrap_or(1);
    functions::inline(&mut body, &model.functions)?;
    let census = Census::of(&body);
    census.refuse_unsupported(opset)?;
    let operators = census.counts();
    ensure!(
        stated_opset.is_some() || model.ir_version < 3,
        Damaged,
        "the file does not say which opset it uses"
    );
    ensure!(
        opset <= MAX_OPSET,
        Unsupported,
        "opset {opset} is not supported; the newest that is, is {MAX_OPSET}"
    );
    order::sort(&mut body)?;

    let file = Unranked {
        inputs: unranked::inputs(&body),
        graph: body,
        opset,
        ir_version: model.ir_version,
        path: path.map(Path::to_path_buf),
    };
    let (graph, unranked) = match file.inputs.len() {
        0 => (file.import(&[])?, None),
        count => (file.outline(&vec![None; count])?, Some(file)),
    };
    Ok(Decoded {
        graph,
        unranked,
        operators,
        metadata,
    })
}

fn parse(bytes: Vec<u8>) -> Result<ModelProto> {
    ModelProto::decode(Bytes::from(bytes)).map_err(|cause| {
        if cause.to_string().ends_with("recursion limit reached") {
            error!(
                Limit,
                "branches and loops nest deeper than the limit of {MAX_DEPTH}"
            )
        } else {
            error!(Damaged, "not a whole ONNX file: {cause}")
        }
    })
}

/// A model of nothing but calls need not import the standard operators itself.
fn standard_opset(model: &ModelProto) -> Option<i64> {
    let of_functions = model.functions.iter().flat_map(|it| &it.opset_import);
    let mut imports = model.opset_import.iter().chain(of_functions);
    let standard = imports.find(|import| nodes::is_standard(import.domain()))?;
    Some(standard.version)
}

/// Reads one tensor, as the `.pb` files of ONNX's test layout hold it. Gives its name too.
pub fn decode_tensor(bytes: Vec<u8>) -> Result<(String, Tensor)> {
    let proto = TensorProto::decode(Bytes::from(bytes))
        .map_err(|cause| error!(Damaged, "not an ONNX tensor: {cause}"))?;
    Ok((proto.name.clone(), tensors::read(&proto, None)?))
}
