//! The one matrix product behind `MatMul`, convolution and the recurrent layers.
//!
//! The left operand is read where it lies, through a table of row positions and one of depth offsets. So the live
//! rows of a padded batch and the windows of a convolution need no copy, which a general GEMM library would make.

use std::ops::Range;

use rayon::prelude::*;
use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};

use crate::Layout;

/// Rows of a full tile: with two vectors to a row, the sums fill 12 of AVX2's 16 registers.
const TILE_ROWS: usize = 6;
/// Rows that pass over one panel while it is in the nearest cache.
const BLOCK_ROWS: usize = 16 * TILE_ROWS;
/// Multiplications that are worth waking another thread for. Streaming a weight counts as several rows.
pub(super) const PARALLEL_WORK: usize = 1 << 21;
const ROWS_PER_STREAMED_WEIGHT: usize = 3;
/// Floats in a cache line.
const LINE: usize = 16;

/// A right operand `[depth, columns]`, cut into panels two SIMD vectors wide, each stored row after row.
pub(crate) struct Panels {
    storage: Vec<f32>,
    /// Where the first panel starts, on a cache line.
    start: usize,
    width: usize,
    pub depth: usize,
    pub columns: usize,
}

struct VectorLength;

impl SimdOp for VectorLength {
    type Output = usize;

    fn eval<I: Isa>(self, isa: I) -> usize {
        isa.f32().len()
    }
}

impl Panels {
    /// Packs the `[depth, columns]` view `matrix` of `source`.
    pub fn new(source: &[f32], matrix: &Layout) -> Self {
        let (depth, columns, width) = (
            matrix.shape[0],
            matrix.shape[1],
            2 * VectorLength.dispatch(),
        );
        let mut storage = vec![0.0; depth * columns.next_multiple_of(width) + LINE];
        let start = storage.as_ptr().align_offset(LINE * size_of::<f32>()) % LINE;
        for first in (0..columns).step_by(width) {
            let count = width.min(columns - first);
            let panel = Layout::dense(&[depth, width]).narrowed(1, 0, count);
            matrix.narrowed(1, first, count).copy(
                source,
                &panel,
                &mut storage[start + first * depth..],
            );
        }
        Self {
            storage,
            start,
            width,
            depth,
            columns,
        }
    }

    fn count(&self) -> usize {
        self.columns.div_ceil(self.width)
    }

    /// Roughly the time that multiplying this many rows takes, in multiplications.
    pub fn work(&self, rows: usize) -> usize {
        (rows + ROWS_PER_STREAMED_WEIGHT) * self.depth * self.columns
    }
}

/// A left operand: element `k` of row `r` is `values[rows[r] + offsets[k]]`, or without offsets `values[rows[r] + k]`.
#[derive(Clone, Copy)]
pub(super) struct Rows<'a> {
    pub values: &'a [f32],
    pub rows: &'a [usize],
    pub offsets: Option<&'a [usize]>,
}

impl Rows<'_> {
    /// `sums += self * weights` on this thread. Row `r` of the sums starts at `r * stride`.
    pub fn multiply(self, weights: &Panels, sums: &mut [f32], stride: usize) {
        for (rows, sums) in self
            .rows
            .chunks(BLOCK_ROWS)
            .zip(sums.chunks_mut(BLOCK_ROWS * stride))
        {
            Block {
                left: Rows { rows, ..self },
                weights,
                panels: 0..weights.count(),
                sums,
                stride,
            }
            .dispatch();
        }
    }

    /// The same, on all cores if there is enough work.
    pub fn multiply_in_parallel(self, weights: &Panels, sums: &mut [f32], stride: usize) {
        let (count, threads) = (self.rows.len(), rayon::current_num_threads());
        let threads = threads.min(weights.work(count) / (PARALLEL_WORK / 2));
        if threads < 2 {
            self.multiply(weights, sums, stride);
        } else if count >= threads * BLOCK_ROWS / 2 || weights.count() < threads {
            let share = count
                .div_ceil(threads)
                .next_multiple_of(TILE_ROWS)
                .min(BLOCK_ROWS);
            let shares = self
                .rows
                .par_chunks(share)
                .zip(sums.par_chunks_mut(share * stride));
            shares.for_each(|(rows, sums)| Rows { rows, ..self }.multiply(weights, sums, stride));
        } else {
            // Few rows: each thread streams its own share of the weights.
            let share = weights.count().div_ceil(threads);
            let part_stride = share * weights.width;
            let mut parts = vec![0.0; weights.count().div_ceil(share) * count * part_stride];
            parts
                .par_chunks_mut(count * part_stride)
                .enumerate()
                .for_each(|(index, sums)| {
                    let panels = index * share..weights.count().min((index + 1) * share);
                    Block {
                        left: self,
                        weights,
                        panels,
                        sums,
                        stride: part_stride,
                    }
                    .dispatch();
                });
            for (index, part) in parts.chunks(part_stride).enumerate() {
                let row = &mut sums[index % count * stride..]
                    [index / count * part_stride..weights.columns];
                row.iter_mut()
                    .zip(part)
                    .for_each(|(sum, part)| *sum += part);
            }
        }
    }
}

