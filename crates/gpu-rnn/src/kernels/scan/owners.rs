//! Gives each thread one channel of a step, and writes what it does with it.
//!
//! A channel is one index on each axis that the states keep apart. That search only proposes: a step
//! is written only if every element of a state that a thread reads is in one of its own registers.

use std::collections::{HashMap, HashSet};

use unspool_ir::{AxisUse, Graph, Layout, Op, Scan, Shape, ValueId};
use unspool_shaders::{ChannelStep, MAP_THREADS, Register};

use super::lowering::shape_of;
use super::position::{Position, Variable};
use super::step::Step;
use super::writer::{Home, Number, Writer};

/// An axis of a value.
type Axis = (ValueId, usize);

/// The axes that must be shared among threads alike, in sets.
#[derive(Default)]
struct Links {
    parents: HashMap<Axis, Axis>,
    /// One of each set whose positions are not kept apart.
    mixed: Vec<Axis>,
}

impl Links {
    fn root(&self, mut axis: Axis) -> Axis {
        while let Some(&parent) = self.parents.get(&axis) {
            axis = parent;
        }
        axis
    }

    fn link(&mut self, a: Axis, b: Axis) {
        let [a, b] = [a, b].map(|axis| self.root(axis));
        if a != b {
            self.parents.insert(b, a);
        }
    }

    /// The set of each axis of a value, if that is independent.
    fn independent(&self, graph: &Graph, value: ValueId) -> Vec<Option<Axis>> {
        let set = |(axis, size): (usize, usize)| {
            let root = self.root((value, axis));
            let is_mixed = self.mixed.iter().any(|&it| self.root(it) == root);
            (size > 1 && !is_mixed).then_some(root)
        };
        shape_of(graph, value)
            .into_iter()
            .enumerate()
            .map(set)
            .collect()
    }
}

/// The states and then the collected values, each of those as it is before its last reshapes.
fn targets(scan: &Scan) -> Vec<ValueId> {
    let body = &scan.step.body;
    let mut collected = body.results[scan.states..].to_vec();
    for node in body.nodes.iter().rev() {
        if matches!(node.op, Op::Reshape | Op::Squeeze(_) | Op::Unsqueeze(_)) {
            for value in collected.iter_mut().filter(|it| **it == node.outputs[0]) {
                *value = node.inputs[0];
            }
        }
    }
    [&body.params[..scan.states], &collected].concat()
}

/// Follows the axes of the states that change. Any thread can compute what does not depend on one,
/// and with `after_product` it is given the products with constants.
fn links(scan: &Scan, step: &Step, targets: &[ValueId], after_product: bool) -> Links {
    let graph = &*scan.step;
    let body = &graph.body;
    let nexts = &body.results[..scan.states];
    let mut needed: HashSet<_> = nexts.iter().chain(targets).collect();
    for node in body.nodes.iter().rev() {
        if needed.contains(&node.outputs[0]) {
            needed.extend(&node.inputs);
        }
    }
    let mut links = Links::default();
    let mut stateful = HashSet::new();
    for ((&param, &next), state) in body.params.iter().zip(nexts).zip(&step.states) {
        stateful.extend(state.changes().then_some(param));
        for axis in 0..graph.shape(param).len() {
            links.link((param, axis), (next, axis));
        }
    }
    for node in body
        .nodes
        .iter()
        .filter(|it| needed.contains(&it.outputs[0]))
    {
        let has_weights = matches!(node.op, Op::MatMul { .. })
            && node.inputs.iter().any(|&it| graph.constant(it).is_some());
        for (operand, &input) in node.inputs.iter().enumerate() {
            if !stateful.contains(&input) || has_weights && after_product {
                continue;
            }
            stateful.insert(node.outputs[0]);
            let sizes = shape_of(graph, input);
            for axis in (0..sizes.len()).filter(|&axis| sizes[axis] > 1) {
                match graph.axis_use(node, operand, axis) {
                    AxisUse::Kept(to) => links.link((input, axis), (node.outputs[0], to)),
                    _ => links.mixed.push((input, axis)),
                }
            }
        }
    }
    links
}

