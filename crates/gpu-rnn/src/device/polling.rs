//! Waits for the device. wgpu has no error value for a device that is lost meanwhile: it panics.
//!
//! That one panic is caught, and a hook keeps it from being reported as a crash. Every other panic
//! reaches the hook that the program had before.

use std::any::Any;
use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;
use std::time::Duration;

/// How long a wait goes on before the caller can give up.
const PATIENCE: Duration = Duration::from_millis(10);

thread_local! {
    static IS_WAITING: Cell<bool> = const { Cell::new(false) };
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

/// Waits a moment for a submit, and says whether it has ended, or why it never will.
pub(crate) fn wait_briefly(
    device: &wgpu::Device,
    submission: wgpu::SubmissionIndex,
) -> Result<bool, String> {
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
