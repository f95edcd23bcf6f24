//! Splits the body of a loop in three, or says why it is no recurrence that can be compiled.

use std::collections::HashSet;

use unspool_ir::{AxisUse, Dim, Graph, LoopParts, Node, Op, ValueId};

use super::Refusal;
use super::steppable::{is_single, is_steppable, picks_known_place, tensor_operands};

/// The elements of one value of one step.
const MAX_ELEMENTS: usize = 1 << 21;
/// A product is done for all steps at once unless its rows are this many times the size of its
/// operand's and of the state, which would make memory grow out of proportion with the length.
const MAX_WIDENING: usize = 16;

pub(super) struct Split<'g> {
    graph: &'g Graph,
    pub parts: LoopParts<'g>,
    /// The nodes that are the same on every trip.
    pub invariant: Vec<&'g Node>,
    /// Those that need no state, and are done for all trips at once.
    pub lifted: Vec<&'g Node>,
    /// The rest.
    pub stepped: Vec<&'g Node>,
    /// The tensors that the step reads, and that are neither constant nor change.
    pub held: Vec<ValueId>,
    /// The lifted values that the step reads.
    pub rows: Vec<ValueId>,
    /// The size that is not fixed, if there is one. It counts sequences, which the step keeps apart.
    pub batch: Option<Dim>,
    /// The values that change from trip to trip.
    varying: HashSet<ValueId>,
    /// Those of them that follow from the state.
    stateful: HashSet<ValueId>,
    lifted_values: HashSet<ValueId>,
}

macro_rules! require {
    ($holds:expr, $($reason:tt)*) => {
        if !$holds {
            return Err(format!($($reason)*));
        }
    };
}

impl<'g> Split<'g> {
    pub fn new(graph: &'g Graph, parts: LoopParts<'g>) -> Result<Self, Refusal> {
        require!(parts.is_counted(graph), "a condition ends it");
        let mut split = Self {
            graph,
            parts,
            invariant: vec![],
            lifted: vec![],
            stepped: vec![],
            held: vec![],
            rows: vec![],
            batch: None,
            varying: parts.body.params.iter().copied().collect(),
            stateful: parts.params.iter().copied().collect(),
            lifted_values: [parts.trip].into(),
        };
        let changing = split.find_changing()?;
        require!(
            changing.iter().any(|node| split.reads_sequence(node)),
            "its trips are not the steps of a sequence"
        );
        split.choose_lifted(changing)?;
        split.find_operands();
        split.check_step()?;
        split.check_sequences_apart()?;
        Ok(split)
    }

    pub fn is_lifted(&self, value: ValueId) -> bool {
        self.lifted_values.contains(&value)
    }

    pub fn batch_axis(&self, value: ValueId) -> Option<usize> {
        self.graph
            .shape(value)
            .iter()
            .position(|dim| Some(dim) == self.batch.as_ref())
    }

    /// The elements of a value, for one sequence.
    fn width(&self, value: ValueId) -> usize {
        let sizes = self.graph.shape(value).iter().filter_map(Dim::size);
        sizes.fold(1, usize::saturating_mul)
    }

    /// Whether the content of a node's operands can make it fail.
    fn may_fail(&self, node: &Node) -> bool {
        match node.op {
            Op::Gather(axis) => !picks_known_place(self.graph, node, axis),
            Op::Binary(_) if is_single(self.graph, node.outputs[0]) => false,
            _ => node.op.hazard().is_some() && self.graph.integer(node.inputs[1]) <= Some(0),
        }
    }

