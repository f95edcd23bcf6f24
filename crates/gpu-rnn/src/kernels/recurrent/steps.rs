//! The dispatches of a recurrent layer whose tensors each fit a binding.

use std::ops::Range;
use std::sync::Arc;

use unspool_ir::{DType, Direction, Result, Tensor};
use unspool_runtime::Packing;
use unspool_shaders::{
    Kernel, Layer, LeftRows, Params, PersistentParams, ProductParams, StepParams, Sums,
};

use super::state::{Region, StateLayout};
use super::tables::Tables;
use crate::device::bindings::{Binding, Bindings};
use crate::device::cost::Cost;
use crate::device::encoder::{Dispatch, Encoder};
use crate::device::pool::View;
use crate::device::progress::Portion;
use crate::kernels::elementwise::copy;
use crate::kernels::operands::{MAX_GROUPS, Operand};
use crate::kernels::pipelines::LazyPipelines;
use crate::kernels::tiled::{Pass, ROW_WORDS, Tiled, depth_passes};
use crate::kernels::weights::Weights;

/// Input sums held at once.
const MAX_SUMS_BYTES: u64 = 64 << 20;
/// Steps in one dispatch of the persistent kernel: far below one driver's cap on loops.
const MAX_PERSISTENT_STEPS: usize = 4096;

/// Packed weights with a matrix for each direction, and the kernel that multiplies by them.
pub(super) struct Factor<'a> {
    pub tiled: &'a Tiled,
    pub weights: Arc<Weights>,
}

impl Factor<'_> {
    fn pass<'a>(&'a self, rows: usize, depths: Range<usize>, bindings: &'a [Binding]) -> Pass<'a> {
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
    pub persistent: &'a LazyPipelines<usize>,
    /// The threads for each unit in the persistent kernel, if that can run this layer.
    pub persistent_split: Option<usize>,
    pub units: usize,
    /// Of the hidden state. It differs from `units` only with a projection.
    pub width: usize,
    pub has_cell: bool,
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

/// The persistent kernel for a layer whose one stage is `step`.
pub(super) fn persistent_variant(step: &Tiled, units: usize, split: usize) -> Kernel {
    Kernel::Persistent {
        product: step.product.clone(),
        hidden: units,
        split,
    }
}

/// Runs a batch, and gives its last `h` and `c`. `y` starts at the beginning of its buffer.
pub(super) fn run(
    encoder: &mut Encoder,
    layer: &PackedLayer,
    batch: &Batch,
    y: &View,
) -> Result<[View; 2]> {
    let gpu = encoder.gpu.clone();
    let sequences = batch.lengths.len();
    let directions = layer.direction.count();
    let packing = Packing::new(
        Some(&Tensor::from(batch.lengths.clone())),
        [y.shape()[0], y.shape()[1]],
        batch.joined,
    )?;
    let layout = StateLayout {
        directions,
        sequences,
        width: layer.width,
        units: layer.units,
    };
    let state = initial_state(encoder, layer, batch, layout)?;
    let mut x = Operand::whole(&batch.x);
    let x_binding = x.bind(&gpu).expect("a view has memory");
    let first_persistent_step = layer.persistent_split.map_or(usize::MAX, |split| {
        encoder
            .tuning
            .first_persistent_step(&packing.lengths, directions, layer.units, split)
    });

    let groups = layer.input.weights.padded_groups();
    let row_bytes = (directions * groups * 16) as u64;
    let max_rows = MAX_SUMS_BYTES.min(gpu.max_span() / 2) / row_bytes;
    let whole = encoder.portion;
    let all_rows = packing.lengths.iter().sum();
    let mut rows_done = 0;
    for steps in packing.stretches(MAX_GROUPS.min(max_rows as usize)) {
        let depths = layer.stages.iter().map(|stage| stage.weights.depth);
        let tables = Tables::new(
            &packing,
            steps.clone(),
            layer.direction,
            [&x.layout, &y.layout],
            depths,
        );
        let rows = tables.row_count;
        let uploaded = encoder.table(|words| words.extend_from_slice(&tables.words))?;
        let sums = encoder.allocate(DType::F32, &[directions, rows, groups, 4])?;
        let stretch = Stretch {
            layer,
            packing: &packing,
            steps,
            first_persistent_step,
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
        rows_done += rows;
        encoder.portion = portion.part(0, features, features + layer.width);
        stretch.sum_inputs(encoder, &x_binding, x.layout.strides[2] as usize)?;
        encoder.portion = portion.part(features, layer.width, features + layer.width);
        stretch.run_steps(encoder)?;
    }
    Ok([Region::Last, Region::Cell].map(|region| state.viewed(layout.region(region))))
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
struct Stretch<'a> {
    layer: &'a PackedLayer<'a>,
    packing: &'a Packing,
    steps: Range<usize>,
    /// Of the whole layer. The steps before it take a dispatch each.
    first_persistent_step: usize,
    state: StateLayout,
    tables: Tables,
    /// Where the tables start in their binding.
    base: usize,
    sums: Sums,
    params: Layer,
    /// The tables, the sums, the state and the output.
    bindings: [Binding; 4],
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

    fn run_steps(&self, encoder: &mut Encoder) -> Result<()> {
        let Range { start, end } = self.steps;
        let change = self.first_persistent_step.clamp(start, end);
        let whole = encoder.portion;
        self.run_step_by_step(encoder, start..change, whole)?;
        match self.layer.persistent_split {
            Some(split) if change < end => self.run_persistent(encoder, change..end, split, whole),
            _ => Ok(()),
        }
    }

    /// A step's first row among the sums.
    fn first_sum(&self, step: usize) -> usize {
        self.tables.words[self.tables.first_sums + step - self.steps.start] as usize
    }

    /// Many steps to a dispatch, with a workgroup for each sequence and direction.
    fn run_persistent(
        &self,
        encoder: &mut Encoder,
        steps: Range<usize>,
        split: usize,
        whole: Portion,
    ) -> Result<()> {
        let Self {
            layer,
            packing,
            tables,
            ..
        } = self;
        let Factor { tiled, weights } = &layer.stages[0];
        let variant = || persistent_variant(tiled, layer.units, split);
        let pipeline = layer.persistent.get(&encoder.gpu, split, variant)?;
        let mut bindings = Bindings::new();
        bindings.push(Binding::whole(&encoder.gpu, &weights.memory));
        bindings.extend(self.bindings.iter().cloned());

        let directions = self.state.directions;
        let cost_of =
            |step| Cost::persistent_step(layer.units).side_by_side(packing.live(step) * directions);
        let mut first_step = steps.start;
        while first_step < steps.end {
            let within_budget = encoder.gpu.budget().most_repeats(cost_of(first_step));
            let count = MAX_PERSISTENT_STEPS
                .min(within_budget)
                .min(steps.end - first_step);
            encoder.portion = whole.part(self.first_sum(first_step), 0, tables.row_count);
            let takes_over = first_step == self.first_persistent_step;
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
