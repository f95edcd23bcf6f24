//! Shapes, indexing, joining, padding and packing.

use super::VarInternals;
use super::{Builder, Operand, Var};
use crate::tensor::TensorInternals;
use crate::{Op, error};

/// What [`Var::pad_with`] puts beyond the ends of an axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PadMode {
    /// The first and last elements, repeated.
    Edge,
    /// A mirror image that does not repeat the edge.
    Reflect,
    /// The other end.
    Wrap,
}

impl<'g> Builder<'g> {
    /// Joins tensors along an axis that they have.
    #[track_caller]
    pub fn concat(self, axis: impl TryInto<i64>, parts: &[Var<'g>]) -> Var<'g> {
        self.draft.apply(
            Op::Concat(
                parts
                    .first()
                    .unwrap_or(&self.draft.poison())
                    .resolve_axis(axis),
            ),
            parts,
        )
    }

    /// Joins tensors of one shape along a new axis.
    #[track_caller]
    pub fn stack(self, axis: impl TryInto<i64> + Copy, parts: &[Var<'g>]) -> Var<'g> {
        let _here = self.draft.here();
        self.concat(
            axis,
            &parts
                .iter()
                .map(|part| part.unsqueeze(axis))
                .collect::<Vec<_>>(),
        )
    }
}

impl<'g> Var<'g> {
    /// The size of an axis when the model runs, as an int64 scalar.
    #[track_caller]
    pub fn size(self, axis: impl TryInto<i64>) -> Self {
        self.then(Op::Size(self.resolve_axis(axis)), &[])
    }

    /// The size of every axis.
    #[track_caller]
    pub fn sizes(self) -> Vec<Self> {
        let _here = self.draft.here();
        (0..self.rank()).map(|axis| self.size(axis)).collect()
    }

    fn indices(self, sizes: impl IntoIterator<Item = impl Into<Operand<'g>>>) -> Vec<Self> {
        sizes
            .into_iter()
            .map(|size| size.into().index(self.draft))
            .collect()
    }

    /// The same elements in another shape. One size may be the number -1, which stands for whatever is left.
    #[track_caller]
    pub fn reshape(self, sizes: impl IntoIterator<Item = impl Into<Operand<'g>>>) -> Self {
        let _here = self.draft.here();
        let mut sizes = self.indices(sizes);
        if let Some(rest) = sizes
            .iter()
            .position(|&size| self.draft.content(size).is(-1))
        {
            sizes.remove(rest);
            // Sizes on both sides cancel, so that an empty batch divides nothing by zero.
            let (mut whole, mut given) = (self.sizes(), sizes.clone());
            given.retain(|&size| {
                let content = self.draft.content(size);
                let same = whole.iter().position(|&own| {
                    content.fixed().is_none() && self.draft.content(own) == content
                });
                same.map(|at| whole.remove(at)).is_none()
            });
            let whole = self.size_product(whole);
            sizes.insert(
                rest,
                if given.is_empty() {
                    whole
                } else {
                    whole / self.size_product(given)
                },
            );
        }
        self.then(Op::Reshape, &sizes)
    }

    /// Merges the axes from `first` to `last`, both included.
    #[track_caller]
    pub fn flatten(self, first: impl TryInto<i64>, last: impl TryInto<i64>) -> Self {
        let _here = self.draft.here();
        let (first, last, mut sizes) = (
            self.resolve_axis(first),
            self.resolve_axis(last),
            self.sizes(),
        );
        if first > last {
            return self.draft.fail(error!(
                Invalid,
                "cannot flatten from axis {first} back to axis {last}"
            ));
        } else if first == last {
            return self;
        }
        let merged = self.size_product(sizes.drain(first..=last).collect::<Vec<_>>());
        sizes.insert(first, merged);
        self.then(Op::Reshape, &sizes)
    }

    /// Splits an axis into several with these sizes.
    #[track_caller]
    pub fn unflatten(
        self,
        axis: impl TryInto<i64>,
        sizes: impl IntoIterator<Item = impl Into<Operand<'g>>>,
    ) -> Self {
        let _here = self.draft.here();
        let (axis, mut all) = (self.resolve_axis(axis), self.sizes());
        all.splice(axis..all.len().min(axis + 1), self.indices(sizes));
        self.reshape(all)
    }

    /// Removes an axis of size 1.
    #[track_caller]
    pub fn squeeze(self, axis: impl TryInto<i64>) -> Self {
        self.then(Op::Squeeze(self.resolve_axis(axis)), &[])
    }

    /// Inserts an axis of size 1.
    #[track_caller]
    pub fn unsqueeze(self, axis: impl TryInto<i64>) -> Self {
        self.then(Op::Unsqueeze(self.axis_among(axis, self.rank() + 1)), &[])
    }

    /// Reorders the axes: axis `i` of the result is axis `order[i]` of this.
    #[track_caller]
    pub fn permute(self, order: impl IntoIterator<Item = impl TryInto<i64>>) -> Self {
        let _here = self.draft.here();
        self.then(
            Op::Transpose(
                order
                    .into_iter()
                    .map(|axis| self.resolve_axis(axis))
                    .collect(),
            ),
            &[],
        )
    }

    /// Swaps two axes.
    #[track_caller]
    pub fn transpose(self, a: impl TryInto<i64>, b: impl TryInto<i64>) -> Self {
        let (a, b) = (self.resolve_axis(a), self.resolve_axis(b));
        self.permute((0..self.rank()).map(|axis| {
            if axis == a || axis == b {
                a + b - axis
            } else {
                axis
            }
        }))
    }

    /// Moves one axis, and keeps the order of the others.
    #[track_caller]
    pub fn move_axis(self, from: impl TryInto<i64>, to: impl TryInto<i64>) -> Self {
        let (from, to) = (self.resolve_axis(from), self.resolve_axis(to));
        let mut order: Vec<_> = (0..self.rank()).filter(|&axis| axis != from).collect();
        order.insert(to, from);
        if from == to {
            self
        } else {
            self.permute(order)
        }
    }

    /// Broadcasts to exactly these sizes.
    #[track_caller]
    pub fn expand(self, sizes: impl IntoIterator<Item = impl Into<Operand<'g>>>) -> Self {
        let _here = self.draft.here();
        self.then(Op::Expand, &self.indices(sizes))
    }

    /// Python's `x[start:end]` on an axis. `i64::MAX` reaches the end.
    #[track_caller]
    pub fn slice(
        self,
        axis: impl TryInto<i64>,
        start: impl Into<Operand<'g>>,
        end: impl Into<Operand<'g>>,
    ) -> Self {
        self.slice_by(axis, start, end, 1)
    }

    /// Python's `x[start:end:step]` on an axis. With a negative step, `i64::MIN` reaches the beginning.
    #[track_caller]
    pub fn slice_by(
        self,
        axis: impl TryInto<i64>,
        start: impl Into<Operand<'g>>,
        end: impl Into<Operand<'g>>,
        step: impl Into<Operand<'g>>,
    ) -> Self {
        let _here = self.draft.here();
        self.then(
            Op::Slice(self.resolve_axis(axis)),
            &self.indices([start.into(), end.into(), step.into()]),
        )
    }

    /// Reverses an axis.
    #[track_caller]
    pub fn reverse(self, axis: impl TryInto<i64>) -> Self {
        self.slice_by(axis, -1, i64::MIN, -1)
    }

    /// Cuts an axis into `N` equal parts: `let [i, f, g, o] = gates.chunks(-1)`.
    #[track_caller]
    pub fn chunks<const N: usize>(self, axis: impl TryInto<i64>) -> [Self; N] {
        let _here = self.draft.here();
        let axis = self.resolve_axis(axis);
        let message = format!("axis {axis} cannot be cut into {N} equal parts");
        if self
            .draft
            .dim(self, axis)
            .size()
            .is_some_and(|size| size.checked_rem(N) != Some(0))
        {
            self.draft
                .fail(error!(Invalid, "{message} in {}", self.draft.ty(self)));
        }
        let whole = self.size(axis);
        let part = whole / N;
        let checked = self.draft.check(self, (part * N).equal(whole), &message);
        std::array::from_fn(|index| checked.slice(axis, part * index, part * (index + 1)))
    }

    /// Picks along an axis, which is replaced by the axes of `indices`. A single number removes the axis.
    #[track_caller]
    pub fn gather(self, axis: impl TryInto<i64>, indices: impl Into<Operand<'g>>) -> Self {
        self.then(
            Op::Gather(self.resolve_axis(axis)),
            &[indices.into().index(self.draft)],
        )
    }

    /// NumPy's `take_along_axis`: `indices` has this rank, and its other axes broadcast.
    #[track_caller]
    pub fn gather_along(self, axis: impl TryInto<i64>, indices: Self) -> Self {
        self.then(
            Op::GatherAlong(self.resolve_axis(axis)),
            &[Operand::from(indices).index(self.draft)],
        )
    }

    /// PyTorch's `scatter`: a copy with `updates` written at `indices` along an axis.
    #[track_caller]
    pub fn scatter(self, axis: impl TryInto<i64>, indices: Self, updates: Self) -> Self {
        self.then(
            Op::Scatter(self.resolve_axis(axis), None),
            &[Operand::from(indices).index(self.draft), updates],
        )
    }

    /// Adds `before` and `after` elements of `value` to an axis.
    #[track_caller]
    pub fn pad(
        self,
        axis: impl TryInto<i64>,
        before: impl Into<Operand<'g>>,
        after: impl Into<Operand<'g>>,
        value: impl Into<Operand<'g>>,
    ) -> Self {
        let _here = self.draft.here();
        let (axis, value, sizes) = (
            self.resolve_axis(axis),
            self.scalar_like(value),
            self.sizes(),
        );
        let filler = |count: Operand<'g>| {
            let count = count.index(self.draft);
            let is_zero = self
                .draft
                .as_constant(count)
                .is_some_and(|c| c.tensor.single_integer() == Some(0));
            let sizes = sizes
                .iter()
                .enumerate()
                .map(|(index, &size)| if index == axis { count } else { size });
            (!is_zero).then(|| value.expand(sizes))
        };
        let parts: Vec<_> = [filler(before.into()), Some(self), filler(after.into())]
            .into_iter()
            .flatten()
            .collect();
        if parts.len() == 1 {
            self
        } else {
            self.builder().concat(axis, &parts)
        }
    }

    /// Adds `before` and `after` of the tensor's own elements to an axis.
    #[track_caller]
    pub fn pad_with(
        self,
        axis: impl TryInto<i64>,
        before: impl Into<Operand<'g>>,
        after: impl Into<Operand<'g>>,
        mode: PadMode,
    ) -> Self {
        let _here = self.draft.here();
        let (axis, before) = (self.resolve_axis(axis), before.into().index(self.draft));
        let size = self.size(axis);
        let positions = self
            .builder()
            .range(size + before + after.into().index(self.draft))
            - before;
        let indices = match mode {
            PadMode::Edge => positions.clip(0, size - 1),
            PadMode::Wrap => positions.modulo(size.maximum(1)),
            PadMode::Reflect => {
                let period = (size * 2 - 2).maximum(1);
                let phase = positions.modulo(period);
                phase.minimum(period - phase)
            }
        };
        self.gather(axis, indices)
    }

    /// Packs `[time, batch, ...]`, dropping each sequence's steps from its length on. Lengths may be unsorted or 0.
    ///
    /// Recurrent layers, embeddings, linear layers and anything that treats each step alone accept the result.
    #[track_caller]
    pub fn pack_padded(self, lengths: Self) -> Self {
        self.then(Op::Pack, &[Operand::from(lengths).index(self.draft)])
    }

    /// Pads a packed batch to `[time, batch, ...]`, as long as its longest sequence, and gives the lengths too.
    #[track_caller]
    pub fn pad_packed(self, padding: impl Into<Operand<'g>>) -> (Self, Self) {
        let outputs = self
            .draft
            .apply_many(Op::Unpack, &[self, self.scalar_like(padding)]);
        (outputs[0], outputs[1])
    }

    /// Like [`pad_packed`](Self::pad_packed), to a total length that no sequence may exceed.
    #[track_caller]
    pub fn pad_packed_to(
        self,
        padding: impl Into<Operand<'g>>,
        total_length: impl Into<Operand<'g>>,
    ) -> (Self, Self) {
        let inputs = [
            self,
            self.scalar_like(padding),
            total_length.into().index(self.draft),
        ];
        let outputs = self.draft.apply_many(Op::Unpack, &inputs);
        (outputs[0], outputs[1])
    }
}
