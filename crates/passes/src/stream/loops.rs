//! Loops with a trip for each step, which reads only that step. Their carried values are the state.

use std::collections::{HashMap, HashSet};

use unspool_ir::{Dim, Graph, LoopParts, Node, Op, Result, Trip, Unchanged, ValueId, Var};

use super::carries::VARYING_START;
use super::indices::is_trip;
use super::steps::{Steps, Timing};
use super::{Streamer, refusal};

/// A node that takes the present step of something that no trip changes.
struct Read {
    sequence: ValueId,
    axis: usize,
    /// The axes that the result has in place of that one.
    sizes: Vec<usize>,
}

/// A carried buffer of which each trip fills the present row. It is as good as collected.
struct Write<'g> {
    /// Among the carried values.
    position: usize,
    scatter: &'g Node,
    axis: usize,
    /// What gives the result the buffer's own shape again, in order.
    reshapes: Vec<&'g Node>,
}

/// What a body does, once its reads and writes are understood.
struct Body<'g> {
    /// By the node's result.
    reads: HashMap<ValueId, Read>,
    writes: Vec<Write<'g>>,
    /// The positions of the other carried values.
    carries: Vec<usize>,
    /// The nodes that are still needed: those that are the same on every trip, and the others.
    before: Vec<&'g Node>,
    within: Vec<&'g Node>,
    /// The values that the latter read as they are.
    plainly_read: HashSet<ValueId>,
}

fn fixed_sizes(dims: &[Dim]) -> Option<Vec<usize>> {
    dims.iter().map(Dim::size).collect()
}

fn read(graph: &Graph, trip: ValueId, node: &Node) -> Option<Read> {
    let (axis, sizes) = match (&node.op, &node.inputs[..]) {
        (&Op::Gather(axis), &[_, index]) if is_trip(graph, trip, index) => {
            (axis, fixed_sizes(graph.shape(index))?)
        }
        (&Op::Slice(axis), &[_, start, end, stride]) => {
            let [start, end, stride, trip] = [start, end, stride, trip].map(|it| graph.content(it));
            let is_one_step = start == trip && (end - trip).is(1) && stride.is(1);
            is_one_step.then(|| (axis, vec![1]))?
        }
        _ => return None,
    };
    Some(Read {
        sequence: node.inputs[0],
        axis,
        sizes,
    })
}

/// The value before any reshapes, and those in order.
fn unreshaped(graph: &Graph, mut value: ValueId) -> (ValueId, Vec<&Node>) {
    let mut reshapes = Vec::new();
    while let Some(node) = graph.definition(value)
        && matches!(node.op, Op::Reshape | Op::Squeeze(_) | Op::Unsqueeze(_))
    {
        reshapes.insert(0, node);
        value = node.inputs[0];
    }
    (value, reshapes)
}

fn write<'g>(graph: &'g Graph, parts: LoopParts, position: usize) -> Option<Write<'g>> {
    let (written, reshapes) = unreshaped(graph, parts.next[position]);
    let scatter = graph.definition(written)?;
    let (&Op::Scatter(axis, None), &[buffer, index, _]) = (&scatter.op, &scatter.inputs[..]) else {
        return None;
    };
    let mut row = graph.shape(buffer).to_vec();
    row[axis] = Dim::Fixed(1);
    let fills_row = unreshaped(graph, buffer).0 == parts.params[position]
        && graph.shape(buffer)[axis].fixed().is_none()
        && graph.shape(index) == row
        && is_trip(graph, parts.trip, index);
    fills_row.then_some(Write {
        position,
        scatter,
        axis,
        reshapes,
    })
}

impl<'g> Body<'g> {
    fn new(graph: &'g Graph, parts: LoopParts<'g>) -> Self {
        let mut varying: HashSet<_> = parts.body.params.iter().copied().collect();
        for node in &parts.body.nodes {
            if node.reads().any(|value| varying.contains(&value)) {
                varying.extend(&node.outputs);
            }
        }
        let positions = 0..parts.params.len();
        let keeps_shape = |write: &Write| {
            let mut sizes = write.reshapes.iter().flat_map(|it| &it.inputs[1..]);
            sizes.all(|size| !varying.contains(size))
        };
        let writes = positions.clone().filter_map(|at| write(graph, parts, at));
        let writes = Vec::from_iter(writes.filter(keeps_shape));
        let is_carry = |&at: &usize| writes.iter().all(|write| write.position != at);
        let carries = Vec::from_iter(positions.filter(is_carry));

        let mut plainly_read: HashSet<_> = parts.rows.iter().copied().collect();
        plainly_read.extend(carries.iter().map(|&at| parts.next[at]));
        plainly_read.extend(writes.iter().map(|write| write.scatter.inputs[2]));
        let reshapes = writes.iter().flat_map(|write| &write.reshapes);
        let mut needed_outside: HashSet<_> =
            reshapes.flat_map(|it| &it.inputs[1..]).copied().collect();
        let mut reads = HashMap::new();
        let mut before = Vec::new();
        let mut within = Vec::new();
        for node in parts.body.nodes.iter().rev().map(AsRef::as_ref) {
            let is_needed = |it| plainly_read.contains(it) || needed_outside.contains(it);
            if !node.outputs.iter().any(is_needed) {
                continue;
            } else if !varying.contains(&node.outputs[0]) {
                needed_outside.extend(node.reads());
                before.push(node);
                continue;
            }
            match read(graph, parts.trip, node).filter(|it| !varying.contains(&it.sequence)) {
                Some(read) => {
                    needed_outside.insert(read.sequence);
                    reads.insert(node.outputs[0], read);
                }
                None => plainly_read.extend(node.reads()),
            }
            within.push(node);
        }
        before.reverse();
        within.reverse();
        Self {
            reads,
            writes,
            carries,
            before,
            within,
            plainly_read,
        }
    }
}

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

        let name = self.name("loop");
        let mut state = Vec::new();
        for &at in &body.carries {
            let first = Some(parts.initial[at]).filter(|&it| self.is_steady(it));
            let first = first.and_then(|first| self.tensor_of(self.rewriter.get(first)));
            let first = first.ok_or_else(|| refusal(node, VARYING_START))?;
            state.push(self.keep(format!("{name}.{}", state.len()), first));
        }
        let (numbers, initial): (Vec<_>, Vec<_>) = state.into_iter().unzip();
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
