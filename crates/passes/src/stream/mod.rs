//! Turns a program for a whole sequence into one for a chunk of it, with all that it must remember
//! as inputs and outputs.
//!
//! | What looks across chunks | What is kept |
//! |---|---|
//! | a forward recurrent layer, loop or running sum | its carry |
//! | a convolution, a pooling, padding in front, or a shift | the last few steps of its operand |
//! | a stride, or a step's position | the number of steps so far |
//!
//! [`steps`] says how a chunk stands for a value over time. Whatever cannot be shown to give the
//! results of the whole run is refused, by the name of its node.

mod body;
mod carries;
mod each_step;
mod empty_chunks;
mod indices;
mod loops;
mod steps;
mod windows;

use std::collections::HashMap;

use unspool_ir::{
    Axis, Dim, Draft, Error, Graph, Input, Labels, Lanes, Node, Op, Origin, Output, Result,
    Rewriter, Tensor, Unchanged, ValueId, Var, bail, ensure, error,
};

pub use empty_chunks::keep_empty_chunks;
use steps::{Clock, Steps, Timing};

/// The program for a chunk. It has more inputs, whose defaults are the first state, and as many more
/// outputs for the next state. The graph must be folded, and have one size that is not fixed: time.
pub fn stream(graph: &Graph) -> Result<Graph> {
    let draft = Draft::new(Labels::Trusted);
    let _origin = draft.at(Some(Origin::Internal));
    let mut streamer = Streamer::new(graph, &draft)?;
    for node in &graph.body.nodes {
        streamer.translate(node)?;
    }
    for (output, &value) in graph.outputs.iter().zip(&graph.body.results) {
        let data = match streamer.role(value) {
            Role::Steps(steps) => streamer.settled(steps)?.data,
            Role::Length if !streamer.is_chunk_length(value) => {
                let node = graph.definition(value).expect("no input is a length");
                return Err(refusal(node, "it gives the length of the whole sequence"));
            }
            Role::Steady | Role::Summary | Role::Length => streamer.rewriter.get(value),
        };
        draft.output(output.clone(), data);
    }
    for (name, next) in &streamer.state {
        draft.output(Output::new(format!("next {name}")), *next);
    }
    crate::remove_dead(&draft.finish()?)
}

/// How a value depends on time.
#[derive(Clone, Copy)]
enum Role<'g> {
    /// It is the same for every chunk.
    Steady,
    /// It has an element for each step.
    Steps(Steps<'g>),
    /// It is a function of all the steps so far.
    Summary,
    /// It is a function of the sequence's length, which no chunk knows. It can only stand for the
    /// size of a time axis.
    Length,
}

fn refusal(node: &Node, reason: impl std::fmt::Display) -> Error {
    error!(
        Unsupported,
        "{node} cannot be streamed: {reason}. To carry what it needs, name it with the option `state`"
    )
}

struct Streamer<'g> {
    graph: &'g Graph,
    draft: &'g Draft,
    rewriter: Rewriter<'g>,
    roles: HashMap<ValueId, Role<'g>>,
    /// The first is that of the inputs.
    clocks: Vec<Clock<'g>>,
    /// The whole sizes of the time axes met so far.
    lengths: Vec<(Dim, Timing)>,
    /// The name and next value of each state tensor, in the order of their inputs.
    state: Vec<(String, Var<'g>)>,
    /// How many names of each kind have been given.
    numbers: HashMap<&'static str, usize>,
}

