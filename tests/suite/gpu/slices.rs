//! Every kernel cuts its work to a budget of time, and the parts add up to the whole.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, OnceLock, mpsc};
use std::time::Duration;

use fastrand::Rng;
use unspool::{
    Canceller, DType, Device, ErrorKind, Model, NamedTensors, Session, SessionOptions,
    StateDictOptions, StreamOptions, Streams, Var,
};
use unspool_gpu_rnn::GpuOptions;
use unspool_ir::internal::DeviceInternals;

use super::profile;
use crate::support::recurrent::weights;
use crate::support::{assert_close, floats, gpu, ints, named, random, run};

/// A device with a tiny budget.
static HURRIED: LazyLock<Device> = LazyLock::new(|| {
    // A GPU's budget holds forty times the work.
    let is_software = gpu().to_string().contains("software driver");
    let slice = Some(Duration::from_nanos(if is_software { 20_000 } else { 500 }));
    Device::open_gpu(GpuOptions {
        slice,
        ..GpuOptions::default()
    })
    .unwrap()
});

/// On a device with a tiny budget the result is the same, from more dispatches and submits.
#[track_caller]
pub(super) fn check_is_cut(what: &str, model: &Model, inputs: &NamedTensors) {
    let expected = run(model, &Device::reference(), inputs).unwrap();
    let [whole, cut] = [&gpu(), &HURRIED].map(|device| {
        let mut session = Session::new(model, device).unwrap();
        assert_close(&session.run(inputs.iter()).unwrap(), &expected, what);
        session.counters()
    });
    assert_eq!(whole.submits, 1, "{what}");
    assert!(
        cut.dispatches >= whole.dispatches + 3 && cut.submits >= 4,
        "{what}: {cut:?}"
    );
}

#[test]
fn each_kind_of_kernel_is_cut_to_the_budget() {
    type Function = fn(Var) -> Var;
    let functions: [(&str, Function); 8] = [
        ("elementwise", |x| x.abs() + 1),
        ("reduction", |x| x.max(1)),
        ("softmax", |x| x.log_softmax(1)),
        ("top k", |x| x.top_k(1, 9).1),
        ("top k of one lane", |x| x.max(0).top_k(0, 150).1),
        ("sort", |x| x.top_k(1, 200).1),
        ("product", |x| x.matmul(x.transpose(0, 1))),
        ("gather", |x| x.gather(0, x.argmax(0))),
    ];
    let inputs = named([("x", random(&mut Rng::with_seed(0), &[130, 200]))]);
    for (what, function) in functions {
        let model = Model::build(|g| g.output("y", function(g.input("x", DType::F32, [130, 200]))));
        check_is_cut(what, &model.unwrap(), &inputs);
    }
    let range = Model::build(|g| g.output("y", g.range(g.scalar_input("n", DType::I64))));
    check_is_cut(
        "range",
        &range.unwrap(),
        &named([("n", unspool::Tensor::scalar(30_000_i64))]),
    );
}

#[test]
fn recurrent_layers_are_cut_to_the_budget() {
    for (what, hidden, batch) in [("persistent", 32, 3), ("steps", 130, 70)] {
        let weights = weights(4, 3, hidden, &["_l0", "_l0_reverse"]);
        let model = Model::from_state_dict(&weights, &StateDictOptions::new()).unwrap();
        let time = 1 + 300 / batch;
        let lengths = Vec::from_iter((0..batch).map(|index| (time - index % 3) as i64));
        let input = random(&mut Rng::with_seed(0), &[time, batch, 3]);
        check_is_cut(
            what,
            &model,
            &named([("input", input), ("lengths", ints(&lengths))]),
        );
    }
}

#[test]
fn a_profile_keeps_its_submits_within_metals_command_buffers() {
    let model = Model::build(|g| {
        let x = g.input("x", DType::F32, [2]);
        g.output("y", g.for_loop(3000, x, |x, _| (x + 1, ())).0);
    });
    let mut session = Session::new(&model.unwrap(), &gpu()).unwrap();
    let Some(kernels) = profile(&mut session, named([("x", floats(&[0.0, 1.0]))])) else {
        return;
    };
    assert_eq!(
        kernels.iter().map(|kernel| kernel.dispatches).sum::<u64>(),
        3000
    );
    // Each timed dispatch is a pass, of up to three command buffers.
    assert!(3 * 3000 / session.counters().submits < 4096 / 3);
}

fn wide_lstm() -> Model {
    Model::from_state_dict(&weights(4, 3, 130, &["_l0"]), &StateDictOptions::new()).unwrap()
}

#[test]
fn one_long_kernel_reports_how_far_it_has_come() {
    let (sender, reports) = mpsc::channel();
    let options = SessionOptions::new()
        // A report is then due at each submit.
        .on_progress(|_| std::thread::sleep(Duration::from_millis(50)))
        .report_progress(move |progress| sender.send(progress.fraction.unwrap()).unwrap());
    let mut session = Session::with_options(&wide_lstm(), &HURRIED, &options).unwrap();
    session
        .run([("input", random(&mut Rng::with_seed(0), &[4, 1, 3]))])
        .unwrap();
    let fractions: Vec<f64> = reports.try_iter().collect();
    assert!(fractions.is_sorted(), "{fractions:?}");
    for part in [0.0..0.3, 0.3..0.6, 0.6..1.0] {
        assert!(
            fractions.iter().any(|done| part.contains(done)),
            "{fractions:?}"
        );
    }
}

#[test]
fn a_stream_advances_wholly_or_not_at_all_whichever_submit_is_cancelled() {
    let canceller = Arc::new(OnceLock::<Canceller>::new());
    let countdown = Arc::new(AtomicU64::new(0));
    let options = SessionOptions::new().on_progress({
        let (canceller, countdown) = (canceller.clone(), countdown.clone());
        move |_| {
            if countdown.fetch_sub(1, Ordering::Relaxed) == 1 {
                canceller.wait().cancel();
            }
        }
    });
    let mut streams = Streams::new(
        &wide_lstm(),
        &HURRIED,
        &StreamOptions::new().session(options),
    )
    .unwrap();
    canceller.set(streams.canceller()).unwrap();
    let all = [(); 16].map(|()| streams.open().unwrap());
    let chunk = random(&mut Rng::with_seed(0), &[1, 3]);
    let chunks = || all.map(|stream| (stream, [("input", chunk.clone())]));
    streams.advance(chunks(), &[]).unwrap();
    let before = streams.save(all[15]).unwrap();
    streams.advance(chunks(), &[]).unwrap();
    let submits = streams.counters().submits;
    let after = streams.save(all[15]).unwrap();

    let mut cancelled = 0;
    for submit in 1..=submits {
        streams.restore(all[15], &before).unwrap();
        countdown.store(submit, Ordering::Relaxed);
        let outcome = streams.advance(chunks(), &[]);
        countdown.store(0, Ordering::Relaxed);
        if let Err(error) = &outcome {
            assert_eq!(error.kind(), ErrorKind::Cancelled);
            cancelled += 1;
        }
        let expected = if outcome.is_ok() { &after } else { &before };
        assert_close(&streams.save(all[15]).unwrap(), expected, submit);
    }
    assert!(
        0 < cancelled && cancelled < submits,
        "{cancelled} of {submits}"
    );
}
