//! Single steps of the recurrent layers, for decoders and custom loops. Each reads `weight_ih`, `weight_hh`, and
//! maybe `bias_ih` and `bias_hh`, and works on the last axis of its operands.

use unspool_ir::{Draft, Result, Var};

use super::{Linear, Nonlinearity, Parameter, effective};
use crate::Weights;

#[derive(Clone, Debug)]
struct Gates {
    input: Linear,
    hidden: Linear,
}

impl Gates {
    fn load(weights: &Weights, gates: usize) -> Result<Self> {
        let weights =
            &effective::among(weights, &["weight_ih", "weight_hh", "bias_ih", "bias_hh"])?;
        let units = Parameter::load(weights, "weight_hh", &[None, None])?.size(1);
        let (rows, has_bias) = (
            Some(gates * units),
            weights.has("bias_ih") || weights.has("bias_hh"),
        );
        let side = |side: &str, columns| -> Result<_> {
            let bias = has_bias
                .then(|| Parameter::load(weights, &format!("bias_{side}"), &[rows]))
                .transpose()?;
            Ok(Linear {
                weight: Parameter::load(weights, &format!("weight_{side}"), &[rows, columns])?,
                bias,
            })
        };
        Ok(Self {
            input: side("ih", None)?,
            hidden: side("hh", Some(units))?,
        })
    }

    fn sums<'g>(&self, x: Var<'g>, h: Var<'g>) -> Var<'g> {
        self.input.forward(x) + self.hidden.forward(h)
    }
}

/// PyTorch's `RNNCell`.
#[derive(Clone, Debug)]
pub struct RnnCell(Gates, Nonlinearity);

impl RnnCell {
    /// Reads the module's weights.
    pub fn load(weights: &Weights) -> Result<Self> {
        Ok(Self(Gates::load(weights, 1)?, Nonlinearity::Tanh))
    }

    /// The function of the hidden state; tanh by default.
    #[must_use]
    pub fn nonlinearity(self, nonlinearity: Nonlinearity) -> Self {
        Self(self.0, nonlinearity)
    }

    /// The next hidden state.
    #[track_caller]
    pub fn step<'g>(&self, h: Var<'g>, x: Var<'g>) -> Var<'g> {
        let _here = Draft::of(x).here();
        match self.1 {
            Nonlinearity::Tanh => self.0.sums(x, h).tanh(),
            Nonlinearity::Relu => self.0.sums(x, h).relu(),
        }
    }
}

/// PyTorch's `GRUCell`.
#[derive(Clone, Debug)]
pub struct GruCell(Gates);

impl GruCell {
    /// Reads the module's weights.
    pub fn load(weights: &Weights) -> Result<Self> {
        Gates::load(weights, 3).map(Self)
    }

    /// The next hidden state.
    #[track_caller]
    pub fn step<'g>(&self, h: Var<'g>, x: Var<'g>) -> Var<'g> {
        let _here = Draft::of(x).here();
        let [given_reset, given_update, given_candidate] = self.0.input.forward(x).chunks(-1);
        let [past_reset, past_update, past_candidate] = self.0.hidden.forward(h).chunks(-1);
        let candidate =
            (given_candidate + (given_reset + past_reset).sigmoid() * past_candidate).tanh();
        let update = (given_update + past_update).sigmoid();
        (1 - update) * candidate + update * h
    }
}

/// PyTorch's `LSTMCell`.
#[derive(Clone, Debug)]
pub struct LstmCell(Gates);

impl LstmCell {
    /// Reads the module's weights.
    pub fn load(weights: &Weights) -> Result<Self> {
        Gates::load(weights, 4).map(Self)
    }

    /// The next hidden and cell states.
    #[track_caller]
    pub fn step<'g>(&self, (h, c): (Var<'g>, Var<'g>), x: Var<'g>) -> (Var<'g>, Var<'g>) {
        let _here = Draft::of(x).here();
        let [input, forget, candidate, output] = self.0.sums(x, h).chunks(-1);
        let c = forget.sigmoid() * c + input.sigmoid() * candidate.tanh();
        (output.sigmoid() * c.tanh(), c)
    }
}
