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
    if addressed == 0 {
        // A tuple of no indices addresses the whole tensor.
        return Ok((
            x.unsqueeze(0),
            call.g
                .zeros(DType::I64, (0..rank).map(|axis| tuples.size(axis))),
        ));
    }
    ensure!(
        addressed <= x.rank(),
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
            let total = with(Some(Reduction::Sum), x, updates);
            let count = with(Some(Reduction::Sum), present, added);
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
    let depth = call.index(1)?;
    let axis = call.axis("axis", -1, indices.rank() + 1)?;
    let hot = indices
        .lt(0)
        .select(indices + depth, indices)
        .unsqueeze(axis);
    let classes = call.g.range(depth).widen_to(indices.rank() + 1 - axis);
    let is_hot = hot.equal(classes);
    one(is_hot.select(values.gather(0, 1), values.gather(0, 0)))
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
    let steps = call.g.range(x.size(time)).unsqueeze(1 - time);
    let lengths = lengths.unsqueeze(time);
    let sources = steps.lt(lengths).select(lengths - 1 - steps, steps);
    one(x.gather_along(time, sources.widen_to(x.rank())))
}

pub(super) fn tensor_scatter<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let cache = call.ranked(0, 2)?;
    let update = call.of_rank(1, cache.rank())?;
    let axis = call.axis("axis", -2, cache.rank())?;
    ensure!(
        axis > 0,
        Invalid,
        "axis 0 is the batch, and cannot be written along"
    );
    let first = call.optional(2).map_or(call.draft.int(0), |first| {
        first.cast(DType::I64).widen_to(cache.rank())
    });
    let places = first
        + call
            .g
            .range(update.size(axis))
            .widen_to(cache.rank() - axis);
    let places = if call.choice("mode", &[("linear", false), ("circular", true)])? {
        places.modulo(cache.size(axis))
    } else {
        call.draft
            .check(places, first.ge(0), "a write index is negative")
    };
    one(cache.scatter(axis, places.expand(update.sizes()), update))
}

/// The positions at which a boolean vector is true.
fn true_positions(flags: Var<'_>) -> Var<'_> {
    let counted = flags.cast(DType::I64);
    let count = counted.sum(0);
    let so_far = counted.cumsum(0);
    let positions = flags.builder().range(flags.size(0));
    // The false ones go after the true ones, so that no two positions meet.
    let places = flags.select(so_far - 1, count + positions - so_far);
    positions.scatter(0, places, positions).slice(0, 0, count)
}

pub(super) fn non_zero<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let flags = call.input(0)?.cast(DType::Bool);
    if flags.rank() == 0 {
        return one(call
            .g
            .zeros(DType::I64, [call.draft.int(0), flags.cast(DType::I64)]));
    }
    let mut rest = true_positions(flags.flatten(0, -1));
    let mut indices = Vec::new();
    for axis in (1..flags.rank()).rev() {
        let size = flags.size(axis).maximum(1);
        indices.insert(0, rest % size);
        rest = rest / size;
    }
    indices.insert(0, rest);
    one(call.g.stack(0, &indices))
}

pub(super) fn compress<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let x = call.ranked(0, 1)?;
    let chosen = true_positions(call.of_rank(1, 1)?.cast(DType::Bool));
    one(match call.optional_int("axis") {
        Some(axis) => x.gather(axis, chosen),
        None => x.flatten(0, -1).gather(0, chosen),
    })
}

/// For each element of a matrix like the last two axes of `x`, how far above the main diagonal it is.
fn diagonals(x: Var<'_>) -> Var<'_> {
    let g = x.builder();
    g.range(x.size(-1)) - g.range(x.size(-2)).unsqueeze(1)
}

pub(super) fn trilu<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let x = call.ranked(0, 2)?;
    let edge = call.optional_index(1)?.unwrap_or(call.draft.int(0));
    let is_kept = if call.flag("upper", true) {
        diagonals(x).ge(edge)
    } else {
        diagonals(x).le(edge)
    };
    one(is_kept.select(x, 0))
}

pub(super) fn eye_like<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let x = call.of_rank(0, 2)?;
    one(diagonals(x)
        .equal(call.int("k", 0))
        .cast(call.dtype("dtype", x.dtype())?))
}
