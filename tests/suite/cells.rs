//! Loops that are compiled equal the oracle's plain ones, however they were written.

use fastrand::Rng;
use unspool::{Batching, Builder, DType, Device, Model, Session, Var, axes, for_bindings};

use crate::support::cells::{self, FEATURES};
use crate::support::{assert_close, check_devices, devices, ints, named, random, reloaded, run};

fn report(model: &Model) -> String {
    for_bindings::loops(model, &Device::cpu())
        .unwrap()
        .join("\n")
}

#[test]
fn random_cells_are_compiled_and_equal_the_plain_loop() {
    for seed in 0..120 {
        let (one, rng) = (cells::model(seed, true), &mut Rng::with_seed(seed));
        assert!(
            report(&one).ends_with(": compiled"),
            "seed {seed}: {}",
            report(&one)
        );
        let sequences = [5, 0, 12, 1, 5, 3, 0, 2].map(|length| random(rng, &[length, FEATURES]));
        let alone = |x: &unspool::Tensor| named([("x", x.clone())]);
        let expected = sequences
            .each_ref()
            .map(|x| run(&one, &Device::reference(), &alone(x)).unwrap());
        assert_close(
            &run(&one, &Device::cpu(), &alone(&sequences[0])).unwrap(),
            &expected[0],
            seed,
        );

        let batched = one.batch(Batching::new().ragged("time")).unwrap();
        let [gpu, cpu] = devices();
        let mut trials = vec![(batched.clone(), cpu.clone())];
        trials.extend((seed % 3 == 0).then(|| (reloaded(&batched), cpu)));
        trials.extend((seed % 5 == 0).then_some((batched, gpu)));
        for (trial, (model, device)) in trials.iter().enumerate() {
            let results = Session::new(model, device)
                .unwrap()
                .run_sequences(&sequences)
                .unwrap();
            for (at, (got, expected)) in results.iter().zip(&expected).enumerate() {
                assert_close(
                    got,
                    expected,
                    format_args!("seed {seed}, trial {trial}, sequence {at}"),
                );
            }
        }
    }
}

#[test]
fn a_loop_over_a_batch_of_any_size_is_compiled_with_its_masks() {
    let rng = &mut Rng::with_seed(0);
    let model = Model::build(|g| {
        let x = g.input("x", DType::F32, axes!["time", "batch", 3]);
        let lengths = g.input("lengths", DType::I64, ["batch"]);
        let weights = g.tensor(random(rng, &[3, 3]));
        let start = g.zeros(DType::F32, unspool::sizes![x.size(1), 3]);
        let results = g.for_loop(x.size(0), start, |h, trip| {
            let next = (h.matmul(weights) + x.gather(0, trip)).tanh();
            (trip.lt(lengths).unsqueeze(1).select(next, h), next)
        });
        g.output("y", results);
    })
    .unwrap();
    assert!(report(&model).ends_with(": compiled"), "{}", report(&model));
    for (time, lengths) in [(6, &[6, 0, 2][..]), (0, &[0]), (4, &[])] {
        let x = random(rng, &[time, lengths.len(), 3]);
        check_devices(&model, &named([("x", x), ("lengths", ints(lengths))]));
    }
}

/// The forward algorithm of a CRF, over Python's `range(1, time)`.
#[test]
fn a_loop_that_starts_at_the_second_step_is_compiled() {
    let rng = &mut Rng::with_seed(0);
    let one = Model::build(|g| {
        let x = g.input("x", DType::F32, axes!["time", 3]);
        let transitions = g.tensor(random(rng, &[3, 3]));
        let trips = (x.size(0) - 1).maximum(0);
        let results = g.for_loop(trips, x.gather(0, 0), |scores, trip| {
            let arriving = (scores.unsqueeze(1) + transitions).exp().sum(0).log();
            let next = arriving + x.gather(0, trip + 1);
            (next, next)
        });
        g.output("y", results);
    })
    .unwrap();
    assert!(report(&one).ends_with(": compiled"), "{}", report(&one));
    let sequences = [5, 1, 2, 9].map(|length| random(rng, &[length, 3]));
    let expected = sequences
        .each_ref()
        .map(|x| check_devices(&one, &named([("x", x.clone())])));
    let batched = one.batch(Batching::new().ragged("time")).unwrap();
    for device in devices() {
        let mut session = Session::new(&batched, &device).unwrap();
        let results = session.run_sequences(&sequences).unwrap();
        assert_eq!(results.len(), expected.len());
        for (got, expected) in results.iter().zip(&expected) {
            assert_close(got, expected, &device);
        }
    }
}

