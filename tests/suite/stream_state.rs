//! Streams find their own state: chunked equals whole for models that look back in any way.

use fastrand::Rng;
use unspool::nn::{Conv1d, Pool, Recurrent};
use unspool::{
    DType, Device, ExportOptions, Model, NamedTensors, StreamOptions, Streams, Tensor, Var,
    Weights, axes,
};

use crate::support::onnx::{block, file, load};
use crate::support::{
    assert_close, assert_refused, floats, gpu, ints, named, random, recurrent, run,
};

const WIDTH: usize = 3;

fn convolution(rng: &mut Rng, taps: usize) -> Conv1d {
    let weight = random(rng, &[WIDTH, WIDTH, taps]);
    let bias = random(rng, &[WIDTH]);
    Conv1d::load(&Weights::from_iter([("weight", weight), ("bias", bias)])).unwrap()
}

fn over_time<'g>(x: Var<'g>, layer: impl FnOnce(Var<'g>) -> Var<'g>) -> Var<'g> {
    layer(x.transpose(0, 1)).transpose(0, 1)
}

/// A random layer from `[time, WIDTH]` to `[some time, WIDTH]` that never looks ahead. It shortens
/// its input by at most 4 steps, and then to no less than a half.
fn layer<'g>(rng: &mut Rng, x: Var<'g>) -> Var<'g> {
    let g = x.builder();
    let taps = rng.usize(1..4);
    let reach = rng.usize(1..4);
    let front = g.tensor(random(rng, &[reach, WIDTH]));
    let conv = convolution(rng, taps);
    let positions = || g.range(x.size(0)).cast(DType::F32).unsqueeze(1);
    match rng.usize(..16) {
        0 => {
            let padded = x.pad(0, (taps - 1) * reach, 0, 0.5);
            x + over_time(padded, |x| conv.dilation([reach]).forward(x))
        }
        // Padded at both ends, and then cut at one.
        1 => over_time(x, |x| conv.padding([taps - 1]).forward(x)).slice(0, 0, x.size(0)),
        2 => over_time(x, |x| conv.padding([taps + 1]).forward(x)).slice(0, 0, -(taps as i64) - 1),
        3 => over_time(x, |x| conv.forward(x)),
        4 => over_time(x.pad(0, reach - 1, 0, 0.0), |x| conv.stride([2]).forward(x)),
        5 => over_time(x, |x| Pool::max([taps]).stride([1 + reach % 2]).forward(x)),
        6 => x - g.concat(0, &[front, x.slice(0, 0, -(reach as i64))]),
        7 => x * g.concat(0, &[front, x]).slice(0, 0, -(reach as i64)),
        8 => x.slice(0, reach, i64::MAX) - x.slice(0, 0, -(reach as i64)),
        9 => g
            .concat(0, &[front, x])
            .slice_by(0, taps - 1, i64::MAX, 1 + reach % 2),
        10 => {
            let gru = Recurrent::load(&recurrent::weights(3, WIDTH, WIDTH, &["_l0"])).unwrap();
            x + gru.forward(x).output
        }
        11 => {
            let step = |h: Var<'g>, (gate, x): (Var<'g>, Var<'g>)| (h * gate + x, h.sin());
            x + g.scan((x.sigmoid(), x), front.sum(0), step).1
        }
        12 => {
            let trip = |h: Var<'g>, trip: Var<'g>| {
                let h = (h + x.gather(0, trip)).tanh();
                (h, h + trip.cast(DType::F32).cos())
            };
            g.for_loop(x.size(0), front.sum(0), trip).1
        }
        13 => x.cumsum(0) / (positions() + 1),
        // It looks ahead, but only at steps that are then cut off.
        14 => {
            let centred = convolution(rng, 3).padding([1]);
            let once = x + over_time(x, |x| centred.forward(x));
            (x * over_time(once, |x| centred.forward(x))).slice(0, 0, -2)
        }
        _ => {
            let pooled = |x| {
                Pool::average([taps])
                    .stride([1])
                    .padding([taps - 1])
                    .forward(x)
            };
            over_time(x, pooled).slice(0, 0, x.size(0)) + positions().sin()
        }
    }
}

