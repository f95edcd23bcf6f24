//! What a tensor holds, when it is only a view of a scalar or of a range.

use unspool_ir::{Dim, Draft, Op, Tensor, Var};

/// A longer constant is not read to see whether its elements are equal.
const MAX_READ: usize = 1024;

/// The value whose elements are all that `x` holds.
pub(super) fn behind_views(mut x: Var<'_>) -> Var<'_> {
    while let Some((
        Op::Expand | Op::Reshape | Op::Squeeze(_) | Op::Unsqueeze(_) | Op::Transpose(_),
        operands,
    )) = Draft::of(x).definition(x)
    {
        x = operands[0];
    }
    x
}

/// The integer or boolean scalar that every element of `x` is.
pub(super) fn scalar_of(x: Var<'_>) -> Option<Var<'_>> {
    let draft = Draft::of(x);
    if x.dtype().is_float() || draft.ty(x).tensor().is_none() {
        return None;
    }
    let source = behind_views(x);
    if source.rank() == 0 {
        return Some(source);
    }
    let constant = draft.as_constant(source)?.tensor;
    let numbers = (constant.len() <= MAX_READ).then(|| constant.to_vec::<i64>())?;
    let first = *numbers.first()?;
    let is_uniform = numbers.iter().all(|&number| number == first);
    is_uniform.then(|| draft.constant(Tensor::scalar(first).cast(x.dtype())))
}

/// The least and the greatest that an element of `x` can be.
pub(super) fn range_of(x: Var<'_>) -> Option<[Dim; 2]> {
    let draft = Draft::of(x);
    if let Some(scalar) = scalar_of(x) {
        return Some([draft.content(scalar), draft.content(scalar)]);
    }
    let (op, count) = draft.definition(behind_views(x))?;
    (op == Op::Iota).then(|| [Dim::Fixed(0), &draft.content(count[0]) - &Dim::Fixed(1)])
}

/// `x`, broadcast to the shape of `model`.
pub(super) fn like<'g>(x: Var<'g>, model: Var<'g>) -> Var<'g> {
    let draft = Draft::of(x);
    if draft.shape(x) == draft.shape(model) {
        x
    } else {
        x.expand(model.sizes())
    }
}
