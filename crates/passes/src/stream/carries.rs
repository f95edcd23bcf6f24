//! Recurrent layers and running sums, which start each chunk where the one before ended.

use unspool_ir::{Direction, Node, Op, Recurrent, RecurrentOperands, Result, Tensor, ValueId, Var};

use super::steps::{Steps, Timing, broadcast};
use super::{Role, Streamer, refusal};

pub(super) const VARYING_START: &str = "its initial state is not a constant";

impl<'g> Streamer<'g> {
    /// What a value of the new graph holds, if that is known. Folding leaves a large `Expand`.
    pub(super) fn tensor_of(&self, value: Var<'g>) -> Option<Tensor> {
        match self.draft.definition(value)? {
            (Op::Constant(constant), _) => Some(constant.tensor),
            (Op::Expand, operands) => {
                let sizes = self.draft.ty(value).tensor()?.sizes()?;
                broadcast(&self.tensor_of(operands[0])?, &sizes).ok()
            }
            _ => None,
        }
    }

    /// Whether `lengths` say that their sequences have all the steps of this timing.
    pub(super) fn is_full(&self, lengths: ValueId, timing: Timing) -> bool {
        match self.graph.definition(lengths) {
            Some(node) if matches!(node.op, Op::Cast(_) | Op::Expand | Op::Unsqueeze(_)) => {
                self.is_full(node.inputs[0], timing)
            }
            _ => self
                .timings(self.graph.content(lengths))
                .any(|it| it == timing),
        }
    }

    pub(super) fn recurrent(&mut self, node: &'g Node, layer: &Recurrent) -> Result<()> {
        let source = layer.operands(&node.inputs);
        let x = self.operand(node);
        let is_given = |value| Some(value) == source.lengths || self.is_steady(value);
        if layer.direction != Direction::Forward {
            return Err(refusal(node, "it reads its sequence in reverse"));
        } else if !node.inputs[1..].iter().copied().all(is_given) {
            return Err(refusal(node, "its weights or first state depend on time"));
        } else if source.lengths.is_some_and(|it| !self.is_full(it, x.timing)) {
            return Err(refusal(node, "its lengths are not those of its input"));
        }
        let x = self.settled(x)?;

        let given = layer.operands(&self.rewriter.get_all(&node.inputs));
        let name = self.name("layer");
        let mut state = Vec::new();
        for (&last, (part, first)) in node.outputs[1..]
            .iter()
            .zip([("h", given.h0), ("c", given.c0)])
        {
            let zeros = || {
                let ty = self.graph.ty(last).tensor()?;
                Tensor::zeros(ty.dtype, ty.sizes()?).ok()
            };
            let initial = first.map_or_else(zeros, |first| self.tensor_of(first));
            let initial = initial.ok_or_else(|| refusal(node, VARYING_START))?;
            state.push(self.keep(format!("{name}.{part}"), initial));
        }
        let operands = RecurrentOperands {
            x: x.data,
            lengths: None,
            h0: state.first().map(|&(_, h)| h),
            c0: state.get(1).map(|&(_, c)| c),
            ..given
        };
        let results = self.draft.recurrent(layer, operands);
        self.set(node.outputs[0], Steps::new(results[0], x.axis, x.timing));
        for (at, (number, _)) in state.into_iter().enumerate() {
            self.hand_on_as(number, results[1 + at], node.outputs[1 + at]);
        }
        Ok(())
    }

    /// Hands a carry on, which the source knows as `summary`.
    pub(super) fn hand_on_as(&mut self, number: usize, next: Var<'g>, summary: ValueId) {
        self.hand_on(number, next);
        self.rewriter.set(summary, next);
        self.roles.insert(summary, Role::Summary);
    }

    pub(super) fn running_sum(&mut self, node: &'g Node) -> Result<()> {
        let x = self.settled(self.operand(node))?;
        let zeros = self.constant_steps(node, x, 1, 0.0)?;
        let name = self.name("sum");
        let (number, before) = self.keep(name, zeros);
        self.hand_on(number, before + x.data.sum(x.axis).unsqueeze(x.axis));
        let data = before + x.data.cumsum(x.axis);
        self.set(node.outputs[0], Steps { data, ..x });
        Ok(())
    }
}
