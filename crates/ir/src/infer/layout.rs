//! Type rules of the operators that move elements without computing new ones.

use super::elementwise::broadcast_dim;
use super::{expect_dtype, natural, resized, scalar, size, unify};
use crate::limits::MAX_SIZE;
use crate::{DType, Dim, Result, TensorType, bail, ensure, error};

fn split_sizes<'a>(inputs: &[&'a TensorType]) -> Result<(&'a TensorType, TensorType)> {
    let Some((x, sizes)) = inputs.split_first() else {
        bail!(Invalid, "expected a tensor and sizes")
    };
    let shape = sizes
        .iter()
        .map(|size| natural(size))
        .collect::<Result<_>>()?;
    Ok((
        x,
        TensorType {
            dtype: x.dtype,
            shape,
            value: Dim::Unknown,
        },
    ))
}

pub(super) fn reshape(inputs: &[&TensorType]) -> Result<TensorType> {
    let (x, result) = split_sizes(inputs)?;
    ensure!(
        !Dim::product(&x.shape).differs(&Dim::product(&result.shape)),
        Invalid,
        "cannot reshape {x} to {result}"
    );
    Ok(result)
}

pub(super) fn expand(inputs: &[&TensorType]) -> Result<TensorType> {
    let (x, result) = split_sizes(inputs)?;
    let mut pairs = x.shape.iter().rev().zip(result.shape.iter().rev());
    let fits = x.rank() <= result.rank() && pairs.all(|(from, to)| from.is(1) || !from.differs(to));
    ensure!(fits, Invalid, "cannot broadcast {x} to {result}");
    Ok(result)
}

pub(super) fn squeeze(axis: usize, [x]: [&TensorType; 1]) -> Result<TensorType> {
    ensure!(
        !size(x, axis)?.differs(&Dim::Fixed(1)),
        Invalid,
        "cannot remove axis {axis} of {x}: its size is not 1"
    );
    let mut result = TensorType::new(x.dtype, x.shape.clone());
    result.shape.remove(axis);
    Ok(result)
}

pub(super) fn unsqueeze(axis: usize, [x]: [&TensorType; 1]) -> Result<TensorType> {
    ensure!(
        axis <= x.rank(),
        Invalid,
        "cannot insert axis {axis} into {x}"
    );
    let mut result = TensorType::new(x.dtype, x.shape.clone());
    result.shape.insert(axis, Dim::Fixed(1));
    Ok(result)
}

pub(super) fn transpose(order: &[usize], [x]: [&TensorType; 1]) -> Result<TensorType> {
    let is_permutation = order.len() == x.rank() && (0..x.rank()).all(|axis| order.contains(&axis));
    ensure!(
        is_permutation,
        Invalid,
        "{order:?} is not an order of the axes of {x}"
    );
    Ok(TensorType::new(
        x.dtype,
        order.iter().map(|&axis| x.shape[axis].clone()),
    ))
}

/// The first index and the length of a slice of an axis of `size`. The step must not be 0.
pub fn slice_bounds(size: &Dim, start: &Dim, end: &Dim, step: i64) -> (Dim, Dim) {
    const FAR: i64 = MAX_SIZE as i64;
    let (zero, one) = (Dim::Fixed(0), Dim::Fixed(1));
    let clamp = |index: &Dim, low: &Dim, high: &Dim| match index.fixed() {
        Some(FAR..) => high.clone(),
        Some(index) if index < -FAR => low.least(high),
        Some(..0) => (index + size).greatest(low).least(high),
        _ if index.is_natural() => index.least(high),
        _ => Dim::Unknown,
    };
    let last = size - &one;
    let (first, distance) = if step > 0 {
        let first = clamp(start, &zero, size);
        (first.clone(), &clamp(end, &zero, size) - &first)
    } else {
        let first = if start.is(-1) {
            last.clone()
        } else {
            clamp(start, &zero, &last)
        };
        (first.clone(), &first - &clamp(end, &Dim::Fixed(-1), &last))
    };
    let stride = step.saturating_abs().min(FAR);
    (
        first,
        (&distance.greatest(&zero) + &Dim::Fixed(stride - 1)).floor_div(stride),
    )
}

pub(super) fn slice(axis: usize, [x, start, end, step]: [&TensorType; 4]) -> Result<TensorType> {
    let (size, start, end) = (size(x, axis)?, scalar(start)?, scalar(end)?);
    let length = match scalar(step)?.fixed() {
        Some(0) => bail!(Invalid, "a slice's step cannot be 0"),
        Some(step) => slice_bounds(size, start, end, step).1,
        None => Dim::Unknown,
    };
    Ok(resized(x, x.dtype, axis, length))
}

pub(super) fn concat(axis: usize, parts: &[&TensorType]) -> Result<TensorType> {
    let Some((first, rest)) = parts.split_first() else {
        bail!(Invalid, "expected at least one tensor")
    };
    let mut result = resized(first, first.dtype, axis, size(first, axis)?.clone());
    for part in rest {
        let mismatch = || error!(Invalid, "cannot join {first} and {part} along axis {axis}");
        if part.dtype != first.dtype || part.rank() != first.rank() {
            return Err(mismatch());
        }
        for (index, (joined, dim)) in result.shape.iter_mut().zip(&part.shape).enumerate() {
            *joined = if index == axis {
                &*joined + dim
            } else {
                unify(joined, dim).ok_or_else(mismatch)?
            };
        }
    }
    Ok(result)
}

pub(super) fn gather(axis: usize, [x, indices]: [&TensorType; 2]) -> Result<TensorType> {
    size(x, axis)?;
    expect_dtype(indices, DType::I64, "indices")?;
    Ok(TensorType::new(
        x.dtype,
        x.shape[..axis]
            .iter()
            .chain(&indices.shape)
            .chain(&x.shape[axis + 1..])
            .cloned(),
    ))
}

pub(super) fn gather_along(axis: usize, [x, indices]: [&TensorType; 2]) -> Result<TensorType> {
    size(x, axis)?;
    expect_dtype(indices, DType::I64, "indices")?;
    let pairs = x.shape.iter().zip(&indices.shape).enumerate();
    let shape: Option<Vec<_>> = pairs
        .map(|(index, (a, b))| {
            if index == axis {
                Some(b.clone())
            } else {
                broadcast_dim(a, b)
            }
        })
        .collect();
    match shape.filter(|_| x.rank() == indices.rank()) {
        Some(shape) => Ok(TensorType::new(x.dtype, shape)),
        None => bail!(
            Invalid,
            "the indices, {indices}, do not fit {x} on the axes other than {axis}"
        ),
    }
}

pub(super) fn scatter(axis: usize, [x, indices, updates]: [&TensorType; 3]) -> Result<TensorType> {
    size(x, axis)?;
    expect_dtype(indices, DType::I64, "indices")?;
    expect_dtype(updates, x.dtype, "updates")?;
    let fits = |index: usize| {
        let (size, count) = (x.shape[index].fixed(), indices.shape[index].fixed());
        let within = index == axis || size.zip(count).is_none_or(|(size, count)| count <= size);
        within && !indices.shape[index].differs(&updates.shape[index])
    };
    let fit = x.rank() == indices.rank() && x.rank() == updates.rank() && (0..x.rank()).all(fits);
    ensure!(
        fit,
        Invalid,
        "the indices, {indices}, and the updates, {updates}, do not fit {x}"
    );
    Ok(x.clone())
}
