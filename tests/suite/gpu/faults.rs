//! What real GPUs do and a software driver does not: abort work, or offer too little.

use unspool::{DType, Device, ErrorKind, Model, Session, wgpu};
use unspool_gpu_rnn::{GpuOptions, check_limits};
use unspool_ir::internal::DeviceInternals;

use crate::support::{assert_refused, floats};

fn aborting(submit: u64) -> Device {
    Device::open_gpu(GpuOptions {
        aborted_submit: Some(submit),
        ..GpuOptions::default()
    })
    .unwrap()
}

fn adding_one(times: i64) -> Model {
    let build = Model::build(|g| {
        let x = g.input("x", DType::F32, [2]);
        g.output("y", g.for_loop(times, x, |x, _| (x + 1, ())).0);
    });
    build.unwrap()
}

#[test]
fn whichever_submit_of_a_call_is_aborted_the_call_fails() {
    let model = adding_one(5000);
    let inputs = [("x", floats(&[0.0, 1.0]))];
    let mut spared = Session::new(&model, &aborting(u64::MAX)).unwrap();
    assert_eq!(
        spared.run(inputs.clone()).unwrap()["y"],
        floats(&[5000.0, 5001.0])
    );
    let submits = spared.counters().submits;
    assert!(submits >= 3);
    let call = |submit| Session::new(&model, &aborting(submit))?.run(inputs.clone());
    for submit in [1, 2, submits] {
        assert_refused(call(submit), &["did not run all the work"]);
    }
    assert!(call(submits + 1).is_ok());
}

#[test]
fn an_aborted_call_does_not_give_the_results_of_the_one_before() {
    let mut session = Session::new(&adding_one(1), &aborting(2)).unwrap();
    let mut call = || session.run([("x", floats(&[0.0, 1.0]))]);
    assert_eq!(call().unwrap()["y"], floats(&[1.0, 2.0]));
    for _ in 0..2 {
        assert_eq!(call().unwrap_err().kind(), ErrorKind::Device);
    }
}

#[test]
fn aborted_work_is_noticed_by_the_session_that_reads_its_results() {
    let mut session = Session::new(&adding_one(1), &aborting(1)).unwrap();
    let kept = session.run_on_device([("x", floats(&[0.0, 1.0]))]).unwrap();
    assert_refused(kept["y"].to_host(), &["did not run all the work"]);
}

#[test]
fn an_adapter_that_the_kernels_do_not_fit_is_refused_by_name() {
    let enough = wgpu::Limits::default();
    check_limits("Pebble", &enough).unwrap();
    let few_threads = wgpu::Limits {
        max_compute_invocations_per_workgroup: 128,
        ..enough.clone()
    };
    assert_refused(
        check_limits("Pebble", &few_threads),
        &["Pebble", "128 threads", "256"],
    );
    let few_buffers = wgpu::Limits {
        max_storage_buffers_per_shader_stage: 4,
        ..enough
    };
    assert_refused(
        check_limits("Pebble", &few_buffers),
        &["4 storage buffers", "8"],
    );
}
