//! The product with weights of one byte, in integers.
//!
//! Each row of the left operand is rounded to 16 bits, under a power of two of its own. So a row's
//! result depends on no other row, whole numbers up to 2^15 stay exact, and no sum saturates.
//! What the rounding leaves out can be multiplied as well, which makes the result as good as float32's.

use std::ops::Range;

use rten_simd::{Isa, SimdOp};

use super::dots::{Steps, Totals, dots};
use crate::codes::{Codes, QUAD, STRIP};

/// The quads of the longest sum that fits 32 bits: 256 products of 16 bits and 8.
const QUADS_PER_SUM: usize = 64;
const TILE_ROWS: usize = 4;
/// Adding this leaves a small float's nearest whole number in its low bits.
const ROUNDER: f32 = 12_582_912.0;

/// Rows in 16 bits.
#[derive(Default)]
pub(super) struct Rounded {
    steps: Vec<Steps>,
    /// For each row, what 1 stands for. NaN if the row is not finite.
    units: Vec<f32>,
    /// For each row, the sum of each stretch of [`QUADS_PER_SUM`].
    totals: Vec<i32>,
    /// Whether a row has lost anything.
    pub is_inexact: bool,
}

impl Rounded {
    pub fn is_empty(&self) -> bool {
        self.units.is_empty()
    }

    pub fn clear(&mut self) {
        self.steps.clear();
        self.units.clear();
        self.totals.clear();
        self.is_inexact = false;
    }

    /// Takes from `row` what it was rounded to, given its number.
    #[inline(always)]
    pub fn subtract_from(&self, number: usize, row: &mut [f32]) {
        let rounded = self.steps[number * row.len().div_ceil(QUAD)..].as_flattened();
        let unit = self.units[number];
        for (value, &rounded) in row.iter_mut().zip(rounded) {
            *value -= f32::from(rounded) * unit;
        }
    }

    /// Adds a row that is not empty.
    #[inline(always)]
    pub fn push(&mut self, row: &[f32]) {
        let power_of_two = |exponent: i32| f32::from_bits(((exponent + 127) as u32) << 23);
        let mut largest = 0;
        for value in row {
            largest = largest.max(value.abs().to_bits());
        }
        // The exponent at which the largest value is just below 2^15.
        let exponent = ((largest >> 23) as i32 - 141).max(-126);
        let is_finite = f32::from_bits(largest).is_finite();
        self.units.push(if is_finite {
            power_of_two(exponent)
        } else {
            f32::NAN
        });

        let first = self.steps.len();
        self.steps
            .resize(first + row.len().div_ceil(QUAD), [0; QUAD]);
        let rounded = self.steps[first..].as_flattened_mut();
        let factor = power_of_two(-exponent);
        let mut lost = 0;
        for (rounded, value) in rounded.iter_mut().zip(row) {
            let scaled = value * factor;
            let shifted = if scaled < 32_767.0 { scaled } else { 32_767.0 } + ROUNDER;
            *rounded = shifted.to_bits() as i16;
            lost |= (shifted - ROUNDER - scaled).to_bits();
        }
        self.is_inexact |= lost != 0;
        for stretch in rounded.chunks(QUADS_PER_SUM * QUAD) {
            let mut total = 0_i32;
            for &value in stretch {
                total = total.wrapping_add(value.into());
            }
            self.totals.push(total);
        }
    }
}

/// Sets `sums` to the biases plus the product of some rows with some strips. Without biases, adds to them.
pub(super) struct IntegerBlock<'a> {
    pub left: &'a Rounded,
    pub codes: &'a Codes,
    pub biases: Option<&'a [f32]>,
    /// Of all the weights, without those that fill the last panel.
    pub columns: usize,
    pub strips: Range<usize>,
    /// Row `r` starts at `r * stride`, with the first of the strips.
    pub sums: &'a mut [f32],
    pub stride: usize,
}

impl SimdOp for IntegerBlock<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(mut self, _: I) {
        // Few rows take more strips at once, so that enough sums are in flight.
        let end = self.strips.end.min(self.columns.div_ceil(STRIP));
        let mut strip = self.strips.start;
        while strip < end {
            strip += match (self.left.units.len(), end - strip) {
                (1, 4..) => self.tile::<1, 4>(0, strip),
                (2, 4..) => self.tile::<2, 4>(0, strip),
                (_, 1) => self.column_of_tiles::<1>(strip),
                _ => self.column_of_tiles::<2>(strip),
            };
        }
    }
}

#[expect(
    clippy::needless_range_loop,
    reason = "closures would not inherit the instruction set"
)]
impl IntegerBlock<'_> {
    /// Multiplies all the rows by `S` strips, and gives `S`.
    #[inline(always)]
    fn column_of_tiles<const S: usize>(&mut self, strip: usize) -> usize {
        let count = self.left.units.len();
        for row in (0..count).step_by(TILE_ROWS) {
            match count - row {
                1 => self.tile::<1, S>(row, strip),
                2 => self.tile::<2, S>(row, strip),
                3 => self.tile::<3, S>(row, strip),
                _ => self.tile::<TILE_ROWS, S>(row, strip),
            };
        }
        S
    }

    /// Multiplies `R` rows by `S` strips, and gives `S`.
    #[inline(always)]
    fn tile<const R: usize, const S: usize>(&mut self, row: usize, strip: usize) -> usize {
        let Self { left, codes, .. } = *self;
        let quads = codes.quad_count;
        let stretches = quads.div_ceil(QUADS_PER_SUM);
        let mut sums = [[[0.0_f32; STRIP]; S]; R];
        for stretch in 0..stretches {
            let first = stretch * QUADS_PER_SUM;
            let count = QUADS_PER_SUM.min(quads - first);
            let mut rows = [&[][..]; R];
            for r in 0..R {
                rows[r] = &left.steps[(row + r) * quads + first..][..count];
            }
            let mut strips = [&[][..]; S];
            for s in 0..S {
                strips[s] = &codes.strip(strip + s)[first..][..count];
            }
            let totals: Totals<R, S> = dots(rows, strips);
            for r in 0..R {
                let row_total = left.totals[(row + r) * stretches + stretch];
                for s in 0..S {
                    let zero_points = &codes.zero_points[strip + s];
                    for lane in 0..STRIP {
                        let of_zeros = row_total.wrapping_mul(zero_points[lane]);
                        sums[r][s][lane] += totals[r][s][lane].wrapping_sub(of_zeros) as f32;
                    }
                }
            }
        }
        for s in 0..S {
            let scales = &codes.scales[strip + s];
            let column = (strip + s) * STRIP;
            let count = STRIP.min(self.columns - column);
            for r in 0..R {
                let target = &mut self.sums
                    [(row + r) * self.stride + column - self.strips.start * STRIP..][..count];
                let mut results = [0.0; STRIP];
                match self.biases {
                    Some(biases) => results.copy_from_slice(&biases[column..][..STRIP]),
                    None => results[..count].copy_from_slice(target),
                }
                let unit = left.units[row + r];
                for lane in 0..STRIP {
                    results[lane] += sums[r][s][lane] * unit * scales[lane];
                }
                // A copy of a known length is one store.
                match target.first_chunk_mut() {
                    Some(whole) => *whole = results,
                    None => target.copy_from_slice(&results[..count]),
                }
            }
        }
        S
    }
}
