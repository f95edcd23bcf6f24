//! What branches and loops share: values that cross the edge of a block, or come from two.
//!
//! A value that crosses the edge of a block must have one form on every path. The forms start as narrow as can be
//! (shared, not ragged), and a node is translated again whenever its blocks show that one must be wider.

use std::collections::HashMap;

use unspool_ir::{DType, Node, Op, Result, Var, ensure};

use super::value::{Value, column};
use super::{Batcher, Context};

/// The form of a value.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Kind {
    pub each: bool,
    /// A bit for each ragged axis.
    ragged: u16,
}

impl Kind {
    pub fn ragged_axes(self) -> impl Iterator<Item = usize> {
        (0..16).filter(move |axis| self.ragged >> axis & 1 == 1)
    }

    /// Widens this form until it can hold `value`.
    pub fn cover(&mut self, value: &Value) {
        self.each |= value.each;
        for (axis, lengths) in value.lengths.iter().enumerate() {
            self.ragged |= u16::from(lengths.is_some()) << axis;
        }
    }
}

/// The forms of a node's results.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Kinds {
    /// Whether a loop's examples end at different trips.
    pub diverges: bool,
    pub results: Vec<Kind>,
}

pub(super) fn any(flags: Var<'_>) -> Var<'_> {
    flags.cast(DType::I64).sum(0).gt(0)
}

impl<'g> Batcher<'g> {
    /// Calls `attempt` with the forms assumed so far and a copy to widen, until it widens none.
    pub(super) fn settle<T>(
        &mut self,
        node: &Node,
        mut attempt: impl FnMut(&mut Self, &Kinds, &mut Kinds) -> T,
    ) -> T {
        let narrowest = || Kinds {
            diverges: false,
            results: vec![Kind::default(); node.outputs.len()],
        };
        let mut assumed = self
            .kinds
            .remove(&node.outputs[0])
            .unwrap_or_else(narrowest);
        loop {
            let mut found = assumed.clone();
            let result = attempt(self, &assumed, &mut found);
            if found == assumed || self.draft.has_failed() {
                self.kinds.insert(node.outputs[0], found);
                return result;
            }
            assumed = found;
        }
    }

    /// Translates code for other examples, or in another block, whose sizes must not be used after it.
    pub(super) fn within<T>(
        &mut self,
        context: Context<'g>,
        translate: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let outer = std::mem::replace(&mut self.context, context);
        self.extents.push(HashMap::new());
        let result = translate(self);
        self.extents.pop();
        self.context = outer;
        result
    }

    /// A value's data and lengths in the form `kind`. If that is too narrow they only have the right types.
    pub(super) fn flatten(&self, value: &Value<'g>, kind: Kind) -> Vec<Var<'g>> {
        let data = match (value.each, kind.each) {
            (_, true) => self.lifted(value.clone()).data,
            (true, false) if self.draft.ty(value.data).ranks().count_ones() == 1 => {
                value.data.gather(0, 0)
            }
            (_, false) => value.data,
        };
        let size = |axis| {
            if axis < value.rank() {
                value.size(axis)
            } else {
                self.draft.int(0)
            }
        };
        let lengths = kind
            .ragged_axes()
            .map(|axis| size(axis).expand([self.count]));
        [data].into_iter().chain(lengths).collect()
    }

    /// The inverse of [`flatten`](Self::flatten).
    pub(super) fn unflatten(
        &self,
        tensors: &mut impl Iterator<Item = Var<'g>>,
        kind: Kind,
    ) -> Option<Value<'g>> {
        let data = tensors.next()?;
        let mut value = if kind.each {
            Value::each(data, vec![None; data.rank().saturating_sub(1)])
        } else {
            Value::shared(data)
        };
        for (axis, lengths) in kind.ragged_axes().zip(tensors) {
            *value.lengths.get_mut(axis)? = Some(lengths);
        }
        Some(value)
    }

    /// `yes` for the examples in which `condition` holds, and `no` for the others.
    pub(super) fn merge(
        &self,
        condition: Var<'g>,
        mut yes: Value<'g>,
        mut no: Value<'g>,
    ) -> Result<Value<'g>> {
        if self.draft.is_undefined(yes.data) {
            return Ok(self.instead_of(&yes, no));
        } else if self.draft.is_undefined(no.data) {
            return Ok(self.instead_of(&no, yes));
        }
        ensure!(
            self.is_ranked(&yes) && self.is_ranked(&no) && yes.rank() == no.rank(),
            Unsupported,
            "the rank of a result would differ between examples"
        );
        if yes.is_same(&no) {
            return Ok(yes);
        }
        let mut lengths = Vec::new();
        for axis in 0..yes.rank() {
            let (a, b) = (yes.extent(axis), no.extent(axis));
            lengths.push(if yes.shares_size(&no, axis) {
                a.lengths
            } else {
                Some(condition.select(a.size(), b.size()))
            });
            if lengths[axis].is_some() {
                let padded = a.padded.maximum(b.padded);
                (yes, no) = (yes.resized(axis, padded), no.resized(axis, padded));
            }
        }
        let data = column(condition, yes.rank()).select(yes.data, no.data);
        Ok(Value::each(data, lengths))
    }

    /// `value` for all examples. The placeholder may stand for a side that can only fail, and then
    /// its check is kept.
    fn instead_of(&self, placeholder: &Value<'g>, value: Value<'g>) -> Value<'g> {
        match self.draft.definition(placeholder.data) {
            Some((check @ Op::Check(_), operands)) => {
                value.with(self.draft.apply(check, &[value.data, operands[1]]))
            }
            _ => value,
        }
    }
}
