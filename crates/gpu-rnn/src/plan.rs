//! Orders a block's nodes into steps. Elementwise nodes wait in open groups until something else needs a result.

use std::collections::HashSet;
use std::sync::Arc;

use unspool_ir::{Block, Graph, Node, Op, ValueId};
use unspool_oracle::release_points;

use crate::fusion::{Group, OpenGroup};
use crate::kernels::uses_tiles;
use crate::placement::Placement;

/// Keeps planning linear, and the operands of waiting groups from piling up.
const MAX_OPEN_GROUPS: usize = 8;

pub(crate) enum Step {
    Host(Arc<Node>),
    /// A view, or a kernel of its own.
    Device(Arc<Node>),
    Fused(Box<Group>),
    If(Arc<Node>, [Plan; 2]),
    Loop(Box<Loop>),
}

pub(crate) struct Loop {
    pub node: Arc<Node>,
    pub body: Plan,
    /// Whether several trips can be recorded before the condition is read.
    pub runs_ahead: bool,
    /// For each collected value, whether it is computed on the host, and whether nothing else reads it.
    pub rows: Vec<(bool, bool)>,
}

pub(crate) struct Plan {
    /// Each step, and the values that nothing reads after it.
    pub steps: Vec<(Step, Vec<ValueId>)>,
    /// The results that the block itself defines.
    pub own_results: Vec<ValueId>,
}

pub(crate) struct Planner<'a> {
    pub graph: &'a Graph,
    pub placement: Placement<'a>,
    pub uses: Vec<u32>,
    /// Storage buffers in one dispatch.
    pub max_buffers: usize,
    pub half_weights: bool,
}

impl Step {
    /// The values that it reads, and those that it defines.
    fn effects(&self) -> (Vec<ValueId>, Vec<ValueId>) {
        let node = match self {
            Self::Fused(group) => return group.effects(),
            Self::Host(node) | Self::Device(node) | Self::If(node, _) => node,
            Self::Loop(repeated) => &repeated.node,
        };
        (node.reads().collect(), node.outputs.clone())
    }
}

impl Planner<'_> {
    pub fn plan(&self, block: &Block) -> Plan {
        let (mut steps, mut open) = (Vec::new(), Vec::<OpenGroup>::new());
        let close = |group: OpenGroup| Step::Fused(Box::new(group.close(self)));
        for node in &block.nodes {
            let on_host = node.blocks.is_empty() && self.placement.is_on_host(node.outputs[0]);
            // A group that the node reads is the best home for it, because the value then needs no buffer.
            let homes = (0..open.len()).filter(|&at| !on_host && open[at].accepts(self, node));
            let mut home = homes
                .max_by_key(|&at| (open[at].is_read_by(node), open[at].product().is_some()))
                .map(|at| open.remove(at));
            for other in open.extract_if(.., |group| group.is_read_by(node)) {
                match home
                    .as_ref()
                    .and_then(|home| home.absorbing(self, &other, node))
                {
                    Some(merged) => home = Some(merged),
                    None => steps.push(close(other)),
                }
            }
            if home.is_none()
                && !on_host
                && (node.op.is_elementwise() || uses_tiles(self.graph, node))
            {
                home = Some(OpenGroup::new(self.graph, node));
            }
            match home {
                Some(mut group) => {
                    group.add(self, node);
                    open.push(group);
                }
                None => steps.push(self.step(node, on_host)),
            }
            steps.extend((open.len() > MAX_OPEN_GROUPS).then(|| close(open.remove(0))));
        }
        steps.extend(open.into_iter().map(close));
        let releases = release_points(block, steps.iter().map(Step::effects));
        let defined: HashSet<_> = block
            .params
            .iter()
            .chain(block.nodes.iter().flat_map(|node| &node.outputs))
            .collect();
        let own_results = block
            .results
            .iter()
            .filter(|result| defined.contains(result))
            .copied()
            .collect();
        Plan {
            steps: steps.into_iter().zip(releases).collect(),
            own_results,
        }
    }

    fn step(&self, node: &Arc<Node>, on_host: bool) -> Step {
        match &node.op {
            Op::If => Step::If(
                node.clone(),
                [false, true].map(|taken| self.plan(node.side(taken))),
            ),
            Op::Loop => {
                let body = &node.blocks[0];
                let row =
                    |&row: &ValueId| (self.placement.is_on_host(row), self.uses[row.index()] == 1);
                let rows = body.results[body.params.len()..].iter().map(row).collect();
                Step::Loop(Box::new(Loop {
                    node: node.clone(),
                    body: self.plan(body),
                    runs_ahead: !self.placement.reads_back(body),
                    rows,
                }))
            }
            _ if on_host => Step::Host(node.clone()),
            _ => Step::Device(node.clone()),
        }
    }
}
