//! What goes to stderr: notes, warnings, and progress.

use std::io::Write;
use std::sync::mpsc;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use unspool::SessionOptions;

/// A closed stderr is no reason to fail.
pub fn note(line: impl std::fmt::Display) {
    _ = writeln!(std::io::stderr(), "{line}");
}

struct Warnings;

impl log::Log for Warnings {
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        metadata.target().starts_with("unspool")
    }

    fn log(&self, record: &log::Record) {
        if self.enabled(record.metadata()) {
            note(format_args!("warning: {}", record.args()));
        }
    }

    fn flush(&self) {}
}

pub fn show_warnings() {
    log::set_max_level(log::LevelFilter::Warn);
    _ = log::set_logger(&Warnings);
}

/// A line that appears on a terminal when a call takes more than a second.
pub struct Progress(ProgressBar);

impl Progress {
    pub fn new() -> Self {
        let style = ProgressStyle::with_template("{spinner} running for {elapsed}{msg}")
            .expect("the template is valid");
        Self(ProgressBar::new_spinner().with_style(style))
    }

    pub fn attach(&self, options: SessionOptions) -> SessionOptions {
        let bar = self.0.clone();
        options.on_progress(move |dispatches| bar.set_message(format!(", {dispatches} dispatches")))
    }

    pub fn during<T>(&self, work: impl FnOnce() -> T) -> T {
        let (running, ended) = mpsc::channel::<()>();
        let bar = self.0.clone();
        let ticker = std::thread::spawn(move || {
            while ended.recv_timeout(Duration::from_secs(1)) == Err(mpsc::RecvTimeoutError::Timeout)
            {
                bar.tick();
            }
            bar.finish_and_clear();
        });
        let result = work();
        drop(running);
        _ = ticker.join();
        result
    }
}
