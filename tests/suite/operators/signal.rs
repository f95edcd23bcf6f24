//! Fourier transforms, windows and filter banks.

use std::f64::consts::TAU;

use fastrand::Rng;
use unspool::{Device, NamedTensors, Session, Tensor};

use super::Case;
use crate::support::onnx::load;
use crate::support::{Tolerance, check_everywhere, named, random};

/// One bin of the transform of a complex signal, by its definition.
fn bin(signal: &[f64], frequency: usize) -> [f64; 2] {
    let length = signal.len() / 2;
    signal
        .chunks(2)
        .zip(0..)
        .fold([0.0; 2], |[real, imaginary], (z, position)| {
            let (sin, cos) =
                (-TAU * (position * frequency % length) as f64 / length as f64).sin_cos();
            [
                real + z[0] * cos - z[1] * sin,
                imaginary + z[0] * sin + z[1] * cos,
            ]
        })
}

fn by_definition(inputs: &NamedTensors) -> NamedTensors {
    let x = &inputs["x"];
    let signal = x.to_vec::<f64>();
    let bins = (0..signal.len() / 2).flat_map(|frequency| bin(&signal, frequency));
    named([
        ("y0", Tensor::new(x.shape(), bins.collect()).unwrap()),
        ("y1", x.clone()),
    ])
}

#[test]
fn a_transform_of_any_length_follows_its_definition_and_has_an_inverse() {
    let nodes = "y0 = DFT(x)\ny1 = DFT(y0) inverse=1";
    // One product, two, a large factor, and a prime.
    for length in [1, 96, 400, 2 * 127, 131] {
        let case = Case::new(17, &format!("x:float32[1,{length},2]"), nodes, &[]);
        case.lengths(&[0, 0]).check_against(by_definition);
    }
    Case::new(17, "x:float32[1,n,2]", nodes, &[])
        .lengths(&[16, 1, 45])
        .check_against(by_definition);
}

#[test]
fn a_long_transform_takes_neither_square_time_nor_square_memory() {
    for (length, label) in [(48_000, "48000"), (30_011, "n")] {
        let case = Case::new(17, &format!("x:float32[1,{label},2]"), "y = DFT(x)", &[]);
        let x = random(&mut Rng::with_seed(0), &[1, length, 2]);
        let mut session = Session::new(&load(&case.file).unwrap(), &Device::cpu()).unwrap();
        let y = session.run([("x", &x)]).unwrap()["y"].to_vec::<f64>();
        assert!(session.counters().peak_bytes < 1000 * length as u64);
        let signal = x.to_vec::<f64>();
        let probes = [0, 1, 777, length / 2, length - 1];
        let got = probes
            .iter()
            .flat_map(|&at| [y[2 * at], y[2 * at + 1]])
            .collect();
        let expected = probes.iter().flat_map(|&at| bin(&signal, at)).collect();
        Tolerance::DEFAULT.assert(&named([("y", got)]), &named([("y", expected)]), label);
    }
}

#[test]
fn real_signals_have_half_a_spectrum() {
    let constants = [
        ("even", Tensor::scalar(16_i64)),
        ("odd", Tensor::scalar(9_i64)),
        ("axis", Tensor::scalar(1_i64)),
    ];
    let nodes = "
        y0 = DFT(x,even,axis) onesided=1
        y1 = DFT(x,odd,axis) onesided=1
        y2 = DFT(y1,,axis) onesided=1 inverse=1
        y3 = DFT(y1,odd,axis) onesided=1 inverse=1";
    Case::new(20, "x:float32[2,n,3,1]", nodes, &constants)
        .lengths(&[9, 20, 12])
        .check();
}

/// ONNX Runtime is good to only four digits unless a frame's length is a power of two.
#[test]
fn a_mel_spectrogram_matches_onnx_runtime() {
    let constants = [
        ("step", Tensor::scalar(50_i64)),
        ("length", Tensor::scalar(256_i64)),
        ("filters", Tensor::scalar(16_i64)),
        ("rate", Tensor::scalar(16_000_i64)),
        ("low", Tensor::scalar(60.0_f32)),
        ("high", Tensor::scalar(7600.0_f32)),
    ];
    let nodes = "
        y0 = HannWindow(length)
        y1 = HammingWindow(length) periodic=0
        y2 = BlackmanWindow(length)
        y3 = STFT(x,step,y0)
        power = ReduceSumSquare(y3) axes=[3] keepdims=0
        bank = MelWeightMatrix(filters,length,rate,low,high)
        y4 = MatMul(power,bank)
        y5 = STFT(x,step,,filters) onesided=0";
    Case::new(17, "x:float32[1,n,1]", nodes, &constants)
        .lengths(&[333, 256, 510])
        .check();
}

#[test]
fn a_negative_real_bin_has_the_phase_that_pytorch_gives_it() {
    // As PyTorch exports `angle`.
    let nodes = "
        spectra = STFT(x,four,,four)
        real,imaginary = Split(spectra) axis=3
        ratio = Div(imaginary,real)
        angle = Atan(ratio)
        above = Add(angle,pi)
        below = Sub(angle,pi)
        is_above = Greater(imaginary,zero)
        left = Where(is_above,above,below)
        is_left = Less(real,zero)
        y = Where(is_left,left,angle)";
    let pi = std::f32::consts::PI;
    let constants = [
        ("four", Tensor::scalar(4_i64)),
        ("pi", Tensor::scalar(pi)),
        ("zero", Tensor::scalar(0.0_f32)),
    ];
    let model = load(&Case::new(17, "x:float32[1,4]", nodes, &constants).file).unwrap();
    let x = Tensor::new([1, 4], vec![-3.0_f32, 0.0, 1.0, 0.0]).unwrap();
    assert_eq!(
        check_everywhere(&model, &named([("x", x)]))["y"].to_vec::<f32>(),
        [pi; 3]
    );
}
