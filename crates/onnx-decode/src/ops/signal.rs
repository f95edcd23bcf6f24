//! `DFT`, `STFT`, window functions and the mel filter bank.

use std::f64::consts::PI;

use unspool_ir::{DType, Result, Tensor, Var, bail};

use super::fourier::{complex, conjugate, transform};
use super::{Outputs, one, wide, working_float};
use crate::call::{Call, resolve_axis};

/// The last axis holds a real number, or the two parts of a complex one.
fn checked_parts<'g>(call: &Call<'_, 'g>, x: Var<'g>) -> Var<'g> {
    let parts = x.size(-1);
    call.require(
        wide(x),
        parts.ge(1) & parts.le(2),
        "expected a last axis of size 1 or 2",
    )
}

/// Cuts a signal to this length, or pads it with zeros.
fn resized<'g>(z: Var<'g>, length: Var<'g>) -> Var<'g> {
    let positions = z.builder().range(length);
    z.pad(-2, 0, 1, 0).gather(-2, positions.minimum(z.size(-2)))
}

/// The forward transform, or its first half.
///
/// The first and middle bins of a real signal are real. PyTorch gives a negative one the phase pi,
/// but exports `atan2` in a form that gives minus pi unless the imaginary part is above 0, and a
/// vocoder then hears another input than it was trained on. So every bin is turned clockwise by far
/// less than a rounding error, which changes nothing but exact zeros.
fn spectrum(z: Var<'_>, is_onesided: bool) -> Result<Var<'_>> {
    let all = transform(z)?;
    let bins = if is_onesided {
        all.slice(-2, 0, all.size(-2) / 2 + 1)
    } else {
        all
    };
    let turn = z
        .builder()
        .tensor(Tensor::from([0.0, -1e-20]).cast(z.dtype()));
    Ok(bins + bins.slice(-1, 0, 1) * turn)
}

/// `DFT` along the last axis but one.
fn along_signal<'g>(call: &Call<'_, 'g>, z: Var<'g>) -> Result<Var<'g>> {
    let given = call.optional_index(1)?;
    let is_onesided = call.flag("onesided", false);
    let is_inverse = call.flag("inverse", false);
    let z = if is_inverse && is_onesided {
        // The upper half of a real signal's spectrum mirrors the lower.
        let length = given.unwrap_or_else(|| (z.size(-2) - 1) * 2);
        let bins = call.g.range(length);
        let mirrored = bins.minimum(length - bins);
        let whole = resized(complex(z), length / 2 + 1).gather(-2, mirrored);
        mirrored
            .lt(bins)
            .unsqueeze(1)
            .select(conjugate(whole), whole)
    } else {
        given.map_or(z, |length| resized(z, length))
    };
    let z = call.require(
        z,
        z.size(-2).gt(0),
        "expected a transform of length 1 or more",
    );
    if !is_inverse {
        return spectrum(z, is_onesided);
    }
    let signal = conjugate(transform(conjugate(complex(z)))?) / z.size(-2).cast(z.dtype());
    Ok(if is_onesided {
        signal.slice(-1, 0, 1)
    } else {
        signal
    })
}

/// `DFT` along whichever of the first `count` axes the scalar `axis` turns out to be.
fn along_any<'g>(call: &Call<'_, 'g>, x: Var<'g>, axis: Var<'g>, count: usize) -> Var<'g> {
    let last = count - 1;
    let along_last = || along(call, x, last).unwrap_or_else(|error| call.draft.fail(error));
    if last == 0 {
        return along_last();
    }
    let side = |is_last| {
        vec![if is_last {
            along_last()
        } else {
            along_any(call, x, axis, last)
        }]
    };
    let results = call.draft.lenient_branch(axis.equal(last), side);
    results.first().copied().unwrap_or(x)
}

fn along<'g>(call: &Call<'_, 'g>, x: Var<'g>, axis: usize) -> Result<Var<'g>> {
    Ok(along_signal(call, x.move_axis(axis, -2))?.move_axis(-2, axis))
}

