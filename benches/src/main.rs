//! Times Unspool beside each peer that starts on this machine. `cargo xtask bench` sets things up and runs this.
//!
//! The contenders of a workload must agree on its results. They then take turns, so that a change in the machine's
//! speed reaches them all, and each one's median is compared. A ratio above 1 means that Unspool is faster,
//! except in a table that says "times the cost".

mod chart;
mod decoders;
mod layers;
mod networks;
mod peak;
mod peers;
mod published;
mod python;
mod quantised;
mod race;
mod ragged;
mod random;
mod report;

use std::num::NonZero;
use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use unspool::Device;

use peers::Peers;
use race::{CPU, GPU};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// A tagger, a speech model and a CRNN on uneven examples
    Models,
    /// A layer-normalised LSTM, minGRU and a selective scan, written as scans
    Cells,
    /// SRU, DeltaNet and a convolutional LSTM
    MoreCells,
    /// One long sequence among short ones, over an even batch
    Skew,
    /// Ten times the examples, or their lengths
    Scaling,
    /// Bare LSTM and GRU layers
    Layers,
    /// An LSTM written by hand, against the built-in one
    Custom,
    /// An LSTM with a head, quantised to 8 bits
    Quantised,
    /// Greedy and beam search
    Decoders,
    /// Published models
    Published,
    /// Many streams of Silero VAD
    Streams,
    /// The Python package and Dask. This part runs only if it is named
    Python,
}

#[derive(Parser)]
struct Arguments {
    /// The parts to run; by default all but the last
    parts: Vec<Part>,
    /// Only the workloads whose names hold this
    #[arg(long, default_value = "")]
    only: String,
    /// Leave out the GPU path, and the peers that use a GPU
    #[arg(long)]
    cpu_only: bool,
    /// Leave out the other runtimes, as for a profile
    #[arg(long)]
    no_peers: bool,
    /// Divide the counts and lengths of uneven examples by this, for a quick trial
    #[arg(long, default_value = "1")]
    shrink: NonZero<usize>,
    /// The turns that each contender takes
    #[arg(long, default_value_t = 5)]
    rounds: usize,
    /// The folder of fetched models
    #[arg(long, default_value = "target/published")]
    models: PathBuf,
    /// Where to draw the ratios, as SVG
    #[arg(long)]
    chart: Option<PathBuf>,
    /// Only print the memory that the workload in this folder takes, which needs a fresh process
    #[arg(long, hide = true)]
    memory_of: Option<PathBuf>,
}

/// What all the parts share.
struct Bench {
    arguments: Arguments,
    gpu: Option<Device>,
    /// The multiply-adds that the cores can do in a second.
    peak: f64,
    peers: Peers,
    /// For the chart: a comparison, a workload, and how many times as fast Unspool was.
    ratios: Vec<(String, String, f64)>,
}

impl Bench {
    /// The devices to time, each with its name as a contender.
    fn devices(&self) -> Vec<(&'static str, Device)> {
        let gpu = self.gpu.clone().map(|gpu| (GPU, gpu));
        [(CPU, Device::cpu())].into_iter().chain(gpu).collect()
    }
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    if let Some(folder) = &arguments.memory_of {
        return quantised::print_memory(folder);
    }
    let gpu = (!arguments.cpu_only).then(Device::gpu).transpose()?;
    let adapter = gpu.as_ref().map_or("left out".into(), Device::to_string);
    let peak = peak::measure();
    println!(
        "GPU path: {adapter}\nCPU path: {} threads, with a peak of {:.0} GFLOP/s",
        rayon::current_num_threads(),
        2.0 * peak / 1e9
    );
    let peers: &[_] = match (arguments.no_peers, arguments.cpu_only) {
        (true, _) => &[],
        (false, true) => &[peers::ORT_CPU],
        (false, false) => &peers::ALL,
    };
    let mut bench = Bench {
        arguments,
        gpu,
        peak,
        peers: Peers::start(peers),
        ratios: vec![],
    };
    for &part in Part::value_variants() {
        match part {
            _ if !bench.arguments.parts.is_empty() && !bench.arguments.parts.contains(&part) => {}
            Part::Models => ragged::whole_models(&mut bench)?,
            Part::Cells => ragged::cells(&mut bench)?,
            Part::MoreCells => ragged::more_cells(&mut bench)?,
            Part::Skew => ragged::skew(&bench)?,
            Part::Scaling => ragged::scaling(&bench)?,
            Part::Layers => layers::built_in(&mut bench)?,
            Part::Custom => layers::custom(&mut bench)?,
            Part::Quantised => quantised::run(&mut bench)?,
            Part::Decoders => decoders::run(&bench)?,
            Part::Published => published::models(&mut bench)?,
            Part::Streams => published::streams(&mut bench)?,
            Part::Python if bench.arguments.parts.is_empty() => {}
            Part::Python => python::run(&bench)?,
        }
    }
    bench
        .arguments
        .chart
        .as_ref()
        .map_or(Ok(()), |path| chart::draw(path, &adapter, &bench.ratios))
}
