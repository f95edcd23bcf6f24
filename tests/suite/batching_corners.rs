//! Batching where some example, or every one, has nothing to do: untaken sides, loops of no trips,
//! empty examples, and padding beside NaN.

use unspool::{Batching, Builder, DType, Model, NamedTensors, Session, Tensor, Var, axes};
use unspool_ir::{Draft, Lanes, Op};

use crate::support::{
    assert_refused, check_devices, check_everywhere, check_refused, devices, floats, ints, named,
};

/// The batched model of `x: [time]` and an integer `n`.
fn batched(dtype: DType, build: for<'g> fn(Builder<'g>, Var<'g>, Var<'g>) -> Var<'g>) -> Model {
    let one = Model::build(|g| {
        let x = g.input("x", dtype, ["time"]);
        g.output("y", build(g, x, g.scalar_input("n", DType::I64)));
    });
    one.unwrap().batch(Batching::new().ragged("time")).unwrap()
}

/// Two examples, whose padded data is `x`.
fn pair(x: Tensor, lengths: [i64; 2], n: [i64; 2]) -> NamedTensors {
    named([
        ("x", x.reshape([2, x.len() / 2]).unwrap()),
        ("time_lengths", ints(&lengths)),
        ("n", ints(&n)),
    ])
}

fn numbers(outputs: &NamedTensors, name: &str) -> Vec<f32> {
    outputs[name].to_vec()
}

#[test]
fn a_loop_on_a_side_that_no_example_takes_changes_nothing() {
    let model = batched(DType::F32, |g, x, n| {
        let row = x.sum(0).unsqueeze(0);
        let scanned = || {
            g.scan(row, g.constant(5.0_f32), |sum, v| (sum + v, sum + v))
                .1
        };
        g.if_else(n.gt(0), scanned, || -row).sum(0)
    });
    for (n, expected) in [
        ([0, 0], [-3.0, -3.0]),
        ([0, 1], [-3.0, 8.0]),
        ([1, 1], [8.0; 2]),
    ] {
        let inputs = pair(floats(&[1.0, 2.0, 3.0, 4.0]), [2, 1], n);
        assert_eq!(check_everywhere(&model, &inputs)["y"], floats(&expected));
    }
}

#[test]
fn sizes_that_do_not_fit_fault_only_on_a_side_that_is_taken() {
    type Side = for<'g> fn(Var<'g>) -> Var<'g>;
    let sides: [Side; 6] = [
        |cache| cache.gather(0, -1),
        |cache| cache.argmax(0).cast(DType::F32),
        |cache| cache.top_k(0, 1).0.sum(0),
        |cache| cache.reshape([2]).sum(0),
        |cache| (cache + cache.builder().tensor(floats(&[1.0, 2.0]))).sum(0),
        |cache| cache.scalar_like(1).expand([cache.size(0) - 1]).sum(0),
    ];
    let each = Batching::new();
    for side in sides {
        for batching in [each.clone(), each.clone().shared("cache")] {
            let one = Model::build(|g| {
                let cache = g.input("cache", DType::F32, ["past"]);
                let x = g.scalar_input("x", DType::F32);
                g.output("y", g.if_else(x.gt(0), || side(cache), || x));
            });
            let model = one.unwrap().batch(batching).unwrap();
            let rank = model.inputs()[0].axes.as_ref().unwrap().len();
            let cache = Tensor::zeros(DType::F32, &[2, 0][2 - rank..]).unwrap();
            let inputs = |x: &[f32]| named([("cache", cache.clone()), ("x", floats(x))]);
            let outputs = check_everywhere(&model, &inputs(&[-1.0, -2.0]));
            assert_eq!(outputs["y"], floats(&[-1.0, -2.0]));
            check_refused(&model, &inputs(&[-1.0, 2.0]), &["batching_corners.rs"]);
        }
    }
}

#[test]
fn a_placeholder_may_be_read_by_a_side_that_no_example_takes() {
    let one = Model::build(|g| {
        let x = g.input("x", DType::F32, [3]);
        let is_set = g.scalar_input("is_set", DType::Bool);
        let maybe = g.if_else(is_set, || x * 2, || g.uninitialized(DType::F32, 1));
        g.output("y", g.if_else(is_set & x.sum(0).gt(0), || maybe + x, || x));
    });
    let model = one
        .unwrap()
        .batch(Batching::new().shared("is_set"))
        .unwrap();
    let x = Tensor::new([1, 3], vec![1.0_f32, 2.0, 3.0]).unwrap();
    let inputs = named([("x", x.clone()), ("is_set", Tensor::scalar(false))]);
    assert_eq!(check_everywhere(&model, &inputs)["y"], x);
}

