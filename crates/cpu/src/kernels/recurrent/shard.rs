//! One thread's part of a layer: some sequences in one direction, and all of their units or some.
//!
//! It multiplies the inputs of several steps at once, while the sums still fit in its cache.

use std::ops::Range;

use rten_simd::SimdOp;
use unspool_ir::{Cell, Recurrent};
use unspool_runtime::Packing;

use super::cell::{Gates, Stage, Strided};
use super::weights::{Direction, Weights};
use crate::context::{Scratch, room};
use crate::kernels::tiles::{BLOCK_ROWS, Left};
use crate::memory::{View, elements};
use crate::panels::Panels;
use crate::widths::panel_width;

/// The sums of a step that wait for their gates at once, in floats.
const CHUNK_SUMS: usize = 2048;

/// What all the tasks of a layer read. Each view's last axis is dense.
pub(super) struct Inputs<'a> {
    pub layer: &'a Recurrent,
    pub x: View,
    pub h0: Option<View>,
    pub c0: Option<View>,
    pub weights: Weights,
}

impl Inputs<'_> {
    /// A place on the time and batch axes, as indices of the first two axes of `x` and `y`.
    fn indices(&self, [time, batch]: [usize; 2]) -> [usize; 2] {
        if self.layer.batch_first {
            [batch, time]
        } else {
            [time, batch]
        }
    }

    /// Its number among the rows of those axes.
    pub fn row(&self, place: [usize; 2]) -> usize {
        let [outer, inner] = self.indices(place);
        outer * self.x.shape()[1] + inner
    }
}

/// What a shard is to do, and the parts of the results that it writes.
pub(super) struct Task<'a> {
    pub direction: usize,
    pub packing: Packing,
    /// Of units.
    pub blocks: Range<usize>,
    /// In the order of the steps, and within a step by rank.
    pub y: Vec<&'a mut [f32]>,
    /// By rank.
    pub last_h: Vec<&'a mut [f32]>,
    pub last_c: Vec<&'a mut [f32]>,
}

/// A task in progress. Its states have a row for each rank, padded to whole blocks.
pub(super) struct Shard<'a, 't> {
    inputs: &'a Inputs<'a>,
    weights: Direction<'a>,
    task: Task<'t>,
    /// All of `h` before a step. Its owner sets this from the `next` of every shard.
    pub h: &'a mut [f32],
    pub h_stride: usize,
    /// This shard's part of `h` after a step.
    pub next: &'a mut [f32],
    /// An LSTM's `c`, or what a GRU keeps between its two stages.
    state: &'a mut [f32],
    /// What the first stage of two hands to the second.
    handed: &'a mut [f32],
    hidden_sums: &'a mut [f32],
    input_sums: &'a mut [f32],
    /// The steps that `input_sums` is for, and how many of its rows have been used.
    stretch: Range<usize>,
    used_rows: usize,
    written_rows: usize,
    /// Working memory for a table of rows.
    starts: &'a mut Vec<usize>,
}

impl<'a, 't> Shard<'a, 't> {
    pub fn new(inputs: &'a Inputs<'a>, task: Task<'t>, scratch: &'a mut Scratch) -> Self {
        let weights = inputs.weights.direction(task.direction);
        let count = task.packing.order.len();
        let units = task.blocks.len() * panel_width();
        let h_stride = inputs.weights.width.next_multiple_of(panel_width());
        let is_projected = inputs.layer.cell.is_lstm() && weights.second.columns > 0;
        let gates = inputs.layer.cell.gates();
        let rows: usize = task.packing.lengths.iter().sum();
        let sizes = [
            count * h_stride,
            count * if is_projected { h_stride } else { units },
            count * units,
            count * units,
            CHUNK_SUMS.max(count * gates * panel_width()),
            rows.min(BLOCK_ROWS.max(count)) * gates * units,
        ];
        let mut memory = room(&mut scratch.floats, sizes.iter().sum());
        let [h, next, state, handed, hidden_sums, input_sums] =
            sizes.map(|size| memory.split_off_mut(..size).expect("there is room for all"));
        let mut shard = Self {
            inputs,
            weights,
            task,
            h,
            h_stride,
            next,
            state,
            handed,
            hidden_sums,
            input_sums,
            stretch: 0..0,
            used_rows: 0,
            written_rows: 0,
            starts: &mut scratch.rows,
        };
        shard.start();
        shard
    }

    /// Its units, with the padding of the last block.
    pub fn units(&self) -> Range<usize> {
        self.task.blocks.start * panel_width()..self.task.blocks.end * panel_width()
    }

    pub fn steps(&self) -> usize {
        self.task.packing.steps()
    }

    pub fn live(&self, step: usize) -> usize {
        self.task.packing.live(step)
    }

    fn start(&mut self) {
        let first = self.units().start;
        let Task {
            direction, packing, ..
        } = &self.task;
        let fill = |state: &mut [f32], initial: &Option<View>, first: usize| {
            state.fill(0.0);
            let Some(initial) = initial else { return };
            for (row, &sequence) in state
                .chunks_mut(state.len() / packing.order.len())
                .zip(&packing.order)
            {
                let own =
                    &elements::<f32>(initial)[initial.layout.row_start([*direction, sequence])..];
                let own = &own[first..initial.shape()[2].min(first + row.len())];
                row[..own.len()].copy_from_slice(own);
            }
        };
        fill(self.h, &self.inputs.h0, 0);
        fill(self.next, &self.inputs.h0, first);
        fill(self.state, &self.inputs.c0, first);
    }

