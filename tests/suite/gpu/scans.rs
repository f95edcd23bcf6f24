//! Each form of compiled recurrence equals the reference's plain loop, and takes few dispatches.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use fastrand::Rng;
use unspool::{
    Batching, Builder, Canceller, DType, Device, ErrorKind, Model, NamedTensors, Session,
    SessionOptions, Tensor, Var, axes, for_bindings,
};
use unspool_gpu_rnn::{GpuOptions, Kernel};
use unspool_ir::internal::DeviceInternals;
use unspool_shaders::Sweep;

use super::slices::check_is_cut;
use super::{small_bindings, tuned, variants};
use crate::support::{assert_close, check_devices, devices, gpu, ints, named, random, run, scaled};

const FEATURES: usize = 5;

/// Makes a cell's weights and states.
pub struct Parts<'g>(Builder<'g>, Rng);

impl<'g> Parts<'g> {
    fn random(&mut self, shape: &[usize]) -> Var<'g> {
        self.0.tensor(scaled(&mut self.1, shape, 0.4))
    }

    /// A sequence with rows of this shape.
    fn rows(&mut self, x: Var<'g>, shape: &[usize]) -> Var<'g> {
        let flat = x.matmul(self.random(&[FEATURES, shape.iter().product()]));
        let sizes = shape.iter().map(|&size| self.0.constant(size as i64));
        flat.reshape([x.size(0)].into_iter().chain(sizes))
    }
}

/// From a sequence and a number of units to a last state and what is collected.
pub type Cell = for<'g> fn(&mut Parts<'g>, Var<'g>, usize) -> (Var<'g>, Var<'g>);

fn min_gru<'g>(p: &mut Parts<'g>, x: Var<'g>, units: usize) -> (Var<'g>, Var<'g>) {
    let steps = (p.rows(x, &[units]).sigmoid(), p.rows(x, &[units]));
    p.0.scan(steps, p.random(&[units]), |h, (gate, candidate)| {
        let h = h + gate * (candidate - h);
        (h, h)
    })
}

fn selective_scan<'g>(p: &mut Parts<'g>, x: Var<'g>, units: usize) -> (Var<'g>, Var<'g>) {
    let rates = -p.random(&[units, 4]).exp();
    let [signal, interval, write, read] = [units, units, 4, 4].map(|size| p.rows(x, &[size]));
    let steps = (signal, interval.softplus(), write, read);
    p.0.scan(
        steps,
        p.random(&[units, 4]),
        |h, (signal, interval, write, read)| {
            let h = (interval.unsqueeze(1) * rates).exp() * h + signal.unsqueeze(1) * write;
            (h, h.matmul(read))
        },
    )
}

/// The delta rule with mLSTM's normaliser, which has no axis for the values. It reads more sequences
/// than a kernel has buffers.
fn matrix_heads<'g>(p: &mut Parts<'g>, x: Var<'g>, units: usize) -> (Var<'g>, Var<'g>) {
    let [q, k, v, rate, decay] = [3, 3, units, 1, 1].map(|size| p.rows(x, &[2, 1, size]));
    let start = (p.random(&[2, 3, units]), p.random(&[2, 3, 1]));
    let ((_, last), y) = p.0.scan(
        ((q, k, v), (rate, decay)),
        start,
        |(s, n), ((q, k, v), (rate, decay))| {
            let s = s * decay.sigmoid();
            let s = s + k.transpose(1, 2) * (rate.sigmoid() * (v - k.matmul(s)));
            let n = n * decay.sigmoid() + k.transpose(1, 2);
            (
                (s, n),
                (q.matmul(s) / q.matmul(n).abs().maximum(1.0)).flatten(0, 2),
            )
        },
    );
    (last, y)
}

