//! Ctrl-C and `kill`: the command cancels its call, removes its temporary files, and then dies of
//! the signal.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};

use crate::Canceller;
use crate::files::unfinished::remove_unfinished_files;

/// A handler may only set a flag, and Windows has no way to wait for a signal.
const POLL: Duration = Duration::from_millis(10);
/// How long a cancelled call has to end and clear its progress bar. Preparing a model cannot.
const GRACE: Duration = Duration::from_millis(100);
const NO_SIGNAL: usize = 0;

static RECEIVED: LazyLock<Arc<AtomicUsize>> = LazyLock::new(|| Arc::new(NO_SIGNAL.into()));

/// Of the call in progress.
fn running() -> MutexGuard<'static, Option<Canceller>> {
    static RUNNING: Mutex<Option<Canceller>> = Mutex::new(None);
    RUNNING.lock().unwrap_or_else(PoisonError::into_inner)
}

fn die_if_signalled() {
    let signal = RECEIVED.load(Ordering::Relaxed);
    if signal != NO_SIGNAL {
        // Dying of the signal, unlike an exit code, also stops the shell's loop around us.
        remove_unfinished_files(|| {
            _ = signal_hook::low_level::emulate_default_handler(signal as i32)
        });
    }
}

pub fn watch() -> std::io::Result<()> {
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register_usize(signal, RECEIVED.clone(), signal as usize)?;
    }
    let watcher = || {
        while RECEIVED.load(Ordering::Relaxed) == NO_SIGNAL {
            std::thread::sleep(POLL);
        }
        let call = running().take();
        if let Some(canceller) = call {
            canceller.cancel();
            std::thread::sleep(GRACE);
        }
        die_if_signalled();
    };
    std::thread::Builder::new().spawn(watcher).map(drop)
}

/// Makes a call, which a signal cancels. It then does not return.
pub fn cancelling<T>(canceller: Canceller, call: impl FnOnce() -> T) -> T {
    *running() = Some(canceller);
    let result = call();
    *running() = None;
    die_if_signalled();
    result
}
