//! One recurrent layer: its kernels, and its packed weights.

use std::sync::Arc;

use smallvec::SmallVec;
use unspool_ir::{Cell, Layout, Recurrent, RecurrentOperands, Result, Stored};
use unspool_runtime::{Launch, Operator, Packing};
use unspool_shaders::{Kernel, Product, Residence, Stage};

use super::parts;
use super::steps::{Batch, Factor, PackedLayer};
use crate::device::encoder::Encoder;
use crate::device::gpu::Gpu;
use crate::device::pool::{Allocation, View};
use crate::kernels::operands::by_group;
use crate::kernels::persistent::Persistent;
use crate::kernels::tiled::Tiled;
use crate::kernels::weights::{
    Arrangement, BIAS_ROW, MATRIX_ROW, PEEPHOLE_ROW, Packer, Part, Role, UploadedWeights, Weights,
    format_of,
};
use crate::kernels::wgsl;
use crate::tuning::Tuning;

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

pub(super) struct Layer {
    pub options: Recurrent,
    /// Where its operands are among the operator's.
    pub given: RecurrentOperands<usize>,
    /// If it is known before any call.
    units: Option<usize>,
    input: Tiled,
    pub stages: Vec<Tiled>,
    /// If a step is one stage.
    persistent: Option<Persistent>,
    input_weights: Matrices,
    hidden_weights: Matrices,
    projection: Option<Matrices>,
}

/// One operand that has a matrix for each direction.
struct Matrices {
    role: Role,
    operand: usize,
    packer: Packer,
}

impl Layer {
    pub fn new(
        layer: &Recurrent,
        operator: &Operator,
        given: RecurrentOperands<usize>,
        half_weights: bool,
    ) -> Self {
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
        let stages = stages(layer.cell, given.projection.is_some());
        let stages: Vec<_> = stages.iter().map(step).collect();
        let matrices = |role, operand| Matrices {
            role,
            operand,
            packer: Packer::new(operator),
        };
        Self {
            options: layer.clone(),
            units: weight_rows.map(|rows| rows / gates),
            input: Tiled::new(Product {
                components: &"xyzw"[..gates],
                format,
                ..Product::default()
            }),
            persistent: (stages.len() == 1).then(|| Persistent::new(&stages[0].product)),
            stages,
            input_weights: matrices(Role::RecurrentInput, given.input_weights),
            hidden_weights: matrices(Role::RecurrentHidden, given.hidden_weights),
            projection: given.projection.map(|it| matrices(Role::Projection, it)),
            given,
        }
    }

    /// How the persistent kernel would hold this layer, if it can.
    pub fn residence(&self, gpu: &Gpu, tuning: &Tuning, units: usize) -> Option<Residence> {
        self.persistent.as_ref()?.residence(gpu, tuning, units)
    }

    pub fn variants(&self, gpu: &Gpu, tuning: &Tuning) -> Vec<Kernel> {
        let products = [&self.input].into_iter().chain(&self.stages);
        let persistent = self.persistent.as_ref().zip(self.units);
        products
            .flat_map(|tiled| tiled.variants(gpu, tuning))
            .chain(persistent.and_then(|(kernel, units)| kernel.variant(gpu, tuning, units)))
            .collect()
    }

    /// Packs some matrices, which have a row for each gate of each column, and some vectors.
    fn pack_matrices(
        &self,
        encoder: &mut Encoder,
        uploaded: &UploadedWeights,
        launch: &Launch<Allocation>,
        matrices: &Matrices,
        vectors: &[Option<Part>],
    ) -> Result<Arc<Weights>> {
        let &Matrices {
            role,
            operand,
            ref packer,
        } = matrices;
        let gates = if role == Role::Projection {
            1
        } else {
            self.options.cell.gates()
        };
        let shape = launch.operands[operand].shape();
        let arrangement = Arrangement {
            stack: shape[..1].into(),
            depth: shape[2],
            columns: shape[1] / gates,
            role,
            format: self.input.product.format,
        };
        // From [directions, gates * units, depth] to [directions, depth, units, gates].
        let matrix = |all: &Layout| by_group(all, 1, gates).permuted([0, 3, 2, 1]);
        let matrix = Part::of(Some(operand), MATRIX_ROW, &matrix);
        let parts: SmallVec<[Part; 3]> = matrix
            .iter()
            .chain(vectors.iter().flatten())
            .copied()
            .collect();
        packer.get(encoder, uploaded, launch, arrangement, &parts)
    }

    /// From the biases `[directions, 2 * gates * units]` to one half, as `[directions, units, gates]`.
    fn half_of_biases(&self, all: &Layout, half: usize) -> Layout {
        by_gate(&by_group(all, 1, 2).at(1, half), self.options.cell.gates())
    }

