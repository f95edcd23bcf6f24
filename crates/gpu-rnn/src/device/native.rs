//! What differs outside a browser, where a thread can block. `browser.rs` has the same items.
//!
//! wgpu has no error value for a device that is lost during a wait: it panics. That one panic is
//! caught, and a hook keeps it from being reported as a crash. Every other panic reaches the hook
//! that the program had before.

use std::any::Any;
use std::borrow::Cow;
use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Once, OnceLock};
use std::time::Duration;

pub(crate) const CAN_BLOCK: bool = true;

/// How long a wait goes on before the caller can give up.
const PATIENCE: Duration = Duration::from_millis(10);

thread_local! {
    static IS_WAITING: Cell<bool> = const { Cell::new(false) };
}

pub(crate) async fn adapters(instance: &wgpu::Instance) -> Vec<wgpu::Adapter> {
    instance.enumerate_adapters(wgpu::Backends::all()).await
}

pub(crate) fn adapter_info(device: &wgpu::Device) -> wgpu::AdapterInfo {
    device.adapter_info()
}

/// naga needs none.
pub(crate) fn with_directives(source: &str) -> Cow<'_, str> {
    source.into()
}

/// Also gives an error that wgpu has met on this thread meanwhile, which would else be a panic.
pub(crate) fn catching<T>(
    device: &wgpu::Device,
    work: impl FnOnce() -> T,
) -> (T, Option<wgpu::Error>) {
    use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
    let scopes = [Validation, Internal, OutOfMemory].map(|filter| device.push_error_scope(filter));
    let result = work();
    let innermost_first = scopes.into_iter().rev();
    let errors = innermost_first.map(|scope| pollster::block_on(scope.pop()));
    (result, errors.fold(None, Option::or))
}

/// The end of a submit.
#[derive(Clone)]
pub(crate) struct Fence(wgpu::SubmissionIndex);

impl Fence {
    pub fn submit(queue: &wgpu::Queue, commands: Option<wgpu::CommandBuffer>) -> Option<Self> {
        queue.submit(commands).map(Self)
    }

    /// Waits a moment, and says whether the submit has ended, or why it never will.
    pub async fn wait_briefly(&self, device: &wgpu::Device) -> Result<bool, String> {
        block_briefly(device, self.0.clone())
    }
}

/// The moment at which a buffer can be read.
pub(crate) struct Mapping {
    submit: Fence,
    outcome: Arc<OnceLock<Result<(), wgpu::BufferAsyncError>>>,
}

impl Mapping {
    /// Asks for the first `bytes` of a buffer that the submit fills.
    pub fn start(buffer: &wgpu::Buffer, bytes: u64, submit: Fence) -> Self {
        let outcome = Arc::new(OnceLock::new());
        let own = outcome.clone();
        buffer.map_async(wgpu::MapMode::Read, ..bytes, move |result| {
            _ = own.set(result)
        });
        Self { submit, outcome }
    }

    /// As [`Fence::wait_briefly`].
    pub async fn wait_briefly(&self, device: &wgpu::Device) -> Result<bool, String> {
        self.submit.wait_briefly(device).await?;
        match self.outcome.get() {
            Some(Ok(())) => Ok(true),
            Some(Err(error)) => Err(error.to_string()),
            None => {
                // Another thread's wait may be the one that runs the callback.
                std::thread::yield_now();
                Ok(false)
            }
        }
    }
}

/// The cause in a panic's payload, if it is wgpu's report of a failed wait.
fn cause_of_loss(payload: &(dyn Any + Send)) -> Option<&str> {
    let report = payload
        .downcast_ref::<String>()?
        .strip_prefix("Error in Device::poll: ")?;
    report.trim().lines().last().map(str::trim)
}

fn install_hook() {
    let earlier = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        if !IS_WAITING.get() || cause_of_loss(info.payload()).is_none() {
            earlier(info);
        }
    }));
}

fn block_briefly(device: &wgpu::Device, submission: wgpu::SubmissionIndex) -> Result<bool, String> {
    static HOOK: Once = Once::new();
    // Where a panic aborts, its message is all that the user gets.
    if cfg!(panic = "unwind") && !std::thread::panicking() {
        HOOK.call_once(install_hook);
    }
    let until = wgpu::PollType::Wait {
        submission_index: Some(submission),
        timeout: Some(PATIENCE),
    };
    IS_WAITING.set(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| device.poll(until)));
    IS_WAITING.set(false);
    match outcome {
        Ok(Ok(_)) => Ok(true),
        Ok(Err(wgpu::PollError::Timeout)) => Ok(false),
        Ok(Err(error)) => Err(error.to_string()),
        Err(payload) => Err(cause_of_loss(&*payload)
            .unwrap_or("it stopped answering")
            .into()),
    }
}
