//! Sliding windows on the lanes kernel: pooling, and convolutions that are too thin for tiles.

use unspool_ir::{DType, Pooling, Reduction, Result, Shape, Tensor, Window};
use unspool_shaders::{LaneFunction, LanesParams};

use super::elementwise::{copy, dense};
use super::lanes::{LaneKernel, Walk, no_bias};
use super::operands::{Operand, axis_last, by_group};
use crate::device::encoder::Encoder;
use crate::device::pool::View;

/// `x` with a window's padding around it. A copy has its channels last, so that a window spans
/// little memory.
pub fn padded(encoder: &mut Encoder, x: &View, window: &Window, padding: f32) -> Result<View> {
    let has_padding = window.pads.iter().any(|&pads| pads != (0, 0));
    if !has_padding && Operand::whole(x).fits(&encoder.gpu) {
        return Ok(x.clone());
    }
    let mut shape = Shape::from_slice(x.shape());
    for (size, (before, after)) in shape[2..].iter_mut().zip(&window.pads) {
        *size += before + after;
    }
    let result = encoder.allocate_in_order(x.dtype, &shape, &axis_last(shape.len(), 1))?;
    if padding == 0.0 {
        encoder.clear(&result)?;
    } else {
        let padding = encoder.upload(&Tensor::scalar(padding))?;
        copy(encoder, &padding, &result)?;
    }
    let mut inside = result.clone();
    for (axis, &(before, _)) in (2..).zip(&window.pads) {
        inside = inside.narrowed(axis, before, x.shape()[axis]);
    }
    copy(encoder, x, &inside)?;
    Ok(result)
}

/// A convolution with few filters in each group: a dot product for each element of the result.
pub struct DirectConv {
    pub kernel: LaneKernel,
    window: Window,
    groups: usize,
}

impl DirectConv {
    pub fn new(dtype: DType, window: &Window, groups: usize) -> Self {
        Self {
            kernel: LaneKernel::new(dtype, LaneFunction::Dot, Reduction::Sum, Walk::Tabled),
            window: window.clone(),
            groups,
        }
    }

    pub fn run(
        &self,
        encoder: &mut Encoder,
        x: &View,
        filters: &View,
        bias: Option<&View>,
        shape: &[usize],
    ) -> Result<View> {
        let rank = shape.len();
        let x = padded(encoder, x, &self.window, 0.0)?;
        let filters = dense(encoder, filters)?;
        let result = encoder.allocate(x.dtype, shape)?;
        // [batch, group, filter, positions...]
        let threads = by_group(&result.layout, 1, self.groups);

        // From [batch, group, channel, positions..., taps...] to the threads' axes, and then
        // [channel, taps...] for each thread.
        let windows = x
            .layout
            .windows(&self.window, &shape[2..], &filters.shape()[2..]);
        let order = [0, 1]
            .into_iter()
            .chain(3..=rank)
            .chain([2])
            .chain(rank + 1..2 * rank - 1);
        let windows = by_group(&windows, 1, self.groups).permuted(order);
        let windows = windows.with_axis(2, shape[1] / self.groups, 0);
        let (windows, lane) = Operand::new(&x, windows).with_inner(rank + 1);

        let per_filter = |view: &View| {
            let (mut starts, _) = Operand::whole(view).with_inner(1);
            let grouped = by_group(&starts.layout, 0, self.groups);
            let with_positions = (2..rank).fold(grouped, |layout, _| layout.with_axis(2, 1, 0));
            starts.layout = with_positions.broadcast(&threads.shape);
            starts
        };
        let bias = bias.map_or_else(|| no_bias(encoder, x.dtype, &threads.shape), per_filter);
        let operands = [
            windows,
            Operand::new(&result, threads.clone()),
            per_filter(&filters),
            bias,
        ];
        let params = LanesParams {
            factor_stride: 1,
            ..self.kernel.params
        };
        self.kernel
            .run(encoder, params, &lane, operands.into_iter().collect())?;
        Ok(result)
    }
}

/// A reduction of each window.
pub struct Pool {
    pub kernel: LaneKernel,
    window: Window,
    taps: Shape,
    padding: f32,
}

impl Pool {
    pub fn new(dtype: DType, kind: Pooling, taps: &[usize], window: &Window) -> Self {
        let (reduction, padding) = if kind == Pooling::Max {
            (Reduction::Max, f32::NEG_INFINITY)
        } else {
            (Reduction::Sum, 0.0)
        };
        Self {
            kernel: LaneKernel::new(dtype, LaneFunction::Reduce, reduction, Walk::Tabled),
            window: window.clone(),
            taps: taps.into(),
            padding,
        }
    }

    pub fn run(&self, encoder: &mut Encoder, x: &View, shape: &[usize]) -> Result<View> {
        let x = padded(encoder, x, &self.window, self.padding)?;
        let result = encoder.allocate(x.dtype, shape)?;
        let windows = x.layout.windows(&self.window, &shape[2..], &self.taps);
        let (windows, lane) = Operand::new(&x, windows).with_inner(shape.len());
        let params = LanesParams {
            divisor: lane.count(),
            ..self.kernel.params
        };
        let operands = [windows, Operand::whole(&result)];
        self.kernel
            .run(encoder, params, &lane, operands.into_iter().collect())?;
        Ok(result)
    }
}
