//! Running sums, products and log-sums along an axis.

use unspool_ir::{Trip, Var};

use super::{Outputs, one, wide};
use crate::call::Call;

/// `CumSum` or `CumProd`, given the inclusive forward form and the result for no elements.
pub(super) fn cumulative<'g>(
    call: &Call<'_, 'g>,
    identity: i64,
    forward: fn(&Call<'_, 'g>, Var<'g>, usize) -> Var<'g>,
) -> Outputs<'g> {
    let x = call.input(0)?;
    let along = |x: Var<'g>, axis: usize| {
        let flip = |x: Var<'g>| {
            if call.flag("reverse", false) {
                x.reverse(axis)
            } else {
                x
            }
        };
        let shifted = if call.flag("exclusive", false) {
            flip(x)
                .pad(axis, 1, 0, identity)
                .slice(axis, 0, x.size(axis))
        } else {
            flip(x)
        };
        flip(forward(call, shifted, axis))
    };
    let listed = call.listed(&call.scalars(call.input(1)?)?, x.rank())?;
    one(listed
        .into_iter()
        .enumerate()
        .fold(x, |x, (axis, flag)| call.when(flag, x, |x| along(x, axis))))
}

/// Steps along an axis from a state of scalars. `step` gives the next state and a result.
fn running<'g, const N: usize>(
    call: &Call<'_, 'g>,
    x: Var<'g>,
    axis: usize,
    initial: [Var<'g>; N],
    step: impl Fn([Var<'g>; N], Var<'g>) -> ([Var<'g>; N], Var<'g>),
) -> Var<'g> {
    let yes = call.draft.flag(true);
    let others = || {
        (0..x.rank())
            .filter(|&other| other != axis)
            .map(|other| x.size(other))
    };
    let initial = initial.map(|scalar| scalar.expand(others()));
    let outputs = call
        .draft
        .repeat(x.size(axis), yes, &initial, |trip, carried| {
            let (next, row) = step(std::array::from_fn(|at| carried[at]), x.gather(axis, trip));
            Trip {
                condition: yes,
                carried: next.to_vec(),
                collected: vec![row],
            }
        });
    outputs.last().map_or(x, |rows| rows.move_axis(0, axis))
}

pub(super) fn products<'g>(call: &Call<'_, 'g>, given: Var<'g>, axis: usize) -> Var<'g> {
    let x = wide(given);
    let step = |[product]: [Var<'g>; 1], factor| {
        let product = product * factor;
        ([product], product)
    };
    running(call, x, axis, [x.scalar_like(1)], step).cast(given.dtype())
}

/// The state is the largest element so far, and the sum of the exponentials relative to that.
pub(super) fn log_sum_exp<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let given = call.input(0)?;
    let axis = call.axis("axis", 0, given.rank())?;
    let x = wide(given);
    let step = |[earlier, sum]: [Var<'g>; 2], element: Var<'g>| {
        let largest = earlier.maximum(element);
        // The difference of two equal infinities would be NaN.
        let relative = |x: Var<'g>| x.equal(largest).select(1, (x - largest).exp());
        let sum = sum * relative(earlier) + relative(element);
        ([largest, sum], largest + sum.log())
    };
    let initial = [x.scalar_like(f64::NEG_INFINITY), x.scalar_like(0)];
    one(running(call, x, axis, initial, step).cast(given.dtype()))
}
