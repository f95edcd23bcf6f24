//! Where models run, and tensors that stay there.

use std::fmt;
use std::sync::Arc;

use unspool_gpu_rnn::{Gpu, GpuBackend, GpuOptions, Tuning, Value, adapters, find_adapters};
use unspool_ir::internal::DeviceInternals;
use unspool_ir::{DType, Result, Tensor, error};
use unspool_runtime::block_on;

use crate::pipelines::Processor;

/// A GPU, or the CPU path. Clones are cheap and share the device. Printing one names it.
#[derive(Clone)]
pub struct Device(pub(crate) Kind);

#[derive(Clone)]
pub(crate) enum Kind {
    Reference,
    Cpu,
    Gpu(Arc<Gpu>, Arc<Tuning>),
}

fn is_hardware(info: &wgpu::AdapterInfo) -> bool {
    info.device_type != wgpu::DeviceType::Cpu
}

fn describe(info: &wgpu::AdapterInfo) -> String {
    let kind = if is_hardware(info) {
        "GPU"
    } else {
        "software driver"
    };
    let driver = format!("{} {}", info.driver, info.driver_info);
    match info.backend {
        wgpu::Backend::BrowserWebGpu => format!("{} ({kind}, WebGPU)", info.name),
        api => format!("{} ({kind}, {api:?}, {})", info.name, driver.trim()),
    }
}

impl Device {
    /// The best hardware GPU that opens and whose limits fit the kernels, or else the CPU path.
    /// Each one that is passed over is logged as a warning.
    pub fn auto() -> Result<Self> {
        block_on(Self::auto_async())
    }

    /// [`auto`](Self::auto) for an async caller, such as any in a browser.
    pub async fn auto_async() -> Result<Self> {
        for adapter in find_adapters().await {
            if !is_hardware(&adapter.get_info()) {
                continue;
            }
            match Gpu::open(&adapter, GpuOptions::default()).await {
                Ok(gpu) => return Ok(Self::from_gpu(gpu)),
                Err(error) => log::warn!("{error}; trying the next device"),
            }
        }
        Ok(Self::cpu())
    }

    /// The best adapter, a software one included.
    ///
    /// `WGPU_BACKEND`, `WGPU_ADAPTER_NAME` and `WGPU_POWER_PREF` choose among adapters.
    pub fn gpu() -> Result<Self> {
        Self::open_gpu(GpuOptions::default())
    }

    /// [`gpu`](Self::gpu) for an async caller.
    pub async fn gpu_async() -> Result<Self> {
        Self::open_best(GpuOptions::default()).await
    }

    async fn open_best(options: GpuOptions) -> Result<Self> {
        let remedy = match cfg!(target_family = "wasm") {
            true => "open a secure page in a browser that has WebGPU",
            false => "install a Vulkan, Metal or DX12 driver",
        };
        let missing = || {
            error!(
                Device,
                "there is no GPU adapter; {remedy}, or use the CPU path"
            )
        };
        let adapters = find_adapters().await;
        let best = adapters.first().ok_or_else(missing)?;
        Gpu::open(best, options).await.map(Self::from_gpu)
    }

    /// The CPU path, which needs no driver. It uses rayon's threads, unless
    /// [`SessionOptions::threads`](crate::SessionOptions::threads) gives a session its own.
    pub fn cpu() -> Self {
        Self(Kind::Cpu)
    }

    /// A slow evaluator on the CPU that computes products and recurrent layers in float64, for checking the others.
    /// It runs the model as it was built, with no optimisation.
    pub fn reference() -> Self {
        Self(Kind::Reference)
    }

    /// A device that the program has opened itself. WebGPU's default limits are enough; `SUBGROUP` may help.
    pub fn from_wgpu(device: wgpu::Device, queue: wgpu::Queue) -> Self {
        Self::from_gpu(Gpu::adopt(device, queue))
    }

    /// Describes each adapter that [`gpu`](Self::gpu) chooses among, best first.
    pub fn adapters() -> Vec<String> {
        adapters()
            .iter()
            .map(|adapter| describe(&adapter.get_info()))
            .collect()
    }

    /// Whether this is the GPU path, be it on a software driver.
    pub fn is_gpu(&self) -> bool {
        matches!(self.0, Kind::Gpu(..))
    }

    pub(crate) fn processor(&self) -> Processor {
        match self.0 {
            Kind::Reference => Processor::Reference,
            Kind::Cpu => Processor::Cpu,
            Kind::Gpu(..) => Processor::Gpu,
        }
    }

    /// The adapter at this position in [`adapters`](Self::adapters).
    pub(crate) fn at(position: usize) -> Result<Self> {
        let adapters = adapters();
        let missing = || {
            error!(
                Device,
                "there is no adapter {position}; found {}",
                adapters.len()
            )
        };
        let adapter = adapters.get(position).ok_or_else(missing)?;
        block_on(Gpu::open(adapter, GpuOptions::default())).map(Self::from_gpu)
    }

