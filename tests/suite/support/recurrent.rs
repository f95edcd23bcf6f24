//! Random recurrent layers, with every option that ONNX has.

use fastrand::Rng;
use unspool::{DType, Model, NamedTensors, Tensor, Weights, axes};
use unspool_ir::{Activation, Cell, Direction, Draft, Real, Recurrent, RecurrentOperands};

use super::{random, scaled};

const CELLS: [Cell; 6] = [
    Cell::Lstm {
        input_forget: false,
    },
    Cell::Gru {
        linear_before_reset: true,
    },
    Cell::Rnn,
    Cell::Gru {
        linear_before_reset: false,
    },
    Cell::Lstm { input_forget: true },
    Cell::Lstm {
        input_forget: false,
    },
];

const ACTIVATIONS: [Activation; 11] = [
    Activation::Relu,
    Activation::Tanh,
    Activation::Sigmoid,
    Activation::Affine(Real(0.3), Real(0.1)),
    Activation::LeakyRelu(Real(0.2)),
    Activation::ThresholdedRelu(Real(0.0)),
    Activation::ScaledTanh(Real(0.8), Real(1.3)),
    Activation::HardSigmoid(Real(0.3), Real(0.4)),
    Activation::Elu(Real(0.7)),
    Activation::Softsign,
    Activation::Softplus,
];

/// A layer, and two batches for it whose padding holds NaN. Each cell comes up once in six seeds.
pub fn layer(seed: u64) -> (Model, [NamedTensors; 2]) {
    let (mut rng, kind) = (Rng::with_seed(seed), seed as usize % CELLS.len());
    let mut layer = Recurrent::new(
        CELLS[kind],
        [Direction::Both, Direction::Forward, Direction::Reverse][rng.usize(..3)],
    );
    let (features, hidden, directions) =
        (rng.usize(1..40), rng.usize(1..36), layer.direction.count());
    let (projects, rows) = (kind == 5, layer.cell.gates() * hidden);
    let width = if projects { rng.usize(1..20) } else { hidden };
    let is_unusual = !projects && seed >= CELLS.len() as u64;
    layer.batch_first = rng.bool();
    if is_unusual {
        layer
            .activations
            .iter_mut()
            .for_each(|function| *function = ACTIVATIONS[rng.usize(..ACTIVATIONS.len())]);
        layer.clip = Some(Real(0.9));
    }
    let (has_bias, has_lengths, has_state) = (rng.u8(..4) > 0, rng.u8(..4) > 0, rng.bool());
    let states = &[("h0", width), ("c0", hidden)]
        [..usize::from(has_state) * (1 + usize::from(layer.cell.is_lstm()))];
    let model = Model::build(|g| {
        let [first, second] = if layer.batch_first {
            ["batch", "time"]
        } else {
            ["time", "batch"]
        };
        let x = g.input("x", DType::F32, axes![first, second, features]);
        let mut weights =
            |shape: &[usize]| g.tensor(scaled(&mut rng, &[&[directions], shape].concat(), 0.25));
        let mut state = states
            .iter()
            .map(|&(name, size)| g.input(name, DType::F32, axes![directions, "batch", size]));
        let operands = RecurrentOperands {
            bias: has_bias.then(|| weights(&[2 * rows])),
            lengths: has_lengths.then(|| g.input("lengths", DType::I64, ["batch"])),
            h0: state.next(),
            c0: state.next(),
            peepholes: (is_unusual && layer.cell.is_lstm()).then(|| weights(&[3 * hidden])),
            projection: projects.then(|| weights(&[width, hidden])),
            ..RecurrentOperands::new(x, weights(&[rows, features]), weights(&[rows, width]))
        };
        ["y", "h", "c"]
            .into_iter()
            .zip(Draft::of(x).recurrent(&layer, operands))
            .for_each(|(name, value)| g.output(name, value));
    });
    let inputs = [rng.usize(1..4), rng.usize(9..45)].map(|batch| {
        let time = rng.usize(1..7);
        let lengths: Vec<_> = (0..batch).map(|_| if has_lengths { rng.usize(..=time) } else { time } as i64).collect();
        let shape = if layer.batch_first { [batch, time, features] } else { [time, batch, features] };
        let mut x = random(&mut rng, &shape).to_vec::<f32>();
        for (row, values) in x.chunks_mut(features).enumerate() {
            let (step, sequence) =
                if layer.batch_first { (row % time, row / time) } else { (row / batch, row % batch) };
            if step as i64 >= lengths[sequence] {
                values.fill(f32::NAN);
            }
        }
        let state = states.iter().map(|&(name, size)| (name, random(&mut rng, &[directions, batch, size])));
        [("x", Tensor::new(shape, x).unwrap())]
            .into_iter()
            .chain(has_lengths.then(|| ("lengths", lengths.into())))
            .chain(state)
            .collect()
    });
    (model.unwrap(), inputs)
}

/// The state dict of one layer or a one-way stack, with these endings of its names, such as `_l0`.
pub fn weights(gates: usize, features: usize, hidden: usize, suffixes: &[&str]) -> Weights {
    let (mut rng, rows, mut all) = (Rng::with_seed(hidden as u64), gates * hidden, Vec::new());
    for suffix in suffixes {
        let is_upper = suffix.starts_with("_l") && !suffix.starts_with("_l0");
        let features = if is_upper { hidden } else { features };
        let parts: [(_, &[usize]); 4] = [
            ("weight_ih", &[rows, features]),
            ("weight_hh", &[rows, hidden]),
            ("bias_ih", &[rows]),
            ("bias_hh", &[rows]),
        ];
        all.extend(parts.map(|(name, shape)| {
            (
                format!("{name}{suffix}"),
                scaled(&mut rng, shape, (hidden as f32).powf(-0.5)),
            )
        }));
    }
    all.into_iter().collect()
}
