//! Compiles a kernel.

use unspool_shaders::{Kernel, PARAMS_BYTES};
use wgpu::BufferBindingType::{Storage, Uniform};

use super::platform;

/// A compiled kernel.
pub struct Pipeline {
    pub raw: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
    pub label: String,
    /// Of its expression, if it has one.
    pub operators: usize,
}

fn layout_entry(binding: u32, ty: wgpu::BufferBindingType) -> wgpu::BindGroupLayoutEntry {
    let holds_params = ty == Uniform;
    wgpu::BindGroupLayoutEntry {
        binding,
        visibility: wgpu::ShaderStages::COMPUTE,
        ty: wgpu::BindingType::Buffer {
            ty,
            has_dynamic_offset: holds_params,
            min_binding_size: wgpu::BufferSize::new(PARAMS_BYTES).filter(|_| holds_params),
        },
        count: None,
    }
}

impl Pipeline {
    pub fn new(device: &wgpu::Device, kernel: &Kernel) -> Self {
        let mut entries = vec![layout_entry(0, Uniform)];
        for (binding, writes) in (1..).zip(kernel.writes()) {
            entries.push(layout_entry(binding, Storage { read_only: !writes }));
        }
        let layout = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
            label: None,
            entries: &entries,
        });
        let whole_layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            bind_group_layouts: &[Some(&layout)],
            ..Default::default()
        });
        let label = kernel.label();
        Self {
            raw: compile(device, &label, &kernel.source(), Some(&whole_layout)),
            layout,
            label,
            operators: kernel.operators(),
        }
    }
}

/// Compiles a WGSL module whose entry point is `main`.
pub fn compile(
    device: &wgpu::Device,
    label: &str,
    source: &str,
    layout: Option<&wgpu::PipelineLayout>,
) -> wgpu::ComputePipeline {
    let module = device.create_shader_module(wgpu::ShaderModuleDescriptor {
        label: Some(label),
        source: wgpu::ShaderSource::Wgsl(platform::with_directives(source)),
    });
    device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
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
