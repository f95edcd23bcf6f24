//! Runs a list of examples, a group at a time.

use std::ops::Range;
use std::sync::Arc;

use unspool_gpu_rnn::Value;
use unspool_ir::{Labels, Op, Result, Tensor};
use unspool_passes::Form;

use super::examples::{Collation, Example};
use super::groups::{Limits, Waste, groups, groups_for_threads};
use super::plan::{Joined, Plan};
use crate::collate::{example, stack};
use crate::engine::{Call, Engine};
use crate::inputs;
use crate::model::Model;
use crate::pipelines::Processor;

/// A CPU pays for padding in full. A GPU has threads to spare, and pays more for each group.
const CPU_WASTE: Waste = Waste {
    rows: 256,
    percent: 25,
};
const GPU_WASTE: Waste = Waste {
    rows: 4096,
    percent: 100,
};

/// Examples that are alike, and how they will run.
pub(super) struct Job<'a> {
    collation: &'a Collation,
    examples: &'a [Example],
    /// For each input of the model.
    shared: &'a [Option<Tensor>],
    pub plan: Arc<Plan>,
    pub groups: Vec<Vec<usize>>,
    /// Whether each thread takes whole groups.
    is_parallel: bool,
}

async fn run_on_host(
    call: &mut Call<'_>,
    model: &Model,
    inputs: Vec<Option<Tensor>>,
    labels: Labels,
) -> Result<Vec<Tensor>> {
    let inputs = inputs.into_iter().map(|input| input.map(Value::Host));
    let outputs = call.run(model, inputs.collect(), labels).await?;
    call.read(&outputs).await
}

/// The plan for examples that give the inputs that this one gives.
pub(super) fn plan_for(
    collation: &Collation,
    example: &Example,
    shared: &[Option<Tensor>],
    processor: Processor,
) -> Result<Arc<Plan>> {
    let ports = collation.model.inputs();
    let is_given = |at: usize| {
        shared[at].is_some() || example.tensors[at].is_some() || ports[at].lengths_of.is_some()
    };
    let given: Vec<_> = (0..ports.len()).map(is_given).collect();
    inputs::check_given(ports, &given)?;
    Plan::of(collation, &given, processor)
}

impl<'a> Job<'a> {
    /// There must be an example.
    pub fn new(
        engine: &Engine,
        collation: &'a Collation,
        examples: &'a [Example],
        shared: &'a [Option<Tensor>],
    ) -> Result<Self> {
        let processor = engine.processor();
        let plan = plan_for(collation, &examples[0], shared, processor)?;
        let waste = if processor == Processor::Gpu {
            GPU_WASTE
        } else {
            CPU_WASTE
        };
        let limits = Limits {
            budget: engine.options.budget(),
            bytes: &|length| plan.bytes(length),
            waste: plan.pads().then_some(waste),
            keeps_order: collation.model.draws(),
        };
        let lengths = Vec::from_iter(examples.iter().map(Example::length));
        // A model that pads has small groups and often small kernels, which threads share badly.
        let threads = engine.parallel_pieces();
        let may_be_parallel = threads > 1 && plan.pads() && !limits.keeps_order;
        let parallel = may_be_parallel
            .then(|| groups_for_threads(&lengths, &limits, threads))
            .flatten();
        let is_parallel = parallel.is_some();
        let groups = parallel.unwrap_or_else(|| groups(&lengths, &limits));
        Ok(Self {
            collation,
            examples,
            shared,
            plan,
            groups,
            is_parallel,
        })
    }

    /// The joined model's inputs.
    fn join(&self, joined: &Joined, examples: &[&Example]) -> Result<Vec<Option<Tensor>>> {
        let mut inputs = Vec::new();
        for &(at, form) in &joined.inputs {
            let column: Vec<_> = examples
                .iter()
                .filter_map(|example| example.tensors[at].as_ref())
                .collect();
            inputs.push(match form {
                Form::Shared => self.shared[at].clone(),
                Form::Stacked | Form::Padded => Some(stack(&column, 0)?),
                Form::Joined(axis) => unspool_oracle::evaluate(&Op::Concat(axis), &column)?.pop(),
            });
        }
        let labels = 0..self.collation.lengths.len();
        inputs.extend(labels.map(|label| Some(Collation::lengths_of(examples, label))));
        Ok(inputs)
    }

