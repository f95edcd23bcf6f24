//! Random numbers: their distributions, and what they may and may not depend on.

use std::collections::HashSet;

use unspool::{
    Batching, DType, Device, ExportOptions, Model, NamedTensors, OnnxRuntime, Session,
    SessionOptions, Tensor,
};

use crate::operators::Case;
use crate::support::onnx::{block, load};
use crate::support::{Tolerance, check_refused, devices, floats, named};

const DRAWS: usize = 40_000;

fn session(model: &Model, device: &Device, seed: u64) -> Session {
    Session::with_options(model, device, &SessionOptions::new().seed(seed)).unwrap()
}

pub fn every_kind(count: usize) -> Case {
    let constants = [
        ("ratio", Tensor::scalar(0.25_f32)),
        ("training", Tensor::scalar(true)),
        (
            "logits",
            Tensor::new([1, 4], vec![0.0, f32::NEG_INFINITY, 3_f32.ln(), 6_f32.ln()]).unwrap(),
        ),
    ];
    let nodes = format!(
        "y_uniform = RandomUniformLike(x) low=-1.0 high=3.0
         y_other = RandomUniform() shape=[{count}]
         y_normal = RandomNormalLike(x) mean=2.0 scale=3.0
         y_standard = RandomNormal() shape=[1,{count},1] seed=4.0
         y_hit = Bernoulli(x)
         y_dropped,y_kept = Dropout(x,ratio,training)
         y_class = Multinomial(logits) sample_size={count}"
    );
    Case::new(17, "x:float32[n]", &nodes, &constants)
}

/// Fails unless the share of `values` up to each point is its probability, to within `deviations`.
#[track_caller]
fn assert_distribution(values: &Tensor, deviations: f64, points: &[(f64, f64)]) {
    let values = values.to_vec::<f64>();
    assert_eq!(values.len(), DRAWS);
    for &(point, probability) in points {
        let share = values.iter().filter(|&&value| value <= point).count() as f64 / DRAWS as f64;
        let deviation = (probability * (1.0 - probability) / DRAWS as f64).sqrt();
        assert!(
            (share - probability).abs() <= deviations * deviation,
            "{share} are up to {point}, not {probability}"
        );
    }
}

fn assert_distributions(drawn: &NamedTensors, deviations: f64) {
    let check =
        |name: &str, points: &[(f64, f64)]| assert_distribution(&drawn[name], deviations, points);
    check(
        "y_uniform",
        &[
            (-1.000_01, 0.0),
            (-0.96, 0.01),
            (0.0, 0.25),
            (1.0, 0.5),
            (2.6, 0.9),
            (3.0, 1.0),
        ],
    );
    check(
        "y_other",
        &[(-1e-9, 0.0), (0.3, 0.3), (0.999, 0.999), (1.0, 1.0)],
    );
    let normal = [
        (-3.0, 0.001_350),
        (-2.0, 0.022_750),
        (-0.5, 0.308_538),
        (0.0, 0.5),
        (1.0, 0.841_345),
        (2.5, 0.993_790),
    ];
    check("y_standard", &normal);
    check(
        "y_normal",
        &normal.map(|(point, probability)| (2.0 + 3.0 * point, probability)),
    );
    check("y_hit", &[(-0.5, 0.0), (0.0, 0.7), (0.9, 0.7), (1.0, 1.0)]);
    check("y_dropped", &[(0.0, 0.25), (0.399, 0.25), (0.401, 1.0)]);
    check(
        "y_class",
        &[(-1.0, 0.0), (0.0, 0.1), (2.0, 0.4), (3.0, 1.0)],
    );
    assert!(!drawn["y_class"].to_vec::<i64>().contains(&1));
    assert_eq!(drawn["y_dropped"].cast(DType::Bool), drawn["y_kept"]);

    // If two numbers are independent and uniform, their sum is up to 1/2 one time in eight.
    let other = drawn["y_other"].to_vec::<f64>();
    let uniform = drawn["y_uniform"].to_vec::<f64>();
    let with_next = (0..DRAWS).map(|at| other[at] + other[(at + 1) % DRAWS]);
    let with_other_node = (0..DRAWS).map(|at| other[at] + (uniform[at] + 1.0) / 4.0);
    for sums in [with_next.collect(), with_other_node.collect()] {
        assert_distribution(&sums, 2.0 * deviations, &[(0.5, 0.125), (1.5, 0.875)]);
    }
}

#[test]
fn each_operator_has_its_distribution_and_the_devices_agree() {
    let model = load(&every_kind(DRAWS).file).unwrap();
    let inputs = named([("x", floats(&[0.3; DRAWS]))]);
    let expected = session(&model, &Device::reference(), 7)
        .run(inputs.iter())
        .unwrap();
    assert_distributions(&expected, 4.0);
    for device in devices() {
        let drawn = session(&model, &device, 7).run(inputs.iter()).unwrap();
        assert_eq!(drawn["y_other"], expected["y_other"]);
        Tolerance::DEFAULT.assert(&drawn, &expected, device);
    }
}

