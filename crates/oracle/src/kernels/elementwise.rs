//! Elementwise kernels, and the arithmetic on single numbers that the other kernels share.

use unspool_ir::internal::DTypeInternals;
use unspool_ir::{
    Binary, Class, DType, Layout, Op, Reduction, Result, Stored, Tensor, Unary, ensure,
    for_each_run, with_stored,
};

/// Arithmetic on a stored type. Integers wrap, and a NaN spreads through `Min` and `Max`.
pub trait Number: Stored {
    /// Any function but a comparison.
    fn arithmetic(function: Binary, a: Self, b: Self) -> Self;

    /// One step of a reduction.
    #[inline(always)]
    fn combine(reduction: Reduction, a: Self, b: Self) -> Self {
        Self::arithmetic(reduction.binary(), a, b)
    }

    /// This value as the integer type `dtype` holds it.
    #[inline(always)]
    fn wrapped(self, _: DType) -> Self {
        self
    }
}

macro_rules! float {
    ($type:ty) => {
        impl Number for $type {
            #[inline(always)]
            fn arithmetic(function: Binary, a: Self, b: Self) -> Self {
                match function {
                    Binary::Add => a + b,
                    Binary::Sub => a - b,
                    Binary::Mul => a * b,
                    Binary::Div => a / b,
                    Binary::Rem => a % b,
                    Binary::Mod => match a % b {
                        0.0 => Self::copysign(0.0, b),
                        rest if (rest < 0.0) != (b < 0.0) => rest + b,
                        rest => rest,
                    },
                    Binary::Pow if b == 2.0 => a * a,
                    Binary::Pow => a.powf(b),
                    Binary::Min if a < b || a.is_nan() => a,
                    Binary::Max if a > b || a.is_nan() => a,
                    Binary::Min | Binary::Max => b,
                    // The type rule gives floats none of these, or the caller compares for itself.
                    Binary::Equal | Binary::Less | Binary::LessOrEqual => b,
                    Binary::And | Binary::Or | Binary::Xor | Binary::Draw | Binary::Byte => b,
                }
            }
        }
    };
}

float!(f32);
float!(f64);

impl Number for i64 {
    #[inline(always)]
    fn arithmetic(function: Binary, a: Self, b: Self) -> Self {
        match function {
            Binary::Add => a.wrapping_add(b),
            Binary::Sub => a.wrapping_sub(b),
            Binary::Mul => a.wrapping_mul(b),
            Binary::Div => a.wrapping_div(b),
            Binary::Rem => a.wrapping_rem(b),
            Binary::Mod => match a.wrapping_rem(b) {
                rest if rest != 0 && (rest < 0) != (b < 0) => rest + b,
                rest => rest,
            },
            Binary::Pow => integer_power(a, b),
            Binary::Byte => a >> (8 * (b & 7)) & 0xff,
            Binary::Draw => super::random::draw(a, b),
            Binary::Min => a.min(b),
            Binary::Max => a.max(b),
            // The type rule gives integers none of these, or the caller compares for itself.
            Binary::Equal
            | Binary::Less
            | Binary::LessOrEqual
            | Binary::And
            | Binary::Or
            | Binary::Xor => a.max(b),
        }
    }

    #[inline(always)]
    fn wrapped(self, dtype: DType) -> Self {
        dtype.wrapped(self)
    }
}

/// Wraps. A negative exponent gives the reciprocal, rounded towards zero.
#[inline]
fn integer_power(base: i64, exponent: i64) -> i64 {
    if exponent < 0 && base.unsigned_abs() != 1 {
        return 0;
    }
    // Squares and multiplies, from the highest bit.
    (0..64).rev().fold(1_i64, |power, bit| {
        let is_set = exponent.unsigned_abs() >> bit & 1 == 1;
        let factor = if is_set { base } else { 1 };
        power.wrapping_mul(power).wrapping_mul(factor)
    })
}

impl Number for bool {
    #[inline(always)]
    fn arithmetic(function: Binary, a: Self, b: Self) -> Self {
        match function {
            Binary::And | Binary::Mul | Binary::Min => a & b,
            Binary::Xor => a ^ b,
            _ => a | b,
        }
    }
}

/// A function of an integer, before it is wrapped into its type, or of a boolean as 0 or 1.
#[inline]
pub fn integer_unary(function: Unary, x: i64) -> i64 {
    match function {
        Unary::Neg => x.wrapping_neg(),
        Unary::Abs => x.wrapping_abs(),
        Unary::Relu => x.max(0),
        _ => real_function(function, x as f64) as i64,
    }
}

/// An elementwise operator on integers and booleans whose result is of `dtype`. `None` for anything
/// else, and for a division by zero.
pub fn integer_function(op: &Op, dtype: DType, operands: &[i64]) -> Option<i64> {
    let result = match (op, operands) {
        _ if dtype.is_float() => return None,
        (Op::Unary(function), &[x]) => integer_unary(*function, x),
        (Op::Binary(function), &[_, 0]) if function.divides() => return None,
        (Op::Binary(Binary::Equal), &[a, b]) => (a == b).into(),
        (Op::Binary(Binary::Less), &[a, b]) => (a < b).into(),
        (Op::Binary(Binary::LessOrEqual), &[a, b]) => (a <= b).into(),
        (Op::Binary(function), &[a, b]) if dtype == DType::Bool => {
            bool::arithmetic(*function, a != 0, b != 0).into()
        }
        (Op::Binary(function), &[a, b]) => i64::arithmetic(*function, a, b),
        (Op::Select, &[condition, yes, no]) => {
            if condition != 0 {
                yes
            } else {
                no
            }
        }
        (Op::Cast(DType::Bool), &[x]) => (x != 0).into(),
        (Op::Cast(_), &[x]) => x,
        _ => return None,
    };
    Some(dtype.wrapped(result))
}

