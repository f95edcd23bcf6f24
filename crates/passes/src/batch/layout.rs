//! Reshaping, slicing and joining, which follow each example's own lengths.

use unspool_ir::internal::VarInternals;
use unspool_ir::{Dim, Node, Var};

use super::Batcher;
use super::value::{Extent, Value, column, positions, same};
use crate::lengths::longest;

/// The elements that a slice takes. Each field is `[batch]`, or a scalar for all.
pub(super) struct Span<'g> {
    pub first: Var<'g>,
    pub step: Var<'g>,
    pub length: Var<'g>,
}

impl<'g> Span<'g> {
    /// With ONNX's clamping. The step is bounded so that nothing overflows.
    pub fn new(size: Var<'g>, start: Var<'g>, end: Var<'g>, step: Var<'g>) -> Self {
        let forwards = step.gt(0);
        let step = step.clip(-i32::MAX, i32::MAX);
        let highest = forwards.select(size, size - 1);
        let clamp = |index: Var<'g>, lowest: Var<'g>| {
            let from_start = index.lt(0).select(index.minimum(0) + size, index);
            from_start.maximum(lowest).minimum(highest)
        };
        let first = clamp(start, size.scalar_like(0));
        let stride = step.abs().maximum(1);
        let distance = (clamp(end, forwards.select(0, -1)) - first) * forwards.select(1, -1);
        Self {
            first,
            step,
            length: (distance.maximum(0) + stride - 1) / stride,
        }
    }
}

impl<'g> Batcher<'g> {
    pub(super) fn squeeze(&self, mut x: Value<'g>, axis: usize) -> Value<'g> {
        if let Some(lengths) = x.lengths[axis] {
            x = self.require(
                x.resized(axis, self.draft.int(1)),
                lengths.equal(1),
                "cannot remove an axis whose size is not 1",
            );
        }
        x.lengths.remove(axis);
        Value::each(x.data.squeeze(axis + 1), x.lengths)
    }

    /// Picks along an axis, at positions `[batch, count]` that count only within `lengths`.
    fn picked(&self, x: Value<'g>, axis: usize, indices: Var<'g>, lengths: Var<'g>) -> Value<'g> {
        let x = self.lifted(x).at_least(axis, self.draft.int(1));
        let indices = (0..axis).fold(indices.clip(0, x.padded(axis) - 1), |indices, _| {
            indices.unsqueeze(1)
        });
        x.with(
            x.data
                .gather_along(axis + 1, indices.widen_to(x.rank() + 1)),
        )
        .with_lengths(axis, Some(lengths))
    }

    pub(super) fn reshape(&self, x: Value<'g>, sizes: &[Value<'g>], dims: &[Dim]) -> Value<'g> {
        let x = self.lifted(x);
        self.reshape_padded(x.clone(), sizes, dims)
            .unwrap_or_else(|| {
                let extents: Vec<_> = sizes
                    .iter()
                    .zip(dims)
                    .map(|(size, dim)| self.extent(dim, size))
                    .collect();
                self.reshape_by_gather(x, &extents)
            })
    }

    /// Reshapes the padded data as it is. That is right if each ragged axis starts where one of the result starts,
    /// and one is a fixed multiple of the other.
    fn reshape_padded(
        &self,
        mut x: Value<'g>,
        sizes: &[Value<'g>],
        dims: &[Dim],
    ) -> Option<Value<'g>> {
        let mut ragged =
            Vec::from_iter((0..x.rank()).filter(|&axis| x.lengths[axis].is_some())).into_iter();
        let mut extents = Vec::new();
        for (index, (size, dim)) in sizes.iter().zip(dims).enumerate() {
            if !size.each || dim.fixed().is_some() {
                extents.push(self.extent(dim, size));
                continue;
            }
            let axis = ragged.next().filter(|&axis| {
                same(
                    &Dim::product(&x.dims[..axis]),
                    &Dim::product(&dims[..index]),
                )
            })?;
            let ratio = |a: &Dim, b: &Dim| a.divide_exactly(b)?.fixed().filter(|&ratio| ratio > 0);
            let (lengths, padded) = (x.size(axis), x.padded(axis));
            extents.push(
                match (ratio(dim, &x.dims[axis]), ratio(&x.dims[axis], dim)) {
                    (Some(times), _) => Extent {
                        lengths: Some(lengths * times),
                        padded: padded * times,
                    },
                    (None, Some(parts)) => {
                        x = x.cut(axis, padded / parts * parts);
                        Extent {
                            lengths: Some(lengths / parts),
                            padded: padded / parts,
                        }
                    }
                    (None, None) => return None,
                },
            );
        }
        let padded = [self.count]
            .into_iter()
            .chain(extents.iter().map(|extent| extent.padded));
        ragged.next().is_none().then(|| {
            Value::each(
                x.data.reshape(padded),
                extents.iter().map(|extent| extent.lengths),
            )
        })
    }

