//! Operators that run faster than those that a model names, and that an export should not show.

use unspool_ir::{Binary, Draft, Op, Var, Window};

use super::identities::is_zero;

/// Whether an elementwise operator on a value can run at the end of the product that it comes from.
fn follows_product(draft: &Draft, value: Var) -> bool {
    let is_product = |op: &Op| matches!(op, Op::Conv { .. } | Op::MatMul { .. });
    let comes_from_product = |&value: &Var| {
        draft
            .definition(value)
            .is_some_and(|(op, _)| is_product(&op))
    };
    draft.definition(value).is_some_and(|(op, operands)| {
        is_product(&op) || op.is_elementwise() && operands.iter().any(comes_from_product)
    })
}

/// Moves an activation ahead of a view that stands between it and a product, so that the two fuse.
fn activate_first<'g>(draft: &'g Draft, op: &mut Op, inputs: &mut Vec<Var<'g>>) {
    let is_view = |op: &Op| {
        matches!(
            op,
            Op::Unsqueeze(_) | Op::Squeeze(_) | Op::Transpose(_) | Op::Reshape
        )
    };
    if let Some((view, mut operands)) = draft.definition(inputs[0])
        && is_view(&view)
        && follows_product(draft, operands[0])
    {
        operands[0] = draft.apply(std::mem::replace(op, view), &operands[..1]);
        *inputs = operands;
    }
}

/// Takes a known element of joined tensors from the one that it is in.
fn pick_from_part<'g>(draft: &'g Draft, axis: usize, inputs: &mut [Var<'g>]) -> Option<()> {
    let (Op::Concat(joined), parts) = draft.definition(inputs[0])? else {
        return None;
    };
    let is_scalar = inputs[1].rank() == 0;
    let mut index = draft
        .content(inputs[1])
        .size()
        .filter(|_| joined == axis && is_scalar)?;
    for part in parts {
        let size = draft.dim(part, axis).size()?;
        if index < size {
            inputs.copy_from_slice(&[part, draft.int(index as i64)]);
            break;
        }
        index -= size;
    }
    Some(())
}

pub(super) fn absorb<'g>(draft: &'g Draft, op: &mut Op, inputs: &mut Vec<Var<'g>>) {
    match op {
        Op::Unary(_) => activate_first(draft, op, inputs),
        Op::Gather(axis) => _ = pick_from_part(draft, *axis, inputs),
        Op::Binary(Binary::Pow) => {
            let exponent = draft.as_constant(inputs[1]).map(|it| it.tensor);
            if exponent.is_some_and(|it| it.shape().is_empty() && it.to_vec::<f64>() == [2.0]) {
                *op = Op::Binary(Binary::Mul);
                inputs[1] = inputs[0];
            }
        }
        Op::Conv { window, .. } => while absorb_padding(draft, window, &mut inputs[0]).is_some() {},
        _ => {}
    }
}

/// Lets a convolution add the zeros around `x` for itself, with no copy of a ragged batch.
fn absorb_padding<'g>(draft: &'g Draft, window: &mut Window, x: &mut Var<'g>) -> Option<()> {
    let (Op::Concat(axis @ 2..), parts) = draft.definition(*x)? else {
        return None;
    };
    let zeros = |part| draft.dim(part, axis).size().filter(|_| is_zero(part));
    let (before, inner, after) = match parts[..] {
        [before, inner, after] => (zeros(before)?, inner, zeros(after)?),
        [before, inner] if zeros(before).is_some() => (zeros(before)?, inner, 0),
        [inner, after] => (0, inner, zeros(after)?),
        _ => return None,
    };
    window.pads[axis - 2].0 += before;
    window.pads[axis - 2].1 += after;
    *x = inner;
    Some(())
}
