//! Convolution and pooling. Padding that depends on the input's size becomes an explicit pad before the window.

use unspool_ir::internal::VarInternals;
use unspool_ir::limits::{MAX_SIZE, checked_len};
use unspool_ir::{DType, Lanes, Op, Pooling, Reduction, Result, Var, Window, bail, ensure, error};

use super::{Outputs, one};
use crate::call::Call;

/// The most elements of a window whose position `MaxPool` reports.
const MAX_INDEXED_TAPS: usize = 1024;

#[derive(Clone, Copy, PartialEq)]
enum AutoPad {
    Explicit,
    /// The output is the input's size times or divided by the stride. Says whether the odd element goes first.
    Same(bool),
}

fn sizes(call: &Call, name: &str, count: usize, least: usize) -> Result<Vec<usize>> {
    let Some(given) = call.ints(name).filter(|given| !given.is_empty()) else {
        return Ok(vec![least; count]);
    };
    let fits = given.len() == count
        && given
            .iter()
            .all(|size| (least as i64..=MAX_SIZE as i64).contains(size));
    ensure!(
        fits,
        Invalid,
        "expected {name} to be {count} numbers from {least} on, found {given:?}"
    );
    Ok(given.iter().map(|&size| size as usize).collect())
}

fn window(call: &Call, x: Var) -> Result<(Window, AutoPad)> {
    let axes = x.rank() - 2;
    ensure!(
        axes <= 3,
        Unsupported,
        "windows over {axes} axes are not supported; 1, 2 and 3 are"
    );
    let (mut pads, mode) = (
        sizes(call, "pads", 2 * axes, 0)?,
        call.text("auto_pad", "NOTSET"),
    );
    let auto = match mode.as_str() {
        "NOTSET" | "" | "VALID" => AutoPad::Explicit,
        "SAME_UPPER" | "SAME_LOWER" => AutoPad::Same(mode == "SAME_LOWER"),
        other => bail!(Invalid, "'{other}' is not a value of auto_pad"),
    };
    if mode == "VALID" || auto != AutoPad::Explicit {
        pads.fill(0);
    }
    let pads = (0..axes)
        .map(|axis| (pads[axis], pads[axes + axis]))
        .collect();
    Ok((
        Window {
            strides: sizes(call, "strides", axes, 1)?,
            dilations: sizes(call, "dilations", axes, 1)?,
            pads,
        },
        auto,
    ))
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
        None => call
            .required_ints("kernel_shape")
            .and_then(|_| sizes(call, "kernel_shape", axes, 1)),
    }
}

/// Padding before and after an axis, known only when the model runs.
type Extra<'g> = Option<(Var<'g>, Var<'g>)>;

/// What `SAME` padding adds to each axis: in `window` where the stride is 1, and else in the result.
fn same_padding<'g>(
    x: Var<'g>,
    window: &mut Window,
    kernel: &[usize],
    odd_first: bool,
) -> Vec<Extra<'g>> {
    let pad = |axis: usize| {
        let (span, stride) = (window.span(axis, kernel[axis]), window.strides[axis]);
        if stride == 1 {
            let before = (span - 1 + usize::from(odd_first)) / 2;
            window.pads[axis] = (before, span - 1 - before);
            return None;
        }
        let size = x.size(axis + 2);
        let total = (((size + (stride - 1)) / stride - 1) * stride + span - size).maximum(0);
        let before = (total + i64::from(odd_first)) / 2;
        Some((before, total - before))
    };
    (0..kernel.len()).map(pad).collect()
}

fn padded<'g>(x: Var<'g>, extra: &[Extra<'g>], value: f64) -> Var<'g> {
    extra.iter().zip(2..).fold(x, |x, (extra, axis)| {
        extra.map_or(x, |(before, after)| x.pad(axis, before, after, value))
    })
}

fn groups(call: &Call) -> Result<usize> {
    let groups = call.int("group", 1);
    usize::try_from(groups)
        .ok()
        .filter(|&groups| groups > 0)
        .ok_or_else(|| error!(Invalid, "cannot have {groups} groups"))
}

pub(super) fn conv<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let (mut x, weights) = (call.ranked(0, 3)?, call.input(1)?);
    let (mut window, auto) = window(call, x)?;
    if let AutoPad::Same(odd_first) = auto {
        x = padded(
            x,
            &same_padding(
                x,
                &mut window,
                &kernel_of(call, weights, x.rank() - 2)?,
                odd_first,
            ),
            0.0,
        );
    }
    let inputs: Vec<_> = [x, weights].into_iter().chain(call.optional(2)).collect();
    one(call.draft.apply(
        Op::Conv {
            window: Box::new(window),
            groups: groups(call)?,
        },
        &inputs,
    ))
}

