//! A loop costs what its job does: finished examples leave it, and nothing in it is quadratic.

use std::sync::Arc;

use fastrand::Rng;
use unspool::nn::{GruCell, Linear};
use unspool::{
    Batching, Builder, Counters, DType, Device, ExportOptions, Model, NamedTensors, Search,
    Session, Tensor, Var, Weights, axes, beam_search, greedy_search,
};
use unspool_ir::{Draft, Graph, Labels, Rewriter, Unchanged};
use unspool_passes::{self as passes, Thrift};

use crate::support::graphs::{evaluate, loop_count, ready_to_narrow};
use crate::support::onnx::{block, file, load};
use crate::support::{
    assert_close, check_devices, check_refused, devices, gpu, graph, ints, named, path, random,
    recurrent,
};

const UNITS: usize = 32;
const TOKENS: usize = 12;

/// A decoder's step, whose end token wins once its first state has counted down.
fn step<'g>((left, h): (Var<'g>, Var<'g>), last: Var<'g>) -> ((Var<'g>, Var<'g>), Var<'g>) {
    let g = h.builder();
    let mut rng = Rng::with_seed(0);
    let cell = GruCell::load(&recurrent::weights(3, 3, UNITS, &[""])).unwrap();
    let head = Weights::from_iter([("weight", random(&mut rng, &[TOKENS, UNITS]))]);
    let table = g.parameter("table", random(&mut rng, &[TOKENS, 3]));
    let h = cell.step(h, table.gather(0, last));
    let scores = Linear::load(&head).unwrap().forward(h);
    let ending = left.le(0).select(1e3, -1e3).unsqueeze(-1);
    (
        (left - 1, h),
        g.range(TOKENS).equal(0).select(ending, scores),
    )
}

type Build = for<'g> fn(Builder<'g>, Var<'g>) -> Var<'g>;

/// Loops that make about as many trips as their input `[time, UNITS]` has steps.
const LOOPS: [(&str, Build); 6] = [
    ("a scan", |g, x| {
        let cell = GruCell::load(&recurrent::weights(3, UNITS, UNITS, &[""])).unwrap();
        let twice = |h| (h, h);
        let zeros = g.zeros(DType::F32, [UNITS]);
        g.scan(x, zeros, |h, x| twice(cell.step(h, x))).1
    }),
    ("a greedy search", |g, x| {
        let start = (x.size(0), x.sum(0).tanh());
        greedy_search(g, start, Search::new(1, 0, 200), step)
    }),
    ("a beam search", |g, x| {
        let start = (x.size(0), x.sum(0).tanh());
        beam_search(g, start, Search::new(1, 0, x.size(0) + 3).beam(2), step).scores
    }),
    ("attention over the sequence", |g, x| {
        let start = (x.size(0), x.sum(0).tanh());
        let (_, queries) = g.while_loop(
            start,
            |(left, _)| left.gt(0),
            |(left, query)| {
                let query = x.matmul(query).softmax(0).matmul(x) + query.sin();
                ((left - 1, query), query)
            },
        );
        queries
    }),
    ("a growing state", |g, x| {
        let first = x.sum(0).unsqueeze(0);
        let is_short = |all: &_| Var::size(*all, 0).lt(x.size(0));
        let append = |all| (g.concat(0, &[all, Var::sum(all, 0).sin().unsqueeze(0)]), ());
        g.while_loop(first, is_short, append).0
    }),
    ("a branch and a loop within", |g, x| {
        let body = |h, x| {
            let h = Var::sin(h) * 3 + x;
            let halve = || g.while_loop(h, |h| h.abs().max(0).gt(1), |h| (h / 2, ())).0;
            let h = g.if_else(h.sum(0).gt(0), halve, || h.sin());
            (h, h)
        };
        g.scan(x, g.zeros(DType::F32, [UNITS]), body).1
    }),
];

