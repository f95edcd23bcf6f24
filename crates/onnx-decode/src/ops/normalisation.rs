//! The operators that centre or scale a tensor by its statistics.

use unspool_ir::internal::VarInternals;
use unspool_ir::{DType, Lanes, Op, Real, Var, bail, ensure};

use super::{Outputs, one, wide};
use crate::call::{Call, resolve_axes};

/// The default of `epsilon` in ONNX's own operators.
pub(super) const EPSILON: f32 = 1e-5;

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
    let scale = parameter(1)? / (parameter(4)? + call.float("epsilon", EPSILON)).sqrt();
    let spread = |parameter: Var<'g>| parameter.widen_to(x.rank() - 1);
    let centred = wide(x) - spread(parameter(3)?);
    let y = centred * spread(scale) + spread(parameter(2)?);
    one(y.cast(x.dtype()))
}

/// Normalises the axes from `first` on together.
fn normalized<'g>(call: &Call<'_, 'g>, x: Var<'g>, first: usize, epsilon: f32) -> Var<'g> {
    let op = Op::Lanes(
        first,
        Lanes::Normalize {
            epsilon: Real(call.float("epsilon", epsilon)),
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
        normalized(call, x, 2, EPSILON) * call.input(1)?.widen_to(x.rank() - 1)
            + call.input(2)?.widen_to(x.rank() - 1),
    )
}

/// `epsilon` is the attribute's default.
pub(super) fn layer_norm<'g>(call: &Call<'_, 'g>, epsilon: f32) -> Outputs<'g> {
    let x = call.input(0)?;
    let axis = call.axis("axis", -1, x.rank())?;
    let scaled = normalized(call, x, axis, epsilon) * call.input(1)?;
    let mut outputs = vec![call.optional(2).map_or(scaled, |bias| scaled + bias)];
    if call.wants(1) || call.wants(2) {
        let lanes = x.cast(DType::F32).flatten(axis, -1);
        let mean = lanes.mean(axis);
        let deviations = lanes - mean.unsqueeze(axis);
        let spread = ((deviations * deviations).mean(axis) + call.float("epsilon", epsilon)).sqrt();
        outputs.extend([mean, 1 / spread].map(|statistic| statistic.widen_to(x.rank())));
    }
    Ok(outputs)
}

pub(super) fn group_norm<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let x = call.ranked(0, 2)?;
    let groups = call.positive("num_groups", None)?;
    let grouped = x.unflatten(1, [call.draft.int(groups as i64), x.size(1) / groups]);
    let normalized = normalized(call, grouped, 2, EPSILON);
    let scale = call.of_rank(1, 1)?;
    let bias = call.of_rank(2, 1)?;
    let affine = |x: Var<'g>| {
        let rank = x.rank().saturating_sub(1);
        x * scale.widen_to(rank) + bias.widen_to(rank)
    };
    // Opset 18 has one weight for each group, and opset 21 one for each channel.
    let is_per_group = match call.draft.dim(scale, 0).size() {
        Some(count) => count == groups,
        None => call.opset < 21,
    };
    one(if is_per_group {
        affine(normalized).reshape(x.sizes())
    } else {
        affine(normalized.reshape(x.sizes()))
    })
}

/// The mean over these axes, which are kept.
fn mean_over(x: Var<'_>, axes: impl IntoIterator<Item = usize>) -> Var<'_> {
    axes.into_iter()
        .fold(x, |x, axis| x.mean(axis).unsqueeze(axis))
}

/// The second result is the factor that it scales by. `epsilon` is the attribute's default.
pub(super) fn rms_norm<'g>(call: &Call<'_, 'g>, epsilon: f32) -> Outputs<'g> {
    let x = wide(call.input(0)?);
    let scale = call.input(1)?;
    let first = call.axis("axis", -1, x.rank())?;
    let root = (mean_over(x * x, first..x.rank()) + call.float("epsilon", epsilon)).sqrt();
    Ok(vec![(x / root).cast(scale.dtype()) * scale, 1 / root])
}

pub(super) fn lp_norm<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let given = call.input(0)?;
    let axis = call.axis("axis", -1, given.rank())?;
    // With the largest element at 1, the squares neither overflow nor vanish.
    let largest = wide(given).abs().max(axis).unsqueeze(axis);
    let is_usable = largest.gt(0) & largest.lt(f64::INFINITY);
    let x = wide(given) / is_usable.select(largest, 1);
    let norm = match call.int("p", 2) {
        1 => x.abs().sum(axis),
        2 => (x * x).sum(axis).sqrt(),
        other => bail!(Unsupported, "expected p to be 1 or 2, found {other}"),
    };
    let norm = norm.unsqueeze(axis);
    one((x / norm.equal(0).select(1, norm)).cast(given.dtype()))
}

pub(super) fn mean_variance_norm<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let given = call.input(0)?;
    let listed = call.ints("axes").unwrap_or(&[0, 2, 3]);
    let mut axes = resolve_axes(listed, given.rank())?;
    if axes.is_empty() {
        axes.extend(0..given.rank());
    }
    let centred = wide(given) - mean_over(wide(given), axes.iter().copied());
    let spread = mean_over(centred * centred, axes).sqrt();
    one((centred / (spread + call.float("epsilon", 1e-9))).cast(given.dtype()))
}
