//! `MaxPool`, `AveragePool` and their global forms.

use unspool_ir::internal::VarInternals;
use unspool_ir::limits::checked_len;
use unspool_ir::{DType, Lanes, Op, Pooling, Reduction, Result, Var, Window, ensure};

use super::windows::{AutoPad, Extra, padded, same_padding, stated_kernel, window};
use super::{Outputs, one};
use crate::call::Call;

/// The most elements of a window whose position `MaxPool` reports.
const MAX_INDEXED_TAPS: usize = 1024;

pub(super) fn global<'g>(call: &Call<'_, 'g>, kind: Pooling) -> Outputs<'g> {
    let x = call.ranked(0, 3)?;
    let over_image = |reduction| {
        let reduce = |x, axis| {
            call.draft
                .apply(Op::Lanes(axis, Lanes::Reduce(reduction)), &[x])
        };
        (2..x.rank()).rev().fold(x, reduce)
    };
    if kind == Pooling::Max {
        return one(over_image(Reduction::Max));
    }
    let total = over_image(Reduction::Sum);
    let count = x.size_product(x.sizes().split_off(2));
    one(total / count.cast(x.dtype()))
}

pub(super) fn pool<'g>(call: &Call<'_, 'g>, kind: Pooling) -> Outputs<'g> {
    let pooler = Pooler::new(call)?;
    if kind == Pooling::Max {
        pooler.maxima()
    } else {
        one(pooler.means())
    }
}

/// The padding that `ceil_mode` adds to an axis, so that a last, partial window fits.
fn overhang<'g>(
    call: &Call<'_, 'g>,
    x: Var<'g>,
    window: &Window,
    kernel: &[usize],
    axis: usize,
) -> Extra<'g> {
    let span = window.span(axis, kernel[axis]);
    let stride = window.strides[axis];
    let (before, after) = window.pads[axis];
    let size = x.size(axis + 2);
    let rounds_up = call.flag("ceil_mode", false) && stride > 1;
    let last = (size + (before + after + stride - 1) - span) / stride;
    // A last window that would start in the padding is dropped.
    let last = last.minimum((size + before - 1) / stride);
    rounds_up.then(|| {
        let nothing = call.draft.int(0);
        let missing = last * stride + span - size - (before + after);
        (nothing, missing.maximum(0))
    })
}

/// A `MaxPool` or `AveragePool` node.
struct Pooler<'a, 'g> {
    call: &'a Call<'a, 'g>,
    x: Var<'g>,
    kernel: Vec<usize>,
    window: Window,
    auto: AutoPad,
    /// For each axis, beside the window's own padding.
    extra: Vec<Extra<'g>>,
}

impl<'a, 'g> Pooler<'a, 'g> {
    fn new(call: &'a Call<'a, 'g>) -> Result<Self> {
        let x = call.ranked(0, 3)?;
        let (mut window, auto) = window(call, x)?;
        let kernel = stated_kernel(call, x.rank() - 2)?;
        let extra = match auto {
            AutoPad::Same { odd_first } => same_padding(x, &mut window, &kernel, odd_first),
            AutoPad::Explicit => (0..kernel.len())
                .map(|axis| overhang(call, x, &window, &kernel, axis))
                .collect(),
        };
        Ok(Self {
            call,
            x,
            kernel,
            window,
            auto,
            extra,
        })
    }

