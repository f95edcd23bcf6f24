//! What a loop collects: a row from each trip, whose sizes may differ between examples.

use unspool_ir::internal::VarInternals;
use unspool_ir::{LoopParts, Var};

use super::Batcher;
use super::edges::Kind;
use super::value::{Extent, Value};
use crate::lengths::longest;

/// What is known of one collected value before its loop.
pub(super) struct Collection<'g> {
    kind: Kind,
    /// For each ragged axis, its size if some value outside the loop has it too.
    outer: Vec<Option<Extent<'g>>>,
    /// For each axis, its size in an example that makes no trip, where that is not simply 0.
    idle_sizes: Vec<Option<Var<'g>>>,
}

impl Collection<'_> {
    pub fn ragged_axes(&self) -> usize {
        self.outer.len()
    }
}

impl<'g> Batcher<'g> {
    pub(super) fn collections(&self, parts: LoopParts<'g>, kinds: &[Kind]) -> Vec<Collection<'g>> {
        let rows = parts.rows.iter().zip(kinds);
        let described = rows
            .zip(self.first_row_sizes(parts))
            .map(|((&row, &kind), idle_sizes)| {
                let dims = self.rewriter.source.shape(row);
                let outer = kind.ragged_axes().map(|at| self.known_extent(&dims[at]));
                Collection {
                    kind,
                    outer: outer.collect(),
                    idle_sizes,
                }
            });
        described.collect()
    }

    /// What one trip collects: the row, and its lengths, which are -1 for an inactive example.
    ///
    /// Each ragged axis is padded as on the first trip, which the next of `row_sizes` remembers.
    pub(super) fn collect<'a>(
        &self,
        rows: &Collection<'g>,
        mut row: Value<'g>,
        trip: Var<'g>,
        row_sizes: &mut impl Iterator<Item = &'a mut Var<'g>>,
    ) -> Vec<Var<'g>>
    where
        'g: 'a,
    {
        let lengths = self.flatten(&row, rows.kind).split_off(1);
        for ((axis, outer), padded) in rows.kind.ragged_axes().zip(&rows.outer).zip(row_sizes) {
            *padded = match outer {
                Some(outer) => outer.padded,
                None => trip.equal(0).select(row.padded(axis), *padded),
            };
            row = row.resized(axis, *padded);
        }
        let marked = |lengths| self.filled(&Value::each(lengths, []), -1).data;
        let data = self.flatten(&row, rows.kind)[0];
        let tensors = [data].into_iter().chain(lengths.into_iter().map(marked));
        tensors.collect()
    }

    /// A collected value, from the stacks of what [`collect`](Self::collect) gave. `trips` is each
    /// example's number of them, if they can differ.
    pub(super) fn collected(
        &mut self,
        rows: &Collection<'g>,
        stacks: &mut impl Iterator<Item = Var<'g>>,
        trips: Option<Var<'g>>,
    ) -> Option<Value<'g>> {
        let stack = stacks.next()?;
        if !rows.kind.each {
            return Some(Value::shared(stack));
        }
        let rank = rows.idle_sizes.len();
        let lengths = [trips].into_iter().chain(vec![None; rank]);
        let mut value = Value::each(stack.transpose(0, 1), lengths);
        let mut is_sized = vec![false; rank];
        for ((axis, outer), sizes) in rows.kind.ragged_axes().zip(&rows.outer).zip(stacks) {
            let known = outer.and_then(|outer| outer.lengths);
            let lengths = known.unwrap_or_else(|| sizes.max(0).clip(0, value.padded(axis + 1)));
            value.data = self.draft.check(
                value.data,
                sizes.equal(lengths) | sizes.lt(0),
                "a collected value changed its shape",
            );
            value.lengths[axis + 1] = Some(lengths);
            is_sized[axis] = known.is_some();
        }
        for axis in (0..rank).filter(|&axis| !is_sized[axis]) {
            value = self.sized_without_trips(value, axis + 1, rows.idle_sizes[axis]);
        }
        if rows.outer.is_empty() {
            self.zero_padded.push(value.data.value_id());
        }
        Some(value)
    }

    /// A collected value with `idle_size` on an axis, in the examples that made no trip.
    fn sized_without_trips(
        &self,
        value: Value<'g>,
        axis: usize,
        idle_size: Option<Var<'g>>,
    ) -> Value<'g> {
        let padded = value.padded(axis);
        let is_idle = value.size(0).equal(0);
        let is_uniform = value.lengths[axis].is_none();
        match idle_size {
            None if is_uniform && value.lengths[0].is_none() => value,
            Some(size) if is_uniform && size.rank() == 0 => {
                if self.draft.content(size) == self.draft.content(padded) {
                    return value;
                }
                // If any example made a trip, its rows have this size. If none did, there is no
                // element to move.
                let size = value.padded(0).equal(0).select(size.maximum(0), padded);
                value.with(value.data.unflatten(value.at(axis), [size]))
            }
            _ => {
                let idle_size = idle_size.map_or(self.draft.int(0), |size| size.maximum(0));
                let lengths = is_idle.select(idle_size, value.size(axis));
                let lengths = Value::each(lengths.expand([self.count]), []);
                let lengths = self.filled(&lengths, 0).data;
                value
                    .at_least(axis, longest(lengths))
                    .with_lengths(axis, Some(lengths))
            }
        }
    }
}
