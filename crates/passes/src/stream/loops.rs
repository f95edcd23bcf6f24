//! Loops with a trip for each step, which reads only that step. Their carried values are the state.

use std::collections::HashMap;

use unspool_ir::{Dim, LoopParts, Node, Result, Trip, Unchanged, ValueId, Var};

use super::body::{Body, Write};
use super::carries::VARYING_START;
use super::steps::{Steps, Timing};
use super::{Streamer, refusal};

impl<'g> Streamer<'g> {
    /// The clock that ticks for each step of an axis whose whole size is `length`.
    fn clock_of(&mut self, length: &Dim) -> Option<usize> {
        let timing = self.timings(length).next()?;
        Some(match timing.offset {
            0 => timing.clock,
            _ => self.sampled(timing, 1).0,
        })
    }

    /// The chunk of each sequence over time that the body reads, by the result of the read.
    fn sequences(
        &mut self,
        node: &Node,
        body: &Body,
        clock: usize,
    ) -> Result<HashMap<ValueId, Var<'g>>> {
        let mut sequences = HashMap::new();
        // In the order of the nodes, since that decides the names of the state.
        for result in body.within.iter().map(|node| node.outputs[0]) {
            let read = body.reads.get(&result);
            let Some(read) = read.filter(|read| !self.is_steady(read.sequence)) else {
                continue;
            };
            let Some(steps) = self.steps(read.sequence).filter(|it| it.axis == read.axis) else {
                return Err(refusal(node, "a trip reads more than its own step"));
            };
            let steps = self.settled(steps)?;
            if steps.timing.clock != clock {
                return Err(refusal(node, "it does not make one trip for each step"));
            }
            sequences.insert(result, steps.data);
        }
        Ok(sequences)
    }

    /// Adds a state tensor for each carry, and gives what [`keep`](Self::keep) does.
    fn keep_carries(&mut self, node: &Node, body: &Body) -> Result<Vec<(usize, Var<'g>)>> {
        let name = self.name("loop");
        let mut state = Vec::new();
        for (number, &at) in body.carries.iter().enumerate() {
            let first = Some(node.loop_parts().initial[at]).filter(|&it| self.is_steady(it));
            let first = first.and_then(|first| self.tensor_of(self.rewriter.get(first)));
            let first = first.ok_or_else(|| refusal(node, VARYING_START))?;
            state.push(self.keep(format!("{name}.{number}"), first));
        }
        Ok(state)
    }

    pub(super) fn repeat(&mut self, node: &'g Node) -> Result<()> {
        let parts = node.loop_parts();

        let clock = self.clock_of(self.graph.content(parts.max_trips));
        let Some(clock) = clock.filter(|_| parts.is_counted(self.graph)) else {
            return Err(refusal(node, "it does not make one trip for each step"));
        };
        let body = Body::new(self.graph, parts);
        for invariant in &body.before {
            self.translate(invariant)?;
        }
        let sequences = self.sequences(node, &body, clock)?;
        let reads_buffer = |it: &Write| body.plainly_read.contains(&parts.params[it.position]);
        if body.writes.iter().any(reads_buffer)
            || !body.plainly_read.iter().all(|&it| self.is_steady(it))
        {
            return Err(refusal(node, "a trip reads more than its own step"));
        }

        let (numbers, initial): (Vec<_>, Vec<_>) =
            self.keep_carries(node, &body)?.into_iter().unzip();
        // A body that reads the trip itself, or a step of a table, counts from the start of the stream.
        let counts_steps =
            body.plainly_read.contains(&parts.trip) || sequences.len() < body.reads.len();
        let earlier = counts_steps.then(|| self.seen(clock));
        let count = self.clocks[clock].count;
        let always = self.draft.flag(true);
        let outputs = self.draft.repeat(count, always, &initial, |trip, carried| {
            self.rewriter
                .set(parts.trip, earlier.map_or(trip, |it| it + trip));
            for (&at, &value) in body.carries.iter().zip(carried) {
                self.rewriter.set(parts.params[at], value);
            }
            self.trip(parts, &body, &sequences, trip)
        });
        let Some((finals, stacks)) = outputs.split_at_checked(initial.len()) else {
            return Ok(());
        };

        for (index, &at) in body.carries.iter().enumerate() {
            if self.draft.shape(finals[index]) != self.draft.shape(initial[index]) {
                return Err(refusal(node, "its state changes its size"));
            }
            self.hand_on_as(numbers[index], finals[index], parts.finals[at]);
        }
        let mut stacks = stacks
            .iter()
            .map(|&it| Steps::new(it.unflatten(0, [count]), 0, Timing::on(clock)));
        for (&output, steps) in parts.stacks.iter().zip(&mut stacks) {
            self.set(output, steps);
        }
        for (write, rows) in body.writes.iter().zip(stacks) {
            self.filled_buffer(node, write, rows)?;
        }
        Ok(())
    }

    /// Translates the body, for the chunk's trip `trip`.
    fn trip(
        &self,
        parts: LoopParts,
        body: &Body<'g>,
        sequences: &HashMap<ValueId, Var<'g>>,
        trip: Var<'g>,
    ) -> Trip<'g> {
        let rewriter = &self.rewriter;
        for node in &body.within {
            let result = node.outputs[0];
            let Some(read) = body.reads.get(&result) else {
                rewriter.translate(&mut Unchanged, node);
                continue;
            };
            let _origin = self.draft.at(Some(node.origin.clone()));
            let step = match sequences.get(&result) {
                Some(chunk) => chunk.gather(read.axis, trip),
                None => {
                    let table = rewriter.get(read.sequence);
                    table.gather(read.axis, rewriter.get(parts.trip))
                }
            };
            let mut sizes = step.sizes();
            let own = read.sizes.iter().map(|&size| self.draft.int(size as i64));
            sizes.splice(read.axis..read.axis, own);
            let widened = read.sizes.iter().fold(step, |x, _| x.unsqueeze(read.axis));
            rewriter.set(result, widened.expand(sizes));
        }
        let row = |write: &Write| rewriter.get(write.scatter.inputs[2]).squeeze(write.axis);
        let rows = rewriter.get_all(parts.rows).into_iter();
        Trip {
            condition: self.draft.flag(true),
            carried: Vec::from_iter(body.carries.iter().map(|&at| rewriter.get(parts.next[at]))),
            collected: rows.chain(body.writes.iter().map(row)).collect(),
        }
    }

    /// Gives a loop's buffer the `rows` that were written into it.
    fn filled_buffer(&mut self, node: &'g Node, write: &Write<'g>, rows: Steps<'g>) -> Result<()> {
        let parts = node.loop_parts();
        let written = write.scatter.outputs[0];
        if self.clock_of(&self.graph.shape(written)[write.axis]) != Some(rows.timing.clock) {
            return Err(refusal(node, "it fills only a part of its buffer"));
        }
        let data = rows.data.move_axis(0, write.axis);
        self.set(written, Steps::new(data, write.axis, rows.timing));
        for reshape in &write.reshapes {
            self.translate(reshape)?;
        }
        let buffer = self.steps(parts.next[write.position]);
        self.set(
            parts.finals[write.position],
            buffer.expect("reshapes keep the steps"),
        );
        Ok(())
    }
}