pub(super) fn dft<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let given = call.ranked(0, 2)?;
    let x = checked_parts(call, given);
    let signal_axes = given.rank() - 1;
    let default = if call.opset < 20 {
        call.int("axis", 1)
    } else {
        -2
    };
    let axis = call.optional_index(2)?.unwrap_or(call.draft.int(default));
    let y = match call
        .number(axis)
        .map(|axis| resolve_axis(axis, given.rank()))
        .transpose()?
    {
        Some(axis) if axis == signal_axes => bail!(
            Invalid,
            "the last axis holds the parts of a number, and cannot be transformed"
        ),
        Some(axis) => along(call, x, axis)?,
        None => {
            let axis = axis.lt(0).select(axis + given.rank(), axis);
            let x = call.require(
                x,
                axis.ge(0) & axis.lt(signal_axes),
                "the axis is out of range",
            );
            along_any(call, x, axis, signal_axes)
        }
    };
    one(y.cast(given.dtype()))
}

pub(super) fn stft<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let given = call.ranked(0, 2)?;
    // PyTorch leaves out the last axis of a real signal.
    let signal = if given.rank() == 2 {
        given.unsqueeze(2)
    } else {
        call.of_rank(0, 3)?
    };
    let signal = checked_parts(call, signal);
    let step = call.index(1)?;
    let window = call.optional_of_rank(2, 1)?;
    let stated = call.optional_index(3)?;
    let length = window
        .map(|window| window.size(0))
        .or(stated)
        .unwrap_or_else(|| signal.size(1));
    let signal = call.require(
        signal,
        step.gt(0) & length.gt(0),
        "expected a frame step and a frame length of 1 or more",
    );
    let signal = call.require(
        signal,
        stated.unwrap_or(length).equal(length),
        "the window is not as long as a frame",
    );

    let count = (signal.size(1) - length + step).maximum(0) / step.maximum(1);
    let starts = call.g.range(count) * step;
    let frames = signal.gather(1, starts.unsqueeze(1) + call.g.range(length));
    let frames = window.map_or(frames, |window| frames * wide(window).unsqueeze(1));
    one(spectrum(frames, call.flag("onesided", true))?.cast(given.dtype()))
}

/// A window, as a function of the Hann window, which keeps its small values right to their own size.
pub(super) fn window<'g>(
    call: &Call<'_, 'g>,
    from_hann: impl Fn(Var<'g>) -> Var<'g>,
) -> Outputs<'g> {
    let dtype = call.dtype("output_datatype", DType::F32)?;
    let exact = working_float(dtype);
    let size = call.index(0)?;
    let period = if call.flag("periodic", true) {
        size
    } else {
        size - 1
    };
    let positions = call.g.range(size);
    let from_edge = positions.minimum(period - positions);
    let sine = (from_edge.cast(exact) / period.cast(exact) * PI).sin();
    one(from_hann(sine * sine).cast(dtype))
}

pub(super) fn hamming<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let [alpha, beta] = if call.opset < 29 {
        [25.0 / 46.0, 21.0 / 46.0]
    } else {
        [call.float("alpha", 0.54), call.float("beta", 0.46)].map(f64::from)
    };
    window(call, |hann| hann * (2.0 * beta) + (alpha - beta))
}

pub(super) fn mel_weights<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    // The corners of the triangles are rounded down to whole bins, which float32 would get wrong.
    let real = |input| call.scalar(call.input(input)?.cast(DType::F64));
    let filters = call.index(0)?;
    let length = call.index(1)?;
    let rate = real(2)?;
    let [low, high] = [real(3)?, real(4)?];
    let [low_mel, high_mel] = [low, high].map(|hertz| (hertz / 700 + 1).log());
    let step = (high_mel - low_mel) / (filters + 2).cast(DType::F64);
    let mels = call.g.range(filters + 2).cast(DType::F64) * step + low_mel;
    let hertz = (mels.exp() - 1) * 700;
    let corners = (hertz * (length + 1).cast(DType::F64) / rate).cast(DType::I64);
    let count = length / 2 + 1;
    let fit = corners.lt(count) & low.ge(0) & low.le(high);
    let corners = call.draft.check(
        corners,
        fit,
        "expected rising edges from 0 to half the sample rate",
    );

    let dtype = call.dtype("output_datatype", DType::F32)?;
    let exact = working_float(dtype);
    let [left, peak, right] = [0, 1, 2].map(|first| corners.slice(0, first, filters + first));
    let bins = call.g.range(count).unsqueeze(1);
    let ratio =
        |part: Var<'g>, whole: Var<'g>| part.maximum(0).cast(exact) / whole.maximum(1).cast(exact);
    let slopes = bins.lt(peak).select(
        ratio(bins - left, peak - left),
        ratio(right - bins, right - peak),
    );
    one(bins.equal(peak).select(1, slopes).cast(dtype))
}
