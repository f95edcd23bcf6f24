//! Integers that wrap and tensors that are empty: on both devices, and in exports.

use unspool::{
    DType, Device, ExportOptions, Model, NamedTensors, OnnxRuntime, StreamOptions, Streams, Tensor,
    Var,
};

use crate::import::check_file;
use crate::support::onnx::{block, file, load};
use crate::support::{check_refused, devices, floats, ints, named, run};

/// Checks for exactly this `y` on both devices, and in exports to the oldest and the usual opset.
#[track_caller]
fn check_exactly(model: &Model, inputs: &NamedTensors, expected: &Tensor) {
    for device in devices() {
        assert_eq!(
            &run(model, &device, inputs).unwrap()["y"],
            expected,
            "{device}\n{model}"
        );
    }
    for opset in [13, 17] {
        let export = model.to_onnx(&ExportOptions::new().opset(opset)).unwrap();
        let outputs = OnnxRuntime::new(&export).and_then(|mut runtime| runtime.run(inputs.iter()));
        let outputs = outputs.unwrap_or_else(|error| panic!("{error}\n{export}"));
        assert_eq!(&outputs["y"], expected, "{export}");
    }
}

fn zeros(shape: &[usize]) -> Tensor {
    Tensor::zeros(DType::F32, shape).unwrap()
}

type Formula = for<'g> fn(Var<'g>) -> Var<'g>;

#[test]
fn scalars_from_data_wrap() {
    let cases: [(Formula, i64, i64); 9] = [
        (|n| n.maximum(0).cast(DType::I32), (1 << 32) + 5, 5),
        (|n| n.maximum(0).cast(DType::I32).lt(0), 1 << 31, 1),
        (|n| (n + 1).gt(n), i64::MAX, 0),
        (|n| (n - 1).le(n), i64::MIN, 0),
        (|n| (n + 1).maximum(n), i64::MAX, i64::MAX),
        (|n| n * 4 / 4, (1 << 62) + 3, 3),
        (|n| (n.maximum(0) + 2) / 2, i64::MAX, (i64::MIN + 1) / 2),
        (|n| (n.maximum(0) * n.maximum(0)).ge(0), 3_037_000_500, 0),
        (
            |n| (n.cast(DType::I32) + 1).gt(n.cast(DType::I32)),
            i32::MAX.into(),
            0,
        ),
    ];
    for (formula, n, expected) in cases {
        let model = Model::build(|g| {
            g.output(
                "y",
                formula(g.scalar_input("n", DType::I64)).cast(DType::I64),
            );
        });
        let inputs = named([("n", Tensor::scalar(n))]);
        check_exactly(&model.unwrap(), &inputs, &Tensor::scalar(expected));
    }
}

#[test]
fn scalars_from_sizes_and_counters_wrap() {
    let cases: [(Formula, i64); 4] = [
        (|n| (n * (1 << 30)).cast(DType::I32), -(1 << 30)),
        (|n| (n * 100).cast(DType::U8), 44),
        (|n| (n * (1_i64 << 62)).lt(0), 1),
        (|n| n * (1_i64 << 62) / (1_i64 << 62), -1),
    ];
    for (formula, expected) in cases {
        let model = Model::build(|g| {
            let size = g.input("x", DType::F32, ["n"]).size(0);
            let of_size = formula(size).cast(DType::I64);
            let (of_counter, ()) = g.for_loop(size + 1, size, |_, trip| {
                (formula(trip).cast(DType::I64), ())
            });
            g.output("y", g.stack(0, &[of_size, of_counter]));
        });
        check_exactly(
            &model.unwrap(),
            &named([("x", zeros(&[3]))]),
            &ints(&[expected; 2]),
        );
    }
}

#[test]
fn dividing_a_scalar_by_itself_can_be_a_division_by_zero() {
    let model = Model::build(|g| {
        let n = g.scalar_input("n", DType::I64);
        let same = n + 0;
        g.output("y", n / same);
    });
    check_refused(
        &model.unwrap(),
        &named([("n", Tensor::scalar(0_i64))]),
        &["zero"],
    );
}

#[test]
fn sizes_keep_their_labels_through_int32() {
    let nodes = "flat = Flatten(x) axis=2
        shape = Shape(flat)
        narrow = Cast(shape) to=6
        wide = Cast(narrow) to=7
        same = Reshape(flat,wide) allowzero=1
        original = Shape(x)
        y = Reshape(same,original) allowzero=1";
    let model = load(&file(17, block("x:float32[a,b,3]", nodes, "y", &[]), &[])).unwrap();
    let export = model.to_onnx(&ExportOptions::new()).unwrap().to_string();
    assert!(
        !export.contains("Cast") && export.contains("y: float[a, b, 3]"),
        "{export}"
    );
}

