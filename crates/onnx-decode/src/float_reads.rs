//! Finds the values of a file that are only ever cast to float32.

use std::collections::HashSet;

use unspool_onnx_proto::{DataType, GraphProto, NodeProto};

use crate::nodes::{for_each_graph, operator_name};

fn casts_to_float(node: &NodeProto) -> bool {
    let mut settings = node.attribute.iter();
    operator_name(node) == "Cast"
        && settings.any(|it| it.name == "to" && it.int == Some(DataType::Float as i64))
}

/// Their names.
pub(crate) fn find(graph: &GraphProto) -> HashSet<&str> {
    let mut cast = HashSet::new();
    let mut otherwise_read = HashSet::new();
    for_each_graph(graph, &mut |graph| {
        otherwise_read.extend(graph.output.iter().map(|info| info.name.as_str()));
        for node in &graph.node {
            let names = if casts_to_float(node) {
                &mut cast
            } else {
                &mut otherwise_read
            };
            names.extend(node.input.iter().map(String::as_str));
        }
    });
    &cast - &otherwise_read
}
