//! Symbolic integers: what is known, before a run, about a size or an integer scalar.
//!
//! A [`Dim`] is a polynomial over atoms in a normal form, so `time * 8 / 8` and `time + 4 - 4` both equal `time`.
//! Equal dims are equal at run time; unequal ones may be too. Anything complicated becomes [`Dim::Unknown`].
//!
//! A dim stands for the int64 that wrapping arithmetic gives. Sums and products obey the usual laws
//! even so. Order and division do not, and are reasoned about only where nothing can wrap.

mod bounds;
mod evaluate;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::{Add, Mul, Sub};
use std::sync::Arc;

pub use evaluate::Arithmetic;

use crate::dtype::DTypeInternals;
use crate::{DType, ValueId};

/// Keeps the cost of every operation on dims constant.
const MAX_WEIGHT: usize = 40;

/// An integer, as far as it is known.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Dim {
    /// This number.
    Fixed(i64),
    /// An expression of other sizes and scalars.
    Symbolic(Polynomial),
    /// Anything. A graph never stores this: it gives each unknown an atom of its own.
    Unknown,
}

/// A sum of terms, sorted by their factors.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Polynomial(Arc<Vec<Term>>);

/// Sorted factors and a coefficient.
type Term = (Vec<Atom>, i64);

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Atom {
    /// The size of a value's n-th axis (counted through the elements of a tuple).
    Size(ValueId, usize),
    /// The content of a scalar, and the range of its element type.
    Scalar(ValueId, (i64, i64)),
    Floor(Dim, i64),
    Min(Dim, Dim),
    Max(Dim, Dim),
}

impl Atom {
    fn operands(&self) -> impl Iterator<Item = &Dim> {
        match self {
            Self::Size(..) | Self::Scalar(..) => [None, None],
            Self::Floor(a, _) => [Some(a), None],
            Self::Min(a, b) | Self::Max(a, b) => [Some(a), Some(b)],
        }
        .into_iter()
        .flatten()
    }

    fn is_natural(&self) -> bool {
        match self {
            Self::Size(..) => true,
            Self::Scalar(_, (least, _)) => *least >= 0,
            Self::Floor(..) | Self::Min(..) => self.operands().all(Dim::is_natural),
            Self::Max(..) => self.operands().any(Dim::is_natural),
        }
    }

    fn into_dim(self) -> Dim {
        let unknown = self.operands().any(|operand| *operand == Dim::Unknown);
        if unknown {
            Dim::Unknown
        } else {
            Dim::from_terms([(vec![self], Some(1))])
        }
    }
}

impl Dim {
    pub(crate) fn size_of(value: ValueId, axis: usize) -> Self {
        Atom::Size(value, axis).into_dim()
    }

    pub(crate) fn value_of(value: ValueId, dtype: DType) -> Self {
        Atom::Scalar(value, dtype.value_range()).into_dim()
    }

    /// The number, if it is known.
    pub fn fixed(&self) -> Option<i64> {
        if let Self::Fixed(number) = self {
            Some(*number)
        } else {
            None
        }
    }

    /// The number, if it is known and not negative.
    pub fn size(&self) -> Option<usize> {
        self.fixed().and_then(|number| number.try_into().ok())
    }

    /// Whether this is known to be `number`.
    pub fn is(&self, number: i64) -> bool {
        self.fixed() == Some(number)
    }

    /// Whether this is known not to be negative.
    pub fn is_natural(&self) -> bool {
        self.has_no_negative_term() && self.is_exact()
    }

    fn has_no_negative_term(&self) -> bool {
        match self {
            Self::Fixed(number) => *number >= 0,
            Self::Symbolic(sum) => sum
                .0
                .iter()
                .all(|(atoms, scale)| *scale > 0 && atoms.iter().all(Atom::is_natural)),
            Self::Unknown => false,
        }
    }

    /// Whether the two are known to differ.
    pub fn differs(&self, other: &Self) -> bool {
        matches!((self, other), (Self::Fixed(a), Self::Fixed(b)) if a != b)
    }

