//! Which sides of a branch cannot fault even when no example takes them.
//!
//! Those need no guard, and so cost a GPU no readback. Bad indices, zero divisors and failed checks
//! are masked anyway. What is left is sizes that do not fit, and loops.

use unspool_ir::{Block, Dim, Lanes, Node, Op};

use super::Batcher;

/// Whether shapes broadcast whatever their sizes turn out to be.
fn always_broadcast(shapes: &[&[Dim]]) -> bool {
    let fit = |a: &[Dim], b: &[Dim]| {
        let mut pairs = a.iter().rev().zip(b.iter().rev());
        pairs.all(|(a, b)| a == b || a.is(1) || b.is(1))
    };
    shapes.iter().all(|a| shapes.iter().all(|b| fit(a, b)))
}

/// Whether a size is neither negative nor as large as some number in the data says.
fn is_tame(size: &Dim) -> bool {
    size.is_natural() && !size.reads_data()
}

impl Batcher<'_> {
    pub(super) fn is_harmless(&self, side: &Block) -> bool {
        side.nodes.iter().all(|node| self.always_fits(node))
    }

    /// Whether a node is valid for all the operands that their types allow.
    #[deny(clippy::wildcard_enum_match_arm)]
    fn always_fits(&self, node: &Node) -> bool {
        let source = self.rewriter.source;
        let shapes: Vec<_> = node.inputs.iter().map(|&id| source.shape(id)).collect();
        let x = shapes.first().copied().unwrap_or_default();
        let result = source.shape(node.outputs[0]);
        let is_fixed = |dims: &[Dim]| dims.iter().all(|dim| dim.fixed().is_some());
        let has_element = |axis: usize| x[axis].fixed().is_some_and(|size| size > 0);
        let agree_beside = |axis: usize| {
            let agrees = |shape: &[Dim]| (0..x.len()).all(|at| at == axis || shape[at] == x[at]);
            shapes.iter().all(|shape| agrees(shape))
        };
        match &node.op {
            Op::Constant(_)
            | Op::Undefined { .. }
            | Op::Check(_)
            | Op::Size(_)
            | Op::Rank
            | Op::Seed
            | Op::Unary(_)
            | Op::Cast(_)
            | Op::Unsqueeze(_)
            | Op::Transpose(_) => true,
            Op::Binary(_) | Op::Select => always_broadcast(&shapes),
            Op::Iota => result.iter().all(is_tame),
            Op::Reshape => {
                let count = Dim::product(x);
                result.iter().all(is_tame) && count != Dim::Unknown && count == Dim::product(result)
            }
            Op::Expand => {
                let mut pairs = x.iter().rev().zip(result.iter().rev());
                result.iter().all(is_tame) && pairs.all(|(from, to)| from.is(1) || from == to)
            }
            Op::Squeeze(axis) => x[*axis].is(1),
            Op::Slice(_) => source.integer(node.inputs[3]).is_some(),
            Op::Concat(axis) => agree_beside(*axis),
            Op::Gather(axis) => has_element(*axis) || self.takes_step_of_outer(node, *axis),
            Op::GatherAlong(axis) | Op::Scatter(axis, _) => {
                has_element(*axis) && shapes.iter().all(|shape| is_fixed(shape))
            }
            Op::Lanes(axis, function) => match function {
                Lanes::ArgBest { .. } => has_element(*axis),
                Lanes::TopK { .. } => has_element(*axis) && result[*axis].fixed().is_some(),
                Lanes::Reduce(_)
                | Lanes::CumSum
                | Lanes::Softmax { .. }
                | Lanes::Normalize { .. } => true,
            },
            Op::MatMul {
                transpose_a,
                transpose_b,
            } => {
                let (a_outer, a) = shapes[0].split_at(shapes[0].len() - 2);
                let (b_outer, b) = shapes[1].split_at(shapes[1].len() - 2);
                a[usize::from(!transpose_a)] == b[usize::from(*transpose_b)]
                    && always_broadcast(&[a_outer, b_outer])
            }
            Op::Conv { .. } | Op::Pool { .. } | Op::Recurrent(_) | Op::Scan(_) => {
                shapes.iter().all(|shape| is_fixed(shape))
            }
            // An inner side's placeholder does not have the sizes that its type says.
            Op::If => node.blocks.iter().all(|side| {
                let is_placeholder = |node: &Node| matches!(node.op, Op::Undefined { .. });
                self.is_harmless(side) && !side.nodes.iter().any(|node| is_placeholder(node))
            }),
            Op::AssumeRank(_) | Op::Loop | Op::Pack | Op::Unpack | Op::Tuple(_) | Op::List(_) => {
                false
            }
        }
    }

    /// Whether a gather takes the present step of a tensor from outside the loop that runs over it.
    fn takes_step_of_outer(&self, gather: &Node, axis: usize) -> bool {
        let [sequence, index] = [0, 1].map(|at| gather.inputs[at]);
        let size = &self.rewriter.source.shape(sequence)[axis];
        sequence < index && self.counts_below(index, size)
    }
}
