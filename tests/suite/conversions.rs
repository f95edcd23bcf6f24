//! Inputs of another element type than the model's.

use unspool::nn::{Recurrent, RecurrentState};
use unspool::{Batching, DType, Device, Model, Session, Tensor, axes, f16};

use crate::support::{assert_refused, check_refused, floats, named, path, recurrent, run};

fn identity(dtype: DType) -> Model {
    Model::build(|g| g.output("y", g.input("x", dtype, ["n"]))).unwrap()
}

#[test]
fn a_value_that_would_change_is_refused() {
    let cases: [(Tensor, _, _); 11] = [
        ([1.0, 1e300].into(), DType::F32, "1e300"),
        ([-1e39].into(), DType::F32, "-1e39"),
        ([65_520.0_f32].into(), DType::F16, "65520"),
        ([16_777_217].into(), DType::F32, "16777217"),
        ([2049].into(), DType::F16, "2049"),
        ([70_000].into(), DType::F16, "70000"),
        ([i64::MAX].into(), DType::F64, "9223372036854775807"),
        ([-1].into(), DType::U8, "-1"),
        ([2].into(), DType::Bool, "2"),
        ([1.0].into(), DType::I64, "float64"),
        ([true].into(), DType::I32, "bool"),
    ];
    for (x, dtype, found) in cases {
        let (model, parts) = (identity(dtype), ["'x'", found, &dtype.to_string()]);
        check_refused(&model, &named([("x", x.clone())]), &parts);
        let batched = model.batch(Batching::new()).unwrap();
        let mut session = Session::new(&batched, &Device::cpu()).unwrap();
        assert_refused(session.run_sequences(&[x]), &parts);
    }
}

#[test]
fn rounding_a_float_and_exact_conversions_are_accepted() {
    let cases: [(Tensor, Tensor); 7] = [
        (
            [0.1, 1e-300, f64::NEG_INFINITY].into(),
            [0.1, 0.0, f32::NEG_INFINITY].into(),
        ),
        ([65_519.0_f32].into(), [f16::MAX].into()),
        (
            [1_i64 << 40, i64::MIN].into(),
            [2.0_f32.powi(40), -2.0_f32.powi(63)].into(),
        ),
        ([255_i64].into(), [255_u8].into()),
        ([true, false].into(), [1.0_f32, 0.0].into()),
        ([1, 0].into(), [true, false].into()),
        (Vec::<f64>::new().into(), Vec::<i64>::new().into()),
    ];
    for (x, expected) in cases {
        let outputs = run(
            &identity(expected.dtype()),
            &Device::cpu(),
            &named([("x", x)]),
        );
        assert_eq!(outputs.unwrap()["y"], expected);
    }
    let outputs = run(
        &identity(DType::F32),
        &Device::cpu(),
        &named([("x", [f64::NAN].into())]),
    );
    assert!(outputs.unwrap()["y"].to_vec::<f32>()[0].is_nan());
}

#[test]
fn booleans_and_floats_are_not_lengths() {
    let model = Model::load(path("tests/data/lstm.safetensors")).unwrap();
    let x = floats(&[0.5; 8]).reshape([1, 2, 4]).unwrap();
    let inputs = named([("input", x), ("lengths", [true, false].into())]);
    check_refused(&model, &inputs, &["'lengths'", "int64", "bool"]);

    let layer = Recurrent::load(&recurrent::weights(1, 4, 2, &["_l0"])).unwrap();
    for dtype in [DType::Bool, DType::F32] {
        let model = Model::build(|g| {
            let x = g.input("x", DType::F32, axes!["time", "batch", 4]);
            let lengths = Some(g.input("n", dtype, ["batch"]));
            g.output(
                "y",
                layer
                    .forward_with(x, lengths, RecurrentState::default())
                    .output,
            );
        });
        assert_refused(model, &["lengths", &dtype.to_string()]);
    }
}
