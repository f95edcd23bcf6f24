//! The operators that make a tensor from constants or sizes, and those that repeat or reorder axes.

use unspool_ir::internal::VarInternals;
use unspool_ir::limits::MAX_SIZE;
use unspool_ir::{DType, Result, Tensor, Var, bail, ensure, error};

use super::{Outputs, one};
use crate::call::{Call, resolve_axes, resolve_axis};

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
    let mut y = x;
    for (axis, count) in repeats.into_iter().enumerate() {
        if call.number(count) != Some(1) {
            let mut sizes = y.sizes();
            sizes.insert(axis.min(sizes.len()), count);
            y = y.unsqueeze(axis).expand(sizes).flatten(axis, axis + 1);
        }
    }
    one(y)
}

pub(super) fn transpose<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let x = call.input(0)?;
    one(match call.ints("perm") {
        Some(order) => x.permute(resolve_axes(order, x.rank())?),
        None => x.permute((0..x.rank()).rev()),
    })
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
