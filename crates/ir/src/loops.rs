//! The parts of a `Loop` by name. Only this module and the draft know where each stands in its list.

use crate::{Block, Dim, Graph, Node, Op, ValueId};

/// A `Loop`'s operands, or whatever a pass holds for each of them.
#[derive(Clone, Copy)]
pub struct LoopInputs<'a, T> {
    /// The most trips that it makes.
    pub max_trips: T,
    /// Whether it makes a first trip.
    pub condition: T,
    /// The carried values before the first trip.
    pub initial: &'a [T],
}

impl<'a, T: Copy> LoopInputs<'a, T> {
    /// Names a list that has one item for each operand of a `Loop`.
    pub fn new(inputs: &'a [T]) -> Self {
        Self {
            max_trips: inputs[0],
            condition: inputs[1],
            initial: &inputs[2..],
        }
    }
}

/// A `Loop` and its body. `initial`, `params`, `next` and `finals` have one item for each carried
/// value, and `rows` and `stacks` have one for each collected value.
#[derive(Clone, Copy)]
pub struct LoopParts<'a> {
    /// The most trips that it makes.
    pub max_trips: ValueId,
    /// Whether it makes a first trip.
    pub condition: ValueId,
    /// The carried values before the first trip.
    pub initial: &'a [ValueId],
    /// What each trip runs.
    pub body: &'a Block,
    /// The number of the trip, from 0. Every other value of the body has a later id.
    pub trip: ValueId,
    /// The carried values as a trip finds them.
    pub params: &'a [ValueId],
    /// Whether there is another trip, if `max_trips` allows it.
    pub go_on: ValueId,
    /// The carried values as a trip leaves them.
    pub next: &'a [ValueId],
    /// What a trip adds to each collected value.
    pub rows: &'a [ValueId],
    /// The carried values after the last trip.
    pub finals: &'a [ValueId],
    /// The rows of all trips, stacked on a new first axis.
    pub stacks: &'a [ValueId],
}

impl LoopParts<'_> {
    /// Whether it makes all of `max_trips`, because no condition ends it.
    pub fn is_counted(&self, graph: &Graph) -> bool {
        graph.integer(self.condition) == Some(1) && graph.integer(self.go_on) == Some(1)
    }

    /// Whether a value that the body reads is not one of its own.
    pub fn is_outer(&self, graph: &Graph, value: ValueId) -> bool {
        value < self.trip || graph.constant(value).is_some()
    }

    /// Whether a size or a scalar of the body follows from values outside it, and so is the same on
    /// every trip.
    pub fn is_steady(&self, dim: &Dim) -> bool {
        !dim.mentions(&|value| value >= self.trip)
    }
}

impl Node {
    /// The parts of a node that is known to be a `Loop`.
    pub fn loop_parts(&self) -> LoopParts<'_> {
        let inputs = LoopInputs::new(&self.inputs);
        let body = &self.blocks[0];
        let (next, rows) = body.results[1..].split_at(inputs.initial.len());
        let (finals, stacks) = self.outputs.split_at(inputs.initial.len());
        LoopParts {
            max_trips: inputs.max_trips,
            condition: inputs.condition,
            initial: inputs.initial,
            body,
            trip: body.params[0],
            params: &body.params[1..],
            go_on: body.results[0],
            next,
            rows,
            finals,
            stacks,
        }
    }

    /// The parts of this node, if it is a `Loop`.
    pub fn as_loop(&self) -> Option<LoopParts<'_>> {
        (self.op == Op::Loop).then(|| self.loop_parts())
    }
}