/// A function of a float.
#[inline]
pub fn real_function(function: Unary, x: f64) -> f64 {
    match function {
        Unary::Neg => -x,
        Unary::Abs => x.abs(),
        Unary::Sign if x == 0.0 => 0.0,
        Unary::Sign => x.signum(),
        Unary::Relu => f64::arithmetic(Binary::Max, x, 0.0),
        Unary::Sqrt => x.sqrt(),
        Unary::Exp => x.exp(),
        Unary::Log => x.ln(),
        Unary::Erf => libm::erf(x),
        Unary::Sin => x.sin(),
        Unary::Cos => x.cos(),
        Unary::Atan => x.atan(),
        Unary::Floor => x.floor(),
        Unary::Ceil => x.ceil(),
        Unary::Round => x.round_ties_even(),
        Unary::RoundToBfloat => half::bf16::from_f32(x as f32).into(),
        Unary::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        Unary::Tanh => x.tanh(),
        Unary::Softplus => x.max(0.0) + (-x.abs()).exp().ln_1p(),
        Unary::IsNan => x.is_nan().into(),
        Unary::Not => (x == 0.0).into(),
    }
}

fn map<T: Stored, U: Stored>(x: &Tensor, dtype: DType, function: impl Fn(T) -> U) -> Tensor {
    U::tensor(
        dtype,
        x.shape(),
        T::view(x).iter().map(|&value| function(value)).collect(),
    )
}

pub(super) fn unary(function: Unary, x: &Tensor) -> Tensor {
    let dtype = x.dtype();
    match function {
        _ if dtype.is_integer() => map(x, dtype, |value| {
            dtype.wrapped(integer_unary(function, value))
        }),
        Unary::IsNan => {
            with_stored!(dtype, T => map(x, DType::Bool, |value: T| value.convert::<f64>().is_nan()))
        }
        _ => {
            with_stored!(dtype, T => map(x, dtype, |value: T| T::from_f64(real_function(function, value.convert()))))
        }
    }
}

fn zip<T: Stored, U: Stored>(
    a: &Tensor,
    b: &Tensor,
    shape: &[usize],
    function: impl Fn(T, T) -> U,
) -> Vec<U> {
    let (x, y) = (T::view(a), T::view(b));
    if a.shape() == b.shape() {
        return x.iter().zip(y).map(|(&x, &y)| function(x, y)).collect();
    }
    let mut values = Vec::with_capacity(shape.iter().product());
    let views = [a, b].map(|operand| Layout::dense(operand.shape()).broadcast(shape));
    for_each_run(views.each_ref(), |run| {
        let (x, y) = (&x[run.starts[0]..], &y[run.starts[1]..]);
        match run.strides {
            [1, 0] => values.extend(x[..run.len].iter().map(|&x| function(x, y[0]))),
            [0, 1] => values.extend(y[..run.len].iter().map(|&y| function(x[0], y))),
            _ => values.extend(x[..run.len].iter().zip(y).map(|(&x, &y)| function(x, y))),
        }
    });
    values
}

fn binary_on<T: Number>(function: Binary, a: &Tensor, b: &Tensor, shape: &[usize]) -> Tensor {
    let dtype = a.dtype();
    let compared = |values| bool::tensor(DType::Bool, shape, values);
    // One loop for each function, so that the compiler can vectorise it.
    macro_rules! arithmetic {
        ($($name:ident)*) => {
            match function {
                Binary::Equal => compared(zip(a, b, shape, |x: T, y| x == y)),
                Binary::Less => compared(zip(a, b, shape, |x: T, y| x < y)),
                Binary::LessOrEqual => compared(zip(a, b, shape, |x: T, y| x <= y)),
                $(Binary::$name => {
                    T::tensor(dtype, shape, zip(a, b, shape, |x, y| T::arithmetic(Binary::$name, x, y).wrapped(dtype)))
                })*
            }
        };
    }
    arithmetic!(Add Sub Mul Div Rem Mod Pow Min Max And Or Xor Draw Byte)
}

pub(super) fn binary(function: Binary, a: &Tensor, b: &Tensor, shape: &[usize]) -> Result<Tensor> {
    if function.divides() && a.dtype().storage_class() == Class::Integer && !shape.contains(&0) {
        ensure!(
            !i64::view(b).contains(&0),
            Invalid,
            "integer division by zero"
        );
    }
    Ok(with_stored!(a.dtype(), T => binary_on::<T>(function, a, b, shape)))
}

pub(super) fn select(condition: &Tensor, yes: &Tensor, no: &Tensor, shape: &[usize]) -> Tensor {
    let views = [condition, yes, no].map(|operand| Layout::dense(operand.shape()).broadcast(shape));
    let flags = bool::view(condition);
    with_stored!(yes.dtype(), T => {
        let (sides, mut values) = ([T::view(yes), T::view(no)], Vec::with_capacity(shape.iter().product()));
        for_each_run(views.each_ref(), |run| {
            let side = usize::from(!flags[run.starts[0]]);
            if run.strides[0] == 0 && run.strides[1 + side] == 1 {
                values.extend_from_slice(&sides[side][run.starts[1 + side]..][..run.len]);
            } else {
                let positions = run.positions(0).zip(run.positions(1).zip(run.positions(2)));
                values.extend(positions.map(|(at, (yes, no))| if flags[at] { sides[0][yes] } else { sides[1][no] }));
            }
        });
        T::tensor(yes.dtype(), shape, values)
    })
}
