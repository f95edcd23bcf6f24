//! What calls cost, by the runtime's own counters, and what sessions share.

use fastrand::Rng;
use unspool::nn::{Conv1d, Linear, LstmCell, Recurrent};
use unspool::{
    Batching, Counters, DType, Device, ErrorKind, Model, NamedTensors, Search, Session,
    SessionOptions, StateDictOptions, StreamOptions, Streams, Tensor, Weights, axes, greedy_search,
    wgpu,
};
use unspool_ir::internal::DeviceInternals;
use unspool_ir::{Draft, Op};

use super::{profile, tuned};
use crate::support::recurrent::weights;
use crate::support::{
    assert_close, assert_refused, check_devices, floats, gpu, ints, named, random, run,
};

/// Of a warm call.
fn counters(model: &Model, inputs: &NamedTensors) -> Counters {
    counters_on(&gpu(), model, inputs)
}

fn counters_on(device: &Device, model: &Model, inputs: &NamedTensors) -> Counters {
    let mut session = Session::new(model, device).unwrap();
    (0..2).for_each(|_| _ = session.run(inputs.iter()).unwrap());
    session.counters()
}

/// Too wide for the persistent kernel.
fn lstm() -> Model {
    Model::from_state_dict(
        &weights(4, 3, 194, &["_l0", "_l0_reverse"]),
        &StateDictOptions::new(),
    )
    .unwrap()
}

fn sequences(time: usize, lengths: &[i64]) -> NamedTensors {
    named([
        (
            "input",
            random(&mut Rng::with_seed(0), &[time, lengths.len(), 3]),
        ),
        ("lengths", ints(lengths)),
    ])
}

#[test]
fn an_ordinary_call_is_one_submit_and_one_dispatch_for_each_step_with_data() {
    let counts = counters(&lstm(), &sequences(50, &[3, 12, 0]));
    assert_eq!(
        (counts.submits, counts.readbacks, counts.dispatches),
        (1, 1, 1 + 12)
    );
}

#[test]
fn hardware_gets_its_first_work_early_and_twice_as_much_each_time() {
    let (model, inputs) = (lstm(), sequences(100, &[100]));
    let counts = counters_on(&tuned(&gpu(), "hardware"), &model, &inputs);
    // 16 commands, 32, and the rest.
    assert_eq!((counts.submits, counts.readbacks), (3, 1));
}

#[test]
fn shapes_near_earlier_ones_compile_nothing_and_none_uploads_a_weight() {
    let mut rng = Rng::with_seed(0);
    let conv = Conv1d::load(&Weights::from_iter([(
        "weight",
        random(&mut rng, &[8, 3, 3]),
    )]))
    .unwrap()
    .padding([1]);
    let gru = Recurrent::load(&weights(3, 8, 8, &["_l0"])).unwrap();
    let head = Weights::from_iter([("weight", random(&mut rng, &[5, 8]))]);
    let model = Model::build(|g| {
        let frames = conv
            .forward(g.input("x", DType::F32, axes!["batch", 3, "time"]))
            .relu()
            .permute([2, 0, 1]);
        g.output(
            "y",
            Linear::load(&head)
                .unwrap()
                .forward(gru.forward(frames).output)
                .log_softmax(2)
                .transpose(0, 1)
                .flatten(0, 1),
        );
    });
    // A device of its own, which no other test compiles on.
    let device = Device::gpu().unwrap();
    let mut session = Session::new(&model.unwrap(), &device).unwrap();
    session.run([("x", random(&mut rng, &[1, 3, 1]))]).unwrap();
    let mut kernels_after = |shapes: [(usize, usize); 3]| {
        for (batch, time) in shapes {
            session
                .run([("x", random(&mut rng, &[batch, 3, time]))])
                .unwrap();
            assert_eq!(
                session.counters().uploaded_bytes,
                12 * (batch * time) as u64
            );
        }
        device.compiled_kernels().len()
    };
    let compiled = kernels_after([(2, 8), (32, 4), (1, 320)]);
    assert_eq!(kernels_after([(2, 7), (31, 4), (1, 319)]), compiled);
}

