//! Wrote the files in this folder, built against version 0.1.0. They stand for what users have
//! stored, so never write them again with later code.

use unspool::{
    Batching, DType, Device, ExportOptions, Model, Session, StateDictOptions, StreamOptions,
    Streams, Tensor, Weights, arrays,
};

fn main() -> unspool::Result<()> {
    let module = |name| {
        let options = StateDictOptions::new().prefix(name);
        Model::load_with("../modules.safetensors", &options)
    };
    let pytorch = Weights::load("../results.safetensors")?;

    let lstm = module("lstm")?;
    lstm.export("exported.onnx", &ExportOptions::new().initial_state(true))?;
    let outputs = Session::new(&lstm, &Device::cpu())?.run([
        ("input", pytorch.get("input")?),
        ("lengths", pytorch.get("lengths")?),
        ("h0", pytorch.get("lstm.h0")?),
        ("c0", pytorch.get("lstm.c0")?),
    ])?;
    arrays::write_npz("results.npz", outputs.iter())?;

    let ragged = Model::build(|g| {
        let x = g.input("x", DType::F32, ["time"]);
        g.output("sums", x.cumsum(0));
        g.output("largest", x.max(0));
    })?;
    let ragged = ragged.batch(Batching::new().ragged("time"))?;
    ragged.export("ragged.onnx", &ExportOptions::new())?;

    let collatz = Model::build(|g| {
        let step = |n| {
            let n: unspool::Var = n;
            let next = (n % 2).equal(0).select(n / 2, n * 3 + 1);
            (next, next)
        };
        let (_, path) = g.while_loop(g.scalar_input("n", DType::I64), |n| n.gt(1), step);
        g.output("path", path);
    })?;
    let collatz = collatz.batch(Batching::new())?;
    collatz.export("loop.onnx", &ExportOptions::new())?;

    // The state after the first two of the three steps `[0.1, 0.2, 0.3, 0.4]`, `[0.5, ...]`, ...
    let lstm = Model::load("../lstm.safetensors")?;
    let mut streams = Streams::new(&lstm, &Device::cpu(), &StreamOptions::new())?;
    let stream = streams.open()?;
    let chunk = Tensor::new([2, 4], (1..=8).map(|n| n as f32 / 10.0).collect())?;
    streams.advance([(stream, [("input", chunk)])], &[])?;
    arrays::write_npz("stream.npz", streams.save(stream)?.iter())
}
