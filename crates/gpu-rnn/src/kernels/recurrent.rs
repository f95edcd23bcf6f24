//! The recurrent layer on packed rows: one product for the inputs of all steps, and then one dispatch a step for
//! both directions, or the persistent kernel. The kernels read and write the padded tensors through tables, so
//! nothing is packed or unpacked by a copy, and nothing touches the padding.

use std::ops::Range;
use std::sync::Arc;

use unspool_cpu::{Layout, Packing};
use unspool_ir::{
    Activation, Cell, DType, Direction, Node, Real, Recurrent, Result, Stored, Tensor, ensure,
};
use unspool_shaders::{Kernel, Product, ProductParams, Stage};

use super::elementwise::params_with_scalars;
use super::lanes::by_group;
use super::product::{Launch, Tiles};
use super::views::{MAX_GROUPS, View};
use super::weights::{Arrangement, BIAS_ROW, MATRIX_ROW, PEEPHOLE_ROW, Part, Role, Weights};
use crate::cost::Cost;
use crate::run::Run;
use crate::{DeviceTensor, Recorder};

/// Input sums held at once.
const MAX_SUMS_BYTES: u64 = 64 << 20;
/// Steps in one dispatch of the persistent kernel: far below one driver's cap on loops.
const MAX_PERSISTENT_STEPS: usize = 4096;

fn literal(number: Real) -> String {
    format!("from_bits({}u)", number.0.to_bits())
}

/// A function as a WGSL expression of `x`.
fn wgsl(activation: Activation) -> String {
    match activation {
        Activation::Relu => "relu_float(x)".into(),
        Activation::Tanh => "tanh_float(x)".into(),
        Activation::Sigmoid => "sigmoid_float(x)".into(),
        Activation::Affine(a, b) => format!("{} * x + {}", literal(a), literal(b)),
        Activation::LeakyRelu(a) => format!("select(x, {} * x, x < 0.0)", literal(a)),
        Activation::ThresholdedRelu(a) => {
            format!("keep_nan(select(0.0, x, x > {}), x)", literal(a))
        }
        Activation::ScaledTanh(a, b) => format!("{} * tanh_float({} * x)", literal(a), literal(b)),
        Activation::HardSigmoid(a, b) => format!(
            "keep_nan(clamp({} * x + {}, 0.0, 1.0), x)",
            literal(a),
            literal(b)
        ),
        Activation::Elu(a) => format!("select(x, {} * (exp_float(x) - 1.0), x < 0.0)", literal(a)),
        Activation::Softsign => "x / (1.0 + abs(x))".into(),
        Activation::Softplus => "softplus_float(x)".into(),
    }
}

/// A layer with its weights and kernels.
struct Prepared {
    direction: Direction,
    input: (Tiles, Arc<Weights>),
    /// The products of one step.
    stages: Vec<(Tiles, Arc<Weights>)>,
    persistent: Option<Kernel>,
    units: usize,
    width: usize,
    has_cell: bool,
}

/// Some sequences over some steps.
#[derive(Clone)]
struct Batch {
    /// `[time, batch, features]`.
    x: DeviceTensor,
    lengths: Vec<i64>,
    /// `h` and `c`, each `[directions, batch, size]`; zero if missing.
    state: [Option<DeviceTensor>; 2],
}

