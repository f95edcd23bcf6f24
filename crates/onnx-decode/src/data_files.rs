//! Which other files a model keeps its tensors in.

use std::collections::BTreeSet;

use prost::Message;
use prost::bytes::Bytes;
use unspool_onnx_proto::{GraphProto, ModelProto};

/// The locations of a model's external data, relative to its folder. A damaged model has none.
pub fn data_files(bytes: Vec<u8>) -> BTreeSet<String> {
    let mut locations = BTreeSet::new();
    if let Ok(ModelProto {
        graph: Some(graph), ..
    }) = ModelProto::decode(Bytes::from(bytes))
    {
        add_locations(&graph, &mut locations);
    }
    locations
}

fn add_locations(graph: &GraphProto, locations: &mut BTreeSet<String>) {
    let attributes = || graph.node.iter().flat_map(|node| &node.attribute);
    let literals = attributes().filter_map(|attribute| attribute.tensor.as_deref());
    for tensor in graph.initializer.iter().chain(literals) {
        let entries = tensor
            .external_data
            .iter()
            .filter(|entry| entry.key == "location");
        locations.extend(entries.map(|entry| entry.value.clone()));
    }
    for inner in attributes().filter_map(|attribute| attribute.graph.as_deref()) {
        add_locations(inner, locations);
    }
}
