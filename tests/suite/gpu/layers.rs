//! Recurrent layers, products and convolutions.

use std::time::Duration;

use fastrand::Rng;
use unspool::nn::{Conv2d, Linear, Pool};
use unspool::{
    DType, Device, Model, Session, SessionOptions, StateDictOptions, Tensor, Weights, axes,
};
use unspool_gpu_rnn::GpuOptions;
use unspool_ir::internal::DeviceInternals;

use super::{check_variants, small_bindings, tuned};
use crate::support::recurrent::{layer, weights};
use crate::support::{
    assert_close, assert_refused, check_devices, gpu, ints, named, random, run, scaled,
};

fn state_dict(weights: &Weights) -> Model {
    Model::from_state_dict(weights, &StateDictOptions::new()).unwrap()
}

#[test]
fn each_cell_agrees_with_the_reference_in_every_variant() {
    for seed in 0..6 {
        let (model, batches) = layer(seed);
        batches
            .iter()
            .for_each(|inputs| check_variants(&model, inputs, format_args!("seed {seed}")));
    }
}

#[test]
fn activations_clip_and_peepholes_agree_with_the_reference() {
    for seed in 6..24 {
        let (model, batches) = layer(seed);
        batches
            .iter()
            .for_each(|inputs| _ = check_devices(&model, inputs));
    }
}

#[test]
fn the_largest_persistent_layers_are_right() {
    let inputs = named([("input", random(&mut Rng::with_seed(0), &[40, 2, 5]))]);
    let fresh = Device::gpu().unwrap();
    let (default, hardware) = (
        tuned(&fresh, "persistent at any batch"),
        tuned(&fresh, "hardware"),
    );
    // On hardware their weights are in registers, in workgroup memory, and loaded in every step.
    for (gates, units, device) in [(4, 128, &default), (4, 127, &hardware), (3, 128, &hardware)] {
        let model = state_dict(&weights(gates, 5, units, &["_l0"]));
        let expected = run(&model, &Device::reference(), &inputs).unwrap();
        let mut session = Session::new(&model, device).unwrap();
        assert_close(&session.run(inputs.iter()).unwrap(), &expected, units);
        assert_eq!(session.counters().dispatches, 2);
    }
}

#[test]
fn hardware_with_the_room_persists_at_192_units() {
    let model = state_dict(&weights(4, 5, 192, &["_l0"]));
    let inputs = named([("input", random(&mut Rng::with_seed(0), &[20, 2, 5]))]);
    let expected = run(&model, &Device::reference(), &inputs).unwrap();
    let mut session = Session::new(&model, &tuned(&gpu(), "hardware")).unwrap();
    assert_close(&session.run(inputs.iter()).unwrap(), &expected, "192 units");
    let threads = unspool_gpu_rnn::adapters()[0]
        .limits()
        .max_compute_invocations_per_workgroup;
    assert_eq!(
        session.counters().dispatches,
        if threads >= 2 * 192 { 2 } else { 1 + 20 }
    );
}

#[test]
fn a_hundred_thousand_steps_survive_a_cap_on_loops() {
    let model = state_dict(&weights(4, 2, 8, &["_l0", "_l0_reverse"]));
    check_devices(
        &model,
        &named([
            ("input", random(&mut Rng::with_seed(0), &[100_000, 2, 2])),
            ("lengths", ints(&[70_001, 100_000])),
        ]),
    );
}

#[test]
fn reloading_weights_stays_within_the_cap_on_loops() {
    // With time to spare, only that cap ends a dispatch.
    let options = GpuOptions {
        slice: Some(Duration::from_secs(1000)),
        ..GpuOptions::default()
    };
    let device = tuned(&Device::open_gpu(options).unwrap(), "hardware");
    let model = state_dict(&weights(4, 2, 192, &["_l0"]));
    let inputs = named([("input", random(&mut Rng::with_seed(0), &[3500, 1, 2]))]);
    let expected = run(&model, &Device::cpu(), &inputs).unwrap();
    assert_close(
        &run(&model, &device, &inputs).unwrap(),
        &expected,
        "3500 steps",
    );
}

#[test]
fn a_layer_larger_than_a_binding_is_split() {
    // Under the smallest bindings: the weights, the batch, and the time axis each exceed one.
    let model = state_dict(&weights(4, 70, 24, &["_l0", "_l0_reverse"]));
    let mut rng = Rng::with_seed(0);
    let lengths: Vec<_> = (0..19).map(|_| rng.i64(0..=23)).collect();
    let inputs = named([
        ("input", random(&mut rng, &[23, 19, 70])),
        ("lengths", lengths.into()),
        ("c0", random(&mut rng, &[2, 19, 24])),
    ]);

    assert_close(
        &run(&model, small_bindings(), &inputs).unwrap(),
        &run(&model, &Device::reference(), &inputs).unwrap(),
        "small bindings",
    );
}

