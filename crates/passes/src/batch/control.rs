//! Branches and loops.
//!
//! A value that crosses the edge of a block must have one form on every path. The forms start as narrow as can be
//! (shared, not ragged), and a node is translated again whenever its blocks show that one must be wider.

use std::collections::HashMap;

use unspool_ir::internal::VarInternals;
use unspool_ir::{DType, Dim, Node, Op, Result, Trip, Type, Var, bail, ensure};

use super::value::{Extent, Value, column, same};
use super::{Batcher, Context};

/// The form of a value.
#[derive(Clone, Copy, Default, PartialEq)]
struct Kind {
    each: bool,
    /// A bit for each ragged axis.
    ragged: u16,
}

impl Kind {
    fn ragged_axes(self) -> impl Iterator<Item = usize> {
        (0..16).filter(move |axis| self.ragged >> axis & 1 == 1)
    }

    fn cover(&mut self, value: &Value) {
        self.each |= value.each;
        self.ragged |= value
            .lengths
            .iter()
            .enumerate()
            .map(|(axis, lengths)| u16::from(lengths.is_some()) << axis)
            .sum::<u16>();
    }
}

/// The forms of a node's results.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Kinds {
    /// Whether a loop's examples end at different trips.
    diverges: bool,
    results: Vec<Kind>,
}

/// How a loop knows which examples are still going.
#[derive(Clone, Copy)]
enum Control<'g> {
    /// They all are, for as long as any is.
    Shared,
    /// Each has this many trips.
    Counted(Var<'g>),
    /// The loop carries a flag for each, and the trips that each has made.
    Flagged,
}

