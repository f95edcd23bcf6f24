//! The memory of tensors, and the pool that reuses it. Fresh memory costs a page fault for every
//! page, which is more than most kernels do.

use std::sync::Arc;

use unspool_ir::internal::DTypeInternals;
use unspool_ir::limits::{MAX_TENSOR_BYTES, checked_len};
use unspool_ir::{DType, Layout, Result, Storage, Stored, Tensor, allocate, with_stored};

/// A tensor in the host's memory, with any strides.
pub(crate) type View = unspool_runtime::View<Storage>;

/// Free allocations that are kept. Each request looks at all of them.
const MAX_FREE: usize = 48;
/// When fresh memory is needed, what is free is cut down to this, or to twice what the previous call
/// needed, so that it adds little to the peak.
const MAX_SPARE_BYTES: u64 = 16 << 20;
/// Elements that a reused allocation may have too many, however small the request.
const SLACK: usize = 64;

/// A tensor as a view, with no copy.
pub(crate) fn view_of(tensor: &Tensor) -> View {
    View {
        memory: Storage::of(tensor).clone(),
        layout: Layout::dense(tensor.shape()),
        dtype: tensor.dtype(),
    }
}

/// All the elements of a view's memory.
pub(crate) fn elements<T: Stored>(view: &View) -> &[T] {
    T::elements(&view.memory)
}

/// The memory of a result, which the executor has made sure that nothing else holds.
pub(crate) fn storage_mut(memory: &mut Arc<Storage>) -> &mut Storage {
    Arc::get_mut(memory).expect("a result's memory is not shared")
}

/// The elements of a result that fills a stretch of its memory, in the order in which they lie.
pub(crate) fn filled_mut<T: Stored>(view: &mut View) -> &mut [T] {
    let all = T::elements_mut(storage_mut(&mut view.memory));
    &mut all[view.layout.offset..][..view.layout.count()]
}

fn bytes(storage: &Storage) -> u64 {
    (storage.len() * storage.class().bytes()) as u64
}

struct Free {
    memory: Arc<Storage>,
    /// Whether it was released during the present call.
    is_recent: bool,
}

/// One session's memory.
#[derive(Default)]
pub(crate) struct Pool {
    /// The oldest first.
    free: Vec<Free>,
    pub live_bytes: u64,
    pub peak_bytes: u64,
    /// The previous call's peak. The next is likely to want that memory again.
    last_peak_bytes: u64,
}

impl Pool {
    /// Counts memory that was allocated elsewhere.
    pub fn adopt(&mut self, view: View) -> View {
        self.live_bytes += bytes(&view.memory);
        self.peak_bytes = self.peak_bytes.max(self.live_bytes);
        view
    }

    /// Stops counting memory that will not come back.
    pub fn disown(&mut self, view: &View) {
        self.live_bytes = self.live_bytes.saturating_sub(bytes(&view.memory));
    }

    /// The free allocation that needs the least change to hold `len` elements.
    fn reuse<T: Stored>(&mut self, dtype: DType, len: usize) -> Option<Arc<Storage>> {
        let fits = |free: &Free| {
            free.memory.class() == dtype.storage_class()
                && (len..=2 * len + SLACK).contains(&free.memory.capacity())
        };
        // Among equals the latest is likeliest to be in the cache.
        let candidates = (0..self.free.len())
            .rev()
            .filter(|&at| fits(&self.free[at]));
        let best = candidates.min_by_key(|&at| self.free[at].memory.len().abs_diff(len))?;
        let mut memory = self.free.remove(best).memory;
        T::elements_mut(storage_mut(&mut memory)).resize(len, T::default());
        Some(memory)
    }

    fn fresh<T: Stored + bytemuck::Zeroable>(&mut self, len: usize) -> Result<Arc<Storage>> {
        let mut spare: u64 = self.free.iter().map(|free| bytes(&free.memory)).sum();
        while spare > MAX_SPARE_BYTES.max(2 * self.last_peak_bytes) && len > SLACK {
            spare -= bytes(&self.free.remove(0).memory);
        }
        Ok(Arc::new(T::storage(allocate::zeroed(len)?)))
    }

    /// A dense tensor of any content, which nothing else can see.
    pub fn allocate(&mut self, dtype: DType, shape: &[usize]) -> Result<View> {
        let len = checked_len(dtype, shape, MAX_TENSOR_BYTES)?;
        let memory = with_stored!(dtype, T => match self.reuse::<T>(dtype, len) {
            Some(memory) => memory,
            None => self.fresh::<T>(len)?,
        });
        Ok(self.adopt(View {
            memory,
            layout: Layout::dense(shape),
            dtype,
        }))
    }

    /// The same, with its axes lying in memory in this order, outermost first.
    pub fn allocate_in_order(
        &mut self,
        dtype: DType,
        shape: &[usize],
        order: &[usize],
    ) -> Result<View> {
        View::in_order(shape, order, |stored| self.allocate(dtype, stored))
    }

    /// Keeps a view's memory for reuse, if nothing else holds it.
    pub fn release(&mut self, view: View) {
        if view.is_unique() {
            self.disown(&view);
            if self.free.len() == MAX_FREE {
                // The system's allocator replaces a small one without page faults.
                let smallest = (0..MAX_FREE).min_by_key(|&at| bytes(&self.free[at].memory));
                self.free.remove(smallest.unwrap_or(0));
            }
            self.free.push(Free {
                memory: view.memory,
                is_recent: true,
            });
        }
    }

    /// Starts to count afresh, and drops what the previous call had no use for.
    pub fn begin_call(&mut self) {
        self.free
            .retain_mut(|free| std::mem::take(&mut free.is_recent));
        self.live_bytes = 0;
        self.last_peak_bytes = std::mem::take(&mut self.peak_bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_is_reused_only_when_nothing_holds_it() {
        let mut pool = Pool::default();
        let first = pool.allocate(DType::F32, &[1000]).unwrap();
        let (address, alias) = (Arc::as_ptr(&first.memory), first.clone());
        pool.release(first);
        let second = pool.allocate(DType::F32, &[1000]).unwrap();
        assert_ne!(Arc::as_ptr(&second.memory), address);
        pool.release(alias);
        assert_ne!(
            Arc::as_ptr(&pool.allocate(DType::I64, &[1000]).unwrap().memory),
            address
        );
        assert_ne!(
            Arc::as_ptr(&pool.allocate(DType::F32, &[10]).unwrap().memory),
            address
        );
        let third = pool.allocate(DType::F32, &[30, 30]).unwrap();
        assert_eq!(
            (Arc::as_ptr(&third.memory), third.memory.len()),
            (address, 900)
        );
    }
}
