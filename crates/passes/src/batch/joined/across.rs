//! Operators that work across the positions of the ragged axis, and must keep the examples apart.

use std::rc::Rc;

use unspool_ir::internal::VarInternals;
use unspool_ir::{Dim, Node, Op, ValueId, Var};

use super::Joiner;
use super::layout::{Layout, Rows};
use crate::batch::layout::Span;
use crate::batch::value::{Value, column, same};
use crate::lengths::from_start;

/// An operand of a `Concat`, as rows.
struct Part<'g> {
    data: Var<'g>,
    /// Each example's first row, or a scalar for all.
    starts: Var<'g>,
    /// Each example's number of rows, or a scalar for all.
    lengths: Var<'g>,
}

impl<'g> Joiner<'g> {
    /// Translates a node, if it has a rule. `None` leaves it to the batcher, on padded operands.
    pub(super) fn across(&mut self, node: &'g Node) -> Option<()> {
        match &node.op {
            Op::Size(axis) => self.size(node, *axis),
            Op::Reshape => self.reshape(node),
            Op::Slice(axis) => self.slice(node, *axis),
            Op::Concat(axis) => self.concat(node, *axis),
            Op::Gather(axis) => self.pick(node, *axis),
            Op::Lanes(axis, function) => self.lanes(node, *axis, *function),
            Op::MatMul {
                transpose_a,
                transpose_b,
            } => self.weighted_sum(node, [*transpose_a, *transpose_b]),
            Op::Conv { .. } | Op::Pool { .. } => self.window(node),
            Op::Recurrent(layer) => self.recurrent(node, layer),
            Op::Scan(scan) => self.scan(node, scan),
            _ => None,
        }
    }

