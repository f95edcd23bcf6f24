//! Running passes and graphs without a session.

use std::sync::Arc;

use unspool::{NamedTensors, Tensor};
use unspool_ir::{Graph, Op};
use unspool_oracle::{Bounds, Program, Value};
use unspool_passes::{self as passes, Rule};

/// The oracle's results, named by their positions.
pub fn evaluate(graph: &Arc<Graph>, inputs: &[Tensor]) -> NamedTensors {
    let (values, _) = Program::new(graph.clone())
        .run(inputs.to_vec(), Bounds::default(), &|| Ok(()))
        .unwrap();
    values
        .iter()
        .flat_map(Value::tensors)
        .enumerate()
        .map(|(index, tensor)| (index.to_string(), tensor))
        .collect()
}

/// With only tensors, and folded.
pub fn simplified(graph: &Graph) -> Graph {
    let rules = Vec::from_iter([Rule::Fold].into_iter().chain(Rule::STRUCTURAL));
    let once = passes::simplify(&passes::lower_tuples(graph).unwrap(), &rules).unwrap();
    passes::simplify(&once, &rules).unwrap()
}

/// As a session has it before it narrows the loops.
pub fn ready_to_narrow(graph: &Graph) -> Arc<Graph> {
    Arc::new(passes::hoist(&simplified(graph)).unwrap())
}

/// The loops that may make a trip.
pub fn loop_count(graph: &Graph) -> usize {
    let nodes = graph.body.all_nodes().into_iter();
    let loops = nodes.filter(|node| node.op == Op::Loop);
    loops
        .filter(|node| graph.integer(node.loop_parts().max_trips) != Some(0))
        .count()
}
