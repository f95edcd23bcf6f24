//! The executor's view of a GPU.

use std::sync::Arc;

use smallvec::SmallVec;
use unspool_ir::{DType, Graph, Result, Tensor};
use unspool_runtime::{Backend, Download, KernelSpec, Launch, Program, Request, Target, Watch};

use crate::device::bindings::MAX_BINDINGS;
use crate::device::encoder::{Counts, Encoder};
use crate::device::gpu::Gpu;
use crate::device::pool::{Allocation, Value, View};
use crate::device::profile::{KernelTimes, Profile};
use crate::device::progress::Portion;
use crate::device::readback::{Reader, Ticket};
use crate::kernels::choice::{self, Kernel};
use crate::kernels::indexing::Indexer;
use crate::kernels::weights::UploadedWeights;
use crate::kernels::{elementwise, product};
use crate::tuning::Tuning;

/// A GPU, with the working memory of one caller. All work is issued between
/// [`begin_call`](Self::begin_call) and [`end_call`](Self::end_call), inside [`Gpu::guarding`].
pub struct GpuBackend {
    encoder: Encoder,
    reader: Reader,
    weights: Arc<UploadedWeights>,
    /// What this call reads, but other sessions may own.
    held: Vec<View>,
    /// Whether the programs that it prepares hold constant matrices as float16.
    pub half_weights: bool,
}

impl GpuBackend {
    /// A back end for the programs of the model that has these `weights` on this GPU.
    pub fn new(
        gpu: Arc<Gpu>,
        tuning: Arc<Tuning>,
        weights: Arc<UploadedWeights>,
        watch: Arc<Watch>,
    ) -> Result<Self> {
        Ok(Self {
            encoder: Encoder::new(gpu, tuning, watch)?,
            reader: Reader::default(),
            weights,
            held: Vec::new(),
            half_weights: false,
        })
    }

    /// Its device.
    pub fn gpu(&self) -> &Arc<Gpu> {
        &self.encoder.gpu
    }

    /// Has `report` called with the dispatches so far, each time that a long call submits a part.
    pub fn report_dispatches(&mut self, report: Option<Arc<dyn Fn(u64) + Send + Sync>>) {
        self.encoder.on_progress = report;
    }

    /// Lowers a graph of plain tensors, and warns if the GPU will lose digits of it.
    pub fn program(&self, graph: Arc<Graph>) -> Program<Self> {
        let program = Program::new(self, graph);
        if program.schedule().gives_device(DType::F64) {
            log::warn!(
                "the GPU computes this model's float64 values in float32; the CPU path keeps all their digits"
            );
        }
        program
    }

    /// Each kernel that a program may dispatch at any sizes, once.
    pub fn variants(&self, program: &Program<Self>) -> Vec<unspool_shaders::Kernel> {
        let Encoder { gpu, tuning, .. } = &self.encoder;
        let own = program
            .kernels()
            .iter()
            .flat_map(|kernel| kernel.variants(gpu, tuning));
        let mut variants = Vec::new();
        for variant in own.chain(elementwise::copy_variants()) {
            if !variants.contains(&variant) {
                variants.push(variant);
            }
        }
        variants
    }

    /// Compiles all those [variants](Self::variants).
    pub fn compile(&self, program: &Program<Self>) -> Result<()> {
        for variant in self.variants(program) {
            self.encoder.poll()?;
            self.encoder.gpu.pipeline(&variant)?;
        }
        Ok(())
    }

    /// Starts to count afresh.
    pub fn begin_call(&mut self) {
        self.encoder.begin_call()
    }

    /// Submits all that the call has issued if it has succeeded, and drops the rest if not.
    pub fn end_call<T>(&mut self, result: Result<T>) -> Result<T> {
        let result = self.encoder.end_call(result);
        self.held.clear();
        result
    }

    /// Keeps an input until the call's work is submitted. Its own session could else reuse it first.
    pub fn hold(&mut self, view: &View) {
        self.held.push(view.clone());
    }

    /// Makes the rest of this call deaf to cancellation, because half of it would be worse than all.
    pub fn commit(&mut self) {
        self.encoder.is_committed = true;
    }

    /// What the present or latest call did.
    pub fn counts(&self) -> Counts {
        self.encoder.counts
    }

    /// Times every dispatch from now on, which makes calls slower.
    pub fn start_profile(&mut self) -> Result<()> {
        self.encoder.profile = Some(Profile::new(&self.encoder.gpu)?);
        Ok(())
    }

