//! The recurrent layer in float64, one sequence at a time, as ONNX's equations give it.

use unspool_ir::internal::TensorInternals;
use unspool_ir::{
    Activation, Cell, DType, Recurrent, Result, Stored, Tensor, Unary, allocate, try_cast,
};

use super::elementwise::real_function;
use super::sequences::Sequences;
use super::{Outputs, Poll};

/// A gate's function.
pub fn activate(activation: Activation, x: f64) -> f64 {
    let real = |parameter: unspool_ir::Real| f64::from(parameter.0);
    match activation {
        Activation::Relu => real_function(Unary::Relu, x),
        Activation::Tanh => x.tanh(),
        Activation::Sigmoid => real_function(Unary::Sigmoid, x),
        Activation::Affine(alpha, beta) => real(alpha) * x + real(beta),
        Activation::LeakyRelu(alpha) if x < 0.0 => real(alpha) * x,
        Activation::ThresholdedRelu(alpha) if x <= real(alpha) => 0.0,
        Activation::Elu(alpha) if x < 0.0 => real(alpha) * x.exp_m1(),
        Activation::LeakyRelu(_) | Activation::ThresholdedRelu(_) | Activation::Elu(_) => x,
        Activation::ScaledTanh(alpha, beta) => real(alpha) * (real(beta) * x).tanh(),
        Activation::HardSigmoid(alpha, beta) => (real(alpha) * x + real(beta)).clamp(0.0, 1.0),
        Activation::Softsign => x / (1.0 + x.abs()),
        Activation::Softplus => real_function(Unary::Softplus, x),
    }
}

/// One direction's weights. A bias or peepholes that the layer lacks are empty.
struct Weights<'a> {
    layer: &'a Recurrent,
    activations: &'a [Activation],
    input: &'a [f64],
    hidden: &'a [f64],
    bias: &'a [f64],
    peepholes: &'a [f64],
    projection: &'a [f64],
}

fn dot(matrix: &[f64], row: usize, vector: &[f64]) -> f64 {
    matrix[row * vector.len()..]
        .iter()
        .zip(vector)
        .map(|(weight, value)| weight * value)
        .sum()
}

impl Weights<'_> {
    /// The next `h`. Updates `c`, whose length is the hidden size for every cell.
    fn step(&self, x: &[f64], h: &[f64], c: &mut [f64]) -> Vec<f64> {
        let (units, rows) = (c.len(), c.len() * self.layer.cell.gates());
        let bias = |index: usize| self.bias.get(index).copied().unwrap_or(0.0);
        let from_x = |row: usize| dot(self.input, row, x) + bias(row);
        let from = |h: &[f64], row: usize| dot(self.hidden, row, h) + bias(rows + row);
        let both =
            |gate: usize, unit: usize| from_x(gate * units + unit) + from(h, gate * units + unit);
        let bound = self.layer.clip.map_or(f64::INFINITY, |clip| clip.0.into());
        let gate = |function: usize, sum: f64| {
            activate(self.activations[function], sum.clamp(-bound, bound))
        };
        match self.layer.cell {
            Cell::Rnn => (0..units).map(|unit| gate(0, both(0, unit))).collect(),
            Cell::Gru {
                linear_before_reset,
            } => {
                let reset: Vec<_> = (0..units).map(|unit| gate(0, both(1, unit))).collect();
                let reset_h: Vec<_> = reset.iter().zip(h).map(|(reset, h)| reset * h).collect();
                let next = |unit: usize| {
                    let (update, row) = (gate(0, both(0, unit)), 2 * units + unit);
                    let past = if linear_before_reset {
                        reset[unit] * from(h, row)
                    } else {
                        from(&reset_h, row)
                    };
                    (1.0 - update) * gate(1, from_x(row) + past) + update * h[unit]
                };
                (0..units).map(next).collect()
            }
            Cell::Lstm { input_forget } => {
                let next = |(unit, c): (usize, &mut f64)| {
                    let peeping = |index: usize, c: f64| {
                        let peephole = self.peepholes.get(index * units + unit);
                        gate(0, both(index, unit) + peephole.map_or(0.0, |p| p * c))
                    };
                    let input = peeping(0, *c);
                    let forget = if input_forget {
                        1.0 - input
                    } else {
                        peeping(2, *c)
                    };
                    *c = forget * *c + input * gate(1, both(3, unit));
                    peeping(1, *c) * activate(self.activations[2], *c)
                };
                let full: Vec<_> = c.iter_mut().enumerate().map(next).collect();
                match self.projection {
                    [] => full,
                    projection => (0..h.len())
                        .map(|row| dot(projection, row, &full))
                        .collect(),
                }
            }
        }
    }
}