    fn atoms(&self) -> impl Iterator<Item = &Atom> {
        let terms = if let Self::Symbolic(sum) = self {
            sum.0.as_slice()
        } else {
            &[]
        };
        terms.iter().flat_map(|(atoms, _)| atoms)
    }

    /// Whether this mentions the size or content of a value for which `test` holds.
    pub fn mentions(&self, test: &impl Fn(ValueId) -> bool) -> bool {
        self.atoms().any(|atom| match atom {
            Atom::Size(value, _) | Atom::Scalar(value, _) => test(*value),
            compound => compound.operands().any(|operand| operand.mentions(test)),
        })
    }

    /// Whether `other`, a plain size, occurs in this expression.
    pub fn contains(&self, other: &Self) -> bool {
        let Some(wanted) = other.atoms().next() else {
            return false;
        };
        self.atoms()
            .any(|atom| atom == wanted || atom.operands().any(|operand| operand.contains(other)))
    }

    /// The value that this is exactly one size of (with the axis), or the content of.
    pub fn source(&self) -> Option<(ValueId, Option<usize>)> {
        match self.only_atom()? {
            Atom::Size(value, axis) => Some((*value, Some(*axis))),
            Atom::Scalar(value, _) => Some((*value, None)),
            Atom::Floor(..) | Atom::Min(..) | Atom::Max(..) => None,
        }
    }

    /// `n` if this is `max(n, 0)`, and else this. As a number of trips, the two are the same.
    pub fn unclamped(&self) -> &Self {
        match self.only_atom() {
            Some(Atom::Max(zero, count)) if zero.is(0) => count,
            _ => self,
        }
    }

    fn only_atom(&self) -> Option<&Atom> {
        let Self::Symbolic(sum) = self else {
            return None;
        };
        match sum.0.as_slice() {
            [(atoms, 1)] if atoms.len() == 1 => atoms.first(),
            _ => None,
        }
    }

    fn weight(&self) -> usize {
        1 + self
            .atoms()
            .map(|atom| 1 + atom.operands().map(Self::weight).sum::<usize>())
            .sum::<usize>()
    }

    fn terms(&self) -> Option<Vec<Term>> {
        match self {
            Self::Fixed(number) => Some(vec![(vec![], *number)]),
            Self::Symbolic(sum) => Some(sum.0.to_vec()),
            Self::Unknown => None,
        }
    }

    /// A coefficient of `None` has overflowed.
    fn from_terms(terms: impl IntoIterator<Item = (Vec<Atom>, Option<i64>)>) -> Self {
        let mut sums = BTreeMap::<Vec<Atom>, i64>::new();
        for (mut atoms, scale) in terms {
            atoms.sort();
            let sum = sums.entry(atoms).or_default();
            let Some(total) = scale.and_then(|scale| sum.checked_add(scale)) else {
                return Self::Unknown;
            };
            *sum = total;
        }
        let terms: Vec<Term> = sums.into_iter().filter(|(_, scale)| *scale != 0).collect();
        let dim = match terms.as_slice() {
            [] => Self::Fixed(0),
            [(atoms, number)] if atoms.is_empty() => Self::Fixed(*number),
            _ => Self::Symbolic(Polynomial(Arc::new(terms))),
        };
        if dim.weight() > MAX_WEIGHT {
            Self::Unknown
        } else {
            dim
        }
    }

    /// The quotient, if `divisor` is known to divide this exactly.
    pub fn divide_exactly(&self, divisor: &Self) -> Option<Self> {
        if !self.is_exact() || !divisor.is_exact() {
            return None;
        }
        let (terms, divisor_terms) = (self.terms()?, divisor.terms()?);
        let [(factors, divisor_scale)] = divisor_terms.as_slice() else {
            // A sum divides only its own multiples.
            let multiple = terms[0]
                .1
                .checked_div(divisor_terms[0].1)
                .map(Self::Fixed)?;
            return (divisor * &multiple == *self).then_some(multiple);
        };
        let quotients = terms.into_iter().map(|(mut atoms, scale)| {
            for factor in factors {
                atoms.remove(atoms.iter().position(|atom| atom == factor)?);
            }
            (scale.checked_rem(*divisor_scale)? == 0)
                .then(|| (atoms, scale.checked_div(*divisor_scale)))
        });
        quotients.collect::<Option<Vec<_>>>().map(Self::from_terms)
    }

