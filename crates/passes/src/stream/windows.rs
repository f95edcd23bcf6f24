//! The nodes that move along the time axis: padding, slices, convolutions and poolings.

use unspool_ir::internal::VarInternals;
use unspool_ir::limits::MAX_SIZE;
use unspool_ir::{Dim, Node, Op, Result, ValueId, Var};

use super::steps::{Steps, Timing, part};
use super::{Streamer, refusal};

/// A slice's bound of this size or more lies past any end.
const FAR: i64 = MAX_SIZE as i64;

impl<'g> Streamer<'g> {
    pub(super) fn operand(&self, node: &Node) -> Steps<'g> {
        let steps = self.steps(node.inputs[0]);
        steps.expect("the node was chosen for its operand over time")
    }

    /// With `count` steps that are the same for every chunk in front.
    fn prepended(
        &mut self,
        node: &Node,
        steps: Steps<'g>,
        front: Var<'g>,
        count: i64,
    ) -> Result<Steps<'g>> {
        let timing = steps.timing.longer_by(count);
        let data = match self.tensor_of(front) {
            _ if count == 0 => steps.data,
            Some(initial) if steps.timing.offset == steps.timing.context() => {
                self.after_history(steps, initial)
            }
            // They take the place of steps before the first, or no state can start as them.
            _ => {
                let rest = self.with_context(node, steps, timing.context())?;
                let positions = self.positions(timing);
                let front = match count {
                    1 => front,
                    _ => front.gather(steps.axis, positions.clip(0, count - 1)),
                };
                let is_front = positions.lt(count).widen_to(rest.rank() - steps.axis);
                is_front.select(front, rest)
            }
        };
        Ok(Steps {
            data,
            timing,
            ..steps
        })
    }

    /// With such steps at the end, where the next chunk will have others.
    fn appended(&self, node: &'g Node, steps: Steps<'g>, back: Var<'g>, count: i64) -> Steps<'g> {
        if count == 0 {
            return steps;
        }
        let mut timing = steps.timing.longer_by(count);
        timing.lookahead += count;
        let earlier = steps.padder.filter(|_| steps.timing.lookahead > 0);
        Steps {
            data: back.builder().concat(steps.axis, &[steps.data, back]),
            axis: steps.axis,
            timing,
            padder: earlier.or(Some(node)),
        }
    }

    pub(super) fn joins_steps(&self, concat: &Node, axis: usize) -> bool {
        let mut parts = concat.inputs.iter().filter_map(|&part| self.steps(part));
        parts.any(|steps| steps.axis == axis)
    }

    pub(super) fn concat(&mut self, node: &'g Node) -> Result<()> {
        let mut parts = node.inputs.iter().enumerate();
        let found = parts.find_map(|(at, &part)| Some((at, self.steps(part)?)));
        let (at, mut steps) = found.expect("it joins steps");
        let axis = steps.axis;
        let fixed = |this: &Self, part: ValueId| {
            let count = this.graph.shape(part)[axis].fixed();
            let reason = "it joins a sequence to something that depends on time too";
            let count = count.filter(|_| this.is_steady(part));
            count.ok_or_else(|| refusal(node, reason))
        };
        for &front in node.inputs[..at].iter().rev() {
            steps = self.prepended(node, steps, self.rewriter.get(front), fixed(self, front)?)?;
        }
        for &back in &node.inputs[at + 1..] {
            steps = self.appended(node, steps, self.rewriter.get(back), fixed(self, back)?);
        }
        self.set(node.outputs[0], steps);
        Ok(())
    }

    /// How many steps more than `length` a value has, if that number is fixed.
    fn excess(&self, timing: Timing, length: &Dim) -> Option<i64> {
        let other = self.timings(length).find(|it| it.clock == timing.clock)?;
        Some((timing.offset - other.offset).max(0))
    }

    /// The steps that a slice drops at the front and at the end, and its stride.
    fn cuts(&self, node: &Node, timing: Timing) -> Option<[i64; 3]> {
        let [start, end, stride] = [1, 2, 3].map(|at| self.graph.content(node.inputs[at]));
        let back = match end.fixed() {
            Some(FAR..) => 0,
            Some(end) => (-FAR..0).contains(&end).then(|| -end)?,
            None => self.excess(timing, end)?,
        };
        let front = match start.fixed() {
            Some(start) => (0..FAR).contains(&start).then_some(start)?,
            None => self.excess(timing, &(&Dim::Fixed(0) - start))?,
        };
        let stride = stride.fixed().filter(|stride| (1..FAR).contains(stride))?;
        Some([front, back, stride])
    }

    pub(super) fn slice(&mut self, node: &'g Node) -> Result<()> {
        let steps = self.operand(node);
        let Some([front, back, stride]) = self.cuts(node, steps.timing) else {
            let reason = "it does more to the time axis than drop steps at its ends, or skip some";
            return Err(refusal(node, reason));
        };
        let mut timing = steps.timing.longer_by(-front - back);
        timing.lookahead = (timing.lookahead - back).max(0);
        let longer = self.with_context(node, steps, timing.context() + back)?;
        let mut cut = Steps {
            data: part(longer, steps.axis, self.draft.int(0), self.size(timing)),
            timing,
            ..steps
        };
        if stride > 1 {
            cut = self.every(cut, stride)?;
        }
        self.set(node.outputs[0], cut);
        Ok(())
    }

    /// A convolution or a pooling, whose padding in time becomes steps of its operand.
    pub(super) fn window(&mut self, node: &'g Node) -> Result<()> {
        let mut steps = self.operand(node);
        let axis = steps.axis;
        let own = axis - 2;
        let mut op = node.op.clone();
        let filler = op.window_padding();
        let (window, taps) = match &mut op {
            Op::Conv { window, .. } => (window, self.graph.shape(node.inputs[1])[axis].size()),
            Op::Pool { window, kernel, .. } => (window, Some(kernel[own])),
            _ => unreachable!("only these have windows"),
        };
        let are_filters_steady = node.inputs[1..].iter().all(|&it| self.is_steady(it));
        let Some(taps) = taps.filter(|_| are_filters_steady) else {
            return Err(refusal(node, "its filters depend on time"));
        };
        let span = window.span(own, taps) as i64;
        let stride = window.strides[own] as i64;
        let (before, after) = std::mem::take(&mut window.pads[own]);
        let [before, after] = [before, after].map(|count| count as i64);
        let front = self.constant_steps(node, steps, before, filler)?;
        let back = self.constant_steps(node, steps, after, filler)?;
        steps = self.prepended(node, steps, self.draft.constant(front), before)?;
        steps = self.appended(node, steps, self.draft.constant(back), after);

        // The timing of all the windows that fit, of which a stride then takes some.
        let mut timing = steps.timing.longer_by(1 - span);
        let mut x = self.with_context(node, steps, timing.context() + span - 1)?;
        if stride > 1 {
            steps.require_final()?;
            let (clock, skipped) = self.sampled(timing, stride);
            x = x.slice(axis, skipped, i64::MAX);
            timing = Timing::on(clock);
        }
        // The operator needs one window, also for a chunk that completes none.
        let mut inputs = self.rewriter.get_all(&node.inputs);
        inputs[0] = x.pad(axis, 0, (span - x.size(axis)).maximum(0), 0);
        let all = self.draft.apply(op, &inputs);
        let data = part(all, axis, self.draft.int(0), self.size(timing));
        steps.data = data;
        steps.timing = timing;
        self.set(node.outputs[0], steps);
        Ok(())
    }
}