    fn apply(&self, kind: Pooling, window: &Window, x: Var<'g>) -> Var<'g> {
        let op = Op::Pool {
            kind,
            kernel: self.kernel.clone(),
            window: Box::new(window.clone()),
        };
        self.call.draft.apply(op, &[x])
    }

    fn means(&self) -> Var<'g> {
        let means = self.apply(
            Pooling::Mean,
            &self.window,
            padded(self.x, &self.extra, 0.0),
        );
        let counts_padding = self.call.flag("count_include_pad", false);
        // ONNX's own tests count the overhang of `ceil_mode` as padding; PyTorch and ONNX Runtime do not. PyTorch writes the
        // files in use and has no dilation here, so each is followed where it has a say.
        let is_dilated = self.window.dilations.iter().any(|&gap| gap > 1);
        let counts_extra = counts_padding && (self.auto != AutoPad::Explicit || is_dilated);
        let has_padding = self.window.pads.iter().any(|&pads| pads != (0, 0));
        let has_extra = self.extra.iter().any(Option::is_some);
        if has_padding && !counts_padding || has_extra && !counts_extra {
            means / self.counted_shares(counts_padding)
        } else {
            means
        }
    }

    /// The share of each window that counts, which is the same mean of ones.
    fn counted_shares(&self, counts_padding: bool) -> Var<'g> {
        let mut sizes = self.x.sizes();
        sizes[..2].fill(self.call.draft.int(1));
        let mut window = self.window.clone();
        if counts_padding {
            for (size, pads) in sizes[2..].iter_mut().zip(&mut window.pads) {
                let (before, after) = std::mem::take(pads);
                *size = *size + (before + after);
            }
        }
        let ones = self.x.scalar_like(1).expand(sizes);
        self.apply(Pooling::Mean, &window, padded(ones, &self.extra, 0.0))
    }

    /// The largest element of each window, and its index if that is wanted.
    fn maxima(&self) -> Outputs<'g> {
        let x = self.x;
        let floats = if x.dtype().is_float() {
            x
        } else {
            x.cast(DType::F32)
        };
        let values = padded(floats, &self.extra, f64::NEG_INFINITY);
        let indices = self
            .call
            .wants(1)
            .then(|| self.best_indices(values))
            .transpose()?;
        let maxima = self.apply(Pooling::Max, &self.window, values);
        let mut outputs = vec![maxima.cast(x.dtype())];
        outputs.extend(indices);
        Ok(outputs)
    }

    /// The flat position in `x` of each window's largest element. `values` is `x` with its `extra` padding.
    fn best_indices(&self, values: Var<'g>) -> Result<Var<'g>> {
        let count = checked_len(DType::Bool, &self.kernel, u64::MAX)?;
        ensure!(
            count <= MAX_INDEXED_TAPS,
            Limit,
            "indices for a window of {count} exceed the limit of {MAX_INDEXED_TAPS}"
        );
        let positions = self.flat_positions();
        let best = self
            .taps(values, values.scalar_like(f64::NEG_INFINITY))
            .argmax(0);
        let candidates = self.taps(positions, self.call.draft.int(0));
        Ok(candidates.gather_along(0, best.unsqueeze(0)).squeeze(0))
    }

    /// The position of each element of `x` in the node's storage order, with the `extra` padding.
    fn flat_positions(&self) -> Var<'g> {
        let x = self.x;
        let mut order = Vec::from_iter(0..x.rank());
        if self.call.flag("storage_order", false) {
            order[2..].reverse();
        }
        let flat = self.call.g.range(x.size_product(x.sizes()));
        let positions = flat
            .reshape(order.iter().map(|&axis| x.size(axis)))
            .permute(order);
        padded(positions, &self.extra, 0)
    }

    /// What each tap of the window meets in `x`, stacked on a new first axis.
    fn taps(&self, x: Var<'g>, padding: Var<'g>) -> Var<'g> {
        let mut views = vec![x];
        for (axis, &taps) in self.kernel.iter().enumerate() {
            let at = axis + 2;
            let (before, after) = self.window.pads[axis];
            let span = self.window.span(axis, taps);
            for view in std::mem::take(&mut views) {
                let view = view.pad(at, before, after, padding);
                for tap in 0..taps {
                    let first = tap * self.window.dilations[axis];
                    let end = view.size(at) - (span - 1 - first);
                    views.push(view.slice_by(at, first, end, self.window.strides[axis]));
                }
            }
        }
        self.call.g.stack(0, &views)
    }
}
