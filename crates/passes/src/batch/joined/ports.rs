//! The inputs and outputs of a joined batch.

use std::collections::HashMap;

use unspool_ir::{
    Axis, DType, Draft, Graph, Input, Labels, Origin, Output, Result, Rewriter, ValueId, Var, bail,
};

use super::Joiner;
use super::layout::{Layout, Rows};
use super::windows::Spacings;
use crate::batch::Batcher;
use crate::batch::value::Value;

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

/// No name or label of a model holds a null character, so one that starts with it is free.
fn private(name: impl std::fmt::Display) -> String {
    format!("\0{name}")
}

fn batch_axis() -> Axis {
    Axis::Named(private("batch"))
}

/// The position of an axis's label among the `ragged` ones.
fn ragged_label(axis: &Axis, ragged: &[String]) -> Option<usize> {
    ragged.iter().position(|label| axis.label() == Some(label))
}

impl Form {
    fn of(input: &Input, ragged: &[String], shared: &[String]) -> Self {
        let is_ragged = |&at: &usize| ragged_label(&input.axes[at], ragged).is_some();
        let own: Vec<_> = (0..input.axes.len()).filter(is_ragged).collect();
        match own[..] {
            _ if shared.contains(&input.name) => Self::Shared,
            [] => Self::Stacked,
            [axis] => Self::Joined(axis),
            _ => Self::Padded,
        }
    }

    /// What the batch takes for an input of the example.
    fn batched(self, input: &Input) -> Input {
        let mut axes = input.axes.clone();
        match self {
            Self::Shared => {}
            Self::Stacked | Self::Padded => axes.insert(0, batch_axis()),
            Self::Joined(axis) => axes[axis] = Axis::Named(private(&axes[axis])),
        }
        Input::new(&input.name, input.dtype, axes)
    }
}

/// Batches a graph for one example, in which the axes with the `ragged` labels differ between
/// examples. The graph must have only tensors, and labels that are trusted.
pub fn join(graph: &Graph, ragged: &[String], shared: &[String]) -> Result<Joined> {
    let draft = Draft::new(Labels::Trusted);
    let _origin = draft.at(Some(Origin::Internal));
    let mut inputs = Vec::new();
    let mut tensors = Vec::new();
    for input in &graph.inputs {
        let form = Form::of(input, ragged, shared);
        inputs.push(form);
        tensors.push(draft.input(form.batched(input)));
    }
    let add_lengths = |label| draft.input(Input::new(private(label), DType::I64, [batch_axis()]));
    let lengths: Vec<_> = ragged.iter().map(add_lengths).collect();
    let Some(first) = lengths.first() else {
        bail!(Invalid, "no axis is ragged")
    };

    let mut joiner = Joiner {
        batcher: Batcher::new(Rewriter::new(graph, &draft), first.size(0)),
        source: graph,
        draft: &draft,
        rows: HashMap::new(),
        layouts: HashMap::new(),
        windows: Spacings::new(graph),
        pads: inputs.contains(&Form::Padded),
    };
    for (at, &param) in graph.body.params.iter().enumerate() {
        let lengths_of = |axis| Some(lengths[ragged_label(axis, ragged)?]);
        let own = graph.inputs[at].axes.iter().map(lengths_of).collect();
        joiner.set_input(param, tensors[at], inputs[at], own);
    }
    for node in &graph.body.nodes {
        joiner.node(node);
    }
    let mut outputs = Vec::new();
    for (number, &result) in graph.body.results.iter().enumerate() {
        if !draft.has_failed() {
            outputs.push(joiner.output(&number.to_string(), result));
        }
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
        let output = Output::new(name);
        let Some(rows) = self.rows.get(&result).cloned() else {
            let is_ragged = self.batcher.output(&output, self.batcher.get(result));
            return if is_ragged {
                Form::Padded
            } else {
                Form::Stacked
            };
        };
        let rows = self.compacted(result, &rows);
        self.draft.output(output, rows.data);
        let lengths = Output::new(format!("{name}_lengths"));
        self.draft.output(lengths, rows.layout.lengths);
        Form::Joined(rows.axis)
    }
}
