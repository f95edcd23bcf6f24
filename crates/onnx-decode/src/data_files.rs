//! The other files that a model keeps its tensors in: which they are, and reading them.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};

use prost::Message;
use prost::bytes::Bytes;
use unspool_ir::{Result, allocate, bail, ensure, error};
use unspool_onnx_proto::{GraphProto, ModelProto, NodeProto, TensorProto};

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

fn entry<'a>(proto: &'a TensorProto, key: &str) -> Option<&'a str> {
    let found = proto.external_data.iter().find(|entry| entry.key == key)?;
    Some(&found.value)
}

fn number(proto: &TensorProto, key: &str) -> Result<Option<u64>> {
    let parsed = entry(proto, key).map(str::parse).transpose();
    parsed.map_err(|_| error!(Damaged, "its {key} is not a number"))
}

/// The `length` bytes of a tensor that is kept beside the model at `model`.
pub(crate) fn read(proto: &TensorProto, model: Option<&Path>, length: u64) -> Result<Vec<u8>> {
    let location = entry(proto, "location").unwrap_or_default();
    read_at(Path::new(location), proto, model, length)
        .map_err(|cause| cause.within(format_args!("external data '{}'", location.escape_debug())))
}

fn read_at(
    location: &Path,
    proto: &TensorProto,
    model: Option<&Path>,
    length: u64,
) -> Result<Vec<u8>> {
    let Some(model) = model else {
        bail!(
            Unsupported,
            "load the model from its file, so that this can be found"
        )
    };
    let offset = number(proto, "offset")?.unwrap_or(0);
    let stated = number(proto, "length")?.unwrap_or(length);
    ensure!(
        stated == length,
        Damaged,
        "expected {length} bytes, found a length of {stated}"
    );
    let path = locate(model, location)?;
    let metadata = path.metadata()?;
    let size = metadata.len();
    let needed = offset.saturating_add(length);
    ensure!(
        metadata.is_file() && needed <= size,
        Damaged,
        "expected a file of {needed} bytes or more, found {size}"
    );
    let mut file = File::open(path)?;
    let mut bytes = allocate::zeroed(length as usize)?;
    file.seek(SeekFrom::Start(offset))?;
    file.read_exact(&mut bytes)?;
    Ok(bytes)
}

/// The file that the model at `model` means by `location`. A model may not read just any file.
fn locate(model: &Path, location: &Path) -> Result<PathBuf> {
    let outside = || error!(Damaged, "it is outside the model's folder");
    let descends = location
        .components()
        .all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    if !descends {
        return Err(outside());
    }
    let folder = std::path::absolute(model)?
        .with_file_name("")
        .canonicalize()?;
    let data = folder.join(location).canonicalize()?;
    // In a Hugging Face cache both files are links into one folder of blobs.
    if data.starts_with(folder) || data.parent() == model.canonicalize()?.parent() {
        Ok(data)
    } else {
        Err(outside())
    }
}
