//! The published models, whole and as streams.

#[path = "../../crates/unspool/examples/vad.rs"]
#[expect(dead_code, reason = "only the example's streams are used")]
mod vad;

use std::path::{Path, PathBuf};

use anyhow::Result;
use tempfile::TempDir;
use unspool::{DType, Device, Model, NamedTensors, Tensor, arrays};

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

/// The last of a model's numbered files of inputs.
fn last_inputs(folder: &Path) -> Option<PathBuf> {
    let numbered = (0..).map(|index| folder.join(format!("inputs-{index}.npz")));
    numbered.take_while(|path| path.exists()).last()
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
        let name = folder.file_name().unwrap_or_default().to_string_lossy();
        // Two right runs of a quantised model differ by more than a race allows.
        if !name.contains(&bench.arguments.only) || name.ends_with("-int8") {
            continue;
        }
        let Some(inputs) = last_inputs(&folder) else {
            continue;
        };
        let inputs = arrays::read_npz(inputs)?;
        let path = folder.join("model.onnx");
        let model = Model::load(&path)?;
        let copy = for_peers(&path, &inputs)?;
        let mut contenders = Contender::on_each(&bench.devices(), &model, &inputs)?;
        contenders.extend(bench.peers.contenders(&[ORT_CPU], copy.path()));
        let results = race(bench.arguments.rounds, contenders)?;
        let shape = inputs
            .iter()
            .next()
            .map(|(_, tensor)| format!("{:?}", tensor.shape()))
            .unwrap_or_default();
        let [cpu, peer, gpu] = [CPU, ORT_CPU, GPU].map(|name| number(results.time(name)));
        let ratio = results.ratio(CPU, ORT_CPU);
        row(
            &name,
            [shape, cpu, peer, times(ratio), gpu, results.dispatches(GPU)],
        );
        if let Some(ratio) = ratio {
            let comparison = "Published models: CPU path against ORT CPU".into();
            bench.ratios.push((comparison, name.into(), ratio));
        }
    }
    Ok(())
}

/// Opens a stream for each of the `chunks`, and is timed on advancing them all by theirs.
fn stream_contender<'a>(
    name: &'static str,
    model: &Model,
    device: &Device,
    chunks: &'a [Tensor],
) -> Result<Contender<'a>> {
    let mut streams = vad::silero(model, device)?;
    let handles = chunks
        .iter()
        .map(|_| streams.open())
        .collect::<Result<Vec<_>, _>>()?;
    let mut advance = move || {
        let inputs = chunks.iter().map(|chunk| [("input", chunk.clone())]);
        streams.advance(handles.iter().copied().zip(inputs), &["output"])
    };
    let first = advance()?
        .iter()
        .flat_map(|result| result["output"].to_vec::<f32>())
        .collect();
    let first = Tensor::new([chunks.len(), 1], first)?;
    Ok(Contender {
        name,
        outputs: [("output", first)].into_iter().collect(),
        counters: Default::default(),
        note: String::new(),
        timer: timer(advance),
    })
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
    let model = Model::load(&path)?;
    let mut rng = fastrand::Rng::with_seed(0);
    let width = vad::CONTEXT + vad::CHUNK;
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
            contenders.push(stream_contender(name, &model, &device, chunks)?);
        }
        let results = race(bench.arguments.rounds, contenders)?;
        let rates = [GPU, CPU, ORT_CPU]
            .map(|name| number(results.time(name).map(|ms| count as f64 * 1e3 / ms)));
        let ratio = results.ratio(CPU, ORT_CPU);
        row(&count.to_string(), rates.into_iter().chain([times(ratio)]));
        if let Some(ratio) = ratio {
            let comparison = "Streams: CPU path against ORT CPU".into();
            bench
                .ratios
                .push((comparison, format!("{count} streams"), ratio));
        }
    }
    Ok(())
}
