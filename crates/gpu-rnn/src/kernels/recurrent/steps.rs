//! The dispatches of a recurrent layer whose tensors each fit a binding.

use std::ops::Range;
use std::sync::Arc;

use unspool_ir::{DType, Direction, Result, Tensor};
use unspool_runtime::Packing;
use unspool_shaders::{
    Layer, LeftRows, Params, PersistentParams, ProductParams, Residence, StepParams, Sums,
};

use super::state::{Region, StateLayout};
use super::tables::Tables;
use crate::device::bindings::{Binding, Bindings};
use crate::device::cost::Cost;
use crate::device::encoder::{Dispatch, Encoder};
use crate::device::pool::View;
use crate::device::progress::Portion;
use crate::kernels::elementwise::copy;
use crate::kernels::operands::{MAX_GROUPS, MAX_TRIPS, Operand};
use crate::kernels::persistent::Persistent;
use crate::kernels::tiled::{Pass, ROW_WORDS, Tiled, depth_passes};
use crate::kernels::weights::Weights;
use crate::tuning::LayerSizes;

/// Input sums held at once.
const MAX_SUMS_BYTES: u64 = 64 << 20;

/// Packed weights with a matrix for each direction, and the kernel that multiplies by them.
pub(super) struct Factor<'a> {
    pub tiled: &'a Tiled,
    pub weights: Arc<Weights>,
}

impl Factor<'_> {
    pub fn pass<'a>(
        &'a self,
        rows: usize,
        depths: Range<usize>,
        bindings: &'a [Binding],
    ) -> Pass<'a> {
        Pass {
            weights: &self.weights,
            matrices: 0..self.weights.matrices,
            depths,
            rows,
            bindings,
        }
    }
}

/// A layer with its weights and kernels.
pub(super) struct PackedLayer<'a> {
    pub direction: Direction,
    pub input: Factor<'a>,
    /// The products of one step.
    pub stages: Vec<Factor<'a>>,
    /// If that kernel can run this layer.
    pub persistent: Option<(&'a Persistent, Residence)>,
    /// More than one if the stage is a wave through a stack.
    pub layers: usize,
    pub units: usize,
    /// Of the hidden state. It differs from `units` only with a projection.
    pub width: usize,
    pub has_cell: bool,
}

impl PackedLayer<'_> {
    pub fn state_layout(&self, batch: &Batch) -> StateLayout {
        StateLayout {
            directions: self.direction.count(),
            sequences: batch.lengths.len(),
            width: self.layers * self.width,
            units: self.layers * self.units,
        }
    }
}

/// Some sequences over some steps.
pub(super) struct Batch {
    /// `[time, batch, features]`.
    pub x: View,
    pub lengths: Vec<i64>,
    /// Whether they follow each other along time, in a batch axis of size 1.
    pub joined: bool,
    /// `h` and `c`, each `[directions, batch, size]`; zero if missing.
    pub state: [Option<View>; 2],
}

impl Batch {
    /// `y` has the batch's time and batch axes.
    pub fn packing(&self, y: &View) -> Result<Packing> {
        let lengths = Tensor::from(self.lengths.clone());
        Packing::new(Some(&lengths), [y.shape()[0], y.shape()[1]], self.joined)
    }
}

/// Runs a batch, and gives its last `h` and `c`. `y` starts at the beginning of its buffer.
pub(super) fn run(
    encoder: &mut Encoder,
    layer: &PackedLayer,
    batch: &Batch,
    y: &View,
) -> Result<[View; 2]> {
    let packing = batch.packing(y)?;
    let layout = layer.state_layout(batch);
    let state = initial_state(encoder, layer, batch, layout)?;
    let sizes = LayerSizes {
        matrices: layout.directions,
        units: layer.units,
        residence: layer.persistent.map(|(_, residence)| residence),
    };
    let first_persistent_step = encoder
        .tuning
        .first_persistent_step(&packing.lengths, sizes);
    for_each_stretch(
        encoder,
        layer,
        batch,
        &packing,
        [&state, y],
        |encoder, stretch| stretch.run_steps(encoder, first_persistent_step),
    )?;
    Ok([Region::Last, Region::Cell].map(|region| state.viewed(layout.region(region))))
}

