//! A stack of layers on a diagonal: each is a step behind the one below, so one dispatch, a wave, takes
//! a step of all.

use std::sync::{Arc, OnceLock};

use unspool_ir::{Cell, DType, Layout, Recurrent, Result, Stored, Tensor};
use unspool_runtime::{Launch, Operator};
use unspool_shaders::{LeftRows, Params, Product, Sums, WaveParams};

use super::layer::Layer;
use super::parts;
use super::state::{Region, StateLayout};
use super::steps::{self, Batch, Factor, PackedLayer, Stretch};
use crate::device::encoder::Encoder;
use crate::device::pool::{Allocation, View};
use crate::kernels::elementwise::copy;
use crate::kernels::operands::{by_group, start_row};
use crate::kernels::tiled::Tiled;
use crate::kernels::weights::{
    Arrangement, BIAS_ROW, MATRIX_ROW, PEEPHOLE_ROW, Role, UploadedWeights, Weights,
};
use crate::tuning::LayerSizes;

/// The layers whose live rows a kernel's parameters can hold.
const MAX_LAYERS: usize = 120;

/// The kernel of a wave, which multiplies each layer's hidden state and input by one matrix.
pub(super) struct Diagonal {
    pub tiled: Tiled,
    cell: Cell,
    units: usize,
    /// Of each layer.
    constants: Vec<LayerConstants>,
    weights: OnceLock<Arc<Weights>>,
}

struct LayerConstants {
    /// The lowest layer's is not part of the waves.
    input: Option<Tensor>,
    hidden: Tensor,
    bias: Option<Tensor>,
    peepholes: Option<Tensor>,
}

impl Diagonal {
    /// `None` unless there are several layers, whose weights are constant and whose step is one product.
    pub fn new(stack: &Recurrent, operator: &Operator, layers: &[Layer]) -> Option<Self> {
        let [step] = &layers[0].stages[..] else {
            return None;
        };
        if !(2..=MAX_LAYERS).contains(&layers.len()) || operator.has_byte_weights() {
            return None;
        }
        let constant = |operand: usize| operator.constants[operand].clone();
        // `None` if it is there and not constant.
        let optional =
            |operand: Option<usize>| operand.map_or(Some(None), |it| constant(it).map(Some));
        let of_layer = |(index, Layer { given, .. }): (usize, &Layer)| {
            Some(LayerConstants {
                input: optional((index > 0).then_some(given.input_weights))?,
                hidden: constant(given.hidden_weights)?,
                bias: optional(given.bias)?,
                peepholes: optional(given.peepholes)?,
            })
        };
        let constants: Vec<_> = layers
            .iter()
            .enumerate()
            .map(of_layer)
            .collect::<Option<_>>()?;
        Some(Self {
            tiled: Tiled::new(Product {
                components: if stack.cell == Cell::Rnn { "x" } else { "xyzw" },
                stacked: true,
                ..step.product.clone()
            }),
            cell: stack.cell,
            units: constants[0].hidden.shape()[2],
            constants,
            weights: OnceLock::new(),
        })
    }

    pub fn suits(&self, encoder: &Encoder, lowest: &Layer, batch: &Batch) -> bool {
        let layers = self.constants.len();
        let mut lengths = Vec::from_iter(batch.lengths.iter().map(|&length| length as usize));
        lengths.sort_unstable_by(|a, b| b.cmp(a));
        let sizes = LayerSizes {
            matrices: 1,
            units: self.units,
            residence: lowest.residence(&encoder.gpu, &encoder.tuning, self.units),
        };
        parts::stack_fits(encoder, batch, layers, self.units)
            && encoder.tuning.overlaps_layers(&lengths, layers, sizes)
    }

