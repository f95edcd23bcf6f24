//! The recurrent layer, on the rows that hold data.
//!
//! Sequences and directions are independent, so each thread takes its own and runs them to their ends
//! without waiting for another. When there are too few for that, threads share the units of each step.

mod cell;
mod shard;
mod tasks;
mod weights;

use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};

use unspool_ir::{Recurrent, Result, Storage};
use unspool_runtime::{Launch, Packing, Value};

use super::copy::with_dense_rows;
use super::shares::Pace;
use super::weights::Packed;
use crate::context::{Context, Scratch};
use crate::memory::{View, filled_mut};
use shard::{Inputs, Shard, Task};
use tasks::Outputs;
use weights::Weights;

/// With fewer sequences for each thread, streaming the weights takes longer than multiplying.
const FEW_SEQUENCES: usize = 6;
/// The least part of a step's weights, in floats, that repays a thread's wait for the others.
const MIN_SHARD_WEIGHTS: usize = 1 << 15;

fn run_alone(inputs: &Inputs, task: Task, scratch: &mut Scratch, pace: &Pace) -> Result<()> {
    let mut shard = Shard::new(inputs, task, scratch);
    let mut unreported = 0;
    for step in 0..shard.steps() {
        let live = shard.step(step);
        shard.h[..live * shard.h_stride].copy_from_slice(&shard.next[..live * shard.h_stride]);
        pace.add(live, &mut unreported)?;
    }
    shard.finish();
    Ok(())
}

/// Runs one task with its units shared among `threads`, which meet after each step.
fn run_together(
    context: &mut Context,
    threads: usize,
    inputs: &Inputs,
    task: Task,
    pace: &Pace,
) -> Result<()> {
    context.reserve_scratch(threads);
    let parts = tasks::split(task, threads)
        .into_iter()
        .zip(&mut context.scratch);
    let parts: Vec<_> = parts
        .map(|(task, scratch)| (Shard::new(inputs, task, scratch), 0))
        .collect();
    let (steps, stride, len) = (parts[0].0.steps(), parts[0].0.h_stride, parts[0].0.h.len());
    let parts: Vec<_> = parts.into_iter().map(Mutex::new).collect();
    // The bits of `h`, after even steps and after odd ones. A round's end orders the accesses.
    let exchange = [(); 2].map(|()| Vec::from_iter((0..len).map(|_| AtomicU32::new(0))));
    context
        .threads
        .rounds(&parts, steps, |step, (shard, unreported)| {
            if step > 0 {
                let live = shard.live(step);
                for (value, bits) in shard.h[..live * stride]
                    .iter_mut()
                    .zip(&exchange[(step - 1) % 2])
                {
                    *value = f32::from_bits(bits.load(Ordering::Relaxed));
                }
            }
            let live = shard.step(step);
            let own = shard.units();
            for (row, all) in shard
                .next
                .chunks(own.len())
                .zip(exchange[step % 2].chunks(stride))
                .take(live)
            {
                for (value, bits) in row.iter().zip(&all[own.clone()]) {
                    bits.store(value.to_bits(), Ordering::Relaxed);
                }
            }
            if own.start == 0 {
                pace.add(live, unreported)
            } else {
                Ok(())
            }
        })?;
    for part in parts {
        part.into_inner()
            .expect("a panic would have ended the rounds")
            .0
            .finish();
    }
    Ok(())
}

fn run_tasks(
    context: &mut Context,
    inputs: &Inputs,
    packing: &Packing,
    outputs: Outputs,
) -> Result<()> {
    let weights = inputs.weights.direction(0);
    let directions = inputs.layer.direction.count();
    let row_work = (weights.input.work(0) + weights.hidden.work(0)).max(1);
    let rows = directions * packing.lengths.iter().sum::<usize>();
    let threads = context
        .threads
        .worth(weights.input.work(rows) + weights.hidden.work(rows + 3 * packing.steps()));
    let watch = context.watch.clone();
    let pace = Pace::new(&watch, rows, row_work);

    let step_weights = weights.hidden.depth * weights.hidden.columns;
    let sharers = threads
        .min(step_weights / MIN_SHARD_WEIGHTS)
        .min(inputs.weights.blocks());
    let has_few = packing.live(0) < FEW_SEQUENCES * threads;
    if directions < sharers && has_few && weights.second.columns == 0 {
        let mut tasks = outputs.tasks(inputs, packing, 1).into_iter();
        return tasks.try_for_each(|task| run_together(context, sharers, inputs, task, &pace));
    }
    let tasks = outputs.tasks(inputs, packing, threads.div_ceil(directions));
    let threads = threads.min(tasks.len());
    context.reserve_scratch(threads);
    let members = &mut context.scratch[..threads];
    context
        .threads
        .share(members, tasks.into_iter(), |task, scratch| {
            run_alone(inputs, task, scratch, &pace)
        })
}

/// No operand is empty.
pub(super) fn run(
    context: &mut Context,
    layer: &Recurrent,
    packed: &Packed,
    launch: &mut Launch<Storage>,
) -> Result<()> {
    let operands: Vec<_> = launch.operands.iter().collect();
    let lengths = layer.operands(&operands).lengths.and_then(Value::as_host);
    let (time_axis, batch_axis) = layer.time_and_batch_axes();
    let axes = [launch.shape()[time_axis], launch.shape()[batch_axis]];
    let packing = Packing::new(lengths, axes, layer.joined)?;
    let views: Vec<_> = operands.iter().map(|operand| operand.as_device()).collect();
    let given = layer.operands(&views);
    let weights = Weights::new(context, layer, &given, packed)?;

    let mut rows_of = |view: Option<&View>| {
        view.map(|view| with_dense_rows(context, view.clone()))
            .transpose()
    };
    let inputs = Inputs {
        layer,
        x: rows_of(given.x)?.expect("the input is on the device"),
        h0: rows_of(given.h0.flatten())?,
        c0: rows_of(given.c0.flatten())?,
        weights,
    };
    let mut results = Vec::with_capacity(launch.shapes.len());
    for (dtype, shape) in &launch.shapes {
        results.push(context.pool.allocate(*dtype, shape)?);
    }
    let mut memories = results.iter_mut().map(filled_mut::<f32>);
    let mut next = || memories.next().unwrap_or_default();
    run_tasks(
        context,
        &inputs,
        &packing,
        Outputs {
            y: next(),
            h: next(),
            c: next(),
        },
    )?;

    launch.results.extend(results);
    for view in [Some(inputs.x), inputs.h0, inputs.c0].into_iter().flatten() {
        context.pool.release(view);
    }
    Ok(())
}