    pub fn pack_input(
        &self,
        encoder: &mut Encoder,
        uploaded: &UploadedWeights,
        launch: &Launch<Allocation>,
    ) -> Result<Factor<'_>> {
        let bias = |all: &Layout| self.half_of_biases(all, 0);

        let vectors = [Part::of(self.given.bias, BIAS_ROW, &bias)];
        Ok(Factor {
            tiled: &self.input,
            weights: self.pack_matrices(
                encoder,
                uploaded,
                launch,
                &self.input_weights,
                &vectors,
            )?,
        })
    }

    fn pack(
        &self,
        encoder: &mut Encoder,
        uploaded: &UploadedWeights,
        launch: &Launch<Allocation>,
    ) -> Result<PackedLayer<'_>> {
        let given = &self.given;
        let input = self.pack_input(encoder, uploaded, launch)?;
        let bias = |all: &Layout| self.half_of_biases(all, 1);
        let peepholes = |all: &Layout| by_gate(all, 3);

        let vectors = [
            Part::of(given.bias, BIAS_ROW, &bias),
            Part::of(given.peepholes, PEEPHOLE_ROW, &peepholes),
        ];
        let hidden =
            self.pack_matrices(encoder, uploaded, launch, &self.hidden_weights, &vectors)?;
        // The second stage of a GRU reads another gate of the same weights.
        let second = match &self.projection {
            None => hidden.clone(),
            Some(matrices) => self.pack_matrices(encoder, uploaded, launch, matrices, &[])?,
        };

        let persistent = self.persistent.as_ref().and_then(|kernel| {
            Some((
                kernel,
                kernel.residence_of(&encoder.gpu, &encoder.tuning, &hidden)?,
            ))
        });
        let stages = self.stages.iter().zip([hidden.clone(), second]);
        Ok(PackedLayer {
            direction: self.options.direction,
            input,
            stages: stages
                .map(|(tiled, weights)| Factor { tiled, weights })
                .collect(),
            persistent,
            layers: 1,
            units: hidden.groups,
            width: hidden.depth,
            has_cell: self.options.cell.is_lstm(),
        })
    }

    /// An input or an output, as `[time, batch, ...]`.
    pub fn time_first(&self, view: &View) -> View {
        let (time_axis, batch_axis) = self.options.time_and_batch_axes();
        let order = [time_axis, batch_axis]
            .into_iter()
            .chain(2..view.shape().len());
        view.viewed(view.layout.permuted(order))
    }

    pub fn batch(&self, launch: &Launch<Allocation>, x: &View) -> Result<Batch> {
        let x = self.time_first(x);
        let [time, width] = [0, 1].map(|axis| x.shape()[axis]);
        let lengths = self
            .given
            .lengths
            .and_then(|operand| launch.operands[operand].as_host());
        // This checks the lengths, which cutting the batch into parts would clamp.
        Packing::new(lengths, [time, width], self.options.joined)?;
        Ok(Batch {
            x,
            lengths: match lengths {
                Some(lengths) => i64::view(lengths).to_vec(),
                None => vec![time as i64; width],
            },
            joined: self.options.joined,
            state: [self.given.h0, self.given.c0]
                .map(|operand| Some(launch.view(operand?).clone())),
        })
    }

    /// The outputs of all steps, with zeros in the padding.
    pub fn allocate_output(
        &self,
        encoder: &mut Encoder,
        launch: &Launch<Allocation>,
        batch: &Batch,
    ) -> Result<View> {
        let y = encoder.allocate(batch.x.dtype, launch.shape())?;
        let time = batch.x.shape()[0] as i64;
        if !batch.joined && batch.lengths.iter().any(|&length| length < time) {
            encoder.clear(&y)?;
        }
        Ok(y)
    }

    /// Gives the outputs of all steps, the last hidden state, and the last cell state if it has one.
    pub fn run(
        &self,
        encoder: &mut Encoder,
        uploaded: &UploadedWeights,
        launch: &Launch<Allocation>,
        x: &View,
    ) -> Result<[View; 3]> {
        let batch = self.batch(launch, x)?;
        let layer = self.pack(encoder, uploaded, launch)?;
        let y = self.allocate_output(encoder, launch, &batch)?;
        let [hidden, cell] = parts::run(encoder, &layer, &batch, &self.time_first(&y))?;
        Ok([y, hidden, cell])
    }
}

/// From `[directions, gates * units]` to `[directions, units, gates]`.
fn by_gate(vectors: &Layout, gates: usize) -> Layout {
    by_group(vectors, 1, gates).permuted([0, 2, 1])
}
