//! Making operands agree on an axis, exactly or by broadcasting, and the rules that need little else.

use unspool_ir::{Dim, Hazard, Op};

use super::Batcher;
use super::value::{Extent, Value, column, positions, same};

impl<'g> Batcher<'g> {
    /// Makes operands agree on axes that must have one size in each example. Gives that axis.
    pub(super) fn unify(&self, operands: &mut [(&mut Value<'g>, usize)]) -> Extent<'g> {
        let extents: Vec<_> = operands
            .iter()
            .map(|(value, axis)| value.extent(*axis))
            .collect();
        let leader = extents
            .iter()
            .position(|extent| extent.lengths.is_none())
            .unwrap_or(0);
        let (dim, mut common) = (
            operands[leader].0.dims[operands[leader].1].clone(),
            extents[leader],
        );
        if common.lengths.is_some() {
            common.padded = extents
                .iter()
                .fold(common.padded, |least, extent| least.minimum(extent.padded));
            // Only an inactive example, whose operands need not agree, can be longer.
            if self.draft.content(common.padded) != self.draft.content(extents[leader].padded) {
                common.lengths = Some(common.size().minimum(common.padded));
            }
        }
        for (index, (value, axis)) in operands
            .iter_mut()
            .enumerate()
            .filter(|(index, _)| extents[*index].lengths.is_some())
        {
            if index != leader && !same(&value.dims[*axis], &dim) {
                let holds = extents[index].size().equal(extents[leader].size());
                **value = self.require(value.clone(), holds, "the operands' sizes differ");
            }
            let fitted = if common.lengths.is_some() {
                value.cut(*axis, common.padded)
            } else {
                value.resized(*axis, common.padded)
            };
            **value = fitted.with_lengths(*axis, common.lengths);
        }
        common
    }

    /// Repeats an axis in the examples where it has size 1. In the others it must have the size of `target`.
    fn spread(&self, value: Value<'g>, axis: usize, target: Extent<'g>) -> Value<'g> {
        let (own, rank) = (value.size(axis), value.rank());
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
    pub(super) fn broadcast(
        &self,
        operands: &mut [Value<'g>],
        axis: usize,
    ) -> Option<unspool_ir::Var<'g>> {
        let mut sized: Vec<_> = operands
            .iter_mut()
            .filter(|value| !value.dims[axis].is(1))
            .map(|value| (value, axis))
            .collect();
        if sized.iter().all(|(value, _)| value.lengths[axis].is_none()) {
            return None;
        } else if sized.len() == 1
            || sized
                .iter()
                .all(|(value, _)| same(&value.dims[axis], &sized[0].0.dims[axis]))
        {
            return self.unify(&mut sized).lengths;
        }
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
        sized
            .into_iter()
            .for_each(|(value, _)| *value = self.spread(value.clone(), axis, target));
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
        let (rank, originals) = (
            inputs.iter().map(Value::rank).max().unwrap_or(0),
            inputs.clone(),
        );
        let mut operands: Vec<_> = inputs
            .into_iter()
            .map(|input| input.with_rank(rank))
            .collect();
        let lengths: Vec<_> = (0..rank)
            .map(|axis| self.broadcast(&mut operands, axis))
            .collect();
        // A shared operand broadcasts as it is.
        operands
            .iter_mut()
            .zip(originals)
            .filter(|(operand, _)| !operand.each)
            .for_each(|(operand, original)| *operand = original);
        if op.hazard() == Some(Hazard::Divisor) && !self.is_safe_divisor(&operands[1]) {
            operands[1] = self.safe_divisor(&operands[0], operands[1].clone());
        }
        Value::each(
            self.draft.apply(
                op.clone(),
                &Vec::from_iter(operands.iter().map(|operand| operand.data)),
            ),
            lengths,
        )
    }

    pub(super) fn expand(&self, x: Value<'g>, sizes: &[Value<'g>], dims: &[Dim]) -> Value<'g> {
        let extents: Vec<_> = sizes
            .iter()
            .zip(dims)
            .map(|(size, dim)| self.extent(dim, size))
            .collect();
        let mut x = x.with_rank(dims.len());
        for (axis, &extent) in extents.iter().enumerate() {
            if same(&x.dims[axis], &dims[axis]) {
                x = x.resized(axis, extent.padded);
            } else if !x.dims[axis].is(1) && x.lengths[axis].or(extent.lengths).is_some() {
                x = self.spread(x, axis, extent);
            }
        }
        let padded = [self.count]
            .into_iter()
            .chain(extents.iter().map(|extent| extent.padded));
        Value::each(
            x.data.expand(padded),
            extents.iter().map(|extent| extent.lengths),
        )
    }
}
