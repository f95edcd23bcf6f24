//! A graph as a flat list of steps with jumps.
//!
//! ```text
//! Branch  -> else        EnterLoop  -> exit, if there is no trip
//!   ...then...           NextTrip   -> exit, after the last
//! Join    -> end           ...body...
//!   ...else...           EndTrip    -> NextTrip
//! Join    -> end         exit: Release
//! ```

use std::sync::Arc;

use unspool_ir::{DType, Dim, Graph, Layout, Node, ValueId};

use crate::kernel::KernelSpec;

/// A graph, lowered for one kind of device. Printing it shows the steps.
pub struct Schedule {
    pub(crate) graph: Arc<Graph>,
    pub(crate) steps: Vec<Step>,
    pub(crate) kernels: Vec<KernelSpec>,
    pub(crate) loops: Vec<Loop>,
}

impl Schedule {
    /// What the back end must be able to run.
    pub fn kernels(&self) -> &[KernelSpec] {
        &self.kernels
    }

    /// Whether any step gives the device values of a type. One that is only moved, compared or cast
    /// counts too, since a device may hold it in fewer bits.
    pub fn gives_device(&self, dtype: DType) -> bool {
        let has_it = |value: ValueId| self.graph.ty(value).dtype() == Some(dtype);
        let is_in = |node: &Node| node.inputs.iter().chain(&node.outputs).copied().any(has_it);
        let computes = |spec: &KernelSpec| {
            let mut fused_nodes = spec.fused().into_iter().flat_map(|fused| &*fused.origins);
            fused_nodes.any(|node| is_in(node))
                || spec.operator().is_some_and(|own| is_in(&own.node))
        };
        let arranges =
            |step: &Step| matches!(&step.instruction, Instruction::Arrange(node) if is_in(node));
        let collects = |plan: &Loop| {
            let mut rows = plan
                .node
                .loop_parts()
                .rows
                .iter()
                .zip(&plan.collects_on_host);
            rows.any(|(&row, &on_host)| !on_host && has_it(row))
        };
        self.kernels.iter().any(computes)
            || self.steps.iter().any(arranges)
            || self.loops.iter().any(collects)
    }
}

pub(crate) struct Step {
    pub instruction: Instruction,
    /// What the host must have first. It is read from the device if it is only there.
    pub host_operands: Vec<ValueId>,
    /// What nothing reads after this step.
    pub releases: Vec<ValueId>,
}

pub(crate) enum Instruction {
    /// The host computes a node.
    Host(Arc<Node>),
    /// A node that moves no element or only copies: a view, or a `Concat`.
    Arrange(Arc<Node>),
    /// A kernel.
    Launch(Box<Call>),
    /// Goes on if the condition is true.
    Branch {
        condition: ValueId,
        otherwise: usize,
    },
    /// Ends a side of an `If`.
    Join {
        results: Vec<ValueId>,
        outputs: Vec<ValueId>,
        end: usize,
    },
    /// Takes the first state of the loop of this number.
    EnterLoop(usize),
    /// Starts a trip, or ends the loop and sets its outputs.
    NextTrip(usize),
    /// Takes a trip's results.
    EndTrip(usize),
    /// Nothing but the step's releases.
    Release,
    /// Gives the graph's outputs.
    Return,
}

/// A kernel, and the values that it reads and defines.
pub(crate) struct Call {
    /// Its position in the schedule's kernels.
    pub kernel: usize,
    /// For each operand of its operator, whether it is handed over on the host.
    pub on_host: Vec<bool>,
    /// Its expression's.
    pub group: GroupValues,
}

/// The values that an expression reads and defines.
#[derive(Default)]
pub(crate) struct GroupValues {
    pub loads: Vec<Load>,
    pub scalars: Vec<ValueId>,
    pub stores: Vec<Store>,
}

#[derive(Clone)]
pub(crate) struct Load {
    pub value: ValueId,
    /// Of the node that reads it.
    pub axes: Axes,
    pub reader: Arc<Node>,
}

pub(crate) struct Store {
    pub value: ValueId,
    pub dtype: DType,
    pub axes: Axes,
    /// Whether something will want it in row-major order.
    pub wants_dense: bool,
    /// Which of the enclosing loop's collected values it is, if nothing else reads it. It can then
    /// be written straight into its row.
    pub collected: Option<usize>,
}

/// How one node's axes relate to those of its fused group, which has none of size 1.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Axes {
    rank: usize,
    /// A bit for each axis that is known to have size 1.
    units: u16,
}

impl Axes {
    pub fn of(shape: &[Dim]) -> Self {
        let bits = shape
            .iter()
            .enumerate()
            .map(|(axis, dim)| u16::from(dim.is(1)) << axis);
        Self {
            rank: shape.len(),
            units: bits.sum(),
        }
    }

    fn is_unit(self, axis: usize) -> bool {
        self.units >> axis & 1 == 1
    }

    /// The node's axes that the group has.
    pub fn kept(self) -> impl Iterator<Item = usize> {
        (0..self.rank).filter(move |&axis| !self.is_unit(axis))
    }

    /// An operand or the result of the node, with the group's axes. `None` if it does not fit.
    pub fn to_group(self, layout: &Layout) -> Option<Layout> {
        let missing = self.rank.checked_sub(layout.shape.len())?;
        let mut view = Layout {
            offset: layout.offset,
            ..Layout::default()
        };
        for axis in 0..self.rank {
            let (size, stride) = match axis.checked_sub(missing) {
                Some(own) => (layout.shape[own], layout.strides[own]),
                None => (1, 0),
            };
            if !self.is_unit(axis) {
                view.shape.push(size);
                view.strides.push(stride);
            } else if size != 1 {
                return None;
            }
        }
        Some(view)
    }

    /// The inverse of [`to_group`](Self::to_group).
    pub fn to_node(self, mut layout: Layout) -> Layout {
        for axis in (0..self.rank).filter(|&axis| self.is_unit(axis)) {
            layout.shape.insert(axis, 1);
            layout.strides.insert(axis, 0);
        }
        layout
    }
}

pub(crate) struct Loop {
    pub node: Arc<Node>,
    /// The position of its `NextTrip`.
    pub head: usize,
    /// The position of the step after its `EndTrip`.
    pub exit: usize,
    /// Whether only its count ends it, once it has started.
    pub is_counted: bool,
    /// Whether several trips can be issued before their conditions are read.
    pub runs_ahead: bool,
    /// Whether its body has a `Scatter`, which running ahead would stop from working in place.
    pub scatters: bool,
    /// For each collected value, whether the host computes it.
    pub collects_on_host: Vec<bool>,
}
