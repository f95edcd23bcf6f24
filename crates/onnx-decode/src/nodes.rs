//! What every part of the importer asks of a file's nodes.

use std::borrow::Cow;

use unspool_onnx_proto::{GraphProto, NodeProto};

pub(crate) fn is_standard(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}

/// The operator's name, after its domain unless that is the standard one.
pub(crate) fn operator_name(node: &NodeProto) -> Cow<'_, str> {
    if is_standard(&node.domain) {
        node.op_type.as_str().into()
    } else {
        format!("{}.{}", node.domain, node.op_type).into()
    }
}

/// A node's name, or else that of its first output.
pub(crate) fn label(node: &NodeProto) -> &str {
    let mut names = [&node.name].into_iter().chain(&node.output);
    names.find(|name| !name.is_empty()).map_or("", |name| name)
}

/// A node, for a message.
pub(crate) fn describe(node: &NodeProto) -> String {
    format!(
        "{} node '{}'",
        node.op_type.escape_debug(),
        label(node).escape_debug()
    )
}

/// A node's branches or body.
pub(crate) fn blocks(node: &NodeProto) -> impl Iterator<Item = &GraphProto> {
    node.attribute
        .iter()
        .filter_map(|attribute| attribute.graph.as_deref())
}

pub(crate) fn blocks_mut(node: &mut NodeProto) -> impl Iterator<Item = &mut GraphProto> {
    node.attribute
        .iter_mut()
        .filter_map(|attribute| attribute.graph.as_deref_mut())
}

/// Visits a graph and all within it, outer ones first.
pub(crate) fn for_each_graph<'g>(graph: &'g GraphProto, visit: &mut impl FnMut(&'g GraphProto)) {
    visit(graph);
    for block in graph.node.iter().flat_map(blocks) {
        for_each_graph(block, visit);
    }
}