/// Appends each step as a row, and starts afresh at the first step, or at each that is negative.
fn rows_since_restart(is_placeholder: bool, restarts: bool) -> Model {
    let model = Model::build(|g| {
        let x = g.input("x", DType::F32, ["time"]);
        let unset = match is_placeholder {
            true => g.uninitialized(DType::F32, 2),
            false => g.zeros(DType::F32, [0, 0]),
        };
        let (rows, ()) = g.for_loop(x.size(0), unset, |rows, trip| {
            let step = x.gather(0, trip);
            let row = step.expand([1, 2]);
            let is_first = if restarts { step.lt(0) } else { trip.equal(0) };
            let appended = || g.concat(0, &[rows, row]);
            (g.if_else(is_first, || row, appended), ())
        });
        g.output("y", rows.sum(0).sum(0));
    });
    model.unwrap()
}

#[test]
fn a_carried_value_may_fit_a_side_only_after_the_first_trip() {
    let examples = [floats(&[-1.0, 2.0, 4.0]), floats(&[-8.0, -16.0])];
    let x = Tensor::new([2, 3], vec![-1.0_f32, 2.0, 4.0, -8.0, -16.0, 32.0]).unwrap();
    for (restarts, even, ragged) in [(false, 16.0, -48.0), (true, 32.0, -32.0)] {
        for is_placeholder in [false, true] {
            let one = rows_since_restart(is_placeholder, restarts);
            let model = one.batch(Batching::new()).unwrap();
            let outputs = check_everywhere(&model, &named([("x", x.clone())]));
            assert_eq!(numbers(&outputs, "y"), [10.0, even]);

            let model = one.batch(Batching::new().ragged("time")).unwrap();
            let inputs = named([("x", x.clone()), ("time_lengths", ints(&[3, 2]))]);
            let outputs = check_everywhere(&model, &inputs);
            assert_eq!(numbers(&outputs, "y"), [10.0, ragged]);
            for device in devices() {
                let mut session = Session::new(&model, &device).unwrap();
                let each = session.run_sequences(&examples).unwrap();
                let sums = each.iter().flat_map(|outputs| numbers(outputs, "y"));
                assert_eq!(Vec::from_iter(sums), [10.0, ragged]);
            }
        }
    }
}

#[test]
fn an_example_that_makes_no_trips_has_the_sizes_of_its_first() {
    let model = batched(DType::F32, |g, x, n| {
        let rows = g.for_loop(n, (), |(), _| ((), x.slice(0, 1, i64::MAX))).1;
        rows.sum(0)
    });
    let x = floats(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0]);
    for (n, last) in [([0, 2], [12.0, 14.0, 0.0]), ([0, 0], [0.0; 3])] {
        let outputs = check_everywhere(&model, &pair(x.clone(), [4, 3], n));
        assert_eq!(numbers(&outputs, "y"), [[0.0; 3], last].concat());
        assert_eq!(numbers(&outputs, "y_shape"), [3.0, 2.0]);
    }
}

#[test]
fn a_loop_whose_first_trip_would_be_invalid_keeps_the_sizes_that_it_can() {
    let model = batched(DType::F32, |g, x, _| {
        let row = |(), _| ((), x.argmax(0).expand([x.size(0) + 2]));
        g.for_loop(x.size(0), (), row).1.sum(0)
    });
    let outputs = check_everywhere(&model, &pair(floats(&[]), [0, 0], [0, 0]));
    assert_eq!(outputs["y"], Tensor::zeros(DType::I64, [2, 2]).unwrap());
}

