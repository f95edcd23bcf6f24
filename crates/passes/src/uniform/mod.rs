//! Computes on one scalar what a graph computes on a tensor of equal integers, and decides the
//! comparisons that the sizes then settle.
//!
//! Exporters keep an index or a length in a tensor of one element, where the types cannot follow it.
//! This brings it back into view: the row that a loop writes becomes its trip, and the masks of a
//! batch of one example, which has no padding, go away.

mod bounds;
mod indexing;
mod views;

use unspool_ir::{
    Binary, DType, Dim, Draft, Graph, Lanes, LoopInputs, Node, Op, Pass, RecurrentOperands, Result,
    Rewriter, Var, rewrite,
};

use bounds::Bounds;
use views::{like, range_of, scalar_of};

/// Finds the scalars behind tensors. [`simplify`](crate::simplify) then has more to do.
pub fn find_scalars(graph: &Graph) -> Result<Graph> {
    rewrite(graph, &mut Uniform::default())
}

#[derive(Default)]
struct Uniform {
    bounds: Bounds,
    /// How many blocks enclose the present node.
    depth: usize,
}

fn has_elements(x: Var<'_>) -> bool {
    Draft::of(x).shape(x).iter().all(|dim| dim.size() > Some(0))
}

impl Uniform {
    /// The outcome that a comparison has for all elements.
    fn outcome(&self, function: Binary, a: Var<'_>, b: Var<'_>) -> Option<bool> {
        let ([a_least, a_most], [b_least, b_most]) = (range_of(a)?, range_of(b)?);
        let (holds, fails) = match function {
            Binary::Less => (
                self.bounds.is_below(&a_most, &b_least),
                self.bounds.at_most(&b_most, &a_least),
            ),
            _ => (
                self.bounds.at_most(&a_most, &b_least),
                self.bounds.is_below(&b_most, &a_least),
            ),
        };
        (holds != fails).then_some(holds)
    }

    /// A division whose dividend the bounds show not to be negative, in a form that the types follow.
    fn floor<'g>(&self, dividend: Var<'g>, divisor: Var<'g>) -> Option<Var<'g>> {
        let draft = Draft::of(dividend);
        let content = draft.content(dividend);
        let is_plain = dividend.dtype() != DType::I64 || content.is_natural();
        let divisor = draft
            .content(divisor)
            .fixed()
            .filter(|divisor| (2..1 << 16).contains(divisor))?;
        if is_plain || !self.bounds.at_most(&Dim::Fixed(0), &content) {
            return None;
        }
        // The types see no negative term in `time - 3 + SHIFT * divisor`, and the quotient is the same.
        const SHIFT: i64 = 1 << 16;
        Some((dividend + SHIFT * divisor) / divisor - SHIFT)
    }

