//! Groups of elementwise nodes that become one kernel, or the end of the product before them.
//!
//! All the nodes of a group have one shape apart from axes of size 1, so `Squeeze` and `Unsqueeze`
//! fuse too. Operands are strided views, so slices and broadcasts need no code.

use std::sync::Arc;

use unspool_ir::{Dim, Graph, Node, Op, ValueId};

use super::planner::Planner;
use crate::expression::{Expression, Function, Line, Term};
use crate::kernel::{Fused, KernelSpec};
use crate::schedule::{Axes, GroupValues, Load, Store};

/// These keep a kernel quick to compile, and its parameters within their block.
const MAX_NODES: usize = 64;
const MAX_EPILOGUE_NODES: usize = 16;
const MAX_SCALARS: usize = 16;

/// A node of a group.
#[derive(Clone)]
struct Member {
    node: Arc<Node>,
    term: Term,
    /// How many uses of its result are not in the group.
    outside_uses: u32,
}

impl Member {
    fn value(&self) -> ValueId {
        self.node.outputs[0]
    }
}

/// Nodes that will run as one kernel. The first may be a product.
#[derive(Clone)]
pub(super) struct Group {
    dims: Vec<Dim>,
    members: Vec<Member>,
    loads: Vec<Load>,
    scalars: Vec<ValueId>,
    /// Each with its node.
    lines: Vec<(Line, Arc<Node>)>,
}

fn group_dims<'a>(graph: &'a Graph, node: &Node) -> impl Iterator<Item = &'a Dim> {
    graph.shape(node.outputs[0]).iter().filter(|dim| !dim.is(1))
}

/// The position of the item for which `is_it` holds, which is added if there is none.
fn find_or_push<T>(
    items: &mut Vec<T>,
    is_it: impl Fn(&T) -> bool,
    make: impl FnOnce() -> T,
) -> usize {
    items.iter().position(is_it).unwrap_or_else(|| {
        items.push(make());
        items.len() - 1
    })
}

impl Group {
    /// An empty group of the shape of `node`.
    pub fn new(graph: &Graph, node: &Node) -> Self {
        Self {
            dims: group_dims(graph, node).cloned().collect(),
            members: Vec::new(),
            loads: Vec::new(),
            scalars: Vec::new(),
            lines: Vec::new(),
        }
    }

    pub fn reads(&self) -> impl Iterator<Item = ValueId> {
        self.members.iter().flat_map(|member| member.node.reads())
    }

