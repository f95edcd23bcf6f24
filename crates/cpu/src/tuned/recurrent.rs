//! The recurrent layer on packed rows.
//!
//! Sequences and directions are independent, so each thread takes its own and runs them to their ends without
//! waiting for another. It multiplies the inputs of several steps at once, while the sums still fit in its cache.

use rayon::prelude::*;
use rten_simd::SimdUnaryOp;
use unspool_ir::{Activation, Cell, Recurrent, RecurrentOperands, Result, Stored, Tensor};

use super::product::{PARALLEL_WORK, Panels, Rows};
use crate::plain::{Outputs, activate};
use crate::{Layout, Packing};

/// Rows whose input products are made together.
const STRETCH_ROWS: usize = 96;

/// For each direction: the input weights, the hidden weights, and the second product of a step if there is one
/// (an LSTM's projection, or the candidate of a GRU that resets first).
pub(super) fn pack(layer: &Recurrent, inputs: &[&Tensor]) -> Vec<Panels> {
    let given = layer.operands(inputs);
    let rows = given.input_weights.shape()[1];
    let mut packed = Vec::new();
    for direction in 0..layer.direction.count() {
        let mut add = |weights: &Tensor, first: usize, count: usize| {
            let matrix = Layout::dense(weights.shape())
                .at(0, direction)
                .narrowed(0, first, count)
                .matrices(true);
            packed.push(Panels::new(f32::view(weights), &matrix));
        };
        add(given.input_weights, 0, rows);
        if layer.cell
            == (Cell::Gru {
                linear_before_reset: false,
            })
        {
            add(given.hidden_weights, 0, rows / 3 * 2);
            add(given.hidden_weights, rows / 3 * 2, rows / 3);
        } else {
            add(given.hidden_weights, 0, rows);
        }
        given
            .projection
            .inspect(|projection| add(projection, 0, projection.shape()[1]));
    }
    packed
}

/// One thread's sequences in one direction.
struct Task<'a> {
    direction: usize,
    packing: Packing,
    /// For each rank, its rows of the output in the order of time.
    y: Vec<Vec<&'a mut [f32]>>,
    /// The states, by rank.
    h: Vec<f32>,
    c: Vec<f32>,
}

pub(super) fn run(
    layer: &Recurrent,
    inputs: &[&Tensor],
    weights: &[Panels],
    shape: &[usize],
) -> Result<Outputs> {
    let given = layer.operands(inputs);
    let (time_axis, batch_axis) = layer.time_and_batch_axes();
    let (time, batch, directions, width) =
        (shape[time_axis], shape[batch_axis], shape[2], shape[3]);
    let units = weights[0].columns / layer.cell.gates();
    let packing = Packing::new(given.lengths, time, batch)?;
    let worth_threads = weights[1].work(packing.lengths.iter().sum()) * directions >= PARALLEL_WORK;
    let threads = if worth_threads {
        rayon::current_num_threads()
    } else {
        1
    };
    let shares = threads.div_ceil(directions).min(batch);

    let mut y = vec![0.0; shape.iter().product()];
    let mut rows_of: Vec<Vec<&mut [f32]>> = (0..directions * batch)
        .map(|_| Vec::with_capacity(time))
        .collect();
    for (index, row) in y.chunks_exact_mut(width).enumerate() {
        let sequence = if layer.batch_first {
            index / directions / time
        } else {
            index / directions % batch
        };
        rows_of[index % directions * batch + sequence].push(row);
    }
    let task = |index: usize| {
        let (direction, share) = (index / shares, index % shares);
        // Dealing the ranks out back and forth gives each share about the same number of rows.
        let ranks = (0..batch).filter(|rank| {
            (rank % (2 * shares)).min(2 * shares - 1 - rank % (2 * shares)) == share
        });
        let (order, lengths): (Vec<_>, _) = ranks
            .map(|rank| (packing.order[rank], packing.lengths[rank]))
            .unzip();
        let slots = || order.iter().map(|sequence| direction * batch + sequence);
        let state = |initial: Option<&Tensor>, size: usize| match initial {
            Some(initial) => slots()
                .flat_map(|slot| &f32::view(initial)[slot * size..][..size])
                .copied()
                .collect(),
            None => vec![0.0; order.len() * size],
        };
        let y = slots()
            .map(|slot| std::mem::take(&mut rows_of[slot]))
            .collect();
        let (h, c) = (state(given.h0, width), state(given.c0, units));
        Task {
            direction,
            packing: Packing { order, lengths },
            y,
            h,
            c,
        }
    };
    let mut tasks: Vec<_> = (0..directions * shares).map(task).collect();
    let spare_threads = tasks.len() < threads;
    let run = |task: &mut Task| {
        let weights = weights
            .chunks(weights.len() / directions)
            .nth(task.direction)
            .expect("packed for each direction");
        Stepper::new(layer, given, weights, task.direction, spare_threads).run(task);
    };
    match threads.min(tasks.len()) {
        1 => tasks.iter_mut().for_each(run),
        _ => tasks.par_iter_mut().for_each(run),
    }

    let dtype = given.x.dtype();
    let finals = [(width, 0), (units, 1)]
        .into_iter()
        .take(1 + usize::from(layer.cell.is_lstm()))
        .map(|(size, which)| {
            let mut values = vec![0.0; directions * batch * size];
            for task in &tasks {
                for (sequence, row) in task
                    .packing
                    .order
                    .iter()
                    .zip([&task.h, &task.c][which].chunks(size))
                {
                    values[(task.direction * batch + sequence) * size..][..size]
                        .copy_from_slice(row);
                }
            }
            f32::tensor(dtype, &[directions, batch, size], values)
        });
    let mut outputs: Outputs = finals.collect();
    outputs.insert(0, f32::tensor(dtype, shape, y));
    Ok(outputs)
}

