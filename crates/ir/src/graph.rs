//! The finished, immutable graph.

use std::collections::BTreeSet;
use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use crate::{Constant, DType, Dim, Op, Tensor, Type};

/// Names a value within one graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ValueId(pub(crate) u32);

impl ValueId {
    /// The position in a side table of [`Graph::value_count`] entries.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// Where a node came from, for messages.
#[derive(Clone, Debug, Default)]
pub enum Origin {
    /// Made by Unspool itself.
    #[default]
    Internal,
    /// The user's Rust line.
    Line(&'static Location<'static>),
    /// A description, such as that of a node in an ONNX file.
    Named(Arc<str>),
}

impl Origin {
    pub(crate) fn describe(&self, op: &Op) -> String {
        match self {
            Self::Internal => op.name(),
            Self::Line(line) => format!("{} at {line}", op.name()),
            Self::Named(name) => name.to_string(),
        }
    }
}

/// One application of an operator.
#[derive(Debug)]
pub struct Node {
    /// What it does.
    pub op: Op,
    /// Its operands.
    pub inputs: Vec<ValueId>,
    /// The values that it defines.
    pub outputs: Vec<ValueId>,
    /// The branches of an `If`, or the body of a `Loop`.
    pub blocks: Vec<Block>,
    /// Where it came from.
    pub origin: Origin,
    /// The outer values that the blocks read.
    pub captures: Vec<ValueId>,
}

impl Node {
    /// Every outer value that this node reads, in its blocks too.
    pub fn reads(&self) -> impl Iterator<Item = ValueId> + '_ {
        self.inputs.iter().chain(&self.captures).copied()
    }

    /// The block that an `If` runs when its condition is `taken`.
    pub fn side(&self, taken: bool) -> &Block {
        &self.blocks[usize::from(!taken)]
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.origin.describe(&self.op))
    }
}

/// Nodes in an order in which they can run.
#[derive(Debug, Default)]
pub struct Block {
    /// The values that its owner supplies.
    pub params: Vec<ValueId>,
    /// Its nodes. Constants are in no block: any node can read them.
    pub nodes: Vec<Arc<Node>>,
    /// The values that it hands back.
    pub results: Vec<ValueId>,
}

impl Block {
    /// The values that this block reads and does not define, constants among them.
    pub fn captures(&self) -> BTreeSet<ValueId> {
        let mut read: BTreeSet<_> = self
            .nodes
            .iter()
            .flat_map(|n| n.reads())
            .chain(self.results.clone())
            .collect();
        for defined in self
            .params
            .iter()
            .chain(self.nodes.iter().flat_map(|node| &node.outputs))
        {
            read.remove(defined);
        }
        read
    }

    /// Visits this block and all within it, outer ones first.
    pub fn for_each_block<'a>(&'a self, visit: &mut impl FnMut(&'a Block)) {
        visit(self);
        self.nodes
            .iter()
            .flat_map(|node| &node.blocks)
            .for_each(|block| block.for_each_block(visit));
    }

    /// Every node at any depth.
    pub fn all_nodes(&self) -> Vec<&Node> {
        let mut nodes = Vec::new();
        self.for_each_block(&mut |block| nodes.extend(block.nodes.iter().map(Arc::as_ref)));
        nodes
    }
}

/// One axis of a model's input or output.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Axis {
    /// Always this size.
    Fixed(usize),
    /// Any size, under this label.
    Named(String),
    /// Any size.
    Any,
}

impl Axis {
    /// The label, if the axis has one.
    pub fn label(&self) -> Option<&str> {
        if let Self::Named(label) = self {
            Some(label)
        } else {
            None
        }
    }

    /// The size, if it is fixed.
    pub fn size(&self) -> Option<usize> {
        if let Self::Fixed(size) = self {
            Some(*size)
        } else {
            None
        }
    }
}

impl From<usize> for Axis {
    fn from(size: usize) -> Self {
        Self::Fixed(size)
    }
}

impl From<&str> for Axis {
    fn from(label: &str) -> Self {
        Self::Named(label.into())
    }
}

impl fmt::Display for Axis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(size) => size.fmt(f),
            Self::Named(label) => f.write_str(label),
            Self::Any => f.write_str("?"),
        }
    }
}

