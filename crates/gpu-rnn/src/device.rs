//! Choosing an adapter, and what all the programs on it share: the queue, its limits and the compiled kernels.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use unspool_ir::{Error, Result, ensure, error};
use unspool_shaders::{Kernel, PARAMS_BYTES, TALLY};
use wgpu::{BufferUsages, DeviceType, Features};

use crate::cost::{Budget, SLICE};
use crate::polling;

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
}

/// An open device.
pub struct Gpu {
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
}

/// The device's count of the compute passes that it has finished, and the kernel that adds one.
pub(crate) struct Tally {
    pub counter: wgpu::Buffer,
    pub pipeline: wgpu::ComputePipeline,
    pub bind_group: wgpu::BindGroup,
}

/// A compiled kernel.
pub(crate) struct Pipeline {
    pub raw: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
    pub label: String,
    /// Of its expression, if it has one.
    pub operators: usize,
}

/// Nothing that these locks guard is left half changed by a panic.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The adapters that wgpu's environment variables allow, best first.
pub fn adapters() -> Vec<wgpu::Adapter> {
    let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
    // A debug build of a user's program should not make the kernels slower.
    descriptor.flags = wgpu::InstanceFlags::empty();
    let instance = wgpu::Instance::new(descriptor.with_env());
    let mut adapters = pollster::block_on(instance.enumerate_adapters(wgpu::Backends::all()));
    if let Ok(wanted) = std::env::var("WGPU_ADAPTER_NAME") {
        adapters.retain(|adapter| {
            adapter
                .get_info()
                .name
                .to_lowercase()
                .contains(&wanted.to_lowercase())
        });
    }
    let saves_power = wgpu::PowerPreference::from_env() == Some(wgpu::PowerPreference::LowPower);
    adapters.sort_by_key(|adapter| match adapter.get_info().device_type {
        DeviceType::IntegratedGpu if saves_power => 0,
        DeviceType::DiscreteGpu => 1,
        DeviceType::IntegratedGpu => 2,
        DeviceType::VirtualGpu | DeviceType::Other => 3,
        DeviceType::Cpu => 4,
    });
    adapters
}

pub(crate) fn lost(cause: impl std::fmt::Display) -> Error {
    error!(Device, "the GPU was lost or has failed: {cause}")
}

/// Refuses the limits of an adapter on which some kernel could not run.
pub fn check_limits(adapter: &str, limits: &wgpu::Limits) -> Result<()> {
    let needs: [(&str, u64, u64); 8] = [
        (
            "threads in a workgroup",
            limits.max_compute_invocations_per_workgroup.into(),
            256,
        ),
        (
            "threads along a workgroup",
            limits.max_compute_workgroup_size_x.into(),
            256,
        ),
        (
            "workgroups along a dispatch",
            limits.max_compute_workgroups_per_dimension.into(),
            65_535,
        ),
        (
            "bytes of workgroup memory",
            limits.max_compute_workgroup_storage_size.into(),
            16_352,
        ),
        (
            "storage buffers",
            limits.max_storage_buffers_per_shader_stage.into(),
            8,
        ),
        (
            "bytes in a storage binding",
            limits.max_storage_buffer_binding_size,
            1 << 20,
        ),
        (
            "dynamic uniform buffers",
            limits
                .max_dynamic_uniform_buffers_per_pipeline_layout
                .into(),
            1,
        ),
        (
            "bytes in a uniform binding",
            limits.max_uniform_buffer_binding_size,
            PARAMS_BYTES,
        ),
    ];
    for (what, allowed, needed) in needs {
        ensure!(
            allowed >= needed,
            Device,
            "cannot use {adapter}: it allows {allowed} {what}, and the kernels need {needed}"
        );
    }
    Ok(())
}

