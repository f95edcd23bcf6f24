//! Puts nodes after those that they read. ONNX asks for that order, but its own tools do not all keep it.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, HashSet};

use unspool_ir::{Result, bail};
use unspool_onnx_proto::{GraphProto, NodeProto};

use crate::nodes::{blocks, blocks_mut, describe};

/// Sorts a graph and all within it. Nodes that are in order stay as they are.
pub(crate) fn sort(graph: &mut GraphProto) -> Result<()> {
    sort_within(graph, &mut Vec::new())
}

/// The names that a graph has before its first node.
fn given(graph: &GraphProto) -> impl Iterator<Item = &str> {
    let inputs = graph.input.iter().map(|info| info.name.as_str());
    inputs.chain(graph.initializer.iter().map(|tensor| tensor.name.as_str()))
}

fn outputs(node: &NodeProto) -> impl Iterator<Item = &str> {
    node.output
        .iter()
        .map(String::as_str)
        .filter(|name| !name.is_empty())
}

/// The names from outside that a node reads, in its blocks too.
fn reads(node: &NodeProto) -> Vec<&str> {
    let mut names: Vec<_> = node.input.iter().map(String::as_str).collect();
    for block in blocks(node) {
        let own: HashSet<_> = given(block)
            .chain(block.node.iter().flat_map(outputs))
            .collect();
        let results = block.output.iter().map(|info| info.name.as_str());
        let read = block.node.iter().flat_map(reads).chain(results);
        names.extend(read.filter(|name| !own.contains(name)));
    }
    names
}

/// `outer` has the names that each enclosing graph has defined so far.
fn sort_within(graph: &mut GraphProto, outer: &mut Vec<HashSet<String>>) -> Result<()> {
    let order = order(graph, outer)?;
    if !order.is_sorted() {
        let mut nodes = std::mem::take(&mut graph.node);
        graph.node = order
            .iter()
            .map(|&at| std::mem::take(&mut nodes[at]))
            .collect();
    }
    if graph.node.iter().flat_map(blocks).next().is_none() {
        return Ok(());
    }
    let level = outer.len();
    outer.push(given(graph).map(String::from).collect());
    for node in &mut graph.node {
        for block in blocks_mut(node) {
            sort_within(block, outer)?;
        }
        outer[level].extend(outputs(node).map(String::from));
    }
    outer.pop();
    Ok(())
}

/// For each node, the nodes whose results it reads. A name that nothing defines is for the importer to report.
fn sources(graph: &GraphProto, outer: &[HashSet<String>]) -> Vec<Vec<usize>> {
    let given: HashSet<_> = given(graph).collect();
    let is_outside = |name: &str| given.contains(name) || outer.iter().any(|it| it.contains(name));
    // The latest node so far that defines each name, or else the first that will.
    let mut definers = HashMap::new();
    for (at, node) in graph.node.iter().enumerate().rev() {
        definers.extend(outputs(node).map(|name| (name, at)));
    }
    let mut sources = Vec::new();
    for (at, node) in graph.node.iter().enumerate() {
        let source = |name| {
            let definer: usize = *definers.get(name)?;
            (definer < at || !is_outside(name)).then_some(definer)
        };
        sources.push(reads(node).into_iter().filter_map(source).collect());
        definers.extend(outputs(node).map(|name| (name, at)));
    }
    sources
}

/// The positions of the nodes, each as early as its sources allow.
fn order(graph: &GraphProto, outer: &[HashSet<String>]) -> Result<Vec<usize>> {
    let sources = sources(graph, outer);
    let mut readers = vec![Vec::new(); sources.len()];
    for (reader, own) in sources.iter().enumerate() {
        own.iter().for_each(|&source| readers[source].push(reader));
    }
    let mut awaited: Vec<_> = sources.iter().map(Vec::len).collect();
    let mut ready: BinaryHeap<_> = (0..sources.len())
        .filter(|&at| awaited[at] == 0)
        .map(Reverse)
        .collect();
    let mut order = Vec::new();
    while let Some(Reverse(at)) = ready.pop() {
        order.push(at);
        for &reader in &readers[at] {
            awaited[reader] -= 1;
            if awaited[reader] == 0 {
                ready.push(Reverse(reader));
            }
        }
    }
    let Some(mut stuck) = awaited.iter().position(|&count| count > 0) else {
        return Ok(order);
    };
    // That node may only follow the cycle. Going back from it ends up going round.
    let mut seen = HashSet::new();
    while seen.insert(stuck) {
        let waiting = sources[stuck].iter().find(|&&source| awaited[source] > 0);
        stuck = waiting.copied().unwrap_or(stuck);
    }
    bail!(
        Damaged,
        "{} is in a cycle: it reads what follows from its own result",
        describe(&graph.node[stuck])
    )
}