#[test]
fn a_layer_compiles_only_the_kernels_that_it_runs() {
    let device = Device::gpu().unwrap();
    run(&lstm(), &device, &sequences(4, &[4, 4])).unwrap();
    // The product of the inputs, and the step.
    assert_eq!(device.compiled_kernels().len(), 2);
}

#[test]
fn a_counted_loop_reads_back_once_and_its_memory_is_flat() {
    let model = Model::build(|g| {
        let (x, count) = (
            g.input("x", DType::F32, [50_000]),
            g.scalar_input("count", DType::I64),
        );
        g.output(
            "y",
            g.for_loop(count, x, |x, trip| {
                (g.if_else((trip % 2).equal(0), || x.sin(), || x + 0.25), ())
            })
            .0,
        );
    });
    let model = model.unwrap();
    let [short, long] = [10, 1000].map(|count| {
        counters(
            &model,
            &named([
                ("x", floats(&[0.5; 50_000])),
                ("count", Tensor::scalar(count)),
            ]),
        )
    });
    assert_eq!((long.readbacks, long.dispatches), (1, 1000));
    assert!(
        long.peak_bytes <= short.peak_bytes + (256 << 10),
        "{short:?} {long:?}"
    );
}

#[test]
fn a_decoder_of_64_trips_reads_back_at_most_10_times() {
    let model = Model::build(|g| {
        // Each token is followed by the next one.
        let next = g
            .range(70)
            .unsqueeze(1)
            .equal(g.range(70) - 1)
            .cast(DType::F32);
        let first = g
            .range(70)
            .equal(g.scalar_input("first", DType::I64))
            .cast(DType::F32);
        g.output(
            "tokens",
            greedy_search(g, first, Search::new(0, 64, 1000), |state, _| {
                (state.matmul(next), state.matmul(next))
            }),
        );
    });
    let (model, inputs) = (model.unwrap(), named([("first", Tensor::scalar(0))]));
    assert_eq!(
        check_devices(&model, &inputs)["tokens"],
        ints(&Vec::from_iter(1..64))
    );
    assert!(counters(&model, &inputs).readbacks <= 10);
}

#[test]
fn a_batched_cell_takes_one_dispatch_a_step_at_any_batch_size() {
    let cell = LstmCell::load(&weights(4, 3, 8, &[""])).unwrap();
    let one = Model::build(|g| {
        let zeros = g.zeros(DType::F32, [8]);
        let step = |state, x| {
            let state = cell.step(state, x);
            (state, state.0)
        };
        g.output(
            "y",
            g.scan(
                g.input("x", DType::F32, axes!["time", 3]),
                (zeros, zeros),
                step,
            )
            .1,
        );
    });
    let model = one.unwrap().batch(Batching::new().ragged("time")).unwrap();
    let cost = |batch: usize, time: usize| {
        let lengths: Vec<_> = (0..batch)
            .map(|index| (time / (1 + index % 3)) as i64)
            .collect();
        let counts = counters_on(
            &tuned(&gpu(), "never persistent"),
            &model,
            &named([
                ("x", random(&mut Rng::with_seed(0), &[batch, time, 3])),
                ("time_lengths", lengths.into()),
            ]),
        );
        (counts.dispatches, counts.readbacks)
    };
    assert_eq!(cost(40, 10), cost(3, 10));
    assert_eq!(cost(3, 30), (cost(3, 10).0 + 20, 1));
}

