//! The recurrent layer on packed rows: one product for the inputs of all steps, and then one
//! dispatch a step for both directions, until few enough sequences are left for the persistent
//! kernel. The kernels read and write the
//! padded tensors through tables, so nothing is packed or unpacked by a copy, and nothing touches
//! the padding.
//!
//! This file chooses the kernels and packs the weights. `parts` cuts a batch that exceeds a binding,
//! and `steps` dispatches one that does not, with the help of `state` and `tables`.

mod parts;
mod state;
mod steps;
mod tables;

use smallvec::SmallVec;
use unspool_ir::{Cell, Layout, Op, RecurrentOperands, Result, Stored};
use unspool_runtime::{Launch, Operator, Packing};
use unspool_shaders::{Kernel, Product, Stage};

pub(super) use self::parts::joined_count;
use self::steps::{Batch, Factor, PackedLayer};
use super::operands::by_group;
use super::pipelines::LazyPipelines;
use super::tiled::Tiled;
use super::weights::{
    Arrangement, BIAS_ROW, MATRIX_ROW, PEEPHOLE_ROW, Packer, Part, Role, UploadedWeights,
    are_constant, format_of,
};
use super::wgsl;
use crate::device::encoder::Encoder;
use crate::device::gpu::Gpu;
use crate::device::pool::{Allocation, View};
use crate::tuning::Tuning;

/// Where each of a layer's operands is among the operator's.
fn positions(layer: &unspool_ir::Recurrent, operator: &Operator) -> RecurrentOperands<usize> {
    layer.operands(&Vec::from_iter(0..operator.operands.len()))
}

/// Whether an operator is a recurrent layer that packs this operand on the host.
pub fn packs(operator: &Operator, operand: usize) -> bool {
    let Op::Recurrent(layer) = operator.op() else {
        return false;
    };
    let given = positions(layer, operator);
    given.weights().any(|weight| weight == operand) && are_constant(operator, given.weights())
}

/// The products of one step.
fn stages(cell: Cell, has_projection: bool) -> &'static [Stage] {
    match cell {
        Cell::Rnn => &[Stage::Rnn],
        Cell::Gru {
            linear_before_reset: true,
        } => &[Stage::Gru],
        Cell::Gru {
            linear_before_reset: false,
        } => &[Stage::GruGates, Stage::GruCandidate],
        Cell::Lstm { .. } if has_projection => &[Stage::LstmUnprojected, Stage::Projection],
        Cell::Lstm { .. } => &[Stage::Lstm],
    }
}

pub struct Recurrent {
    layer: unspool_ir::Recurrent,
    given: RecurrentOperands<usize>,
    /// If it is known before any call.
    units: Option<usize>,
    input: Tiled,
    stages: Vec<Tiled>,
    /// By the threads for each unit.
    persistent: LazyPipelines<usize>,
    input_weights: Packer,
    hidden_weights: Packer,
    projection: Packer,
}

impl Recurrent {
    pub fn new(layer: &unspool_ir::Recurrent, operator: &Operator, half_weights: bool) -> Self {
        let given = positions(layer, operator);
        let gates = layer.cell.gates();
        let format = format_of(operator, given.weights(), half_weights);
        let in_each_direction = |function: usize| {
            let directions = 0..layer.direction.count();
            directions
                .map(|direction| wgsl::activation(layer.activations_of(direction)[function]))
                .collect()
        };
        let step = |&stage: &Stage| {
            let cell = unspool_shaders::Cell {
                stage,
                activations: (0..layer.activations_of(0).len())
                    .map(in_each_direction)
                    .collect(),
                clip: layer.clip.map(wgsl::literal),
                peepholes: given.peepholes.is_some(),
                input_forget: layer.cell == Cell::Lstm { input_forget: true },
            };
            Tiled::new(Product {
                components: stage.components(),
                format,
                cell: Some(cell),
                ..Product::default()
            })
        };
        let weight_rows = operator.operands[given.input_weights].shape[1].size();
        Self {
            layer: layer.clone(),
            units: weight_rows.map(|rows| rows / gates),
            input: Tiled::new(Product {
                components: &"xyzw"[..gates],
                format,
                ..Product::default()
            }),
            stages: stages(layer.cell, given.projection.is_some())
                .iter()
                .map(step)
                .collect(),
            persistent: LazyPipelines::new(),
            input_weights: Packer::new(operator),
            hidden_weights: Packer::new(operator),
            projection: Packer::new(operator),
            given,
        }
    }

    /// The threads for each unit in the persistent kernel, if that can run this layer.
    fn persistent_split(&self, gpu: &Gpu, tuning: &Tuning, units: usize) -> Option<usize> {
        tuning
            .persistent_split(&gpu.limits, units)
            .filter(|_| self.stages.len() == 1)
    }

    pub fn variants(&self, gpu: &Gpu, tuning: &Tuning) -> Vec<Kernel> {
        let products = [&self.input].into_iter().chain(&self.stages);
        let persistent = self.units.and_then(|units| {
            let split = self.persistent_split(gpu, tuning, units)?;
            Some(steps::persistent_variant(&self.stages[0], units, split))
        });
        products
            .flat_map(|tiled| tiled.variants(gpu, tuning))
            .chain(persistent)
            .collect()
    }

