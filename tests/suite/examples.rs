//! The example programs.

#![expect(dead_code, reason = "each example has a `main`")]

#[path = "../../crates/unspool/examples/custom_cell.rs"]
mod custom_cell;
#[path = "../../crates/unspool/examples/g2p.rs"]
mod g2p;
#[path = "../../crates/unspool/examples/mamba.rs"]
mod mamba;
#[path = "../../crates/unspool/examples/ocr.rs"]
mod ocr;
#[path = "../../crates/unspool/examples/tagger.rs"]
mod tagger;
#[path = "../../crates/unspool/examples/vad.rs"]
mod vad;

use std::f32::consts::TAU;

use fastrand::Rng;
use unspool::{Batching, DType, ExportOptions, Model, OnnxRuntime, Session, Tensor};

use crate::support::{Tolerance, check_export, devices, floats, ints, named, path};

#[test]
fn a_mamba_block_over_a_stream_equals_the_whole_run() {
    for device in devices() {
        mamba::run(&device).unwrap();
    }
}

#[test]
fn the_tagger_and_the_custom_cell_agree_with_their_exports() {
    for device in devices() {
        tagger::run(None, &device).unwrap();
        custom_cell::run(&device).unwrap();
    }
}

#[test]
fn words_are_spelt_as_the_published_model_spells_them_and_so_in_onnx_runtime() {
    let weights = g2p::load_weights(&path("target/published/g2p/weights.npz")).unwrap();
    let words = ["hello", "knight", "activationist"].map(|word| g2p::letters(word).unwrap());
    for (beam, last) in [
        (None, "AE2 K T IH0 V EY1 SH AH0 N IH0 S T"),
        (Some(4), "AE2 K T AH0 V EY1 SH AH0 N AH0 S T"),
    ] {
        let model = g2p::one_word(&weights, beam)
            .unwrap()
            .batch(Batching::new().ragged("time"))
            .unwrap();
        for device in devices() {
            let results = Session::new(&model, &device)
                .unwrap()
                .run_sequences(&words)
                .unwrap();
            assert_eq!(
                Vec::from_iter(results.iter().map(g2p::spelling)),
                ["HH EH1 L OW0", "N AY1 T", last]
            );
        }
        let letters = words.iter().flat_map(|word| {
            word.to_vec::<i64>()
                .into_iter()
                .chain(std::iter::repeat(-99))
                .take(14)
        });
        let inputs = named([
            ("letters", Tensor::new([3, 14], letters.collect()).unwrap()),
            ("time_lengths", ints(&[6, 7, 14])),
        ]);
        let expected = Session::new(&model, &devices()[1])
            .unwrap()
            .run(inputs.iter())
            .unwrap();
        check_export(&model, &ExportOptions::new(), &inputs, &expected);
    }
}

/// Something like a vowel: a wavering pitch with its harmonics, in noise.
fn hum(rng: &mut Rng, samples: usize) -> Vec<f32> {
    let pitch = 100.0 + 100.0 * rng.f32();
    let sample = |at: usize| {
        let time = at as f32 / 16_000.0;
        let phase = TAU * pitch * time + 6.0 * (TAU * 4.0 * time).sin();
        (1..9)
            .map(|harmonic| (phase * harmonic as f32).sin() / harmonic as f32)
            .sum::<f32>()
            * 0.2
            + 0.01 * rng.f32()
    };
    (0..samples).map(sample).collect()
}

