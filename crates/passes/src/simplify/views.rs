//! Lets an operator read past the transposes, broadcasts and axes of size 1 that made its operands.

use unspool_ir::{Dim, Draft, Op, Var};

pub(super) fn merge_transposes<'g>(draft: &'g Draft, op: &mut Op, inputs: &mut Vec<Var<'g>>) {
    if let Op::Transpose(outer) = op
        && let Some((Op::Transpose(inner), source)) = draft.definition(inputs[0])
    {
        outer.iter_mut().for_each(|axis| *axis = inner[*axis]);
        *inputs = source;
    }
}

/// A vector's product, once batched, is a stack of one-row matrices. Their rows are better off as one matrix.
pub(super) fn merge_rows<'g>(draft: &'g Draft, op: &mut Op, inputs: &mut Vec<Var<'g>>) {
    if let Op::Squeeze(axis @ 1..) = *op
        && let Some((
            product @ Op::MatMul {
                transpose_a: false, ..
            },
            factors,
        )) = draft.definition(inputs[0])
        && let Some((Op::Unsqueeze(inserted), rows)) = draft.definition(factors[0])
        && (inserted, factors[0].rank(), factors[1].rank()) == (axis, axis + 2, 2)
    {
        (*op, *inputs) = (product, vec![rows[0], factors[1]]);
    }
}

/// A product can swap the last two axes of an operand by itself.
pub(super) fn fold_transposes<'g>(draft: &'g Draft, op: &mut Op, inputs: &mut [Var<'g>]) {
    let Op::MatMul {
        transpose_a,
        transpose_b,
    } = op
    else {
        return;
    };
    for (input, transposed) in inputs.iter_mut().zip([transpose_a, transpose_b]) {
        if let Some((Op::Transpose(order), source)) = draft.definition(*input)
            && let [outer @ .., row, column] = &order[..]
            && outer.iter().copied().eq(0..outer.len())
            && row > column
        {
            (*input, *transposed) = (source[0], !*transposed);
        }
    }
}

/// Each size that an `Expand` gives must still come from some operand.
pub(super) fn drop_expands<'g>(draft: &'g Draft, inputs: &mut [Var<'g>]) {
    for index in 0..inputs.len() {
        let Some((Op::Expand, source)) = draft.definition(inputs[index]) else {
            continue;
        };
        let wanted = draft.shape(inputs[index]);
        let shapes: Vec<_> = (0..inputs.len())
            .map(|at| draft.shape(if at == index { source[0] } else { inputs[at] }))
            .collect();
        let covered = |(back, dim): (usize, &Dim)| {
            shapes
                .iter()
                .any(|shape| shape.iter().rev().nth(back) == Some(dim))
        };
        if wanted.iter().rev().enumerate().all(covered) {
            inputs[index] = source[0];
        }
    }
}
