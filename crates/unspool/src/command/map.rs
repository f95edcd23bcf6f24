//! `unspool map`: runs a model for one example over a file of examples of different sizes.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;

use crate::{Batching, Model, NamedTensors, Port, Session, Tensor, arrays};
use anyhow::{Result, bail, ensure};
use clap::Args;

use super::arguments::{Inputs, ModelFile, Running};
use super::interrupt;
use super::terminal::Progress;

#[derive(Args)]
#[command(after_help = "\
An array named EXAMPLE/INPUT is one input of one example. One that is named as an input is shared by
all. Any other is an example of the model's first input, so np.savez(\"in.npz\", *sentences) will do.
The results are named EXAMPLE/OUTPUT, in the examples' order.")]
pub struct Arguments {
    #[command(flatten)]
    pub model: ModelFile,
    #[command(flatten)]
    pub inputs: Inputs,
    /// Where the outputs go
    #[arg(long, value_name = "OUT.npz")]
    pub output: PathBuf,
    /// The working memory of the examples that run together [default: 256]
    #[arg(long, value_name = "MIB")]
    memory: Option<u32>,
    #[command(flatten)]
    running: Running,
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
            let axes = ports
                .iter()
                .filter(|port| port.name == *name)
                .flat_map(|port| port.axes.iter().flatten());
            for (axis, &size) in axes.zip(array.shape()) {
                ragged.extend(
                    axis.label()
                        .filter(|&label| *sizes.entry(label).or_insert(size) != size),
                );
            }
        }
        ragged
    }

    fn batched(&self, model: Model) -> Result<Model> {
        if model.inputs().iter().any(|port| port.lengths_of.is_some()) {
            return Ok(model);
        }
        let batching = self
            .ragged_labels(model.inputs())
            .into_iter()
            .fold(Batching::new(), Batching::ragged);
        let batching = self
            .shared
            .iter()
            .fold(batching, |batching, (name, _)| batching.shared(name));
        Ok(model.batch(batching)?)
    }
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let model = arguments.model.load()?;
    let arrays = arguments.inputs.read()?;
    let examples = Examples::new(&arrays, model.inputs())?;
    let progress = Progress::new();
    let mut options = progress.attach(arguments.running.options());
    if let Some(mebibytes) = arguments.memory {
        options = options.memory_budget(u64::from(mebibytes) << 20);
    }
    let batched = examples.batched(model.clone())?;
    let mut session = Session::with_options(&batched, &arguments.running.device()?, &options)?;
    let canceller = session.canceller();
    let inputs = examples.inputs.iter().map(|inputs| inputs.iter().copied());
    let run = || session.run_examples(inputs, &examples.shared);
    let results = interrupt::cancelling(canceller, || progress.during(run))?;

    let mut named = Vec::new();
    for (example, outputs) in examples.names.iter().zip(&results) {
        named.extend(
            outputs
                .iter()
                .map(|(output, array)| (format!("{example}/{output}"), array)),
        );
    }
    let named = named.iter().map(|(name, array)| (name.as_str(), *array));
    Ok(arrays::write_npz(&arguments.output, named)?)
}
