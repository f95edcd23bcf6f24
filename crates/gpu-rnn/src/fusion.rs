//! Groups of elementwise nodes that become one kernel, or the end of the product before them.
//!
//! All the nodes of a group have one shape apart from axes of size 1, so `Squeeze` and `Unsqueeze` fuse too.
//! Operands are strided views, so slices and broadcasts need no code.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use unspool_ir::{DType, Dim, Graph, Layout, Node, Op, ValueId};
use unspool_shaders::{Expression, Product};

use crate::device::Pipeline;
use crate::functions::wgsl;
use crate::kernels::Tiles;
use crate::memory::class;
use crate::plan::Planner;

/// These keep a kernel quick to compile, and its parameters within their block.
const MAX_NODES: usize = 64;
const MAX_EPILOGUE_NODES: usize = 16;
const MAX_SCALARS: usize = 16;
/// The buffers that a product needs for itself.
const PRODUCT_BUFFERS: usize = 4;

/// How one node's axes relate to its group's.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Axes {
    rank: usize,
    /// A bit for each axis that is known to have size 1. The group has the others.
    units: u16,
}

impl Axes {
    pub fn of(shape: &[Dim]) -> Self {
        Self {
            rank: shape.len(),
            units: shape
                .iter()
                .enumerate()
                .map(|(axis, dim)| u16::from(dim.is(1)) << axis)
                .sum(),
        }
    }

    /// An operand or the result of the node, with the group's axes. `None` if it does not fit the node.
    pub fn to_group(self, layout: &Layout) -> Option<Layout> {
        let full =
            (layout.shape.len()..self.rank).fold(layout.clone(), |view, _| view.with_axis(0, 1, 0));
        let kept = full.permuted((0..self.rank).filter(|axis| self.units >> axis & 1 == 0));
        (kept.count() == full.count()).then_some(kept)
    }

    /// The inverse of [`to_group`](Self::to_group).
    pub fn to_node(self, layout: &Layout) -> Layout {
        (0..self.rank)
            .filter(|axis| self.units >> axis & 1 == 1)
            .fold(layout.clone(), |view, axis| view.with_axis(axis, 1, 0))
    }
}

/// A finished group.
pub(crate) struct Group {
    /// The first may be a product.
    pub nodes: Arc<[Arc<Node>]>,
    /// Each operand, with the axes and the position of the first node that reads it.
    pub loads: Vec<(ValueId, Axes, usize)>,
    pub scalars: Vec<ValueId>,
    pub stores: Vec<(ValueId, Axes, DType)>,
    pub kernel: GroupKernel,
}

pub(crate) enum GroupKernel {
    Elementwise(Expression, OnceLock<Arc<Pipeline>>),
    Product(Tiles),
}

impl Group {
    /// The values that it reads, and those that it defines.
    pub fn effects(&self) -> (Vec<ValueId>, Vec<ValueId>) {
        (
            self.nodes.iter().flat_map(|node| node.reads()).collect(),
            self.stores.iter().map(|store| store.0).collect(),
        )
    }
}

/// A group that nodes may still join.
#[derive(Clone)]
pub(crate) struct OpenGroup {
    dims: Vec<Dim>,
    nodes: Vec<Arc<Node>>,
    /// For each value that it defines: its WGSL, and how many of its uses are outside the group.
    values: HashMap<ValueId, (String, u32)>,
    loads: Vec<(ValueId, Axes, usize)>,
    scalars: Vec<ValueId>,
    lines: Vec<String>,
    can_fail: bool,
}

fn group_dims(graph: &Graph, node: &Node) -> Vec<Dim> {
    graph
        .shape(node.outputs[0])
        .iter()
        .filter(|dim| !dim.is(1))
        .cloned()
        .collect()
}

fn dtype(graph: &Graph, value: ValueId) -> DType {
    graph.ty(value).dtype().expect("only tensors reach the GPU")
}

fn position_or_push<T>(items: &mut Vec<T>, item: T, same: impl Fn(&T, &T) -> bool) -> usize {
    items
        .iter()
        .position(|known| same(known, &item))
        .unwrap_or_else(|| {
            items.push(item);
            items.len() - 1
        })
}

impl OpenGroup {
    /// An empty group of the shape of `node`.
    pub fn new(graph: &Graph, node: &Node) -> Self {
        let (nodes, loads, scalars, lines) = Default::default();
        Self {
            dims: group_dims(graph, node),
            nodes,
            values: HashMap::new(),
            loads,
            scalars,
            lines,
            can_fail: false,
        }
    }

    pub fn is_read_by(&self, node: &Node) -> bool {
        node.reads().any(|value| self.values.contains_key(&value))
    }

    pub fn product(&self) -> Option<&Node> {
        self.nodes
            .first()
            .map(Arc::as_ref)
            .filter(|first| !first.op.is_elementwise())
    }

