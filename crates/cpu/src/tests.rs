//! Each tuned kernel against the oracle, on sizes that reach its tiles, blocks and threads.

use std::sync::Arc;

use fastrand::Rng;
use unspool_ir::internal::BuilderInternals;
use unspool_ir::{
    Activation, Builder, Cell, DType, Direction, Draft, Labels, Lanes, Op, Pooling, Real,
    Recurrent, RecurrentOperands, Reduction, Scan, Tensor, Var, Window,
};
use unspool_runtime::{Bounds, Executor, Program, Value, Watch, block_on};

use crate::{Cpu, Threads, check_scan};

/// Makes random operands: constants, or inputs that lie in memory in a random order.
struct Operands<'g> {
    g: Builder<'g>,
    draft: &'g Draft,
    rng: Rng,
    inputs: Vec<Tensor>,
}

impl<'g> Operands<'g> {
    fn random(&mut self, shape: &[usize], scale: f32) -> Tensor {
        let values = (0..shape.iter().product()).map(|_| (2.0 * self.rng.f32() - 1.0) * scale);
        Tensor::new(shape, values.collect()).unwrap()
    }

    fn input(&mut self, shape: &[usize], scale: f32) -> Var<'g> {
        let mut order: Vec<_> = (0..shape.len()).collect();
        if self.rng.bool() {
            self.rng.shuffle(&mut order);
        }
        let stored: Vec<_> = order.iter().map(|&axis| shape[axis]).collect();
        let tensor = self.random(&stored, scale);
        let mut x = self
            .g
            .input(&format!("x{}", self.inputs.len()), DType::F32, stored);
        self.inputs.push(tensor);
        if self.rng.u8(..4) == 0 {
            x = x.reverse(self.rng.usize(..shape.len()));
        }
        let places = (0..shape.len()).filter_map(|axis| order.iter().position(|&own| own == axis));
        self.draft.apply(Op::Transpose(places.collect()), &[x])
    }

    fn weights(&mut self, shape: &[usize], scale: f32) -> Var<'g> {
        match self.rng.bool() {
            true => self.g.tensor(self.random(shape, scale)),
            false => self.input(shape, scale),
        }
    }

    fn size(&mut self, sizes: &[usize]) -> usize {
        sizes[self.rng.usize(..sizes.len())]
    }
}

fn check(seeds: u64, build: impl for<'g> Fn(&mut Operands<'g>) -> Vec<Var<'g>>) {
    let watch = Arc::new(Watch::default());
    // One back end for all, so that results land in memory that earlier ones have used.
    let mut cpu = Cpu::new(Threads::exactly(3).unwrap(), Arc::default(), watch.clone());
    for seed in 0..seeds {
        let draft = Draft::new(Labels::Trusted);
        let g = Builder::for_draft(&draft);
        let mut operands = Operands {
            g,
            draft: &draft,
            rng: Rng::with_seed(seed),
            inputs: vec![],
        };
        for (index, output) in build(&mut operands).into_iter().enumerate() {
            g.output(&format!("y{index}"), output);
        }
        let (inputs, graph) = (operands.inputs, Arc::new(draft.finish().unwrap()));
        let oracle = unspool_oracle::Program::new(graph.clone());
        let expected = oracle
            .run(inputs.clone(), Bounds::default(), &|| Ok(()))
            .unwrap()
            .0;
        let mut executor = Executor::new(
            Arc::new(Program::new(&cpu, graph.clone())),
            Bounds::default(),
        );
        let inputs = inputs.into_iter().map(Value::Host).collect();
        let outputs = block_on(executor.run(&mut cpu, inputs, &watch));
        for (output, expected) in outputs.unwrap().into_iter().zip(expected) {
            let Value::Device(view) = output else {
                panic!("a kernel computes this")
            };
            let (got, expected) = (cpu.take(view).unwrap(), expected.tensors().remove(0));
            assert_eq!(
                (got.dtype(), got.shape()),
                (expected.dtype(), expected.shape())
            );
            let (got, expected) = (got.to_vec::<f64>(), expected.to_vec::<f64>());
            let scale = expected
                .iter()
                .fold(0.0, |largest: f64, x| largest.max(x.abs()));
            let is_close = got
                .iter()
                .zip(&expected)
                .all(|(a, b)| (a - b).abs() <= 1e-5 * scale);
            assert!(is_close, "seed {seed}:\n{graph}");
        }
    }
}