    /// Finds each element of the result by its position in the example's own row-major order.
    fn reshape_by_gather(&self, x: Value<'g>, extents: &[Extent<'g>]) -> Value<'g> {
        let (rank, zero) = (extents.len(), self.draft.int(0));
        let counts = [
            x.data.size_product((0..x.rank()).map(|axis| x.size(axis))),
            x.data
                .size_product(extents.iter().map(|extent| extent.size())),
        ];
        let x = self.require(
            x,
            counts[0].equal(counts[1]),
            "the sizes do not have as many elements as the tensor",
        );
        let advance = |flat: Var<'g>, (axis, extent): (usize, &Extent<'g>)| {
            flat * column(extent.size(), rank) + positions(extent.padded, axis, rank)
        };
        let (mut rest, mut source, mut stride) = (
            extents.iter().enumerate().fold(zero, advance),
            zero,
            self.draft.int(1),
        );
        for axis in (0..x.rank()).rev() {
            let size = column(x.size(axis).maximum(1), rank);
            (rest, source, stride) = (
                rest / size,
                source + rest % size * stride,
                stride * x.padded(axis),
            );
        }
        let padded: Vec<_> = [self.count]
            .into_iter()
            .chain(extents.iter().map(|extent| extent.padded))
            .collect();
        let total = x.data.size_product(padded[1..].iter().copied());
        let flat = Value::each(x.data.reshape([self.count, stride]), [None]);
        let picked = self.picked(
            flat,
            0,
            source.expand(padded.clone()).reshape([self.count, total]),
            total,
        );
        Value::each(
            picked.data.reshape(padded),
            extents.iter().map(|extent| extent.lengths),
        )
    }

    pub(super) fn slice(&self, node: &Node, axis: usize, inputs: &[Value<'g>]) -> Value<'g> {
        let (x, [start, end, step]) = (inputs[0].clone(), [1, 2, 3].map(|at| inputs[at].data));
        if x.lengths[axis].is_none() && inputs[1..].iter().all(|bound| !bound.each) {
            return x.with(x.data.slice_by(axis + 1, start, end, step));
        }
        let source = self.rewriter.source;
        let [known_start, known_end, known_step] =
            [1, 2, 3].map(|at| source.content(node.inputs[at]));
        let x = self.require(x, !step.equal(0), "a slice's step cannot be 0");
        let Span {
            first,
            step,
            length,
        } = Span::new(x.size(axis), start, end, step);
        let lengths = length.expand([self.count]);

        if !inputs[1].each
            && known_start.is_natural()
            && known_step.fixed().is_some_and(|step| step > 0)
        {
            let end = if !inputs[2].each && known_end.is_natural() {
                end
            } else {
                self.draft.int(i64::MAX)
            };
            return self
                .lifted(x.with(x.data.slice_by(x.at(axis), start, end, step)))
                .with_lengths(axis, Some(lengths));
        }
        // A bound that is known now saves asking the device for the longest result.
        let width = (known_end - known_start)
            .fixed()
            .filter(|_| known_step.is(1) && known_start.is_natural());
        let last_few = known_start
            .fixed()
            .filter(|&start| start < 0 && known_step.is(1))
            .map(i64::saturating_neg);
        let dim = &source.shape(node.outputs[0])[axis];
        let padded = match dim.fixed().or(width).or(last_few) {
            Some(bound) => x.padded(axis).minimum(bound.max(0)),
            None if x.each => x.padded(axis),
            None => longest(lengths),
        };
        let indices =
            self.g.range(padded) * column(step, 1) + column(first.expand([self.count]), 1);
        self.picked(x, axis, indices, lengths)
    }

    pub(super) fn concat(&self, axis: usize, parts: Vec<Value<'g>>) -> Value<'g> {
        let mut parts: Vec<_> = parts.into_iter().map(|part| self.lifted(part)).collect();
        for other in (0..parts[0].rank()).filter(|&other| other != axis) {
            self.unify(
                &mut parts
                    .iter_mut()
                    .map(|part| (part, other))
                    .collect::<Vec<_>>(),
            );
        }
        let joined = parts[0].with(self.g.concat(
            axis + 1,
            &Vec::from_iter(parts.iter().map(|part| part.data)),
        ));
        // Each position lies further on by the padding of the parts that end before it.
        let (places, mut end, mut indices) =
            (self.g.range(joined.padded(axis)), self.draft.int(0), None);
        for (index, part) in parts.iter().enumerate() {
            end = end + part.size(axis);
            if let Some(lengths) = part.lengths[axis].filter(|_| index + 1 < parts.len()) {
                indices = Some(
                    indices.unwrap_or(places)
                        + places
                            .ge(column(end, 1))
                            .select(column(part.padded(axis) - lengths, 1), 0),
                );
            }
        }
        match indices {
            Some(indices) => self.picked(joined, axis, indices, end),
            None => joined.with_lengths(axis, (end.rank() == 1).then_some(end)),
        }
    }
}
