//! Cancelling, progress and threads, on both devices. A call here ends only if it is cancelled, so
//! nothing depends on how fast it runs.

use std::pin::Pin;
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::task::{Context, Waker};

use fastrand::Rng;
use unspool::{
    Builder, Canceller, DType, Device, ErrorKind, Model, NamedTensors, Progress, Session,
    SessionOptions, StateDictOptions, StreamOptions, Streams, Tensor, Var,
};

use crate::support::recurrent::weights;
use crate::support::{assert_close, assert_refused, devices, floats, named, random, run};

const ENDLESS: i64 = 1 << 40;

/// The input `x`, with one added `count` times.
fn counted_up(g: Builder<'_>) -> Var<'_> {
    let x = g.input("x", DType::F32, [2]);
    g.for_loop(g.scalar_input("count", DType::I64), x, |x, _| (x + 1, ()))
        .0
}

fn counter() -> Model {
    Model::build(|g| g.output("y", counted_up(g))).unwrap()
}

fn counting(count: i64) -> NamedTensors {
    named([("x", floats(&[0.0, 1.0])), ("count", Tensor::scalar(count))])
}

fn unbounded() -> SessionOptions {
    SessionOptions::new().max_trips(u64::MAX)
}

/// The first three reports of an endless call, the last of which cancels it.
fn three_reports(model: &Model, device: &Device, inputs: &NamedTensors) -> Vec<Progress> {
    let canceller = Arc::new(OnceLock::<Canceller>::new());
    let reports = Arc::new(std::sync::Mutex::new(Vec::new()));
    let options = unbounded().report_progress({
        let (canceller, reports) = (canceller.clone(), reports.clone());
        move |progress| {
            let mut reports = reports.lock().unwrap();
            reports.push(progress);
            if reports.len() == 3 {
                canceller.wait().cancel();
            }
        }
    });
    let mut session = Session::with_options(model, device, &options).unwrap();
    canceller.set(session.canceller()).unwrap();
    assert_eq!(
        session.run(inputs.iter()).unwrap_err().kind(),
        ErrorKind::Cancelled
    );
    let reports = reports.lock().unwrap().clone();
    assert_eq!(reports.len(), 3, "{device}");
    reports
}

#[test]
fn another_thread_cancels_a_call_and_the_session_goes_on() {
    for device in devices().into_iter().chain([Device::reference()]) {
        let (started, has_started) = mpsc::channel();
        let options = unbounded().report_progress(move |_| _ = started.send(()));
        let mut session = Session::with_options(&counter(), &device, &options).unwrap();
        let canceller = session.canceller();
        let stopper = std::thread::spawn(move || {
            has_started.recv().unwrap();
            canceller.cancel();
        });
        let error = session.run(counting(ENDLESS)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Cancelled, "{device}");
        stopper.join().unwrap();

        // Between calls it does nothing.
        session.canceller().cancel();
        assert_eq!(session.run(counting(3)).unwrap()["y"], floats(&[3.0, 4.0]));
    }
}

#[test]
fn a_counted_loop_reports_a_fraction_that_grows() {
    for device in devices() {
        let reports = three_reports(&counter(), &device, &counting(ENDLESS));
        let fractions: Vec<_> = reports
            .iter()
            .map(|report| report.fraction.unwrap())
            .collect();
        assert!(
            fractions.is_sorted() && fractions[0] < fractions[2] && fractions[2] < 0.01,
            "{device}: {fractions:?}"
        );
        assert!(reports.is_sorted_by_key(|report| report.elapsed));
        assert!(reports[2].remaining().unwrap() > reports[2].elapsed);
    }
}

#[test]
fn a_loop_that_ends_on_its_data_reports_no_fraction() {
    let model = Model::build(|g| {
        let x = g.input("x", DType::F32, [2]);
        g.output(
            "y",
            g.while_loop(x, |x| x.sum(0).ge(0.0), |x| (x + 1, ())).0,
        );
    });
    let model = model.unwrap();
    for device in devices() {
        let reports = three_reports(&model, &device, &named([("x", floats(&[0.0, 1.0]))]));
        assert!(
            reports.iter().all(|report| report.fraction.is_none()),
            "{device}"
        );
    }
}

#[test]
fn a_cancelled_call_leaves_its_streams_as_they_were() {
    let model = counter();
    for device in devices() {
        // It cancels once, since a later call that is slow enough reports too.
        let canceller = Arc::new(Mutex::new(None::<Canceller>));
        let options = unbounded().report_progress({
            let canceller = canceller.clone();
            move |_| _ = canceller.lock().unwrap().take().map(|it| it.cancel())
        });
        let options = StreamOptions::new().state("y", "x", None).session(options);
        let mut streams = Streams::new(&model, &device, &options).unwrap();
        let stream = streams.open().unwrap();
        let chunk = |count: i64| [(stream, [("count", Tensor::scalar(count))])];
        streams.advance(chunk(2), &[]).unwrap();

        *canceller.lock().unwrap() = Some(streams.canceller());
        let error = streams.advance(chunk(ENDLESS), &[]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Cancelled, "{device}");
        let other = streams.open().unwrap();
        let saved = streams.save(stream).unwrap();
        assert_eq!(saved["x"], floats(&[2.0, 2.0]), "{device}");
        streams.restore(other, &saved).unwrap();
        assert_eq!(streams.save(other).unwrap()["x"], saved["x"]);
    }
}

#[test]
fn any_number_of_threads_gives_the_same_results() {
    let weights = weights(4, 16, 48, &["_l0", "_l0_reverse"]);
    let model = Model::from_state_dict(&weights, &StateDictOptions::new()).unwrap();
    let inputs = named([("input", random(&mut Rng::with_seed(0), &[12, 20, 16]))]);
    let expected = run(&model, &Device::reference(), &inputs).unwrap();
    for device in devices() {
        let session = |threads| {
            Session::with_options(&model, &device, &SessionOptions::new().threads(threads))
        };
        for threads in [1, 2, 5] {
            let outputs = session(threads).unwrap().run(inputs.iter()).unwrap();
            assert_close(
                &outputs,
                &expected,
                format_args!("{device}, {threads} threads"),
            );
        }
        assert_refused(session(1025), &["1025 threads", "1024"]);
    }
}

/// Gives each of some endless calls three turns on this thread. They must suit any executor.
fn take_turns<T>(calls: &mut [Pin<Box<impl Future<Output = T> + Send>>]) {
    for _ in 0..3 {
        for call in &mut *calls {
            let context = &mut Context::from_waker(Waker::noop());
            assert!(call.as_mut().poll(context).is_pending());
        }
    }
}

#[test]
fn async_calls_share_a_thread_and_may_be_dropped() {
    for device in devices() {
        let session = || Session::with_options(&counter(), &device, &unbounded()).unwrap();
        let mut sessions = [session(), session()];
        take_turns(
            &mut sessions
                .each_mut()
                .map(|session| Box::pin(session.run_async(counting(ENDLESS)))),
        );
        let outputs = pollster::block_on(sessions[0].run_async(counting(3))).unwrap();
        assert_eq!(outputs["y"], floats(&[3.0, 4.0]), "{device}");
        assert_eq!(sessions[1].run(counting(3)).unwrap(), outputs, "{device}");

        let batched = counter().batch(unspool::Batching::new()).unwrap();
        let mut session = Session::with_options(&batched, &device, &unbounded()).unwrap();
        take_turns(&mut [Box::pin(
            session.run_examples_async([counting(ENDLESS)], &[]),
        )]);
        let results =
            pollster::block_on(session.run_examples_async([counting(1), counting(3)], &[]));
        assert_eq!(results.unwrap()[1], outputs, "{device}");
    }
}

#[test]
fn a_dropped_async_call_leaves_streams_as_they_were() {
    for device in devices() {
        let options = StreamOptions::new()
            .state("y", "x", None)
            .session(unbounded());
        let mut streams = Streams::new(&counter(), &device, &options).unwrap();
        let stream = streams.open().unwrap();
        let chunk = |count: i64| [(stream, named([("count", Tensor::scalar(count))]))];
        pollster::block_on(streams.advance_async(chunk(2), &[])).unwrap();
        take_turns(&mut [Box::pin(streams.advance_async(chunk(ENDLESS), &[]))]);
        let saved = pollster::block_on(streams.save_async(stream)).unwrap();
        assert_eq!(saved["x"], floats(&[2.0, 2.0]), "{device}");
    }
}
