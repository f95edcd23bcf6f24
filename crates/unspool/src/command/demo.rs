//! The main job, on a built-in model.

use std::io::Write;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};

use super::made_up::random;
use crate::{Device, ErrorKind, ExportOptions, Model, Session, StateDictOptions, Weights};

const FEATURES: usize = 32;
const HIDDEN: usize = 64;
const LENGTHS: [usize; 8] = [50, 7, 33, 0, 21, 50, 2, 44];

pub fn run(output: Option<PathBuf>, out: &mut impl Write) -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(0);
    let mut weights = Vec::new();
    for suffix in ["l0", "l0_reverse"] {
        let shapes: [&[usize]; 4] = [
            &[4 * HIDDEN, FEATURES],
            &[4 * HIDDEN, HIDDEN],
            &[4 * HIDDEN],
            &[4 * HIDDEN],
        ];
        for (name, shape) in ["weight_ih", "weight_hh", "bias_ih", "bias_hh"]
            .into_iter()
            .zip(shapes)
        {
            weights.push((format!("{name}_{suffix}"), random(&mut rng, shape, 0.125)?));
        }
    }
    let model = Model::from_state_dict(&Weights::from_iter(weights), &StateDictOptions::new())?;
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
        let mut session = Session::new(&model, &device.clone()?)?;
        session.run_sequences(&sequences)?;
        let start = Instant::now();
        results.push(session.run_sequences(&sequences)?);
        writeln!(
            out,
            "device:     {}, {:.2} ms",
            device?,
            start.elapsed().as_secs_f64() * 1e3
        )?;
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
    output.as_ref().map(|path| export.save(path)).transpose()?;
    let place = output.map_or("add --output FILE to keep it".into(), |path| {
        format!("in {}", path.display())
    });
    Ok(writeln!(
        out,
        "export:     {} bytes of ONNX for any batch size and length; {place}",
        export.to_bytes()?.len()
    )?)
}
