//! Lowering and the executor, on a back end that stands in for a GPU.

mod remote;

use std::sync::Arc;

use expect_test::expect;
use unspool_ir::internal::BuilderInternals;
use unspool_ir::{
    Builder, DType, Draft, ErrorKind, Graph, Labels, Op, Result, Tensor, Trip, Var, axes,
};

use crate::execute::Pause;
use crate::{Backend, Bounds, Executor, Program, Value, Watch, block_on};
use remote::Remote;

fn graph(build: impl for<'g> FnOnce(Builder<'g>, &'g Draft) -> Var<'g>) -> Arc<Graph> {
    let draft = Draft::new(Labels::Trusted);
    let g = Builder::for_draft(&draft);
    g.output("y", build(g, &draft));
    Arc::new(draft.finish().unwrap())
}

fn executor(graph: Arc<Graph>) -> Executor<Remote> {
    Executor::new(
        Arc::new(Program::new(&Remote::default(), graph)),
        Bounds::default(),
    )
}

/// The one output, and the back end with its counts.
fn run(executor: &mut Executor<Remote>, inputs: &[Tensor]) -> Result<(Tensor, Remote)> {
    let mut remote = Remote::default();
    let inputs = inputs.iter().cloned().map(Value::Host).collect();
    let output = match block_on(executor.run(&mut remote, inputs, &Watch::default()))?.remove(0) {
        Value::Host(tensor) => tensor,
        Value::Device(view) => block_on(remote.read(&[view]))?.checked()?.remove(0),
    };
    Ok((output, remote))
}

/// A cell over the rows of `x`, which halves its state on the odd steps.
fn cell() -> Arc<Graph> {
    graph(|g, draft| {
        let x = g.input("x", DType::F32, axes!["time", 1, 2]);
        let weights = g.tensor(Tensor::new([2, 2], vec![1.0_f32, 0.0, 1.0, 1.0]).unwrap());
        let zeros = g.tensor(Tensor::zeros(DType::F32, [1, 2]).unwrap());
        draft.repeat(x.size(0), draft.flag(true), &[zeros], |trip, state| {
            let step = x.gather(0, trip);
            let h = (state[0].matmul(weights) + step).relu();
            let is_odd = (trip % 2).equal(1);
            let next = draft.lenient_branch(is_odd, |odd| vec![if odd { h * 0.5 } else { h }]);
            Trip {
                condition: draft.flag(true),
                carried: next,
                collected: vec![h + 1.0],
            }
        })[1]
    })
}

