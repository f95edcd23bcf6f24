//! How the threads of a workgroup share a product, or the weights of a persistent layer.

use minijinja::{Value, context};
use serde::Serialize;

/// Groups of four floats in the workgroup memory that every adapter has.
const NEARBY_GROUPS: usize = 1024;
/// The rows of a thread in [`Staging::Workgroup`], and its elements of each in a slab.
const BLOCK: usize = 8;

/// How the threads of a product get the rows that they all read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Staging {
    /// Each loads them itself.
    Direct,
    /// Each lane of a subgroup loads one and broadcasts it. The tile must not be split.
    Subgroup,
    /// Through workgroup memory. The rows come in bands of eight, each with threads of its own.
    /// At most 16 of them may be side by side.
    Workgroup,
}

/// The part of a product that one workgroup computes. All its sizes are powers of two, apart from the
/// rows of a tile that is not split.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Tile {
    pub rows: usize,
    /// Groups of weights.
    pub width: usize,
    /// Threads that share the inner dimension.
    pub split: usize,
    pub staging: Staging,
}

impl Tile {
    /// The rows of one thread.
    pub fn own_rows(self) -> usize {
        match self.staging {
            Staging::Workgroup => BLOCK,
            Staging::Direct | Staging::Subgroup => self.rows,
        }
    }

    /// The groups of one thread. A product that needs no split has threads enough to give each two.
    pub fn own_groups(self) -> usize {
        match self.staging {
            Staging::Workgroup if self.split == 1 => 2,
            Staging::Workgroup | Staging::Direct | Staging::Subgroup => 1,
        }
    }

    /// The threads that use each weight.
    pub fn bands(self) -> usize {
        self.rows / self.own_rows()
    }

    /// Of a workgroup.
    pub fn threads(self) -> usize {
        self.width / self.own_groups() * self.bands() * self.split
    }

    /// What the templates need beside its fields. Places are those of one line of `nearby`.
    pub(crate) fn variables(self) -> Value {
        let row_places = self.bands() * self.split * BLOCK / 4;
        let staged_places = match self.staging {
            Staging::Workgroup if self.bands() > 1 => row_places + self.split * self.width,
            Staging::Workgroup => row_places,
            Staging::Direct | Staging::Subgroup => 0,
        };
        let joined_places = match self.split {
            1 => 0,
            _ => self.threads().min(NEARBY_GROUPS / self.own_rows()),
        };
        context! {
            own_rows => self.own_rows(),
            own_groups => self.own_groups(),
            bands => self.bands(),
            threads => self.threads(),
            places => staged_places.max(joined_places),
            row_places,
            joined_places,
        }
    }
}

/// Where each thread of the persistent kernel has its groups of weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Residence {
    /// Threads for each unit.
    pub split: usize,
    pub in_registers: usize,
    /// In workgroup memory.
    pub nearby: usize,
    /// Loaded again in every step. It is a multiple of four.
    pub reloaded: usize,
}

impl Residence {
    /// The least `max_in_registers`, which leaves two after `reloaded` is rounded up.
    pub const MIN_IN_REGISTERS: usize = 5;

    /// Keeps at most `max_in_registers` groups, and fills at most `nearby_bytes` of workgroup memory.
    pub fn new(hidden: usize, split: usize, max_in_registers: usize, nearby_bytes: usize) -> Self {
        let share = hidden.div_ceil(split);
        let other_groups = 2 * split * share.div_ceil(4) + (split - 1) * hidden;
        let max_nearby = (nearby_bytes / 16).saturating_sub(other_groups) / (hidden * split);
        let homeless = share
            .saturating_sub(max_in_registers)
            .saturating_sub(max_nearby);
        let reloaded = homeless.next_multiple_of(4);
        let in_registers = (share - reloaded).min(max_in_registers);
        Self {
            split,
            in_registers,
            nearby: share - reloaded - in_registers,
            reloaded,
        }
    }

    /// Of a thread's loops in one step, as the driver that caps them counts.
    pub fn trips(self) -> usize {
        self.reloaded / 4 + 2
    }
}
