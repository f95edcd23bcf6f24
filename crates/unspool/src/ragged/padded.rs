//! Runs a padded batch on its real rows, for a model whose padding is known to mean nothing.

use unspool_gpu_rnn::Value;
use unspool_ir::{Labels, Result, Tensor};

use super::examples::{Collation, Example};
use super::run::Job;
use crate::collate::stack;
use crate::engine::Engine;
use crate::model::Model;
use crate::pipelines::Processor;
use crate::Port;

/// With less padding than this for each hundred real rows, removing it costs more than it saves.
const MIN_PADDING_PERCENT: usize = 10;

/// The examples, unless there is little padding, or a length is wrong and the model must say so.
fn examples(collation: &Collation, inputs: &[Option<Tensor>]) -> Option<Vec<Example>> {
    let ports = collation.model.inputs();
    let mut columns = Vec::new();
    let mut is_worthwhile = false;
    for (at, label) in &collation.lengths {
        let size = |(port, input): (&Port, &Option<Tensor>)| {
            Some(input.as_ref()?.shape()[port.labels().position(|own| own == Some(label))?])
        };
        let padded = ports.iter().zip(inputs).find_map(size)?;
        let fits = |length: i64| {
            usize::try_from(length)
                .ok()
                .filter(|&length| length <= padded)
        };
        let lengths: Vec<_> = inputs[*at]
            .as_ref()?
            .to_vec()
            .into_iter()
            .map(fits)
            .collect::<Option<_>>()?;
        is_worthwhile |= 100 * lengths.len() * padded
            > (100 + MIN_PADDING_PERCENT) * lengths.iter().sum::<usize>();
        columns.push(lengths);
    }
    let example = |index: usize| {
        let lengths: Vec<_> = columns.iter().map(|column| column[index]).collect();
        let part = |(at, all): (usize, &Option<Tensor>)| {
            collation.part(at, all.as_ref()?, index, &lengths)
        };
        Example {
            tensors: inputs.iter().enumerate().map(part).collect(),
            lengths,
        }
    };
    is_worthwhile.then(|| (0..columns[0].len()).map(example).collect())
}

/// The outputs of the padded model, from those of its examples.
fn pad(collation: &Collation, results: &[Vec<Tensor>]) -> Result<Vec<Tensor>> {
    let mut outputs = vec![None; collation.model.outputs().len()];
    for (own, (at, axis, shapes)) in collation.outputs()?.into_iter().enumerate() {
        let column: Vec<_> = results.iter().map(|result| &result[own]).collect();
        outputs[at] = Some(stack(&column, axis)?);
        if let Some(shapes) = shapes {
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

/// What the model gives for these inputs. `None` if it is better run as it is.
pub(crate) async fn run_without_padding(
    engine: &mut Engine,
    model: &Model,
    inputs: &[Option<Value>],
    labels: Labels,
) -> Option<Result<Vec<Tensor>>> {
    let is_reference = engine.processor() == Processor::Reference;
    if !model.0.metadata.is_batched || labels != Labels::Trusted || is_reference {
        return None;
    }
    let collation = Collation::new(model).ok()?;
    let on_host = |input: &Option<Value>| match input {
        Some(value) => value.as_host().cloned().map(Some),
        None => Some(None),
    };
    let mut shared: Vec<_> = inputs.iter().map(on_host).collect::<Option<_>>()?;
    let examples = examples(&collation, &shared)?;
    for (at, input) in shared.iter_mut().enumerate() {
        input.take_if(|_| collation.is_own(at));
    }
    let job = Job::new(engine, &collation, &examples, &shared).ok()?;
    let saves_work = !job.plan.pads() || job.groups.len() > 1;
    if !saves_work {
        return None;
    }
    let results = job.run(engine).await;
    Some(results.and_then(|results| pad(&collation, &results)))
}