#[test]
fn the_smallest_elements_are_numbers_then_infinity_then_nan_and_never_padding() {
    let model = batched(DType::F32, |g, x, _| {
        let smallest = Op::Lanes(0, Lanes::TopK { largest: false });
        let best = Draft::of(x).apply_many(smallest, &[x, g.constant(3_i64)]);
        g.stack(0, &[best[1], best[0].is_nan().cast(DType::I64)])
    });
    let (nan, infinity) = (f32::NAN, f32::INFINITY);
    let x = floats(&[nan, infinity, 1.0, -9.0, nan, 2.0, nan, nan]);
    assert_eq!(
        check_everywhere(&model, &pair(x, [3, 4], [0, 0]))["y"].to_vec::<i64>(),
        [2, 1, 0, 0, 0, 1, 1, 0, 2, 0, 1, 1]
    );
}

#[test]
fn an_empty_example_divides_nothing_and_looks_at_no_index() {
    let x = ints(&[7, 7, 6, 9]);
    let divides = batched(DType::I64, |_, x, n| x / n);
    let outputs = check_everywhere(&divides, &pair(x.clone(), [0, 2], [0, 3]));
    assert_eq!(outputs["y"].to_vec::<i64>(), [0, 0, 2, 3]);
    check_refused(&divides, &pair(x.clone(), [1, 2], [0, 3]), &["zero"]);

    let picks = batched(DType::I64, |g, x, n| g.stack(1, &[x, -x]).gather(1, n));
    let outputs = check_everywhere(&picks, &pair(x.clone(), [0, 2], [5, 1]));
    assert_eq!(outputs["y"].to_vec::<i64>(), [0, 0, -6, -9]);
    check_refused(&picks, &pair(x.clone(), [1, 2], [5, 1]), &["range"]);

    let from_nothing = batched(DType::I64, |g, x, _| g.zeros(DType::I64, [0]).gather(0, x));
    let outputs = check_everywhere(&from_nothing, &pair(x.clone(), [0, 0], [0, 0]));
    assert!(outputs["y"].is_empty());
    check_refused(&from_nothing, &pair(x, [0, 1], [0, 0]), &["range"]);
}

#[test]
fn an_exported_check_holds_though_its_result_is_empty() {
    let model = batched(DType::F32, |_, x, n| {
        x.reshape([n]).slice(0, 0, 0).unsqueeze(0)
    });
    let empty = Model::build(|g| {
        let x = g.input("x", DType::F32, ["time"]);
        g.output("y", Draft::of(x).check(x, x.size(0).gt(0), "it is empty"));
    });
    let cases = [
        (model, pair(floats(&[]), [0, 0], [0, 1]), "as many elements"),
        (empty.unwrap(), named([("x", floats(&[]))]), "it is empty"),
    ];
    for (model, inputs, complaint) in cases {
        let bytes = model.to_onnx(&Default::default()).unwrap().to_bytes();
        let imported = Model::from_onnx(bytes.unwrap()).unwrap();
        check_refused(&model, &inputs, &[complaint]);
        check_refused(&imported, &inputs, &[complaint]);
    }
}

#[test]
fn narrow_integers_are_padded_in_a_way_that_onnx_runtime_loads() {
    for dtype in [DType::U8, DType::I8, DType::I16] {
        let inputs = pair(ints(&[1, 2, 3, 4]).cast(dtype), [2, 1], [0, 0]);
        let outputs = check_everywhere(&batched(dtype, |_, x, _| x), &inputs);
        assert_eq!(numbers(&outputs, "y"), [1.0, 2.0, 3.0, 0.0]);
    }
}

#[test]
fn a_size_is_fixed_before_batching() {
    let one = Model::build(|g| {
        let x = g.input("x", DType::F32, axes!["channels", "time"]);
        g.output("y", g.if_else(x.size(0).equal(1), || -x, || x.unsqueeze(0)));
    });
    let one = one.unwrap();
    let ragged = Batching::new().ragged("time");
    assert_refused(one.batch(ragged.clone().dim("chanels", 1)), &["'chanels'"]);
    let fixed = ragged.dim("channels", 1).dim("batch", 1).dim("time", 3);
    let model = one.batch(fixed).unwrap();
    assert_eq!(model.inputs()[0].to_string(), "x: float32[1, 1, 3]");
    let x = Tensor::new([1, 1, 3], vec![1.0_f32, 2.0, 3.0]).unwrap();
    let outputs = check_devices(&model, &named([("x", x), ("time_lengths", ints(&[2]))]));
    assert_eq!(numbers(&outputs, "y"), [-1.0, -2.0]);
}