#[test]
fn a_mean_of_int32_does_not_wrap() {
    let graph = block("x:int32[n]", "y = ReduceMean(x)", "y", &[]);
    let model = load(&file(17, graph, &[])).unwrap();
    let inputs = named([("x", [2_000_000_000, 2_000_000_002].into())]);
    check_exactly(&model, &inputs, &[2_000_000_001].into());
}

#[test]
fn a_range_may_have_a_huge_step() {
    let graph = block(
        "from:int64[] to:int64[] step:int64[]",
        "y = Range(from,to,step)",
        "y",
        &[],
    );
    let model = load(&file(17, graph, &[])).unwrap();
    let cases: [([i64; 3], &[i64]); 5] = [
        ([2, 10, i64::MAX], &[2]),
        ([2, -10, i64::MIN + 1], &[2]),
        ([2, 8, 3], &[2, 5]),
        ([2, 2, 3], &[]),
        ([2, 3, -3], &[]),
    ];
    for (operands, expected) in cases {
        let [from, to, step] = operands.map(Tensor::scalar);
        check_exactly(
            &model,
            &named([("from", from), ("to", to), ("step", step)]),
            &ints(expected),
        );
    }
}

#[test]
fn arithmetic_on_narrow_integers_exports_and_wraps() {
    let cases: [(Formula, &[i64]); 11] = [
        (|x| x * x * x + x - 1, &[1_000_099, 29, 729_089]),
        (|x| x / 7 + x % 7, &[16, 3, 18]),
        (|x| x.modulo(7).pow(3), &[8, 27, 216]),
        (|x| -x.relu().abs() * x.sign(), &[-100, -3, -90]),
        (
            |x| x.gt(50).select(x.minimum(95), x.maximum(4)),
            &[95, 4, 90],
        ),
        (|x| x.cumsum(0), &[100, 103, 193]),
        (|x| x.sum(0).unsqueeze(0), &[193]),
        (|x| x.product(0).unsqueeze(0), &[27_000]),
        (
            |x| (x.max(0) - x.min(0) + x.argmin(0).cast(x.dtype())).unsqueeze(0),
            &[98],
        ),
        (|x| x.top_k(0, 2).0, &[100, 90]),
        (|x| x.matmul(x).unsqueeze(0), &[18_109]),
    ];
    for dtype in [DType::U8, DType::I8, DType::I16] {
        let model = Model::build(|g| {
            let x = g.input("x", dtype, [3]);
            g.output("y", g.concat(0, &cases.map(|(formula, _)| formula(x))));
        });
        let expected = ints(&cases.map(|(_, exact)| exact).concat()).cast(dtype);
        check_exactly(
            &model.unwrap(),
            &named([("x", ints(&[100, 3, 90]).cast(dtype))]),
            &expected,
        );
    }
}

#[test]
fn a_computed_size_of_zero_copies_the_operands() {
    let graph = block(
        "x:float32[a,b] like:float32[c,d]",
        "sizes = Shape(like)\ny = Reshape(x,sizes)",
        "y",
        &[],
    );
    let model = load(&file(17, graph, &[])).unwrap();
    let cases = [
        ([2, 0], [0, 0], [2, 0]),
        ([2, 3], [0, 3], [2, 3]),
        ([2, 3], [3, 2], [3, 2]),
    ];
    for (x, like, y) in cases {
        check_exactly(
            &model,
            &named([("x", zeros(&x)), ("like", zeros(&like))]),
            &zeros(&y),
        );
    }

    let nodes = "last = Shape(x) start=2
        sizes = Concat(rest,last) axis=0
        y = Reshape(x,sizes)";
    let merged = file(
        17,
        block("x:float32[2,3,n]", nodes, "y", &[]),
        &[("rest", ints(&[-1]))],
    );
    for n in [0, 4] {
        check_file(&merged, &named([("x", zeros(&[2, 3, n]))]));
    }

    let nodes = "sizes = Max(given,zero)\ny = Reshape(x,sizes)";
    let clamped = file(
        17,
        block("x:float32[a,b] given:int64[2]", nodes, "y", &[]),
        &[("zero", ints(&[0]))],
    );
    check_file(
        &clamped,
        &named([("x", zeros(&[2, 3])), ("given", ints(&[-4, 3]))]),
    );
}

#[test]
fn a_size_of_zero_stays_zero_on_its_way_to_a_layer() {
    check_size_of_zero("MatMul(steps,w)");
    check_size_of_zero("Einsum(steps,w) equation=bti,io->bto");
}

fn check_size_of_zero(layer: &str) {
    let nodes = &format!(
        "time = Shape(x) end=1
        sizes = Concat(one,time,rest) axis=0
        steps = Reshape(x,sizes)
        y = {layer}"
    );
    let constants = [
        ("one", ints(&[1])),
        ("rest", ints(&[-1])),
        ("w", zeros(&[3, 2])),
    ];
    let model = load(&file(
        17,
        block("x:float32[time,3]", nodes, "y", &[]),
        &constants,
    ))
    .unwrap();
    assert_eq!(model.outputs()[0].to_string(), "y: float32[1, time, 2]");
    for device in devices() {
        let outputs = run(&model, &device, &named([("x", zeros(&[0, 3]))])).unwrap();
        assert_eq!(outputs["y"], zeros(&[1, 0, 2]));
    }
}

