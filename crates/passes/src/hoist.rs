//! Moves work out of loops: whatever is the same on every trip, and the product of each step's input, which
//! becomes one product over all steps.
//!
//! That work may be invalid when the loop makes no trip, so it goes behind a branch on whether it makes one.

use std::collections::HashSet;

use unspool_ir::internal::VarInternals;
use unspool_ir::{
    Binary, Block, Dim, Graph, LoopInputs, LoopParts, Node, Op, Pass, Result, Rewriter, Unchanged,
    ValueId, Var, limits::MAX_DEPTH, rewrite,
};

use crate::remove_dead;

/// Hoists out of every loop.
pub fn hoist(graph: &Graph) -> Result<Graph> {
    // Each guard is one more level of nesting.
    let mut pass = Hoist {
        spare_depth: MAX_DEPTH - depth(&graph.body),
    };
    remove_dead(&rewrite(graph, &mut pass)?)
}

fn depth(block: &Block) -> usize {
    block
        .nodes
        .iter()
        .flat_map(|node| &node.blocks)
        .map(|inner| 1 + depth(inner))
        .max()
        .unwrap_or(0)
}

struct Hoist {
    spare_depth: usize,
}

/// What varies in one loop's body.
struct Analysis<'g> {
    graph: &'g Graph,
    parts: LoopParts<'g>,
    varying: HashSet<ValueId>,
    /// Scalars that follow from the trip's number. An index that follows from data may touch little of a large table.
    counters: HashSet<ValueId>,
}

/// One step of a sequence that is the same on every trip, with axes of size 1 added or removed.
struct Step<'g> {
    gather: &'g Node,
    axis: usize,
    views: Vec<&'g Op>,
}

impl<'g> Analysis<'g> {
    fn new(graph: &'g Graph, parts: LoopParts<'g>) -> Self {
        let advances = |(&param, &result): (&ValueId, &ValueId)| {
            let add = graph
                .definition(result)
                .filter(|node| node.op == Op::Binary(Binary::Add))?;
            (add.inputs[0] == param && graph.integer(add.inputs[1]).is_some()).then_some(param)
        };
        let carried = parts.params.iter().zip(parts.next);
        let counters = carried.filter_map(advances).chain([parts.trip]).collect();
        let mut analysis = Self {
            graph,
            parts,
            varying: parts.body.params.iter().copied().collect(),
            counters,
        };
        for node in &parts.body.nodes {
            if !analysis.is_invariant(node) {
                let counts = |value| {
                    analysis.counters.contains(&value) || !analysis.varying.contains(&value)
                };
                if node.op.is_elementwise() && node.reads().all(counts) {
                    analysis.counters.extend(&node.outputs);
                }
                analysis.varying.extend(&node.outputs);
            }
        }
        analysis
    }

    fn is_invariant(&self, node: &Node) -> bool {
        !node.reads().any(|value| self.varying.contains(&value))
    }

