//! Cuts a batch whose tensors exceed a binding: into groups of sequences, and those into stretches
//! of time.

use unspool_ir::{Result, ensure};

use super::steps::{self, Batch, PackedLayer};
use crate::device::encoder::Encoder;
use crate::device::pool::View;
use crate::kernels::elementwise::{copy, duplicate};
use crate::kernels::groups::{groups, lengths_within};
use crate::kernels::operands::{MAX_GROUPS, Operand, some_stretches};
use crate::kernels::tiled::depth_passes;
use crate::kernels::weights::GROUPS_PER_PANEL;

/// How many sequences of a batch may run at once, if the state of each has this many units.
fn max_sequences(encoder: &Encoder, batch: &Batch, units: usize) -> usize {
    // The state takes five floats for each unit, which is more than one step's sums do.
    let floats_per_sequence = (5 * units).max(batch.x.shape()[2]);
    (encoder.gpu.floats_in_binding() / floats_per_sequence).min(MAX_GROUPS)
}

/// Whether a stack of layers can run a batch on a diagonal, which is never cut.
pub(super) fn stack_fits(encoder: &Encoder, batch: &Batch, layers: usize, units: usize) -> bool {
    let units = units.next_multiple_of(GROUPS_PER_PANEL);
    let rows: usize = batch.x.shape()[..2].iter().product();
    batch.lengths.len() <= max_sequences(encoder, batch, layers * units)
        && rows * units <= encoder.gpu.floats_in_binding()
        && Operand::whole(&batch.x).fits(&encoder.gpu)
        && depth_passes(&encoder.gpu, 2 * units).len() == 1
}

/// Fills `y`, which is `[time, batch, directions, width]` and all of its buffer, and gives the last
/// `h` and `c`.
pub(super) fn run(
    encoder: &mut Encoder,
    layer: &PackedLayer,
    batch: &Batch,
    y: &View,
) -> Result<[View; 2]> {
    let sequences = batch.lengths.len();
    let directions = layer.direction.count();
    let units = directions * layer.input.weights.padded_groups().max(layer.width);
    let max_sequences = max_sequences(encoder, batch, units);
    ensure!(
        max_sequences > 0,
        Limit,
        "one step of one sequence exceeds this GPU's limit for a binding"
    );
    let fits = |view| Operand::whole(view).fits(&encoder.gpu);
    if sequences <= max_sequences && fits(y) && fits(&batch.x) {
        return steps::run(encoder, layer, batch, y);
    }

    let last = [
        encoder.allocate(y.dtype, &[directions, sequences, layer.width])?,
        encoder.allocate(y.dtype, &[directions, sequences, layer.units])?,
    ];
    let whole = encoder.portion;
    let max_rows =
        encoder.gpu.floats_in_binding() / batch.x.shape()[2].max(directions * layer.width);
    for group in groups(&batch.lengths, batch.joined, max_sequences, max_rows) {
        let of_group = |view: &View| group.states_of(view, 1);
        let own = Batch {
            x: group.steps_of(&batch.x),
            lengths: group.lengths.to_vec(),
            joined: group.is_joined(),
            state: batch
                .state
                .each_ref()
                .map(|state| state.as_ref().map(of_group)),
        };
        encoder.portion = whole.part(group.first, group.len(), sequences);
        let own_last = last.each_ref().map(of_group);
        run_group(encoder, layer, own, &group.steps_of(y), &own_last)?;
    }
    Ok(last)
}

/// Runs sequences whose state fits a binding, into their parts of `y` and of the `last` states.
fn run_group(
    encoder: &mut Encoder,
    layer: &PackedLayer,
    mut group: Batch,
    y: &View,
    last: &[View; 2],
) -> Result<()> {
    if group.joined {
        group.x = duplicate(encoder, &group.x)?;
        let outputs = encoder.allocate(y.dtype, y.shape())?;
        for (own, all) in steps::run(encoder, layer, &group, &outputs)?
            .iter()
            .zip(last)
        {
            copy(encoder, own, all)?;
        }
        return copy(encoder, &outputs, y);
    }
    let whole = encoder.portion;
    let directions = layer.direction.count();
    for direction in 0..directions {
        encoder.portion = whole.part(direction, 1, directions);
        let state = run_direction(encoder, layer, &group, y, direction)?;
        for (own, all) in state.iter().flatten().zip(last) {
            copy(
                encoder,
                &own.narrowed(0, direction, 1),
                &all.narrowed(0, direction, 1),
            )?;
        }
    }
    Ok(())
}

/// Runs the stretches of time in the order that one direction needs, and keeps only that direction's
/// outputs. A sequence keeps its state through the stretches that it does not reach.
fn run_direction(
    encoder: &mut Encoder,
    layer: &PackedLayer,
    batch: &Batch,
    y: &View,
    direction: usize,
) -> Result<[Option<View>; 2]> {
    let time = y.shape()[0];
    let sequences = y.shape()[1];
    let directions = layer.direction.count();
    let floats_per_step = sequences * batch.x.shape()[2].max(directions * layer.width);
    let max_steps = encoder.gpu.floats_in_binding() / floats_per_step;
    let mut stretches = Vec::from_iter(some_stretches(time, max_steps));
    if layer.direction.is_reversed(direction) {
        stretches.reverse();
    }

    let whole = encoder.portion;
    let mut state = batch.state.clone();
    for (index, steps) in stretches.iter().enumerate() {
        encoder.portion = whole.part(index, 1, stretches.len());
        let (start, count) = (steps.start, steps.len());
        let stretch = Batch {
            x: duplicate(encoder, &batch.x.narrowed(0, start, count))?,
            lengths: lengths_within(&batch.lengths, steps),
            joined: false,
            state,
        };
        let outputs = encoder.allocate(y.dtype, &[count, sequences, directions, layer.width])?;
        encoder.clear(&outputs)?;
        state = steps::run(encoder, layer, &stretch, &outputs)?.map(Some);
        let place = y.narrowed(0, start, count).narrowed(2, direction, 1);
        copy(encoder, &outputs.narrowed(2, direction, 1), &place)?;
    }
    Ok(state)
}
