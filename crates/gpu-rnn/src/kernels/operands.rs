//! The operands of one dispatch: cutting them to fit a binding, binding them, and describing them
//! to `walk` in `macros.wgsl`.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;
use unspool_ir::{Layout, Result, Shape, coalesce, error};
use unspool_runtime::Scalar;

use crate::device::bindings::{Binding, Bindings};
use crate::device::cost::Cost;
use crate::device::elements::element_bytes;
use crate::device::gpu::Gpu;
use crate::device::pool::{Allocation, View};

/// Workgroups in each dimension of a dispatch.
pub const MAX_GROUPS: usize = 65_535;
/// Threads in one dispatch.
pub const MAX_THREADS: usize = 1 << 26;
/// The trips of all a thread's loops in one dispatch: below one driver's cap.
pub const MAX_TRIPS: usize = 60_000;

/// The threads of one dispatch, if each has this cost.
pub fn max_threads(gpu: &Gpu, each: Cost) -> usize {
    MAX_THREADS.min(gpu.budget().most_side_by_side(each))
}

/// `range` in stretches of at most `most`.
pub fn stretches(range: Range<usize>, most: usize) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    range
        .step_by(most)
        .map(move |start| start..end.min(start + most))
}

/// The same from 0 to `count`, but there is one even if it is empty.
pub fn some_stretches(
    count: usize,
    most: usize,
) -> impl ExactSizeIterator<Item = Range<usize>> + DoubleEndedIterator + Clone {
    let starts = (0..count.max(1)).step_by(most);
    starts.map(move |start| start..count.min(start + most))
}

/// Equally shaped operands, with an element for each thread.
pub type Operands = SmallVec<[Operand; 12]>;
/// A stride for each operand.
pub type OperandStrides = SmallVec<[isize; 20]>;

/// Where each thread starts in one tensor.
#[derive(Clone)]
pub struct Operand {
    /// `None` for an operand that only numbers the threads.
    memory: Option<Arc<Allocation>>,
    pub element_bytes: u64,
    pub layout: Layout,
    /// How many elements a thread may go back from its start, and on from it.
    reach_back: usize,
    reach_on: usize,
}

impl Operand {
    /// Any elements of a view's memory.
    pub fn new(view: &View, layout: Layout) -> Self {
        Self {
            memory: Some(view.memory.clone()),
            element_bytes: element_bytes(view.dtype),
            layout,
            reach_back: 0,
            reach_on: 0,
        }
    }

    pub fn whole(view: &View) -> Self {
        Self::new(view, view.layout.clone())
    }

    /// Row-major positions, which say where each piece starts.
    pub fn numbering(shape: &[usize]) -> Self {
        Self {
            memory: None,
            element_bytes: 0,
            layout: Layout::dense(shape),
            reach_back: 0,
            reach_on: 0,
        }
    }

    /// Gives the axes from `first` on to each thread, and also returns them.
    pub fn with_inner(mut self, first: usize) -> (Self, Layout) {
        let inner = self.layout.permuted(first..self.layout.shape.len());
        let (low, high) = inner.extent();
        self.reach_back = inner.offset - low;
        self.reach_on = high - 1 - inner.offset;
        self.layout = self.layout.permuted(0..first);
        (self, inner)
    }

    /// The first byte in use, and how many follow it.
    fn span(&self) -> (u64, u64) {
        let (low, high) = self.layout.extent();
        let first = low.saturating_sub(self.reach_back);
        let count = high - low + self.reach_back + self.reach_on;
        (
            first as u64 * self.element_bytes,
            count as u64 * self.element_bytes,
        )
    }

    /// Whether one binding can hold it.
    pub fn fits(&self, gpu: &Gpu) -> bool {
        self.span().1 <= gpu.max_span()
    }

    /// Binds an operand that fits, and makes its positions count from the start of the binding.
    pub fn bind(&mut self, gpu: &Gpu) -> Option<Binding> {
        let (start, bytes) = self.span();
        let binding = Binding::window(gpu, self.memory.as_ref()?, start, bytes);
        self.layout.offset -= (binding.offset / self.element_bytes) as usize;
        Some(binding)
    }
}

