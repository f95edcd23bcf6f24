//! Turns the product of each step's input into one product for a block of steps.
//!
//! The loop carries the block, and computes another when a trip needs a step outside it. So memory
//! is bounded however long the sequence is, and a loop that ends early computes little in vain.

use std::collections::HashSet;

use unspool_ir::{
    Binary, DType, Graph, LoopInputs, LoopParts, Node, Op, Pass, Result, Rewriter, Unary, ValueId,
    Var, rewrite,
};

use crate::lengths::from_start;
use crate::nesting::spare_depth;
use crate::remove_dead;

/// The elements of a block: enough for any device's product to run at full speed.
pub const BLOCK_ELEMENTS: i64 = 1 << 22;

/// Multiplies the steps of every loop in blocks of about `block_elements`, and of at least a step.
/// What is the same on every trip must have been [hoisted](crate::hoist()).
pub fn multiply_steps_in_blocks(graph: &Graph, block_elements: i64) -> Result<Graph> {
    let mut pass = Blocks {
        block_elements,
        has_room: spare_depth(graph) > 0,
    };
    remove_dead(&rewrite(graph, &mut pass)?)
}

struct Blocks {
    block_elements: i64,
    /// For the branch that computes a block.
    has_room: bool,
}

/// The scalars that move one way as the trips go on, and so visit each block once. An index that
/// follows from data may jump about, or touch little of a large table.
fn counters(graph: &Graph, parts: LoopParts) -> HashSet<ValueId> {
    let advances = |(&param, &next): (&ValueId, &ValueId)| {
        let step = graph.definition(next)?;
        let is_sum = matches!(step.op, Op::Binary(Binary::Add | Binary::Sub));
        (is_sum && step.inputs[0] == param && graph.integer(step.inputs[1]).is_some())
            .then_some(param)
    };
    let carried = parts.params.iter().zip(parts.next);
    let mut counters: HashSet<_> = carried.filter_map(advances).chain([parts.trip]).collect();
    for node in &parts.body.nodes {
        let moves = |value, other| counters.contains(&value) && parts.is_outer(graph, other);
        let is_counter = match (&node.op, &node.inputs[..]) {
            (Op::Unary(Unary::Neg) | Op::Cast(DType::I32 | DType::I64), [x]) => {
                counters.contains(x)
            }
            (Op::Binary(Binary::Div), &[a, b]) => moves(a, b),
            (
                Op::Binary(Binary::Add | Binary::Sub | Binary::Mul | Binary::Min | Binary::Max),
                &[a, b],
            ) => moves(a, b) || moves(b, a),
            _ => false,
        };
        counters.extend(node.outputs.iter().filter(|_| is_counter));
    }
    counters
}

/// A product of one step of an outer sequence, with axes of size 1 added or removed, and an outer
/// matrix.
struct StepProduct<'g> {
    product: &'g Node,
    transposes_weights: bool,
    gather: &'g Node,
    axis: usize,
    views: Vec<&'g Op>,
}

impl<'g> StepProduct<'g> {
    fn find(
        graph: &'g Graph,
        parts: LoopParts,
        counters: &HashSet<ValueId>,
        product: &'g Node,
    ) -> Option<Self> {
        let Op::MatMul {
            transpose_a: false,
            transpose_b,
        } = product.op
        else {
            return None;
        };
        let mut gather = graph.definition(product.inputs[0])?;
        let mut views = Vec::new();
        while matches!(gather.op, Op::Squeeze(_) | Op::Unsqueeze(_)) {
            views.insert(0, &gather.op);
            gather = graph.definition(gather.inputs[0])?;
        }
        let (&Op::Gather(axis), &[sequence, index]) = (&gather.op, &gather.inputs[..]) else {
            return None;
        };
        let weights = product.inputs[1];
        let fits = parts.is_outer(graph, sequence)
            && parts.is_outer(graph, weights)
            && graph.shape(weights).len() == 2
            && counters.contains(&index)
            && graph.shape(index).is_empty();
        fits.then_some(Self {
            product,
            transposes_weights: transpose_b,
            gather,
            axis,
            views,
        })
    }

    fn sequence(&self, rewriter: &Rewriter<'g>) -> Var<'g> {
        rewriter.get(self.gather.inputs[0])
    }

    /// The sizes of one step's product. Nothing here can fail, though the loop may make no trip.
    fn step_sizes(&self, rewriter: &Rewriter<'g>) -> Vec<Var<'g>> {
        let mut sizes = self.sequence(rewriter).sizes();
        sizes.remove(self.axis);
        for view in &self.views {
            match view {
                Op::Squeeze(axis) => _ = sizes.remove(*axis),
                Op::Unsqueeze(axis) => sizes.insert(*axis, rewriter.draft.int(1)),
                _ => {}
            }
        }
        sizes.pop();
        let weights = rewriter.get(self.product.inputs[1]);
        sizes.push(weights.size(usize::from(!self.transposes_weights)));
        sizes
    }

    /// The products of the steps from `first` up to `end`, on a new first axis.
    fn multiply(&self, rewriter: &Rewriter<'g>, first: Var<'g>, end: Var<'g>) -> Var<'g> {
        let steps = self.sequence(rewriter).slice(self.axis, first, end);
        let view = |x: Var<'g>, view: &&Op| match view {
            Op::Squeeze(axis) => x.squeeze(axis + 1),
            Op::Unsqueeze(axis) => x.unsqueeze(axis + 1),
            _ => x,
        };
        let rows = self.views.iter().fold(steps.move_axis(self.axis, 0), view);
        let operands = [rows, rewriter.get(self.product.inputs[1])];
        rewriter.draft.apply(self.product.op.clone(), &operands)
    }
}

/// The products of some steps in a row.
#[derive(Clone, Copy)]
struct Block<'g> {
    first: Var<'g>,
    products: Var<'g>,
}

/// What a loop knows of one of its step products before the first trip.
struct Blocked<'g> {
    step: StepProduct<'g>,
    /// The steps in a full block.
    length: Var<'g>,
    empty: Block<'g>,
}

