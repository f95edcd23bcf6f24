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
    pub fn new<'a>(
        model: &Model,
        given: impl Iterator<Item = (&'a str, &'a Tensor)>,
    ) -> Result<Self> {
        let collation = Collation::new(model)?;
        let mut shared = vec![None; model.inputs().len()];
        for (name, tensor) in given {
            let at = inputs::position(model.inputs(), "input", name)?;
            let port = &model.inputs()[at];
            inputs::give_once(port, &mut shared[at], inputs::accepted(port, tensor)?)?;
            // The examples give their lengths themselves.
            if port.lengths_of.is_some() {
                return Err(inputs::given_twice(port));
            }
        }
        Ok(Self { collation, shared })
    }

    /// Checks and converts what a caller gives for the example with this number.
    pub(super) fn read<N: AsRef<str>, T: Borrow<Tensor>>(
        &self,
        number: usize,
        given: impl IntoIterator<Item = (N, T)>,
    ) -> Result<Example> {
        self.collation
            .read(given)
            .and_then(|example| self.with_shared_parts(example, number))
            .map_err(|error| of_example(error, number))
    }

    /// Gives an example its part of each shared input that has a batch axis after all, such as `h0`.
    fn with_shared_parts(&self, mut example: Example, number: usize) -> Result<Example> {
        let collation = &self.collation;
        for (at, port) in collation.model.inputs().iter().enumerate() {
            let (Some(all), Some(axis)) = (&self.shared[at], port.axis_of(&collation.label)) else {
                continue;
            };
            if example.tensors[at].is_some() {
                return Err(inputs::given_twice(port));
            }
            let count = all.shape()[axis];
            ensure!(
                number < count,
                Invalid,
                "input '{}' has only {count} examples",
                port.name
            );
            example.tensors[at] = collation.part(at, all, number, &example.lengths);
        }
        Ok(example)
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
