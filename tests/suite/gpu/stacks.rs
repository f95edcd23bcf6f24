//! Layers that feed each other, on a diagonal and one after another.

use fastrand::Rng;
use unspool::{
    Batching, DType, Device, Model, NamedTensors, Session, StateDictOptions, Tensor, Var, axes,
};
use unspool_gpu_rnn::GpuOptions;
use unspool_ir::internal::DeviceInternals;
use unspool_ir::{Cell, Direction, Draft, Recurrent, RecurrentOperands};

use super::tuned;
use crate::support::recurrent::weights;
use crate::support::{assert_close, gpu, graph, ints, named, random, reloaded, run, scaled};

const LSTM: Cell = Cell::Lstm {
    input_forget: false,
};
const UNITS: usize = 11;

fn diagonal() -> Device {
    tuned(&gpu(), "stacks on a diagonal")
}

/// Gives `y` without its directions, and the last states.
fn layer<'g>(
    rng: &mut Rng,
    options: &Recurrent,
    x: Var<'g>,
    lengths: Var<'g>,
    h0: Var<'g>,
) -> Vec<Var<'g>> {
    let (g, rows) = (x.builder(), options.cell.gates() * UNITS);
    let features = Draft::of(x).dim(x, 2).size().unwrap();
    let mut constant = |shape: &[usize]| g.tensor(scaled(rng, shape, 0.4));
    let is_lstm = options.cell.is_lstm();
    let operands = RecurrentOperands {
        bias: Some(constant(&[1, 2 * rows])),
        lengths: Some(lengths),
        h0: Some(h0 + constant(&[UNITS])),
        c0: is_lstm.then(|| h0 * constant(&[UNITS])),
        peepholes: is_lstm.then(|| constant(&[1, 3 * UNITS])),
        ..RecurrentOperands::new(
            x,
            constant(&[1, rows, features]),
            constant(&[1, rows, UNITS]),
        )
    };
    let mut outputs = Draft::of(x).recurrent(options, operands);
    outputs[0] = outputs[0].squeeze(2);
    outputs
}

/// How a layer's first state, and what else is given out, follow from the results of the one below.
type Link = for<'g> fn(&[Var<'g>], Var<'g>) -> (Var<'g>, Option<Var<'g>>);
const PLAIN: Link = |_, h0| (h0, None);

fn build(g: unspool::Builder, options: &Recurrent, link: Link) {
    let rng = &mut Rng::with_seed(0);
    let [first, second] = if options.batch_first {
        ["batch", "time"]
    } else {
        ["time", "batch"]
    };
    let x = g.input("x", DType::F32, axes![first, second, 5]);
    let lengths = g.input("lengths", DType::I64, ["batch"]);
    let h0 = g.input("h0", DType::F32, axes![1, "batch", UNITS]);
    let mut all = vec![layer(rng, options, x, lengths, h0)];
    for index in 0..2 {
        let (h0, more) = link(&all[index], h0);
        more.into_iter()
            .for_each(|it| g.output(&format!("more{index}"), it));
        all.push(layer(rng, options, all[index][0], lengths, h0));
    }
    g.output("y", all[2][0]);
    let states = Vec::from_iter(all.iter().flat_map(|own| own[1..].to_vec()));
    g.output("states", g.concat(0, &states));
}

fn inputs(options: &Recurrent, time: usize, lengths: &[i64]) -> NamedTensors {
    let (rng, batch) = (&mut Rng::with_seed(1), lengths.len());
    let shape = if options.batch_first {
        [batch, time, 5]
    } else {
        [time, batch, 5]
    };
    named([
        ("x", random(rng, &shape)),
        ("lengths", ints(lengths)),
        ("h0", random(rng, &[1, batch, UNITS])),
    ])
}

