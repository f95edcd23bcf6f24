//! Compiles the loops that are recurrences over a sequence into scans.
//!
//! | Step | Module |
//! |---|---|
//! | a buffer that is written row by row is collected instead, and wide rows are made as they are read | `rows` |
//! | the body is split into what never changes, what is done for all steps at once, and the step | `split` |
//! | the step becomes a graph of its own, for one sequence | `step` |
//!
//! Any other loop stays as it is.

mod rows;
mod split;
mod step;
mod steppable;

use std::collections::BTreeMap;
use std::sync::Arc;

use unspool_ir::{Graph, Node, Op, Pass, Result, Rewriter, Scan, ValueId, Var, rewrite};

use crate::batch::for_all_trips;
use crate::remove_dead;
pub use rows::collect_buffers;
use split::Split;

/// Why a loop is not compiled, as the end of a sentence about it.
pub type Refusal = String;

/// Whether a device can run a scan of this step.
pub type Accepts<'a> = &'a dyn Fn(&Scan) -> Result<(), Refusal>;

/// What became of a loop.
pub struct Verdict {
    /// The loop's name for people.
    pub name: String,
    /// `None` if it was compiled.
    pub refusal: Option<Refusal>,
}

/// Turns every loop that it can into a scan, in a graph that has been simplified.
pub fn compile_loops(graph: &Graph, accepts: Accepts) -> Result<(Graph, Vec<Verdict>)> {
    let graph = remove_dead(&rows::normalise(graph)?)?;
    let mut pass = Compiler {
        accepts,
        verdicts: BTreeMap::new(),
    };
    let compiled = remove_dead(&rewrite(&graph, &mut pass)?)?;
    Ok((compiled, pass.verdicts.into_values().collect()))
}

struct Compiler<'a> {
    accepts: Accepts<'a>,
    /// By the loop's first output, since a block may be translated more than once.
    verdicts: BTreeMap<ValueId, Verdict>,
}

/// Moves a value's axis of sequences to `place`, and leaves one of size 1 behind. A value with none
/// is repeated.
fn by_sequence<'g>(x: Var<'g>, place: usize, axis: Option<usize>, count: Var<'g>) -> Var<'g> {
    match axis {
        Some(axis) => x.move_axis(place + axis, place).unsqueeze(place + 1 + axis),
        None => {
            let mut sizes = x.sizes();
            sizes.insert(place, count);
            x.unsqueeze(place).expand(sizes)
        }
    }
}

/// The inverse of [`by_sequence`], which has one sequence if there is no axis.
fn as_written(x: Var<'_>, place: usize, axis: Option<usize>) -> Var<'_> {
    match axis {
        Some(axis) => x.squeeze(place + 1 + axis).move_axis(place, place + axis),
        None => x.squeeze(place),
    }
}

impl Compiler<'_> {
    fn plan<'g>(&self, graph: &'g Graph, node: &'g Node) -> Result<(Split<'g>, Scan), Refusal> {
        let split = Split::new(graph, node.loop_parts())?;
        let scan = Scan {
            step: Arc::new(step::extract(graph, &split).map_err(|error| error.to_string())?),
            states: split.parts.params.len() + split.held.len(),
            joined: false,
        };
        (self.accepts)(&scan)?;
        Ok((split, scan))
    }

    fn emit<'g>(&mut self, rewriter: &Rewriter<'g>, split: &Split<'g>, scan: Scan) -> Vec<Var<'g>> {
        let (draft, parts) = (rewriter.draft, split.parts);
        for node in &split.invariant {
            rewriter.translate(self, node);
        }
        let trips = rewriter.get(parts.max_trips).maximum(0);
        for_all_trips(rewriter, &split.lifted, parts.trip, trips);

        let states = scan.states;
        let outputs = draft.apply_many(Op::Scan(scan), &scan_operands(rewriter, split, trips));
        let written = |value, x, place| as_written(x, place, split.batch_axis(value));
        let finals = parts.params.iter().zip(&outputs);
        let mut results: Vec<_> = finals.map(|(&param, &x)| written(param, x, 0)).collect();
        let mut stacks = outputs.iter().skip(states);
        for &row in parts.rows {
            if split.is_lifted(row) {
                results.push(rewriter.get(row));
            } else if let Some(&stack) = stacks.next() {
                results.push(written(row, stack, 1));
            }
        }
        results
    }
}

/// An input of the step, as the loop has it.
struct Given<'g> {
    all: Var<'g>,
    /// Where the scan wants the sequences: after time, if there is that.
    place: usize,
    /// Where one step's value has them.
    batch_axis: Option<usize>,
}

/// The lengths, the states, the held values and the rows, once all but the step is translated.
fn scan_operands<'g>(rewriter: &Rewriter<'g>, split: &Split, trips: Var<'g>) -> Vec<Var<'g>> {
    let given = |value, source, place| Given {
        all: rewriter.get(source),
        place,
        batch_axis: split.batch_axis(value),
    };
    let states = split.parts.params.iter().zip(split.parts.initial);
    let mut inputs: Vec<_> = states
        .map(|(&param, &first)| given(param, first, 0))
        .collect();
    inputs.extend(split.held.iter().map(|&held| given(held, held, 0)));
    inputs.extend(split.rows.iter().map(|&row| given(row, row, 1)));

    let sequences = |input: &Given<'g>| Some(input.all.size(input.place + input.batch_axis?));
    let count = inputs.iter().find_map(sequences);
    let count = count.unwrap_or(rewriter.draft.int(1));
    let mut operands = vec![trips.expand([count])];
    for input in inputs {
        let numbers = input.all.cast(step::passed_as(input.all.dtype()));
        operands.push(by_sequence(numbers, input.place, input.batch_axis, count));
    }
    operands
}

impl Pass for Compiler<'_> {
    fn node<'g>(
        &mut self,
        rewriter: &Rewriter<'g>,
        node: &'g Node,
        inputs: &[Var<'g>],
    ) -> Vec<Var<'g>> {
        if node.op != Op::Loop {
            return rewriter.copy(self, node, inputs);
        }
        let plan = self.plan(rewriter.source, node);
        let verdict = Verdict {
            name: node.to_string(),
            refusal: plan.as_ref().err().cloned(),
        };
        self.verdicts.insert(node.outputs[0], verdict);
        match plan {
            Ok((split, scan)) => self.emit(rewriter, &split, scan),
            Err(_) => rewriter.copy(self, node, inputs),
        }
    }
}
