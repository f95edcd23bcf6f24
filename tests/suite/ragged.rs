//! Ragged examples run as joined rows: each gets what it gets alone, and costs only its own rows.

use std::cell::Cell;

use fastrand::Rng;
use unspool::nn::{Conv1d, Pool, Recurrent};
use unspool::{
    Batching, Builder, DType, Device, Model, NamedTensors, Session, SessionOptions, Tensor, Var,
    Weights, axes, for_bindings,
};

use crate::operators::Case;
use crate::support::onnx::load;
use crate::support::{
    assert_close, assert_refused, check_devices, devices, floats, ints, named, path, random,
    reloaded, run, scaled,
};

const WIDTH: usize = 4;

fn gru(rng: &mut Rng) -> Recurrent {
    let names = [
        "weight_ih_l0",
        "weight_hh_l0",
        "weight_ih_l0_reverse",
        "weight_hh_l0_reverse",
    ];
    let shape = |name: &str| {
        if name.contains("ih") {
            [3 * WIDTH / 2, WIDTH]
        } else {
            [3 * WIDTH / 2, WIDTH / 2]
        }
    };
    Recurrent::load(&Weights::from_iter(
        names.map(|name| (name, random(rng, &shape(name)))),
    ))
    .unwrap()
}

fn convolution(rng: &mut Rng, taps: usize) -> Conv1d {
    let weights = [
        ("weight", scaled(rng, &[WIDTH, WIDTH, taps], 0.5)),
        ("bias", random(rng, &[WIDTH])),
    ];
    Conv1d::load(&Weights::from_iter(weights)).unwrap()
}

fn along_time<'g>(x: Var<'g>, window: impl FnOnce(Var<'g>) -> Var<'g>) -> Var<'g> {
    window(x.transpose(0, 1)).transpose(0, 1)
}

/// One random layer from `[time, WIDTH]` to another such. It is valid for an example of any length.
fn layer<'g>(g: Builder<'g>, rng: &mut Rng, x: Var<'g>, own: Var<'g>) -> Var<'g> {
    let (taps, stride, dilation) = (rng.usize(1..4), rng.usize(1..3), rng.usize(1..3));
    let span = (taps - 1) * dilation + 1;
    let never_empty = || x.pad(0, 1, 0, 0.5);
    match rng.usize(..17) {
        0 | 1 => {
            let window = convolution(rng, taps).stride([stride]).dilation([dilation]);
            along_time(x, |x| window.padding([span.div_ceil(2)]).forward(x).relu())
        }
        2 => along_time(x.pad(0, span, 0, 0.0), |x| {
            convolution(rng, taps).dilation([dilation]).forward(x)
        }),
        3 => {
            let x = never_empty();
            x + along_time(x, |x| convolution(rng, 3).padding([1]).forward(x)).tanh()
        }
        4 => along_time(never_empty(), |x| {
            Pool::max([3]).stride([stride]).padding([1]).forward(x)
        }),
        5 => along_time(x.pad(0, 1, 1, 0.25), |x| Pool::average([2]).forward(x)),
        6 => x.slice_by(0, rng.i64(-3..3), [i64::MAX, -1, 6][rng.usize(..3)], stride),
        7 => x.reverse(0),
        8 => g.concat(0, &[own.unsqueeze(0), x, x.slice(0, 1, 3)]),
        9 => gru(rng).forward(x).output,
        10 => x * own + g.range(x.size(0)).cast(DType::F32).unsqueeze(1).sin(),
        11 => x - never_empty().mean(0) + never_empty().max(0),
        12 => x.softmax(0) + x.transpose(0, 1).normalize(0.1).transpose(0, 1),
        13 => x + never_empty().gather(0, -1) + x.matmul(own).softmax(0).matmul(x),
        14 => g
            .concat(1, &[x, x.tanh()])
            .reshape(unspool::sizes![x.size(0) * 2, WIDTH]),
        15 => g.scan(x, own, |h, x| ((h * 0.5 + x).tanh(), h)).1,
        _ => x.matmul(x.transpose(0, 1)).softmax(1).matmul(x).cumsum(0) * 0.25,
    }
}

fn random_model(seed: u64) -> Model {
    let rng = &mut Rng::with_seed(seed);
    let built = Model::build(|g| {
        let mut x = g.input("x", DType::F32, axes!["time", WIDTH]);
        let own = g.input("own", DType::F32, [WIDTH]);
        for _ in 0..rng.usize(1..6) {
            x = layer(g, rng, x, own);
        }
        g.output("y", x.matmul(g.tensor(random(rng, &[WIDTH, 3]))));
        g.output("total", x.abs().sum(0));
    });
    built.unwrap_or_else(|error| panic!("seed {seed}: {error}"))
}

