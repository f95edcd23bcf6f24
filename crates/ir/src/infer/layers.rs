//! Type rules of products, convolution and pooling.

use super::elementwise::broadcast;
use super::{expect_dtype, expect_float, expect_shape};
use crate::limits::MAX_SIZE;
use crate::{DType, Dim, Result, TensorType, Window, bail, ensure};

pub(super) fn matmul(
    transpose_a: bool,
    transpose_b: bool,
    [a, b]: [&TensorType; 2],
) -> Result<TensorType> {
    let ([a_outer @ .., m, k], [b_outer @ .., k2, n]) = (&a.shape[..], &b.shape[..]) else {
        bail!(Invalid, "expected matrices, found {a} and {b}")
    };
    let (m, k) = if transpose_a { (k, m) } else { (m, k) };
    let (k2, n) = if transpose_b { (n, k2) } else { (k2, n) };
    ensure!(
        !k.differs(k2),
        Invalid,
        "cannot multiply {a} by {b}: expected {k2} features, found {k}"
    );
    let Some(mut shape) =
        broadcast(a_outer, b_outer).filter(|_| a.dtype == b.dtype && a.dtype != DType::Bool)
    else {
        bail!(Invalid, "cannot multiply {a} by {b}")
    };
    shape.push(m.clone());
    shape.push(n.clone());
    Ok(TensorType::new(a.dtype, shape))
}

/// The result's shape when a window of `kernel` moves over `x` and gives `channels`.
fn windowed(x: &TensorType, channels: &Dim, kernel: &[Dim], window: &Window) -> Result<TensorType> {
    let axes = kernel.len();
    expect_float(x)?;
    ensure!(
        axes > 0 && x.rank() == axes + 2,
        Invalid,
        "expected [batch, channels] and {axes} more axes, found {x}"
    );
    ensure!(
        axes <= 3,
        Unsupported,
        "windows over {axes} axes are not supported; 1, 2 and 3 are"
    );
    let complete = [
        window.strides.len(),
        window.dilations.len(),
        window.pads.len(),
    ] == [axes; 3];
    let positive = window
        .strides
        .iter()
        .chain(&window.dilations)
        .all(|step| (1..=MAX_SIZE).contains(step));
    let bounded = window
        .pads
        .iter()
        .all(|&(before, after)| before.max(after) <= MAX_SIZE);
    ensure!(
        complete && positive && bounded,
        Invalid,
        "{window:?} does not describe a window over {axes} axes"
    );
    let mut result = TensorType::new(x.dtype, [x.shape[0].clone(), channels.clone()]);
    for (axis, taps) in kernel.iter().enumerate() {
        ensure!(
            !taps.is(0),
            Invalid,
            "the window is empty on axis {}",
            axis + 2
        );
        let one = Dim::Fixed(1);
        let span = &(&(taps - &one) * &window.dilations[axis].into()) + &one;
        let padded = &x.shape[axis + 2] + &(window.pads[axis].0 + window.pads[axis].1).into();
        let room = &padded - &span;
        let fits = room.fixed().is_none_or(|room| room >= 0);
        ensure!(
            fits,
            Invalid,
            "axis {} of {x} is too short for a window of {span}",
            axis + 2
        );
        result
            .shape
            .push(&room.floor_div(window.strides[axis] as i64) + &one);
    }
    Ok(result)
}

pub(super) fn conv(window: &Window, groups: usize, inputs: &[&TensorType]) -> Result<TensorType> {
    let ([x, w] | [x, w, _]) = inputs else {
        bail!(Invalid, "expected 2 or 3 operands, found {}", inputs.len())
    };
    let [filters, channels, kernel @ ..] = &w.shape[..] else {
        bail!(Invalid, "expected filters, found {w}")
    };
    expect_dtype(w, x.dtype, "weights")?;
    let result = windowed(x, filters, kernel, window)?;
    let divisible = (1..=MAX_SIZE).contains(&groups)
        && filters.size().is_none_or(|filters| filters % groups == 0);
    ensure!(
        divisible,
        Invalid,
        "cannot split {filters} filters into {groups} groups"
    );
    let expected = channels * &groups.into();
    ensure!(
        !x.shape[1].differs(&expected),
        Invalid,
        "expected {expected} channels, found {} in {x}",
        x.shape[1]
    );
    if let Some(bias) = inputs.get(2) {
        expect_shape(bias, x.dtype, &[filters], "bias")?;
    }
    Ok(result)
}

pub(super) fn pool(kernel: &[usize], window: &Window, [x]: [&TensorType; 1]) -> Result<TensorType> {
    let kernel: Vec<Dim> = kernel.iter().map(|&size| size.into()).collect();
    windowed(x, x.shape.get(1).unwrap_or(&Dim::Unknown), &kernel, window)
}
