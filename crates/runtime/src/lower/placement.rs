//! Decides which values the host computes.
//!
//! They are placed by their use. The host needs what decides a shape, a length, a branch or a trip
//! count, and computes it if it follows from shapes, constants and inputs alone. Otherwise it is
//! read from the device.

use std::collections::HashMap;
use std::ops::Range;

use unspool_ir::{Binary, Block, Graph, Lanes, Node, Op, ValueId};

pub(super) struct Placement<'a> {
    graph: &'a Graph,
    /// Whether each value depends on the device's work.
    from_device: Vec<bool>,
    /// Whether the host needs each value.
    needed: Vec<bool>,
    /// Whether the host has each value without asking the device.
    on_host: Vec<bool>,
}

/// The work that users put on a GPU. The host never repeats it, whatever its result decides.
fn is_device_work(op: &Op) -> bool {
    matches!(
        op,
        Op::MatMul { .. }
            | Op::Conv { .. }
            | Op::Pool { .. }
            | Op::Recurrent(_)
            | Op::Scan(_)
            | Op::Lanes(_, Lanes::Softmax { .. } | Lanes::Normalize { .. })
    )
}

/// The positions of the operands whose content the host must have before it can issue a node.
pub(super) fn host_positions(node: &Node) -> Range<usize> {
    let count = node.inputs.len();
    match &node.op {
        Op::Reshape | Op::Expand | Op::Slice(_) | Op::Lanes(_, Lanes::TopK { .. }) => 1..count,
        Op::Iota | Op::If => 0..count,
        Op::Loop => 0..2,
        Op::Scan(_) => 0..1,
        Op::Recurrent(layer) => {
            let positions: Vec<_> = (0..count).collect();
            layer
                .operands(&positions)
                .lengths
                .map_or(0..0, |lengths| lengths..lengths + 1)
        }
        _ => 0..0,
    }
}

/// The operands at those positions.
pub(super) fn host_operands(node: &Node) -> Vec<ValueId> {
    node.inputs[host_positions(node)].to_vec()
}

/// The content of one value goes into another.
#[derive(Clone, Copy)]
struct Flow {
    from: ValueId,
    to: ValueId,
}

fn flows(node: &Node) -> Vec<Flow> {
    let pairs = |from: &[ValueId], to: &[ValueId]| -> Vec<Flow> {
        from.iter()
            .zip(to)
            .map(|(&from, &to)| Flow { from, to })
            .collect()
    };
    match node.op {
        Op::If => [true, false]
            .map(|taken| pairs(&node.side(taken).results, &node.outputs))
            .concat(),
        Op::Loop => {
            let parts = node.loop_parts();
            [
                pairs(parts.initial, parts.params),
                pairs(parts.next, parts.params),
                pairs(parts.params, parts.finals),
                pairs(parts.next, parts.finals),
                pairs(parts.rows, parts.stacks),
            ]
            .concat()
        }
        Op::Size(_) | Op::Rank => vec![],
        _ => {
            let into = |&to: &ValueId| node.inputs.iter().map(move |&from| Flow { from, to });
            node.outputs.iter().flat_map(into).collect()
        }
    }
}

/// Marks `seeds`, and all that `edges` lead to from them.
fn spread(
    count: usize,
    mut seeds: Vec<ValueId>,
    edges: impl Iterator<Item = (ValueId, ValueId)>,
) -> Vec<bool> {
    let mut successors = HashMap::<_, Vec<_>>::new();
    for (from, to) in edges {
        successors.entry(from).or_default().push(to);
    }
    let mut marked = vec![false; count];
    while let Some(value) = seeds.pop() {
        marked[value.index()] = true;
        seeds.extend(successors.remove(&value).unwrap_or_default());
    }
    marked
}

impl<'a> Placement<'a> {
    /// With `shares_memory` a read costs nothing, so the device's faster kernels take every tensor.
    pub fn new(graph: &'a Graph, shares_memory: bool) -> Self {
        let nodes = graph.body.all_nodes();
        let flows: Vec<_> = nodes.iter().flat_map(|node| flows(node)).collect();
        let mut placement = Self {
            graph,
            from_device: vec![],
            needed: vec![],
            on_host: vec![],
        };
        placement.from_device = placement.find_device_values(&nodes, &flows, shares_memory);
        placement.needed = placement.find_needed_values(&nodes, &flows);
        placement.on_host = placement.find_host_values(&nodes);
        placement
    }

    fn is_scalar(&self, value: ValueId) -> bool {
        self.graph
            .ty(value)
            .tensor()
            .is_some_and(|ty| ty.rank() == 0)
    }

    fn is_float(&self, value: ValueId) -> bool {
        self.graph
            .ty(value)
            .dtype()
            .is_some_and(|dtype| dtype.is_float())
    }

