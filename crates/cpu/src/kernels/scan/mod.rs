//! The compiled recurrence. Each thread takes blocks of sequences to their ends, and all of a step
//! stays in its cache: only rows are read, and only rows are written.
//!
//! `planner` makes a `plan` of each `instruction`, and `runs` has their innermost loops.

mod instruction;
mod plan;
mod planner;
mod runs;

use rten_simd::SimdOp;
use unspool_ir::{Layout, Result, Scan, Storage, Stored};
use unspool_runtime::{Launch, Packing};

use super::copy::duplicate;
use super::lanes::Block as LaneBlock;
use super::shares::{Pace, Rows, share_out};
use super::tiles::{BLOCK_ROWS, Left};
use crate::context::{Context, Scratch};
use crate::memory::{View, elements, filled_mut};
use crate::panels::Panels;
use instruction::{Instruction, Kind, Place};
pub(super) use plan::Plan;
pub use planner::check_scan;
pub(super) use planner::plan;
use runs::{Runs, Source};

/// The floats of a block's registers, which are then in the nearest cache.
const BLOCK_FLOATS: usize = 6 << 10;
/// The same with weights, which a larger block streams less often.
const BLOCK_FLOATS_WITH_WEIGHTS: usize = 1 << 18;

/// What all the tasks of a scan read.
struct Inputs<'a> {
    plan: &'a Plan,
    states: Vec<View>,
    /// Their rows are dense.
    sequences: Vec<View>,
}

/// Some sequences, and the parts of the results that they write.
struct Task<'a> {
    packing: Packing,
    /// For each state, by rank.
    finals: Vec<Vec<&'a mut [f32]>>,
    /// For each collected value: in the order of the steps, and within a step by rank.
    stacks: Vec<Vec<&'a mut [f32]>>,
}

/// A task in progress.
struct Block<'a> {
    inputs: &'a Inputs<'a>,
    registers: &'a mut [Vec<f32>],
    /// Working memory for a table of rows.
    starts: &'a mut Vec<usize>,
}

impl Block<'_> {
    fn product(&mut self, instruction: &Instruction, results: &mut [f32], live: usize) {
        let (
            Kind::Product {
                weights,
                starts,
                matrices,
            },
            Place::Register(left),
        ) = (&instruction.kind, instruction.walk.operands[0].0)
        else {
            unreachable!("a product reads a register")
        };
        let all = &self.inputs.plan.weights[*weights];
        let left_len = self.inputs.plan.registers[left];
        let columns = all[0].columns;
        let mut multiply = |own: &[usize], weights: &Panels, sums: &mut [f32], stride: usize| {
            self.starts.clear();
            for sequence in 0..live {
                self.starts
                    .extend(own.iter().map(|start| sequence * left_len + start));
            }
            Left::dense(&self.registers[left], self.starts, weights.depth)
                .multiply(weights, sums, stride);
        };
        if let [weights] = &all[..] {
            return multiply(starts, weights, results, columns);
        }
        for (row, &matrix) in matrices.iter().enumerate() {
            let sums = &mut results[row * columns..];
            multiply(
                &starts[row..=row],
                &all[matrix],
                sums,
                starts.len() * columns,
            );
        }
    }

    fn execute(&mut self, instruction: &Instruction, live: usize) {
        let plan = self.inputs.plan;
        let Instruction { kind, walk } = instruction;
        let mut register = std::mem::take(&mut self.registers[walk.result]);
        let results = &mut register[..live * plan.registers[walk.result]];
        match (kind, walk.operands[0].0) {
            (Kind::Product { .. }, _) => self.product(instruction, results, live),
            (&Kind::Lanes { function, size }, Place::Register(operand)) => {
                let values = &mut self.registers[operand][..results.len()];
                LaneBlock {
                    function,
                    size,
                    values,
                    results,
                }
                .dispatch();
            }
            _ => {
                let mut sources = [Source::default(); 3];
                for (source, &(place, stride)) in sources.iter_mut().zip(&walk.operands) {
                    let (values, len) = match place {
                        Place::Register(at) => (&self.registers[at][..], plan.registers[at]),
                        Place::Constant(at) => (f32::view(&plan.constants[at]), 0),
                    };
                    *source = Source {
                        values,
                        len,
                        stride,
                    };
                }
                Runs {
                    kind,
                    walk,
                    sources,
                    results,
                    live,
                }
                .dispatch();
            }
        }
        self.registers[walk.result] = register;
    }

    fn read_states(&mut self, packing: &Packing) {
        for (state, all) in self.inputs.plan.states.iter().zip(&self.inputs.states) {
            let own = self.registers[state.register].chunks_mut(state.layout.count());
            for (own, &sequence) in own.zip(&packing.order) {
                all.layout
                    .at(0, sequence)
                    .copy(elements(all), &state.layout, own);
            }
        }
    }

    /// Writes the last states of the sequences at some ranks.
    fn write_states(&self, task: &mut Task, ranks: std::ops::Range<usize>) {
        for (state, finals) in self.inputs.plan.states.iter().zip(&mut task.finals) {
            for rank in ranks.clone() {
                let own = &self.registers[state.register][rank * state.layout.count()..];
                state
                    .layout
                    .copy(own, &Layout::dense(&state.layout.shape), finals[rank]);
            }
        }
    }

    fn read_rows(&mut self, packing: &Packing, step: usize, live: usize) {
        let plan = self.inputs.plan;
        for (&register, all) in plan.rows.iter().zip(&self.inputs.sequences) {
            let rows = self.registers[register].chunks_exact_mut(plan.registers[register]);
            for (row, &sequence) in rows.zip(&packing.order[..live]) {
                let start = all.layout.row_start(packing.place(sequence, step));
                row.copy_from_slice(&elements::<f32>(all)[start..][..row.len()]);
            }
        }
    }

    fn run(&mut self, mut task: Task, pace: &Pace) -> Result<()> {
        let plan = self.inputs.plan;
        self.read_states(&task.packing);
        let mut unfinished = task.packing.order.len();
        let mut written_rows = 0;
        let mut unreported = 0;
        for step in 0..task.packing.steps() {
            let live = task.packing.live(step);
            self.write_states(&mut task, live..unfinished);
            unfinished = live;
            self.read_rows(&task.packing, step, live);
            for instruction in &plan.instructions {
                self.execute(instruction, live);
                pace.poll_within_row()?;
            }
            for (&register, stack) in plan.collected.iter().zip(&mut task.stacks) {
                let rows = self.registers[register].chunks_exact(plan.registers[register]);
                for (target, row) in stack[written_rows..][..live].iter_mut().zip(rows) {
                    target.copy_from_slice(row);
                }
            }
            for state in &plan.states {
                self.registers.swap(state.register, state.next);
            }
            written_rows += live;
            pace.add(live, &mut unreported)?;
        }
        self.write_states(&mut task, 0..unfinished);
        Ok(())
    }
}

