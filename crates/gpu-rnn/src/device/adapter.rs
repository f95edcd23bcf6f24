//! Which adapters there are, and whether the kernels fit one.

use unspool_ir::{Result, ensure};
use unspool_shaders::PARAMS_BYTES;
use wgpu::DeviceType;

use super::platform;

/// [`find_adapters`], which a browser cannot wait for.
pub fn adapters() -> Vec<wgpu::Adapter> {
    unspool_runtime::block_on(async { Ok(find_adapters().await) }).unwrap_or_default()
}

/// The adapters that wgpu's environment variables allow, best first.
pub async fn find_adapters() -> Vec<wgpu::Adapter> {
    let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
    // A debug build of a user's program should not make the kernels slower.
    descriptor.flags = wgpu::InstanceFlags::empty();
    let instance = wgpu::Instance::new(descriptor.with_env());
    let mut adapters = platform::adapters(&instance).await;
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

/// Refuses the limits of an adapter on which some kernel could not run.
pub fn check_limits(adapter: &str, limits: &wgpu::Limits) -> Result<()> {
    let need = |needed: u64, what: &str, allowed: u64| {
        ensure!(
            allowed >= needed,
            Device,
            "cannot use {adapter}: it allows {allowed} {what}, and the kernels need {needed}"
        );
        Ok(())
    };
    let threads = limits.max_compute_invocations_per_workgroup;
    need(256, "threads in a workgroup", threads.into())?;
    let threads_along = limits.max_compute_workgroup_size_x;
    need(256, "threads along a workgroup", threads_along.into())?;
    let workgroups = limits.max_compute_workgroups_per_dimension;
    need(65_535, "workgroups along a dispatch", workgroups.into())?;
    let nearby_bytes = limits.max_compute_workgroup_storage_size;
    need(16_384, "bytes of workgroup memory", nearby_bytes.into())?;
    let storage_buffers = limits.max_storage_buffers_per_shader_stage;
    need(8, "storage buffers", storage_buffers.into())?;
    let storage_bytes = limits.max_storage_buffer_binding_size;
    need(1 << 20, "bytes in a storage binding", storage_bytes)?;
    let uniform_buffers = limits.max_dynamic_uniform_buffers_per_pipeline_layout;
    need(1, "dynamic uniform buffers", uniform_buffers.into())?;
    let uniform_bytes = limits.max_uniform_buffer_binding_size;
    need(PARAMS_BYTES, "bytes in a uniform binding", uniform_bytes)
}
