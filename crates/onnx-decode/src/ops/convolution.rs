//! `Conv` and `ConvTranspose`.

use unspool_ir::internal::VarInternals;
use unspool_ir::limits::MAX_SIZE;
use unspool_ir::{Op, Result, Var, Window, ensure, error};

use super::windows::{AutoPad, padded, same_padding, sizes, stated_kernel, window};
use super::{Outputs, one};
use crate::call::Call;

fn groups(call: &Call) -> Result<usize> {
    let groups = call.int("group", 1);
    usize::try_from(groups)
        .ok()
        .filter(|&groups| groups > 0)
        .ok_or_else(|| error!(Invalid, "cannot have {groups} groups"))
}

fn kernel_of(call: &Call, weights: Var, axes: usize) -> Result<Vec<usize>> {
    let shape = call.draft.shape(weights);
    ensure!(
        shape.len() == axes + 2,
        Invalid,
        "expected weights of rank {}, found {}",
        axes + 2,
        call.draft.ty(weights)
    );
    match shape[2..].iter().map(|dim| dim.size()).collect() {
        Some(kernel) => Ok(kernel),
        None => stated_kernel(call, axes),
    }
}

pub(super) fn conv<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let mut x = call.ranked(0, 3)?;
    let weights = call.input(1)?;
    let (mut window, auto) = window(call, x)?;
    if let AutoPad::Same { odd_first } = auto {
        let kernel = kernel_of(call, weights, x.rank() - 2)?;
        let extra = same_padding(x, &mut window, &kernel, odd_first);
        x = padded(x, &extra, 0.0);
    }
    let op = Op::Conv {
        window: Box::new(window),
        groups: groups(call)?,
    };
    let mut operands = vec![x, weights];
    operands.extend(call.optional(2));
    one(call.draft.apply(op, &operands))
}

/// One ordinary convolution with a filter for each phase of the stride, whose results are interleaved. That does
/// no work on the zeros that the textbook form inserts.
pub(super) fn conv_transpose<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let transposed = Transposed::new(call)?;
    let y = transposed.interleaved(transposed.phases()?)?;
    let bias = call.optional(2);
    one(bias.map_or(y, |bias| y + bias.widen_to(transposed.axes() + 1)))
}

/// A `ConvTranspose` node.
struct Transposed<'a, 'g> {
    call: &'a Call<'a, 'g>,
    x: Var<'g>,
    weights: Var<'g>,
    groups: usize,
    window: Window,
    auto: AutoPad,
    kernel: Vec<usize>,
}

impl<'a, 'g> Transposed<'a, 'g> {
    fn new(call: &'a Call<'a, 'g>) -> Result<Self> {
        let x = call.ranked(0, 3)?;
        let weights = call.input(1)?;
        let groups = groups(call)?;
        let (window, auto) = window(call, x)?;
        let kernel = kernel_of(call, weights, x.rank() - 2)?;
        Ok(Self {
            call,
            x,
            weights,
            groups,
            window,
            auto,
            kernel,
        })
    }

    fn axes(&self) -> usize {
        self.kernel.len()
    }

    fn span(&self, axis: usize) -> usize {
        self.window.span(axis, self.kernel[axis])
    }

    /// The filters of the ordinary convolution, and its window.
    fn phase_filters(&self) -> Result<(Var<'g>, Window)> {
        let axes = self.axes();
        let mut filters = self.weights;
        let mut window = Window::dense(axes);
        for axis in (0..axes).rev() {
            let at = axis + 2;
            let span = self.span(axis);
            let stride = self.window.strides[axis];
            ensure!(
                span <= MAX_SIZE,
                Limit,
                "a window of {span} elements exceeds the limit"
            );
            let taps = span.div_ceil(stride);
            let dilated = filters
                .unsqueeze(at + 1)
                .pad(at + 1, 0, self.window.dilations[axis] - 1, 0)
                .flatten(at, at + 1)
                .slice(at, 0, span);
            filters = dilated
                .pad(at, 0, taps * stride - span, 0)
                .unflatten(at, [taps, stride])
                .reverse(at);
            window.pads[axis] = (taps - 1, taps - 1);
        }
        let groups = self.call.draft.int(self.groups as i64);
        let grouped = filters.unflatten(0, [groups, self.weights.size(0) / self.groups]);
        // From [group, channel, filter, (tap, phase)...] to [(group, filter, phase...), channel, tap...].
        let mut order = vec![0, 2];
        order.extend((0..axes).map(|axis| 4 + 2 * axis));
        order.push(1);
        order.extend((0..axes).map(|axis| 3 + 2 * axis));
        Ok((grouped.permute(order).flatten(0, axes + 1), window))
    }

    /// The result as `[batch, filter, (position, phase)...]`.
    fn phases(&self) -> Result<Var<'g>> {
        let draft = self.call.draft;
        let axes = self.axes();
        let (filters, window) = self.phase_filters()?;
        let op = Op::Conv {
            window: Box::new(window),
            groups: self.groups,
        };
        let convolved = draft.apply(op, &[self.x, filters]);
        let mut sizes = vec![self.weights.size(1) * self.groups];
        sizes.extend(
            self.window
                .strides
                .iter()
                .map(|&stride| draft.int(stride as i64)),
        );
        let mut order = vec![0, 1];
        order.extend((0..axes).flat_map(|axis| [2 + axes + axis, 2 + axis]));
        Ok(convolved.unflatten(1, sizes).permute(order))
    }

    /// Merges each axis with its phases, and cuts or pads it to the part that the node asks for.
    fn interleaved(&self, phases: Var<'g>) -> Result<Var<'g>> {
        let output_padding = sizes(self.call, "output_padding", self.axes(), 0)?;
        let output_shape = self.call.ints("output_shape").unwrap_or_default();
        // It may list the batch and the channels too.
        let first_stated = output_shape.len().checked_sub(self.axes());
        let mut y = phases;
        for (axis, &padding) in output_padding.iter().enumerate() {
            let at = axis + 2;
            let stated = first_stated.map(|first| output_shape[first + axis]);
            let (start, length) = self.kept_part(axis, padding, stated);
            y = y.flatten(at, at + 1);
            let missing = (start + length - y.size(at)).maximum(0);
            y = y.pad(at, 0, missing, 0).slice(at, start, start + length);
        }
        Ok(y)
    }

    /// Where the result starts on an axis of the full convolution, and its length.
    fn kept_part(
        &self,
        axis: usize,
        output_padding: usize,
        stated_length: Option<i64>,
    ) -> (Var<'g>, Var<'g>) {
        let draft = self.call.draft;
        let size = self.x.size(axis + 2);
        let stride = self.window.strides[axis];
        let full = (size - 1) * stride + (self.span(axis) + output_padding);
        let length = match (stated_length, self.auto) {
            (Some(length), _) => draft.int(length),
            (None, AutoPad::Same { .. }) => size * stride,
            (None, AutoPad::Explicit) => {
                let (before, after) = self.window.pads[axis];
                return (draft.int(before as i64), full - (before + after));
            }
        };
        let odd_first = self.auto != AutoPad::Same { odd_first: false };
        let excess = (full - length).maximum(0);
        ((excess + i64::from(odd_first)) / 2, length)
    }
}
