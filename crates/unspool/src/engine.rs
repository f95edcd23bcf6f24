//! What sessions and streams share: making calls on any kind of device.

use std::collections::HashMap;
use std::sync::Arc;

use unspool_cpu::{Cpu, Threads};
use unspool_gpu_rnn::{Recorder, Value};
use unspool_ir::{Labels, Result, Tensor, ensure};
use unspool_runtime::{Backend, Executor, Program, Watch};

use crate::device::{Device, Kind, rounded};
use crate::model::Model;
use crate::options::{Canceller, Counters, MAX_THREADS, SessionOptions};
use crate::pipelines;
use crate::prepared::Variant;

/// A back end, and an executor for each program that it has run.
struct Runner<B: Backend> {
    backend: B,
    /// By the program's address, which its executor keeps in use.
    executors: HashMap<usize, Executor<B>>,
}

impl<B: Backend> Runner<B> {
    fn new(backend: B) -> Self {
        Self {
            backend,
            executors: HashMap::new(),
        }
    }

    fn run(
        &mut self,
        program: Arc<Program<B>>,
        inputs: Vec<unspool_runtime::Value<B::Memory>>,
        options: &SessionOptions,
        watch: &Watch,
    ) -> Result<Vec<unspool_runtime::Value<B::Memory>>> {
        let executor = self.executors.entry(Arc::as_ptr(&program) as usize);
        let executor = executor.or_insert_with(|| Executor::new(program, options.bounds));
        executor.run(&mut self.backend, inputs, watch)
    }
}

enum Worker {
    Reference { peak_bytes: u64 },
    Cpu(Box<Runner<Cpu>>),
    Gpu(Box<Recorder>),
}

/// A device with the working memory of one caller.
pub(crate) struct Engine {
    pub device: Device,
    pub options: SessionOptions,
    pub watch: Arc<Watch>,
    worker: Worker,
}

impl Engine {
    /// An engine whose programs share their weights with the others of `model`.
    pub fn new(model: &Model, device: &Device, options: &SessionOptions) -> Result<Self> {
        let watch = Arc::new(Watch::new(options.reporter.clone()));
        let threads = options.threads;
        ensure!(
            threads <= MAX_THREADS,
            Limit,
            "{threads} threads exceed the limit of {MAX_THREADS}"
        );
        let worker = match &device.0 {
            Kind::Reference => Worker::Reference { peak_bytes: 0 },
            Kind::Cpu => {
                let threads = if threads == 0 {
                    Threads::default()
                } else {
                    Threads::exactly(threads)?
                };
                let weights = model.0.prepared.cpu_weights.clone();
                Worker::Cpu(Box::new(Runner::new(Cpu::new(
                    threads,
                    weights,
                    watch.clone(),
                ))))
            }
            Kind::Gpu(gpu, tuning) => {
                let mut recorder = Recorder::new(gpu.clone(), tuning.clone())?;
                recorder.on_progress.clone_from(&options.on_progress);
                Worker::Gpu(Box::new(recorder))
            }
        };
        Ok(Self {
            device: device.clone(),
            options: options.clone(),
            watch,
            worker,
        })
    }

    pub fn canceller(&self) -> Canceller {
        Canceller(self.watch.clone())
    }

    /// The GPU's side, if this is one.
    pub fn recorder(&mut self) -> Option<&mut Recorder> {
        match &mut self.worker {
            Worker::Gpu(recorder) => Some(recorder),
            Worker::Reference { .. } | Worker::Cpu(_) => None,
        }
    }

    /// Makes one call, in which `work` can run programs and move their results.
    pub fn call<T>(&mut self, work: impl FnOnce(&mut Call) -> Result<T>) -> Result<T> {
        let Self {
            device,
            options,
            watch,
            worker,
        } = self;
        let call = |side: Side| {
            work(&mut Call {
                device,
                options,
                watch,
                side,
            })
        };
        match worker {
            Worker::Reference { peak_bytes } => call(Side::Reference(peak_bytes)),
            Worker::Cpu(runner) => {
                runner.backend.begin_call();
                call(Side::Cpu(runner))
            }
            Worker::Gpu(recorder) => recorder.call(|recorder| call(Side::Gpu(recorder))),
        }
    }

