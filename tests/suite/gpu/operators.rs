//! The other kernels, at the edges of their types and sizes.

use fastrand::Rng;
use unspool::{Batching, DType, Device, Model, Session, Tensor, Var, axes};
use unspool_gpu_rnn::Kernel;
use unspool_ir::internal::DeviceInternals;
use unspool_ir::{Draft, Op, Reduction};

use super::check_variants;
use crate::support::{
    Tolerance, assert_close, check_devices, check_devices_within, check_refused, floats, gpu, ints,
    named, programs, random, run, scaled,
};

const SPECIAL: [f32; 17] = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    -2.5,
    3.0,
    -3.0,
    1e-5,
    47.0,
    -90.0,
    200.0,
    65_520.0,
    -1e10,
    f32::INFINITY,
    f32::NEG_INFINITY,
    f32::NAN,
];

#[test]
fn special_floats_give_what_ieee_arithmetic_gives() {
    let model = Model::build(|g| {
        let x = g.input("x", DType::F32, ["n"]);
        let unary = [
            Var::abs,
            Var::sign,
            Var::relu,
            Var::sqrt,
            Var::exp,
            Var::log,
            Var::erf,
            Var::floor,
            Var::ceil,
            Var::round,
        ];
        g.output(
            "unary",
            unary
                .into_iter()
                .chain([Var::sigmoid, Var::tanh, Var::softplus, Var::is_nan])
                .map(|f| f(x))
                .collect::<Vec<_>>(),
        );
        g.output(
            "angles",
            [Var::sin, Var::cos].map(|f| f(x.abs().lt(1000).select(x, f64::INFINITY))),
        );
        g.output(
            "casts",
            [DType::F16, DType::I64, DType::Bool].map(|dtype| x.cast(dtype)),
        );
        let y = x.unsqueeze(1);
        g.output(
            "binary",
            [
                x + y,
                x * y,
                x / y,
                x % y,
                x.modulo(y),
                x.pow(y.clip(-3, 3)),
                x.minimum(y),
                x.maximum(y),
            ],
        );
        g.output("comparisons", [x.equal(y), x.lt(y), x.le(y), !x.lt(y)]);
        g.output(
            "lanes",
            (
                x.max(0),
                x.min(0),
                x.argmax(0),
                x.argmin(0),
                x.top_k(0, 17),
                x.lt(0).select(x, f64::NEG_INFINITY).softmax(0),
            ),
        );
    });
    check_devices_within(
        Tolerance::EACH_ELEMENT,
        &model.unwrap(),
        &named([("x", floats(&SPECIAL))]),
    );
}

#[test]
fn functions_are_right_to_their_own_size_near_zero() {
    let model = Model::build(|g| {
        let x = g.input("x", DType::F32, ["n"]);
        g.output(
            "y",
            [Var::erf, Var::tanh, Var::sin, Var::sigmoid, Var::softplus].map(|f| f(x)),
        );
    });
    let sizes = (-200..20).map(|power| 1.25_f32.powi(power));
    let inputs = named([("x", sizes.flat_map(|size| [size, -size]).collect())]);
    check_devices_within(Tolerance::EACH_ELEMENT, &model.unwrap(), &inputs);
}

#[test]
fn integers_keep_all_64_bits() {
    let model = Model::build(|g| {
        let x = g.input("x", DType::I64, ["n"]);
        let y = x.unsqueeze(1);
        let divisor = y.equal(0).select(7, y);
        g.output(
            "binary",
            [
                x + y,
                x - y,
                x * y,
                x / divisor,
                x % divisor,
                x.modulo(divisor),
                x.pow(y),
                x.minimum(y),
                x.maximum(y),
                x.lt(y),
                x.le(y),
            ],
        );
        g.output(
            "unary",
            [
                -x,
                x.abs(),
                x.sign(),
                x.relu(),
                x.cast(DType::F32),
                x.sum(0),
                x.product(0),
                x.cumsum(0),
                x.argmax(0),
                y.matmul(x.unsqueeze(0)),
            ],
        );
        g.output(
            "narrow",
            [DType::U8, DType::I8, DType::I16, DType::I32]
                .map(|dtype| (x.cast(dtype) * 3, x.cast(dtype).sum(0))),
        );
    });
    let x = ints(&[
        0,
        1,
        -1,
        2,
        -3,
        63,
        1 << 31,
        -(1 << 32),
        (1 << 40) + 12_345,
        -987_654_321_987_654,
        i64::MAX,
        i64::MIN,
    ]);
    let outputs = check_devices(&model.unwrap(), &named([("x", x.clone())]));
    assert_eq!(
        outputs["binary.2"].to_vec::<i64>()[3 * x.len() + 8],
        (1 << 41) + 24_690
    );
}

#[test]
fn functions_of_an_axis_are_right_for_any_team_of_threads() {
    let model = Model::build(|g| {
        let x = g.input("x", DType::F32, ["rows", "columns"]);
        for axis in 0..2 {
            let k = x.size(axis).minimum(5);
            let results = vec![
                x.mean(axis),
                x.max(axis),
                x.argmin(axis),
                x.cumsum(axis),
                x.softmax(axis),
                x.log_softmax(axis),
            ];
            g.output(
                &axis.to_string(),
                (
                    results,
                    x.top_k(axis, k),
                    x.move_axis(axis, 1).normalize(1e-5),
                ),
            );
        }
    });
    let (model, mut rng) = (model.unwrap(), Rng::with_seed(0));
    for shape in [[1, 1], [3, 700], [301, 9]] {
        check_variants(
            &model,
            &named([("x", random(&mut rng, &shape))]),
            format_args!("{shape:?}"),
        );
    }
}

