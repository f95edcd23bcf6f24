//! Orders a block's nodes into units of work. Elementwise nodes wait in open groups until something
//! else needs one of their results.

use std::sync::Arc;

use unspool_ir::{Block, Node, Op, ValueId};

use super::fusion::Group;
use super::planner::Planner;

/// Keeps lowering linear, and the operands of waiting groups from piling up.
const MAX_OPEN_GROUPS: usize = 8;

pub(super) enum Unit {
    Host(Arc<Node>),
    Arrange(Arc<Node>),
    Operator(Arc<Node>),
    Group(Box<Group>),
    If(Arc<Node>),
    Loop(Arc<Node>),
}

impl Unit {
    /// The unit of a node on the device that is in no group.
    #[deny(clippy::wildcard_enum_match_arm)]
    fn alone(node: Arc<Node>) -> Self {
        match node.op {
            Op::If => Self::If(node),
            Op::Loop => Self::Loop(node),
            Op::AssumeRank(_)
            | Op::Reshape
            | Op::Squeeze(_)
            | Op::Unsqueeze(_)
            | Op::Transpose(_)
            | Op::Expand
            | Op::Slice(_)
            | Op::Concat(_) => Self::Arrange(node),
            Op::Check(_)
            | Op::Iota
            | Op::Gather(_)
            | Op::GatherAlong(_)
            | Op::Scatter(..)
            | Op::Lanes(..)
            | Op::MatMul { .. }
            | Op::Conv { .. }
            | Op::Pool { .. }
            | Op::Recurrent(_)
            | Op::Scan(_) => Self::Operator(node),
            Op::Constant(_) | Op::Undefined { .. } | Op::Size(_) | Op::Rank | Op::Seed => {
                Self::Host(node)
            }
            // The host says that these are no operators on plain tensors.
            Op::Pack | Op::Unpack | Op::Tuple(_) | Op::List(_) => Self::Host(node),
            Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Cast(_) => {
                unreachable!("an elementwise node starts a group")
            }
        }
    }

    pub fn reads(&self) -> Vec<ValueId> {
        match self {
            Self::Group(group) => group.reads().collect(),
            Self::Host(node)
            | Self::Arrange(node)
            | Self::Operator(node)
            | Self::If(node)
            | Self::Loop(node) => node.reads().collect(),
        }
    }

    pub fn defines(&self) -> Vec<ValueId> {
        match self {
            Self::Group(group) => group.stored().collect(),
            Self::Host(node)
            | Self::Arrange(node)
            | Self::Operator(node)
            | Self::If(node)
            | Self::Loop(node) => node.outputs.clone(),
        }
    }
}

struct Ordering<'a> {
    planner: &'a Planner<'a>,
    units: Vec<Unit>,
    open: Vec<Group>,
}

impl Ordering<'_> {
    fn close(&mut self, group: Group) {
        if group.stored().next().is_some() {
            self.units.push(Unit::Group(Box::new(group)));
        }
    }

    /// Takes the open group that suits a node best. One that the node reads is preferred, because
    /// that value then needs no memory.
    fn take_home(&mut self, node: &Arc<Node>) -> Option<Group> {
        let homes = (0..self.open.len()).filter(|&at| self.open[at].accepts(self.planner, node));
        let best = homes
            .max_by_key(|&at| (self.open[at].is_read_by(node), self.open[at].has_product()))?;
        Some(self.open.remove(best))
    }

    fn add(&mut self, node: &Arc<Node>) {
        let planner = self.planner;
        let on_host = node.blocks.is_empty() && planner.placement.is_on_host(node.outputs[0]);
        let mut home = if on_host { None } else { self.take_home(node) };

        // The other groups that the node reads must join its own, or else run before it. So must
        // all before a scatter: one may hold a view of the tensor that it is to update in place.
        let scatters = matches!(node.op, Op::Scatter(..));
        let must_precede = |group: &mut Group| group.is_read_by(node) || scatters;
        for other in self.open.extract_if(.., must_precede).collect::<Vec<_>>() {
            match home
                .as_ref()
                .and_then(|home| home.absorbing(planner, &other, node))
            {
                Some(merged) => home = Some(merged),
                None => self.close(other),
            }
        }

        if home.is_none() && !on_host && (node.op.is_elementwise() || planner.takes_epilogue(node))
        {
            home = Some(Group::new(planner.graph, node));
        }
        match home {
            Some(mut group) => {
                group.add(planner, node);
                self.open.push(group);
            }
            None if on_host => self.units.push(Unit::Host(node.clone())),
            None => self.units.push(Unit::alone(node.clone())),
        }
        if self.open.len() > MAX_OPEN_GROUPS {
            let oldest = self.open.remove(0);
            self.close(oldest);
        }
    }
}

/// The block's work, in an order in which it can run.
pub(super) fn units(planner: &Planner, block: &Block) -> Vec<Unit> {
    let mut ordering = Ordering {
        planner,
        units: Vec::new(),
        open: Vec::new(),
    };
    for node in &block.nodes {
        ordering.add(node);
    }
    for group in std::mem::take(&mut ordering.open) {
        ordering.close(group);
    }
    ordering.units
}
