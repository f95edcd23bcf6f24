//! The dispatches of a recurrent layer whose tensors each fit a binding.

use std::ops::Range;
use std::sync::Arc;

use unspool_ir::{DType, Direction, Result, Tensor};
use unspool_runtime::Packing;
use unspool_shaders::{Kernel, Layer, LeftRows, PersistentParams, ProductParams, StepParams, Sums};

use super::state::{Region, StateLayout};
use super::tables::{ROW_WORDS, Tables};
use crate::cost::Cost;
use crate::kernels::elementwise::params_with_scalars;
use crate::kernels::product::{Launch, Tiles};
use crate::kernels::views::{MAX_GROUPS, View};
use crate::kernels::weights::Weights;
use crate::recorder::Binding;
use crate::{DeviceTensor, Recorder};

/// Input sums held at once.
const MAX_SUMS_BYTES: u64 = 64 << 20;
/// Steps in one dispatch of the persistent kernel: far below one driver's cap on loops.
const MAX_PERSISTENT_STEPS: usize = 4096;

/// Packed weights, and the kernel that multiplies by them.
pub(super) struct Factor {
    pub tiles: Tiles,
    pub weights: Arc<Weights>,
}

impl Factor {
    fn launch<'a>(
        &'a self,
        rows: usize,
        depths: Range<usize>,
        bindings: &'a [Binding],
    ) -> Launch<'a> {
        Launch {
            tiles: &self.tiles,
            weights: &self.weights,
            matrices: 0..self.weights.matrices,
            depths,
            rows,
            bindings,
        }
    }
}

/// A layer with its weights and kernels.
pub(super) struct Prepared {
    pub direction: Direction,
    pub input: Factor,
    /// The products of one step.
    pub stages: Vec<Factor>,
    pub persistent: Option<Kernel>,
    pub units: usize,
    pub width: usize,
    pub has_cell: bool,
}

/// Some sequences over some steps.
#[derive(Clone)]
pub(super) struct Batch {
    /// `[time, batch, features]`.
    pub x: DeviceTensor,
    pub lengths: Vec<i64>,
    /// `h` and `c`, each `[directions, batch, size]`; zero if missing.
    pub state: [Option<DeviceTensor>; 2],
}

/// Some steps whose input sums are held at once, and what their dispatches share.
struct Stretch<'a> {
    layer: &'a Prepared,
    packing: &'a Packing,
    steps: Range<usize>,
    state: StateLayout,
    tables: Tables,
    /// Where the tables start in their binding.
    base: usize,
    sums: Sums,
    params: Layer,
    /// The tables, the sums, the state and the output.
    bindings: [Binding; 4],
}

impl Recorder {
    /// Runs a batch, and gives its last `h` and `c`. `y` starts at the beginning of its buffer.
    pub(super) fn run_layer(
        &mut self,
        layer: &Prepared,
        batch: &Batch,
        y: &DeviceTensor,
    ) -> Result<[DeviceTensor; 2]> {
        let (time, sequences, directions) = (y.shape()[0], y.shape()[1], y.shape()[2]);
        let packing = Packing::new(Some(&Tensor::from(batch.lengths.clone())), time, sequences)?;
        let layout = StateLayout {
            directions,
            sequences,
            width: layer.width,
            units: layer.units,
        };
        let state = self.initial_state(layer, batch, layout)?;
        let mut x = [View::whole(&batch.x)];
        let x_binding = self.bind(&mut x).remove(0);
        let x = &x[0].layout;

        let groups = layer.input.weights.padded_groups();
        let row_bytes = (directions * groups * 16) as u64;
        let max_rows = MAX_SUMS_BYTES.min(self.gpu.max_span() / 2) / row_bytes;
        for steps in packing.stretches(MAX_GROUPS.min(max_rows as usize)) {
            let depths = layer.stages.iter().map(|stage| stage.weights.depth);
            let tables = Tables::new(&packing, steps.clone(), layer.direction, x, depths);
            let (tables_binding, base) = self.tables(&tables.words)?;
            let sums = self.allocate(DType::F32, &[directions, tables.row_count, groups, 4])?;
            let whole = |tensor: &DeviceTensor| self.window(&tensor.memory, 0, 0);
            let stretch = Stretch {
                layer,
                packing: &packing,
                steps,
                state: layout,
                base,
                sums: Sums {
                    sums_first: 0,
                    sums_rows: tables.row_count,
                    sums_groups: layer.units,
                },
                params: Layer {
                    batch: sequences,
                    width: layer.width,
                    first_reversed: usize::from(layer.direction != Direction::Reverse),
                    lengths: base + tables.lengths,
                    time_stride: y.layout.strides[0] as usize,
                    sequence_stride: y.layout.strides[1] as usize,
                    last: layout.start(Region::Last),
                    cell_state: layout.start(Region::Cell),
                },
                tables,
                bindings: [tables_binding, whole(&sums), whole(&state), whole(y)],
            };
            self.sum_inputs(&stretch, &x_binding, x.strides[2] as usize)?;
            match &layer.persistent {
                Some(kernel) if self.tuning.prefers_persistent(&packing.lengths, directions) => {
                    self.run_persistent(&stretch, kernel)?
                }
                _ => self.run_step_by_step(&stretch)?,
            }
        }
        Ok([Region::Last, Region::Cell].map(|region| state.viewed(layout.region(region))))
    }

