//! The operands of one dispatch: cutting them to fit a binding, binding them, and describing them to `walk`.

use std::sync::Arc;

use unspool_ir::{Layout, Result, coalesce, error};

use crate::memory::{Allocation, element_bytes};
use crate::recorder::Binding;
use crate::{DeviceTensor, Recorder};

/// Workgroups in each dimension of a dispatch.
pub(super) const MAX_GROUPS: usize = 65_535;

/// Where each thread starts in one operand.
#[derive(Clone)]
pub(super) struct View {
    /// `None` for a view that only numbers the threads.
    memory: Option<(Arc<Allocation>, u64)>,
    pub layout: Layout,
    /// How many elements a thread may go back from its start, and on from it.
    reach: (usize, usize),
}

impl View {
    pub fn new(tensor: &DeviceTensor, layout: Layout) -> Self {
        Self {
            memory: Some((tensor.memory.clone(), element_bytes(tensor.dtype))),
            layout,
            reach: (0, 0),
        }
    }

    pub fn whole(tensor: &DeviceTensor) -> Self {
        Self::new(tensor, tensor.layout.clone())
    }

    /// Row-major positions, which say where each piece starts.
    pub fn numbering(shape: &[usize]) -> Self {
        Self {
            memory: None,
            layout: Layout::dense(shape),
            reach: (0, 0),
        }
    }

    /// Gives the axes from `first` on to each thread, and also returns them.
    pub fn with_inner(mut self, first: usize) -> (Self, Layout) {
        let inner = self.layout.permuted(first..self.layout.shape.len());
        let (low, high) = inner.extent();
        self.reach = (inner.offset - low, high - 1 - inner.offset);
        self.layout = self.layout.permuted(0..first);
        (self, inner)
    }

    pub fn element_bytes(&self) -> u64 {
        self.memory.as_ref().map_or(0, |memory| memory.1)
    }

    /// The first byte in use, and how many follow it.
    fn span(&self) -> (u64, u64) {
        let (low, high) = self.layout.extent();
        let bytes = self.element_bytes();
        (
            low.saturating_sub(self.reach.0) as u64 * bytes,
            (high - low + self.reach.0 + self.reach.1) as u64 * bytes,
        )
    }
}

/// Each position of `inner` relative to its first, as a kernel's table.
pub(super) fn offsets(inner: &Layout) -> Vec<u32> {
    inner
        .positions()
        .into_iter()
        .map(|position| position.wrapping_sub(inner.offset) as u32)
        .collect()
}

/// Enough workgroups of `threads` for `count` threads, for `linear_group` to number.
pub(super) fn grid(count: usize, threads: usize) -> [usize; 3] {
    let groups = count.div_ceil(threads);
    let rows = groups.div_ceil(MAX_GROUPS);
    [groups.div_ceil(rows), rows, 1]
}

/// Appends what `walk` reads. `columns`, if given, is a size and each view's stride, and goes first.
pub(super) fn write_views(
    words: &mut Vec<u32>,
    views: &[View],
    columns: Option<(usize, &[isize])>,
) {
    let mut layouts: Vec<_> = views.iter().map(|view| view.layout.clone()).collect();
    coalesce(&mut layouts);
    let mut row = |first: usize, rest: &mut dyn Iterator<Item = isize>| {
        words.resize(words.len().next_multiple_of(4), 0);
        words.push(first as u32);
        words.extend(rest.map(|word| word as u32));
    };
    let rank = layouts[0].shape.len();
    row(
        rank + usize::from(columns.is_some()),
        &mut layouts.iter().map(|layout| layout.offset as isize),
    );
    columns.inspect(|(size, strides)| row(*size, &mut strides.iter().copied()));
    (0..rank).rev().for_each(|axis| {
        row(
            layouts[0].shape[axis],
            &mut layouts.iter().map(|layout| layout.strides[axis]),
        )
    });
}

impl Recorder {
    pub(super) fn fits(&self, view: &View) -> bool {
        view.span().1 <= self.gpu.max_span()
    }

    /// Cuts equally shaped views into pieces of at most `max_count` threads that each fit a binding. If `in_order`,
    /// each piece is one stretch of the row-major order.
    pub(super) fn pieces(
        &self,
        views: Vec<View>,
        max_count: usize,
        in_order: bool,
    ) -> Result<Vec<Vec<View>>> {
        let (mut pending, mut pieces) = (vec![views], Vec::new());
        while let Some(views) = pending.pop() {
            let (shape, too_wide) = (
                &views[0].layout.shape,
                views.iter().find(|view| !self.fits(view)),
            );
            if shape.contains(&0) {
                continue;
            } else if too_wide.is_none() && views[0].layout.count() <= max_count.max(1) {
                pieces.push(views);
                continue;
            }
            let mut axes = (0..shape.len()).filter(|&axis| shape[axis] > 1);
            let axis = match too_wide.filter(|_| !in_order) {
                Some(view) => axes.max_by_key(|&axis| {
                    view.layout.strides[axis].unsigned_abs() * (shape[axis] - 1)
                }),
                None => axes.next(),
            };
            let limit = self.gpu.limits.max_storage_buffer_binding_size;
            let axis = axis.ok_or_else(|| {
                error!(
                    Limit,
                    "one row exceeds this GPU's limit of {limit} bytes for a binding"
                )
            })?;
            let half = shape[axis] / 2;
            for (first, count) in [(half, shape[axis] - half), (0, half)] {
                pending.push(
                    views
                        .iter()
                        .map(|view| View {
                            layout: view.layout.narrowed(axis, first, count),
                            ..view.clone()
                        })
                        .collect(),
                );
            }
        }
        Ok(pieces)
    }

    /// The window of a buffer that holds `bytes` from `start` on: all of it if that is allowed, so that the bind
    /// group serves other views too.
    pub(super) fn window(&self, memory: &Arc<Allocation>, start: u64, bytes: u64) -> Binding {
        let (limit, size) = (
            self.gpu.limits.max_storage_buffer_binding_size & !15,
            memory.buffer.size(),
        );
        let alignment = u64::from(self.gpu.limits.min_storage_buffer_offset_alignment).max(16);
        let offset = if start + bytes <= limit {
            0
        } else {
            start / alignment * alignment
        };
        Binding {
            memory: memory.clone(),
            offset,
            size: limit.min(size - offset),
        }
    }

    /// Binds views that fit, and makes their positions count from the start of their bindings.
    pub(super) fn bind(&self, views: &mut [View]) -> Vec<Binding> {
        let bind = |view: &mut View| {
            let ((start, bytes), (memory, element)) = (view.span(), view.memory.as_ref()?);
            let binding = self.window(memory, start, bytes);
            view.layout.offset -= (binding.offset / element) as usize;
            Some(binding)
        };
        views.iter_mut().filter_map(bind).collect()
    }

    /// Binds a kernel's tables, and gives their position in the binding.
    pub(super) fn tables(&mut self, words: &[u32]) -> Result<(Binding, usize)> {
        let (bytes, limit) = (4 * words.len() as u64, self.gpu.max_span());
        unspool_ir::ensure!(
            bytes <= limit,
            Limit,
            "a kernel's table exceeds this GPU's limit of {limit} bytes for a binding"
        );
        let (memory, start) = self.place(words, 1)?;
        let binding = self.window(&memory, 4 * start as u64, bytes);
        let start = start - binding.offset as usize / 4;
        Ok((binding, start))
    }
}
