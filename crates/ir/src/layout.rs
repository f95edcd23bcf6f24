//! Strided views of a flat buffer.

use smallvec::{SmallVec, smallvec};

use crate::{
    Dim, Error, Op, Result, Shape, Stored, Tensor, Window, coalesce, error, for_each_run,
    slice_bounds, with_stored,
};

/// The distance between neighbours on each axis, in elements.
pub type Strides = SmallVec<[isize; 4]>;

/// Where each element of a tensor lies in a flat buffer.
#[derive(Debug, Default, PartialEq)]
pub struct Layout {
    /// The size of each axis.
    pub shape: Shape,
    /// 0 on a broadcast axis, negative on a reversed one.
    pub strides: Strides,
    /// The position of the first element.
    pub offset: usize,
}

impl Clone for Layout {
    /// A plain copy, where the derived one would clone each size.
    #[inline]
    fn clone(&self) -> Self {
        Self {
            shape: Shape::from_slice(&self.shape),
            strides: Strides::from_slice(&self.strides),
            offset: self.offset,
        }
    }
}

/// The error for an index that is out of range.
pub fn index_error(index: i64, size: usize) -> Error {
    error!(
        Invalid,
        "index {index} is out of range for a size of {size}"
    )
}

/// Checks an index, and counts a negative one from the end.
#[inline]
pub fn resolve_index(index: i64, size: usize) -> Result<usize> {
    let resolved = usize::try_from(if index < 0 {
        index + size as i64
    } else {
        index
    });
    resolved
        .ok()
        .filter(|&resolved| resolved < size)
        .ok_or_else(|| index_error(index, size))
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

    /// Neighbouring parts of these sizes along an axis.
    pub fn parts(&self, axis: usize, sizes: &[usize]) -> Vec<Self> {
        let mut end = 0;
        let part = |&size: &usize| {
            end += size;
            self.narrowed(axis, end - size, size)
        };
        sizes.iter().map(part).collect()
    }

    /// One index of an axis, which is removed.
    pub fn at(&self, axis: usize, index: usize) -> Self {
        let mut view = self.narrowed(axis, index, 1);
        view.shape.remove(axis);
        view.strides.remove(axis);
        view
    }

    /// The position of the first element that has these indices on the first two axes.
    #[inline]
    pub fn row_start(&self, [outer, inner]: [usize; 2]) -> usize {
        let shift = outer as isize * self.strides[0] + inner as isize * self.strides[1];
        self.offset.wrapping_add_signed(shift)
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

    /// The inverse of [`permuted`](Self::permuted) by an order of all the axes.
    pub fn unpermuted(&self, order: &[usize]) -> Self {
        let mut view = self.clone();
        for (place, &axis) in order.iter().enumerate() {
            view.shape[axis] = self.shape[place];
            view.strides[axis] = self.strides[place];
        }
        view
    }

    /// Whether an element is seen at more than one index.
    pub fn repeats(&self) -> bool {
        self.shape
            .iter()
            .zip(&self.strides)
            .any(|(&size, &stride)| size > 1 && stride == 0)
    }

    /// The axes from the outermost in memory to the innermost. Those on which nothing moves keep
    /// their places.
    pub fn memory_order(&self) -> Shape {
        let moves = |&axis: &usize| self.shape[axis] > 1 && self.strides[axis] != 0;
        let mut moving: Shape = (0..self.shape.len()).filter(moves).collect();
        moving.sort_by_key(|&axis| std::cmp::Reverse(self.strides[axis].unsigned_abs()));
        let mut sorted = moving.into_iter();
        let place = |axis| {
            if moves(&axis) {
                sorted.next().unwrap_or(axis)
            } else {
                axis
            }
        };
        (0..self.shape.len()).map(place).collect()
    }

    /// The same elements in another shape, if strides can say that.
    pub fn reshaped(&self, shape: &[usize]) -> Option<Self> {
        let mut view = Self {
            offset: self.offset,
            ..Self::dense(shape)
        };
        if self.is_dense() {
            return Some(view);
        }
        // Each new axis must be a factor of one stretch that a single stride crosses.
        let mut stretches = self.clone();
        coalesce(std::slice::from_mut(&mut stretches));
        let (mut left, mut stride) = (1, 0);
        for axis in (0..shape.len()).rev().filter(|&axis| shape[axis] != 1) {
            if left == 1 {
                left = stretches.shape.pop()?;
                stride = stretches.strides.pop()?;
            }
            if !left.is_multiple_of(shape[axis]) {
                return None;
            }
            view.strides[axis] = stride;
            left /= shape[axis];
            stride *= shape[axis] as isize;
        }
        Some(view)
    }

    /// The position of every element from number `first` on, in row-major order.
    pub fn positions_from(&self, first: usize) -> impl Iterator<Item = usize> {
        let mut index: Shape = smallvec![0; self.shape.len()];
        let mut position = self.offset;
        let mut rest = first;
        for axis in (0..index.len()).rev() {
            if rest == 0 {
                break;
            }
            let size = self.shape[axis].max(1);
            index[axis] = rest % size;
            rest /= size;
            position = position.wrapping_add_signed(index[axis] as isize * self.strides[axis]);
        }
        (first..self.count()).map(move |_| {
            let present = position;
            for ((index, &size), &stride) in
                index.iter_mut().zip(&self.shape).zip(&self.strides).rev()
            {
                *index += 1;
                if *index < size {
                    position = position.wrapping_add_signed(stride);
                    break;
                }
                *index = 0;
                position = position.wrapping_add_signed((1 - size as isize) * stride);
            }
            present
        })
    }

    /// Sets the elements that this view selects in `target`.
    pub fn fill<T: Copy>(&self, target: &mut [T], value: T) {
        for_each_run([self], |run| match run.strides {
            [1] => target[run.starts[0]..][..run.len].fill(value),
            _ => run
                .positions(0)
                .for_each(|position| target[position] = value),
        });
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
            Op::Reshape => self.reshaped(shape)?,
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

    /// The elements of a slice that this view selects.
    pub fn collect<T: Copy>(&self, source: &[T]) -> Vec<T> {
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

#[cfg(test)]
mod tests {
    use super::*;

    fn views() -> [Layout; 5] {
        let dense = Layout::dense(&[4, 3, 4]);
        [
            dense.permuted([2, 0, 1]),
            dense.stepped(0, 3, 4, -1),
            Layout::dense(&[4, 3, 9]).narrowed(2, 1, 4),
            Layout::dense(&[3, 1]).broadcast(&[4, 3, 4]),
            dense,
        ]
    }

    #[test]
    fn a_reshape_keeps_the_elements_in_order_or_declines() {
        let shapes: [&[usize]; 4] = [&[48], &[12, 4], &[2, 2, 1, 12], &[4, 3, 2, 2]];
        let mut accepted = 0;
        for view in views() {
            for reshaped in shapes.iter().filter_map(|shape| view.reshaped(shape)) {
                assert_eq!(
                    reshaped.positions(),
                    view.positions(),
                    "{view:?} as {reshaped:?}"
                );
                accepted += 1;
            }
        }
        assert_eq!(accepted, 2 + 2 + 2 + 1 + 4);
    }

    #[test]
    fn positions_can_start_anywhere() {
        for view in views() {
            for first in [0, 1, 4, 13, 47, 48] {
                assert_eq!(
                    Vec::from_iter(view.positions_from(first)),
                    view.positions()[first..]
                );
            }
        }
    }
}
