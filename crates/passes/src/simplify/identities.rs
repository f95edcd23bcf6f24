//! Operators that change nothing, and operands that say nothing.

use unspool_ir::internal::VarInternals;
use unspool_ir::{Binary, Draft, Op, RecurrentOperands, Type, Unary, Var};

/// Whether `value` is known to be all zeros, and is not a named parameter.
pub(super) fn is_zero(value: Var<'_>) -> bool {
    match Draft::of(value).definition(value) {
        Some((Op::Constant(c), _)) => {
            c.name.is_none()
                && c.tensor
                    .to_vec::<f64>()
                    .iter()
                    .all(|&element| element == 0.0)
        }
        Some((Op::Expand | Op::Slice(_), inputs)) => is_zero(inputs[0]),
        _ => false,
    }
}

/// Replaces operands by simpler ones that give the same result.
pub(super) fn absorb<'g>(draft: &'g Draft, op: &mut Op, inputs: &mut Vec<Var<'g>>) {
    match op {
        Op::Reshape => {
            if let Some((Op::Reshape, source)) = draft.definition(inputs[0]) {
                inputs[0] = source[0];
            }
        }
        // Asking the tensor where a size comes from frees the ones between, and lets the question leave a loop.
        Op::Size(axis) => {
            let dim = draft.dim(inputs[0], *axis);
            if let Some((source, Some(source_axis))) = dim.source()
                && draft.is_visible(source)
                && draft.dim(draft.var(source), source_axis) == dim
            {
                (inputs[0], *axis) = (draft.var(source), source_axis);
            }
        }
        Op::Recurrent(layer) => {
            let given = layer.operands(inputs);
            let [h0, c0] = [given.h0, given.c0].map(|state| state.filter(|&state| !is_zero(state)));
            *inputs = layer.list(RecurrentOperands { h0, c0, ..given });
        }
        _ => {}
    }
}

/// An existing value that equals `result`, which is `op` of `inputs`.
pub(super) fn same_as<'g>(op: &Op, inputs: &[Var<'g>], result: Var<'g>) -> Option<Var<'g>> {
    let draft = Draft::of(result);
    let is = |index: usize, number: i64| draft.content(inputs[index]).is(number);
    let through = |inverse: Op| {
        draft
            .definition(inputs[0])
            .filter(|(op, _)| *op == inverse)
            .map(|(_, source)| source[0])
    };
    let candidate = match op {
        Op::Reshape | Op::Expand | Op::AssumeRank(_) | Op::Cast(_) | Op::Concat(_) => inputs[0],
        Op::Transpose(order) if order.is_sorted() => inputs[0],
        Op::Slice(_) if is(3, 1) => inputs[0],
        Op::Check(_) if is(1, 1) => inputs[0],
        Op::Squeeze(axis) => through(Op::Unsqueeze(*axis))?,
        Op::Unsqueeze(axis) => through(Op::Squeeze(*axis))?,
        Op::Unary(Unary::Not) => through(Op::Unary(Unary::Not))?,
        Op::Select if is(0, 1) || inputs[1].value_id() == inputs[2].value_id() => inputs[1],
        Op::Select if is(0, 0) => inputs[2],
        Op::Binary(Binary::And | Binary::Mul | Binary::Div) if is(1, 1) => inputs[0],
        Op::Binary(Binary::Or | Binary::Add | Binary::Sub) if is(1, 0) => inputs[0],
        Op::Binary(Binary::And | Binary::Mul) if is(0, 1) => inputs[1],
        Op::Binary(Binary::Or | Binary::Add) if is(0, 0) => inputs[1],
        _ => return None,
    };
    match (draft.ty(candidate), draft.ty(result)) {
        (Type::Tensor(a), Type::Tensor(b)) if (a.dtype, &a.shape) == (b.dtype, &b.shape) => {
            Some(candidate)
        }
        _ => None,
    }
}
