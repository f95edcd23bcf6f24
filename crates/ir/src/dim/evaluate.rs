//! Turning an expression back into the arithmetic that computes it.

use super::{Atom, Dim};
use crate::{Binary, ValueId};

/// What [`Dim::evaluate`] computes with.
pub trait Arithmetic {
    /// An int64.
    type Number: Clone;

    /// A constant.
    fn number(&mut self, number: i64) -> Self::Number;
    /// The size of a value's axis. A loop's counter counts as the size of its axis 0.
    fn size(&mut self, value: ValueId, axis: usize) -> Option<Self::Number>;
    /// The content of a scalar.
    fn content(&mut self, value: ValueId) -> Option<Self::Number>;
    /// A function of two numbers.
    fn binary(&mut self, function: Binary, a: Self::Number, b: Self::Number) -> Self::Number;
}

impl Atom {
    fn evaluate<A: Arithmetic>(&self, arithmetic: &mut A) -> Option<A::Number> {
        let (function, a, b) = match self {
            Self::Size(value, axis) => return arithmetic.size(*value, *axis),
            Self::Scalar(value, _) => return arithmetic.content(*value),
            Self::Floor(a, divisor) => {
                // `Div` rounds towards zero, so it is given a multiple.
                let a = a.evaluate(arithmetic)?;
                let divisor = arithmetic.number(*divisor);
                let rest = arithmetic.binary(Binary::Mod, a.clone(), divisor.clone());
                (
                    Binary::Div,
                    arithmetic.binary(Binary::Sub, a, rest),
                    divisor,
                )
            }
            Self::Min(a, b) => (
                Binary::Min,
                a.evaluate(arithmetic)?,
                b.evaluate(arithmetic)?,
            ),
            Self::Max(a, b) => (
                Binary::Max,
                a.evaluate(arithmetic)?,
                b.evaluate(arithmetic)?,
            ),
        };
        Some(arithmetic.binary(function, a, b))
    }
}

impl Dim {
    /// Computes the expression in another arithmetic. `None` if it is unknown, or one of its parts.
    pub fn evaluate<A: Arithmetic>(&self, arithmetic: &mut A) -> Option<A::Number> {
        let mut sum = None;
        for (atoms, scale) in self.terms()? {
            let mut product = (scale != 1 || atoms.is_empty()).then(|| arithmetic.number(scale));
            for atom in &atoms {
                let factor = atom.evaluate(arithmetic)?;
                product = Some(match product {
                    Some(product) => arithmetic.binary(Binary::Mul, product, factor),
                    None => factor,
                });
            }
            sum = match sum {
                Some(sum) => Some(arithmetic.binary(Binary::Add, sum, product?)),
                None => product,
            };
        }
        sum
    }
}
