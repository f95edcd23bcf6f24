//! What a file says about itself, which goes from an import to its exports unread.

use crate::{ModelProto, Property, first_release};

/// Ends the producer's version in a file that batching wrote. A tool that rewrites the graph names
/// itself as the producer, which ends the promise.
const BATCHED: &str = "+batched";

/// Clients find vocabularies, sample rates and the like here.
#[derive(Clone, Debug, Default)]
pub struct Metadata {
    /// Whether it is batching's work, in which each example gets what it would get alone, and
    /// padding is never read.
    pub is_batched: bool,
    domain: Vec<u8>,
    version: Option<i64>,
    doc_string: Vec<u8>,
    properties: Vec<Property>,
    graph_name: String,
    graph_doc_string: Vec<u8>,
    graph_properties: Vec<Property>,
}

impl Metadata {
    /// That of a file.
    pub fn of(model: &ModelProto) -> Self {
        let is_marked = model.producer_version.ends_with(BATCHED);
        let is_batched = || is_marked || model.graph.iter().any(first_release::is_batched);
        let mut metadata = Self {
            is_batched: model.producer_name == "unspool" && is_batched(),
            domain: model.domain.clone(),
            version: model.model_version,
            doc_string: model.doc_string.clone(),
            properties: model.metadata_props.clone(),
            ..Self::default()
        };
        if let Some(graph) = &model.graph {
            metadata.graph_name.clone_from(&graph.name);
            metadata.graph_doc_string.clone_from(&graph.doc_string);
            metadata.graph_properties.clone_from(&graph.metadata_props);
        }
        metadata
    }

    /// The named fields, and the model's properties.
    pub fn as_text(&self) -> [Vec<(String, String)>; 2] {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let fields = [
            ("domain", text(&self.domain)),
            ("version", self.version.unwrap_or(0).to_string()),
            ("description", text(&self.doc_string)),
            ("graph_name", self.graph_name.clone()),
            ("graph_description", text(&self.graph_doc_string)),
        ];
        let entry = |property: &Property| {
            [&property.key, &property.value]
                .map(|part| text(part.as_deref().unwrap_or_default()))
                .into()
        };
        [
            fields.map(|(name, value)| (name.into(), value)).into(),
            self.properties.iter().map(entry).collect(),
        ]
    }

    /// Writes it into another file.
    pub fn write_to(&self, model: &mut ModelProto) {
        if self.is_batched {
            model.producer_version.push_str(BATCHED);
        }
        model.domain.clone_from(&self.domain);
        model.model_version = self.version;
        model.doc_string.clone_from(&self.doc_string);
        model.metadata_props.clone_from(&self.properties);
        if let Some(graph) = &mut model.graph {
            // A graph must have a name.
            if !self.graph_name.is_empty() {
                graph.name.clone_from(&self.graph_name);
            }
            graph.doc_string.clone_from(&self.graph_doc_string);
            graph.metadata_props.clone_from(&self.graph_properties);
        }
    }
}