    /// Sets the invariant nodes aside, and gives the others.
    fn find_changing(&mut self) -> Result<Vec<&'g Node>, Refusal> {
        let mut changing = Vec::new();
        for node in &self.parts.body.nodes {
            require!(
                node.blocks.is_empty(),
                "it holds a branch or a loop: {node}"
            );
            let reads =
                |values: &HashSet<ValueId>| node.inputs.iter().any(|it| values.contains(it));
            // Outside the loop it would run even when there is no trip.
            let is_always_bad = self.may_fail(node) && !self.varying.contains(&node.inputs[1]);
            require!(
                !is_always_bad,
                "it could fail without making a trip: {node}"
            );
            if reads(&self.stateful) {
                self.stateful.extend(&node.outputs);
            }
            if reads(&self.varying) {
                self.varying.extend(&node.outputs);
                changing.push(&**node);
            } else {
                self.invariant.push(node);
            }
        }
        Ok(changing)
    }

    /// Whether a node takes a step of a tensor that has at least as many as there are trips.
    fn reads_sequence(&self, node: &Node) -> bool {
        let Op::Gather(axis) = node.op else {
            return false;
        };
        let [sequence, index] = [node.inputs[0], node.inputs[1]];
        let size = &self.graph.shape(sequence)[axis];
        let trips = self.graph.content(self.parts.max_trips);
        let is_within = trips.at_most(size) || trips.unclamped().at_most(size);
        let is_bounded = is_within || trips.reads_data() && index == self.parts.trip;
        is_bounded && !self.varying.contains(&sequence) && self.varying.contains(&index)
    }

    /// Whether a product without state is better done for all steps at once.
    fn repays_lifting(&self, node: &Node) -> bool {
        let width = |&value: &ValueId| self.width(value);
        let state: usize = self.parts.params.iter().map(width).sum();
        let changing = node.inputs.iter().filter(|it| self.varying.contains(it));
        let read = changing.map(width).fold(state, usize::max);
        matches!(node.op, Op::MatMul { .. })
            && self.width(node.outputs[0]) <= MAX_WIDENING.saturating_mul(read)
    }

    /// Lifts what a step cannot do and the products that repay it, with all that they need. Whatever
    /// else stays in the step is never stored for all steps.
    fn choose_lifted(&mut self, changing: Vec<&'g Node>) -> Result<(), Refusal> {
        let collected = self.parts.rows.iter().copied();
        let mut wanted: HashSet<_> = collected
            .filter(|&row| !is_single(self.graph, row))
            .collect();
        for node in changing.into_iter().rev() {
            let is_steppable = is_steppable(self.graph, node);
            if self.stateful.contains(&node.outputs[0]) {
                // The step is given its sizes as constants.
                let is_size = self.is_steady_size(node);
                require!(is_steppable || is_size, "its state goes through {node}");
                self.stepped.extend(Some(node).filter(|_| !is_size));
            } else if !is_steppable
                || self.repays_lifting(node)
                || wanted.contains(&node.outputs[0])
            {
                self.check_liftable(node)?;
                wanted.extend(&node.inputs);
                self.lifted_values.extend(&node.outputs);
                self.lifted.push(node);
            } else {
                self.stepped.push(node);
            }
        }
        self.lifted.reverse();
        self.stepped.reverse();
        Ok(())
    }

    /// All trips are lifted as one batch, so they need one shape and the same weights.
    fn check_liftable(&self, node: &Node) -> Result<(), Refusal> {
        let mut sizes = node.outputs.iter().flat_map(|&it| self.graph.shape(it));
        require!(
            sizes.all(|dim| self.parts.is_steady(dim)),
            "a size changes from trip to trip: {node}"
        );
        let has_weights = matches!(node.op, Op::Conv { .. } | Op::Recurrent(_) | Op::Scan(_));
        let varies = |operand: &ValueId| self.varying.contains(operand);
        require!(
            !has_weights || !node.inputs[1..].iter().any(varies),
            "the weights of {node} change"
        );
        Ok(())
    }

    fn is_steady_size(&self, node: &Node) -> bool {
        let size = self.graph.content(node.outputs[0]);
        matches!(node.op, Op::Size(_)) && self.parts.is_steady(size)
    }

    /// The values that the step hands on.
    pub fn results(&self) -> impl Iterator<Item = ValueId> {
        let collected = self.parts.rows.iter().filter(|&&row| !self.is_lifted(row));
        self.parts.next.iter().chain(collected).copied()
    }

    /// Sorts what the step reads from outside into `rows` and `held`.
    fn find_operands(&mut self) {
        let operands = self.stepped.iter().flat_map(|node| tensor_operands(node));
        let mut read: Vec<_> = operands.copied().chain(self.results()).collect();
        read.sort();
        read.dedup();
        for value in read {
            if self.is_lifted(value) {
                self.rows.push(value);
            } else if !self.varying.contains(&value) && self.graph.constant(value).is_none() {
                self.held.push(value);
            }
        }
    }

    /// Checks the types and sizes of the step's values, and finds the size that counts sequences.
    fn check_step(&mut self) -> Result<(), Refusal> {
        let graph = self.graph;
        require!(
            !self.rows.is_empty(),
            "its state does not follow from a sequence"
        );
        let params = self.parts.params.iter().copied();
        let edges: Vec<_> = params.clone().chain(self.results()).collect();
        require!(
            edges.iter().all(|&it| is_single(self.graph, it)),
            "it carries or collects something other than float32"
        );
        let computed = self.stepped.iter().map(|node| node.outputs[0]);
        let values: Vec<_> = params
            .chain(self.rows.iter().chain(&self.held).copied())
            .chain(computed)
            .collect();
        let mut sizes = values.iter().flat_map(|&value| graph.shape(value));
        self.batch = sizes.find(|dim| dim.fixed().is_none()).cloned();

        require!(
            self.batch.iter().all(|dim| self.parts.is_steady(dim)),
            "a size changes from trip to trip"
        );
        for &value in &values {
            let unfixed = graph
                .shape(value)
                .iter()
                .filter(|dim| dim.fixed().is_none());
            let counts_sequences = usize::from(self.batch_axis(value).is_some());
            require!(
                unfixed.count() == counts_sequences,
                "more than one of its sizes is not fixed"
            );
            require!(
                (1..=MAX_ELEMENTS).contains(&self.width(value)),
                "a value is empty, or has more than {MAX_ELEMENTS} elements"
            );
        }
        let is_batched =
            |&value: &ValueId| self.batch_axis(value).is_some() == self.batch.is_some();
        require!(
            edges.iter().all(is_batched),
            "a state or a result lacks the axis whose size is not fixed"
        );
        Ok(())
    }

    /// Checks that the step treats each sequence alone, and with the same weights.
    fn check_sequences_apart(&self) -> Result<(), Refusal> {
        let graph = self.graph;
        for &node in &self.stepped {
            for (operand, &input) in tensor_operands(node).iter().enumerate() {
                let kept = self.batch_axis(node.outputs[0]).map(AxisUse::Kept);
                let used = self
                    .batch_axis(input)
                    .map(|axis| graph.axis_use(node, operand, axis));
                require!(
                    used.is_none() || used == kept,
                    "{node} mixes an axis whose size is not fixed"
                );
                let is_product = matches!(node.op, Op::MatMul { .. });
                require!(
                    !is_product || !self.held.contains(&input),
                    "the weights of {node} are not constant"
                );
            }
        }
        Ok(())
    }
}
