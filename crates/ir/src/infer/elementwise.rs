//! Type rules of the elementwise operators, and the arithmetic that they do on symbolic scalars.

use super::{expect_dtype, expect_float};
use crate::dtype::DTypeInternals;
use crate::{Binary, DType, Dim, Dims, Result, Shape, TensorType, Unary, ensure, error};

pub(super) fn broadcast_dim(a: &Dim, b: &Dim) -> Option<Dim> {
    match (a, b) {
        (Dim::Fixed(1), other) | (other, Dim::Fixed(1)) => Some(other.clone()),
        _ if a == b => Some(a.clone()),
        (Dim::Fixed(_), Dim::Fixed(_)) => None,
        (Dim::Fixed(size), _) | (_, Dim::Fixed(size)) => Some(Dim::Fixed(*size)),
        _ => Some(Dim::Unknown),
    }
}

pub(super) fn broadcast(a: &[Dim], b: &[Dim]) -> Option<Dims> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let (outer, inner) = long.split_at(long.len() - short.len());
    outer
        .iter()
        .cloned()
        .map(Some)
        .chain(inner.iter().zip(short).map(|(a, b)| broadcast_dim(a, b)))
        .collect()
}

/// The shape that two actual shapes broadcast to.
pub fn broadcast_sizes(a: &[usize], b: &[usize]) -> Result<Shape> {
    let [x, y] = [a, b].map(|shape| TensorType::concrete(DType::Bool, shape).shape);
    let shape = broadcast(&x, &y).and_then(|dims| dims.iter().map(Dim::size).collect());
    shape.ok_or_else(|| error!(Invalid, "cannot broadcast {a:?} with {b:?}"))
}

fn broadcast_types(a: &TensorType, b: &TensorType) -> Result<Dims> {
    broadcast(&a.shape, &b.shape).ok_or_else(|| error!(Invalid, "cannot broadcast {a} with {b}"))
}

/// Dims wrap as int64 does, so a narrower scalar keeps its content only where that fits.
fn with_value(dtype: DType, shape: Dims, value: Dim) -> TensorType {
    let fits = value.is_within(dtype.value_range());
    let value = if fits && shape.is_empty() && !dtype.is_float() {
        value
    } else {
        Dim::Unknown
    };
    TensorType {
        dtype,
        shape,
        value,
    }
}

fn truth(known_true: bool, known_false: bool) -> Dim {
    if known_true == known_false {
        Dim::Unknown
    } else {
        Dim::Fixed(known_true.into())
    }
}

pub(super) fn unary(function: Unary, [x]: [&TensorType; 1]) -> Result<TensorType> {
    use Unary::*;
    match function {
        Not => expect_dtype(x, DType::Bool, "operand")?,
        Neg | Abs | Sign | Relu => {
            ensure!(
                x.dtype != DType::Bool,
                Invalid,
                "expected numbers, found {x}"
            );
        }
        RoundToBfloat => expect_dtype(x, DType::F32, "operand")?,
        Sqrt | Exp | Log | Erf | Sin | Cos | Atan | Floor | Ceil | Round | Sigmoid | Tanh
        | Softplus | IsNan => {
            expect_float(x)?;
        }
    }
    let value = match function {
        Neg => &Dim::Fixed(0) - &x.value,
        Not => truth(x.value.is(0), x.value.is(1)),
        _ => Dim::Unknown,
    };
    Ok(with_value(
        if function == IsNan {
            DType::Bool
        } else {
            x.dtype
        },
        x.shape.clone(),
        value,
    ))
}

pub(super) fn binary(function: Binary, [a, b]: [&TensorType; 2]) -> Result<TensorType> {
    ensure!(
        a.dtype == b.dtype,
        Invalid,
        "expected operands of one element type, found {a} and {b}"
    );
    if matches!(function, Binary::And | Binary::Or | Binary::Xor) {
        expect_dtype(a, DType::Bool, "operands")?;
    } else if matches!(function, Binary::Draw | Binary::Byte) {
        expect_dtype(a, DType::I64, "operands")?;
    } else {
        ensure!(
            a.dtype != DType::Bool || function == Binary::Equal,
            Invalid,
            "expected numbers, found {a}"
        );
    }
    let shape = broadcast_types(a, b)?;
    let value = if shape.is_empty() {
        binary_value(function, &a.value, &b.value)
    } else {
        Dim::Unknown
    };
    Ok(with_value(
        if function.compares() {
            DType::Bool
        } else {
            a.dtype
        },
        shape,
        value,
    ))
}

fn binary_value(function: Binary, a: &Dim, b: &Dim) -> Dim {
    let below = Dim::is_below;
    match function {
        Binary::Add => a + b,
        Binary::Sub => a - b,
        Binary::Mul => a * b,
        // Cancelling a divisor that comes from data would hide a division by zero.
        Binary::Div if b.reads_data() => Dim::Unknown,
        Binary::Div => a.divide_exactly(b).unwrap_or_else(|| match b.fixed() {
            Some(divisor @ 1..) if a.is_natural() => a.floor_div(divisor),
            _ => Dim::Unknown,
        }),
        Binary::Min => a.least(b),
        Binary::Max => a.greatest(b),
        Binary::Equal => truth(a.at_most(b) && b.at_most(a), below(a, b) || below(b, a)),
        Binary::Less => truth(below(a, b), b.at_most(a)),
        Binary::LessOrEqual => truth(a.at_most(b), below(b, a)),
        Binary::And => truth(a.is(1) && b.is(1), a.is(0) || b.is(0)),
        Binary::Or => truth(a.is(1) || b.is(1), a.is(0) && b.is(0)),
        Binary::Rem | Binary::Mod | Binary::Pow | Binary::Xor | Binary::Draw | Binary::Byte => {
            Dim::Unknown
        }
    }
}

pub(super) fn select([condition, a, b]: [&TensorType; 3]) -> Result<TensorType> {
    expect_dtype(condition, DType::Bool, "condition")?;
    ensure!(
        a.dtype == b.dtype,
        Invalid,
        "expected choices of one element type, found {a} and {b}"
    );
    let shape = broadcast_types(condition, &TensorType::new(a.dtype, broadcast_types(a, b)?))?;
    let value = match condition.value.fixed() {
        Some(0) => b.value.clone(),
        None if a.value != b.value => Dim::Unknown,
        _ => a.value.clone(),
    };
    Ok(with_value(a.dtype, shape, value))
}

pub(super) fn cast(dtype: DType, [x]: [&TensorType; 1]) -> TensorType {
    let value = match dtype {
        DType::Bool => truth(
            x.value.fixed().is_some_and(|number| number != 0),
            x.value.is(0),
        ),
        _ => x.value.clone(),
    };
    with_value(dtype, x.shape.clone(), value)
}