/// Two states that trade places, a window that shifts, flags, and a value that is held.
fn shifts<'g>(p: &mut Parts<'g>, x: Var<'g>, units: usize) -> (Var<'g>, Var<'g>) {
    let g = p.0;
    let rows = p.rows(x, &[units]);
    let held = rows.sum(0).tanh();
    let start = (
        p.random(&[units]),
        p.random(&[units]),
        p.random(&[units, 3]),
    );
    let ((a, ..), y) = g.scan(rows, start, |(a, b, window), row| {
        let window = g.concat(1, &[window.slice(1, 1, 3), (row + a).tanh().unsqueeze(1)]);
        let is_chosen = row.lt(0.0) & !held.lt(0.0);
        (
            (b, a, window),
            is_chosen.select(window.max(1), window.reverse(1).gather(1, 0) + held),
        )
    });
    (a, y)
}

pub fn lstm<'g>(p: &mut Parts<'g>, x: Var<'g>, units: usize) -> (Var<'g>, Var<'g>) {
    let (weights, bias) = (p.random(&[4 * units, units]) * 0.3, p.random(&[4 * units]));
    let start = (p.random(&[units]), p.random(&[units]));
    let ((_, c), y) = p.0.scan(p.rows(x, &[4 * units]), start, |(h, c), row| {
        let [i, f, n, o] = (row + (h.matmul(weights.transpose(0, 1)) + bias)).chunks(0);
        let c = f.sigmoid() * c + i.sigmoid() * n.tanh();
        let h = o.sigmoid() * c.tanh();
        ((h, c), h)
    });
    (c, y)
}

/// A GRU with a matrix for each gate and head.
fn headed_gru<'g>(p: &mut Parts<'g>, x: Var<'g>, units: usize) -> (Var<'g>, Var<'g>) {
    let weights = [(); 3].map(|()| p.random(&[2, units, units]));
    p.0.scan(
        p.rows(x, &[3, 2, 1, units]),
        p.random(&[2, 1, units]),
        |h, row| {
            let [z, r, n] = weights.map(|weights| h.matmul(weights));
            let candidate = (row.gather(0, 2) + (r + row.gather(0, 1)).sigmoid() * n).tanh();
            let h = candidate + (z + row.gather(0, 0)).sigmoid() * (h - candidate);
            (h, h)
        },
    )
}

fn normalised_lstm<'g>(p: &mut Parts<'g>, x: Var<'g>, units: usize) -> (Var<'g>, Var<'g>) {
    let (weights, bias) = (p.random(&[units, 4 * units]), p.random(&[4 * units]));
    let gains = p.random(&[4 * units]);
    let start = (p.random(&[units]), p.random(&[units]));
    let ((_, c), y) = p.0.scan(p.rows(x, &[4 * units]), start, |(h, c), row| {
        let [i, f, n, o] = (row + (h.matmul(weights) + bias).normalize(1e-5) * gains).chunks(0);
        let c = f.sigmoid() * c + i.sigmoid() * n.tanh();
        let h = o.sigmoid() * c.normalize(1e-5).tanh();
        ((h, c), h)
    });
    (c, y)
}

/// The first GRU: work before the first product, which reads the row too, and a second product.
fn two_products<'g>(p: &mut Parts<'g>, x: Var<'g>, units: usize) -> (Var<'g>, Var<'g>) {
    let g = p.0;
    let (first, second) = (
        p.random(&[units + FEATURES, 2 * units]),
        p.random(&[units, units]),
    );
    g.scan(x, p.random(&[units]), |h, x| {
        let [z, r] = g.concat(0, &[x, h]).matmul(first).sigmoid().chunks(0);
        let h = h + z * (second.matmul(r * h).tanh() - h);
        (h, h.log_softmax(0))
    })
}

/// Rows of a state that mix in every way, with a stack of weights that each take several.
fn mixing<'g>(p: &mut Parts<'g>, x: Var<'g>, units: usize) -> (Var<'g>, Var<'g>) {
    let weights = p.random(&[2, units, units]);
    p.0.scan(
        p.rows(x, &[3, units]),
        p.random(&[2, 3, units]),
        |h, row| {
            let scores = h.matmul(h.transpose(1, 2)).softmax(1);
            let h = (scores.matmul(h.matmul(weights)).reverse(2) * 0.3 + row).tanh();
            (h, h.flatten(0, 2).softmax(0) - h.min(2).sum(1).mean(0))
        },
    )
}

