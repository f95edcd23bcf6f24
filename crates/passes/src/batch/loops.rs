//! Loops. The batch makes trips for as long as any example would, and one that has finished keeps
//! its values.

use unspool_ir::{DType, Dim, LoopParts, Node, Result, Trip, ValueId, Var, bail};

use super::collected::Collection;
use super::edges::{Kind, Kinds, any};
use super::value::Value;
use super::{Batcher, Context};

/// How a loop knows which examples are still going.
#[derive(Clone, Copy)]
enum Control<'g> {
    /// They all are, for as long as any is.
    Shared,
    /// Each has this many trips.
    Counted(Var<'g>),
    /// The loop carries their [`Progress`].
    Flagged,
}

/// How far each example is, in a loop that its data ends.
#[derive(Clone, Copy)]
struct Progress<'g> {
    /// Booleans `[batch]`: which make the next trip.
    active: Var<'g>,
    /// int64 `[batch]`: how many each has made.
    trips: Var<'g>,
}

/// All that the batched loop carries.
struct Carried<'g> {
    /// The data and lengths of the example's own carried values.
    values: Vec<Var<'g>>,
    /// For each ragged axis of each row, the size that the first trip padded it to.
    row_sizes: Vec<Var<'g>>,
    progress: Option<Progress<'g>>,
}

impl<'g> Carried<'g> {
    fn list(&self) -> Vec<Var<'g>> {
        let progress = self.progress.iter().flat_map(|it| [it.active, it.trips]);
        let tensors = self.values.iter().chain(&self.row_sizes).copied();
        tensors.chain(progress).collect()
    }

    /// The inverse of [`list`](Self::list), for tensors that are laid out as these are.
    fn like(&self, tensors: &[Var<'g>]) -> Self {
        let (values, rest) = tensors.split_at(self.values.len());
        let (row_sizes, rest) = rest.split_at(self.row_sizes.len());
        Self {
            values: values.to_vec(),
            row_sizes: row_sizes.to_vec(),
            progress: rest
                .first_chunk()
                .map(|&[active, trips]| Progress { active, trips }),
        }
    }
}

/// How the batched loop is entered.
struct Start<'g> {
    control: Control<'g>,
    max_trips: Var<'g>,
    condition: Var<'g>,
    progress: Option<Progress<'g>>,
}

/// What every trip of one attempt at a loop has in common.
struct Attempt<'a, 'g> {
    parts: LoopParts<'g>,
    control: Control<'g>,
    carried_kinds: &'a [Kind],
    rows: &'a [Collection<'g>],
}

impl<'g> Batcher<'g> {
    /// Whether `index` is the counter of a loop that stays below `size`.
    pub(super) fn counts_below(&self, index: ValueId, size: &Dim) -> bool {
        let bound = self.counters.get(&index);
        bound.is_some_and(|bound| bound.at_most(size))
    }

