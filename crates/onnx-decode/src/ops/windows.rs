//! The window that convolution and pooling share, as a node's attributes describe it. Padding that
//! depends on the input's size becomes an explicit pad before the window.

use unspool_ir::limits::MAX_SIZE;
use unspool_ir::{Operand, Result, Var, Window, bail, ensure};

use crate::call::Call;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum AutoPad {
    Explicit,
    /// The output is the input's size times or divided by the stride.
    Same {
        odd_first: bool,
    },
}

/// An attribute of `count` numbers from `least` on, which is also their default.
pub(super) fn sizes(call: &Call, name: &str, count: usize, least: usize) -> Result<Vec<usize>> {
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

pub(super) fn stated_kernel(call: &Call, axes: usize) -> Result<Vec<usize>> {
    call.required_ints("kernel_shape")?;
    sizes(call, "kernel_shape", axes, 1)
}

pub(super) fn window(call: &Call, x: Var) -> Result<(Window, AutoPad)> {
    let axes = x.rank() - 2;
    ensure!(
        axes <= 3,
        Unsupported,
        "windows over {axes} axes are not supported; 1, 2 and 3 are"
    );
    let mut pads = sizes(call, "pads", 2 * axes, 0)?;
    let mode = call.text("auto_pad", "NOTSET");
    let auto = match mode.as_str() {
        "NOTSET" | "" | "VALID" => AutoPad::Explicit,
        "SAME_UPPER" => AutoPad::Same { odd_first: false },
        "SAME_LOWER" => AutoPad::Same { odd_first: true },
        other => bail!(Invalid, "'{other}' is not a value of auto_pad"),
    };
    if mode == "VALID" || auto != AutoPad::Explicit {
        pads.fill(0);
    }
    let window = Window {
        strides: sizes(call, "strides", axes, 1)?,
        dilations: sizes(call, "dilations", axes, 1)?,
        pads: (0..axes)
            .map(|axis| (pads[axis], pads[axes + axis]))
            .collect(),
    };
    Ok((window, auto))
}

/// Padding before and after an axis, known only when the model runs.
pub(super) type Extra<'g> = Option<(Var<'g>, Var<'g>)>;

/// What `SAME` padding adds to each axis: in `window` where the stride is 1, and else in the result.
pub(super) fn same_padding<'g>(
    x: Var<'g>,
    window: &mut Window,
    kernel: &[usize],
    odd_first: bool,
) -> Vec<Extra<'g>> {
    let pad = |axis: usize| {
        let span = window.span(axis, kernel[axis]);
        let stride = window.strides[axis];
        if stride == 1 {
            let before = (span - 1 + usize::from(odd_first)) / 2;
            window.pads[axis] = (before, span - 1 - before);
            return None;
        }
        let size = x.size(axis + 2);
        let windows = (size + (stride - 1)) / stride;
        let total = ((windows - 1) * stride + span - size).maximum(0);
        let before = (total + i64::from(odd_first)) / 2;
        Some((before, total - before))
    };
    (0..kernel.len()).map(pad).collect()
}

pub(super) fn padded<'g>(
    x: Var<'g>,
    extra: &[Extra<'g>],
    value: impl Into<Operand<'g>> + Copy,
) -> Var<'g> {
    extra.iter().zip(2..).fold(x, |x, (extra, axis)| {
        extra.map_or(x, |(before, after)| x.pad(axis, before, after, value))
    })
}
