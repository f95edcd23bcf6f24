//! Layers that treat each position alone.

use unspool_ir::internal::VarInternals;
use unspool_ir::{Draft, Result, Type, Var};

use super::{Parameter, effective};
use crate::Weights;

/// A table of vectors, from `weight: [tokens, features]`.
#[derive(Clone, Debug)]
pub struct Embedding(Parameter);

impl Embedding {
    /// Reads the module's weights.
    pub fn load(weights: &Weights) -> Result<Self> {
        let weights = &effective::among(weights, &["weight"])?;
        Parameter::load(weights, "weight", &[None, None]).map(Self)
    }

    /// Looks up each token, which adds a last axis. A token past the table's end is an error when the model runs.
    #[track_caller]
    pub fn forward<'g>(&self, tokens: Var<'g>) -> Var<'g> {
        self.0.beside(tokens).gather(0, tokens)
    }
}

/// An affine map, from `weight: [outputs, inputs]` and maybe `bias: [outputs]`.
#[derive(Clone, Debug)]
pub struct Linear {
    pub(super) weight: Parameter,
    pub(super) bias: Option<Parameter>,
}

impl Linear {
    /// Reads the module's weights.
    pub fn load(weights: &Weights) -> Result<Self> {
        let weights = &effective::among(weights, &["weight", "bias"])?;
        let weight = Parameter::load(weights, "weight", &[None, None])?;
        Ok(Self {
            bias: Parameter::optional(weights, "bias", &[Some(weight.size(0))])?,
            weight,
        })
    }

    /// Maps the last axis.
    #[track_caller]
    pub fn forward<'g>(&self, x: Var<'g>) -> Var<'g> {
        let _here = Draft::of(x).here();
        let product = x.matmul(self.weight.beside(x).transpose(0, 1));
        self.bias
            .as_ref()
            .map_or(product, |bias| product + bias.beside(x))
    }
}

/// Normalises the last axes, from `weight` and maybe `bias` of their shape. Without weights, use [`Var::normalize`].
#[derive(Clone, Debug)]
pub struct LayerNorm {
    weight: Parameter,
    bias: Option<Parameter>,
    epsilon: f32,
}

impl LayerNorm {
    /// Reads the module's weights.
    pub fn load(weights: &Weights) -> Result<Self> {
        let weights = &effective::among(weights, &["weight", "bias"])?;
        let shape: Vec<_> = weights
            .get("weight")?
            .shape()
            .iter()
            .copied()
            .map(Some)
            .collect();
        let (weight, bias) = (
            Parameter::load(weights, "weight", &shape)?,
            Parameter::optional(weights, "bias", &shape)?,
        );
        Ok(Self {
            weight,
            bias,
            epsilon: 1e-5,
        })
    }

    /// What is added to the variance; 1e-5 by default.
    #[must_use]
    pub fn epsilon(self, epsilon: f32) -> Self {
        Self { epsilon, ..self }
    }

    /// Normalises as many of the last axes as the weight has.
    #[track_caller]
    pub fn forward<'g>(&self, x: Var<'g>) -> Var<'g> {
        let _here = Draft::of(x).here();
        let weight = self.weight.beside(x);
        let lanes = x
            .flatten(-(weight.rank() as i64), -1)
            .normalize(self.epsilon);
        let scaled = if weight.rank() > 1 {
            lanes.reshape(x.sizes())
        } else {
            lanes
        } * weight;
        self.bias
            .as_ref()
            .map_or(scaled, |bias| scaled + bias.beside(x))
    }
}

/// Normalises channels by `running_mean` and `running_var`, then applies `weight` and `bias` if there are any.
#[derive(Clone, Debug)]
pub struct BatchNorm {
    mean: Parameter,
    variance: Parameter,
    weight: Option<Parameter>,
    bias: Option<Parameter>,
    epsilon: f32,
    channel_axis: Option<i64>,
}

impl BatchNorm {
    /// Reads the module's weights.
    pub fn load(weights: &Weights) -> Result<Self> {
        let names = [
            "weight",
            "bias",
            "running_mean",
            "running_var",
            "num_batches_tracked",
        ];
        let weights = &effective::among(weights, &names)?;
        let mean = Parameter::load(weights, "running_mean", &[None])?;
        let shape = &[Some(mean.size(0))];
        let (weight, bias) = (
            Parameter::optional(weights, "weight", shape)?,
            Parameter::optional(weights, "bias", shape)?,
        );
        Ok(Self {
            variance: Parameter::load(weights, "running_var", shape)?,
            mean,
            weight,
            bias,
            epsilon: 1e-5,
            channel_axis: None,
        })
    }

    /// What is added to the variance; 1e-5 by default.
    #[must_use]
    pub fn epsilon(self, epsilon: f32) -> Self {
        Self { epsilon, ..self }
    }

    /// Which axis holds the channels. By default it is the one after the batch: 1, or 2 in a packed batch. A model
    /// that is written for one example has no batch axis, and must say.
    #[must_use]
    pub fn channel_axis(self, axis: i64) -> Self {
        Self {
            channel_axis: Some(axis),
            ..self
        }
    }

    /// Normalises `[batch, channels, ...]`.
    #[track_caller]
    pub fn forward<'g>(&self, x: Var<'g>) -> Var<'g> {
        let draft = Draft::of(x);
        let _here = draft.here();
        let axis = self
            .channel_axis
            .unwrap_or(if matches!(draft.ty(x), Type::Packed(_)) {
                2
            } else {
                1
            });
        let channels = self.mean.size(0);
        let x = draft.check(
            x,
            x.size(axis).equal(channels),
            &format!("expected {channels} channels on axis {axis}"),
        );
        let from_channels_on = x.rank() - x.resolve_axis(axis);
        let spread = |parameter: &Parameter| parameter.beside(x).widen_to(from_channels_on);
        let scale = self.weight.as_ref().map_or(x.scalar_like(1), spread)
            / (spread(&self.variance) + self.epsilon).sqrt();
        let scaled = (x - spread(&self.mean)) * scale;
        self.bias
            .as_ref()
            .map_or(scaled, |bias| scaled + spread(bias))
    }
}
