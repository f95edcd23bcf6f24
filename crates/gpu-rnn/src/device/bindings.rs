//! The parts of buffers that a kernel sees, and the bind groups that are kept for them.

use std::collections::HashMap;
use std::sync::Arc;

use smallvec::SmallVec;

use super::gpu::Gpu;
use super::pipeline::Pipeline;
use super::pool::Allocation;

const MAX_BIND_GROUPS: usize = 4096;
/// Storage buffers of one kernel. More would not fit their views in its parameters.
pub const MAX_BINDINGS: usize = 19;

/// The storage buffers of one dispatch, in order.
pub type Bindings = SmallVec<[Binding; 20]>;

/// The part of a buffer that a kernel sees.
#[derive(Clone)]
pub struct Binding {
    pub memory: Arc<Allocation>,
    pub offset: u64,
    pub size: u64,
}

impl Binding {
    /// A window that holds `bytes` from `start` on. It is as wide as is allowed, and starts with the
    /// buffer if it can, so that its bind group serves other views too.
    pub fn window(gpu: &Gpu, memory: &Arc<Allocation>, start: u64, bytes: u64) -> Self {
        let limit = gpu.limits.max_storage_buffer_binding_size & !15;
        let alignment = u64::from(gpu.limits.min_storage_buffer_offset_alignment).max(16);
        let offset = if start + bytes <= limit {
            0
        } else {
            start / alignment * alignment
        };
        Self {
            memory: memory.clone(),
            offset,
            size: limit.min(memory.buffer.size() - offset),
        }
    }

    /// As much of a buffer as is allowed, from its start.
    pub fn whole(gpu: &Gpu, memory: &Arc<Allocation>) -> Self {
        Self::window(gpu, memory, 0, 0)
    }

    fn resource(&self) -> wgpu::BindingResource<'_> {
        wgpu::BindingResource::Buffer(wgpu::BufferBinding {
            buffer: &self.memory.buffer,
            offset: self.offset,
            size: wgpu::BufferSize::new(self.size),
        })
    }
}

#[derive(PartialEq, Eq, Hash)]
struct Key {
    /// Its address, which the device keeps in use.
    pipeline: usize,
    /// Each buffer's id and offset, which decide its size.
    buffers: SmallVec<[(u64, u64); 20]>,
}

#[derive(Default)]
pub struct BindGroups(HashMap<Key, wgpu::BindGroup>);

impl BindGroups {
    pub fn get(
        &mut self,
        gpu: &Gpu,
        pipeline: &Arc<Pipeline>,
        params: &Binding,
        storage: &[Binding],
    ) -> wgpu::BindGroup {
        if self.0.len() >= MAX_BIND_GROUPS {
            self.clear();
        }
        let all = || [params].into_iter().chain(storage);
        let key = Key {
            pipeline: Arc::as_ptr(pipeline) as usize,
            buffers: all()
                .map(|binding| (binding.memory.id, binding.offset))
                .collect(),
        };
        let create = || {
            let entries = all()
                .zip(0..)
                .map(|(buffer, binding)| wgpu::BindGroupEntry {
                    binding,
                    resource: buffer.resource(),
                });
            gpu.device.create_bind_group(&wgpu::BindGroupDescriptor {
                label: None,
                layout: &pipeline.layout,
                entries: &entries.collect::<Vec<_>>(),
            })
        };
        self.0.entry(key).or_insert_with(create).clone()
    }

    /// A bind group keeps its buffers alive, so this must follow when the pool drops some.
    pub fn clear(&mut self) {
        self.0.clear();
    }
}