#[test]
fn a_long_call_is_split_across_submits_and_reports_its_progress() {
    let model = Model::build(|g| {
        g.output(
            "y",
            g.for_loop(5000, g.input("x", DType::F32, [2]), |x, _| (x + 1, ()))
                .0,
        )
    })
    .unwrap();
    let (sender, reports) = std::sync::mpsc::channel();
    let options =
        SessionOptions::new().on_progress(move |dispatches| sender.send(dispatches).unwrap());
    let device = tuned(&gpu(), "software, Direct rows");
    let mut session = Session::with_options(&model, &device, &options).unwrap();
    assert_eq!(
        session.run([("x", floats(&[0.0, 1.0]))]).unwrap()["y"],
        floats(&[5000.0, 5001.0])
    );
    assert_eq!(
        (session.counters().submits, reports.try_iter().collect()),
        (3, vec![2048, 4096])
    );
}

#[test]
fn threads_share_one_upload_of_the_weights() {
    let (model, inputs) = (lstm(), sequences(4, &[4, 2]));
    let expected = check_devices(&model, &inputs);
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                let mut session = Session::new(&model, &gpu()).unwrap();
                for _ in 0..10 {
                    assert_close(
                        &session.run(inputs.iter()).unwrap(),
                        &expected,
                        "in a thread",
                    );
                    assert_eq!(session.counters().uploaded_bytes, 4 * 4 * 2 * 3);
                }
            });
        }
    });
}

#[test]
fn one_sessions_output_is_anothers_input_without_leaving_the_device() {
    let model =
        Model::build(|g| g.output("y", g.input("x", DType::F32, ["n"]).reverse(0) * 2)).unwrap();
    let [mut first, mut second] = [(); 2].map(|()| Session::new(&model, &gpu()).unwrap());
    let kept = first.run_on_device([("x", floats(&[1.0, 2.0]))]).unwrap();
    assert_eq!(first.counters().readbacks, 0);
    first.run([("x", floats(&[7.0, 7.0]))]).unwrap();
    assert_eq!(
        second.run([("x", &kept["y"])]).unwrap()["y"],
        floats(&[4.0, 8.0])
    );
    assert_eq!(second.counters().uploaded_bytes, 0);
    assert_eq!(kept["y"].to_host().unwrap(), floats(&[4.0, 2.0]));
    assert_refused(
        Session::new(&model, &Device::cpu())
            .unwrap()
            .run([("x", &kept["y"])]),
        &["'x'", "another device"],
    );
}

fn own_device(required_limits: wgpu::Limits) -> (wgpu::Device, Device) {
    let descriptor = wgpu::DeviceDescriptor {
        required_limits,
        ..Default::default()
    };
    let (device, queue) =
        pollster::block_on(unspool_gpu_rnn::adapters()[0].request_device(&descriptor)).unwrap();
    (device.clone(), Device::from_wgpu(device, queue))
}

#[test]
fn a_programs_own_device_works_and_its_loss_is_an_error() {
    let (raw, device) = own_device(wgpu::Limits::default());
    let model = lstm();
    let inputs = sequences(4, &[4, 2]);
    let mut session = Session::new(&model, &device).unwrap();
    assert_close(
        &session.run(inputs.iter()).unwrap(),
        &run(&model, &Device::cpu(), &inputs).unwrap(),
        "own device",
    );
    raw.destroy();
    for result in [
        session.run(inputs.iter()),
        session.run(inputs.iter()),
        run(&lstm(), &device, &inputs),
    ] {
        assert_eq!(result.unwrap_err().kind(), ErrorKind::Device);
    }
}

#[test]
fn a_tensor_that_the_device_cannot_hold_is_an_error_and_the_session_goes_on() {
    let model =
        Model::build(|g| g.output("y", g.range(g.scalar_input("n", DType::I64)).sum(0))).unwrap();
    let mut session = Session::new(&model, &own_device(wgpu::Limits::default()).1).unwrap();
    assert_refused(
        session.run([("n", Tensor::scalar(100_000_000))]),
        &["800000000 bytes", "limit"],
    );
    assert_eq!(
        session.run([("n", Tensor::scalar(4))]).unwrap()["y"],
        Tensor::scalar(6_i64)
    );
}

