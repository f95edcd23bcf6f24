//! Cancelling a call, and reporting how far it has come.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use unspool_ir::{Result, ensure};
use web_time::Instant;

/// Between reports, and before the first.
const REPORT_INTERVAL: Duration = Duration::from_millis(50);

/// How far a call has come.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Progress {
    /// Since the call began.
    pub elapsed: Duration,
    /// An estimate of the part that is done, from 0 to 1, which never falls. `None` if the work is
    /// not known, as when a loop ends on a condition.
    pub fraction: Option<f64>,
    /// The part of `elapsed` since the model was ready.
    working: Duration,
}

impl Progress {
    /// An estimate of the time that is left, at the pace so far.
    pub fn remaining(&self) -> Option<Duration> {
        let done = self.fraction?;
        Duration::try_from_secs_f64(self.working.as_secs_f64() * (1.0 - done) / done).ok()
    }
}

/// What is told the progress.
pub type Reporter = Arc<dyn Fn(Progress) + Send + Sync>;

struct Position {
    began: Instant,
    /// When the first step began.
    first_step: Option<Instant>,
    reported: Instant,
    /// The part of the call that the present run of a program is, if that is known.
    run: Option<Range<f64>>,
    /// The part of that run that the present step is, if that is known.
    step: Option<Range<f64>>,
    furthest: f64,
}

/// The point that lies `fraction` of the way through a range.
pub(crate) fn within(range: &Range<f64>, fraction: f64) -> f64 {
    range.start + (range.end - range.start) * fraction
}

impl Position {
    fn new() -> Self {
        let now = Instant::now();
        Self {
            began: now,
            first_step: None,
            reported: now,
            run: Some(0.0..1.0),
            step: None,
            furthest: 0.0,
        }
    }

    fn fraction(&mut self, of_step: f64) -> Option<f64> {
        let run = self.run.as_ref()?;
        let of_run = match &self.step {
            Some(step) => within(step, of_step),
            // Earlier runs still say something about a call that has several.
            None if *run != (0.0..1.0) => 0.0,
            None => return None,
        };
        self.furthest = self.furthest.max(within(run, of_run)).min(1.0);
        Some(self.furthest)
    }
}

/// Shared by a session, its back end, and whoever may cancel its calls.
#[derive(Default)]
pub struct Watch {
    is_cancelled: AtomicBool,
    reporting: Option<(Reporter, Mutex<Position>)>,
    estimates: bool,
}

impl Watch {
    /// A watch that reports to `reporter`, if there is one.
    pub fn new(reporter: Option<Reporter>) -> Self {
        Self {
            is_cancelled: AtomicBool::new(false),
            reporting: reporter.map(|reporter| (reporter, Mutex::new(Position::new()))),
            estimates: true,
        }
    }

    /// Whether reports say what part is done, which costs each run an estimate. They do by default.
    #[must_use]
    pub fn estimating(self, estimates: bool) -> Self {
        Self { estimates, ..self }
    }

    fn position(&self) -> Option<MutexGuard<'_, Position>> {
        let (_, position) = self.reporting.as_ref()?;
        Some(position.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Starts a call, which no earlier cancellation affects.
    pub fn begin(&self) {
        self.is_cancelled.store(false, Ordering::Relaxed);
        if let Some(mut position) = self.position() {
            *position = Position::new();
        }
    }

    /// Makes the call in progress fail at its next check.
    pub fn cancel(&self) {
        self.is_cancelled.store(true, Ordering::Relaxed);
    }

    /// Fails if the call has been cancelled.
    pub fn check(&self) -> Result<()> {
        let is_cancelled = self.is_cancelled.load(Ordering::Relaxed);
        ensure!(!is_cancelled, Cancelled, "the call was cancelled");
        Ok(())
    }

    /// Says which part of a call the next run of a program is, if that is known.
    pub fn enter_run(&self, part: Option<Range<f64>>) {
        if let Some(mut position) = self.position() {
            position.run = part;
            position.step = None;
        }
    }

    pub(crate) fn wants_estimate(&self) -> bool {
        self.estimates && self.reporting.is_some()
    }

    pub(crate) fn enter_step(&self, part: Option<Range<f64>>) {
        if let Some(mut position) = self.position() {
            position.step = part;
            position.first_step.get_or_insert_with(Instant::now);
        }
    }

    /// Reports if that is due, and then [checks](Self::check). A long kernel calls this every few
    /// milliseconds, from any thread, with the part of itself that is done.
    pub fn poll(&self, of_step: f64) -> Result<()> {
        if let Some((reporter, position)) = &self.reporting
            // The lock also keeps reports in order. A thread that finds it taken has no need to wait.
            && let Ok(mut position) = position.try_lock()
            && position.reported.elapsed() >= REPORT_INTERVAL
        {
            let fraction = position.fraction(of_step);
            reporter(Progress {
                elapsed: position.began.elapsed(),
                fraction,
                working: position.first_step.unwrap_or(position.began).elapsed(),
            });
            position.reported = Instant::now();
        }
        self.check()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fraction_is_placed_within_its_step_and_its_run_and_never_falls() {
        let mut position = Position {
            run: Some(0.5..1.0),
            step: Some(0.0..0.5),
            ..Position::new()
        };
        assert_eq!(position.fraction(0.5), Some(0.625));
        assert_eq!(position.fraction(0.0), Some(0.625));
    }

    #[test]
    fn unknown_work_has_no_fraction_and_no_time_left() {
        assert_eq!(Position::new().fraction(0.5), None);
        let at = |fraction| {
            Progress {
                elapsed: Duration::from_secs(9),
                fraction,
                working: Duration::from_secs(1),
            }
            .remaining()
        };
        assert_eq!(
            [None, Some(0.0), Some(0.25)].map(at),
            [None, None, Some(Duration::from_secs(3))]
        );
    }

    #[test]
    fn a_cancellation_ends_with_its_call() {
        let watch = Watch::default();
        watch.cancel();
        assert!(watch.poll(0.0).is_err());
        watch.begin();
        assert!(watch.poll(0.0).is_ok());
    }
}
