//! Brings the rows of a product's left operand into the 16 bits that quantised weights are multiplied by.

use std::cell::Cell;
use std::ops::Range;

use rten_simd::{Isa, SimdOp};

use super::integers::{IntegerBlock, Rounded};
use crate::codes::Codes;
use crate::panels::Panels;
use crate::widths::{panel_width, strip_width};

/// How much of each row counts.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Precision {
    /// One part in 2^15 of its largest element.
    Rounded,
    /// One part in 2^30. That takes twice as long, unless the rounding loses nothing.
    Full,
}

#[derive(Default)]
struct Memory {
    rounded: Rounded,
    /// What `rounded` lacks, if that is wanted and is anything.
    rest: Rounded,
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

impl<'a, Rows: Iterator<Item: ExactSizeIterator<Item = &'a [f32]>> + Clone> SimdOp
    for Rounder<'_, Rows>
{
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, _: I) {
        let Memory { rounded, rest, row } = self.memory;
        rounded.clear();
        rest.clear();
        for mut segments in self.rows.clone() {
            if segments.len() == 1 {
                rounded.push(segments.next().unwrap_or_default());
            } else {
                row.clear();
                segments.for_each(|segment| row.extend_from_slice(segment));
                rounded.push(row);
            }
        }
        if self.precision == Precision::Rounded || !rounded.is_inexact {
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
        let parts = [
            (&self.0.rounded, Some(weights.biases())),
            (&self.0.rest, None),
        ];
        for (left, biases) in parts.into_iter().filter(|(left, _)| !left.is_empty()) {
            IntegerBlock {
                left,
                codes,
                biases,
                columns: weights.columns,
                strips: panels.start * strips_per_panel..panels.end * strips_per_panel,
                sums,
                stride,
            }
            .dispatch();
        }
    }
}
