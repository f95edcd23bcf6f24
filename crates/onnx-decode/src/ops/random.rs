//! The operators that draw random numbers. Each element's counter is its row-major position.

use std::f64::consts::TAU;

use unspool_ir::internal::VarInternals;
use unspool_ir::{Binary, DRAWN_BITS, DType, Op, Result, Var, ensure};

use super::{Outputs, one, wide};
use crate::call::Call;

/// `Multinomial` compares each sample with each class.
const MAX_COMPARISONS: usize = 1 << 28;

/// New float32 numbers from 0 up to but not including 1.
fn uniform<'g>(call: &Call<'_, 'g>, sizes: &[Var<'g>]) -> Var<'g> {
    let own_seed = call.optional_float("seed").map_or(0, f32::to_bits);
    let key = call.draft.fresh_key() + i64::from(own_seed);
    // Counting axis by axis gives an example its own positions when a batch pads it.
    let mut counter = call.draft.int(0);
    for (axis, &size) in sizes.iter().enumerate() {
        counter = counter.widen_to(axis + 1) * size + call.g.range(size);
    }
    let bits = call.draft.apply(Op::Binary(Binary::Draw), &[key, counter]);
    bits.cast(DType::F32) * 0.5_f64.powi(DRAWN_BITS as i32)
}

/// The shape and the element type that a node asks for: those of its input, or else its own.
fn wanted<'g>(call: &Call<'_, 'g>) -> Result<(Vec<Var<'g>>, DType)> {
    let (sizes, default) = match call.optional(0) {
        Some(like) => (like.sizes(), like.dtype()),
        None => (call.constants(call.required_ints("shape")?), DType::F32),
    };
    let dtype = call.dtype("dtype", default)?;
    ensure!(
        dtype.is_float(),
        Invalid,
        "expected to draw floats, found {dtype}"
    );
    Ok((sizes, dtype))
}

pub(super) fn random_uniform<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let (sizes, dtype) = wanted(call)?;
    let low = call.float("low", 0.0);
    one((uniform(call, &sizes) * (call.float("high", 1.0) - low) + low).cast(dtype))
}

/// By Box and Muller's transform.
pub(super) fn random_normal<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let (sizes, dtype) = wanted(call)?;
    // A GPU's logarithm may be just above 0 near 1.
    let radius = ((1 - uniform(call, &sizes)).log() * -2).relu().sqrt();
    let standard = radius * (uniform(call, &sizes) * TAU).cos();
    one((standard * call.float("scale", 1.0) + call.float("mean", 0.0)).cast(dtype))
}

pub(super) fn bernoulli<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let chances = call.input(0)?;
    let hits = uniform(call, &chances.sizes()).lt(chances.cast(DType::F32));
    one(hits.cast(call.dtype("dtype", chances.dtype())?))
}

pub(super) fn multinomial<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let logits = call.of_rank(0, 2)?;
    let sample_size = call.positive("sample_size", Some(1))?;
    let samples = call.draft.int(sample_size as i64);
    let logits = if sample_size == 1 {
        logits
    } else {
        let comparisons = logits.size(0) * samples * logits.size(1);
        let message =
            format!("rows times samples times classes exceed the limit of {MAX_COMPARISONS}");
        call.require(logits, comparisons.le(MAX_COMPARISONS), &message)
    };
    let chances = logits.cast(DType::F32).softmax(1);
    // However the running sums are rounded, a class with no chance is never drawn.
    let ends = chances.gt(0).select(chances.cumsum(1), 0);
    let total = ends.max(1).unsqueeze(1);
    let total = call.draft.check(
        total,
        total.gt(0),
        "expected a finite logit in each row, and no NaN",
    );
    let points = uniform(call, &[logits.size(0), samples]) * total;
    let is_past = ends.unsqueeze(1).gt(points.unsqueeze(2));
    one(is_past
        .cast(DType::F32)
        .argmax(2)
        .cast(call.dtype("dtype", DType::I32)?))
}

pub(super) fn dropout<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let x = call.input(0)?;
    let kept = if call.opset < 10 {
        x.scalar_like(1)
    } else {
        call.draft.flag(true)
    };
    let unchanged = || vec![x, kept.expand(x.sizes())];
    let Some(is_training) = call.optional_scalar(2)? else {
        return Ok(unchanged());
    };
    let ratio = call
        .optional(1)
        .map(|ratio| call.scalar(ratio.cast(DType::F32)))
        .transpose()?;
    let ratio = ratio.unwrap_or(call.g.constant(0.5_f32));
    let dropped = || {
        let ratio = call.draft.check(
            ratio,
            ratio.ge(0) & ratio.lt(1),
            "expected a ratio from 0 up to 1",
        );
        let is_kept = uniform(call, &x.sizes()).ge(ratio);
        let scaled = wide(x) / (1 - ratio).cast(wide(x).dtype());
        vec![is_kept.select(scaled.cast(x.dtype()), 0), is_kept]
    };
    Ok(match call.number(is_training) {
        _ if call.real(ratio) == Some(0.0) => unchanged(),
        Some(0) => unchanged(),
        Some(_) => dropped(),
        None => call.draft.branch(
            is_training,
            |drops| if drops { dropped() } else { unchanged() },
        ),
    })
}