    /// Multiplies the inputs of as many steps from `first` on as there is room for.
    fn multiply_inputs(&mut self, first: usize) {
        let Inputs { layer, x, .. } = self.inputs;
        let Task {
            direction,
            packing,
            blocks,
            ..
        } = &self.task;
        self.stretch = packing.stretch(first, BLOCK_ROWS);
        self.used_rows = 0;
        let visits = packing.visits(
            self.stretch.clone(),
            layer.direction.is_reversed(*direction),
        );
        self.starts.clear();
        self.starts.extend(visits.map(|(sequence, time)| {
            x.layout
                .row_start(self.inputs.indices(packing.place(sequence, time)))
        }));
        let gates = layer.cell.gates();
        let panels = blocks.start * gates..blocks.end * gates;
        let stride = panels.len() * panel_width();
        let left = Left::dense(elements(x), self.starts, x.shape()[2]);
        left.rounded_for(layer, self.weights.input).multiply_panels(
            panels,
            self.input_sums,
            stride,
        );
    }

    /// Multiplies the live rows by `weights` and applies a stage, a few blocks at a time.
    fn run_stage(&mut self, stage: Stage, weights: &Panels, step: usize) {
        let (live, width, units) = (self.live(step), panel_width(), self.units().len());
        let (input_gates, gates) = stage.gates();
        let is_last = stage == Stage::GruCandidate || self.weights.second.columns == 0;
        let (operand, results): (&[f32], &mut [f32]) = match stage {
            Stage::GruCandidate => (self.handed, self.next),
            _ if is_last => (self.h, self.next),
            _ => (self.h, self.handed),
        };
        self.starts.clear();
        self.starts
            .extend((0..live).map(|rank| rank * self.h_stride));
        let left = Left::dense(operand, self.starts, weights.depth);
        let left = left.rounded_for(self.inputs.layer, weights);

        let own = &self.task.blocks;
        // A power of two, so that the product of one row or two can take several panels at once.
        let chunk = 1 << (CHUNK_SUMS / (live * gates * width)).clamp(1, 8).ilog2();
        let chunks = own.len().div_ceil(chunk);
        for number in 0..chunks {
            // Every other step goes backwards, and so starts with the weights that are still cached.
            let first = chunk
                * if step.is_multiple_of(2) {
                    number
                } else {
                    chunks - 1 - number
                };
            let blocks = own.start + first..own.end.min(own.start + first + chunk);
            let stride = blocks.len() * gates * width;
            left.multiply_panels(
                blocks.start * gates..blocks.end * gates,
                self.hidden_sums,
                stride,
            );
            let input_start = (self.used_rows * units + first * width) * input_gates;
            Gates {
                stage,
                activations: self.inputs.layer.activations_of(self.task.direction),
                clip: self.inputs.layer.clip.map(|clip| clip.0),
                peepholes: self.weights.peepholes,
                rows: live,
                input_sums: Strided {
                    values: &self.input_sums[input_start..],
                    stride: units * input_gates,
                },
                hidden_sums: Strided {
                    values: self.hidden_sums,
                    stride,
                },
                // Only a GRU reads this, and it has a row of `h` for each unit.
                h: Strided {
                    values: self.h.get(blocks.start * width..).unwrap_or_default(),
                    stride: self.h_stride,
                },
                state: Strided {
                    values: &mut self.state[first * width..],
                    stride: units,
                },
                results: Strided {
                    values: &mut results[first * width..],
                    stride: units,
                },
                blocks,
            }
            .dispatch();
        }
    }

    fn project(&mut self, live: usize) {
        let stride = self.units().len();
        self.starts.clear();
        self.starts.extend((0..live).map(|rank| rank * stride));
        let weights = self.weights.second;
        Left::dense(self.handed, self.starts, weights.depth).multiply(
            weights,
            self.next,
            self.h_stride,
        );
    }

    /// Sets `next` from `h` for the live sequences, writes their rows of `y`, and gives their count.
    pub fn step(&mut self, step: usize) -> usize {
        if step == self.stretch.end {
            self.multiply_inputs(step);
        }
        let live = self.live(step);
        let Direction { hidden, second, .. } = self.weights;
        match self.inputs.layer.cell {
            Cell::Rnn => self.run_stage(Stage::Rnn, hidden, step),
            Cell::Gru {
                linear_before_reset: true,
            } => self.run_stage(Stage::Gru, hidden, step),
            Cell::Gru {
                linear_before_reset: false,
            } => {
                self.run_stage(Stage::GruGates, hidden, step);
                self.run_stage(Stage::GruCandidate, second, step);
            }
            Cell::Lstm { input_forget } => {
                self.run_stage(Stage::Lstm { input_forget }, hidden, step);
                if second.columns > 0 {
                    self.project(live);
                }
            }
        }
        let count = self.task.packing.order.len();
        copy_rows(
            self.next,
            count,
            &mut self.task.y[self.written_rows..][..live],
        );
        self.used_rows += live;
        self.written_rows += live;
        live
    }

    /// Writes the last states. A row has not changed since its sequence ended.
    pub fn finish(mut self) {
        let count = self.task.packing.order.len();
        copy_rows(self.next, count, &mut self.task.last_h);
        copy_rows(self.state, count, &mut self.task.last_c);
    }
}

/// Copies the first rows of a state that has `count`, without their padding.
fn copy_rows(state: &[f32], count: usize, targets: &mut [&mut [f32]]) {
    for (target, row) in targets
        .iter_mut()
        .zip(state.chunks_exact(state.len() / count))
    {
        target.copy_from_slice(&row[..target.len()]);
    }
}
