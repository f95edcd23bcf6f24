//! Sequences, which are lists, and optionals.
//!
//! An optional is a tuple of a flag and a list. For a tensor the list has one element or none, so an
//! empty optional needs no rank. For a sequence it is that sequence, in a tuple of its own.

use unspool_ir::{DType, ListOp, Op, Result, Trip, Type, Var, bail};

use super::slicing::{PIECES_DO_NOT_ADD_UP, pieces};
use super::{Outputs, one};
use crate::call::{Call, resolve_axis};
use crate::tensors::dtype;

/// A list operator whose input `position` is an optional integer.
pub(super) fn positioned<'g>(call: &Call<'_, 'g>, op: ListOp, position: usize) -> Outputs<'g> {
    let mut operands = (0..position)
        .map(|index| call.input(index))
        .collect::<Result<Vec<_>>>()?;
    operands.extend(call.optional_index(position)?);
    one(call.draft.apply(Op::List(op), &operands))
}

pub(super) fn join<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let (list, new_axis) = (call.input(0)?, call.flag("new_axis", false));
    let Type::List(_, Some(shape)) = call.draft.ty(list) else {
        bail!(
            Invalid,
            "expected a list of tensors, found {}",
            call.draft.ty(list)
        )
    };
    let axis = resolve_axis(
        call.required_int("axis")?,
        shape.len() + usize::from(new_axis),
    )?;
    one(call
        .draft
        .apply(Op::List(ListOp::Join { axis, new_axis }), &[list]))
}

fn list_of<'g>(call: &Call<'_, 'g>, dtype: DType, elements: &[Var<'g>]) -> Var<'g> {
    call.draft.apply(Op::List(ListOp::Make(dtype)), elements)
}

pub(super) fn erase<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let position = call.optional_index(1)?.unwrap_or(call.draft.int(-1));
    one(call
        .draft
        .apply(Op::List(ListOp::Erase), &[call.input(0)?, position]))
}

fn appended<'g>(call: &Call<'_, 'g>, list: Var<'g>, element: Var<'g>) -> Var<'g> {
    call.draft.apply(Op::List(ListOp::Insert), &[list, element])
}

pub(super) fn split<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let x = call.input(0)?;
    let axis = call.axis("axis", 0, x.rank())?;
    match call.optional(1).map(|sizes| sizes.cast(DType::I64)) {
        None => one(split_evenly(call, x, axis, call.draft.int(1))),
        Some(width) if width.rank() == 0 => one(split_evenly(call, x, axis, call.scalar(width)?)),
        Some(sizes) if call.draft.dim(sizes, 0).size().is_some() => {
            let pieces = pieces(call, x, axis, call.scalars(sizes)?);
            one(list_of(call, x.dtype(), &pieces))
        }
        Some(sizes) => split_in_loop(call, x, axis, sizes),
    }
}

/// Into pieces of one `width`, of which the last may be shorter.
fn split_evenly<'g>(call: &Call<'_, 'g>, x: Var<'g>, axis: usize, width: Var<'g>) -> Var<'g> {
    let unstack = |x: Var<'g>| {
        call.draft
            .apply(Op::List(ListOp::Unstack), &[x.move_axis(axis, 0)])
    };
    if call.number(width) == Some(1) {
        // ONNX ignores `keepdims` beside a size, but PyTorch's `unbind` and ONNX Runtime do not.
        let keeps_axis = call.flag("keepdims", true);
        return unstack(if keeps_axis { x.unsqueeze(axis + 1) } else { x });
    }
    let x = call.require(x, width.gt(0), "expected pieces of size 1 or more");
    let count = x.size(axis) / width.maximum(1);
    let end = count * width;
    let whole = unstack(x.slice(axis, 0, end).unflatten(axis, [count, width]));
    let has_rest = end.lt(x.size(axis));
    if call.draft.content(has_rest).is(0) {
        return whole;
    }
    call.when(has_rest, whole, |list| {
        appended(call, list, x.slice(axis, end, i64::MAX))
    })
}

/// By a vector of sizes whose length only the run knows.
fn split_in_loop<'g>(call: &Call<'_, 'g>, x: Var<'g>, axis: usize, sizes: Var<'g>) -> Outputs<'g> {
    let fit = sizes.sum(0).equal(x.size(axis)) & sizes.min(0).ge(0);
    let x = call.draft.check(x, fit, PIECES_DO_NOT_ADD_UP);
    let ends = sizes.cumsum(0);
    let yes = call.draft.flag(true);
    let empty = list_of(call, x.dtype(), &[]);
    let add_piece = |trip: Var<'g>, carried: &[Var<'g>]| {
        let end = ends.gather(0, trip);
        let piece = x.slice(axis, end - sizes.gather(0, trip), end);
        Trip {
            condition: yes,
            carried: vec![appended(call, carried[0], piece)],
            collected: vec![],
        }
    };
    Ok(call.draft.repeat(sizes.size(0), yes, &[empty], add_piece))
}

/// The content of an empty optional of the type that the node states.
fn empty_content<'g>(call: &Call<'_, 'g>) -> Result<Var<'g>> {
    let stated = call.ty("type")?;
    let inside_optional = stated.optional.as_ref().and_then(|it| it.element.as_ref());
    let ty = inside_optional.unwrap_or(stated);
    let element = ty.sequence.as_ref().and_then(|it| it.element.as_ref());
    let Some(tensor) = &element.unwrap_or(ty).tensor else {
        bail!(
            Unsupported,
            "expected the type of a tensor, or of a sequence of them"
        )
    };
    let empty = list_of(call, dtype(tensor.elem_type.into())?, &[]);
    Ok(if element.is_some() {
        call.g.tuple(&[empty])
    } else {
        empty
    })
}

pub(super) fn optional<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let given = call.optional(0);
    let content = match given {
        Some(list) if matches!(call.draft.ty(list), Type::List(..)) => call.g.tuple(&[list]),
        Some(tensor) => list_of(call, tensor.dtype(), &[tensor]),
        None => empty_content(call)?,
    };
    one(call.g.tuple(&[call.draft.flag(given.is_some()), content]))
}

pub(super) fn has_element<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    one(match call.optional(0) {
        Some(optional) if optional.tuple_len().is_some() => optional.get(0),
        plain => call.draft.flag(plain.is_some()),
    })
}

pub(super) fn get_element<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let optional = call.input(0)?;
    if optional.tuple_len().is_none() {
        return one(optional);
    }
    let content = optional.get(1);
    let first = call.require(call.draft.int(0), optional.get(0), "the optional is empty");
    one(if content.tuple_len().is_some() {
        content.get(first)
    } else {
        call.draft.apply(Op::List(ListOp::At), &[content, first])
    })
}
