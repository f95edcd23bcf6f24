//! Which rows hold data: the order in which a recurrent layer visits a ragged batch, and a product's live rows.

use unspool_ir::{Result, Stored, Tensor, bail};

use crate::Layout;

/// A batch sorted from the longest sequence to the shortest, so that the live ones are a prefix at every step.
pub struct Packing {
    /// The batch index of the sequence at each rank.
    pub order: Vec<usize>,
    /// The length of the sequence at each rank.
    pub lengths: Vec<usize>,
}

impl Packing {
    /// Checks the lengths against the time axis. Without them every sequence fills it.
    pub fn new(lengths: Option<&Tensor>, time: usize, batch: usize) -> Result<Self> {
        let Some(lengths) = lengths.map(i64::view) else {
            return Ok(Self {
                order: (0..batch).collect(),
                lengths: vec![time; batch],
            });
        };
        if let Some(at) = lengths
            .iter()
            .position(|length| !(0..=time as i64).contains(length))
        {
            bail!(
                Invalid,
                "expected lengths from 0 to {time} (the time axis), found lengths[{at}] = {}",
                lengths[at]
            );
        }
        let mut order: Vec<_> = (0..batch).collect();
        order.sort_by_key(|&sequence| -lengths[sequence]);
        Ok(Self {
            lengths: order
                .iter()
                .map(|&sequence| lengths[sequence] as usize)
                .collect(),
            order,
        })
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

    /// Cuts the steps into stretches of at most `max_rows` live rows, but at least one step each.
    pub fn stretches(&self, max_rows: usize) -> Vec<std::ops::Range<usize>> {
        let mut stretches = Vec::new();
        let (mut start, mut rows) = (0, 0);
        for step in 0..self.steps() {
            if step > start && rows + self.live(step) > max_rows {
                stretches.push(start..step);
                (start, rows) = (step, 0);
            }
            rows += self.live(step);
        }
        stretches.extend((rows > 0).then(|| start..self.steps()));
        stretches
    }
}

/// The row-major numbers of the rows of `shape` for which `mask`, broadcast to it, is true.
pub fn live_rows(mask: &Tensor, shape: &[usize]) -> Vec<usize> {
    let fits = mask
        .shape()
        .iter()
        .rev()
        .zip(shape.iter().rev())
        .all(|(&size, &rows)| size == 1 || size == rows);
    if !fits {
        // One row that is later broadcast against a longer mask.
        return (0..shape.iter().product()).collect();
    }
    let flags = Layout::dense(mask.shape())
        .broadcast(shape)
        .collect(bool::view(mask));
    (0..flags.len()).filter(|&row| flags[row]).collect()
}
