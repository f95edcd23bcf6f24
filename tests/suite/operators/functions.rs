//! Elementwise functions, reductions, normalisation and indexing.

use fastrand::Rng;
use unspool::{Device, Tensor};

use super::Case;
use crate::support::onnx::load;
use crate::support::{
    Tolerance, assert_refused, check_refused, devices, floats, ints, named, random, run,
};

#[test]
fn elementary_functions_are_right_to_their_own_size_everywhere() {
    type Function = fn(f64) -> f64;
    let functions: [(&str, Function); 11] = [
        ("Tan", f64::tan),
        ("Asin", f64::asin),
        ("Acos", f64::acos),
        ("Atan", f64::atan),
        ("Sinh", f64::sinh),
        ("Cosh", f64::cosh),
        ("Asinh", f64::asinh),
        ("Acosh", f64::acosh),
        ("Atanh", f64::atanh),
        ("Expm1", f64::exp_m1),
        ("Log1p", f64::ln_1p),
    ];
    let sizes = [
        0.0, 1e-30, 1e-9, 1e-4, 0.01, 0.24, 0.26, 0.42, 0.7, 0.9999, 1.0, 1.0001, 1.5, 2.5, 9.0,
        89.0, 1e5, 1e25,
    ];
    let special = [f32::INFINITY, f32::NAN];
    let x: Vec<f32> = sizes
        .iter()
        .chain(&special)
        .flat_map(|&size| [size, -size])
        .collect();
    for (name, function) in functions {
        let model =
            load(&Case::new(29, "x:float32[n]", &format!("y = {name}(x)"), &[]).file).unwrap();
        let expected = named([("y", x.iter().map(|&x| function(x.into()) as f32).collect())]);
        for device in devices() {
            let got = run(&model, &device, &named([("x", floats(&x))])).unwrap();
            Tolerance::EACH_ELEMENT.assert(&got, &expected, format_args!("{name} on {device}"));
        }
        let model =
            load(&Case::new(29, "x:float64[n]", &format!("y = {name}(x)"), &[]).file).unwrap();
        let expected = named([("y", x.iter().map(|&x| function(x.into())).collect())]);
        let got = run(&model, &Device::cpu(), &named([("x", floats(&x))])).unwrap();
        Tolerance {
            relative: 1e-12,
            ..Tolerance::EACH_ELEMENT
        }
        .assert(&got, &expected, name);
    }
}

#[test]
fn activations_and_functions_match_onnx_runtime() {
    let nodes = "
        y0 = Tan(x)
        y1 = Asin(x)
        y2 = Acos(x)
        y3 = Atan(x)
        y4 = Sinh(x)
        y5 = Cosh(x)
        y6 = Asinh(x)
        y7 = Atanh(x)
        y8 = Celu(x) alpha=0.3
        y9 = Selu(x)
        y10 = Mish(x)
        y11 = Shrink(x) lambd=0.3 bias=0.1
        y12 = ThresholdedRelu(x) alpha=0.2
        y13 = Mean(x,y1,y2)
        y14 = Acosh(y5)
        far = Div(x,y12)
        y15 = IsInf(far) detect_positive=0";
    Case::new(22, "x:float32[n,3]", nodes, &[]).check();
}

#[test]
fn reductions_and_norms_ignore_the_padding_of_a_batch() {
    let mut rng = Rng::with_seed(1);
    let constants = [
        ("time", ints(&[2])),
        ("s", random(&mut rng, &[4])),
        ("b", random(&mut rng, &[4])),
    ];
    let nodes = "
        y0 = ReduceL1(x,time)
        y1 = ReduceSumSquare(x) keepdims=0
        size = Abs(x)
        y2 = ReduceLogSum(size,time)
        y3 = LpNormalization(x) p=1
        y4 = LpNormalization(x)
        y5 = GroupNormalization(x,s,b) num_groups=2
        y6 = MeanVarianceNormalization(x) axes=[0,2]
        y7 = Hardmax(x)
        t = Transpose(x) perm=[0,2,1]
        y8 = RMSNormalization(t,s) axis=1";
    Case::new(23, "x:float32[2,4,n]", nodes, &constants).check();
}

