//! Recognises the files that version 0.1.0 batched, which it did not mark.

use crate::{GraphProto, NodeProto, ValueInfo};

/// Ends the name of the node that gives an input of lengths once it is checked.
const CHECK: &str = "expected lengths from 0 to the size of the time axis";

/// Its last inputs were the lengths, and each ragged output came with its shapes.
pub(crate) fn is_batched(graph: &GraphProto) -> bool {
    let is_lengths = |input: &&ValueInfo| input.name.ends_with("_lengths");
    let has_shapes = |output: &ValueInfo| {
        let name = format!("{}_shape", output.name);
        graph.output.iter().any(|other| other.name == name)
    };
    let mut lengths = graph.input.iter().filter(is_lengths);
    let mut ragged = graph.output.iter().filter(|output| may_be_ragged(output));
    graph.input.last().filter(is_lengths).is_some()
        && lengths.all(|input| is_only_checked(graph, &input.name))
        && ragged.all(has_shapes)
}

/// Whether some size after the batch's is not fixed.
fn may_be_ragged(output: &ValueInfo) -> bool {
    let tensor = output.ty.as_ref().and_then(|ty| ty.tensor.as_ref());
    let shape = tensor.and_then(|tensor| tensor.shape.as_ref());
    shape.is_none_or(|shape| shape.dim.iter().skip(1).any(|dim| dim.value.is_none()))
}

fn readers<'a>(graph: &'a GraphProto, name: &'a String) -> impl Iterator<Item = &'a NodeProto> {
    graph.node.iter().filter(|node| node.input.contains(name))
}

fn followers<'a>(
    graph: &'a GraphProto,
    node: &'a NodeProto,
) -> impl Iterator<Item = &'a NodeProto> {
    node.output.iter().flat_map(|name| readers(graph, name))
}

/// Whether an input is read only by its check, and no mask compares it as it is. Batching's masks
/// had the batch axis first, unlike those of packed sequences, which have the same check.
fn is_only_checked(graph: &GraphProto, lengths: &String) -> bool {
    let mut candidates = readers(graph, lengths)
        .filter(|node| node.op_type == "Unsqueeze")
        .flat_map(|node| followers(graph, node));
    let Some(check) = candidates.find(|node| node.name.ends_with(CHECK)) else {
        return false;
    };
    let is_part_of_check =
        |node: &NodeProto| ["LessOrEqual", "Unsqueeze", "Shape"].contains(&node.op_type.as_str());
    followers(graph, check).all(|node| node.op_type != "Less")
        && readers(graph, lengths).all(is_part_of_check)
}