impl Run<'_> {
    pub(super) fn recurrent(
        &mut self,
        layer: &Recurrent,
        node: &Node,
        shape: &[usize],
    ) -> Result<Vec<DeviceTensor>> {
        let given = layer.operands(&node.inputs);
        let (time_axis, batch_axis) = layer.time_and_batch_axes();
        let time_first = |x: &DeviceTensor| {
            x.viewed(
                x.layout.permuted(
                    [time_axis, batch_axis]
                        .into_iter()
                        .chain(2..x.shape().len()),
                ),
            )
        };
        let lengths = given
            .lengths
            .map(|lengths| self.host(lengths))
            .transpose()?;
        Packing::new(lengths.as_ref(), shape[time_axis], shape[batch_axis])?;
        let lengths = lengths.map_or_else(
            || vec![shape[time_axis] as i64; shape[batch_axis]],
            |lengths| i64::view(&lengths).to_vec(),
        );
        let [h0, c0] =
            [given.h0, given.c0].map(|state| state.map(|state| self.device(state)).transpose());
        let batch = Batch {
            x: time_first(&self.device(given.x)?),
            lengths,
            state: [h0?, c0?],
        };
        let prepared = self.prepare(layer, node)?;
        let y = self.recorder.allocate(batch.x.dtype, shape)?;
        if batch
            .lengths
            .iter()
            .any(|&length| length < shape[time_axis] as i64)
        {
            self.recorder.clear(&y)?;
        }
        let last = self
            .recorder
            .run_in_parts(&prepared, batch, &time_first(&y))?;
        Ok([y]
            .into_iter()
            .chain(last)
            .take(node.outputs.len())
            .collect())
    }

    fn prepare(&mut self, layer: &Recurrent, node: &Node) -> Result<Prepared> {
        let (given, gates, directions) = (
            layer.operands(&node.inputs),
            layer.cell.gates(),
            layer.direction.count(),
        );
        let (features, width) = (
            self.value(given.input_weights).shape()[2],
            self.value(given.hidden_weights).shape()[2],
        );
        let units = self.value(given.input_weights).shape()[1] / gates;
        let half = self.program.half_weights && self.are_constants(given.weights());
        let arrangement = |role, depth, columns| Arrangement {
            stack: [directions][..].into(),
            depth,
            columns,
            role,
            half,
        };
        let matrix =
            |gates: usize| move |all: &Layout| by_group(all, 1, gates).permuted([0, 3, 2, 1]);
        let vector = |first: usize, gates: usize| {
            move |all: &Layout| {
                by_group(&all.narrowed(1, first, gates * units), 1, gates).permuted([0, 2, 1])
            }
        };
        let (gated, plain, biases, peepholes) = (
            matrix(gates),
            matrix(1),
            [0, gates * units].map(|first| vector(first, gates)),
            vector(0, 3),
        );
        let part = |value: Option<_>, first_row, view| {
            value.map(|value| Part {
                value,
                first_row,
                view,
            })
        };
        let mut pack = |arrangement, parts: [Option<Part>; 3]| {
            self.weights(
                &arrangement,
                &parts.into_iter().flatten().collect::<Vec<_>>(),
            )
        };
        let input = [
            part(Some(given.input_weights), MATRIX_ROW, &gated),
            part(given.bias, BIAS_ROW, &biases[0]),
            None,
        ];
        let input = pack(arrangement(Role::RecurrentInput, features, units), input)?;
        let hidden = [
            part(Some(given.hidden_weights), MATRIX_ROW, &gated),
            part(given.bias, BIAS_ROW, &biases[1]),
            part(given.peepholes, PEEPHOLE_ROW, &peepholes),
        ];
        let hidden = pack(arrangement(Role::RecurrentHidden, width, units), hidden)?;
        let stages = match (layer.cell, given.projection) {
            (Cell::Rnn, _) => vec![(Stage::Rnn, hidden)],
            (
                Cell::Gru {
                    linear_before_reset: true,
                },
                _,
            ) => vec![(Stage::Gru, hidden)],
            (Cell::Gru { .. }, _) => vec![
                (Stage::GruGates, hidden.clone()),
                (Stage::GruCandidate, hidden),
            ],
            (Cell::Lstm { .. }, None) => vec![(Stage::Lstm, hidden)],
            (Cell::Lstm { .. }, projection) => {
                let projection = pack(
                    arrangement(Role::Projection, units, width),
                    [part(projection, MATRIX_ROW, &plain), None, None],
                )?;
                vec![
                    (Stage::LstmUnprojected, hidden),
                    (Stage::Projection, projection),
                ]
            }
        };

        let function = |index: usize| {
            (0..directions)
                .map(|direction| wgsl(layer.activations_of(direction)[index]))
                .collect()
        };
        let product = |stage: Stage| {
            let cell = unspool_shaders::Cell {
                stage,
                activations: (0..layer.activations_of(0).len()).map(function).collect(),
                clip: layer.clip.map(literal),
                peepholes: given.peepholes.is_some(),
                input_forget: layer.cell == Cell::Lstm { input_forget: true },
            };
            Product {
                components: stage.components(),
                half_weights: half,
                cell: Some(cell),
                ..Product::default()
            }
        };
        let (gpu, tuning) = (&self.recorder.gpu, &self.recorder.tuning);
        let fits = stages.len() == 1 && stages[0].1.memory.buffer.size() <= gpu.max_span();
        let split = tuning.persistent_split(gpu, units).filter(|_| fits);
        let persistent = split.map(|split| Kernel::Persistent {
            product: product(stages[0].0),
            hidden: units,
            split,
        });
        let input = (
            Tiles::new(Product {
                components: &"xyzw"[..gates],
                half_weights: half,
                ..Product::default()
            }),
            input,
        );
        let stages: Vec<_> = stages
            .into_iter()
            .map(|(stage, weights)| (Tiles::new(product(stage)), weights))
            .collect();
        Ok(Prepared {
            direction: layer.direction,
            input,
            stages,
            persistent,
            units,
            width,
            has_cell: layer.cell.is_lstm(),
        })
    }
}

