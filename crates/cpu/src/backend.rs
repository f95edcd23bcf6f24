//! The executor's view of the CPU. Work is done as it is issued, so a read never waits.

use std::convert::Infallible;
use std::sync::Arc;

use unspool_ir::{DType, Layout, Result, Storage, Tensor};
use unspool_runtime::{Backend, Download, KernelSpec, Launch, Request, Target, Watch};

use crate::context::{Context, PackedWeights};
use crate::kernels::{self, Kernel, MAX_TENSORS};
use crate::memory::{Pool, View, view_of};
use crate::threads::Threads;

/// The CPU, with the working memory of one caller.
pub struct Cpu(Context);

impl Cpu {
    /// A back end for the programs of the model that has these `weights`.
    pub fn new(threads: Threads, weights: Arc<PackedWeights>, watch: Arc<Watch>) -> Self {
        Self(Context {
            pool: Pool::default(),
            threads,
            weights,
            watch,
            scratch: Vec::new(),
        })
    }

    /// Its threads.
    pub fn threads(&self) -> &Threads {
        &self.0.threads
    }

    /// A back end for the same programs, with one thread and working memory of its own.
    #[must_use]
    pub fn single_threaded(&self) -> Self {
        Self::new(Threads::ALONE, self.0.weights.clone(), self.0.watch.clone())
    }

    /// Starts to count memory afresh, and frees what has been idle.
    pub fn begin_call(&mut self) {
        self.0.pool.begin_call();
    }

    /// A result as a tensor, which takes over its memory if it is all of that in order.
    pub fn take(&mut self, view: View) -> Result<Tensor> {
        let tensor = kernels::tensor_of(&mut self.0, &view);
        match view.is_unique() {
            true => self.0.pool.release(view),
            false => self.0.pool.disown(&view),
        }
        tensor
    }

    /// Copies parts of a result, and keeps its memory for the next.
    pub fn copy_out(&mut self, whole: Tensor, parts: &[Layout]) -> Result<Vec<Tensor>> {
        let mut copies = vec![None; parts.len()];
        // Fresh memory makes this slow enough to share.
        let threads = self
            .0
            .threads
            .worth(whole.len() * 4 * kernels::ELEMENT_WORK);
        self.0.share(
            threads,
            parts.len(),
            parts.iter().zip(&mut copies),
            |(part, copy), _| {
                *copy = Some(part.read(&whole));
                Ok(())
            },
        )?;
        let memory = view_of(&whole);
        drop(whole);
        if memory.is_unique() {
            let memory = self.0.pool.adopt(memory);
            self.0.pool.release(memory);
        }
        Ok(copies.into_iter().flatten().collect())
    }

    /// The most that tensors have held at once in this call.
    pub fn peak_bytes(&self) -> u64 {
        self.0.pool.peak_bytes
    }
}

impl Backend for Cpu {
    type Memory = Storage;
    type Kernel = Kernel;
    type Ticket = Infallible;

    fn target(&self) -> Target {
        Target {
            shares_memory: true,
            max_tensors: MAX_TENSORS,
            max_epilogue_tensors: MAX_TENSORS,
            takes_epilogue: kernels::is_single,
            // A view of a constant costs nothing, so kernels get those too.
            packs: |_, _| false,
        }
    }

    fn prepare(&self, spec: &KernelSpec) -> Kernel {
        Kernel::new(spec)
    }

    fn allocate(&mut self, dtype: DType, shape: &[usize]) -> Result<View> {
        self.0.pool.allocate(dtype, shape)
    }

    fn release(&mut self, view: View) {
        self.0.pool.release(view);
    }

    fn live_bytes(&self) -> u64 {
        self.0.pool.live_bytes
    }

    fn upload(&mut self, tensor: &Tensor) -> Result<View> {
        Ok(self.0.pool.adopt(view_of(tensor)))
    }

    fn constant(&mut self, tensor: &Tensor) -> Result<View> {
        Ok(view_of(tensor))
    }

    fn copy(&mut self, from: &View, to: &mut View) -> Result<()> {
        kernels::copy(&mut self.0, from, to)
    }

    fn issue(
        &mut self,
        spec: &KernelSpec,
        kernel: &Kernel,
        launch: &mut Launch<Storage>,
    ) -> Result<()> {
        kernel.run(&mut self.0, spec, launch)
    }

    fn request(&mut self, views: &[View]) -> Result<Request<Infallible>> {
        let tensors = views
            .iter()
            .map(|view| kernels::tensor_of(&mut self.0, view));
        Ok(Request::Ready(Download {
            tensors: tensors.collect::<Result<_>>()?,
            fault: None,
        }))
    }

    async fn wait(&mut self, ticket: Infallible) -> Result<Download> {
        match ticket {}
    }
}
