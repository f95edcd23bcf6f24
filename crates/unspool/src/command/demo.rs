//! The main job, on a built-in model.

use std::io::Write;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use fastrand::Rng;

use super::made_up::random;
use crate::{Device, ErrorKind, ExportOptions, Model, Session, StateDictOptions, Weights};

const FEATURES: usize = 32;
const HIDDEN: usize = 64;
const LENGTHS: [usize; 8] = [50, 7, 33, 0, 21, 50, 2, 44];

fn random_lstm(rng: &mut Rng) -> Result<Model> {
    const ROWS: usize = 4 * HIDDEN;
    let shapes: [(&str, &[usize]); 4] = [
        ("weight_ih", &[ROWS, FEATURES]),
        ("weight_hh", &[ROWS, HIDDEN]),
        ("bias_ih", &[ROWS]),
        ("bias_hh", &[ROWS]),
    ];
    let mut weights = Vec::new();
    for suffix in ["l0", "l0_reverse"] {
        for (name, shape) in shapes {
            weights.push((format!("{name}_{suffix}"), random(rng, shape, 0.125)?));
        }
    }
    let weights = Weights::from_iter(weights);
    Ok(Model::from_state_dict(&weights, &StateDictOptions::new())?)
}

pub fn run(output: Option<PathBuf>, out: &mut impl Write) -> Result<()> {
    let mut rng = Rng::with_seed(0);
    let model = random_lstm(&mut rng)?;
    let sequences = LENGTHS
        .iter()
        .map(|&length| random(&mut rng, &[length, FEATURES], 1.0))
        .collect::<Result<Vec<_>>>()?;
    writeln!(
        out,
        "model:      a bidirectional LSTM with {FEATURES} inputs, {HIDDEN} units and random weights"
    )?;
    writeln!(out, "lengths:    {LENGTHS:?}")?;

    let mut results = Vec::new();
    for device in [Device::gpu(), Ok(Device::cpu())] {
        if let Err(error) = &device
            && error.kind() == ErrorKind::Device
        {
            writeln!(out, "device:     {error}")?;
            continue;
        }
        let device = device?;
        let mut session = Session::new(&model, &device)?;
        session.run_sequences(&sequences)?;
        let start = Instant::now();
        results.push(session.run_sequences(&sequences)?);
        let milliseconds = start.elapsed().as_secs_f64() * 1e3;
        writeln!(out, "device:     {device}, {milliseconds:.2} ms")?;
    }
    if let [gpu, cpu] = &results[..] {
        let difference = gpu
            .iter()
            .zip(cpu)
            .map(|(gpu, cpu)| gpu.largest_difference(cpu))
            .fold(0.0, f64::max);
        writeln!(out, "difference: {difference:.1e} between GPU and CPU")?;
        ensure!(difference < 1e-4, "the GPU and the CPU disagree");
    }

    let export = model.to_onnx(&ExportOptions::new())?;
    let place = match output {
        Some(path) => {
            export.save(&path)?;
            format!("in {}", path.display())
        }
        None => "add --output FILE to keep it".into(),
    };
    Ok(writeln!(
        out,
        "export:     {} bytes of ONNX for any batch size and length; {place}",
        export.to_bytes()?.len()
    )?)
}
