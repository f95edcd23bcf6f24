//! The graph as stable text, for snapshots and people.

use std::collections::HashMap;
use std::fmt::{self, Write};

use crate::{Block, Dim, Graph, Lanes, Op, TupleOp, ValueId, with_stored};

/// Names a graph's values as its text does, so that other listings of it can too.
pub struct Listing<'a> {
    graph: &'a Graph,
    names: HashMap<ValueId, String>,
    numbered: usize,
}

impl<'a> Listing<'a> {
    /// Only the inputs and the constants have names yet.
    pub fn new(graph: &'a Graph) -> Self {
        let inputs = graph.body.params.iter().zip(&graph.inputs);
        let names = inputs
            .map(|(&value, input)| (value, format!("%{}", input.name.escape_debug())))
            .collect();
        Self {
            graph,
            names,
            numbered: 0,
        }
    }

    /// An operator's name and attributes.
    pub fn operator(op: &Op) -> String {
        operator(op)
    }

    fn value(&self, value: ValueId) -> String {
        let Some(constant) = self.graph.constant(value) else {
            return self.names.get(&value).cloned().unwrap_or_default();
        };
        let tensor = &constant.tensor;
        match &constant.name {
            Some(name) => format!("@{}", name.escape_debug()),
            None if tensor.shape().is_empty() => {
                with_stored!(tensor.dtype(), T => format!("{:?}", tensor.to_vec::<T>()[0]))
            }
            None if tensor.len() <= 4 => format!("{tensor:?}"),
            None => self.graph.ty(value).to_string(),
        }
    }

    /// The names of values that have been defined.
    pub fn list(&self, values: &[ValueId]) -> String {
        values
            .iter()
            .map(|&value| self.value(value))
            .collect::<Vec<_>>()
            .join(", ")
    }

    fn dim(&self, dim: &Dim, owner: ValueId) -> String {
        dim.render(&|value, axis| {
            let input = self
                .graph
                .body
                .params
                .iter()
                .position(|&param| param == value);
            let label = input
                .zip(axis)
                .and_then(|(input, axis)| self.graph.inputs[input].axes.get(axis)?.label());
            match (label, axis) {
                (Some(label), _) => label.escape_debug().to_string(),
                _ if value == owner => "?".into(),
                (None, Some(axis)) if self.graph.ty(value).ranks() != 1 => {
                    format!("{}.{axis}", self.value(value))
                }
                (None, _) => self.value(value),
            }
        })
    }

    /// Numbers the values that have no name yet, and lists them with their types.
    pub fn define(&mut self, values: &[ValueId]) -> String {
        let mut typed = Vec::new();
        for &value in values {
            if !self.names.contains_key(&value) {
                self.names.insert(value, format!("%{}", self.numbered));
                self.numbered += 1;
            }
            typed.push(format!(
                "{}: {}",
                self.value(value),
                self.graph.ty(value).render(&|dim| self.dim(dim, value))
            ));
        }
        typed.join(", ")
    }

    fn block(&mut self, out: &mut impl Write, block: &Block, depth: usize) -> fmt::Result {
        let indent = "  ".repeat(depth);
        for node in &block.nodes {
            let outputs = self.define(&node.outputs);
            writeln!(
                out,
                "{indent}{outputs} = {}({})",
                operator(&node.op),
                self.list(&node.inputs)
            )?;
            let headings = if node.op == Op::If {
                ["then", "else"]
            } else {
                ["body"; 2]
            };
            for (block, heading) in node.blocks.iter().zip(headings) {
                writeln!(out, "{indent}  {heading}({})", self.define(&block.params))?;
                self.block(out, block, depth + 2)?;
                writeln!(out, "{indent}    yield {}", self.list(&block.results))?;
            }
        }
        Ok(())
    }
}

/// An operator's name and attributes.
#[deny(clippy::wildcard_enum_match_arm)]
fn operator(op: &Op) -> String {
    let attributes = match op {
        Op::Size(n)
        | Op::AssumeRank(n)
        | Op::Squeeze(n)
        | Op::Unsqueeze(n)
        | Op::Slice(n)
        | Op::Concat(n) => n.to_string(),
        Op::Gather(n) | Op::GatherAlong(n) | Op::Scatter(n, None) | Op::Tuple(TupleOp::Get(n)) => {
            n.to_string()
        }
        Op::Lanes(axis, Lanes::Reduce(_) | Lanes::CumSum | Lanes::Softmax { .. }) => {
            axis.to_string()
        }
        Op::Lanes(axis, function) => format!("{axis}, {function:?}"),
        Op::Scatter(axis, Some(reduction)) => format!("{axis}, {reduction:?}"),
        Op::Check(message) => format!("{message:?}"),
        Op::Transpose(order) => format!("{order:?}").replace(['[', ']'], ""),
        Op::MatMul {
            transpose_a: false,
            transpose_b: false,
        } => return op.name(),
        Op::MatMul {
            transpose_a,
            transpose_b,
        } => {
            format!(
                "a{}, b{}",
                if *transpose_a { "'" } else { "" },
                if *transpose_b { "'" } else { "" }
            )
        }
        Op::Conv { window, groups } => format!("{window:?}, {groups} groups"),
        Op::Pool { kernel, window, .. } => format!("{kernel:?}, {window:?}"),
        Op::Recurrent(layer) => {
            let batch_first = if layer.batch_first {
                ", batch first"
            } else {
                ""
            };
            let joined = if layer.joined { ", joined" } else { "" };
            let stack = match layer.layers {
                1 => String::new(),
                layers => format!(", {layers} layers"),
            };
            format!("{:?}{batch_first}{joined}{stack}", layer.direction)
        }
        Op::Scan(scan) => format!("{scan:?}"),
        Op::Tuple(TupleOp::Make | TupleOp::Choose)
        | Op::Constant(_)
        | Op::Undefined { .. }
        | Op::Rank
        | Op::Iota
        | Op::Seed
        | Op::Unary(_)
        | Op::Binary(_)
        | Op::Select
        | Op::Cast(_)
        | Op::Reshape
        | Op::Expand
        | Op::If
        | Op::Loop
        | Op::Pack
        | Op::Unpack
        | Op::List(_) => return op.name(),
    };
    format!("{}<{attributes}>", op.name())
}

impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut names = Listing::new(self);
        writeln!(f, "graph({})", names.define(&self.body.params))?;
        names.block(f, &self.body, 1)?;
        for (output, &value) in self.outputs.iter().zip(&self.body.results) {
            writeln!(
                f,
                "  output {} = {}",
                output.name.escape_debug(),
                names.value(value)
            )?;
        }
        Ok(())
    }
}
