//! Buffers, and the pool that reuses them.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use unspool_ir::{Result, ensure};

use super::gpu::{Gpu, lock};

/// A free buffer is dropped after this many calls without use.
const MAX_IDLE_CALLS: u64 = 16;

/// A tensor on a GPU.
pub type View = unspool_runtime::View<Allocation>;
/// A tensor on a GPU or on the host.
pub type Value = unspool_runtime::Value<Allocation>;

/// A buffer, which goes back to its pool when the last view of it is dropped.
pub struct Allocation {
    pub(crate) buffer: wgpu::Buffer,
    /// Never used twice, so that bind groups can be cached by it.
    pub(crate) id: u64,
    home: Weak<Mutex<Stock>>,
}

impl Allocation {
    /// A zeroed buffer outside any pool.
    pub(crate) fn new(gpu: &Gpu, bytes: u64) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        use wgpu::BufferUsages as Usages;
        let limit = gpu.limits.max_buffer_size;
        ensure!(
            bytes <= limit,
            Limit,
            "a tensor of {bytes} bytes exceeds this GPU's limit of {limit} for one buffer"
        );
        let usage = Usages::STORAGE | Usages::UNIFORM | Usages::COPY_SRC | Usages::COPY_DST;
        Ok(Self {
            buffer: gpu.buffer(bytes.max(1).next_multiple_of(16), usage)?,
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            home: Weak::new(),
        })
    }

    /// A buffer outside any pool, holding these words.
    pub(crate) fn with_words(gpu: &Gpu, words: &[u32]) -> Result<Arc<Self>> {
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
        if let Some(stock) = self.home.upgrade() {
            let stock = &mut *lock(&stock);
            stock.live_bytes -= self.buffer.size();
            let free = Free {
                buffer: self.buffer.clone(),
                id: self.id,
                submit: stock.submit,
                call: stock.call,
            };
            stock.free.entry(self.buffer.size()).or_default().push(free);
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

#[derive(Default)]
struct Stock {
    /// By size.
    free: HashMap<u64, Vec<Free>>,
    submit: u64,
    call: u64,
    live_bytes: u64,
    peak_bytes: u64,
}

/// Who fills a buffer.
#[derive(Clone, Copy, PartialEq)]
pub enum Writer {
    Device,
    /// Its write lands before every dispatch of its submit, so it cannot have a buffer that an
    /// earlier dispatch of that submit still reads.
    Host,
}

/// There are four sizes to each doubling, so that tensors of nearly one size share buffers.
fn buffer_size(bytes: u64, max_buffer_size: u64) -> u64 {
    let step = (bytes.next_power_of_two() / 8).max(256);
    let rounded = bytes.max(1).next_multiple_of(step);
    rounded
        .min(max_buffer_size & !15)
        .max(bytes.next_multiple_of(16))
}

/// One session's buffers. They may come back from any thread.
#[derive(Default)]
pub struct Pool(Arc<Mutex<Stock>>);

impl Pool {
    /// A buffer of any content.
    pub fn take(&self, gpu: &Gpu, bytes: u64, writer: Writer) -> Result<Arc<Allocation>> {
        let size = buffer_size(bytes, gpu.limits.max_buffer_size);
        let stock = &mut *lock(&self.0);
        let candidates = stock.free.entry(size).or_default();
        let is_usable = |free: &Free| writer == Writer::Device || free.submit < stock.submit;
        let mut memory = match candidates.iter().rposition(is_usable) {
            Some(position) => {
                let Free { buffer, id, .. } = candidates.remove(position);
                Allocation {
                    buffer,
                    id,
                    home: Weak::new(),
                }
            }
            None => Allocation::new(gpu, size)?,
        };
        memory.home = Arc::downgrade(&self.0);
        stock.live_bytes += size;
        stock.peak_bytes = stock.peak_bytes.max(stock.live_bytes);
        Ok(Arc::new(memory))
    }

    pub fn live_bytes(&self) -> u64 {
        lock(&self.0).live_bytes
    }

    /// The most that has been live in this call.
    pub fn peak_bytes(&self) -> u64 {
        lock(&self.0).peak_bytes
    }

    pub fn begin_call(&self) {
        let stock = &mut *lock(&self.0);
        stock.peak_bytes = stock.live_bytes;
    }

    /// Notes that every command so far has been submitted or dropped.
    pub fn end_submit(&self) {
        lock(&self.0).submit += 1;
    }

    /// Drops the buffers that have long been idle, or `all` that are free. Says if there were any.
    pub fn end_call(&self, all: bool) -> bool {
        let stock = &mut *lock(&self.0);
        stock.submit += 1;
        stock.call += 1;
        let mut has_dropped = false;
        for buffers in stock.free.values_mut() {
            let before = buffers.len();
            buffers.retain(|free| !all && stock.call <= free.call + MAX_IDLE_CALLS);
            has_dropped |= buffers.len() < before;
        }
        has_dropped
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::adapter::adapters;
    use crate::device::gpu::GpuOptions;

    #[test]
    fn sizes_are_rounded_up_but_not_past_the_limit() {
        let size = |bytes| buffer_size(bytes, 5000);
        assert_eq!(
            [0, 257, 4000, 4097, 6000].map(size),
            [256, 512, 4096, 4992, 6000]
        );
    }

    #[test]
    fn a_freed_buffer_serves_the_device_at_once_and_the_host_after_a_submit() {
        let gpu = pollster::block_on(Gpu::open(&adapters()[0], GpuOptions::default())).unwrap();
        let pool = Pool::default();
        let take = |writer| pool.take(&gpu, 1000, writer).unwrap();
        let first = take(Writer::Device).id;
        assert_eq!(take(Writer::Device).id, first);
        let upload = take(Writer::Host);
        assert_ne!(upload.id, first);
        pool.end_submit();
        assert_eq!(take(Writer::Host).id, first);
        assert_eq!((pool.live_bytes(), pool.peak_bytes()), (1024, 2048));

        assert!((0..MAX_IDLE_CALLS).all(|_| !pool.end_call(false)));
        assert!(pool.end_call(false));
        assert_ne!(take(Writer::Device).id, first);
    }
}
