//! The order in which passes run.

use unspool_ir::{Draft, Graph, Input, Labels, Op, Result, Rewriter, Type, Unchanged, Var};
use unspool_passes::{self as passes, Rule};

/// The same program on other inputs, with its types inferred afresh. `input` gives the value for each of the old.
pub(crate) fn rebind(
    graph: &Graph,
    labels: Labels,
    mut input: impl for<'g> FnMut(&'g Draft, &Input) -> Var<'g>,
) -> Result<Graph> {
    let draft = Draft::new(labels);
    let inputs: Vec<_> = graph.inputs.iter().map(|old| input(&draft, old)).collect();
    Rewriter::new(graph, &draft).finish(&mut Unchanged, &inputs)
}

/// The same program, as if its labels could be trusted.
pub(crate) fn trusting(graph: &Graph) -> Result<Graph> {
    rebind(graph, Labels::Trusted, |draft, input| {
        draft.input(input.clone())
    })
}

fn has(graph: &Graph, test: impl Fn(&Op) -> bool) -> bool {
    graph.body.all_nodes().iter().any(|node| test(&node.op))
}

fn has_packed_values(graph: &Graph) -> bool {
    let nodes = graph.body.all_nodes();
    let mut values = nodes.iter().flat_map(|node| &node.outputs);
    values.any(|&value| matches!(graph.ty(value), Type::Packed(_)))
}

/// The reference checks the passes, so it runs the graph as built unless that holds lists or
/// packed sequences, which it has no values for.
pub(crate) fn for_reference(graph: Graph) -> Result<Graph> {
    if has_packed_values(&graph) || has(&graph, |op| matches!(op, Op::List(_))) {
        return lower(graph);
    }
    Ok(graph)
}

/// Leaves only tensors.
pub(crate) fn lower(mut graph: Graph) -> Result<Graph> {
    if has(&graph, |op| matches!(op, Op::Tuple(_))) {
        graph = passes::lower_tuples(&graph)?;
    }
    if has(&graph, |op| matches!(op, Op::List(_))) {
        graph = passes::lower_lists(&graph)?;
    }
    if has_packed_values(&graph) {
        graph = passes::cancel_packs(&passes::sink_packs(&graph)?)?;
    }
    Ok(graph)
}

/// Simplifies, with one kind of folding or none.
pub(crate) fn simplify(graph: &Graph, folding: Option<Rule>) -> Result<Graph> {
    let rules: Vec<_> = folding.into_iter().chain(Rule::STRUCTURAL).collect();
    let simple = passes::simplify(graph, &rules)?;
    // Branches that were taken and values that no longer change give the blocks around them better types.
    if has(graph, |op| matches!(op, Op::If | Op::Loop)) {
        passes::simplify(&simple, &rules)
    } else {
        Ok(simple)
    }
}

/// Makes a graph as fast as passes can.
pub(crate) fn for_running(graph: Graph) -> Result<Graph> {
    let graph = simplify(&lower(graph)?, Some(Rule::Fold))?;
    if !has(&graph, |op| *op == Op::Loop) {
        return Ok(graph);
    }
    let graph = passes::narrow_loops(&passes::hoist(&graph)?, passes::Thrift::USUAL)?;
    let graph = passes::multiply_steps_in_blocks(&graph, passes::BLOCK_ELEMENTS)?;
    simplify(&graph, Some(Rule::Fold))
}
