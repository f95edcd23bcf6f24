//! A value of the one-example program as the batched graph holds it, and the small steps that all rules share.

use unspool_ir::internal::VarInternals;
use unspool_ir::{Dim, Dims, Draft, Op, Operand, Var, error};

use super::Batcher;
use crate::lengths::longest;

/// Axes are always numbered as the example's are, without the batch axis.
#[derive(Clone)]
pub(super) struct Value<'g> {
    pub data: Var<'g>,
    /// Whether `data` has a batch axis.
    pub each: bool,
    /// For each ragged axis, int64 `[batch]`. Even an inactive example's is from 0 to the padded size.
    pub lengths: Vec<Option<Var<'g>>>,
    /// What the one-example program knows of its sizes.
    pub dims: Dims,
}

/// The size of an axis.
#[derive(Clone, Copy)]
pub(super) struct Extent<'g> {
    pub lengths: Option<Var<'g>>,
    pub padded: Var<'g>,
}

impl<'g> Extent<'g> {
    /// `[batch]`, or a scalar for all.
    pub fn size(self) -> Var<'g> {
        self.lengths.unwrap_or(self.padded)
    }
}

/// Whether two sizes of the one-example program are known to be equal.
pub(super) fn same(a: &Dim, b: &Dim) -> bool {
    a == b && *a != Dim::Unknown
}

/// The positions along an axis of a batched tensor of `rank` axes besides the batch's, for broadcasting against it.
pub(super) fn positions(padded: Var<'_>, axis: usize, rank: usize) -> Var<'_> {
    padded.builder().range(padded).widen_to(rank - axis)
}

/// A number for each example, or one for all, for broadcasting against such a tensor.
pub(super) fn column(numbers: Var<'_>, rank: usize) -> Var<'_> {
    if numbers.rank() == 0 {
        numbers
    } else {
        numbers.widen_to(rank + 1)
    }
}

impl<'g> Value<'g> {
    pub fn shared(data: Var<'g>) -> Self {
        Self {
            data,
            each: false,
            lengths: vec![None; data.rank()],
            dims: vec![Dim::Unknown; data.rank()].into(),
        }
    }

    pub fn each(data: Var<'g>, lengths: impl IntoIterator<Item = Option<Var<'g>>>) -> Self {
        let lengths: Vec<_> = lengths.into_iter().collect();
        Self {
            data,
            each: true,
            dims: vec![Dim::Unknown; lengths.len()].into(),
            lengths,
        }
    }

    pub fn rank(&self) -> usize {
        self.lengths.len()
    }

    pub fn is_ragged(&self) -> bool {
        self.lengths.iter().any(Option::is_some)
    }

    /// The axis of `data`.
    pub fn at(&self, axis: usize) -> usize {
        axis + usize::from(self.each)
    }

    pub fn padded(&self, axis: usize) -> Var<'g> {
        self.data.size(self.at(axis))
    }

    pub fn extent(&self, axis: usize) -> Extent<'g> {
        Extent {
            lengths: self.lengths[axis],
            padded: self.padded(axis),
        }
    }

    pub fn size(&self, axis: usize) -> Var<'g> {
        self.lengths[axis].unwrap_or_else(|| self.padded(axis))
    }

    /// Whether the two are known to have one size on an axis, and one vector of lengths if any.
    pub fn shares_size(&self, other: &Self, axis: usize) -> bool {
        same(&self.dims[axis], &other.dims[axis])
            && self.lengths[axis].map(Var::value_id) == other.lengths[axis].map(Var::value_id)
    }

    /// With zeros for the examples that are not `active`. Saying that nothing reads their rows lets
    /// them leave the loop.
    pub fn only_for(self, active: Option<Var<'g>>) -> Self {
        let Some(active) = active else { return self };
        Self {
            data: column(active, self.rank()).select(self.data, 0),
            each: true,
            ..self
        }
    }

    pub fn with(&self, data: Var<'g>) -> Self {
        Self {
            data,
            ..self.clone()
        }
    }

    pub fn with_lengths(mut self, axis: usize, lengths: Option<Var<'g>>) -> Self {
        self.lengths[axis] = lengths;
        self
    }

    pub fn unsqueezed(mut self, axis: usize) -> Self {
        self.data = self.data.unsqueeze(self.at(axis));
        self.lengths.insert(axis, None);
        self.dims.insert(axis, Dim::Fixed(1));
        self
    }

    /// With leading axes of size 1 up to this rank.
    pub fn with_rank(self, rank: usize) -> Self {
        (self.rank()..rank).fold(self, |value, _| value.unsqueezed(0))
    }

    pub fn permuted(&self, order: &[usize]) -> Self {
        let data = self
            .data
            .permute((0..usize::from(self.each)).chain(order.iter().map(|&axis| self.at(axis))));
        let (lengths, dims) = order
            .iter()
            .map(|&axis| (self.lengths[axis], self.dims[axis].clone()))
            .unzip();
        Self {
            data,
            each: self.each,
            lengths,
            dims,
        }
    }

    /// With exactly `size` on an axis that has at least as much. The reshape tells the types so.
    pub fn cut(&self, axis: usize, size: Var<'g>) -> Self {
        let (draft, at) = (Draft::of(size), self.at(axis));
        if draft.dim(self.data, at) == draft.content(size) {
            return self.clone();
        }
        self.with(self.data.slice(at, 0, size).unflatten(at, [size]))
    }

    /// With `size` or more on an axis.
    pub fn at_least(&self, axis: usize, size: Var<'g>) -> Self {
        let (draft, at) = (Draft::of(size), self.at(axis));
        if draft.content(size).at_most(&draft.dim(self.data, at)) {
            return self.clone();
        }
        self.with(
            self.data
                .pad(at, 0, (size - self.padded(axis)).maximum(0), 0),
        )
    }

    pub fn resized(&self, axis: usize, size: Var<'g>) -> Self {
        self.at_least(axis, size).cut(axis, size)
    }

    /// Which elements lie within their example on these axes.
    pub fn within(&self, axes: impl Iterator<Item = usize>) -> Option<Var<'g>> {
        let inside = |axis: usize| {
            self.lengths[axis].map(|lengths| {
                positions(self.padded(axis), axis, self.rank()).lt(column(lengths, self.rank()))
            })
        };
        axes.filter_map(inside)
            .reduce(|all: Var<'g>, one| all & one)
    }

    /// With `filler` in the padding of these axes.
    pub fn filled_on(
        &self,
        axes: impl Iterator<Item = usize>,
        filler: impl Into<Operand<'g>>,
    ) -> Self {
        self.with(
            self.within(axes)
                .map_or(self.data, |inside| inside.select(self.data, filler)),
        )
    }

    pub fn filled(&self, filler: impl Into<Operand<'g>>) -> Self {
        self.filled_on(0..self.rank(), filler)
    }
}

