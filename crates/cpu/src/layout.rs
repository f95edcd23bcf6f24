//! Strided views of a flat buffer, and walking several of them together. The GPU runtime shares them.

use smallvec::{SmallVec, smallvec};
use unspool_ir::{Dim, Op, Shape, Stored, Tensor, Window, slice_bounds, with_stored};

/// The distance between neighbours on each axis, in elements.
pub type Strides = SmallVec<[isize; 4]>;

/// Where each element of a tensor lies in a flat buffer.
#[derive(Clone, Debug, PartialEq)]
pub struct Layout {
    /// The size of each axis.
    pub shape: Shape,
    /// 0 on a broadcast axis, negative on a reversed one.
    pub strides: Strides,
    /// The position of the first element.
    pub offset: usize,
}

impl Layout {
    /// Row-major, from position 0.
    pub fn dense(shape: &[usize]) -> Self {
        let mut strides: Strides = smallvec![1; shape.len()];
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] = strides[axis] * shape[axis].max(1) as isize;
        }
        Self {
            shape: Shape::from_slice(shape),
            strides,
            offset: 0,
        }
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether the elements follow each other in row-major order.
    pub fn is_dense(&self) -> bool {
        let dense = Self::dense(&self.shape).strides;
        self.count() == 0
            || (0..dense.len())
                .all(|axis| self.shape[axis] == 1 || self.strides[axis] == dense[axis])
    }

    /// The lowest position in use, and one past the highest.
    pub fn extent(&self) -> (usize, usize) {
        let reaches = self
            .shape
            .iter()
            .zip(&self.strides)
            .map(|(&size, &stride)| size.saturating_sub(1) as isize * stride);
        let (back, forward) = reaches.fold((0, 0), |(back, forward), reach| {
            (back + reach.min(0), forward + reach.max(0))
        });
        (
            self.offset.saturating_add_signed(back),
            self.offset + forward as usize + 1,
        )
    }

    /// `count` elements of an axis, from `first` in steps of `step`.
    pub fn stepped(&self, axis: usize, first: usize, count: usize, step: isize) -> Self {
        let mut view = self.clone();
        view.shape[axis] = count;
        if count > 0 {
            view.offset = view
                .offset
                .saturating_add_signed(first as isize * self.strides[axis]);
        }
        if count > 1 {
            view.strides[axis] *= step;
        }
        view
    }

    /// `count` neighbours on an axis, from `first`.
    pub fn narrowed(&self, axis: usize, first: usize, count: usize) -> Self {
        self.stepped(axis, first, count, 1)
    }

    /// One index of an axis, which is removed.
    pub fn at(&self, axis: usize, index: usize) -> Self {
        let mut view = self.narrowed(axis, index, 1);
        view.shape.remove(axis);
        view.strides.remove(axis);
        view
    }

    /// With a new axis.
    pub fn with_axis(&self, axis: usize, size: usize, stride: isize) -> Self {
        let mut view = self.clone();
        view.shape.insert(axis, size);
        view.strides.insert(axis, stride);
        view
    }

    /// Axis `i` of the result is the `i`-th of `order`. Axes that are left out stay at index 0.
    pub fn permuted(&self, order: impl IntoIterator<Item = usize>) -> Self {
        let (shape, strides) = order
            .into_iter()
            .map(|axis| (self.shape[axis], self.strides[axis]))
            .unzip();
        Self {
            shape,
            strides,
            offset: self.offset,
        }
    }

    /// Repeated to a shape that this one broadcasts to.
    pub fn broadcast(&self, shape: &[usize]) -> Self {
        let mut strides: Strides = smallvec![0; shape.len() - self.shape.len()];
        strides.extend(
            self.shape
                .iter()
                .zip(&self.strides)
                .map(|(&size, &stride)| if size == 1 { 0 } else { stride }),
        );
        Self {
            shape: Shape::from_slice(shape),
            strides,
            offset: self.offset,
        }
    }

    /// A matrix, or a stack of them, with its last two axes swapped if `transposed`.
    pub fn matrices(&self, transposed: bool) -> Self {
        let rank = self.shape.len();
        let last = if transposed {
            [rank - 1, rank - 2]
        } else {
            [rank - 2, rank - 1]
        };
        self.permuted((0..rank - 2).chain(last))
    }

    /// Every window over a padded `[batch, channels, ...]`, as `[batch, channels, positions..., kernel...]`.
    pub fn windows(&self, window: &Window, positions: &[usize], kernel: &[usize]) -> Self {
        let mut view = self.clone();
        for (axis, (&count, &taps)) in positions.iter().zip(kernel).enumerate() {
            let tap_stride = if taps > 1 {
                self.strides[axis + 2] * window.dilations[axis] as isize
            } else {
                0
            };
            view = view.stepped(axis + 2, 0, count, window.strides[axis] as isize);
            view = view.with_axis(view.shape.len(), taps, tap_stride);
        }
        view
    }

    /// The result of an operator that only changes the view, given its checked `shape` and scalar operands.
    pub fn view(&self, op: &Op, shape: &[usize], scalar: impl Fn(usize) -> i64) -> Option<Self> {
        Some(match op {
            Op::AssumeRank(_) => self.clone(),
            Op::Squeeze(axis) => self.at(*axis, 0),
            Op::Unsqueeze(axis) => self.with_axis(*axis, 1, 0),
            Op::Transpose(order) => self.permuted(order.iter().copied()),
            Op::Expand => self.broadcast(shape),
            Op::Slice(axis) => {
                let (start, end, step) = (Dim::Fixed(scalar(1)), Dim::Fixed(scalar(2)), scalar(3));
                let first = slice_bounds(&self.shape[*axis].into(), &start, &end, step).0;
                self.stepped(
                    *axis,
                    first.size().unwrap_or(0),
                    shape[*axis],
                    step as isize,
                )
            }
            Op::Reshape if self.is_dense() => Self {
                offset: self.offset,
                ..Self::dense(shape)
            },
            _ => return None,
        })
    }

    /// The position of every element, in row-major order.
    pub fn positions(&self) -> Vec<usize> {
        let mut positions = Vec::with_capacity(self.count());
        for_each_run([self], |run| positions.extend(run.positions(0)));
        positions
    }

    /// The elements of `source` that this view selects.
    pub fn read(&self, source: &Tensor) -> Tensor {
        if self.is_dense() && self.count() == source.len() {
            return source.reshape(&self.shape).expect("the counts are equal");
        }
        with_stored!(source.dtype(), T => T::tensor(source.dtype(), &self.shape, self.collect(T::view(source))))
    }

    pub(crate) fn collect<T: Copy>(&self, source: &[T]) -> Vec<T> {
        let mut values = Vec::with_capacity(self.count());
        for_each_run([self], |run| match run.strides {
            [1] => values.extend_from_slice(&source[run.starts[0]..][..run.len]),
            _ => values.extend(run.positions(0).map(|position| source[position])),
        });
        values
    }

    /// Copies the elements that this view selects in `source` to those that `to` selects in `target`.
    pub fn copy<T: Copy>(&self, source: &[T], to: &Self, target: &mut [T]) {
        for_each_run([self, to], |run| match run.strides {
            [1, 1] => target[run.starts[1]..][..run.len]
                .copy_from_slice(&source[run.starts[0]..][..run.len]),
            _ => run
                .positions(0)
                .zip(run.positions(1))
                .for_each(|(from, to)| target[to] = source[from]),
        });
    }
}

