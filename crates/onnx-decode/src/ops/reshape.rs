//! `Reshape`, in whose sizes 0 copies the operand's size and -1 stands for whatever is left.
//!
//! A size that only the run knows may be either. Testing for that hides which size it is from every
//! pass, so the test is left out wherever it can be.

use unspool_ir::internal::VarInternals;
use unspool_ir::{Binary, Dim, Draft, Op, Var};

use super::{Outputs, one};
use crate::call::Call;

/// How many operators are followed back from a size.
const MAX_DEPTH: usize = 6;

pub(super) fn reshape<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let x = call.input(0)?;
    let given = call.scalars(call.input(1)?)?;
    let mut sizes = given.clone();
    if !call.flag("allowzero", false) {
        for (axis, size) in sizes.iter_mut().enumerate().take(x.rank()) {
            if call.number(*size) == Some(0) {
                *size = x.size(axis);
            } else if may_copy(call, x, &given, axis) {
                *size = size.equal(0).select(x.size(axis), *size);
            }
        }
    }
    let has_rest = given.iter().any(|&size| call.draft.content(size).is(-1));
    if !has_rest && given.iter().copied().any(is_data) {
        let others = x.size_product(sizes.iter().map(|size| size.abs()));
        let rest = x.size_product(x.sizes()) / others.maximum(1);
        for (size, _) in sizes
            .iter_mut()
            .zip(given)
            .filter(|(_, given)| is_data(*given))
        {
            *size = size.equal(-1).select(rest, *size);
        }
    }
    one(x.reshape(sizes))
}

/// Whether a size is neither fixed nor computed from other sizes.
fn is_data(size: Var<'_>) -> bool {
    Draft::of(size).content(size).fixed().is_none() && !is_measured(size, MAX_DEPTH)
}

/// Whether a scalar is computed from sizes in a way that cannot give -1.
fn is_measured(scalar: Var<'_>, depth: usize) -> bool {
    let draft = Draft::of(scalar);
    let content = draft.content(scalar);
    content.is_natural() && !content.reads_data()
        || match draft.definition(scalar) {
            Some((Op::Size(_), _)) => true,
            Some((Op::Binary(Binary::Add | Binary::Mul | Binary::Div) | Op::Cast(_), inputs)) => {
                depth > 0 && inputs.iter().all(|&input| is_measured(input, depth - 1))
            }
            _ => false,
        }
}

/// Whether the size for `axis` has to be tested for 0 when the model runs.
fn may_copy<'g>(call: &Call<'_, 'g>, x: Var<'g>, sizes: &[Var<'g>], axis: usize) -> bool {
    let size = call.draft.content(sizes[axis]);
    if let Some(number) = size.fixed() {
        return number == 0;
    }
    if is_data(sizes[axis]) {
        return true;
    }
    let is_positive = |size: &Dim| Dim::Fixed(1).at_most(size);
    let is_zero_too = |other: &Dim| *other == size || other.divide_exactly(&size).is_some();
    let shape = call.draft.shape(x);
    if is_positive(&size) || is_zero_too(&shape[axis]) {
        return false;
    }
    // The operand is then empty, so a copy is either 0 as well, or an invalid shape.
    let only_this_can_be_zero = (0..sizes.len())
        .filter(|&other| other != axis)
        .all(|other| is_positive(&call.draft.content(sizes[other])));
    if only_this_can_be_zero && is_zero_too(&Dim::product(&shape)) {
        return false;
    }
    // In `view(batch, time, -1)` a copy puts the features where time belongs, which a layer cannot
    // take. There 0 stays 0, so that layers keep the sizes that batching and streams rely on.
    !call.importer.reaches_layer(call.node)
}
