//! The plainest form of a gather or a slice.

use unspool_ir::{Dim, Draft, Lanes, Op, Reduction, Unary, Var};

use super::bounds::Bounds;
use super::views::{behind_views, like, scalar_of};

/// A check, as an export wrote it.
pub(super) struct ExportedCheck<'g> {
    pub condition: Var<'g>,
    /// The value whose node is named after the check.
    pub named: Option<Var<'g>>,
}

/// The check that an export turned into an index, which is out of range unless it holds.
fn behind_index(index: Var<'_>) -> Option<ExportedCheck<'_>> {
    let draft = Draft::of(index);
    let (op, operands) = draft.definition(behind_views(index))?;
    match op {
        Op::Lanes(_, Lanes::Reduce(Reduction::Sum)) => behind_index(operands[0]),
        Op::Gather(0) if draft.as_constant(operands[0])?.tensor.to_vec::<i64>() == [0] => {
            Some(ExportedCheck {
                named: Some(index),
                ..behind_index(operands[1])?
            })
        }
        Op::Cast(_) => {
            let (negation, negated) = draft.definition(operands[0])?;
            (negation == Op::Unary(Unary::Not)).then(|| ExportedCheck {
                condition: negated[0],
                named: None,
            })
        }
        _ => None,
    }
}

/// The check that a gather stands for.
pub(super) fn as_check<'g>(axis: usize, x: Var<'g>, index: Var<'g>) -> Option<ExportedCheck<'g>> {
    let picks_only_element = index.rank() == 0 && Draft::of(x).dim(x, axis).is(1);
    picks_only_element.then(|| behind_index(index))?
}

pub(super) fn squeezed(x: Var<'_>, axis: usize) -> Var<'_> {
    match Draft::of(x).definition(x) {
        Some((Op::Unsqueeze(inserted), inner)) if inserted == axis => inner[0],
        _ => x.squeeze(axis),
    }
}

pub(super) fn gather<'g>(
    bounds: &Bounds,
    axis: usize,
    [x, indices]: [Var<'g>; 2],
    result: Var<'g>,
) -> Option<Var<'g>> {
    let draft = Draft::of(x);
    let size = draft.dim(x, axis);
    let is_iota = |value| matches!(draft.definition(value), Some((Op::Iota, _)));
    if is_iota(indices) && draft.dim(indices, 0) == size {
        return Some(x);
    }
    let index = scalar_of(indices)?;
    let is_one = draft.shape(indices).iter().all(|dim| dim.is(1));
    let is_valid = bounds.is_index(&draft.content(index), &size);
    let picked = if is_valid && is_iota(x) {
        return Some(like(index, result));
    } else if is_valid && is_one && size.is(1) {
        squeezed(x, axis)
    } else if is_one && indices.rank() > 0 {
        x.gather(axis, index)
    } else {
        return None;
    };
    Some((0..indices.rank()).fold(picked, |picked, _| picked.unsqueeze(axis)))
}

/// Indices that differ only along the axis are those of a plain gather.
pub(super) fn gather_along<'g>(
    axis: usize,
    [x, mut indices]: [Var<'g>; 2],
    result: Var<'g>,
) -> Option<Var<'g>> {
    let draft = Draft::of(x);
    if let Some((Op::Expand, source)) = draft.definition(indices)
        && source[0].rank() == x.rank()
        && draft.dim(source[0], axis) == draft.dim(indices, axis)
    {
        indices = source[0];
    }
    let others = || (0..x.rank()).rev().filter(|&other| other != axis);
    let is_plain =
        |other| draft.dim(indices, other).is(1) && draft.dim(x, other) == draft.dim(result, other);
    others()
        .all(is_plain)
        .then(|| x.gather(axis, others().fold(indices, Var::squeeze)))
}

/// A slice that is known to take one element, at a place that changes.
pub(super) fn slice<'g>(bounds: &Bounds, axis: usize, operands: &[Var<'g>]) -> Option<Var<'g>> {
    let draft = Draft::of(operands[0]);
    let [start, end, step] = [1, 2, 3].map(|at| draft.content(operands[at]));
    let takes_one = step.is(1) && &end - &start == Dim::Fixed(1) && start.fixed().is_none();
    (takes_one && bounds.is_index(&start, &draft.dim(operands[0], axis)))
        .then(|| operands[0].gather(axis, operands[1]).unsqueeze(axis))
}
