//! Rows in 8 bits, which a processor with VNNI multiplies twice as fast as 16.
//!
//! An element is `(byte + offset) * unit`, and each row has its own offset and unit.

use rten_simd::Isa;
use rten_simd::ops::{BitOps, NumOps, ToFloat};

use super::left::{IntegerLeft, ROUNDER};
use crate::codes::{Codes, QUAD, place_in_quad};
use crate::kernels::dots::{ByteSteps, Totals, byte_dots, has_byte_dots};

/// The longest sum that fits 32 bits, when both of its factors may reach 255.
const MAX_DEPTH: usize = i32::MAX as usize / (255 * 255);
/// The steps between the least byte and the greatest.
const SPAN: f32 = 255.0;

#[derive(Default)]
pub(in crate::kernels) struct ByteRows {
    steps: Vec<ByteSteps>,
    units: Vec<f32>,
    offsets: Vec<i32>,
    /// For each row, the sum of its bytes.
    totals: Vec<i32>,
}

/// The least and the greatest of `row` and 0. A NaN ends up in one of them.
#[inline(always)]
fn range(row: &[f32]) -> (f32, f32) {
    // Floats of one sign are ordered as their bits are, and integers vectorise where floats do not.
    const SIGN: u32 = 1 << 31;
    let mut least = SIGN;
    let mut greatest = 0_i32;
    for value in row {
        least = least.max(value.to_bits());
        greatest = greatest.max(value.to_bits().cast_signed());
    }
    (
        f32::from_bits(least),
        f32::from_bits(greatest.cast_unsigned()),
    )
}

impl ByteRows {
    /// Whether rows this long can be bytes, and gain by it.
    pub fn suit(depth: usize) -> bool {
        has_byte_dots() && depth <= MAX_DEPTH
    }

    pub fn is_empty(&self) -> bool {
        self.units.is_empty()
    }

    pub fn clear(&mut self) {
        self.steps.clear();
        self.units.clear();
        self.offsets.clear();
        self.totals.clear();
    }

    /// Adds a row, rounded as `DynamicQuantizeLinear` rounds it.
    #[inline(always)]
    pub fn push_rounded(&mut self, row: &[f32]) {
        let (least, greatest) = range(row);
        // Halved, so that the difference of two finite numbers is finite.
        let unit = (greatest / 2.0 - least / 2.0) / (SPAN / 2.0);
        let unit = match unit.is_finite() {
            true => unit.max(f32::MIN_POSITIVE),
            false => f32::NAN,
        };
        self.push(row, least, unit);
    }

    /// Adds a row, and gives whether it was whole numbers that a byte holds, and so lost nothing.
    #[inline(always)]
    pub fn push_whole(&mut self, row: &[f32]) -> bool {
        let (least, greatest) = range(row);
        // Ordinary floats fail here, before any work.
        let has_whole_ends = least.fract() == 0.0 && greatest.fract() == 0.0;
        has_whole_ends && greatest - least <= SPAN && self.push(row, least, 1.0)
    }

    /// Gives whether every element was a multiple of `unit`.
    #[inline(always)]
    fn push(&mut self, row: &[f32], least: f32, unit: f32) -> bool {
        let factor = 1.0 / unit;
        let lowest = (least * factor).round_ties_even();
        let highest = lowest + SPAN;
        let offset = lowest as i32 - i32::from(i8::MIN);

        let first = self.steps.len();
        self.steps
            .resize(first + row.len().div_ceil(QUAD), [0; QUAD]);
        let steps = &mut self.steps[first..];
        let mut lost = 0;
        let mut total = 0_i32;
        for (byte, value) in steps.as_flattened_mut().iter_mut().zip(row) {
            let scaled = value * factor;
            let shifted = if scaled < highest { scaled } else { highest } + ROUNDER;
            *byte = shifted.to_bits().cast_signed().wrapping_sub(offset) as i8;
            lost |= (shifted - ROUNDER - scaled).to_bits();
            total += i32::from(*byte);
        }
        for quad in steps {
            for (step, byte) in (*quad).into_iter().enumerate() {
                quad[place_in_quad(step)] = byte;
            }
        }
        self.units.push(unit);
        self.offsets.push(offset);
        self.totals.push(total);
        lost == 0
    }
}

#[expect(
    clippy::needless_range_loop,
    reason = "closures would not inherit the instruction set"
)]
impl IntegerLeft for ByteRows {
    fn units(&self) -> &[f32] {
        &self.units
    }

    /// The sum of `(byte + offset) * (code - zero point)` is that of `byte * code`, less the row's
    /// total times the zero point, plus the offset times the column's total.
    #[inline(always)]
    fn sums<I: Isa, const R: usize, const S: usize, const W: usize>(
        &self,
        isa: I,
        codes: &Codes,
        row: usize,
        strip: usize,
    ) -> [[I::F32; S]; R] {
        let quads = codes.quad_count;
        let mut rows = [&[][..]; R];
        for r in 0..R {
            rows[r] = &self.steps[(row + r) * quads..][..quads];
        }
        let mut strips = [&[][..]; S];
        for s in 0..S {
            strips[s] = codes.strip(strip + s);
        }
        let totals: Totals<R, S, W> = byte_dots(rows, strips);

        let integers = isa.i32();
        let zero_points = &codes.zero_points.as_chunks::<W>().0[strip..][..S];
        let column_totals = &codes.totals.as_chunks::<W>().0[strip..][..S];
        let mut sums = [[isa.f32().zero(); S]; R];
        for r in 0..R {
            let row_total = integers.splat(self.totals[row + r]);
            let offset = integers.splat(self.offsets[row + r]);
            for s in 0..S {
                let of_zeros = integers.mul(row_total, integers.load(&zero_points[s]));
                let of_offset = integers.mul(offset, integers.load(&column_totals[s]));
                let centred = integers.sub(integers.load(&totals[r][s]), of_zeros);
                sums[r][s] = integers.to_float(integers.add(centred, of_offset));
            }
        }
        sums
    }
}