fn any(flags: Var<'_>) -> Var<'_> {
    flags.cast(DType::I64).sum(0).gt(0)
}

impl<'g> Batcher<'g> {
    /// Calls `attempt` with the forms assumed so far and a copy to widen, until it widens none.
    fn settle<T>(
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
    fn within<T>(&mut self, context: Context<'g>, translate: impl FnOnce(&mut Self) -> T) -> T {
        let outer = std::mem::replace(&mut self.context, context);
        self.extents.push(HashMap::new());
        let result = translate(self);
        self.extents.pop();
        self.context = outer;
        result
    }

    /// A value's data and lengths in the form `kind`. If that is too narrow they only have the right types.
    fn flatten(&self, value: &Value<'g>, kind: Kind) -> Vec<Var<'g>> {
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
        [data]
            .into_iter()
            .chain(
                kind.ragged_axes()
                    .map(|axis| size(axis).expand([self.count])),
            )
            .collect()
    }

    /// The inverse of [`flatten`](Self::flatten).
    fn unflatten(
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
    fn merge(&self, condition: Var<'g>, yes: Value<'g>, no: Value<'g>) -> Result<Value<'g>> {
        if self.draft.is_undefined(yes.data) || self.draft.is_undefined(no.data) {
            let (placeholder, value) = if self.draft.is_undefined(yes.data) {
                (yes, no)
            } else {
                (no, yes)
            };
            // The placeholder may stand for a side that can only fail.
            return Ok(match self.draft.definition(placeholder.data) {
                Some((check @ Op::Check(_), operands)) => {
                    value.with(self.draft.apply(check, &[value.data, operands[1]]))
                }
                _ => value,
            });
        }
        let is_ranked = |value: &Value<'g>| matches!(self.draft.ty(value.data), Type::Tensor(_));
        ensure!(
            is_ranked(&yes) && is_ranked(&no) && yes.rank() == no.rank(),
            Unsupported,
            "the rank of a result would differ between examples"
        );
        let ids = |value: &Value| {
            (
                value.data.value_id(),
                Vec::from_iter(value.lengths.iter().map(|own| own.map(Var::value_id))),
            )
        };
        if ids(&yes) == ids(&no) {
            return Ok(yes);
        }
        let (mut yes, mut no, mut lengths) = (yes, no, Vec::new());
        for axis in 0..yes.rank() {
            let (a, b) = (yes.extent(axis), no.extent(axis));
            let is_equal = same(&yes.dims[axis], &no.dims[axis])
                && a.lengths.map(Var::value_id) == b.lengths.map(Var::value_id);
            lengths.push(if is_equal {
                a.lengths
            } else {
                Some(condition.select(a.size(), b.size()))
            });
            if lengths[axis].is_some() {
                let padded = a.padded.maximum(b.padded);
                (yes, no) = (yes.resized(axis, padded), no.resized(axis, padded));
            }
        }
        Ok(Value::each(
            column(condition, yes.rank()).select(yes.data, no.data),
            lengths,
        ))
    }

    pub(super) fn branch(
        &mut self,
        node: &'g Node,
        condition: Value<'g>,
    ) -> Result<Vec<Value<'g>>> {
        if condition.each {
            let [yes, no] = [true, false].map(|taken| {
                let takes = if taken {
                    condition.data
                } else {
                    !condition.data
                };
                let active = self.context.active.map_or(takes, |active| active & takes);
                self.within(
                    Context {
                        active: Some(active),
                        any: Some(any(active)),
                    },
                    |this| this.block(node.side(taken), vec![]),
                )
            });
            return yes
                .into_iter()
                .zip(no)
                .map(|(yes, no)| self.merge(condition.data, yes, no))
                .collect();
        }
        let draft = self.draft;
        let (tensors, kinds) = self.settle(node, |this, assumed, found| {
            let side = |taken| {
                this.within(this.context, |this| {
                    let results = this.block(node.side(taken), vec![]);
                    found
                        .results
                        .iter_mut()
                        .zip(&results)
                        .for_each(|(kind, value)| kind.cover(value));
                    results
                        .iter()
                        .zip(&assumed.results)
                        .flat_map(|(value, &kind)| this.flatten(value, kind))
                        .collect()
                })
            };
            (
                draft.lenient_branch(condition.data, side),
                assumed.results.clone(),
            )
        });
        let mut tensors = tensors.into_iter();
        match kinds
            .into_iter()
            .map(|kind| self.unflatten(&mut tensors, kind))
            .collect()
        {
            Some(values) => Ok(values),
            None => bail!(
                Unsupported,
                "a result is ragged, and its rank depends on the branch"
            ),
        }
    }

    pub(super) fn repeat(
        &mut self,
        node: &'g Node,
        inputs: &[Value<'g>],
    ) -> Result<Vec<Value<'g>>> {
        let bound = self
            .rewriter
            .source
            .ty(node.inputs[0])
            .tensor()
            .map_or(Dim::Unknown, |count| count.value.clone());
        self.counters.insert(node.blocks[0].params[0], bound);
        self.settle(node, |this, assumed, found| {
            found.diverges |= inputs[0].each || inputs[1].each;
            found
                .results
                .iter_mut()
                .zip(&inputs[2..])
                .for_each(|(kind, value)| kind.cover(value));
            if found == assumed {
                this.attempt_loop(node, inputs, assumed, found)
            } else {
                Ok(vec![])
            }
        })
    }

    fn attempt_loop(
        &mut self,
        node: &'g Node,
        inputs: &[Value<'g>],
        assumed: &Kinds,
        found: &mut Kinds,
    ) -> Result<Vec<Value<'g>>> {
        let (draft, source, body) = (self.draft, self.rewriter.source, &node.blocks[0]);
        let (carried_kinds, row_kinds) = assumed.results.split_at(inputs.len() - 2);
        let (count, mut state) = (inputs[0].data, Vec::new());
        state.extend(
            inputs[2..]
                .iter()
                .zip(carried_kinds)
                .flat_map(|(value, &kind)| self.flatten(value, kind)),
        );
        // Every row of a ragged result is padded as the first is, unless its size is known outside the loop.
        let rows = row_kinds.iter().zip(&body.results[body.params.len()..]);
        let row_extents: Vec<Vec<_>> = rows
            .map(|(kind, &row)| {
                kind.ragged_axes()
                    .map(|axis| self.known_extent(&source.shape(row)[axis]))
                    .collect()
            })
            .collect();
        state.extend(row_extents.iter().flatten().map(|_| draft.int(0)));

        let starts = || self.filled(&self.lifted(inputs[1].clone()), false).data;
        let (control, max_trips, condition) = if !assumed.diverges {
            (Control::Shared, count, self.filled(&inputs[1], false).data)
        } else if source.integer(body.results[0]) == Some(1) {
            let all_start = self.context.active.is_none() && draft.content(inputs[1].data).is(1);
            let counts = if all_start {
                count
            } else {
                starts().select(count, 0)
            };
            (Control::Counted(counts), counts.max(0), draft.flag(true))
        } else {
            let live = starts() & count.gt(0);
            state.extend([live, self.g.zeros(DType::I64, [self.count])]);
            (
                Control::Flagged,
                if inputs[0].each { count.max(0) } else { count },
                any(live),
            )
        };
        let shape = LoopShape {
            node,
            control,
            count: inputs[0].clone(),
            carried_kinds,
            row_kinds,
            row_extents: &row_extents,
        };
        let mut failure = Ok(());
        let outputs = draft.repeat(max_trips, condition, &state, |trip, carried| {
            self.trip(&shape, trip, carried, found)
                .unwrap_or_else(|error| {
                    failure = Err(error);
                    Trip {
                        condition,
                        carried: carried.to_vec(),
                        collected: vec![],
                    }
                })
        });
        failure?;
        if draft.has_failed() {
            return Ok(vec![]);
        }
        let trips = match control {
            Control::Shared => None,
            Control::Counted(counts) => Some(counts.maximum(0)),
            Control::Flagged => Some(outputs[state.len() - 1]),
        };
        let (mut finals, mut stacks) = (
            outputs[..state.len()].iter().copied(),
            outputs[state.len()..].iter().copied(),
        );
        let mut results: Vec<_> = carried_kinds
            .iter()
            .filter_map(|&kind| self.unflatten(&mut finals, kind))
            .collect();
        results.extend(
            row_kinds
                .iter()
                .zip(&row_extents)
                .filter_map(|(&kind, extents)| self.collected(&mut stacks, kind, extents, trips)),
        );
        Ok(results)
    }

    fn trip(
        &mut self,
        shape: &LoopShape<'_, 'g>,
        trip: Var<'g>,
        carried: &[Var<'g>],
        found: &mut Kinds,
    ) -> Result<Trip<'g>> {
        let (body, mut tensors) = (&shape.node.blocks[0], carried.iter().copied());
        let live = match shape.control {
            Control::Shared => None,
            Control::Counted(counts) => Some(trip.lt(counts)),
            Control::Flagged => Some(carried[carried.len() - 2]),
        };
        let before = shape
            .carried_kinds
            .iter()
            .map(|&kind| self.unflatten(&mut tensors, kind));
        let Some(arguments) = [Some(Value::shared(trip))]
            .into_iter()
            .chain(before)
            .collect()
        else {
            bail!(
                Unsupported,
                "a carried value is ragged, and its rank changes"
            )
        };
        self.within(
            Context {
                active: live.or(self.context.active),
                any: None,
            },
            |this| {
                let results = this.block(body, arguments);
                let Some((go_on, results)) = results.split_first() else {
                    return Ok(Trip {
                        condition: trip,
                        carried: vec![],
                        collected: vec![],
                    });
                };
                let (after, rows) = results.split_at(shape.carried_kinds.len());
                found.diverges |= go_on.each;
                let mut next = Trip {
                    condition: if go_on.each {
                        any(go_on.data)
                    } else {
                        go_on.data
                    },
                    carried: vec![],
                    collected: vec![],
                };
                for (at, after) in after.iter().enumerate() {
                    // A finished example keeps its values.
                    let kept = live.map_or(Ok(after.clone()), |live| {
                        this.merge(live, after.clone(), this.get(body.params[1 + at]))
                    })?;
                    found.results[at].cover(&kept);
                    next.carried
                        .extend(this.flatten(&kept, shape.carried_kinds[at]));
                }
                for (at, row) in rows.iter().enumerate() {
                    let (kind, mut row) = (shape.row_kinds[at], row.clone());
                    if let Some(live) = live {
                        // Nothing reads the rows after an example's end, and saying so lets products skip them.
                        row = Value {
                            each: true,
                            ..row.with(column(live, row.rank()).select(row.data, 0))
                        };
                    }
                    found.results[after.len() + at].cover(&row);
                    let sizes = this.flatten(&row, kind).split_off(1);
                    for ((axis, outer), first_padded) in kind
                        .ragged_axes()
                        .zip(&shape.row_extents[at])
                        .zip(&mut tensors)
                    {
                        let padded = outer.map_or_else(
                            || trip.equal(0).select(row.padded(axis), first_padded),
                            |outer| outer.padded,
                        );
                        row = row.resized(axis, padded);
                        next.carried.push(padded);
                    }
                    next.collected.push(this.flatten(&row, kind)[0]);
                    next.collected.extend(
                        sizes
                            .into_iter()
                            .map(|sizes| this.filled(&Value::each(sizes, []), -1).data),
                    );
                }
                if let (Control::Flagged, Some(live)) = (shape.control, live) {
                    // A finished example never starts again.
                    let still = if shape.count.each {
                        live & go_on.data & (trip + 1).lt(shape.count.data)
                    } else {
                        live & go_on.data
                    };
                    next.carried
                        .extend([still, carried[carried.len() - 1] + live.cast(DType::I64)]);
                    next.condition = any(still);
                }
                Ok(next)
            },
        )
    }

    /// A collected value, from its stacked rows and their stacked lengths, which are -1 after an example's end.
    fn collected(
        &mut self,
        stacks: &mut impl Iterator<Item = Var<'g>>,
        kind: Kind,
        outer: &[Option<Extent<'g>>],
        trips: Option<Var<'g>>,
    ) -> Option<Value<'g>> {
        let rows = stacks.next()?;
        if !kind.each {
            return Some(Value::shared(rows));
        }
        let mut value = Value::each(
            rows.transpose(0, 1),
            [trips].into_iter().chain(vec![None; rows.rank() - 2]),
        );
        for ((axis, outer), sizes) in kind.ragged_axes().zip(outer).zip(stacks) {
            let lengths = outer
                .and_then(|outer| outer.lengths)
                .unwrap_or_else(|| sizes.max(0).clip(0, value.padded(axis + 1)));
            value.data = self.draft.check(
                value.data,
                sizes.equal(lengths) | sizes.lt(0),
                "a collected value changed its shape",
            );
            value.lengths[axis + 1] = Some(lengths);
        }
        self.zero_padded
            .extend((kind.ragged == 0).then_some(value.data.value_id()));
        Some(value)
    }
}

/// What every trip of one attempt at a loop has in common.
struct LoopShape<'a, 'g> {
    node: &'g Node,
    control: Control<'g>,
    count: Value<'g>,
    carried_kinds: &'a [Kind],
    row_kinds: &'a [Kind],
    /// For each ragged axis of each collected value, its size if that is known outside the loop.
    row_extents: &'a [Vec<Option<Extent<'g>>>],
}
