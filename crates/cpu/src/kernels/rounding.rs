//! Brings the rows of a product's left operand into the whole numbers that quantised weights are multiplied by.

use std::cell::Cell;
use std::ops::Range;

use rten_simd::{Isa, SimdOp};

use super::integers::{ByteRows, IntegerBlock, WideRows};
use crate::codes::Codes;
use crate::panels::Panels;
use crate::widths::{panel_width, strip_width};

/// How much of each row counts.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Precision {
    /// One part in 255 of its range where that is faster, and otherwise as `Rounded`.
    Byte,
    /// One part in 2^15 of its largest element.
    Rounded,
    /// One part in 2^30. That takes twice as long, unless the rounding loses nothing.
    Full,
}

#[derive(Default)]
struct Memory {
    /// All the rows, or none if the next two hold them.
    bytes: ByteRows,
    rounded: WideRows,
    /// What `rounded` lacks, if that is wanted and is anything.
    rest: WideRows,
    row: Vec<f32>,
}

thread_local! {
    /// Kept between products, so that they need not allocate.
    static MEMORY: Cell<Memory> = Cell::default();
}

struct Rounder<'a, Rows> {
    rows: Rows,
    precision: Precision,
    memory: &'a mut Memory,
}

/// A row in one piece, which is `scratch` if it has several.
#[inline(always)]
fn joined<'s, 'a: 's>(
    mut segments: impl ExactSizeIterator<Item = &'a [f32]>,
    scratch: &'s mut Vec<f32>,
) -> &'s [f32] {
    if segments.len() == 1 {
        return segments.next().unwrap_or_default();
    }
    scratch.clear();
    segments.for_each(|segment| scratch.extend_from_slice(segment));
    scratch
}

impl<'a, Rows: Iterator<Item: ExactSizeIterator<Item = &'a [f32]>> + Clone> Rounder<'_, Rows> {
    /// Gives whether bytes are precise enough, as they are for what a quantiser has rounded.
    #[inline(always)]
    fn try_bytes(&mut self) -> bool {
        let Memory { bytes, row, .. } = self.memory;
        for segments in self.rows.clone() {
            let row = joined(segments, row);
            if !ByteRows::suit(row.len()) {
                return false;
            }
            if self.precision == Precision::Byte {
                bytes.push_rounded(row);
            } else if !bytes.push_whole(row) {
                bytes.clear();
                return false;
            }
        }
        true
    }

    #[inline(always)]
    fn widely(self) {
        let Memory {
            rounded, rest, row, ..
        } = self.memory;
        for segments in self.rows.clone() {
            rounded.push(joined(segments, row));
        }
        if self.precision != Precision::Full || !rounded.is_inexact {
            return;
        }
        for (number, segments) in self.rows.enumerate() {
            row.clear();
            segments.for_each(|segment| row.extend_from_slice(segment));
            rounded.subtract_from(number, row);
            rest.push(row);
        }
    }
}

impl<'a, Rows: Iterator<Item: ExactSizeIterator<Item = &'a [f32]>> + Clone> SimdOp
    for Rounder<'_, Rows>
{
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(mut self, _: I) {
        self.memory.bytes.clear();
        self.memory.rounded.clear();
        self.memory.rest.clear();
        if !self.try_bytes() {
            self.widely();
        }
    }
}

/// Rows that can be multiplied by codes.
pub(super) struct IntegerRows(Memory);

impl Drop for IntegerRows {
    fn drop(&mut self) {
        MEMORY.set(std::mem::take(&mut self.0));
    }
}

impl IntegerRows {
    /// Each of `rows` gives the stretches that it is made of.
    pub fn new<'a>(
        rows: impl Iterator<Item: ExactSizeIterator<Item = &'a [f32]>> + Clone,
        precision: Precision,
    ) -> Self {
        let mut memory = MEMORY.take();
        Rounder {
            rows,
            precision,
            memory: &mut memory,
        }
        .dispatch();
        Self(memory)
    }

    /// Sets `sums` to the biases plus the product with some panels of `weights`, whose `codes` these are.
    pub fn multiply(
        &self,
        weights: &Panels,
        codes: &Codes,
        panels: Range<usize>,
        sums: &mut [f32],
        stride: usize,
    ) {
        let strips_per_panel = panel_width() / strip_width();
        let strips = panels.start * strips_per_panel..panels.end * strips_per_panel;
        let Memory {
            bytes,
            rounded,
            rest,
            ..
        } = &self.0;
        let mut block = IntegerBlock {
            codes,
            biases: Some(weights.biases()),
            columns: weights.columns,
            strips,
            sums,
            stride,
        };
        if cfg!(target_arch = "x86_64") && !bytes.is_empty() {
            return block.multiply(bytes);
        }
        block.multiply(rounded);
        if !rest.is_empty() {
            block.biases = None;
            block.multiply(rest);
        }
    }
}