#[test]
fn expressions_read_any_views_and_store_several_types() {
    check(30, |operands| {
        let shape = [
            operands.size(&[1, 3, 70]),
            operands.size(&[1, 20]),
            operands.size(&[2, 45]),
        ];
        let x = operands.input(&shape, 4.0);
        let row = operands.input(&shape[2..], 1.0);
        let column = operands.input(&[shape[0], 1, 1], 1.0);
        let mixed = (x * row).tanh() + x.gt(column).select(x.sigmoid(), column.exp()) * 0.5;
        let count = (x * 30.0).floor().cast(DType::I8) * 3 / 2;
        vec![mixed, count, x.lt(row), operands.g.concat(1, &[mixed, x])]
    });
}

#[test]
fn products_of_any_stacks_end_in_their_expression() {
    check(60, |operands| {
        let rows = operands.size(&[1, 2, 7, 15, 200]);
        let depth = operands.size(&[0, 1, 33, 600]);
        let columns = operands.size(&if rows < 15 {
            [1, 17, 64, 1000]
        } else {
            [1, 5, 17, 32]
        });
        let stack = if depth == 600 { 1 } else { 3 };
        let [a_stack, b_stack] =
            [(); 2].map(|()| [operands.size(&[1, 2]), operands.size(&[1, stack])]);
        let a = operands.input(&[a_stack[0], a_stack[1], rows, depth], 1.0);
        let b = operands.weights(&[b_stack[0], b_stack[1], depth, columns], 1.0);
        let bias = operands.input(&[columns], 1.0);
        let product = a.matmul(b);
        vec![if operands.rng.bool() {
            (product + bias).relu()
        } else {
            product
        }]
    });
}

#[test]
fn convolution_and_pooling_take_any_window() {
    check(60, |operands| {
        let axes = operands.size(&[1, 2]);
        let mut sizes =
            |choices: &[usize]| Vec::from_iter((0..axes).map(|_| operands.size(choices)));
        let (kernel, spatial) = (sizes(&[1, 2, 3]), sizes(&[5, 12]));
        let pads = sizes(&[0, 0, 2])
            .into_iter()
            .zip(sizes(&[0, 0, 1]))
            .collect();
        let window = Box::new(Window {
            strides: sizes(&[1, 2]),
            dilations: sizes(&[1, 1, 2]),
            pads,
        });
        let groups = operands.size(&[1, 1, 2, 19]);
        let (channels, filters) = match groups {
            19 => (1, operands.size(&[1, 1, 2])),
            _ => (operands.size(&[1, 9]), operands.size(&[1, 18])),
        };
        let x = operands.input(&[&[2, groups * channels], &spatial[..]].concat(), 1.0);
        let weights = operands.weights(&[&[groups * filters, channels], &kernel[..]].concat(), 1.0);
        let bias = operands.weights(&[groups * filters], 1.0);
        let conv = operands.draft.apply(
            Op::Conv {
                window: window.clone(),
                groups,
            },
            &[x, weights, bias],
        );
        let pool = operands.draft.apply(
            Op::Pool {
                kind: Pooling::Mean,
                kernel,
                window,
            },
            &[x],
        );
        let largest = Op::Pool {
            kind: Pooling::Max,
            kernel: vec![3; axes],
            window: Box::new(Window::dense(axes)),
        };
        vec![conv.relu(), pool, operands.draft.apply(largest, &[x])]
    });
}

#[test]
fn the_best_of_a_lane_is_found_among_ties_and_nans() {
    check(24, |operands| {
        let shape = [9, operands.size(&[1, 7, 16, 70, 200])];
        let x = operands.input(&shape, 5.0).floor();
        let nans = operands.input(&shape, 1.0).gt(0.98);
        let x = nans.select(f32::NAN, x);
        let apply = |function| operands.draft.apply(Op::Lanes(1, function), &[x]);
        let mut outputs = Vec::new();
        for (largest, reduction) in [(true, Reduction::Max), (false, Reduction::Min)] {
            outputs.extend([true, false].map(|last| apply(Lanes::ArgBest { largest, last })));
            let best = apply(Lanes::Reduce(reduction));
            outputs.push(best.equal(best).select(best, 99.0));
        }
        outputs
    });
}

