//! The windows of convolution and pooling, and pooling itself.
//!
//! Both work with the channels last in memory, so that a window is a few long runs and SIMD lanes
//! are channels. Their results lie that way too, and the next layer needs no copy.

use rten_simd::{Isa, SimdOp};
use unspool_ir::{Binary, Layout, Pooling, Result, Shape, Storage, Window};
use unspool_oracle::Number;
use unspool_runtime::Launch;

use super::copy::{ELEMENT_WORK, PIECE, copy};
use crate::context::Context;
use crate::memory::{View, elements, filled_mut};

/// The axes of `[batch, channels, ...]`, with the channels last.
fn channels_last(rank: usize) -> Shape {
    [0].into_iter().chain(2..rank).chain([1]).collect()
}

/// Every window over an input.
pub(super) struct Windows {
    /// The input with its padding. It is to be released.
    pub padded: View,
    /// Where each window starts, as `[batch, positions...]`.
    pub starts: Layout,
    /// Where the channels of each tap lie, from the window's start.
    pub taps: Vec<usize>,
}

/// `x` with a window's padding, with neighbouring channels and no reversed axis.
fn padded(context: &mut Context, x: &View, window: &Window, padding: f32) -> Result<View> {
    let has_padding = window.pads.iter().any(|&pads| pads != (0, 0));
    let strides = &x.layout.strides;
    if !has_padding
        && (strides[1] == 1 || x.shape()[1] == 1)
        && strides.iter().all(|&stride| stride >= 0)
    {
        return Ok(x.clone());
    }
    let mut shape = Shape::from_slice(x.shape());
    for (size, (before, after)) in shape[2..].iter_mut().zip(&window.pads) {
        *size += before + after;
    }
    let order = channels_last(shape.len());
    let mut padded = context.pool.allocate_in_order(x.dtype, &shape, &order)?;
    let whole = padded.layout.clone();
    let mut inside = whole.clone();
    for (&(before, after), axis) in window.pads.iter().zip(2..) {
        let size = x.shape()[axis];
        for border in [
            inside.narrowed(axis, 0, before),
            inside.narrowed(axis, before + size, after),
        ] {
            border
                .permuted(order.iter().copied())
                .fill(filled_mut(&mut padded), padding);
        }
        inside = inside.narrowed(axis, before, size);
    }
    padded.layout = inside;
    copy(context, x, &mut padded)?;
    Ok(padded.with_layout(whole))
}

impl Windows {
    /// `positions` and `kernel` have a size for each axis after the channels.
    pub fn new(
        context: &mut Context,
        x: &View,
        window: &Window,
        positions: &[usize],
        kernel: &[usize],
        padding: f32,
    ) -> Result<Self> {
        let padded = padded(context, x, window, padding)?;
        let rank = x.shape().len();
        let all = padded.layout.windows(window, positions, kernel);
        let taps = Layout {
            offset: 0,
            ..all.permuted(rank..rank + kernel.len())
        }
        .positions();
        Ok(Self {
            padded,
            starts: all.permuted([0].into_iter().chain(2..rank)),
            taps,
        })
    }
}

/// Some windows, and their results.
struct Pooled<'a> {
    kind: Pooling,
    windows: &'a Windows,
    first: usize,
    channels: usize,
    results: &'a mut [f32],
}

impl SimdOp for Pooled<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, _: I) {
        let Self {
            kind,
            windows,
            first,
            channels,
            results,
        } = self;
        let values = elements::<f32>(&windows.padded);
        for (totals, start) in results
            .chunks_mut(channels)
            .zip(windows.starts.positions_from(first))
        {
            totals.copy_from_slice(&values[start..][..channels]);
            for tap in &windows.taps[1..] {
                let pairs = totals.iter_mut().zip(&values[start + tap..][..channels]);
                match kind {
                    Pooling::Max => pairs
                        .for_each(|(total, &x)| *total = f32::arithmetic(Binary::Max, *total, x)),
                    Pooling::Mean => pairs.for_each(|(total, &x)| *total += x),
                }
            }
        }
        if kind == Pooling::Mean {
            let count = windows.taps.len() as f32;
            results.iter_mut().for_each(|total| *total /= count);
        }
    }
}

pub(super) fn pool(
    context: &mut Context,
    kind: Pooling,
    kernel: &[usize],
    window: &Window,
    launch: &mut Launch<Storage>,
) -> Result<()> {
    let (x, shape) = (launch.view(0), launch.shape());
    let padding = if kind == Pooling::Max {
        f32::NEG_INFINITY
    } else {
        0.0
    };
    let windows = Windows::new(context, x, window, &shape[2..], kernel, padding)?;
    let order = channels_last(shape.len());
    let mut result = context.pool.allocate_in_order(x.dtype, shape, &order)?;

    let (channels, count) = (shape[1], windows.starts.count());
    let share = PIECE.div_ceil(channels * windows.taps.len());
    let threads = context
        .threads
        .worth(count * channels * windows.taps.len() * ELEMENT_WORK / 2);
    let pieces = filled_mut(&mut result)
        .chunks_mut(share * channels)
        .enumerate();
    context.share(
        threads,
        count.div_ceil(share),
        pieces,
        |(number, results), _| {
            Pooled {
                kind,
                windows: &windows,
                first: number * share,
                channels,
                results,
            }
            .dispatch();
            Ok(())
        },
    )?;
    context.pool.release(windows.padded);
    launch.results.push(result);
    Ok(())
}
