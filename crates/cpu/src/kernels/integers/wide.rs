//! Rows in 16 bits, each under a power of two of its own.
//!
//! Whole numbers up to 2^15 stay exact. What the rounding leaves out can be multiplied as well, which
//! makes the result as good as float32's.

use rten_simd::Isa;
use rten_simd::ops::{BitOps, NumOps, ToFloat};

use super::left::{IntegerLeft, ROUNDER};
use crate::codes::{Codes, QUAD};
use crate::kernels::dots::{Steps, Totals, dots};

/// The quads of the longest sum that fits 32 bits: 256 products of 16 bits and 8.
const QUADS_PER_SUM: usize = 64;

#[derive(Default)]
pub(in crate::kernels) struct WideRows {
    steps: Vec<Steps>,
    units: Vec<f32>,
    /// For each row, the sum of each stretch of [`QUADS_PER_SUM`].
    totals: Vec<i32>,
    /// Whether a row has lost anything.
    pub is_inexact: bool,
}

impl WideRows {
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

#[expect(
    clippy::needless_range_loop,
    reason = "closures would not inherit the instruction set"
)]
impl IntegerLeft for WideRows {
    fn units(&self) -> &[f32] {
        &self.units
    }

    #[inline(always)]
    fn sums<I: Isa, const R: usize, const S: usize, const W: usize>(
        &self,
        isa: I,
        codes: &Codes,
        row: usize,
        strip: usize,
    ) -> [[I::F32; S]; R] {
        let quads = codes.quad_count;
        let stretches = quads.div_ceil(QUADS_PER_SUM);
        let (floats, integers) = (isa.f32(), isa.i32());
        let zero_points = &codes.zero_points.as_chunks::<W>().0[strip..][..S];
        let mut sums = [[floats.zero(); S]; R];
        for stretch in 0..stretches {
            let first = stretch * QUADS_PER_SUM;
            let count = QUADS_PER_SUM.min(quads - first);
            let mut rows = [&[][..]; R];
            for r in 0..R {
                rows[r] = &self.steps[(row + r) * quads + first..][..count];
            }
            let mut strips = [&[][..]; S];
            for s in 0..S {
                strips[s] = &codes.strip(strip + s)[first..][..count];
            }
            let totals: Totals<R, S, W> = dots(rows, strips);
            for r in 0..R {
                let row_total = integers.splat(self.totals[(row + r) * stretches + stretch]);
                for s in 0..S {
                    let of_zeros = integers.mul(row_total, integers.load(&zero_points[s]));
                    let centred = integers.sub(integers.load(&totals[r][s]), of_zeros);
                    sums[r][s] = floats.add(sums[r][s], integers.to_float(centred));
                }
            }
        }
        sums
    }
}