    fn stored_members(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| member.outside_uses > 0)
    }

    /// The results that something outside the group reads.
    pub fn stored(&self) -> impl Iterator<Item = ValueId> {
        self.stored_members().map(Member::value)
    }

    pub fn is_read_by(&self, node: &Node) -> bool {
        node.reads()
            .any(|value| self.members.iter().any(|member| member.value() == value))
    }

    fn product(&self) -> Option<&Arc<Node>> {
        let first = self.members.first()?;
        (!first.node.op.is_elementwise()).then_some(&first.node)
    }

    pub fn has_product(&self) -> bool {
        self.product().is_some()
    }

    /// This group with the nodes of another, if `node` is all that reads the other's results and
    /// then still fits.
    pub fn absorbing(&self, planner: &Planner, other: &Self, node: &Arc<Node>) -> Option<Self> {
        let only_feeds_node = other
            .stored_members()
            .all(|member| member.outside_uses == 1 && node.inputs.contains(&member.value()));
        if !only_feeds_node || other.dims != self.dims || other.has_product() {
            return None;
        }
        let mut merged = self.clone();
        for member in &other.members {
            merged.add(planner, &member.node);
        }
        merged.accepts(planner, node).then_some(merged)
    }

    pub fn accepts(&self, planner: &Planner, node: &Arc<Node>) -> bool {
        let keeps_elements = matches!(node.op, Op::Squeeze(_) | Op::Unsqueeze(_));
        let fuses = node.op.is_elementwise() || keeps_elements && self.is_read_by(node);
        if !fuses || !group_dims(planner.graph, node).eq(&self.dims) {
            return false;
        }
        let (max_nodes, max_tensors) = match self.product() {
            None => (MAX_NODES, planner.target.max_tensors),
            Some(_) if !self.is_read_by(node) => return false,
            Some(_) => (MAX_EPILOGUE_NODES, planner.target.max_epilogue_tensors),
        };
        let mut joined = self.clone();
        joined.add(planner, node);
        // The word in which a kernel reports its failure takes the place of a tensor.
        let can_fail = joined.lines.iter().any(|(line, _)| line.can_fail());
        let tensors = joined.loads.len() + joined.stored().count() + usize::from(can_fail);
        joined.members.len() <= max_nodes
            && tensors <= max_tensors
            && joined.scalars.len() <= MAX_SCALARS
    }

    /// The term for an operand of `reader`, which is about to join.
    fn operand(&mut self, planner: &Planner, reader: &Arc<Node>, value: ValueId) -> Term {
        if let Some(member) = self
            .members
            .iter_mut()
            .find(|member| member.value() == value)
        {
            member.outside_uses -= 1;
            return member.term;
        }
        if planner.placement.is_host_scalar(value) {
            return Term::Scalar(find_or_push(
                &mut self.scalars,
                |&own| own == value,
                || value,
            ));
        }
        let axes = Axes::of(planner.graph.shape(reader.outputs[0]));
        let is_it = |load: &Load| load.value == value && load.axes == axes;
        Term::Load(find_or_push(&mut self.loads, is_it, || Load {
            value,
            axes,
            reader: reader.clone(),
        }))
    }

    pub fn add(&mut self, planner: &Planner, node: &Arc<Node>) {
        let output = node.outputs[0];
        let term = match (Function::of(&node.op), &node.op) {
            (Some(function), _) => {
                let operands = node
                    .inputs
                    .iter()
                    .map(|&value| self.operand(planner, node, value));
                let line = Line {
                    function,
                    operands: operands.collect(),
                    operand_dtype: planner.dtype(node.inputs[0]),
                    dtype: planner.dtype(output),
                };
                self.lines.push((line, node.clone()));
                Term::Line(self.lines.len() - 1)
            }
            (None, Op::Squeeze(_) | Op::Unsqueeze(_)) => {
                self.operand(planner, node, node.inputs[0])
            }
            (None, _) => Term::Product,
        };
        let outside_uses = planner.uses[output.index()];
        self.members.push(Member {
            node: node.clone(),
            term,
            outside_uses,
        });
    }

    /// The kernel, and its values. `collected` are those that the group's block collects.
    pub fn close(self, planner: &Planner, collected: &[ValueId]) -> (KernelSpec, GroupValues) {
        let store = |value: ValueId| Store {
            value,
            dtype: planner.dtype(value),
            axes: Axes::of(planner.graph.shape(value)),
            wants_dense: planner.wanted_dense.contains(&value),
            collected: collected
                .iter()
                .position(|&row| row == value)
                .filter(|_| planner.uses[value.index()] == 1),
        };
        let stores = self.stored().map(store).collect();
        let expression = Expression {
            loads: self
                .loads
                .iter()
                .map(|load| planner.dtype(load.value))
                .collect(),
            scalars: self
                .scalars
                .iter()
                .map(|&value| planner.dtype(value))
                .collect(),
            lines: self.lines.iter().map(|(line, _)| line.clone()).collect(),
            stores: self
                .stored_members()
                .map(|member| (member.term, planner.dtype(member.value())))
                .collect(),
        };
        let origins = self.lines.iter().map(|(_, node)| node.clone()).collect();
        let fused = Fused {
            expression,
            origins,
        };
        let spec = match self.product() {
            Some(node) => KernelSpec::Product(planner.operator(node), fused),
            None => KernelSpec::Map(fused),
        };
        (
            spec,
            GroupValues {
                loads: self.loads,
                scalars: self.scalars,
                stores,
            },
        )
    }
}
