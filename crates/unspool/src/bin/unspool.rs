//! The `unspool` command. It lives in the library, so that the Python wheel can hold it too.

use std::process::ExitCode;

/// What the main thread has on Linux and macOS, and the limits on nesting assume.
const STACK_BYTES: usize = 8 << 20;

fn main() -> std::io::Result<ExitCode> {
    let command = || ExitCode::from(unspool::for_bindings::command(std::env::args_os()));
    if !cfg!(windows) {
        return Ok(command());
    }
    // Windows gives the main thread only 1 MiB.
    let thread = std::thread::Builder::new()
        .stack_size(STACK_BYTES)
        .spawn(command)?;
    Ok(thread
        .join()
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
}
