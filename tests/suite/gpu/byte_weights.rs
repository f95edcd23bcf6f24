//! Weights that stay one byte each. The reference widens them, and so shares no kernel with the devices.

use fastrand::Rng;
use unspool::{DType, Device, Model, NamedTensors, Session, Tensor};

use super::check_variants;
use crate::operators::quantised::{bytes, scales};
use crate::operators::{Case, integers};
use crate::support::onnx::load;
use crate::support::{Tolerance, gpu, named, random, run};

/// The CPU rounds a recurrent layer's rows to one part in 2^15, and a gate sums up to 64 such errors.
const ROUNDED_ROWS: Tolerance = Tolerance {
    relative: 8.0 / 32_768.0,
    ..Tolerance::DEFAULT
};

/// The CPU may round a dynamically quantised layer's rows to one part in 255.
const BYTE_ROWS: Tolerance = Tolerance {
    absolute: 0.01,
    ..Tolerance::DEFAULT
};

/// The layer as `quantize_dynamic` leaves it.
const DYNAMIC_LAYER: &str = "y0,y1 = com.microsoft.DynamicQuantizeLSTM\
    (x,w,r,bias,,,,peepholes,w_scale,w_zero,r_scale,r_zero) direction=bidirectional";

/// The same weights in a layer whose activations are floats.
const PLAIN_LAYER: &str = "w_real = DequantizeLinear(w,w_scale,w_zero) axis=0
    w_rows = Transpose(w_real) perm=[0,2,1]
    r_whole = Cast(r) to=1
    r_zeros = Cast(r_zero) to=1
    r_middles = Unsqueeze(r_zeros,middle)
    r_centred = Sub(r_whole,r_middles)
    r_scales = Unsqueeze(r_scale,middle)
    r_real = Mul(r_centred,r_scales)
    r_rows = Transpose(r_real) perm=[0,2,1]
    y0,y1 = LSTM(x,w_rows,r_rows,bias,,,,peepholes) direction=bidirectional";

/// An embedding, a bidirectional LSTM with peepholes and a head.
fn tagger(layer: &str, features: usize, units: usize, words: usize) -> Model {
    let rng = &mut Rng::with_seed(0);
    let constants = [
        ("table", bytes(rng, DType::U8, &[words, features])),
        ("scale", Tensor::scalar(0.01_f32)),
        ("zero", Tensor::scalar(131_u8)),
        ("w", bytes(rng, DType::I8, &[2, features, 4 * units])),
        ("w_scale", scales(rng, &[2])),
        ("w_zero", Tensor::from([3_i8, -5])),
        ("r", bytes(rng, DType::U8, &[2, units, 4 * units])),
        ("r_scale", scales(rng, &[2, 4 * units])),
        (
            "r_zero",
            integers(rng, &[2, 4 * units], 100..150).cast(DType::U8),
        ),
        ("bias", random(rng, &[2, 8 * units])),
        ("peepholes", random(rng, &[2, 3 * units])),
        ("head", bytes(rng, DType::I8, &[features, 37])),
        ("middle", Tensor::from([1_i64])),
    ];
    let nodes = format!(
        "rows = Gather(table,tokens)
        x = DequantizeLinear(rows,scale,zero)
        {layer}
        sums = MatMulInteger(rows,head,zero)
        y2 = Cast(sums) to=1"
    );
    load(&Case::new(17, "tokens:int64[time,batch]", &nodes, &constants).file).unwrap()
}

fn tokens(time: usize, batch: usize) -> NamedTensors {
    named([(
        "tokens",
        integers(&mut Rng::with_seed(1), &[time, batch], -30..30),
    )])
}

#[test]
fn a_quantised_tagger_is_right_under_each_tuning_and_for_any_count_of_rows() {
    let model = tagger(PLAIN_LAYER, 43, 21, 30);
    check_variants(&model, &tokens(3, 5), "the tagger");
    for inputs in [1, 2, 3, 8, 110].map(|batch| tokens(2, batch)) {
        let [got, expected] =
            [Device::cpu(), Device::reference()].map(|it| run(&model, &it, &inputs).unwrap());
        ROUNDED_ROWS.assert(&got, &expected, "the CPU");
        assert_eq!(got["y2"], expected["y2"], "sums of integers are exact");
    }
}

#[test]
fn a_dynamically_quantised_tagger_is_near_the_reference_for_any_count_of_rows() {
    let model = tagger(DYNAMIC_LAYER, 43, 21, 30);
    for inputs in [1, 2, 3, 8, 110].map(|batch| tokens(2, batch)) {
        let [got, expected] =
            [Device::cpu(), Device::reference()].map(|it| run(&model, &it, &inputs).unwrap());
        BYTE_ROWS.assert(&got, &expected, "the CPU");
    }
}

#[test]
fn a_dynamically_quantised_sequence_gets_the_same_result_in_any_batch() {
    let model = tagger(DYNAMIC_LAYER, 43, 21, 30);
    let states = |tokens: Tensor| {
        let outputs = run(&model, &Device::cpu(), &named([("tokens", tokens)])).unwrap();
        outputs["y1"].to_vec::<f32>()
    };
    let word = |time: usize, sequence: usize| ((7 * time + sequence) % 30) as i64;
    let batch_of = |count: usize| {
        let words = (0..3 * count).map(|at| word(at / count, at % count));
        Tensor::new([3, count], words.collect()).unwrap()
    };
    let alone = states(batch_of(1));
    for count in [2, 3, 8, 110] {
        assert_eq!(states(batch_of(count))[..21], alone[..21], "in {count}");
    }
}

#[test]
fn a_row_that_is_not_finite_spoils_no_other() {
    let constants = [
        ("w", bytes(&mut Rng::with_seed(0), DType::I8, &[16, 16])),
        ("scale", Tensor::scalar(0.5_f32)),
    ];
    let nodes = "matrix = DequantizeLinear(w,scale)\ny = MatMul(x,matrix)";
    let model = load(&Case::new(17, "x:float32[n,16]", nodes, &constants).file).unwrap();
    let rows = [f32::NAN, 1e30, 0.0, -1e-30]
        .map(|first| std::array::from_fn::<_, 16, _>(|at| first / (at + 1) as f32));
    let inputs = named([("x", Tensor::new([4, 16], rows.concat()).unwrap())]);
    let [got, expected] = [Device::cpu(), Device::reference()]
        .map(|it| run(&model, &it, &inputs).unwrap()["y"].to_vec::<f32>());
    assert!(got[..16].iter().all(|sum| sum.is_nan()));
    for (got, expected) in got.iter().zip(expected).skip(16) {
        assert!(
            (got - expected).abs() <= 1e-4 * expected.abs(),
            "{got} is not {expected}"
        );
    }
}

#[test]
fn a_gpu_is_sent_one_byte_for_each_weight() {
    let (features, units, words) = (256, 256, 2000);
    let weights = (words + 37) * features + 2 * (features + units) * 4 * units;
    let mut session = Session::new(&tagger(DYNAMIC_LAYER, features, units, words), &gpu()).unwrap();
    session.run(tokens(1, 1)).unwrap();
    let bytes_each = session.counters().uploaded_bytes as f64 / weights as f64;
    assert!((1.0..1.1).contains(&bytes_each), "{bytes_each}");
}
