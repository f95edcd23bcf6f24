//! Prints the speech segments of 16 kHz WAV files, which run together as streams through Silero VAD (MIT).
//!
//!     cargo xtask fetch silero-vad
//!     cargo run --release --example vad -- first.wav second.wav

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use unspool::{Device, Model, StreamOptions, Streams, Tensor};

const MODEL: &str = "target/published/silero-vad/model.onnx";
const RATE: u32 = 16_000;
/// Each call takes this many new samples, after some of those before them.
pub const CHUNK: usize = 512;
pub const CONTEXT: usize = 64;
/// Speech starts above the first probability, and ends once it has stayed below the second for some chunks.
const THRESHOLDS: (f32, f32) = (0.5, 0.35);
const QUIET_CHUNKS: usize = 4;

pub fn silero(model: &Model, device: &Device) -> Result<Streams> {
    let options = StreamOptions::new()
        .state("stateN", "state", 1)
        .shared("sr", Tensor::scalar(i64::from(RATE)));
    Ok(Streams::new(model, device, &options)?)
}

/// The samples from -1 to 1, with the channels mixed.
pub fn read_wav(path: &Path) -> Result<Vec<f32>> {
    let mut wav = hound::WavReader::open(path)?;
    let spec = wav.spec();
    ensure!(
        spec.sample_rate == RATE,
        "expected {RATE} Hz, found {}",
        spec.sample_rate
    );
    let full_scale = 2_f32.powi(i32::from(spec.bits_per_sample) - 1);
    let samples: Vec<f32> = match spec.sample_format {
        hound::SampleFormat::Float => wav.samples().collect::<Result<_, _>>()?,
        hound::SampleFormat::Int => wav
            .samples::<i32>()
            .map(|sample| Ok(sample? as f32 / full_scale))
            .collect::<Result<_>>()?,
    };
    Ok(samples
        .chunks(spec.channels.into())
        .map(|frame| frame.iter().sum::<f32>() / frame.len() as f32)
        .collect())
}

/// One call's input, with silence before the start and after the end.
pub fn chunk(samples: &[f32], index: usize) -> Result<Tensor> {
    let sample = |at: usize| {
        (index * CHUNK + at)
            .checked_sub(CONTEXT)
            .and_then(|at| samples.get(at))
            .copied()
            .unwrap_or(0.0)
    };
    Ok(Tensor::new(
        [1, CONTEXT + CHUNK],
        (0..CONTEXT + CHUNK).map(sample).collect(),
    )?)
}

/// For each recording, the probability of speech in each of its chunks.
pub fn probabilities(streams: &mut Streams, recordings: &[Vec<f32>]) -> Result<Vec<Vec<f32>>> {
    let handles = recordings
        .iter()
        .map(|_| streams.open())
        .collect::<Result<Vec<_>, _>>()?;
    let mut all = vec![Vec::new(); recordings.len()];
    for index in 0..recordings
        .iter()
        .map(|samples| samples.len().div_ceil(CHUNK))
        .max()
        .unwrap_or(0)
    {
        let unfinished: Vec<_> = (0..recordings.len())
            .filter(|&at| index * CHUNK < recordings[at].len())
            .collect();
        let chunks = unfinished
            .iter()
            .map(|&at| Ok((handles[at], [("input", chunk(&recordings[at], index)?)])));
        for (at, result) in unfinished
            .iter()
            .zip(streams.advance(chunks.collect::<Result<Vec<_>>>()?, &["output"])?)
        {
            all[*at].extend(result["output"].as_slice::<f32>()?);
        }
    }
    handles
        .into_iter()
        .try_for_each(|stream| streams.close(stream))?;
    Ok(all)
}

/// The stretches of chunks that hold speech.
pub fn segments(probabilities: &[f32]) -> Vec<Range<usize>> {
    let mut segments = Vec::<Range<usize>>::new();
    for (index, &probability) in probabilities.iter().enumerate() {
        match segments
            .last_mut()
            .filter(|last| index < last.end + QUIET_CHUNKS)
        {
            Some(last) if probability >= THRESHOLDS.1 => last.end = index + 1,
            None if probability >= THRESHOLDS.0 => segments.push(index..index + 1),
            _ => {}
        }
    }
    segments
}

fn main() -> Result<()> {
    let paths: Vec<_> = std::env::args().skip(1).collect();
    ensure!(!paths.is_empty(), "give some WAV files");
    let recordings = paths
        .iter()
        .map(|path| read_wav(Path::new(path)).context(path.clone()))
        .collect::<Result<Vec<_>>>()?;
    let model = Model::load(MODEL).context("run `cargo xtask fetch silero-vad` first")?;
    let seconds = |chunks: usize| (chunks * CHUNK) as f64 / f64::from(RATE);
    for (path, own) in paths.iter().zip(probabilities(
        &mut silero(&model, &Device::auto()?)?,
        &recordings,
    )?) {
        let spans: Vec<_> = segments(&own)
            .iter()
            .map(|span| format!("{:.2}-{:.2} s", seconds(span.start), seconds(span.end)))
            .collect();
        println!(
            "{path}: {}",
            if spans.is_empty() {
                "no speech".into()
            } else {
                spans.join(", ")
            }
        );
    }
    Ok(())
}