#[test]
fn silero_on_64_streams_matches_onnx_runtime_on_each_alone() {
    let (file, mut rng) = (
        path("target/published/silero-vad/model.onnx"),
        Rng::with_seed(0),
    );
    let recordings: Vec<_> = (0..64)
        .map(|index| hum(&mut rng, 300 + 100 * index))
        .collect();
    let mut runtime = OnnxRuntime::load(&file).unwrap();
    let mut alone = |samples: &Vec<f32>| {
        let step = |state: &mut Tensor, index| {
            let outputs = runtime
                .run([
                    ("input", vad::chunk(samples, index).unwrap()),
                    ("state", state.clone()),
                    ("sr", Tensor::scalar(16_000)),
                ])
                .unwrap();
            *state = outputs["stateN"].clone();
            Some(outputs["output"].to_vec::<f32>()[0])
        };
        Vec::from_iter(
            (0..samples.len().div_ceil(vad::CHUNK))
                .scan(Tensor::zeros(DType::F32, [2, 1, 128]).unwrap(), step),
        )
    };
    let expected: Vec<_> = recordings.iter().flat_map(&mut alone).collect();
    assert!(
        expected.iter().any(|&probability| probability > 0.5),
        "the test should see more than silence"
    );
    for device in devices() {
        let got = vad::probabilities(
            &mut vad::silero(&Model::load(&file).unwrap(), &device).unwrap(),
            &recordings,
        )
        .unwrap()
        .concat();
        let [got, expected] = [&got, &expected].map(|values| named([("speech", floats(values))]));
        Tolerance::EACH_ELEMENT.assert(&got, &expected, device);
    }
}

#[test]
fn wav_files_are_mixed_down_and_short_pauses_do_not_end_a_segment() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let spec = hound::WavSpec {
        channels: 2,
        sample_rate: 16_000,
        bits_per_sample: 16,
        sample_format: hound::SampleFormat::Int,
    };
    let mut wav = hound::WavWriter::create(file.path(), spec).unwrap();
    [16_384_i16, 0, -32_768, -32_768]
        .into_iter()
        .try_for_each(|sample| wav.write_sample(sample))
        .and_then(|()| wav.finalize())
        .unwrap();
    assert_eq!(vad::read_wav(file.path()).unwrap(), [0.25, -1.0]);
    assert_eq!(
        vad::segments(&[0.4, 0.9, 0.1, 0.4, 0.0, 0.0, 0.0, 0.0, 0.4, 0.6]),
        [1..4, 9..10]
    );
}

/// A PGM file of digits, each 5 by 7 dots of 5 pixels.
fn drawn(digits: &str) -> Vec<u8> {
    let rows = |digit| match digit {
        b'2' => [0x0e, 0x11, 0x01, 0x02, 0x04, 0x08, 0x1f],
        b'4' => [0x02, 0x06, 0x0a, 0x12, 0x1f, 0x02, 0x02],
        _ => [0x1f, 0x01, 0x02, 0x04, 0x08, 0x08, 0x08],
    };
    let is_ink = |x: usize, y: usize| {
        let x = x.checked_sub(12)?;
        let row: u8 = *rows(*digits.as_bytes().get(x / 36)?).get(y.checked_sub(14)? / 5)?;
        Some(row & 0x10 >> (x % 36 / 5) != 0)
    };
    let width = 16 + 36 * digits.len();
    let pixels = (0..ocr::HEIGHT * width).map(|at| {
        if is_ink(at % width, at / width) == Some(true) {
            0
        } else {
            255
        }
    });
    format!("P5\n{width} {}\n255\n", ocr::HEIGHT)
        .bytes()
        .chain(pixels)
        .collect()
}

#[test]
#[ignore = "needs a published model; run `cargo xtask long`"]
fn lines_of_different_widths_are_read_in_one_batch() {
    let folder = path("target/published/ddddocr-int8");
    let model = ocr::reader(&folder).unwrap();
    let lines = ["2447", "72"];
    let images = lines.map(|line| ocr::parse_pgm(&drawn(line)).unwrap());
    for device in devices() {
        let mut session = Session::new(&model, &device).unwrap();
        assert_eq!(ocr::read(&folder, &mut session, &images).unwrap(), lines);
    }
    let image = images[1]
        .reshape([&[1], images[1].shape()].concat())
        .unwrap();
    let inputs = named([
        ("width_lengths", ints(&[image.shape()[2] as i64])),
        ("image", image),
    ]);
    let expected = Session::new(&model, &devices()[1])
        .unwrap()
        .run(inputs.iter())
        .unwrap();
    let mut runtime = OnnxRuntime::new(&model.to_onnx(&ExportOptions::new()).unwrap()).unwrap();
    assert_eq!(runtime.run(inputs.iter()).unwrap(), expected);
}
