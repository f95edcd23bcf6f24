//! Moves what is the same on every trip out of its loop.
//!
//! That work may be invalid when the loop makes no trip, so it goes behind a branch on whether it
//! makes one.

use std::collections::HashSet;

use unspool_ir::{
    Dim, Graph, LoopInputs, LoopParts, Node, Pass, Result, Rewriter, Unchanged, Var, rewrite,
};

use crate::nesting::spare_depth;
use crate::remove_dead;

/// Hoists out of every loop.
pub fn hoist(graph: &Graph) -> Result<Graph> {
    let mut pass = Hoist {
        spare_depth: spare_depth(graph),
    };
    remove_dead(&rewrite(graph, &mut pass)?)
}

struct Hoist {
    /// Each guard is one more level of nesting.
    spare_depth: usize,
}

/// A loop's nodes, by whether they give the same on every trip.
struct Split<'g> {
    parts: LoopParts<'g>,
    invariant: Vec<&'g Node>,
    varying: Vec<&'g Node>,
}

impl<'g> Split<'g> {
    fn new(parts: LoopParts<'g>) -> Self {
        let mut changing: HashSet<_> = parts.body.params.iter().copied().collect();
        let nodes = parts.body.nodes.iter().map(AsRef::as_ref);
        let (varying, invariant) = nodes.partition(|node: &&Node| {
            let varies = node.reads().any(|value| changing.contains(&value));
            changing.extend(node.outputs.iter().filter(|_| varies));
            varies
        });
        Self {
            parts,
            invariant,
            varying,
        }
    }
}

impl Hoist {
    /// The loop, with its invariant work before it, given that it makes a trip.
    fn hoisted<'g>(
        &mut self,
        rewriter: &Rewriter<'g>,
        split: &Split<'g>,
        given: LoopInputs<Var<'g>>,
    ) -> Vec<Var<'g>> {
        let draft = rewriter.draft;
        for node in &split.invariant {
            rewriter.translate(self, node);
        }
        let body = |trip, carried: &[Var<'g>]| {
            rewriter.set(split.parts.trip, trip);
            rewriter.set_all(split.parts.params, carried);
            for node in &split.varying {
                rewriter.translate(self, node);
            }
            rewriter.trip_results(split.parts)
        };
        draft.repeat(given.max_trips, draft.flag(true), given.initial, body)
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
        let split = Split::new(parts);
        if split.invariant.is_empty() {
            return rewriter.copy(self, node, inputs);
        }
        let draft = rewriter.draft;
        let given = LoopInputs::new(inputs);
        if draft.content(given.condition).is(1)
            && Dim::Fixed(1).at_most(&draft.content(given.max_trips))
        {
            return self.hoisted(rewriter, &split, given);
        }
        self.spare_depth -= 1;
        let outputs = draft.lenient_branch(given.condition & given.max_trips.gt(0), |runs| {
            if runs {
                return self.hoisted(rewriter, &split, given);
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
