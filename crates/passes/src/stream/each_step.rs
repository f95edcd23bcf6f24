//! The nodes that treat each step alone, and those that make a time axis out of nothing.

use unspool_ir::{AxisUse, Node, Op, Result, ValueId};

use super::steps::{Steps, Timing};
use super::{Streamer, refusal};

impl<'g> Streamer<'g> {
    /// The timing of the one axis of a result whose size the length decides, with that axis.
    fn new_axis(&self, node: &Node, sizes: &[ValueId]) -> Result<(usize, Timing)> {
        let mut axes = (0..sizes.len()).filter(|&axis| self.is_length(sizes[axis]));
        let only = axes.next().filter(|_| axes.next().is_none());
        let timed =
            |axis: usize| Some((axis, self.timings(self.graph.content(sizes[axis])).next()?));
        let reason = "it makes a tensor that does not grow by a step for each step";
        only.and_then(timed).ok_or_else(|| refusal(node, reason))
    }

    pub(super) fn iota(&mut self, node: &'g Node) -> Result<()> {
        let (axis, timing) = self.new_axis(node, &node.inputs)?;
        let positions = self.positions(timing);
        self.set(node.outputs[0], Steps::new(positions, axis, timing));
        Ok(())
    }

    /// An `Expand` that gives every step the same.
    pub(super) fn spread(&mut self, node: &'g Node) -> Result<()> {
        let (axis, timing) = self.new_axis(node, &node.inputs[1..])?;
        let x = self.graph.shape(node.inputs[0]);
        let own_axis = (axis + x.len()).checked_sub(node.inputs.len() - 1);
        if !self.is_steady(node.inputs[0]) || own_axis.is_some_and(|own| !x[own].is(1)) {
            return Err(refusal(node, "it depends on the length of the sequence"));
        }
        let mut inputs = self.rewriter.get_all(&node.inputs);
        inputs[1 + axis] = self.size(timing);
        let data = self.draft.apply(Op::Expand, &inputs);
        self.set(node.outputs[0], Steps::new(data, axis, timing));
        Ok(())
    }

    /// The operands over time, by their positions, in one timing.
    fn aligned(&mut self, node: &Node) -> Result<Vec<(usize, Steps<'g>)>> {
        let inputs = node.inputs.iter().enumerate();
        let mut all: Vec<_> = inputs
            .filter_map(|(at, &value)| Some((at, self.steps(value)?)))
            .collect();
        let agree = |all: &[(usize, Steps)]| {
            let length = |steps: Steps| (steps.timing.clock, steps.timing.offset);
            all.iter().all(|it| length(it.1) == length(all[0].1))
        };
        if !agree(&all) {
            for (_, steps) in &mut all {
                *steps = self.settled(*steps)?;
            }
        }
        if !agree(&all) {
            return Err(refusal(
                node,
                "its operands differ in their number of steps",
            ));
        }
        let Some(&(_, furthest)) = all.iter().max_by_key(|it| it.1.timing.lookahead) else {
            return Ok(all);
        };
        for (_, steps) in all.iter_mut().filter(|it| it.1.timing != furthest.timing) {
            *steps = Steps {
                data: self.with_context(node, *steps, furthest.timing.context())?,
                axis: steps.axis,
                ..furthest
            };
        }
        Ok(all)
    }

    /// The axis of its result on which a node keeps the steps of its operands apart.
    fn kept_axis(&self, node: &Node, operands: &[(usize, Steps)]) -> Result<usize> {
        let mut kept = None;
        for &(at, steps) in operands {
            match self.graph.axis_use(node, at, steps.axis) {
                AxisUse::Kept(to) if *kept.get_or_insert(to) == to => {}
                AxisUse::Checked => {}
                _ => return Err(refusal(node, "it mixes the steps of the time axis")),
            }
        }
        let Some(kept) = kept else {
            return Err(refusal(node, "it depends on the whole sequence"));
        };
        for (at, &input) in node.inputs.iter().enumerate() {
            let is_size = matches!(node.op, Op::Reshape | Op::Expand) && at == 1 + kept;
            let spans_time = |axis| self.graph.axis_use(node, at, axis) == AxisUse::Kept(kept);
            let mut axes = 0..self.graph.shape(input).len();
            if self.is_length(input) && !is_size || self.is_steady(input) && axes.any(spans_time) {
                return Err(refusal(node, "it depends on the length of the sequence"));
            }
        }
        Ok(kept)
    }

    /// A node that treats each step alone.
    pub(super) fn step_by_step(&mut self, node: &'g Node) -> Result<()> {
        let operands = self.aligned(node)?;
        let axis = self.kept_axis(node, &operands)?;
        let like = operands[0].1;
        let mut inputs = self.rewriter.get_all(&node.inputs);
        for &(at, steps) in &operands {
            // What stands for the steps before the first must not make the node fail.
            inputs[at] = match node.op.hazard().filter(|_| at == 1) {
                Some(hazard) => self.filled(steps, hazard.harmless()),
                None => steps.data,
            };
        }
        if matches!(node.op, Op::Reshape | Op::Expand) {
            inputs[1 + axis] = self.size(like.timing);
        }
        let results = self.draft.apply_many(node.op.clone(), &inputs);
        for (at, (&output, data)) in node.outputs.iter().zip(results).enumerate() {
            // Here time is the batch of a recurrent layer, which its states have second.
            let is_state = at > 0 && matches!(node.op, Op::Recurrent(_));
            let axis = if is_state { 1 } else { axis };
            self.set(output, Steps { data, axis, ..like });
        }
        Ok(())
    }
}
