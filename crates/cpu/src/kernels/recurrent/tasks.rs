//! Cuts a layer's work into tasks, each of which owns the rows of the results that it writes.

use std::ops::Range;

use unspool_runtime::Packing;

use super::shard::{Inputs, Task};
use crate::kernels::tiles::BLOCK_ROWS;
use crate::panels::panel_width;

/// What a step costs besides its rows, in rows: it streams the weights once.
const STEP_COST: usize = 3;

/// The memory of a layer's results. `c` is empty unless it is an LSTM.
pub(super) struct Outputs<'a> {
    pub y: &'a mut [f32],
    pub h: &'a mut [f32],
    pub c: &'a mut [f32],
}

/// Cuts falling lengths into runs that cost at most `bound`, unless one sequence does.
fn runs_within(lengths: &[usize], bound: usize) -> Vec<Range<usize>> {
    let mut runs = Vec::<Range<usize>>::new();
    let mut cost = 0;
    for (rank, &length) in lengths.iter().enumerate() {
        match runs.last_mut() {
            Some(run) if cost + length <= bound && run.len() < BLOCK_ROWS => run.end += 1,
            _ => {
                runs.push(rank..rank + 1);
                cost = STEP_COST * length;
            }
        }
        cost += length;
    }
    runs
}

/// Runs of neighbouring ranks of about equal cost: `shares` of them, or a multiple if they would not
/// fit the cache. Sequences of like length keep each other company to the end.
fn share_out(lengths: &[usize], shares: usize) -> Vec<Range<usize>> {
    let unbounded = runs_within(lengths, usize::MAX);
    if shares == 1 {
        return unbounded;
    }
    let wanted = unbounded.len().next_multiple_of(shares);
    let (mut low, mut high) = (0, (1 + STEP_COST) * lengths.iter().sum::<usize>());
    while low < high {
        let bound = low.midpoint(high);
        if runs_within(lengths, bound).len() <= wanted {
            high = bound
        } else {
            low = bound + 1
        }
    }
    runs_within(lengths, high)
}

/// The rows of a result, each of which can be taken once.
struct Rows<'a>(Vec<Option<&'a mut [f32]>>);

impl<'a> Rows<'a> {
    fn new(values: &'a mut [f32], width: usize) -> Self {
        Self(values.chunks_exact_mut(width).map(Some).collect())
    }

    /// Nothing, if the result is empty.
    fn take(&mut self, rows: impl Iterator<Item = usize>) -> Vec<&'a mut [f32]> {
        rows.filter_map(|row| self.0.get_mut(row)?.take()).collect()
    }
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
        for ranks in share_out(&packing.lengths, shares) {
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
                        inputs.row(sequence, time) * directions + direction
                    })),
                    last_h: h.take(slots()),
                    last_c: c.take(slots()),
                    packing,
                });
            }
        }
        y.0.into_iter()
            .flatten()
            .for_each(|padding| padding.fill(0.0));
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_cost_about_the_same_and_fit_the_cache() {
        assert_eq!(share_out(&[10; 8], 2), [0..4, 4..8]);
        assert_eq!(share_out(&[40, 10, 10, 10, 10, 0], 2), [0..1, 1..6]);
        assert_eq!(
            share_out(&[1; 200], 2),
            [0..50, 50..100, 100..150, 150..200]
        );
    }
}
