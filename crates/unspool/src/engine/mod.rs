//! What sessions and streams share: making calls on any kind of device.

use std::sync::Arc;

use unspool_cpu::{Cpu, Threads};
use unspool_gpu_rnn::{GpuBackend, Value};
use unspool_ir::{Labels, Layout, Result, Tensor, ensure};
use unspool_runtime::{Bounds, Watch, is_blocking};

use crate::device::{Device, Kind, rounded};
use crate::model::Model;
use crate::options::{Canceller, Counters, MAX_THREADS, SessionOptions};
use crate::pipelines::{self, Processor};
use crate::model::prepared::Variant;
use crate::engine::runner::Runner;
use crate::seeds::Seeds;

enum Worker {
    Reference { peak_bytes: u64 },
    Cpu(Box<Runner<Cpu>>),
    Gpu(Box<Runner<GpuBackend>>),
}

impl Worker {
    fn begin_on_cpu(&mut self) {
        if let Self::Cpu(runner) = self {
            runner.backend.begin_call();
        }
    }

    fn cpu(&self) -> Option<&Cpu> {
        match self {
            Self::Cpu(runner) => Some(&runner.backend),
            Self::Reference { .. } | Self::Gpu(_) => None,
        }
    }

    fn gpu(&mut self) -> Option<&mut GpuBackend> {
        match self {
            Self::Gpu(runner) => Some(&mut runner.backend),
            Self::Reference { .. } | Self::Cpu(_) => None,
        }
    }
}

/// A device with the working memory of one caller.
pub(crate) struct Engine {
    pub device: Device,
    pub options: SessionOptions,
    pub watch: Arc<Watch>,
    pub seeds: Seeds,
    worker: Worker,
    /// One for each thread of the CPU path, if the last call gave each its own work.
    crew: Vec<Worker>,
}

