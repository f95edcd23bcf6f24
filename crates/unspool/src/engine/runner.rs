//! Runs a model's programs on a back end, in the same way on each.

use std::collections::HashMap;
use std::sync::Arc;

use unspool_cpu::Cpu;
use unspool_gpu_rnn::GpuBackend;
use unspool_ir::{Graph, Result};
use unspool_runtime::{Backend, Bounds, Executor, Program, Value, View, Watch};

use crate::model::Model;
use crate::model::prepared::Variant;
use crate::pipelines::{self, Processor};

/// A value as sessions and streams hold it. Only a GPU keeps any off the host.
type Held = unspool_gpu_rnn::Value;

/// How a back end meets the facade.
pub(crate) trait Attached: Backend + Sized {
    /// The program that the model keeps for all its sessions on this device.
    fn program_of(&self, model: &Model, variant: &Variant) -> Result<Arc<Program<Self>>>;

    fn accept(&mut self, input: Held) -> Value<Self::Memory>;

    fn hand_over(&mut self, output: View<Self::Memory>) -> Result<Held>;
}

fn optimised(model: &Model, variant: &Variant, processor: Processor) -> Result<Arc<Graph>> {
    let source = model.for_variant(variant)?;
    let graph = pipelines::for_running(source, processor)?;
    Ok(Arc::new(pipelines::for_device(graph, processor)?))
}

impl Attached for Cpu {
    fn program_of(&self, model: &Model, variant: &Variant) -> Result<Arc<Program<Self>>> {
        let build = || {
            let graph = optimised(model, variant, Processor::Cpu)?;
            Ok(Program::new(self, graph))
        };
        model.0.prepared.cpu.get(variant, build)
    }

    fn accept(&mut self, input: Held) -> Value<Self::Memory> {
        match input {
            Held::Host(tensor) => Value::Host(tensor),
            Held::Device(_) => unreachable!("an input on another device is refused"),
        }
    }

    fn hand_over(&mut self, output: View<Self::Memory>) -> Result<Held> {
        self.take(output).map(Held::Host)
    }
}

impl Attached for GpuBackend {
    fn program_of(&self, model: &Model, variant: &Variant) -> Result<Arc<Program<Self>>> {
        let key = (self.gpu().id, self.half_weights, variant.clone());
        let build = || Ok(self.program(optimised(model, variant, Processor::Gpu)?));
        model.0.prepared.gpu.get(&key, build)
    }

    fn accept(&mut self, input: Held) -> Held {
        if let Held::Device(view) = &input {
            self.hold(view);
        }
        input
    }

    fn hand_over(&mut self, output: View<Self::Memory>) -> Result<Held> {
        Ok(Held::Device(output))
    }
}

/// A back end, and an executor for each program that it has run.
pub(crate) struct Runner<B: Backend> {
    pub backend: B,
    bounds: Bounds,
    /// By the program's address, which its executor keeps in use.
    executors: HashMap<usize, Executor<B>>,
}

impl<B: Attached> Runner<B> {
    pub fn new(backend: B, bounds: Bounds) -> Self {
        Self {
            backend,
            bounds,
            executors: HashMap::new(),
        }
    }

    /// The steps of a model's program, as text.
    #[cfg(feature = "cli")]
    pub fn schedule(&self, model: &Model, variant: &Variant) -> Result<String> {
        let program = self.backend.program_of(model, variant)?;
        Ok(program.schedule().to_string())
    }

    /// Those that it has run.
    pub fn programs(&self) -> impl Iterator<Item = &Arc<Program<B>>> {
        self.executors.values().map(Executor::program)
    }

    pub async fn run(
        &mut self,
        model: &Model,
        variant: &Variant,
        inputs: Vec<Held>,
        watch: &Watch,
    ) -> Result<Vec<Held>> {
        let backend = &mut self.backend;
        let program = backend.program_of(model, variant)?;
        let executor = self.executors.entry(Arc::as_ptr(&program) as usize);
        let executor = executor.or_insert_with(|| Executor::new(program, self.bounds));
        let inputs = inputs
            .into_iter()
            .map(|input| backend.accept(input))
            .collect();
        let outputs = executor.run(backend, inputs, watch).await?;
        let hand_over = |output| match output {
            Value::Host(tensor) => Ok(Held::Host(tensor)),
            Value::Device(view) => backend.hand_over(view),
        };
        outputs.into_iter().map(hand_over).collect()
    }
}
