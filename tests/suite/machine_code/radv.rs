//! Compiles SPIR-V with RADV, Mesa's driver for AMD, which needs no card for that.
//!
//! wgpu cannot open RADV's null device, so this calls Vulkan itself.

use std::collections::BTreeMap;
use std::ffi::CStr;

use anyhow::{Context, Result};
use ash::{khr, vk};

/// More than any kernel has.
const BINDINGS: u32 = 24;

pub struct Compiled {
    pub statistics: BTreeMap<String, u64>,
    pub assembly: String,
}

/// Its objects last as long as the process.
pub struct Compiler {
    /// Keeps the loader loaded.
    _entry: ash::Entry,
    device: ash::Device,
    executables: khr::pipeline_executable_properties::Device,
    layout: vk::PipelineLayout,
}

#[allow(unsafe_code, reason = "every call of Vulkan is unsafe")]
impl Compiler {
    /// Opens the first adapter, with the robust buffers that wgpu asks for.
    pub fn open() -> Result<Self> {
        let application = vk::ApplicationInfo::default().api_version(vk::API_VERSION_1_2);
        let instance = vk::InstanceCreateInfo::default().application_info(&application);
        let queues = [vk::DeviceQueueCreateInfo::default().queue_priorities(&[1.0])];
        let extensions = [
            khr::pipeline_executable_properties::NAME.as_ptr(),
            ash::ext::robustness2::NAME.as_ptr(),
        ];
        let features = vk::PhysicalDeviceFeatures::default().robust_buffer_access(true);
        let mut robustness =
            vk::PhysicalDeviceRobustness2FeaturesEXT::default().robust_buffer_access2(true);
        let mut information = vk::PhysicalDevicePipelineExecutablePropertiesFeaturesKHR::default()
            .pipeline_executable_info(true);
        let device = vk::DeviceCreateInfo::default()
            .queue_create_infos(&queues)
            .enabled_extension_names(&extensions)
            .enabled_features(&features)
            .push_next(&mut robustness)
            .push_next(&mut information);
        let bindings = Vec::from_iter((0..BINDINGS).map(|binding| {
            vk::DescriptorSetLayoutBinding::default()
                .binding(binding)
                .descriptor_count(1)
                .stage_flags(vk::ShaderStageFlags::COMPUTE)
                .descriptor_type(match binding {
                    0 => vk::DescriptorType::UNIFORM_BUFFER_DYNAMIC,
                    _ => vk::DescriptorType::STORAGE_BUFFER,
                })
        }));
        let set = vk::DescriptorSetLayoutCreateInfo::default().bindings(&bindings);

        // SAFETY: the builders' lifetimes cover their pointers, and no handle is ever destroyed.
        unsafe {
            let entry = ash::Entry::load()?;
            let instance = entry.create_instance(&instance, None)?;
            let adapters = instance.enumerate_physical_devices()?;
            let adapter = *adapters.first().context("RADV gave no adapter")?;
            let device = instance.create_device(adapter, &device, None)?;
            let sets = [device.create_descriptor_set_layout(&set, None)?];
            let layout = vk::PipelineLayoutCreateInfo::default().set_layouts(&sets);
            Ok(Self {
                layout: device.create_pipeline_layout(&layout, None)?,
                executables: khr::pipeline_executable_properties::Device::new(&instance, &device),
                device,
                _entry: entry,
            })
        }
    }

    /// `code` is a module from naga, whose entry point is `main`.
    pub fn compile(&self, code: &[u32]) -> Result<Compiled> {
        let module = vk::ShaderModuleCreateInfo::default().code(code);
        let flags = vk::PipelineCreateFlags::CAPTURE_STATISTICS_KHR
            | vk::PipelineCreateFlags::CAPTURE_INTERNAL_REPRESENTATIONS_KHR;
        // SAFETY: as above, and naga has validated the module. RADV's statistics are all integers.
        unsafe {
            let stage = vk::PipelineShaderStageCreateInfo::default()
                .stage(vk::ShaderStageFlags::COMPUTE)
                .module(self.device.create_shader_module(&module, None)?)
                .name(c"main");
            let pipeline = vk::ComputePipelineCreateInfo::default()
                .flags(flags)
                .stage(stage)
                .layout(self.layout);
            let pipelines = self
                .device
                .create_compute_pipelines(vk::PipelineCache::null(), &[pipeline], None)
                .map_err(|(_, cause)| cause)?;
            let executable = vk::PipelineExecutableInfoKHR::default().pipeline(pipelines[0]);
            let mut statistics = BTreeMap::new();
            for figure in self
                .executables
                .get_pipeline_executable_statistics(&executable)?
            {
                statistics.insert(figure.name_as_c_str()?.to_str()?.into(), figure.value.u64);
            }
            Ok(Compiled {
                statistics,
                assembly: self.assembly(&executable)?,
            })
        }
    }

    fn assembly(&self, executable: &vk::PipelineExecutableInfoKHR) -> Result<String> {
        let executables = &self.executables;
        // SAFETY: the first call gives only sizes, and the second is given buffers of those sizes.
        let (forms, texts) = unsafe {
            let mut forms =
                executables.get_pipeline_executable_internal_representations(executable)?;
            let mut texts = Vec::from_iter(forms.iter().map(|form| vec![0_u8; form.data_size]));
            for (form, text) in forms.iter_mut().zip(&mut texts) {
                form.p_data = text.as_mut_ptr().cast();
            }
            let fill = executables
                .fp()
                .get_pipeline_executable_internal_representations_khr;
            let mut count = forms.len() as u32;
            fill(
                self.device.handle(),
                executable,
                &mut count,
                forms.as_mut_ptr(),
            )
            .result()?;
            (forms, texts)
        };
        let position = forms
            .iter()
            .position(|form| form.name_as_c_str() == Ok(c"Assembly"));
        let text = &texts[position.context("RADV gave no assembly")?];
        Ok(CStr::from_bytes_until_nul(text)?.to_str()?.into())
    }
}