    fn initial_state(
        &mut self,
        layer: &Prepared,
        batch: &Batch,
        layout: StateLayout,
    ) -> Result<DeviceTensor> {
        let state = self.allocate(batch.x.dtype, &[layout.count()])?;
        let [h, c] = &batch.state;
        if h.is_none() || layer.has_cell && c.is_none() {
            self.clear(&state)?;
        }
        if let Some(h) = h {
            self.copy(h, &state.viewed(layout.initial_hidden()))?;
        }
        if let Some(c) = c {
            self.copy(c, &state.viewed(layout.region(Region::Cell)))?;
        }
        Ok(state)
    }

    /// Multiplies the inputs of all the steps by their weights, into the sums.
    fn sum_inputs(&mut self, stretch: &Stretch, x: &Binding, depth_stride: usize) -> Result<()> {
        let [tables, sums, ..] = &stretch.bindings;
        let bindings = [tables.clone(), sums.clone(), x.clone()];
        let input = &stretch.layer.input;
        let rows = stretch.tables.row_count;
        for depths in self.depth_passes(&input.weights) {
            let params = ProductParams {
                left: LeftRows {
                    rows,
                    left: depths.start.wrapping_mul(depth_stride),
                    left_stride: 0,
                    depth_stride,
                    row_table: stretch.base + stretch.tables.input_rows,
                    row_table_stride: ROW_WORDS * rows,
                },
                sums: stretch.sums,
                continues: usize::from(depths.start > 0),
                ..ProductParams::default()
            };
            let words = |share| params_with_scalars(ProductParams { share, ..params }, &[]);
            self.launch(input.launch(rows, depths, &bindings), words)?;
        }
        Ok(())
    }

    /// Many steps to a dispatch, with a workgroup for each sequence and direction.
    fn run_persistent(&mut self, stretch: &Stretch, kernel: &Kernel) -> Result<()> {
        let Stretch {
            layer,
            packing,
            steps,
            tables,
            base,
            ..
        } = stretch;
        let pipeline = self.gpu.pipeline(kernel)?;
        let weights = &layer.stages[0].weights;
        let bindings = [&[self.window(&weights.memory, 0, 0)], &stretch.bindings[..]].concat();
        let directions = stretch.state.directions;
        let cost_of =
            |step| Cost::persistent_step(layer.units).side_by_side(packing.live(step) * directions);
        let max_steps =
            MAX_PERSISTENT_STEPS.min(self.gpu.budget().most_repeats(cost_of(steps.start)));
        for first_step in steps.clone().step_by(max_steps) {
            let end_step = steps.end.min(first_step + max_steps);
            let params = PersistentParams {
                panels: weights.panels(),
                sums: stretch.sums,
                layer: stretch.params,
                first_step,
                end_step,
                row_table: base + tables.state_rows[0],
                first_sums: base + tables.first_sums + first_step - steps.start,
            };
            let words = params_with_scalars(params, &[]);
            let grid = [packing.live(first_step), 1, directions];
            let cost = cost_of(first_step).repeated(end_step - first_step);
            self.dispatch(&pipeline, &words, &bindings, grid, cost)?;
        }
        Ok(())
    }

    /// One product for each stage of each step, for all its live sequences and both directions.
    fn run_step_by_step(&mut self, stretch: &Stretch) -> Result<()> {
        let Stretch { state, tables, .. } = stretch;
        for (step, &first_sum) in stretch
            .steps
            .clone()
            .zip(&tables.words[tables.first_sums..])
        {
            let rows = stretch.packing.live(step);
            let operands = [Region::before(step), Region::HandedOn];
            for (index, stage) in stretch.layer.stages.iter().enumerate() {
                let depth = stage.weights.depth;
                let left = LeftRows {
                    rows,
                    left: state.start(operands[index]),
                    left_stride: state.sequences * depth,
                    depth_stride: 1,
                    row_table: stretch.base + tables.state_rows[index],
                    row_table_stride: 0,
                };
                let words = |share| {
                    let params = StepParams {
                        share,
                        left,
                        sums: Sums {
                            sums_first: first_sum as usize,
                            ..stretch.sums
                        },
                        layer: stretch.params,
                        step,
                        previous: state.start(Region::before(step)),
                        next: state.start(Region::before(step + 1)),
                        handed_on: state.start(Region::HandedOn),
                    };
                    params_with_scalars(params, &[])
                };
                self.launch(stage.launch(rows, 0..depth, &stretch.bindings), words)?;
            }
        }
        Ok(())
    }
}