#[test]
fn running_products_and_log_sums_keep_zeros_and_infinities() {
    let nodes = "y0 = CumProd(x,axis) reverse=1 exclusive=1\ny1 = LogCumSumExp(x)";
    let case = Case::new(
        29,
        "x:float32[n]",
        nodes,
        &[("axis", Tensor::scalar(0_i64))],
    );
    case.lengths(&[6, 0, 11]).check_against(|inputs| {
        let x = inputs["x"].to_vec::<f64>();
        let products = (0..x.len()).map(|at| x[at + 1..].iter().product::<f64>());
        let sums = (0..x.len()).map(|at| x[..=at].iter().map(|x| x.exp()).sum::<f64>().ln());
        named([("y0", products.collect()), ("y1", sums.collect())])
    });
    let nodes = "y0 = CumProd(p,axis)\ny1 = LogCumSumExp(x)";
    let case = Case::new(
        29,
        "p:float32[4] x:float32[5]",
        nodes,
        &[("axis", Tensor::scalar(0_i64))],
    );
    let [never, always] = [f32::NEG_INFINITY, f32::INFINITY];
    let inputs = named([
        ("p", floats(&[0.0, 1e30, 1e30, 1e30])),
        ("x", floats(&[never, never, -900.0, 900.0, always])),
    ]);
    let expected = named([("y0", floats(&[0.0; 4])), ("y1", inputs["x"].clone())]);
    for device in devices() {
        assert_eq!(
            run(&load(&case.file).unwrap(), &device, &inputs).unwrap(),
            expected
        );
    }
}

#[test]
fn selections_by_data_give_each_example_its_own_size() {
    let nodes = "
        y0 = NonZero(x)
        y1 = Compress(x,keep) axis=0
        y2 = Compress(x,keep)
        y3 = NonZero(keep)";
    Case::new(17, "x:int64[n,2,3] keep:bool[n]", nodes, &[])
        .lengths(&[7, 0, 12, 1])
        .check();
    let nodes = "y0 = Trilu(x,k)\ny1 = Trilu(x) upper=0\ny2 = EyeLike(x) k=-1";
    Case::new(17, "x:float32[n,5] k:int64[]", nodes, &[]).check();
}

#[test]
fn a_cache_is_written_where_each_row_says() {
    let inputs = "x:float32[2,n,3] new:float32[2,2,3] at:int64[2]";
    let nodes = "y0 = TensorScatter(x,new,at)\ny1 = TensorScatter(x,new)";
    Case::new(24, inputs, nodes, &[]).check();
    let circular = Case::new(24, inputs, "y = TensorScatter(x,new,at) mode=circular", &[]);
    circular.lengths(&[2, 3]).check();
    let model = load(
        &Case::new(
            24,
            "x:float32[1,2] at:int64[1]",
            "y = TensorScatter(x,x,at) axis=1",
            &[],
        )
        .file,
    )
    .unwrap();
    let at = |at| {
        named([
            ("x", floats(&[1.0, 2.0]).reshape([1, 2]).unwrap()),
            ("at", ints(&[at])),
        ])
    };
    check_refused(&model, &at(1), &["TensorScatter", "out of range"]);
    check_refused(&model, &at(-1), &["TensorScatter", "negative"]);
}

#[test]
fn axes_may_repeat_a_summed_axis_broadcasts_and_indices_may_be_none() {
    let nodes = "y0 = ReduceSum(x,axes)\ny1 = ReduceMean(x) axes=[0,0] keepdims=0";
    Case::new(17, "x:float32[n,3]", nodes, &[("axes", ints(&[1, -1]))]).check();
    let nodes = "y0 = Einsum(a,b) equation=ij,jk->ik\ny1 = Einsum(b,a) equation=jk,ij->k";
    Case::new(17, "a:float32[2,1] b:float32[n,3]", nodes, &[]).check();
    let none = [
        ("at", Tensor::new([0, 1], Vec::<i64>::new()).unwrap()),
        ("new", Tensor::new([0, 3], Vec::<f32>::new()).unwrap()),
        ("whole", Tensor::new([0], Vec::<i64>::new()).unwrap()),
    ];
    let nodes = "y0 = ScatterND(x,at,new)\nother = Neg(x)\ny1 = ScatterND(other,whole,x)";
    let case = Case::new(17, "x:float32[n,3]", nodes, &none);
    case.check_against(|inputs| named([("y0", inputs["x"].clone()), ("y1", inputs["x"].clone())]));
}

#[test]
fn a_setting_that_is_not_known_is_refused_with_those_that_are() {
    let case = Case::new(
        17,
        "x:float32[1,4,2,2]",
        "y = DepthToSpace(x) blocksize=2 mode=RCD",
        &[],
    );
    assert_refused(
        load(&case.file),
        &["DepthToSpace node 'y'", "DCR, CRD", "'RCD'"],
    );
}
