//! A tagger: an embedding, a packed bidirectional LSTM and a linear layer. It is run, exported and cross-checked.
//!
//!     cargo run --release --example tagger [WEIGHTS.safetensors]
//!
//! The file has PyTorch's modules `embedding`, `lstm` and `head`. Without one the weights are random.

use anyhow::{Result, ensure};
use unspool::nn::{Embedding, Linear, Recurrent};
use unspool::{DType, Device, ExportOptions, Model, OnnxRuntime, Session, Tensor, Weights};

fn tagger(weights: &Weights) -> Result<Model> {
    let embedding = Embedding::load(&weights.module("embedding"))?;
    let lstm = Recurrent::load(&weights.module("lstm"))?;
    let head = Linear::load(&weights.module("head"))?;
    Ok(Model::build(|g| {
        let tokens = g.input("tokens", DType::I64, ["time", "batch"]);
        let lengths = g.input("lengths", DType::I64, ["batch"]);
        let packed = embedding.forward(tokens.pack_padded(lengths));
        let (scores, _) = head
            .forward(lstm.forward(packed).output)
            .pad_packed_to(0, tokens.size(0));
        g.output("scores", scores);
        g.output("tags", scores.argmax(-1));
    })?)
}

fn random_weights() -> Result<Weights> {
    let mut shapes = vec![
        ("embedding.weight".into(), vec![100, 16]),
        ("head.weight".into(), vec![5, 64]),
        ("head.bias".into(), vec![5]),
    ];
    for direction in ["l0", "l0_reverse"] {
        let parts = [
            ("weight_ih", vec![128, 16]),
            ("weight_hh", vec![128, 32]),
            ("bias_ih", vec![128]),
            ("bias_hh", vec![128]),
        ];
        shapes.extend(parts.map(|(name, shape)| (format!("lstm.{name}_{direction}"), shape)));
    }
    let mut rng = fastrand::Rng::with_seed(1);
    let mut random = |shape: &[usize]| {
        Tensor::new(
            shape,
            (0..shape.iter().product())
                .map(|_| rng.f32() - 0.5)
                .collect(),
        )
    };
    shapes
        .into_iter()
        .map(|(name, shape)| Ok((name, random(&shape)?)))
        .collect()
}

pub fn run(weights: Option<Weights>, device: &Device) -> Result<()> {
    let model = tagger(&weights.map_or_else(random_weights, Ok)?)?;
    let mut session = Session::new(&model, device)?;
    let sentences = [vec![4_i64, 17, 9], vec![52], vec![8, 8, 31, 77, 2]].map(Tensor::from);
    for (sentence, result) in sentences.iter().zip(session.run_sequences(&sentences)?) {
        println!(
            "{:?} -> {:?}",
            sentence.as_slice::<i64>()?,
            result["tags"].as_slice::<i64>()?
        );
    }

    // The export takes a padded batch of any size. What the padding holds does not matter.
    let inputs = [
        (
            "tokens",
            Tensor::new([3, 2], vec![4_i64, 52, 17, -1000, 9, -1000])?,
        ),
        ("lengths", vec![3_i64, 1].into()),
    ];
    let exported = OnnxRuntime::new(&model.to_onnx(&ExportOptions::new())?)?.run(inputs.clone())?;
    let difference = session.run(inputs)?.largest_difference(&exported);
    println!("{device} and the export in ONNX Runtime differ by {difference:.1e}");
    ensure!(difference < 1e-4, "they should agree");
    Ok(())
}

fn main() -> Result<()> {
    run(
        std::env::args_os().nth(1).map(Weights::load).transpose()?,
        &Device::auto()?,
    )
}