/// Cuts a sequence for each of `count` streams at random, and checks `y` against the whole runs.
#[track_caller]
fn check_chunks(model: &Model, device: &Device, rng: &mut Rng, count: usize, what: &str) {
    const STEPS: usize = 44;
    let mut streams = Streams::new(model, device, &StreamOptions::new())
        .unwrap_or_else(|error| panic!("{what}: {error}\n{model}"));
    let mut handles = Vec::from_iter((0..count).map(|_| streams.open().unwrap()));
    let mut given = vec![Vec::<f32>::new(); count];
    let mut received = given.clone();
    while given.iter().any(|own| own.len() < STEPS * WIDTH) {
        let sizes = Vec::from_iter((0..count).map(|_| [0, 1, 1, 2, 3, 7, 16][rng.usize(..7)]));
        let chunks = Vec::from_iter(sizes.iter().map(|&size| random(rng, &[size, WIDTH])));
        let calls = handles.iter().zip(&chunks);
        let results = streams.advance(calls.map(|(&it, x)| (it, [("x", x)])), &["y"]);
        let results = results.unwrap_or_else(|error| panic!("{what}: {error}\n{model}"));
        for (index, result) in results.iter().enumerate() {
            given[index].extend(chunks[index].to_vec::<f32>());
            received[index].extend(result["y"].to_vec::<f32>());
        }
        // All that a stream remembers is in what it saves.
        let saved = streams.save(handles[0]).unwrap();
        handles[0] = streams.open().unwrap();
        streams.restore(handles[0], &saved).unwrap();
    }
    let rows = |name, all: &[f32]| -> NamedTensors {
        named([(
            name,
            floats(all).reshape([all.len() / WIDTH, WIDTH]).unwrap(),
        )])
    };
    for (given, received) in given.iter().zip(&received) {
        let whole = run(model, &Device::reference(), &rows("x", given)).unwrap();
        assert_close(
            &rows("y", received),
            &whole,
            format_args!("{what}\n{model}"),
        );
    }
}

fn of_steps(build: impl for<'g> FnOnce(Var<'g>) -> Var<'g>) -> Model {
    let model = Model::build(|g| {
        let x = g.input("x", DType::F32, axes!["time", WIDTH]);
        g.output("y", build(x));
    });
    model.unwrap()
}

#[test]
fn random_causal_models_in_random_chunks_equal_the_whole_run() {
    for seed in 0..100 {
        let mut rng = Rng::with_seed(seed);
        let mut model = of_steps(|x| (0..=seed % 3).fold(x, |x, _| layer(&mut rng, x)));
        if seed % 4 == 1 {
            let export = model.to_onnx(&ExportOptions::new()).unwrap();
            model = Model::from_onnx(export.to_bytes().unwrap()).unwrap();
        }
        let device = if seed % 20 == 2 { gpu() } else { Device::cpu() };
        let count = 1 + 2 * (seed as usize / 3 % 2);
        check_chunks(&model, &device, &mut rng, count, &format!("seed {seed}"));
    }
}

#[test]
fn loops_that_append_to_a_list_or_fill_a_buffer_are_streamed() {
    let step = "more = Identity(go)
        step = Gather(x,i)
        sum = Add(h,step)
        next = Tanh(sum)
        row = Unsqueeze(next,first)";
    let forms = [
        (
            "start = SequenceEmpty()",
            "new = SequenceInsert(old,row)",
            "y = ConcatFromSequence(all) axis=0",
        ),
        (
            "start = ConstantOfShape(sizes)",
            "at = Unsqueeze(i,both)\nnew = ScatterND(old,at,row)",
            "y = Identity(all)",
        ),
    ];
    for (start, keep, end) in forms {
        let nodes = format!("{step}\n{keep}");
        let mut body = block("i:int64[] go:bool[] h old", &nodes, "more next new", &[]);
        body.input[3].ty = None;
        let nodes = format!(
            "sizes = Shape(x)\nn = Gather(sizes,zero)\n{start}\nlast,all = Loop(n,yes,h0,start) body=@0\n{end}"
        );
        let constants = [
            ("zero", Tensor::scalar(0_i64)),
            ("yes", Tensor::scalar(true)),
            ("first", ints(&[0])),
            ("both", ints(&[0, 1])),
            ("h0", floats(&[0.5, 0.0, -1.0])),
        ];
        let graph = block("x:float32[time,3]", &nodes, "y", &[body]);
        let model = load(&file(17, graph, &constants)).unwrap();
        check_chunks(&model, &Device::cpu(), &mut Rng::with_seed(0), 2, keep);
    }
}

