//! Times Unspool beside each peer that starts on this machine. `cargo xtask bench` sets things up and runs this.
//!
//! The contenders of a workload must agree on its results. They then take turns, so that a change in the machine's
//! speed reaches them all, and each one's median is compared.

mod chart;
mod decoders;
mod layers;
mod peers;
mod published;
mod race;
mod report;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use unspool::Device;

use peers::Peers;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Layers,
    Custom,
    Scaling,
    Decoders,
    Published,
    Streams,
}

#[derive(Parser)]
struct Arguments {
    /// The parts to run; all by default
    parts: Vec<Part>,
    /// Only the workloads whose names hold this
    #[arg(long, default_value = "")]
    only: String,
    /// The turns that each contender takes
    #[arg(long, default_value_t = 5)]
    rounds: usize,
    /// The folder of fetched models
    #[arg(long, default_value = "target/published")]
    models: PathBuf,
    /// Where to draw the ratios, as SVG
    #[arg(long)]
    chart: Option<PathBuf>,
}

/// What all the parts share.
struct Bench {
    arguments: Arguments,
    gpu: Device,
    peers: Peers,
    /// For the chart: a comparison, a workload, and how many times as fast Unspool was.
    ratios: Vec<(String, String, f64)>,
}

fn main() -> Result<()> {
    let (arguments, gpu) = (Arguments::parse(), Device::gpu()?);
    println!(
        "GPU path: {gpu}\nCPU path: {} threads",
        rayon::current_num_threads()
    );
    let mut bench = Bench {
        arguments,
        gpu,
        peers: Peers::start(),
        ratios: vec![],
    };
    for &part in Part::value_variants() {
        match part {
            _ if !bench.arguments.parts.is_empty() && !bench.arguments.parts.contains(&part) => {}
            Part::Layers => layers::built_in(&mut bench)?,
            Part::Custom => layers::custom(&mut bench)?,
            Part::Scaling => layers::scaling(&bench)?,
            Part::Decoders => decoders::run(&bench)?,
            Part::Published => published::models(&mut bench)?,
            Part::Streams => published::streams(&mut bench)?,
        }
    }
    bench.arguments.chart.as_ref().map_or(Ok(()), |path| {
        chart::draw(path, &bench.gpu.to_string(), &bench.ratios)
    })
}