fn ragged(one: &Model) -> Model {
    one.batch(Batching::new().ragged("time")).unwrap()
}

#[test]
fn random_layers_give_each_example_what_it_gets_alone() {
    for seed in 0..200 {
        let (one, rng) = (random_model(seed), &mut Rng::with_seed(seed));
        let lengths = [7, 0, 1, 300, 2, rng.usize(..20), 0]
            .map(|length| if seed % 20 == 19 { 0 } else { length });
        let example = |length| {
            named([
                ("x", random(rng, &[length, WIDTH])),
                ("own", random(rng, &[WIDTH])),
            ])
        };
        let examples = lengths.map(example);
        let expected = examples
            .each_ref()
            .map(|example| run(&one, &Device::reference(), example).unwrap());
        let batched = ragged(&one);
        let [gpu, cpu] = devices();
        let mut trials = vec![(batched.clone(), cpu.clone())];
        trials.extend((seed % 2 == 0).then(|| (reloaded(&batched), cpu)));
        trials.extend((seed % 10 == 1).then_some((batched, gpu)));
        for (trial, (model, device)) in trials.iter().enumerate() {
            let mut session = Session::new(model, device).unwrap();
            let results = session.run_examples(examples.iter().map(NamedTensors::iter), &[]);
            let results =
                results.unwrap_or_else(|error| panic!("seed {seed}, trial {trial}: {error}"));
            for (at, (got, expected)) in results.iter().zip(&expected).enumerate() {
                assert_close(
                    got,
                    expected,
                    format_args!("seed {seed}, trial {trial}, example {at}"),
                );
            }
        }
    }
}

/// An embedding, a strided convolution, a recurrent layer, and a wide head with its mean.
fn tagger() -> Model {
    let rng = &mut Rng::with_seed(1);
    let model = Model::build(|g| {
        let tokens = g.input("tokens", DType::I64, ["time"]);
        let x = g.tensor(random(rng, &[10, WIDTH])).gather(0, tokens);
        let x = along_time(x, |x| {
            convolution(rng, 3).stride([2]).padding([1]).forward(x)
        });
        let scores = gru(rng)
            .forward(x)
            .output
            .matmul(g.tensor(random(rng, &[WIDTH, 200])));
        g.output("tags", (scores - scores.mean(0)).log_softmax(1).max(1));
    });
    ragged(&model.unwrap())
}

fn tokens(lengths: &[usize]) -> Vec<Tensor> {
    let sentence =
        |&length: &usize| Tensor::from(Vec::from_iter((0..length as i64).map(|at| at % 10)));
    lengths.iter().map(sentence).collect()
}

/// The same steps: evenly, and as one long sequence among short ones.
fn even_and_skewed() -> [Vec<usize>; 2] {
    [vec![30; 50], [vec![1010], vec![10; 49]].concat()]
}

#[track_caller]
fn assert_skew_is_cheap(model: &Model, call: impl FnMut(&mut Session, &[usize])) {
    assert_skew_costs_under(2, model, call);
}

/// Padding would take 34 times the memory of the even batch.
#[track_caller]
fn assert_skew_costs_under(
    factor: u64,
    model: &Model,
    mut call: impl FnMut(&mut Session, &[usize]),
) {
    for device in devices() {
        let [even, skewed] = even_and_skewed().map(|lengths| {
            let mut session = Session::new(model, &device).unwrap();
            call(&mut session, &lengths);
            session.counters().peak_bytes
        });
        assert!(
            even > 0 && skewed < factor * even,
            "{device}: {skewed} bytes, and {even} if even"
        );
    }
}

