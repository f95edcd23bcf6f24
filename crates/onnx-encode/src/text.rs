//! An export as text, one line for each node.

use std::fmt::{self, Formatter};

use unspool_onnx_proto::{Attribute, AttributeKind, GraphProto, ValueInfo};

use crate::Encoded;

impl fmt::Display for Encoded {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Some(graph) = &self.model.graph else {
            return Ok(());
        };
        writeln!(
            f,
            "opset {}, IR version {}",
            self.model.opset_import[0].version, self.model.ir_version
        )?;
        for (proto, tensor) in graph.initializer.iter().zip(&self.tensors) {
            let content = if tensor.len() <= 4 {
                format!("{tensor:?}")
            } else {
                format!("{}{:?}", tensor.dtype(), tensor.shape())
            };
            writeln!(f, "initializer {}: {content}", proto.name.escape_debug())?;
        }
        self.write_graph(f, graph, "")
    }
}

fn declaration(info: &ValueInfo) -> String {
    let Some(tensor) = info.ty.as_ref().and_then(|ty| ty.tensor.as_ref()) else {
        return String::new();
    };
    let axes = tensor.shape.iter().flat_map(|shape| &shape.dim);
    let axes: Vec<_> = axes
        .map(|dim| {
            dim.value
                .map(|size| size.to_string())
                .or(dim.param.clone())
                .unwrap_or("?".into())
        })
        .collect();
    let dtype = format!("{:?}", tensor.elem_type()).to_lowercase();
    format!("{}: {dtype}[{}]", info.name, axes.join(", "))
        .escape_debug()
        .to_string()
}

fn setting(attribute: &Attribute) -> Option<String> {
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let value = match attribute.kind() {
        AttributeKind::Float => attribute.float().to_string(),
        AttributeKind::Int => attribute.int().to_string(),
        AttributeKind::String => text(attribute.string()),
        AttributeKind::Floats => format!("{:?}", attribute.floats),
        AttributeKind::Ints => format!("{:?}", attribute.ints),
        AttributeKind::Strings => {
            format!(
                "{:?}",
                attribute
                    .strings
                    .iter()
                    .map(|bytes| text(bytes))
                    .collect::<Vec<_>>()
            )
        }
        AttributeKind::Undefined
        | AttributeKind::Tensor
        | AttributeKind::Graph
        | AttributeKind::Type => return None,
    };
    Some(format!(" {}={value}", attribute.name))
}

impl Encoded {
    fn write_graph(&self, f: &mut Formatter<'_>, graph: &GraphProto, indent: &str) -> fmt::Result {
        graph
            .input
            .iter()
            .try_for_each(|info| writeln!(f, "{indent}input {}", declaration(info)))?;
        for node in &graph.node {
            let [outputs, inputs] = [&node.output, &node.input]
                .map(|names| names.join(", ").escape_debug().to_string());
            let literal = self
                .literals
                .get(&outputs)
                .map(|tensor| format!(" value={tensor:?}"));
            let settings: String = node
                .attribute
                .iter()
                .filter_map(setting)
                .chain(literal)
                .collect();
            let comment = if node.doc_string.is_empty() {
                ""
            } else {
                "  # "
            };
            writeln!(
                f,
                "{indent}{outputs} = {}({inputs}){settings}{comment}{}",
                node.op_type,
                node.doc_string.escape_debug()
            )?;
            for (name, inner) in node
                .attribute
                .iter()
                .filter_map(|attribute| Some((&attribute.name, attribute.graph.as_ref()?)))
            {
                writeln!(f, "{indent}  {name}")?;
                self.write_graph(f, inner, &format!("{indent}    "))?;
            }
        }
        graph
            .output
            .iter()
            .try_for_each(|info| writeln!(f, "{indent}output {}", declaration(info)))
    }
}
