//! Which part of a kernel is being recorded, for reports of progress.

/// A stretch of one kernel's work, all of which goes from 0 to 1.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Portion {
    pub start: f64,
    length: f64,
}

impl Portion {
    pub const ALL: Self = Self {
        start: 0.0,
        length: 1.0,
    };

    /// Of `total` equal units of this work, `count` from `first` on.
    pub fn part(self, first: usize, count: usize, total: usize) -> Self {
        let unit = self.length / total.max(1) as f64;
        Self {
            start: self.start + unit * first as f64,
            length: unit * count as f64,
        }
    }

    /// For work that prepares this, and counts for nothing.
    pub fn beginning(self) -> Self {
        self.part(0, 0, 1)
    }
}