#[test]
fn a_stream_follows_time_through_a_reshape_that_could_copy() {
    let nodes = "states = RNN(x,w,w) hidden_size=3
        time = Shape(x) end=1
        sizes = Concat(one,time,rest) axis=0
        y = Reshape(states,sizes)";
    let constants = [
        ("one", ints(&[1])),
        ("rest", ints(&[-1])),
        ("w", zeros(&[1, 3, 3])),
    ];
    let model = load(&file(
        17,
        block("x:float32[time,1,3]", nodes, "y", &[]),
        &constants,
    ))
    .unwrap();
    let mut streams = Streams::new(&model, &Device::cpu(), &StreamOptions::new()).unwrap();
    let stream = streams.open().unwrap();
    for time in [2, 0] {
        let outputs = streams.advance([(stream, [("x", zeros(&[time, 1, 3]))])], &["y"]);
        assert_eq!(outputs.unwrap()[0]["y"], zeros(&[1, time, 3]));
    }
}

#[test]
fn an_exported_reshape_may_have_sizes_of_zero() {
    let model = Model::build(|g| {
        let x = g.input("x", DType::F32, ["a", "b", "c"]);
        g.output("y", x.reshape([x.size(2), x.size(0), x.size(1)]));
    });
    let model = model.unwrap();
    for [a, b, c] in [[2, 3, 4], [0, 3, 4], [2, 0, 0], [2, 3, 0], [0, 0, 0]] {
        check_exactly(
            &model,
            &named([("x", zeros(&[a, b, c]))]),
            &zeros(&[c, a, b]),
        );
    }
}

#[test]
fn a_loop_of_no_trips_exports_with_the_shape_of_its_rows() {
    type Row = for<'g> fn(Var<'g>, Var<'g>) -> Var<'g>;
    let rows: [(Row, usize); 5] = [
        (|x, _| x, 5),
        (|x, _| x.builder().concat(0, &[x, x]), 10),
        (|x, _| x.slice_by(0, 2, i64::MAX, 2), 2),
        (|x, state| state + x, 5),
        (|_, state| state, 1),
    ];
    for (row, size) in rows {
        let model = Model::build(|g| {
            let x = g.input("x", DType::F32, ["n"]);
            let initial = g.input("initial", DType::F32, ["m"]);
            let trips = g.scalar_input("trips", DType::I64);
            let (_, rows) = g.for_loop(trips, initial, |state, _| (state + x, row(x, state)));
            g.output("y", rows);
        });
        let model = model.unwrap();
        for trips in [0, 1] {
            let inputs = named([
                ("x", zeros(&[5])),
                ("initial", floats(&[0.0])),
                ("trips", Tensor::scalar(trips as i64)),
            ]);
            check_exactly(&model, &inputs, &zeros(&[trips, size]));
        }
    }
}

/// It runs itself again, in a process with half a gigabyte.
#[cfg(target_os = "linux")]
#[test]
fn a_copy_too_large_for_memory_does_not_abort() {
    const IS_LIMITED: &str = "UNSPOOL_TEST_IS_LIMITED";
    if std::env::var_os(IS_LIMITED).is_none() {
        let name = "corners::a_copy_too_large_for_memory_does_not_abort";
        let done = std::process::Command::new("sh")
            .args(["-c", "ulimit -d 500000; exec \"$0\" --exact \"$1\""])
            .arg(std::env::current_exe().unwrap())
            .arg(name)
            .envs([(IS_LIMITED, "1"), ("RUST_BACKTRACE", "0")])
            .output()
            .unwrap();
        let report = String::from_utf8_lossy(&done.stdout);
        assert!(report.contains("1 passed"), "{done:?}");
        return;
    }
    let flags = Tensor::zeros(DType::Bool, [100_000_000]).unwrap();
    let copies: [fn(&Tensor); 2] = [|x| drop(x.cast(DType::F64)), |x| drop(x.to_vec::<f64>())];
    for copy in copies {
        let attempt = std::panic::AssertUnwindSafe(|| copy(&flags));
        let panic = std::panic::catch_unwind(attempt).unwrap_err();
        assert!(
            panic
                .downcast_ref::<String>()
                .unwrap()
                .contains("out of memory")
        );
    }
    // The oracle multiplies in float64, which takes twice the operand's 200 MB.
    let wide = Tensor::zeros(DType::F32, [1, 50_000_000]).unwrap();
    let product = unspool_ir::Op::MatMul {
        transpose_a: false,
        transpose_b: true,
    };
    let result = unspool_oracle::evaluate(&product, &[&wide, &wide]);
    crate::support::assert_refused(result, &["out of memory"]);
}