    fn step(&self, value: ValueId) -> Option<Step<'g>> {
        let (mut node, mut views) = (self.graph.definition(value)?, Vec::new());
        while matches!(node.op, Op::Squeeze(_) | Op::Unsqueeze(_)) {
            views.insert(0, &node.op);
            node = self.graph.definition(node.inputs[0])?;
        }
        let (Op::Gather(axis), &[sequence, index]) = (&node.op, &node.inputs[..]) else {
            return None;
        };
        let fits = !self.varying.contains(&sequence)
            && self.counters.contains(&index)
            && self.graph.shape(index).is_empty();
        fits.then_some(Step {
            gather: node,
            axis: *axis,
            views,
        })
    }

    /// The step that a node multiplies by a matrix that is the same on every trip.
    fn multiplied_step(&self, node: &Node) -> Option<Step<'g>> {
        let Op::MatMul {
            transpose_a: false, ..
        } = node.op
        else {
            return None;
        };
        let weights = node.inputs[1];
        self.step(node.inputs[0])
            .filter(|_| !self.varying.contains(&weights) && self.graph.shape(weights).len() == 2)
    }

    /// The product for all steps, with time as its first axis.
    fn multiply_all(&self, rewriter: &Rewriter<'g>, node: &Node, step: &Step) -> Var<'g> {
        let sequence = rewriter.get(step.gather.inputs[0]).move_axis(step.axis, 0);
        let sequence = step.views.iter().fold(sequence, |x, view| match view {
            Op::Squeeze(axis) => x.squeeze(axis + 1),
            Op::Unsqueeze(axis) => x.unsqueeze(axis + 1),
            _ => x,
        });
        let mut inputs = vec![sequence, rewriter.get(node.inputs[1])];
        if let Some(lengths) = node
            .inputs
            .get(2)
            .filter(|_| step.gather.inputs[1] == self.parts.trip)
        {
            let lengths = std::iter::successors(self.graph.definition(*lengths), |node| {
                self.graph.definition(node.inputs[0])
            });
            let lengths = lengths.last().map(|less| rewriter.get(less.inputs[1]));
            let times = sequence.builder().range(sequence.size(0)).unsqueeze(1);
            inputs.extend(lengths.map(|lengths| times.lt(lengths).widen_to(sequence.rank() - 1)));
        }
        rewriter.draft.apply(node.op.clone(), &inputs)
    }
}

impl Hoist {
    /// The loop, with its invariant work before it, given that it makes a trip.
    fn hoisted<'g>(
        &mut self,
        rewriter: &Rewriter<'g>,
        analysis: &Analysis<'g>,
        given: LoopInputs<Var<'g>>,
    ) -> Vec<Var<'g>> {
        let draft = rewriter.draft;
        let parts = analysis.parts;
        let mut remaining = Vec::new();
        for node in &parts.body.nodes {
            let _origin = draft.at(Some(node.origin.clone()));
            if analysis.is_invariant(node) {
                rewriter.translate(self, node);
            } else {
                let step = analysis.multiplied_step(node);
                remaining.push((
                    node,
                    step.map(|step| (analysis.multiply_all(rewriter, node, &step), step.gather)),
                ));
            }
        }
        draft.repeat(
            given.max_trips,
            draft.flag(true),
            given.initial,
            |trip, carried| {
                rewriter.set(parts.trip, trip);
                rewriter.set_all(parts.params, carried);
                for (node, product) in &remaining {
                    let Some((all_steps, gather)) = product else {
                        rewriter.translate(self, node);
                        continue;
                    };
                    let _origin = draft.at(Some(gather.origin.clone()));
                    rewriter.set(
                        node.outputs[0],
                        all_steps.gather(0, rewriter.get(gather.inputs[1])),
                    );
                }
                rewriter.trip_results(parts)
            },
        )
    }
}

impl Pass for Hoist {
    fn node<'g>(
        &mut self,
        rewriter: &Rewriter<'g>,
        node: &'g Node,
        inputs: &[Var<'g>],
    ) -> Vec<Var<'g>> {
        let (Some(parts), 1..) = (node.as_loop(), self.spare_depth) else {
            return rewriter.copy(self, node, inputs);
        };
        let analysis = Analysis::new(rewriter.source, parts);
        let can_move =
            |node| analysis.is_invariant(node) || analysis.multiplied_step(node).is_some();
        if !parts.body.nodes.iter().any(|node| can_move(node)) {
            return rewriter.copy(self, node, inputs);
        }
        let draft = rewriter.draft;
        let given = LoopInputs::new(inputs);
        if draft.content(given.condition).is(1)
            && Dim::Fixed(1).at_most(&draft.content(given.max_trips))
        {
            return self.hoisted(rewriter, &analysis, given);
        }
        self.spare_depth -= 1;
        let outputs = draft.lenient_branch(given.condition & given.max_trips.gt(0), |runs| {
            if runs {
                return self.hoisted(rewriter, &analysis, given);
            }
            draft.repeat(
                draft.int(0),
                draft.flag(true),
                given.initial,
                |trip, carried| rewriter.inline_trip(&mut Unchanged, parts, trip, carried),
            )
        });
        self.spare_depth += 1;
        outputs
    }
}
