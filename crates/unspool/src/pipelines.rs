//! The order in which passes run.

use unspool_ir::{
    Constant, Draft, Graph, Input, Labels, Op, Result, Rewriter, Scan, Type, Unchanged, Var,
};
use unspool_passes::{self as passes, Refusal, Rule, Verdict};

/// The kind of device that a graph is prepared for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Processor {
    Reference,
    Cpu,
    Gpu,
}

impl Processor {
    fn accepts(self, scan: &Scan) -> Result<(), Refusal> {
        match self {
            Self::Cpu => unspool_cpu::check_scan(scan),
            Self::Gpu => unspool_gpu_rnn::check_scan(scan),
            Self::Reference => Err("this device runs it a trip at a time".into()),
        }
    }
}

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

/// The same program, in which each input that is not `given` is its default.
pub(crate) fn with_defaults(graph: &Graph, given: &[bool], labels: Labels) -> Result<Graph> {
    let mut given = given.iter();
    rebind(graph, labels, |draft, input| {
        match (given.next(), &input.default) {
            (Some(false), Some(default)) => draft.parameter(Constant {
                name: Some(input.name.as_str().into()),
                tensor: default.clone(),
            }),
            _ => draft.input(input.clone()),
        }
    })
}

/// The same program, as if its labels could be trusted.
pub(crate) fn trusting(graph: &Graph) -> Result<Graph> {
    rebind(graph, Labels::Trusted, |draft, input| {
        draft.input(input.clone())
    })
}

pub(crate) fn has(graph: &Graph, test: impl Fn(&Op) -> bool) -> bool {
    graph.body.all_nodes().iter().any(|node| test(&node.op))
}

fn has_packed_values(graph: &Graph) -> bool {
    let nodes = graph.body.all_nodes();
    let mut values = nodes.iter().flat_map(|node| &node.outputs);
    values.any(|&value| matches!(graph.ty(value), Type::Packed(_)))
}

/// The reference checks the passes, so it runs the graph as built unless that holds lists or
/// packed sequences, which it has no values for. A loop's tuples are taken apart too, because the
/// sizes that it collects without a trip are inferred from tensors.
pub(crate) fn for_reference(graph: Graph) -> Result<Graph> {
    let is_tuple = |value| matches!(graph.ty(value), Type::Tuple(_));
    let loops = graph
        .body
        .all_nodes()
        .into_iter()
        .filter(|node| node.op == Op::Loop);
    let mut collecting = loops.filter(|node| !node.loop_parts().rows.is_empty());
    let collects_from_tuples = collecting.any(|node| node.reads().any(is_tuple));
    if collects_from_tuples
        || has_packed_values(&graph)
        || has(&graph, |op| matches!(op, Op::List(_)))
    {
        return lower(graph);
    }
    Ok(graph)
}

fn without_tuples_or_lists(mut graph: Graph) -> Result<Graph> {
    if has(&graph, |op| matches!(op, Op::Tuple(_))) {
        graph = passes::lower_tuples(&graph)?;
    }
    if has(&graph, |op| matches!(op, Op::List(_))) {
        graph = passes::lower_lists(&graph)?;
    }
    Ok(graph)
}

/// Leaves only tensors.
pub(crate) fn lower(graph: Graph) -> Result<Graph> {
    let graph = without_tuples_or_lists(graph)?;
    if has_packed_values(&graph) {
        return passes::cancel_packs(&passes::sink_packs(&graph)?);
    }
    Ok(graph)
}

/// Simplifies, with one kind of folding or none.
pub(crate) fn simplify(graph: &Graph, folding: Option<Rule>) -> Result<Graph> {
    let for_running = (folding == Some(Rule::Fold)).then_some(Rule::Cheaper);
    let rules: Vec<_> = folding
        .into_iter()
        .chain(for_running)
        .chain(Rule::STRUCTURAL)
        .collect();
    let simple = passes::simplify(graph, &rules)?;
    // Branches that were taken and values that no longer change give the blocks around them better types.
    if has(graph, |op| matches!(op, Op::If | Op::Loop)) {
        passes::simplify(&simple, &rules)
    } else {
        Ok(simple)
    }
}

/// Only tensors, with all that is constant computed.
pub(crate) fn plain(graph: Graph) -> Result<Graph> {
    simplify(&lower(graph)?, Some(Rule::Fold))
}

/// A plain graph, with what its types learn from the scalars behind its tensors.
pub(crate) fn sharpened(graph: Graph) -> Result<Graph> {
    simplify(&passes::find_scalars(&graph)?, Some(Rule::Fold))
}

/// Only tensors, in the form that batches best, with the names of the weights kept.
pub(crate) fn for_batching(graph: Graph) -> Result<Graph> {
    let tidy = |graph: &Graph| simplify(graph, Some(Rule::FoldKeepingNames));
    let graph = tidy(&lower(graph)?)?;
    if !has(&graph, |op| *op == Op::Loop) || !has(&graph, |op| matches!(op, Op::Scatter(..))) {
        return Ok(graph);
    }
    let collected = passes::collect_buffers(&tidy(&passes::find_scalars(&graph)?)?)?;
    collected.map_or(Ok(graph), |collected| tidy(&collected))
}

/// A plain graph whose recurrences are compiled, and what became of each loop.
pub(crate) fn with_scans(graph: Graph, processor: Processor) -> Result<(Graph, Vec<Verdict>)> {
    let graph = sharpened(plain(graph)?)?;
    if !has(&graph, |op| *op == Op::Loop) {
        return Ok((graph, vec![]));
    }
    let (graph, verdicts) = passes::compile_loops(&graph, &|scan| processor.accepts(scan))?;
    Ok((sharpened(graph)?, verdicts))
}

/// Ends [`for_running`] with the nodes that only one kind of device takes, and no pass.
pub(crate) fn for_device(graph: Graph, processor: Processor) -> Result<Graph> {
    match processor {
        Processor::Gpu => passes::stack_layers(passes::guard_poles(graph)?),
        Processor::Cpu | Processor::Reference => Ok(graph),
    }
}

/// Makes a graph as fast as passes can.
pub(crate) fn for_running(graph: Graph, processor: Processor) -> Result<Graph> {
    let graph = without_tuples_or_lists(graph)?;
    let rows = has_packed_values(&graph).then(|| passes::packs_to_rows(&graph));
    let (graph, _) = with_scans(rows.flatten().unwrap_or(graph), processor)?;
    let graph = passes::use_narrow_weights(graph)?;
    if !has(&graph, |op| *op == Op::Loop) {
        return Ok(graph);
    }
    let graph = passes::narrow_loops(&passes::hoist(&graph)?, passes::Thrift::USUAL)?;
    let graph = passes::multiply_steps_in_blocks(&graph, passes::BLOCK_ELEMENTS)?;
    simplify(&graph, Some(Rule::Fold))
}
