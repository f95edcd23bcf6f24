//! The right operand of a product, laid out for the order in which the product reads it.
//!
//! Its columns are cut into panels two SIMD vectors wide. A panel is a row of biases and then a row
//! for each step of the depth, so the product streams through it once. Quantised weights are
//! [`Codes`] instead, and leave the panels only their biases.

use unspool_ir::{Cell, Layout, Narrow, Result, Storage, Stored, allocate};

use crate::codes::Codes;
use crate::widths::{LINE, panel_width};

/// How weights were laid out, which tells apart the packings of one tensor.
#[derive(PartialEq, Eq, Hash)]
pub(crate) enum Recipe {
    Matrices {
        transposed: bool,
        as_bytes: bool,
    },
    Filters {
        groups: usize,
    },
    Recurrent {
        cell: Cell,
        has_bias: bool,
        has_peepholes: bool,
    },
}

/// A matrix `[depth, columns]` and a bias for each column.
#[derive(Default)]
pub(crate) struct Panels {
    storage: Vec<f32>,
    /// Where the first panel starts, on a cache line.
    start: usize,
    pub depth: usize,
    pub columns: usize,
    pub codes: Option<Codes>,
}

/// The elements that weights are packed from.
#[derive(Clone, Copy)]
pub(crate) enum Source<'a> {
    Floats(&'a [f32]),
    Bytes(&'a Narrow),
}

impl<'a> Source<'a> {
    /// Narrow elements stay so if `as_bytes`.
    pub fn new(memory: &'a Storage, as_bytes: bool) -> Self {
        let narrow = memory.as_narrow().filter(|_| as_bytes);
        narrow.map_or_else(|| Self::Floats(f32::elements(memory)), Self::Bytes)
    }
}

impl Panels {
    /// All zeros, in the form that suits `source`.
    pub fn new(source: Source, depth: usize, columns: usize) -> Result<Self> {
        let mut panels = Self::default();
        panels.reset(source, depth, columns)?;
        Ok(panels)
    }

    /// Makes this all zeros of another size.
    pub fn reset(&mut self, source: Source, depth: usize, columns: usize) -> Result<()> {
        let padded = columns.next_multiple_of(panel_width());
        self.codes = match source {
            Source::Floats(_) => None,
            Source::Bytes(_) => Some(Codes::new(depth, padded)?),
        };
        self.depth = depth;
        self.columns = columns;
        let len = self.rows() * padded + LINE;
        match self.storage.get_mut(..len) {
            Some(used) => used.fill(0.0),
            None => self.storage = allocate::zeroed(len)?,
        }
        self.start = self.storage.as_ptr().align_offset(LINE * size_of::<f32>()) % LINE;
        Ok(())
    }

    /// Of floats in one panel.
    #[inline(always)]
    fn rows(&self) -> usize {
        if self.codes.is_some() {
            1
        } else {
            1 + self.depth
        }
    }

    /// The biases of all the panels, if the weights are codes.
    pub fn biases(&self) -> &[f32] {
        &self.storage[self.start..]
    }

    pub fn count(&self) -> usize {
        self.columns.div_ceil(panel_width())
    }

    /// The biases of a panel that is `width` wide, and then its rows.
    #[inline(always)]
    pub fn panel(&self, number: usize, width: usize) -> (&[f32], &[f32]) {
        let len = self.rows() * width;
        self.storage[self.start + number * len..][..len].split_at(width)
    }

    /// Copies a view `[rows..., columns]` of `source` into every `step`-th panel from `first`.
    fn fill(&mut self, source: &[f32], view: &Layout, first_row: usize, first: usize, step: usize) {
        let width = panel_width();
        let last = view.shape.len() - 1;
        let mut padded = view.shape.clone();
        padded[last] = width;
        let place = Layout::dense(&padded);
        for (index, column) in (0..view.shape[last]).step_by(width).enumerate() {
            let count = width.min(view.shape[last] - column);
            let row = (first + index * step) * self.rows() + first_row;
            let target = &mut self.storage[self.start + row * width..];
            view.narrowed(last, column, count).copy(
                source,
                &place.narrowed(last, 0, count),
                target,
            );
        }
    }

    /// Sets the weights of one of `gates` from a view `[depth..., columns]`. The gates take turns,
    /// a panel each, so that all the sums of a unit are near each other. A plain matrix has one.
    pub fn set_weights(&mut self, source: Source, view: &Layout, gate: usize, gates: usize) {
        let width = panel_width();
        let place = |column: usize| (gate + column / width * gates) * width + column % width;
        match (source, &mut self.codes) {
            (Source::Floats(values), None) => self.fill(values, view, 1, gate, gates),
            (Source::Bytes(narrow), Some(codes)) => codes.fill(narrow, view, place),
            _ => unreachable!("panels are made for their source"),
        }
    }

    /// The same for the biases, from a view `[columns]`.
    pub fn set_biases(&mut self, source: &[f32], view: &Layout, gate: usize, gates: usize) {
        self.fill(source, view, 0, gate, gates);
    }

    /// Roughly the time that this many rows take, in multiplications. Streaming the weights from
    /// memory costs as much as a few rows do.
    pub fn work(&self, rows: usize) -> usize {
        const ROWS_PER_STREAMING: usize = 3;
        (rows + ROWS_PER_STREAMING) * self.depth * self.columns
    }
}
