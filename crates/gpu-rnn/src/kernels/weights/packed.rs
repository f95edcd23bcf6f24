//! Packed weights, and where their rows are.

use std::ops::Range;
use std::sync::Arc;

pub use unspool_shaders::{GROUPS_PER_PANEL, MATRIX_ROW};
use unspool_shaders::{Panels, WeightFormat};

use crate::device::pool::Allocation;

/// Numbers in one row of a panel.
pub(super) const ROW: usize = 4 * GROUPS_PER_PANEL;
pub const BIAS_ROW: usize = 0;
pub const PEEPHOLE_ROW: usize = 1;

/// In a panel of bytes: the row of floats that holds the scales, and the row of words that holds the zero points.
pub(super) const SCALE_ROW: usize = 2;
pub(super) const ZERO_POINT_WORD: usize = 4 * (SCALE_ROW + 1);

/// The format of weights that are not quantised.
pub fn float_format(is_half: bool) -> WeightFormat {
    if is_half {
        WeightFormat::Half
    } else {
        WeightFormat::Single
    }
}

/// The rows of a panel before its matrix, in groups of the matrix's size.
pub(super) fn header_rows(format: WeightFormat) -> usize {
    match format {
        WeightFormat::Single | WeightFormat::Half => MATRIX_ROW,
        WeightFormat::Byte => ZERO_POINT_WORD + 1,
    }
}

/// A stack of packed matrices.
pub struct Weights {
    pub memory: Arc<Allocation>,
    pub matrices: usize,
    pub depth: usize,
    pub groups: usize,
    /// Bytes of one group in one row.
    pub group_bytes: u64,
    pub(super) format: WeightFormat,
}

impl Weights {
    /// The groups, with those that fill the last panel.
    pub fn padded_groups(&self) -> usize {
        self.groups.next_multiple_of(GROUPS_PER_PANEL)
    }

    /// The rows of a panel that a pass over these depths needs in its binding. Every row of bytes
    /// needs the scales at the panel's start.
    pub fn rows_for(&self, depths: &Range<usize>) -> Range<usize> {
        let first = if self.format == WeightFormat::Byte {
            0
        } else {
            depths.start
        };
        first..header_rows(self.format) + depths.end
    }

    /// Their layout, in a binding that starts with them.
    pub fn panels(&self) -> Panels {
        let panel_stride = (header_rows(self.format) + self.depth) * GROUPS_PER_PANEL;
        Panels {
            weights: 0,
            skipped_rows: 0,
            matrix_stride: self.groups.div_ceil(GROUPS_PER_PANEL) * panel_stride,
            panel_stride,
        }
    }
}
