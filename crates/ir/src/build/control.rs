//! Branches and loops, written with closures. Each closure that builds a block is called once.

use super::BuilderInternals;
use super::{Builder, Operand, State, Var};
use crate::{Trip, Type, error};

impl<'g> Builder<'g> {
    /// Runs one of two branches, as the boolean scalar `condition` says.
    #[track_caller]
    pub fn if_else<S: State<'g>>(
        self,
        condition: Var<'g>,
        yes: impl FnOnce() -> S,
        no: impl FnOnce() -> S,
    ) -> S {
        let _here = self.draft.here();
        let (mut yes, mut no) = (Some(yes), Some(no));
        let results = self.draft.branch(condition, |taken| {
            let state = self.as_user(|| {
                if taken {
                    yes.take().map(|yes| yes())
                } else {
                    no.take().map(|no| no())
                }
            });
            state.iter().map(|state| state.to_var(self)).collect()
        });
        S::from_var(results.first().copied().unwrap_or(self.draft.poison()))
    }

    /// Runs `body` on `(state, trip)` `count` times, with trips numbered from 0. It gives the next state, and
    /// values to collect (or `()`).
    ///
    /// Gives the last state, and the collected values stacked on a new first axis.
    #[track_caller]
    pub fn for_loop<S: State<'g>, C: State<'g>>(
        self,
        count: impl Into<Operand<'g>>,
        initial: S,
        body: impl FnOnce(S, Var<'g>) -> (S, C),
    ) -> (S, C) {
        self.repeat(count, initial, |state, trip| {
            let (state, collected) = body(state, trip);
            (self.constant(true), state, collected)
        })
    }

    /// Runs `body` on the state while `condition` holds for it. Gives what [`for_loop`](Self::for_loop) gives.
    #[track_caller]
    pub fn while_loop<S: State<'g>, C: State<'g>>(
        self,
        initial: S,
        condition: impl Fn(&S) -> Var<'g>,
        body: impl FnOnce(S) -> (S, C),
    ) -> (S, C) {
        self.general_loop(
            self.draft.int(i64::MAX),
            condition(&initial),
            initial,
            |state, _| {
                let (state, collected) = body(state);
                (condition(&state), state, collected)
            },
        )
    }

    /// Like [`for_loop`](Self::for_loop), but `body` first gives a boolean scalar, and false ends the loop after
    /// that trip.
    #[track_caller]
    pub fn repeat<S: State<'g>, C: State<'g>>(
        self,
        max_trips: impl Into<Operand<'g>>,
        initial: S,
        body: impl FnOnce(S, Var<'g>) -> (Var<'g>, S, C),
    ) -> (S, C) {
        self.general_loop(
            max_trips.into().index(self.draft),
            self.constant(true),
            initial,
            body,
        )
    }

    /// Runs `body` on `(state, step)` for each step along the first axis of `sequences`, which is a tensor or a
    /// tuple of equally long ones. Gives what [`for_loop`](Self::for_loop) gives.
    #[track_caller]
    pub fn scan<X: State<'g>, S: State<'g>, C: State<'g>>(
        self,
        sequences: X,
        initial: S,
        body: impl FnOnce(S, X) -> (S, C),
    ) -> (S, C) {
        let _here = self.draft.here();
        let sequences = sequences.to_var(self);
        let mut count = None::<Var<'g>>;
        let sequences = sequences.map_tensors(&mut |sequence| match count {
            Some(count) => self.draft.check(
                sequence,
                sequence.size(0).equal(count),
                "the sequences differ in length",
            ),
            None => {
                count = Some(sequence.size(0));
                sequence
            }
        });
        let count = count.unwrap_or_else(|| {
            self.draft
                .fail(error!(Invalid, "expected a tensor to scan"))
        });
        self.for_loop(count, initial, |state, trip| {
            body(
                state,
                X::from_var(sequences.map_tensors(&mut |sequence| sequence.gather(0, trip))),
            )
        })
    }

    /// Runs the user's closure, whose nodes go to their own lines.
    fn as_user<T>(self, closure: impl FnOnce() -> T) -> T {
        let _user = self.draft.at(None);
        closure()
    }

    #[track_caller]
    fn general_loop<S: State<'g>, C: State<'g>>(
        self,
        max_trips: Var<'g>,
        condition: Var<'g>,
        initial: S,
        body: impl FnOnce(S, Var<'g>) -> (Var<'g>, S, C),
    ) -> (S, C) {
        let _here = self.draft.here();
        let mut row_type = Type::Tuple(vec![]);
        let outputs = self.draft.repeat_once(
            max_trips,
            condition,
            &[initial.to_var(self)],
            |trip, carried| {
                let state = S::from_var(carried[0]);
                let (condition, state, row) = self.as_user(|| body(state, trip));
                let (row, mut collected) = (row.to_var(self), Vec::new());
                row_type = self.draft.ty(row);
                row.map_tensors(&mut |tensor| {
                    collected.push(tensor);
                    tensor
                });
                Trip {
                    condition,
                    carried: vec![state.to_var(self)],
                    collected,
                }
            },
        );
        let mut outputs = outputs.into_iter();
        let state = outputs.next().unwrap_or(self.draft.poison());
        (
            S::from_var(state),
            C::from_var(self.nest_like(&row_type, &mut outputs)),
        )
    }
}
