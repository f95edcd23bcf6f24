//! The graph as a Graphviz drawing.

use crate::{Block, Graph, ValueId};

/// Draws a graph in Graphviz's DOT language. Names from the model appear only as quoted text.
pub fn to_dot(graph: &Graph) -> String {
    let mut drawing = Drawing {
        graph,
        text: "digraph model {\n".into(),
    };
    for (&value, input) in graph.body.params.iter().zip(&graph.inputs) {
        drawing.vertex(&id_of(value), &input.name, value, "ellipse");
    }
    for (value, constant) in graph.constants() {
        if let Some(name) = &constant.name {
            drawing.vertex(&id_of(value), name, value, "ellipse");
        }
    }
    drawing.block(&graph.body);
    for (index, (output, &value)) in graph.outputs.iter().zip(&graph.body.results).enumerate() {
        let id = format!("output{index}");
        drawing.vertex(&id, &output.name, value, "ellipse");
        drawing.edges(&[value], &id);
    }
    drawing.text + "}\n"
}

fn id_of(value: ValueId) -> String {
    format!("v{}", value.index())
}

struct Drawing<'a> {
    graph: &'a Graph,
    text: String,
}

impl Drawing<'_> {
    /// A vertex that shows a title, and the type of `value` below it.
    fn vertex(&mut self, id: &str, title: &str, value: ValueId, shape: &str) {
        // Graphviz reads backslash escapes and HTML entities inside quotes.
        let title = title
            .replace(char::is_control, " ")
            .replace('\\', "\\\\")
            .replace('"', "\\\"")
            .replace('&', "&amp;");
        let ty = self.graph.ty(value);
        self.text += &format!("  {id} [shape={shape}, label=\"{title}\\n{ty}\"];\n");
    }

    /// Constants without a name are not drawn, and all outputs of a node are its one vertex.
    fn edges(&mut self, values: &[ValueId], to: &str) {
        let graph = self.graph;
        for &value in values {
            if graph.constant(value).is_none_or(|it| it.name.is_some()) {
                let source = graph.definition(value).map_or(value, |it| it.outputs[0]);
                self.text += &format!("  {} -> {to};\n", id_of(source));
            }
        }
    }

    fn block(&mut self, block: &Block) {
        for node in &block.nodes {
            let Some(&result) = node.outputs.first() else {
                continue;
            };
            let id = id_of(result);
            self.vertex(&id, &node.op.name(), result, "box");
            self.edges(&node.inputs, &id);
            for (index, inner) in node.blocks.iter().enumerate() {
                self.text += &format!("  subgraph cluster_{id}_{index} {{\n");
                for &param in &inner.params {
                    self.vertex(&id_of(param), "parameter", param, "ellipse");
                }
                self.block(inner);
                self.text += "  }\n";
                self.edges(&inner.results, &id);
            }
        }
    }
}