    /// Division by a positive number, rounding down.
    pub fn floor_div(&self, divisor: i64) -> Self {
        if let Self::Fixed(number) = self {
            return Self::Fixed(number.div_euclid(divisor));
        }
        if divisor == 1 {
            return self.clone();
        }
        let undivided = || Atom::Floor(self.clone(), divisor).into_dim();
        let Some(terms) = self.terms().filter(|_| self.is_exact()) else {
            return undivided();
        };
        // Whole multiples leave the quotient, so that (w - 1) / 2 + 1 equals (w + 1) / 2.
        let part = |of: fn(i64, i64) -> i64| {
            Self::from_terms(
                terms
                    .iter()
                    .map(|(atoms, scale)| (atoms.clone(), Some(of(*scale, divisor)))),
            )
        };
        match part(i64::rem_euclid) {
            Self::Fixed(_) => part(i64::div_euclid),
            rest if rest.is_exact() => {
                &part(i64::div_euclid) + &Atom::Floor(rest, divisor).into_dim()
            }
            _ => undivided(),
        }
    }

    /// Whether this is known to be at most `other`.
    pub fn at_most(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Fixed(a), Self::Fixed(b)) => a <= b,
            (Self::Symbolic(a), Self::Symbolic(b)) if a == b => true,
            _ => self.is_exact() && other.is_exact() && (other - self).has_no_negative_term(),
        }
    }

    /// Whether this is known to be less than `other`.
    pub(crate) fn is_below(&self, other: &Self) -> bool {
        let next = self + &Self::Fixed(1);
        self.is_exact() && next.is_exact() && next.at_most(other)
    }

    fn choose(&self, other: &Self, least: bool) -> Self {
        let (a, b) = if self <= other {
            (self, other)
        } else {
            (other, self)
        };
        match (a.at_most(b), b.at_most(a)) {
            (false, false) if least => Atom::Min(a.clone(), b.clone()).into_dim(),
            (false, false) => Atom::Max(a.clone(), b.clone()).into_dim(),
            (a_is_less, _) => if a_is_less == least { a } else { b }.clone(),
        }
    }

    /// The smaller of the two.
    pub fn least(&self, other: &Self) -> Self {
        self.choose(other, true)
    }

    /// The larger of the two.
    pub fn greatest(&self, other: &Self) -> Self {
        self.choose(other, false)
    }

    /// The product of all `dims`.
    pub fn product<'a>(dims: impl IntoIterator<Item = &'a Self>) -> Self {
        dims.into_iter()
            .fold(Self::Fixed(1), |product, dim| &product * dim)
    }

    /// Writes the expression, asking `name` what to call a value's size on an axis, or (with no axis) its content.
    pub fn render(&self, name: &impl Fn(ValueId, Option<usize>) -> String) -> String {
        let Some(terms) = self.terms() else {
            return "?".into();
        };
        let term = |(atoms, scale): &Term| {
            let factors = atoms.iter().map(|atom| match atom {
                Atom::Size(value, axis) => name(*value, Some(*axis)),
                Atom::Scalar(value, _) => name(*value, None),
                Atom::Floor(a, divisor) => format!("floor({}, {divisor})", a.render(name)),
                Atom::Min(a, b) => format!("min({}, {})", a.render(name), b.render(name)),
                Atom::Max(a, b) => format!("max({}, {})", a.render(name), b.render(name)),
            });
            let scale = (*scale != 1 || atoms.is_empty()).then(|| scale.to_string());
            scale
                .into_iter()
                .chain(factors)
                .collect::<Vec<_>>()
                .join("*")
        };
        terms
            .iter()
            .rev()
            .map(term)
            .collect::<Vec<_>>()
            .join("+")
            .replace("+-", "-")
    }
}