/// `[batch, time]`, with a quarter more steps than the longest needs, and nonsense in the padding.
fn padded_tokens(lengths: &[usize]) -> [(&'static str, Tensor); 2] {
    let time = lengths.iter().max().unwrap() * 5 / 4;
    let row =
        |&length: &usize| (0..time).map(move |at| if at < length { at as i64 % 10 } else { -99 });
    let all = Tensor::new(
        [lengths.len(), time],
        lengths.iter().flat_map(row).collect(),
    )
    .unwrap();
    [
        ("tokens", all),
        (
            "time_lengths",
            lengths
                .iter()
                .map(|&it| it as i64)
                .collect::<Vec<_>>()
                .into(),
        ),
    ]
}

#[test]
fn one_long_example_costs_only_its_own_rows() {
    for model in [tagger(), reloaded(&tagger())] {
        assert_skew_is_cheap(&model, |session, lengths| {
            _ = session.run_sequences(&tokens(lengths)).unwrap()
        });
        assert_skew_is_cheap(&model, |session, lengths| {
            _ = session.run(padded_tokens(lengths)).unwrap()
        });
        check_devices(&model, &named(padded_tokens(&[9, 1, 4])));
    }
}

#[test]
fn so_it_does_in_a_state_dict_and_in_a_file_that_the_first_release_batched() {
    let old = Model::load(path("tests/data/released/ragged.onnx")).unwrap();
    let lstm = Model::load(path("tests/data/lstm.safetensors")).unwrap();
    // A step of the old file is one float, so the positions of a long example weigh more than it does.
    const WITH_POSITIONS: u64 = 4;
    for (model, features, factor) in [(&old, &[][..], WITH_POSITIONS), (&lstm, &[4], 2)] {
        assert_skew_costs_under(factor, model, |session, lengths| {
            let sequence = |&length: &usize| {
                Tensor::zeros(DType::F32, [&[length], features].concat()).unwrap()
            };
            session
                .run_sequences(&Vec::from_iter(lengths.iter().map(sequence)))
                .unwrap();
        });
    }
    assert_skew_costs_under(WITH_POSITIONS, &old, |session, lengths| {
        let [(_, x), lengths] = padded_tokens(lengths);
        session.run([("x", x), lengths]).unwrap();
    });
}

#[test]
fn packed_sequences_cost_only_their_rows() {
    let rng = &mut Rng::with_seed(2);
    let model = Model::build(|g| {
        let tokens = g
            .input("tokens", DType::I64, ["batch", "time"])
            .transpose(0, 1);
        let packed = tokens.pack_padded(g.input("time_lengths", DType::I64, ["batch"]));
        let x = gru(rng)
            .forward(g.tensor(random(rng, &[10, WIDTH])).gather(0, packed))
            .output;
        let best = x.matmul(g.tensor(random(rng, &[WIDTH, 2000]))).max(2);
        g.output("best", best.pad_packed(-1.0).0);
    })
    .unwrap();
    assert_skew_is_cheap(&model, |session, lengths| {
        _ = session.run(padded_tokens(lengths)).unwrap()
    });
    check_devices(&model, &named(padded_tokens(&[9, 0, 4])));
}

#[test]
fn a_file_that_only_looks_batched_still_reads_its_padding() {
    let model = Model::build(|g| {
        let x = g.input("x", DType::F32, ["batch", "time"]);
        let lengths = g.input("time_lengths", DType::I64, ["batch"]);
        let (padded, _) = x
            .transpose(0, 1)
            .pack_padded(lengths)
            .pad_packed_to(10.0, x.size(1));
        g.output("sum", padded.sum(0) + x.sum(1));
    })
    .unwrap();
    let inputs = named([
        ("x", Tensor::new([2, 3], vec![1.0_f32; 6]).unwrap()),
        ("time_lengths", ints(&[3, 1])),
    ]);
    assert_eq!(
        check_devices(&reloaded(&model), &inputs)["sum"],
        floats(&[6.0, 24.0])
    );
}

#[test]
fn examples_of_a_dynamically_quantised_file_do_not_share_a_scale() {
    let nodes = "bytes,scale,zero = DynamicQuantizeLinear(x)
        y = DequantizeLinear(bytes,scale,zero)";
    let model = load(&Case::new(17, "x:float32[batch,2]", nodes, &[]).file).unwrap();
    let examples = [floats(&[0.0, 255.0 / 1024.0]), floats(&[0.0, 255.0])];
    for device in devices() {
        let mut session = Session::new(&model, &device).unwrap();
        let results = session.run_sequences(&examples).unwrap();
        // Each is exact under its own scale, and the first is 0 under the second's.
        assert_eq!([&results[0]["y"], &results[1]["y"]], examples.each_ref());
    }
}

#[test]
fn a_long_list_runs_in_groups_that_fit_the_budget_and_keeps_its_order() {
    const BUDGET: u64 = 1 << 20;
    let sentences = tokens(&Vec::from_iter((0..400).map(|at| 1 + at * 37 % 100)));
    let expected = Session::new(&tagger(), &Device::cpu())
        .unwrap()
        .run_sequences(&sentences)
        .unwrap();
    for device in devices() {
        let options = SessionOptions::new().memory_budget(BUDGET);
        let mut session = Session::with_options(&tagger(), &device, &options).unwrap();
        let results = session.run_sequences(&sentences).unwrap();
        results
            .iter()
            .zip(&expected)
            .for_each(|(got, expected)| assert_close(got, expected, &device));
        assert_eq!(results.len(), expected.len());
        assert!(
            session.counters().peak_bytes < 2 * BUDGET,
            "{device}: {:?}",
            session.counters()
        );
    }
}

#[test]
fn an_endless_iterator_is_read_only_a_budget_ahead() {
    let options = SessionOptions::new().memory_budget(1 << 20);
    let mut session = Session::with_options(&tagger(), &Device::cpu(), &options).unwrap();
    let taken = Cell::new(0);
    let endless = (0..).map(|at| {
        taken.set(at + 1);
        [("tokens", tokens(&[1 + at % 50]).remove(0))]
    });
    for (at, result) in session
        .map_examples(endless, &[])
        .unwrap()
        .take(500)
        .enumerate()
    {
        assert_eq!(result.unwrap()["tags"].shape(), [(1 + at % 50).div_ceil(2)]);
        assert!(taken.get() < at + 100);
    }
}

#[test]
fn the_first_example_at_fault_is_named_and_those_before_it_are_given() {
    let mut sentences = tokens(&[3; 9]);
    sentences[5] = ints(&[1, 10]);
    sentences[7] = ints(&[-11]);
    for device in devices() {
        let mut session = Session::new(&tagger(), &device).unwrap();
        assert_refused(
            session.run_sequences(&sentences),
            &["example 5: ", "out of range"],
        );
        let examples = sentences.iter().map(|sentence| [("tokens", sentence)]);
        let mut results: Vec<_> = session.map_examples(examples, &[]).unwrap().collect();
        assert_refused(results.pop().unwrap(), &["example 5: "]);
        assert!(results.len() == 5 && results.iter().all(Result::is_ok));
    }
}

#[test]
fn ports_say_what_is_ragged() {
    let batched = tagger();
    for model in [reloaded(&batched), batched] {
        let ([tokens, lengths], [tags, shapes]) = (model.inputs(), model.outputs()) else {
            panic!("{model:?}")
        };
        assert_eq!([&tokens.ragged_axes, &tags.ragged_axes], [&[1]; 2]);
        assert!(lengths.ragged_axes.is_empty() && shapes.ragged_axes.is_empty());
        assert_eq!(
            [&tokens.lengths_of, &lengths.lengths_of].map(Option::as_deref),
            [None, Some("time")]
        );
        assert_eq!(
            [&tags.shape_of, &shapes.shape_of].map(Option::as_deref),
            [None, Some("tags")]
        );
    }
}

#[test]
fn an_async_map_counts_its_examples_from_where_it_is_told() {
    let mut sentences = tokens(&[40; 9]);
    sentences[5] = ints(&[1, 10]);
    let examples = Vec::from_iter(sentences.into_iter().map(|it| named([("tokens", it)])));
    // Each example fills a window.
    let options = SessionOptions::new().memory_budget(1);
    let session = &mut Session::with_options(&tagger(), &Device::cpu(), &options).unwrap();
    let mut map = |examples| {
        let mut window = for_bindings::window(session, &named([]), 100).unwrap();
        pollster::block_on(for_bindings::run_through_window(
            session,
            &mut window,
            examples,
        ))
    };
    let (whole, error) = map(&examples[..5]);
    assert_eq!((whole.len(), error), (5, None));
    let (results, error) = map(&examples);
    assert_eq!(results, whole);
    assert!(error.unwrap().to_string().starts_with("example 105: "));
}

#[test]
fn a_call_counts_only_its_own_memory_after_one_that_gave_each_thread_its_groups() {
    // Attention is padded.
    let one = Model::build(|g| {
        let x = g.input("x", DType::F32, axes!["time", WIDTH]);
        g.output("y", x.matmul(x.transpose(0, 1)).softmax(1).matmul(x));
    });
    let model = ragged(&one.unwrap());
    let session = || {
        let options = SessionOptions::new().threads(2);
        Session::with_options(&model, &Device::cpu(), &options).unwrap()
    };
    let rng = &mut Rng::with_seed(0);
    let many = Vec::from_iter((0..16).map(|at| random(rng, &[40 + at, WIDTH])));
    let (mut fresh, mut used) = (session(), session());
    let first = used.run_sequences(&many).unwrap();
    for session in [&mut fresh, &mut used] {
        session.run_sequences(&many[..1]).unwrap();
    }
    assert_eq!(used.counters(), fresh.counters());
    assert_eq!(used.run_sequences(&many).unwrap(), first);
}