#[test]
fn a_stack_equals_its_layers_however_it_is_run() {
    // There the sums are held for a few steps at a time, and the longer batch is cut layer by layer.
    let small = Device::open_gpu(GpuOptions {
        max_binding_bytes: Some(8192),
        ..GpuOptions::default()
    });
    let devices = [
        diagonal(),
        tuned(&gpu(), "stacks layer by layer"),
        tuned(&small.unwrap(), "stacks on a diagonal"),
    ];
    let gru = |linear_before_reset| Cell::Gru {
        linear_before_reset,
    };
    for (cell, direction, batch_first) in [
        (LSTM, Direction::Forward, false),
        (gru(true), Direction::Reverse, true),
        (gru(false), Direction::Forward, false),
        (Cell::Rnn, Direction::Forward, true),
    ] {
        let options = Recurrent {
            batch_first,
            ..Recurrent::new(cell, direction)
        };
        let model = Model::build(|g| build(g, &options, PLAIN)).unwrap();
        for (time, lengths) in [
            (21, &[7, 0, 20, 1, 6][..]),
            (90, &[90, 2]),
            (1, &[1]),
            (0, &[0]),
            (2, &[]),
        ] {
            let inputs = inputs(&options, time, lengths);
            let expected = run(&model, &Device::reference(), &inputs).unwrap();
            for (index, device) in devices.iter().enumerate() {
                let got = run(&model, device, &inputs).unwrap();
                assert_close(
                    &got,
                    &expected,
                    format_args!("{cell:?}, {lengths:?}, device {index}"),
                );
            }
        }
    }
}

#[test]
fn layers_whose_results_are_needed_in_between_stay_apart() {
    let options = Recurrent::new(LSTM, Direction::Forward);
    let links: [(Link, usize); 3] = [
        (PLAIN, 1),
        (|below, _| (below[1], None), 3),
        (|below, h0| (h0, Some(below[0])), 3),
    ];
    let inputs = inputs(&options, 4, &[4, 2]);
    for (link, nodes) in links {
        let stacked = unspool_passes::stack_layers(graph(|g| build(g, &options, link))).unwrap();
        let is_layer = |node: &&&unspool_ir::Node| matches!(node.op, unspool_ir::Op::Recurrent(_));
        assert_eq!(
            stacked.body.all_nodes().iter().filter(is_layer).count(),
            nodes
        );

        let model = Model::build(|g| build(g, &options, link)).unwrap();
        let expected = run(&model, &Device::reference(), &inputs).unwrap();
        assert_close(
            &run(&model, &diagonal(), &inputs).unwrap(),
            &expected,
            nodes,
        );

        let tensors = inputs.iter().map(|(_, tensor)| tensor.clone()).collect();
        let oracle = unspool_oracle::Program::new(stacked.into());
        let (outputs, _) = oracle.run(tensors, Default::default(), &|| Ok(())).unwrap();
        let outputs = outputs.iter().flat_map(unspool_oracle::Value::tensors);
        let outputs = expected.iter().map(|(name, _)| name).zip(outputs).collect();
        assert_close(&outputs, &expected, "the oracle");
    }
}

#[test]
fn a_stack_takes_one_dispatch_a_step_on_hardware_in_whatever_form_it_comes() {
    let weights = weights(4, 3, 200, &["_l0", "_l1", "_l2"]);
    let device = tuned(&gpu(), "hardware");
    let x = |shape: &[usize]| random(&mut Rng::with_seed(0), shape);
    let further_dispatches = |model: &Model, call: &dyn Fn(&mut Session, usize) -> Tensor| {
        let [mut own, mut cpu] =
            [&device, &Device::cpu()].map(|it| Session::new(model, it).unwrap());
        let [short, long] = [2, 6].map(|time| {
            let [got, expected] = [&mut own, &mut cpu].map(|it| named([("y", call(it, time))]));
            assert_close(&got, &expected, time);
            own.counters().dispatches
        });
        long - short
    };

    let padded = Model::from_state_dict(&weights, &StateDictOptions::new()).unwrap();
    let call = |session: &mut Session, time| {
        session
            .run([
                ("input", x(&[time, 2, 3])),
                ("lengths", ints(&[time as i64, 1])),
            ])
            .unwrap()["output"]
            .clone()
    };
    assert_eq!(further_dispatches(&padded, &call), 4);
    assert_eq!(further_dispatches(&reloaded(&padded), &call), 4);

    let layers = unspool::nn::Recurrent::load(&weights).unwrap();
    let one = Model::build(|g| {
        g.output(
            "y",
            layers
                .forward(g.input("x", DType::F32, axes!["time", 3]))
                .output,
        )
    });
    let ragged = one.unwrap().batch(Batching::new().ragged("time")).unwrap();
    let call = |session: &mut Session, time| {
        session.run_sequences(&[x(&[1, 3]), x(&[time, 3])]).unwrap()[1]["y"].clone()
    };
    assert_eq!(further_dispatches(&ragged, &call), 4);
}
