//! What all the sessions on one device share: the queue, its limits and the compiled kernels.

use std::collections::HashMap;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::Poll;
use std::time::Duration;

use unspool_ir::{Error, Result, error};
use unspool_runtime::{block_on, give_way};
use unspool_shaders::{Kernel, TALLY, Tile};
use wgpu::{BufferUsages, DeviceType, Features};

use super::adapter::check_limits;
use super::cost::{Budget, SLICE};
use super::pipeline::{Pipeline, compile};
use super::platform::{self, Fence};
use crate::tuning::{AdapterKind, Tuning, saved};

/// Restrictions that let tests reach the paths that other devices take.
#[derive(Clone, Copy, Debug, Default)]
pub struct GpuOptions {
    /// Asks for WebGPU's default limits and no optional feature.
    pub baseline: bool,
    /// Pretends that a storage binding holds only this many bytes.
    pub max_binding_bytes: Option<u64>,
    /// Cuts dispatches and submits to this estimated time instead of the usual one.
    pub slice: Option<Duration>,
    /// Leaves the commands out of the submit with this number, from 1, as a watchdog would.
    pub aborted_submit: Option<u64>,
    /// Gives every product this tile.
    pub only_tile: Option<Tile>,
}

/// An open device.
pub struct Gpu {
    /// No other device of this process has it.
    pub id: u64,
    pub(crate) device: wgpu::Device,
    pub(crate) queue: wgpu::Queue,
    pub(crate) limits: wgpu::Limits,
    /// The adapter.
    pub info: wgpu::AdapterInfo,
    pipelines: Mutex<HashMap<Kernel, Arc<Pipeline>>>,
    pub(crate) options: GpuOptions,
    pub(crate) submitted: Mutex<Submitted>,
    tally: OnceLock<Tally>,
}

/// What all sessions together have given the queue.
#[derive(Default)]
pub(crate) struct Submitted {
    pub submits: u64,
    /// It wraps, as the device's count does.
    pub passes: u32,
    pub latest: Option<Fence>,
}

/// The device's count of the compute passes that it has finished, and the kernel that adds one.
pub(crate) struct Tally {
    pub counter: wgpu::Buffer,
    pub pipeline: wgpu::ComputePipeline,
    pub bind_group: wgpu::BindGroup,
}

/// Nothing that these locks guard is left half changed by a panic.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn lost(cause: impl std::fmt::Display) -> Error {
    error!(Device, "the GPU was lost or has failed: {cause}")
}

/// Repeats a brief wait until it says that it is over, or `poll` fails.
pub(crate) async fn wait_for<Wait: Future<Output = Result<bool, String>>>(
    wait_briefly: impl Fn() -> Wait,
    poll: impl Fn() -> Result<()>,
) -> Result<()> {
    while !wait_briefly().await.map_err(lost)? {
        give_way().await;
        poll()?;
    }
    Ok(())
}

impl Gpu {
    /// Opens an adapter.
    pub async fn open(adapter: &wgpu::Adapter, options: GpuOptions) -> Result<Self> {
        check_limits(&adapter.get_info().name, &adapter.limits())?;
        let mut descriptor = wgpu::DeviceDescriptor::default();
        if !options.baseline {
            descriptor.required_features = adapter.features()
                & (Features::SUBGROUP | Features::SHADER_INT64 | Features::TIMESTAMP_QUERY);
            descriptor.required_limits = adapter.limits();
        }
        let opened = adapter.request_device(&descriptor).await;
        let (device, queue) = opened
            .map_err(|cause| error!(Device, "cannot open {}: {cause}", adapter.get_info().name))?;
        let mut gpu = Self::adopt(device, queue);
        gpu.options = options;
        let limit = &mut gpu.limits.max_storage_buffer_binding_size;
        *limit = options.max_binding_bytes.unwrap_or(*limit).min(*limit);
        Ok(gpu)
    }

