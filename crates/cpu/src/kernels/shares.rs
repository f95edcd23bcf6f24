//! Shares the sequences of a recurrence among threads, each of which owns the rows that it writes.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use unspool_ir::Result;
use unspool_runtime::Watch;

/// What a step costs besides its rows, in rows: it streams the weights once.
const STEP_COST: usize = 3;
/// Multiplications between polls of the watch.
const POLL_WORK: usize = 1 << 24;

/// Cuts falling lengths into runs that cost at most `bound`, unless one sequence does.
fn runs_within(lengths: &[usize], bound: usize, most: usize) -> Vec<Range<usize>> {
    let mut runs = Vec::<Range<usize>>::new();
    let mut cost = 0;
    for (rank, &length) in lengths.iter().enumerate() {
        match runs.last_mut() {
            Some(run) if cost + length <= bound && run.len() < most => run.end += 1,
            _ => {
                runs.push(rank..rank + 1);
                cost = STEP_COST * length;
            }
        }
        cost += length;
    }
    runs
}

/// Runs of neighbouring ranks of about equal cost: `shares` of them, or a multiple if one would have
/// more than `most`. Sequences of like length keep each other company to the end.
pub(super) fn share_out(lengths: &[usize], shares: usize, most: usize) -> Vec<Range<usize>> {
    let unbounded = runs_within(lengths, usize::MAX, most);
    if shares == 1 {
        return unbounded;
    }
    let wanted = unbounded.len().next_multiple_of(shares);
    let (mut low, mut high) = (0, (1 + STEP_COST) * lengths.iter().sum::<usize>());
    while low < high {
        let bound = low.midpoint(high);
        if runs_within(lengths, bound, most).len() <= wanted {
            high = bound
        } else {
            low = bound + 1
        }
    }
    runs_within(lengths, high, most)
}

/// The rows of a result, each of which can be taken once.
pub(super) struct Rows<'a>(Vec<Option<&'a mut [f32]>>);

impl<'a> Rows<'a> {
    pub fn new(values: &'a mut [f32], width: usize) -> Self {
        Self(values.chunks_exact_mut(width).map(Some).collect())
    }

    /// Nothing, if the result is empty.
    pub fn take(&mut self, rows: impl Iterator<Item = usize>) -> Vec<&'a mut [f32]> {
        rows.filter_map(|row| self.0.get_mut(row)?.take()).collect()
    }

    /// Fills the rows that nobody took, which are padding.
    pub fn zero_the_rest(self) {
        self.0
            .into_iter()
            .flatten()
            .for_each(|padding| padding.fill(0.0));
    }
}

/// Counts the rows that are done, and polls the watch now and then.
pub(super) struct Pace<'a> {
    watch: &'a Watch,
    done: AtomicUsize,
    total: usize,
    rows_per_poll: usize,
}

impl<'a> Pace<'a> {
    /// For `total` rows of `row_work` multiplications each.
    pub fn new(watch: &'a Watch, total: usize, row_work: usize) -> Self {
        Self {
            watch,
            done: AtomicUsize::new(0),
            total,
            rows_per_poll: POLL_WORK / row_work,
        }
    }

    /// For the parts of a row, one of which can take long enough to need polls of its own.
    #[inline]
    pub fn poll_within_row(&self) -> Result<()> {
        if self.rows_per_poll > 0 {
            return Ok(());
        }
        let done = self.done.load(Ordering::Relaxed);
        self.watch.poll(done as f64 / self.total as f64)
    }

    /// `unreported` is the caller's own count.
    pub fn add(&self, rows: usize, unreported: &mut usize) -> Result<()> {
        *unreported += rows;
        if *unreported < self.rows_per_poll {
            return Ok(());
        }
        let rows = std::mem::take(unreported);
        let done = self.done.fetch_add(rows, Ordering::Relaxed) + rows;
        self.watch.poll(done as f64 / self.total as f64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_cost_about_the_same_and_fit_the_cache() {
        assert_eq!(share_out(&[10; 8], 2, 96), [0..4, 4..8]);
        assert_eq!(share_out(&[40, 10, 10, 10, 10, 0], 2, 96), [0..1, 1..6]);
        assert_eq!(
            share_out(&[1; 200], 2, 96),
            [0..50, 50..100, 100..150, 150..200]
        );
    }
}
