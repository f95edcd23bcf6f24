//! Checks every invariant that passes and runtimes rely on:
//!
//! 1. The graph has one parameter for each input and one result for each output.
//! 2. Each value is defined once.
//! 3. Each operand and result is a constant, or is defined earlier in its block or one around it.
//! 4. A node's captures are the outer values that its blocks read.
//! 5. An `If` has one operand and two blocks without parameters, each with a result for each output.
//! 6. A `Loop` has one block, with a counter and a parameter for each carried operand, and with a condition and a
//!    result for each output.
//! 7. Any other node has no blocks, and its outputs have the types that the type rule gives.

use std::collections::BTreeSet;

use crate::infer::infer;
use crate::{Block, Graph, Node, Op, Result, Type, ValueId, ensure};

/// Checks a graph against the invariants in this module's header.
pub fn verify(graph: &Graph) -> Result<()> {
    let counts = (graph.body.params.len(), graph.body.results.len());
    ensure!(
        counts == (graph.inputs.len(), graph.outputs.len()),
        Invalid,
        "the graph's signature does not fit its body"
    );
    Verifier {
        graph,
        scopes: vec![Scope::Unseen; graph.value_count()],
    }
    .block(&graph.body)
}

#[derive(Clone, Copy, PartialEq)]
enum Scope {
    Unseen,
    Visible,
    Ended,
}

struct Verifier<'a> {
    graph: &'a Graph,
    scopes: Vec<Scope>,
}

impl Verifier<'_> {
    fn block(&mut self, block: &Block) -> Result<()> {
        self.define(&block.params)?;
        for node in &block.nodes {
            self.node(node).map_err(|error| error.within(node))?;
        }
        self.read(&block.results)?;
        for value in block
            .params
            .iter()
            .chain(block.nodes.iter().flat_map(|node| &node.outputs))
        {
            self.scopes[value.index()] = Scope::Ended;
        }
        Ok(())
    }

    fn define(&mut self, values: &[ValueId]) -> Result<()> {
        for value in values {
            let before = std::mem::replace(&mut self.scopes[value.index()], Scope::Visible);
            ensure!(
                before == Scope::Unseen,
                Invalid,
                "a {} is defined twice",
                self.graph.ty(*value)
            );
        }
        Ok(())
    }

    fn read(&self, values: &[ValueId]) -> Result<()> {
        for &value in values {
            let visible = self.scopes[value.index()] == Scope::Visible
                || self.graph.constant(value).is_some();
            ensure!(
                visible,
                Invalid,
                "a {} is read where it is not defined",
                self.graph.ty(value)
            );
        }
        Ok(())
    }

    fn node(&mut self, node: &Node) -> Result<()> {
        self.read(&node.inputs)?;
        node.blocks.iter().try_for_each(|block| self.block(block))?;
        let captures: BTreeSet<_> = node.blocks.iter().flat_map(Block::captures).collect();
        ensure!(
            captures.iter().eq(&node.captures),
            Invalid,
            "its captures are not what its blocks read"
        );
        let blocks: Vec<_> = node
            .blocks
            .iter()
            .map(|block| (block.params.len(), block.results.len()))
            .collect();
        let (inputs, outputs) = (node.inputs.len(), node.outputs.len());
        let fits = match node.op {
            Op::If => inputs == 1 && blocks == [(0, outputs); 2],
            Op::Loop => {
                (2..=outputs + 2).contains(&inputs) && blocks == [(inputs - 1, outputs + 1)]
            }
            _ => blocks.is_empty(),
        };
        ensure!(
            fits,
            Invalid,
            "its blocks do not fit its operands and outputs"
        );
        if blocks.is_empty() {
            let operands: Vec<_> = node
                .inputs
                .iter()
                .map(|&value| self.graph.ty(value))
                .collect();
            let outline = |ty: &Type| ty.forgetting(|dim, _| dim.fixed().is_none());
            let expected = infer(&node.op, &operands)?;
            let same = expected.iter().map(outline).eq(node
                .outputs
                .iter()
                .map(|&value| outline(self.graph.ty(value))));
            ensure!(
                same,
                Invalid,
                "its outputs do not have the types that its operands imply"
            );
        }
        self.define(&node.outputs)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::build::BuilderInternals;
    use crate::{Builder, DType, Draft, Labels, Origin};

    /// A negation, a branch and a loop.
    fn program() -> Graph {
        let draft = Draft::new(Labels::Trusted);
        let g = Builder::for_draft(&draft);
        let x = -g.input("x", DType::F32, [2]);
        let x = g.if_else(g.constant(true), || x.exp(), || x);
        g.output("y", g.for_loop(2, x, |x, _| (x.exp(), ())).0);
        draft.finish().unwrap()
    }

    fn edit(graph: &mut Graph, index: usize, change: impl FnOnce(&mut Node)) {
        graph
            .values
            .iter_mut()
            .for_each(|info| _ = info.definition.take_if(|node| !node.inputs.is_empty()));
        change(Arc::get_mut(&mut graph.body.nodes[index]).unwrap());
    }

    #[test]
    fn each_rule_rejects_a_program_that_breaks_it() {
        type Damage = fn(&mut Graph);
        let cases: [(Damage, &str); 7] = [
            (|g| g.outputs.clear(), "signature"),
            (
                |g| g.body.nodes.insert(0, g.body.nodes[0].clone()),
                "defined twice",
            ),
            (|g| g.body.nodes.swap(0, 1), "not defined"),
            (|g| edit(g, 1, |node| node.captures.clear()), "captures"),
            (
                |g| edit(g, 1, |node| node.inputs.clear()),
                "blocks do not fit",
            ),
            (
                |g| edit(g, 2, |node| node.inputs.truncate(2)),
                "blocks do not fit",
            ),
            (
                |g| {
                    edit(g, 0, |node| {
                        (node.op, node.origin) = (Op::Unsqueeze(0), Origin::Internal)
                    })
                },
                "types",
            ),
        ];
        verify(&program()).unwrap();
        for (damage, complaint) in cases {
            let mut graph = program();
            damage(&mut graph);
            let message = verify(&graph).unwrap_err().to_string();
            assert!(message.contains(complaint), "{message}");
        }
    }
}
