//! An LSTM with a head, as ONNX Runtime's `quantize_dynamic` writes it: its time and its memory.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use unspool::nn::Recurrent;
use unspool::{DType, Device, ExportOptions, Model, NamedTensors, Session, Weights, arrays, axes};

use crate::Bench;
use crate::peers::ORT_CPU;
use crate::race::{CPU, Contender, GPU, race_within};
use crate::random::Random;
use crate::report::{mebibytes, number, row, table, times};

const FEATURES: usize = 256;
const CLASSES: usize = 1000;
const STEPS: usize = 100;
const FLOAT: &str = "CPU, float32";
/// The runtimes round the activations differently, and the float32 model does not round its weights.
const TOLERANCE: f64 = 0.02;

fn network(random: &mut Random, hidden: usize) -> Result<Model> {
    let lstm = Recurrent::load(&Weights::from_iter(
        random.recurrent(4, FEATURES, hidden, 2, 1)?,
    ))?;
    // The quantiser leaves a matrix alone if it is transposed first.
    let head = random.tensor(&[hidden, CLASSES], (hidden as f32).powf(-0.5))?;
    let bias = random.tensor(&[CLASSES], 0.1)?;
    let model = Model::build(|g| {
        let x = g.input("input", DType::F32, axes!["time", "batch", FEATURES]);
        let scores = lstm.forward(x).output.matmul(g.parameter("head", head));
        g.output("output", scores + g.parameter("bias", bias));
    })?;
    Ok(model)
}

fn python() -> Command {
    let mut command = Command::new("python3");
    command
        .args(["-c", include_str!("../python/quantised.py")])
        .env("ORT_DISABLE_TELEMETRY", "1");
    command
}

/// Only Linux says so.
fn resident_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix("RssAnon:"))?;
    Some(1024 * line.split_whitespace().next()?.parse::<u64>().ok()?)
}

/// Prints the bytes by which the workload in `folder` grows this process on the CPU path.
pub fn print_memory(folder: &Path) -> Result<()> {
    let inputs = arrays::read_npz(folder.join("inputs.npz"))?;
    let before = resident_bytes().context("the system does not say")?;
    let mut session = Session::new(&Model::load(folder.join("model.onnx"))?, &Device::cpu())?;
    session.run(inputs.iter())?;
    println!("{}", resident_bytes().unwrap_or(0).saturating_sub(before));
    Ok(())
}

/// The bytes that a command prints, as a table's cell.
fn memory(command: &mut Command) -> String {
    let mut bytes = || {
        String::from_utf8(command.output().ok()?.stdout)
            .ok()?
            .trim()
            .parse()
            .ok()
    };
    bytes().map_or("-".into(), mebibytes)
}

pub fn run(bench: &mut Bench) -> Result<()> {
    table(
        "Two quantised LSTM layers and a head, 100 steps, in milliseconds and MiB",
        &[
            "units, batch",
            "CPU path",
            "ORT CPU",
            "ratio",
            "CPU path, float32",
            "GPU path",
            "file",
            "CPU path's memory",
            "ORT's memory",
            "sent to the GPU",
        ],
    );
    for (hidden, batch) in [(256, 1), (256, 24), (512, 1), (512, 24)] {
        let name = format!("{hidden}, {batch}");
        if !name.contains(&bench.arguments.only) {
            continue;
        }
        let mut random = Random::new(0);
        let float = network(&mut random, hidden)?;
        let inputs =
            NamedTensors::from_iter([("input", random.tensor(&[STEPS, batch, FEATURES], 1.0)?)]);
        let folder = tempfile::tempdir()?;
        let [float_path, path] = ["float.onnx", "model.onnx"].map(|name| folder.path().join(name));
        float.export(&float_path, &ExportOptions::new())?;
        arrays::write_npz(folder.path().join("inputs.npz"), inputs.iter())?;
        let written = python().arg("write").args([&float_path, &path]).status()?;
        ensure!(
            written.success(),
            "ONNX Runtime could not quantise the model"
        );
        let model = Model::load(&path)?;
        let operators = model.operators();
        let is_quantised =
            operators.contains_key("MatMulInteger") && !operators.contains_key("LSTM");
        ensure!(
            is_quantised,
            "ONNX Runtime left a layer as it was: {operators:?}"
        );

        let mut contenders = Contender::on_each(&bench.devices(), &model, &inputs)?;
        contenders.push(Contender::unspool(FLOAT, &float, &Device::cpu(), &inputs)?);
        contenders.extend(bench.peers.contenders(&[ORT_CPU], folder.path()));
        let results = race_within(TOLERANCE, bench.arguments.rounds, contenders)?;
        let [cpu, peer, float, gpu] =
            [CPU, ORT_CPU, FLOAT, GPU].map(|name| number(results.time(name)));
        let ratio = results.ratio(CPU, ORT_CPU);
        let uploaded = results
            .time(GPU)
            .map(|_| results.counters(GPU).uploaded_bytes);
        row(
            &name,
            [
                cpu,
                peer,
                times(ratio),
                float,
                gpu,
                mebibytes(path.metadata()?.len()),
                memory(
                    Command::new(std::env::current_exe()?)
                        .arg("--memory-of")
                        .arg(folder.path()),
                ),
                memory(python().arg("memory").arg(folder.path())),
                uploaded.map_or("-".into(), mebibytes),
            ],
        );
        let comparison = "Quantised LSTM: CPU path against ORT CPU";
        bench
            .ratios
            .extend(ratio.map(|ratio| (comparison.into(), name, ratio)));
    }
    Ok(())
}
