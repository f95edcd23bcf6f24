//! What kernels work with: one session's memory and threads, and its model's packed weights.

use std::sync::Arc;

use unspool_ir::{Result, Storage};
use unspool_runtime::{Watch, WeightCache};

use crate::memory::Pool;
use crate::panels::{Panels, Recipe};
use crate::threads::Threads;

/// The weights of one model, laid out for the product. All its sessions share them.
#[derive(Default)]
pub struct PackedWeights(pub(crate) WeightCache<Recipe, Arc<[Panels]>>);

/// One thread's working memory, which is kept so that kernels need not allocate.
#[derive(Default)]
pub(crate) struct Scratch {
    /// Those of an expression.
    pub registers: Vec<Storage>,
    /// Those of a scan's step.
    pub step_registers: Vec<Vec<f32>>,
    /// Where each row of a product starts.
    pub rows: Vec<usize>,
    pub floats: Vec<f32>,
    /// A right operand that is not constant.
    pub panels: Panels,
}

/// The first `len` elements of a buffer, which grows to hold them. They have any content.
pub(crate) fn room(buffer: &mut Vec<f32>, len: usize) -> &mut [f32] {
    if buffer.len() < len {
        buffer.resize(len, 0.0);
    }
    &mut buffer[..len]
}

pub(crate) struct Context {
    pub pool: Pool,
    pub threads: Threads,
    pub weights: Arc<PackedWeights>,
    pub watch: Arc<Watch>,
    pub scratch: Vec<Scratch>,
}

impl Context {
    /// Makes sure that each of `threads` has a scratch.
    pub fn reserve_scratch(&mut self, threads: usize) {
        if self.scratch.len() < threads {
            self.scratch.resize_with(threads, Scratch::default);
        }
    }

    /// Gives each piece to `work` on one of `threads`, and polls the watch between pieces. `count` is
    /// how many there are.
    pub fn share<Piece>(
        &mut self,
        threads: usize,
        count: usize,
        pieces: impl Iterator<Item = Piece> + Send,
        work: impl Fn(Piece, &mut Scratch) -> Result<()> + Sync,
    ) -> Result<()> {
        let threads = threads.min(count).max(1);
        self.reserve_scratch(threads);
        let watch = &self.watch;
        let members = &mut self.scratch[..threads];
        self.threads
            .share(members, pieces.enumerate(), |(number, piece), scratch| {
                if number > 0 {
                    watch.poll(number as f64 / count as f64)?;
                }
                work(piece, scratch)
            })
    }
}
