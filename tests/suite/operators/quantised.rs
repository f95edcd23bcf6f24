//! What ONNX Runtime's `quantize_dynamic` and `quantize_static` write.

use fastrand::Rng;
use unspool::{Batching, DType, Device, ExportOptions, NamedTensors, Session, Tensor};

use super::{Case, integers};
use crate::support::onnx::load;
use crate::support::{
    assert_close, check_everywhere, check_export, devices, floats, gpu, named, random, run,
};

/// Of seven bits, so that ONNX Runtime's products do not saturate on processors without VNNI.
fn weights(rng: &mut Rng, shape: &[usize]) -> Tensor {
    integers(rng, shape, -64..64).cast(DType::I8)
}

pub fn bytes(rng: &mut Rng, dtype: DType, shape: &[usize]) -> Tensor {
    integers(rng, shape, 0..256).cast(dtype)
}

pub fn scales(rng: &mut Rng, shape: &[usize]) -> Tensor {
    let values = (0..shape.iter().product()).map(|_| (1.0 + rng.f32()) / 1500.0);
    Tensor::new(shape, values.collect()).unwrap()
}

pub fn dynamic() -> Case {
    let mut rng = Rng::with_seed(1);
    let constants = [
        ("m", weights(&mut rng, &[6, 3])),
        ("m_zero", Tensor::from([3_i8, 0, -2])),
        ("m_scale", floats(&[0.01, 0.02, 0.005])),
        ("bias", random(&mut rng, &[3])),
        ("w", integers(&mut rng, &[4, 2, 3], 0..256).cast(DType::U8)),
        ("w_zero", Tensor::scalar(120_u8)),
    ];
    let nodes = "
        y0,y1,y2 = DynamicQuantizeLinear(x)
        sums = MatMulInteger(y0,m,y2,m_zero)
        y3 = Cast(sums) to=1
        y4 = MatMulInteger(y0,m)
        y5 = com.microsoft.DynamicQuantizeMatMul(x,m,m_scale,m_zero,bias)
        y6 = com.microsoft.MatMulIntegerToFloat(y0,m,y1,m_scale,y2,m_zero)
        q,scale,zero = DynamicQuantizeLinear(image)
        y7 = ConvInteger(q,w,zero,w_zero) pads=[1,2] strides=[2]";
    Case::new(17, "x:float32[n,6] image:float32[1,2,n]", nodes, &constants)
}

#[test]
fn a_dynamic_scale_is_each_examples_own() {
    dynamic().check();
}

#[test]
fn integer_sums_are_exact_past_the_digits_of_float32() {
    let terms = 3001;
    let nodes = "y0 = MatMulInteger(a,b)\ny1 = ConvInteger(b,b)";
    let model = load(&Case::new(17, "a:uint8[1,n] b:uint8[1,n,1]", nodes, &[]).file).unwrap();
    let full = |shape: &[usize]| Tensor::new(shape, vec![255_u8; terms]).unwrap();
    let outputs = check_everywhere(
        &model,
        &named([("a", full(&[1, terms])), ("b", full(&[1, terms, 1]))]),
    );
    for name in ["y0", "y1"] {
        assert_eq!(outputs[name].to_vec::<i64>(), [255 * 255 * terms as i64]);
    }
}

