//! Positions in a step's values, as sums of multiples of a kernel's variables. Two that are equal
//! here are equal in every thread, which is how an element is found in a register.

use std::collections::BTreeMap;
use std::fmt;

/// A whole number that a kernel computes. It is never negative.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Variable {
    pub id: usize,
    /// It is less than this.
    pub size: usize,
    /// How many loops are around its definition.
    pub level: usize,
}

impl fmt::Display for Variable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "i{}", self.id)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Position {
    constant: isize,
    /// No factor is 0.
    terms: BTreeMap<Variable, isize>,
}

impl From<usize> for Position {
    fn from(constant: usize) -> Self {
        Self::default().shifted(constant as isize)
    }
}

impl From<Variable> for Position {
    fn from(variable: Variable) -> Self {
        Self {
            constant: 0,
            terms: [(variable, 1)].into(),
        }
    }
}

impl Position {
    pub fn shifted(mut self, by: isize) -> Self {
        self.constant += by;
        self
    }

    /// This plus `factor` times `other`.
    pub fn plus(mut self, other: &Self, factor: isize) -> Self {
        for (&variable, own) in &other.terms {
            *self.terms.entry(variable).or_default() += own * factor;
        }
        self.terms.retain(|_, factor| *factor != 0);
        self.shifted(other.constant * factor)
    }

    pub fn times(&self, factor: usize) -> Self {
        Self::default().plus(self, factor as isize)
    }

    /// How many loops are around the innermost of its variables.
    pub fn level(&self) -> usize {
        self.terms.keys().map(|it| it.level).max().unwrap_or(0)
    }

    /// Bounds on its value, which both count.
    pub fn bounds(&self) -> [isize; 2] {
        let mut bounds = [self.constant; 2];
        for (variable, factor) in &self.terms {
            bounds[usize::from(*factor > 0)] += factor * (variable.size as isize - 1);
        }
        bounds
    }

    /// `[whole, rest]`, such that this is `whole * divisor + rest`, and `rest` is never negative.
    pub fn split(&self, divisor: usize) -> [Self; 2] {
        let divisor = divisor as isize;
        let divisible = self.terms.iter().filter(|(_, it)| *it % divisor == 0);
        let whole = Self {
            constant: 0,
            terms: divisible.map(|(&key, it)| (key, it / divisor)).collect(),
        };
        let rest = self.clone().plus(&whole, -divisor);
        let carried = rest.bounds()[0].div_euclid(divisor);
        [whole.shifted(carried), rest.shifted(-carried * divisor)]
    }

    /// Its value, given that of each variable.
    pub fn at(&self, values: &[usize]) -> usize {
        let terms = self.terms.iter();
        let sum: isize = terms.map(|(it, by)| values[it.id] as isize * by).sum();
        (self.constant + sum) as usize
    }
}

impl fmt::Display for Position {
    /// As WGSL, in which negative numbers wrap.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let term = |(variable, &factor): (&Variable, &isize)| match factor {
            1 => variable.to_string(),
            _ => format!("{}u * {variable}", factor as u32),
        };
        let mut terms: Vec<_> = self.terms.iter().map(term).collect();
        if self.constant != 0 || terms.is_empty() {
            terms.push(format!("{}u", self.constant as u32));
        }
        write!(f, "{}", terms.join(" + "))
    }
}

/// How a variable follows from a position, where no sum can say it.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Derived {
    Quotient(Position, usize),
    Remainder(Position, usize),
    /// How far the nearest of the positions from a first to a last is from the first.
    Within(Position, [usize; 2]),
}

impl Derived {
    pub fn source(&self) -> &Position {
        match self {
            Self::Quotient(source, _) | Self::Remainder(source, _) | Self::Within(source, _) => {
                source
            }
        }
    }

    pub fn size(&self) -> usize {
        match self {
            Self::Quotient(source, divisor) => source.bounds()[1] as usize / divisor + 1,
            Self::Remainder(_, divisor) => *divisor,
            Self::Within(_, [first, last]) => last - first + 1,
        }
    }

    /// Its value, given that of each earlier variable.
    pub fn at(&self, values: &[usize]) -> usize {
        let source = self.source().at(values);
        match *self {
            Self::Quotient(_, divisor) => source / divisor,
            Self::Remainder(_, divisor) => source % divisor,
            Self::Within(_, [first, last]) => source.clamp(first, last) - first,
        }
    }
}

impl fmt::Display for Derived {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Quotient(source, divisor) => write!(f, "({source}) / {divisor}u"),
            Self::Remainder(source, divisor) => write!(f, "({source}) % {divisor}u"),
            Self::Within(source, [first, last]) => {
                write!(f, "clamp({source}, {first}u, {last}u) - {first}u")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_split_position_keeps_its_value_and_has_no_negative_rest() {
        let [outer, inner] = [(0, 3), (1, 4)].map(|(id, size)| Variable { id, size, level: 0 });
        for (outer_factor, inner_factor, divisor) in [(4, 1, 4), (-8, -1, 4), (5, -2, 3), (1, 0, 1)]
        {
            let position = Position::from(23)
                .plus(&outer.into(), outer_factor)
                .plus(&inner.into(), inner_factor);
            let [whole, rest] = position.split(divisor);
            assert!((0..divisor as isize).contains(&rest.bounds()[0]));
            assert_eq!(rest.plus(&whole, divisor as isize), position);
        }
    }
}