    fn pack(
        &self,
        encoder: &mut Encoder,
        uploaded: &UploadedWeights,
        launch: &Launch<Allocation>,
    ) -> Result<PackedLayer<'_>> {
        let given = &self.given;
        let gates = self.layer.cell.gates();
        let input_shape = launch.operands[given.input_weights].shape();
        let units = input_shape[1] / gates;
        let features = input_shape[2];
        let width = launch.operands[given.hidden_weights].shape()[2];

        // From [directions, gates * units, depth] to [directions, depth, units, gates].
        let matrix = |all: &Layout, gates| by_group(all, 1, gates).permuted([0, 3, 2, 1]);
        // From some of [directions, n] to [directions, units, gates].
        let vector = |all: &Layout, first: usize, gates: usize| {
            by_group(&all.narrowed(1, first, gates * units), 1, gates).permuted([0, 2, 1])
        };
        let gated_matrix = |all: &Layout| matrix(all, gates);
        let plain_matrix = |all: &Layout| matrix(all, 1);
        let input_bias = |all: &Layout| vector(all, 0, gates);
        let hidden_bias = |all: &Layout| vector(all, gates * units, gates);
        let peepholes = |all: &Layout| vector(all, 0, 3);

        let mut pack =
            |packer: &Packer, role, [depth, columns]: [usize; 2], parts: &[Option<Part>]| {
                let arrangement = Arrangement {
                    stack: [self.layer.direction.count()][..].into(),
                    depth,
                    columns,
                    role,
                    format: self.input.product.format,
                };
                let parts: SmallVec<[Part; 3]> = parts.iter().flatten().copied().collect();
                packer.get(encoder, uploaded, launch, arrangement, &parts)
            };
        let parts = [
            Part::of(Some(given.input_weights), MATRIX_ROW, &gated_matrix),
            Part::of(given.bias, BIAS_ROW, &input_bias),
        ];
        let input = pack(
            &self.input_weights,
            Role::RecurrentInput,
            [features, units],
            &parts,
        )?;
        let parts = [
            Part::of(Some(given.hidden_weights), MATRIX_ROW, &gated_matrix),
            Part::of(given.bias, BIAS_ROW, &hidden_bias),
            Part::of(given.peepholes, PEEPHOLE_ROW, &peepholes),
        ];
        let hidden = pack(
            &self.hidden_weights,
            Role::RecurrentHidden,
            [width, units],
            &parts,
        )?;
        // The second stage of a GRU reads another gate of the same weights.
        let second = match Part::of(given.projection, MATRIX_ROW, &plain_matrix) {
            None => hidden.clone(),
            part => pack(&self.projection, Role::Projection, [units, width], &[part])?,
        };

        let fits_binding = hidden.memory.buffer.size() <= encoder.gpu.max_span();
        let split = self.persistent_split(&encoder.gpu, &encoder.tuning, units);
        let stages = self.stages.iter().zip([hidden, second]);
        Ok(PackedLayer {
            direction: self.layer.direction,
            input: Factor {
                tiled: &self.input,
                weights: input,
            },
            stages: stages
                .map(|(tiled, weights)| Factor { tiled, weights })
                .collect(),
            persistent: &self.persistent,
            persistent_split: split.filter(|_| fits_binding),
            units,
            width,
            has_cell: self.layer.cell.is_lstm(),
        })
    }

    /// Gives the outputs of all steps, the last hidden state, and the last cell state if it has one.
    pub fn run(
        &self,
        encoder: &mut Encoder,
        uploaded: &UploadedWeights,
        launch: &Launch<Allocation>,
    ) -> Result<[View; 3]> {
        let shape = launch.shape();
        let (time_axis, batch_axis) = self.layer.time_and_batch_axes();
        let time_first = |view: &View| {
            let order = [time_axis, batch_axis]
                .into_iter()
                .chain(2..view.shape().len());
            view.viewed(view.layout.permuted(order))
        };
        let time = shape[time_axis];
        let lengths = self
            .given
            .lengths
            .and_then(|operand| launch.operands[operand].as_host());
        // This checks the lengths, which cutting the batch into parts would clamp.
        Packing::new(lengths, [time, shape[batch_axis]], self.layer.joined)?;
        let batch = Batch {
            x: time_first(launch.view(self.given.x)),
            lengths: match lengths {
                Some(lengths) => i64::view(lengths).to_vec(),
                None => vec![time as i64; shape[batch_axis]],
            },
            joined: self.layer.joined,
            state: [self.given.h0, self.given.c0]
                .map(|operand| Some(launch.view(operand?).clone())),
        };

        let layer = self.pack(encoder, uploaded, launch)?;
        let y = encoder.allocate(batch.x.dtype, shape)?;
        if !batch.joined && batch.lengths.iter().any(|&length| length < time as i64) {
            encoder.clear(&y)?;
        }
        let [hidden, cell] = parts::run(encoder, &layer, &batch, &time_first(&y))?;
        Ok([y, hidden, cell])
    }
}