    /// This group with the nodes of another, if `node` is all that reads the other's results and then still fits.
    pub fn absorbing(&self, planner: &Planner, other: &Self, node: &Arc<Node>) -> Option<Self> {
        let read_outside = other.values.iter().filter(|(_, (_, outside))| *outside > 0);
        let only_feeds_node = read_outside
            .into_iter()
            .all(|(value, (_, outside))| *outside == 1 && node.inputs.contains(value));
        let mut merged = (only_feeds_node && other.dims == self.dims && other.product().is_none())
            .then(|| self.clone())?;
        other.nodes.iter().for_each(|own| merged.add(planner, own));
        merged.accepts(planner, node).then_some(merged)
    }

    pub fn accepts(&self, planner: &Planner, node: &Arc<Node>) -> bool {
        let fuses = node.op.is_elementwise()
            || matches!(node.op, Op::Squeeze(_) | Op::Unsqueeze(_)) && self.is_read_by(node);
        if !fuses || group_dims(planner.graph, node) != self.dims {
            return false;
        }
        let (mut max_nodes, mut max_buffers) = (MAX_NODES, planner.max_buffers);
        if let Some(product) = self.product() {
            // A product that skips rows skips them in its epilogue too, and the select after it must not.
            let skips_rows = matches!(product.op, Op::MatMul { .. }) && product.inputs.len() == 3;
            if !self.is_read_by(node) || skips_rows && node.op == Op::Select {
                return false;
            }
            (max_nodes, max_buffers) = (MAX_EPILOGUE_NODES, max_buffers - PRODUCT_BUFFERS);
        }
        let mut joined = self.clone();
        joined.add(planner, node);
        let stores = joined
            .values
            .values()
            .filter(|(_, outside)| *outside > 0)
            .count();
        let buffers = joined.loads.len() + stores + usize::from(joined.can_fail);
        joined.nodes.len() <= max_nodes
            && buffers <= max_buffers
            && joined.scalars.len() <= MAX_SCALARS
    }

    pub fn add(&mut self, planner: &Planner, node: &Arc<Node>) {
        let (graph, output, position) = (planner.graph, node.outputs[0], self.nodes.len());
        let axes = Axes::of(graph.shape(output));
        let mut operand = |&value: &ValueId| match self.values.get_mut(&value) {
            Some((name, outside)) => {
                *outside -= 1;
                name.clone()
            }
            None if planner.placement.is_host_scalar(value) => {
                format!(
                    "s{}",
                    position_or_push(&mut self.scalars, value, ValueId::eq)
                )
            }
            None => format!(
                "x{}",
                position_or_push(&mut self.loads, (value, axes, position), |a, b| (a.0, a.1)
                    == (b.0, b.1))
            ),
        };
        let name = match &node.op {
            Op::MatMul { .. } | Op::Conv { .. } => "product".into(),
            Op::Squeeze(_) | Op::Unsqueeze(_) => operand(&node.inputs[0]),
            op => {
                let operands: Vec<_> = node.inputs.iter().map(operand).collect();
                let from = dtype(graph, node.inputs[0]);
                let mut line = format!(
                    "let v{position} = {};",
                    wgsl(op, &operands, from, dtype(graph, output))
                );
                if matches!(op, Op::Binary(function) if function.divides() && from.is_integer()) {
                    line += &format!(
                        " if int_is_zero({}) {{ fail(Int({position}u, 0u)); }}",
                        operands[1]
                    );
                    self.can_fail = true;
                }
                self.lines.push(line);
                format!("v{position}")
            }
        };
        self.values
            .insert(output, (name, planner.uses[output.index()]));
        self.nodes.push(node.clone());
    }

    pub fn close(self, planner: &Planner) -> Group {
        let graph = planner.graph;
        let outputs = self
            .nodes
            .iter()
            .map(|node| node.outputs[0])
            .filter(|output| self.values[output].1 > 0);
        let stores: Vec<_> = outputs
            .map(|value| (value, Axes::of(graph.shape(value)), dtype(graph, value)))
            .collect();
        let expression = Expression {
            loads: self
                .loads
                .iter()
                .map(|load| class(dtype(graph, load.0)))
                .collect(),
            scalars: self
                .scalars
                .iter()
                .map(|&value| class(dtype(graph, value)))
                .collect(),
            lines: self.lines.clone(),
            stores: stores
                .iter()
                .map(|(value, _, dtype)| (class(*dtype), self.values[value].0.clone()))
                .collect(),
            can_fail: self.can_fail,
        };
        let kernel = match self.product() {
            None => GroupKernel::Elementwise(expression, OnceLock::new()),
            Some(node) => {
                let tabled = matches!(node.op, Op::Conv { .. });
                let weights = &node.inputs[1..if tabled { node.inputs.len() } else { 2 }];
                let half_weights = planner.half_weights
                    && weights.iter().all(|&value| graph.constant(value).is_some());
                GroupKernel::Product(Tiles::new(Product {
                    components: "xyzw",
                    half_weights,
                    tabled,
                    cell: None,
                    expression,
                }))
            }
        };
        Group {
            nodes: self.nodes.into(),
            loads: self.loads,
            scalars: self.scalars,
            stores,
            kernel,
        }
    }
}
