//! What goes to stderr: notes and progress.

use std::io::Write;
use std::sync::mpsc;
use std::time::Duration;

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};

use crate::SessionOptions;

/// A closed stderr is no reason to fail.
pub fn note(line: impl std::fmt::Display) {
    _ = writeln!(std::io::stderr(), "{line}");
}

/// How long a call may take before its progress is shown.
const PATIENCE: Duration = Duration::from_secs(1);
const BAR_WIDTH: usize = 20;

fn outlook(done: f64, left: Duration) -> String {
    let filled = "=".repeat((done * BAR_WIDTH as f64) as usize);
    let percent = (100.0 * done).floor();
    format!(
        " [{filled:BAR_WIDTH$}] {percent}%, about {} left",
        HumanDuration(left)
    )
}

/// A line that appears on a terminal when a call is long, with a bar if its work is known.
pub struct Progress(ProgressBar);

impl Progress {
    pub fn new() -> Self {
        let style = ProgressStyle::with_template("{spinner} running for {elapsed}{msg}")
            .expect("the template is valid");
        Self(ProgressBar::new_spinner().with_style(style))
    }

    pub fn attach(&self, options: SessionOptions) -> SessionOptions {
        let bar = self.0.clone();
        options.report_progress(move |progress| {
            if progress.elapsed >= PATIENCE
                && let Some((done, left)) = progress.fraction.zip(progress.remaining())
            {
                bar.set_message(outlook(done, left));
            }
        })
    }

    pub fn during<T>(&self, work: impl FnOnce() -> T) -> T {
        let (running, ended) = mpsc::channel::<()>();
        let bar = self.0.clone();
        let ticker = std::thread::spawn(move || {
            while ended.recv_timeout(PATIENCE) == Err(mpsc::RecvTimeoutError::Timeout) {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bar_shows_the_part_done_and_the_time_left() {
        assert_eq!(
            outlook(0.259, Duration::from_secs(9)),
            " [=====               ] 25%, about 9 seconds left"
        );
    }
}