impl Recorder {
    /// Runs a batch whose tensors may exceed a binding, and gives its last state.
    fn run_in_parts(
        &mut self,
        layer: &Prepared,
        batch: Batch,
        y: &DeviceTensor,
    ) -> Result<[DeviceTensor; 2]> {
        let (time, count, directions) = (y.shape()[0], y.shape()[1], y.shape()[2]);
        let room = (self.gpu.max_span() / 4) as usize;
        // The state takes five floats for each unit, which is more than one step's sums do.
        let per_step = (5 * directions * layer.input.1.padded_groups().max(layer.width))
            .max(batch.x.shape()[2]);
        let max_count = (room / per_step).min(MAX_GROUPS);
        ensure!(
            max_count > 0,
            Limit,
            "one step of one sequence exceeds this GPU's limit for a binding"
        );
        let is_dense = y.layout.is_dense() || y.layout.permuted([1, 0, 2, 3]).is_dense();
        if count <= max_count
            && is_dense
            && y.layout.offset == 0
            && self.fits(&View::whole(y))
            && self.fits(&View::whole(&batch.x))
        {
            return self.run_layer(layer, &batch, y);
        }
        let last = [layer.width, layer.units]
            .map(|size| self.allocate(y.dtype, &[directions, count, size]));
        let [h, c] = last;
        let last = [h?, c?];
        for first in (0..count).step_by(max_count) {
            let sequences = max_count.min(count - first);
            let of_part = |tensor: &DeviceTensor| tensor.narrowed(1, first, sequences);
            let max_steps = room / (sequences * batch.x.shape()[2].max(directions * layer.width));
            // A sequence keeps its state through the stretches that it does not reach. Each direction needs the
            // stretches in its own order, and takes only its own half of the results.
            for direction in 0..directions {
                let mut starts: Vec<_> = (0..time.max(1)).step_by(max_steps).collect();
                if layer.direction.is_reversed(direction) {
                    starts.reverse();
                }
                let mut state = batch
                    .state
                    .each_ref()
                    .map(|state| state.as_ref().map(of_part));
                for start in starts {
                    let steps = max_steps.min(time - start);
                    let x = self.duplicate(&of_part(&batch.x).narrowed(0, start, steps))?;
                    let lengths = batch.lengths[first..][..sequences]
                        .iter()
                        .map(|length| (length - start as i64).clamp(0, steps as i64));
                    let part =
                        self.allocate(y.dtype, &[steps, sequences, directions, layer.width])?;
                    self.clear(&part)?;
                    state = self
                        .run_layer(
                            layer,
                            &Batch {
                                x,
                                lengths: lengths.collect(),
                                state,
                            },
                            &part,
                        )?
                        .map(Some);
                    self.copy(
                        &part.narrowed(2, direction, 1),
                        &of_part(y)
                            .narrowed(0, start, steps)
                            .narrowed(2, direction, 1),
                    )?;
                }
                for (own, all) in state.iter().flatten().zip(&last) {
                    self.copy(
                        &own.narrowed(0, direction, 1),
                        &of_part(all).narrowed(0, direction, 1),
                    )?;
                }
            }
        }
        Ok(last)
    }

