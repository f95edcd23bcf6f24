//! The innermost loops of the one matrix product, on one thread.
//!
//! The left operand is read where it lies, through a table of rows and one of segments. So the live
//! rows of a batch and the windows of a convolution need no copy, which a GEMM library would make.

use std::ops::Range;

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};
use unspool_ir::Recurrent;

use super::rounding::{IntegerRows, Precision};
use crate::panels::Panels;
use crate::widths::LINE;

/// Rows of a full tile: with two vectors to a row, the sums fill 12 of AVX2's 16 registers.
/// A browser's compiler has fewer to spare, and spills so many that 6 rows take twice as long as 4.
pub(super) const TILE_ROWS: usize = if cfg!(target_family = "wasm") { 4 } else { 6 };
/// Rows that pass over one panel while it is in the nearest cache.
pub(super) const BLOCK_ROWS: usize = 16 * TILE_ROWS;

/// A left operand. A row is `run` neighbours from each of `segments`, which count from its start.
#[derive(Clone, Copy)]
pub(super) struct Left<'a> {
    pub values: &'a [f32],
    pub rows: &'a [usize],
    pub segments: &'a [usize],
    pub run: usize,
}

impl<'a> Left<'a> {
    /// Rows that are each one stretch of `values`.
    pub fn dense(values: &'a [f32], rows: &'a [usize], depth: usize) -> Self {
        Self {
            values,
            rows,
            segments: if depth == 0 { &[] } else { &[0] },
            run: depth,
        }
    }

    /// Sets `sums` to the biases plus the product with some panels. Row `r` of the sums starts at
    /// `r * stride`, with the first of those panels.
    pub fn multiply_panels(
        self,
        weights: &Panels,
        panels: Range<usize>,
        sums: &mut [f32],
        stride: usize,
    ) {
        for (rows, sums) in self
            .rows
            .chunks(BLOCK_ROWS)
            .zip(sums.chunks_mut(BLOCK_ROWS * stride))
        {
            let left = Left { rows, ..self };
            if let Some(codes) = &weights.codes {
                left.as_integers(Precision::Full).multiply(
                    weights,
                    codes,
                    panels.clone(),
                    sums,
                    stride,
                );
                continue;
            }
            Block {
                left,
                weights,
                panels: panels.clone(),
                sums,
                stride,
            }
            .dispatch();
        }
    }

    fn as_integers(self, precision: Precision) -> IntegerRows {
        let row = |&start: &usize| {
            (self.segments.iter()).map(move |segment| &self.values[start + segment..][..self.run])
        };
        IntegerRows::new(self.rows.iter().map(row), precision)
    }

    /// For a recurrent layer, whose rows are rounded once if `weights` are quantised.
    pub fn rounded_for(self, layer: &Recurrent, weights: &'a Panels) -> Factors<'a> {
        let precision = match layer.may_round_to_bytes {
            true => Precision::Byte,
            false => Precision::Rounded,
        };
        let integers = weights.codes.as_ref().map(|_| self.as_integers(precision));
        Factors {
            left: self,
            weights,
            integers,
        }
    }

    /// [`multiply_panels`](Self::multiply_panels) with all the panels.
    pub fn multiply(self, weights: &Panels, sums: &mut [f32], stride: usize) {
        self.multiply_panels(weights, 0..weights.count(), sums, stride);
    }
}

/// Both operands of a product.
pub(super) struct Factors<'a> {
    left: Left<'a>,
    weights: &'a Panels,
    integers: Option<IntegerRows>,
}

impl Factors<'_> {
    /// As [`Left::multiply_panels`].
    pub fn multiply_panels(&self, panels: Range<usize>, sums: &mut [f32], stride: usize) {
        match self.integers.as_ref().zip(self.weights.codes.as_ref()) {
            Some((rows, codes)) => rows.multiply(self.weights, codes, panels, sums, stride),
            None => self
                .left
                .multiply_panels(self.weights, panels, sums, stride),
        }
    }
}

struct Block<'a> {
    left: Left<'a>,
    weights: &'a Panels,
    panels: Range<usize>,
    sums: &'a mut [f32],
    stride: usize,
}

impl SimdOp for Block<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(mut self, isa: I) {
        // Few rows take several panels at once, so that enough sums are in flight to hide the
        // adder's latency.
        let mut panel = self.panels.start;
        while panel < self.panels.end {
            panel += match (self.left.rows.len(), self.panels.end - panel) {
                (1, 4..) => self.tile::<I, 1, 4>(isa, 0, panel),
                (2, 2..) => self.tile::<I, 2, 2>(isa, 0, panel),
                _ => self.column_of_tiles(isa, panel),
            };
        }
    }
}

