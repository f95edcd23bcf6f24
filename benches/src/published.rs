//! The published models, whole and as streams.

#[path = "../../crates/unspool/examples/vad.rs"]
#[expect(dead_code, reason = "only the example's streams are used")]
mod vad;

use std::path::Path;

use anyhow::Result;
use tempfile::TempDir;
use unspool::{DType, Model, NamedTensors, Tensor, arrays};

use crate::Bench;
use crate::peers::ORT_CPU;
use crate::race::{CPU, Contender, GPU, race, timer};
use crate::report::{number, row, table, times};

/// A folder for the peers, with the file as it was published.
fn for_peers(model: &Path, inputs: &NamedTensors) -> Result<TempDir> {
    let folder = tempfile::tempdir()?;
    std::fs::copy(model, folder.path().join("model.onnx"))?;
    arrays::write_npz(folder.path().join("inputs.npz"), inputs.iter())?;
    Ok(folder)
}

pub fn models(bench: &mut Bench) -> Result<()> {
    table(
        "Published models, in milliseconds",
        &[
            "model",
            "first input",
            "CPU path",
            "ORT CPU",
            "ratio",
            "GPU path",
            "dispatches",
        ],
    );
    let mut folders = bench
        .arguments
        .models
        .read_dir()?
        .map(|entry| Ok(entry?.path()))
        .collect::<Result<Vec<_>>>()?;
    folders.sort();
    for folder in folders {
        let (name, path) = (
            folder
                .file_name()
                .unwrap_or_default()
                .to_string_lossy()
                .into_owned(),
            folder.join("model.onnx"),
        );
        let last = (0..)
            .map(|index| folder.join(format!("inputs-{index}.npz")))
            .take_while(|path| path.exists())
            .last();
        let Some(inputs) = last
            // Two right runs of a quantised model differ by more than a race allows.
            .filter(|_| name.contains(&bench.arguments.only) && !name.ends_with("-int8"))
            .map(arrays::read_npz)
            .transpose()?
        else {
            continue;
        };
        let (model, copy) = (Model::load(&path)?, for_peers(&path, &inputs)?);
        let mut contenders = Contender::on_each(&bench.devices(), &model, &inputs)?;
        contenders.extend(bench.peers.contenders(&[ORT_CPU], copy.path()));
        let results = race(bench.arguments.rounds, contenders)?;
        let shape = inputs
            .iter()
            .next()
            .map(|(_, tensor)| format!("{:?}", tensor.shape()))
            .unwrap_or_default();
        let [cpu, peer, gpu] = [CPU, ORT_CPU, GPU].map(|name| number(results.time(name)));
        row(
            &name,
            [
                shape,
                cpu,
                peer,
                times(results.ratio(CPU, ORT_CPU)),
                gpu,
                results.dispatches(GPU),
            ],
        );
        bench
            .ratios
            .extend(results.ratio(CPU, ORT_CPU).map(|ratio| {
                (
                    "Published models: CPU path against ORT CPU".into(),
                    name,
                    ratio,
                )
            }));
    }
    Ok(())
}

/// ONNX Runtime gets all the streams as one batch too, and hands their state back to the host.
pub fn streams(bench: &mut Bench) -> Result<()> {
    table(
        "Silero VAD as streams, in chunks per second",
        &[
            "streams",
            "GPU path",
            "CPU path",
            "ORT CPU",
            "CPU path's ratio",
        ],
    );
    let path = bench.arguments.models.join("silero-vad/model.onnx");
    let (model, mut rng, width) = (
        Model::load(&path)?,
        fastrand::Rng::with_seed(0),
        vad::CONTEXT + vad::CHUNK,
    );
    for count in [1, 64, 1024] {
        let samples: Vec<_> = (0..count * width).map(|_| 0.2 * rng.f32() - 0.1).collect();
        let chunks = &samples
            .chunks(width)
            .map(|chunk| Tensor::new([1, width], chunk.to_vec()))
            .collect::<Result<Vec<_>, _>>()?;
        let state = Tensor::zeros(DType::F32, [2, count, 128])?;
        let inputs = [
            ("input", Tensor::new([count, width], samples)?),
            ("state", state),
            ("sr", Tensor::scalar(16_000_i64)),
        ];
        let folder = for_peers(&path, &inputs.into_iter().collect())?;
        let mut contenders = bench.peers.contenders(&[ORT_CPU], folder.path());
        for (name, device) in bench.devices() {
            let mut streams = vad::silero(&model, &device)?;
            let handles = (0..count)
                .map(|_| streams.open())
                .collect::<Result<Vec<_>, _>>()?;
            let mut advance = move || {
                streams.advance(
                    handles
                        .iter()
                        .zip(chunks)
                        .map(|(&own, chunk)| (own, [("input", chunk.clone())])),
                    &["output"],
                )
            };
            let first = advance()?
                .iter()
                .flat_map(|result| result["output"].to_vec::<f32>())
                .collect();
            let outputs = [("output", Tensor::new([count, 1], first)?)]
                .into_iter()
                .collect();
            contenders.push(Contender {
                name,
                outputs,
                counters: Default::default(),
                note: String::new(),
                timer: timer(advance),
            });
        }
        let results = race(bench.arguments.rounds, contenders)?;
        let rates = [GPU, CPU, ORT_CPU]
            .map(|name| number(results.time(name).map(|ms| count as f64 * 1e3 / ms)));
        row(
            &count.to_string(),
            rates
                .into_iter()
                .chain([times(results.ratio(CPU, ORT_CPU))]),
        );
        bench
            .ratios
            .extend(results.ratio(CPU, ORT_CPU).map(|ratio| {
                (
                    "Streams: CPU path against ORT CPU".into(),
                    format!("{count} streams"),
                    ratio,
                )
            }));
    }
    Ok(())
}