    /// The components that the gates of an input go to. A GRU's candidate needs its two halves apart.
    fn input_components(&self) -> &'static [usize] {
        match self.cell {
            Cell::Rnn => &[0],
            Cell::Gru { .. } => &[0, 1, 3],
            Cell::Lstm { .. } => &[0, 1, 2, 3],
        }
    }

    /// The same for the gates of the hidden state.
    fn hidden_components(&self) -> &'static [usize] {
        &[0, 1, 2, 3][..self.cell.gates()]
    }

    /// `[layers, depth, units, 4]`: the rows for the hidden state, and then those for the input.
    fn matrices(&self) -> Result<Tensor> {
        let (units, gates) = (self.units, self.cell.gates());
        let mut all = Tensor::zeros(DType::F32, [self.constants.len(), 2 * units, units, 4])?;
        let by_gate = by_group(&Layout::dense(&[gates * units, units]), 0, gates);
        for (layer, own) in self.constants.iter().enumerate() {
            let places = Layout::dense(all.shape()).at(0, layer);
            let mut set = |weights: &Tensor, first_row: usize, components: &[usize]| {
                let weights = weights.cast(DType::F32);
                for (gate, &component) in components.iter().enumerate() {
                    let from = by_gate.at(0, gate).permuted([1, 0]);
                    let to = places.narrowed(0, first_row, units).at(2, component);
                    from.copy(f32::view(&weights), &to, f32::view_mut(&mut all));
                }
            };
            set(&own.hidden, 0, self.hidden_components());
            if let Some(input) = &own.input {
                set(input, units, self.input_components());
            }
        }
        Ok(all)
    }

    /// The biases and the peepholes, each `[layers, units, 4]`.
    fn vectors(&self) -> Result<[Tensor; 2]> {
        let units = self.units;
        let mut bias = Tensor::zeros(DType::F32, [self.constants.len(), units, 4])?;
        let mut peepholes = bias.clone();
        for (layer, own) in self.constants.iter().enumerate() {
            let add = |all: &mut Tensor, vector: &[f32], components: &[usize]| {
                let groups = &mut f32::view_mut(all)[4 * layer * units..];
                for (numbers, component) in vector.chunks(units).zip(components) {
                    for (group, number) in groups.chunks_mut(4).zip(numbers) {
                        group[*component] += number;
                    }
                }
            };
            if let Some(both) = own.bias.as_ref().map(Tensor::to_vec::<f32>) {
                let (of_input, of_hidden) = both.split_at(self.cell.gates() * units);
                add(&mut bias, of_hidden, self.hidden_components());
                if own.input.is_some() {
                    add(&mut bias, of_input, self.input_components());
                }
            }
            if let Some(own) = &own.peepholes {
                add(&mut peepholes, &own.to_vec(), self.hidden_components());
            }
        }
        Ok([bias, peepholes])
    }

    /// Each part of the packed weights, with its first row.
    fn gathered(&self) -> Result<Vec<(usize, Tensor)>> {
        let [bias, peepholes] = self.vectors()?;
        Ok(vec![
            (MATRIX_ROW, self.matrices()?),
            (BIAS_ROW, bias),
            (PEEPHOLE_ROW, peepholes),
        ])
    }

    fn pack(&self, encoder: &mut Encoder, uploaded: &UploadedWeights) -> Result<Arc<Weights>> {
        if let Some(weights) = self.weights.get() {
            return Ok(weights.clone());
        }
        let arrangement = Arrangement {
            stack: [self.constants.len()][..].into(),
            depth: 2 * self.units,
            columns: self.units,
            role: Role::RecurrentStack,
            format: self.tiled.product.format,
        };
        let sources = self.constants.iter().flat_map(|own| {
            let optional = own.input.iter().chain(&own.bias).chain(&own.peepholes);
            optional.chain([&own.hidden])
        });
        let sources: Vec<_> = sources.collect();
        let weights = uploaded.gathered(encoder, &arrangement, &sources, || self.gathered())?;
        Ok(self.weights.get_or_init(|| weights).clone())
    }

    pub fn run(
        &self,
        encoder: &mut Encoder,
        uploaded: &UploadedWeights,
        launch: &Launch<Allocation>,
        layers: &[Layer],
        batch: &Batch,
    ) -> Result<Vec<View>> {
        let lowest = &layers[0];
        let packed = PackedLayer {
            direction: lowest.options.direction,
            input: lowest.pack_input(encoder, uploaded, launch)?,
            stages: vec![Factor {
                tiled: &self.tiled,
                weights: self.pack(encoder, uploaded)?,
            }],
            persistent: None,
            layers: layers.len(),
            units: self.units,
            width: self.units,
            has_cell: self.cell.is_lstm(),
        };
        let layout = packed.state_layout(batch);
        let state = encoder.allocate(batch.x.dtype, &[layout.count()])?;
        encoder.clear(&state)?;
        let y = lowest.allocate_output(encoder, launch, batch)?;

        let mut results = vec![y.clone()];
        for (index, layer) in layers.iter().enumerate() {
            // The top layer comes first in a row of the state, so each is followed by its input.
            let first = (layers.len() - 1 - index) * self.units;
            let own = |region| layout.region(region).narrowed(2, first, self.units);
            if let Some(hidden) = layer.given.h0 {
                // Its first wave may be even or odd, and a sequence of no steps ends with this.
                let all = own(Region::Even).with_axis(0, 3, layout.start(Region::Odd) as isize);
                copy(encoder, launch.view(hidden), &state.viewed(all))?;
            }
            if let Some(cell) = layer.given.c0 {
                copy(encoder, launch.view(cell), &state.viewed(own(Region::Cell)))?;
            }
            results.push(state.viewed(own(Region::Last)));
            results.extend(packed.has_cell.then(|| state.viewed(own(Region::Cell))));
        }
        let y = lowest.time_first(&y);
        let packing = batch.packing(&y)?;
        steps::for_each_stretch(encoder, &packed, batch, &packing, [&state, &y], run_waves)?;
        Ok(results)
    }
}