    /// Uses a device that the program opened itself, with whatever features and limits it has.
    pub fn adopt(device: wgpu::Device, queue: wgpu::Queue) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let mut limits = device.limits();
        // Kernels compute positions in 32 bits.
        limits.max_storage_buffer_binding_size =
            limits.max_storage_buffer_binding_size.min(1 << 31);
        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            info: platform::adapter_info(&device),
            limits,
            device,
            queue,
            pipelines: Mutex::default(),
            options: GpuOptions::default(),
            submitted: Mutex::default(),
            tally: OnceLock::new(),
        }
    }

    /// Whether this is a driver that runs on the CPU.
    pub fn is_software(&self) -> bool {
        self.info.device_type == DeviceType::Cpu
    }

    fn kind(&self) -> AdapterKind {
        let is_tuned_as_hardware = std::env::var("UNSPOOL_TUNING").as_deref() == Ok("hardware");
        AdapterKind {
            is_software: self.is_software() && !is_tuned_as_hardware,
            has_subgroups: self.subgroup().is_some(),
        }
    }

    /// The table of kernels that has been saved for this adapter, or else its default.
    pub fn tuning(&self) -> Tuning {
        saved::load(&self.info, self.tunings()).unwrap_or_else(|| self.tunings().remove(0))
    }

    /// Makes one of the [`tunings`](Self::tunings) the one of devices that are opened later. Gives its file.
    pub fn save_tuning(&self, tuning: &Tuning) -> Result<PathBuf> {
        saved::save(&self.info, tuning)
    }

    /// The default table, and then the others that can run here.
    pub fn tunings(&self) -> Vec<Tuning> {
        let mut all = Tuning::candidates(self.kind());
        if let Some(tile) = self.options.only_tile {
            all.iter_mut().for_each(|tuning| tuning.tiles = vec![tile]);
        }
        all
    }

    /// How many lanes every subgroup has at least, if kernels may use subgroups.
    pub(crate) fn subgroup(&self) -> Option<usize> {
        let size = self.info.subgroup_min_size as usize;
        (self.device.features().contains(Features::SUBGROUP) && size >= 4).then_some(size)
    }

    pub(crate) fn has_wide_loads(&self) -> bool {
        self.is_software() && self.device.features().contains(Features::SHADER_INT64)
    }

    /// Every kernel that has been compiled on this device.
    pub fn kernels(&self) -> Vec<Kernel> {
        lock(&self.pipelines).keys().cloned().collect()
    }

    /// The bytes that a view may span, wherever it starts.
    pub(crate) fn max_span(&self) -> u64 {
        self.limits.max_storage_buffer_binding_size
            - u64::from(self.limits.min_storage_buffer_offset_alignment.max(16))
    }

    /// The same in floats, or in any other words.
    pub(crate) fn floats_in_binding(&self) -> usize {
        (self.max_span() / 4) as usize
    }

    /// Turns what wgpu would report by a panic into an error.
    pub(crate) fn guarded<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        match platform::catching(&self.device, work) {
            (_, Some(wgpu::Error::OutOfMemory { .. })) => {
                Err(error!(Device, "the GPU is out of memory"))
            }
            (_, Some(other)) => Err(lost(other)),
            (result, None) => result,
        }
    }

    /// The same for a future. Errors are caught for a thread, which runs other calls while this one
    /// waits, so each stretch between waits is guarded by itself.
    pub async fn guarding<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut work = pin!(work);
        std::future::poll_fn(
            |context| match self.guarded(|| Ok(work.as_mut().poll(context))) {
                Ok(progress) => progress,
                Err(error) => Poll::Ready(Err(error)),
            },
        )
        .await
    }

    pub(crate) fn budget(&self) -> Budget {
        let slice = self.options.slice.unwrap_or(SLICE);
        if self.is_software() {
            Budget::software(slice)
        } else {
            Budget::hardware(slice)
        }
    }

    /// A zeroed buffer.
    pub(crate) fn buffer(&self, size: u64, usage: BufferUsages) -> Result<wgpu::Buffer> {
        let descriptor = wgpu::BufferDescriptor {
            label: None,
            size,
            usage,
            mapped_at_creation: false,
        };
        self.guarded(|| Ok(self.device.create_buffer(&descriptor)))
    }

    /// Waits until a submit has ended, or `poll` fails, which is called every few milliseconds.
    pub(crate) async fn wait(&self, submit: &Fence, poll: impl Fn() -> Result<()>) -> Result<()> {
        wait_for(|| submit.wait_briefly(&self.device), poll).await
    }

    /// Mesa's software driver blocks in a submit until the one before it has ended. Waiting for that
    /// here takes no longer, and can be given up.
    pub(crate) fn wait_until_ready(&self, poll: &dyn Fn() -> Result<()>) -> Result<()> {
        if !self.is_software() || self.info.backend != wgpu::Backend::Vulkan {
            return Ok(());
        }
        let latest = lock(&self.submitted).latest.clone();
        latest.map_or(Ok(()), |latest| block_on(self.wait(&latest, poll)))
    }

    pub(crate) fn tally(&self) -> Result<&Tally> {
        if let Some(tally) = self.tally.get() {
            return Ok(tally);
        }
        let counter = self.buffer(4, BufferUsages::STORAGE | BufferUsages::COPY_SRC)?;
        let tally = self.guarded(|| {
            let pipeline = compile(&self.device, "tally", TALLY, None);
            let bind_group = self.device.create_bind_group(&wgpu::BindGroupDescriptor {
                label: None,
                layout: &pipeline.get_bind_group_layout(0),
                entries: &[wgpu::BindGroupEntry {
                    binding: 0,
                    resource: counter.as_entire_binding(),
                }],
            });
            Ok(Tally {
                counter,
                pipeline,
                bind_group,
            })
        })?;
        Ok(self.tally.get_or_init(|| tally))
    }

    /// Compiles a kernel unless any session has. Finding it hashes all of its description, so
    /// whoever launches it often keeps the result.
    pub(crate) fn pipeline(&self, kernel: &Kernel) -> Result<Arc<Pipeline>> {
        if let Some(pipeline) = lock(&self.pipelines).get(kernel) {
            return Ok(pipeline.clone());
        }
        let pipeline = Arc::new(self.guarded(|| Ok(Pipeline::new(&self.device, kernel)))?);
        Ok(lock(&self.pipelines)
            .entry(kernel.clone())
            .or_insert(pipeline)
            .clone())
    }
}
