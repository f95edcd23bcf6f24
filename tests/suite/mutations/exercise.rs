//! Does all that can be done with a model. Errors are welcome.

use fastrand::Rng;
use unspool::{
    Batching, Device, ExportOptions, Model, NamedTensors, Port, Result, Session, SessionOptions,
    StreamOptions, Streams, Tensor,
};

/// A port that asks for more is given too few elements, which is an error.
const MOST_ELEMENTS: usize = 1 << 16;

fn options() -> SessionOptions {
    SessionOptions::new().max_trips(8)
}

/// Small whole numbers, which also serve as sizes and indices. Free axes have `length`.
fn inputs(rng: &mut Rng, ports: &[Port], length: usize) -> Result<NamedTensors> {
    let input = |port: &Port| {
        let axes = port.axes.iter().flatten();
        let shape = Vec::from_iter(axes.map(|axis| axis.size().unwrap_or(length)));
        let count = (shape.iter()).fold(1_usize, |count, &size| count.saturating_mul(size));
        let values = (0..count.min(MOST_ELEMENTS)).map(|_| rng.i64(0..3));
        let tensor = Tensor::new(shape, values.collect())?.cast(port.dtype);
        Ok((port.name.clone(), tensor))
    };
    ports.iter().map(input).collect()
}

fn run(model: &Model, device: &Device, inputs: &NamedTensors) -> Result<NamedTensors> {
    Session::with_options(model, device, &options())?.run(inputs.iter())
}

/// Values are not compared: damage makes many of them hang on one rounding.
fn run_beside_the_reference(rng: &mut Rng, model: &Model, device: &Device) -> Result<()> {
    let inputs = inputs(rng, model.inputs(), 2)?;
    let got = run(model, device, &inputs)?;
    let expected = run(model, &Device::reference(), &inputs)?;
    for (name, want) in expected.iter() {
        assert_eq!(got[name].dtype(), want.dtype(), "{name}");
        assert_eq!(got[name].shape(), want.shape(), "{name}");
    }

    Ok(())
}

fn run_as_a_batch(rng: &mut Rng, model: &Model, device: &Device) -> Result<()> {
    let axes = (model.inputs().iter()).flat_map(|port| port.axes.iter().flatten());
    let labels = axes.filter_map(|axis| axis.label());
    let batched = model.batch(labels.fold(Batching::new(), Batching::ragged))?;
    let examples = [2, 0, 3].map(|length| inputs(rng, model.inputs(), length));
    let examples = examples.into_iter().collect::<Result<Vec<_>>>()?;
    let mut session = Session::with_options(&batched, device, &options())?;
    let results = session.run_examples(examples.iter().map(NamedTensors::iter), &[])?;
    assert_eq!(results.len(), examples.len());
    Ok(())
}

fn run_as_a_stream(rng: &mut Rng, model: &Model, device: &Device) -> Result<()> {
    let mut streams = Streams::new(model, device, &StreamOptions::new().session(options()))?;
    let stream = streams.open()?;
    let outputs = streams.outputs().to_vec();
    let names = Vec::from_iter(outputs.iter().map(|port| port.name.as_str()));
    for length in [1, 3] {
        let chunk = inputs(rng, streams.inputs(), length)?;
        streams.advance([(stream, chunk.iter())], &names)?;
    }
    streams.save(stream).map(drop)
}

/// Gives whether the model ran.
pub fn model(rng: &mut Rng, model: &Model, device: &Device) -> bool {
    _ = model.to_string();
    _ = model.to_onnx(&ExportOptions::new());
    _ = run_as_a_batch(rng, model, device);
    _ = run_as_a_stream(rng, model, device);
    run_beside_the_reference(rng, model, device).is_ok()
}
