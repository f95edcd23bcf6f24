//! The `Reduce...` operators.

use std::collections::HashSet;

use unspool_ir::internal::VarInternals;
use unspool_ir::{DType, Lanes, Op, Reduction, Result, Var};

use super::squeeze::without_axes;
use super::{Outputs, one, wide};
use crate::call::{Call, resolve_axis};

/// The axes that a `Reduce...` node works on.
struct Reducer<'a, 'g> {
    call: &'a Call<'a, 'g>,
    listed: Vec<Var<'g>>,
    count: usize,
}

impl<'a, 'g> Reducer<'a, 'g> {
    fn new(call: &'a Call<'a, 'g>) -> Result<(Self, Var<'g>)> {
        let x = call.input(0)?;
        let mut axes = call.list("axes", 1)?.unwrap_or_default();
        if axes.is_empty() && !call.flag("noop_with_empty_axes", false) {
            axes = call.first_axes(x.rank());
        }
        // An axis may be listed twice, or from both ends.
        let mut seen = HashSet::new();
        axes.retain(|&axis| {
            let known = call.draft.content(axis).fixed();
            let resolved = known.and_then(|axis| resolve_axis(axis, x.rank()).ok());
            resolved.is_none_or(|axis| seen.insert(axis))
        });
        Ok((
            Self {
                call,
                listed: call.listed(&axes, x.rank())?,
                count: axes.len(),
            },
            x,
        ))
    }

    /// Keeps the axes, with size 1.
    fn apply(&self, x: Var<'g>, reduction: Reduction) -> Var<'g> {
        let reduce = |x, axis| {
            self.call
                .draft
                .apply(Op::Lanes(axis, Lanes::Reduce(reduction)), &[x])
        };
        self.listed
            .iter()
            .enumerate()
            .rev()
            .fold(x, |x, (axis, &flag)| {
                self.call.when(flag, x, |x| reduce(x, axis))
            })
    }

    fn finish(&self, reduced: Var<'g>, like: Var<'g>) -> Outputs<'g> {
        let reduced = reduced.cast(like.dtype());
        one(if self.call.flag("keepdims", true) {
            reduced
        } else {
            without_axes(self.call, reduced, &self.listed, self.count)
        })
    }
}

pub(super) fn reduce<'g>(call: &Call<'_, 'g>, reduction: Reduction) -> Outputs<'g> {
    let (reducer, x) = Reducer::new(call)?;
    if x.dtype() == DType::Bool {
        return reducer.finish(reducer.apply(x.cast(DType::I32), reduction).gt(0), x);
    }
    reducer.finish(reducer.apply(wide(x), reduction), x)
}

pub(super) fn reduce_mean<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let (reducer, x) = Reducer::new(call)?;
    let listed = reducer
        .listed
        .iter()
        .enumerate()
        .filter(|(_, flag)| call.number(**flag) != Some(0));
    let count = x.size_product(listed.map(|(axis, flag)| flag.select(x.size(axis), 1)));
    // The sum of narrow integers may wrap where their mean does not.
    let terms = if x.dtype().is_integer() {
        x.cast(DType::I64)
    } else {
        wide(x)
    };
    let total = reducer.apply(terms, Reduction::Sum);
    reducer.finish(total / count.cast(total.dtype()), x)
}

fn as_float(x: Var<'_>) -> Var<'_> {
    if x.dtype().is_float() {
        wide(x)
    } else {
        x.cast(DType::F64)
    }
}

/// The sum of a function of each element.
pub(super) fn sum_of<'g>(call: &Call<'_, 'g>, term: fn(Var<'g>) -> Var<'g>) -> Outputs<'g> {
    let (reducer, x) = Reducer::new(call)?;
    reducer.finish(reducer.apply(term(wide(x)), Reduction::Sum), x)
}

pub(super) fn reduce_l2<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let (reducer, x) = Reducer::new(call)?;
    let squares = as_float(x) * as_float(x);
    reducer.finish(reducer.apply(squares, Reduction::Sum).sqrt(), x)
}

pub(super) fn reduce_log_sum<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let (reducer, x) = Reducer::new(call)?;
    reducer.finish(reducer.apply(as_float(x), Reduction::Sum).log(), x)
}

pub(super) fn reduce_log_sum_exp<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let (reducer, x) = Reducer::new(call)?;
    let largest = reducer.apply(as_float(x), Reduction::Max);
    let shift = largest.abs().lt(f64::INFINITY).select(largest, 0);
    reducer.finish(
        reducer
            .apply((as_float(x) - shift).exp(), Reduction::Sum)
            .log()
            + shift,
        x,
    )
}
