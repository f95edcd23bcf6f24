//! The shape of what a loop collects.
//!
//! After no trips, ONNX Runtime gives 0 for each size of a row that is not declared. So an export
//! computes those sizes outside the loop, as its first trip would have them, and reshapes to them.

use std::collections::HashMap;

use unspool_ir::{Arithmetic, Binary, DType, Dim, LoopParts, Node, Op, ValueId};

use crate::shapes::Entry;
use crate::writer::Writer;

impl Writer<'_> {
    /// Gives each collected value among `outputs`, which are all of a loop's, its shape.
    pub fn restore_row_shapes(&mut self, parts: LoopParts, outputs: &mut [String]) {
        let graph = self.graph;
        let is_declared = |&row: &ValueId| graph.shape(row).iter().all(|dim| dim.fixed().is_some());
        if parts.rows.iter().all(is_declared) {
            return;
        }
        let mut first_trip = FirstTrip::new(self, parts);
        for (output, row) in outputs[parts.finals.len()..].iter_mut().zip(parts.rows) {
            if is_declared(row) {
                continue;
            }
            let mut sizes = vec![Entry::Scalar(first_trip.writer.size(output, 0))];
            for (axis, dim) in graph.shape(*row).iter().enumerate() {
                sizes.push(match dim.fixed() {
                    Some(size) => Entry::Number(size),
                    None => Entry::Scalar(
                        dim.evaluate(&mut first_trip)
                            .unwrap_or_else(|| first_trip.writer.size(output, 1 + axis)),
                    ),
                });
            }
            *output = first_trip.writer.reshape_exactly(output, &sizes);
        }
    }
}

/// Writes the sizes that a loop's first trip has. Those that nothing reads are pruned later.
struct FirstTrip<'a, 'g> {
    writer: &'a mut Writer<'g>,
    /// The body's first value. Earlier ones are outside the loop.
    counter: ValueId,
    /// What each carried value starts as.
    initial: HashMap<ValueId, ValueId>,
    /// The sizes in the body that the types have no expression for, from broadcasts and slices.
    computed: HashMap<(ValueId, usize), String>,
}

impl<'a, 'g> FirstTrip<'a, 'g> {
    fn new(writer: &'a mut Writer<'g>, parts: LoopParts) -> Self {
        let carried = parts.params.iter().copied();
        let mut first_trip = Self {
            writer,
            counter: parts.trip,
            initial: carried.zip(parts.initial.iter().copied()).collect(),
            computed: HashMap::new(),
        };
        for inner in &parts.body.nodes {
            first_trip.note_broadcasts(inner);
            if let Op::Slice(axis) = inner.op
                && let Some(size) = first_trip.sliced(inner, axis)
            {
                first_trip.computed.insert((inner.outputs[0], axis), size);
            }
        }
        first_trip
    }

    fn note_broadcasts(&mut self, node: &Node) {
        if !node.op.broadcasts() {
            return;
        }
        let graph = self.writer.graph;
        let result = node.outputs[0];
        let shape = graph.shape(result);
        for (axis, dim) in shape.iter().enumerate() {
            if dim.source() != Some((result, Some(axis))) {
                continue;
            }
            let shapes = node.inputs.iter().map(|&operand| graph.shape(operand));
            let aligned = shapes.filter_map(|own| own.iter().rev().nth(shape.len() - 1 - axis));
            if let Some(size) = self.broadcast(aligned) {
                self.computed.insert((result, axis), size);
            }
        }
    }

    fn broadcast<'d>(&mut self, mut dims: impl Iterator<Item = &'d Dim>) -> Option<String> {
        let mut size = dims.next()?.evaluate(self)?;
        for dim in dims {
            let other = dim.evaluate(self)?;
            let one = self.number(1);
            let yields = self.writer.add("Equal", &[&size, &one]);
            size = self.writer.add("Where", &[&yields, &other, &size]);
        }
        Some(size)
    }

    /// The size of a slice whose bounds may have either sign: that of the same slice of a range.
    fn sliced(&mut self, slice: &Node, axis: usize) -> Option<String> {
        let graph = self.writer.graph;
        let result = slice.outputs[0];
        if graph.shape(result)[axis].source() != Some((result, Some(axis))) {
            return None;
        }
        let step = graph.integer(slice.inputs[3])?;
        let size = graph.shape(slice.inputs[0])[axis].evaluate(self)?;
        let [start, end] = [1, 2].map(|at| {
            let bound = graph.content(slice.inputs[at]).evaluate(self)?;
            Some(self.writer.vector(&[Entry::Scalar(bound)]))
        });
        let [axes, steps] = [0, step].map(|number| self.writer.vector(&[Entry::Number(number)]));
        let [zero, one] = [0, 1].map(|number| self.number(number));
        let range = self.writer.add("Range", &[&zero, &size, &one]);
        let part = self
            .writer
            .add("Slice", &[&range, &start?, &end?, &axes, &steps]);
        Some(self.writer.size(&part, 0))
    }

    /// The value outside the loop that `value` is in the first trip.
    fn outside(&self, value: ValueId) -> Option<ValueId> {
        if value < self.counter {
            Some(value)
        } else {
            self.initial.get(&value).copied()
        }
    }
}

impl Arithmetic for FirstTrip<'_, '_> {
    type Number = String;

    fn number(&mut self, number: i64) -> String {
        self.writer.number(DType::I64, number)
    }

    fn size(&mut self, value: ValueId, axis: usize) -> Option<String> {
        if value == self.counter {
            return Some(self.number(0));
        }
        let Some(outer) = self.outside(value) else {
            return self.computed.get(&(value, axis)).cloned();
        };
        let name = self.writer.name(outer);
        let is_counter = self.writer.graph.ty(outer).ranks() == 1;
        Some(if is_counter {
            name
        } else {
            self.writer.size(&name, axis)
        })
    }

    fn content(&mut self, value: ValueId) -> Option<String> {
        let name = self.writer.name(self.outside(value)?);
        Some(self.writer.cast(&name, DType::I64))
    }

    fn binary(&mut self, function: Binary, a: String, b: String) -> String {
        self.writer.binary(function, &a, &b, DType::I64)
    }
}