impl<'g> Streamer<'g> {
    fn new(graph: &'g Graph, draft: &'g Draft) -> Result<Self> {
        let mut streamer = Self {
            graph,
            draft,
            rewriter: Rewriter::new(graph, draft),
            roles: HashMap::new(),
            clocks: Vec::new(),
            lengths: Vec::new(),
            state: Vec::new(),
            numbers: HashMap::new(),
        };
        let mut time = None;
        for (input, &param) in graph.inputs.iter().zip(&graph.body.params) {
            let data = streamer.rewriter.set(param, draft.input(input.clone()));
            let shape = graph.shape(param);
            for axis in (0..shape.len()).filter(|&axis| shape[axis].fixed().is_none()) {
                ensure!(
                    *time.get_or_insert(&shape[axis]) == &shape[axis]
                        && matches!(streamer.role(param), Role::Steady),
                    Unsupported,
                    "several axes could be time; name the state with the option `state`"
                );
                if streamer.clocks.is_empty() {
                    streamer.clocks.push(Clock::of_inputs(data.size(axis)));
                }
                streamer.set(param, Steps::new(data, axis, Timing::on(0)));
            }
        }
        if time.is_none() {
            bail!(
                Invalid,
                "the model has no time axis: no input has a size that is not fixed"
            )
        }
        Ok(streamer)
    }

