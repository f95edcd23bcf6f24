//! What a trip computes for an example that has finished.
//!
//! Such an example can leave if the trip hands its state on as it is, collects a constant for it,
//! and counts it in no total. Nothing here relies on how the batcher wrote that, so it holds for a
//! file from anywhere.

use std::collections::HashMap;

use unspool_ir::{
    Binary, Block, DType, Dim, Graph, Lanes, LoopParts, Node, Op, Reduction, Unary, ValueId,
};

use super::axes::{BatchAxes, total};
use Content::{Kept, Number, Unknown};

/// A constant of more elements is a weight, and not worth a look.
const MAX_UNIFORM_LEN: usize = 1 << 16;

/// How a loop says which examples make a trip.
#[derive(Clone, Copy)]
pub(super) enum Control {
    /// Those for which the trip's number is below this outer vector.
    Counts(ValueId),
    /// Those for which the carried value at this position is true.
    Flags(usize),
}

/// What a value holds for a finished example. If it has no batch axis, that is all of it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Content {
    /// This in every element.
    Number(i64),
    /// What a parameter of the loop holds, perhaps followed by zeros on some axes.
    Kept {
        param: ValueId,
        is_padded: bool,
    },
    Unknown,
}

pub(super) struct Finished<'g> {
    graph: &'g Graph,
    parts: LoopParts<'g>,
    control: Control,
    axes: &'g BatchAxes,
    contents: HashMap<ValueId, Content>,
}

impl<'g> Finished<'g> {
    pub fn new(
        graph: &'g Graph,
        parts: LoopParts<'g>,
        control: Control,
        axes: &'g BatchAxes,
    ) -> Self {
        let batched = parts.params.iter().filter(|&it| axes.contains_key(it));
        let is_padded = false;
        let mut contents: HashMap<_, _> = batched
            .map(|&param| (param, Kept { param, is_padded }))
            .collect();
        if let Control::Flags(at) = control {
            contents.insert(parts.params[at], Number(0));
        }
        let mut finished = Self {
            graph,
            parts,
            control,
            axes,
            contents,
        };
        finished.follow(parts.body);
        finished
    }

    pub fn content(&self, value: ValueId) -> Content {
        let known = self.contents.get(&value).copied();
        known.unwrap_or_else(|| self.uniform(value).map_or(Unknown, Number))
    }

    /// Whether every total over the batch is the same without the finished examples.
    pub fn totals_ignore_them(&self) -> bool {
        let nodes = self.parts.body.all_nodes();
        nodes.iter().all(|node| {
            let Some(reduction) = total(self.axes, node) else {
                return true;
            };
            self.content(node.inputs[0]) == Number(0)
                && (reduction == Reduction::Sum || self.is_floored(&nodes, node.outputs[0]))
        })
    }

    /// Whether all that reads `value` takes any negative number for 0.
    fn is_floored(&self, nodes: &[&Node], value: ValueId) -> bool {
        let mut is_result = false;
        let mut look = |block: &Block| is_result |= block.results.contains(&value);
        self.parts.body.for_each_block(&mut look);
        let is_zero = |value| self.graph.integer(value) == Some(0);
        let floors = |node: &&Node| match node.op {
            Op::Squeeze(_) => self.is_floored(nodes, node.outputs[0]),
            Op::Binary(Binary::Max) => node.inputs.iter().copied().any(is_zero),
            Op::Binary(Binary::Less) => is_zero(node.inputs[0]),
            Op::Loop => !node.loop_parts().initial.contains(&value),
            _ => false,
        };
        let mut readers = nodes.iter().filter(|node| node.inputs.contains(&value));
        !is_result && readers.all(floors)
    }

    /// The whole number in every element of a value from outside the loop.
    fn uniform(&self, mut value: ValueId) -> Option<i64> {
        while let node = self.graph.definition(value)?
            && matches!(node.op, Op::Expand | Op::Unsqueeze(_) | Op::Reshape)
        {
            value = node.inputs[0];
        }
        let tensor = &self.graph.constant(value)?.tensor;
        let elements = (tensor.len() <= MAX_UNIFORM_LEN).then(|| tensor.to_vec::<f64>())?;
        // By their bits, since -0.0 is not what padding holds.
        let is_all = |&number: &i64| {
            let bits = (number as f64).to_bits();
            elements.iter().all(|element| element.to_bits() == bits)
        };
        [0, 1, -1].into_iter().find(is_all)
    }

    fn follow(&mut self, block: &Block) {
        for node in &block.nodes {
            if let Some(inner) = node.as_loop() {
                self.follow_loop(inner);
            } else if node.op == Op::If {
                node.blocks.iter().for_each(|side| self.follow(side));
                for (at, &output) in node.outputs.iter().enumerate() {
                    let sides = node.blocks.iter().map(|side| side.results[at]);
                    self.contents.insert(output, self.common(sides));
                }
            } else {
                self.contents.insert(node.outputs[0], self.of_result(node));
            }
        }
    }

    /// Assumes that each carried number stays as it starts, and gives up those that do not.
    fn follow_loop(&mut self, inner: LoopParts) {
        for (&param, &initial) in inner.params.iter().zip(inner.initial) {
            self.contents.insert(param, self.common([initial]));
        }
        let mut is_settled = false;
        while !is_settled {
            self.follow(inner.body);
            is_settled = true;
            for (&param, &next) in inner.params.iter().zip(inner.next) {
                let both = self.common([param, next]);
                is_settled &= self.contents.insert(param, both) == Some(both);
            }
        }
        let outputs = inner.finals.iter().chain(inner.stacks);
        for (&output, &source) in outputs.zip(inner.params.iter().chain(inner.rows)) {
            self.contents.insert(output, self.common([source]));
        }
    }