/// An input of a graph.
#[derive(Clone, Debug)]
pub struct Input {
    /// What callers call it.
    pub name: String,
    /// The type of its elements.
    pub dtype: DType,
    /// Its axes.
    pub axes: Vec<Axis>,
    /// What it is when the caller does not give it.
    pub default: Option<Tensor>,
}

impl Input {
    /// An input that callers must give.
    pub fn new(
        name: impl Into<String>,
        dtype: DType,
        axes: impl IntoIterator<Item = Axis>,
    ) -> Self {
        Self {
            name: name.into(),
            dtype,
            axes: axes.into_iter().collect(),
            default: None,
        }
    }

    /// The first axis that has this label.
    pub fn axis_labelled(&self, label: &str) -> Option<usize> {
        self.axes
            .iter()
            .position(|axis| axis.label() == Some(label))
    }
}

/// An output of a graph.
#[derive(Clone, Debug)]
pub struct Output {
    /// What callers call it.
    pub name: String,
    /// The axes that a file declared for it: a hint, which only supplies labels and a rank to exports.
    pub declared: Option<Vec<Axis>>,
}

impl Output {
    /// An output with no declared axes.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            declared: None,
        }
    }
}

#[derive(Debug)]
pub(crate) struct ValueInfo {
    pub ty: Type,
    pub definition: Option<Arc<Node>>,
}

/// A whole program.
#[derive(Debug)]
pub struct Graph {
    /// One for each parameter of the body.
    pub inputs: Vec<Input>,
    /// One for each result of the body.
    pub outputs: Vec<Output>,
    /// The outermost block.
    pub body: Block,
    /// Whether the types rely on equally labelled input axes having equal sizes.
    pub labels: crate::Labels,
    pub(crate) values: Vec<ValueInfo>,
}

impl Graph {
    /// The length of a side table indexed by [`ValueId::index`].
    pub fn value_count(&self) -> usize {
        self.values.len()
    }

    /// A value's type.
    pub fn ty(&self, value: ValueId) -> &Type {
        &self.values[value.index()].ty
    }

    /// A value's shape; empty for anything but a tensor of known rank.
    pub fn shape(&self, value: ValueId) -> &[Dim] {
        self.ty(value).tensor().map_or(&[], |tensor| &tensor.shape)
    }

    /// The node that defines a value; none for a block's parameter.
    pub fn definition(&self, value: ValueId) -> Option<&Node> {
        self.values[value.index()].definition.as_deref()
    }

    /// The constant that a value is.
    pub fn constant(&self, value: ValueId) -> Option<&Constant> {
        if let Op::Constant(constant) = &self.definition(value)?.op {
            Some(constant)
        } else {
            None
        }
    }

    /// What is known of a scalar's content.
    pub fn content(&self, value: ValueId) -> &Dim {
        self.ty(value)
            .tensor()
            .map_or(&Dim::Unknown, |tensor| &tensor.value)
    }

    /// The number that an integer or boolean scalar is known to be.
    pub fn integer(&self, value: ValueId) -> Option<i64> {
        self.content(value).fixed()
    }

    /// The constants that anything reads.
    pub fn constants(&self) -> impl Iterator<Item = (ValueId, &Constant)> {
        self.body
            .captures()
            .into_iter()
            .filter_map(|value| Some((value, self.constant(value)?)))
    }

    /// How often each value is an operand or a block's result, by [`ValueId::index`].
    pub fn use_counts(&self) -> Vec<u32> {
        let mut counts = vec![0; self.value_count()];
        self.body.for_each_block(&mut |block| {
            let operands = block.nodes.iter().flat_map(|node| &node.inputs);
            operands
                .chain(&block.results)
                .for_each(|value| counts[value.index()] += 1);
        });
        counts
    }

    /// The axes of a value, with the inputs' labels carried through. `None` if its rank is unknown.
    pub fn axes(&self, value: ValueId) -> Option<Vec<Axis>> {
        let label = |dim: &Dim| {
            let inputs = self.inputs.iter().zip(&self.body.params);
            let mut axes =
                inputs.flat_map(|(input, &param)| input.axes.iter().zip(self.shape(param)));
            axes.find(|(_, size)| *size == dim)
                .map_or(Axis::Any, |(axis, _)| axis.clone())
        };
        Some(
            self.ty(value)
                .tensor()?
                .shape
                .iter()
                .map(|d| d.size().map_or_else(|| label(d), Axis::Fixed))
                .collect(),
        )
    }
}