/// [Binds](Operand::bind) each operand that has memory.
pub fn bind(gpu: &Gpu, operands: &mut [Operand]) -> Bindings {
    operands
        .iter_mut()
        .filter_map(|operand| operand.bind(gpu))
        .collect()
}

/// How operands may be cut.
#[derive(Clone, Copy, PartialEq)]
pub enum Cut {
    /// Wherever that narrows them most.
    Anywhere,
    /// So that each piece is the next stretch of the row-major order.
    InOrder,
}

/// Halves operands until each piece fits a binding and has few enough threads. None is empty.
pub struct Pieces {
    /// The next is last.
    pending: SmallVec<[Operands; 1]>,
    max_span: u64,
    max_threads: usize,
    cut: Cut,
}

impl Pieces {
    pub fn new(gpu: &Gpu, operands: Operands, max_threads: usize, cut: Cut) -> Self {
        Self {
            pending: [operands].into(),
            max_span: gpu.max_span(),
            max_threads: max_threads.max(1),
            cut,
        }
    }

    /// The axis on which to halve operands, or `None` if they are small enough.
    fn axis_to_halve(&self, operands: &[Operand]) -> Result<Option<usize>> {
        let threads = &operands[0].layout;
        let too_wide = operands
            .iter()
            .find(|operand| operand.span().1 > self.max_span);
        if too_wide.is_none() && threads.count() <= self.max_threads {
            return Ok(None);
        }
        let mut axes = (0..threads.shape.len()).filter(|&axis| threads.shape[axis] > 1);
        let axis = match too_wide {
            Some(Operand { layout, .. }) if self.cut == Cut::Anywhere => axes
                .max_by_key(|&axis| layout.strides[axis].unsigned_abs() * (layout.shape[axis] - 1)),
            _ => axes.next(),
        };
        let limit = self.max_span;
        let refusal = || {
            error!(
                Limit,
                "one row exceeds this GPU's limit of {limit} bytes for a binding"
            )
        };
        axis.map(Some).ok_or_else(refusal)
    }
}

impl Iterator for Pieces {
    type Item = Result<Operands>;

    fn next(&mut self) -> Option<Result<Operands>> {
        loop {
            let operands = self.pending.pop()?;
            if operands[0].layout.shape.contains(&0) {
                continue;
            }
            let axis = match self.axis_to_halve(&operands) {
                Ok(Some(axis)) => axis,
                Ok(None) => return Some(Ok(operands)),
                Err(error) => return Some(Err(error)),
            };
            let size = operands[0].layout.shape[axis];
            for half in [size / 2..size, 0..size / 2] {
                let narrowed = |operand: &Operand| Operand {
                    layout: operand.layout.narrowed(axis, half.start, half.len()),
                    ..operand.clone()
                };
                self.pending.push(operands.iter().map(narrowed).collect());
            }
        }
    }
}

/// Each position of `inner` relative to its first, as a kernel's table.
pub fn offsets(inner: &Layout) -> impl Iterator<Item = u32> {
    inner
        .positions_from(0)
        .map(|position| position.wrapping_sub(inner.offset) as u32)
}

/// Enough workgroups of `threads` for `count` threads, for `linear_group` to number.
pub fn grid(count: usize, threads: usize) -> [usize; 3] {
    let groups = count.div_ceil(threads);
    let rows = groups.div_ceil(MAX_GROUPS);
    [groups.div_ceil(rows), rows, 1]
}

/// `layout` with an axis split into `groups` and the members of each.
pub fn by_group(layout: &Layout, axis: usize, groups: usize) -> Layout {
    let members = layout.shape[axis] / groups;
    let group_stride = layout.strides[axis] * members as isize;
    layout
        .narrowed(axis, 0, members)
        .with_axis(axis, groups, group_stride)
}

/// The order of axes that moves one of them to the end.
pub fn axis_last(rank: usize, axis: usize) -> Shape {
    (0..rank)
        .filter(|&other| other != axis)
        .chain([axis])
        .collect()
}

