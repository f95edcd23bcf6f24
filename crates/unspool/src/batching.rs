//! Turning a model for one example into one for a batch.

use unspool_ir::Result;
use unspool_passes::Rule;

use crate::model::Inner;
use crate::{Model, inputs, pipelines};

/// What differs between the examples of a batch. See [`Model::batch`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Batching {
    ragged: Vec<String>,
    shared: Vec<String>,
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
}

impl Model {
    /// The model for a batch, in which each example gets exactly what it would get alone.
    ///
    /// Every input but the shared ones, and every output, gets a new first axis, labelled `batch` if that is free.
    /// Each ragged label adds the input `LABEL_lengths`, int64 `[batch]`. An output whose shape can differ between
    /// examples is padded with zeros and comes with `NAME_shape`, int64 `[batch, rank]`.
    /// [`Session::run_examples`](crate::Session::run_examples) does all that padding for you.
    pub fn batch(&self, batching: Batching) -> Result<Self> {
        batching.shared.iter().try_for_each(|name| inputs::position(self.inputs(), "input", name).map(drop))?;
        let is_free = |label: &String| {
            !self.inputs().iter().flat_map(|port| port.axes.iter().flatten()).any(|axis| axis.label() == Some(label))
        };
        let label = ["batch".into()]
            .into_iter()
            .chain((1..).map(|number| format!("batch_{number}")))
            .find(is_free)
            .unwrap_or_default();
        let one = match &self.0.state_dict {
            Some(state_dict) => state_dict.for_one_sequence()?,
            None => pipelines::trusting(&self.0.source)?,
        };
        let one = pipelines::simplify(&pipelines::lower(one)?, Some(Rule::FoldKeepingNames))?;
        let label = if self.0.state_dict.is_some() { "batch".into() } else { label };
        let batched = unspool_passes::batch(&one, &label, &batching.ragged, &batching.shared)?;
        let batched = pipelines::simplify(&batched, Some(Rule::FoldKeepingNames))?;
        Ok(Inner { batch_label: Some(label), ..Inner::new(batched)? }.into())
    }
}