pub fn fixed_scales() -> Case {
    let mut rng = Rng::with_seed(1);
    let constants = [
        ("s", Tensor::scalar(0.008_13_f32)),
        ("z", Tensor::scalar(120_u8)),
        ("wide", Tensor::scalar(0.031_17_f32)),
        ("w", weights(&mut rng, &[4, 4, 3])),
        ("m", weights(&mut rng, &[4, 4])),
        ("each", floats(&[0.011_3, 0.020_9, 0.005_7, 0.014_9])),
        ("zeros", Tensor::from([0_i8; 4])),
        ("bias", Tensor::from([100_i32, -3000, 0, 77])),
    ];
    let nodes = "
        y0 = QuantizeLinear(x,s,z)
        y1 = DequantizeLinear(y0,s,z)
        y2 = QuantizeLinear(x,each,zeros)
        y3 = QLinearConv(y0,s,z,w,each,zeros,wide,z,bias) pads=[1,1]
        t = Transpose(y0) perm=[0,2,1]
        y4 = QLinearMatMul(t,s,z,m,each,zeros,wide,z)
        rows = Flatten(t) axis=2
        y5 = com.microsoft.QGemm(rows,s,z,m,each,zeros,bias,wide,z) transB=1
        y6 = com.microsoft.QGemm(rows,s,z,m,each,zeros,bias) alpha=0.5
        y7 = com.microsoft.QLinearAdd(y0,s,z,y3,wide,z,wide,z)
        y8 = com.microsoft.QLinearMul(y0,s,z,y3,wide,z,s,z)
        y9 = com.microsoft.QLinearSigmoid(y3,wide,z,s,z)
        y10 = com.microsoft.QLinearLeakyRelu(y3,wide,z,s,z) alpha=0.1
        y11 = com.microsoft.QLinearGlobalAveragePool(t,s,z,wide,z) channels_last=1
        y12 = com.microsoft.QLinearAveragePool(y0,s,z,wide,z) kernel_shape=[3]
        y13 = com.microsoft.QLinearConcat(s,z,y0,s,z,y3,wide,z) axis=2
        y14 = com.microsoft.QLinearWhere(keep,y0,s,z,y3,wide,z,wide,z)
        y15 = com.microsoft.QLinearSoftmax(y3,wide,z,fine,none) axis=1 opset=13";
    let for_softmax = [
        ("fine", Tensor::scalar(1.0_f32 / 256.0)),
        ("none", Tensor::scalar(0_u8)),
    ];
    Case::new(
        17,
        "x:float32[1,4,n] keep:bool[1,4,n]",
        nodes,
        &[&constants[..], &for_softmax].concat(),
    )
}

#[test]
fn statically_quantised_operators_match_onnx_runtime() {
    fixed_scales().check();
}

pub const LSTM: &str =
    "y0,y1,y2 = com.microsoft.DynamicQuantizeLSTM(x,w,r,bias,,,,,w_scale,w_zero,r_scale,r_zero)";

/// A bidirectional layer, which is the last of the `nodes`.
pub fn lstm(nodes: &str) -> Case {
    let mut rng = Rng::with_seed(1);
    let constants = [
        ("w", weights(&mut rng, &[2, 5, 12])),
        ("r", weights(&mut rng, &[2, 3, 12])),
        ("bias", random(&mut rng, &[2, 24])),
        ("w_scale", floats(&[0.011, 0.007])),
        ("w_zero", Tensor::from([0_i8; 2])),
        (
            "r_scale",
            Tensor::new([2, 12], (1..25).map(|it| it as f32 * 0.0005).collect()).unwrap(),
        ),
        ("r_zero", Tensor::new([2, 12], vec![0_i8; 24]).unwrap()),
        ("middle", Tensor::from([1_i64])),
    ];
    let nodes = format!("{nodes} hidden_size=3 direction=bidirectional");
    Case::new(17, "x:float32[n,2,5]", &nodes, &constants)
}

/// The same layer, with floats for its input and state.
const PLAIN_LSTM: &str = "w_real = DequantizeLinear(w,w_scale,w_zero) axis=0
    r_whole = Cast(r) to=1
    r_scales = Unsqueeze(r_scale,middle)
    r_real = Mul(r_whole,r_scales)
    w_rows = Transpose(w_real) perm=[0,2,1]
    r_rows = Transpose(r_real) perm=[0,2,1]
    y0,y1,y2 = LSTM(x,w_rows,r_rows,bias)";

#[test]
fn an_lstm_of_dequantised_weights_matches_onnx_runtime() {
    lstm(PLAIN_LSTM).check();
}

