//! How a chunk stands for a value over time.
//!
//! A [`Clock`] counts the steps of some sequence: the input's, or every other one of them, say. A
//! value has a fixed number of steps more or fewer than its clock: its *offset*. For a chunk of `n`
//! ticks, the value is the last steps of what the whole program would compute from all the input so
//! far:
//!
//! - With an offset of 0 or more, it has `n + offset` steps. So padding in front is the history of
//!   the chunk, and the nodes after it need no change.
//! - The steps that rest on padding at the end will change, so they are computed again for each
//!   chunk: it has at least `n` more than those.
//! - Where that is more than `n + offset`, as for any negative offset, some steps at the stream's
//!   start lie before the value's first, and may hold anything.
//!
//! A carry and an output must see each step exactly once, so they [settle](Streamer::settled) their
//! operand on a clock of its own. Only that gives sizes that depend on the state.

use unspool_ir::internal::VarInternals;
use unspool_ir::{Dim, Node, Op, Result, Tensor, Var};

use super::{Streamer, refusal};

/// The steps of a value, by those of a clock.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Timing {
    pub clock: usize,
    pub offset: i64,
    /// How many of the last steps rest on padding, and so will change with later input.
    pub lookahead: i64,
}

impl Timing {
    pub fn on(clock: usize) -> Self {
        Self {
            clock,
            offset: 0,
            lookahead: 0,
        }
    }

    pub fn longer_by(self, steps: i64) -> Self {
        Self {
            offset: self.offset + steps,
            ..self
        }
    }

    /// The steps that a chunk has besides one for each tick.
    pub fn context(self) -> i64 {
        self.offset.max(self.lookahead)
    }
}

/// A value over time.
#[derive(Clone, Copy)]
pub(super) struct Steps<'g> {
    pub data: Var<'g>,
    pub axis: usize,
    pub timing: Timing,
    /// What added the padding, if there is a lookahead.
    pub padder: Option<&'g Node>,
}

impl<'g> Steps<'g> {
    pub fn new(data: Var<'g>, axis: usize, timing: Timing) -> Self {
        Self {
            data,
            axis,
            timing,
            padder: None,
        }
    }

    /// Fails if some steps may yet change.
    pub fn require_final(&self) -> Result<()> {
        let count = self.timing.lookahead;
        match self.padder.filter(|_| count > 0) {
            Some(node) => Err(refusal(
                node,
                format_args!(
                    "it looks ahead, so later input changes the last {count} of the steps"
                ),
            )),
            None => Ok(()),
        }
    }
}

/// Of `n` steps, `n + offset` are left, and then every `stride`-th of those.
#[derive(Clone, Copy, PartialEq)]
struct Sampling {
    offset: i64,
    stride: i64,
}

pub(super) struct Clock<'g> {
    /// How it follows from the input's steps. Clocks that are the same in this tick together.
    samplings: Vec<Sampling>,
    /// Its ticks in this chunk.
    pub count: Var<'g>,
    /// Its ticks in earlier chunks, once something has needed them.
    seen: Option<Var<'g>>,
}

impl<'g> Clock<'g> {
    pub fn of_inputs(count: Var<'g>) -> Self {
        let every_step = Sampling {
            offset: 0,
            stride: 1,
        };
        Self {
            samplings: vec![every_step],
            count,
            seen: None,
        }
    }

    fn samplings_then(&self, next: Sampling) -> Vec<Sampling> {
        let mut all = self.samplings.clone();
        // Two make one, unless the second adds steps where the first may have run out of them.
        match all.pop_if(|last| next.offset <= 0 || last.offset > -last.stride) {
            Some(last) => all.push(Sampling {
                offset: next
                    .offset
                    .saturating_mul(last.stride)
                    .saturating_add(last.offset),
                stride: last.stride.saturating_mul(next.stride),
            }),
            None => all.push(next),
        }
        all
    }
}

/// `count` steps from `first` on, with types that say how many they are.
pub(super) fn part<'g>(x: Var<'g>, axis: usize, first: Var<'g>, count: Var<'g>) -> Var<'g> {
    x.slice(axis, first, first + count).unflatten(axis, [count])
}

pub(super) fn broadcast(x: &Tensor, sizes: &[usize]) -> Result<Tensor> {
    let sizes = Vec::from_iter(sizes.iter().map(|&size| Tensor::scalar(size as i64)));
    let operands = Vec::from_iter([x].into_iter().chain(&sizes));
    Ok(unspool_oracle::evaluate(&Op::Expand, &operands)?.remove(0))
}

