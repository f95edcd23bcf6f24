//! Elementary functions that are no primitives, each right to its own size near its zeros and for
//! large arguments. None relies on a rounding error that a GPU's compiler might simplify away.

use std::f64::consts::LN_2;

use unspool_ir::{DType, Draft, Op, Unary, Var};

use super::{Outputs, one};
use crate::call::Call;

/// Past this, 1 is lost beside a square in any float type.
const HUGE: f64 = 1e9;

fn atan(x: Var<'_>) -> Var<'_> {
    Draft::of(x).apply(Op::Unary(Unary::Atan), &[x])
}

pub(super) fn tan(x: Var<'_>) -> Var<'_> {
    x.sin() / x.cos()
}

pub(super) fn asin(x: Var<'_>) -> Var<'_> {
    atan(x / ((1 - x) * (x + 1)).sqrt())
}

pub(super) fn acos(x: Var<'_>) -> Var<'_> {
    atan(((1 - x) / (x + 1)).sqrt()) * 2
}

pub(super) fn expm1(x: Var<'_>) -> Var<'_> {
    let half = (x * 0.5).tanh();
    x.abs().lt(1).select(half * 2 / (1 - half), x.exp() - 1)
}

pub(super) fn log1p(x: Var<'_>) -> Var<'_> {
    // Near 0 it is 2 atanh(ratio), whose series gains a factor of 49 with each term.
    let terms = if x.dtype() == DType::F64 { 10 } else { 5 };
    let ratio = x / (x + 2);
    let square = ratio * ratio;
    let coefficient = |term: i32| 2.0 / f64::from(2 * term + 1);
    let last = x.scalar_like(coefficient(terms - 1));
    let series = (0..terms - 1)
        .rev()
        .fold(last, |sum, term| sum * square + coefficient(term));
    x.abs().lt(0.25).select(ratio * series, (x + 1).log())
}

pub(super) fn cosh(x: Var<'_>) -> Var<'_> {
    let rising = (x.abs() - LN_2).exp();
    rising + 0.25 / rising
}

pub(super) fn sinh(x: Var<'_>) -> Var<'_> {
    x.tanh() * cosh(x)
}

pub(super) fn asinh(x: Var<'_>) -> Var<'_> {
    let size = x.abs();
    let square = x * x;
    let moderate = log1p(size + square / ((square + 1).sqrt() + 1));
    size.gt(HUGE).select(size.log() + LN_2, moderate) * x.sign()
}

pub(super) fn acosh(x: Var<'_>) -> Var<'_> {
    let excess = x - 1;
    let moderate = log1p(excess + excess.sqrt() * (x + 1).sqrt());
    x.gt(HUGE).select(x.log() + LN_2, moderate)
}

pub(super) fn atanh(x: Var<'_>) -> Var<'_> {
    let size = x.abs();
    log1p(size * 2 / (1 - size)) * 0.5 * x.sign()
}

pub(super) fn is_inf<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let x = call.input(0)?;
    one(
        match (
            call.flag("detect_negative", true),
            call.flag("detect_positive", true),
        ) {
            (true, true) => x.abs().equal(f64::INFINITY),
            (true, false) => x.equal(f64::NEG_INFINITY),
            (false, true) => x.equal(f64::INFINITY),
            (false, false) => call.draft.flag(false).expand(x.sizes()),
        },
    )
}