/// Each cell, with its dispatches for a step when its weights are left to the tiled product.
pub const CELLS: [(&str, Cell, u64); 9] = [
    ("minGRU", min_gru, 0),
    ("selective scan", selective_scan, 0),
    ("matrix heads", matrix_heads, 0),
    ("shifts", shifts, 0),
    ("LSTM", lstm, 1),
    ("GRU with heads", headed_gru, 1),
    ("normalised LSTM", normalised_lstm, 2),
    ("two products", two_products, 4),
    ("mixing", mixing, 2),
];

pub fn model(cell: Cell, units: usize) -> Model {
    let build = |g: Builder| {
        let x = g.input("x", DType::F32, axes!["time", FEATURES]);
        let (last, y) = cell(&mut Parts(g, Rng::with_seed(0)), x, units);
        g.output("last", last);
        g.output("y", y);
    };
    Model::build(build).unwrap()
}

fn batched(one: &Model) -> Model {
    one.batch(Batching::new().ragged("time")).unwrap()
}

pub fn sequence(length: usize) -> NamedTensors {
    let rng = &mut Rng::with_seed(length as u64);
    named([("x", random(rng, &[length, FEATURES]))])
}

/// Runs sequences of these lengths together on each device, and each alone on the reference.
fn check_ragged(what: &str, one: &Model, lengths: &[usize], devices: &[(String, Device)]) {
    let examples = Vec::from_iter(lengths.iter().map(|&length| sequence(length)));
    let alone = |example| run(one, &Device::reference(), example).unwrap();
    let expected = Vec::from_iter(examples.iter().map(alone));
    let sequences = Vec::from_iter(examples.iter().map(|it| it["x"].clone()));
    let batched = batched(one);
    for (name, device) in devices {
        let results = Session::new(&batched, device)
            .unwrap()
            .run_sequences(&sequences);
        let results = results.unwrap_or_else(|error| panic!("{what}, {name}: {error}"));
        assert_eq!(results.len(), lengths.len());
        for (at, (got, expected)) in results.iter().zip(&expected).enumerate() {
            assert_close(got, expected, format_args!("{what}, {name}, sequence {at}"));
        }
    }
}

/// With small bindings the longest is cut in time, and the others into groups.
const LENGTHS: [usize; 4] = [3, 0, 130, 1];

#[test]
fn every_form_equals_the_plain_loop() {
    let names = [
        "never persistent",
        "persistent at any batch",
        "small bindings",
    ];
    let mut devices = variants().to_vec();
    devices.retain(|(own, _)| own == "hardware" || names.iter().any(|name| own.ends_with(name)));
    for (what, cell, _) in CELLS {
        check_ragged(what, &model(cell, 9), &LENGTHS, &devices);
    }
}

#[test]
fn cells_end_every_kind_of_tile() {
    let lengths = [2, 0, 5, 1, 2, 3, 2, 2, 2];
    for cell in [lstm, normalised_lstm] {
        check_ragged("a cell", &model(cell, 9), &lengths, variants());
    }
}

#[test]
fn wide_cells_equal_the_plain_loop() {
    let devices = [
        ("default".into(), gpu()),
        ("hardware".into(), tuned(&gpu(), "hardware")),
    ];
    let cells: [(&str, Cell, usize); 4] = [
        ("whole workgroups", matrix_heads, 64),
        ("too wide to persist", lstm, 194),
        ("long lanes", normalised_lstm, 67),
        (
            "more than a workgroup's memory",
            shared_memory_overflows,
            2100,
        ),
    ];
    for (what, cell, units) in cells {
        check_ragged(what, &model(cell, units), &[3, 0, 4], &devices);
    }
}

fn shared_memory_overflows<'g>(p: &mut Parts<'g>, x: Var<'g>, units: usize) -> (Var<'g>, Var<'g>) {
    p.0.scan(p.rows(x, &[units]), p.random(&[units]), |h, row| {
        let h = ((h + row).normalize(1e-5).tanh().normalize(1e-5) * row).normalize(1e-5);
        (h, h)
    })
}

