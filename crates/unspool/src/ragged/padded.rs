//! Runs a padded batch on its real rows, for a model whose padding is known to mean nothing.

use unspool_gpu_rnn::Value;
use unspool_ir::{Labels, Result, Tensor};

use super::examples::{Collation, Example};
use super::run::Job;
use crate::Port;
use crate::collate::stack;
use crate::engine::Engine;
use crate::model::Model;
use crate::pipelines::Processor;

/// With less padding than this for each hundred real rows, removing it costs more than it saves.
const MIN_PADDING_PERCENT: u64 = 10;

/// A padded batch on one ragged label.
struct Measured {
    lengths: Vec<usize>,
    padded: usize,
}

impl Measured {
    /// `None` if a length is wrong, and the model must say so.
    fn new(
        ports: &[Port],
        inputs: &[Option<Tensor>],
        lengths: &Tensor,
        label: &str,
    ) -> Option<Self> {
        let size = |(port, input): (&Port, &Option<Tensor>)| {
            Some(input.as_ref()?.shape()[port.axis_of(label)?])
        };
        let padded = ports.iter().zip(inputs).find_map(size)?;
        let checked = |length: i64| usize::try_from(length).ok().filter(|&it| it <= padded);
        let lengths: Option<_> = lengths.to_vec().into_iter().map(checked).collect();
        Some(Self {
            lengths: lengths?,
            padded,
        })
    }

    fn has_much_padding(&self) -> bool {
        let real: usize = self.lengths.iter().sum();
        100 * (self.lengths.len() * self.padded) as u64 > (100 + MIN_PADDING_PERCENT) * real as u64
    }
}

/// The examples, unless there is little padding or a length is wrong.
fn examples(collation: &Collation, inputs: &[Option<Tensor>]) -> Option<Vec<Example>> {
    let ports = collation.model.inputs();
    let mut labels = Vec::new();
    for (at, label) in &collation.lengths {
        labels.push(Measured::new(ports, inputs, inputs[*at].as_ref()?, label)?);
    }
    if !labels.iter().any(Measured::has_much_padding) {
        return None;
    }
    let example = |index: usize| {
        let lengths: Vec<_> = labels.iter().map(|label| label.lengths[index]).collect();
        let part = |(at, all): (usize, &Option<Tensor>)| {
            collation.part(at, all.as_ref()?, index, &lengths)
        };
        Example {
            tensors: inputs.iter().enumerate().map(part).collect(),
            lengths,
        }
    };
    Some((0..labels[0].lengths.len()).map(example).collect())
}

/// The outputs of the padded model, from those of its examples.
fn pad(collation: &Collation, results: &[Vec<Tensor>]) -> Result<Vec<Tensor>> {
    let mut outputs = vec![None; collation.model.outputs().len()];
    for (own, place) in collation.outputs()?.into_iter().enumerate() {
        let column: Vec<_> = results.iter().map(|result| &result[own]).collect();
        outputs[place.output] = Some(stack(&column, place.batch_axis)?);
        if let Some(shapes) = place.shapes {
            let sizes = column
                .iter()
                .flat_map(|tensor| tensor.shape())
                .map(|&size| size as i64);
            let all = Tensor::from(Vec::from_iter(sizes));
            outputs[shapes] = Some(all.reshape([column.len(), column[0].shape().len()])?);
        }
    }
    Ok(outputs.into_iter().flatten().collect())
}

/// `None` if an input is on a GPU.
fn on_host(inputs: &[Option<Value>]) -> Option<Vec<Option<Tensor>>> {
    let tensor = |input: &Option<Value>| match input {
        Some(value) => value.as_host().cloned().map(Some),
        None => Some(None),
    };
    inputs.iter().map(tensor).collect()
}

/// What the model gives for these inputs. `None` if it is better run as it is, which is also what
/// explains any mistake in them.
pub(crate) async fn run_without_padding(
    engine: &mut Engine,
    model: &Model,
    inputs: &[Option<Value>],
    labels: Labels,
) -> Result<Option<Vec<Tensor>>> {
    let is_reference = engine.device.processor() == Processor::Reference;
    if !model.0.metadata.is_batched || labels != Labels::Trusted || is_reference {
        return Ok(None);
    }
    let (Ok(collation), Some(mut shared)) = (Collation::new(model), on_host(inputs)) else {
        return Ok(None);
    };
    let Some(examples) = examples(&collation, &shared) else {
        return Ok(None);
    };
    for (at, input) in shared.iter_mut().enumerate() {
        input.take_if(|_| collation.is_own(at));
    }
    match Job::new(engine, &collation, &examples, &shared) {
        Ok(job) if job.saves_padding() => pad(&collation, &job.run(engine).await?).map(Some),
        _ => Ok(None),
    }
}