impl<'g> Batcher<'g> {
    /// The value with a batch axis.
    pub(super) fn lifted(&self, value: Value<'g>) -> Value<'g> {
        if value.each {
            return value;
        }
        Value {
            data: self.for_each_example(value.data),
            each: true,
            ..value
        }
    }

    fn for_each_example(&self, shared: Var<'g>) -> Var<'g> {
        match self.draft.definition(shared) {
            // A placeholder stays one, so that its branch's result keeps the other side's type.
            Some((Op::Undefined { dtype, rank }, _)) => self.draft.apply(
                Op::Undefined {
                    dtype,
                    rank: rank + 1,
                },
                &[],
            ),
            Some((check, operands)) if self.draft.is_undefined(shared) => self
                .draft
                .apply(check, &[self.for_each_example(operands[0]), operands[1]]),
            _ if self.draft.ty(shared).ranks().count_ones() > 1 => self.draft.fail(error!(
                Unsupported,
                "cannot batch a shared value whose rank is not known"
            )),
            _ => self.repeated(shared),
        }
    }

    /// A tensor once for each example, on a new first axis.
    pub(super) fn repeated(&self, shared: Var<'g>) -> Var<'g> {
        shared.expand([vec![self.count], shared.sizes()].concat())
    }

    /// With `filler` in the padding and in inactive examples. A shared value gets it if no example is active.
    pub(super) fn filled(
        &self,
        value: &Value<'g>,
        filler: impl Into<Operand<'g>> + Copy,
    ) -> Value<'g> {
        let counts = if value.each {
            self.context
                .active
                .map(|active| column(active, value.rank()))
        } else {
            self.context.any
        };
        let data = value.filled(filler).data;
        value.with(counts.map_or(data, |counts| counts.select(data, filler)))
    }

    /// `value`, or an error unless `holds` for every active example. It is `[batch]`, or a scalar for all.
    pub(super) fn require(&self, value: Value<'g>, holds: Var<'g>, message: &str) -> Value<'g> {
        let holds = if holds.rank() == 0 {
            Value::shared(holds)
        } else {
            Value::each(holds, [])
        };
        value.with(
            self.draft
                .check(value.data, self.filled(&holds, true).data, message),
        )
    }

    /// A value with the `size` that an operator needs on a ragged axis. An active example that is
    /// valid brings that much. But padding of a fixed size that is too short would be refused now,
    /// though no example may ever come here.
    pub(super) fn roomy(&self, value: Value<'g>, axis: usize, size: Var<'g>) -> Value<'g> {
        let is_fixed = self.draft.dim(value.data, value.at(axis)).fixed().is_some();
        if is_fixed && value.lengths[axis].is_some() {
            value.at_least(axis, size)
        } else {
            value
        }
    }

    pub(super) fn known_extent(&self, dim: &Dim) -> Option<Extent<'g>> {
        self.extents
            .iter()
            .find_map(|known| known.get(dim))
            .copied()
    }

    pub(super) fn remember(&mut self, dim: Dim, extent: Extent<'g>) {
        self.extents
            .last_mut()
            .map(|known| known.insert(dim, extent));
    }

    /// The axis that a scalar gives the size of, which the one-example program knows as `dim`.
    pub(super) fn extent(&self, dim: &Dim, size: &Value<'g>) -> Extent<'g> {
        if let Some(size) = dim
            .fixed()
            .map(|size| self.draft.int(size))
            .or((!size.each).then_some(size.data))
        {
            return Extent {
                lengths: None,
                padded: size,
            };
        }
        self.known_extent(dim).unwrap_or_else(|| {
            let lengths = self.filled(size, 0).data;
            let lengths = self
                .draft
                .check(lengths, lengths.ge(0), "a size is negative");
            Extent {
                lengths: Some(lengths),
                padded: longest(lengths),
            }
        })
    }
}
