//! Lets finished examples leave a batched loop.
//!
//! A batched loop makes trips for as long as any example would, and selects the old values for
//! those that have finished. This pass runs it in *phases*, each a loop of constant shapes:
//!
//! ```text
//! the loop on all examples, until a third have finished and dropping them pays
//! if any is still active:
//!     while any is: gather those, and run the loop on them in the same way
//!     put each example's results in their place
//! ```
//!
//! An even batch, or one of little work, has only the first phase. The results are always exactly
//! those of the loop as it was: one for which [`plan`] cannot prove that is left alone.

mod axes;
mod finished;
mod phases;
mod piles;
mod plan;

use std::collections::HashMap;
use std::rc::Rc;

use unspool_ir::internal::VarInternals;
use unspool_ir::{
    Graph, LoopInputs, Node, Op, Pass, Result, Rewriter, Trip, ValueId, Var, rewrite,
};

use crate::nesting::spare_depth;
use crate::remove_dead;
use finished::Control;
use phases::{Phase, Start};
use piles::Piles;
use plan::Plan;

/// The branch and the loop around the later phases.
const ADDED_DEPTH: usize = 2;
/// Each narrowed loop has its body twice, so only this many within each other are.
const MAX_NESTED: usize = 2;

/// When a new phase is worth its gathers.
#[derive(Clone, Copy, Debug)]
pub struct Thrift {
    /// The multiply-adds that it must be expected to save.
    least_saving: f64,
    /// The trips between the times when a loop that its data ends may start one.
    period: i64,
}

impl Thrift {
    /// A phase costs a few dozen small kernels. The period is the number of trips that a GPU
    /// issues before its first readback, so that a phase ends where none is issued in vain.
    pub const USUAL: Self = Self {
        least_saving: 8e6,
        period: 6,
    };
    /// Starts a phase whenever it can, so that small tests have many.
    pub const EAGER: Self = Self {
        least_saving: 0.0,
        period: 1,
    };
}

/// Narrows every batched loop to its active examples as it goes.
pub fn narrow_loops(graph: &Graph, thrift: Thrift) -> Result<Graph> {
    let nodes = graph.body.all_nodes();
    let plan = |node: &Node| Some((node.outputs[0], Rc::new(Plan::find(graph, node)?)));
    let mut pass = Narrow {
        thrift,
        plans: nodes.into_iter().filter_map(plan).collect(),
        spare_levels: MAX_NESTED.min(spare_depth(graph) / ADDED_DEPTH),
        scopes: Vec::new(),
    };
    remove_dead(&rewrite(graph, &mut pass)?)
}

/// A later phase that is being translated. Its sizes are values of the new graph.
struct Scope {
    plan: Rc<Plan>,
    /// The number of examples in the phase.
    count: ValueId,
    /// The number in the loop as it was.
    full_count: ValueId,
}

struct Narrow {
    thrift: Thrift,
    /// By the loop's first output.
    plans: HashMap<ValueId, Rc<Plan>>,
    spare_levels: usize,
    /// Outermost first.
    scopes: Vec<Scope>,
}

/// Where a phase other than the first takes over.
#[derive(Clone, Copy)]
struct Later<'g> {
    /// int64: the numbers of its examples in the whole batch.
    examples: Var<'g>,
    /// The trips of the phases before it.
    made: Var<'g>,
}

/// A loop that is being narrowed.
#[derive(Clone, Copy)]
struct Subject<'a, 'g> {
    rewriter: &'a Rewriter<'g>,
    node: &'g Node,
    plan: &'a Rc<Plan>,
    given: LoopInputs<'a, Var<'g>>,
}

