//! What sessions and streams share: making calls on any kind of device.

mod call;
pub(crate) mod runner;

use std::sync::Arc;

use unspool_cpu::{Cpu, Threads};
use unspool_gpu_rnn::GpuBackend;
use unspool_ir::{Result, ensure};
use unspool_runtime::{Watch, is_blocking};

use crate::device::{Device, Kind};
use crate::model::Model;
use crate::options::{Canceller, Counters, MAX_THREADS, SessionOptions};
use crate::seeds::Seeds;
pub(crate) use call::Call;
use call::Worker;
use runner::Runner;

/// The working memory of one caller, in the form that its device needs.
enum Workspace {
    Reference { peak_bytes: u64 },
    Cpu(Box<CpuRunners>),
    Gpu(Box<Runner<GpuBackend>>),
}

struct CpuRunners {
    /// Shares each kernel among the threads.
    main: Runner<Cpu>,
    /// One for each thread, once a call has given each its own pieces.
    crew: Vec<Runner<Cpu>>,
}

impl CpuRunners {
    /// Those that sit the call out begin it too, so that they free their memory and count none.
    fn begin_call(&mut self) {
        for runner in self.crew.iter_mut().chain([&mut self.main]) {
            runner.backend.begin_call();
        }
    }

    fn peak_bytes(&self) -> u64 {
        let all = self.crew.iter().chain([&self.main]);
        all.map(|runner| runner.backend.peak_bytes()).sum()
    }
}

impl Workspace {
    fn new(
        model: &Model,
        device: &Device,
        options: &SessionOptions,
        watch: Arc<Watch>,
    ) -> Result<Self> {
        let prepared = &model.0.prepared;
        Ok(match &device.0 {
            Kind::Reference => Self::Reference { peak_bytes: 0 },
            Kind::Cpu => {
                let threads = match options.threads {
                    0 => Threads::default(),
                    count => Threads::exactly(count)?,
                };
                let backend = Cpu::new(threads, prepared.cpu_weights.clone(), watch);
                Self::Cpu(Box::new(CpuRunners {
                    main: Runner::new(backend, options.bounds),
                    crew: Vec::new(),
                }))
            }
            Kind::Gpu(gpu, tuning) => {
                let weights = prepared
                    .gpu_weights
                    .get(&gpu.id, || Ok(Default::default()))?;
                let mut backend = GpuBackend::new(gpu.clone(), tuning.clone(), weights, watch)?;
                backend.half_weights = options.half_weights;
                backend.report_dispatches(options.on_progress.clone());
                Self::Gpu(Box::new(Runner::new(backend, options.bounds)))
            }
        })
    }
}

/// A device with the working memory of one caller.
pub(crate) struct Engine {
    pub device: Device,
    pub options: SessionOptions,
    pub watch: Arc<Watch>,
    pub seeds: Seeds,
    workspace: Workspace,
}

impl Engine {
    /// An engine whose programs share their weights with the others of `model`.
    pub fn new(model: &Model, device: &Device, options: &SessionOptions) -> Result<Self> {
        let threads = options.threads;
        ensure!(
            threads <= MAX_THREADS,
            Limit,
            "{threads} threads exceed the limit of {MAX_THREADS}"
        );
        let watch = Arc::new(Watch::new(options.reporter.clone()).estimating(!options.only_polls));
        Ok(Self {
            workspace: Workspace::new(model, device, options, watch.clone())?,
            device: device.clone(),
            options: options.clone(),
            watch,
            seeds: Seeds::new(options.seed),
        })
    }

    pub fn canceller(&self) -> Canceller {
        Canceller(self.watch.clone())
    }

    /// The GPU's side, if this is one.
    pub fn gpu(&mut self) -> Option<&mut GpuBackend> {
        match &mut self.workspace {
            Workspace::Gpu(runner) => Some(&mut runner.backend),
            Workspace::Reference { .. } | Workspace::Cpu(_) => None,
        }
    }

    /// Makes one call, in which `work` can run programs and move their results.
    pub async fn call<T>(&mut self, work: impl AsyncFnOnce(&mut Call) -> Result<T>) -> Result<T> {
        let (worker, gpu) = match &mut self.workspace {
            Workspace::Reference { peak_bytes } => {
                let bounds = self.options.bounds;
                (Worker::Reference { bounds, peak_bytes }, None)
            }
            Workspace::Cpu(runners) => {
                runners.begin_call();
                (Worker::Cpu(&mut runners.main), None)
            }
            Workspace::Gpu(runner) => {
                runner.backend.begin_call();
                let gpu = runner.backend.gpu().clone();
                (Worker::Gpu(runner), Some(gpu))
            }
        };
        let mut call = Call {
            watch: &self.watch,
            seeds: &mut self.seeds,
            worker,
        };
        let work = work(&mut call);
        let result = match gpu {
            Some(gpu) => gpu.guarding(work).await,
            None => work.await,
        };
        match call.gpu() {
            Some(backend) => backend.end_call(result),
            None => result,
        }
    }

    /// How many pieces [`call_in_parallel`](Self::call_in_parallel) would work on at once. An async call
    /// keeps to one, so that it can give way.
    pub fn parallel_pieces(&self) -> usize {
        match &self.workspace {
            Workspace::Cpu(runners) if is_blocking() => runners.main.backend.threads().count(),
            _ => 1,
        }
    }

    /// Makes one call on the CPU path, in which each thread takes whole pieces. None may draw numbers.
    #[cfg(not(target_family = "wasm"))]
    pub fn call_in_parallel<Piece>(
        &mut self,
        pieces: impl Iterator<Item = Piece> + Send,
        work: impl Fn(Piece, &mut Call) -> Result<()> + Sync,
    ) -> Result<()> {
        let Workspace::Cpu(runners) = &mut self.workspace else {
            unreachable!("only the CPU path has more than one piece at a time")
        };
        runners.begin_call();
        let CpuRunners { main, crew } = &mut **runners;
        let threads = main.backend.threads();
        let member = || Runner::new(main.backend.single_threaded(), self.options.bounds);
        crew.resize_with(threads.count(), member);
        let (watch, seeds) = (&*self.watch, self.seeds);
        threads.share(crew, pieces, |piece, runner| {
            let mut call = Call {
                watch,
                seeds: &mut seeds.clone(),
                worker: Worker::Cpu(runner),
            };
            work(piece, &mut call)
        })
    }

    /// The steps of a model's program on this device.
    #[cfg(feature = "cli")]
    pub fn schedule(
        &self,
        model: &Model,
        variant: &crate::model::prepared::Variant,
    ) -> Result<String> {
        match &self.workspace {
            Workspace::Cpu(runners) => runners.main.schedule(model, variant),
            Workspace::Gpu(runner) => runner.schedule(model, variant),
            Workspace::Reference { .. } => {
                unspool_ir::bail!(Unsupported, "the reference has no schedule")
            }
        }
    }

    pub fn counters(&self) -> Counters {
        let on_host = |peak_bytes| Counters {
            peak_bytes,
            ..Counters::default()
        };
        match &self.workspace {
            Workspace::Reference { peak_bytes } => on_host(*peak_bytes),
            Workspace::Cpu(runners) => on_host(runners.peak_bytes()),
            Workspace::Gpu(runner) => {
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