fn batched(build: Build) -> Model {
    let one = Model::build(|g| {
        let x = g.input("x", DType::F32, axes!["time", UNITS]);
        g.output("y", build(g, x));
    });
    one.unwrap().batch(Batching::new().ragged("time")).unwrap()
}

fn padded(lengths: &[i64]) -> NamedTensors {
    let longest = *lengths.iter().max().unwrap() as usize;
    let x = random(&mut Rng::with_seed(0), &[lengths.len(), longest, UNITS]);
    named([("x", x), ("time_lengths", ints(lengths))])
}

fn exported(model: &Model) -> Vec<u8> {
    let export = model.to_onnx(&ExportOptions::new()).unwrap();
    export.to_bytes().unwrap()
}

/// A file's graph, as a session has it before it narrows the loops.
fn loaded(bytes: Vec<u8>) -> Arc<Graph> {
    let file = unspool_onnx_decode::decode(bytes, None).unwrap().graph;
    let draft = Draft::new(Labels::Trusted);
    let inputs = Vec::from_iter(file.inputs.iter().map(|input| draft.input(input.clone())));
    let trusting = Rewriter::new(&file, &draft).finish(&mut Unchanged, &inputs);
    ready_to_narrow(&trusting.unwrap())
}

fn narrowed(whole: &Graph) -> Arc<Graph> {
    Arc::new(passes::narrow_loops(whole, Thrift::EAGER).unwrap())
}

fn cost(model: &Model, device: &Device, inputs: &NamedTensors) -> Counters {
    let mut session = Session::new(model, device).unwrap();
    session.run(inputs.iter()).unwrap();
    session.counters()
}

#[test]
fn every_kind_of_loop_in_a_file_is_narrowed_and_gives_the_same_results() {
    for (name, build) in LOOPS {
        let whole = loaded(exported(&batched(build)));
        let phased = narrowed(&whole);
        assert!(
            loop_count(&phased) >= 2 * loop_count(&whole),
            "{name}: {whole}"
        );
        for lengths in [&[3, 9, 1, 2, 14, 2, 5, 1][..], &[4, 4, 4], &[1]] {
            let inputs: Vec<_> = padded(lengths).into_iter().map(|it| it.1).collect();
            let expected = evaluate(&whole, &inputs);
            assert_close(&evaluate(&phased, &inputs), &expected, name);
        }
    }
}

#[test]
fn a_file_of_the_first_release_is_narrowed() {
    let whole = loaded(std::fs::read(path("tests/data/released/loop.onnx")).unwrap());
    let phased = narrowed(&whole);
    assert!(loop_count(&phased) > loop_count(&whole), "{whole}");
    let inputs = [ints(&[4, 1, 27, 5, 2, 7])];
    assert_close(&evaluate(&phased, &inputs), &evaluate(&whole, &inputs), "");
}

#[test]
fn both_devices_run_the_phases_of_a_skewed_batch() {
    let mut lengths: Vec<_> = (0..60).map(|index| 1 + index % 3).collect();
    (lengths[7], lengths[20], lengths[41]) = (40, 15, 16);
    for (_, build) in &LOOPS[..2] {
        check_devices(&batched(*build), &padded(&lengths));
    }
}

/// The last trip of these loops needs the most memory, which shows how many examples make it.
#[test]
fn short_examples_do_not_make_the_trips_of_a_long_one() {
    fn widening<'g>(h: Var<'g>, trip: Var<'g>) -> Var<'g> {
        let steps = h.builder().range(trip + 1).cast(DType::F32);
        (h.unsqueeze(1) * steps).sin().max(1) * 0.01 + 0.01
    }
    let loops: [Build; 2] = [
        |g, n| {
            let zeros = g.zeros(DType::F32, [256]);
            g.for_loop(n, zeros, |h, trip| (widening(h, trip), ())).0
        },
        |g, n| {
            let zeros = g.zeros(DType::F32, [256]);
            g.repeat(1000, zeros, |h, trip| {
                ((trip + 1).lt(n), widening(h, trip), ())
            })
            .0
        },
    ];
    let mut skewed = [2; 64];
    skewed[9] = 60;
    for build in loops {
        let one = Model::build(|g| g.output("y", build(g, g.scalar_input("n", DType::I64))));
        let model = one.unwrap().batch(Batching::new()).unwrap();
        let reloaded = Model::from_onnx(exported(&model)).unwrap();
        check_devices(&model, &named([("n", ints(&skewed[..16]))]));
        for (model, device) in [&model, &reloaded].into_iter().zip(devices()) {
            let [skewed, long] =
                [skewed, [60; 64]].map(|n| cost(model, &device, &named([("n", ints(&n))])));
            assert!(
                3 * skewed.peak_bytes < long.peak_bytes,
                "{skewed:?} {long:?}"
            );
        }
    }
}

