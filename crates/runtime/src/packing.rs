//! Which rows hold data: the order in which a recurrent layer visits a ragged batch.

use std::ops::Range;
use std::sync::Arc;

use unspool_ir::{Result, Tensor};
use unspool_oracle::Sequences;

/// A batch sorted from the longest sequence to the shortest, so that the live ones are a prefix at
/// every step.
#[derive(Clone)]
pub struct Packing {
    /// The batch index of the sequence at each rank.
    pub order: Vec<usize>,
    /// The length of the sequence at each rank.
    pub lengths: Vec<usize>,
    sequences: Arc<Sequences>,
}

impl Packing {
    /// Checks lengths against the sizes of the time and batch axes. Without lengths, every sequence
    /// fills the time axis.
    pub fn new(lengths: Option<&Tensor>, axes: [usize; 2], joined: bool) -> Result<Self> {
        let sequences = Sequences::new(lengths, axes, joined)?;
        let lengths = &sequences.lengths;
        let mut order: Vec<_> = (0..lengths.len()).collect();
        order.sort_by_key(|&sequence| std::cmp::Reverse(lengths[sequence]));
        Ok(Self {
            lengths: order.iter().map(|&sequence| lengths[sequence]).collect(),
            order,
            sequences: Arc::new(sequences),
        })
    }

    /// The indices of a sequence's step on the time axis and the batch axis of the operands.
    #[inline]
    pub fn place(&self, sequence: usize, time: usize) -> [usize; 2] {
        self.sequences.place(sequence, time)
    }

    /// Some of the sequences.
    pub fn of_ranks(&self, ranks: Range<usize>) -> Self {
        Self {
            order: self.order[ranks.clone()].to_vec(),
            lengths: self.lengths[ranks].to_vec(),
            sequences: self.sequences.clone(),
        }
    }

    /// The length of the longest sequence.
    pub fn steps(&self) -> usize {
        self.lengths.first().copied().unwrap_or(0)
    }

    /// How many sequences have not ended before `step`.
    pub fn live(&self, step: usize) -> usize {
        self.lengths.partition_point(|&length| length > step)
    }

    /// The time that the sequence at `rank` is at in `step`.
    pub fn time(&self, rank: usize, step: usize, reversed: bool) -> usize {
        if reversed {
            self.lengths[rank] - 1 - step
        } else {
            step
        }
    }

    /// The sequence and the time of each row of these steps, by step and then by rank.
    pub fn visits(
        &self,
        steps: Range<usize>,
        reversed: bool,
    ) -> impl Iterator<Item = (usize, usize)> {
        steps.flat_map(move |step| {
            (0..self.live(step))
                .map(move |rank| (self.order[rank], self.time(rank, step, reversed)))
        })
    }

    /// The steps from `first` on that have at most `max_rows` live rows, but at least one step.
    pub fn stretch(&self, first: usize, max_rows: usize) -> Range<usize> {
        let mut rows = self.live(first);
        let end = (first + 1..self.steps()).find(|&step| {
            rows += self.live(step);
            rows > max_rows
        });
        first..end.unwrap_or(self.steps())
    }

    /// All the steps, cut into such stretches.
    pub fn stretches(&self, max_rows: usize) -> impl Iterator<Item = Range<usize>> {
        let from =
            move |first: usize| (first < self.steps()).then(|| self.stretch(first, max_rows));
        std::iter::successors(from(0), move |previous| from(previous.end))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stretches_cover_the_steps_within_their_rows() {
        let packing = Packing::new(Some(&[1_i64, 5, 0, 2].into()), [5, 4], false).unwrap();
        assert_eq!(
            Vec::from_iter(packing.stretches(2)),
            [0..1, 1..2, 2..4, 4..5]
        );
        assert_eq!(
            Vec::from_iter(packing.visits(0..2, true)),
            [(1, 4), (3, 1), (0, 0), (1, 3), (3, 0)]
        );
    }
}
