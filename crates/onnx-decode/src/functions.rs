//! Puts the body of each model-local function in the place of its calls.

use std::collections::{HashMap, HashSet};

use prost::Message;
use unspool_ir::limits::MAX_DEPTH;
use unspool_ir::{Result, bail, ensure};
use unspool_onnx_proto::{Attribute, FunctionProto, GraphProto, NodeProto};

use crate::nodes::{blocks, blocks_mut, describe, is_standard, label, operator_name};
use crate::ops;

/// Calls within calls.
const MAX_CALL_DEPTH: usize = 30;
/// The nodes that all the calls of a model become, the calls among them.
const MAX_NODES: u64 = 1_000_000;
/// The size of those nodes in a file, with their names and constants.
const MAX_BYTES: u64 = 1 << 30;

/// A function's domain, name and overload.
type Key<'a> = (&'a str, &'a str, &'a str);

fn key<'a>(domain: &'a str, name: &'a str, overload: &'a str) -> Key<'a> {
    let domain = if is_standard(domain) { "" } else { domain };
    (domain, name, overload)
}

/// What inlining makes.
#[derive(Clone, Copy, Default)]
struct Growth {
    nodes: u64,
    bytes: u64,
}

impl Growth {
    fn add(&mut self, more: Self) -> Result<()> {
        self.nodes += more.nodes;
        self.bytes += more.bytes;
        ensure!(
            self.nodes <= MAX_NODES && self.bytes <= MAX_BYTES,
            Limit,
            "the model's functions expand past the limit of {MAX_NODES} nodes or {MAX_BYTES} bytes"
        );
        Ok(())
    }
}

/// Replaces every call in `graph`, at any depth.
pub(crate) fn inline(graph: &mut GraphProto, functions: &[FunctionProto]) -> Result<()> {
    if functions.is_empty() {
        return Ok(());
    }
    let mut inliner = Inliner {
        functions,
        indices: (functions.iter().zip(0..))
            .map(|(it, index)| (key(&it.domain, &it.name, &it.overload), index))
            .collect(),
        estimates: vec![None; functions.len()],
        made: Growth::default(),
        calls: 0,
        marker: unused_marker(graph),
    };
    // Each function is looked at once here, so a few that double each other cost nothing to refuse.
    inliner.estimate(&graph.node, &mut Vec::new())?;
    inliner.graph(graph, Depth::default())
}

/// Text that no name in `graph` starts with.
fn unused_marker(graph: &GraphProto) -> String {
    fn longest(graph: &GraphProto) -> usize {
        let inputs = graph.input.iter().map(|info| &info.name);
        let initializers = graph.initializer.iter().map(|tensor| &tensor.name);
        let used = (graph.node.iter()).flat_map(|node| node.input.iter().chain(&node.output));
        let names = inputs.chain(initializers).chain(used);
        let marks = names.map(|name| name.bytes().take_while(|&byte| byte == b'%').count());
        let inner = graph.node.iter().flat_map(blocks).map(longest);
        marks.chain(inner).max().unwrap_or(0)
    }
    "%".repeat(longest(graph) + 1)
}

#[derive(Clone, Copy, Default)]
struct Depth {
    calls: usize,
    blocks: usize,
}

struct Inliner<'a> {
    functions: &'a [FunctionProto],
    indices: HashMap<Key<'a>, usize>,
    /// What one call of each function makes, without the attributes that it is given.
    estimates: Vec<Option<Growth>>,
    made: Growth,
    calls: usize,
    /// Starts the names that are made up.
    marker: String,
}

impl Inliner<'_> {
    /// An operator that is read as it is keeps its meaning, whatever the file says.
    fn callee(&self, node: &NodeProto) -> Option<usize> {
        let index = self
            .indices
            .get(&key(&node.domain, &node.op_type, &node.overload))?;
        ops::find(&operator_name(node)).is_none().then_some(*index)
    }

    /// What the calls among `nodes` make. `open` lists the functions that these are inside.
    fn estimate(&mut self, nodes: &[NodeProto], open: &mut Vec<usize>) -> Result<Growth> {
        let mut total = Growth::default();
        for node in nodes {
            for block in blocks(node) {
                total.add(self.estimate(&block.node, open)?)?;
            }
            let Some(index) = self.callee(node) else {
                continue;
            };
            let function = &self.functions[index];
            let name = function.name.escape_debug();
            ensure!(
                !open.contains(&index),
                Damaged,
                "the function '{name}' calls itself"
            );
            check_call_depth(open.len())?;
            if self.estimates[index].is_none() {
                open.push(index);
                let mut growth = self.estimate(&function.node, open)?;
                open.pop();
                growth.add(Growth {
                    nodes: function.node.len() as u64,
                    bytes: function.encoded_len() as u64,
                })?;
                self.estimates[index] = Some(growth);
            }
            total.add(self.estimates[index].unwrap_or_default())?;
        }
        Ok(total)
    }

    fn graph(&mut self, graph: &mut GraphProto, depth: Depth) -> Result<()> {
        ensure!(
            depth.blocks <= MAX_DEPTH,
            Limit,
            "branches and loops nest deeper than the limit of {MAX_DEPTH}"
        );
        for node in std::mem::take(&mut graph.node) {
            self.node(node, depth, &mut graph.node)?;
        }
        Ok(())
    }

    /// Adds `node` to `nodes`, or what it stands for.
    fn node(
        &mut self,
        mut node: NodeProto,
        depth: Depth,
        nodes: &mut Vec<NodeProto>,
    ) -> Result<()> {
        let Some(index) = self.callee(&node) else {
            let inside = Depth {
                blocks: depth.blocks + 1,
                ..depth
            };
            for block in blocks_mut(&mut node) {
                self.graph(block, inside)?;
            }
            nodes.push(node);
            return Ok(());
        };
        check_call_depth(depth.calls)?;
        self.calls += 1;
        let mut instance = Instance {
            call: &node,
            function: &self.functions[index],
            prefix: format!("{}{}/", self.marker, self.calls),
            made: &mut self.made,
        };
        let body = instance
            .body()
            .map_err(|error| error.within(describe(&node)))?;
        let inside = Depth {
            calls: depth.calls + 1,
            ..depth
        };
        body.into_iter()
            .try_for_each(|node| self.node(node, inside, nodes))
    }
}

