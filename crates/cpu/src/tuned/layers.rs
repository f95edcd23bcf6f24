//! `MatMul` and convolution, expressed as tables for the product.

use rayon::prelude::*;
use unspool_ir::{Result, Stored, Tensor, Window};

use super::product::{PARALLEL_WORK, Panels, Rows};
use crate::plain::windows::padded;
use crate::{Layout, live_rows};

/// One set of panels for each matrix of a stack.
pub(super) fn pack_matrices(b: &Tensor, transposed: bool) -> Vec<Panels> {
    let (matrices, rank) = (
        Layout::dense(b.shape()).matrices(transposed),
        b.shape().len(),
    );
    let matrix = matrices.permuted(rank - 2..rank);
    f32::view(b)
        .chunks(matrix.count())
        .map(|values| Panels::new(values, &matrix))
        .collect()
}

pub(super) fn matmul(
    inputs: &[&Tensor],
    transpose_a: bool,
    weights: &[Panels],
    shape: &[usize],
) -> Vec<f32> {
    let (rank, b_shape) = (shape.len(), inputs[1].shape());
    let (height, columns) = (shape[rank - 2], shape[rank - 1]);
    let a = Layout::dense(inputs[0].shape()).matrices(transpose_a);
    let depth = a.shape.len() - 1;
    let offsets = transpose_a.then(|| a.permuted([depth]).positions());
    let starts = a
        .permuted(0..depth)
        .broadcast(&shape[..rank - 1])
        .positions();
    let rows = |rows| Rows {
        values: f32::view(inputs[0]),
        rows,
        offsets: offsets.as_deref(),
    };
    let mut sums = vec![0.0; shape.iter().product()];
    let live = inputs
        .get(2)
        .map(|mask| live_rows(mask, &shape[..rank - 1]))
        .filter(|live| live.len() < starts.len());
    if let ([only], None) = (weights, &live) {
        rows(&starts).multiply_in_parallel(only, &mut sums, columns);
        return sums;
    }

    // The rows that meet one matrix go through it together, and are then put in their places.
    let matrix_of = Layout::dense(&b_shape[..b_shape.len() - 2])
        .broadcast(&shape[..rank - 2])
        .positions();
    let mut members = vec![Vec::new(); weights.len()];
    for row in live.unwrap_or_else(|| (0..starts.len()).collect()) {
        members[matrix_of[row / height]].push(row);
    }
    let product = |(members, panels): (&Vec<usize>, &Panels)| {
        let mut part = vec![0.0; members.len() * columns];
        let starts: Vec<_> = members.iter().map(|&row| starts[row]).collect();
        Rows {
            rows: &starts,
            ..rows(&[])
        }
        .multiply_in_parallel(panels, &mut part, columns);
        part
    };
    let parts: Vec<_> = match weights.len() > 1 && weights[0].work(starts.len()) >= PARALLEL_WORK {
        true => members.par_iter().zip(weights).map(product).collect(),
        false => members.iter().zip(weights).map(product).collect(),
    };
    for (&row, values) in members
        .iter()
        .flatten()
        .zip(parts.iter().flat_map(|part| part.chunks(columns)))
    {
        sums[row * columns..][..columns].copy_from_slice(values);
    }
    sums
}

/// One set of panels for each group.
pub(super) fn pack_filters(weights: &Tensor, groups: usize) -> Vec<Panels> {
    let filters = weights.shape()[0];
    let stacked = weights.reshape([groups, filters / groups, weights.len() / filters]);
    pack_matrices(&stacked.expect("the groups divide the filters"), true)
}

pub(super) fn conv(
    window: &Window,
    inputs: &[&Tensor],
    groups: &[Panels],
    shape: &[usize],
) -> Result<Vec<f32>> {
    let x = padded(inputs[0], window, 0.0_f32)?;
    let (rank, filters, channels) = (shape.len(), shape[1], inputs[1].shape()[1]);
    let windows = Layout::dense(x.shape()).windows(window, &shape[2..], &inputs[1].shape()[2..]);
    let rows = windows.permuted([0].into_iter().chain(2..rank)).positions();
    let offsets = windows
        .narrowed(1, 0, channels)
        .permuted([1].into_iter().chain(rank..2 * rank - 2))
        .positions();

    // The product leaves the filters on the last axis.
    let mut sums = inputs.get(2).map_or_else(
        || vec![0.0; rows.len() * filters],
        |bias| f32::view(bias).repeat(rows.len()),
    );
    for (group, panels) in groups.iter().enumerate() {
        let values = &f32::view(&x)[group * channels * windows.strides[1] as usize..];
        let left = Rows {
            values,
            rows: &rows,
            offsets: Some(&offsets),
        };
        left.multiply_in_parallel(panels, &mut sums[group * panels.columns..], filters);
    }
    Ok(transposed(sums, rows.len() / shape[0], filters))
}

/// Transposes each `[height, width]` matrix of a stack, a few rows at a time so that they stay in the cache.
fn transposed(values: Vec<f32>, height: usize, width: usize) -> Vec<f32> {
    const STRIP: usize = 16;
    if height == 1 || width == 1 {
        return values;
    }
    let mut result = vec![0.0; values.len()];
    for (matrix, target) in values
        .chunks(height * width)
        .zip(result.chunks_mut(height * width))
    {
        for (index, strip) in matrix.chunks(STRIP * width).enumerate() {
            for (column, line) in target.chunks_exact_mut(height).enumerate() {
                line[index * STRIP..]
                    .iter_mut()
                    .zip(strip.chunks_exact(width))
                    .for_each(|(to, row)| *to = row[column]);
            }
        }
    }
    result
}
