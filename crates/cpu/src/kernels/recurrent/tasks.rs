//! Cuts a layer's work into tasks, each of which owns the rows of the results that it writes.

use unspool_runtime::Packing;

use super::shard::{Inputs, Task};
use crate::kernels::shares::{Rows, share_out};
use crate::kernels::tiles::BLOCK_ROWS;
use crate::widths::panel_width;

/// The memory of a layer's results. `c` is empty unless it is an LSTM.
pub(super) struct Outputs<'a> {
    pub y: &'a mut [f32],
    pub h: &'a mut [f32],
    pub c: &'a mut [f32],
}

impl<'a> Outputs<'a> {
    /// About `shares` tasks for each direction, the longest sequences first. Zeroes the padding.
    pub fn tasks(self, inputs: &Inputs, packing: &Packing, shares: usize) -> Vec<Task<'a>> {
        let (layer, weights) = (inputs.layer, &inputs.weights);
        let (directions, batch) = (layer.direction.count(), packing.order.len());
        let mut y = Rows::new(self.y, weights.width);
        let mut h = Rows::new(self.h, weights.width);
        let mut c = Rows::new(self.c, weights.units);
        let mut tasks = Vec::new();
        for ranks in share_out(&packing.lengths, shares, BLOCK_ROWS) {
            for direction in 0..directions {
                let packing = packing.of_ranks(ranks.clone());
                let visits =
                    packing.visits(0..packing.steps(), layer.direction.is_reversed(direction));
                let slots = || {
                    packing
                        .order
                        .iter()
                        .map(|sequence| direction * batch + sequence)
                };
                tasks.push(Task {
                    direction,
                    blocks: 0..weights.blocks(),
                    y: y.take(visits.map(|(sequence, time)| {
                        inputs.row(packing.place(sequence, time)) * directions + direction
                    })),
                    last_h: h.take(slots()),
                    last_c: c.take(slots()),
                    packing,
                });
            }
        }
        y.zero_the_rest();
        tasks
    }
}

/// Cuts a task of a layer with no projection into `count` by its units.
pub(super) fn split(mut task: Task<'_>, count: usize) -> Vec<Task<'_>> {
    fn fronts<'a>(rows: &mut [&'a mut [f32]], units: usize) -> Vec<&'a mut [f32]> {
        rows.iter_mut()
            .filter_map(|row| row.split_off_mut(..units.min(row.len())))
            .collect()
    }
    let total = task.blocks.len();
    let part = |number: usize| {
        let blocks = number * total / count..(number + 1) * total / count;
        let units = blocks.len() * panel_width();
        Task {
            direction: task.direction,
            packing: task.packing.clone(),
            blocks,
            y: fronts(&mut task.y, units),
            last_h: fronts(&mut task.last_h, units),
            last_c: fronts(&mut task.last_c, units),
        }
    };
    (0..count).map(part).collect()
}