    /// Ends the timing, and gives each kernel's dispatches and their total time.
    pub fn finish_profile(&mut self) -> Result<KernelTimes> {
        let gpu = &self.encoder.gpu;
        match self.encoder.profile.take() {
            Some(profile) => gpu.guarded(|| profile.finish(gpu)),
            None => Ok(KernelTimes::new()),
        }
    }

    /// Values on the host, with one read at most. Fails if a kernel has.
    pub async fn to_host(&mut self, values: &[Value]) -> Result<Vec<Tensor>> {
        let views: Vec<_> = values
            .iter()
            .filter_map(Value::as_device)
            .cloned()
            .collect();
        let mut read = self.read(&views).await?.checked()?.into_iter();
        let on_host = |value: &Value| value.as_host().cloned().or_else(|| read.next());
        Ok(values.iter().filter_map(on_host).collect())
    }

    /// The rows of a table at a vector of indices that are in range.
    pub fn read_rows(&mut self, table: &View, indices: &Tensor) -> Result<View> {
        let indices = self.encoder.upload(indices)?;
        Indexer::gathering(table.dtype, None).gather(&mut self.encoder, 0, table, &indices)
    }

    /// Overwrites the rows of a table at a vector of distinct indices that are in range.
    pub fn write_rows(&mut self, table: &View, indices: &Tensor, rows: &Value) -> Result<()> {
        let indices = self.encoder.upload(indices)?;
        let rows = match rows {
            Value::Host(tensor) => self.encoder.upload(tensor)?,
            Value::Device(view) => view.clone(),
        };
        Indexer::scattering(table.dtype, None, None).write_rows(
            &mut self.encoder,
            table,
            &indices,
            &rows,
        )
    }

    fn request_dense(&mut self, views: &[View]) -> Result<Request<Ticket>> {
        // All dispatches come first, so that the copies share a command buffer with the proof.
        let dense = views
            .iter()
            .map(|view| elementwise::dense(&mut self.encoder, view));
        let dense = dense.collect::<Result<SmallVec<[_; 2]>>>()?;
        self.reader.request(&mut self.encoder, &dense)
    }
}

impl Backend for GpuBackend {
    type Memory = Allocation;
    type Kernel = Kernel;
    type Ticket = Ticket;

    fn target(&self) -> Target {
        let allowed = self.encoder.gpu.limits.max_storage_buffers_per_shader_stage as usize;
        let max_tensors = allowed.clamp(8, MAX_BINDINGS);
        Target {
            shares_memory: false,
            max_tensors,
            max_epilogue_tensors: max_tensors - product::OWN_BINDINGS,
            takes_epilogue: product::uses_tiles,
            packs: choice::packs,
        }
    }

    fn prepare(&self, spec: &KernelSpec) -> Kernel {
        Kernel::new(spec, self.half_weights)
    }

    fn allocate(&mut self, dtype: DType, shape: &[usize]) -> Result<View> {
        self.encoder.allocate(dtype, shape)
    }

    fn live_bytes(&self) -> u64 {
        self.encoder.pool.live_bytes()
    }

    fn upload(&mut self, tensor: &Tensor) -> Result<View> {
        self.encoder.upload(tensor)
    }

    fn constant(&mut self, tensor: &Tensor) -> Result<View> {
        self.weights.plain(&mut self.encoder, tensor)
    }

    fn copy(&mut self, from: &View, to: &mut View) -> Result<()> {
        elementwise::copy(&mut self.encoder, from, to)
    }

    fn issue(
        &mut self,
        spec: &KernelSpec,
        kernel: &Kernel,
        launch: &mut Launch<Allocation>,
    ) -> Result<()> {
        self.encoder.portion = Portion::ALL;
        let issued = kernel.issue(&mut self.encoder, &self.weights, launch);
        self.encoder.portion = Portion::default();
        issued.map_err(|error| match spec {
            KernelSpec::Map(fused) => error.within(&fused.origins[0]),
            KernelSpec::Product(operator, _) => error.within(&operator.node),
            KernelSpec::Operator(_) => error,
        })
    }

    fn next_fault(&self) -> usize {
        self.encoder.suspects.next_number()
    }

    fn request(&mut self, views: &[View]) -> Result<Request<Ticket>> {
        self.encoder.may_wait = false;
        let request = self.request_dense(views);
        self.encoder.may_wait = true;
        request
    }

    async fn wait(&mut self, ticket: Ticket) -> Result<Download> {
        self.reader.wait(&self.encoder, ticket).await
    }

    async fn catch_up(&mut self) -> Result<()> {
        self.encoder.catch_up().await
    }
}
