//! When the walker can drop each value.

use std::collections::HashMap;

use unspool_ir::{Block, Node, ValueId};

/// When a block's values can be dropped.
pub(crate) struct Schedule {
    /// For each node, the values that no later node or result needs.
    pub releases: Vec<Vec<ValueId>>,
    /// For each node, the schedules of its blocks.
    pub inner: Vec<Vec<Schedule>>,
    /// The results that the block itself defines.
    pub own_results: Vec<ValueId>,
}

impl Schedule {
    pub fn new(block: &Block) -> Self {
        let inner = |node: &Node| node.blocks.iter().map(Self::new).collect();
        let captures = block.captures();
        let results = block.results.iter().copied();
        Self {
            releases: releases(block),
            inner: block.nodes.iter().map(|node| inner(node)).collect(),
            own_results: results.filter(|it| !captures.contains(it)).collect(),
        }
    }
}

fn releases(block: &Block) -> Vec<Vec<ValueId>> {
    if block.nodes.is_empty() {
        return vec![];
    }
    // Only the block's own values are in here, so it releases no others.
    let mut last_use: HashMap<_, _> = block.params.iter().map(|&param| (param, 0)).collect();
    for (index, node) in block.nodes.iter().enumerate() {
        for value in node.reads() {
            last_use.entry(value).and_modify(|last| *last = index);
        }
        last_use.extend(node.outputs.iter().map(|&value| (value, index)));
    }
    for result in &block.results {
        last_use.remove(result);
    }
    let mut releases = vec![Vec::new(); block.nodes.len()];
    for (value, last) in last_use {
        releases[last].push(value);
    }
    releases
}