    /// Runs a batch whose tensors each fit a binding. `y` starts at the beginning of its buffer.
    fn run_layer(
        &mut self,
        layer: &Prepared,
        batch: &Batch,
        y: &DeviceTensor,
    ) -> Result<[DeviceTensor; 2]> {
        let (time, count, directions) = (y.shape()[0], y.shape()[1], y.shape()[2]);
        let packing = Packing::new(Some(&Tensor::from(batch.lengths.clone())), time, count)?;
        // See `step.wgsl` for the parts of the state.
        let (h_size, c_size) = (
            directions * count * layer.width,
            directions * count * layer.units,
        );
        let state = self.allocate(y.dtype, &[3 * h_size + 2 * c_size])?;
        let part = |offset, size| {
            state.viewed(Layout {
                offset,
                ..Layout::dense(&[directions, count, size])
            })
        };
        let last = [part(2 * h_size, layer.width), part(3 * h_size, layer.units)];
        if batch.state[0].is_none() || layer.has_cell && batch.state[1].is_none() {
            self.clear(&state)?;
        }
        let first_and_last = state.viewed(part(0, layer.width).layout.with_axis(
            0,
            2,
            2 * h_size as isize,
        ));
        for (initial, place) in batch.state.iter().zip([&first_and_last, &last[1]]) {
            initial
                .as_ref()
                .map(|initial| self.copy(initial, place))
                .transpose()?;
        }

        let row_bytes = (directions * layer.input.1.padded_groups() * 16) as u64;
        let max_rows =
            (MAX_SUMS_BYTES.min(self.gpu.max_span() / 2) / row_bytes).min(MAX_GROUPS as u64);
        let params = ProductParams {
            batch: count,
            width: layer.width,
            first_reversed: usize::from(layer.direction != Direction::Reverse),
            time_stride: y.layout.strides[0] as usize,
            sequence_stride: y.layout.strides[1] as usize,
            last: 2 * h_size,
            cell_state: 3 * h_size,
            handed_on: 3 * h_size + c_size,
            sums_groups: layer.units,
            ..ProductParams::default()
        };
        for steps in packing.stretches(max_rows as usize) {
            self.run_stretch(layer, &packing, steps, [&batch.x, &state, y], params)?;
        }
        Ok(last)
    }

