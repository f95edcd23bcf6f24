//! Operators that treat each position of the ragged axis alone, and so run on rows as they are.

use std::rc::Rc;

use unspool_ir::{AxisUse, Node, Op, ValueId, Var};

use super::Joiner;
use super::layout::{Layout, Rows, Spacing};

impl<'g> Joiner<'g> {
    /// The axis of the result that every ragged operand's axis becomes.
    fn kept_axis(&self, node: &Node) -> Option<usize> {
        let result = self.source.shape(node.outputs[0]);
        let mut kept = None;
        for (operand, &input) in node.inputs.iter().enumerate() {
            let Some(axis) = self.ragged_axis(input) else {
                continue;
            };
            let AxisUse::Kept(to) = self.source.axis_use(node, operand, axis) else {
                return None;
            };
            if result[to] != self.source.shape(input)[axis] || *kept.get_or_insert(to) != to {
                return None;
            }
        }
        kept
    }

    /// The axis of an `Iota` or an `Expand` that is as long as some ragged axis.
    fn made_axis(&self, node: &Node) -> Option<usize> {
        let mut dims = self.source.shape(node.outputs[0]).iter();
        let is_maker =
            matches!(node.op, Op::Iota | Op::Expand) && self.even(node.inputs[0]).is_some();
        dims.position(|dim| is_maker && self.layouts.contains_key(dim))
    }

    /// The layout that a node works in. Gaps stay while a window will need them, and never reach an
    /// operator that their content could make fail.
    fn common_layout(&mut self, node: &Node, axis: usize) -> Option<Rc<Layout<'g>>> {
        let dim = &self.source.shape(node.outputs[0])[axis];
        let operands: Vec<_> = node
            .inputs
            .iter()
            .filter_map(|&input| self.rows_of(input))
            .collect();
        let Some(first) = operands.first() else {
            return self.layouts.get(dim).cloned();
        };
        let layouts = operands.iter().map(|rows| &rows.layout);
        let widest = layouts.max_by_key(|layout| layout.spacing.map(|it| it.gap))?;
        let is_float = self.source.ty(node.outputs[0]).dtype()?.is_float();
        let may_fail = node.op.hazard().is_some() && !(node.op.is_elementwise() && is_float);
        let wastes_gaps = matches!(node.op, Op::MatMul { .. } | Op::Conv { .. })
            && self.windows.need(node.outputs[0]) == Spacing::NONE;
        let reads_rows = node
            .inputs
            .get(1)
            .is_some_and(|&it| self.ragged_axis(it).is_some());
        if may_fail && reads_rows || wastes_gaps {
            return Some(self.layout(dim, first.layout.lengths));
        }
        Some(widest.clone())
    }

    /// A value of each example, repeated on each of its rows along an axis where it has size 1.
    pub(super) fn spread(each: Var<'g>, axis: usize, layout: &Layout<'g>) -> Var<'g> {
        layout.by_row(each.squeeze(axis + 1)).move_axis(0, axis)
    }

    /// An operand that has no ragged axis, for a node whose result is joined along `axis`.
    fn even_operand(
        &self,
        node: &Node,
        operand: usize,
        axis: usize,
        layout: &Layout<'g>,
    ) -> Option<Var<'g>> {
        let value = self.even(node.inputs[operand])?;
        let is_size = match node.op {
            Op::Iota => true,
            Op::Reshape | Op::Expand => operand == axis + 1,
            _ => false,
        };
        let meets_axis = |own| self.source.axis_use(node, operand, own) == AxisUse::Kept(axis);
        let broadcasts = node.op.is_elementwise() || node.op == Op::Expand && operand == 0;
        if is_size {
            Some(layout.total)
        } else if (0..value.rank()).any(meets_axis) {
            None
        } else if !value.each {
            Some(value.data)
        } else {
            let rank = self.source.shape(node.outputs[0]).len();
            broadcasts.then(|| Self::spread(value.with_rank(rank).data, axis, layout))
        }
    }

    /// A check passes its operand through, whatever form its condition has.
    fn check(&mut self, node: &Node, [x, condition]: [ValueId; 2]) -> Option<()> {
        let holds = match self.even(condition) {
            Some(value) => value.data,
            None => self.compact_rows_of(condition)?.data,
        };
        let checked = |data| self.draft.apply(node.op.clone(), &[data, holds]);
        if let Some(rows) = self.rows.get(&x) {
            return self.set_rows(node, rows.with(checked(rows.data)));
        }
        let value = self.batcher.get(x);
        self.batcher
            .set(node.outputs[0], value.with(checked(value.data)));
        Some(())
    }

    pub(super) fn row_wise(&mut self, node: &'g Node) -> Option<()> {
        match node.op {
            Op::Check(_) => return self.check(node, [node.inputs[0], node.inputs[1]]),
            Op::Recurrent(_) | Op::Scan(_) => return None,
            _ => {}
        }
        let axis = self.kept_axis(node).or_else(|| self.made_axis(node))?;
        let layout = self.common_layout(node, axis)?;
        let mut operands = Vec::new();
        for (operand, &input) in node.inputs.iter().enumerate() {
            operands.push(match self.rows_of(input) {
                Some(rows) if node.op == Op::Reshape => rows.moved_to(&layout).data,
                Some(rows) => self.sized_like(&rows.moved_to(&layout)),
                None => self.even_operand(node, operand, axis, &layout)?,
            });
        }
        if node.op == Op::Reshape {
            operands[axis + 1] = operands[0].size(self.ragged_axis(node.inputs[0])?);
        }
        let results = match node.op {
            Op::Iota => vec![layout.tables().positions],
            _ => self.draft.apply_many(node.op.clone(), &operands),
        };
        for (&output, data) in node.outputs.iter().zip(results) {
            let layout = layout.clone();
            self.rows.insert(output, Rows { data, axis, layout });
        }
        Some(())
    }

    /// The data, with a type that says that its axis has the layout's size. Only then does it fuse
    /// with the others of that layout.
    fn sized_like(&self, rows: &Rows<'g>) -> Var<'g> {
        let total = rows.layout.total;
        if self.draft.dim(rows.data, rows.axis) == self.draft.content(total) {
            return rows.data;
        }
        rows.data.unflatten(rows.axis, [total])
    }
}