/// One direction's weights, and how to apply them.
struct Stepper<'a> {
    layer: &'a Recurrent,
    x: &'a Tensor,
    weights: &'a [Panels],
    activations: &'a [Activation],
    /// What a row's sums start as: both biases, but for the part that a GRU resets.
    bias: Vec<f32>,
    /// What the hidden sums of a GRU that resets after the product start as.
    reset_bias: Vec<f32>,
    peepholes: Option<&'a [f32]>,
    units: usize,
    width: usize,
    spare_threads: bool,
}

impl<'a> Stepper<'a> {
    fn new(
        layer: &'a Recurrent,
        given: RecurrentOperands<&'a Tensor>,
        weights: &'a [Panels],
        direction: usize,
        spare_threads: bool,
    ) -> Self {
        let (rows, width) = (weights[0].columns, weights[1].depth);
        let units = rows / layer.cell.gates();
        let own = |all: &'a Tensor| &f32::view(all)[direction * all.shape()[1]..][..all.shape()[1]];
        let mut bias = given
            .bias
            .map_or_else(|| vec![0.0; 2 * rows], |bias| own(bias).to_vec());
        let mut reset_bias = bias.split_off(rows);
        let merged = if layer.cell
            == (Cell::Gru {
                linear_before_reset: true,
            }) {
            2 * units
        } else {
            rows
        };
        bias.iter_mut()
            .zip(&mut reset_bias[..merged])
            .for_each(|(sum, part)| *sum += std::mem::take(part));
        let (activations, peepholes) = (layer.activations_of(direction), given.peepholes.map(own));
        Self {
            layer,
            x: given.x,
            weights,
            activations,
            bias,
            reset_bias,
            peepholes,
            units,
            width,
            spare_threads,
        }
    }

    fn multiply(
        &self,
        values: &[f32],
        rows: &[usize],
        weights: usize,
        sums: &mut [f32],
        stride: usize,
    ) {
        let left = Rows {
            values,
            rows,
            offsets: None,
        };
        match self.spare_threads {
            true => left.multiply_in_parallel(&self.weights[weights], sums, stride),
            false => left.multiply(&self.weights[weights], sums, stride),
        }
    }

    fn run(&self, task: &mut Task) {
        let (packing, stride) = (&task.packing, self.bias.len());
        let reversed = self.layer.direction.is_reversed(task.direction);
        let (time_axis, batch_axis) = self.layer.time_and_batch_axes();
        let x_strides = Layout::dense(self.x.shape()).strides;
        let h_rows: Vec<_> = (0..packing.order.len())
            .map(|rank| rank * self.width)
            .collect();
        let (mut x_rows, mut sums, mut scratch) = (Vec::new(), Vec::new(), Vec::new());
        for stretch in packing.stretches(STRETCH_ROWS) {
            x_rows.clear();
            sums.clear();
            for (step, rank) in stretch
                .clone()
                .flat_map(|step| (0..packing.live(step)).map(move |rank| (step, rank)))
            {
                let (at, sequence) = (packing.time(rank, step, reversed), packing.order[rank]);
                x_rows.push(
                    at * x_strides[time_axis] as usize + sequence * x_strides[batch_axis] as usize,
                );
                sums.extend_from_slice(&self.bias);
            }
            self.multiply(f32::view(self.x), &x_rows, 0, &mut sums, stride);
            let mut rest = sums.as_mut_slice();
            for step in stretch {
                let live = packing.live(step);
                let sums = rest
                    .split_off_mut(..live * stride)
                    .expect("there is a row for each live sequence");
                self.step(
                    sums,
                    &h_rows[..live],
                    &mut task.h[..live * self.width],
                    &mut task.c,
                    &mut scratch,
                );
                for (rank, h) in task.h.chunks_exact(self.width).take(live).enumerate() {
                    task.y[rank][packing.time(rank, step, reversed)].copy_from_slice(h);
                }
            }
        }
    }

