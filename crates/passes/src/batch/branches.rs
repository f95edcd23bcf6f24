//! Branches. One whose condition is shared stays a branch. Otherwise each side is translated for the
//! examples that take it, and each example selects its own results.
//!
//! A side may be invalid for the sizes at hand when no example takes it. So unless it is known to be
//! harmless, it goes behind a *guard*: a branch on whether any example does.

use unspool_ir::internal::VarInternals;
use unspool_ir::{Block, Dim, Node, Op, Result, Type, ValueId, Var, bail};

use super::edges::any;
use super::sizes::compute;
use super::value::Value;
use super::{Batcher, Context};

impl<'g> Batcher<'g> {
    pub(super) fn branch(
        &mut self,
        node: &'g Node,
        condition: Value<'g>,
    ) -> Result<Vec<Value<'g>>> {
        if condition.each {
            self.both_sides(node, condition.data)
        } else {
            self.one_side(node, condition.data)
        }
    }

    fn one_side(&mut self, node: &'g Node, condition: Var<'g>) -> Result<Vec<Value<'g>>> {
        let draft = self.draft;
        let (tensors, kinds) = self.settle(node, |this, assumed, found| {
            let side = |taken| {
                this.within(this.context, |this| {
                    let results = this.block(node.side(taken), vec![]);
                    let mut tensors = Vec::new();
                    for (at, result) in results.into_iter().enumerate() {
                        let result = this.without_placeholder(result, node.outputs[at]);
                        found.results[at].cover(&result);
                        tensors.extend(this.flatten(&result, assumed.results[at]));
                    }
                    tensors
                })
            };
            let tensors = draft.lenient_branch(condition, side);
            (tensors, assumed.results.clone())
        });
        let mut tensors = tensors.into_iter();
        let values = kinds
            .into_iter()
            .map(|kind| self.unflatten(&mut tensors, kind));
        match values.collect() {
            Some(values) => Ok(values),
            None => bail!(
                Unsupported,
                "a result is ragged, and its rank depends on the branch"
            ),
        }
    }

    /// Zeros of the sizes that the type of `output` promises, in place of an empty placeholder.
    /// Alone, nothing would read it, but a later side that no example takes may.
    fn without_placeholder(&self, result: Value<'g>, output: ValueId) -> Value<'g> {
        let is_placeholder = matches!(
            self.draft.definition(result.data),
            Some((Op::Undefined { .. }, _))
        );
        let (true, Type::Tensor(promised)) = (is_placeholder, self.rewriter.source.ty(output))
        else {
            return result;
        };
        let size = |dim: &Dim| {
            let shared = compute(self.draft, dim, |value, axis| {
                (value < output && !dim.reads_data()).then(|| self.measure(value, axis))
            });
            let shared = shared.filter(|size| size.rank() == 0);
            shared.map_or(self.draft.int(0), |size| size.maximum(0))
        };
        let sizes: Vec<_> = promised.shape.iter().map(size).collect();
        Value::shared(self.g.zeros(promised.dtype, sizes))
    }

    fn both_sides(&mut self, node: &'g Node, condition: Var<'g>) -> Result<Vec<Value<'g>>> {
        let mut is_guarded = false;
        let [yes, no] = [true, false].map(|taken| {
            let takes = if taken { condition } else { !condition };
            let active = self.context.active.map_or(takes, |active| active & takes);
            let side = node.side(taken);
            if self.is_harmless(side) {
                self.within(Context::maybe_none(active), |this| this.block(side, vec![]))
            } else {
                is_guarded = true;
                self.guarded(side, active)
            }
        });
        let merged = yes.into_iter().zip(no).map(|(mut yes, mut no)| {
            if is_guarded {
                self.match_sizes(&mut yes, &mut no);
            }
            self.merge(condition, yes, no)
        });
        merged.collect()
    }

    /// The results of a side that runs only if some example is `active`. If none is, they are zeros.
    fn guarded(&mut self, side: &'g Block, active: Var<'g>) -> Vec<Value<'g>> {
        let draft = self.draft;
        let is_taken = any(active);
        // Values are numbered in order, so the side's own come after that one.
        let is_inner = |tensor: Var| tensor.value_id() > is_taken.value_id();
        let mut results = Vec::new();
        // The taken side is built first, and lists what the other must stand in for.
        let mut leaving = Vec::new();
        let outputs = draft.branch(is_taken, |taken| {
            if !taken {
                return leaving.iter().map(|inner| self.stand_in(inner)).collect();
            }
            results = self.within(Context::some_of(active), |this| this.block(side, vec![]));
            for result in &results {
                leaving.extend(is_inner(result.data).then(|| result.clone()));
                let lengths = self.lengths_that_leave(result, is_inner);
                leaving.extend(lengths.map(|(_, lengths)| Value::each(lengths, [])));
            }
            let carriers = leaving.iter().map(|inner| self.carrier(inner.data));
            carriers.collect()
        });
        if draft.has_failed() {
            return vec![];
        }
        let mut outputs = outputs.into_iter();
        let outside = |inner: Value<'g>| {
            let mut outer = inner.clone();
            if is_inner(inner.data) {
                outer.data = self.carried_out(&inner, outputs.next()?);
            }
            for (axis, _) in self.lengths_that_leave(&inner, is_inner) {
                outer.lengths[axis] = Some(outputs.next()?);
            }
            Some(outer)
        };
        results.into_iter().filter_map(outside).collect()
    }

    /// The ragged axes of a side's result whose lengths must pass through the guard. Lengths from
    /// outside need not, if they still fit the stand-in.
    fn lengths_that_leave(
        &self,
        result: &Value<'g>,
        is_inner: impl Fn(Var) -> bool,
    ) -> impl Iterator<Item = (usize, Var<'g>)> {
        (0..result.rank()).filter_map(move |axis| {
            let lengths = result.lengths[axis]?;
            let padded = self.draft.dim(result.data, result.at(axis));
            let keeps_size =
                !padded.reads_data() && !padded.mentions(&|id| is_inner(self.draft.var(id)));
            (is_inner(lengths) || !keeps_size).then_some((axis, lengths))
        })
    }

    /// What takes a tensor out through the guard. A placeholder has only its check to hand on.
    fn carrier(&self, inner: Var<'g>) -> Var<'g> {
        let passed = self.draft.flag(true);
        match self.draft.definition(inner) {
            _ if !self.draft.is_undefined(inner) => inner,
            Some((check @ Op::Check(_), operands)) => {
                self.draft.apply(check, &[passed, operands[1]])
            }
            _ => passed,
        }
    }

    /// The inverse of [`carrier`](Self::carrier).
    fn carried_out(&self, inner: &Value<'g>, carrier: Var<'g>) -> Var<'g> {
        if !self.draft.is_undefined(inner.data) {
            return carrier;
        }
        let placeholder = Op::Undefined {
            dtype: inner.data.dtype(),
            rank: inner.data.rank(),
        };
        let placeholder = self.draft.apply(placeholder, &[]);
        self.draft.check(placeholder, carrier, "a branch failed")
    }

    /// What the guard gives for a tensor of the side when it is skipped. It has the same sizes where
    /// those follow from sizes outside, and is empty along the other axes.
    fn stand_in(&self, inner: &Value<'g>) -> Var<'g> {
        let draft = self.draft;
        if draft.is_undefined(inner.data) {
            return draft.flag(true);
        } else if let Type::Unranked(dtype, ranks) = draft.ty(inner.data) {
            let rank = ranks.trailing_zeros() as usize;
            return draft.apply(Op::Undefined { dtype, rank }, &[]);
        }
        let size = |axis: usize| {
            let fixed = inner.dims[axis].fixed().map(Dim::Fixed);
            let dim = fixed.unwrap_or_else(|| draft.dim(inner.data, inner.at(axis)));
            let known = compute(draft, &dim, |id, axis| {
                let axis = axis.filter(|_| draft.is_visible(id))?;
                let value = draft.var(id);
                // A loop's counter counts as a size.
                Some(if value.rank() == 0 {
                    value
                } else {
                    value.size(axis)
                })
            });
            known.map_or(draft.int(0), |size| size.maximum(0))
        };
        let batch = inner.each.then_some(self.count);
        let sizes: Vec<_> = batch
            .into_iter()
            .chain((0..inner.rank()).map(size))
            .collect();
        self.g.zeros(inner.data.dtype(), sizes)
    }

    /// Pads a stand-in where it is empty, though the two sides are known to give one size.
    fn match_sizes(&self, yes: &mut Value<'g>, no: &mut Value<'g>) {
        let is_real =
            |value: &Value<'g>| self.is_ranked(value) && !self.draft.is_undefined(value.data);
        if !is_real(yes) || !is_real(no) || yes.rank() != no.rank() {
            return;
        }
        for axis in 0..yes.rank() {
            if yes.shares_size(no, axis) && yes.lengths[axis].is_none() {
                let size = yes.padded(axis).maximum(no.padded(axis));
                *yes = yes.resized(axis, size);
                *no = no.resized(axis, size);
            }
        }
    }
}
