//! The operators into which ONNX Runtime's optimiser merges standard ones.

use unspool_ir::{Result, Var, bail};

use super::activations::{hard_sigmoid, hard_swish, selu, softsign, thresholded_relu};
use super::normalisation::{layer_norm, rms_norm};
use super::{Outputs, convolution, math, one, only};
use crate::call::Call;

/// The default of `epsilon` in these operators.
const EPSILON: f32 = 1e-12;

/// Applies the function that the attribute `activation` names, given its `alpha`, `beta` and `gamma`.
fn activated<'g>(call: &Call<'_, 'g>, x: Var<'g>, settings: [Option<f32>; 3]) -> Result<Var<'g>> {
    let [alpha, beta, gamma] = settings;
    Ok(match call.text("activation", "").as_str() {
        "" => x,
        "Relu" => x.relu(),
        "Sigmoid" => x.sigmoid(),
        "Tanh" => x.tanh(),
        "Softplus" => x.softplus(),
        "Softsign" => softsign(x),
        "LeakyRelu" => x.leaky_relu(alpha.unwrap_or(0.01)),
        "Elu" => x.elu(alpha.unwrap_or(1.0)),
        "Selu" => selu(x, alpha, gamma),
        "ThresholdedRelu" => thresholded_relu(x, alpha.unwrap_or(1.0)),
        "HardSigmoid" => hard_sigmoid(x, alpha.unwrap_or(0.2), beta.unwrap_or(0.5)),
        "HardSwish" => hard_swish(x),
        "Clip" => x.clip(alpha.unwrap_or(f32::MIN), beta.unwrap_or(f32::MAX)),
        other => bail!(
            Unsupported,
            "the activation '{}' is not supported",
            other.escape_debug()
        ),
    })
}

pub(super) fn conv<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let y = only(convolution::conv(call))?;
    let y = call.optional(3).map_or(y, |residual| y + residual);
    let settings = call.floats("activation_params");
    one(activated(
        call,
        y,
        [0, 1, 2].map(|at| settings.get(at).copied()),
    )?)
}

pub(super) fn gemm<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let names = ["activation_alpha", "activation_beta", "activation_gamma"];
    one(activated(
        call,
        only(math::gemm(call))?,
        names.map(|name| call.optional_float(name)),
    )?)
}

pub(super) fn matmul<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let factor = |input, moves_batch, swaps| -> Result<_> {
        let x = call.ranked(input, 1)?;
        let x = if call.flag(moves_batch, false) {
            x.move_axis(0, -2)
        } else {
            x
        };
        Ok(if call.flag(swaps, false) && x.rank() > 1 {
            x.transpose(-2, -1)
        } else {
            x
        })
    };
    let product = factor(0, "transBatchA", "transA")?.matmul(factor(1, "transBatchB", "transB")?);
    one(match call.float("alpha", 1.0) {
        1.0 => product,
        alpha => product * alpha,
    })
}

/// The first input, plus the input `bias` if there is one.
pub(super) fn biased<'g>(call: &Call<'_, 'g>, bias: usize) -> Result<Var<'g>> {
    let x = call.input(0)?;
    Ok(call.optional(bias).map_or(x, |bias| x + bias))
}

pub(super) fn skip_layer_norm<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let sum = biased(call, 4)? + call.input(1)?;
    let mut outputs = layer_norm(
        &call.with_inputs([Some(sum), call.optional(2), call.optional(3)]),
        EPSILON,
    )?;
    // Statistics that are not wanted are not there, and anything can take their places.
    outputs.resize(4, sum);
    Ok(outputs)
}

pub(super) fn skip_rms_norm<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let sum = biased(call, 3)? + call.input(1)?;
    let mut outputs = rms_norm(&call.with_inputs([Some(sum), call.optional(2)]), EPSILON)?;
    if call.wants(1) {
        bail!(Unsupported, "it takes no mean, so it cannot give one");
    }
    outputs.insert(1, sum);
    outputs.push(sum);
    Ok(outputs)
}