    /// The number that all these values hold.
    fn common(&self, values: impl IntoIterator<Item = ValueId>) -> Content {
        let mut contents = values.into_iter().map(|value| self.content(value));
        match contents.next() {
            Some(first @ Number(_)) if contents.all(|other| other == first) => first,
            _ => Unknown,
        }
    }

    fn of_result(&self, node: &Node) -> Content {
        let operand = |at: usize| self.content(node.inputs[at]);
        let dtype = self.graph.ty(node.outputs[0]).dtype();
        let is_integer = dtype.is_some_and(DType::is_integer);
        let passed_on = |at| self.passed_on(node, at);
        let beside = |neutral| match (operand(0), operand(1)) {
            (first, _) if first == Number(neutral) => passed_on(1),
            (_, second) if second == Number(neutral) => passed_on(0),
            _ => Unknown,
        };
        let either_is = |number| [operand(0), operand(1)].contains(&Number(number));
        match node.op {
            Op::Select => match operand(0) {
                Number(0) => passed_on(2),
                Number(_) => passed_on(1),
                _ => self.common(node.inputs[1..].iter().copied()),
            },
            Op::Binary(Binary::And) if either_is(0) => Number(0),
            Op::Binary(Binary::And) => beside(1),
            Op::Binary(Binary::Or) if either_is(1) => Number(1),
            Op::Binary(Binary::Or) => beside(0),
            Op::Binary(Binary::Add) if is_integer => beside(0),
            Op::Binary(Binary::Less) if self.is_past_the_end(node) => Number(0),
            Op::Unary(Unary::Not) => match operand(0) {
                Number(flag) => Number(1 - flag),
                _ => Unknown,
            },
            Op::Cast(_) if matches!(operand(0), Number(0 | 1)) => operand(0),
            Op::Lanes(_, Lanes::Reduce(Reduction::Sum))
                if operand(0) == Number(0) && total(self.axes, node).is_none() =>
            {
                Number(0)
            }
            Op::Check(_) | Op::Expand => passed_on(0),
            Op::Squeeze(_) | Op::Unsqueeze(_) | Op::Transpose(_) | Op::Gather(_) => {
                self.common([node.inputs[0]])
            }
            Op::Reshape | Op::Slice(_) | Op::Concat(_) => self.resized(node),
            _ => Unknown,
        }
    }

    /// Whether a `Less` compares the trip with the counts, or a natural number with 0.
    fn is_past_the_end(&self, less: &Node) -> bool {
        let [left, right] = [less.inputs[0], less.inputs[1]];
        let is_mask = matches!(self.control, Control::Counts(counts) if counts == right);
        let is_natural = self.graph.content(left).is_natural();
        is_mask && left == self.parts.trip || is_natural && self.content(right) == Number(0)
    }

    /// The content of a result that is one of its operands, broadcast.
    fn passed_on(&self, node: &Node, operand: usize) -> Content {
        let content = self.content(node.inputs[operand]);
        let Kept { is_padded, .. } = content else {
            return content;
        };
        let before = self.graph.shape(node.inputs[operand]);
        let after = self.graph.shape(node.outputs[0]);
        // To a size that is the same on every trip, only the first broadcasts, and all make that.
        let stays = |(before, after): (&Dim, &Dim)| {
            before == after || !is_padded && self.parts.is_steady(after)
        };
        let is_unchanged = before.len() == after.len() && before.iter().zip(after).all(stays);
        if is_unchanged { content } else { Unknown }
    }

    /// The content after a step of giving a ragged value more room.
    fn resized(&self, node: &Node) -> Content {
        let (&first, rest) = node.inputs.split_first().expect("it has an operand");
        let param = match self.content(first) {
            Kept { param, .. } => param,
            _ if matches!(node.op, Op::Concat(_)) => return self.common(node.inputs.clone()),
            other => return other,
        };
        let loses_nothing = match (&node.op, rest) {
            (Op::Concat(_), _) => self.common(rest.iter().copied()) == Number(0),
            (Op::Slice(axis), &[start, end, step]) => {
                self.graph.content(start).is(0)
                    && self.graph.content(step).is(1)
                    && self.is_at_least(end, &self.graph.shape(param)[*axis])
            }
            // With all sizes but one the same, that one is too.
            _ => {
                let [before, after] = [first, node.outputs[0]].map(|it| self.graph.shape(it));
                let changes = before.iter().zip(after).filter(|(a, b)| a != b);
                before.len() == after.len() && changes.count() <= 1
            }
        };
        let is_padded = true;
        if loses_nothing {
            Kept { param, is_padded }
        } else {
            Unknown
        }
    }

    fn is_at_least(&self, scalar: ValueId, size: &Dim) -> bool {
        let is_larger = |node: &Node| {
            let mut operands = node.inputs.iter();
            node.op == Op::Binary(Binary::Max)
                && operands.any(|&operand| size.at_most(self.graph.content(operand)))
        };
        size.at_most(self.graph.content(scalar))
            || self.graph.definition(scalar).is_some_and(is_larger)
    }
}