impl<'g> Subject<'_, 'g> {
    /// The number of examples, as the loop is entered.
    fn count(&self) -> Var<'g> {
        match self.plan.control {
            Control::Counts(counts) => self.rewriter.get(counts).size(0),
            Control::Flags(at) => self.given.initial[at].size(0),
        }
    }

    /// For each node that takes the present step of a sequence, the part of the sequence that a
    /// phase reads. Without this, every phase would copy the steps of all the others too.
    fn spans(&self, examples: Var<'g>, first: Var<'g>, end: Var<'g>) -> HashMap<ValueId, Var<'g>> {
        let parts = self.node.loop_parts();
        let span = |node: &Node| match (&node.op, &node.inputs[..]) {
            (Op::Gather(axis), &[sequence, index]) if index == parts.trip && sequence < index => {
                let batch = *self.plan.axes.get(&sequence)?;
                let steps = self.rewriter.get(sequence).slice(*axis, first, end);
                Some((node.outputs[0], steps.gather(batch, examples)))
            }
            _ => None,
        };
        let nodes = parts.body.nodes.iter();
        nodes.filter_map(|node| span(node)).collect()
    }
}

impl Narrow {
    /// Adds a phase, which is the first unless it is `later`.
    fn phase<'g>(
        &mut self,
        subject: Subject<'_, 'g>,
        state: &[Var<'g>],
        later: Option<Later<'g>>,
    ) -> Option<Phase<'g>> {
        let Subject { rewriter, plan, .. } = subject;
        let draft = rewriter.draft;
        let parts = subject.node.loop_parts();
        let examples = later.map(|later| later.examples);
        let made = later.map(|later| later.made);
        let start = Start {
            parts,
            thrift: self.thrift,
            least_saved: (self.thrift.least_saving / plan.work.max(1.0)).max(1.0) as i64,
            max_trips: subject.given.max_trips,
            made,
            state,
        };
        let narrowed = |value: ValueId| match (examples, plan.axes.get(&value)) {
            (Some(examples), Some(&axis)) => rewriter.get(value).gather(axis, examples),
            _ => rewriter.get(value),
        };
        let captures = &subject.node.captures;
        let whole = rewriter.get_all(captures);
        let own: Vec<_> = captures.iter().map(|&value| narrowed(value)).collect();
        let counts = |counts| own[captures.binary_search(&counts).expect("the body reads it")];
        let end = match plan.control {
            Control::Counts(vector) => start.counted_end(counts(vector)),
            Control::Flags(_) => start.max_trips,
        };
        let spans = examples.map(|examples| subject.spans(examples, start.first_trip(), end));

