//! Finds the products in a batched loop whose finished rows nothing reads, and tells them which rows those are.
//!
//! A batched loop ends each trip with `select(trip < lengths, new, old)`. The pattern survives an export, so a
//! batched file from anywhere stops computing its finished examples too.

use std::collections::HashMap;

use unspool_ir::internal::VarInternals;
use unspool_ir::{
    AxisUse, Binary, Graph, LoopParts, Node, Op, Pass, Result, Rewriter, ValueId, Var, rewrite,
};

/// Gives each such product its third operand.
pub fn mark_live_rows(graph: &Graph) -> Result<Graph> {
    let mut products = HashMap::new();
    for parts in graph.body.all_nodes().into_iter().filter_map(Node::as_loop) {
        find(graph, parts, &mut products);
    }
    rewrite(graph, &mut Mark(products))
}

/// The outer vector `lengths`, if `mask` is `trip < lengths` along its first axis.
fn lengths_of(graph: &Graph, trip: ValueId, mask: ValueId) -> Option<ValueId> {
    let node = graph.definition(mask)?;
    match (&node.op, &node.inputs[..]) {
        (Op::Unsqueeze(1..), [inner]) => lengths_of(graph, trip, *inner),
        (Op::Binary(Binary::Less), &[left, lengths])
            if left == trip && graph.shape(lengths).len() == 1 =>
        {
            Some(lengths).filter(|&lengths| lengths < trip)
        }
        _ => None,
    }
}

/// Whether row `r` of the node's result is all that reads row `r` of an operand, and any content of it is harmless.
fn keeps_rows(graph: &Graph, node: &Node, operand: usize) -> bool {
    let input = graph.ty(node.inputs[operand]).tensor();
    input.is_some_and(|input| input.dtype.is_float() && input.rank() > 0)
        && node.outputs.len() == 1
        && graph.axis_use(node, operand, 0) == AxisUse::Kept(0)
}

fn find(graph: &Graph, parts: LoopParts, products: &mut HashMap<ValueId, (ValueId, ValueId)>) {
    let body = parts.body;
    // For each value, the lengths under which all its readers so far read it; `None` if some reader needs every row.
    let mut read_under: HashMap<_, _> = body.results.iter().map(|&result| (result, None)).collect();
    for node in body.nodes.iter().rev() {
        let own = node
            .outputs
            .first()
            .and_then(|output| read_under.get(output).copied().flatten());
        if let Some(lengths) =
            own.filter(|_| matches!(node.op, Op::MatMul { .. }) && node.inputs.len() == 2)
        {
            products.insert(node.outputs[0], (parts.trip, lengths));
        }
        for (operand, value) in node.reads().enumerate() {
            let masks = node.op == Op::Select
                && operand == 1
                && graph.shape(node.inputs[0]).len() == graph.shape(value).len();
            let masked = masks
                .then(|| lengths_of(graph, parts.trip, node.inputs[0]))
                .flatten();
            let lengths = masked.or_else(|| {
                own.filter(|_| node.blocks.is_empty() && keeps_rows(graph, node, operand))
            });
            read_under
                .entry(value)
                .and_modify(|all| *all = all.filter(|_| *all == lengths))
                .or_insert(lengths);
        }
    }
}

/// The counter and the lengths, by the product's result.
struct Mark(HashMap<ValueId, (ValueId, ValueId)>);

impl Pass for Mark {
    fn node<'g>(
        &mut self,
        rewriter: &Rewriter<'g>,
        node: &'g Node,
        inputs: &[Var<'g>],
    ) -> Vec<Var<'g>> {
        match node
            .outputs
            .first()
            .and_then(|output| Some((rewriter.source.shape(*output), self.0.get(output)?)))
        {
            Some((shape, &(trip, lengths))) if !shape[0].is(1) => {
                let live = rewriter
                    .get(trip)
                    .lt(rewriter.get(lengths))
                    .widen_to(shape.len() - 1);
                rewriter
                    .draft
                    .apply_many(node.op.clone(), &[inputs[0], inputs[1], live])
            }
            _ => rewriter.copy(self, node, inputs),
        }
    }
}
