//! Activations, reductions, normalisation and `Gemm`.

use unspool_ir::internal::VarInternals;
use unspool_ir::{DType, Lanes, Op, Real, Reduction, Result, Var, bail, ensure};

use super::shapes::{as_matrix, without_axes};
use super::{Outputs, one};
use crate::call::Call;

/// Sums of float16 overflow easily, and an export would compute them in 16 bits.
fn wide(x: Var<'_>) -> Var<'_> {
    if x.dtype() == DType::F16 {
        x.cast(DType::F32)
    } else {
        x
    }
}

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

pub(super) fn gelu<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let x = call.input(0)?;
    match call.text("approximate", "none").as_str() {
        "none" => one(x.gelu()),
        "tanh" => one(x
            * 0.5
            * (((x + x * x * x * 0.044715) * std::f64::consts::FRAC_2_PI.sqrt()).tanh() + 1)),
        other => bail!(Unsupported, "the approximation '{other}' is not supported"),
    }
}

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

pub(super) fn dropout<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let mut x = call.input(0)?;
    if let Some(training) = call.optional(2) {
        let drops = call
            .optional(1)
            .map_or(Ok(call.draft.flag(true)), |ratio| {
                call.scalar(ratio).map(|ratio| ratio.gt(0))
            })?;
        x = call.draft.check(
            x,
            !(call.scalar(training)? & drops),
            "dropout in training mode is not supported",
        );
    }
    let kept = if call.opset < 10 {
        x.scalar_like(1)
    } else {
        call.draft.flag(true)
    };
    Ok(vec![x, kept.expand(x.sizes())])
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

pub(super) fn softmax<'g>(call: &Call<'_, 'g>, log: bool) -> Outputs<'g> {
    let x = call.input(0)?;
    let along = |x, axis| {
        call.draft
            .apply(Op::Lanes(axis, Lanes::Softmax { log }), &[x])
    };
    let axis = call.axis("axis", if call.opset < 13 { 1 } else { -1 }, x.rank())?;
    // Before opset 13, all the axes from that one on count as one.
    one(if call.opset < 13 && axis + 1 < x.rank() {
        along(as_matrix(x, axis as i64)?, 1).reshape(x.sizes())
    } else {
        along(x, axis)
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

pub(super) fn cumsum<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let x = call.input(0)?;
    let along = |x: Var<'g>, axis: usize| {
        let flip = |x: Var<'g>| {
            if call.flag("reverse", false) {
                x.reverse(axis)
            } else {
                x
            }
        };
        let shifted = if call.flag("exclusive", false) {
            flip(x).pad(axis, 1, 0, 0).slice(axis, 0, x.size(axis))
        } else {
            flip(x)
        };
        flip(shifted.cumsum(axis))
    };
    let listed = call.listed(&call.scalars(call.input(1)?)?, x.rank())?;
    one(listed
        .into_iter()
        .enumerate()
        .fold(x, |x, (axis, flag)| call.when(flag, x, |x| along(x, axis))))
}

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
            axes = (0..x.rank() as i64)
                .map(|axis| call.draft.int(axis))
                .collect();
        }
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

pub(super) fn reduce_l2<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let (reducer, x) = Reducer::new(call)?;
    reducer.finish(
        reducer
            .apply(as_float(x) * as_float(x), Reduction::Sum)
            .sqrt(),
        x,
    )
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

pub(super) fn batch_norm<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    ensure!(
        !call.flag("training_mode", false) && !call.wants(1),
        Unsupported,
        "training mode is not supported"
    );
    let x = call.ranked(0, 1)?;
    let parameter = |index| {
        call.input(index)
            .map(|parameter| parameter.cast(wide(x).dtype()))
    };
    let scale = parameter(1)? / (parameter(4)? + call.float("epsilon", 1e-5)).sqrt();
    let spread = |parameter: Var<'g>| parameter.widen_to(x.rank() - 1);
    one(((wide(x) - spread(parameter(3)?)) * spread(scale) + spread(parameter(2)?)).cast(x.dtype()))
}

/// Normalises the axes from `first` on together.
fn normalized<'g>(call: &Call<'_, 'g>, x: Var<'g>, first: usize) -> Var<'g> {
    let op = Op::Lanes(
        first,
        Lanes::Normalize {
            epsilon: Real(call.float("epsilon", 1e-5)),
        },
    );
    let lanes = call
        .draft
        .apply(op, &[wide(x).flatten(first, -1)])
        .cast(x.dtype());
    if first + 1 == x.rank() {
        lanes
    } else {
        lanes.reshape(x.sizes())
    }
}

pub(super) fn instance_norm<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let x = call.ranked(0, 3)?;
    one(
        normalized(call, x, 2) * call.input(1)?.widen_to(x.rank() - 1)
            + call.input(2)?.widen_to(x.rank() - 1),
    )
}

pub(super) fn layer_norm<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let x = call.input(0)?;
    let axis = call.axis("axis", -1, x.rank())?;
    let scaled = normalized(call, x, axis) * call.input(1)?;
    let mut outputs = vec![call.optional(2).map_or(scaled, |bias| scaled + bias)];
    if call.wants(1) || call.wants(2) {
        let lanes = x.cast(DType::F32).flatten(axis, -1);
        let mean = lanes.mean(axis);
        let deviations = lanes - mean.unsqueeze(axis);
        let spread = ((deviations * deviations).mean(axis) + call.float("epsilon", 1e-5)).sqrt();
        outputs.extend([mean, 1 / spread].map(|statistic| statistic.widen_to(x.rank())));
    }
    Ok(outputs)
}