/// Merges the axes that every one of these equally shaped views crosses in one stride, and drops those of size 1.
pub fn coalesce(views: &mut [Layout]) {
    let mut kept = 0;
    for axis in 0..views[0].shape.len() {
        let size = views[0].shape[axis];
        if size == 1 {
            continue;
        }
        let merges = kept > 0
            && views
                .iter()
                .all(|view| view.strides[kept - 1] == view.strides[axis] * size as isize);
        kept += usize::from(!merges);
        for view in views.iter_mut() {
            view.shape[kept - 1] = if merges {
                view.shape[kept - 1] * size
            } else {
                size
            };
            view.strides[kept - 1] = view.strides[axis];
        }
    }
    for view in views {
        view.shape.truncate(kept);
        view.strides.truncate(kept);
    }
}

/// A stretch along the innermost axis of `N` views.
pub(crate) struct Run<const N: usize> {
    pub starts: [usize; N],
    pub strides: [isize; N],
    pub len: usize,
}

impl<const N: usize> Run<N> {
    pub fn positions(&self, view: usize) -> impl Iterator<Item = usize> + use<N> {
        let (start, stride) = (self.starts[view], self.strides[view]);
        (0..self.len).map(move |index| start.wrapping_add_signed(index as isize * stride))
    }
}

/// Walks equally shaped views in row-major order.
pub(crate) fn for_each_run<const N: usize>(views: [&Layout; N], mut visit: impl FnMut(&Run<N>)) {
    if views[0].count() == 0 {
        return;
    }
    let mut views = views.map(Layout::clone);
    coalesce(&mut views);
    let len = views[0].shape.pop().unwrap_or(1);
    let strides = views.each_mut().map(|view| view.strides.pop().unwrap_or(1));
    let mut run = Run {
        starts: views.each_ref().map(|view| view.offset),
        strides,
        len,
    };
    let outer = &views[0].shape;
    let mut index: Shape = smallvec![0; outer.len()];
    'runs: loop {
        visit(&run);
        for axis in (0..outer.len()).rev() {
            let wraps = index[axis] + 1 == outer[axis];
            let steps = if wraps { -(index[axis] as isize) } else { 1 };
            index[axis] = index[axis].wrapping_add_signed(steps);
            for (start, view) in run.starts.iter_mut().zip(&views) {
                *start = start.wrapping_add_signed(steps * view.strides[axis]);
            }
            if !wraps {
                continue 'runs;
            }
        }
        return;
    }
}