    /// For each output, that of each example.
    async fn run_group(
        &self,
        call: &mut Call<'_>,
        examples: &[&Example],
    ) -> Result<Vec<Vec<Tensor>>> {
        if let Ok(joined) = &self.plan.joined {
            let inputs = self.join(joined, examples)?;
            let shapes = inputs.iter().map(|input| input.as_ref().map(Tensor::shape));
            // The padded model knows whether its labels may disagree, and else says how they do.
            if let Ok(labels) = inputs::labels_for(&joined.model, shapes) {
                let outputs = run_on_host(call, &joined.model, inputs, labels).await?;
                return split(call, &joined.outputs, outputs, examples.len());
            }
        }
        let model = &self.collation.model;
        let inputs = self.collation.pad(examples, self.shared)?;
        let labels = inputs::labels_for(
            model,
            inputs.iter().map(|input| input.as_ref().map(Tensor::shape)),
        )?;
        let outputs = run_on_host(call, model, inputs, labels).await?;
        self.collation.unpad(examples, &outputs)
    }

    /// Each group's examples, and the part of the work that they are.
    fn pieces(&self) -> impl Iterator<Item = (Vec<&Example>, Range<f64>)> {
        let cost = |example: &Example| 1 + example.length();
        let total = self.examples.iter().map(cost).sum::<usize>() as f64;
        self.groups.iter().scan(0, move |done, group| {
            let examples: Vec<_> = group.iter().map(|&at| &self.examples[at]).collect();
            let before = *done;
            *done += examples.iter().copied().map(cost).sum::<usize>();
            Some((examples, before as f64 / total..*done as f64 / total))
        })
    }

    /// For each example, its outputs.
    pub async fn run(&self, engine: &mut Engine) -> Result<Vec<Vec<Tensor>>> {
        let watch = engine.watch.clone();
        let mut by_group = vec![Vec::new(); self.groups.len()];
        let pieces = self.pieces().zip(&mut by_group);
        if self.is_parallel {
            // Nothing in a browser may move between threads, and it has only one.
            #[cfg(not(target_family = "wasm"))]
            engine.call_in_parallel(pieces, |((examples, part), columns), call| {
                watch.enter_run(Some(part));
                *columns = unspool_runtime::block_on(self.run_group(call, &examples))?;
                Ok(())
            })?;
        } else {
            let pieces = Vec::from_iter(pieces);
            let in_turn = async |call: &mut Call| {
                for ((examples, part), columns) in pieces {
                    watch.enter_run(Some(part));
                    *columns = self.run_group(call, &examples).await?;
                }
                Ok(())
            };
            engine.call(in_turn).await?;
        }
        let mut results = vec![Vec::new(); self.examples.len()];
        for (group, columns) in self.groups.iter().zip(by_group) {
            for (&at, tensor) in columns
                .into_iter()
                .flat_map(|column| group.iter().zip(column))
            {
                results[at].push(tensor);
            }
        }
        Ok(results)
    }
}

/// Takes the joined model's outputs apart.
fn split(
    call: &mut Call,
    forms: &[Form],
    outputs: Vec<Tensor>,
    count: usize,
) -> Result<Vec<Vec<Tensor>>> {
    let mut outputs = outputs.into_iter();
    let mut next = || outputs.next().expect("the forms describe the outputs");
    let mut columns = Vec::new();
    for &form in forms {
        let all = next();
        columns.push(match form {
            Form::Joined(axis) => {
                let sizes = next().to_vec::<i64>().into_iter().map(|size| size as usize);
                call.split(all, axis, &Vec::from_iter(sizes))?
            }
            Form::Shared | Form::Stacked | Form::Padded => {
                let shapes = (form == Form::Padded).then(&mut next);
                (0..count)
                    .map(|index| example(&all, index, shapes.as_ref()))
                    .collect()
            }
        });
    }
    Ok(columns)
}
