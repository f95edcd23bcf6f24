//! Counts a file's operators, and refuses all those that are not read in one message.

use std::collections::BTreeMap;

use unspool_ir::{Result, ensure};
use unspool_onnx_proto::{GraphProto, NodeProto};

use crate::nodes::{for_each_graph, is_standard, label, operator_name};
use crate::ops;

/// Each operator with its first node and the number of its nodes.
pub(crate) struct Census<'g>(BTreeMap<String, (&'g NodeProto, usize)>);

/// What to do about an operator that is not read.
fn advice(node: &NodeProto) -> &'static str {
    if node.domain.starts_with("com.microsoft.nchwc") || node.domain.starts_with("com.ms.internal")
    {
        "ONNX Runtime wrote this file for one processor: save it at the level ORT_ENABLE_EXTENDED or below, or use the file that it was made from"
    } else if node.domain == "com.microsoft" {
        "Use the file from before ONNX Runtime optimised or quantised it"
    } else if is_standard(&node.domain) {
        "Write that part of the model with the operators in docs/operators.md, or cut it off with onnx.utils.extract_model"
    } else {
        "Export a custom operator as a model-local function of standard ones, or cut it off with onnx.utils.extract_model"
    }
}

impl<'g> Census<'g> {
    pub fn of(graph: &'g GraphProto) -> Self {
        let mut operators = BTreeMap::new();
        for_each_graph(graph, &mut |graph| {
            for node in &graph.node {
                operators
                    .entry(operator_name(node).into())
                    .or_insert((node, 0))
                    .1 += 1;
            }
        });
        Self(operators)
    }

    pub fn counts(&self) -> BTreeMap<String, usize> {
        (self.0.iter())
            .map(|(name, &(_, count))| (name.clone(), count))
            .collect()
    }

    pub fn refuse_unsupported(&self, opset: i64) -> Result<()> {
        let mut refused = Vec::new();
        let mut remedies = Vec::new();
        for (name, &(node, _)) in &self.0 {
            let (reason, remedy) = match ops::find(name) {
                Some(&(_, since, _)) if opset < since => (
                    format!(", in opset {opset}; it is read from {since} on"),
                    "Raise the file's opset with onnx.version_converter",
                ),
                Some(_) => continue,
                None => (String::new(), advice(node)),
            };
            refused.push(format!(
                "{} (first at node '{}'{reason})",
                name.escape_debug(),
                label(node).escape_debug()
            ));
            if !remedies.contains(&remedy) {
                remedies.push(remedy);
            }
        }
        ensure!(
            refused.is_empty(),
            Unsupported,
            "unsupported operators: {}. {}",
            refused.join(", "),
            remedies.join(". ")
        );
        Ok(())
    }
}
