//! The operators that move elements along axes, or by indices.

use unspool_ir::{DType, Dim, Node, Reduction, Result, ValueId, ensure};

use crate::messages::Setting::{Ints, Text};
use crate::messages::on;
use crate::shapes::Entry;
use crate::writer::Writer;

impl Writer<'_> {
    pub fn with_axis(&mut self, op_type: &'static str, x: &str, axis: usize) -> String {
        let axes = self.constant(vec![axis as i64].into());
        self.add(op_type, &[x, &axes])
    }

    pub fn size(&mut self, x: &str, axis: usize) -> String {
        let shape = self.add("Shape", &[x]);
        let axis = self.number(DType::I64, axis as i64);
        self.add("Gather", &[&shape, &axis])
    }

    /// Merges with the transposes that this crate puts around recurrent layers and products.
    pub fn transpose(&mut self, x: &str, mut order: Vec<usize>) -> String {
        let mut source = x.to_string();
        if let Some(inner) = self.producer(x, "Transpose") {
            order
                .iter_mut()
                .for_each(|axis| *axis = inner.attribute[0].ints[*axis] as usize);
            source.clone_from(&inner.input[0]);
        }
        if order.is_sorted() {
            source
        } else {
            self.add_with("Transpose", &[&source], vec![("perm", Ints(order))])
        }
    }

    pub fn slice(&mut self, node: &Node, x: &str, axis: usize) -> String {
        let [start, end, mut step] = [1, 2, 3].map(|at| self.vector_of(&node.inputs[at..=at]));
        let axis = self.constant(vec![axis as i64].into());
        if self.graph.integer(node.inputs[3]) == Some(1) {
            step.clear();
        }
        self.add("Slice", &[x, &start, &end, &axis, &step])
    }

    /// `GatherElements` does not broadcast.
    pub fn gather_along(&mut self, node: &Node, axis: usize) -> String {
        let x = self.covering(node.inputs[0], node.inputs[1], axis);
        let indices = self.covering(node.inputs[1], node.inputs[0], axis);
        self.add_with("GatherElements", &[&x, &indices], on(axis))
    }

    /// `value`, broadcast against `other` on every axis but one.
    fn covering(&mut self, value: ValueId, other: ValueId, axis: usize) -> String {
        let graph = self.graph;
        let (own, theirs) = (self.name(value), self.name(other));
        let pairs = graph
            .shape(value)
            .iter()
            .zip(graph.shape(other))
            .enumerate();
        let entry = |(index, (mine, dim)): (usize, (&Dim, &Dim))| match dim.fixed() {
            _ if index == axis || mine == dim => Entry::Number(1),
            Some(size) => Entry::Number(size),
            None => Entry::Scalar(self.size(&theirs, index)),
        };
        let entries: Vec<_> = pairs.map(entry).collect();
        if entries
            .iter()
            .all(|entry| matches!(entry, Entry::Number(1)))
        {
            return own;
        }
        let shape = self.vector(&entries);
        self.add("Expand", &[&own, &shape])
    }

    pub fn scatter(
        &mut self,
        axis: usize,
        reduction: Option<Reduction>,
        inputs: &[&str],
    ) -> Result<String> {
        let mut settings = on(axis);
        if let Some(reduction) = reduction {
            let (name, since) = match reduction {
                Reduction::Sum => ("add", 16),
                Reduction::Product => ("mul", 16),
                Reduction::Max => ("max", 18),
                Reduction::Min => ("min", 18),
            };
            ensure!(
                self.opset >= since,
                Unsupported,
                "the reduction '{name}' needs opset {since}, found {}",
                self.opset
            );
            settings.push(("reduction", Text(name)));
        }
        Ok(self.add_with("ScatterElements", inputs, settings))
    }
}