#[test]
fn a_loop_over_all_but_the_first_step_is_compiled() {
    let one = Model::build(|g| {
        let x = g.input("x", DType::F32, axes!["time", 3]);
        let rest = x.slice(0, 1, i64::MAX);
        let results = g.for_loop(rest.size(0), x.gather(0, 0), |h, trip| {
            let next = (h + rest.gather(0, trip)).tanh();
            (next, next)
        });
        g.output("y", results);
    })
    .unwrap();
    assert!(report(&one).ends_with(": compiled"), "{}", report(&one));
    check_devices(
        &one,
        &named([("x", random(&mut Rng::with_seed(0), &[5, 3]))]),
    );
}

#[test]
fn a_step_whose_plan_would_not_fit_in_memory_stays_a_loop() {
    let one = Model::build(|g| {
        let x = g.input("x", DType::F32, axes!["time", 1024, 1024]);
        let (last, _) = g.scan(x, x.gather(0, 0), |h, row| {
            ((0..40).fold(h, |h, _| (h + row).tanh()), ())
        });
        g.output("y", last);
    })
    .unwrap();
    assert!(
        report(&one).contains("one step holds more than"),
        "{}",
        report(&one)
    );
}

#[test]
fn a_loop_that_fills_a_buffer_is_still_compiled_in_its_batched_file() {
    let one = Model::build(|g| {
        let x = g.input("x", DType::F32, axes!["time", 3]);
        let start = (g.zeros(DType::F32, [3]), g.zeros(DType::F32, x.sizes()));
        let ((_, buffer), ()) = g.for_loop(x.size(0), start, |(h, buffer), trip| {
            let h = (h + x.gather(0, trip)).tanh();
            (
                (h, buffer.scatter(0, trip.expand([1, 3]), h.unsqueeze(0))),
                (),
            )
        });
        g.output("y", buffer);
    })
    .unwrap();
    let batched = reloaded(&one.batch(Batching::new().ragged("time")).unwrap());
    let (how, _) = for_bindings::examples(&batched, &Device::cpu())
        .unwrap()
        .unwrap();
    assert_eq!(how, "joined");
    let x = random(&mut Rng::with_seed(0), &[3, 5, 3]);
    check_devices(
        &batched,
        &named([("x", x), ("time_lengths", ints(&[5, 0, 2]))]),
    );
}

#[test]
fn a_wide_input_of_a_recurrence_is_never_stored() {
    const TIME: usize = 200;
    const CHANNELS: usize = 64;
    const STATE: usize = 64;
    let rng = &mut Rng::with_seed(0);
    let model = Model::build(|g| {
        let x = g.input("x", DType::F32, axes!["time", CHANNELS]);
        let decays = (x.unsqueeze(2) * g.tensor(random(rng, &[CHANNELS, STATE]))).sigmoid();
        let start = g.zeros(DType::F32, [CHANNELS, STATE]);
        let (_, y) = g.scan(decays, start, |h, decay| (h * decay + 1.0, h.sum(1)));
        g.output("y", y);
    })
    .unwrap();
    let inputs = named([("x", random(rng, &[TIME, CHANNELS]))]);
    check_devices(&model, &inputs);
    for device in devices() {
        let mut session = Session::new(&model, &device).unwrap();
        session.run(inputs.iter()).unwrap();
        let peak = session.counters().peak_bytes;
        assert!(
            peak < (TIME * CHANNELS * STATE) as u64,
            "{device}: {peak} bytes"
        );
    }
}

#[test]
fn a_loop_that_is_not_compiled_says_why_and_still_runs() {
    type Body = for<'g> fn(Builder<'g>, Var<'g>) -> Var<'g>;
    let cases: [(Body, &str); 4] = [
        (
            |g, x| {
                g.while_loop(x, |x| x.abs().sum(0).sum(0).lt(9.0), |x| (x * 2.0, ()))
                    .0
            },
            "a condition ends it",
        ),
        (
            |g, x| g.for_loop(3, x, |x, _| (x.tanh(), ())).0,
            "its trips are not the steps of a sequence",
        ),
        (
            |g, x| g.scan(x, x.sum(0), |h, x| ((h + x).cumsum(0), ())).0,
            "its state goes through CumSum",
        ),
        (
            |g, x| g.scan(x, x, |h, x| (h.softmax(0) + x, ())).0,
            "mixes an axis whose size is not fixed",
        ),
    ];
    for (body, reason) in cases {
        let model =
            Model::build(|g| g.output("y", body(g, g.input("x", DType::F32, axes!["time", 2]))))
                .unwrap();
        assert!(report(&model).contains(reason), "{}", report(&model));
        check_devices(
            &model,
            &named([("x", random(&mut Rng::with_seed(0), &[3, 2]))]),
        );
    }
}
