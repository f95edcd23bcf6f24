//! What part of a run each step is, for reports of progress.
//!
//! Costs come from the steps' symbolic shapes and the inputs' actual sizes. A size that follows from
//! data is taken to be the largest of the inputs' dynamic sizes.

use std::ops::Range;

use unspool_ir::{Arithmetic, Binary, Dim, Graph, Node, Op, ValueId};
use unspool_oracle::Number;

use super::slots::{Slot, Slots};
use crate::schedule::{Instruction, Schedule};

/// What moving an element and issuing a step cost, in multiplications.
const ELEMENT_COST: f64 = 32.0;
const STEP_COST: f64 = 20_000.0;

/// For each step, its part of the run, or of one trip if it is in a loop. A loop's whole part is
/// that of its `NextTrip`. Each side of a branch has all of the branch's part.
pub(super) struct Estimate(pub Vec<Range<f64>>);

struct Costs<'a, M> {
    schedule: &'a Schedule,
    graph: &'a Graph,
    slots: &'a Slots<M>,
    typical_size: i64,
}

impl<M> Arithmetic for &Costs<'_, M> {
    type Number = i64;

    fn number(&mut self, number: i64) -> i64 {
        number
    }

    fn size(&mut self, value: ValueId, axis: usize) -> Option<i64> {
        let size = self.input(value).and_then(|input| input.shape().get(axis));
        Some(size.map_or(self.typical_size, |&size| size as i64))
    }

    fn content(&mut self, value: ValueId) -> Option<i64> {
        Some(
            self.input(value)
                .and_then(Slot::integer)
                .unwrap_or(self.typical_size),
        )
    }

    fn binary(&mut self, function: Binary, a: i64, b: i64) -> i64 {
        i64::arithmetic(function, a, b)
    }
}

impl<M> Costs<'_, M> {
    fn size(&self, dim: &Dim) -> f64 {
        dim.evaluate(&mut &*self)
            .unwrap_or(self.typical_size)
            .max(0) as f64
    }

    fn input(&self, value: ValueId) -> Option<&Slot<M>> {
        self.graph
            .body
            .params
            .contains(&value)
            .then(|| &self.slots[value])
    }

    fn count(&self, dims: &[Dim]) -> f64 {
        dims.iter().map(|dim| self.size(dim)).product()
    }

    fn operator(&self, node: &Node) -> f64 {
        let shape = |operand: usize| self.graph.shape(node.inputs[operand]);
        let results = self.count(self.graph.shape(node.outputs[0]));
        match &node.op {
            Op::MatMul { transpose_a, .. } => {
                results * self.size(&shape(0)[shape(0).len() - 1 - usize::from(*transpose_a)])
            }
            Op::Conv { .. } => results * self.count(&shape(1)[1..]),
            Op::Recurrent(layer) => {
                let upper_matrices = 2.0 * (layer.layers - 1) as f64;
                let weights = self.count(shape(1)) + (1.0 + upper_matrices) * self.count(shape(2));
                self.count(&shape(0)[..2]) * weights
            }
            Op::Scan(scan) => {
                let step = Costs {
                    graph: &scan.step,
                    ..*self
                };
                let one_step: f64 = scan
                    .step
                    .body
                    .nodes
                    .iter()
                    .map(|node| step.operator(node))
                    .sum();
                self.count(&shape(1 + scan.states)[..2]) * one_step
            }
            Op::Lanes(..) => self.count(shape(0)) * ELEMENT_COST,
            _ => results * ELEMENT_COST,
        }
    }

    fn step(&self, instruction: &Instruction) -> f64 {
        let Instruction::Launch(call) = instruction else {
            return 0.0;
        };
        let operator = self.schedule.kernels[call.kernel].operator();
        let stored = call
            .group
            .stores
            .iter()
            .map(|store| self.count(self.graph.shape(store.value)));
        STEP_COST
            + operator.map_or(0.0, |operator| self.operator(&operator.node))
            + stored.sum::<f64>() * ELEMENT_COST
    }

    /// Fills in the parts of the steps of one block. Gives their cost, unless a loop's is unknown.
    fn share_out(&self, steps: Range<usize>, parts: &mut [Range<f64>]) -> Option<f64> {
        let mut own = Vec::new();
        let total = self.place(steps, &mut own, parts)?;
        let scale = 1.0 / total.max(1.0);
        for (position, costs) in own {
            parts[position] = costs.start * scale..costs.end * scale;
        }
        Some(total)
    }

    /// Adds to `own` each step's stretch of the cost of these steps, and gives that cost.
    fn place(
        &self,
        steps: Range<usize>,
        own: &mut Vec<(usize, Range<f64>)>,
        parts: &mut [Range<f64>],
    ) -> Option<f64> {
        let mut total = 0.0;
        let mut position = steps.start;
        while position < steps.end {
            let (cost, next) = match &self.schedule.steps[position].instruction {
                Instruction::NextTrip(number) => {
                    let plan = &self.schedule.loops[*number];
                    let count = self.graph.ty(plan.node.loop_parts().max_trips).tensor()?;
                    let trips = plan.is_counted.then(|| self.size(&count.value))?;
                    let one_trip = self.share_out(position + 1..plan.exit, parts)?;
                    (trips * one_trip, plan.exit)
                }
                &Instruction::Branch { otherwise, .. } => {
                    let end = self.end_of_branch(otherwise);
                    let sides = [position + 1..otherwise, otherwise..end];
                    (self.place_sides(sides, total, own, parts)?, end)
                }
                other => (self.step(other), position + 1),
            };
            own.push((position, total..total + cost));
            total += cost;
            position = next;
        }
        Some(total)
    }

    /// The same for the sides of a branch that starts at the cost `start`. Both are stretched to the
    /// cost of the dearer.
    fn place_sides(
        &self,
        [then, otherwise]: [Range<usize>; 2],
        start: f64,
        own: &mut Vec<(usize, Range<f64>)>,
        parts: &mut [Range<f64>],
    ) -> Option<f64> {
        let mut sides = [Vec::new(), Vec::new()];
        let costs = [
            self.place(then, &mut sides[0], parts)?,
            self.place(otherwise, &mut sides[1], parts)?,
        ];
        let cost = costs[0].max(costs[1]);
        for (side, side_cost) in sides.into_iter().zip(costs) {
            let moved = |at: f64| start + at * cost / side_cost.max(1.0);
            for (step, part) in side {
                own.push((step, moved(part.start)..moved(part.end)));
            }
        }
        Some(cost)
    }

    /// The position after a branch whose second side starts at `otherwise`.
    fn end_of_branch(&self, otherwise: usize) -> usize {
        let Instruction::Join { end, .. } = self.schedule.steps[otherwise - 1].instruction else {
            unreachable!("a side ends in a join")
        };
        end
    }
}

impl Estimate {
    /// For a run whose inputs are in their slots. `None` if its work is not known.
    pub fn new<M>(schedule: &Schedule, slots: &Slots<M>) -> Option<Self> {
        let graph = &*schedule.graph;
        let axes = graph
            .body
            .params
            .iter()
            .flat_map(|&input| graph.shape(input).iter().zip(slots[input].shape()));
        let dynamic = axes
            .filter(|(dim, _)| dim.fixed().is_none())
            .map(|(_, &size)| size as i64);
        let costs = Costs {
            schedule,
            graph,
            slots,
            typical_size: dynamic.max().unwrap_or(1),
        };
        let mut parts = vec![0.0..0.0; schedule.steps.len()];
        costs.share_out(0..schedule.steps.len(), &mut parts)?;
        Some(Self(parts))
    }
}
