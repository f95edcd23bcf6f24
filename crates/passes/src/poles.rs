//! Guards the places where computing float64 in float32 turns a finite result into an infinite one.
//!
//! `1 + x` is 0 in float32 for any `x` within 3e-8 of -1, so its logarithm has no right digit.

use unspool_ir::{
    Binary, DType, Graph, Node, Op, Pass, Result, Rewriter, Unary, ValueId, Var, rewrite,
};

const MESSAGE: &str = "a float64 sum is 0 in the float32 that a GPU computes it in, \
    so its logarithm or a quotient by it would be infinite; use the CPU path";

/// Checks each float64 sum or difference of inputs and constants that reaches a logarithm or a divisor.
///
/// The host evaluates such a check, with all the digits. It cannot see the sums of values that the
/// device has computed.
pub fn guard_poles(graph: Graph) -> Result<Graph> {
    let is_at_risk = |node: &&Node| sum_at_pole(&graph, node).is_some();
    if !graph.body.all_nodes().iter().any(is_at_risk) {
        return Ok(graph);
    }
    rewrite(&graph, &mut Guard)
}

/// The position of the operand for which 0 gives infinity, and the sum that defines it.
fn sum_at_pole<'a>(graph: &'a Graph, node: &Node) -> Option<(usize, &'a Node)> {
    let position = match node.op {
        Op::Unary(Unary::Log) => 0,
        Op::Binary(Binary::Div) => 1,
        _ => return None,
    };
    let operand = node.inputs[position];
    let sum = graph.definition(operand)?;
    let is_given =
        |term: &ValueId| graph.constant(*term).is_some() || graph.body.params.contains(term);
    let is_guarded = graph.ty(operand).dtype() == Some(DType::F64)
        && matches!(sum.op, Op::Binary(Binary::Add | Binary::Sub))
        && sum.inputs.iter().all(is_given);
    is_guarded.then_some((position, sum))
}

struct Guard;

impl Pass for Guard {
    fn node<'g>(
        &mut self,
        rewriter: &Rewriter<'g>,
        node: &'g Node,
        inputs: &[Var<'g>],
    ) -> Vec<Var<'g>> {
        let mut inputs = inputs.to_vec();
        if let Some((position, sum)) = sum_at_pole(rewriter.source, node) {
            let draft = rewriter.draft;
            let is_zero_in = |dtype| {
                let terms = sum
                    .inputs
                    .iter()
                    .map(|&term| rewriter.get(term).cast(dtype));
                draft.apply(sum.op.clone(), &Vec::from_iter(terms)).equal(0)
            };
            let survives = is_zero_in(DType::F64) | !is_zero_in(DType::F32);
            inputs[position] = draft.check(inputs[position], survives, MESSAGE);
        }
        rewriter.copy(self, node, &inputs)
    }
}
