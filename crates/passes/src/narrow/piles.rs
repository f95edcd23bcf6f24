//! Gathers the results of the phases into those of the whole batch.
//!
//! Each phase adds what it computed to the end of a pile, and notes where each example's part lies.
//! One gather at the end then puts everything in its place, so no phase touches the padding.

use unspool_ir::{LoopParts, Var};

use super::phases::Phase;
use super::plan::Plan;

#[derive(Clone)]
pub(super) struct Piles<'g> {
    /// For each carried value, the states of all phases along its batch axis. Without such an
    /// axis, the latest.
    pub states: Vec<Var<'g>>,
    /// int64 `[batch]`: where each example's latest state lies.
    pub state_places: Var<'g>,
    pub state_count: Var<'g>,
    /// For each collected value, a finished example's row, and then the rows of all phases.
    pub rows: Vec<Var<'g>>,
    /// int64 `[trips, batch]`: where each row lies.
    pub row_places: Var<'g>,
    pub row_count: Var<'g>,
}

/// `[trips * examples, ...]`.
fn flat_rows<'g>(plan: &Plan, parts: LoopParts, phase: &Phase<'g>) -> Vec<Var<'g>> {
    let flat = |(stack, row): (&Var<'g>, _)| stack.move_axis(plan.axes[row] + 1, 1).flatten(0, 1);
    phase.stacks.iter().zip(parts.rows).map(flat).collect()
}

impl<'g> Piles<'g> {
    /// After the first phase, which ran all `count` examples.
    pub fn new(plan: &Plan, parts: LoopParts, first: &Phase<'g>, count: Var<'g>) -> Self {
        let g = count.builder();
        let rows = flat_rows(plan, parts, first).into_iter().zip(&plan.fillers);
        let computed = first.made * count;
        Self {
            states: first.state.clone(),
            state_places: g.range(count),
            state_count: count,
            rows: rows.map(|(rows, &it)| rows.pad(0, 1, 0, it)).collect(),
            row_places: (g.range(computed) + 1).reshape([first.made, count]),
            row_count: computed + 1,
        }
    }

    /// After one more phase, which ran `trips` trips of the `examples` with these numbers.
    pub fn with(
        &self,
        plan: &Plan,
        parts: LoopParts,
        phase: &Phase<'g>,
        examples: Var<'g>,
        trips: Var<'g>,
    ) -> Self {
        let g = examples.builder();
        let count = examples.size(0);
        let nowhere = g.constant(-1_i64).expand([self.state_places.size(0)]);
        let positions = nowhere.scatter(0, examples, g.range(count));
        let is_absent = positions.lt(0);

        let state = |at: usize| {
            let (mut pile, latest) = (self.states[at], phase.state[at]);
            let Some(&batch) = plan.axes.get(&parts.params[at]) else {
                return latest;
            };
            for axis in (0..pile.rank()).filter(|&axis| axis != batch && plan.is_padded[at]) {
                let size = latest.size(axis);
                let padded = pile.pad(axis, 0, (size - pile.size(axis)).maximum(0), 0);
                pile = padded.slice(axis, 0, size).unflatten(axis, [size]);
            }
            g.concat(batch, &[pile, latest])
        };
        let rows = self.rows.iter().zip(flat_rows(plan, parts, phase));
        let trip_starts = self.row_count + g.range(trips).unsqueeze(1) * count;
        let row_places = is_absent.select(0, trip_starts + positions);
        Self {
            states: (0..self.states.len()).map(state).collect(),
            state_places: is_absent.select(self.state_places, self.state_count + positions),
            state_count: self.state_count + count,
            rows: rows.map(|(&old, new)| g.concat(0, &[old, new])).collect(),
            row_places: g.concat(0, &[self.row_places, row_places]),
            row_count: self.row_count + trips * count,
        }
    }

    /// The outputs of the loop.
    pub fn outputs(&self, plan: &Plan, parts: LoopParts) -> Vec<Var<'g>> {
        let state = |(&pile, param): (&Var<'g>, _)| match plan.axes.get(param) {
            Some(&batch) => pile.gather(batch, self.state_places),
            None => pile,
        };
        let stack = |(pile, row): (&Var<'g>, _)| {
            let rows = pile.gather(0, self.row_places);
            rows.move_axis(1, plan.axes[row] + 1)
        };
        let finals = self.states.iter().zip(parts.params).map(state);
        let stacks = self.rows.iter().zip(parts.rows).map(stack);
        finals.chain(stacks).collect()
    }

    pub fn list(&self) -> Vec<Var<'g>> {
        let places = [
            self.state_places,
            self.state_count,
            self.row_places,
            self.row_count,
        ];
        [&self.states[..], &self.rows, &places].concat()
    }

    /// The inverse of [`list`](Self::list), for tensors that are laid out as these are.
    pub fn like(&self, tensors: &[Var<'g>]) -> Option<Self> {
        let (states, rest) = tensors.split_at_checked(self.states.len())?;
        let (rows, &[state_places, state_count, row_places, row_count]) =
            rest.split_last_chunk()?;
        Some(Self {
            states: states.to_vec(),
            state_places,
            state_count,
            rows: rows.to_vec(),
            row_places,
            row_count,
        })
    }
}
