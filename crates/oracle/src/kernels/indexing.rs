//! Joining, gathering and scattering.

use unspool_ir::{
    Layout, Reduction, Result, Shape, Stored, Tensor, for_each_run, resolve_index, with_stored,
};

use super::elementwise::Number;
use super::split_at_axis;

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

/// A tensor of shape `x` held at index 0 of `axis` and spread over `shape`, and the stride that moves along that axis.
fn lane_starts(x: &[usize], axis: usize, shape: &[usize]) -> (Layout, usize) {
    let layout = Layout::dense(x);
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
    let (starts, stride) = lane_starts(x.shape(), axis, shape);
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
    let mut result = x.clone();
    with_stored!(x.dtype(), T => {
        scatter_into(T::view_mut(&mut result), x.shape(), axis, reduction, indices, updates)?;
    });
    Ok(result)
}

/// A scatter in place, on the elements of a tensor of this `shape`.
pub fn scatter_into<T: Number>(
    values: &mut [T],
    shape: &[usize],
    axis: usize,
    reduction: Option<Reduction>,
    indices: &Tensor,
    updates: &Tensor,
) -> Result<()> {
    let (starts, stride) = lane_starts(shape, axis, indices.shape());
    let changes = i64::view(indices).iter().zip(T::view(updates));
    for (start, (&index, &update)) in starts.positions_from(0).zip(changes) {
        let target = &mut values[start + resolve_index(index, shape[axis])? * stride];
        *target = match reduction {
            Some(reduction) => T::combine(reduction, *target, update).wrapped(updates.dtype()),
            None => update,
        };
    }
    Ok(())
}
