//! Constants, and the operators that take sizes, axes or bounds.

use unspool_ir::internal::VarInternals;
use unspool_ir::limits::MAX_SIZE;
use unspool_ir::{DType, Draft, PadMode, Result, Tensor, Var, bail, ensure, error};

use super::{Outputs, one};
use crate::call::{Call, resolve_axis};

/// Each axis of unknown size doubles the branches that a `Squeeze` without axes needs.
const MAX_UNDECIDED_AXES: usize = 5;

pub(super) fn constant<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let Some(attribute) = call.node.attribute.first() else {
        bail!(Damaged, "it has no value")
    };
    let name = attribute.name.as_str();
    one(match name {
        "value" => {
            let tensor = call
                .tensor(name)
                .ok_or_else(|| error!(Damaged, "it has no value"))?;
            call.importer.tensor(tensor, false)?
        }
        "value_float" => call.g.constant(call.float(name, 0.0)),
        "value_int" => call.g.constant(call.required_int(name)?),
        "value_floats" => call.g.tensor(call.floats(name)),
        "value_ints" => call.g.tensor(call.required_ints(name)?),
        other => bail!(
            Unsupported,
            "a constant given as '{other}' is not supported"
        ),
    })
}

pub(super) fn constant_of_shape<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let value = match call.tensor("value") {
        Some(tensor) => call.scalar(call.importer.tensor(tensor, false)?)?,
        None => call.g.constant(0.0_f32),
    };
    one(value.expand(call.scalars(call.input(0)?)?))
}

pub(super) fn shape<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let sizes = call.input(0)?.sizes();
    let rank = sizes.len() as i64;
    let [start, end] = [call.int("start", 0), call.int("end", rank)]
        .map(|at| if at < 0 { at + rank } else { at }.clamp(0, rank));
    one(match &sizes[start as usize..end.max(start) as usize] {
        [] => call.g.tensor(Tensor::zeros(DType::I64, [0])?),
        sizes => call.g.stack(0, sizes),
    })
}

pub(super) fn range<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let dtype = call.input(0)?.dtype();
    let wide = if dtype.is_integer() {
        DType::I64
    } else if dtype == DType::F16 {
        DType::F32
    } else {
        dtype
    };
    let operand = |index| call.scalar(call.input(index)?.cast(wide));
    let (start, limit, step) = (operand(0)?, operand(1)?, operand(2)?);
    let count = match call.number(step) {
        Some(step) if step.unsigned_abs() <= MAX_SIZE as u64 => {
            (limit - start + (step - step.signum())) / step
        }
        // Rounding up by adding such a step could wrap.
        _ if dtype.is_integer() => {
            let distance = limit - start;
            let advances = distance.sign().equal(step.sign());
            advances.select((distance - step.sign()) / step + 1, 0)
        }
        _ => ((limit - start) / step).ceil().cast(DType::I64),
    };
    one((call.g.range(count.maximum(0)).cast(wide) * step + start).cast(dtype))
}

/// Merges the axes before `axis`, and those from it on.
pub(super) fn as_matrix(x: Var<'_>, axis: i64) -> Result<Var<'_>> {
    let sizes = x.sizes();
    let (rows, columns) = sizes.split_at(if axis == sizes.len() as i64 {
        sizes.len()
    } else {
        resolve_axis(axis, sizes.len())?
    });
    Ok(x.reshape([rows, columns].map(|sizes| x.size_product(sizes.iter().copied()))))
}

pub(super) fn expand<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let (x, wanted) = (call.input(0)?, call.scalars(call.input(1)?)?);
    let size = |back: usize| match (
        x.rank().checked_sub(back),
        wanted.len().checked_sub(back).map(|at| wanted[at]),
    ) {
        (Some(axis), Some(size)) if call.number(size) != Some(1) => {
            let (own, content) = (call.draft.dim(x, axis), call.draft.content(size));
            if own.is(1) || own == content {
                size
            } else {
                size.equal(1).select(x.size(axis), size)
            }
        }
        (Some(axis), _) => x.size(axis),
        (None, size) => size.unwrap_or(x),
    };
    one(x.expand((1..=x.rank().max(wanted.len())).rev().map(size)))
}

pub(super) fn tile<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let (x, repeats) = (call.input(0)?, call.scalars(call.input(1)?)?);
    ensure!(
        repeats.len() == x.rank(),
        Invalid,
        "expected {} repeats, found {}",
        x.rank(),
        repeats.len()
    );
    one(repeats
        .into_iter()
        .enumerate()
        .filter(|(_, count)| call.number(*count) != Some(1))
        .fold(x, |x, (axis, count)| {
            let sizes = x.sizes();
            let (before, after) = sizes.split_at(axis.min(sizes.len()));
            x.unsqueeze(axis)
                .expand([before, &[count], after].concat())
                .flatten(axis, axis + 1)
        }))
}