    /// What a function of two tensors is a broadcast of, if the bounds or a known flag decide it.
    fn binary<'g>(&self, function: Binary, [a, b]: [Var<'g>; 2]) -> Option<Var<'g>> {
        let draft = Draft::of(a);
        let flag = |x| draft.content(scalar_of(x)?).fixed();
        match function {
            Binary::Less | Binary::LessOrEqual => Some(draft.flag(self.outcome(function, a, b)?)),
            Binary::Min | Binary::Max => {
                let is_at_most = |a, b| self.outcome(Binary::LessOrEqual, a, b) == Some(true);
                let (least, greatest) = if is_at_most(a, b) {
                    (a, b)
                } else if is_at_most(b, a) {
                    (b, a)
                } else {
                    return None;
                };
                Some(if function == Binary::Min {
                    least
                } else {
                    greatest
                })
            }
            Binary::And | Binary::Or => {
                let (known, own, other) = flag(a)
                    .map(|it| (it, a, b))
                    .or(flag(b).map(|it| (it, b, a)))?;
                let is_neutral = (known == 1) == (function == Binary::And);
                Some(if is_neutral { other } else { own })
            }
            Binary::Div => self.floor(scalar_of(a)?, scalar_of(b)?),
            _ => None,
        }
    }

    /// What an elementwise node's result is a broadcast of.
    fn elementwise<'g>(&self, op: &Op, inputs: &[Var<'g>], result: Var<'g>) -> Option<Var<'g>> {
        let draft = Draft::of(result);
        let decided = match op {
            Op::Binary(function) => self.binary(*function, [inputs[0], inputs[1]]),
            Op::Select => {
                let condition = scalar_of(inputs[0]).and_then(|it| draft.content(it).fixed());
                condition.map(|holds| inputs[if holds == 0 { 2 } else { 1 }])
            }
            _ => None,
        };
        if decided.is_some() || result.rank() == 0 {
            return decided;
        }
        let scalars: Vec<_> = inputs
            .iter()
            .map(|&x| scalar_of(x))
            .collect::<Option<_>>()?;
        // An empty tensor is not divided by zero.
        let may_fail = op.hazard().is_some() && draft.content(scalars[1]).size() <= Some(0);
        (!may_fail || has_elements(result)).then(|| draft.apply(op.clone(), &scalars))
    }

    /// A check, unless it is known to hold. One that every run makes is a fact for the nodes after it.
    fn check<'g>(&mut self, x: Var<'g>, condition: Var<'g>, op: Op) -> Var<'g> {
        let draft = Draft::of(x);
        let scalar = scalar_of(condition);
        if scalar.is_some_and(|holds| draft.content(holds).is(1)) {
            return x;
        }
        let condition = scalar
            .filter(|_| has_elements(condition))
            .unwrap_or(condition);
        if let Some((Op::Binary(Binary::LessOrEqual), pair)) = draft.definition(condition)
            && self.depth == 0
        {
            self.bounds
                .assume(&draft.content(pair[0]), &draft.content(pair[1]));
        }
        draft.apply(op, &[x, condition])
    }

    fn gather<'g>(&mut self, axis: usize, inputs: &[Var<'g>], result: Var<'g>) -> Option<Var<'g>> {
        let draft = Draft::of(result);
        let [x, indices] = [inputs[0], inputs[1]];
        // The constant is the first half of an exported check, and the second half needs to see it.
        if draft.as_constant(x).is_none()
            && let Some(check) = indexing::as_check(axis, x, indices)
        {
            let named = check.named.and_then(|value| draft.node(value));
            let _origin = named.map(|node| draft.at(Some(node.origin.clone())));
            let op = Op::Check("a check has failed".into());
            return Some(self.check(indexing::squeezed(x, axis), check.condition, op));
        }
        indexing::gather(&self.bounds, axis, [x, indices], result)
    }

    /// Simpler values that equal the `outputs` of a node.
    fn simpler<'g>(
        &mut self,
        op: &Op,
        inputs: &[Var<'g>],
        outputs: &[Var<'g>],
    ) -> Option<Vec<Var<'g>>> {
        let (x, result) = (*inputs.first()?, outputs[0]);
        let draft = Draft::of(x);
        let one = match op {
            _ if op.is_elementwise() => like(self.elementwise(op, inputs, result)?, result),
            Op::Check(_) => self.check(x, inputs[1], op.clone()),
            Op::Squeeze(_) | Op::Reshape if result.rank() == 0 && has_elements(x) => scalar_of(x)?,
            Op::Gather(axis) => self.gather(*axis, inputs, result)?,
            Op::GatherAlong(axis) => indexing::gather_along(*axis, [x, inputs[1]], result)?,
            Op::Slice(axis) => indexing::slice(&self.bounds, *axis, inputs)?,
            Op::Lanes(axis, function) if draft.dim(x, *axis).is(1) => {
                let first = || like(draft.int(0), x);
                match function {
                    Lanes::Reduce(_) | Lanes::CumSum => x,
                    Lanes::ArgBest { .. } => first(),
                    Lanes::TopK { .. } if draft.content(inputs[1]).is(1) => {
                        return Some(vec![x, first()]);
                    }
                    _ => return None,
                }
            }
            Op::Recurrent(layer) if !layer.joined => {
                let given = layer.operands(inputs);
                let length = draft.content(scalar_of(given.lengths?)?);
                let (time, batch) = layer.time_and_batch_axes();
                let fits = draft.dim(given.lengths?, 0) == draft.dim(x, batch);
                let whole = RecurrentOperands {
                    lengths: None,
                    ..given
                };
                return (fits && length == draft.dim(x, time))
                    .then(|| draft.recurrent(layer, whole));
            }
            _ => return None,
        };
        Some(vec![one])
    }

    fn repeat<'g>(
        &mut self,
        rewriter: &Rewriter<'g>,
        node: &'g Node,
        given: LoopInputs<Var<'g>>,
    ) -> Vec<Var<'g>> {
        let draft = rewriter.draft;
        let last = &draft.content(given.max_trips) - &Dim::Fixed(1);
        let body = |trip, carried: &[Var<'g>]| {
            let known = self.bounds.assume(&draft.content(trip), &last);
            let results = rewriter.inline_trip(self, node.loop_parts(), trip, carried);
            self.bounds.forget(known);
            results
        };
        draft.repeat(given.max_trips, given.condition, given.initial, body)
    }
}

impl Pass for Uniform {
    fn node<'g>(
        &mut self,
        rewriter: &Rewriter<'g>,
        node: &'g Node,
        inputs: &[Var<'g>],
    ) -> Vec<Var<'g>> {
        self.depth += 1;
        let outputs = match node.op {
            Op::Loop => self.repeat(rewriter, node, LoopInputs::new(inputs)),
            _ => rewriter.copy(self, node, inputs),
        };
        self.depth -= 1;
        let is_ranked = |&value: &Var<'g>| rewriter.draft.ty(value).tensor().is_some();
        if rewriter.draft.has_failed() || !node.blocks.is_empty() || !inputs.iter().all(is_ranked) {
            return outputs;
        }
        self.simpler(&node.op, inputs, &outputs).unwrap_or(outputs)
    }
}
