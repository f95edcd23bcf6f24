//! The small computations on lengths and indices that several passes add to a graph.

use unspool_ir::internal::VarInternals;
use unspool_ir::{Draft, Var};

/// Which steps of `[time, batch, ...]` hold data.
pub(crate) fn valid_steps<'g>(x: Var<'g>, lengths: Var<'g>) -> Var<'g> {
    let steps = x.builder().range(x.size(0));
    steps.unsqueeze(1).lt(lengths).widen_to(x.rank())
}

/// The greatest of `lengths`, and 0 if there are none.
pub(crate) fn longest(lengths: Var<'_>) -> Var<'_> {
    lengths.max(0).maximum(0)
}

/// `lengths`, or an error unless they fit a time axis.
pub(crate) fn checked_lengths<'g>(lengths: Var<'g>, time: Var<'g>) -> Var<'g> {
    let fit = lengths.ge(0) & lengths.le(time);
    let message = "expected lengths from 0 to the size of the time axis";
    Draft::of(time).check(lengths, fit, message)
}

/// `x`, or an error unless `lengths` fit the `total` length that it is to be unpacked to.
pub(crate) fn within_total<'g>(x: Var<'g>, lengths: Var<'g>, total: Var<'g>) -> Var<'g> {
    let message = "the total length is less than the longest sequence";
    Draft::of(x).check(x, lengths.le(total), message)
}

/// Indices into an axis of `size`, with the negative ones counted from its end. They are not checked.
pub(crate) fn from_start<'g>(indices: Var<'g>, size: Var<'g>) -> Var<'g> {
    indices.lt(0).select(indices + size, indices)
}
