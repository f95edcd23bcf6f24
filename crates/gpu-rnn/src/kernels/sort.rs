//! A `TopK` of many elements, as a merge sort: one pass of `merge.wgsl` for each doubling of the
//! sorted runs. Runs keep only their best `k`, so a lane of `n` takes about `n log² k` comparisons.

use unspool_ir::{DType, Layout, Result};
use unspool_shaders::{Kernel, MAP_THREADS, MergeParams, Params, Ranking};

use super::operands::{Cut, Operands, Pieces, bind, grid, max_threads, stretches, write_layouts};
use super::pipelines::LazyPipeline;
use crate::device::bindings::Binding;
use crate::device::cost::{Budget, Cost};
use crate::device::elements::class;
use crate::device::encoder::{Dispatch, Encoder};

/// Merges each pair of neighbouring runs.
struct Pass {
    run: usize,
    /// Threads for each lane.
    slots: usize,
    /// Of each thread.
    cost: Cost,
}

/// There is one even for a single element, since the last writes the results.
fn passes(length: usize, wanted: usize) -> impl Iterator<Item = Pass> {
    let runs = std::iter::successors(Some(1), move |run| {
        Some(2 * run).filter(|&run| run < length)
    });
    runs.map(move |run| {
        let kept = run.min(wanted);
        Pass {
            run,
            slots: length.div_ceil(run) * kept,
            cost: Cost::bisection(kept),
        }
    })
}

/// The nanoseconds that finding the best `wanted` of each of some lanes is expected to take.
pub fn time(budget: Budget, lanes: usize, length: usize, wanted: usize) -> f64 {
    let time =
        |pass: Pass| budget.per_dispatch + budget.time(pass.cost.side_by_side(lanes * pass.slots));
    passes(length, wanted).map(time).sum()
}

pub struct Sorter {
    pub pipeline: LazyPipeline,
    ranking: Ranking,
}

impl Sorter {
    pub fn new(dtype: DType, ranking: Ranking) -> Self {
        Self {
            pipeline: LazyPipeline::new(Kernel::Merge {
                class: class(dtype),
            }),
            ranking,
        }
    }

    /// `operands` are where each lane starts in the input, in the best values and in their indices.
    /// `lane` is one of the input, and `best` one of either result.
    pub fn run(
        &self,
        encoder: &mut Encoder,
        lane: &Layout,
        best: &Layout,
        operands: Operands,
    ) -> Result<()> {
        let length = lane.count();
        let mut params = MergeParams {
            ranking: self.ranking,
            length,
            stride: lane.strides[0] as usize,
            result_stride: best.strides[0] as usize,
            wanted: best.count(),
            ..MergeParams::default()
        };
        // The indices of a piece's lanes must fit a binding, and one slot of each a dispatch.
        let indices_in_binding = encoder.gpu.floats_in_binding();
        let max_lanes = (indices_in_binding / length)
            .min(max_threads(&encoder.gpu, Cost::bisection(params.wanted)));

        let whole = encoder.portion;
        let all_lanes = operands[0].layout.count();
        let mut lanes_done = 0;
        for piece in Pieces::new(&encoder.gpu, operands, max_lanes, Cut::Anywhere) {
            let piece = piece?;
            params.count = piece[0].layout.count();
            encoder.portion = whole.part(lanes_done, params.count, all_lanes);
            lanes_done += params.count;
            self.run_piece(encoder, params, piece)?;
        }
        Ok(())
    }

    fn run_piece(
        &self,
        encoder: &mut Encoder,
        params: MergeParams,
        mut piece: Operands,
    ) -> Result<()> {
        let pipeline = self.pipeline.get(&encoder.gpu)?;
        let mut bindings = bind(&encoder.gpu, &mut piece);
        // Two buffers with a word for each element. A pass reads what the one before it wrote.
        for _ in 0..2 {
            let indices = encoder.allocate(DType::F32, &[params.count, params.length])?;
            bindings.push(Binding::whole(&encoder.gpu, &indices.memory));
        }

        let whole = encoder.portion;
        let pass_count = passes(params.length, params.wanted).count();
        for (index, pass) in passes(params.length, params.wanted).enumerate() {
            let max_slots = (max_threads(&encoder.gpu, pass.cost) / params.count).max(1);
            for own in stretches(0..pass.slots, max_slots) {
                let (first_slot, slots) = (own.start, own.len());
                encoder.portion = whole
                    .part(index, 1, pass_count)
                    .part(first_slot, slots, pass.slots);
                let dispatch = Dispatch {
                    pipeline,
                    bindings: &bindings,
                    workgroups: grid(params.count * slots, MAP_THREADS),
                    cost: pass.cost.side_by_side(params.count * slots),
                };
                encoder.dispatch(dispatch, |words| {
                    MergeParams {
                        run: pass.run,
                        first_slot,
                        slots,
                        ..params
                    }
                    .write(words);
                    write_layouts(words, &piece, None);
                })?;
            }
            bindings.swap(piece.len(), piece.len() + 1);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_double_until_one_is_left_and_keep_only_what_is_wanted() {
        let plan = |length, wanted| {
            Vec::from_iter(passes(length, wanted).map(|pass| (pass.run, pass.slots)))
        };
        assert_eq!(plan(1, 1), [(1, 1)]);
        assert_eq!(plan(8, 8), [(1, 8), (2, 8), (4, 8)]);
        assert_eq!(plan(17, 3), [(1, 17), (2, 18), (4, 15), (8, 9), (16, 6)]);
    }
}
