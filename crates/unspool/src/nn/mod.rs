//! Layers, with PyTorch's names and layouts for their weights, as they behave in evaluation mode.
//!
//! A layer is loaded once, outside any model, and can then be applied in any number of them. Sizes come from the
//! shapes of its weights. Weights that were dropped, pruned or normalised in training are computed
//! from their parts, and any other tensor directly in the layer's module is an error.
//!
//! ```
//! use unspool::nn::{Embedding, Linear};
//! use unspool::{DType, Model, Tensor, Weights};
//!
//! let weights = Weights::from_iter([
//!     ("embed.weight", Tensor::zeros(DType::F32, [100, 8])?),
//!     ("head.weight", Tensor::zeros(DType::F32, [3, 8])?),
//! ]);
//! let (embed, head) = (Embedding::load(&weights.module("embed"))?, Linear::load(&weights.module("head"))?);
//! let model = Model::build(|g| {
//!     let tokens = g.input("tokens", DType::I64, ["time"]);
//!     g.output("scores", head.forward(embed.forward(tokens).mean(0)));
//! })?;
//! assert_eq!(model.outputs()[0].to_string(), "scores: float32[3]");
//! # Ok::<(), unspool::Error>(())
//! ```

mod cells;
mod dense;
pub(crate) mod effective;
mod recurrent;
mod windows;

pub use cells::{GruCell, LstmCell, RnnCell};
pub use dense::{BatchNorm, Embedding, LayerNorm, Linear};
pub use recurrent::{Nonlinearity, Recurrent, RecurrentOutput, RecurrentState};
pub(crate) use recurrent::{is_cell_weight, layer_of};
pub use windows::{Conv, Conv1d, Conv2d, Pool};

use unspool_ir::{Result, Tensor, Var, ensure};

use crate::Weights;

/// A weight with its full name.
#[derive(Clone, Debug)]
struct Parameter {
    name: String,
    tensor: Tensor,
}

impl Parameter {
    /// Loads floats of this shape, in which `None` is any size but 0.
    fn load(weights: &Weights, name: &str, shape: &[Option<usize>]) -> Result<Self> {
        let (tensor, name) = (weights.get(name)?, weights.full_name(name));
        let (dtype, found) = (tensor.dtype(), tensor.shape());
        let fits = found.len() == shape.len()
            && found
                .iter()
                .zip(shape)
                .all(|(&size, wanted)| wanted.unwrap_or(size.max(1)) == size);
        ensure!(
            fits && dtype.is_float(),
            Invalid,
            "expected the weight '{name}' to be floats [{}], found {dtype}{found:?}",
            {
                Vec::from_iter(
                    shape
                        .iter()
                        .map(|size| size.map_or("?".into(), |size| size.to_string())),
                )
                .join(", ")
            }
        );
        Ok(Self { name, tensor })
    }

    fn optional(weights: &Weights, name: &str, shape: &[Option<usize>]) -> Result<Option<Self>> {
        weights
            .has(name)
            .then(|| Self::load(weights, name, shape))
            .transpose()
    }

    fn size(&self, axis: usize) -> usize {
        self.tensor.shape()[axis]
    }

    /// This weight in the model that `x` is in.
    fn beside<'g>(&self, x: Var<'g>) -> Var<'g> {
        x.builder().parameter(&self.name, self.tensor.clone())
    }
}