/// How the states and the collected values are shared among the channels.
pub(super) struct Owners {
    /// The axes by which channels are numbered.
    pub sizes: Shape,
    /// For each state and then each collected value: its shape, and which of those each axis is.
    shares: Vec<(Shape, Vec<Option<usize>>)>,
}

/// One thread's elements of a value, and whether it is the one that writes them, as WGSL.
struct Share {
    positions: Vec<Position>,
    is_owner: String,
}

/// An element of a state that a thread keeps in a register.
struct Kept {
    /// Among the states.
    state: usize,
    position: Position,
    register: Number,
    is_owner: String,
}

impl Owners {
    /// Channels are the independent axes of the state that is `multiplied` before the rest of the
    /// step, or else of the largest.
    pub fn new(scan: &Scan, step: &Step, multiplied: Option<usize>) -> Self {
        let graph = &*scan.step;
        let targets = targets(scan);
        let links = links(scan, step, &targets, multiplied.is_some());
        // A state that changes comes first, then what is collected, and then size decides.
        let importance = |&at: &usize| {
            let changes = step.states.get(at).map(|state| state.changes());
            let count: usize = shape_of(graph, targets[at]).iter().product();
            (changes == Some(true), changes.is_none(), count)
        };
        let leader = multiplied.or((0..targets.len()).max_by_key(importance));

        let mut sizes = Shape::new();
        let mut chosen: HashMap<Axis, usize> = HashMap::new();
        if let Some(leader) = leader.map(|at| targets[at]) {
            let sets = links.independent(graph, leader);
            for (&set, size) in sets.iter().zip(shape_of(graph, leader)) {
                let is_once = sets.iter().filter(|&&other| other == set).count() == 1;
                if let Some(set) = set.filter(|_| is_once) {
                    chosen.insert(set, sizes.len());
                    sizes.push(size);
                }
            }
        }
        let share = |&target: &ValueId| {
            let shape = shape_of(graph, target);
            let sets = links.independent(graph, target);
            let mut axes = vec![None; shape.len()];
            for (axis, set) in sets.iter().enumerate() {
                let own = set.and_then(|set| chosen.get(&set).copied());
                axes[axis] = own.filter(|_| !axes.contains(&own));
            }
            // An independent axis that meets none of the leader's can go with any of its size.
            for (axis, set) in sets.iter().enumerate() {
                let fits = |&it: &usize| sizes[it] == shape[axis] && !axes.contains(&Some(it));
                if let Some(set) = set.filter(|set| !chosen.contains_key(set)) {
                    axes[axis] = (0..sizes.len()).find(fits);
                    chosen.extend(axes[axis].map(|own| (set, own)));
                }
            }
            (shape, axes)
        };
        let shares = targets.iter().map(share).collect();
        Self { sizes, shares }
    }

    pub fn channels(&self) -> usize {
        self.sizes.iter().product()
    }

    /// A channel's index on each axis.
    pub fn indices(&self, channel: usize) -> Vec<usize> {
        let strides = Layout::dense(&self.sizes).strides;
        let index = |(stride, size): (isize, &usize)| channel / stride as usize % size;
        strides.into_iter().zip(&self.sizes).map(index).collect()
    }

    /// `None` if a thread would have more than `most` elements.
    fn share(&self, target: usize, variables: &[Variable], most: usize) -> Option<Share> {
        let (shape, axes) = &self.shares[target];
        let mut own = Layout::dense(shape);
        let mut first = Position::default();
        for (axis, variable) in axes.iter().enumerate() {
            if let Some(variable) = *variable {
                first = first.plus(&variables[variable].into(), own.strides[axis]);
                own.shape[axis] = 1;
            }
        }
        let spare = (0..variables.len()).filter(|&it| !axes.contains(&Some(it)));
        let tests: Vec<_> = spare.map(|it| format!("{} == 0u", variables[it])).collect();
        let position = |offset: usize| first.clone().shifted(offset as isize);
        (own.count() <= most).then(|| Share {
            positions: own.positions_from(0).map(position).collect(),
            is_owner: if tests.is_empty() {
                "true".into()
            } else {
                tests.join(" && ")
            },
        })
    }

