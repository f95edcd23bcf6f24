//! Runs the examples of a list, and says which one is at fault.

use std::borrow::Borrow;

use unspool_ir::{Error, ErrorKind, Result, Tensor, ensure};

use super::examples::{Collation, Example};
use super::run::Job;
use crate::engine::Engine;
use crate::inputs;
use crate::model::Model;
use crate::named::NamedTensors;

/// What is the same for all the examples of a call.
pub(crate) struct List {
    pub(super) collation: Collation,
    /// For each input of the model.
    pub(super) shared: Vec<Option<Tensor>>,
}

fn of_example(error: Error, number: usize) -> Error {
    error.within(format_args!("example {number}"))
}

/// Whether an error may be one example's own, and not that of the device or the call.
fn may_be_own(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Invalid | ErrorKind::Limit)
}

impl List {
    pub fn new(model: &Model, given: &[(&str, Tensor)]) -> Result<Self> {
        let collation = Collation::new(model)?;
        let mut shared = vec![None; model.inputs().len()];
        for (name, tensor) in given {
            let at = inputs::position(model.inputs(), "input", name)?;
            let port = &model.inputs()[at];
            let tensor = inputs::converted(port, tensor)?;
            inputs::check_shape(port, tensor.shape())?;
            let is_new = shared[at].replace(tensor).is_none() && port.lengths_of.is_none();
            ensure!(is_new, Invalid, "input '{}' is given twice", port.name);
        }
        Ok(Self { collation, shared })
    }

    /// An example, with its part of each shared input that has a batch axis after all.
    pub(super) fn read<N: AsRef<str>, T: Borrow<Tensor>>(
        &self,
        number: usize,
        given: impl IntoIterator<Item = (N, T)>,
    ) -> Result<Example> {
        let read = || {
            let mut example = self.collation.read(given)?;
            for (at, port) in self.collation.model.inputs().iter().enumerate() {
                let batch_axis = port
                    .labels()
                    .position(|label| label == Some(&self.collation.label));
                let (Some(all), Some(axis)) = (&self.shared[at], batch_axis) else {
                    continue;
                };
                let count = all.shape()[axis];
                ensure!(
                    example.tensors[at].is_none(),
                    Invalid,
                    "input '{}' is given twice",
                    port.name
                );
                ensure!(
                    number < count,
                    Invalid,
                    "input '{}' has only {count} examples",
                    port.name
                );
                example.tensors[at] = self.collation.part(at, all, number, &example.lengths);
            }
            Ok(example)
        };
        read().map_err(|error| of_example(error, number))
    }

    async fn run_together(
        &self,
        engine: &mut Engine,
        examples: &[Example],
    ) -> Result<Vec<NamedTensors>> {
        if examples.is_empty() {
            return Ok(vec![]);
        }
        let results = Job::new(engine, &self.collation, examples, &self.shared)?
            .run(engine)
            .await?;
        let ports = self.collation.model.outputs().iter();
        let names = ports
            .filter(|port| port.shape_of.is_none())
            .map(|port| &port.name);
        Ok(results
            .into_iter()
            .map(|outputs| names.clone().zip(outputs).collect())
            .collect())
    }

    /// The results up to the first example that fails, and its error. `first` is the first's number.
    pub(super) async fn run_until_fault(
        &self,
        engine: &mut Engine,
        examples: &[Example],
        first: usize,
    ) -> (Vec<NamedTensors>, Option<Error>) {
        let mut results = Vec::new();
        // A stack. What fails is halved, until the example at fault is alone.
        let mut parts = vec![examples];
        while let Some(part) = parts.pop() {
            let seeds = engine.seeds;
            match self.run_together(engine, part).await {
                Ok(more) => results.extend(more),
                Err(error) if !may_be_own(&error) => return (results, Some(error)),
                Err(error) if part.len() == 1 => {
                    let error = of_example(error, first + results.len());
                    return (results, Some(error));
                }
                Err(_) => {
                    // The halves must draw what the whole did.
                    engine.seeds = seeds;
                    let (earlier, later) = part.split_at(part.len() / 2);
                    parts.extend([later, earlier]);
                }
            }
        }
        (results, None)
    }

    pub fn read_all<N: AsRef<str>, T: Borrow<Tensor>>(
        &self,
        given: impl IntoIterator<Item = impl IntoIterator<Item = (N, T)>>,
    ) -> Result<Vec<Example>> {
        let mut examples = Vec::<Example>::new();
        for (number, example) in given.into_iter().enumerate() {
            let example = self.read(number, example)?;
            if let Some(first) = examples.first() {
                self.collation
                    .check_alike(first, &example)
                    .map_err(|error| of_example(error, number))?;
            }
            examples.push(example);
        }
        Ok(examples)
    }

    pub async fn run(
        &self,
        engine: &mut Engine,
        examples: &[Example],
    ) -> Result<Vec<NamedTensors>> {
        match self.run_until_fault(engine, examples, 0).await {
            (results, None) => Ok(results),
            (_, Some(error)) => Err(error),
        }
    }
}
