//! Decides which values the host computes. They are placed by their use: the host needs what decides a shape, a
//! length, a branch or a trip count, and computes it if it follows from shapes, constants and inputs alone.

use std::collections::HashMap;

use unspool_ir::{Block, Graph, Lanes, Node, Op, ValueId};

pub(crate) struct Placement<'a> {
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
    let is_layer = matches!(
        op,
        Op::MatMul { .. } | Op::Conv { .. } | Op::Pool { .. } | Op::Recurrent(_)
    );
    is_layer
        || matches!(
            op,
            Op::Lanes(_, Lanes::Softmax { .. } | Lanes::Normalize { .. })
        )
}

/// The operands whose content the host must have before it can record a node.
fn host_operands(node: &Node) -> Vec<ValueId> {
    match &node.op {
        Op::Reshape | Op::Expand | Op::Slice(_) | Op::Lanes(_, Lanes::TopK { .. }) => {
            node.inputs[1..].to_vec()
        }
        Op::Iota | Op::If => node.inputs.clone(),
        Op::Loop => node.inputs[..2].to_vec(),
        Op::MatMul { .. } => node.inputs[2..].to_vec(),
        Op::Recurrent(layer) => layer.operands(&node.inputs).lengths.into_iter().collect(),
        _ => vec![],
    }
}

/// Each pair is a value and one that its content comes from.
fn flows(node: &Node) -> Vec<(ValueId, ValueId)> {
    let pairs = |to: &[ValueId], from: &[ValueId]| {
        to.iter()
            .copied()
            .zip(from.iter().copied())
            .collect::<Vec<_>>()
    };
    match &node.blocks[..] {
        [yes, no] => [
            pairs(&node.outputs, &yes.results),
            pairs(&node.outputs, &no.results),
        ]
        .concat(),
        [
            Block {
                params, results, ..
            },
        ] => {
            let (carried, next) = (&params[1..], &results[1..]);
            [
                pairs(carried, &node.inputs[2..]),
                pairs(carried, next),
                pairs(&node.outputs, carried),
                pairs(&node.outputs, next),
            ]
            .concat()
        }
        _ if matches!(node.op, Op::Size(_) | Op::Rank) => vec![],
        _ => node
            .outputs
            .iter()
            .flat_map(|&output| node.inputs.iter().map(move |&input| (output, input)))
            .collect(),
    }
}

/// Marks `seeds`, and all that `edges` lead to from them.
fn spread(
    count: usize,
    mut seeds: Vec<ValueId>,
    edges: impl Iterator<Item = (ValueId, ValueId)>,
) -> Vec<bool> {
    let (mut marked, mut next) = (vec![false; count], HashMap::<_, Vec<_>>::new());
    edges.for_each(|(from, to)| next.entry(from).or_default().push(to));
    while let Some(value) = seeds.pop() {
        marked[value.index()] = true;
        seeds.extend(next.remove(&value).unwrap_or_default());
    }
    marked
}

impl<'a> Placement<'a> {
    pub fn new(graph: &'a Graph) -> Self {
        let (nodes, count) = (graph.body.all_nodes(), graph.value_count());
        let flows: Vec<_> = nodes.iter().flat_map(|node| flows(node)).collect();
        let is_scalar = |value: ValueId| graph.ty(value).ranks() == 1;
        let is_float = |value: ValueId| {
            graph
                .ty(value)
                .dtype()
                .is_some_and(|dtype| dtype.is_float())
        };

        let layers = nodes
            .iter()
            .filter(|node| is_device_work(&node.op))
            .flat_map(|node| &node.outputs);
        let state = nodes
            .iter()
            .flat_map(|node| &node.blocks)
            .flat_map(|block| &block.params);
        let seeds = layers
            .chain(state.filter(|&&param| is_float(param) && !is_scalar(param)))
            .copied()
            .collect();
        let from_device = spread(count, seeds, flows.iter().map(|&(to, from)| (from, to)));

        // These are better on the host, but not worth a readback.
        let welcome = nodes.iter().filter_map(|node| match node.op {
            Op::Check(_) => Some(node.inputs[1]),
            Op::Gather(_) => Some(node.inputs[1]).filter(|&index| is_scalar(index)),
            Op::Loop => Some(node.blocks[0].results[0]),
            _ => None,
        });
        let required = nodes.iter().flat_map(|node| host_operands(node));
        let seeds = required
            .chain(welcome.filter(|value| !from_device[value.index()]))
            .collect();
        // One scalar is read back, and the sizes that follow from it are computed on the host.
        let is_size_arithmetic = |value: ValueId| {
            let node = graph
                .definition(value)
                .filter(|node| node.op.is_elementwise());
            node.is_some_and(|node| {
                is_scalar(value) && !node.inputs.iter().any(|&input| is_float(input))
            })
        };
        let computable = |value: ValueId| !from_device[value.index()] || is_size_arithmetic(value);
        let needed = spread(
            count,
            seeds,
            flows.iter().copied().filter(|&(to, _)| computable(to)),
        );

        let mut on_host: Vec<_> = needed
            .iter()
            .zip(&from_device)
            .map(|(needed, from_device)| needed & !from_device)
            .collect();
        graph
            .constants()
            .for_each(|(value, _)| on_host[value.index()] |= is_scalar(value));
        nodes
            .iter()
            .filter(|node| node.op == Op::Loop)
            .for_each(|node| on_host[node.blocks[0].params[0].index()] = true);
        for node in nodes.iter().filter(|node| node.blocks.is_empty()) {
            let output = node.outputs[0];
            let from_host_scalars = is_scalar(output)
                && node
                    .inputs
                    .iter()
                    .all(|&input| is_scalar(input) && on_host[input.index()]);
            let is_host = matches!(node.op, Op::Size(_) | Op::Rank)
                || from_host_scalars
                || node
                    .outputs
                    .iter()
                    .any(|&output| needed[output.index()] && computable(output));
            node.outputs
                .iter()
                .for_each(|output| on_host[output.index()] = is_host);
        }
        Self {
            graph,
            from_device,
            needed,
            on_host,
        }
    }

    /// Whether the host has a value. It then computes the node that defines it.
    pub fn is_on_host(&self, value: ValueId) -> bool {
        self.on_host[value.index()]
    }

    pub fn is_needed_on_host(&self, value: ValueId) -> bool {
        self.needed[value.index()]
    }

    /// Whether recording a block asks the device for something that the block itself computes.
    pub fn reads_back(&self, block: &Block) -> bool {
        let is_read =
            |value: &ValueId| self.needed[value.index()] && self.from_device[value.index()];
        let waits = |node: &Node| {
            node.op == Op::Loop && self.from_device[node.blocks[0].results[0].index()]
        };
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

    pub fn is_host_scalar(&self, value: ValueId) -> bool {
        self.is_on_host(value) && self.graph.ty(value).ranks() == 1
    }
}