#[test]
fn saturated_gates_stay_finite_and_a_nan_spreads() {
    let model = state_dict(&weights(4, 3, 6, &["_l0"]));
    let mut rng = Rng::with_seed(0);
    let outputs = check_devices(
        &model,
        &named([
            ("input", scaled(&mut rng, &[4, 2, 3], 1e4)),
            ("c0", scaled(&mut rng, &[1, 2, 6], 500.0)),
        ]),
    );
    assert!(
        outputs["output"]
            .to_vec::<f32>()
            .iter()
            .all(|value| value.is_finite())
    );
    let outputs = check_devices(
        &model,
        &named([(
            "input",
            Tensor::new([1, 1, 3], vec![0.0, f32::NAN, 0.0]).unwrap(),
        )]),
    );
    assert!(
        outputs["output"]
            .to_vec::<f32>()
            .iter()
            .all(|value| value.is_nan())
    );
}

#[test]
fn empty_batches_and_empty_sequences_keep_their_shapes() {
    let model = state_dict(&weights(3, 3, 6, &["_l0"]));
    let h0 = random(&mut Rng::with_seed(0), &[1, 2, 6]);
    let zeros = |shape: [usize; 3]| Tensor::zeros(DType::F32, shape).unwrap();
    assert_eq!(
        check_devices(&model, &named([("input", zeros([4, 0, 3]))]))["output"].shape(),
        [4, 0, 6]
    );
    assert_eq!(
        check_devices(
            &model,
            &named([("input", zeros([0, 2, 3])), ("h0", h0.clone())])
        )["h_n"],
        h0
    );
}

#[test]
fn products_of_any_size_are_right() {
    let mut rng = Rng::with_seed(0);
    let linear = Linear::load(&Weights::from_iter([
        ("weight", random(&mut rng, &[37, 45])),
        ("bias", random(&mut rng, &[37])),
    ]))
    .unwrap();
    let model = Model::build(|g| {
        let (x, stack) = (
            g.input("x", DType::F32, axes![2, "rows", 45]),
            g.input("stack", DType::F32, [3, 1, 6, 45]),
        );
        g.output("constant", linear.forward(x).relu());
        g.output("stacked", x.matmul(stack.transpose(2, 3)));
        g.output(
            "thin",
            x.matmul(stack.gather(0, 0).slice(1, 0, 2).transpose(1, 2)),
        );
        g.output("over_rows", x.transpose(1, 2).matmul(x.reverse(1)));
    });
    let model = model.unwrap();
    for rows in [0, 1, 3, 70] {
        check_variants(
            &model,
            &named([
                ("x", random(&mut rng, &[2, rows, 45])),
                ("stack", random(&mut rng, &[3, 1, 6, 45])),
            ]),
            rows,
        );
    }
}

#[test]
fn convolutions_and_pooling_are_right() {
    let mut rng = Rng::with_seed(0);
    let mut conv = |shape: [usize; 4]| {
        Conv2d::load(&Weights::from_iter([
            ("weight", random(&mut rng, &shape)),
            ("bias", random(&mut rng, &shape[..1])),
        ]))
        .unwrap()
    };
    let grouped = conv([10, 3, 3, 2])
        .groups(2)
        .stride([2, 1])
        .padding([1, 2])
        .dilation([1, 2]);
    let depthwise = conv([12, 1, 2, 3]).groups(6);
    let model = Model::build(|g| {
        let x = g.input("x", DType::F32, axes!["batch", 6, "height", "width"]);
        g.output("grouped", grouped.forward(x).tanh());
        g.output("depthwise", depthwise.forward(x));
        g.output(
            "pooled",
            (
                Pool::max([3, 2]).padding([1, 1]).forward(x),
                Pool::average([2, 2]).dilation([1, 2]).forward(x),
            ),
        );
    });
    let model = model.unwrap();
    for shape in [[1, 6, 2, 3], [3, 6, 19, 11]] {
        check_variants(
            &model,
            &named([("x", random(&mut rng, &shape))]),
            format_args!("{shape:?}"),
        );
    }
}

#[test]
fn half_weights_stay_within_their_documented_error() {
    let model = state_dict(&weights(4, 64, 128, &["_l0"]));
    let inputs = named([("input", random(&mut Rng::with_seed(0), &[100, 9, 64]))]);
    let in_half = |model: &Model| {
        Session::with_options(model, &gpu(), &SessionOptions::new().half_weights(true))?
            .run(inputs.iter())
    };
    let difference = in_half(&model)
        .unwrap()
        .largest_difference(&run(&model, &Device::reference(), &inputs).unwrap());
    assert!((1e-5..1e-3).contains(&difference), "{difference}");
    let huge = Model::build(|g| {
        g.output(
            "y",
            g.input("input", DType::F32, [100, 9, 64])
                .matmul(g.constant(1e6_f32).expand([64, 4])),
        )
    });
    assert_refused(in_half(&huge.unwrap()), &["1000000", "float16"]);
}