/// The sums of `R` rows and `P` panels, each two vectors wide.
type Sums<I, const R: usize, const P: usize> = [[[<I as Isa>::F32; 2]; P]; R];

#[expect(
    clippy::needless_range_loop,
    reason = "closures would not inherit the instruction set"
)]
impl Block<'_> {
    /// Multiplies all the rows by one panel, and gives 1.
    #[inline(always)]
    fn column_of_tiles<I: Isa>(&mut self, isa: I, panel: usize) -> usize {
        let count = self.left.rows.len();
        let mut row = 0;
        while row < count {
            // A tile of fewer than four rows waits for the adder, so the last rows are shared out.
            let rows = match count - row {
                left if TILE_ROWS == 4 => left.min(4),
                7 | 8 => 4,
                9 | 13 | 14 | 15 => 5,
                left => left.min(TILE_ROWS),
            };
            match rows {
                1 => self.tile::<I, 1, 1>(isa, row, panel),
                2 => self.tile::<I, 2, 1>(isa, row, panel),
                3 => self.tile::<I, 3, 1>(isa, row, panel),
                4 => self.tile::<I, 4, 1>(isa, row, panel),
                5 => self.tile::<I, 5, 1>(isa, row, panel),
                _ => self.tile::<I, TILE_ROWS, 1>(isa, row, panel),
            };
            row += rows;
        }
        1
    }

    /// Multiplies `R` rows by `P` panels, and gives `P`.
    #[inline(always)]
    fn tile<I: Isa, const R: usize, const P: usize>(
        &mut self,
        isa: I,
        row: usize,
        panel: usize,
    ) -> usize {
        let ops = isa.f32();
        let lanes = ops.len();
        let width = 2 * lanes;
        let Left {
            values,
            rows: starts,
            segments,
            run,
        } = self.left;
        let starts = &starts[row..][..R];
        let mut sums: Sums<I, R, P> = [[[ops.zero(); 2]; P]; R];
        let mut unread = [&[][..]; P];
        for p in 0..P {
            let biases;
            (biases, unread[p]) = self.weights.panel(panel + p, width);
            for r in 0..R {
                sums[r][p] = [ops.load(biases), ops.load(&biases[lanes..])];
            }
        }
        for segment in segments {
            // Slices of one length let one bounds check serve them all.
            let mut rows = [&[][..]; R];
            for r in 0..R {
                rows[r] = &values[starts[r] + segment..][..run];
            }
            let mut panels = [&[][..]; P];
            for p in 0..P {
                (panels[p], unread[p]) = unread[p].split_at(run * width);
            }
            for (k, first) in (0..run).zip(panels[0].chunks_exact(width)) {
                for p in 0..P {
                    let weights = if p == 0 {
                        first
                    } else {
                        &panels[p][k * width..][..width]
                    };
                    let (low, high) = (ops.load(weights), ops.load(&weights[lanes..]));
                    for r in 0..R {
                        let x = ops.splat(rows[r][k]);
                        sums[r][p][0] = ops.mul_add(x, low, sums[r][p][0]);
                        sums[r][p][1] = ops.mul_add(x, high, sums[r][p][1]);
                    }
                }
            }
        }
        self.store::<I, R, P>(isa, sums, row, panel);
        P
    }

    #[inline(always)]
    fn store<I: Isa, const R: usize, const P: usize>(
        &mut self,
        isa: I,
        sums: Sums<I, R, P>,
        row: usize,
        panel: usize,
    ) {
        let ops = isa.f32();
        let lanes = ops.len();
        let width = 2 * lanes;
        for r in 0..R {
            for p in 0..P {
                let [low, high] = sums[r][p];
                let column = (panel + p - self.panels.start) * width;
                let target = &mut self.sums[(row + r) * self.stride + column..];
                let columns_left = self.weights.columns - (panel + p) * width;
                if columns_left >= width {
                    ops.store(low, target);
                    ops.store(high, &mut target[lanes..]);
                } else {
                    let mut spilt = [0.0; 2 * LINE];
                    ops.store(low, &mut spilt);
                    ops.store(high, &mut spilt[lanes..]);
                    target[..columns_left].copy_from_slice(&spilt[..columns_left]);
                }
            }
        }
    }
}