    fn role(&self, value: ValueId) -> Role<'g> {
        self.roles.get(&value).copied().unwrap_or(Role::Steady)
    }

    fn is_steady(&self, value: ValueId) -> bool {
        matches!(self.role(value), Role::Steady)
    }

    fn is_length(&self, value: ValueId) -> bool {
        matches!(self.role(value), Role::Length)
    }

    fn steps(&self, value: ValueId) -> Option<Steps<'g>> {
        match self.role(value) {
            Role::Steps(steps) => Some(steps),
            Role::Steady | Role::Summary | Role::Length => None,
        }
    }

    fn set(&mut self, value: ValueId, steps: Steps<'g>) {
        self.rewriter.set(value, steps.data);
        self.roles.insert(value, Role::Steps(steps));
        let size = &self.graph.shape(value)[steps.axis];
        let timing = Timing {
            lookahead: 0,
            ..steps.timing
        };
        let length = (size.clone(), timing);
        if size.fixed().is_none() && !self.lengths.contains(&length) {
            self.lengths.push(length);
        }
    }

    /// The timings of an axis whose whole size is `length`.
    fn timings(&self, length: &Dim) -> impl Iterator<Item = Timing> {
        let shifted = move |(known, timing): &(Dim, Timing)| {
            // No size is negative, whether or not its type knows that.
            if *length == known.greatest(&Dim::Fixed(0)) {
                return Some(*timing);
            }
            let more = i32::try_from((length - known).fixed()?).ok()?;
            Some(timing.longer_by(more.into()))
        };
        self.lengths.iter().filter_map(shifted)
    }

    /// Whether a length that is an output can be that of the chunk: every time axis has the
    /// chunk's steps, or it only passes on the input's length.
    fn is_chunk_length(&self, value: ValueId) -> bool {
        let own = Timing::on(0);
        self.lengths.iter().all(|(_, timing)| *timing == own) || self.is_full(value, own)
    }

    /// The next unused name of a kind, such as `layer0`.
    fn name(&mut self, kind: &'static str) -> String {
        let count = self.numbers.entry(kind).or_default();
        *count += 1;
        format!("{kind}{}", *count - 1)
    }

    /// Adds a state tensor, which is handed on as it is unless [`hand_on`](Self::hand_on) follows.
    /// Gives its number and its present value.
    fn keep(&mut self, name: String, initial: Tensor) -> (usize, Var<'g>) {
        let axes = initial.shape().iter().map(|&size| Axis::Fixed(size));
        let present = self.draft.input(Input {
            default: Some(initial.clone()),
            ..Input::new(&name, initial.dtype(), axes)
        });
        self.state.push((name, present));
        (self.state.len() - 1, present)
    }

    fn hand_on(&mut self, number: usize, next: Var<'g>) {
        self.state[number].1 = next;
    }

    /// Copies a node whose results all have one role.
    fn copy(&mut self, node: &'g Node, role: Role<'g>) {
        self.rewriter.translate(&mut Unchanged, node);
        self.roles.extend(node.outputs.iter().map(|&it| (it, role)));
    }

    /// Gives a node's result the value and the role of `source`.
    fn forward(&mut self, source: ValueId, result: ValueId) {
        self.rewriter.set(result, self.rewriter.get(source));
        self.roles.insert(result, self.role(source));
    }

    fn translate(&mut self, node: &'g Node) -> Result<()> {
        let _origin = self.draft.at(Some(node.origin.clone()));
        self.add(node)?;
        match self.draft.has_failed() {
            true => self.draft.finish().map(drop),
            false => Ok(()),
        }
    }

    /// Chooses the rule for a node by the roles of what it reads.
    fn add(&mut self, node: &'g Node) -> Result<()> {
        let result = node.outputs[0];
        let roles: Vec<_> = node.reads().map(|value| self.role(value)).collect();
        let has = |test: fn(&Role) -> bool| roles.iter().any(test);
        let has_steps = has(|role| matches!(role, Role::Steps(_)));
        let has_summary = has(|role| matches!(role, Role::Summary));
        let has_length = has(|role| matches!(role, Role::Length));
        let is_fixed = self
            .graph
            .shape(result)
            .iter()
            .all(|it| it.fixed().is_some());
        let first = node.inputs.first().and_then(|&value| self.steps(value));
        let runs_along = |axis| first.filter(|steps| steps.axis == axis);
        match &node.op {
            _ if !has_steps && !has_summary && !has_length => self.copy(node, Role::Steady),
            Op::Size(_) | Op::Rank if self.graph.content(result).fixed().is_some() => {
                self.copy(node, Role::Steady);
            }
            Op::Size(_) if !has_summary => self.copy(node, Role::Length),
            // It is about the whole sequence. That a list of its steps is not empty, for one, says
            // nothing about a chunk.
            Op::Check(_) if self.is_length(node.inputs[1]) => self.forward(node.inputs[0], result),
            // An export writes such a check as this.
            Op::Gather(axis) if self.is_check(node, *axis) => {
                self.rewriter.set(node.inputs[1], self.draft.int(0));
                self.roles.remove(&node.inputs[1]);
                self.add(node)?;
            }
            _ if !has_steps && !has_length => self.copy(node, Role::Summary),
            _ if has_summary => {
                let reason = "it gives every step something of the whole sequence";
                return Err(refusal(node, reason));
            }
            Op::Loop => self.repeat(node)?,
            Op::If => {
                let reason = "it is a branch that sees the whole sequence, as a test for a loop's first trip is";
                return Err(refusal(node, reason));
            }
            Op::Iota => self.iota(node)?,
            Op::Expand if !has_steps && node.inputs[1..].iter().any(|&it| self.is_length(it)) => {
                self.spread(node)?;
            }
            _ if !has_steps && is_fixed => self.copy(node, Role::Length),
            Op::Slice(axis) if runs_along(*axis).is_some() => self.slice(node)?,
            Op::Concat(axis) if self.joins_steps(node, *axis) => self.concat(node)?,
            Op::Lanes(axis, Lanes::CumSum) if runs_along(*axis).is_some() => {
                self.running_sum(node)?;
            }
            // Even a window of one step does not fit an empty chunk.
            Op::Conv { .. } | Op::Pool { .. } if first.is_some_and(|steps| steps.axis >= 2) => {
                self.window(node)?;
            }
            Op::Recurrent(layer) if runs_along(layer.time_and_batch_axes().0).is_some() => {
                self.recurrent(node, layer)?;
            }
            _ => self.step_by_step(node)?,
        }
        Ok(())
    }

    /// Whether a gather takes the only element of an axis, by a number that the length decides.
    fn is_check(&self, gather: &Node, axis: usize) -> bool {
        let [x, index] = [gather.inputs[0], gather.inputs[1]];
        let is_only_zero = |node: &Node| {
            let table = self.graph.constant(node.inputs[0]);
            matches!(node.op, Op::Gather(0))
                && table.is_some_and(|it| it.tensor.to_vec::<i64>() == [0])
        };
        self.is_length(index)
            && self.graph.shape(index).is_empty()
            && self.graph.shape(x)[axis].is(1)
            && self.graph.definition(index).is_some_and(is_only_zero)
    }
}
