//! How calls are set up, stopped and measured.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use unspool_runtime::{Bounds, Progress, Reporter, Watch};

/// Threads of one session.
pub(crate) const MAX_THREADS: usize = 1024;

const DEFAULT_BUDGET: u64 = 256 << 20;

/// How a [`Session`](crate::Session) runs.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct SessionOptions {
    pub(crate) bounds: Bounds,
    pub(crate) half_weights: bool,
    pub(crate) threads: usize,
    pub(crate) seed: u64,
    pub(crate) memory_budget: Option<u64>,
    /// The first release's report, of dispatches.
    pub(crate) on_progress: Option<Arc<dyn Fn(u64) + Send + Sync>>,
    pub(crate) reporter: Option<Reporter>,
    /// Whether the reporter has no use for the fraction that is done.
    pub(crate) only_polls: bool,
}

impl SessionOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The trips after which a loop ends in an error; 1,000,000 by default. A recurrence that is
    /// compiled has no limit but its sequence's length.
    #[must_use]
    pub fn max_trips(mut self, max_trips: u64) -> Self {
        self.bounds.max_trips = max_trips;
        self
    }

    /// Holds the weights of products, convolutions and recurrent layers as float16 on a GPU, and
    /// still sums in float32. That halves their memory, and rounds each by up to 1 part in 2,048.
    /// The CPU path ignores it.
    #[must_use]
    pub fn half_weights(self, half_weights: bool) -> Self {
        Self {
            half_weights,
            ..self
        }
    }

    /// Gives the session this many threads on the CPU path, the calling one among them; at most
    /// 1,024. With 0, the default, it shares rayon's threads with other sessions.
    #[must_use]
    pub fn threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    /// Decides the random numbers of a model that draws any; 0 by default. Each call draws new ones.
    /// The n-th example that a session runs gets the same on every device, alone or in any batch, so
    /// sessions that should draw different numbers need different seeds.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// The working memory that examples which run together may take, by an estimate from their
    /// lengths; 256 MiB by default. A longer list runs in groups. An example that needs more runs alone.
    #[must_use]
    pub fn memory_budget(self, bytes: u64) -> Self {
        Self {
            memory_budget: Some(bytes),
            ..self
        }
    }

    pub(crate) fn budget(&self) -> u64 {
        self.memory_budget.unwrap_or(DEFAULT_BUDGET).max(1)
    }

    /// Tells `report` how far a long call has come, up to 20 times a second, on any device. It is
    /// called from one of the session's threads at a time, and may [cancel](Canceller) the call.
    #[must_use]
    pub fn report_progress(mut self, report: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        self.reporter = Some(Arc::new(report));
        self
    }

    /// Called with the number of dispatches so far, each time that a long call on a GPU submits part
    /// of its work. [`report_progress`](Self::report_progress) suits a progress bar better.
    #[must_use]
    pub fn on_progress(self, report: impl Fn(u64) + Send + Sync + 'static) -> Self {
        Self {
            on_progress: Some(Arc::new(report)),
            ..self
        }
    }
}

impl fmt::Debug for SessionOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SessionOptions")
            .field("max_trips", &self.bounds.max_trips)
            .field("half_weights", &self.half_weights)
            .field("threads", &self.threads)
            .field("seed", &self.seed)
            .field("memory_budget", &self.budget())
            .finish_non_exhaustive()
    }
}

/// Stops the calls of one [`Session`](crate::Session) or [`Streams`](crate::Streams), from any thread.
#[derive(Clone)]
pub struct Canceller(pub(crate) Arc<Watch>);

impl Canceller {
    /// Makes the call in progress end with [`ErrorKind::Cancelled`](crate::ErrorKind::Cancelled),
    /// within about 100 ms once its model has been prepared. Later calls are not affected, and
    /// between calls this does nothing.
    pub fn cancel(&self) {
        self.0.cancel();
    }
}

impl fmt::Debug for Canceller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Canceller").finish_non_exhaustive()
    }
}

/// What one call did. On the CPU path only `peak_bytes` is counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Kernels launched.
    pub dispatches: u64,
    /// Batches of work handed to the GPU.
    pub submits: u64,
    /// Times that the host waited for a result.
    pub readbacks: u64,
    /// Bytes of tensors sent to the GPU, which include the weights only on their first use.
    pub uploaded_bytes: u64,
    /// Bytes of tensors fetched from it.
    pub downloaded_bytes: u64,
    /// The most memory that tensors other than weights held at once.
    pub peak_bytes: u64,
}

/// The GPU's own timing of one kernel over one call.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelTime {
    /// A description for people; not stable.
    pub kernel: String,
    /// How often it was launched.
    pub dispatches: u64,
    /// The time of all of them.
    pub time: Duration,
}
