//! `Slice`, `Split` and `Pad`, which cut or extend axes.

use unspool_ir::{PadMode, Result, Tensor, Var, bail, ensure, error};

use super::{Outputs, one};
use crate::call::Call;

pub(super) const PIECES_DO_NOT_ADD_UP: &str =
    "the sizes of the pieces do not add up to that of the axis";

pub(super) fn slice<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let x = call.input(0)?;
    let (Some(starts), Some(ends)) = (call.list("starts", 1)?, call.list("ends", 2)?) else {
        bail!(Damaged, "its starts or ends are missing")
    };
    let axes = call
        .list("axes", 3)?
        .unwrap_or_else(|| call.first_axes(starts.len()));
    let steps = call
        .list("steps", 4)?
        .unwrap_or_else(|| vec![call.draft.int(1); starts.len()]);
    let by_axis = |values: &[Var<'g>], default| {
        call.by_axis(&axes, x.rank(), values, call.draft.int(default))
    };
    let starts = by_axis(&starts, 0)?;
    let ends = by_axis(&ends, i64::MAX)?;
    let steps = by_axis(&steps, 1)?;
    let mut y = x;
    for axis in 0..x.rank() {
        if let (Some(start), Some(end), Some(step)) = (starts[axis], ends[axis], steps[axis]) {
            y = y.slice_by(axis, start, end, step);
        }
    }
    one(y)
}

pub(super) fn split<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let (x, count) = (call.input(0)?, call.node.output.len());
    let axis = call.axis("axis", 0, x.rank())?;
    let whole = x.size(axis);
    let sizes = match call.list("split", 1)?.filter(|sizes| !sizes.is_empty()) {
        Some(sizes) => sizes,
        None if call.opset < 18 => vec![whole / count; count],
        None => {
            let part = (whole + count - 1) / count;
            (0..count)
                .map(|index| (whole - part * index).clip(0, part))
                .collect()
        }
    };
    Ok(pieces(call, x, axis, sizes))
}

/// Cuts an axis into pieces of these sizes.
pub(super) fn pieces<'g>(
    call: &Call<'_, 'g>,
    x: Var<'g>,
    axis: usize,
    sizes: Vec<Var<'g>>,
) -> Vec<Var<'g>> {
    let whole = x.size(axis);
    let mut ends = Vec::new();
    let mut end = call.draft.int(0);
    for &size in &sizes {
        end = end + size;
        ends.push(end);
    }
    let adds_up = ends.last().unwrap_or(&whole).equal(whole);
    let fit = sizes.iter().fold(adds_up, |all, size| all & size.ge(0));
    let x = call.draft.check(x, fit, PIECES_DO_NOT_ADD_UP);
    ends.iter()
        .zip(sizes)
        .map(|(&end, size)| x.slice(axis, end - size, end))
        .collect()
}

pub(super) fn pad<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let mut x = call.input(0)?;
    let pads = call
        .list("pads", 1)?
        .ok_or_else(|| error!(Damaged, "its pads are missing"))?;
    let axes = call
        .list("axes", 3)?
        .unwrap_or_else(|| call.first_axes(x.rank()));
    ensure!(
        pads.len() == 2 * axes.len(),
        Invalid,
        "expected {} pads, found {}",
        2 * axes.len(),
        pads.len()
    );
    let value = pad_value(call, x)?;
    let mode = pad_mode(call)?;
    let by_axis = |values: &[Var<'g>]| call.by_axis(&axes, x.rank(), values, call.draft.int(0));
    let befores = by_axis(&pads[..axes.len()])?;
    let afters = by_axis(&pads[axes.len()..])?;
    let may_be_negative = |amount| !call.draft.content(amount).is_natural();
    let is_zero = |amount| call.number(amount) == Some(0);
    for (axis, amounts) in befores.into_iter().zip(afters).enumerate() {
        let (Some(mut before), Some(mut after)) = amounts else {
            continue;
        };
        if may_be_negative(before) || may_be_negative(after) {
            (x, before, after) = cut_by_negative_pads(x, axis, before, after);
        }
        if is_zero(before) && is_zero(after) {
            continue;
        }
        x = match mode {
            Some(mode) => x.pad_with(axis, before, after, mode),
            None => x.pad(axis, before, after, value),
        };
    }
    one(x)
}

fn pad_value<'g>(call: &Call<'_, 'g>, x: Var<'g>) -> Result<Var<'g>> {
    let is_empty = |value| call.draft.dim(value, 0).is(0);
    if let Some(value) = call.optional(2).filter(|&value| !is_empty(value)) {
        return call.scalar(value);
    }
    let value = Tensor::scalar(call.float("value", 0.0));
    Ok(call.g.tensor(value.cast(x.dtype())))
}

/// `None` pads with a constant.
fn pad_mode(call: &Call) -> Result<Option<PadMode>> {
    Ok(match call.text("mode", "constant").as_str() {
        "constant" => None,
        "edge" => Some(PadMode::Edge),
        "reflect" => Some(PadMode::Reflect),
        "wrap" => Some(PadMode::Wrap),
        other => bail!(Unsupported, "the mode '{other}' is not supported"),
    })
}

/// What negative pads leave of `x`, and the padding that is still to go before and after it.
fn cut_by_negative_pads<'g>(
    x: Var<'g>,
    axis: usize,
    before: Var<'g>,
    after: Var<'g>,
) -> (Var<'g>, Var<'g>, Var<'g>) {
    let size = x.size(axis);
    let start = (-before).maximum(0);
    let end = (size + after.minimum(0)).maximum(0);
    let rest = x.slice(axis, start, end);
    // Cutting more than the axis has eats into the padding at its other end.
    let added = |own: Var<'g>, other: Var<'g>| (own + (size + other).minimum(0)).maximum(0);
    (rest, added(before, after), added(after, before))
}