fn check_call_depth(depth: usize) -> Result<()> {
    ensure!(
        depth < MAX_CALL_DEPTH,
        Limit,
        "functions call each other deeper than the limit of {MAX_CALL_DEPTH}"
    );
    Ok(())
}

/// One call of a function. Every name in the body gets the call's prefix, so none meets the caller's.
struct Instance<'a> {
    call: &'a NodeProto,
    function: &'a FunctionProto,
    prefix: String,
    made: &'a mut Growth,
}

impl<'a> Instance<'a> {
    fn body(&mut self) -> Result<Vec<NodeProto>> {
        let Self { call, function, .. } = *self;
        if call.input.len() > function.input.len() || call.output.len() > function.output.len() {
            bail!(
                Damaged,
                "expected at most {} inputs and {} outputs, found {} and {}",
                function.input.len(),
                function.output.len(),
                call.input.len(),
                call.output.len()
            );
        }
        let given = call
            .input
            .iter()
            .map(String::as_str)
            .chain(std::iter::repeat(""));
        let mut nodes = Vec::new();
        let mut absent = HashSet::new();
        for (parameter, argument) in function.input.iter().zip(given) {
            if argument.is_empty() {
                absent.insert(parameter.as_str());
            } else {
                nodes.push(self.identity(argument.into(), self.own(parameter))?);
            }
        }
        for node in &function.node {
            let mut node = node.clone();
            self.adopt(&mut node, &absent)?;
            nodes.push(node);
        }
        for (result, wanted) in function.output.iter().zip(&call.output) {
            if !wanted.is_empty() {
                nodes.push(self.identity(self.own(result), wanted.clone())?);
            }
        }
        Ok(nodes)
    }

    fn own(&self, name: &str) -> String {
        if name.is_empty() {
            String::new()
        } else {
            format!("{}{name}", self.prefix)
        }
    }

    fn count(&mut self, nodes: u64, bytes: usize) -> Result<()> {
        self.made.add(Growth {
            nodes,
            bytes: bytes as u64,
        })
    }

    fn identity(&mut self, from: String, to: String) -> Result<NodeProto> {
        self.count(1, from.len() + to.len() + label(self.call).len())?;
        Ok(NodeProto {
            input: vec![from],
            output: vec![to],
            name: label(self.call).into(),
            op_type: "Identity".into(),
            ..NodeProto::default()
        })
    }

    /// Renames a copy of one of the body's nodes, and gives it the call's attributes.
    fn adopt(&mut self, node: &mut NodeProto, absent: &HashSet<&str>) -> Result<()> {
        let names = node.input.len() + node.output.len();
        self.count(
            1,
            node.encoded_len() + label(self.call).len() + names * self.prefix.len(),
        )?;
        node.name = format!("{}/{}", label(self.call), label(node));
        for name in &mut node.input {
            *name = if absent.contains(name.as_str()) {
                String::new()
            } else {
                self.own(name)
            };
        }
        for name in &mut node.output {
            *name = self.own(name);
        }
        for mut attribute in std::mem::take(&mut node.attribute) {
            if attribute.ref_attr_name.is_empty() {
                if let Some(block) = &mut attribute.graph {
                    self.adopt_block(block, absent)?;
                }
                node.attribute.push(attribute);
            } else if let Some(value) = self.setting(&attribute.ref_attr_name) {
                self.count(0, value.encoded_len())?;
                node.attribute.push(Attribute {
                    name: attribute.name,
                    ..value.clone()
                });
            }
        }
        Ok(())
    }

    fn adopt_block(&mut self, block: &mut GraphProto, absent: &HashSet<&str>) -> Result<()> {
        for info in block.input.iter_mut().chain(&mut block.output) {
            info.name = self.own(&info.name);
        }
        for tensor in &mut block.initializer {
            tensor.name = self.own(&tensor.name);
        }
        block
            .node
            .iter_mut()
            .try_for_each(|node| self.adopt(node, absent))
    }

    fn setting(&self, name: &str) -> Option<&'a Attribute> {
        let mut settings = self.call.attribute.iter().chain(&self.function.defaults);
        settings.find(|attribute| attribute.name == name)
    }
}