#[test]
fn a_profile_accounts_for_every_dispatch() {
    let mut session = Session::new(&lstm(), &gpu()).unwrap();
    let Some(kernels) = profile(&mut session, sequences(6, &[6, 2])) else {
        return;
    };
    assert_eq!(
        kernels.iter().map(|kernel| kernel.dispatches).sum::<u64>(),
        7
    );
    assert!(
        kernels
            .iter()
            .any(|kernel| kernel.kernel.starts_with("step") && !kernel.time.is_zero())
    );
}

#[test]
fn an_input_on_the_device_may_be_a_size_or_be_collected_by_a_loop() {
    let first = Model::build(|g| g.output("n", g.input("x", DType::F32, ["n"]).argmax(0))).unwrap();
    let second = Model::build(|g| {
        let n = g.scalar_input("n", DType::I64);
        g.output("range", g.range(n));
        g.output("copies", g.for_loop(n, (), |(), _| ((), n)).1);
    });
    let kept = Session::new(&first, &gpu())
        .unwrap()
        .run_on_device([("x", floats(&[1.0, 2.0, 3.0]))])
        .unwrap();
    let outputs = Session::new(&second.unwrap(), &gpu())
        .unwrap()
        .run([("n", &kept["n"])])
        .unwrap();
    assert_eq!(
        [&outputs["range"], &outputs["copies"]].map(|output| output.to_vec::<i64>()),
        [[0, 1], [2, 2]]
    );
}

#[test]
fn all_sessions_and_streams_of_a_model_share_one_upload_of_its_weights() {
    let weights = weights(4, 50, 64, &["_l0"]);
    let model = Model::from_state_dict(&weights, &StateDictOptions::new()).unwrap();
    let smaller_matrix = 4 * 4 * 64 * 50;
    let input = |shape: &[usize]| ("input", random(&mut Rng::with_seed(0), shape));
    let uploaded = |inputs: NamedTensors| {
        let mut session = Session::new(&model, &gpu()).unwrap();
        session.run(inputs).unwrap();
        session.counters().uploaded_bytes
    };
    assert!(uploaded(named([input(&[2, 1, 50])])) > 2 * smaller_matrix);
    // Another set of inputs is another program.
    assert_eq!(
        uploaded(named([input(&[2, 1, 50]), ("lengths", ints(&[1]))])),
        4 * 2 * 50
    );

    let mut streams = Streams::new(&model, &gpu(), &StreamOptions::new()).unwrap();
    let [a, b] = [(); 2].map(|()| streams.open().unwrap());
    for steps in [2, 3] {
        streams
            .advance([(a, [input(&[2, 50])]), (b, [input(&[steps, 50])])], &[])
            .unwrap();
        assert!(streams.counters().uploaded_bytes < smaller_matrix / 10);
    }
}

#[test]
fn gathering_the_first_rows_copies_nothing_but_still_checks_their_number() {
    let model = Model::build(|g| {
        let x = g.input("x", DType::F32, axes![2, "n"]);
        g.output(
            "y",
            x.gather(1, g.range(g.scalar_input("count", DType::I64))) + 1,
        );
    });
    let model = model.unwrap();
    let x = Tensor::new([2, 3], vec![1.0_f32, 2.0, 3.0, 4.0, 5.0, 6.0]).unwrap();
    let inputs = |count: i64| named([("x", x.clone()), ("count", Tensor::scalar(count))]);
    assert_eq!(
        check_devices(&model, &inputs(2))["y"].to_vec::<f32>(),
        [2.0, 3.0, 5.0, 6.0]
    );
    // The range, and the sum.
    assert_eq!(counters(&model, &inputs(3)).dispatches, 2);
    for device in [gpu(), Device::cpu()] {
        assert_refused(run(&model, &device, &inputs(4)), &["index 3"]);
    }
}