#[test]
fn an_export_is_standard_onnx_and_still_random() {
    let export = load(&every_kind(DRAWS).file)
        .unwrap()
        .to_onnx(&ExportOptions::new())
        .unwrap();
    let inputs = named([("x", floats(&[0.3; DRAWS]))]);
    let again = Model::from_onnx(export.to_bytes().unwrap()).unwrap();
    assert_eq!(again.inputs().len(), 1);
    assert_distributions(
        &session(&again, &Device::cpu(), 1)
            .run(inputs.iter())
            .unwrap(),
        4.0,
    );
    let mut runtime = OnnxRuntime::new(&export).unwrap();
    let [first, second] = [(); 2].map(|()| runtime.run(inputs.iter()).unwrap());
    // Its seed is the clock's, so the bounds are those that it passes all but once in 10^9 times.
    assert_distributions(&first, 8.0);
    assert_ne!(first["y_other"], second["y_other"]);
}

/// Draws a number for each element, and two more on each trip of a loop over the rows.
fn walk() -> Model {
    let body = block("row", "step = RandomUniformLike(row)", "step", &[]);
    let nodes =
        "t = Transpose(x)\ny0 = RandomUniformLike(t)\ny1 = Scan(x) body=@0 num_scan_inputs=1";
    load(&Case::with_blocks(17, "x:float32[n,2]", nodes, &[], &[body]).file).unwrap()
}

#[track_caller]
fn assert_all_differ<'a>(results: impl IntoIterator<Item = &'a NamedTensors>) {
    let tensors = results.into_iter().flat_map(NamedTensors::iter);
    let numbers: Vec<_> = tensors
        .flat_map(|(_, tensor)| tensor.to_vec::<f32>())
        .map(f32::to_bits)
        .collect();
    assert!(numbers.len() > 10);
    assert_eq!(HashSet::<&u32>::from_iter(&numbers).len(), numbers.len());
}

#[test]
fn an_examples_draws_do_not_depend_on_how_it_is_batched() {
    let model = walk();
    let examples = [3, 5, 3, 0, 1].map(|length| Tensor::zeros(DType::F32, [length, 2]).unwrap());
    let alone = |seed| {
        let mut session = session(&model, &Device::cpu(), seed);
        Vec::from_iter(examples.iter().map(|x| session.run([("x", x)]).unwrap()))
    };
    let expected = alone(3);
    assert_eq!(alone(3), expected);
    assert_all_differ(expected.iter().chain(&alone(4)));
    let batched = model.batch(Batching::new().ragged("n")).unwrap();
    for device in devices() {
        for size in [2, 5] {
            let mut session = session(&batched, &device, 3);
            let one = [
                ("x", examples[0].reshape([1, 3, 2]).unwrap()),
                ("n_lengths", [3_i64].into()),
            ];
            session.warm_up(one).unwrap();
            let results = examples
                .chunks(size)
                .flat_map(|batch| session.run_sequences(batch).unwrap());
            assert_eq!(Vec::from_iter(results), expected);
        }
    }
}

#[test]
fn calls_trips_and_nested_batches_draw_their_own_numbers() {
    let inner = walk();
    let twice = inner
        .batch(Batching::new())
        .unwrap()
        .batch(Batching::new())
        .unwrap();
    let called = Model::build(|g| {
        let x = g.input("x", DType::F32, [2, 2]);
        let draw = || inner.call(g, [("x", x)])["y1"];
        g.output("first", draw());
        g.output("second", draw());
        g.output("trips", g.for_loop(3, x, |x, _| (x, draw())).1);
    })
    .unwrap();
    for (model, shape) in [(twice, &[2, 3, 2, 2][..]), (called, &[2, 2])] {
        let mut session = session(&model, &Device::cpu(), 0);
        let x = Tensor::zeros(DType::F32, shape).unwrap();
        assert_all_differ(&[(); 2].map(|()| session.run([("x", &x)]).unwrap()));
    }
}

#[test]
fn dropout_follows_a_flag_that_only_the_run_knows() {
    let case = Case::new(
        17,
        "x:float32[n] ratio:float32[] training:bool[]",
        "y = Dropout(x,ratio,training)",
        &[],
    );
    let model = load(&case.file).unwrap();
    let inputs = |ratio: f32, training: bool| {
        named([
            ("x", floats(&[1.0; 64])),
            ("ratio", Tensor::scalar(ratio)),
            ("training", Tensor::scalar(training)),
        ])
    };
    for device in devices() {
        let mut session = session(&model, &device, 0);
        assert_eq!(
            session.run(inputs(0.5, false)).unwrap()["y"],
            floats(&[1.0; 64])
        );
        let dropped = session.run(inputs(0.5, true)).unwrap()["y"].to_vec::<i64>();
        assert_eq!(HashSet::from_iter(dropped), HashSet::from([0, 2]));
    }
    check_refused(&model, &inputs(1.0, true), &["Dropout node 'y'", "ratio"]);
}
