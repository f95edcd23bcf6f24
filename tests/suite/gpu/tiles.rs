//! Each tile of the hardware tuning, at sizes that fill its slabs and leave a part of every axis over.

use fastrand::Rng;
use unspool::nn::{Conv1d, Linear};
use unspool::{DType, Device, Model, NamedTensors, StateDictOptions, Weights, axes};
use unspool_gpu_rnn::{GpuOptions, Kernel, Tuning};
use unspool_ir::internal::DeviceInternals;

use super::{scans, tuned};
use crate::support::recurrent::weights;
use crate::support::{assert_close, named, random, run, scaled};

fn check_each_tile(tuning: &str, model: &Model, inputs: &NamedTensors) {
    let expected = run(model, &Device::reference(), inputs).unwrap();
    for tile in Tuning::hardware().tiles {
        // WebGPU's default limits also show that it fits any adapter.
        let options = GpuOptions {
            baseline: true,
            only_tile: Some(tile),
            ..GpuOptions::default()
        };
        let device = tuned(&Device::open_gpu(options).unwrap(), tuning);
        assert_close(
            &run(model, &device, inputs).unwrap(),
            &expected,
            format_args!("{tile:?}"),
        );
        let uses_it =
            |kernel: &Kernel| matches!(kernel, Kernel::Product { tile: own, .. } if *own == tile);
        assert!(device.compiled_kernels().iter().any(uses_it));
    }
}

#[test]
fn products_and_convolutions_are_right() {
    let rng = &mut Rng::with_seed(0);
    let mut module = |shape: &[usize]| {
        Weights::from_iter([
            ("weight", scaled(rng, shape, 0.2)),
            ("bias", random(rng, &shape[..1])),
        ])
    };
    let conv = Conv1d::load(&module(&[302, 45, 3])).unwrap().groups(2);
    let linear = Linear::load(&module(&[133, 302])).unwrap();
    let model = Model::build(|g| {
        let frames = conv.forward(g.input("x", DType::F32, axes![1, 90, "time"]));
        g.output("y", linear.forward(frames.tanh().transpose(1, 2)));
    });
    let inputs = named([("x", random(rng, &[1, 90, 141]))]);
    check_each_tile("never persistent", &model.unwrap(), &inputs);
}

fn ragged(batch: usize) -> NamedTensors {
    let rng = &mut Rng::with_seed(0);
    let lengths = (0..batch).map(|index| 3 - index as i64 % 4).collect();
    named([("input", random(rng, &[3, batch, 9])), ("lengths", lengths)])
}

#[test]
fn steps_are_right() {
    let model = Model::from_state_dict(
        &weights(3, 9, 133, &["_l0", "_l0_reverse"]),
        &StateDictOptions::new(),
    );
    check_each_tile("never persistent", &model.unwrap(), &ragged(45));
}

#[test]
fn waves_are_right() {
    let model = Model::from_state_dict(
        &weights(4, 9, 67, &["_l0", "_l1"]),
        &StateDictOptions::new(),
    );
    check_each_tile("stacks on a diagonal", &model.unwrap(), &ragged(45));
}

#[test]
fn steps_of_a_compiled_recurrence_are_right() {
    check_each_tile(
        "never persistent",
        &scans::model(scans::lstm, 130),
        &scans::sequence(3),
    );
}
