//! The parts of the builder that only Unspool's own crates use.

use super::{Builder, Var};
use crate::{Draft, Type, ValueId};

/// What Unspool's crates build with, beyond the builder's own methods.
pub trait BuilderInternals<'g>: Sized {
    /// A builder that adds to this draft.
    fn for_draft(draft: &'g Draft) -> Self;
    /// Nests `leaves` in tuples as `like` is nested.
    fn nest_like(self, like: &Type, leaves: &mut impl Iterator<Item = Var<'g>>) -> Var<'g>;
}

impl<'g> BuilderInternals<'g> for Builder<'g> {
    fn for_draft(draft: &'g Draft) -> Self {
        Self { draft }
    }

    fn nest_like(self, like: &Type, leaves: &mut impl Iterator<Item = Var<'g>>) -> Var<'g> {
        match like {
            Type::Tuple(elements) => self.tuple(
                &elements
                    .iter()
                    .map(|ty| self.nest_like(ty, leaves))
                    .collect::<Vec<_>>(),
            ),
            _ => leaves.next().unwrap_or(self.draft.poison()),
        }
    }
}

/// What Unspool's crates do with a value, beyond its own methods.
pub trait VarInternals: Sized {
    /// Its identity, for side tables. `Var` has no `==`, which would be mistaken for `equal`.
    fn value_id(self) -> ValueId;
    /// Counts a negative axis from the end.
    fn resolve_axis(self, axis: impl TryInto<i64>) -> usize;
    /// The product of int64 scalars of this value's model, which is 1 for none.
    fn size_product(self, sizes: impl IntoIterator<Item = Self>) -> Self;
    /// Appends axes of size 1 up to this rank, so that broadcasting lines up the first axes.
    fn widen_to(self, rank: usize) -> Self;
}

impl VarInternals for Var<'_> {
    fn value_id(self) -> ValueId {
        self.id
    }

    #[track_caller]
    fn resolve_axis(self, axis: impl TryInto<i64>) -> usize {
        self.axis_among(axis, self.rank())
    }

    fn size_product(self, sizes: impl IntoIterator<Item = Self>) -> Self {
        sizes
            .into_iter()
            .reduce(|product, size| product * size)
            .unwrap_or_else(|| self.draft.int(1))
    }

    fn widen_to(self, rank: usize) -> Self {
        (self.rank()..rank).fold(self, |value, axis| value.unsqueeze(axis))
    }
}