        self.scopes.extend(examples.map(|examples| Scope {
            plan: plan.clone(),
            count: examples.size(0).value_id(),
            full_count: subject.count().value_id(),
        }));
        // While the body is translated, what it reads from outside is narrowed too.
        rewriter.set_all(captures, &own);
        let mut body = |trip, own_trip, carried: &[Var<'g>]| {
            rewriter.set(parts.trip, trip);
            rewriter.set_all(parts.params, carried);
            for node in &parts.body.nodes {
                let result = node.outputs[0];
                let Some(&span) = spans.as_ref().and_then(|spans| spans.get(&result)) else {
                    rewriter.translate(self, node);
                    continue;
                };
                let _origin = draft.at(Some(node.origin.clone()));
                rewriter.set(result, draft.apply(node.op.clone(), &[span, own_trip]));
            }
            rewriter.trip_results(parts)
        };
        let phase = match plan.control {
            Control::Counts(vector) => start.counted(counts(vector), end, &mut body),
            Control::Flags(at) => {
                let condition = made.map_or(subject.given.condition, |_| draft.flag(true));
                start.flagged(at, condition, &mut body)
            }
        };
        rewriter.set_all(captures, &whole);
        self.scopes.pop_if(|_| examples.is_some());
        phase
    }

    /// The loop's outputs, given that some examples outlive the `first` phase.
    fn later_phases<'g>(&mut self, subject: Subject<'_, 'g>, first: &Phase<'g>) -> Vec<Var<'g>> {
        let Subject { rewriter, plan, .. } = subject;
        let draft = rewriter.draft;
        let parts = subject.node.loop_parts();
        let count = subject.count();
        let piles = Piles::new(plan, parts, first, count);
        let list = |phase: &Phase<'g>, examples: Var<'g>, piles: &Piles<'g>| {
            let progress = [phase.made, phase.survivors, examples];
            [&progress[..], &phase.state, &piles.list()].concat()
        };
        let mut next_phase = |carried: &[Var<'g>]| {
            let (&[made, survivors, examples], rest) = carried.split_first_chunk()?;
            let (state, rest) = rest.split_at(parts.params.len());
            let surviving = |(&value, param): (&Var<'g>, _)| match plan.axes.get(param) {
                Some(&axis) => value.gather(axis, survivors),
                None => value,
            };
            let state: Vec<_> = state.iter().zip(parts.params).map(surviving).collect();
            let examples = examples.gather(0, survivors);
            let phase = self.phase(subject, &state, Some(Later { examples, made }))?;
            let before = piles.like(rest)?;
            let piles = before.with(plan, parts, &phase, examples, phase.made - made);
            Some(Trip {
                condition: phase.survivors.size(0).gt(0),
                carried: list(&phase, examples, &piles),
                collected: vec![],
            })
        };
        let initial = list(first, count.builder().range(count), &piles);
        let always = draft.flag(true);
        let finals = draft.repeat(draft.int(i64::MAX), always, &initial, |_, carried| {
            // There is no phase only once the draft has failed.
            next_phase(carried).unwrap_or(Trip {
                condition: always,
                carried: vec![],
                collected: vec![],
            })
        });
        let piled = finals.get(initial.len() - piles.list().len()..);
        let piles = piled.and_then(|tensors| piles.like(tensors));
        piles.map_or(vec![], |piles| piles.outputs(plan, parts))
    }

    fn narrowed<'g>(&mut self, subject: Subject<'_, 'g>) -> Vec<Var<'g>> {
        let Some(first) = self.phase(subject, subject.given.initial, None) else {
            return vec![];
        };
        let draft = subject.rewriter.draft;
        let mut outputs = draft.branch(first.survivors.size(0).gt(0), |goes_on| match goes_on {
            true => self.later_phases(subject, &first),
            false => [&first.state[..], &first.stacks].concat(),
        });
        // The types knew how many rows a counted loop collects.
        if let Control::Counts(_) = subject.plan.control {
            let trips = subject.given.max_trips.maximum(0);
            for stack in outputs.iter_mut().skip(first.state.len()) {
                *stack = stack.unflatten(0, [trips]);
            }
        }
        outputs
    }
}

impl Pass for Narrow {
    fn node<'g>(
        &mut self,
        rewriter: &Rewriter<'g>,
        node: &'g Node,
        inputs: &[Var<'g>],
    ) -> Vec<Var<'g>> {
        let draft = rewriter.draft;
        let result = node.outputs[0];
        match node.op {
            // A number of examples that the program reads stays that of the whole batch.
            Op::Size(axis) => {
                let is_batch = |it: &&Scope| it.plan.axes.get(&node.inputs[0]) == Some(&axis);
                if let Some(outermost) = self.scopes.iter().find(is_batch) {
                    return vec![draft.var(outermost.full_count)];
                }
            }
            Op::Reshape | Op::Expand => {
                let sized = |it: &Scope| Some((*it.plan.axes.get(&result)?, it.count));
                if let Some((axis, count)) = self.scopes.iter().rev().find_map(sized) {
                    let mut inputs = inputs.to_vec();
                    inputs[1 + axis] = draft.var(count);
                    return draft.apply_many(node.op.clone(), &inputs);
                }
            }
            Op::Loop if self.spare_levels > 0 => {
                if let Some(plan) = &self.plans.get(&result).cloned() {
                    self.spare_levels -= 1;
                    let outputs = self.narrowed(Subject {
                        rewriter,
                        node,
                        plan,
                        given: LoopInputs::new(inputs),
                    });
                    self.spare_levels += 1;
                    return outputs;
                }
            }
            _ => {}
        }
        rewriter.copy(self, node, inputs)
    }
}
