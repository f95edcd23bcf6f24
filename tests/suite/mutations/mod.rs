//! Damaged files give a result or an error, and never a panic.
//!
//! `UNSPOOL_MUTATIONS=FIRST..END` chooses other seeds, for a long run or to repeat one failure.

mod damage;
mod exercise;

use std::collections::BTreeSet;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use fastrand::Rng;
use prost::Message;
use unspool::{Device, ExportOptions, Model, StateDictOptions, Weights, arrays};
use unspool_onnx_proto::ModelProto;

use crate::support::{cells, gpu, path, programs, recurrent};
use crate::{import_forms, operators, sampling};

fn seeds(usual: Range<u64>) -> Range<u64> {
    let Ok(text) = std::env::var("UNSPOOL_MUTATIONS") else {
        return usual;
    };
    let (first, end) = text.split_once("..").expect("expected FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

/// The files that are damaged.
struct Originals {
    /// Whole programs, and what ONNX's tests lack: functions, sampling, and ONNX Runtime's operators.
    own: Vec<Vec<u8>>,
    operator_tests: Vec<Vec<u8>>,
}

impl Originals {
    fn new() -> Self {
        let built = (0..12).flat_map(|seed| {
            [
                Model::build(|g| programs::build(g, seed, true)).unwrap(),
                recurrent::layer(seed).0,
                cells::model(seed, true),
            ]
        });
        let exported = built.map(|model| {
            let export = model.to_onnx(&ExportOptions::new()).unwrap();
            export.to_bytes().unwrap()
        });
        let written = [
            import_forms::nested_functions(),
            sampling::every_kind(10),
            operators::fused::every_kind(),
            operators::quantised::dynamic(),
            operators::quantised::fixed_scales(),
            operators::quantised::lstm(operators::quantised::LSTM),
            operators::sequences::split_and_erased(),
            operators::sequences::optional_state(),
        ];
        let cases = path("target/operator-tests").read_dir().unwrap();
        let cases = BTreeSet::from_iter(cases.map(|case| case.unwrap().path()));
        Self {
            own: (exported.chain(written.map(|case| case.file.encode_to_vec()))).collect(),
            operator_tests: (cases.iter())
                .filter_map(|case| std::fs::read(case.join("model.onnx")).ok())
                .collect(),
        }
    }

    fn damaged(&self, rng: &mut Rng) -> Vec<u8> {
        let files = match rng.usize(..3) {
            0 => &self.own,
            _ => &self.operator_tests,
        };
        let original = rng.choice(files).unwrap();
        if rng.usize(..6) == 0 {
            return with_damaged_bytes(rng, original.clone());
        }
        let mut file = ModelProto::decode(&original[..]).unwrap();
        for _ in 0..rng.usize(1..4) {
            damage::file(rng, &mut file);
        }
        file.encode_to_vec()
    }
}

fn with_damaged_bytes(rng: &mut Rng, mut bytes: Vec<u8>) -> Vec<u8> {
    for _ in 0..rng.usize(1..4) {
        damage::bytes(rng, &mut bytes);
    }
    bytes
}

/// Calls `attempt` for each seed. It gives whether its file was still good enough to be used.
fn check(what: &str, seeds: Range<u64>, attempt: impl Fn(&mut Rng) -> bool) {
    let (mut used, mut panicked) = (0, Vec::new());
    for seed in seeds.clone() {
        match catch_unwind(AssertUnwindSafe(|| attempt(&mut Rng::with_seed(seed)))) {
            Ok(was_used) => used += u64::from(was_used),
            Err(_) => panicked.push(seed),
        }
    }
    let count = seeds.end - seeds.start;
    println!("{what}: {used} of {count} were used");
    assert!(panicked.is_empty(), "these seeds panic: {panicked:?}");
    assert!(used >= count / 100, "the damage lets too few files through");
}

fn check_models(device: &Device, seeds: Range<u64>) {
    let originals = Originals::new();
    check(&format!("models on {device}"), seeds, |rng| {
        Model::from_onnx(originals.damaged(rng))
            .is_ok_and(|model| exercise::model(rng, &model, device))
    });
}

#[test]
fn models_on_the_cpu() {
    check_models(&Device::cpu(), seeds(0..3750));
}

#[test]
fn models_on_the_gpu() {
    check_models(&gpu(), seeds(0..250));
}

#[test]
fn state_dicts_and_arrays() {
    let read = |name| std::fs::read(path("tests/data").join(name)).unwrap();
    let state_dict = read("lstm.safetensors");
    check("state dicts", seeds(0..750), |rng| {
        Weights::from_safetensors(&with_damaged_bytes(rng, state_dict.clone()))
            .and_then(|weights| Model::from_state_dict(&weights, &StateDictOptions::new()))
            .is_ok_and(|model| exercise::model(rng, &model, &Device::cpu()))
    });

    let folder = tempfile::tempdir().unwrap();
    let check_arrays = |name, opens: fn(&Path) -> bool| {
        let (original, scratch) = (read(name), folder.path().join(name));
        check(name, seeds(0..750), |rng| {
            std::fs::write(&scratch, with_damaged_bytes(rng, original.clone())).unwrap();
            opens(&scratch)
        });
    };
    check_arrays("batch.npz", |file| arrays::read_npz(file).is_ok());
    check_arrays("fortran.npy", |file| arrays::read_npy(file).is_ok());
}
