//! A call in progress: running programs, and moving their results.

use std::sync::Arc;

use unspool_cpu::Cpu;
use unspool_gpu_rnn::{GpuBackend, Value};
use unspool_ir::{Labels, Layout, Result, Tensor};
use unspool_runtime::{Bounds, Watch};

use super::runner::Runner;
use crate::device::rounded;
use crate::model::prepared::Variant;
use crate::seeds::Seeds;
use crate::{Model, pipelines};

/// What does the work of a call, or of one thread's pieces of it.
pub(super) enum Worker<'a> {
    Reference {
        bounds: Bounds,
        peak_bytes: &'a mut u64,
    },
    Cpu(&'a mut Runner<Cpu>),
    Gpu(&'a mut Runner<GpuBackend>),
}

/// Unless it is on a GPU, every value is on the host.
pub(crate) struct Call<'a> {
    pub watch: &'a Watch,
    pub(super) seeds: &'a mut Seeds,
    pub(super) worker: Worker<'a>,
}

impl Call<'_> {
    /// The GPU's side, if this is one.
    pub fn gpu(&mut self) -> Option<&mut GpuBackend> {
        match &mut self.worker {
            Worker::Gpu(runner) => Some(&mut runner.backend),
            Worker::Reference { .. } | Worker::Cpu(_) => None,
        }
    }

    /// Runs a model on one value for each of its inputs, or none for an optional one. The model
    /// keeps the program for all its sessions.
    pub async fn run(
        &mut self,
        model: &Model,
        inputs: Vec<Option<Value>>,
        labels: Labels,
    ) -> Result<Vec<Value>> {
        let variant = Variant {
            given: inputs.iter().map(Option::is_some).collect(),
            labels,
        };
        let shape = |input: usize| inputs[input].as_ref().map(Value::shape);
        let model = &model.for_ranks(|input| shape(input).map(<[_]>::len))?;
        let size = |input, axis: usize| shape(input)?.get(axis).copied();
        let seed = self
            .seeds
            .take(&model.0.source, &model.0.example_counts, &size);
        let mut inputs: Vec<_> = inputs.into_iter().flatten().collect();
        inputs.extend(seed.map(Value::Host));
        match &mut self.worker {
            Worker::Cpu(runner) => runner.run(model, &variant, inputs, self.watch).await,
            Worker::Gpu(runner) => runner.run(model, &variant, inputs, self.watch).await,
            Worker::Reference { bounds, peak_bytes } => {
                let program = reference_program(model, &variant)?;
                let poll = || self.watch.poll(0.0);
                let (outputs, peak) = program.run(on_host(&inputs), *bounds, &poll)?;
                **peak_bytes = peak;
                let tensors = outputs.iter().flat_map(unspool_oracle::Value::tensors);
                Ok(tensors.map(Value::Host).collect())
            }
        }
    }

    /// [`run`](Self::run), and then [`read`](Self::read) all the outputs.
    pub async fn run_to_host(
        &mut self,
        model: &Model,
        inputs: Vec<Option<Value>>,
        labels: Labels,
    ) -> Result<Vec<Tensor>> {
        let outputs = self.run(model, inputs, labels).await?;
        self.read(&outputs).await
    }

    /// Compiles every kernel that the programs run so far may need at other sizes.
    pub fn compile_all(&self) -> Result<()> {
        if let Worker::Gpu(runner) = &self.worker {
            for program in runner.programs() {
                runner.backend.compile(program)?;
            }
        }
        Ok(())
    }

    /// Cuts a result into parts of these sizes along an axis.
    pub fn split(&mut self, whole: Tensor, axis: usize, sizes: &[usize]) -> Result<Vec<Tensor>> {
        let parts = Layout::dense(whole.shape()).parts(axis, sizes);
        match &mut self.worker {
            Worker::Cpu(runner) => runner.backend.copy_out(whole, &parts),
            Worker::Gpu(_) | Worker::Reference { .. } => {
                Ok(parts.iter().map(|part| part.read(&whole)).collect())
            }
        }
    }

    /// Copies values to the host, and fails if a kernel has.
    pub async fn read(&mut self, values: &[Value]) -> Result<Vec<Tensor>> {
        let tensors = match self.gpu() {
            Some(gpu) => gpu.to_host(values).await?,
            None => on_host(values),
        };
        Ok(tensors.iter().map(rounded).collect())
    }
}

fn on_host(values: &[Value]) -> Vec<Tensor> {
    values.iter().filter_map(Value::as_host).cloned().collect()
}

fn reference_program(model: &Model, variant: &Variant) -> Result<Arc<unspool_oracle::Program>> {
    model.0.prepared.reference.get(variant, || {
        let graph = pipelines::for_reference(model.for_variant(variant)?)?;
        Ok(unspool_oracle::Program::new(Arc::new(graph)))
    })
}
