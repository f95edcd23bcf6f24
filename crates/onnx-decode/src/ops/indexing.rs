//! Gathers, scatters and their kin.

use unspool_ir::internal::VarInternals;
use unspool_ir::{DType, Op, Reduction, Result, Var, bail, ensure};

use super::{Outputs, one};
use crate::call::Call;

fn indices<'g>(call: &Call<'_, 'g>, rank: usize) -> Result<Var<'g>> {
    let indices = call.ranked(1, rank)?;
    ensure!(
        indices.dtype().is_integer(),
        Invalid,
        "expected integer indices, found {}",
        indices.dtype()
    );
    Ok(indices.cast(DType::I64))
}

pub(super) fn gather_elements<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let (x, indices) = (call.input(0)?, indices(call, 0)?);
    let axis = call.axis("axis", 0, x.rank())?;
    // ONNX does not broadcast here: the indices may be shorter than the data on any axis.
    let others = (0..x.rank()).filter(|&other| other != axis);
    one(others
        .fold(x, |x, other| x.slice(other, 0, indices.size(other)))
        .gather_along(axis, indices))
}

/// `x` with the axes that tuples of indices address merged into the first, and each tuple as one index into that.
fn flat_indices<'g>(
    call: &Call<'_, 'g>,
    x: Var<'g>,
    batch_axes: usize,
) -> Result<(Var<'g>, Var<'g>)> {
    let tuples = indices(call, batch_axes + 1)?;
    let rank = tuples.rank() - 1;
    let Some(depth) = call.draft.dim(tuples, rank).size() else {
        bail!(Unsupported, "the length of an index must be known")
    };
    let addressed = batch_axes + depth;
    ensure!(
        (1..=x.rank()).contains(&addressed),
        Invalid,
        "cannot index {addressed} axes of {}",
        call.draft.ty(x)
    );
    let flat = (0..addressed).fold(call.draft.int(0), |flat, axis| {
        let positions = call.g.range(x.size(axis));
        // Looking each index up checks it and counts a negative one from the end.
        let own = axis
            .checked_sub(batch_axes)
            .map(|part| positions.gather(0, tuples.gather(rank, part)));
        flat * x.size(axis) + own.unwrap_or_else(|| positions.widen_to(rank - axis))
    });
    Ok((x.flatten(0, addressed - 1), flat))
}

pub(super) fn gather_nd<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let x = call.input(0)?;
    let (rows, indices) = flat_indices(call, x, call.axis("batch_dims", 0, x.rank())?)?;
    one(rows.gather(0, indices))
}

fn scatter<'g>(
    call: &Call<'_, 'g>,
    axis: usize,
    x: Var<'g>,
    indices: Var<'g>,
    updates: Var<'g>,
) -> Result<Var<'g>> {
    let with = |reduction, x, updates| {
        call.draft
            .apply(Op::Scatter(axis, reduction), &[x, indices, updates])
    };
    Ok(match call.text("reduction", "none").as_str() {
        "none" => with(None, x, updates),
        "add" => with(Some(Reduction::Sum), x, updates),
        "mul" => with(Some(Reduction::Product), x, updates),
        "max" => with(Some(Reduction::Max), x, updates),
        "min" => with(Some(Reduction::Min), x, updates),
        "mean" => {
            let [present, added] =
                [x, updates].map(|like| like.scalar_like(1).expand(like.sizes()));
            let (total, count) = (
                with(Some(Reduction::Sum), x, updates),
                with(Some(Reduction::Sum), present, added),
            );
            if x.dtype().is_float() {
                total / count
            } else {
                (total - total.modulo(count)) / count
            }
        }
        other => bail!(Unsupported, "the reduction '{other}' is not supported"),
    })
}

pub(super) fn scatter_elements<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let x = call.input(0)?;
    one(scatter(
        call,
        call.axis("axis", 0, x.rank())?,
        x,
        indices(call, 0)?,
        call.input(2)?,
    )?)
}

pub(super) fn scatter_nd<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let x = call.input(0)?;
    let (rows, indices) = flat_indices(call, x, 0)?;
    let count = x.size_product(indices.sizes());
    let sizes: Vec<_> = [count]
        .into_iter()
        .chain(rows.sizes().into_iter().skip(1))
        .collect();
    let indices = indices
        .reshape([count])
        .widen_to(rows.rank())
        .expand(sizes.clone());
    one(scatter(call, 0, rows, indices, call.input(2)?.reshape(sizes))?.reshape(x.sizes()))
}

pub(super) fn one_hot<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let (indices, values) = (call.input(0)?.cast(DType::I64), call.input(2)?);
    let depth = call.scalar(call.input(1)?.cast(DType::I64))?;
    let axis = call.axis("axis", -1, indices.rank() + 1)?;
    let hot = indices
        .lt(0)
        .select(indices + depth, indices)
        .unsqueeze(axis);
    one(hot
        .equal(call.g.range(depth).widen_to(indices.rank() + 1 - axis))
        .select(values.gather(0, 1), values.gather(0, 0)))
}

pub(super) fn reverse_sequence<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let (x, lengths) = (call.ranked(0, 2)?, indices(call, 1)?);
    let time = call.axis("time_axis", 0, 2)?;
    ensure!(
        call.int("batch_axis", 1) == 1 - time as i64,
        Invalid,
        "time and the batch must be the first two axes"
    );
    let lengths = call.draft.check(
        lengths,
        lengths.ge(0) & lengths.le(x.size(time)),
        "the lengths do not fit the time axis",
    );
    let (steps, lengths) = (
        call.g.range(x.size(time)).unsqueeze(1 - time),
        lengths.unsqueeze(time),
    );
    one(x.gather_along(
        time,
        steps
            .lt(lengths)
            .select(lengths - 1 - steps, steps)
            .widen_to(x.rank()),
    ))
}
