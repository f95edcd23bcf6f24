//! Reductions along a joined axis, and the operators that are made of them.

use unspool_ir::{Lanes, Node, Op, Reduction, Var};

use super::Joiner;
use super::layout::{Layout, Rows, Spacing};
use crate::batch::value::column;

/// A reduction combines blocks of this many rows, twice, before it pads what is left.
const REDUCED_BLOCK: usize = 16;

impl<'g> Joiner<'g> {
    /// `[batch, ...]`, with size 1 on the ragged axis.
    fn reduce(&self, mut rows: Rows<'g>, reduction: Reduction) -> Var<'g> {
        let axis = rows.axis;
        let identity = self.draft.constant(reduction.identity(rows.data.dtype()));
        let reduced = |data| {
            self.draft
                .apply(Op::Lanes(axis + 1, Lanes::Reduce(reduction)), &[data])
        };
        let in_blocks = Spacing {
            align: REDUCED_BLOCK,
            gap: 0,
        };
        for _ in 0..2 {
            let (spaced, blocks) = Layout::spaced(rows.layout.lengths, in_blocks);
            let layout = Layout::compact(blocks, blocks.sum(0));
            let sizes = [layout.total, self.draft.int(REDUCED_BLOCK as i64)];
            let filled = rows.moved_to(&spaced).filled(identity).data;
            let data = reduced(filled.unflatten(axis, sizes)).squeeze(axis + 1);
            rows = Rows { data, axis, layout };
        }
        reduced(rows.to_value().filled(identity).data)
    }

    pub(super) fn lanes(&mut self, node: &Node, axis: usize, function: Lanes) -> Option<()> {
        let rows = self.rows_along(node.inputs[0], axis)?;
        let x = rows.data;
        let by_row = |each| Self::spread(each, axis, &rows.layout);
        let reduce = |data, reduction| self.reduce(rows.with(data), reduction);
        let data = match function {
            Lanes::Reduce(reduction) => {
                let each = reduce(x, reduction);
                self.set_each(node.outputs[0], each);
                return Some(());
            }
            Lanes::Softmax { log } => {
                let shifted = x - by_row(reduce(x, Reduction::Max));
                let total = reduce(shifted.exp(), Reduction::Sum);
                if log {
                    shifted - by_row(total.log())
                } else {
                    shifted.exp() / by_row(total)
                }
            }
            Lanes::Normalize { epsilon } => {
                let count = column(rows.layout.lengths, x.rank()).cast(x.dtype());
                let centred = x - by_row(reduce(x, Reduction::Sum) / count);
                let variance = reduce(centred * centred, Reduction::Sum) / count;
                centred / by_row((variance + epsilon.0).sqrt())
            }
            Lanes::ArgBest { .. } | Lanes::TopK { .. } | Lanes::CumSum => return None,
        };
        self.set_rows(node, rows.with(data))
    }

    /// A product that sums over the ragged axis, of a matrix and one row or column of weights.
    pub(super) fn weighted_sum(&mut self, node: &Node, transposed: [bool; 2]) -> Option<()> {
        let [a, b] = [node.inputs[0], node.inputs[1]];
        let rank = self.source.shape(a).len();
        let [.., height, width] = self.source.shape(node.outputs[0]) else {
            return None;
        };
        let depths = [
            rank - 1 - usize::from(transposed[0]),
            rank - 2 + usize::from(transposed[1]),
        ];
        let agree = self.source.shape(b).len() == rank
            && self.source.shape(a)[depths[0]] == self.source.shape(b)[depths[1]];
        if !agree || !height.is(1) && !width.is(1) {
            return None;
        }
        let left = self.rows_along(a, depths[0])?;
        let right = self.rows_along(b, depths[1])?.moved_to(&left.layout);
        let axis = if height.is(1) { rank - 2 } else { rank - 1 };
        let data = left.data.move_axis(depths[0], axis) * right.data.move_axis(depths[1], axis);
        let layout = left.layout;
        let sums = self.reduce(Rows { data, axis, layout }, Reduction::Sum);
        self.set_each(node.outputs[0], sums);
        Some(())
    }
}
