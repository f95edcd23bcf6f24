//! Reshaping, slicing and joining, which follow each example's own lengths.

use unspool_ir::internal::VarInternals;
use unspool_ir::{Dim, Graph, Node, Var};

use super::Batcher;
use super::value::{Extent, Value, column, positions, same, with_extents};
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
        let data = x.picked(axis, indices.clip(0, x.padded(axis) - 1));
        x.with(data).with_lengths(axis, Some(lengths))
    }

    pub(super) fn reshape(&self, x: Value<'g>, sizes: &[Value<'g>], dims: &[Dim]) -> Value<'g> {
        let x = self.lifted(x);
        let in_place = self.reshape_padded(x.clone(), sizes, dims);
        in_place.unwrap_or_else(|| self.reshape_by_gather(x, &self.extents_of(dims, sizes)))
    }

    /// Reshapes the padded data as it is. That is right if each ragged axis starts where one of the result starts,
    /// and one is a fixed multiple of the other.
    fn reshape_padded(
        &self,
        mut x: Value<'g>,
        sizes: &[Value<'g>],
        dims: &[Dim],
    ) -> Option<Value<'g>> {
        let ragged: Vec<_> = (0..x.rank())
            .filter(|&at| x.lengths[at].is_some())
            .collect();
        let mut ragged = ragged.into_iter();
        let mut extents = Vec::new();
        for (index, (size, dim)) in sizes.iter().zip(dims).enumerate() {
            if !size.each || dim.fixed().is_some() {
                extents.push(self.extent(dim, size));
                continue;
            }
            let axis = ragged.next()?;
            if !same(
                &Dim::product(&x.dims[..axis]),
                &Dim::product(&dims[..index]),
            ) {
                return None;
            }
            let ratio = |a: &Dim, b: &Dim| a.divide_exactly(b)?.fixed().filter(|&ratio| ratio > 0);
            let (lengths, padded) = (x.size(axis), x.padded(axis));
            if let Some(times) = ratio(dim, &x.dims[axis]) {
                extents.push(Extent::ragged(lengths * times, padded * times));
            } else {
                let parts = ratio(&x.dims[axis], dim)?;
                x = x.cut(axis, padded / parts * parts);
                extents.push(Extent::ragged(lengths / parts, padded / parts));
            }
        }
        let reshaped = || with_extents(x.data.reshape(self.padded_sizes(&extents)), &extents);
        ragged.next().is_none().then(reshaped)
    }

    /// Finds each element of the result by its position in the example's own row-major order.
    fn reshape_by_gather(&self, x: Value<'g>, extents: &[Extent<'g>]) -> Value<'g> {
        let rank = extents.len();
        let zero = self.draft.int(0);
        let given = zero.size_product((0..x.rank()).map(|axis| x.size(axis)));
        let wanted = zero.size_product(extents.iter().map(|extent| extent.size()));
        let message = "the sizes do not have as many elements as the tensor";
        let x = self.require(x, given.equal(wanted), message);

        let mut position = zero;
        for (axis, extent) in extents.iter().enumerate() {
            position =
                position * column(extent.size(), rank) + positions(extent.padded, axis, rank);
        }
        // Takes the position apart by the operand's own sizes, and puts it together by the padded ones.
        let mut source = zero;
        let mut stride = self.draft.int(1);
        for axis in (0..x.rank()).rev() {
            let size = column(x.size(axis).maximum(1), rank);
            (position, source) = (position / size, source + position % size * stride);
            stride = stride * x.padded(axis);
        }
        let padded = self.padded_sizes(extents);
        let total = zero.size_product(padded[1..].iter().copied());
        let flat = Value::each(x.data.reshape([self.count, stride]), [None]);
        let sources = source.expand(padded.clone()).reshape([self.count, total]);
        let picked = self.picked(flat, 0, sources, total);
        with_extents(picked.data.reshape(padded), extents)
    }

    pub(super) fn slice(&self, node: &Node, axis: usize, inputs: &[Value<'g>]) -> Value<'g> {
        let x = inputs[0].clone();
        let [start, end, step] = [1, 2, 3].map(|at| inputs[at].data);
        if x.lengths[axis].is_none() && inputs[1..].iter().all(|bound| !bound.each) {
            return x.with(x.data.slice_by(axis + 1, start, end, step));
        }
        let x = self.require(x, !step.equal(0), "a slice's step cannot be 0");
        let span = Span::new(x.size(axis), start, end, step);
        let lengths = span.length.expand([self.count]);

        // From a start that all examples count from the front, the padded data can be sliced as it is.
        let known = |at: usize| self.rewriter.source.content(node.inputs[at]);
        let is_common = |at: usize| !inputs[at].each && known(at).is_natural();
        if is_common(1) && known(3).fixed().is_some_and(|step| step > 0) {
            let end = if is_common(2) {
                end
            } else {
                self.draft.int(i64::MAX)
            };
            let sliced = x.with(x.data.slice_by(x.at(axis), start, end, span.step));
            return self.lifted(sliced).with_lengths(axis, Some(lengths));
        }
        // A bound that is known now saves asking the device for the longest result.
        let padded = match most_sliced(self.rewriter.source, node, axis) {
            Some(bound) => x.padded(axis).minimum(bound.max(0)),
            None if x.each => x.padded(axis),
            None => longest(lengths),
        };
        let offsets = self.g.range(padded) * column(span.step, 1);
        let indices = offsets + column(span.first.expand([self.count]), 1);
        self.picked(x, axis, indices, lengths)
    }

    pub(super) fn concat(&self, axis: usize, parts: Vec<Value<'g>>) -> Value<'g> {
        let mut parts: Vec<_> = parts.into_iter().map(|part| self.lifted(part)).collect();
        for other in (0..parts[0].rank()).filter(|&other| other != axis) {
            let mut axes: Vec<_> = parts.iter_mut().map(|part| (part, other)).collect();
            self.unify(&mut axes);
        }
        let tensors: Vec<_> = parts.iter().map(|part| part.data).collect();
        let joined = parts[0].with(self.g.concat(axis + 1, &tensors));

        // Each position lies further on by the padding of the parts that end before it.
        let places = self.g.range(joined.padded(axis));
        let mut end = self.draft.int(0);
        let mut indices = None;
        for (index, part) in parts.iter().enumerate() {
            end = end + part.size(axis);
            if let Some(lengths) = part.lengths[axis].filter(|_| index + 1 < parts.len()) {
                let is_later = places.ge(column(end, 1));
                let padding = column(part.padded(axis) - lengths, 1);
                indices = Some(indices.unwrap_or(places) + is_later.select(padding, 0));
            }
        }
        match indices {
            Some(indices) => self.picked(joined, axis, indices, end),
            None => joined.with_lengths(axis, (end.rank() == 1).then_some(end)),
        }
    }
}

/// The most elements that a slice takes, if the types say so.
fn most_sliced(graph: &Graph, slice: &Node, axis: usize) -> Option<i64> {
    let [start, end, step] = [1, 2, 3].map(|at| graph.content(slice.inputs[at]));
    let width = (end - start).fixed().filter(|_| start.is_natural());
    let last_few = start.fixed().filter(|&start| start < 0);
    let by_bounds = width.or(last_few.map(i64::saturating_neg));
    let exact = graph.shape(slice.outputs[0])[axis].fixed();
    exact.or(by_bounds.filter(|_| step.is(1)))
}
