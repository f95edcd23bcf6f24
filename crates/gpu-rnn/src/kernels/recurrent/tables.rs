//! The tables through which the recurrent kernels find the live rows of a stretch of steps.
//!
//! A sequence's rank is its place when the longest comes first, so a step's live ranks are a prefix.

use std::ops::Range;

use unspool_ir::{Direction, Layout};
use unspool_runtime::Packing;

/// Five tables, one after another. The other fields say where in `words` each starts.
pub(super) struct Tables {
    pub words: Vec<u32>,
    /// For each direction, step and live rank: a row of the input.
    pub input_rows: usize,
    /// One for each stage. For each rank: a row of the state, numbered by its sequence.
    pub state_rows: Vec<usize>,
    /// For each rank: its sequence's length.
    pub lengths: usize,
    /// For each rank: where its first step is in the output.
    pub output_starts: usize,
    /// For each step: its first row among the input's sums.
    pub first_sums: usize,
    /// The live rows of all the steps, in one direction.
    pub row_count: usize,
}

impl Tables {
    /// `x` and `y` start with `[time, batch]`, and `depths` are the sizes of each stage's rows. The top
    /// layer of a stack is `lag` steps behind.
    pub fn new(
        packing: &Packing,
        steps: Range<usize>,
        lag: usize,
        direction: Direction,
        [x, y]: [&Layout; 2],
        depths: impl Iterator<Item = usize>,
    ) -> Self {
        let mut words = Vec::new();

        let input_rows = words.len();
        for index in 0..direction.count() {
            for step in steps.clone() {
                for rank in 0..packing.live(step) {
                    let time = packing.time(rank, step, direction.is_reversed(index));
                    let position = x.row_start(packing.place(packing.order[rank], time));
                    words.extend([position as u32, 0]);
                }
            }
        }

        let ranks = ..packing.live(steps.start.saturating_sub(lag));
        let mut state_rows = Vec::new();
        for depth in depths {
            state_rows.push(words.len());
            for &sequence in &packing.order[ranks] {
                words.extend([(sequence * depth) as u32, sequence as u32]);
            }
        }

        let lengths = words.len();
        words.extend(packing.lengths[ranks].iter().map(|&length| length as u32));

        let output_starts = words.len();
        for &sequence in &packing.order[ranks] {
            words.push(y.row_start(packing.place(sequence, 0)) as u32);
        }

        let first_sums = words.len();
        let mut row_count = 0;
        for step in steps {
            words.push(row_count as u32);
            row_count += packing.live(step);
        }
        Self {
            words,
            input_rows,
            state_rows,
            lengths,
            output_starts,
            first_sums,
            row_count,
        }
    }
}