fn gather_inputs<'a>(
    context: &mut Context,
    scan: &Scan,
    plan: &'a Plan,
    launch: &Launch<Storage>,
) -> Result<Inputs<'a>> {
    let states = (1..=scan.states).map(|at| launch.view(at).clone());
    let mut sequences = Vec::new();
    for at in 1 + scan.states..launch.operands.len() {
        let all = launch.view(at);
        let has_dense_rows = all.layout.permuted(2..all.shape().len()).is_dense();
        sequences.push(if has_dense_rows {
            all.clone()
        } else {
            duplicate(context, all)?
        });
    }
    Ok(Inputs {
        plan,
        states: states.collect(),
        sequences,
    })
}

/// Blocks of sequences for `threads`, the longest first. Zeroes the padding of the results.
fn tasks<'a>(
    inputs: &Inputs,
    packing: &Packing,
    threads: usize,
    results: &'a mut [View],
) -> Vec<Task<'a>> {
    let plan = inputs.plan;
    let floats = if plan.weights.is_empty() {
        BLOCK_FLOATS
    } else {
        BLOCK_FLOATS_WITH_WEIGHTS
    };
    let most = (floats / plan.registers.iter().sum::<usize>()).clamp(1, BLOCK_ROWS);
    let batch = inputs.sequences[0].shape()[1];
    let widths = plan
        .states
        .iter()
        .map(|state| state.register)
        .chain(plan.collected.iter().copied());
    let mut all: Vec<_> = results
        .iter_mut()
        .zip(widths)
        .map(|(result, register)| Rows::new(filled_mut(result), plan.registers[register]))
        .collect();
    let (finals, stacks) = all.split_at_mut(plan.states.len());
    let mut tasks = Vec::new();
    for ranks in share_out(&packing.lengths, threads, most) {
        let packing = packing.of_ranks(ranks);
        let rows = || {
            let visits = packing.visits(0..packing.steps(), false);
            let places = visits.map(|(sequence, time)| packing.place(sequence, time));
            places.map(|[time, own]| time * batch + own)
        };
        tasks.push(Task {
            finals: Vec::from_iter(
                finals
                    .iter_mut()
                    .map(|all| all.take(packing.order.iter().copied())),
            ),
            stacks: Vec::from_iter(stacks.iter_mut().map(|all| all.take(rows()))),
            packing,
        });
    }
    all.into_iter().for_each(Rows::zero_the_rest);
    tasks
}

/// No operand is empty.
pub(super) fn run(
    context: &mut Context,
    scan: &Scan,
    plan: &Plan,
    launch: &mut Launch<Storage>,
) -> Result<()> {
    let inputs = gather_inputs(context, scan, plan, launch)?;
    let axes = [0, 1].map(|axis| inputs.sequences[0].shape()[axis]);
    let packing = Packing::new(launch.operands[0].as_host(), axes, scan.joined)?;
    for (dtype, shape) in &launch.shapes {
        launch.results.push(context.pool.allocate(*dtype, shape)?);
    }

    let rows: usize = packing.lengths.iter().sum();
    let row_work = plan.row_work();
    let threads = context.threads.worth(rows.saturating_mul(row_work));
    let tasks = tasks(&inputs, &packing, threads, &mut launch.results);
    let threads = threads.min(tasks.len());
    let watch = context.watch.clone();
    let pace = Pace::new(&watch, rows, row_work);
    context.reserve_scratch(threads);
    let members = &mut context.scratch[..threads];
    context
        .threads
        .share(members, tasks.into_iter(), |task, scratch| {
            let Scratch {
                step_registers: registers,
                rows: starts,
                ..
            } = scratch;
            registers.resize_with(registers.len().max(plan.registers.len()), Vec::new);
            for (register, len) in registers.iter_mut().zip(&plan.registers) {
                register.resize(task.packing.order.len() * len, 0.0);
            }
            Block {
                inputs: &inputs,
                registers,
                starts,
            }
            .run(task, &pace)
        })?;
    for view in inputs.states.into_iter().chain(inputs.sequences) {
        context.pool.release(view);
    }
    Ok(())
}