#[test]
fn an_even_batch_has_one_phase() {
    // The scan is compiled, and so has no phases.
    for (name, build) in &LOOPS[1..3] {
        let [few, many] = [2, 200].map(|count| {
            let counts = cost(&batched(*build), &gpu(), &padded(&vec![14; count]));
            (counts.dispatches, counts.readbacks)
        });
        assert_eq!(few, many, "{name}");
    }
}

#[test]
fn a_loop_whose_finished_examples_still_matter_is_left_alone() {
    type Body = for<'g> fn(Var<'g>, Var<'g>) -> (Var<'g>, Var<'g>);
    let bodies: [(bool, Body); 6] = [
        (true, |active, h| {
            (active.select(h * 2, h), active.select(h, 0))
        }),
        (false, |active, h| {
            (active.select(h * 2, h + 1), active.select(h, 0))
        }),
        (false, |active, h| (active.select(h * 2, h), h)),
        (false, |active, h| {
            (active.select(h + h.sum(0), h), active.select(h, 0))
        }),
        (false, |active, h| {
            (active.select(h.reverse(0), h), active.select(h, 0))
        }),
        (false, |active, h| {
            let largest = active.select(h, 0).max(0);
            (active.select(h + largest, h), active.select(h, 0))
        }),
    ];
    for (index, (is_apart, body)) in bodies.into_iter().enumerate() {
        let whole = ready_to_narrow(&graph(|g| {
            let counts = g.input("counts", DType::I64, ["batch"]);
            let first = g.input("h", DType::F32, ["batch"]);
            g.output(
                "y",
                g.for_loop(counts.max(0), first, |h, trip| body(trip.lt(counts), h)),
            );
        }));
        assert_eq!(loop_count(&narrowed(&whole)) > 1, is_apart, "body {index}");
    }
}

/// Sums each step's product with a matrix, reading the steps in the order that `index` gives.
fn step_products<'g>(g: Builder<'g>, width: usize, index: for<'a> fn(Var<'a>, Var<'a>) -> Var<'a>) {
    let x = g.input("x", DType::F32, axes!["time", 2, 3]);
    let weights = g.parameter("w", random(&mut Rng::with_seed(1), &[3, width]));
    let trips = g.scalar_input("trips", DType::I64);
    let body = |(), trip| {
        let step = x.gather(0, index(trip, x.size(0)));
        ((), step.matmul(weights).max(1))
    };
    g.output("y", g.for_loop(trips, (), body).1);
}

