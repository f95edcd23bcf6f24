//! Branches, loops and checks.

use unspool_ir::{DType, Node, Result, ValueId};

use crate::messages::Setting::Int;
use crate::writer::Writer;

impl Writer<'_> {
    pub fn branch(&mut self, node: &Node, condition: &str) -> Result<Vec<String>> {
        let sides = vec![
            ("then_branch", self.subgraph(node, node.side(true))?),
            ("else_branch", self.subgraph(node, node.side(false))?),
        ];
        Ok(self.add_many("If", &[condition], sides, node.outputs.len()))
    }

    pub fn repeat(&mut self, node: &Node, inputs: &[&str]) -> Result<Vec<String>> {
        let parts = node.loop_parts();
        let body = self.subgraph(node, parts.body)?;
        let mut inputs = inputs.to_vec();
        // ONNX leaves out the count of a loop that only its condition ends.
        if self.graph.integer(parts.max_trips) == Some(i64::MAX) {
            inputs[0] = "";
        }
        let mut outputs = self.add_many("Loop", &inputs, vec![("body", body)], node.outputs.len());
        self.restore_row_shapes(parts, &mut outputs);
        Ok(outputs)
    }

    /// ONNX has no assertion, but an index out of range is an error, and runtimes quote the node's name.
    pub fn check(&mut self, x: &str, condition: ValueId, message: &str) -> String {
        let holds = self.name(condition);
        let fails = self.add("Not", &[&holds]);
        let mut failures = self.cast(&fails, DType::I64);
        if !self.graph.shape(condition).is_empty() {
            failures = self.add_with("ReduceSum", &[&failures], vec![("keepdims", Int(0))]);
        }
        // A gather that moves no element may not look at its index, and `x` may be empty.
        let only_zero = self.constant(vec![0_i64].into());
        let zero = self.add_with("Gather", &[&only_zero, &failures], vec![]);
        if let Some(node) = self.producer(&zero, "Gather") {
            node.name = format!("{}: {message}", node.name);
        }
        let only_x = self.with_axis("Unsqueeze", x, 0);
        self.add("Gather", &[&only_x, &zero])
    }
}