#[test]
fn what_stands_for_the_steps_before_the_first_raises_no_error() {
    let model = of_steps(|x| {
        let divisors = (x.abs() * 9 + 1).cast(DType::I64).slice(0, 0, -2);
        (100 / divisors).cast(DType::F32)
    });
    check_chunks(&model, &Device::cpu(), &mut Rng::with_seed(0), 2, "");
}

#[test]
fn a_strided_front_end_gives_each_frame_once_its_samples_are_there() {
    let model = of_steps(|x| over_time(x, |x| Pool::max([4]).stride([3]).forward(x)));
    let mut streams = Streams::new(&model, &Device::cpu(), &StreamOptions::new()).unwrap();
    let stream = streams.open().unwrap();
    let frames = [3, 1, 2, 0, 1, 7].map(|steps| {
        let chunk = Tensor::zeros(DType::F32, [steps, WIDTH]).unwrap();
        let results = streams.advance([(stream, [("x", chunk)])], &["y"]);
        results.unwrap()[0]["y"].shape()[0]
    });
    assert_eq!(frames, [0, 1, 0, 0, 1, 2]);
}

#[test]
fn a_model_that_needs_more_than_the_past_is_refused_by_name() {
    fn scan<'g>(x: Var<'g>, read: impl FnOnce(Var<'g>) -> Var<'g>) -> Var<'g> {
        let zeros = x.builder().zeros(DType::F32, [WIDTH]);
        let body = |sum, trip| (sum + read(trip), sum);
        x.builder().for_loop(x.size(0), zeros, body).1
    }
    fn centred(x: Var<'_>) -> Var<'_> {
        let conv = convolution(&mut Rng::with_seed(0), 3).padding([1]);
        over_time(x, |x| conv.forward(x))
    }
    type Build = fn(Var) -> Var;
    let cases: [(Build, _, _); 11] = [
        (
            |x| x.slice_by(0, 0, i64::MAX, 2).size(0),
            "Size at",
            "length",
        ),
        (centred, "Conv at", "looks ahead"),
        (|x| centred(x).cumsum(0), "Conv at", "looks ahead"),
        (
            |x| x + x.slice(0, 1, i64::MAX).pad(0, 0, 1, 0.0),
            "Concat at",
            "looks ahead",
        ),
        (|x| x.slice(0, 0, 5), "Slice at", "time axis"),
        (
            |x| x.builder().concat(0, &[x, x]),
            "Concat at",
            "depends on time",
        ),
        (
            |x| x + x.slice_by(0, 0, i64::MAX, 2),
            "Add at",
            "number of steps",
        ),
        (
            |x| scan(x, |trip| x.gather(0, -1 - trip)),
            "Loop at",
            "its own step",
        ),
        (
            |x| scan(x, |trip| x.gather(0, trip) / x.size(0).cast(DType::F32)),
            "Loop at",
            "its own step",
        ),
        (
            |x| x.builder().for_loop(3, x, |x, _| (x.sin(), ())).0,
            "Loop at",
            "each step",
        ),
        (
            |x| {
                x + x
                    .builder()
                    .scan(x, x.builder().zeros(DType::F32, [WIDTH]), |h, x| {
                        (h + x, ())
                    })
                    .0
            },
            "Add at",
            "whole sequence",
        ),
    ];
    for (build, node, reason) in cases {
        let streams = Streams::new(&of_steps(build), &Device::cpu(), &StreamOptions::new());
        assert_refused(streams, &[node, reason, "stream_state.rs"]);
    }
}
