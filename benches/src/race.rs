//! Interleaved timing.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use unspool::{Counters, Device, Model, NamedTensors, Session};

pub const CPU: &str = "CPU";
pub const GPU: &str = "GPU";

/// Each turn is about this long, so that quick calls are timed warm.
const TURN_MS: f64 = 150.0;
/// Between turns, while the last contender's threads stop spinning.
const PAUSE: Duration = Duration::from_millis(60);
const TOLERANCE: f64 = 1e-3;

/// Makes this many calls, and gives the milliseconds of each.
pub type Timer<'a> = Box<dyn FnMut(usize) -> Result<Vec<f64>> + 'a>;

pub struct Contender<'a> {
    pub name: &'static str,
    /// Of a first call.
    pub outputs: NamedTensors,
    pub counters: Counters,
    /// How it chose to run the workload, if it had a choice.
    pub note: String,
    pub timer: Timer<'a>,
}

pub fn timer<'a, T>(mut call: impl FnMut() -> unspool::Result<T> + 'a) -> Timer<'a> {
    Box::new(move |calls| {
        let one = |_| {
            let start = Instant::now();
            call().map(|_| start.elapsed().as_secs_f64() * 1e3)
        };
        Ok((0..calls).map(one).collect::<Result<_, _>>()?)
    })
}

impl<'a> Contender<'a> {
    pub fn unspool(
        name: &'static str,
        model: &Model,
        device: &Device,
        inputs: &'a NamedTensors,
    ) -> Result<Self> {
        let mut session = Session::new(model, device)?;
        let outputs = session.run(inputs.iter())?;
        Ok(Self {
            name,
            outputs,
            counters: session.counters(),
            note: String::new(),
            timer: timer(move || session.run(inputs.iter())),
        })
    }

    /// Unspool on each of `devices`.
    pub fn on_each(
        devices: &[(&'static str, Device)],
        model: &Model,
        inputs: &'a NamedTensors,
    ) -> Result<Vec<Self>> {
        let on =
            |(name, device): &(&'static str, Device)| Self::unspool(name, model, device, inputs);
        devices.iter().map(on).collect()
    }
}

struct Outcome {
    name: &'static str,
    median_ms: f64,
    counters: Counters,
    note: String,
}

pub struct Results(Vec<Outcome>);

impl Results {
    fn of(&self, name: &str) -> Option<&Outcome> {
        self.0.iter().find(|outcome| outcome.name == name)
    }

    pub fn time(&self, name: &str) -> Option<f64> {
        Some(self.of(name)?.median_ms)
    }

    /// How many times as fast `name` is as `other`.
    pub fn ratio(&self, name: &str, other: &str) -> Option<f64> {
        Some(self.time(other)? / self.time(name)?)
    }

    pub fn counters(&self, name: &str) -> Counters {
        self.of(name).map(|own| own.counters).unwrap_or_default()
    }

    /// As a table's cell.
    pub fn dispatches(&self, name: &str) -> String {
        let count = |own: &Outcome| own.counters.dispatches.to_string();
        self.of(name).map_or("-".into(), count)
    }

    pub fn note(&self, name: &str) -> &str {
        self.of(name).map_or("-", |own| &own.note)
    }
}

/// Checks each contender's outputs against the first one's, and times them all.
pub fn race(rounds: usize, contenders: Vec<Contender>) -> Result<Results> {
    race_within(TOLERANCE, rounds, contenders)
}

/// [`race`] for a workload whose results may differ by more.
pub fn race_within(
    tolerance: f64,
    rounds: usize,
    mut contenders: Vec<Contender>,
) -> Result<Results> {
    for other in &contenders[1..] {
        let difference = contenders[0].outputs.largest_difference(&other.outputs);
        ensure!(
            difference <= tolerance,
            "{} and {} differ by {difference:.1e}",
            contenders[0].name,
            other.name
        );
    }
    let mut times = vec![Vec::new(); contenders.len()];
    let calls = |contender: &mut Contender| {
        Ok(((TURN_MS / (contender.timer)(1)?[0]) as usize).clamp(1, 500))
    };
    let calls = contenders
        .iter_mut()
        .map(calls)
        .collect::<Result<Vec<_>>>()?;
    for _ in 0..rounds.max(1) {
        for ((contender, times), &calls) in contenders.iter_mut().zip(&mut times).zip(&calls) {
            std::thread::sleep(PAUSE);
            times.extend((contender.timer)(calls)?);
        }
    }
    times
        .iter_mut()
        .for_each(|times| times.sort_by(f64::total_cmp));
    Ok(Results(
        contenders
            .into_iter()
            .zip(times)
            .map(|(own, times)| Outcome {
                name: own.name,
                median_ms: times[times.len() / 2],
                counters: own.counters,
                note: own.note,
            })
            .collect(),
    ))
}