/// The waves in which the lowest layer takes the steps of a stretch. After the last of those, the
/// others catch up.
fn run_waves(encoder: &mut Encoder, stretch: &Stretch) -> Result<()> {
    let Stretch {
        layer,
        packing,
        steps,
        ..
    } = stretch;
    let StateLayout { width, .. } = stretch.state;
    let start = |region| stretch.state.start(region);
    let Factor { tiled, weights } = &layer.stages[0];
    let is_last = steps.end == packing.steps();
    let waves = steps.start..steps.end + if is_last { layer.layers - 1 } else { 0 };
    let whole = encoder.portion;
    for wave in waves.clone() {
        encoder.portion = whole.part(wave - waves.start, 1, waves.len());
        let live = |index| wave.checked_sub(index).map_or(0, |step| packing.live(step));
        let rows = (0..layer.layers).map(live).fold(0, usize::max);
        let params = WaveParams {
            left: LeftRows {
                rows,
                left: start(Region::before(wave)) + width - layer.units,
                left_stride: layer.units.wrapping_neg(),
                depth_stride: 1,
                row_table: stretch.base + stretch.tables.state_rows[0],
                row_table_stride: 0,
            },
            sums: Sums {
                sums_first: stretch.first_sum(wave.min(steps.end - 1)),
                ..stretch.sums
            },
            layer: stretch.params,
            wave,
            layers: layer.layers,
            previous: start(Region::before(wave)),
            next: start(Region::before(wave + 1)),
            ..WaveParams::default()
        };
        let pass = layer.stages[0].pass(rows, 0..weights.depth, &stretch.bindings);
        tiled.run(encoder, pass, |share, words| {
            WaveParams { share, ..params }.write(words);
            for index in 0..layer.layers {
                start_row(words);
                words.push(live(index) as u32);
            }
        })?;
    }
    Ok(())
}