    fn find_device_values(
        &self,
        nodes: &[&Node],
        flows: &[Flow],
        shares_memory: bool,
    ) -> Vec<bool> {
        let results = nodes.iter().flat_map(|node| {
            let is_work = is_device_work(&node.op);
            let outputs = node.outputs.iter();
            outputs.filter(move |&&value| is_work || shares_memory && !self.is_scalar(value))
        });
        // A loop's floating state is a model's state, wherever it started.
        let state = nodes
            .iter()
            .flat_map(|node| &node.blocks)
            .flat_map(|block| &block.params);
        let state = state.filter(|&&param| self.is_float(param) && !self.is_scalar(param));
        let seeds = results.chain(state).copied().collect();
        spread(
            self.graph.value_count(),
            seeds,
            flows.iter().map(|flow| (flow.from, flow.to)),
        )
    }

    /// Whether the host computes a value that it needs, rather than reading it. After one scalar has
    /// been read, the sizes that follow from it are computed.
    fn is_computable(&self, value: ValueId) -> bool {
        let is_size_arithmetic = |node: &Node| {
            let has_floats = node.inputs.iter().any(|&input| self.is_float(input));
            node.op.is_elementwise() && self.is_scalar(value) && !has_floats
        };
        !self.from_device[value.index()]
            || self.graph.definition(value).is_some_and(is_size_arithmetic)
    }

    /// Whether a `Less` says which examples make a trip. On the device it would be one more kernel
    /// on every trip, since it fuses with nothing of another shape.
    fn is_trip_mask(&self, less: &Node) -> bool {
        let [trip, counts] = [less.inputs[0], less.inputs[1]];
        self.is_scalar(trip)
            && !self.is_float(trip)
            && self.graph.constant(trip).is_none()
            && self.graph.shape(counts).len() == 1
    }

    fn find_needed_values(&self, nodes: &[&Node], flows: &[Flow]) -> Vec<bool> {
        let required = nodes.iter().flat_map(|node| host_operands(node));
        // These are better on the host, but not worth a read.
        let welcome = nodes.iter().filter_map(|node| match node.op {
            Op::Check(_) => Some(node.inputs[1]),
            Op::Gather(_) => Some(node.inputs[1]).filter(|&index| self.is_scalar(index)),
            Op::Loop => Some(node.loop_parts().go_on),
            Op::Binary(Binary::Less) if self.is_trip_mask(node) => Some(node.outputs[0]),
            _ => None,
        });
        let welcome = welcome.filter(|value| !self.from_device[value.index()]);
        let edges = flows.iter().filter(|flow| self.is_computable(flow.to));
        let edges = edges.map(|flow| (flow.to, flow.from));
        spread(
            self.graph.value_count(),
            required.chain(welcome).collect(),
            edges,
        )
    }

    fn find_host_values(&self, nodes: &[&Node]) -> Vec<bool> {
        let pairs = self.needed.iter().zip(&self.from_device);
        let mut on_host: Vec<_> = pairs
            .map(|(&needed, &from_device)| needed && !from_device)
            .collect();
        for (value, _) in self.graph.constants() {
            on_host[value.index()] |= self.is_scalar(value);
        }
        for node in nodes.iter().filter(|node| node.op == Op::Loop) {
            on_host[node.loop_parts().trip.index()] = true;
        }
        for node in nodes.iter().filter(|node| node.blocks.is_empty()) {
            let is_host_scalar = |&input: &ValueId| self.is_scalar(input) && on_host[input.index()];
            let is_wanted =
                |&output: &ValueId| self.needed[output.index()] && self.is_computable(output);
            let is_host = matches!(node.op, Op::Size(_) | Op::Rank)
                || self.is_scalar(node.outputs[0]) && node.inputs.iter().all(is_host_scalar)
                || node.outputs.iter().any(is_wanted);
            for output in &node.outputs {
                on_host[output.index()] = is_host;
            }
        }
        on_host
    }

    /// Whether the host has a value. It then computes the node that defines it.
    pub fn is_on_host(&self, value: ValueId) -> bool {
        self.on_host[value.index()]
    }

    pub fn is_host_scalar(&self, value: ValueId) -> bool {
        self.is_on_host(value) && self.is_scalar(value)
    }

    /// Whether issuing a block asks the device for something that the block itself computes.
    pub fn reads_back(&self, block: &Block) -> bool {
        let is_read =
            |value: &ValueId| self.needed[value.index()] && self.from_device[value.index()];
        let waits =
            |node: &Node| node.op == Op::Loop && self.from_device[node.loop_parts().go_on.index()];
        let mut found = false;
        block.for_each_block(&mut |block| {
            found |= block.params.iter().any(is_read)
                || block
                    .nodes
                    .iter()
                    .any(|node| waits(node) || node.outputs.iter().any(is_read));
        });
        found
    }
}