    /// The variables of a thread's channel. Without a product, a workgroup has neighbouring channels.
    fn variables(&self, writer: &mut Writer, after_product: bool) -> Vec<Variable> {
        let strides = Layout::dense(&self.sizes).strides;
        let variable = |(stride, &size): (isize, &usize)| {
            let is_uniform = !after_product && (stride as usize).is_multiple_of(MAP_THREADS);
            let channel = if is_uniform {
                "first_channel"
            } else {
                "channel"
            };
            writer.given(size, &format!("{channel} / {stride}u % {size}u"))
        };
        strides.into_iter().zip(&self.sizes).map(variable).collect()
    }

    /// Gives a thread's elements of the states that change a register each, unless they exceed `most`.
    fn keep_states(
        &self,
        step: &Step,
        writer: &mut Writer,
        variables: &[Variable],
        most: usize,
    ) -> Option<Vec<Kept>> {
        let mut kept = Vec::new();
        for (at, state) in step.states.iter().enumerate().filter(|it| it.1.changes()) {
            let share = self.share(at, variables, most - kept.len())?;
            let mut home = HashMap::new();
            for position in share.positions {
                let register = writer.register();
                home.insert(position.clone(), register);
                kept.push(Kept {
                    state: at,
                    position,
                    register,
                    is_owner: share.is_owner.clone(),
                });
            }
            writer.homes.insert(state.value, Home::Registers(home));
        }
        Some(kept)
    }

    /// The lines that store a thread's elements of what is collected, at most `most` of each value.
    fn write_stores(
        &self,
        step: &Step,
        writer: &mut Writer,
        variables: &[Variable],
        most: usize,
    ) -> Option<Vec<String>> {
        let mut stores = Vec::new();
        for (at, &value) in step.collected.iter().enumerate() {
            let share = self.share(step.states.len() + at, variables, most)?;
            let row = Writer::row_start(step.rows.len() + at);
            for position in &share.positions {
                let number = writer.element(value, position)?;
                let store = format!("collected[{row} + {position}] = {number};");
                stores.push(format!("if {} {{ {store} }}", share.is_owner));
            }
        }
        writer.work.statements += stores.len();
        Some(stores)
    }

    /// Writes a thread's step, unless it needs another thread's elements or more than `max_registers`.
    pub fn write(
        &self,
        step: &Step,
        writer: &mut Writer,
        multiplied: Option<usize>,
        max_registers: usize,
    ) -> Option<ChannelStep> {
        let variables = self.variables(writer, multiplied.is_some());
        writer.begin_steps();
        let kept = self.keep_states(step, writer, &variables, max_registers)?;
        let mut registers = Vec::new();
        // Chunks need the slope of every register, so after one without there is no use in more.
        let mut may_chunk = multiplied.is_none();
        for own in &kept {
            let state = &step.states[own.state];
            let next = writer.element(state.next, &own.position)?;
            let slope = may_chunk
                .then(|| writer.slope(next, own.register))
                .flatten();
            may_chunk = slope.is_some();
            let in_record = own.position.clone().shifted(state.offset as isize);
            registers.push(Register {
                position: in_record.to_string(),
                is_owner: own.is_owner.clone(),
                name: own.register.to_string(),
                next: next.to_string(),
                slope: slope.as_ref().map(Number::to_string),
            });
        }
        let stores = self.write_stores(step, writer, &variables, max_registers)?;
        // The loop over the steps ends first, and then the function around it.
        let lines = writer.take_lines();
        let setup = writer.take_lines();
        Some(ChannelStep {
            row_buffers: writer.operands.row_buffer_count(),
            channels: self.channels(),
            setup,
            lines,
            stores,
            registers,
            multiplied: kept.iter().position(|it| Some(it.state) == multiplied),
        })
    }
}
