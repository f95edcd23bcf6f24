//! The room that a graph leaves for the branches and loops that a pass adds.

use unspool_ir::limits::MAX_DEPTH;
use unspool_ir::{Block, Graph};

/// How many more blocks can go around the deepest one.
pub(crate) fn spare_depth(graph: &Graph) -> usize {
    MAX_DEPTH.saturating_sub(depth(&graph.body))
}

fn depth(block: &Block) -> usize {
    let inner = block.nodes.iter().flat_map(|node| &node.blocks);
    inner.map(|inner| 1 + depth(inner)).max().unwrap_or(0)
}
