//! Copies between strided views.

use std::ops::Range;

use unspool_ir::{Layout, Result, Storage, Stored, Tensor, coalesce, with_stored};

use crate::context::Context;
use crate::memory::{View, elements, storage_mut};

/// What moving an element costs, in multiplications.
pub(crate) const ELEMENT_WORK: usize = 16;
/// The elements that a thread takes at a time.
pub(super) const PIECE: usize = 1 << 15;
/// The side of the squares in which a transpose is copied, so that both sides use whole cache lines.
const SQUARE: usize = 16;

/// A view, ready to be read in row-major order from any element on.
#[derive(Clone)]
pub(super) struct Reader {
    /// The start of each run along the last axis.
    starts: Layout,
    run: usize,
    stride: isize,
}

impl Reader {
    pub fn new(mut layout: Layout) -> Self {
        coalesce(std::slice::from_mut(&mut layout));
        let run = layout.shape.pop().unwrap_or(1);
        let stride = layout.strides.pop().unwrap_or(1);
        Self {
            starts: layout,
            run,
            stride,
        }
    }

    /// Where `len` elements from number `first` on lie, if they are neighbours.
    #[inline]
    pub fn stretch(&self, first: usize, len: usize) -> Option<Range<usize>> {
        let skipped = first % self.run;
        if self.stride != 1 || skipped + len > self.run {
            return None;
        }
        let start = self.starts.positions_from(first / self.run).next()? + skipped;
        Some(start..start + len)
    }

    /// Fills `target` with the elements from number `first` on.
    #[inline]
    pub fn read<T: Copy>(&self, source: &[T], first: usize, mut target: &mut [T]) {
        let mut skipped = first % self.run;
        for start in self.starts.positions_from(first / self.run) {
            let (part, rest) = target.split_at_mut(target.len().min(self.run - skipped));
            let start = start.wrapping_add_signed(skipped as isize * self.stride);
            match self.stride {
                0 => part.fill(source[start]),
                1 => part.copy_from_slice(&source[start..][..part.len()]),
                stride => {
                    for (index, element) in part.iter_mut().enumerate() {
                        *element = source[start.wrapping_add_signed(index as isize * stride)];
                    }
                }
            }
            if rest.is_empty() {
                return;
            }
            target = rest;
            skipped = 0;
        }
    }
}

/// Copies between equally shaped views, the second of which is in its memory's order.
fn copy_elements<T: Copy>(source: &[T], from: &Layout, target: &mut [T], to: &Layout) {
    let last = from.shape.len().saturating_sub(1);
    let across = (0..last).find(|&axis| from.strides[axis] == 1 && from.shape[axis] >= SQUARE / 2);
    let Some(across) = across.filter(|_| from.strides[last] >= SQUARE as isize) else {
        return from.copy(source, to, target);
    };
    let others = || (0..last).filter(|&axis| axis != across);
    let (from_planes, to_planes) = (from.permuted(others()), to.permuted(others()));
    let (height, width) = (from.shape[across], from.shape[last]);
    let from_step = from.strides[last] as usize;
    let [row_step, to_step] = [across, last].map(|axis| to.strides[axis] as usize);
    for (from_plane, to_plane) in from_planes
        .positions_from(0)
        .zip(to_planes.positions_from(0))
    {
        for left in (0..width).step_by(SQUARE) {
            let count = SQUARE.min(width - left);
            for row in 0..height {
                let read = source[from_plane + row + left * from_step..]
                    .iter()
                    .step_by(from_step);
                let written = &mut target[to_plane + row * row_step + left * to_step..];
                for (place, &value) in written.iter_mut().step_by(to_step).zip(read).take(count) {
                    *place = value;
                }
            }
        }
    }
}

/// Copies into a view with positive strides whose memory nothing else holds.
pub(crate) fn copy(context: &mut Context, from: &View, to: &mut View) -> Result<()> {
    let count = to.layout.count();
    if count == 0 {
        return Ok(());
    }
    let order = to.layout.memory_order();
    let mut layouts = [&from.layout, &to.layout].map(|view| view.permuted(order.iter().copied()));
    coalesce(&mut layouts);
    let [source_layout, target_layout] = &layouts;
    with_stored!(to.dtype, T => {
        let source = elements::<T>(from);
        let target = T::elements_mut(storage_mut(&mut to.memory));
        if count <= PIECE {
            copy_elements(source, source_layout, target, target_layout);
            return Ok(());
        }
        // The stretches of the outermost axis lie apart in the target, so threads can share them.
        let size = target_layout.shape[0];
        let share = PIECE.div_ceil(count / size).next_multiple_of(if size > SQUARE { SQUARE } else { 1 });
        let stretches = target[target_layout.offset..].chunks_mut(share * target_layout.strides[0] as usize);
        let threads = context.threads.worth(count * ELEMENT_WORK);
        let pieces = (0..size).step_by(share).zip(stretches);
        context.share(threads, size.div_ceil(share), pieces, |(first, stretch), _| {
            let rows = share.min(size - first);
            let place = Layout { offset: 0, ..target_layout.narrowed(0, 0, rows) };
            copy_elements(source, &source_layout.narrowed(0, first, rows), stretch, &place);
            Ok(())
        })
    })
}

/// A dense copy in memory from the pool.
pub(super) fn duplicate(context: &mut Context, view: &View) -> Result<View> {
    let mut dense = context.pool.allocate(view.dtype, view.shape())?;
    copy(context, view, &mut dense)?;
    Ok(dense)
}

/// A view whose last axis has stride 1, copied if it had another. It is to be released.
pub(super) fn with_dense_rows(context: &mut Context, view: View) -> Result<View> {
    match (view.shape().last(), view.layout.strides.last()) {
        (Some(2..), Some(&stride)) if stride != 1 => duplicate(context, &view),
        _ => Ok(view),
    }
}

/// A view as a tensor, with no copy if it is all of its memory in order.
pub(crate) fn tensor_of(context: &mut Context, view: &View) -> Result<Tensor> {
    let is_whole = view.layout.is_dense() && view.layout.count() == view.memory.len();
    let memory = match is_whole {
        true => view.memory.clone(),
        false => {
            let copy = duplicate(context, view)?;
            context.pool.disown(&copy);
            copy.memory
        }
    };
    Ok(Storage::tensor(memory, view.dtype, view.shape()))
}
