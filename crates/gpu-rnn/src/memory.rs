//! Buffers, the pool that reuses them, and tensors on the device.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use unspool_ir::{DType, Layout, Result, Stored, Tensor, ensure};
use unspool_shaders::Class;

use crate::Gpu;
use crate::device::lock;

/// A free buffer is dropped after this many calls without use.
const MAX_IDLE_CALLS: u64 = 16;

/// A buffer, which goes back to its pool when the last tensor in it is dropped.
pub(crate) struct Allocation {
    pub buffer: wgpu::Buffer,
    /// Never used twice, so that bind groups can be cached by it.
    pub id: u64,
    pool: Weak<Mutex<Pool>>,
}

impl Allocation {
    /// A zeroed buffer outside any pool.
    pub fn new(gpu: &Gpu, bytes: u64) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        use wgpu::BufferUsages as Usages;
        let limit = gpu.limits.max_buffer_size;
        ensure!(
            bytes <= limit,
            Limit,
            "a tensor of {bytes} bytes exceeds this GPU's limit of {limit} for one buffer"
        );
        let usage = Usages::STORAGE | Usages::UNIFORM | Usages::COPY_SRC | Usages::COPY_DST;
        let buffer = gpu.buffer(bytes.max(1).next_multiple_of(16), usage)?;
        Ok(Self {
            buffer,
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            pool: Weak::new(),
        })
    }

    /// A buffer outside any pool, holding these words.
    pub fn with_words(gpu: &Gpu, words: &[u32]) -> Result<Arc<Self>> {
        let memory = Self::new(gpu, 4 * words.len() as u64)?;
        gpu.guarded(|| {
            gpu.queue
                .write_buffer(&memory.buffer, 0, bytemuck::cast_slice(words));
            Ok(Arc::new(memory))
        })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Some(pool) = self.pool.upgrade() {
            let pool = &mut *lock(&pool);
            pool.live_bytes -= self.buffer.size();
            let free = Free {
                buffer: self.buffer.clone(),
                id: self.id,
                submit: pool.submit,
                call: pool.call,
            };
            pool.free.entry(self.buffer.size()).or_default().push(free);
        }
    }
}

struct Free {
    buffer: wgpu::Buffer,
    id: u64,
    /// The counts when it was freed.
    submit: u64,
    call: u64,
}

/// One session's buffers.
#[derive(Default)]
pub(crate) struct Pool {
    /// By size.
    free: HashMap<u64, Vec<Free>>,
    pub submit: u64,
    call: u64,
    pub live_bytes: u64,
    pub peak_bytes: u64,
}

impl Pool {
    /// A buffer of any content. A write from the host lands before every dispatch of its submit, so a buffer
    /// `for_upload` must not be one that an earlier dispatch of that submit still reads.
    pub fn take(
        pool: &Arc<Mutex<Self>>,
        gpu: &Gpu,
        bytes: u64,
        for_upload: bool,
    ) -> Result<Arc<Allocation>> {
        // Four sizes to each doubling, so that tensors of nearly one size share buffers.
        let step = (bytes.next_power_of_two() / 8).max(256);
        let size = bytes
            .max(1)
            .next_multiple_of(step)
            .min(gpu.limits.max_buffer_size & !15)
            .max(bytes.next_multiple_of(16));
        let this = &mut *lock(pool);
        let free = this.free.entry(size).or_default();
        let mut memory = match free
            .iter()
            .rposition(|free| !for_upload || free.submit < this.submit)
            .map(|at| free.remove(at))
        {
            Some(Free { buffer, id, .. }) => Allocation {
                buffer,
                id,
                pool: Weak::new(),
            },
            None => Allocation::new(gpu, size)?,
        };
        memory.pool = Arc::downgrade(pool);
        this.live_bytes += size;
        this.peak_bytes = this.peak_bytes.max(this.live_bytes);
        Ok(Arc::new(memory))
    }

    /// Drops the buffers that have been idle for long, or `all` that are free. Says whether there were any.
    pub fn trim(&mut self, all: bool) -> bool {
        self.call += 1;
        let mut dropped = false;
        for free in self.free.values_mut() {
            dropped |= free
                .extract_if(.., |free| all || free.call + MAX_IDLE_CALLS < self.call)
                .count()
                > 0;
        }
        dropped
    }
}

/// A strided view of a buffer. Floats of every width are held in 32 bits.
#[derive(Clone)]
pub struct DeviceTensor {
    pub(crate) memory: Arc<Allocation>,
    pub(crate) layout: Layout,
    pub(crate) dtype: DType,
}

impl DeviceTensor {
    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.layout.shape
    }

    /// `count` neighbours on an axis, from `first`.
    pub fn narrowed(&self, axis: usize, first: usize, count: usize) -> Self {
        self.viewed(self.layout.narrowed(axis, first, count))
    }

    pub(crate) fn viewed(&self, layout: Layout) -> Self {
        Self {
            memory: self.memory.clone(),
            layout,
            dtype: self.dtype,
        }
    }

    /// A tensor in a buffer of its own, outside any pool.
    pub fn upload(gpu: &Gpu, tensor: &Tensor) -> Result<Self> {
        let memory = Allocation::with_words(gpu, &words_of(tensor))?;
        Ok(Self {
            memory,
            layout: Layout::dense(tensor.shape()),
            dtype: tensor.dtype(),
        })
    }
}

pub(crate) fn class(dtype: DType) -> Class {
    if dtype.is_float() {
        Class::Float
    } else if dtype.is_integer() {
        Class::Int
    } else {
        Class::Bool
    }
}

/// Bytes of one element on the device.
pub(crate) fn element_bytes(dtype: DType) -> u64 {
    if dtype.is_integer() { 8 } else { 4 }
}

/// A tensor's elements as the device holds them.
pub(crate) fn words_of(tensor: &Tensor) -> std::borrow::Cow<'_, [u32]> {
    match tensor.dtype().class() {
        unspool_ir::Class::Single => bytemuck::cast_slice(f32::view(tensor)).into(),
        unspool_ir::Class::Integer => bytemuck::cast_slice(i64::view(tensor)).into(),
        unspool_ir::Class::Double => f64::view(tensor)
            .iter()
            .map(|&value| (value as f32).to_bits())
            .collect(),
        unspool_ir::Class::Boolean => bool::view(tensor)
            .iter()
            .map(|&value| u32::from(value))
            .collect(),
    }
}

/// The inverse of [`words_of`].
pub(crate) fn tensor_of(dtype: DType, shape: &[usize], bytes: &[u8]) -> Tensor {
    match class(dtype) {
        Class::Int => i64::tensor(dtype, shape, bytemuck::pod_collect_to_vec(bytes)),
        Class::Float => {
            f32::tensor(DType::F32, shape, bytemuck::pod_collect_to_vec(bytes)).cast(dtype)
        }
        Class::Bool => bool::tensor(
            dtype,
            shape,
            bytes.iter().step_by(4).map(|&byte| byte != 0).collect(),
        ),
    }
}
