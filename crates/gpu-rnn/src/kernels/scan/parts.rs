//! Cuts a scan whose tensors exceed a binding: into groups of sequences, and those into stretches
//! of time.

use unspool_ir::{Result, ensure};

use super::batch::Batch;
use super::step::{Id, Step};
use crate::device::encoder::Encoder;
use crate::device::pool::View;
use crate::kernels::elementwise::copy;
use crate::kernels::recurrent::joined_count;

/// Gives the last states and what is collected. `run_whole` does that for at most `max_sequences`,
/// if all their rows fit one binding and so does all that they collect.
pub(super) fn run(
    encoder: &mut Encoder,
    step: &Step,
    batch: &Batch,
    max_sequences: usize,
    run_whole: impl Fn(&mut Encoder, &Batch) -> Result<Vec<View>>,
) -> Result<Vec<View>> {
    let floats = |values: &[Id]| values.iter().map(|&it| step.count(it)).sum::<usize>();
    let max_rows =
        encoder.gpu.floats_in_binding() / floats(&step.rows).max(floats(&step.collected));
    let max_sequences = max_sequences.min(max_rows);
    ensure!(
        max_sequences > 0,
        Limit,
        "one step of one sequence exceeds this GPU's limit for a binding"
    );
    let sequences = batch.lengths.len();
    let [time, width] = batch.axes();
    if sequences <= max_sequences && time * width <= max_rows {
        return run_whole(encoder, batch);
    }

    let mut results = Vec::new();
    for state in &batch.states {
        results.push(encoder.allocate(state.dtype, state.shape())?);
    }
    for (dtype, shape) in batch.collected {
        results.push(encoder.allocate(*dtype, shape)?);
    }
    let (finals, stacks) = results.split_at(batch.states.len());
    let whole = encoder.portion;
    let (mut first, mut first_row) = (0, 0);
    while first < sequences {
        let mut lengths = &batch.lengths[first..sequences.min(first + max_sequences)];
        if batch.joined {
            lengths = &lengths[..joined_count(lengths, max_rows)];
        }
        let count = lengths.len();
        let rows = lengths.iter().sum::<i64>() as usize;
        let of_group = |view: &View| view.narrowed(0, first, count);
        let steps_of = |view: &View| match batch.joined {
            true => view.narrowed(0, first_row, rows),
            false => view.narrowed(1, first, count),
        };
        let group = Batch {
            states: batch.states.iter().map(of_group).collect(),
            rows: batch.rows.iter().map(steps_of).collect(),
            lengths: lengths.to_vec(),
            // One sequence is its own padded batch, whose time can be cut.
            joined: batch.joined && count > 1,
            collected: batch.collected,
        };
        encoder.portion = whole.part(first, count, sequences);
        let stacks: Vec<_> = stacks.iter().map(steps_of).collect();
        let states = run_group(encoder, group, &stacks, max_rows, &run_whole)?;
        for (own, all) in states.iter().zip(finals) {
            copy(encoder, own, &of_group(all))?;
        }
        first += count;
        first_row += rows;
    }
    Ok(results)
}

/// Fills a group's part of the `stacks`, and gives its last states. A sequence keeps its states through
/// the stretches that it does not reach. Joined sequences have only one.
fn run_group(
    encoder: &mut Encoder,
    group: Batch,
    stacks: &[View],
    max_rows: usize,
    run_whole: impl Fn(&mut Encoder, &Batch) -> Result<Vec<View>>,
) -> Result<Vec<View>> {
    let [time, width] = group.axes();
    let max_steps = max_rows / width;
    let whole = encoder.portion;
    let mut states = group.states;
    for start in (0..time).step_by(max_steps) {
        let count = max_steps.min(time - start);
        let of_stretch = |view: &View| view.narrowed(0, start, count);
        let within = |length: &i64| (length - start as i64).clamp(0, count as i64);
        let stretch = Batch {
            states,
            rows: group.rows.iter().map(of_stretch).collect(),
            lengths: group.lengths.iter().map(within).collect(),
            joined: group.joined,
            collected: group.collected,
        };
        encoder.portion = whole.part(start, count, time);
        states = run_whole(encoder, &stretch)?;
        for (own, all) in states.split_off(stretch.states.len()).iter().zip(stacks) {
            copy(encoder, own, &of_stretch(all))?;
        }
    }
    Ok(states)
}
