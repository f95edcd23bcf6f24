//! Shares a product among threads, and ends each block of sums with its expression while the block
//! is still in the cache.

use unspool_ir::{DType, Layout, Result, Storage, coalesce};
use unspool_runtime::{Fused, Launch};

use super::map::{Evaluator, Stretch};
use super::tiles::{BLOCK_ROWS, Left, TILE_ROWS};
use crate::context::{Context, Scratch, room};
use crate::memory::filled_mut;
use crate::panels::Panels;
use crate::widths::panel_width;

/// The multiplications of one block, which keep it to a few milliseconds.
const MAX_BLOCK_WORK: usize = 1 << 28;
/// A block of small rows takes more than [`BLOCK_ROWS`], until it has this many multiplications.
const MIN_BLOCK_WORK: usize = 1 << 17;

/// Some rows of a product, for one thread to multiply.
pub(super) struct Rows<'a> {
    /// The number of the first.
    pub first: usize,
    /// Where each starts in the left operand. The multiplier may change this.
    pub starts: &'a mut Vec<usize>,
    /// `[rows, columns]`, to be set.
    pub sums: &'a mut [f32],
    /// Working memory.
    pub panels: &'a mut Panels,
}

/// A product whose results are `[rows, columns]` in the order in which they lie.
pub(super) struct Product<'a> {
    /// Where each row starts in the left operand.
    starts: Layout,
    columns: usize,
    /// Multiplications for each row.
    row_work: usize,
    epilogue: Evaluator<'a>,
    results: Stretch<'a>,
}

impl<'a> Product<'a> {
    pub fn new(
        fused: &'a Fused,
        launch: &'a mut Launch<Storage>,
        mut starts: Layout,
        depth: usize,
    ) -> Self {
        let order = &launch.order;
        let columns = launch.shapes[0].1[order[order.len() - 1]];
        let arrange = |layout: &Layout| layout.permuted(order.iter().copied());
        coalesce(std::slice::from_mut(&mut starts));
        Self {
            starts,
            columns,
            row_work: columns * depth.max(1),
            epilogue: Evaluator::new(fused, &launch.loads, &launch.scalars, arrange),
            results: Stretch::new(&mut launch.results),
        }
    }

    /// Runs the product a block of rows at a time.
    pub fn by_rows(
        self,
        context: &mut Context,
        multiply: impl Fn(Rows) -> Result<()> + Sync,
    ) -> Result<()> {
        let Self {
            starts,
            columns,
            row_work,
            epilogue,
            results,
        } = self;
        let count = starts.count();
        let threads = context.threads.worth(count * row_work);
        let most = BLOCK_ROWS
            .clamp(MIN_BLOCK_WORK / row_work, MAX_BLOCK_WORK / row_work)
            .max(1);
        // Equal blocks, the same number for each thread.
        let blocks = count.div_ceil(most).next_multiple_of(threads);
        let block = count.div_ceil(blocks).next_multiple_of(TILE_ROWS);
        let pieces = results.pieces(block * columns);
        context.share(
            threads,
            count.div_ceil(block),
            pieces,
            |mut stretch, scratch| {
                let Scratch {
                    registers,
                    rows,
                    floats,
                    panels,
                    ..
                } = scratch;
                let first = stretch.first / columns;
                rows.clear();
                rows.extend(starts.positions_from(first).take(stretch.len / columns));
                if let Some(sums) = stretch.only_floats().filter(|_| epilogue.is_identity()) {
                    return multiply(Rows {
                        first,
                        starts: rows,
                        sums,
                        panels,
                    });
                }
                let sums = room(floats, stretch.len);
                multiply(Rows {
                    first,
                    starts: rows,
                    sums,
                    panels,
                })?;
                epilogue.run(registers, stretch, sums)
            },
        )
    }

    /// Runs the product of all rows with one matrix. `left` has no rows yet.
    pub fn with_matrix(self, context: &mut Context, left: Left, weights: &Panels) -> Result<()> {
        let count = self.starts.count();
        let threads = context
            .threads
            .worth(weights.work(count))
            .min(weights.count());
        if threads > 1 && count < threads * BLOCK_ROWS / 4 {
            return self.by_columns(context, threads, left, weights);
        }
        self.by_rows(context, |Rows { starts, sums, .. }| {
            Left {
                rows: starts,
                ..left
            }
            .multiply(weights, sums, weights.columns);
            Ok(())
        })
    }

    /// With few rows, each thread streams its own share of the weights.
    fn by_columns(
        self,
        context: &mut Context,
        threads: usize,
        left: Left,
        weights: &Panels,
    ) -> Result<()> {
        let count = self.starts.count();
        let share = weights.count().div_ceil(threads);
        let (shares, share_width) = (weights.count().div_ceil(share), share * panel_width());
        let mut memory = context
            .pool
            .allocate(DType::F32, &[shares, count, share_width])?;
        let parts = filled_mut::<f32>(&mut memory);
        let pieces = parts.chunks_mut(count * share_width).enumerate();
        context.share(
            threads,
            shares,
            pieces,
            |(number, sums), Scratch { rows, .. }| {
                rows.clear();
                rows.extend(self.starts.positions_from(0));
                let panels = number * share..weights.count().min((number + 1) * share);
                Left { rows, ..left }.multiply_panels(weights, panels, sums, share_width);
                Ok(())
            },
        )?;

        let Scratch {
            registers, floats, ..
        } = &mut context.scratch[0];
        let sums = room(floats, count * self.columns);
        for (row, sums) in sums.chunks_mut(self.columns).enumerate() {
            for (number, sums) in sums.chunks_mut(share_width).enumerate() {
                sums.copy_from_slice(&parts[(number * count + row) * share_width..][..sums.len()]);
            }
        }
        self.epilogue.run(registers, self.results, sums)?;
        context.pool.release(memory);
        Ok(())
    }
}
