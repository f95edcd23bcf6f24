//! A layer-normalised LSTM, written as a loop over one sequence with a tuple for its state, and then batched.
//!
//!     cargo run --release --example custom_cell

use anyhow::{Result, ensure};
use unspool::nn::{LayerNorm, Linear};
use unspool::{
    Batching, DType, Device, ExportOptions, Model, OnnxRuntime, Session, Tensor, Weights, axes,
};

const FEATURES: usize = 12;
const HIDDEN: usize = 20;

fn one_sequence(weights: &Weights) -> Result<Model> {
    let linear = |name| Linear::load(&weights.module(name));
    let norm = |name| LayerNorm::load(&weights.module(name));
    let (from_input, from_hidden) = (linear("input")?, linear("hidden")?);
    let (input_norm, hidden_norm, cell_norm) = (
        norm("input_norm")?,
        norm("hidden_norm")?,
        norm("cell_norm")?,
    );
    Ok(Model::build(|g| {
        let x = g.input("x", DType::F32, axes!["time", FEATURES]);
        let zeros = g.zeros(DType::F32, [HIDDEN]);
        let (last, output) = g.scan(x, (zeros, zeros), |(h, c), x| {
            let gates = input_norm.forward(from_input.forward(x))
                + hidden_norm.forward(from_hidden.forward(h));
            let [input, forget, candidate, output] = gates.chunks(-1);
            let c = forget.sigmoid() * c + input.sigmoid() * candidate.tanh();
            let h = output.sigmoid() * cell_norm.forward(c).tanh();
            ((h, c), h)
        });
        g.output("output", output);
        // A tuple becomes the outputs `last.0` and `last.1`.
        g.output("last", last);
    })?)
}

pub fn run(device: &Device) -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut random = |shape: &[usize]| {
        Tensor::new(
            shape,
            (0..shape.iter().product())
                .map(|_| rng.f32() - 0.5)
                .collect(),
        )
    };
    let weights = Weights::from_iter([
        ("input.weight", random(&[4 * HIDDEN, FEATURES])?),
        ("hidden.weight", random(&[4 * HIDDEN, HIDDEN])?),
        ("input_norm.weight", random(&[4 * HIDDEN])?),
        ("hidden_norm.weight", random(&[4 * HIDDEN])?),
        ("cell_norm.weight", random(&[HIDDEN])?),
    ]);
    let one = one_sequence(&weights)?;
    let batched = one.batch(Batching::new().ragged("time"))?;
    let runs = [
        ("one sequence", one, vec![("x", random(&[9, FEATURES])?)]),
        (
            "a ragged batch",
            batched,
            vec![
                ("x", random(&[3, 7, FEATURES])?),
                ("time_lengths", vec![7_i64, 0, 4].into()),
            ],
        ),
    ];
    for (title, model, inputs) in runs {
        let exported =
            OnnxRuntime::new(&model.to_onnx(&ExportOptions::new())?)?.run(inputs.clone())?;
        let difference = Session::new(&model, device)?
            .run(inputs)?
            .largest_difference(&exported);
        println!("{title}: {device} and the export in ONNX Runtime differ by {difference:.1e}");
        ensure!(difference < 1e-4, "they should agree");
    }
    Ok(())
}

fn main() -> Result<()> {
    run(&Device::auto()?)
}