impl<'g> Blocked<'g> {
    fn new(rewriter: &Rewriter<'g>, step: StepProduct<'g>, block_elements: i64) -> Self {
        let zero = rewriter.draft.int(0);
        let sizes = step.step_sizes(rewriter);
        let share = |length: Var<'g>, size: &Var<'g>| length / size.maximum(1);
        let length = sizes.iter().fold(rewriter.draft.int(block_elements), share);
        let dtype = step.sequence(rewriter).dtype();
        let products = zero.builder().zeros(dtype, [zero].into_iter().chain(sizes));
        Self {
            step,
            length: length.maximum(1),
            empty: Block {
                first: zero,
                products,
            },
        }
    }

    /// This trip's product, and the block that holds it. `held` is that of the trip before.
    fn product(
        &self,
        rewriter: &Rewriter<'g>,
        parts: LoopParts,
        held: Block<'g>,
    ) -> (Var<'g>, Block<'g>) {
        let draft = rewriter.draft;
        let index = rewriter.get(self.step.gather.inputs[1]);
        let size = self.step.sequence(rewriter).size(self.step.axis);
        let is_trip = self.step.gather.inputs[1] == parts.trip;
        let held_end = held.first + held.products.size(0);
        let (position, is_missing) = if is_trip {
            (index, index.ge(held_end))
        } else {
            let position = from_start(index, size);
            (position, position.lt(held.first) | position.ge(held_end))
        };
        let block = draft.branch(is_missing, |is_missing| {
            if !is_missing {
                return vec![held.first, held.products];
            }
            // An index out of range gets all of the nearest block, which it is out of range for.
            let nearest = position.minimum(size - 1).maximum(0);
            let first = nearest / self.length * self.length;
            let mut end = first + self.length;
            if is_trip {
                end = end.minimum(rewriter.get(parts.max_trips));
            }
            vec![first, self.step.multiply(rewriter, first, end)]
        });
        let [first, products] = block[..] else {
            return (index, held);
        };
        let _origin = draft.at(Some(self.step.gather.origin.clone()));
        let within = match is_trip {
            true => position - first,
            false => position.lt(0).select(index, position - first),
        };
        (products.gather(0, within), Block { first, products })
    }
}

impl Blocks {
    fn repeat<'g>(
        &mut self,
        rewriter: &Rewriter<'g>,
        parts: LoopParts<'g>,
        given: LoopInputs<Var<'g>>,
        all: &[Blocked<'g>],
    ) -> Vec<Var<'g>> {
        let draft = rewriter.draft;
        let own = given.initial.len();
        let empty = all
            .iter()
            .flat_map(|it| [it.empty.first, it.empty.products]);
        let initial: Vec<_> = given.initial.iter().copied().chain(empty).collect();
        let body = |trip, carried: &[Var<'g>]| {
            rewriter.set(parts.trip, trip);
            rewriter.set_all(parts.params, &carried[..own]);
            let mut pending = all.iter().zip(carried[own..].as_chunks().0).peekable();
            let mut blocks = Vec::new();
            for node in &parts.body.nodes {
                let next = pending.next_if(|(it, _)| it.step.product.outputs == node.outputs);
                let Some((blocked, &[first, products])) = next else {
                    rewriter.translate(self, node);
                    continue;
                };
                let _origin = draft.at(Some(node.origin.clone()));
                let (product, block) = blocked.product(rewriter, parts, Block { first, products });
                rewriter.set(node.outputs[0], product);
                blocks.extend([block.first, block.products]);
            }
            let mut next = rewriter.trip_results(parts);
            next.carried.extend(blocks);
            next
        };
        let mut outputs = draft.repeat(given.max_trips, given.condition, &initial, body);
        if !draft.has_failed() {
            outputs.drain(own..initial.len());
        }
        outputs
    }
}

impl Pass for Blocks {
    fn node<'g>(
        &mut self,
        rewriter: &Rewriter<'g>,
        node: &'g Node,
        inputs: &[Var<'g>],
    ) -> Vec<Var<'g>> {
        let graph = rewriter.source;
        let repeats = |parts: &LoopParts| graph.integer(parts.max_trips).is_none_or(|it| it > 1);
        let Some(parts) = node.as_loop().filter(|it| self.has_room && repeats(it)) else {
            return rewriter.copy(self, node, inputs);
        };
        let counters = counters(graph, parts);
        let nodes = parts.body.nodes.iter();
        let steps = nodes.filter_map(|node| StepProduct::find(graph, parts, &counters, node));
        let blocked = steps.map(|step| Blocked::new(rewriter, step, self.block_elements));
        let all: Vec<_> = blocked.collect();
        self.repeat(rewriter, parts, LoopInputs::new(inputs), &all)
    }
}