impl<'g> Streamer<'g> {
    /// The steps that this chunk has of a value.
    pub(super) fn size(&self, timing: Timing) -> Var<'g> {
        self.clocks[timing.clock].count + timing.context()
    }

    fn counter(&mut self) -> (usize, Var<'g>) {
        let name = self.name("steps");
        self.keep(name, Tensor::scalar(0_i64))
    }

    pub(super) fn seen(&mut self, clock: usize) -> Var<'g> {
        if let Some(seen) = self.clocks[clock].seen {
            return seen;
        }
        let (number, seen) = self.counter();
        self.hand_on(number, seen + self.clocks[clock].count);
        *self.clocks[clock].seen.insert(seen)
    }

    /// The position in the whole value of the first step of this chunk.
    fn first_position(&mut self, timing: Timing) -> Var<'g> {
        self.seen(timing.clock) + (timing.offset - timing.context())
    }

    /// int64: the position of each step.
    pub(super) fn positions(&mut self, timing: Timing) -> Var<'g> {
        let size = self.size(timing);
        size.builder().range(size) + self.first_position(timing)
    }

    /// The data, with `filler` in any steps before the value's first.
    pub(super) fn filled(&mut self, steps: Steps<'g>, filler: i64) -> Var<'g> {
        if steps.timing.offset == steps.timing.context() {
            return steps.data;
        }
        let is_real = self.positions(steps.timing).ge(0);
        let filler = Tensor::scalar(filler).cast(steps.data.dtype());
        let is_real = is_real.widen_to(steps.data.rank() - steps.axis);
        is_real.select(steps.data, self.draft.constant(filler))
    }

    /// The clock that ticks for every `stride`-th step of a value, and how many of this chunk's
    /// steps come before its next tick.
    pub(super) fn sampled(&mut self, timing: Timing, stride: i64) -> (usize, Var<'g>) {
        let Timing { clock, offset, .. } = timing;
        let samplings = self.clocks[clock].samplings_then(Sampling { offset, stride });
        let first = self.first_position(timing);
        let known = self.clocks.iter().position(|it| it.samplings == samplings);
        let own = known.unwrap_or_else(|| {
            let total = ((first + self.size(timing)).maximum(0) + (stride - 1)) / stride;
            let (number, seen) = self.counter();
            self.hand_on(number, total);
            self.clocks.push(Clock {
                samplings,
                count: (total - seen).maximum(0),
                seen: Some(seen),
            });
            self.clocks.len() - 1
        });
        (own, self.seen(own) * stride - first)
    }

    /// Every `stride`-th step, each in exactly one chunk.
    pub(super) fn every(&mut self, steps: Steps<'g>, stride: i64) -> Result<Steps<'g>> {
        steps.require_final()?;
        if stride == 1 && steps.timing.offset == 0 {
            return Ok(steps);
        }
        let (clock, skipped) = self.sampled(steps.timing, stride);
        let data = steps.data.slice_by(steps.axis, skipped, i64::MAX, stride);
        let data = data.unflatten(steps.axis, [self.clocks[clock].count]);
        Ok(Steps::new(data, steps.axis, Timing::on(clock)))
    }

    /// The same value, of which each step is in exactly one chunk.
    pub(super) fn settled(&mut self, steps: Steps<'g>) -> Result<Steps<'g>> {
        self.every(steps, 1)
    }

    /// The chunk after the steps before it, which are `initial` at the stream's start.
    pub(super) fn after_history(&mut self, steps: Steps<'g>, initial: Tensor) -> Var<'g> {
        // The next chunk's own context is computed again, so only what lies before that is kept.
        let length = self.draft.int(initial.shape()[steps.axis] as i64);
        let name = self.name("history");
        let (number, history) = self.keep(name, initial);
        let joined = history.builder().concat(steps.axis, &[history, steps.data]);
        let ticks = self.clocks[steps.timing.clock].count;
        self.hand_on(number, part(joined, steps.axis, ticks, length));
        joined
    }

    /// The last steps of a value: one for each tick, and `context` more. `node` needs them.
    pub(super) fn with_context(
        &mut self,
        node: &Node,
        steps: Steps<'g>,
        context: i64,
    ) -> Result<Var<'g>> {
        let missing = context - steps.timing.context();
        if missing > 0 {
            let zeros = self.constant_steps(node, steps, missing, 0.0)?;
            return Ok(self.after_history(steps, zeros));
        }
        let size = self.clocks[steps.timing.clock].count + context;
        Ok(part(steps.data, steps.axis, self.draft.int(-missing), size))
    }

    /// `count` steps like those of a value, which hold `number`.
    pub(super) fn constant_steps(
        &self,
        node: &Node,
        like: Steps,
        count: i64,
        number: f64,
    ) -> Result<Tensor> {
        let mut dims = self.draft.shape(like.data);
        dims[like.axis] = Dim::Fixed(count);
        let sizes: Option<Vec<_>> = dims.iter().map(|dim| dim.size()).collect();
        let sizes = sizes.ok_or_else(|| refusal(node, "its steps have no fixed size"))?;
        let element = Tensor::scalar(number).cast(like.data.dtype());
        broadcast(&element, &sizes).map_err(|error| error.within(node))
    }
}
