//! Computes sizes that the types know only as expressions, where no tensor is there to be asked.

use std::collections::HashMap;

use unspool_ir::{
    Arithmetic, Binary, Block, DType, Dim, Draft, LoopParts, Node, Op, Unary, ValueId, Var,
};

use super::Batcher;
use super::layout::Span;

/// Computes `dim` in `draft`. `leaf` gives a value's size on an axis or, with no axis, its content.
pub(super) fn compute<'g>(
    draft: &'g Draft,
    dim: &Dim,
    leaf: impl Fn(ValueId, Option<usize>) -> Option<Var<'g>>,
) -> Option<Var<'g>> {
    dim.evaluate(&mut InDraft { draft, leaf })
}

struct InDraft<'g, F> {
    draft: &'g Draft,
    leaf: F,
}

impl<'g, F: Fn(ValueId, Option<usize>) -> Option<Var<'g>>> Arithmetic for InDraft<'g, F> {
    type Number = Var<'g>;

    fn number(&mut self, number: i64) -> Var<'g> {
        self.draft.int(number)
    }

    fn size(&mut self, value: ValueId, axis: usize) -> Option<Var<'g>> {
        (self.leaf)(value, Some(axis))
    }

    fn content(&mut self, value: ValueId) -> Option<Var<'g>> {
        (self.leaf)(value, None).map(|content| content.cast(DType::I64))
    }

    fn binary(&mut self, function: Binary, a: Var<'g>, b: Var<'g>) -> Var<'g> {
        self.draft.apply(Op::Binary(function), &[a, b])
    }
}

impl<'g> Batcher<'g> {
    /// A translated value's size on an axis, or its content: `[batch]`, or a scalar for all.
    pub(super) fn measure(&self, value: ValueId, axis: Option<usize>) -> Var<'g> {
        let value = self.get(value);
        // A loop's counter counts as a size.
        let axis = axis.filter(|_| value.rank() > 0);
        axis.map_or(value.data, |axis| value.size(axis))
    }

    /// For each axis of each row of a loop, its size on a first trip, if that follows from the sizes
    /// and scalars outside. That is its size for an example that makes no trip.
    pub(super) fn first_row_sizes(&self, parts: LoopParts<'g>) -> Vec<Vec<Option<Var<'g>>>> {
        let source = self.rewriter.source;
        let mut first = FirstTrip {
            batcher: self,
            parts,
            known: HashMap::new(),
        };
        let mut dims = parts.rows.iter().flat_map(|&row| source.shape(row));
        if !dims.all(|dim| parts.is_steady(dim)) {
            first.start();
            first.follow(parts.body);
        }
        let sizes = |&row: &ValueId| source.shape(row).iter().map(|dim| first.dim(dim)).collect();
        parts.rows.iter().map(sizes).collect()
    }
}

/// Follows the sizes and integer scalars through a first trip, as the type rule would on one
/// example's own. Nothing that it adds to the graph can fault.
struct FirstTrip<'a, 'g> {
    batcher: &'a Batcher<'g>,
    parts: LoopParts<'g>,
    /// Sizes by value and axis, and contents by value alone.
    known: HashMap<(ValueId, Option<usize>), Var<'g>>,
}

impl<'g> FirstTrip<'_, 'g> {
    fn leaf(&self, value: ValueId, axis: Option<usize>) -> Option<Var<'g>> {
        let source = self.batcher.rewriter.source;
        if self.parts.is_outer(source, value) {
            return Some(self.batcher.measure(value, axis));
        }
        let axis = axis.filter(|_| !source.shape(value).is_empty());
        self.known.get(&(value, axis)).copied()
    }

    fn dim(&self, dim: &Dim) -> Option<Var<'g>> {
        compute(self.batcher.draft, dim, |value, axis| {
            self.leaf(value, axis)
        })
    }

    fn size(&self, value: ValueId, axis: usize) -> Option<Var<'g>> {
        self.dim(self.batcher.rewriter.source.shape(value).get(axis)?)
    }

    fn content(&self, value: ValueId) -> Option<Var<'g>> {
        let ty = self.batcher.rewriter.source.ty(value).tensor()?;
        let is_followed = ty.rank() == 0 && !ty.dtype.is_float();
        is_followed.then(|| self.leaf(value, None))?
    }

    fn learn(&mut self, value: ValueId, axis: Option<usize>, number: Option<Var<'g>>) {
        self.known.extend(number.map(|it| ((value, axis), it)));
    }

    fn start(&mut self) {
        let parts = self.parts;
        self.learn(parts.trip, None, Some(self.batcher.draft.int(0)));
        for (&param, &initial) in parts.params.iter().zip(parts.initial) {
            self.learn(param, None, self.content(initial));
            for axis in 0..self.batcher.rewriter.source.shape(param).len() {
                self.learn(param, Some(axis), self.size(initial, axis));
            }
        }
    }

    fn follow(&mut self, block: &Block) {
        let source = self.batcher.rewriter.source;
        for node in &block.nodes {
            if node.op == Op::If {
                node.blocks.iter().for_each(|side| self.follow(side));
            }
            for (at, &output) in node.outputs.iter().enumerate() {
                self.learn(output, None, self.new_content(node));
                for (axis, dim) in source.shape(output).iter().enumerate() {
                    if dim.source() == Some((output, Some(axis))) {
                        self.learn(output, Some(axis), self.new_size(node, at, axis));
                    }
                }
            }
        }
    }

    fn new_content(&self, node: &Node) -> Option<Var<'g>> {
        if let Op::Size(axis) = node.op {
            return self.size(node.inputs[0], axis);
        }
        let is_unfollowed = matches!(
            node.op,
            Op::Unary(Unary::Abs | Unary::Sign | Unary::Relu)
                | Op::Binary(Binary::Rem | Binary::Mod | Binary::Pow | Binary::Xor)
        );
        if !node.op.is_elementwise() || is_unfollowed {
            return None;
        }
        let operands = node.inputs.iter().map(|&input| self.content(input));
        let mut operands: Vec<_> = operands.collect::<Option<_>>()?;
        if node.op == Op::Binary(Binary::Div) {
            operands[1] = operands[1].equal(0).select(1, operands[1]);
        }
        Some(self.batcher.draft.apply(node.op.clone(), &operands))
    }

    /// A size of output `at` for which the types have no expression.
    fn new_size(&self, node: &Node, at: usize, axis: usize) -> Option<Var<'g>> {
        let source = self.batcher.rewriter.source;
        if node.op == Op::If {
            let [yes, no] =
                [true, false].map(|taken| self.size(node.side(taken).results[at], axis));
            return Some(yes?.equal(no?).select(yes?, 0));
        } else if node.op == Op::Slice(axis) {
            let [start, end, step] = [1, 2, 3].map(|at| self.content(node.inputs[at]));
            let size = self.size(node.inputs[0], axis)?;
            return Some(Span::new(size, start?, end?, step?).length);
        }
        let rank = source.shape(node.outputs[at]).len();
        if !node.op.broadcasts() {
            return None;
        }
        let mut size = self.batcher.draft.int(1);
        for &input in &node.inputs {
            if let Some(own_axis) = (axis + source.shape(input).len()).checked_sub(rank) {
                size = size.equal(1).select(self.size(input, own_axis)?, size);
            }
        }
        Some(size)
    }
}
