//! Joins one-way recurrent layers that feed each other into one node, so that a back end can overlap them.

use std::collections::HashMap;

use unspool_ir::{
    Block, Graph, Narrow, Node, Op, Pass, Recurrent, Result, Rewriter, ValueId, Var, rewrite,
};

use crate::remove_dead;

/// The axis of a layer's output that holds its directions.
const DIRECTIONS: usize = 2;

/// Makes a stack of each chain of layers that have the same options, lengths and hidden size, and
/// constant weights. The result is for running only, and no other pass may follow.
pub fn stack_layers(graph: Graph) -> Result<Graph> {
    let uses = graph.use_counts();
    let mut stacks = Stacks::default();
    graph
        .body
        .for_each_block(&mut |block| stacks.find(&graph, &uses, block));
    if stacks.below.is_empty() {
        return Ok(graph);
    }
    remove_dead(&rewrite(&graph, &mut stacks)?)
}

#[derive(Default)]
struct Stacks {
    /// By the output of each stack's top layer: those of the others, from the lowest on.
    below: HashMap<ValueId, Vec<ValueId>>,
}

/// A node's options, if it could be part of a stack.
fn stackable<'a>(graph: &Graph, node: &'a Node) -> Option<&'a Recurrent> {
    let Op::Recurrent(layer) = &node.op else {
        return None;
    };
    let given = layer.operands(&node.inputs);
    let is_plain = |weight| {
        let constant = graph.constant(weight);
        constant.is_some_and(|it| Narrow::of(&it.tensor).is_none())
    };
    let is_simple = layer.direction.count() == 1 && given.projection.is_none();
    (is_simple && given.weights().all(is_plain)).then_some(layer)
}

/// The node whose output becomes `x` by losing its axis of directions, if nothing else reads that.
fn source<'a>(graph: &'a Graph, uses: &[u32], x: ValueId) -> Option<&'a Node> {
    // Where each axis of `x` is in `value`.
    let mut axes = [0, 1, 2];
    let mut value = x;
    loop {
        let node = graph.definition(value)?;
        if uses[value.index()] != 1 {
            return None;
        }
        match &node.op {
            Op::Recurrent(_) => {
                return (value == node.outputs[0] && axes == [0, 1, 3]).then_some(node);
            }
            Op::Transpose(order) => axes = axes.map(|axis| order[axis]),
            &Op::Squeeze(gone) => axes = axes.map(|axis| axis + usize::from(axis >= gone)),
            Op::Reshape if only_drops_directions(graph, node) => {
                axes = axes.map(|axis| axis + usize::from(axis >= DIRECTIONS));
            }
            _ => return None,
        }
        value = node.inputs[0];
    }
}

fn only_drops_directions(graph: &Graph, reshape: &Node) -> bool {
    match (
        graph.shape(reshape.inputs[0]),
        graph.shape(reshape.outputs[0]),
    ) {
        ([first, second, directions, width], after) => {
            directions.is(1) && after.iter().eq([first, second, width])
        }
        _ => false,
    }
}

/// Whether two layers differ only in their weights, inputs and first states.
fn are_alike(graph: &Graph, lower: &Node, upper: &Node) -> bool {
    let Some((options, other)) = stackable(graph, lower).zip(stackable(graph, upper)) else {
        return false;
    };
    let signature = |node: &Node| {
        let given = options.operands(&node.inputs);
        (given.lengths, graph.shape(given.hidden_weights))
    };
    options == other && signature(lower) == signature(upper)
}

impl Stacks {
    fn find(&mut self, graph: &Graph, uses: &[u32], block: &Block) {
        // The layers of this block whose last states nothing has read so far, with those of their stacks.
        let mut open: Vec<(&Node, Vec<ValueId>)> = Vec::new();
        for node in &block.nodes {
            open.retain(|(_, states)| !node.reads().any(|value| states.contains(&value)));
            if stackable(graph, node).is_none() {
                continue;
            }
            let mut states = node.outputs[1..].to_vec();
            let lower = source(graph, uses, node.inputs[0]).filter(|it| are_alike(graph, it, node));
            let position = |lower: &Node| open.iter().position(|it| it.0.outputs == lower.outputs);
            if let Some(position) = lower.and_then(position) {
                let (lower, lower_states) = open.remove(position);
                let mut below = self.below.remove(&lower.outputs[0]).unwrap_or_default();
                below.push(lower.outputs[0]);
                self.below.insert(node.outputs[0], below);
                states.extend(lower_states);
            }
            open.push((node, states));
        }
    }
}

impl Pass for Stacks {
    fn node<'g>(
        &mut self,
        rewriter: &Rewriter<'g>,
        node: &'g Node,
        inputs: &[Var<'g>],
    ) -> Vec<Var<'g>> {
        let below = node.outputs.first().and_then(|y| self.below.get(y));
        let (Some(below), Op::Recurrent(options)) = (below, &node.op) else {
            return rewriter.copy(self, node, inputs);
        };
        let lower = below.iter().filter_map(|&y| rewriter.source.definition(y));
        let layers: Vec<_> = lower.chain([node]).collect();
        let mut stack = options.clone();
        let operands = stack.list_stack(layers.iter().map(|it| rewriter.get_all(&it.inputs)));
        let outputs = rewriter.draft.apply_many(Op::Recurrent(stack), &operands);
        if rewriter.draft.has_failed() {
            return outputs;
        }
        // The lower layers have been copied, but nothing has read their states yet, so they die.
        let states = outputs[1..].chunks(node.outputs.len() - 1);
        for (layer, states) in layers.iter().zip(states) {
            rewriter.set_all(&layer.outputs[1..], states);
        }
        [vec![outputs[0]], rewriter.get_all(&node.outputs[1..])].concat()
    }
}