/// Some rows times some panels. The sums start at the first of those panels.
struct Block<'a> {
    left: Rows<'a>,
    weights: &'a Panels,
    panels: Range<usize>,
    sums: &'a mut [f32],
    stride: usize,
}

impl SimdOp for Block<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(mut self, isa: I) {
        let count = self.left.rows.len();
        // Few rows take several panels at once, so that enough sums are in flight to hide the adder's latency.
        let mut panel = self.panels.start;
        while panel < self.panels.end {
            panel += match (count, self.panels.end - panel) {
                (1, 4..) => self.tile::<I, 1, 4>(isa, 0, panel),
                (2, 2..) => self.tile::<I, 2, 2>(isa, 0, panel),
                _ => {
                    let mut row = 0;
                    while row < count {
                        let rows = if matches!(count - row, 7 | 8) {
                            4
                        } else {
                            TILE_ROWS.min(count - row)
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
            };
        }
    }
}

impl Block<'_> {
    /// Adds the product of `R` rows and `P` panels to the sums, and gives `P`.
    #[inline(always)]
    #[expect(
        clippy::needless_range_loop,
        reason = "closures would not inherit the instruction set"
    )]
    fn tile<I: Isa, const R: usize, const P: usize>(
        &mut self,
        isa: I,
        row: usize,
        panel: usize,
    ) -> usize {
        let (
            ops,
            Panels {
                storage,
                start,
                depth,
                columns,
                ..
            },
        ) = (isa.f32(), self.weights);
        let (lanes, depth) = (ops.len(), *depth);
        let width = 2 * lanes;
        // Slices of one length let one bounds check serve them all.
        let reach = self
            .left
            .offsets
            .map_or(depth, |offsets| offsets[depth - 1] + 1);
        let mut rows = [&[][..]; R];
        for r in 0..R {
            rows[r] = &self.left.values[self.left.rows[row + r]..][..reach];
        }
        let mut panels = [&[][..]; P];
        for p in 0..P {
            panels[p] = &storage[start + (panel + p) * depth * width..][..depth * width];
        }
        let mut sums = [[[ops.zero(); 2]; P]; R];
        macro_rules! over_depth {
            ($offsets:expr) => {
                for ((k, offset), first) in $offsets.enumerate().zip(panels[0].chunks_exact(width))
                {
                    for p in 0..P {
                        let weights = if p == 0 {
                            first
                        } else {
                            &panels[p][k * width..][..width]
                        };
                        let (low, high) = (ops.load(weights), ops.load(&weights[lanes..]));
                        for r in 0..R {
                            let x = ops.splat(rows[r][offset]);
                            sums[r][p] = [
                                ops.mul_add(x, low, sums[r][p][0]),
                                ops.mul_add(x, high, sums[r][p][1]),
                            ];
                        }
                    }
                }
            };
        }
        match self.left.offsets {
            Some(offsets) => over_depth!(offsets.iter().copied()),
            None => over_depth!((0..reach)),
        }
        for r in 0..R {
            for p in 0..P {
                let target = &mut self.sums
                    [(row + r) * self.stride + (panel + p - self.panels.start) * width..];
                let [low, high] = sums[r][p];
                if (panel + p + 1) * width <= *columns {
                    ops.store(ops.add(ops.load(target), low), target);
                    ops.store(
                        ops.add(ops.load(&target[lanes..]), high),
                        &mut target[lanes..],
                    );
                } else {
                    let mut spilt = [0.0; 2 * LINE];
                    ops.store(low, &mut spilt);
                    ops.store(high, &mut spilt[lanes..]);
                    target[..columns % width]
                        .iter_mut()
                        .zip(spilt)
                        .for_each(|(sum, part)| *sum += part);
                }
            }
        }
        P
    }
}
