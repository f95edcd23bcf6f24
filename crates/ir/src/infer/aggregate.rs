//! Type rules of the operators that take or give something other than plain tensors of known rank.

use super::{expect_dtype, natural, scalar};
use crate::limits::MAX_DEPTH;
use crate::{DType, Dim, Dims, ListOp, Op, Result, TensorType, TupleOp, Type, bail, ensure};

/// Tuples of tuples can double in size with each node.
const MAX_TUPLE_PARTS: usize = 10_000;

/// `None` if the node works on plain tensors.
pub(super) fn infer(op: &Op, inputs: &[&Type]) -> Result<Option<Vec<Type>>> {
    Ok(Some(match (op, inputs) {
        (Op::Tuple(op), _) => vec![tuple(*op, inputs)?],
        (Op::List(op), _) => vec![list(*op, inputs)?],
        (Op::Rank, [Type::Unranked(..)]) => {
            vec![Type::Tensor(TensorType::scalar(DType::I64, Dim::Unknown))]
        }
        (Op::AssumeRank(rank), [Type::Unranked(dtype, _)]) => {
            vec![Type::Tensor(TensorType::new(
                *dtype,
                vec![Dim::Unknown; *rank],
            ))]
        }
        (Op::Pack, [Type::Tensor(x), Type::Tensor(lengths)]) => {
            expect_dtype(lengths, DType::I64, "lengths")?;
            let fits =
                x.rank() >= 2 && lengths.rank() == 1 && !lengths.shape[0].differs(&x.shape[1]);
            ensure!(
                fits,
                Invalid,
                "expected [time, batch, ...] and lengths [batch], found {x} and {lengths}"
            );
            vec![Type::Packed(x.clone())]
        }
        (Op::Unpack, [Type::Packed(x), Type::Tensor(padding), total @ ..]) if x.rank() >= 2 => {
            ensure!(
                padding.dtype == x.dtype && padding.rank() == 0,
                Invalid,
                "cannot pad {x} with {padding}"
            );
            let mut padded = x.clone();
            padded.shape[0] = match total {
                [Type::Tensor(total)] => natural(total)?,
                _ => Dim::Unknown,
            };
            vec![
                Type::Tensor(padded),
                Type::Tensor(TensorType::new(DType::I64, [x.shape[1].clone()])),
            ]
        }
        (Op::Pack | Op::Unpack, _) => return mismatch(inputs),
        _ => return Ok(None),
    }))
}

fn mismatch<T>(inputs: &[&Type]) -> Result<T> {
    bail!(
        Invalid,
        "cannot take ({})",
        inputs
            .iter()
            .map(ToString::to_string)
            .collect::<Vec<_>>()
            .join(", ")
    )
}

fn tuple(op: TupleOp, inputs: &[&Type]) -> Result<Type> {
    match (op, inputs) {
        (TupleOp::Make, _) => {
            let tuple = Type::Tuple(inputs.iter().copied().cloned().collect());
            let (depth, parts) = tuple.extent();
            ensure!(
                depth <= MAX_DEPTH,
                Limit,
                "tuples nest deeper than the limit of {MAX_DEPTH}"
            );
            ensure!(
                parts <= MAX_TUPLE_PARTS,
                Limit,
                "a tuple has more parts than the limit of {MAX_TUPLE_PARTS}"
            );
            Ok(tuple)
        }
        (TupleOp::Get(index), [Type::Tuple(elements)]) => match elements.get(index) {
            Some(element) => Ok(element.clone()),
            None => bail!(
                Invalid,
                "index {index} is out of range for a tuple of {}",
                elements.len()
            ),
        },
        (TupleOp::Choose, [tuple @ Type::Tuple(elements), Type::Tensor(index)])
            if !elements.is_empty() =>
        {
            scalar(index)?;
            match elements
                .iter()
                .try_fold(elements[0].clone(), |all, element| all.join(element))
            {
                Ok(common) if !has_unranked(&common) => Ok(common),
                _ => bail!(
                    Invalid,
                    "a run-time index needs elements of one type and rank, found {tuple}"
                ),
            }
        }
        _ => mismatch(inputs),
    }
}

fn has_unranked(ty: &Type) -> bool {
    match ty {
        Type::Tuple(elements) => elements.iter().any(has_unranked),
        other => matches!(other, Type::Unranked(..)),
    }
}

fn list(op: ListOp, inputs: &[&Type]) -> Result<Type> {
    let with = |list: Type, element: &Type| match element {
        Type::Tensor(x) => list.join(&Type::List(x.dtype, Some(x.shape.clone()))),
        other => mismatch(&[other]),
    };
    let element = |dtype: &DType, shape: Dims| Ok(Type::Tensor(TensorType::new(*dtype, shape)));
    match (op, inputs) {
        (ListOp::Make(dtype), _) => inputs
            .iter()
            .copied()
            .try_fold(Type::List(dtype, None), with),
        (ListOp::Insert, [list @ Type::List(..), new]) => with((*list).clone(), new),
        (ListOp::Insert, [list @ Type::List(..), new, Type::Tensor(position)]) => {
            scalar(position)?;
            with((*list).clone(), new)
        }
        (ListOp::At, [Type::List(dtype, Some(shape)), Type::Tensor(position)]) => {
            scalar(position)?;
            element(dtype, shape.clone())
        }
        (ListOp::Erase, [list @ Type::List(_, Some(_)), Type::Tensor(position)]) => {
            scalar(position)?;
            Ok((*list).clone())
        }
        (ListOp::Unstack, [Type::Tensor(x)]) if x.rank() > 0 => {
            Ok(Type::List(x.dtype, Some(x.shape[1..].into())))
        }
        (ListOp::Length, [Type::List(..)]) => element(&DType::I64, Dims::new()),
        (ListOp::Join { axis, new_axis }, [Type::List(dtype, Some(shape))])
            if axis < shape.len() + usize::from(new_axis) =>
        {
            let mut shape = shape.clone();
            if !new_axis {
                shape.remove(axis);
            }
            shape.insert(axis, Dim::Unknown);
            element(dtype, shape)
        }
        _ => mismatch(inputs),
    }
}
