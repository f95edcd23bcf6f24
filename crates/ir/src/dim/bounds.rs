//! The range of an expression, which says whether computing it can wrap.

use super::{Atom, Dim, Term};
use crate::limits::MAX_SIZE;

/// A product of different sizes is taken to count elements, and so to stay below this. Without
/// that, `batch * time * 64` could overflow, and no reshape of it could be followed.
const MAX_COUNT: i128 = 1 << 40;
/// Sizes with padding added are still sizes.
const MAX_FACTOR_OF_COUNT: i128 = 2 * MAX_SIZE as i128;

/// The least and greatest value. They saturate, far outside int64.
#[derive(Clone, Copy)]
struct Bounds {
    least: i128,
    greatest: i128,
}

impl Bounds {
    const INT64: Self = Self::new(i64::MIN, i64::MAX);

    const fn new(least: i64, greatest: i64) -> Self {
        Self {
            least: least as i128,
            greatest: greatest as i128,
        }
    }

    fn is_within(self, limits: Self) -> bool {
        limits.least <= self.least && self.greatest <= limits.greatest
    }

    fn magnitude(self) -> i128 {
        self.least.saturating_abs().max(self.greatest)
    }

    /// For a function that never falls as either operand rises.
    fn combine(self, other: Self, function: fn(i128, i128) -> i128) -> Self {
        Self {
            least: function(self.least, other.least),
            greatest: function(self.greatest, other.greatest),
        }
    }

    fn times(self, other: Self) -> Self {
        let mut corners = [
            self.least.saturating_mul(other.least),
            self.least.saturating_mul(other.greatest),
            self.greatest.saturating_mul(other.least),
            self.greatest.saturating_mul(other.greatest),
        ];
        corners.sort_unstable();
        Self {
            least: corners[0],
            greatest: corners[3],
        }
    }
}

impl Atom {
    fn bounds(&self) -> Bounds {
        match self {
            Self::Size(..) => Bounds::new(0, MAX_SIZE as i64),
            Self::Scalar(_, (least, greatest)) => Bounds::new(*least, *greatest),
            Self::Floor(a, divisor) => a
                .wrapped_bounds()
                .combine(Bounds::new(*divisor, *divisor), i128::div_euclid),
            Self::Min(a, b) => a.wrapped_bounds().combine(b.wrapped_bounds(), i128::min),
            Self::Max(a, b) => a.wrapped_bounds().combine(b.wrapped_bounds(), i128::max),
        }
    }

    fn reads_data(&self) -> bool {
        matches!(self, Self::Scalar(..)) || self.operands().any(Dim::reads_data)
    }
}

fn term_bounds((atoms, scale): &Term) -> Bounds {
    let mut count = Bounds::new(1, 1);
    let mut rest = Bounds::new(*scale, *scale);
    for (index, atom) in atoms.iter().enumerate() {
        let bounds = atom.bounds();
        let is_size = !atom.reads_data() && bounds.magnitude() <= MAX_FACTOR_OF_COUNT;
        if is_size && !atoms[..index].contains(atom) {
            count = count.times(bounds);
        } else {
            rest = rest.times(bounds);
        }
    }
    rest.times(Bounds {
        least: count.least.max(-MAX_COUNT),
        greatest: count.greatest.min(MAX_COUNT),
    })
}

impl Dim {
    /// The bounds of the expression, if nothing in it wraps.
    fn exact_bounds(&self) -> Option<Bounds> {
        match self {
            Self::Fixed(number) => Some(Bounds::new(*number, *number)),
            Self::Symbolic(sum) => sum.0.iter().try_fold(Bounds::new(0, 0), |total, term| {
                let term = term_bounds(term);
                // A bound that has saturated must not cancel another.
                (term.magnitude() < i128::MAX).then(|| total.combine(term, i128::saturating_add))
            }),
            Self::Unknown => None,
        }
        .filter(|bounds| bounds.is_within(Bounds::INT64))
    }

    fn wrapped_bounds(&self) -> Bounds {
        self.exact_bounds().unwrap_or(Bounds::INT64)
    }

    /// Whether the expression is known to stay within int64, where order and division are those
    /// of ordinary numbers.
    pub(super) fn is_exact(&self) -> bool {
        self.exact_bounds().is_some()
    }

    /// Whether this is known to be from `least` to `greatest`.
    pub fn is_within(&self, (least, greatest): (i64, i64)) -> bool {
        self.wrapped_bounds()
            .is_within(Bounds::new(least, greatest))
    }

    /// Whether this depends on the content of a scalar, and not on sizes alone.
    pub fn reads_data(&self) -> bool {
        self.atoms().any(Atom::reads_data)
    }
}
