//! The product with weights of one byte, in integers.
//!
//! Each row of the left operand becomes whole numbers under a scale of its own, as `wide` or `bytes`
//! says. So a row's result depends on no other row. No sum saturates.

mod bytes;
mod left;
mod wide;

use std::ops::Range;

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, Simd, SimdOp};

use crate::codes::Codes;
pub(super) use bytes::ByteRows;
use left::IntegerLeft;
pub(super) use wide::WideRows;

/// Some strips of the weights, and where their products go.
pub(super) struct IntegerBlock<'a> {
    pub codes: &'a Codes,
    pub biases: Option<&'a [f32]>,
    /// Of all the weights, without those that fill the last panel.
    pub columns: usize,
    pub strips: Range<usize>,
    /// Row `r` starts at `r * stride`, with the first of the strips.
    pub sums: &'a mut [f32],
    pub stride: usize,
}

impl IntegerBlock<'_> {
    /// Sets `sums` to the biases plus the product with `left`. Without biases, adds to them.
    pub fn multiply(&mut self, left: &impl IntegerLeft) {
        Product { left, block: self }.dispatch();
    }
}

struct Product<'p, 'a, L> {
    left: &'p L,
    block: &'p mut IntegerBlock<'a>,
}

impl<L: IntegerLeft> SimdOp for Product<'_, '_, L> {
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

impl<L: IntegerLeft> Product<'_, '_, L> {
    /// For strips of `W` columns. A tile has `S` of them, or `MANY` if it has only one row, so that
    /// enough sums are in flight.
    #[inline(always)]
    fn run<I: Isa, const W: usize, const S: usize, const MANY: usize>(mut self, isa: I) {
        let end = self.block.strips.end.min(self.block.columns.div_ceil(W));
        let mut strip = self.block.strips.start;
        while strip < end {
            strip += if self.left.units().len() == 1 && end - strip >= MANY {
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
        let count = self.left.units().len();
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
        let Self { left, block } = self;
        let codes = block.codes;
        let floats = isa.f32();
        let sums = left.sums::<I, R, S, W>(isa, codes, row, strip);
        for s in 0..S {
            let column = (strip + s) * W;
            let scales = floats.load(&codes.scales[column..]);
            let count = W.min(block.columns - column);
            for r in 0..R {
                let start = (row + r) * block.stride + column - block.strips.start * W;
                let target = &mut block.sums[start..][..count];
                let before = match block.biases {
                    Some(biases) => floats.load(&biases[column..]),
                    None => floats.load_pad(target).0,
                };
                let sums = floats.mul(sums[r][s], floats.splat(left.units()[row + r]));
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
