//! Joining, gathering and scattering.

use unspool_ir::{Error, Reduction, Result, Shape, Stored, Tensor, error, with_stored};

use super::elementwise::Number;
use super::split_at_axis;
use crate::Layout;
use crate::layout::for_each_run;

/// The error for an index that is out of range.
pub fn index_error(index: i64, size: usize) -> Error {
    error!(
        Invalid,
        "index {index} is out of range for a size of {size}"
    )
}

/// Checks an index, and counts a negative one from the end.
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

/// An index is checked only if some element is moved by it, as on the GPU.
fn resolve_all(indices: &Tensor, size: usize, moved: &[usize]) -> Result<Vec<usize>> {
    let indices = if moved.contains(&0) {
        &[]
    } else {
        i64::view(indices)
    };
    indices
        .iter()
        .map(|&index| resolve_index(index, size))
        .collect()
}

/// Joins tensors that fit each other along an axis.
pub fn concat(axis: usize, parts: &[&Tensor]) -> Tensor {
    let (dtype, mut shape) = (parts[0].dtype(), Shape::from_slice(parts[0].shape()));
    shape[axis] = parts.iter().map(|part| part.shape()[axis]).sum();
    if let Some(&only) = parts.iter().find(|part| part.shape()[axis] == shape[axis]) {
        return only.clone();
    }
    let (outer, size, inner) = split_at_axis(&shape, axis);
    with_stored!(dtype, T => {
        let mut values = Vec::with_capacity(outer * size * inner);
        for block in (0..outer).take_while(|_| inner > 0) {
            for part in parts {
                let len = part.shape()[axis] * inner;
                values.extend_from_slice(&T::view(part)[block * len..][..len]);
            }
        }
        T::tensor(dtype, &shape, values)
    })
}

pub(super) fn gather(axis: usize, x: &Tensor, indices: &Tensor, shape: &[usize]) -> Result<Tensor> {
    let (_, size, inner) = split_at_axis(x.shape(), axis);
    let indices = resolve_all(indices, size, shape)?;
    Ok(with_stored!(x.dtype(), T => {
        let mut values = Vec::with_capacity(shape.iter().product());
        for block in T::view(x).chunks((size * inner).max(1)) {
            match inner {
                1 => values.extend(indices.iter().map(|&index| block[index])),
                _ => indices.iter().for_each(|&index| values.extend_from_slice(&block[index * inner..][..inner])),
            }
        }
        T::tensor(x.dtype(), shape, values)
    }))
}

/// `x` held at index 0 of `axis` and spread over `shape`, and the stride that moves along that axis.
fn lane_starts(x: &Tensor, axis: usize, shape: &[usize]) -> (Layout, usize) {
    let layout = Layout::dense(x.shape());
    (
        layout.narrowed(axis, 0, 1).broadcast(shape),
        layout.strides[axis] as usize,
    )
}

pub(super) fn gather_along(
    axis: usize,
    x: &Tensor,
    indices: &Tensor,
    shape: &[usize],
) -> Result<Tensor> {
    let resolved = resolve_all(indices, x.shape()[axis], shape)?;
    let (starts, stride) = lane_starts(x, axis, shape);
    Ok(with_stored!(x.dtype(), T => {
        let (source, mut values) = (T::view(x), Vec::with_capacity(shape.iter().product()));
        for_each_run([&starts, &Layout::dense(indices.shape()).broadcast(shape)], |run| {
            let positions = run.positions(0).zip(run.positions(1));
            values.extend(positions.map(|(start, index)| source[start + resolved[index] * stride]));
        });
        T::tensor(x.dtype(), shape, values)
    }))
}

pub(super) fn scatter(
    axis: usize,
    reduction: Option<Reduction>,
    x: &Tensor,
    indices: &Tensor,
    updates: &Tensor,
) -> Result<Tensor> {
    let resolved = resolve_all(indices, x.shape()[axis], indices.shape())?;
    let (starts, stride) = lane_starts(x, axis, indices.shape());
    let mut result = x.clone();
    with_stored!(x.dtype(), T => {
        let values = T::view_mut(&mut result);
        for ((start, index), &update) in starts.positions().into_iter().zip(resolved).zip(T::view(updates)) {
            let target = &mut values[start + index * stride];
            *target = reduction.map_or(update, |reduction| T::combine(reduction, *target, update).wrapped(x.dtype()));
        }
    });
    Ok(result)
}