    fn run_stretch(
        &mut self,
        layer: &Prepared,
        packing: &Packing,
        steps: Range<usize>,
        [x, state, y]: [&DeviceTensor; 3],
        mut params: ProductParams,
    ) -> Result<()> {
        let (directions, sequences) = (layer.direction.count(), packing.live(steps.start));
        let mut x = [View::whole(x)];
        let (x_binding, x) = (self.bind(&mut x).remove(0), &x[0].layout);

        // The tables: each direction's input rows, each stage's state rows, the lengths, and each step's first sum.
        let mut table = Vec::<u32>::new();
        for direction in 0..directions {
            for (step, rank) in steps
                .clone()
                .flat_map(|step| (0..packing.live(step)).map(move |rank| (step, rank)))
            {
                let time =
                    packing.time(rank, step, layer.direction.is_reversed(direction)) as isize;
                table.extend([
                    (x.offset as isize
                        + time * x.strides[0]
                        + packing.order[rank] as isize * x.strides[1]) as u32,
                    0,
                ]);
            }
        }
        let (rows, state_rows) = (table.len() / 2 / directions, table.len());
        for (_, weights) in &layer.stages {
            table.extend(
                packing.order[..sequences]
                    .iter()
                    .flat_map(|&sequence| [(sequence * weights.depth) as u32, sequence as u32]),
            );
        }
        let lengths = table.len();
        table.extend(
            packing.lengths[..sequences]
                .iter()
                .map(|&length| length as u32),
        );
        let first_sums = table.len();
        table.extend(steps.clone().scan(0, |row, step| {
            Some(std::mem::replace(row, *row + packing.live(step) as u32))
        }));
        let (tables, base) = self.tables(&table)?;
        let sums = self.allocate(
            DType::F32,
            &[directions, rows, layer.input.1.padded_groups(), 4],
        )?;
        let [sums, state, y] = [&sums, state, y].map(|tensor| self.window(&tensor.memory, 0, 0));
        (params.sums_rows, params.lengths) = (rows, base + lengths);

        let words = |params| params_with_scalars(params, &[]);
        let launch = |recorder: &mut Self,
                      (tiles, weights): &(Tiles, Arc<Weights>),
                      bindings: &[_],
                      depths,
                      params| {
            recorder.launch(
                Launch {
                    tiles,
                    weights,
                    matrices: 0..directions,
                    depths,
                    bindings,
                },
                params,
                words,
            )
        };
        let (bindings, depth_stride) = (
            [tables.clone(), sums.clone(), x_binding],
            x.strides[2] as usize,
        );
        for depths in self.depth_passes(&layer.input.1) {
            let (left, continues) = (
                depths.start.wrapping_mul(depth_stride),
                usize::from(depths.start > 0),
            );
            let params = ProductParams {
                rows,
                left,
                depth_stride,
                row_table: base,
                row_table_stride: 2 * rows,
                continues,
                ..params
            };
            launch(self, &layer.input, &bindings, depths, params)?;
        }

        let bindings = [tables, sums, state, y];
        (params.depth_stride, params.row_table) = (1, base + state_rows);
        if let Some(kernel) = layer
            .persistent
            .as_ref()
            .filter(|_| self.tuning.prefers_persistent(&packing.lengths, directions))
        {
            let pipeline = &self.gpu.pipeline(kernel)?;
            let weights = &layer.stages[0].1;
            (params.panel_stride, params.matrix_stride) =
                (weights.panel_stride(), weights.matrix_stride());
            let bindings = [&[self.window(&weights.memory, 0, 0)], &bindings[..]].concat();
            let one = Cost::persistent_step(layer.units);
            let widest = one.side_by_side(sequences * directions);
            let max_steps = MAX_PERSISTENT_STEPS.min(self.gpu.budget().most_repeats(widest));
            for step in steps.clone().step_by(max_steps) {
                let (end_step, offsets) = (
                    steps.end.min(step + max_steps),
                    base + first_sums + step - steps.start,
                );
                let grid = [packing.live(step), 1, directions];
                let cost = one
                    .side_by_side(grid[0] * directions)
                    .repeated(end_step - step);
                self.dispatch(
                    pipeline,
                    &words(ProductParams {
                        step,
                        end_step,
                        offsets,
                        ..params
                    }),
                    &bindings,
                    grid,
                    cost,
                )?;
            }
            return Ok(());
        }
        let h_size = params.last / 2;
        for (step, &sums_first) in steps.zip(&table[first_sums..]) {
            (params.step, params.rows, params.sums_first) =
                (step, packing.live(step), sums_first as usize);
            (params.previous, params.next) = (step % 2 * h_size, (1 - step % 2) * h_size);
            for (index, stage) in layer.stages.iter().enumerate() {
                let (depth, left) = (
                    stage.1.depth,
                    if index == 0 {
                        params.previous
                    } else {
                        params.handed_on
                    },
                );
                let row_table = params.row_table + 2 * sequences * index;
                launch(
                    self,
                    stage,
                    &bindings,
                    0..depth,
                    ProductParams {
                        left,
                        left_stride: params.batch * depth,
                        row_table,
                        ..params
                    },
                )?;
            }
        }
        Ok(())
    }
}