#[test]
fn a_quantised_lstm_is_as_near_the_lstm_of_its_weights_as_onnx_runtimes() {
    let case = lstm(LSTM);
    let inputs = named([("x", random(&mut Rng::with_seed(0), &[200, 2, 5]))]);
    let exact = lstm(PLAIN_LSTM)
        .in_onnx_runtime()
        .run(inputs.iter())
        .unwrap();
    let squared_error = |outputs: NamedTensors| {
        let [got, exact] = [&outputs, &exact].map(|it| it["y0"].to_vec::<f64>());
        assert_eq!(got.len(), exact.len());
        let errors = got.iter().zip(exact).map(|(got, exact)| got - exact);
        errors.map(|error| error * error).sum::<f64>()
    };
    let theirs = squared_error(case.in_onnx_runtime().run(inputs.iter()).unwrap());

    // Only the CPU may round the input and the state.
    let model = load(&case.file).unwrap();
    let ours = squared_error(run(&model, &Device::cpu(), &inputs).unwrap());
    assert!(ours <= theirs, "{ours} is more than {theirs}");
    assert_close(&run(&model, &gpu(), &inputs).unwrap(), &exact, "the GPU");
    check_export(&model, &ExportOptions::new(), &inputs, &exact);
}

#[test]
fn a_quantised_lstm_gives_each_example_of_a_ragged_batch_what_it_gets_alone() {
    let model = load(&lstm(LSTM).file).unwrap();
    let batched = model.batch(Batching::new().ragged("n")).unwrap();
    let rng = &mut Rng::with_seed(0);
    let sequences = [7, 12, 4].map(|length| random(rng, &[length, 2, 5]));
    for device in devices() {
        let mut session = Session::new(&batched, &device).unwrap();
        let results = session.run_sequences(&sequences).unwrap();
        assert_eq!(results.len(), sequences.len());
        for (got, x) in results.iter().zip(&sequences) {
            let alone = run(&model, &device, &named([("x", x.clone())])).unwrap();
            assert_close(got, &alone, &device);
        }
    }
}

#[test]
fn dequantised_weights_give_what_their_floats_give() {
    let rng = &mut Rng::with_seed(0);
    let constants = [
        ("deep", bytes(rng, DType::U8, &[19, 1100])),
        ("rows_scale", scales(rng, &[19])),
        ("rows_zero", bytes(rng, DType::U8, &[19])),
        ("square", bytes(rng, DType::I8, &[19, 19])),
        ("filters", bytes(rng, DType::I8, &[36, 3, 3])),
        ("depthwise", bytes(rng, DType::I8, &[36, 1, 9])),
        ("filters_scale", scales(rng, &[36])),
        ("bias", random(rng, &[36])),
        ("scale", Tensor::scalar(0.013_f32)),
        ("picks", Tensor::from([3_i64, -1, 0])),
    ];
    // The scales of `across` differ within a sum, so it cannot stay narrow.
    let nodes = "
        matrix = DequantizeLinear(deep,rows_scale,rows_zero) axis=0
        y0 = Gemm(x,matrix) transB=1
        across = DequantizeLinear(square,rows_scale) axis=0
        y1 = MatMul(y0,across)
        whole = QuantizeLinear(image,scale)
        coarse = DequantizeLinear(whole,scale)
        grouped = DequantizeLinear(filters,filters_scale) axis=0
        y2 = Conv(coarse,grouped,bias) group=2 pads=[1,1]
        each = DequantizeLinear(depthwise,scale)
        y3 = Conv(y2,each) group=36 pads=[4,4]
        table = DequantizeLinear(square,scale)
        at = Add(picks,shift)
        y4 = Gather(table,at)";
    Case::new(
        17,
        "x:float32[n,1100] image:float32[1,6,n] shift:int64[]",
        nodes,
        &constants,
    )
    .check();
}