#[test]
fn a_scatter_in_a_loop_does_not_copy_its_buffer() {
    let model = Model::build(|g| {
        let buffer = g.input("buffer", DType::F32, [3000, 40]);
        let filled = g.for_loop(
            g.scalar_input("count", DType::I64),
            buffer,
            |buffer, trip| {
                let row = (buffer.gather(0, trip) + 1).unsqueeze(0);
                let operands = [buffer, (trip + 1).expand([1, 40]), row];
                (Draft::of(buffer).apply(Op::Scatter(0, None), &operands), ())
            },
        );
        g.output("y", filled.0);
    });
    let model = model.unwrap();
    let inputs = |count: i64| {
        named([
            ("buffer", random(&mut Rng::with_seed(0), &[3000, 40])),
            ("count", Tensor::scalar(count)),
        ])
    };
    check_devices(&model, &inputs(5));
    let [few, many] = [5, 25].map(|count| counters(&model, &inputs(count)));
    // The sum, and the scatter.
    assert_eq!(many.dispatches - few.dispatches, 2 * 20);
    assert_eq!(many.readbacks, 1);
}

#[test]
fn after_warming_up_no_size_compiles_a_kernel() {
    let model = Model::build(|g| {
        let x = g.input("x", DType::F32, axes!["time", "batch", 3]);
        let y = Recurrent::load(&weights(3, 3, 4, &["_l0"]))
            .unwrap()
            .forward(x)
            .output;
        g.output("y", y.transpose(0, 1).flatten(0, 1).top_k(0, x.size(0)).0);
    });
    let device = Device::gpu().unwrap();
    let mut session = Session::new(&model.unwrap(), &device).unwrap();
    let inputs = |time, batch| [("x", random(&mut Rng::with_seed(0), &[time, batch, 3]))];
    session.warm_up(inputs(1, 1)).unwrap();
    let compiled = device.compiled_kernels().len();
    for (time, batch) in [(400, 1), (2, 4), (1, 700)] {
        session.run(inputs(time, batch)).unwrap();
    }
    assert_eq!(device.compiled_kernels().len(), compiled);
}

#[test]
fn a_full_sort_takes_a_dispatch_for_each_doubling_and_a_few_best_take_one() {
    let model = Model::build(|g| {
        let x = g.input("x", DType::F32, ["n"]);
        g.output("y", x.top_k(0, g.scalar_input("k", DType::I64)));
    });
    let model = model.unwrap();
    let inputs = |n, k: i64| {
        named([
            ("x", random(&mut Rng::with_seed(0), &[n])),
            ("k", Tensor::scalar(k)),
        ])
    };
    check_devices(&model, &inputs(100_000, 100_000));
    assert_eq!(counters(&model, &inputs(100_000, 100_000)).dispatches, 17);
    assert_eq!(counters(&model, &inputs(1000, 4)).dispatches, 1);
}

#[test]
fn one_long_sequence_among_short_ones_does_not_take_a_dispatch_for_each_step() {
    for gates in [3, 4] {
        let weights = weights(gates, 3, 64, &["_l0", "_l0_reverse"]);
        let model = Model::from_state_dict(&weights, &StateDictOptions::new()).unwrap();
        for short in [31, 200] {
            let lengths: Vec<_> = (0..short).map(|index| index % 5).chain([200]).collect();
            let inputs = sequences(200, &lengths);
            check_devices(&model, &inputs);
            let dispatches = counters(&model, &inputs).dispatches;
            // The inputs' product, some of the short sequences' steps, and the persistent kernel.
            // Hardware has threads enough to run them all in that.
            let least_steps = u64::from(gpu().under_each_tuning()[0].0 != "hardware");
            assert!(
                (1 + least_steps + 1..=1 + 4 + 1).contains(&dispatches),
                "{short}: {dispatches}"
            );
        }
    }
}