/// Sums the inputs of as many steps as can be held at once, has `run_steps` take those, and so on.
pub(super) fn for_each_stretch(
    encoder: &mut Encoder,
    layer: &PackedLayer,
    batch: &Batch,
    packing: &Packing,
    [state, y]: [&View; 2],
    run_steps: impl Fn(&mut Encoder, &Stretch) -> Result<()>,
) -> Result<()> {
    let gpu = encoder.gpu.clone();
    let layout = layer.state_layout(batch);
    let StateLayout {
        directions,
        sequences,
        ..
    } = layout;
    let mut x = Operand::whole(&batch.x);
    let x_binding = x.bind(&gpu).expect("a view has memory");

    let groups = layer.input.weights.padded_groups();
    let row_bytes = (directions * groups * 16) as u64;
    let max_rows = MAX_SUMS_BYTES.min(gpu.max_span() / 2) / row_bytes;
    let whole = encoder.portion;
    let all_rows = packing.lengths.iter().sum();
    let mut rows_done = 0;
    for steps in packing.stretches(MAX_GROUPS.min(max_rows as usize)) {
        let depths = [layout.width, layout.units]
            .into_iter()
            .take(layer.stages.len());
        let tables = Tables::new(
            packing,
            steps.clone(),
            layer.layers - 1,
            layer.direction,
            [&x.layout, &y.layout],
            depths,
        );
        let rows = tables.row_count;
        let uploaded = encoder.table(|words| words.extend_from_slice(&tables.words))?;
        // Only the size matters: `sum_position` in `weights.wgsl` gives the layout.
        let sums = encoder.allocate(DType::F32, &[directions, rows, groups, 4])?;
        let stretch = Stretch {
            layer,
            packing,
            steps,
            state: layout,
            base: uploaded.start,
            sums: Sums {
                sums_first: 0,
                sums_rows: rows,
                sums_groups: layer.units,
            },
            params: Layer {
                batch: sequences,
                width: layer.width,
                first_reversed: usize::from(layer.direction != Direction::Reverse),
                lengths: uploaded.start + tables.lengths,
                time_stride: y.layout.strides[0] as usize,
                output_starts: uploaded.start + tables.output_starts,
                last: layout.start(Region::Last),
                cell_state: layout.start(Region::Cell),
            },
            tables,
            bindings: [
                uploaded.binding,
                Binding::whole(&gpu, &sums.memory),
                Binding::whole(&gpu, &state.memory),
                Binding::whole(&gpu, &y.memory),
            ],
        };

        // The two products share the work as their depths do.
        let portion = whole.part(rows_done, rows, all_rows);
        let features = layer.input.weights.depth;
        let later = (2 * layer.layers - 1) * layer.width;
        rows_done += rows;
        encoder.portion = portion.part(0, features, features + later);
        stretch.sum_inputs(encoder, &x_binding, x.layout.strides[2] as usize)?;
        encoder.portion = portion.part(features, later, features + later);
        run_steps(encoder, &stretch)?;
    }
    Ok(())
}

fn initial_state(
    encoder: &mut Encoder,
    layer: &PackedLayer,
    batch: &Batch,
    layout: StateLayout,
) -> Result<View> {
    let state = encoder.allocate(batch.x.dtype, &[layout.count()])?;
    let [hidden, cell] = &batch.state;
    if hidden.is_none() || layer.has_cell && cell.is_none() {
        encoder.clear(&state)?;
    }
    if let Some(hidden) = hidden {
        copy(encoder, hidden, &state.viewed(layout.initial_hidden()))?;
    }
    if let Some(cell) = cell {
        copy(encoder, cell, &state.viewed(layout.region(Region::Cell)))?;
    }
    Ok(state)
}

/// Some steps whose input sums are held at once, and what their dispatches share.
pub(super) struct Stretch<'a> {
    pub layer: &'a PackedLayer<'a>,
    pub packing: &'a Packing,
    pub steps: Range<usize>,
    pub state: StateLayout,
    pub tables: Tables,
    /// Where the tables start in their binding.
    pub base: usize,
    pub sums: Sums,
    pub params: Layer,
    /// The tables, the sums, the state and the output.
    pub bindings: [Binding; 4],
}