    /// A card is listed once for each API that it has, so this keeps to the API of the best one.
    pub(crate) fn hardware_positions() -> Vec<usize> {
        let all = Vec::from_iter(adapters().iter().map(wgpu::Adapter::get_info));
        let Some(best) = all.iter().find(|info| is_hardware(info)) else {
            return vec![];
        };
        let is_wanted = |&at: &usize| is_hardware(&all[at]) && all[at].backend == best.backend;
        (0..all.len()).filter(is_wanted).collect()
    }

    fn from_gpu(gpu: Gpu) -> Self {
        let tuning = Arc::new(gpu.tuning());
        Self(Kind::Gpu(Arc::new(gpu), tuning))
    }

    /// Makes this device's table of kernels the one that its adapter gets from now on. Gives the file.
    #[cfg(feature = "cli")]
    pub(crate) fn save_tuning(&self) -> Result<std::path::PathBuf> {
        match &self.0 {
            Kind::Gpu(gpu, tuning) => gpu.save_tuning(tuning),
            Kind::Reference | Kind::Cpu => {
                Err(error!(Unsupported, "only the GPU path has a tuning"))
            }
        }
    }

    /// The name of its table of kernels.
    #[cfg(feature = "cli")]
    pub(crate) fn tuning_name(&self) -> Option<&str> {
        match &self.0 {
            Kind::Gpu(_, tuning) => Some(&tuning.name),
            Kind::Reference | Kind::Cpu => None,
        }
    }

    /// Equal for devices that can share buffers.
    pub(crate) fn gpu_id(&self) -> Option<u64> {
        match &self.0 {
            Kind::Gpu(gpu, _) => Some(gpu.id),
            Kind::Reference | Kind::Cpu => None,
        }
    }
}

impl DeviceInternals for Device {
    type Options = GpuOptions;
    type Kernel = unspool_gpu_rnn::Kernel;

    fn open_gpu(options: GpuOptions) -> Result<Self> {
        block_on(Self::open_best(options))
    }

    fn under_each_tuning(&self) -> Vec<(String, Self)> {
        let Kind::Gpu(gpu, _) = &self.0 else {
            return vec![];
        };
        let device = |tuning: Tuning| {
            let name = tuning.name.clone();
            (name, Self(Kind::Gpu(gpu.clone(), Arc::new(tuning))))
        };
        gpu.tunings().into_iter().map(device).collect()
    }

    fn compiled_kernels(&self) -> Vec<unspool_gpu_rnn::Kernel> {
        if let Kind::Gpu(gpu, _) = &self.0 {
            gpu.kernels()
        } else {
            vec![]
        }
    }
}

// Names that the first release had, kept for programs that call them.
impl Device {
    #[doc(hidden)]
    pub fn gpu_with(options: GpuOptions) -> Result<Self> {
        Self::open_gpu(options)
    }

    #[doc(hidden)]
    pub fn tunings(&self) -> Vec<(String, Self)> {
        self.under_each_tuning()
    }

    #[doc(hidden)]
    pub fn kernels(&self) -> Vec<unspool_gpu_rnn::Kernel> {
        self.compiled_kernels()
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Kind::Cpu => f.write_str("CPU"),
            Kind::Reference => f.write_str("CPU (reference)"),
            Kind::Gpu(gpu, _) => f.write_str(&describe(&gpu.info)),
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({self})")
    }
}

/// A result that has stayed on its device. Any session on that device takes it as an input of its own
/// element type.
#[derive(Clone)]
pub struct DeviceTensor {
    pub(crate) value: Value,
    pub(crate) device: Device,
}

impl DeviceTensor {
    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.value.dtype()
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        self.value.shape()
    }

    /// Copies the tensor to the host.
    pub fn to_host(&self) -> Result<Tensor> {
        block_on(self.to_host_async())
    }

    /// [`to_host`](Self::to_host) for an async caller.
    pub async fn to_host_async(&self) -> Result<Tensor> {
        let tensor = match (&self.value, &self.device.0) {
            (Value::Host(tensor), _) => tensor.clone(),
            (value, Kind::Gpu(gpu, tuning)) => {
                let mut backend =
                    GpuBackend::new(gpu.clone(), tuning.clone(), Arc::default(), Arc::default())?;
                backend.begin_call();
                let read = gpu
                    .guarding(backend.to_host(std::slice::from_ref(value)))
                    .await;
                backend.end_call(read)?.remove(0)
            }
            (Value::Device(_), _) => unreachable!("only a GPU keeps values off the host"),
        };
        Ok(rounded(&tensor))
    }
}

impl fmt::Debug for DeviceTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?} on {}", self.dtype(), self.shape(), self.device)
    }
}

/// A result as users get it: float16 is computed in 32 bits.
pub(crate) fn rounded(tensor: &Tensor) -> Tensor {
    tensor.cast(tensor.dtype())
}
