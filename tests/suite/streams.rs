//! Chunked equals whole.

use fastrand::Rng;
use unspool::nn::{Conv1d, Embedding, Linear, Recurrent, RecurrentState};
use unspool::{
    DType, Device, Model, NamedTensors, StateDictOptions, Stream, StreamOptions, Streams, Tensor,
    Var, Weights, axes,
};

use crate::support::{
    assert_close, assert_refused, devices, floats, gpu, ints, named, random, recurrent, run,
};

fn lstm(suffixes: &[&str]) -> Model {
    Model::from_state_dict(
        &recurrent::weights(4, 3, 3, suffixes),
        &StateDictOptions::new(),
    )
    .unwrap()
}

/// An open stream, with all that it has been given and has given.
struct History(Stream, Vec<f32>, Vec<f32>);

#[test]
fn random_opens_closes_resets_and_chunks_match_each_stream_run_whole() {
    let model = lstm(&["_l0", "_l1"]);
    for (seed, device) in (0..4).zip(devices().iter().cycle()) {
        let (mut streams, mut rng, mut open) = (
            Streams::new(&model, device, &StreamOptions::new()).unwrap(),
            Rng::with_seed(seed),
            Vec::<History>::new(),
        );
        for _ in 0..200 {
            let some = rng.usize(..open.len().max(1));
            match rng.usize(..10) {
                0..3 => open.push(History(streams.open().unwrap(), vec![], vec![])),
                _ if open.is_empty() => {}
                3 => streams.close(open.swap_remove(some).0).unwrap(),
                4 => {
                    (open[some].1, open[some].2) = streams
                        .reset(open[some].0)
                        .map(|()| (vec![], vec![]))
                        .unwrap()
                }
                5 => {
                    let (state, moved) =
                        (streams.save(open[some].0).unwrap(), streams.open().unwrap());
                    streams
                        .restore(moved, &state)
                        .and_then(|()| streams.close(std::mem::replace(&mut open[some].0, moved)))
                        .unwrap();
                }
                _ => {
                    let taking: Vec<_> = open.iter_mut().filter(|_| rng.bool()).collect();
                    let chunks: Vec<_> = taking.iter().map(|_| rng.usize(..4)).collect();
                    let chunks: Vec<_> = chunks
                        .into_iter()
                        .map(|steps| random(&mut rng, &[steps, 3]))
                        .collect();
                    let results = streams.advance(
                        taking
                            .iter()
                            .zip(&chunks)
                            .map(|(own, chunk)| (own.0, [("input", chunk.clone())])),
                        &["output"],
                    );
                    for ((own, chunk), result) in
                        taking.into_iter().zip(chunks).zip(results.unwrap())
                    {
                        own.1.extend(chunk.to_vec::<f32>());
                        own.2.extend(result["output"].to_vec::<f32>());
                        let whole = |values: &[f32]| {
                            floats(values).reshape([values.len() / 3, 1, 3]).unwrap()
                        };
                        assert_close(
                            &run(
                                &model,
                                &Device::reference(),
                                &named([("input", whole(&own.1))]),
                            )
                            .unwrap(),
                            &named([("output", whole(&own.2))]),
                            device,
                        );
                    }
                }
            }
        }
    }
}

/// A tagger that is written for a packed batch.
fn tagger() -> Model {
    let mut rng = Rng::with_seed(0);
    let weights = Weights::from_iter([
        ("table.weight", random(&mut rng, &[9, 3])),
        ("head.weight", random(&mut rng, &[2, 4])),
    ]);
    let (table, head) = (
        Embedding::load(&weights.module("table")).unwrap(),
        Linear::load(&weights.module("head")).unwrap(),
    );
    let built = Model::build(|g| {
        let packed = g
            .input("tokens", DType::I64, ["time", "batch"])
            .pack_padded(g.input("lengths", DType::I64, ["batch"]));
        let result = Recurrent::load(&recurrent::weights(3, 3, 4, &["_l0"]))
            .unwrap()
            .forward(table.forward(packed));
        g.output(
            "scores",
            head.forward(result.output).softmax(2).pad_packed(0).0,
        );
        g.output("summary", head.forward(result.last_state()));
    });
    built.unwrap()
}