    /// A value's rows, if `axis` is its ragged one.
    pub(super) fn rows_along(&mut self, value: ValueId, axis: usize) -> Option<Rows<'g>> {
        (self.ragged_axis(value)? == axis).then(|| self.rows_of(value))?
    }

    /// The compact layout of a node's result, unless its size there is fixed.
    fn result_layout(
        &mut self,
        node: &Node,
        axis: usize,
        lengths: Var<'g>,
    ) -> Option<Rc<Layout<'g>>> {
        let dim = &self.source.shape(node.outputs[0])[axis];
        dim.fixed()
            .is_none()
            .then(|| self.layout(dim, lengths.expand([self.batcher.count])))
    }

    fn size(&mut self, node: &Node, axis: usize) -> Option<()> {
        let rows = self.rows_of(node.inputs[0])?;
        if axis == rows.axis {
            self.set_each(node.outputs[0], rows.layout.lengths);
        } else {
            let size = Value::shared(rows.data.size(axis));
            self.batcher.set(node.outputs[0], size);
        }
        Some(())
    }

    /// A reshape that merges the ragged axis with those after it, or splits them off.
    fn reshape(&mut self, node: &Node) -> Option<()> {
        let from = self.ragged_axis(node.inputs[0])?;
        let sizes: Vec<_> = node.inputs[1..]
            .iter()
            .map(|&size| self.even(size))
            .collect::<Option<_>>()?;
        let mut ragged = (0..sizes.len()).filter(|&at| sizes[at].each);
        let axis = ragged.next().filter(|_| ragged.next().is_none())?;
        let [before, dims] =
            [node.inputs[0], node.outputs[0]].map(|value| self.source.shape(value));
        if !same(&Dim::product(&before[..from]), &Dim::product(&dims[..axis])) {
            return None;
        }
        let rows = self.compact_rows_of(node.inputs[0])?;
        let lengths = self.batcher.extent(&dims[axis], &sizes[axis]).lengths?;
        let layout = self.result_layout(node, axis, lengths)?;
        let mut sizes: Vec<_> = sizes.iter().map(|size| size.data).collect();
        let elements = |rows: Var<'g>, inner: &[Var<'g>]| rows * rows.size_product(inner.to_vec());
        let given = elements(rows.layout.lengths, &rows.data.sizes()[from + 1..]);
        let wanted = elements(layout.lengths, &sizes[axis + 1..]);
        let message = "the sizes do not have as many elements as the tensor";
        let data = self.draft.check(rows.data, given.equal(wanted), message);
        sizes[axis] = layout.total;
        let data = self
            .draft
            .apply(Op::Reshape, &[&[data], &sizes[..]].concat());
        self.set_rows(node, Rows { data, axis, layout })
    }

    fn slice(&mut self, node: &Node, axis: usize) -> Option<()> {
        let bound = |at: usize| Some(self.even(node.inputs[at])?.data);
        let (start, end, step) = (bound(1)?, bound(2)?, bound(3)?);
        let rows = self.rows_along(node.inputs[0], axis)?;
        let span = Span::new(rows.layout.lengths, start, end, step);
        let layout = self.result_layout(node, axis, span.length)?;
        let first = layout.by_row(rows.layout.starts + span.first);
        let places = first + layout.tables().positions * layout.by_row(span.step);
        let message = "a slice's step cannot be 0";
        let checked = self.draft.check(rows.data, !step.equal(0), message);
        let data = checked.gather(axis, places);
        self.set_rows(node, Rows { data, axis, layout })
    }

    fn part(&mut self, value: ValueId, axis: usize) -> Option<Part<'g>> {
        let Some(even) = self.even(value) else {
            let Rows { data, layout, .. } = self.rows_along(value, axis)?;
            return Some(Part {
                data,
                starts: layout.starts,
                lengths: layout.lengths,
            });
        };
        let lengths = even.padded(axis);
        let (data, starts) = if even.each {
            let data = even.data.move_axis(0, axis).flatten(axis, axis + 1);
            (data, self.batcher.g.range(self.batcher.count) * lengths)
        } else {
            (even.data, self.draft.int(0))
        };
        Some(Part {
            data,
            starts,
            lengths,
        })
    }

    /// Joins the parts as they are, and then gathers each example's rows from all of them.
    fn concat(&mut self, node: &Node, axis: usize) -> Option<()> {
        let parts = node.inputs.iter().map(|&part| self.part(part, axis));
        let parts: Vec<_> = parts.collect::<Option<_>>()?;
        let lengths = parts.iter().map(|part| part.lengths).reduce(|a, b| a + b)?;
        let layout = self.result_layout(node, axis, lengths)?;
        let positions = layout.tables().positions;
        // Where a part starts among all the rows, and where within its example.
        let (mut offset, mut first) = (self.draft.int(0), self.draft.int(0));
        // From each row's position in its example to its place among all the rows.
        let mut shift = None;
        for part in &parts {
            let own = layout.by_row(part.starts + offset - first);
            shift = Some(match shift {
                Some(earlier) => positions.lt(layout.by_row(first)).select(earlier, own),
                None => own,
            });
            offset = offset + part.data.size(axis);
            first = first + part.lengths;
        }
        let tensors: Vec<_> = parts.iter().map(|part| part.data).collect();
        let all = self.batcher.g.concat(axis, &tensors);
        let data = all.gather(axis, positions + shift?);
        self.set_rows(node, Rows { data, axis, layout })
    }

    /// A gather along the ragged axis, in which each example has only its own rows to pick from.
    fn pick(&mut self, node: &Node, axis: usize) -> Option<()> {
        // An index is checked only if it moves something.
        let shape = self.source.shape(node.inputs[0]);
        if !(0..shape.len()).all(|at| at == axis || shape[at].size() > Some(0)) {
            return None;
        }
        let rows = self.rows_along(node.inputs[0], axis)?;
        let draft = self.draft;
        // `own` lines up a number for each example with the indices.
        let picked = |indices: Var<'g>, own: &dyn Fn(Var<'g>) -> Var<'g>| {
            let size = own(rows.layout.lengths);
            let resolved = from_start(indices, size);
            let fit = resolved.ge(0) & resolved.lt(size);
            let resolved = draft.check(resolved, fit, "an index is out of range for its example");
            rows.data.gather(axis, resolved + own(rows.layout.starts))
        };
        if let Some(indices) = self.even(node.inputs[1]) {
            let rank = indices.rank();
            let all = picked(self.batcher.lifted(indices).data, &|numbers| {
                column(numbers, rank)
            });
            self.set_each(node.outputs[0], all.move_axis(axis, 0));
            return Some(());
        }
        let indices = self.compact_rows_of(node.inputs[1])?;
        let rank = indices.data.rank() - indices.axis;
        let data = picked(indices.data, &|numbers| {
            indices.layout.by_row(numbers).widen_to(rank)
        });
        let axis = axis + indices.axis;
        let layout = indices.layout;
        self.set_rows(node, Rows { data, axis, layout })
    }
}