#[test]
fn small_probabilities_are_right_to_their_own_size() {
    let model =
        Model::build(|g| g.output("y", g.input("x", DType::F32, ["n"]).softmax(0))).unwrap();
    let mut rng = Rng::with_seed(0);
    for (count, spread) in [(400_000, 0.01), (700, 30.0)] {
        let inputs = named([("x", scaled(&mut rng, &[count], spread))]);
        let outputs = check_devices_within(Tolerance::EACH_ELEMENT, &model, &inputs);
        let total: f64 = outputs["y"].to_vec::<f64>().iter().sum();
        assert!((total - 1.0).abs() < 1e-5, "{total}");
    }
}

#[test]
fn long_axes_survive_a_cap_on_loops() {
    let model = Model::build(|g| {
        let x = g.input("x", DType::F32, ["n"]);
        let matrix = x.reshape([4, -1]);
        let indices = g.range(x.size(0)) % 3;
        let counts = Draft::of(x).apply(
            Op::Scatter(0, Some(Reduction::Sum)),
            &[g.zeros(DType::I64, [3]), indices, indices],
        );
        g.output(
            "y",
            (
                x.sum(0),
                x.argmax(0),
                x.softmax(0),
                x.matmul(x),
                matrix.matmul(matrix.transpose(0, 1)),
                counts,
            ),
        );
        g.output("sorted", x.slice(0, 0, 3000).top_k(0, 3000));
    });
    check_devices(
        &model.unwrap(),
        &named([("x", scaled(&mut Rng::with_seed(0), &[400_000], 0.01))]),
    );
}

#[test]
fn tables_larger_than_a_binding_are_gathered_and_scattered() {
    let model = Model::build(|g| {
        let (table, indices) = (
            g.input("table", DType::F32, [500, 9]),
            g.input("indices", DType::I64, axes!["n", 9]),
        );
        let picked = table.gather_along(0, indices);
        g.output(
            "y",
            (
                table.gather(0, indices),
                picked,
                table.scatter(0, indices, picked + 1),
                g.concat(1, &[table, table.reverse(0)]),
                g.range(indices.size(0) * 40),
            ),
        );
    });
    let mut rng = Rng::with_seed(0);
    let indices = Tensor::new([150, 9], (0..1350).map(|_| rng.i64(-500..500)).collect()).unwrap();
    check_variants(
        &model.unwrap(),
        &named([("table", random(&mut rng, &[500, 9])), ("indices", indices)]),
        "tables",
    );
}

#[test]
fn a_fault_in_a_kernel_names_its_line_and_value_and_spoils_no_later_call() {
    let model = Model::build(|g| {
        let (x, at) = (
            g.input("x", DType::I64, ["n"]),
            g.input("at", DType::I64, ["m"]),
        );
        g.output("y", 12 / x.gather(0, at));
    });
    let model = model.unwrap();
    let inputs = |at| named([("x", ints(&[4, 0])), ("at", ints(&[0, at]))]);
    check_refused(
        &model,
        &inputs(1 << 40),
        &["Gather", "operators.rs", "1099511627776", "size of 2"],
    );
    check_refused(&model, &inputs(-1), &["Div", "division by zero"]);
    let mut session = Session::new(&model, &gpu()).unwrap();
    assert!(session.run(inputs(-3)).is_err());
    assert_eq!(session.run(inputs(-2)).unwrap()["y"], ints(&[3, 3]));
}

#[test]
fn random_programs_agree_with_the_reference_alone_and_batched() {
    for seed in 0..30 {
        let model = Model::build(|g| programs::build(g, seed, true)).unwrap();
        let mut rng = Rng::with_seed(seed);
        let examples = [0; 3].map(|least| programs::inputs(&mut rng, least));
        let batched = model
            .batch(Batching::new().ragged("time").ragged("other"))
            .unwrap();
        let results = Session::new(&batched, &gpu())
            .unwrap()
            .run_examples(examples.clone(), &[])
            .unwrap();
        examples.iter().zip(results).for_each(|(inputs, got)| {
            assert_close(
                &got,
                &check_devices(&model, inputs),
                format_args!("seed {seed}"),
            )
        });
    }
}

#[test]
fn a_sort_is_stable_among_ties_and_nans_at_any_length() {
    let model = Model::build(|g| {
        let x = g.input("x", DType::F32, ["rows", "columns"]);
        let k = g.scalar_input("k", DType::I64);
        let odd = x
            .gt(0.9)
            .select(f32::NAN, x.lt(-0.9).select(f32::INFINITY, (x * 20).round()));
        let smallest = Op::Lanes(1, unspool_ir::Lanes::TopK { largest: false });
        g.output("largest", odd.transpose(0, 1).top_k(0, k));
        g.output(
            "smallest",
            Draft::of(x).apply_many(smallest, &[odd.reverse(1), k]),
        );
        g.output("integers", (x * 1e12).cast(DType::I64).top_k(1, k));
    });
    let model = model.unwrap();
    for (rows, columns, k) in [(1, 512, 512), (3, 513, 513), (7, 777, 300), (300, 65, 64)] {
        let x = random(&mut Rng::with_seed(0), &[rows, columns]);
        let inputs = named([("x", x), ("k", Tensor::scalar(k))]);
        check_variants(&model, &inputs, format_args!("{k} of {columns}"));
        // A device of its own has compiled only what this call has used.
        let device = Device::gpu().unwrap();
        run(&model, &device, &inputs).unwrap();
        let is_merge = |kernel: &Kernel| matches!(kernel, Kernel::Merge { .. });
        assert!(
            device.compiled_kernels().iter().any(is_merge),
            "{k} of {columns}"
        );
    }
}
