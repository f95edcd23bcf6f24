//! Reads examples ahead until they fill the memory budget, and runs them.

use std::borrow::Borrow;
use std::sync::Arc;

use unspool_ir::internal::TensorInternals;
use unspool_ir::{Error, Result, Tensor};

use super::examples::Example;
use super::lists::List;
use super::plan::Plan;
use super::run::plan_for;
use crate::engine::Engine;
use crate::named::NamedTensors;
use crate::pipelines::Processor;

/// A source is read ahead by at most this many examples.
const MAX_EXAMPLES: usize = 1 << 14;

/// The examples of a lazy run that have been read, and have not run yet.
pub struct Window {
    list: List,
    processor: Processor,
    budget: u64,
    /// The number of the first example that has not run.
    done: usize,
    examples: Vec<Example>,
    /// That of `examples`, once there is one and if they can run.
    plan: Option<Arc<Plan>>,
    bytes: u64,
    /// One that is unlike those before it, and so starts the next window.
    held: Option<Example>,
}

impl Window {
    /// `first` is the number of the first example.
    pub(crate) fn new(list: List, engine: &Engine, first: usize) -> Self {
        Self {
            list,
            processor: engine.device.processor(),
            budget: engine.options.budget(),
            done: first,
            examples: vec![],
            plan: None,
            bytes: 0,
            held: None,
        }
    }

    /// Whether no example waits. The next to be added may then take long, to prepare the model.
    pub fn is_empty(&self) -> bool {
        self.examples.is_empty()
    }

    /// Whether it must run before it takes another example.
    pub fn is_full(&self) -> bool {
        self.held.is_some() || self.examples.len() >= MAX_EXAMPLES || self.bytes >= self.budget
    }

    /// The number that errors give to the next example.
    pub fn next_number(&self) -> usize {
        self.done + self.examples.len()
    }

    /// Checks an example, and adds it to a window that is not full.
    pub fn add<N: AsRef<str>, T: Borrow<Tensor>>(
        &mut self,
        given: impl IntoIterator<Item = (N, T)>,
    ) -> Result<()> {
        let example = self.list.read(self.next_number(), given)?;
        let is_unlike = |first| self.list.collation.check_alike(first, &example).is_err();
        match self.examples.first().is_some_and(is_unlike) {
            true => self.held = Some(example),
            false => self.push(example),
        }
        Ok(())
    }

    fn push(&mut self, example: Example) {
        if self.is_empty() {
            let List { collation, shared } = &self.list;
            self.plan = plan_for(collation, &example, shared, self.processor).ok();
        }
        let tensors = example.tensors.iter().flatten();
        let own = tensors.map(Tensor::host_bytes).sum();
        // With no plan the window is full at once, and running it gives the error.
        let working = self
            .plan
            .as_ref()
            .map_or(u64::MAX, |plan| plan.bytes(example.length()));
        self.bytes = self.bytes.saturating_add(working.max(own));
        self.examples.push(example);
    }

    /// The results up to the first example that fails, and its error.
    pub(crate) async fn run(&mut self, engine: &mut Engine) -> (Vec<NamedTensors>, Option<Error>) {
        let examples = std::mem::take(&mut self.examples);
        let outcome = self
            .list
            .run_until_fault(engine, &examples, self.done)
            .await;
        self.done += examples.len();
        self.bytes = 0;
        if let Some(example) = self.held.take() {
            self.push(example);
        }
        outcome
    }

    /// Fills the window from `source` and runs it. Gives the results up to the first example that
    /// fails, and its error. Once all examples have run, it gives neither.
    pub(crate) async fn advance<N: AsRef<str>, T: Borrow<Tensor>>(
        &mut self,
        engine: &mut Engine,
        source: &mut impl Iterator<Item = impl IntoIterator<Item = (N, T)>>,
    ) -> (Vec<NamedTensors>, Option<Error>) {
        engine.watch.begin();
        let mut unread = None;
        while unread.is_none()
            && !self.is_full()
            && let Some(given) = source.next()
        {
            unread = self.add(given).err();
        }
        let (results, fault) = self.run(engine).await;
        (results, fault.or(unread))
    }
}