/// One ordinary convolution with a filter for each phase of the stride, whose results are interleaved. That does
/// no work on the zeros that the textbook form inserts.
pub(super) fn conv_transpose<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let (x, weights, groups) = (call.ranked(0, 3)?, call.input(1)?, groups(call)?);
    let ((window, auto), axes) = (window(call, x)?, x.rank() - 2);
    let kernel = kernel_of(call, weights, axes)?;
    let (mut filters, mut inner) = (weights, Window::dense(axes));
    for axis in (0..axes).rev() {
        let (at, span, stride) = (
            axis + 2,
            window.span(axis, kernel[axis]),
            window.strides[axis],
        );
        ensure!(
            span <= MAX_SIZE,
            Limit,
            "a window of {span} elements exceeds the limit"
        );
        let taps = span.div_ceil(stride);
        let dilated = filters
            .unsqueeze(at + 1)
            .pad(at + 1, 0, window.dilations[axis] - 1, 0)
            .flatten(at, at + 1);
        filters = dilated
            .slice(at, 0, span)
            .pad(at, 0, taps * stride - span, 0)
            .unflatten(at, [taps, stride])
            .reverse(at);
        inner.pads[axis] = (taps - 1, taps - 1);
    }
    // From [group, channel, filter, (tap, phase)...] to [(group, filter, phase...), channel, tap...].
    let every_other = |first: usize| (0..axes).map(move |axis| first + 2 * axis);
    let filters = filters.unflatten(0, [call.draft.int(groups as i64), weights.size(0) / groups]);
    let filters = filters
        .permute(
            [0, 2]
                .into_iter()
                .chain(every_other(4))
                .chain([1])
                .chain(every_other(3)),
        )
        .flatten(0, axes + 1);
    let phases = call.draft.apply(
        Op::Conv {
            window: Box::new(inner),
            groups,
        },
        &[x, filters],
    );
    let strides = window
        .strides
        .iter()
        .map(|&stride| call.draft.int(stride as i64));
    let phases = phases.unflatten(1, [weights.size(1) * groups].into_iter().chain(strides));
    let mut y = phases.permute(
        [0, 1]
            .into_iter()
            .chain((0..axes).flat_map(|axis| [2 + axes + axis, 2 + axis])),
    );

    let (extra, wanted) = (
        sizes(call, "output_padding", axes, 0)?,
        call.ints("output_shape").unwrap_or_default(),
    );
    for axis in 0..axes {
        let (at, size, stride) = (axis + 2, x.size(axis + 2), window.strides[axis]);
        let full = (size - 1) * stride + (window.span(axis, kernel[axis]) + extra[axis]);
        let stated = (wanted.len() + axis)
            .checked_sub(axes)
            .filter(|_| wanted.len() >= axes)
            .map(|at| call.draft.int(wanted[at]));
        let (before, length) = match stated.or((auto != AutoPad::Explicit).then(|| size * stride)) {
            Some(length) => (
                ((full - length).maximum(0) + i64::from(auto != AutoPad::Same(false))) / 2,
                length,
            ),
            None => (
                call.draft.int(window.pads[axis].0 as i64),
                full - (window.pads[axis].0 + window.pads[axis].1),
            ),
        };
        y = y.flatten(at, at + 1);
        let missing = (before + length - y.size(at)).maximum(0);
        y = y.pad(at, 0, missing, 0).slice(at, before, before + length);
    }
    one(call
        .optional(2)
        .map_or(y, |bias| y + bias.widen_to(axes + 1)))
}

pub(super) fn global<'g>(call: &Call<'_, 'g>, kind: Pooling) -> Outputs<'g> {
    let x = call.ranked(0, 3)?;
    let reduction = if kind == Pooling::Max {
        Reduction::Max
    } else {
        Reduction::Sum
    };
    let total = (2..x.rank()).rev().fold(x, |x, axis| {
        call.draft
            .apply(Op::Lanes(axis, Lanes::Reduce(reduction)), &[x])
    });
    one(if kind == Pooling::Max {
        total
    } else {
        total / x.size_product(x.sizes().split_off(2)).cast(x.dtype())
    })
}