impl Stretch<'_> {
    /// Multiplies the inputs of all the steps by their weights, into the sums.
    fn sum_inputs(&self, encoder: &mut Encoder, x: &Binding, depth_stride: usize) -> Result<()> {
        let [tables, sums, ..] = &self.bindings;
        let bindings = [tables.clone(), sums.clone(), x.clone()];
        let input = &self.layer.input;
        let rows = self.tables.row_count;
        let whole = encoder.portion;
        for depths in depth_passes(&encoder.gpu, input.weights.depth) {
            encoder.portion = whole.part(depths.start, depths.len(), input.weights.depth);
            // `finishes` stays 0, so the sums are stored for the steps to finish.
            let params = ProductParams {
                left: LeftRows {
                    rows,
                    left: depths.start.wrapping_mul(depth_stride),
                    left_stride: 0,
                    depth_stride,
                    row_table: self.base + self.tables.input_rows,
                    row_table_stride: ROW_WORDS * rows,
                },
                sums: self.sums,
                continues: usize::from(depths.start > 0),
                ..ProductParams::default()
            };
            let pass = input.pass(rows, depths, &bindings);
            input.tiled.run(encoder, pass, |share, words| {
                ProductParams { share, ..params }.write(words)
            })?;
        }
        Ok(())
    }

    /// The steps of the whole layer before `first_persistent_step` take a dispatch each.
    fn run_steps(&self, encoder: &mut Encoder, first_persistent_step: usize) -> Result<()> {
        let Range { start, end } = self.steps;
        let change = first_persistent_step.clamp(start, end);
        let whole = encoder.portion;
        self.run_step_by_step(encoder, start..change, whole)?;
        self.run_persistent(encoder, change..end, first_persistent_step, whole)
    }

    /// A step's first row among the sums.
    pub fn first_sum(&self, step: usize) -> usize {
        self.tables.words[self.tables.first_sums + step - self.steps.start] as usize
    }

    /// Many steps to a dispatch, with a workgroup for each sequence and direction.
    fn run_persistent(
        &self,
        encoder: &mut Encoder,
        steps: Range<usize>,
        first_persistent_step: usize,
        whole: Portion,
    ) -> Result<()> {
        let Self {
            layer,
            packing,
            tables,
            ..
        } = self;
        let Some((kernel, residence)) = layer.persistent.filter(|_| !steps.is_empty()) else {
            return Ok(());
        };
        let pipeline = kernel.pipeline(&encoder.gpu, layer.units, residence)?;
        let weights = &layer.stages[0].weights;
        let mut bindings = Bindings::new();
        bindings.push(Binding::whole(&encoder.gpu, &weights.memory));
        bindings.extend(self.bindings.iter().cloned());

        let directions = self.state.directions;
        let cost = Cost::persistent_step(layer.units, residence);
        let cost_of = |step| cost.side_by_side(packing.live(step) * directions);
        let mut first_step = steps.start;
        while first_step < steps.end {
            let within_budget = encoder.gpu.budget().most_repeats(cost_of(first_step));
            let count = (MAX_TRIPS / residence.trips())
                .min(within_budget)
                .min(steps.end - first_step);
            encoder.portion = whole.part(self.first_sum(first_step), 0, tables.row_count);
            let takes_over = first_step == first_persistent_step;
            let previous = if takes_over {
                Region::before(first_step)
            } else {
                Region::Last
            };
            let params = PersistentParams {
                panels: weights.panels(),
                sums: self.sums,
                layer: self.params,
                first_step,
                end_step: first_step + count,
                previous: self.state.start(previous),
                row_table: self.base + tables.state_rows[0],
                first_sums: self.base + tables.first_sums + first_step - self.steps.start,
                reloaded: residence.reloaded,
            };
            let dispatch = Dispatch {
                pipeline: &pipeline,
                bindings: &bindings,
                workgroups: [packing.live(first_step), 1, directions],
                cost: cost_of(first_step).repeated(count),
            };
            encoder.dispatch(dispatch, |words| params.write(words))?;
            first_step += count;
        }
        Ok(())
    }

    /// One product for each stage of each step, for all its live sequences and both directions.
    fn run_step_by_step(
        &self,
        encoder: &mut Encoder,
        steps: Range<usize>,
        whole: Portion,
    ) -> Result<()> {
        let Self { state, tables, .. } = self;
        let stages = &self.layer.stages;
        for step in steps {
            let rows = self.packing.live(step);
            let first_sum = self.first_sum(step);
            let portion = whole.part(first_sum, rows, tables.row_count);
            let left_operands = [Region::before(step), Region::HandedOn];
            for (index, stage) in stages.iter().enumerate() {
                encoder.portion = portion.part(index, 1, stages.len());
                let depth = stage.weights.depth;
                let params = StepParams {
                    left: LeftRows {
                        rows,
                        left: state.start(left_operands[index]),
                        left_stride: state.sequences * depth,
                        depth_stride: 1,
                        row_table: self.base + tables.state_rows[index],
                        row_table_stride: 0,
                    },
                    sums: Sums {
                        sums_first: first_sum,
                        ..self.sums
                    },
                    layer: self.params,
                    step,
                    previous: state.start(Region::before(step)),
                    next: state.start(Region::before(step + 1)),
                    handed_on: state.start(Region::HandedOn),
                    ..StepParams::default()
                };
                let pass = stage.pass(rows, 0..depth, &self.bindings);
                stage.tiled.run(encoder, pass, |share, words| {
                    StepParams { share, ..params }.write(words)
                })?;
            }
        }
        Ok(())
    }
}