pub(super) fn transpose<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let x = call.input(0)?;
    one(match call.ints("perm") {
        Some(order) => x.permute(
            order
                .iter()
                .map(|&axis| resolve_axis(axis, x.rank()))
                .collect::<Result<Vec<_>>>()?,
        ),
        None => x.permute((0..x.rank()).rev()),
    })
}

/// For each position, how many flags before it are false.
fn unlisted_before<'g>(call: &Call<'_, 'g>, listed: &[Var<'g>]) -> Vec<Var<'g>> {
    listed
        .iter()
        .scan(call.draft.int(0), |count, flag| {
            Some(std::mem::replace(count, *count + flag.select(0, 1)))
        })
        .collect()
}

/// Removes the `count` axes whose flag is true. Their sizes must be 1.
pub(super) fn without_axes<'g>(
    call: &Call<'_, 'g>,
    x: Var<'g>,
    listed: &[Var<'g>],
    count: usize,
) -> Var<'g> {
    if let Some(flags) = listed
        .iter()
        .map(|&flag| call.number(flag))
        .collect::<Option<Vec<_>>>()
    {
        return (0..flags.len())
            .rev()
            .filter(|&axis| flags[axis] != 0)
            .fold(x, Var::squeeze);
    }
    let places = unlisted_before(call, listed);
    let size = |place: usize| {
        let pick = |size, axis: usize| {
            (places[axis].equal(place) & !listed[axis]).select(x.size(axis), size)
        };
        (0..listed.len()).fold(call.draft.int(1), pick)
    };
    x.reshape((0..listed.len() - count).map(size))
}

pub(super) fn squeeze<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let x = call.input(0)?;
    if let Some(axes) = call.list("axes", 1)?.filter(|axes| !axes.is_empty()) {
        return one(without_axes(
            call,
            x,
            &call.listed(&axes, x.rank())?,
            axes.len(),
        ));
    }
    let undecided = call
        .draft
        .shape(x)
        .iter()
        .filter(|dim| dim.fixed().is_none())
        .count();
    ensure!(
        undecided <= MAX_UNDECIDED_AXES,
        Unsupported,
        "with {undecided} axes of unknown size, it must list its axes"
    );
    Ok(squeeze_before(call.draft, x, x.rank()))
}

/// Removes every axis of size 1 before `end`.
fn squeeze_before<'g>(draft: &'g Draft, x: Var<'g>, end: usize) -> Vec<Var<'g>> {
    let Some(axis) = end.checked_sub(1) else {
        return vec![x];
    };
    let rest = |is_one| squeeze_before(draft, if is_one { x.squeeze(axis) } else { x }, axis);
    draft.dim(x, axis).fixed().map_or_else(
        || draft.branch(x.size(axis).equal(1), rest),
        |size| rest(size == 1),
    )
}

pub(super) fn unsqueeze<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let x = call.input(0)?;
    let axes = call
        .list("axes", 1)?
        .ok_or_else(|| error!(Damaged, "its axes are missing"))?;
    let rank = x.rank() + axes.len();
    ensure!(
        rank <= unspool_ir::limits::MAX_RANK,
        Limit,
        "a tensor of rank {rank} exceeds the limit"
    );
    let listed = call.listed(&axes, rank)?;
    if let Some(flags) = listed
        .iter()
        .map(|&flag| call.number(flag))
        .collect::<Option<Vec<_>>>()
    {
        return one((0..rank)
            .filter(|&axis| flags[axis] != 0)
            .fold(x, Var::unsqueeze));
    }
    let sizes = call
        .g
        .stack(0, &[x.sizes(), vec![call.draft.int(1)]].concat());
    one(x.reshape(
        listed
            .iter()
            .zip(unlisted_before(call, &listed))
            .map(|(flag, own)| flag.select(1, sizes.gather(0, own))),
    ))
}

fn first_axes<'g>(call: &Call<'_, 'g>, count: usize) -> Vec<Var<'g>> {
    (0..count as i64).map(|axis| call.draft.int(axis)).collect()
}