#[test]
fn lanes_and_gathers_work_on_any_axis() {
    check(24, |operands| {
        let shape = [
            operands.size(&[1, 40]),
            operands.size(&[3, 17]),
            operands.size(&[1, 130]),
        ];
        let x = operands.input(&shape, 5.0);
        let axis = operands.size(&[0, 1, 2]);
        let functions = [
            Lanes::Softmax { log: false },
            Lanes::Softmax { log: true },
            Lanes::Normalize {
                epsilon: Real(1e-5),
            },
            Lanes::Reduce(Reduction::Sum),
            Lanes::Reduce(Reduction::Max),
            Lanes::Reduce(Reduction::Min),
        ];
        let mut outputs = functions
            .map(|function| operands.draft.apply(Op::Lanes(axis, function), &[x]))
            .to_vec();
        let size = shape[axis] as i64;
        let indices = Tensor::from_iter((0..60).map(|_| operands.rng.i64(-size..size)));
        for indices in [indices.reshape([5, 12]).unwrap(), indices] {
            outputs.push(x.gather(axis, operands.g.tensor(indices)));
        }
        outputs
    });
}

fn recurrent<'g>(
    operands: &mut Operands<'g>,
    batch: usize,
    units: usize,
    is_plain: bool,
) -> Vec<Var<'g>> {
    let cells = [
        Cell::Rnn,
        Cell::Gru {
            linear_before_reset: true,
        },
        Cell::Gru {
            linear_before_reset: false,
        },
        Cell::Lstm {
            input_forget: false,
        },
        Cell::Lstm {
            input_forget: !is_plain,
        },
    ];
    let cell = cells[operands.rng.usize(..cells.len())];
    let direction =
        [Direction::Forward, Direction::Reverse, Direction::Both][operands.rng.usize(..3)];
    let mut layer = Recurrent::new(cell, direction);
    let [peeps, projects, clips, has_state] = [(); 4].map(|()| operands.rng.bool());
    layer.batch_first = operands.rng.bool();
    if clips && !is_plain {
        layer.clip = Some(Real(0.7));
        layer.activations[0] = Activation::Softsign;
    }
    let (time, features, directions) = (6, 5, direction.count());
    let projects = projects && cell.is_lstm() && !is_plain;
    let width = if projects {
        operands.size(&[3, 40])
    } else {
        units
    };
    let rows = cell.gates() * units;
    let x_shape = if layer.batch_first {
        [batch, time, features]
    } else {
        [time, batch, features]
    };
    let lengths = Tensor::from_iter((0..batch).map(|_| operands.rng.i64(0..=time as i64)));
    let given = RecurrentOperands {
        x: operands.input(&x_shape, 1.0),
        input_weights: operands.weights(&[directions, rows, features], 0.5),
        hidden_weights: operands.weights(&[directions, rows, width], 0.1),
        bias: Some(operands.weights(&[directions, 2 * rows], 0.5)),
        lengths: Some(operands.g.tensor(lengths)),
        h0: has_state.then(|| operands.input(&[directions, batch, width], 1.0)),
        c0: (has_state && cell.is_lstm()).then(|| operands.input(&[directions, batch, units], 1.0)),
        peepholes: (peeps && cell.is_lstm())
            .then(|| operands.weights(&[directions, 3 * units], 0.5)),
        projection: projects.then(|| operands.weights(&[directions, width, units], 0.3)),
    };
    operands.draft.recurrent(&layer, given)
}

#[test]
fn every_cell_runs_ragged_batches_in_tasks() {
    check(60, |operands| {
        let (batch, units) = (operands.size(&[1, 2, 9, 130]), operands.size(&[1, 16, 37]));
        recurrent(operands, batch, units, false)
    });
}

#[test]
fn threads_share_the_units_of_a_few_wide_sequences() {
    check(10, |operands| {
        let batch = operands.size(&[1, 3]);
        recurrent(operands, batch, 270, true)
    });
}

#[test]
fn a_step_of_many_large_values_is_declined() {
    let scan = |operators: usize| {
        let draft = Draft::new(Labels::Trusted);
        let g = Builder::for_draft(&draft);
        let [h, x] = ["h", "x"].map(|name| g.input(name, DType::F32, [1024, 1024]));
        g.output("next", (0..operators).fold(h, |h, _| h + x));
        Scan {
            step: Arc::new(draft.finish().unwrap()),
            states: 1,
            joined: false,
        }
    };
    assert_eq!(check_scan(&scan(64)), Ok(()));
    assert!(
        check_scan(&scan(65))
            .unwrap_err()
            .contains("67108864 numbers")
    );
}
