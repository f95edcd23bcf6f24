//! The product with weights of one byte, in integers.
//!
//! Each row of the left operand is rounded to 16 bits, under a power of two of its own. So a row's
//! result depends on no other row, whole numbers up to 2^15 stay exact, and no sum saturates.
//! What the rounding leaves out can be multiplied as well, which makes the result as good as float32's.

use std::ops::Range;

use rten_simd::ops::{BitOps, NumOps, ToFloat};
use rten_simd::{Isa, Simd, SimdOp};

use super::dots::{Steps, Totals, dots};
use crate::codes::{Codes, QUAD};

/// The quads of the longest sum that fits 32 bits: 256 products of 16 bits and 8.
const QUADS_PER_SUM: usize = 64;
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
    fn eval<I: Isa>(self, isa: I) {
        // AVX-512, which has the widest vectors, also has twice the registers.
        match isa.f32().len() {
            16 => self.run::<I, 16, 4, 8>(isa),
            8 => self.run::<I, 8, 2, 4>(isa),
            4 => self.run::<I, 4, 2, 4>(isa),
            lanes => unreachable!("no instruction set has {lanes} lanes"),
        }
    }
}

#[expect(
    clippy::needless_range_loop,
    reason = "closures would not inherit the instruction set"
)]
impl IntegerBlock<'_> {
    /// For strips of `W` columns. A tile has `S` of them, or `MANY` if it has only one row, so that
    /// enough sums are in flight.
    #[inline(always)]
    fn run<I: Isa, const W: usize, const S: usize, const MANY: usize>(mut self, isa: I) {
        let end = self.strips.end.min(self.columns.div_ceil(W));
        let mut strip = self.strips.start;
        while strip < end {
            strip += if self.left.units.len() == 1 && end - strip >= MANY {
                self.tile::<I, 1, MANY, W>(isa, 0, strip)
            } else if end - strip >= S {
                self.column_of_tiles::<I, S, W>(isa, strip)
            } else {
                self.column_of_tiles::<I, 1, W>(isa, strip)
            };
        }
    }

    /// Multiplies all the rows by `S` strips, and gives `S`.
    #[inline(always)]
    fn column_of_tiles<I: Isa, const S: usize, const W: usize>(
        &mut self,
        isa: I,
        strip: usize,
    ) -> usize {
        let count = self.left.units.len();
        let mut row = 0;
        while row < count {
            let rows = match count - row {
                6 | 10.. if W == 16 => 6,
                left => left.min(4),
            };
            match rows {
                1 => self.tile::<I, 1, S, W>(isa, row, strip),
                2 => self.tile::<I, 2, S, W>(isa, row, strip),
                3 => self.tile::<I, 3, S, W>(isa, row, strip),
                4 => self.tile::<I, 4, S, W>(isa, row, strip),
                _ => self.tile::<I, 6, S, W>(isa, row, strip),
            };
            row += rows;
        }
        S
    }

    /// Multiplies `R` rows by `S` strips, and gives `S`.
    #[inline(always)]
    fn tile<I: Isa, const R: usize, const S: usize, const W: usize>(
        &mut self,
        isa: I,
        row: usize,
        strip: usize,
    ) -> usize {
        let Self { left, codes, .. } = *self;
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
                rows[r] = &left.steps[(row + r) * quads + first..][..count];
            }
            let mut strips = [&[][..]; S];
            for s in 0..S {
                strips[s] = &codes.strip(strip + s)[first..][..count];
            }
            let totals: Totals<R, S, W> = dots(rows, strips);
            for r in 0..R {
                let row_total = integers.splat(left.totals[(row + r) * stretches + stretch]);
                for s in 0..S {
                    let of_zeros = integers.mul(row_total, integers.load(&zero_points[s]));
                    let centred = integers.sub(integers.load(&totals[r][s]), of_zeros);
                    sums[r][s] = floats.add(sums[r][s], integers.to_float(centred));
                }
            }
        }
        for s in 0..S {
            let column = (strip + s) * W;
            let scales = floats.load(&codes.scales[column..]);
            let count = W.min(self.columns - column);
            for r in 0..R {
                let start = (row + r) * self.stride + column - self.strips.start * W;
                let target = &mut self.sums[start..][..count];
                let before = match self.biases {
                    Some(biases) => floats.load(&biases[column..]),
                    None => floats.load_pad(target).0,
                };
                let sums = floats.mul(sums[r][s], floats.splat(left.units[row + r]));
                let results = floats.mul_add(sums, scales, before);
                if count == W {
                    floats.store(results, target);
                } else {
                    target.copy_from_slice(&results.to_array().as_ref()[..count]);
                }
            }
        }
        S
    }
}
