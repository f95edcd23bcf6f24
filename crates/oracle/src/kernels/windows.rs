//! Products, convolution and pooling, each as a sum over strided views.

use unspool_ir::{
    Binary, Layout, Pooling, Reduction, Result, Shape, Stored, Tensor, Window, for_each_run,
    try_for_each_run, with_stored,
};

use super::Poll;
use super::elementwise::Number;

/// Multiplications between polls.
const POLL_WORK: usize = 1 << 22;

/// `sums += a * b` over three equally shaped views. The first has stride 0 on the axes that are summed.
fn accumulate<T: Number>(
    views: [&Layout; 3],
    sums: &mut [T],
    a: &[T],
    b: &[T],
    poll: Poll,
) -> Result<()> {
    let add_product = |sum: &mut T, a, b| {
        *sum = T::arithmetic(Binary::Add, *sum, T::arithmetic(Binary::Mul, a, b))
    };
    let mut unpolled = 0;
    try_for_each_run(views, |run| {
        match run.strides {
            [1, step, 0] if step > 0 => {
                let (row, factor) = (a[run.starts[1]..].chunks(step as usize), b[run.starts[2]]);
                sums[run.starts[0]..][..run.len]
                    .iter_mut()
                    .zip(row)
                    .for_each(|(sum, a)| add_product(sum, a[0], factor));
            }
            _ => {
                for (sum, (x, y)) in run.positions(0).zip(run.positions(1).zip(run.positions(2))) {
                    add_product(&mut sums[sum], a[x], b[y]);
                }
            }
        }
        unpolled += run.len;
        if unpolled >= POLL_WORK {
            unpolled = 0;
            poll()?;
        }
        Ok(())
    })
}

pub(super) fn matmul(
    transposed: [bool; 2],
    inputs: &[&Tensor],
    shape: &[usize],
    poll: Poll,
) -> Result<Tensor> {
    let rank = shape.len();
    let [a, b] =
        [0, 1].map(|index| Layout::dense(inputs[index].shape()).matrices(transposed[index]));
    // Axes: [..., row, depth, column].
    let sums = Layout::dense(shape).with_axis(rank - 1, a.shape[a.shape.len() - 1], 0);
    let a = a.with_axis(a.shape.len(), 1, 0).broadcast(&sums.shape);
    let b = b.with_axis(b.shape.len() - 2, 1, 0).broadcast(&sums.shape);
    with_stored!(inputs[0].dtype(), T => {
        let mut values = vec![T::default(); shape.iter().product()];
        accumulate([&sums, &b, &a], &mut values, T::view(inputs[1]), T::view(inputs[0]), poll)?;
        Ok(T::tensor(inputs[0].dtype(), shape, values))
    })
}

/// `x` with a window's padding around it.
fn padded<T: Stored>(x: &Tensor, window: &Window, padding: T) -> Result<Tensor> {
    if window.pads.iter().all(|&pads| pads == (0, 0)) {
        return Ok(x.clone());
    }
    let mut shape = Shape::from_slice(x.shape());
    shape[2..]
        .iter_mut()
        .zip(&window.pads)
        .for_each(|(size, (before, after))| *size += before + after);
    let pads = window.pads.iter().zip(2..);
    let inside = pads.fold(Layout::dense(&shape), |view, (pads, axis)| {
        view.narrowed(axis, pads.0, x.shape()[axis])
    });
    let mut result = Tensor::zeros(x.dtype(), &shape)?;
    T::view_mut(&mut result).fill(padding);
    Layout::dense(x.shape()).copy(T::view(x), &inside, T::view_mut(&mut result));
    Ok(result)
}

pub(super) fn conv<T: Number>(
    window: &Window,
    groups: usize,
    inputs: &[&Tensor],
    shape: &[usize],
    poll: Poll,
) -> Result<Tensor> {
    let (x, weights) = (padded(inputs[0], window, T::default())?, inputs[1]);
    let (filters, channels, kernel) =
        (shape[1] / groups, weights.shape()[1], &weights.shape()[2..]);
    let axes = kernel.len();
    let mut values = match inputs.get(2) {
        Some(bias) => {
            let spread = (0..axes).fold(Layout::dense(bias.shape()), |view, _| {
                view.with_axis(1, 1, 0)
            });
            spread.broadcast(shape).collect(T::view(bias))
        }
        None => vec![T::default(); shape.iter().product()],
    };
    // Axes: [batch, group, filter, channel, kernel..., position...].
    let by_group = |view: &Layout, axis: usize, size: usize| {
        view.narrowed(axis, 0, size)
            .with_axis(axis, groups, view.strides[axis] * size as isize)
    };
    let summed = [channels].into_iter().chain(kernel.iter().copied()).rev();
    let sums = summed.fold(by_group(&Layout::dense(shape), 1, filters), |view, size| {
        view.with_axis(3, size, 0)
    });
    let windows = Layout::dense(x.shape()).windows(window, &shape[2..], kernel);
    let windows = windows.permuted((0..2).chain(2 + axes..2 + 2 * axes).chain(2..2 + axes));
    let windows = by_group(&windows, 1, channels).with_axis(2, filters, 0);
    let taps = by_group(&Layout::dense(weights.shape()), 0, filters);
    let taps = (0..axes)
        .fold(taps, |view, _| view.with_axis(view.shape.len(), 1, 0))
        .broadcast(&sums.shape);
    accumulate(
        [&sums, &windows, &taps],
        &mut values,
        T::view(&x),
        T::view(weights),
        poll,
    )?;
    Ok(T::tensor(x.dtype(), shape, values))
}

pub(super) fn pool(
    kind: Pooling,
    kernel: &[usize],
    window: &Window,
    x: &Tensor,
    shape: &[usize],
) -> Result<Tensor> {
    let reduction = if kind == Pooling::Max {
        Reduction::Max
    } else {
        Reduction::Sum
    };
    let rank = shape.len();
    with_stored!(x.dtype(), T => {
        let identity = T::view(&reduction.identity(x.dtype()))[0];
        let x = padded(x, window, identity)?;
        let windows = Layout::dense(x.shape()).windows(window, &shape[2..], kernel);
        let windows = windows.permuted((0..2).chain(rank..rank + kernel.len()).chain(2..rank));
        let totals = kernel.iter().rev().fold(Layout::dense(shape), |view, &size| view.with_axis(2, size, 0));
        let (source, mut values) = (T::view(&x), vec![identity; shape.iter().product()]);
        for_each_run([&totals, &windows], |run| {
            for (to, from) in run.positions(0).zip(run.positions(1)) {
                values[to] = T::combine(reduction, values[to], source[from]);
            }
        });
        if kind == Pooling::Mean {
            let count = T::from_i64(kernel.iter().product::<usize>() as i64);
            values.iter_mut().for_each(|value| *value = T::arithmetic(Binary::Div, *value, count));
        }
        Ok(T::tensor(x.dtype(), shape, values))
    })
}
