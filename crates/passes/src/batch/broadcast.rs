//! Making operands agree on an axis, exactly or by broadcasting, and the rules that need little else.

use unspool_ir::{Dim, Hazard, Op, Var};

use super::Batcher;
use super::value::{Extent, Value, column, positions, same, with_extents};

impl<'g> Batcher<'g> {
    /// Makes operands agree on axes that must have one size in each example. Gives that axis.
    pub(super) fn unify(&self, operands: &mut [(&mut Value<'g>, usize)]) -> Extent<'g> {
        let extents: Vec<_> = operands
            .iter()
            .map(|(value, axis)| value.extent(*axis))
            .collect();
        // If one operand is not ragged, the others need not stay so.
        let even = extents.iter().position(|extent| extent.lengths.is_none());
        let leader = even.unwrap_or(0);
        let (leading, leading_axis) = &operands[leader];
        let dim = leading.dims[*leading_axis].clone();
        let common = match even {
            Some(even) => extents[even],
            None => self.least_padded(&extents),
        };
        for (index, (value, axis)) in operands.iter_mut().enumerate() {
            if extents[index].lengths.is_none() {
                continue;
            }
            if index != leader && !same(&value.dims[*axis], &dim) {
                let holds = extents[index].size().equal(extents[leader].size());
                **value = self.require(value.clone(), holds, "the operands' sizes differ");
            }
            let fitted = match even {
                Some(_) => value.resized(*axis, common.padded),
                None => value.cut(*axis, common.padded),
            };
            **value = fitted.with_lengths(*axis, common.lengths);
        }
        common
    }

    /// The first of some ragged extents, with the least padding of them all.
    fn least_padded(&self, extents: &[Extent<'g>]) -> Extent<'g> {
        let first = extents[0];
        let sizes = extents.iter().map(|extent| extent.padded);
        let padded = sizes.fold(first.padded, Var::minimum);
        if self.draft.content(padded) == self.draft.content(first.padded) {
            return Extent { padded, ..first };
        }
        // Only an inactive example, whose operands need not agree, can be longer.
        Extent::ragged(first.size().minimum(padded), padded)
    }

    /// Repeats an axis in the examples where it has size 1. In the others it must have the size of `target`.
    fn spread(&self, value: Value<'g>, axis: usize, target: Extent<'g>) -> Value<'g> {
        let own = value.size(axis);
        let rank = value.rank();
        let value = self.require(
            self.lifted(value),
            own.equal(target.size()) | own.equal(1),
            "the operands' sizes do not broadcast",
        );
        let indices =
            positions(target.padded, axis, rank).minimum(column((own - 1).maximum(0), rank));
        let indices = (indices.rank()..=rank).fold(indices, |indices, _| indices.unsqueeze(0));
        let data = value
            .at_least(axis, self.draft.int(1))
            .data
            .gather_along(axis + 1, indices);
        value.with(data).with_lengths(axis, target.lengths)
    }

    /// Makes operands of one rank broadcast on an axis. Gives the lengths of the result.
    pub(super) fn broadcast(&self, operands: &mut [Value<'g>], axis: usize) -> Option<Var<'g>> {
        let mut sized: Vec<_> = operands
            .iter_mut()
            .filter(|value| !value.dims[axis].is(1))
            .map(|value| (value, axis))
            .collect();
        if sized.iter().all(|(value, _)| value.lengths[axis].is_none()) {
            return None;
        }
        let first = &sized[0].0.dims[axis];
        let agree = sized
            .iter()
            .all(|(value, _)| same(&value.dims[axis], first));
        if sized.len() == 1 || agree {
            return self.unify(&mut sized).lengths;
        }
        // Each example may broadcast a different operand.
        let join = |a: Extent<'g>, b: Extent<'g>| Extent {
            lengths: Some(a.size().equal(1).select(b.size(), a.size())),
            padded: a.padded.maximum(b.padded),
        };
        let target = sized
            .iter()
            .map(|(value, _)| value.extent(axis))
            .reduce(join)?;
        let target = Extent {
            lengths: Some(target.size().expand([self.count])),
            ..target
        };
        for (value, _) in sized {
            *value = self.spread(value.clone(), axis, target);
        }
        target.lengths
    }

    /// Whether dividing by this cannot fault. Some runtimes trap on the least integer over -1.
    pub(super) fn is_safe_divisor(&self, divisor: &Value<'g>) -> bool {
        let is_safe = |number: &i64| !matches!(number, -1 | 0);
        let constant = self.draft.as_constant(divisor.data);
        divisor.data.dtype().is_float()
            || constant.is_some_and(|known| known.tensor.to_vec::<i64>().iter().all(is_safe))
    }

    /// A divisor that is 1 wherever the quotient does not count. That goes by the quotient's padding
    /// and not its own: an empty example may well have a divisor of 0.
    fn safe_divisor(&self, dividend: &Value<'g>, divisor: Value<'g>) -> Value<'g> {
        let only_dividends = (0..dividend.rank()).filter(|&axis| {
            let own = (axis + divisor.rank()).checked_sub(dividend.rank());
            own.is_none_or(|own| divisor.lengths[own].is_none())
        });
        let inside = dividend.within(only_dividends);
        let divisor = self.filled(&divisor, 1);
        divisor.with(inside.map_or(divisor.data, |inside| inside.select(divisor.data, 1)))
    }

    pub(super) fn elementwise(&self, op: &Op, inputs: Vec<Value<'g>>) -> Value<'g> {
        let rank = inputs.iter().map(Value::rank).max().unwrap_or(0);
        let mut operands: Vec<_> = inputs
            .iter()
            .map(|input| input.clone().with_rank(rank))
            .collect();
        let lengths: Vec<_> = (0..rank)
            .map(|axis| self.broadcast(&mut operands, axis))
            .collect();
        // A shared operand broadcasts as it is.
        for (operand, input) in operands.iter_mut().zip(inputs) {
            if !operand.each {
                *operand = input;
            }
        }
        if op.hazard() == Some(Hazard::Divisor) && !self.is_safe_divisor(&operands[1]) {
            operands[1] = self.safe_divisor(&operands[0], operands[1].clone());
        }
        let operands: Vec<_> = operands.iter().map(|operand| operand.data).collect();
        Value::each(self.draft.apply(op.clone(), &operands), lengths)
    }

    pub(super) fn expand(&self, x: Value<'g>, sizes: &[Value<'g>], dims: &[Dim]) -> Value<'g> {
        let extents = self.extents_of(dims, sizes);
        let mut x = x.with_rank(dims.len());
        for (axis, &extent) in extents.iter().enumerate() {
            if same(&x.dims[axis], &dims[axis]) {
                x = x.resized(axis, extent.padded);
            } else if !x.dims[axis].is(1) && x.lengths[axis].or(extent.lengths).is_some() {
                x = self.spread(x, axis, extent);
            }
        }
        with_extents(x.data.expand(self.padded_sizes(&extents)), &extents)
    }
}
