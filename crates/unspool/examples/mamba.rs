//! A Mamba block, written for a whole sequence and then run over a stream. The history of its
//! convolution and the state of its scan are kept with nothing said.
//!
//!     cargo run --release --example mamba

use anyhow::{Result, ensure};
use unspool::nn::{Conv1d, Linear};
use unspool::{
    DType, Device, Model, NamedTensors, Session, StreamOptions, Streams, Tensor, Weights, axes,
};

const FEATURES: usize = 16;
const CHANNELS: usize = 2 * FEATURES;
const STATES: usize = 8;
const TAPS: usize = 4;

fn block(weights: &Weights) -> Result<Model> {
    let linear = |name| Linear::load(&weights.module(name));
    let widen = linear("widen")?;
    let choose_interval = linear("interval")?;
    let choose_states = linear("states")?;
    let narrow = linear("narrow")?;
    let smooth = Conv1d::load(&weights.module("smooth"))?.groups(CHANNELS);
    let log_rates = weights.get("log_rates")?;
    Ok(Model::build(|g| {
        let x = g.input("x", DType::F32, axes!["time", FEATURES]);
        let [signal, gate] = widen.forward(x.normalize(1e-5)).chunks(-1);

        // Padding only in front makes the convolution causal.
        let signal = smooth.forward(signal.transpose(0, 1).pad(1, TAPS - 1, 0, 0.0));
        let signal = (signal * signal.sigmoid()).transpose(0, 1);

        // Each step chooses how fast the state decays, what it writes there, and what it reads.
        let rates = -g.parameter("log_rates", log_rates).exp();
        let interval = choose_interval.forward(signal).softplus();
        let [write, read] = choose_states.forward(signal).chunks(-1);
        let zeros = g.zeros(DType::F32, [CHANNELS, STATES]);
        let steps = (signal, interval, write, read);
        let (_, scanned) = g.scan(steps, zeros, |state, (signal, interval, write, read)| {
            let kept = (interval.unsqueeze(1) * rates).exp() * state;
            let state = kept + (interval * signal).unsqueeze(1) * write;
            (state, state.matmul(read))
        });
        let gated = (scanned + signal) * gate * gate.sigmoid();
        g.output("y", x + narrow.forward(gated));
    })?)
}

pub fn run(device: &Device) -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut random = |shape: &[usize]| {
        let values = (0..shape.iter().product()).map(|_| rng.f32() - 0.5);
        Tensor::new(shape, values.collect())
    };
    let model = block(&Weights::from_iter([
        ("widen.weight", random(&[2 * CHANNELS, FEATURES])?),
        ("smooth.weight", random(&[CHANNELS, 1, TAPS])?),
        ("interval.weight", random(&[CHANNELS, CHANNELS])?),
        ("states.weight", random(&[2 * STATES, CHANNELS])?),
        ("narrow.weight", random(&[FEATURES, CHANNELS])?),
        ("log_rates", random(&[CHANNELS, STATES])?),
    ]))?;

    let mut streams = Streams::new(&model, device, &StreamOptions::new())?;
    let stream = streams.open()?;
    let mut given = Vec::<f32>::new();
    let mut received = Vec::<f32>::new();
    for steps in [5, 1, 0, 12, 2] {
        let chunk = random(&[steps, FEATURES])?;
        let results = streams.advance([(stream, [("x", &chunk)])], &["y"])?;
        given.extend(chunk.as_slice::<f32>()?);
        received.extend(results[0]["y"].as_slice::<f32>()?);
    }
    for (name, tensor) in streams.save(stream)?.iter() {
        println!("the stream keeps {name}: {:?}", tensor.shape());
    }

    let shape = [given.len() / FEATURES, FEATURES];
    let whole = Session::new(&model, device)?.run([("x", Tensor::new(shape, given)?)])?;
    let streamed = NamedTensors::from_iter([("y", Tensor::new(shape, received)?)]);
    let difference = streamed.largest_difference(&whole);
    println!("on {device}, the chunks and the whole run differ by {difference:.1e}");
    ensure!(difference < 1e-4, "they should agree");
    Ok(())
}

fn main() -> Result<()> {
    run(&Device::auto()?)
}
