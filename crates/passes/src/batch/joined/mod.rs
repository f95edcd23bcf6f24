//! Batching for running: the examples are joined along their ragged axis, and nothing is padded.
//!
//! Most operators treat each position of that axis alone, and then run on the joined tensor as they
//! are. Windows, recurrences, reductions and indexing have rules that keep the examples apart.
//! Whatever has no rule here, such as a loop or attention over time, gets padded operands and the
//! batcher's own rule, so every program that can be batched can be joined.

mod across;
mod layout;
mod ports;
mod recurrences;
mod reductions;
mod row_wise;
mod windows;

use std::collections::HashMap;
use std::rc::Rc;

use unspool_ir::{Dim, Draft, Graph, Node, Op, Origin, ValueId, Var};

use super::Batcher;
use super::value::{Extent, Value};
use crate::lengths::longest;
pub(crate) use layout::{Layout, Rows};
pub use ports::{Form, Joined, join};

/// A ragged axis that is never longer than this costs little to pad.
const SHORT_AXIS: i64 = 16;

struct Joiner<'g> {
    /// Holds the values that are not rows, and translates the nodes that have no rule here.
    batcher: Batcher<'g>,
    source: &'g Graph,
    draft: &'g Draft,
    /// The values that are joined. One that is needed padded is in the batcher too.
    rows: HashMap<ValueId, Rows<'g>>,
    /// The compact layout of each ragged size, as the example's graph knows it.
    layouts: HashMap<Dim, Rc<Layout<'g>>>,
    windows: windows::Spacings<'g>,
    /// See [`Joined::pads`].
    pads: bool,
}

impl<'g> Joiner<'g> {
    /// The compact layout of a size, which `make` gives if it has none yet.
    fn layout_with(&mut self, dim: &Dim, make: impl FnOnce() -> Rc<Layout<'g>>) -> Rc<Layout<'g>> {
        let layout = self.layouts.entry(dim.clone()).or_insert_with(make).clone();
        if self.batcher.known_extent(dim).is_none() {
            let extent = Extent::ragged(layout.lengths, longest(layout.lengths));
            self.batcher.remember(dim.clone(), extent);
        }
        layout
    }

    fn layout(&mut self, dim: &Dim, lengths: Var<'g>) -> Rc<Layout<'g>> {
        self.layout_with(dim, || Layout::compact(lengths, lengths.sum(0)))
    }

    /// The rows of `value`, without gaps.
    fn compacted(&mut self, value: ValueId, rows: &Rows<'g>) -> Rows<'g> {
        let dim = &self.source.shape(value)[rows.axis];
        rows.moved_to(&self.layout(dim, rows.layout.lengths))
    }

    /// The one ragged axis of a value, if it has just one.
    fn ragged_axis(&self, value: ValueId) -> Option<usize> {
        if let Some(rows) = self.rows.get(&value) {
            return Some(rows.axis);
        }
        let lengths = self.batcher.values.get(&value)?.lengths.iter().enumerate();
        let mut ragged = lengths.filter_map(|(axis, lengths)| lengths.map(|_| axis));
        ragged.next().filter(|_| ragged.next().is_none())
    }

    /// A value that has one ragged axis, as rows.
    fn rows_of(&mut self, value: ValueId) -> Option<Rows<'g>> {
        if let Some(rows) = self.rows.get(&value) {
            return Some(rows.clone());
        }
        let axis = self.ragged_axis(value)?;
        let padded = self.batcher.get(value);
        let layout = self.layout(&padded.dims[axis], padded.size(axis));
        Some(Rows::from_padded(padded.data, axis, layout))
    }

    fn compact_rows_of(&mut self, value: ValueId) -> Option<Rows<'g>> {
        let rows = self.rows_of(value)?;
        Some(self.compacted(value, &rows))
    }

    /// A value that has no ragged axis.
    fn even(&self, value: ValueId) -> Option<Value<'g>> {
        let padded = (!self.rows.contains_key(&value)).then(|| self.batcher.get(value))?;
        let is_ranked = self.source.ty(value).tensor().is_some();
        (is_ranked && !padded.is_ragged()).then_some(padded)
    }

    /// Whether padding a value costs more as the longest example grows.
    fn is_long(&self, value: ValueId) -> bool {
        let Some(padded) = self.batcher.values.get(&value) else {
            return false;
        };
        let mut axes = padded.dims.iter().zip(&padded.lengths);
        axes.any(|(dim, lengths)| lengths.is_some() && !dim.is_within((0, SHORT_AXIS)))
    }

    fn node(&mut self, node: &'g Node) {
        if self.draft.has_failed() {
            return;
        }
        let _origin = self.draft.at(Some(Origin::Named(node.to_string().into())));
        if self.joined(node).is_some() {
            return;
        }
        for value in node.reads() {
            if let Some(rows) = self.rows.get(&value)
                && !self.batcher.values.contains_key(&value)
            {
                self.batcher.set(value, rows.to_value());
            }
        }
        self.batcher.translate(node);
        let mut values = node.reads().chain(node.outputs.iter().copied());
        self.pads |= !matches!(node.op, Op::Size(_)) && values.any(|value| self.is_long(value));
    }

    /// Translates a node by a rule for rows, if one applies.
    fn joined(&mut self, node: &'g Node) -> Option<()> {
        let is_ranked = |&value: &ValueId| self.source.ty(value).tensor().is_some();
        let has_rows = node
            .inputs
            .iter()
            .any(|input| self.rows.contains_key(input));
        // These repay joining operands that are padded, or make a ragged axis of their own.
        let starts_rows = matches!(
            node.op,
            Op::MatMul { .. }
                | Op::Conv { .. }
                | Op::Recurrent(_)
                | Op::Scan(_)
                | Op::Iota
                | Op::Expand
        );
        if !node.blocks.is_empty()
            || !node.outputs.iter().all(is_ranked)
            || !has_rows && !starts_rows
        {
            return None;
        }
        self.row_wise(node).or_else(|| self.across(node))
    }

    /// Says what a node's first result is. Its size must be one that can differ between examples.
    fn set_rows(&mut self, node: &Node, rows: Rows<'g>) -> Option<()> {
        let result = node.outputs[0];
        if self.source.shape(result)[rows.axis].fixed().is_some() {
            return None;
        }
        self.rows.insert(result, rows);
        Some(())
    }

    /// Says what a result is that has a batch axis, and no ragged one.
    fn set_each(&mut self, result: ValueId, data: Var<'g>) {
        let value = Value::each(data, vec![None; data.rank().saturating_sub(1)]);
        self.batcher.set(result, value);
    }
}
