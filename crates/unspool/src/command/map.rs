//! `unspool map`: runs a model for one example over a file of examples of different sizes.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Result, bail, ensure};
use clap::Args;

use super::run;
use crate::{Batching, Model, NamedTensors, Port, Tensor, arrays};

#[derive(Args)]
#[command(after_help = "\
An array named EXAMPLE/INPUT is one input of one example. One that is named as an input is shared by
all. Any other is an example of the model's first input, so np.savez(\"in.npz\", *sentences) will do.
The results are named EXAMPLE/OUTPUT, in the examples' order.")]
pub struct Arguments {
    #[command(flatten)]
    pub run: run::Arguments,
    /// The working memory of the examples that run together [default: 268435456, which is 256 MiB]
    #[arg(long, value_name = "BYTES")]
    memory_budget: Option<u64>,
}

/// The arrays of a file, by example.
#[derive(Default)]
struct Examples<'a> {
    names: Vec<&'a str>,
    inputs: Vec<Vec<(&'a str, &'a Tensor)>>,
    shared: Vec<(&'a str, Tensor)>,
}

impl<'a> Examples<'a> {
    fn new(arrays: &'a NamedTensors, ports: &'a [Port]) -> Result<Self> {
        let mut examples = Self::default();
        let mut positions = HashMap::new();
        let Some(first) = ports.first() else {
            bail!("the model has no input")
        };
        for (name, array) in arrays.iter() {
            if ports.iter().any(|port| port.name == name) {
                examples.shared.push((name, array.clone()));
                continue;
            }
            let (example, input) = name.split_once('/').unwrap_or((name, &first.name));
            let position = *positions.entry(example).or_insert(examples.names.len());
            if position == examples.names.len() {
                examples.names.push(example);
                examples.inputs.push(Vec::new());
            }
            examples.inputs[position].push((input, array));
        }
        ensure!(
            !examples.names.is_empty(),
            "found no example: expected arrays named EXAMPLE or EXAMPLE/INPUT; `unspool run` takes one set of inputs"
        );
        Ok(examples)
    }

    /// Every label of an axis on which the examples differ.
    fn ragged_labels<'p>(&self, ports: &'p [Port]) -> BTreeSet<&'p str> {
        let mut sizes = HashMap::new();
        let mut ragged = BTreeSet::new();
        for (name, array) in self.inputs.iter().flatten() {
            let port = ports.iter().find(|port| port.name == *name);
            let labels = port.into_iter().flat_map(Port::labels);
            for (label, &size) in labels.zip(array.shape()) {
                if let Some(label) = label
                    && *sizes.entry(label).or_insert(size) != size
                {
                    ragged.insert(label);
                }
            }
        }
        ragged
    }

    /// The model for a batch of these, which one that takes lengths is already.
    fn batched(&self, model: &Model) -> Result<Model> {
        if model.inputs().iter().any(|port| port.lengths_of.is_some()) {
            return Ok(model.clone());
        }
        let mut batching = Batching::new();
        for label in self.ragged_labels(model.inputs()) {
            batching = batching.ragged(label);
        }
        for (name, _) in &self.shared {
            batching = batching.shared(name);
        }
        Ok(model.batch(batching)?)
    }
}

pub fn run(Arguments { run, memory_budget }: &Arguments) -> Result<()> {
    let model = run.model.load()?;
    let arrays = run.inputs.read()?;
    let examples = Examples::new(&arrays, model.inputs())?;
    let mut options = run.running.options();
    if let Some(bytes) = *memory_budget {
        options = options.memory_budget(bytes);
    }
    let inputs = examples.inputs.iter().map(|inputs| inputs.iter().copied());
    let results = run.call(&examples.batched(&model)?, options, |session| {
        session.run_examples(inputs, &examples.shared)
    })?;

    let mut named = Vec::new();
    for (example, outputs) in examples.names.iter().zip(&results) {
        for (output, array) in outputs {
            named.push((format!("{example}/{output}"), array));
        }
    }
    let named = named.iter().map(|(name, array)| (name.as_str(), *array));
    Ok(arrays::write_npz(&run.output, named)?)
}
