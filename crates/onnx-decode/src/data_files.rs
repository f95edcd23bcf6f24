//! Which other files a model keeps its tensors in.

use std::collections::BTreeSet;

use prost::Message;
use prost::bytes::Bytes;
use unspool_onnx_proto::{GraphProto, ModelProto, NodeProto};

use crate::nodes::for_each_graph;

/// The locations of a model's external data, relative to its folder. A damaged model has none.
pub fn data_files(bytes: Vec<u8>) -> BTreeSet<String> {
    let mut locations = BTreeSet::new();
    let Ok(model) = ModelProto::decode(Bytes::from(bytes)) else {
        return locations;
    };
    // A function is like a graph in where it may keep tensors.
    let functions = model.functions.into_iter().map(|mut function| {
        function.node.push(NodeProto {
            attribute: function.defaults,
            ..NodeProto::default()
        });
        GraphProto {
            node: function.node,
            ..GraphProto::default()
        }
    });
    for graph in model.graph.into_iter().chain(functions) {
        for_each_graph(&graph, &mut |graph| add_locations(graph, &mut locations));
    }
    locations
}

fn add_locations(graph: &GraphProto, locations: &mut BTreeSet<String>) {
    let attributes = graph.node.iter().flat_map(|node| &node.attribute);
    let literals = attributes.filter_map(|attribute| attribute.tensor.as_deref());
    for tensor in graph.initializer.iter().chain(literals) {
        let entries = tensor
            .external_data
            .iter()
            .filter(|entry| entry.key == "location");
        locations.extend(entries.map(|entry| entry.value.clone()));
    }
}
