//! Recurrent layers that feed each other. They run one after another, or on a diagonal if that is
//! expected to be faster. A layer that is not part of a stack is a stack of one.

use unspool_ir::{Recurrent, RecurrentOperands, Result};
use unspool_runtime::{Launch, Operator};
use unspool_shaders::Kernel;

use super::diagonal::Diagonal;
use super::layer::Layer;
use crate::device::encoder::Encoder;
use crate::device::gpu::Gpu;
use crate::device::pool::{Allocation, View};
use crate::kernels::weights::UploadedWeights;
use crate::tuning::Tuning;

/// Where each layer's operands are among the operator's.
pub(super) fn positions(stack: &Recurrent, operator: &Operator) -> Vec<RecurrentOperands<usize>> {
    let all = stack.operands_by_layer(&Vec::from_iter(0..operator.operands.len()));
    all.iter().map(|own| stack.operands(own)).collect()
}

pub struct Stack {
    layers: Vec<Layer>,
    diagonal: Option<Diagonal>,
}

impl Stack {
    pub fn new(stack: &Recurrent, operator: &Operator, half_weights: bool) -> Self {
        let layer = |given| Layer::new(stack, operator, given, half_weights);
        let layers: Vec<_> = positions(stack, operator).into_iter().map(layer).collect();
        Self {
            diagonal: Diagonal::new(stack, operator, &layers),
            layers,
        }
    }

    pub fn variants(&self, gpu: &Gpu, tuning: &Tuning) -> Vec<Kernel> {
        let layers = self.layers.iter().flat_map(|it| it.variants(gpu, tuning));
        let waves = self.diagonal.iter();
        layers
            .chain(waves.flat_map(|it| it.tiled.variants(gpu, tuning)))
            .collect()
    }

    /// Gives the top layer's outputs of all steps, and then each layer's last states.
    pub fn run(
        &self,
        encoder: &mut Encoder,
        uploaded: &UploadedWeights,
        launch: &Launch<Allocation>,
    ) -> Result<Vec<View>> {
        let mut results = vec![launch.view(0).clone()];
        if let Some(diagonal) = &self.diagonal {
            let lowest = &self.layers[0];
            let batch = lowest.batch(launch, &results[0])?;
            if diagonal.suits(encoder, lowest, &batch) {
                return diagonal.run(encoder, uploaded, launch, &self.layers, &batch);
            }
        }
        let whole = encoder.portion;
        for (index, layer) in self.layers.iter().enumerate() {
            encoder.portion = whole.part(index, 1, self.layers.len());
            let below = &results[0];
            let x = match index {
                0 => below.clone(),
                _ => below.viewed(below.layout.at(2, 0)),
            };
            let [y, hidden, cell] = layer.run(encoder, uploaded, launch, &x)?;
            results[0] = y;
            results.push(hidden);
            results.extend(layer.options.cell.is_lstm().then_some(cell));
        }
        Ok(results)
    }
}
