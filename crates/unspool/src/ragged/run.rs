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
    plan: Arc<Plan>,
    groups: Vec<Vec<usize>>,
    /// Whether each thread takes whole groups.
    is_parallel: bool,
}

/// One group, as a thread takes it.
struct Piece<'a> {
    examples: Vec<&'a Example>,
    /// The part of the whole job that it is.
    part: Range<f64>,
    /// For each output, that of each example, once it has run.
    columns: Vec<Vec<Tensor>>,
}

fn labels_for(model: &Model, inputs: &[Option<Tensor>]) -> Result<Labels> {
    let shapes = inputs.iter().map(|input| input.as_ref().map(Tensor::shape));
    inputs::labels_for(model, shapes)
}

fn as_values(inputs: Vec<Option<Tensor>>) -> Vec<Option<Value>> {
    let values = inputs.into_iter().map(|input| input.map(Value::Host));
    values.collect()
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
    inputs::check_given(ports, given.iter().copied())?;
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
        let processor = engine.device.processor();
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
        let mut groups = parallel.unwrap_or_else(|| groups(&lengths, &limits));
        if plan.runs_alone {
            groups = groups.into_iter().flatten().map(|at| vec![at]).collect();
        }
        Ok(Self {
            collation,
            examples,
            shared,
            plan,
            groups,
            is_parallel,
        })
    }

    /// Whether it does less work than one padded batch of its examples would.
    pub fn saves_padding(&self) -> bool {
        !self.plan.pads() || self.groups.len() > 1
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
            // The padded model knows whether its labels may disagree, and else says how they do.
            if let Ok(labels) = labels_for(&joined.model, &inputs) {
                let outputs = call
                    .run_to_host(&joined.model, as_values(inputs), labels)
                    .await?;
                return split(call, &joined.outputs, outputs, examples.len());
            }
        }
        let model = &self.collation.model;
        let inputs = self.collation.pad(examples, self.shared)?;
        let labels = labels_for(model, &inputs)?;
        let outputs = call.run_to_host(model, as_values(inputs), labels).await?;
        self.collation.unpad(examples, &outputs)
    }

    fn pieces(&self) -> Vec<Piece<'a>> {
        let cost = |example: &Example| 1 + example.length();
        let total = self.examples.iter().map(cost).sum::<usize>() as f64;
        let mut done = 0;
        let piece = |group: &Vec<usize>| {
            let examples: Vec<_> = group.iter().map(|&at| &self.examples[at]).collect();
            let before = done;
            done += examples.iter().copied().map(cost).sum::<usize>();
            Piece {
                examples,
                part: before as f64 / total..done as f64 / total,
                columns: vec![],
            }
        };
        self.groups.iter().map(piece).collect()
    }

    async fn run_piece(&self, call: &mut Call<'_>, piece: &mut Piece<'_>) -> Result<()> {
        call.watch.enter_run(Some(piece.part.clone()));
        piece.columns = self.run_group(call, &piece.examples).await?;
        Ok(())
    }

    /// For each example, its outputs.
    pub async fn run(&self, engine: &mut Engine) -> Result<Vec<Vec<Tensor>>> {
        let mut pieces = self.pieces();
        match self.is_parallel {
            // Nothing in a browser may move between threads, and it has only one.
            #[cfg(not(target_family = "wasm"))]
            true => engine.call_in_parallel(pieces.iter_mut(), |piece, call| {
                unspool_runtime::block_on(self.run_piece(call, piece))
            })?,
            _ => {
                let in_turn = async |call: &mut Call| {
                    for piece in &mut pieces {
                        self.run_piece(call, piece).await?;
                    }
                    Ok(())
                };
                engine.call(in_turn).await?;
            }
        }
        let mut results = vec![Vec::new(); self.examples.len()];
        for (group, piece) in self.groups.iter().zip(pieces) {
            for column in piece.columns {
                for (&at, tensor) in group.iter().zip(column) {
                    results[at].push(tensor);
                }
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
