//! Gathers and scatters, whose indices count within each example.

use unspool_ir::internal::VarInternals;
use unspool_ir::{Dim, Node, Op, Reduction, Var};

use super::value::{Extent, Value, column};
use super::{Batcher, Context};
use crate::lengths::from_start;

impl<'g> Batcher<'g> {
    /// Indices that are 0 wherever they do not count, for an axis that is not ragged.
    pub(super) fn safe_indices(&self, indices: &Value<'g>, size: &Dim) -> Value<'g> {
        let known = self.draft.as_constant(indices.data).zip(size.fixed());
        let is_safe = known.is_some_and(|(known, size)| {
            known
                .tensor
                .to_vec::<i64>()
                .iter()
                .all(|index| (-size..size).contains(index))
        });
        if is_safe {
            indices.clone()
        } else {
            self.filled(indices, 0)
        }
    }

    /// Indices with a batch axis that count from the start of each example's own axis, and are checked against it.
    fn own_indices(&self, indices: Value<'g>, x: &Value<'g>, axis: usize) -> Value<'g> {
        let indices = self.lifted(indices);
        let size = column(x.size(axis), indices.rank());
        let resolved = from_start(indices.data, size);
        let fit = indices.with(resolved.ge(0) & resolved.lt(size));
        let fit = self.filled(&fit, true).data;
        let message = "an index is out of range for its example";
        let checked = self.draft.check(resolved, fit, message);
        self.filled(&indices.with(checked), 0)
    }

    /// `x` and indices that can be used on its padded data. `others` are the result's axes that do
    /// not come from the indices: an example that is empty on one of them looks at no index.
    fn addressable(
        &mut self,
        x: Value<'g>,
        axis: usize,
        indices: Value<'g>,
        others: &[Extent<'g>],
    ) -> (Value<'g>, Value<'g>) {
        let is_ragged = x.lengths[axis].is_some();
        let one = self.draft.int(1);
        // Whether the padded result can have elements though no example's own has any.
        let may_be_all_padding = self.context.any.is_some()
            || indices.is_ragged()
            || others.iter().any(|other| other.lengths.is_some());
        let has_element = Dim::Fixed(1).at_most(&x.dims[axis]);
        let needs_own = is_ragged || may_be_all_padding && !has_element;
        // Where the padded result is empty too, the operator itself looks at no index.
        let may_be_empty = others.iter().filter(|other| {
            other.lengths.is_some()
                || needs_own && self.draft.content(other.padded).size() <= Some(0)
        });
        let looks = may_be_empty.map(|other| other.size().gt(0));
        let context = match looks.reduce(|all, one| all & one) {
            None => self.context,
            Some(looks) => Context::maybe_none(match self.context.active {
                Some(active) => active & looks,
                None => looks.expand([self.count]),
            }),
        };
        let indices = self.within(context, |this| match needs_own {
            true => this.own_indices(indices, &x, axis),
            false => this.safe_indices(&indices, &x.dims[axis]),
        });
        if needs_own && may_be_all_padding {
            (x.at_least(axis, one), indices)
        } else {
            (self.roomy(x, axis, one), indices)
        }
    }

    pub(super) fn gather(
        &mut self,
        node: &Node,
        axis: usize,
        x: Value<'g>,
        indices: Value<'g>,
    ) -> Value<'g> {
        let lengths = [&x.lengths[..axis], &indices.lengths, &x.lengths[axis + 1..]].concat();
        // A loop over the axis itself stays within each active example, and takes one step of all of them at once.
        let (x, indices) = if self.counts_below(node.inputs[1], &x.dims[axis]) {
            (x, indices)
        } else {
            let others = (0..x.rank()).filter(|&other| other != axis);
            let others: Vec<_> = others.map(|other| x.extent(other)).collect();
            self.addressable(x, axis, indices, &others)
        };
        let data = match (x.each, indices.each) {
            (_, false) => x.data.gather(axis + 1, indices.data),
            (false, true) => x.data.gather(axis, indices.data).move_axis(axis, 0),
            (true, true) => self.gather_own(&x, axis, &indices),
        };
        Value::each(data, lengths)
    }

    /// A gather in which each example has its own operand and its own indices.
    fn gather_own(&self, x: &Value<'g>, axis: usize, indices: &Value<'g>) -> Var<'g> {
        let sizes: Vec<_> = (0..indices.rank()).map(|at| indices.padded(at)).collect();
        let total = x.data.size_product(sizes.clone());
        let picked = x.picked(axis, indices.data.reshape([self.count, total]));
        if sizes.is_empty() {
            picked.squeeze(axis + 1)
        } else {
            picked.unflatten(axis + 1, sizes)
        }
    }

    pub(super) fn gather_along(&mut self, axis: usize, mut operands: Vec<Value<'g>>) -> Value<'g> {
        let own = operands[1].lengths[axis];
        let lengths: Vec<_> = (0..operands[0].rank())
            .map(|other| {
                if other == axis {
                    own
                } else {
                    self.broadcast(&mut operands, other)
                }
            })
            .collect();
        let others = (0..lengths.len())
            .filter(|&other| other != axis && operands[1].lengths[other].is_none());
        let others: Vec<_> = others.map(|other| operands[0].extent(other)).collect();
        let (x, indices) =
            self.addressable(operands[0].clone(), axis, operands[1].clone(), &others);
        let [x, indices] = [x, indices].map(|value| {
            if value.each {
                value.data
            } else {
                value.data.unsqueeze(0)
            }
        });
        Value::each(x.gather_along(axis + 1, indices), lengths)
    }

    pub(super) fn scatter(
        &self,
        axis: usize,
        reduction: Option<Reduction>,
        inputs: Vec<Value<'g>>,
    ) -> Value<'g> {
        let [mut x, mut indices, mut updates] = [0, 1, 2].map(|at| self.lifted(inputs[at].clone()));
        for other in 0..x.rank() {
            let common = self.unify(&mut [(&mut indices, other), (&mut updates, other)]);
            if other != axis && common.lengths.or(x.lengths[other]).is_some() {
                x = self.require(
                    x.clone(),
                    common.size().le(x.size(other)),
                    "the indices do not fit the tensor",
                );
                let padded = common.padded.minimum(x.padded(other));
                (indices, updates) = (indices.cut(other, padded), updates.cut(other, padded));
            }
        }
        // Updates that do not count go to one more position, which is then cut off.
        let spare = x.padded(axis);
        let indices = self.filled(&self.own_indices(indices, &x, axis), spare);
        let scattered = self.draft.apply(
            Op::Scatter(axis + 1, reduction),
            &[x.data.pad(axis + 1, 0, 1, 0), indices.data, updates.data],
        );
        x.with(scattered).cut(axis, spare)
    }
}