    /// Advances the live rows of `h` and `c`, given their input sums.
    fn step(
        &self,
        sums: &mut [f32],
        h_rows: &[usize],
        h: &mut [f32],
        c: &mut [f32],
        scratch: &mut Vec<f32>,
    ) {
        let (units, stride) = (self.units, self.bias.len());
        let sum_rows = |first: usize| {
            (0..h_rows.len())
                .map(|rank| rank * stride + first)
                .collect::<Vec<_>>()
        };
        match self.layer.cell {
            Cell::Rnn => {
                self.multiply(h, h_rows, 1, sums, stride);
                self.gate(0, sums);
                h.copy_from_slice(sums);
            }
            Cell::Gru {
                linear_before_reset: true,
            } => {
                scratch.clear();
                h_rows
                    .iter()
                    .for_each(|_| scratch.extend_from_slice(&self.reset_bias));
                self.multiply(h, h_rows, 1, scratch, stride);
                for ((row, past), h) in sums
                    .chunks_mut(stride)
                    .zip(scratch.chunks(stride))
                    .zip(h.chunks_mut(units))
                {
                    let (gates, candidate) = row.split_at_mut(2 * units);
                    gates
                        .iter_mut()
                        .zip(past)
                        .for_each(|(gate, past)| *gate += past);
                    self.gate(0, gates);
                    add_products(candidate, &gates[units..], &past[2 * units..]);
                    self.blend(row, h);
                }
            }
            Cell::Gru {
                linear_before_reset: false,
            } => {
                self.multiply(h, h_rows, 1, sums, stride);
                scratch.clear();
                for (row, h) in sums.chunks_mut(stride).zip(h.chunks(units)) {
                    self.gate(0, &mut row[..2 * units]);
                    scratch.extend(row[units..].iter().zip(h).map(|(reset, h)| reset * h));
                }
                self.multiply(scratch, h_rows, 2, &mut sums[2 * units..], stride);
                sums.chunks_mut(stride)
                    .zip(h.chunks_mut(units))
                    .for_each(|(row, h)| self.blend(row, h));
            }
            Cell::Lstm { input_forget } => {
                self.multiply(h, h_rows, 1, sums, stride);
                sums.chunks_mut(stride)
                    .zip(c.chunks_mut(units))
                    .for_each(|(row, c)| self.lstm(row, c, input_forget));
                if self.weights.len() > 2 {
                    h.fill(0.0);
                    self.multiply(sums, &sum_rows(0), 2, h, self.width);
                } else {
                    h.chunks_mut(units)
                        .zip(sums.chunks(stride))
                        .for_each(|(h, row)| h.copy_from_slice(&row[..units]));
                }
            }
        }
    }

    /// Ends a GRU's step, given its update gate and its candidate's sum.
    fn blend(&self, row: &mut [f32], h: &mut [f32]) {
        let (update, candidate) = row.split_at_mut(2 * self.units);
        self.gate(1, candidate);
        for ((h, update), candidate) in h.iter_mut().zip(&*update).zip(&*candidate) {
            *h = (1.0 - update) * candidate + update * *h;
        }
    }

    /// Updates `c`, and leaves the unprojected `h` at the start of `row`.
    fn lstm(&self, row: &mut [f32], c: &mut [f32], input_forget: bool) {
        let units = self.units;
        let ranges = [0, 1, 2, 3].map(|gate| gate * units..(gate + 1) * units);
        let [input, output, forget, candidate] = row
            .get_disjoint_mut(ranges)
            .expect("the row has four gates");
        let peeping = |index: usize, sums: &mut [f32], c: &[f32]| {
            self.peepholes
                .inspect(|peepholes| add_products(sums, &peepholes[index * units..], c));
            self.gate(0, sums);
        };
        peeping(0, input, c);
        match input_forget {
            true => forget
                .iter_mut()
                .zip(&*input)
                .for_each(|(forget, input)| *forget = 1.0 - input),
            false => peeping(2, forget, c),
        }
        self.gate(1, candidate);
        for (((c, forget), input), candidate) in
            c.iter_mut().zip(&*forget).zip(&*input).zip(&*candidate)
        {
            *c = forget * *c + input * candidate;
        }
        peeping(1, output, c);
        input.copy_from_slice(c);
        apply(self.activations[2], input);
        input
            .iter_mut()
            .zip(&*output)
            .for_each(|(h, output)| *h *= output);
    }

    fn gate(&self, function: usize, sums: &mut [f32]) {
        self.layer.clip.inspect(|clip| {
            sums.iter_mut()
                .for_each(|sum| *sum = sum.clamp(-clip.0, clip.0))
        });
        apply(self.activations[function], sums);
    }
}

fn add_products(sums: &mut [f32], a: &[f32], b: &[f32]) {
    sums.iter_mut()
        .zip(a)
        .zip(b)
        .for_each(|((sum, a), b)| *sum += a * b);
}

fn apply(activation: Activation, values: &mut [f32]) {
    match activation {
        Activation::Sigmoid => rten_vecmath::Sigmoid {}.map_mut(values),
        Activation::Tanh => rten_vecmath::Tanh {}.map_mut(values),
        other => values
            .iter_mut()
            .for_each(|value| *value = activate(other, (*value).into()) as f32),
    }
}