    pub fn counters(&self) -> Counters {
        let on_host = |peak_bytes| Counters {
            peak_bytes,
            ..Counters::default()
        };
        match &self.worker {
            Worker::Reference { peak_bytes } => on_host(*peak_bytes),
            Worker::Cpu(runner) => on_host(runner.backend.peak_bytes()),
            Worker::Gpu(recorder) => {
                let counts = recorder.counts;
                Counters {
                    dispatches: counts.dispatches,
                    submits: counts.submits,
                    readbacks: counts.readbacks,
                    uploaded_bytes: counts.uploaded_bytes,
                    downloaded_bytes: counts.downloaded_bytes,
                    peak_bytes: counts.peak_bytes,
                }
            }
        }
    }
}

enum Side<'a> {
    Reference(&'a mut u64),
    Cpu(&'a mut Runner<Cpu>),
    Gpu(&'a mut Recorder),
}

/// A call in progress. Unless it is on a GPU, every value is on the host.
pub(crate) struct Call<'a> {
    device: &'a Device,
    options: &'a SessionOptions,
    watch: &'a Watch,
    side: Side<'a>,
}

fn host_tensors(values: Vec<Value>) -> impl Iterator<Item = Tensor> {
    values
        .into_iter()
        .filter_map(|value| value.as_host().cloned())
}

impl Call<'_> {
    /// The GPU's side, if this is one.
    pub fn recorder(&mut self) -> Option<&mut Recorder> {
        match &mut self.side {
            Side::Gpu(recorder) => Some(recorder),
            Side::Reference(_) | Side::Cpu(_) => None,
        }
    }

    /// Runs a model on one value for each of its inputs, or none for an optional one. The model
    /// keeps the program for all its sessions.
    pub fn run(
        &mut self,
        model: &Model,
        inputs: Vec<Option<Value>>,
        labels: Labels,
    ) -> Result<Vec<Value>> {
        let variant = Variant {
            given: inputs.iter().map(Option::is_some).collect(),
            labels,
        };
        let inputs: Vec<_> = inputs.into_iter().flatten().collect();
        let prepared = &model.0.prepared;
        let source = || model.with_inputs(&variant.given, labels);
        let optimised = || pipelines::for_running(source()?).map(Arc::new);
        match &mut self.side {
            Side::Reference(peak_bytes) => {
                let build = || {
                    Ok(unspool_oracle::Program::new(Arc::new(
                        pipelines::for_reference(source()?)?,
                    )))
                };
                let program = prepared.reference.get(&variant, build)?;
                let poll = || self.watch.poll(0.0);
                let outputs;
                (outputs, **peak_bytes) =
                    program.run(host_tensors(inputs).collect(), self.options.bounds, &poll)?;
                Ok(outputs
                    .iter()
                    .flat_map(unspool_oracle::Value::tensors)
                    .map(Value::Host)
                    .collect())
            }
            Side::Cpu(runner) => {
                let program = prepared
                    .cpu
                    .get(&variant, || Ok(Program::new(&runner.backend, optimised()?)))?;
                let inputs = host_tensors(inputs)
                    .map(unspool_runtime::Value::Host)
                    .collect();
                let outputs = runner.run(program, inputs, self.options, self.watch)?;
                let on_host = |output| match output {
                    unspool_runtime::Value::Host(tensor) => Ok(Value::Host(tensor)),
                    unspool_runtime::Value::Device(view) => {
                        runner.backend.take(view).map(Value::Host)
                    }
                };
                outputs.into_iter().map(on_host).collect()
            }
            Side::Gpu(recorder) => {
                let Kind::Gpu(gpu, _) = &self.device.0 else {
                    unreachable!("a recorder is a GPU's")
                };
                let half_weights = self.options.half_weights;
                let build = || {
                    Ok((
                        unspool_gpu_rnn::Program::new(gpu, optimised()?, half_weights),
                        gpu.clone(),
                    ))
                };
                let program = prepared.gpu.get(
                    &(self.device.address(), half_weights, variant.clone()),
                    build,
                )?;
                program.0.run(recorder, &inputs, self.options.bounds)
            }
        }
    }

    /// Copies values to the host, and fails if a kernel has.
    pub fn read(&mut self, values: &[Value]) -> Result<Vec<Tensor>> {
        let tensors = match self.recorder() {
            Some(recorder) => recorder.to_host(values)?,
            None => values.iter().filter_map(Value::as_host).cloned().collect(),
        };
        Ok(tensors.iter().map(rounded).collect())
    }
}
