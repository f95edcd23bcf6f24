//! Timing a model.

use std::io::Write;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Args;
use unspool_ir::internal::DeviceInternals;

use super::arguments::{ModelFile, Running};
use super::made_up::GivenOrMadeUp;
use crate::{Device, Model, NamedTensors, Session};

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

/// A warm session, and its median and least time in milliseconds.
fn time(
    arguments: &Arguments,
    model: &Model,
    device: &Device,
    inputs: &NamedTensors,
) -> Result<(Session, f64, f64)> {
    let mut session = Session::with_options(model, device, &arguments.running.options())?;
    let call = |_| {
        let start = Instant::now();
        session
            .run(inputs.iter())
            .map(|_| start.elapsed().as_secs_f64() * 1e3)
    };
    let mut times = (0..=arguments.runs)
        .map(call)
        .collect::<Result<Vec<_>, _>>()?
        .split_off(1);
    times.sort_by(f64::total_cmp);
    Ok((session, times[times.len() / 2], times[0]))
}

/// The model under one table of kernels.
struct Trial {
    name: String,
    device: Device,
    median_ms: f64,
    /// What a call did: its dispatches and submits, and each kernel's dispatches if the GPU can tell.
    work: ([u64; 2], Vec<(String, u64)>),
}

impl Trial {
    fn new(
        arguments: &Arguments,
        model: &Model,
        name: String,
        device: Device,
        inputs: &NamedTensors,
    ) -> Result<Self> {
        let (mut session, median_ms, _) = time(arguments, model, &device, inputs)?;
        let counters = session.counters();
        let kernels = session
            .profile(inputs.iter())
            .unwrap_or_default()
            .into_iter();
        let mut kernels = Vec::from_iter(kernels.map(|it| (it.kernel, it.dispatches)));
        kernels.sort();
        Ok(Self {
            name,
            device,
            median_ms,
            work: ([counters.dispatches, counters.submits], kernels),
        })
    }

    /// A table that did the same work as an earlier one could win only by noise, and might then be
    /// saved although it slows other models.
    fn best(all: &[Self]) -> Option<&Self> {
        let is_new = |&(index, trial): &(usize, &Self)| {
            all[..index]
                .iter()
                .all(|earlier| earlier.work != trial.work)
        };
        let distinct = all
            .iter()
            .enumerate()
            .filter(is_new)
            .map(|(_, trial)| trial);
        distinct.min_by(|a, b| a.median_ms.total_cmp(&b.median_ms))
    }
}

pub fn run(arguments: &Arguments, out: &mut impl Write) -> Result<()> {
    let (model, device) = (arguments.model.load()?, arguments.running.device()?);
    ensure!(
        device.is_gpu() || !arguments.tune,
        "only the GPU path has kernels to tune; add --device gpu"
    );
    let inputs = arguments.inputs.get(&model)?;
    let (mut session, median_ms, min_ms) = time(arguments, &model, &device, &inputs)?;
    let counters = session.counters();
    let kernels = if arguments.profile {
        session.profile(inputs.iter())?
    } else {
        vec![]
    };
    let tunings = device
        .under_each_tuning()
        .into_iter()
        .filter(|_| arguments.tune);
    let tuned = tunings
        .map(|(name, device)| Trial::new(arguments, &model, name, device, &inputs))
        .collect::<Result<Vec<_>>>()?;
    let best = Trial::best(&tuned);
    let saved = best
        .filter(|_| arguments.save)
        .map(|best| best.device.save_tuning())
        .transpose()?;
    let milliseconds = |kernel: &crate::KernelTime| kernel.time.as_secs_f64() * 1e3;

    if arguments.json {
        use serde_json::json;
        let report = json!({
            "device": device.to_string(), "runs": arguments.runs, "median_ms": median_ms, "min_ms": min_ms,
            "dispatches": counters.dispatches, "submits": counters.submits, "readbacks": counters.readbacks,
            "peak_bytes": counters.peak_bytes,
            "tuning": device.tuning_name(), "best": best.map(|best| &best.name), "saved": saved.as_ref().map(|path| path.display().to_string()),
            "kernels": Vec::from_iter(kernels.iter().map(|k| json!({"kernel": k.kernel, "dispatches": k.dispatches, "ms": milliseconds(k)}))),
            "tunings": Vec::from_iter(tuned.iter().map(|Trial { name, median_ms, .. }| json!({"name": name, "median_ms": median_ms}))),
        });
        return Ok(writeln!(out, "{report}")?);
    }
    writeln!(
        out,
        "median {median_ms:.3} ms, least {min_ms:.3} ms, over {} calls",
        arguments.runs
    )?;
    let crate::Counters {
        dispatches,
        submits,
        readbacks,
        peak_bytes,
        ..
    } = counters;
    writeln!(
        out,
        "each call: {dispatches} dispatches, {submits} submits, {readbacks} readbacks, {peak_bytes} bytes at the peak"
    )?;
    for kernel in &kernels {
        writeln!(
            out,
            "{:10.3} ms {:6} x {}",
            milliseconds(kernel),
            kernel.dispatches,
            kernel.kernel
        )?;
    }
    tuned.iter().try_for_each(
        |Trial {
             name, median_ms, ..
         }| writeln!(out, "{median_ms:10.3} ms  {name}"),
    )?;
    if let Some((best, default)) = best.zip(tuned.first()) {
        writeln!(
            out,
            "best: {} ({:.3} ms); default: {} ({:.3} ms)",
            best.name, best.median_ms, default.name, default.median_ms
        )?;
    }
    if let Some(path) = saved {
        writeln!(out, "saved in {}", path.display())?;
    }
    Ok(())
}
