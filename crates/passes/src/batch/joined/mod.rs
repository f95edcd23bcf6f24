//! Batching for running: the examples are joined along their ragged axis, and nothing is padded.
//!
//! Most operators treat each position of that axis alone, and then run on the joined tensor as they
//! are. Windows, recurrences, reductions and indexing have rules that keep the examples apart.
//! Whatever has no rule here, such as a loop or attention over time, gets padded operands and the
//! batcher's own rule, so every program that can be batched can be joined.

mod across;
mod layout;
mod row_wise;
mod windows;

use std::collections::HashMap;
use std::rc::Rc;

use unspool_ir::{
    Axis, DType, Dim, Draft, Graph, Input, Labels, Node, Op, Origin, Output, Result, Rewriter,
    ValueId, Var, error,
};

use super::Batcher;
use super::value::{Extent, Value};
use crate::lengths::longest;
use layout::Spacing;
pub(crate) use layout::{Layout, Rows};

/// How a tensor holds the values of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// One value for all.
    Shared,
    /// On a new first axis. The examples have one shape.
    Stacked,
    /// The same, with each padded at its ends. The next output gives their shapes, `[batch, rank]`.
    Padded,
    /// One after another along this axis. The next output gives their sizes on it.
    Joined(usize),
}

/// A graph for a batch of ragged examples.
pub struct Joined {
    /// It takes the inputs of the example's graph, and then the lengths for each ragged label. The
    /// batch must not be empty, and the lengths must fit.
    pub graph: Graph,
    /// One for each input of the example's graph.
    pub inputs: Vec<Form>,
    /// One for each of its outputs.
    pub outputs: Vec<Form>,
    /// Whether some of its work grows with the longest example, for every example.
    pub pads: bool,
    /// The most rows that it leaves free after an example.
    pub spare_rows: usize,
}

struct Joiner<'g> {
    batcher: Batcher<'g>,
    source: &'g Graph,
    draft: &'g Draft,
    rows: HashMap<ValueId, Rows<'g>>,
    /// The compact layout of each ragged size, as the example's graph knows it.
    layouts: HashMap<Dim, Rc<Layout<'g>>>,
    windows: windows::Spacings<'g>,
    pads: bool,
}

/// Batches a graph for one example, in which the axes with the `ragged` labels differ between
/// examples. The graph must have only tensors, and labels that are trusted.
pub fn join(graph: &Graph, ragged: &[String], shared: &[String]) -> Result<Joined> {
    let draft = Draft::new(Labels::Trusted);
    let _origin = draft.at(Some(Origin::Internal));
    // No label of a model holds a null character, so these are free.
    let batch = Axis::from("\0batch");
    let ragged_label = |axis: &Axis| ragged.iter().position(|label| axis.label() == Some(label));
    let mut inputs = Vec::new();
    let mut tensors = Vec::new();
    for input in &graph.inputs {
        let mut axes = input.axes.clone();
        let own: Vec<_> = (0..axes.len())
            .filter(|&at| ragged_label(&axes[at]).is_some())
            .collect();
        let form = match own[..] {
            _ if shared.contains(&input.name) => Form::Shared,
            [] => Form::Stacked,
            [axis] => Form::Joined(axis),
            _ => Form::Padded,
        };
        match form {
            Form::Shared => {}
            Form::Stacked | Form::Padded => axes.insert(0, batch.clone()),
            Form::Joined(axis) => axes[axis] = Axis::Named(format!("\0{}", axes[axis])),
        }
        inputs.push(form);
        tensors.push(draft.input(Input::new(&input.name, input.dtype, axes)));
    }
    let lengths_input = |label| {
        draft.input(Input::new(
            format!("\0{label}"),
            DType::I64,
            [batch.clone()],
        ))
    };
    let lengths: Vec<_> = ragged.iter().map(lengths_input).collect();
    let count = lengths
        .first()
        .ok_or_else(|| error!(Invalid, "no axis is ragged"))?
        .size(0);

    let mut joiner = Joiner {
        batcher: Batcher::new(Rewriter::new(graph, &draft), count),
        source: graph,
        draft: &draft,
        rows: HashMap::new(),
        layouts: HashMap::new(),
        windows: windows::Spacings::new(graph),
        pads: inputs.contains(&Form::Padded),
    };
    for (at, &param) in graph.body.params.iter().enumerate() {
        let own: Vec<_> = graph.inputs[at]
            .axes
            .iter()
            .map(|axis| Some(lengths[ragged_label(axis)?]))
            .collect();
        joiner.set_input(param, tensors[at], inputs[at], own);
    }
    for node in &graph.body.nodes {
        joiner.node(node);
    }
    let mut outputs = Vec::new();
    for (number, &result) in graph
        .body
        .results
        .iter()
        .enumerate()
        .filter(|_| !draft.has_failed())
    {
        outputs.push(joiner.output(&number.to_string(), result));
    }
    Ok(Joined {
        inputs,
        outputs,
        pads: joiner.pads,
        spare_rows: joiner.windows.spare_rows,
        graph: crate::remove_dead(&draft.finish()?)?,
    })
}

impl<'g> Joiner<'g> {
    fn set_input(
        &mut self,
        param: ValueId,
        data: Var<'g>,
        form: Form,
        lengths: Vec<Option<Var<'g>>>,
    ) {
        match form {
            Form::Shared => self.batcher.set(param, Value::shared(data)),
            Form::Stacked | Form::Padded => self.batcher.set(param, Value::each(data, lengths)),
            Form::Joined(axis) => {
                let lengths = lengths[axis].expect("a joined axis is ragged");
                let dim = &self.source.shape(param)[axis];
                let layout = self.layout_with(dim, || Layout::compact(lengths, data.size(axis)));
                self.rows.insert(param, Rows { data, axis, layout });
            }
        }
    }

    fn output(&mut self, name: &str, result: ValueId) -> Form {
        if let Some(rows) = self.rows.get(&result).cloned() {
            let rows = self.compacted(result, &rows);
            self.draft.output(Output::new(name), rows.data);
            self.draft
                .output(Output::new(format!("{name}_lengths")), rows.layout.lengths);
            return Form::Joined(rows.axis);
        }
        match self
            .batcher
            .output(&Output::new(name), self.batcher.get(result))
        {
            true => Form::Padded,
            false => Form::Stacked,
        }
    }

    /// The compact layout of a size, which `make` gives if it has none yet.
    fn layout_with(&mut self, dim: &Dim, make: impl FnOnce() -> Rc<Layout<'g>>) -> Rc<Layout<'g>> {
        let layout = self.layouts.entry(dim.clone()).or_insert_with(make).clone();
        if self.batcher.known_extent(dim).is_none() {
            let padded = longest(layout.lengths);
            self.batcher.remember(
                dim.clone(),
                Extent {
                    lengths: Some(layout.lengths),
                    padded,
                },
            );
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
            if let Some(rows) = self
                .rows
                .get(&value)
                .filter(|_| !self.batcher.values.contains_key(&value))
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
        self.source.shape(result)[rows.axis]
            .fixed()
            .is_none()
            .then(|| _ = self.rows.insert(result, rows))
    }

    /// Says what a result is that has a batch axis, and no ragged one.
    fn set_each(&mut self, result: ValueId, data: Var<'g>) {
        let value = Value::each(data, vec![None; data.rank().saturating_sub(1)]);
        self.batcher.set(result, value);
    }

    fn need_of(&self, node: &Node) -> Spacing {
        self.windows.need(node.outputs[0])
    }
}

/// A ragged axis that is never longer than this costs little to pad.
const SHORT_AXIS: i64 = 16;