fn tokens(ids: &[i64]) -> [(&'static str, Tensor); 1] {
    [("tokens", ints(ids).reshape([ids.len(), 1]).unwrap())]
}

#[test]
fn a_call_that_fails_leaves_every_stream_as_it_was() {
    let whole: NamedTensors = tokens(&[1, 2, 3])
        .into_iter()
        .chain([("lengths", ints(&[3]))])
        .collect();
    let expected = run(&tagger(), &Device::reference(), &whole).unwrap();
    for device in devices() {
        let [mut streams, mut others] =
            [(); 2].map(|()| Streams::new(&tagger(), &device, &StreamOptions::new()).unwrap());
        let closed = streams.open().unwrap();
        streams.close(closed).unwrap();
        let (a, b, foreign) = (
            streams.open().unwrap(),
            streams.open().unwrap(),
            others.open().unwrap(),
        );
        streams.advance([(a, tokens(&[1, 2]))], &[]).unwrap();
        assert_refused(
            streams.advance([(a, tokens(&[5])), (b, tokens(&[1, 77]))], &[]),
            &["77"],
        );
        assert_refused(
            streams.advance([(a, tokens(&[5])), (a, tokens(&[5]))], &[]),
            &["two chunks"],
        );
        assert_refused(
            streams.advance([(a, tokens(&[5]))], &["score"]),
            &["'score'"],
        );
        assert_refused(
            streams.restore(a, &named([("layer0.h", floats(&[0.0]))])),
            &["layer0.h"],
        );
        for stale in [closed, foreign] {
            assert_refused(
                streams.advance([(a, tokens(&[5])), (stale, tokens(&[5]))], &[]),
                &["closed"],
            );
            assert!(
                streams.reset(stale).is_err()
                    && streams.save(stale).is_err()
                    && streams.close(stale).is_err()
            );
        }
        assert_close(
            &expected,
            &streams.advance([(a, tokens(&[3]))], &["summary"]).unwrap()[0],
            &device,
        );
    }
}

#[test]
fn a_model_that_looks_across_chunks_without_state_is_refused_by_name() {
    let streams = |model: &Model| Streams::new(model, &Device::cpu(), &StreamOptions::new());
    assert_refused(
        streams(&lstm(&["_l0", "_l0_reverse"])),
        &["LSTM", "reverse"],
    );
    let batched = lstm(&["_l0"]).batch(unspool::Batching::new().ragged("time"));
    assert_refused(streams(&batched.unwrap()), &["from before `batch`"]);
    fn conv(x: Var<'_>) -> Var<'_> {
        let weights =
            Weights::from_iter([("weight", Tensor::zeros(DType::F32, [3, 3, 3]).unwrap())]);
        Conv1d::load(&weights)
            .unwrap()
            .padding([1])
            .forward(x.transpose(0, 1))
    }
    type Build = fn(Var) -> Var;
    let cases: [(Build, _); 7] = [
        (conv, "Conv at"),
        (|x| x.mean(0), "ReduceSum at"),
        (|x| x.softmax(0), "Softmax at"),
        (|x| x.reverse(0), "Slice at"),
        (|x| x.gather(0, -1), "Gather at"),
        (|x| x.matmul(x.transpose(0, 1)), "MatMul at"),
        (|x| x / x.size(0).cast(DType::F32), "Div at"),
    ];
    for (build, node) in cases {
        assert_refused(
            streams(
                &Model::build(|g| g.output("y", build(g.input("x", DType::F32, axes!["time", 3]))))
                    .unwrap(),
            ),
            &[node, "streams.rs"],
        );
    }
}

#[test]
fn a_call_moves_no_state_ignores_idle_streams_and_keeps_its_memory_flat() {
    let mut streams = Streams::new(&lstm(&["_l0"]), &gpu(), &StreamOptions::new()).unwrap();
    let (busy, chunk) = (
        [(); 2].map(|()| streams.open().unwrap()),
        random(&mut Rng::with_seed(0), &[4, 3]),
    );
    let advance = |streams: &mut Streams, outputs: &[&str]| {
        streams
            .advance(
                busy.map(|stream| (stream, [("input", chunk.clone())])),
                outputs,
            )
            .unwrap();
        streams.counters()
    };
    advance(&mut streams, &[]);
    let few = advance(&mut streams, &["output"]);
    // The chunks go up, and a row number for reading and for writing each stream's h and c.
    assert_eq!(
        (few.uploaded_bytes, few.downloaded_bytes, few.readbacks),
        (2 * 4 * 3 * 4 + 2 * 4 * 8, 2 * 4 * 3 * 4, 1)
    );
    (0..5000).for_each(|_| _ = streams.open().unwrap());
    let many = advance(&mut streams, &["output"]);
    assert_eq!(
        (many.dispatches, many.uploaded_bytes, many.downloaded_bytes),
        (few.dispatches, few.uploaded_bytes, few.downloaded_bytes)
    );
    let peaks: Vec<_> = (0..10_000)
        .map(|_| advance(&mut streams, &[]).peak_bytes)
        .collect();
    assert!(peaks.iter().all(|&peak| peak == peaks[0]));
}

const _: () = {
    const fn shareable<T: Send + Sync>() {}
    shareable::<(
        Model,
        Device,
        unspool::DeviceTensor,
        unspool::Session,
        Streams,
    )>();
};

#[test]
fn a_model_with_lengths_of_its_own_takes_chunks_of_different_lengths() {
    let gru = Recurrent::load(&recurrent::weights(3, 3, 4, &["_l0"])).unwrap();
    let model = Model::build(|g| {
        let (x, lengths) = (
            g.input("x", DType::F32, axes!["time", "batch", 3]),
            g.input("lengths", DType::I64, ["batch"]),
        );
        g.output(
            "y",
            gru.forward_with(x, Some(lengths), RecurrentState::default())
                .last_state(),
        );
    })
    .unwrap();
    let whole = random(&mut Rng::with_seed(0), &[4, 1, 3]);
    let expected = run(
        &model,
        &Device::reference(),
        &named([("x", whole.clone()), ("lengths", ints(&[4]))]),
    )
    .unwrap();
    let chunk = |from: usize, to: usize| {
        [(
            "x",
            floats(&whole.to_vec()[3 * from..3 * to])
                .reshape([to - from, 1, 3])
                .unwrap(),
        )]
    };
    for device in devices() {
        let mut streams = Streams::new(&model, &device, &StreamOptions::new()).unwrap();
        let (a, b) = (streams.open().unwrap(), streams.open().unwrap());
        streams
            .advance([(a, chunk(0, 1)), (b, chunk(0, 3))], &[])
            .unwrap();
        for result in streams
            .advance([(a, chunk(1, 4)), (b, chunk(3, 4))], &["y"])
            .unwrap()
        {
            assert_close(&result, &expected, &device);
        }
    }
}
