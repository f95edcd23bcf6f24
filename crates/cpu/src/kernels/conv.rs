//! Convolution through the product: each window is a row, and each filter a column.

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};
use unspool_ir::{Layout, Result, Storage, Window};
use unspool_runtime::{Fused, Launch};

use super::product::{Product, Rows};
use super::tiles::Left;
use super::weights::Packed;
use super::windows::Windows;
use crate::context::Context;
use crate::memory::{View, elements};
use crate::panels::{Panels, Recipe, Source};

/// Whether each channel has one filter of its own, which would leave a product's tiles empty.
fn is_depthwise(filters: &View, groups: usize) -> bool {
    groups > 1 && filters.shape()[..2] == [groups, 1]
}

/// For each group, its filters as `[taps..., channels, filters]`. Depthwise filters are one group.
fn pack(filters: &View, bias: Option<&View>, groups: usize, as_bytes: bool) -> Result<Vec<Panels>> {
    let depthwise = is_depthwise(filters, groups);
    let source = Source::new(&filters.memory, as_bytes && !depthwise);
    let groups = if depthwise { 1 } else { groups };
    let columns = filters.shape()[0] / groups;
    let depth = filters.shape()[1..].iter().product();
    let pack_group = |group: usize| {
        let own = |all: &Layout| all.narrowed(0, group * columns, columns);
        let order = (2..filters.shape().len()).chain([1, 0]);
        let mut panels = Panels::new(source, depth, columns)?;
        panels.set_weights(source, &own(&filters.layout).permuted(order), 0, 1);
        if let Some(bias) = bias {
            panels.set_biases(elements(bias), &own(&bias.layout), 0, 1);
        }
        Ok(panels)
    };
    (0..groups).map(pack_group).collect()
}

/// The segments of a window and their length. Taps whose channels follow each other are joined.
fn segments(taps: &[usize], channels: usize, last_kernel_size: usize) -> (Vec<usize>, usize) {
    if channels == 0 {
        return (vec![], 0);
    }
    let joins = |count: &usize| (0..*count).all(|tap| taps[tap] == tap * channels);
    let joined = [taps.len(), last_kernel_size]
        .into_iter()
        .find(joins)
        .unwrap_or(1);
    (
        taps.iter().copied().step_by(joined).collect(),
        joined * channels,
    )
}

struct Depthwise<'a> {
    windows: &'a Windows,
    weights: &'a Panels,
    rows: Rows<'a>,
}

impl SimdOp for Depthwise<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let ops = isa.f32();
        let lanes = ops.len();
        let width = 2 * lanes;
        let values = elements::<f32>(&self.windows.padded);
        let rows = self
            .rows
            .sums
            .chunks_mut(self.weights.columns)
            .zip(&*self.rows.starts);
        for (row, start) in rows {
            for (panel, sums) in row.chunks_mut(width).enumerate() {
                let (biases, weights) = self.weights.panel(panel, width);
                let taps = self.windows.taps.iter().zip(weights.chunks_exact(width));
                let values = &values[start + panel * width..];
                if sums.len() == width {
                    let (mut low, mut high) = (ops.load(biases), ops.load(&biases[lanes..]));
                    for (&tap, weights) in taps {
                        let x = &values[tap..][..width];
                        low = ops.mul_add(ops.load(x), ops.load(weights), low);
                        high =
                            ops.mul_add(ops.load(&x[lanes..]), ops.load(&weights[lanes..]), high);
                    }
                    ops.store(low, sums);
                    ops.store(high, &mut sums[lanes..]);
                } else {
                    sums.copy_from_slice(&biases[..sums.len()]);
                    for (&tap, weights) in taps {
                        for ((sum, x), weight) in sums.iter_mut().zip(&values[tap..]).zip(weights) {
                            *sum += x * weight;
                        }
                    }
                }
            }
        }
    }
}

pub(super) fn run(
    context: &mut Context,
    window: &Window,
    groups: usize,
    packed: &Packed,
    fused: &Fused,
    launch: &mut Launch<Storage>,
) -> Result<()> {
    let filters = launch.view(1);
    let bias = (launch.operands.len() > 2).then(|| launch.view(2));
    let weights = packed.get(context, Recipe::Filters { groups }, || {
        pack(filters, bias, groups, packed.as_bytes)
    })?;
    let (columns, channels) = (filters.shape()[0], filters.shape()[1]);
    let kernel = &filters.shape()[2..];
    let depthwise = is_depthwise(filters, groups);
    let windows = Windows::new(
        context,
        launch.view(0),
        window,
        &launch.shape()[2..],
        kernel,
        0.0,
    )?;
    let (segments, run) = segments(&windows.taps, channels, kernel[kernel.len() - 1]);
    let left = Left {
        values: elements(&windows.padded),
        rows: &[],
        segments: &segments,
        run,
    };

    let product = Product::new(fused, launch, windows.starts.clone(), weights[0].depth);
    match &*weights {
        [weights] if depthwise => product.by_rows(context, |rows| {
            Depthwise {
                windows: &windows,
                weights,
                rows,
            }
            .dispatch();
            Ok(())
        })?,
        [weights] => product.with_matrix(context, left, weights)?,
        groups => product.by_rows(context, |Rows { starts, sums, .. }| {
            for (group, weights) in groups.iter().enumerate() {
                let own = Left {
                    values: &left.values[group * channels..],
                    rows: starts,
                    ..left
                };
                own.multiply(weights, &mut sums[group * weights.columns..], columns);
            }
            Ok(())
        })?,
    }
    context.pool.release(windows.padded);
    Ok(())
}