#[test]
fn blocks_of_steps_serve_any_counter() {
    type Index = for<'g> fn(Var<'g>, Var<'g>) -> Var<'g>;
    let indices: [Index; 5] = [
        |trip, _| trip,
        |trip, time| time - 1 - trip,
        |trip, _| -trip - 1,
        |trip, _| trip - 4,
        |trip, _| trip / 2 * 2,
    ];
    for index in indices {
        let whole = ready_to_narrow(&graph(|g| step_products(g, 4, index)));
        for block_elements in [1, 24, 1000] {
            let blocked = passes::multiply_steps_in_blocks(&whole, block_elements).unwrap();
            assert!(blocked.to_string().contains("Slice"), "{blocked}");
            let blocked = Arc::new(blocked);
            for trips in [0_i64, 5, 11] {
                let x = random(&mut Rng::with_seed(0), &[11, 2, 3]);
                let inputs = [x, Tensor::scalar(trips)];
                assert_close(
                    &evaluate(&blocked, &inputs),
                    &evaluate(&whole, &inputs),
                    trips,
                );
            }
        }
        let model = Model::build(|g| step_products(g, 4, index)).unwrap();
        let x = random(&mut Rng::with_seed(0), &[5, 2, 3]);
        let inputs = named([("x", x), ("trips", Tensor::scalar(12))]);
        check_refused(&model, &inputs, &["out of range"]);
    }
}

#[test]
fn the_products_of_a_long_sequence_take_bounded_memory() {
    let model = Model::build(|g| step_products(g, 1 << 16, |trip, _| trip)).unwrap();
    let [short, long] = [80, 240].map(|time| {
        let x = random(&mut Rng::with_seed(0), &[time, 2, 3]);
        let inputs = named([("x", x), ("trips", Tensor::scalar(time as i64))]);
        cost(&model, &gpu(), &inputs).peak_bytes
    });
    assert!(long < short + short / 4, "{short} {long}");
}

#[test]
fn writing_a_row_on_each_trip_never_copies_the_buffer() {
    let body = block(
        "i:int64[] go:bool[] old",
        "more = Identity(go)
        at = Unsqueeze(i,both)
        row = GatherND(old,at)
        negated = Neg(row)
        new = ScatterND(old,at,negated)",
        "more new",
        &[],
    );
    let nodes = "first = Abs(x)\ny = Loop(n,yes,first) body=@0";
    let graph = block("x:float32[time,512] n:int64[]", nodes, "y", &[body]);
    let constants = [("yes", Tensor::scalar(true)), ("both", ints(&[0, 1]))];
    let model = load(&file(17, graph, &constants)).unwrap();
    let x = random(&mut Rng::with_seed(0), &[512, 512]);
    let inputs = |trips: i64| named([("x", x.clone()), ("n", Tensor::scalar(trips))]);
    check_devices(&model, &inputs(3));
    // A copy would be a second buffer.
    let bytes = cost(&model, &Device::cpu(), &inputs(50)).peak_bytes;
    let without_trips = cost(&model, &Device::cpu(), &inputs(0)).peak_bytes;
    assert!(bytes < without_trips + 512 * 512, "{bytes} {without_trips}");
}

#[test]
fn joining_a_list_takes_linear_memory() {
    let mut body = block(
        "i:int64[] c:bool[] old",
        "more = Identity(c)
        step = Gather(x,i)
        new = SequenceInsert(old,step)",
        "more new",
        &[],
    );
    body.input[2].ty = None;
    let nodes = "first = SequenceConstruct(start)
        rows = Loop(n,yes,first) body=@0
        y = ConcatFromSequence(rows) axis=0";
    let inputs = "x:float32[time,1,2] start:float32[3,2] n:int64[]";
    let constants = [("yes", Tensor::scalar(true))];
    let model = load(&file(17, block(inputs, nodes, "y", &[body]), &constants)).unwrap();
    let inputs = |time: usize| {
        let mut rng = Rng::with_seed(0);
        named([
            ("x", random(&mut rng, &[time, 1, 2])),
            ("start", random(&mut rng, &[3, 2])),
            ("n", Tensor::scalar(time as i64)),
        ])
    };
    let given = inputs(300);
    let joined = [given["start"].to_vec::<f32>(), given["x"].to_vec()].concat();
    assert_eq!(check_devices(&model, &given)["y"].to_vec::<f32>(), joined);
    let [short, long] = [300, 3000].map(|time| cost(&model, &Device::cpu(), &inputs(time)));
    assert!(
        long.peak_bytes <= 12 * short.peak_bytes,
        "{short:?} {long:?}"
    );
}
