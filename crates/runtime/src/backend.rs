//! What a device must do for the executor.

use smallvec::SmallVec;
use unspool_ir::{DType, Error, Result, Tensor};

use crate::kernel::{KernelSpec, Launch, Operator};
use crate::value::View;

/// What lowering must know about a device.
#[derive(Clone, Copy)]
pub struct Target {
    /// Whether the host can read the device's memory at no cost. It then computes only scalars.
    pub shares_memory: bool,
    /// The tensors that one elementwise kernel can read and write.
    pub max_tensors: usize,
    /// The same for the expression that ends a product.
    pub max_epilogue_tensors: usize,
    /// Whether a `MatMul` or a convolution can end in an expression.
    pub takes_epilogue: fn(&Operator) -> bool,
    /// Whether a kernel lays this constant operand out for itself, and so wants no plain upload.
    pub packs: fn(&KernelSpec, usize) -> bool,
}

/// A kernel's failure, which a device reports only when something is read from it.
pub struct Fault {
    /// What [`Backend::next_fault`] was when the kernel was issued.
    pub number: usize,
    /// What went wrong, with the node's name.
    pub error: Error,
}

/// What a read brings back.
#[derive(Default)]
pub struct Download {
    /// One for each view that was asked for.
    pub tensors: SmallVec<[Tensor; 2]>,
    /// The first failure since the previous read.
    pub fault: Option<Fault>,
}

impl Download {
    /// The tensors, unless a kernel has failed.
    pub fn checked(self) -> Result<SmallVec<[Tensor; 2]>> {
        match self.fault {
            Some(fault) => Err(fault.error),
            None => Ok(self.tensors),
        }
    }
}

/// A read that has been asked for.
pub enum Request<Ticket> {
    /// It needed no wait.
    Ready(Download),
    /// [`Backend::wait`] ends it.
    Pending(Ticket),
}

/// A device, with the working memory of one caller. Work takes effect in the order of issue.
#[expect(
    async_fn_in_trait,
    reason = "its futures are `Send` except in a browser"
)]
pub trait Backend {
    /// One allocation.
    type Memory: Send + Sync;
    /// What is kept for a [`KernelSpec`], and shared by all callers.
    type Kernel: Send + Sync;
    /// A read in progress.
    type Ticket;

    /// What lowering must know.
    fn target(&self) -> Target;

    /// Chooses a kernel. This is quick: compiling and packing wait for the first launch.
    fn prepare(&self, spec: &KernelSpec) -> Self::Kernel;

    /// A dense tensor of any content, which nothing else can see.
    fn allocate(&mut self, dtype: DType, shape: &[usize]) -> Result<View<Self::Memory>>;

    /// Takes back a view that is no longer needed. Its memory may still have others.
    fn release(&mut self, view: View<Self::Memory>) {
        drop(view);
    }

    /// The bytes that this caller's tensors hold.
    fn live_bytes(&self) -> u64;

    /// Puts a tensor on the device for this call.
    fn upload(&mut self, tensor: &Tensor) -> Result<View<Self::Memory>>;

    /// Puts a constant on the device for all calls and callers.
    fn constant(&mut self, tensor: &Tensor) -> Result<View<Self::Memory>>;

    /// Copies between views of one shape. Nothing else can see the memory of `to`, apart from
    /// earlier rows of a loop that are not being written.
    fn copy(&mut self, from: &View<Self::Memory>, to: &mut View<Self::Memory>) -> Result<()>;

    /// Runs a kernel, or records it. The errors of a `Map` or a `Product` name their node; the
    /// executor adds the name to those of any other operator.
    fn issue(
        &mut self,
        spec: &KernelSpec,
        kernel: &Self::Kernel,
        launch: &mut Launch<Self::Memory>,
    ) -> Result<()>;

    /// The number of the next kernel that may fail. It never falls.
    fn next_fault(&self) -> usize {
        0
    }

    /// Starts to read views. This never waits for their work.
    fn request(&mut self, views: &[View<Self::Memory>]) -> Result<Request<Self::Ticket>>;

    /// Waits until a read has ended.
    async fn wait(&mut self, ticket: Self::Ticket) -> Result<Download>;

    /// Waits while the device is far behind, if it could not when the work was issued.
    async fn catch_up(&mut self) -> Result<()> {
        Ok(())
    }

    /// Reads views, and waits until they have come.
    async fn read(&mut self, views: &[View<Self::Memory>]) -> Result<Download> {
        match self.request(views)? {
            Request::Ready(download) => Ok(download),
            Request::Pending(ticket) => self.wait(ticket).await,
        }
    }
}