pub(super) fn run(
    layer: &Recurrent,
    inputs: &[&Tensor],
    shape: &[usize],
    poll: Poll,
) -> Result<Outputs> {
    let layers = layer.operands_by_layer(inputs);
    let mut outputs = run_layer(layer, &layers[0], shape, poll)?;
    for mut operands in layers.into_iter().skip(1) {
        let x = outputs[0].reshape([shape[0], shape[1], shape[3]])?;
        operands[0] = &x;
        let own = run_layer(layer, &operands, shape, poll)?;
        outputs[0] = own[0].clone();
        outputs.extend(own.into_iter().skip(1));
    }
    Ok(outputs)
}

fn run_layer(
    layer: &Recurrent,
    inputs: &[&Tensor],
    shape: &[usize],
    poll: Poll,
) -> Result<Outputs> {
    let (time_axis, batch_axis) = layer.time_and_batch_axes();
    let (directions, width) = (shape[2], shape[3]);
    let axes = [shape[time_axis], shape[batch_axis]];
    let sequences = Sequences::new(layer.operands(inputs).lengths, axes, layer.joined)?;
    let batch = sequences.lengths.len();
    let features = inputs[0].shape()[2];
    let units = inputs[1].shape()[1] / layer.cell.gates();
    let wide = inputs.iter().map(|input| input.try_to_vec());
    let wide: Vec<Vec<f64>> = wide.collect::<Result<_>>()?;
    let given = layer.operands(&wide.iter().map(Vec::as_slice).collect::<Vec<_>>());

    let mut y = allocate::zeroed(shape.iter().product())?;
    let mut h = given
        .h0
        .map_or_else(|| vec![0.0; directions * batch * width], <[f64]>::to_vec);
    let mut c = given
        .c0
        .map_or_else(|| vec![0.0; directions * batch * units], <[f64]>::to_vec);
    for direction in 0..directions {
        let own = |all| share(all, direction, directions);
        let weights = Weights {
            layer,
            activations: layer.activations_of(direction),
            input: own(given.input_weights),
            hidden: own(given.hidden_weights),
            bias: own(given.bias.unwrap_or_default()),
            peepholes: own(given.peepholes.unwrap_or_default()),
            projection: own(given.projection.unwrap_or_default()),
        };
        for (sequence, &length) in sequences.lengths.iter().enumerate() {
            let h = &mut h[(direction * batch + sequence) * width..][..width];
            let c = &mut c[(direction * batch + sequence) * units..][..units];
            for step in 0..length {
                poll()?;
                let is_reversed = layer.direction.is_reversed(direction);
                let at = if is_reversed { length - 1 - step } else { step };
                let place = sequences.place(sequence, at);
                let row = place[time_axis] * shape[1] + place[batch_axis];
                h.copy_from_slice(&weights.step(&given.x[row * features..][..features], h, c));
                y[(row * directions + direction) * width..][..width].copy_from_slice(h);
            }
        }
    }
    let outputs: [(&[usize], _); 3] = [
        (shape, y),
        (&[directions, batch, width], h),
        (&[directions, batch, units], c),
    ];
    let outputs = outputs
        .into_iter()
        .take(2 + usize::from(layer.cell.is_lstm()));
    outputs
        .map(|(shape, values)| try_cast(&f64::tensor(DType::F64, shape, values), inputs[0].dtype()))
        .collect()
}

/// Part `index` of `count` equal ones.
fn share(all: &[f64], index: usize, count: usize) -> &[f64] {
    &all[all.len() / count * index..][..all.len() / count]
}
