//! Activations that are more than one primitive.

use unspool_ir::{DType, Result, Var};

use super::elementary::expm1;
use super::{Outputs, one, wide};
use crate::call::Call;

pub(super) fn clip<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let x = call.input(0)?;
    let bound = |name, index| {
        call.optional_float(name)
            .map(|bound| x.scalar_like(bound))
            .or(call.optional(index))
    };
    let x = bound("min", 1).map_or(x, |low| x.maximum(low));
    one(bound("max", 2).map_or(x, |high| x.minimum(high)))
}

pub(super) fn tanh_gelu(x: Var<'_>) -> Var<'_> {
    let inner = (x + x * x * x * 0.044715) * (2.0 * std::f64::consts::FRAC_2_PI.sqrt());
    // This is `(1 + tanh(inner / 2)) / 2`, without its cancellation for negative numbers.
    x * inner.sigmoid()
}

/// In the form that the attribute `approximate` asks for.
pub(super) fn gelu<'g>(call: &Call<'_, 'g>, x: Var<'g>) -> Result<Var<'g>> {
    let is_exact = call.choice("approximate", &[("none", true), ("tanh", false)])?;
    Ok(if is_exact { x.gelu() } else { tanh_gelu(x) })
}

pub(super) fn swish(x: Var<'_>, alpha: f32) -> Var<'_> {
    x * if alpha == 1.0 { x } else { x * alpha }.sigmoid()
}

pub(super) fn hard_sigmoid(x: Var<'_>, alpha: f32, beta: f32) -> Var<'_> {
    (x * alpha + beta).clip(0, 1)
}

pub(super) fn hard_swish(x: Var<'_>) -> Var<'_> {
    x * (x * (1.0 / 6.0) + 0.5).clip(0, 1)
}

pub(super) fn softsign(x: Var<'_>) -> Var<'_> {
    x / (x.abs() + 1)
}

pub(super) fn mish(x: Var<'_>) -> Var<'_> {
    x * x.softplus().tanh()
}

pub(super) fn celu(x: Var<'_>, alpha: f32) -> Var<'_> {
    x.lt(0).select(expm1(x / alpha) * alpha, x)
}

pub(super) fn selu(x: Var<'_>, alpha: Option<f32>, gamma: Option<f32>) -> Var<'_> {
    let negative = expm1(x) * alpha.unwrap_or(1.673_263_2);
    x.lt(0).select(negative, x) * gamma.unwrap_or(1.050_701)
}

pub(super) fn thresholded_relu(x: Var<'_>, alpha: f32) -> Var<'_> {
    x.gt(alpha).select(x, 0)
}

pub(super) fn shrink<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let given = call.input(0)?;
    let x = if given.dtype().is_float() {
        given
    } else {
        given.cast(DType::F64)
    };
    let bias = call.float("bias", 0.0);
    let threshold = call.float("lambd", 0.5);
    let above = x.gt(threshold).select(x - bias, 0);
    one(x.lt(-threshold).select(x + bias, above).cast(given.dtype()))
}

/// The second input, times an activation of the first.
pub(super) fn gated<'g>(
    call: &Call<'_, 'g>,
    activation: impl Fn(Var<'g>) -> Result<Var<'g>>,
) -> Outputs<'g> {
    let gate = call.input(0)?;
    one((activation(wide(gate))? * wide(call.input(1)?)).cast(gate.dtype()))
}
