//! One phase: the loop itself, on some of the examples, until enough of them have finished.

use unspool_ir::{DType, Draft, Lanes, LoopParts, Op, Trip, Var};

use super::Thrift;

/// What a phase leaves.
pub(super) struct Phase<'g> {
    /// The trips of this phase and those before it.
    pub made: Var<'g>,
    pub state: Vec<Var<'g>>,
    pub stacks: Vec<Var<'g>>,
    /// int64: the positions, among this phase's examples, of those that need another phase.
    pub survivors: Var<'g>,
}

/// Translates one trip, given its number in the whole loop, its number in the phase, and the state.
pub(super) type Body<'a, 'g> = &'a mut dyn FnMut(Var<'g>, Var<'g>, &[Var<'g>]) -> Trip<'g>;

/// What a phase starts from.
pub(super) struct Start<'a, 'g> {
    pub parts: LoopParts<'g>,
    pub thrift: Thrift,
    /// The trips of single examples that it takes to pay for a phase.
    pub least_saved: i64,
    /// Of the whole loop.
    pub max_trips: Var<'g>,
    /// The trips of earlier phases, if there were any.
    pub made: Option<Var<'g>>,
    pub state: &'a [Var<'g>],
}

/// The most of `count` examples that may go on to the next phase. The sizes of the phases then fall
/// geometrically, so there are few, and at most a third of any trip is wasted.
fn most_survivors(count: Var<'_>) -> Var<'_> {
    count * 2 / 3
}

fn how_many(flags: Var<'_>) -> Var<'_> {
    flags.cast(DType::I64).sum(0)
}

/// The positions of the `flags` that are set if `is_wanted`, and else none. The branch spares a GPU
/// the readback of their number.
fn positions<'g>(is_wanted: Var<'g>, flags: impl Fn() -> Var<'g>) -> Var<'g> {
    let draft = Draft::of(is_wanted);
    let results = draft.branch(is_wanted, |is_wanted| {
        if !is_wanted {
            return vec![draft.constant(Vec::<i64>::new().into())];
        }
        let flags = flags();
        let ranked = [flags.cast(DType::I64), how_many(flags)];
        vec![draft.apply_many(Op::Lanes(0, Lanes::TopK { largest: true }), &ranked)[1]]
    });
    results.first().copied().unwrap_or(is_wanted)
}

impl<'g> Start<'_, 'g> {
    fn draft(&self) -> &'g Draft {
        Draft::of(self.max_trips)
    }

    pub fn first_trip(&self) -> Var<'g> {
        self.made.unwrap_or(self.draft().int(0))
    }

    /// The number that a trip of this phase has in the whole loop.
    fn shifted(&self, trip: Var<'g>) -> Var<'g> {
        self.made.map_or(trip, |made| made + trip)
    }

    /// The trip before which a phase of a counted loop ends: the first that few enough examples
    /// make, if it pays to drop the others there.
    pub fn counted_end(&self, counts: Var<'g>) -> Var<'g> {
        let count = counts.size(0);
        let can_pay = count.gt(1) & self.max_trips.gt((self.least_saved - 1) / count.maximum(1));
        let ends = self.draft().branch(can_pay, |can_pay| {
            if !can_pay {
                return vec![self.max_trips];
            }
            // The zero keeps this valid for a batch that is known to be empty.
            let counts = counts.minimum(self.max_trips);
            let (largest, _) = counts.pad(0, 0, 1, 0).top_k(0, most_survivors(count) + 1);
            let longest = largest.gather(0, 0);
            let end = largest.gather(0, -1).maximum(self.first_trip() + 1);
            let saved = (longest - counts.maximum(end)).sum(0);
            let pays = end.lt(longest) & saved.ge(self.least_saved);
            vec![pays.select(end, self.max_trips)]
        });
        ends.first().copied().unwrap_or(self.max_trips)
    }

    pub fn counted(&self, counts: Var<'g>, end: Var<'g>, body: Body<'_, 'g>) -> Option<Phase<'g>> {
        let draft = self.draft();
        let trips = self.made.map_or(end, |made| end - made);
        let mut outputs = draft.repeat(trips, draft.flag(true), self.state, |trip, carried| {
            body(self.shifted(trip), trip, carried)
        });
        let stacks = outputs.split_off(outputs.len().checked_sub(self.parts.rows.len())?);
        let survivors = positions(end.lt(self.max_trips), || end.lt(counts));
        (!draft.has_failed()).then_some(Phase {
            made: end,
            state: outputs,
            stacks,
            survivors,
        })
    }

    /// With how many active examples, at most, a phase of `count` ends once `made` trips are made.
    /// A loop is expected to go on for as long again.
    fn few_enough(&self, count: Var<'g>, made: Var<'g>) -> Var<'g> {
        let fewest_finished = (self.least_saved - 1) / made.maximum(1) + 1;
        let limit = most_survivors(count).minimum(count - fewest_finished);
        let is_due = ((made - self.first_trip()) % self.thrift.period).equal(0);
        is_due.select(limit, 0)
    }

    /// A phase of a loop whose carried value at `flags` says which examples are active.
    pub fn flagged(
        &self,
        flags: usize,
        condition: Var<'g>,
        body: Body<'_, 'g>,
    ) -> Option<Phase<'g>> {
        let draft = self.draft();
        let count = self.state[flags].size(0);
        let own = self.state.len();
        // The phase also carries its trips, and the condition that the whole loop would see.
        let initial = [self.state, &[self.first_trip(), condition]].concat();
        let trips = self.made.map_or(self.max_trips, |it| self.max_trips - it);
        let outputs = draft.repeat(trips, condition, &initial, |trip, carried| {
            let number = self.shifted(trip);
            let mut next = body(number, trip, &carried[..own]);
            let made = number + 1;
            let active = how_many(next.carried[flags]);
            let is_enough = active.gt(self.few_enough(count, made)) | active.equal(0);
            next.carried.extend([made, next.condition]);
            next.condition = next.condition & is_enough;
            next
        });
        let (state, rest) = outputs.split_at_checked(own)?;
        let (&[made, goes_on], stacks) = rest.split_first_chunk()?;
        let may_be_cut_short = self.few_enough(count, made).gt(0) & made.lt(self.max_trips);
        Some(Phase {
            made,
            state: state.to_vec(),
            stacks: stacks.to_vec(),
            survivors: positions(may_be_cut_short, || state[flags] & goes_on),
        })
    }
}
