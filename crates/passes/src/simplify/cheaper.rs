//! Operators that run faster than those that a model names, and that an export should not show.

use unspool_ir::{Binary, Draft, Op, Var};

use super::identities::is_zero;

pub(super) fn absorb<'g>(draft: &'g Draft, op: &mut Op, inputs: &mut [Var<'g>]) {
    match op {
        Op::Binary(Binary::Pow) => {
            let exponent = draft.as_constant(inputs[1]).map(|it| it.tensor);
            if exponent.is_some_and(|it| it.shape().is_empty() && it.to_vec::<f64>() == [2.0]) {
                *op = Op::Binary(Binary::Mul);
                inputs[1] = inputs[0];
            }
        }
        // A convolution pads for itself, with no copy of a ragged batch.
        Op::Conv { window, .. } => {
            while let Some((Op::Concat(axis @ 2..), parts)) = draft.definition(inputs[0]) {
                let zeros = |part| {
                    is_zero(part)
                        .then(|| draft.dim(part, axis).size())
                        .flatten()
                };
                let (before, x, after) = match parts[..] {
                    [before, x, after] => (zeros(before), x, zeros(after)),
                    [before, x] if zeros(before).is_some() => (zeros(before), x, Some(0)),
                    [x, after] => (Some(0), x, zeros(after)),
                    _ => return,
                };
                let (Some(before), Some(after)) = (before, after) else {
                    return;
                };
                window.pads[axis - 2].0 += before;
                window.pads[axis - 2].1 += after;
                inputs[0] = x;
            }
        }
        _ => {}
    }
}
