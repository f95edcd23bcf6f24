//! Cuts a scan whose tensors exceed a binding: into groups of sequences, and those into stretches
//! of time.

use unspool_ir::{Result, ensure};

use super::batch::Batch;
use super::step::{Id, Step};
use crate::device::encoder::Encoder;
use crate::device::pool::View;
use crate::kernels::elementwise::copy;
use crate::kernels::groups::{groups, lengths_within};
use crate::kernels::operands::stretches;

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
    for group in groups(&batch.lengths, batch.joined, max_sequences, max_rows) {
        let of_group = |view: &View| group.states_of(view, 0);
        let steps_of = |view: &View| group.steps_of(view);
        let own = Batch {
            states: batch.states.iter().map(of_group).collect(),
            rows: batch.rows.iter().map(steps_of).collect(),
            lengths: group.lengths.to_vec(),
            joined: group.is_joined(),
            collected: batch.collected,
        };
        encoder.portion = whole.part(group.first, group.len(), sequences);
        let stacks: Vec<_> = stacks.iter().map(steps_of).collect();
        let states = run_group(encoder, own, &stacks, max_rows, &run_whole)?;
        for (own, all) in states.iter().zip(finals) {
            copy(encoder, own, &of_group(all))?;
        }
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
    for steps in stretches(0..time, max_steps) {
        let of_stretch = |view: &View| view.narrowed(0, steps.start, steps.len());
        let stretch = Batch {
            states,
            rows: group.rows.iter().map(of_stretch).collect(),
            lengths: lengths_within(&group.lengths, &steps),
            joined: group.joined,
            collected: group.collected,
        };
        encoder.portion = whole.part(steps.start, steps.len(), time);
        states = run_whole(encoder, &stretch)?;
        for (own, all) in states.split_off(stretch.states.len()).iter().zip(stacks) {
            copy(encoder, own, &of_stretch(all))?;
        }
    }
    Ok(states)
}