impl Gpu {
    /// Opens an adapter.
    pub fn open(adapter: &wgpu::Adapter, options: GpuOptions) -> Result<Self> {
        check_limits(&adapter.get_info().name, &adapter.limits())?;
        let mut descriptor = wgpu::DeviceDescriptor::default();
        if !options.baseline {
            descriptor.required_features = adapter.features()
                & (Features::SUBGROUP | Features::SHADER_INT64 | Features::TIMESTAMP_QUERY);
            descriptor.required_limits = adapter.limits();
        }
        let opened = pollster::block_on(adapter.request_device(&descriptor));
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
        let mut limits = device.limits();
        // Kernels compute positions in 32 bits.
        limits.max_storage_buffer_binding_size =
            limits.max_storage_buffer_binding_size.min(1 << 31);
        Self {
            info: device.adapter_info(),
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

    /// Turns what wgpu would report by a panic into an error.
    pub(crate) fn guarded<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
        let scopes =
            [Validation, Internal, OutOfMemory].map(|filter| self.device.push_error_scope(filter));
        let result = work();
        let errors: Vec<_> = scopes
            .into_iter()
            .rev()
            .filter_map(|scope| pollster::block_on(scope.pop()))
            .collect();
        match errors.first() {
            Some(wgpu::Error::OutOfMemory { .. }) => {
                Err(error!(Device, "the GPU is out of memory"))
            }
            Some(other) => Err(lost(other)),
            None => result,
        }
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

    pub(crate) fn wait(&self, submission: wgpu::SubmissionIndex) -> Result<()> {
        polling::wait(&self.device, submission).map_err(lost)
    }

    pub(crate) fn tally(&self) -> Result<&Tally> {
        if let Some(tally) = self.tally.get() {
            return Ok(tally);
        }
        let counter = self.buffer(4, BufferUsages::STORAGE | BufferUsages::COPY_SRC)?;
        let tally = self.guarded(|| {
            let pipeline = self.compile_source("tally", TALLY, None);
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

    pub(crate) fn pipeline(&self, kernel: &Kernel) -> Result<Arc<Pipeline>> {
        if let Some(pipeline) = lock(&self.pipelines).get(kernel) {
            return Ok(pipeline.clone());
        }
        let pipeline = Arc::new(self.guarded(|| Ok(self.compile(kernel)))?);
        Ok(lock(&self.pipelines)
            .entry(kernel.clone())
            .or_insert(pipeline)
            .clone())
    }

    fn compile(&self, kernel: &Kernel) -> Pipeline {
        use wgpu::BufferBindingType::{Storage, Uniform};
        let kinds = [Uniform].into_iter().chain(
            kernel
                .writes()
                .into_iter()
                .map(|writes| Storage { read_only: !writes }),
        );
        let entry = |(ty, binding)| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer {
                ty,
                has_dynamic_offset: ty == Uniform,
                min_binding_size: wgpu::BufferSize::new(if ty == Uniform {
                    PARAMS_BYTES
                } else {
                    0
                }),
            },
            count: None,
        };
        let layout = self
            .device
            .create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
                label: None,
                entries: &kinds.zip(0..).map(entry).collect::<Vec<_>>(),
            });
        let whole_layout = self
            .device
            .create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
                bind_group_layouts: &[Some(&layout)],
                ..Default::default()
            });
        let label = kernel.label();
        Pipeline {
            raw: self.compile_source(&label, &kernel.source(), Some(&whole_layout)),
            layout,
            label,
            operators: kernel.operators(),
        }
    }

    fn compile_source(
        &self,
        label: &str,
        source: &str,
        layout: Option<&wgpu::PipelineLayout>,
    ) -> wgpu::ComputePipeline {
        let module = self
            .device
            .create_shader_module(wgpu::ShaderModuleDescriptor {
                label: Some(label),
                source: wgpu::ShaderSource::Wgsl(source.into()),
            });
        self.device
            .create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: Some(label),
                layout,
                module: &module,
                entry_point: Some("main"),
                compilation_options: wgpu::PipelineCompilationOptions {
                    zero_initialize_workgroup_memory: false,
                    ..Default::default()
                },
                cache: None,
            })
    }
}
