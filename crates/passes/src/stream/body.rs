//! Finds where the body of a loop reads and writes the present step.

use std::collections::{HashMap, HashSet};

use unspool_ir::{Dim, Graph, LoopParts, Node, Op, ValueId};

use super::indices::is_trip;

/// A node that takes the present step of something that no trip changes.
pub(super) struct Read {
    pub sequence: ValueId,
    pub axis: usize,
    /// The axes that the result has in place of that one.
    pub sizes: Vec<usize>,
}

/// A carried buffer of which each trip fills the present row. It is as good as collected.
pub(super) struct Write<'g> {
    /// Among the carried values.
    pub position: usize,
    pub scatter: &'g Node,
    pub axis: usize,
    /// What gives the result the buffer's own shape again, in order.
    pub reshapes: Vec<&'g Node>,
}

/// What a body does, once its reads and writes are understood.
pub(super) struct Body<'g> {
    /// By the node's result.
    pub reads: HashMap<ValueId, Read>,
    pub writes: Vec<Write<'g>>,
    /// The positions of the other carried values.
    pub carries: Vec<usize>,
    /// The nodes that are still needed: those that are the same on every trip, and the others.
    pub before: Vec<&'g Node>,
    pub within: Vec<&'g Node>,
    /// The values that the latter read as they are.
    pub plainly_read: HashSet<ValueId>,
}

fn fixed_sizes(dims: &[Dim]) -> Option<Vec<usize>> {
    dims.iter().map(Dim::size).collect()
}

fn read(graph: &Graph, trip: ValueId, node: &Node) -> Option<Read> {
    let (axis, sizes) = match (&node.op, &node.inputs[..]) {
        (&Op::Gather(axis), &[_, index]) if is_trip(graph, trip, index) => {
            (axis, fixed_sizes(graph.shape(index))?)
        }
        (&Op::Slice(axis), &[_, start, end, stride]) => {
            let [start, end, stride, trip] = [start, end, stride, trip].map(|it| graph.content(it));
            let is_one_step = start == trip && (end - trip).is(1) && stride.is(1);
            is_one_step.then(|| (axis, vec![1]))?
        }
        _ => return None,
    };
    Some(Read {
        sequence: node.inputs[0],
        axis,
        sizes,
    })
}

/// The value before any reshapes, and those in order.
fn unreshaped(graph: &Graph, mut value: ValueId) -> (ValueId, Vec<&Node>) {
    let mut reshapes = Vec::new();
    while let Some(node) = graph.definition(value)
        && matches!(node.op, Op::Reshape | Op::Squeeze(_) | Op::Unsqueeze(_))
    {
        reshapes.insert(0, node);
        value = node.inputs[0];
    }
    (value, reshapes)
}

fn write<'g>(graph: &'g Graph, parts: LoopParts, position: usize) -> Option<Write<'g>> {
    let (written, reshapes) = unreshaped(graph, parts.next[position]);
    let scatter = graph.definition(written)?;
    let (&Op::Scatter(axis, None), &[buffer, index, _]) = (&scatter.op, &scatter.inputs[..]) else {
        return None;
    };
    let mut row = graph.shape(buffer).to_vec();
    row[axis] = Dim::Fixed(1);
    let fills_row = unreshaped(graph, buffer).0 == parts.params[position]
        && graph.shape(buffer)[axis].fixed().is_none()
        && graph.shape(index) == row
        && is_trip(graph, parts.trip, index);
    fills_row.then_some(Write {
        position,
        scatter,
        axis,
        reshapes,
    })
}

impl<'g> Body<'g> {
    pub fn new(graph: &'g Graph, parts: LoopParts<'g>) -> Self {
        let mut varying: HashSet<_> = parts.body.params.iter().copied().collect();
        for node in &parts.body.nodes {
            if node.reads().any(|value| varying.contains(&value)) {
                varying.extend(&node.outputs);
            }
        }
        let positions = 0..parts.params.len();
        let keeps_shape = |write: &Write| {
            let mut sizes = write.reshapes.iter().flat_map(|it| &it.inputs[1..]);
            sizes.all(|size| !varying.contains(size))
        };
        let writes = positions.clone().filter_map(|at| write(graph, parts, at));
        let writes = Vec::from_iter(writes.filter(keeps_shape));
        let is_carry = |&at: &usize| writes.iter().all(|write| write.position != at);
        let carries = Vec::from_iter(positions.filter(is_carry));

        // Backwards from what a trip hands on, without the indices of its reads and writes.
        let mut plainly_read: HashSet<_> = parts.rows.iter().copied().collect();
        plainly_read.extend(carries.iter().map(|&at| parts.next[at]));
        plainly_read.extend(writes.iter().map(|write| write.scatter.inputs[2]));
        let reshapes = writes.iter().flat_map(|write| &write.reshapes);
        let mut needed_outside: HashSet<_> =
            reshapes.flat_map(|it| &it.inputs[1..]).copied().collect();
        let mut reads = HashMap::new();
        let mut before = Vec::new();
        let mut within = Vec::new();
        for node in parts.body.nodes.iter().rev().map(AsRef::as_ref) {
            let is_needed = |it| plainly_read.contains(it) || needed_outside.contains(it);
            if !node.outputs.iter().any(is_needed) {
                continue;
            } else if !varying.contains(&node.outputs[0]) {
                needed_outside.extend(node.reads());
                before.push(node);
                continue;
            }
            match read(graph, parts.trip, node).filter(|it| !varying.contains(&it.sequence)) {
                Some(read) => {
                    needed_outside.insert(read.sequence);
                    reads.insert(node.outputs[0], read);
                }
                None => plainly_read.extend(node.reads()),
            }
            within.push(node);
        }
        before.reverse();
        within.reverse();
        Self {
            reads,
            writes,
            carries,
            before,
            within,
            plainly_read,
        }
    }
}
