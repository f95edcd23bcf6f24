//! Turning a model for one example into one for a batch.

use unspool_ir::{Axis, Graph, Input, Result, ensure};
use unspool_passes::Rule;

use super::Inner;
use super::raggedness::{self, Known};
use crate::{Model, pipelines};

/// What differs between the examples of a batch. See [`Model::batch`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Batching {
    ragged: Vec<String>,
    shared: Vec<String>,
    pinned: Vec<(String, usize)>,
}

impl Batching {
    /// Each example has all the inputs, and they all have the same sizes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets the examples differ in the size of the input axes with this label.
    #[must_use]
    pub fn ragged(mut self, label: &str) -> Self {
        self.ragged.retain(|earlier| earlier != label);
        self.ragged.push(label.into());
        self
    }

    /// Gives all examples one value of this input. An input with a default is always shared.
    #[must_use]
    pub fn shared(mut self, input: &str) -> Self {
        self.shared.push(input.into());
        self
    }

    /// Fixes the size of the input axes with this label before batching, so that branches on it are
    /// decided. A ragged label's size is the padded one, and the new axis's label fixes the batch.
    #[must_use]
    pub fn dim(mut self, label: &str, size: usize) -> Self {
        self.pinned.push((label.into(), size));
        self
    }
}

fn has_label(graph: &Graph, label: &str) -> bool {
    let mut axes = graph.inputs.iter().flat_map(|input| &input.axes);
    axes.any(|axis| axis.label() == Some(label))
}

fn free_batch_label(graph: &Graph) -> String {
    let mut label = String::from("batch");
    let mut number = 0;
    while has_label(graph, &label) {
        number += 1;
        label = format!("batch_{number}");
    }
    label
}

/// The same program, with these sizes in place of their labels.
fn with_sizes(graph: Graph, pinned: &[&(String, usize)]) -> Result<Graph> {
    pinned.iter().try_fold(graph, |graph, (label, size)| {
        let fixed = |axis: &Axis| match axis.label() == Some(label) {
            true => Axis::Fixed(*size),
            false => axis.clone(),
        };
        pipelines::rebind(&graph, graph.labels, |draft, input| {
            draft.input(Input {
                axes: input.axes.iter().map(fixed).collect(),
                ..input.clone()
            })
        })
    })
}

impl Model {
    /// The model for a batch, in which each example gets exactly what it would get alone.
    ///
    /// Every input but the shared ones, and every output, gets a new first axis, labelled `batch` if that is free.
    /// Each ragged label adds the input `LABEL_lengths`, int64 `[batch]`. An output whose shape can differ between
    /// examples is padded with zeros and comes with `NAME_shape`, int64 `[batch, rank]`.
    /// [`Session::run_examples`](crate::Session::run_examples) takes the examples as they are, and pads nothing.
    ///
    /// A state dict counts as the model for one sequence `input: [time, features]`, from a zero state.
    pub fn batch(&self, batching: Batching) -> Result<Self> {
        let one = self.for_one_example()?;
        // The sizes of the new axis and of the padding exist only after batching.
        let is_own = |label: &String| has_label(&one, label) && !batching.ragged.contains(label);
        let (own_sizes, batch_sizes): (Vec<_>, Vec<_>) =
            batching.pinned.iter().partition(|(label, _)| is_own(label));
        let one = pipelines::for_batching(with_sizes(one, &own_sizes)?)?;
        for name in &batching.shared {
            ensure!(
                one.inputs.iter().any(|input| input.name == *name),
                Invalid,
                "there is no input '{name}' to share"
            );
        }
        let label = free_batch_label(&one);
        for (pinned, _) in &batch_sizes {
            ensure!(
                *pinned == label || has_label(&one, pinned),
                Invalid,
                "no input has an axis labelled '{pinned}'"
            );
        }
        let graph = unspool_passes::batch(&one, &label, &batching.ragged, &batching.shared)?;
        let graph = with_sizes(graph, &batch_sizes)?;
        let mut inner = Inner::new(pipelines::simplify(&graph, Some(Rule::FoldKeepingNames))?)?;
        let known = Known {
            label: &label,
            ragged: &batching.ragged,
            own_outputs: &one.outputs,
        };
        inner.batch_label = raggedness::mark(&mut inner.inputs, &mut inner.outputs, Some(&known));
        // Joining the examples would ignore those sizes.
        inner.one_example = batch_sizes.is_empty().then_some(one);
        inner.metadata = self.0.metadata.clone();
        inner.metadata.is_batched = true;
        Ok(inner.into())
    }

    fn for_one_example(&self) -> Result<Graph> {
        self.require_ranks()?;
        let Some(state_dict) = &self.0.state_dict else {
            return pipelines::trusting(&self.0.source);
        };
        if let Some(warning) = state_dict.warning() {
            log::warn!("{warning}");
        }
        state_dict.for_one_sequence()
    }
}
