//! Ctrl-C and `kill`: the command removes its temporary files, and then dies of the signal.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};
use unspool::for_command::remove_unfinished_files;

/// A handler may only set a flag, and Windows has no way to wait for a signal.
const POLL: Duration = Duration::from_millis(10);
const NO_SIGNAL: usize = 0;

pub fn watch() -> std::io::Result<()> {
    let received = Arc::new(AtomicUsize::new(NO_SIGNAL));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register_usize(signal, received.clone(), signal as usize)?;
    }
    let watcher = move || {
        while received.load(Ordering::Relaxed) == NO_SIGNAL {
            std::thread::sleep(POLL);
        }
        let signal = received.load(Ordering::Relaxed) as i32;
        // Dying of the signal, unlike an exit code, also stops the shell's loop around us.
        remove_unfinished_files(|| _ = signal_hook::low_level::emulate_default_handler(signal));
    };
    std::thread::Builder::new().spawn(watcher).map(drop)
}
