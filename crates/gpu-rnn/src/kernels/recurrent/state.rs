//! The state of a recurrent layer: five regions of one buffer, so that it takes one binding.

use unspool_ir::Layout;

/// Each region is `[directions, sequences, size]`, with the sequences in the caller's order.
#[derive(Clone, Copy)]
pub(super) enum Region {
    /// The hidden state before an even step.
    Even,
    /// The hidden state before an odd step. A step reads all of one while it writes the other.
    Odd,
    /// Each sequence's hidden state after its own last step. The persistent kernel works here.
    Last,
    /// An LSTM's cell state, or the update gate between a GRU's two stages.
    Cell,
    /// The left operand that the first of two stages makes for the second.
    HandedOn,
}

impl Region {
    /// The hidden state that a step reads.
    pub fn before(step: usize) -> Self {
        if step.is_multiple_of(2) {
            Self::Even
        } else {
            Self::Odd
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct StateLayout {
    pub directions: usize,
    pub sequences: usize,
    /// Of the hidden state. It differs from `units` only with a projection.
    pub width: usize,
    pub units: usize,
}

impl StateLayout {
    pub fn region(&self, region: Region) -> Layout {
        let size = match region {
            Region::Even | Region::Odd | Region::Last => self.width,
            Region::Cell | Region::HandedOn => self.units,
        };
        Layout {
            offset: self.start(region),
            ..Layout::dense(&[self.directions, self.sequences, size])
        }
    }

    pub fn start(&self, region: Region) -> usize {
        let sizes_before = match region {
            Region::Even => 0,
            Region::Odd => self.width,
            Region::Last => 2 * self.width,
            Region::Cell => 3 * self.width,
            Region::HandedOn => 3 * self.width + self.units,
        };
        self.directions * self.sequences * sizes_before
    }

    /// Both places of the initial hidden state: a sequence of no steps also ends with it.
    pub fn initial_hidden(&self) -> Layout {
        self.region(Region::Even)
            .with_axis(0, 2, self.start(Region::Last) as isize)
    }

    /// Elements in all.
    pub fn count(&self) -> usize {
        self.start(Region::HandedOn) + self.directions * self.sequences * self.units
    }
}
