//! The recurrent layer on packed rows: one product for the inputs of all steps, and then one dispatch a step for
//! both directions, or the persistent kernel. The kernels read and write the padded tensors through tables, so
//! nothing is packed or unpacked by a copy, and nothing touches the padding.

mod state;
mod steps;
mod tables;

use unspool_ir::{Activation, Cell, Layout, Node, Real, Recurrent, Result, Stored, ensure};
use unspool_runtime::Packing;
use unspool_shaders::{Kernel, Product, Stage};

use self::steps::{Batch, Factor, Prepared};
use super::lanes::by_group;
use super::product::Tiles;
use super::views::{MAX_GROUPS, View};
use super::weights::{Arrangement, BIAS_ROW, MATRIX_ROW, PEEPHOLE_ROW, Part, Role};
use crate::run::Run;
use crate::{DeviceTensor, Recorder};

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
        let input = Factor {
            tiles: Tiles::new(Product {
                components: &"xyzw"[..gates],
                half_weights: half,
                ..Product::default()
            }),
            weights: input,
        };
        let stages = stages
            .into_iter()
            .map(|(stage, weights)| Factor {
                tiles: Tiles::new(product(stage)),
                weights,
            })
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
        let per_step = (5 * directions * layer.input.weights.padded_groups().max(layer.width))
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
}
