//! The last steps on a written graph: renaming its outputs, and dropping unused nodes.

use std::collections::{HashMap, HashSet};

use unspool_onnx_proto::GraphProto;

/// Gives values new names, in inner graphs too.
pub(crate) fn rename(graph: &mut GraphProto, renamed: &HashMap<String, String>) {
    for node in &mut graph.node {
        for name in node.input.iter_mut().chain(&mut node.output) {
            renamed.get(name).inspect(|new| name.clone_from(new));
        }
        node.attribute
            .iter_mut()
            .filter_map(|attribute| attribute.graph.as_mut())
            .for_each(|inner| rename(inner, renamed));
    }
}

/// Removes the nodes that a translation wrote and then did not need, and notes the names that the others read.
pub(crate) fn prune(graph: &mut GraphProto, read: &mut HashSet<String>) {
    read.extend(graph.output.iter().map(|output| output.name.clone()));
    graph.node.reverse();
    graph.node.retain_mut(|node| {
        let is_needed = node.output.iter().any(|name| read.contains(name));
        if is_needed {
            read.extend(node.input.iter().cloned());
            node.attribute
                .iter_mut()
                .filter_map(|attribute| attribute.graph.as_mut())
                .for_each(|inner| prune(inner, read));
        }
        is_needed
    });
    graph.node.reverse();
}