impl From<usize> for Dim {
    fn from(size: usize) -> Self {
        i64::try_from(size).map_or(Self::Unknown, Self::Fixed)
    }
}

impl Add for &Dim {
    type Output = Dim;

    fn add(self, other: Self) -> Dim {
        if let (Dim::Fixed(a), Dim::Fixed(b)) = (self, other) {
            return a.checked_add(*b).map_or(Dim::Unknown, Dim::Fixed);
        }
        let (Some(a), Some(b)) = (self.terms(), other.terms()) else {
            return Dim::Unknown;
        };
        Dim::from_terms(
            a.into_iter()
                .chain(b)
                .map(|(atoms, scale)| (atoms, Some(scale))),
        )
    }
}

impl Sub for &Dim {
    type Output = Dim;

    fn sub(self, other: Self) -> Dim {
        self + &(other * &Dim::Fixed(-1))
    }
}

impl Mul for &Dim {
    type Output = Dim;

    fn mul(self, other: Self) -> Dim {
        if let (Dim::Fixed(a), Dim::Fixed(b)) = (self, other) {
            return a.checked_mul(*b).map_or(Dim::Unknown, Dim::Fixed);
        }
        let (Some(a), Some(b)) = (self.terms(), other.terms()) else {
            return Dim::Unknown;
        };
        Dim::from_terms(a.iter().flat_map(|x| {
            b.iter()
                .map(|y| ([&x.0[..], &y.0].concat(), x.1.checked_mul(y.1)))
        }))
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.fixed() {
            Some(number) => write!(f, "{number}"),
            None => f.write_str("?"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn time() -> Dim {
        Dim::size_of(ValueId(0), 0)
    }

    #[test]
    fn equal_expressions_have_one_form() {
        let [one, eight] = [1, 8].map(Dim::Fixed);
        assert_eq!((&time() * &eight).divide_exactly(&eight), Some(time()));
        assert_eq!(
            (&time() * &eight).divide_exactly(&time()),
            Some(eight.clone())
        );
        assert_eq!(
            &(&time() - &one).floor_div(2) + &one,
            (&time() + &one).floor_div(2)
        );
        assert_eq!(
            (&(&time() + &one) * &eight).divide_exactly(&(&time() + &one)),
            Some(eight)
        );
        assert_eq!(time().greatest(&Dim::Fixed(0)), time());
    }

    #[test]
    fn nothing_is_claimed_that_may_be_false() {
        assert_eq!(time().divide_exactly(&Dim::Fixed(2)), None);
        assert_ne!(time().least(&Dim::Fixed(5)), time());
        assert!(!(&time() - &Dim::Fixed(1)).is_natural());
        assert_eq!(&Dim::Fixed(i64::MAX) + &Dim::Fixed(1), Dim::Unknown);
        assert_eq!(Dim::Unknown.least(&Dim::Unknown), Dim::Unknown);
    }

    #[test]
    fn what_may_wrap_is_neither_ordered_nor_divided() {
        let [one, two] = [1, 2].map(Dim::Fixed);
        let data = Dim::value_of(ValueId(1), DType::I64);
        assert_eq!(&(&data + &one) - &one, data);
        assert!(!data.at_most(&(&data + &one)));
        assert!(!data.is_below(&(&data + &one)));
        assert_eq!((&data * &two).divide_exactly(&two), None);
        assert_ne!((&data * &two).floor_div(2), data);
        assert!(!(&time() * &Dim::Fixed(1 << 40)).is_natural());
        assert!(!Dim::product(&[time(), time(), time()]).is_natural());

        let narrow = Dim::value_of(ValueId(1), DType::I32);
        assert!(narrow.is_below(&(&narrow + &one)));
        let count = Dim::product(&[time(), Dim::size_of(ValueId(0), 1), Dim::Fixed(512)]);
        assert!(count.is_natural());
    }
}