/// The operands' layouts, with as few axes as they all allow.
pub fn coalesced(operands: &[Operand]) -> SmallVec<[Layout; 12]> {
    let mut layouts: SmallVec<[Layout; 12]> = operands
        .iter()
        .map(|operand| operand.layout.clone())
        .collect();
    coalesce(&mut layouts);
    layouts
}

/// What follows a kernel's parameters is read in rows that start at multiples of four words.
pub fn start_row(words: &mut Vec<u32>) {
    words.resize(words.len().next_multiple_of(4), 0);
}

/// Appends the scalars of an expression.
pub fn write_scalars(words: &mut Vec<u32>, scalars: &[Scalar]) {
    for &scalar in scalars {
        start_row(words);
        match scalar {
            Scalar::Integer(number) => words.extend([number as u32, (number >> 32) as u32]),
            Scalar::Float(number) => words.push((number as f32).to_bits()),
        }
    }
}

/// An axis that each thread walks by itself.
pub struct ThreadAxis {
    pub size: usize,
    pub strides: OperandStrides,
}

/// Appends what `walk` reads: a row with the rank and each operand's start, and then a row for each
/// axis, innermost first, with its size and each operand's stride.
pub fn write_layouts(words: &mut Vec<u32>, operands: &[Operand], thread_axis: Option<&ThreadAxis>) {
    fn write_row(words: &mut Vec<u32>, first: usize, rest: impl Iterator<Item = isize>) {
        start_row(words);
        words.push(first as u32);
        words.extend(rest.map(|word| word as u32));
    }
    let layouts = coalesced(operands);
    let shape = &layouts[0].shape;
    let rank = shape.len() + usize::from(thread_axis.is_some());
    write_row(
        words,
        rank,
        layouts.iter().map(|layout| layout.offset as isize),
    );
    if let Some(axis) = thread_axis {
        write_row(words, axis.size, axis.strides.iter().copied());
    }
    for (axis, &size) in shape.iter().enumerate().rev() {
        write_row(
            words,
            size,
            layouts.iter().map(|layout| layout.strides[axis]),
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn floats(layout: Layout) -> Operand {
        Operand {
            element_bytes: 4,
            layout,
            ..Operand::numbering(&[])
        }
    }

    fn pieces(
        operand: Operand,
        max_span: u64,
        max_threads: usize,
        cut: Cut,
    ) -> Result<Vec<Operands>> {
        let operands = [Operand::numbering(&operand.layout.shape), operand]
            .into_iter()
            .collect();
        Pieces {
            pending: [operands].into(),
            max_span,
            max_threads,
            cut,
        }
        .collect()
    }

    #[test]
    fn pieces_fit_and_cover_every_thread_once() {
        let transposed = Layout::dense(&[7, 9]).permuted([1, 0]);
        for cut in [Cut::InOrder, Cut::Anywhere] {
            let mut threads = Vec::new();
            for piece in pieces(floats(transposed.clone()), 100, 10, cut).unwrap() {
                assert!(piece[1].span().1 <= 100 && piece[1].layout.count() <= 10);
                threads.extend(
                    piece[0]
                        .layout
                        .positions()
                        .into_iter()
                        .zip(piece[1].layout.positions()),
                );
            }
            if cut == Cut::Anywhere {
                threads.sort();
            }
            assert_eq!(
                threads,
                Vec::from_iter(transposed.positions().into_iter().enumerate())
            );
        }
    }

    #[test]
    fn what_one_thread_reads_is_never_cut() {
        let rows = floats(Layout::dense(&[3, 30])).with_inner(1).0;
        assert_eq!(
            pieces(rows.clone(), 120, 10, Cut::Anywhere).unwrap().len(),
            3
        );
        assert!(pieces(rows, 119, 10, Cut::Anywhere).is_err());
    }

    #[test]
    fn nothing_is_dispatched_for_an_empty_shape() {
        let empty = floats(Layout::dense(&[3, 0]));
        assert!(pieces(empty, 100, 10, Cut::Anywhere).unwrap().is_empty());
    }
}