pub(super) fn pool<'g>(call: &Call<'_, 'g>, kind: Pooling) -> Outputs<'g> {
    let x = call.ranked(0, 3)?;
    let ((mut window, auto), axes) = (window(call, x)?, x.rank() - 2);
    let kernel = call
        .required_ints("kernel_shape")
        .and_then(|_| sizes(call, "kernel_shape", axes, 1))?;
    let overhang = |axis: usize| {
        let (span, stride, (before, after)) = (
            window.span(axis, kernel[axis]),
            window.strides[axis],
            window.pads[axis],
        );
        let (size, rounds_up) = (
            x.size(axis + 2),
            call.flag("ceil_mode", false) && stride > 1,
        );
        // A last window that would start in the padding is dropped.
        let last = ((size + (before + after + stride - 1) - span) / stride)
            .minimum((size + before - 1) / stride);
        rounds_up.then(|| {
            (
                call.draft.int(0),
                (last * stride + span - size - (before + after)).maximum(0),
            )
        })
    };
    let extra = match auto {
        AutoPad::Same(odd_first) => same_padding(x, &mut window, &kernel, odd_first),
        AutoPad::Explicit => (0..axes).map(overhang).collect(),
    };
    let pooled = |x| {
        call.draft.apply(
            Op::Pool {
                kind,
                kernel: kernel.clone(),
                window: Box::new(window.clone()),
            },
            &[x],
        )
    };
    if kind == Pooling::Max {
        let floats = padded(
            if x.dtype().is_float() {
                x
            } else {
                x.cast(DType::F32)
            },
            &extra,
            f64::NEG_INFINITY,
        );
        let indices = call
            .wants(1)
            .then(|| best_indices(call, x, floats, &extra, &window, &kernel))
            .transpose()?;
        return Ok([pooled(floats).cast(x.dtype())]
            .into_iter()
            .chain(indices)
            .collect());
    }
    let mean = pooled(padded(x, &extra, 0.0));
    let counts_padding = call.flag("count_include_pad", false);
    // ONNX's own tests count the overhang of `ceil_mode` as padding; PyTorch and ONNX Runtime do not. PyTorch writes the
    // files in use and has no dilation here, so each is followed where it has a say.
    let counts_extra = auto != AutoPad::Explicit || window.dilations.iter().any(|&gap| gap > 1);
    if counts_padding && counts_extra
        || extra.iter().all(Option::is_none)
            && (counts_padding || window.pads == Window::dense(axes).pads)
    {
        return one(mean);
    }
    // The share of each window that counts is the same mean of ones.
    let (mut sizes, mut bare) = (x.sizes(), window.clone());
    sizes[..2].fill(call.draft.int(1));
    for (size, pads) in sizes[2..]
        .iter_mut()
        .zip(&mut bare.pads)
        .filter(|_| counts_padding)
    {
        (*size, *pads) = (*size + (pads.0 + pads.1), (0, 0));
    }
    let ones = padded(x.scalar_like(1).expand(sizes), &extra, 0.0);
    one(mean
        / call.draft.apply(
            Op::Pool {
                kind,
                kernel,
                window: Box::new(bare),
            },
            &[ones],
        ))
}

/// The flat position in `x` of each window's largest element. `values` is `x` with its `extra` padding.
fn best_indices<'g>(
    call: &Call<'_, 'g>,
    x: Var<'g>,
    values: Var<'g>,
    extra: &[Extra<'g>],
    window: &Window,
    kernel: &[usize],
) -> Result<Var<'g>> {
    let count = checked_len(DType::Bool, kernel, u64::MAX)?;
    ensure!(
        count <= MAX_INDEXED_TAPS,
        Limit,
        "indices for a window of {count} exceed the limit of {MAX_INDEXED_TAPS}"
    );
    let rank = x.rank();
    let order: Vec<_> = if call.flag("storage_order", false) {
        (0..2).chain((2..rank).rev()).collect()
    } else {
        (0..rank).collect()
    };
    let positions = call
        .g
        .range(x.size_product(x.sizes()))
        .reshape(order.iter().map(|&axis| x.size(axis)))
        .permute(order);
    let positions = extra.iter().zip(2..).fold(positions, |x, (extra, axis)| {
        extra.map_or(x, |(a, b)| x.pad(axis, a, b, 0))
    });
    let taps = |x: Var<'g>, padding: Var<'g>| {
        let shifted = |parts: Vec<Var<'g>>, axis: usize| {
            let ((before, after), span) = (window.pads[axis], window.span(axis, kernel[axis]));
            let tap = move |part: Var<'g>, first: usize| {
                part.slice_by(
                    axis + 2,
                    first,
                    part.size(axis + 2) - (span - 1 - first),
                    window.strides[axis],
                )
            };
            let parts = parts
                .into_iter()
                .map(|part| part.pad(axis + 2, before, after, padding));
            parts
                .flat_map(|part| {
                    (0..kernel[axis]).map(move |index| tap(part, index * window.dilations[axis]))
                })
                .collect()
        };
        call.g.stack(0, &(0..rank - 2).fold(vec![x], shifted))
    };
    let best = taps(values, values.scalar_like(f64::NEG_INFINITY)).argmax(0);
    Ok(taps(positions, call.draft.int(0))
        .gather_along(0, best.unsqueeze(0))
        .squeeze(0))
}
