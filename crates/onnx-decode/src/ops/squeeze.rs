//! `Squeeze` and `Unsqueeze`. Where only the run knows their axes, they become a reshape.

use unspool_ir::limits::MAX_RANK;
use unspool_ir::{Draft, Var, ensure, error};

use super::{Outputs, one};
use crate::call::Call;

/// Each axis of unknown size doubles the branches that a `Squeeze` without axes needs.
const MAX_UNDECIDED_AXES: usize = 5;

/// The positions whose flag is true, if all flags are known.
fn known_axes<'g>(call: &Call<'_, 'g>, listed: &[Var<'g>]) -> Option<Vec<usize>> {
    let mut axes = Vec::new();
    for (axis, &flag) in listed.iter().enumerate() {
        if call.number(flag)? != 0 {
            axes.push(axis);
        }
    }
    Some(axes)
}

/// For each position, how many flags before it are false.
fn unlisted_before<'g>(call: &Call<'_, 'g>, listed: &[Var<'g>]) -> Vec<Var<'g>> {
    let mut counts = Vec::new();
    let mut count = call.draft.int(0);
    for flag in listed {
        counts.push(count);
        count = count + flag.select(0, 1);
    }
    counts
}

/// Removes the `count` axes whose flag is true. Their sizes must be 1.
pub(super) fn without_axes<'g>(
    call: &Call<'_, 'g>,
    x: Var<'g>,
    listed: &[Var<'g>],
    count: usize,
) -> Var<'g> {
    if let Some(axes) = known_axes(call, listed) {
        return axes.into_iter().rev().fold(x, Var::squeeze);
    }
    let places = unlisted_before(call, listed);
    let size_at = |place: usize| {
        let mut size = call.draft.int(1);
        for (axis, &is_listed) in listed.iter().enumerate() {
            let lands_here = places[axis].equal(place) & !is_listed;
            size = lands_here.select(x.size(axis), size);
        }
        size
    };
    x.reshape((0..listed.len() - count).map(size_at))
}

pub(super) fn squeeze<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let x = call.input(0)?;
    if let Some(axes) = call.list("axes", 1)?.filter(|axes| !axes.is_empty()) {
        let listed = call.listed(&axes, x.rank())?;
        return one(without_axes(call, x, &listed, axes.len()));
    }
    let shape = call.draft.shape(x);
    let undecided = shape.iter().filter(|dim| dim.fixed().is_none()).count();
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
        rank <= MAX_RANK,
        Limit,
        "a tensor of rank {rank} exceeds the limit"
    );
    let listed = call.listed(&axes, rank)?;
    if let Some(axes) = known_axes(call, &listed) {
        return one(axes.into_iter().fold(x, Var::unsqueeze));
    }
    // New axes at the end look up one size past the last.
    let mut own_sizes = x.sizes();
    own_sizes.push(call.draft.int(1));
    let own_sizes = call.g.stack(0, &own_sizes);
    let sizes = listed
        .iter()
        .zip(unlisted_before(call, &listed))
        .map(|(is_new, own_axis)| is_new.select(1, own_sizes.gather(0, own_axis)));
    one(x.reshape(sizes))
}