#[test]
fn a_padded_batch_equals_the_plain_loop() {
    let inputs = |time: usize, lengths: &[i64]| {
        let x = random(&mut Rng::with_seed(0), &[lengths.len(), time, FEATURES]);
        named([("x", x), ("time_lengths", ints(lengths))])
    };

    for cell in [min_gru, lstm, normalised_lstm] {
        let model = batched(&model(cell, 9));
        for inputs in [inputs(70, &[3, 70, 0, 17]), inputs(0, &[0]), inputs(3, &[])] {
            let expected = run(&model, &Device::reference(), &inputs).unwrap();
            for device in [&gpu(), small_bindings()] {
                assert_close(&run(&model, device, &inputs).unwrap(), &expected, device);
            }
        }
    }
}

/// The dispatches that 200 more steps take.
fn dispatches(one: &Model, device: &Device) -> u64 {
    let mut session = Session::new(&batched(one), device).unwrap();
    let [short, long] = [10, 210].map(|length| {
        let sequences = [length, 3].map(|length| sequence(length)["x"].clone());
        session.run_sequences(&sequences).unwrap();
        session.counters().dispatches
    });
    long - short
}

#[test]
fn a_step_takes_dispatches_only_for_its_products() {
    let stepping = tuned(&gpu(), "never persistent");
    let persisting = tuned(&gpu(), "persistent at any batch");
    for (what, cell, each) in CELLS {
        let one = model(cell, 9);
        // A long sequence may be cut into chunks, which takes one more.
        assert_eq!(dispatches(&one, &stepping) / 2, 100 * each, "{what}");
        assert!(dispatches(&one, &persisting) <= 1, "{what}");
    }
}

#[test]
fn every_form_is_cut_to_the_budget() {
    for cell in [selective_scan, lstm, normalised_lstm] {
        check_is_cut("a scan", &model(cell, 9), &sequence(150));
    }
}

#[test]
fn a_long_sequence_stays_within_the_cap_on_loops() {
    // With time to spare, only that cap ends a dispatch.
    let slice = Some(std::time::Duration::from_secs(1000));
    let device = Device::open_gpu(GpuOptions {
        slice,
        ..GpuOptions::default()
    });
    let device = tuned(&device.unwrap(), "persistent at any batch");
    let powers: Cell = |p, x, units| {
        p.0.scan(p.rows(x, &[units]), p.random(&[units]), |h, row| {
            let h = (h.tanh().pow(row * 0.0 + 33.0) + row) * 0.5;
            (h, h)
        })
    };
    for (cell, units, length) in [
        (min_gru as Cell, 32, 70_000),
        (powers, 32, 12_000),
        (normalised_lstm, 9, 1500),
    ] {
        let (model, inputs) = (model(cell, units), sequence(length));
        let expected = run(&model, &Device::cpu(), &inputs).unwrap();
        assert_close(&run(&model, &device, &inputs).unwrap(), &expected, length);
    }
}

#[test]
fn chunks_of_an_affine_recurrence_run_at_once_unless_they_amplify() {
    let model = Model::build(|g| {
        let [a, b] = ["a", "b"].map(|name| g.input(name, DType::F32, axes!["time", 4]));
        let start = g.tensor(Tensor::from(vec![0.0_f32, 1.0, 1.0, 1.0]));
        g.output("y", g.scan((a, b), start, |h, (a, b)| (a * h + b, h)));
    });
    let model = model.unwrap();
    const TIME: usize = 1000;
    let rng = &mut Rng::with_seed(0);
    // A chunk's factor overflows, or its two terms cancel, or it is sound up to some step, or always.
    let (mut a, mut b) = (vec![], vec![]);
    for time in 0..TIME {
        a.extend([1e9, 2.0, if time == 500 { 1e3 } else { 0.9 }, 0.99_f32]);
        b.extend([0.0, -1.0, rng.f32(), rng.f32()]);
    }
    let inputs =
        named([("a", a), ("b", b)].map(|(name, it)| (name, Tensor::new([TIME, 4], it).unwrap())));
    let expected = run(&model, &Device::reference(), &inputs).unwrap();
    let device = tuned(&Device::gpu().unwrap(), "hardware");
    let got = run(&model, &device, &inputs).unwrap();
    assert_close(&got, &expected, "chunks");
    let is_chunked = |it: &Kernel| {
        matches!(
            it,
            Kernel::Channels {
                sweep: Sweep::Chunks,
                ..
            }
        )
    };
    assert!(device.compiled_kernels().iter().any(is_chunked));
}

