//! Turning a model for one example into one for a batch.

use unspool_ir::{Axis, Graph, Input, Result, ensure};
use unspool_passes::Rule;

use crate::model::Inner;
use crate::model::raggedness::{self, Known};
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
        self.require_ranks()?;
        let one = match &self.0.state_dict {
            Some(state_dict) => {
                state_dict
                    .warning()
                    .inspect(|warning| log::warn!("{warning}"));
                state_dict.for_one_sequence()?
            }
            None => pipelines::trusting(&self.0.source)?,
        };
        let (before, after): (Vec<_>, Vec<_>) = batching
            .pinned
            .iter()
            .partition(|(label, _)| has_label(&one, label) && !batching.ragged.contains(label));
        let one = with_sizes(one, &before)?;
        let one = pipelines::for_batching(one)?;
        for name in &batching.shared {
            ensure!(
                one.inputs.iter().any(|input| input.name == *name),
                Invalid,
                "there is no input '{name}' to share"
            );
        }
        let label = ["batch".into()]
            .into_iter()
            .chain((1..).map(|number| format!("batch_{number}")))
            .find(|label| !has_label(&one, label))
            .unwrap_or_default();
        for (pinned, _) in &after {
            ensure!(
                *pinned == label || has_label(&one, pinned),
                Invalid,
                "no input has an axis labelled '{pinned}'"
            );
        }
        let graph = unspool_passes::batch(&one, &label, &batching.ragged, &batching.shared)?;
        let graph = with_sizes(graph, &after)?;
        let mut inner = Inner::new(pipelines::simplify(&graph, Some(Rule::FoldKeepingNames))?)?;
        let own_outputs: Vec<_> = one
            .outputs
            .iter()
            .map(|output| output.name.clone())
            .collect();
        let known = Known {
            label: &label,
            ragged: &batching.ragged,
            own_outputs: &own_outputs,
        };
        inner.batch_label = raggedness::mark(&mut inner.inputs, &mut inner.outputs, Some(&known));
        inner.one_example = after.is_empty().then_some(one);
        inner.metadata = self.0.metadata.clone();
        inner.metadata.is_batched = true;
        Ok(inner.into())
    }
}
