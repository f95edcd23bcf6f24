//! `unspool bench`: times a model, under each table of kernels if that is asked for.

use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Args;
use serde_json::json;
use unspool_ir::internal::DeviceInternals;

use super::arguments::{ModelFile, Running};
use super::made_up::GivenOrMadeUp;
use super::terminal::note;
use crate::{Counters, Device, KernelTime, Model, NamedTensors, Session};

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelFile,
    #[command(flatten)]
    inputs: GivenOrMadeUp,
    #[command(flatten)]
    running: Running,
    /// Timed calls, after one that warms up
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Show the time of each kernel, from the GPU's timestamps
    #[arg(long)]
    profile: bool,
    /// Time each table of kernels on this adapter, and show the best beside the default
    #[arg(long)]
    tune: bool,
    /// Keep the best table for this adapter and driver, so that later sessions use it
    #[arg(long, requires = "tune")]
    save: bool,
}

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

/// The timed calls on one device.
struct Timing {
    /// It is warm.
    session: Session,
    median_ms: f64,
    min_ms: f64,
    counters: Counters,
}

impl Timing {
    fn new(
        arguments: &Arguments,
        model: &Model,
        device: &Device,
        inputs: &NamedTensors,
    ) -> Result<Self> {
        let mut session = Session::with_options(model, device, &arguments.running.options())?;
        session.run(inputs.iter())?;
        let mut times = Vec::new();
        for _ in 0..arguments.runs {
            let start = Instant::now();
            let _outputs = session.run(inputs.iter())?;
            times.push(start.elapsed());
        }
        times.sort();
        Ok(Self {
            median_ms: milliseconds(times[times.len() / 2]),
            min_ms: milliseconds(times[0]),
            counters: session.counters(),
            session,
        })
    }
}

/// What a call did, by which tables of kernels are told apart.
#[derive(PartialEq)]
struct Work {
    dispatches: u64,
    submits: u64,
    /// Each kernel's dispatches, if the GPU can tell.
    kernels: Vec<(String, u64)>,
}

/// The model under one table of kernels.
struct Trial {
    name: String,
    device: Device,
    median_ms: f64,
    work: Work,
}

impl Trial {
    fn new(
        arguments: &Arguments,
        model: &Model,
        name: String,
        device: Device,
        inputs: &NamedTensors,
    ) -> Result<Self> {
        let mut timing = Timing::new(arguments, model, &device, inputs)?;
        let profile = timing.session.profile(inputs.iter()).unwrap_or_default();
        let mut kernels = Vec::from_iter(profile.into_iter().map(|it| (it.kernel, it.dispatches)));
        kernels.sort();
        let work = Work {
            dispatches: timing.counters.dispatches,
            submits: timing.counters.submits,
            kernels,
        };
        Ok(Self {
            name,
            device,
            median_ms: timing.median_ms,
            work,
        })
    }

    /// A table that did the same work as an earlier one could win only by noise, and might then be
    /// saved although it slows other models.
    fn best(all: &[Self]) -> Option<&Self> {
        let is_new = |&at: &usize| all[..at].iter().all(|earlier| earlier.work != all[at].work);
        let distinct = (0..all.len()).filter(is_new).map(|at| &all[at]);
        distinct.min_by(|a, b| a.median_ms.total_cmp(&b.median_ms))
    }
}

struct Report {
    device: Device,
    runs: u32,
    timing: Timing,
    kernels: Vec<KernelTime>,
    /// The default is first.
    trials: Vec<Trial>,
    /// Where the best table went.
    saved: Option<PathBuf>,
}

impl Report {
    fn to_json(&self) -> serde_json::Value {
        let kernel = |kernel: &KernelTime| {
            json!({
                "kernel": kernel.kernel,
                "dispatches": kernel.dispatches,
                "ms": milliseconds(kernel.time),
            })
        };
        let trial = |trial: &Trial| json!({"name": trial.name, "median_ms": trial.median_ms});
        let counters = self.timing.counters;
        json!({
            "device": self.device.to_string(),
            "runs": self.runs,
            "median_ms": self.timing.median_ms,
            "min_ms": self.timing.min_ms,
            "dispatches": counters.dispatches,
            "submits": counters.submits,
            "readbacks": counters.readbacks,
            "peak_bytes": counters.peak_bytes,
            "tuning": self.device.tuning_name(),
            "best": Trial::best(&self.trials).map(|best| &best.name),
            "saved": self.saved.as_ref().map(|path| path.display().to_string()),
            "kernels": Vec::from_iter(self.kernels.iter().map(kernel)),
            "tunings": Vec::from_iter(self.trials.iter().map(trial)),
        })
    }

    fn print(&self, out: &mut impl Write) -> Result<()> {
        let Self { timing, runs, .. } = self;
        writeln!(
            out,
            "median {:.3} ms, least {:.3} ms, over {runs} calls",
            timing.median_ms, timing.min_ms
        )?;
        let counters = timing.counters;
        writeln!(
            out,
            "each call: {} dispatches, {} submits, {} readbacks, {} bytes at the peak",
            counters.dispatches, counters.submits, counters.readbacks, counters.peak_bytes
        )?;
        for kernel in &self.kernels {
            let ms = milliseconds(kernel.time);
            writeln!(
                out,
                "{ms:10.3} ms {:6} x {}",
                kernel.dispatches, kernel.kernel
            )?;
        }
        for trial in &self.trials {
            writeln!(out, "{:10.3} ms  {}", trial.median_ms, trial.name)?;
        }
        if let Some((best, default)) = Trial::best(&self.trials).zip(self.trials.first()) {
            writeln!(
                out,
                "best: {} ({:.3} ms); default: {} ({:.3} ms)",
                best.name, best.median_ms, default.name, default.median_ms
            )?;
        }
        if let Some(path) = &self.saved {
            writeln!(out, "saved in {}", path.display())?;
        }
        Ok(())
    }
}

pub fn run(arguments: &Arguments, out: &mut impl Write) -> Result<()> {
    let (model, device) = (arguments.model.load()?, arguments.running.device()?);
    ensure!(
        device.is_gpu() || !arguments.tune,
        "only the GPU path has kernels to tune; add --device gpu"
    );
    let inputs = arguments.inputs.get(&model, &mut note)?;
    let mut report = Report {
        timing: Timing::new(arguments, &model, &device, &inputs)?,
        device,
        runs: arguments.runs,
        kernels: vec![],
        trials: vec![],
        saved: None,
    };
    if arguments.profile {
        report.kernels = report.timing.session.profile(inputs.iter())?;
    }
    if arguments.tune {
        for (name, device) in report.device.under_each_tuning() {
            let trial = Trial::new(arguments, &model, name, device, &inputs)?;
            report.trials.push(trial);
        }
    }
    if arguments.save
        && let Some(best) = Trial::best(&report.trials)
    {
        report.saved = Some(best.device.save_tuning()?);
    }
    if arguments.json {
        return Ok(writeln!(out, "{}", report.to_json())?);
    }
    report.print(out)
}