#[test]
fn a_step_that_needs_the_whole_gpu_stays_a_loop() {
    let huge: Cell = |p, x, units| {
        p.0.scan(x, p.random(&[units]), |h, x| {
            (h.softmax(0) + x.sum(0), h.max(0))
        })
    };
    let model = model(huge, 300_000);
    let device = Device::gpu().unwrap();
    let expected = run(&model, &Device::cpu(), &sequence(2)).unwrap();
    assert_close(
        &run(&model, &device, &sequence(2)).unwrap(),
        &expected,
        "a loop",
    );
    let is_team = |it: &Kernel| matches!(it, Kernel::Team { .. });
    assert!(!device.compiled_kernels().iter().any(is_team));
}

#[track_caller]
fn assert_compiled(model: &Model, device: &Device) {
    let verdicts = for_bindings::loops(model, device).unwrap();
    assert!(verdicts[0].ends_with(": compiled"), "{verdicts:?}");
}

/// Cancels a call at its third report, by which time it is within its compiled loop.
#[track_caller]
fn check_is_cancelled(model: &Model, device: &Device, inputs: &NamedTensors) {
    assert_compiled(model, device);
    let canceller = Arc::new(OnceLock::<Canceller>::new());
    let options = SessionOptions::new().report_progress({
        let canceller = canceller.clone();
        let reports = AtomicUsize::new(0);
        move |_| {
            if reports.fetch_add(1, Ordering::Relaxed) == 2 {
                canceller.wait().cancel();
            }
        }
    });
    let mut session = Session::with_options(model, device, &options).unwrap();
    canceller.set(session.canceller()).unwrap();
    let error = session.run(inputs.iter()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Cancelled, "{device}");
}

#[test]
fn a_long_sequence_that_takes_no_memory_can_be_cancelled() {
    let repeated: Cell = |p, x, units| {
        let rows = x.sum(1).expand([2_000_000]);
        p.0.scan(rows, p.random(&[units]), |h, row| ((h + row).tanh(), row))
    };
    for device in devices() {
        check_is_cancelled(&model(repeated, 100_000), &device, &sequence(1));
    }
}

#[test]
fn one_long_step_can_be_cancelled() {
    let squaring: Cell = |p, x, units| {
        let start = p.random(&[units, units]);
        p.0.scan(x.sum(1), start, |h, row| {
            ((0..200).fold(h + row, |h, _| h.matmul(h)), row)
        })
    };
    check_is_cancelled(&model(squaring, 512), &Device::cpu(), &sequence(1));
}

#[test]
fn a_gate_that_all_units_share_is_not_copied_for_each() {
    let scalar_gate: Cell = |p, x, units| {
        let weights = p.random(&[units, 1]) * 0.01;
        p.0.scan(p.rows(x, &[units]), p.random(&[units]), |h, row| {
            let h = h + h.matmul(weights).sigmoid() * (row - h);
            (h, h)
        })
    };
    // A matrix of so many units is more than a tensor can hold.
    let model = model(scalar_gate, 33_000);
    assert_compiled(&model, &gpu());
    check_devices(&model, &sequence(3));
}

#[test]
fn a_step_may_join_an_empty_constant() {
    let joining: Cell = |p, x, units| {
        let parts = [p.random(&[0]), p.random(&[1])];
        p.0.scan(p.rows(x, &[units]), p.random(&[units]), |h, row| {
            (h + row, p.0.concat(0, &[parts[0], h, parts[1]]))
        })
    };
    let model = model(joining, 3);
    assert_compiled(&model, &Device::cpu());
    check_devices(&model, &sequence(3));
}
