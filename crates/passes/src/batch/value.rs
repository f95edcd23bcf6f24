//! A value of the one-example program as the batched graph holds it, and the small steps that all rules share.

use unspool_ir::internal::VarInternals;
use unspool_ir::{Dim, Dims, Draft, Op, Operand, Type, Var, error};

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
    /// An axis that has one size in all examples.
    pub fn even(size: Var<'g>) -> Self {
        Self {
            lengths: None,
            padded: size,
        }
    }

    pub fn ragged(lengths: Var<'g>, padded: Var<'g>) -> Self {
        Self {
            lengths: Some(lengths),
            padded,
        }
    }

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

/// A tensor whose example's axes have these extents.
pub(super) fn with_extents<'g>(data: Var<'g>, extents: &[Extent<'g>]) -> Value<'g> {
    Value::each(data, extents.iter().map(|extent| extent.lengths))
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

    /// A scalar of the example, given as `[batch]`, or as a scalar for all.
    pub fn of_numbers(numbers: Var<'g>) -> Self {
        if numbers.rank() == 0 {
            Self::shared(numbers)
        } else {
            Self::each(numbers, [])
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

    /// Whether the two are made of the same tensors.
    pub fn is_same(&self, other: &Self) -> bool {
        let id = |lengths: &Option<Var>| lengths.map(Var::value_id);
        self.data.value_id() == other.data.value_id()
            && self.lengths.iter().map(id).eq(other.lengths.iter().map(id))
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
        let batch = 0..usize::from(self.each);
        let own = order.iter().map(|&axis| self.at(axis));
        let data = self.data.permute(batch.chain(own));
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
        let missing = (size - self.padded(axis)).maximum(0);
        self.with(self.data.pad(at, 0, missing, 0))
    }

    /// With exactly `size` on an axis, whether that is more or less than it has.
    pub fn resized(&self, axis: usize, size: Var<'g>) -> Self {
        self.at_least(axis, size).cut(axis, size)
    }

    /// The data at positions `[batch, count]` along an axis, for a value with a batch axis.
    pub fn picked(&self, axis: usize, positions: Var<'g>) -> Var<'g> {
        let lined_up = (0..axis).fold(positions, |positions, _| positions.unsqueeze(1));
        self.data
            .gather_along(axis + 1, lined_up.widen_to(self.rank() + 1))
    }

    /// Which elements lie within their example on these axes.
    pub fn within(&self, axes: impl IntoIterator<Item = usize>) -> Option<Var<'g>> {
        let inside = |axis: usize| {
            self.lengths[axis].map(|lengths| {
                positions(self.padded(axis), axis, self.rank()).lt(column(lengths, self.rank()))
            })
        };
        axes.into_iter()
            .filter_map(inside)
            .reduce(|all: Var<'g>, one| all & one)
    }

    /// With `filler` in the padding of these axes.
    pub fn filled_on(
        &self,
        axes: impl IntoIterator<Item = usize>,
        filler: impl Into<Operand<'g>>,
    ) -> Self {
        match self.within(axes) {
            Some(inside) => self.with(inside.select(self.data, filler)),
            None => self.clone(),
        }
    }

    /// With `filler` in all the padding.
    pub fn filled(&self, filler: impl Into<Operand<'g>>) -> Self {
        self.filled_on(0..self.rank(), filler)
    }
}

impl<'g> Batcher<'g> {
    /// Whether a value has one rank, whichever branches were taken.
    pub(super) fn is_ranked(&self, value: &Value<'g>) -> bool {
        matches!(self.draft.ty(value.data), Type::Tensor(_))
    }

    /// The sizes of a batched tensor whose example's axes have these extents.
    pub(super) fn padded_sizes(&self, extents: &[Extent<'g>]) -> Vec<Var<'g>> {
        let own = extents.iter().map(|extent| extent.padded);
        [self.count].into_iter().chain(own).collect()
    }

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
        let holds = self.filled(&Value::of_numbers(holds), true).data;
        value.with(self.draft.check(value.data, holds, message))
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
        if let Some(innermost) = self.extents.last_mut() {
            innermost.insert(dim, extent);
        }
    }

    /// The axis that a scalar gives the size of, which the one-example program knows as `dim`.
    pub(super) fn extent(&self, dim: &Dim, size: &Value<'g>) -> Extent<'g> {
        if let Some(size) = dim.fixed() {
            return Extent::even(self.draft.int(size));
        } else if !size.each {
            return Extent::even(size.data);
        }
        self.known_extent(dim).unwrap_or_else(|| {
            let lengths = self.filled(size, 0).data;
            let lengths = self
                .draft
                .check(lengths, lengths.ge(0), "a size is negative");
            Extent::ragged(lengths, longest(lengths))
        })
    }

    /// The [`extent`](Self::extent) of each axis of a `Reshape` or an `Expand`.
    pub(super) fn extents_of(&self, dims: &[Dim], sizes: &[Value<'g>]) -> Vec<Extent<'g>> {
        let axes = dims.iter().zip(sizes);
        axes.map(|(dim, size)| self.extent(dim, size)).collect()
    }
}