#[test]
fn a_schedule_is_flat_fused_and_frees_each_value_after_its_last_use() {
    let expected = expect![[r#"
        0: host %0: int64[] = Size<0>(%x)
        1: enter %1: float32[1, 2], %2: float32[time, 1, 2] = Loop(%0, true, float32[1, 2] [0.0, 0.0]) | frees %0
        2: trip %3: int64[], %4: float32[1, 2], or go to 15
        3: kernel %5: float32[1, 2] = Gather<0>(%x, %3)
        4: host %6: int64[] = Rem(%3, 2) | frees %3
        5: host %7: bool[] = Equal(%6, 1) | frees %6
        6: kernel %8: float32[1, 2] = MatMul(%4, float32[2, 2] [1.0, 0.0, 1.0, 1.0]) then map(%5) { v0 = Add(product, x0); v1 = Relu(v0); store v1 } | frees %4, %5
        7: unless %7 go to 11
        8: release | frees %7
        9: kernel %9: float32[1, 2] = map(%8, 0.5) { v0 = Mul(x0, s0); store v0 }
        10: join %10: float32[1, 2] = %9; go to 13 | frees %9
        11: release | frees %7
        12: join %10: float32[1, 2] = %8; go to 13
        13: kernel %11: float32[1, 2] = map(%8, 1.0) { v0 = Add(x0, s0); store v0 } | frees %8
        14: yield true, %10, %11; go to 2 | frees %10, %11
        15: release | frees %x, %1
        16: return %2 | frees %2
    "#]];
    expected.assert_eq(&executor(cell()).program().schedule().to_string());
}

#[test]
fn an_executor_binds_again_when_the_sizes_change() {
    let mut executor = executor(cell());
    let ones = |time: usize| Tensor::new([time, 1, 2], vec![1.0_f32; 2 * time]).unwrap();
    let all = [2.0, 2.0, 4.0, 3.0, 4.5, 3.0];
    for time in [3, 0, 2, 3] {
        let (y, remote) = run(&mut executor, &[ones(time)]).unwrap();
        assert_eq!(
            (y.shape(), &y.to_vec::<f32>()[..]),
            (&[time, 1, 2][..], &all[..2 * time])
        );
        // Every row after the first is written in its place.
        assert_eq!(remote.copied_elements, 2 * time.min(1));
    }
}

/// Counts down on the device while the count is above `stop`, and divides by it on the way.
fn countdown() -> Arc<Graph> {
    graph(|g, draft| {
        let stop = g.scalar_input("stop", DType::F32);
        let first = g.input("first", DType::F32, [1]);
        draft.repeat(draft.int(100), draft.flag(true), &[first], |_, count| {
            let quotient = g.constant(60_i64) / count[0].cast(DType::I64);
            let next = count[0] - 1.0;
            Trip {
                condition: next.squeeze(0).gt(stop),
                carried: vec![next],
                collected: vec![quotient],
            }
        })[1]
    })
}

#[test]
fn trips_past_the_end_are_forgotten_with_their_faults() {
    let mut executor = executor(countdown());
    let from_three = |stop: f32| [Tensor::scalar(stop), Tensor::from([3.0_f32])];
    let (y, remote) = run(&mut executor, &from_three(0.0)).unwrap();
    assert_eq!((y.to_vec::<i64>(), remote.reads), (vec![20, 30, 60], 2));
    let error = run(&mut executor, &from_three(-1.0)).err().unwrap();
    assert!(error.to_string().contains("division by zero"), "{error}");
    assert_eq!(
        run(&mut executor, &from_three(1.0))
            .unwrap()
            .0
            .to_vec::<i64>(),
        [20, 30]
    );
}

#[test]
fn the_executor_pauses_for_a_read_instead_of_waiting() {
    let (mut executor, mut remote, watch) =
        (executor(countdown()), Remote::default(), Watch::default());
    let inputs = [Tensor::scalar(0.0_f32), Tensor::from([8.0_f32])];
    executor.start(inputs.map(Value::Host).into(), &watch);
    let mut reads = 0;
    let outputs = loop {
        match executor.resume(&mut remote, &watch).unwrap() {
            Pause::Done(outputs) => break outputs,
            Pause::NeedsRead(download) => {
                reads += 1;
                executor.supply(download).unwrap();
            }
            Pause::Yield => {}
        }
    };
    assert_eq!((outputs[0].shape(), reads), (&[8, 1][..], 2));
}

#[test]
fn a_cancelled_run_leaves_the_executor_usable() {
    let mut executor = executor(countdown());
    let inputs = [Tensor::scalar(0.0_f32), Tensor::from([2.0_f32])];
    let watch = Watch::default();
    watch.cancel();
    let cancelled = block_on(executor.run(
        &mut Remote::default(),
        inputs.clone().map(Value::Host).into(),
        &watch,
    ));
    assert_eq!(cancelled.err().unwrap().kind(), ErrorKind::Cancelled);
    assert_eq!(
        run(&mut executor, &inputs).unwrap().0.to_vec::<i64>(),
        [30, 60]
    );
}

#[test]
fn a_carried_buffer_is_updated_in_place_even_in_a_branch_and_beside_a_view_of_it() {
    let shift = graph(|g, draft| {
        let buffer = g.input("buffer", DType::F32, axes!["rows", 64]);
        draft.repeat(
            buffer.size(0) - 1,
            draft.flag(true),
            &[buffer],
            |trip, buffer| {
                let written = draft.lenient_branch(trip.lt(50), |writes| match writes {
                    true => {
                        let row = buffer[0].gather(0, trip).unsqueeze(0);
                        vec![draft.apply(
                            Op::Scatter(0, None),
                            &[buffer[0], (trip + 1).expand([1, 64]), row],
                        )]
                    }
                    false => buffer.to_vec(),
                });
                Trip {
                    condition: draft.flag(true),
                    carried: written,
                    collected: vec![],
                }
            },
        )[0]
    });
    let input = Tensor::from_iter((0..6400).map(|index| (index / 64) as f32))
        .reshape([100, 64])
        .unwrap();
    let (y, remote) = run(&mut executor(shift), std::slice::from_ref(&input)).unwrap();
    let expected = input
        .to_vec::<f32>()
        .into_iter()
        .map(|row| if row <= 50.0 { 0.0 } else { row });
    assert_eq!(y.to_vec::<f32>(), Vec::from_iter(expected));
    assert_eq!(remote.copied_elements, 50 * 64);
}