pub(super) fn slice<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let x = call.input(0)?;
    let (Some(starts), Some(ends)) = (call.list("starts", 1)?, call.list("ends", 2)?) else {
        bail!(Damaged, "its starts or ends are missing")
    };
    let axes = call
        .list("axes", 3)?
        .unwrap_or_else(|| first_axes(call, starts.len()));
    let steps = call
        .list("steps", 4)?
        .unwrap_or_else(|| vec![call.draft.int(1); starts.len()]);
    let spread = |values: &[Var<'g>], default| {
        call.by_axis(&axes, x.rank(), values, call.draft.int(default))
    };
    let (starts, ends, steps) = (
        spread(&starts, 0)?,
        spread(&ends, i64::MAX)?,
        spread(&steps, 1)?,
    );
    one(
        (0..x.rank()).fold(x, |x, axis| match (starts[axis], ends[axis], steps[axis]) {
            (Some(start), Some(end), Some(step)) => x.slice_by(axis, start, end, step),
            _ => x,
        }),
    )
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
    let ends: Vec<_> = sizes
        .iter()
        .scan(call.draft.int(0), |end, &size| {
            Some(*end + size).inspect(|&next| *end = next)
        })
        .collect();
    let adds_up = sizes
        .iter()
        .fold(ends.last().unwrap_or(&whole).equal(whole), |all, size| {
            all & size.ge(0)
        });
    let x = call.draft.check(
        x,
        adds_up,
        "the sizes of the pieces do not add up to that of the axis",
    );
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
        .unwrap_or_else(|| first_axes(call, x.rank()));
    ensure!(
        pads.len() == 2 * axes.len(),
        Invalid,
        "expected {} pads, found {}",
        2 * axes.len(),
        pads.len()
    );
    let value = match call
        .optional(2)
        .filter(|&value| !call.draft.dim(value, 0).is(0))
    {
        Some(value) => call.scalar(value)?,
        None => call
            .g
            .tensor(Tensor::scalar(call.float("value", 0.0)).cast(x.dtype())),
    };
    let mode = match call.text("mode", "constant").as_str() {
        "constant" => None,
        "edge" => Some(PadMode::Edge),
        "reflect" => Some(PadMode::Reflect),
        "wrap" => Some(PadMode::Wrap),
        other => bail!(Unsupported, "the mode '{other}' is not supported"),
    };
    let spread = |values: &[Var<'g>]| call.by_axis(&axes, x.rank(), values, call.draft.int(0));
    let amounts = spread(&pads[..axes.len()])?
        .into_iter()
        .zip(spread(&pads[axes.len()..])?);
    for (axis, amounts) in amounts.enumerate() {
        let (Some(mut before), Some(mut after)) = amounts else {
            continue;
        };
        if [before, after]
            .iter()
            .any(|&amount| !call.draft.content(amount).is_natural())
        {
            // Cutting more than the axis has eats into the padding at its other end.
            let size = x.size(axis);
            x = x.slice(
                axis,
                (-before).maximum(0),
                (size + after.minimum(0)).maximum(0),
            );
            let added = |own: Var<'g>, other: Var<'g>| (own + (size + other).minimum(0)).maximum(0);
            (before, after) = (added(before, after), added(after, before));
        }
        if [before, after]
            .iter()
            .any(|&amount| call.number(amount) != Some(0))
        {
            x = mode.map_or_else(
                || x.pad(axis, before, after, value),
                |mode| x.pad_with(axis, before, after, mode),
            );
        }
    }
    one(x)
}

/// Whether the channels of a block are apart in the depth (`DCR`), or else side by side (`CRD`).
fn is_block_major(call: &Call) -> Result<bool> {
    call.choice("mode", &[("DCR", true), ("CRD", false)])
}

pub(super) fn depth_to_space<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let x = call.of_rank(0, 4)?;
    let block = call.draft.int(call.positive("blocksize", None)? as i64);
    let channels = x.size(1) / (block * block);
    let spread = if is_block_major(call)? {
        x.unflatten(1, [block, block, channels])
            .permute([0, 3, 4, 1, 5, 2])
    } else {
        x.unflatten(1, [channels, block, block])
            .permute([0, 1, 4, 2, 5, 3])
    };
    one(spread.flatten(4, 5).flatten(2, 3))
}

pub(super) fn space_to_depth<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let x = call.of_rank(0, 4)?;
    let block = call.draft.int(call.positive("blocksize", None)? as i64);
    let blocks = x
        .unflatten(3, [x.size(3) / block, block])
        .unflatten(2, [x.size(2) / block, block]);
    let order = if is_block_major(call)? {
        [0, 3, 5, 1, 2, 4]
    } else {
        [0, 1, 3, 5, 2, 4]
    };
    one(blocks.permute(order).flatten(1, 3))
}
