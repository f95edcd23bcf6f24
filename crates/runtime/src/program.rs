//! A schedule with its kernels: all that the callers of one graph on one device share.

use std::sync::Arc;

use unspool_ir::Graph;

use crate::backend::Backend;
use crate::lower::lower;
use crate::schedule::Schedule;

/// A graph that is ready to run on one device, from any number of threads.
pub struct Program<B: Backend> {
    pub(crate) schedule: Schedule,
    pub(crate) kernels: Vec<B::Kernel>,
}

impl<B: Backend> Program<B> {
    /// Lowers a graph of plain tensors, and chooses its kernels.
    pub fn new(backend: &B, graph: Arc<Graph>) -> Self {
        let schedule = lower(graph, backend.target());
        let kernels = schedule
            .kernels
            .iter()
            .map(|spec| backend.prepare(spec))
            .collect();
        Self { schedule, kernels }
    }

    /// Its steps.
    pub fn schedule(&self) -> &Schedule {
        &self.schedule
    }

    /// The back end's kernel for each of the schedule's.
    pub fn kernels(&self) -> &[B::Kernel] {
        &self.kernels
    }
}
