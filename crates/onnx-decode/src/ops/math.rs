//! `Pow`, `Gemm`, and the functions of one axis that pick or weigh its elements.

use unspool_ir::internal::VarInternals;
use unspool_ir::{DType, Lanes, Op, Var};

use super::shapes::as_matrix;
use super::{Outputs, one};
use crate::call::Call;

pub(super) fn pow<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let (base, exponent) = (call.input(0)?, call.input(1)?);
    let common = if exponent.dtype().is_float() && !base.dtype().is_float() {
        DType::F64
    } else {
        base.dtype()
    };
    one(base
        .cast(common)
        .pow(exponent.cast(common))
        .cast(base.dtype()))
}

pub(super) fn gemm<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let reversed = |x: Var<'g>, name| {
        if call.flag(name, false) && x.rank() > 1 {
            x.transpose(-2, -1)
        } else {
            x
        }
    };
    let scaled = |x: Var<'g>, factor: f32| match factor {
        1.0 => x,
        _ if x.dtype().is_float() => x * factor,
        _ => (x.cast(DType::F64) * factor).cast(x.dtype()),
    };
    let product =
        reversed(call.ranked(0, 1)?, "transA").matmul(reversed(call.ranked(1, 2)?, "transB"));
    let (product, beta) = (
        scaled(product, call.float("alpha", 1.0)),
        call.float("beta", 1.0),
    );
    one(call
        .optional(2)
        .filter(|_| beta != 0.0)
        .map_or(product, |c| product + scaled(c, beta)))
}

/// `Softmax` and its kin, given their function of a tensor and an axis.
fn over_classes<'g>(call: &Call<'_, 'g>, along: impl Fn(Var<'g>, usize) -> Var<'g>) -> Outputs<'g> {
    let x = call.input(0)?;
    let axis = call.axis("axis", if call.opset < 13 { 1 } else { -1 }, x.rank())?;
    // Before opset 13, all the axes from that one on count as one.
    one(if call.opset < 13 && axis + 1 < x.rank() {
        along(as_matrix(x, axis as i64)?, 1).reshape(x.sizes())
    } else {
        along(x, axis)
    })
}

pub(super) fn softmax<'g>(call: &Call<'_, 'g>, log: bool) -> Outputs<'g> {
    over_classes(call, |x, axis| {
        call.draft
            .apply(Op::Lanes(axis, Lanes::Softmax { log }), &[x])
    })
}

pub(super) fn hardmax<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    over_classes(call, |x, axis| {
        let classes = call
            .g
            .range(x.size(axis))
            .widen_to(x.rank().saturating_sub(axis));
        x.argmax(axis)
            .unsqueeze(axis)
            .equal(classes)
            .cast(x.dtype())
    })
}

pub(super) fn arg_best<'g>(call: &Call<'_, 'g>, largest: bool) -> Outputs<'g> {
    let x = call.input(0)?;
    let (axis, last) = (
        call.axis("axis", 0, x.rank())?,
        call.flag("select_last_index", false),
    );
    let best = call
        .draft
        .apply(Op::Lanes(axis, Lanes::ArgBest { largest, last }), &[x]);
    one(if call.flag("keepdims", true) {
        best
    } else {
        best.squeeze(axis)
    })
}

pub(super) fn top_k<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let x = call.input(0)?;
    let k = if call.opset < 10 {
        call.draft.int(call.required_int("k")?)
    } else {
        call.scalar(call.input(1)?)?
    };
    let op = Op::Lanes(
        call.axis("axis", -1, x.rank())?,
        Lanes::TopK {
            largest: call.flag("largest", true),
        },
    );
    Ok(call.draft.apply_many(op, &[x, k]))
}
