//! Vectors of sizes, which ONNX takes where the graph has scalars, and reshaping to them.

use unspool_ir::{DType, Dim, Node, ValueId};

use crate::messages::Setting::Int;
use crate::messages::on;
use crate::writer::Writer;

/// One entry of a vector of sizes.
pub(crate) enum Entry {
    Number(i64),
    Scalar(String),
}

impl Writer<'_> {
    fn entry(&mut self, scalar: ValueId) -> Entry {
        self.graph
            .integer(scalar)
            .map_or_else(|| Entry::Scalar(self.name(scalar)), Entry::Number)
    }

    pub fn vector_of(&mut self, scalars: &[ValueId]) -> String {
        let entries: Vec<_> = scalars.iter().map(|&scalar| self.entry(scalar)).collect();
        self.vector(&entries)
    }

    pub fn vector(&mut self, entries: &[Entry]) -> String {
        let number = |entry: &Entry| {
            if let Entry::Number(number) = entry {
                Some(*number)
            } else {
                None
            }
        };
        let part = |run: &[Entry]| match run {
            [Entry::Scalar(scalar)] => self.with_axis("Unsqueeze", scalar, 0),
            numbers => self.constant(Vec::from_iter(numbers.iter().filter_map(number)).into()),
        };
        let parts: Vec<_> = entries
            .chunk_by(|a, b| number(a).and(number(b)).is_some())
            .map(part)
            .collect();
        match &parts[..] {
            [] => self.constant(Vec::<i64>::new().into()),
            [only] => only.clone(),
            _ => self.add_with(
                "Concat",
                &parts.iter().map(String::as_str).collect::<Vec<_>>(),
                on(0),
            ),
        }
    }

    /// Uses ONNX's 0 (the same size) and -1 (the rest) where they make the shape a constant.
    pub fn reshape(&mut self, node: &Node, x: &str) -> String {
        let from = self.graph.shape(node.inputs[0]);
        let to = self.graph.shape(node.outputs[0]);
        let positive = |dim: &Dim| dim.fixed().filter(|&size| size > 0);
        // Only one size can be the rest, and then none of the others may be 0.
        let has_rest = to.iter().filter(|dim| positive(dim).is_none()).count() == 1;
        let code = |(axis, dim): (usize, &Dim)| {
            let same = (from.get(axis) == Some(dim)).then_some(0);
            positive(dim).or(same).or(has_rest.then_some(-1))
        };
        if let Some(codes) = to.iter().enumerate().map(code).collect::<Option<Vec<_>>>() {
            let shape = self.constant(codes.into());
            return self.add("Reshape", &[x, &shape]);
        }
        let sizes: Vec<_> = node.inputs[1..]
            .iter()
            .map(|&size| self.entry(size))
            .collect();
        self.reshape_exactly(x, &sizes)
    }

    /// Reshapes to `sizes`, in which 0 means 0.
    pub fn reshape_exactly(&mut self, x: &str, sizes: &[Entry]) -> String {
        let shape = self.vector(sizes);
        if self.opset >= 14 {
            return self.add_with("Reshape", &[x, &shape], vec![("allowzero", Int(1))]);
        }
        // Before `allowzero`, only -1 can give a size of 0. It stands for the first, and the others
        // are 1 until they are broadcast to 0.
        let [rest, zero, one] = [-1, 0, 1].map(|number| self.number(DType::I64, number));
        let is_zero = self.add("Equal", &[&shape, &zero]);
        let zeros = self.cast(&is_zero, DType::I64);
        let zeros_so_far = self.add("CumSum", &[&zeros, &zero]);
        let is_first = self.add("Equal", &[&zeros_so_far, &one]);
        let stand_ins = self.add("Where", &[&is_first, &rest, &one]);
        let codes = self.add("Where", &[&is_zero, &stand_ins, &shape]);
        let reshaped = self.add("Reshape", &[x, &codes]);
        self.add("Expand", &[&reshaped, &shape])
    }
}