    pub(super) fn repeat(&mut self, node: &'g Node) -> Result<Vec<Value<'g>>> {
        let parts = node.loop_parts();
        let bound = self.rewriter.source.content(parts.max_trips).clone();
        self.counters.insert(parts.trip, bound);
        self.settle(node, |this, assumed, found| {
            found.diverges |= this.get(parts.max_trips).each || this.get(parts.condition).each;
            for (kind, &initial) in found.results.iter_mut().zip(parts.initial) {
                kind.cover(&this.get(initial));
            }
            if found == assumed {
                this.attempt_loop(parts, assumed, found)
            } else {
                // It is tried again at once, with the wider forms.
                Ok(vec![])
            }
        })
    }

    fn attempt_loop(
        &mut self,
        parts: LoopParts<'g>,
        assumed: &Kinds,
        found: &mut Kinds,
    ) -> Result<Vec<Value<'g>>> {
        let draft = self.draft;
        let (carried_kinds, row_kinds) = assumed.results.split_at(parts.initial.len());
        let rows = self.collections(parts, row_kinds);
        let values = parts.initial.iter().zip(carried_kinds);
        let mut initial = Carried {
            values: values
                .flat_map(|(&value, &kind)| self.carried(self.get(value), kind))
                .collect(),
            row_sizes: vec![draft.int(0); rows.iter().map(Collection::ragged_axes).sum()],
            progress: None,
        };

        let Start {
            control,
            max_trips,
            condition,
            progress,
        } = self.start(parts, assumed.diverges);
        initial.progress = progress;
        let attempt = Attempt {
            parts,
            control,
            carried_kinds,
            rows: &rows,
        };
        let mut failure = Ok(());
        let state = initial.list();
        let changing = self.changing_sizes(parts, carried_kinds);
        let outputs =
            draft.repeat_changing(max_trips, condition, &state, &changing, |trip, carried| {
                let next = self.trip(&attempt, trip, initial.like(carried), found);
                next.unwrap_or_else(|error| {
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

        let (finals, stacks) = outputs.split_at(state.len());
        let finals = initial.like(finals);
        let trips = match control {
            Control::Shared => None,
            Control::Counted(counts) => Some(counts.maximum(0)),
            Control::Flagged => finals.progress.map(|progress| progress.trips),
        };
        let mut tensors = finals.values.into_iter();
        let mut results: Vec<_> = carried_kinds
            .iter()
            .filter_map(|&kind| self.unflatten(&mut tensors, kind))
            .collect();
        let mut stacks = stacks.iter().copied();
        results.extend(
            rows.iter()
                .filter_map(|rows| self.collected(rows, &mut stacks, trips)),
        );
        Ok(results)
    }

    /// `diverges` is whether the examples may end at different trips.
    fn start(&self, parts: LoopParts, diverges: bool) -> Start<'g> {
        let count = self.get(parts.max_trips);
        let condition = self.get(parts.condition);
        if !diverges {
            return Start {
                control: Control::Shared,
                max_trips: count.data,
                condition: condition.data,
                progress: None,
            };
        }
        let starts = || self.filled(&self.lifted(condition.clone()), false).data;
        if self.rewriter.source.integer(parts.go_on) == Some(1) {
            let all_start =
                self.context.active.is_none() && self.draft.content(condition.data).is(1);
            let counts = if all_start {
                count.data
            } else {
                starts().select(count.data, 0)
            };
            return Start {
                control: Control::Counted(counts),
                max_trips: counts.max(0),
                condition: self.draft.flag(true),
                progress: None,
            };
        }
        let active = starts() & count.data.gt(0);
        let trips = self.g.zeros(DType::I64, [self.count]);
        Start {
            control: Control::Flagged,
            max_trips: if count.each {
                count.data.max(0)
            } else {
                count.data
            },
            condition: any(active),
            progress: Some(Progress { active, trips }),
        }
    }

    /// The tensors that carry a value into a trip. That may select between it and a real value, so
    /// even a placeholder needs a row for each example.
    fn carried(&self, mut value: Value<'g>, kind: Kind) -> Vec<Var<'g>> {
        if kind.each && !value.each && self.draft.is_undefined(value.data) {
            value.data = self.repeated(value.data);
            value.each = true;
        }
        self.flatten(&value, kind)
    }

    /// The carried sizes that start as fixed and do not stay so, by their tensor and its axis. A
    /// side that the first trip does not take may be invalid for them.
    fn changing_sizes(&self, parts: LoopParts, kinds: &[Kind]) -> Vec<(usize, usize)> {
        let source = self.rewriter.source;
        let mut changing = Vec::new();
        let mut tensor = 0;
        for (at, kind) in kinds.iter().enumerate() {
            let first = source.shape(parts.initial[at]);
            let later = source.shape(parts.params[at]);
            for (axis, (first, later)) in first.iter().zip(later).enumerate() {
                if first.fixed().is_some() && first != later {
                    changing.push((tensor, axis + usize::from(kind.each)));
                }
            }
            tensor += 1 + kind.ragged_axes().count();
        }
        changing
    }

    fn trip(
        &mut self,
        attempt: &Attempt<'_, 'g>,
        trip: Var<'g>,
        before: Carried<'g>,
        found: &mut Kinds,
    ) -> Result<Trip<'g>> {
        let active = match attempt.control {
            Control::Shared => None,
            Control::Counted(counts) => Some(trip.lt(counts)),
            Control::Flagged => before.progress.map(|progress| progress.active),
        };
        let mut tensors = before.values.iter().copied();
        let kinds = attempt.carried_kinds.iter();
        let params = kinds.map(|&kind| self.unflatten(&mut tensors, kind));
        let arguments = [Some(Value::shared(trip))].into_iter().chain(params);
        let Some(arguments) = arguments.collect() else {
            bail!(
                Unsupported,
                "a carried value is ragged, and its rank changes"
            )
        };
        let context = active.map_or(self.context, Context::some_of);
        self.within(context, |this| {
            this.block(attempt.parts.body, arguments);
            if this.draft.has_failed() {
                return Ok(Trip {
                    condition: trip,
                    carried: vec![],
                    collected: vec![],
                });
            }
            this.end_trip(attempt, trip, active, &before, found)
        })
    }

    /// What a translated body hands on. `active` is `None` if no example finishes before another.
    fn end_trip(
        &self,
        attempt: &Attempt<'_, 'g>,
        trip: Var<'g>,
        active: Option<Var<'g>>,
        before: &Carried<'g>,
        found: &mut Kinds,
    ) -> Result<Trip<'g>> {
        let parts = attempt.parts;
        let go_on = self.get(parts.go_on);
        found.diverges |= go_on.each;
        let (found_carried, found_rows) = found.results.split_at_mut(parts.next.len());

        let mut values = Vec::new();
        for (at, &next) in parts.next.iter().enumerate() {
            let kept = match active {
                Some(active) => self.merge(active, self.get(next), self.get(parts.params[at]))?,
                None => self.get(next),
            };
            found_carried[at].cover(&kept);
            values.extend(self.carried(kept, attempt.carried_kinds[at]));
        }

        let mut row_sizes = before.row_sizes.clone();
        let mut unused_sizes = row_sizes.iter_mut();
        let mut collected = Vec::new();
        for (at, &row) in parts.rows.iter().enumerate() {
            let row = self.get(row).only_for(active);
            found_rows[at].cover(&row);
            collected.extend(self.collect(&attempt.rows[at], row, trip, &mut unused_sizes));
        }

        let progress = before.progress.map(|progress| {
            // A finished example never starts again.
            let mut still = progress.active & go_on.data;
            let count = self.get(parts.max_trips);
            if count.each {
                still = still & (trip + 1).lt(count.data);
            }
            Progress {
                active: still,
                trips: progress.trips + progress.active.cast(DType::I64),
            }
        });
        let condition = match progress {
            Some(progress) => any(progress.active),
            None if go_on.each => any(go_on.data),
            None => go_on.data,
        };
        let after = Carried {
            values,
            row_sizes,
            progress,
        };
        Ok(Trip {
            condition,
            carried: after.list(),
            collected,
        })
    }
}