impl Engine {
    /// An engine whose programs share their weights with the others of `model`.
    pub fn new(model: &Model, device: &Device, options: &SessionOptions) -> Result<Self> {
        let watch = Arc::new(Watch::new(options.reporter.clone()).estimating(!options.only_polls));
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
                Worker::Cpu(Runner::new(
                    Cpu::new(threads, weights, watch.clone()),
                    options.bounds,
                ))
            }
            Kind::Gpu(gpu, tuning) => {
                let weights = model
                    .0
                    .prepared
                    .gpu_weights
                    .get(&gpu.id, || Ok(Default::default()))?;
                let mut backend =
                    GpuBackend::new(gpu.clone(), tuning.clone(), weights, watch.clone())?;
                backend.half_weights = options.half_weights;
                backend.report_dispatches(options.on_progress.clone());
                Worker::Gpu(Runner::new(backend, options.bounds))
            }
        };
        Ok(Self {
            device: device.clone(),
            options: options.clone(),
            watch,
            seeds: Seeds::new(options.seed),
            worker,
            crew: Vec::new(),
        })
    }

    pub fn processor(&self) -> Processor {
        match self.worker {
            Worker::Reference { .. } => Processor::Reference,
            Worker::Cpu(_) => Processor::Cpu,
            Worker::Gpu(_) => Processor::Gpu,
        }
    }

    pub fn canceller(&self) -> Canceller {
        Canceller(self.watch.clone())
    }

    /// The GPU's side, if this is one.
    pub fn gpu(&mut self) -> Option<&mut GpuBackend> {
        self.worker.gpu()
    }

    /// Makes one call, in which `work` can run programs and move their results.
    pub async fn call<T>(&mut self, work: impl AsyncFnOnce(&mut Call) -> Result<T>) -> Result<T> {
        self.crew.clear();
        self.worker.begin_on_cpu();
        let gpu = self.gpu().map(|backend| {
            backend.begin_call();
            backend.gpu().clone()
        });
        let mut call = Call {
            bounds: self.options.bounds,
            watch: &self.watch,
            seeds: &mut self.seeds,
            worker: &mut self.worker,
        };
        let work = work(&mut call);
        let result = match gpu {
            Some(gpu) => gpu.guarding(work).await,
            None => work.await,
        };
        match self.gpu() {
            Some(backend) => backend.end_call(result),
            None => result,
        }
    }

    /// How many pieces [`call_in_parallel`](Self::call_in_parallel) would work on at once. An async call
    /// keeps to one, so that it can give way.
    pub fn parallel_pieces(&self) -> usize {
        let cpu = self.worker.cpu().filter(|_| is_blocking());
        cpu.map_or(1, |cpu| cpu.threads().count())
    }

    /// Makes one call on the CPU path, in which each thread takes whole pieces. None may draw numbers.
    #[cfg(not(target_family = "wasm"))]
    pub fn call_in_parallel<Piece>(
        &mut self,
        pieces: impl Iterator<Item = Piece> + Send,
        work: impl Fn(Piece, &mut Call) -> Result<()> + Sync,
    ) -> Result<()> {
        self.worker.begin_on_cpu();
        let cpu = self.worker.cpu().expect("only the CPU path has threads");
        let (bounds, watch, seeds) = (self.options.bounds, &*self.watch, self.seeds);
        let member = || Worker::Cpu(Runner::new(cpu.single_threaded(), bounds));
        self.crew.resize_with(cpu.threads().count(), member);
        self.crew.iter_mut().for_each(Worker::begin_on_cpu);
        cpu.threads()
            .share(&mut self.crew, pieces, |piece, worker| {
                let seeds = &mut seeds.clone();
                work(
                    piece,
                    &mut Call {
                        bounds,
                        watch,
                        seeds,
                        worker,
                    },
                )
            })
    }

    /// The steps of a model's program on this device.
    #[cfg(feature = "cli")]
    pub fn schedule(&self, model: &Model, variant: &Variant) -> Result<String> {
        use crate::engine::runner::Attached;
        Ok(match &self.worker {
            Worker::Cpu(runner) => runner
                .backend
                .program_of(model, variant)?
                .schedule()
                .to_string(),
            Worker::Gpu(runner) => runner
                .backend
                .program_of(model, variant)?
                .schedule()
                .to_string(),
            Worker::Reference { .. } => {
                unspool_ir::bail!(Unsupported, "the reference has no schedule")
            }
        })
    }

    pub fn counters(&self) -> Counters {
        let on_host = |peak_bytes| Counters {
            peak_bytes,
            ..Counters::default()
        };
        match &self.worker {
            Worker::Reference { peak_bytes } => on_host(*peak_bytes),
            Worker::Cpu(runner) => {
                let crew = self.crew.iter().filter_map(Worker::cpu);
                on_host(crew.chain([&runner.backend]).map(Cpu::peak_bytes).sum())
            }
            Worker::Gpu(runner) => {
                let counts = runner.backend.counts();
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

/// A call in progress. Unless it is on a GPU, every value is on the host.
pub(crate) struct Call<'a> {
    bounds: Bounds,
    watch: &'a Watch,
    seeds: &'a mut Seeds,
    worker: &'a mut Worker,
}

impl Call<'_> {
    /// The GPU's side, if this is one.
    pub fn gpu(&mut self) -> Option<&mut GpuBackend> {
        self.worker.gpu()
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
        let inputs: Vec<_> = inputs
            .into_iter()
            .flatten()
            .chain(seed.map(Value::Host))
            .collect();
        match self.worker {
            Worker::Cpu(runner) => runner.run(model, &variant, inputs, self.watch).await,
            Worker::Gpu(runner) => runner.run(model, &variant, inputs, self.watch).await,
            Worker::Reference { peak_bytes } => {
                let build = || {
                    let graph = pipelines::for_reference(model.for_variant(&variant)?)?;
                    Ok(unspool_oracle::Program::new(Arc::new(graph)))
                };
                let program = model.0.prepared.reference.get(&variant, build)?;
                let inputs = inputs.iter().filter_map(Value::as_host).cloned().collect();
                let outputs;
                (outputs, *peak_bytes) =
                    program.run(inputs, self.bounds, &|| self.watch.poll(0.0))?;
                let tensors = outputs.iter().flat_map(unspool_oracle::Value::tensors);
                Ok(tensors.map(Value::Host).collect())
            }
        }
    }

    /// Compiles every kernel that the programs run so far may need at other sizes.
    pub fn compile_all(&self) -> Result<()> {
        match &*self.worker {
            Worker::Gpu(runner) => runner
                .programs()
                .try_for_each(|program| runner.backend.compile(program)),
            Worker::Reference { .. } | Worker::Cpu(_) => Ok(()),
        }
    }

    /// Cuts a result into parts of these sizes along an axis.
    pub fn split(&mut self, whole: Tensor, axis: usize, sizes: &[usize]) -> Result<Vec<Tensor>> {
        let parts = Layout::dense(whole.shape()).parts(axis, sizes);
        match self.worker {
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
            None => values.iter().filter_map(Value::as_host).cloned().collect(),
        };
        Ok(tensors.iter().map(rounded).collect())
    }
}
