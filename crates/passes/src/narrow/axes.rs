//! Finds the batch axis of each value in a loop, and proves that the body keeps the examples apart.
//!
//! Axes that an operator keeps in step are linked. The batch is all that is linked to the axis of
//! the active flags, so it does not matter what other axes happen to have the same size.

use std::collections::HashMap;

use unspool_ir::{AxisUse, Graph, Lanes, Node, Op, Reduction, ValueId};

/// An axis of a value.
type Place = (ValueId, usize);

/// The batch axis of each value that has one.
pub(super) type BatchAxes = HashMap<ValueId, usize>;

struct Links<'g> {
    graph: &'g Graph,
    neighbours: HashMap<Place, Vec<Place>>,
}

impl Links<'_> {
    fn link(&mut self, a: Place, b: Place) {
        self.neighbours.entry(a).or_default().push(b);
        self.neighbours.entry(b).or_default().push(a);
    }

    /// Links each axis of each value to that of its counterpart, `shift` places later.
    fn pair(&mut self, values: &[ValueId], counterparts: &[ValueId], shift: usize) {
        for (&value, &other) in values.iter().zip(counterparts) {
            let rank = self.graph.shape(value).len();
            let other_rank = self.graph.shape(other).len().saturating_sub(shift);
            for axis in 0..rank.max(other_rank) {
                self.link((value, axis), (other, axis + shift));
            }
        }
    }

    fn add(&mut self, node: &Node) {
        if let Some(parts) = node.as_loop() {
            for values in [parts.initial, parts.next, parts.finals] {
                self.pair(parts.params, values, 0);
            }
            return self.pair(parts.rows, parts.stacks, 1);
        } else if node.op == Op::If {
            for side in &node.blocks {
                self.pair(&side.results, &node.outputs, 0);
            }
            return;
        }
        let (&first, others) = node.outputs.split_first().expect("it has a result");
        for (operand, &input) in node.inputs.iter().enumerate() {
            for axis in 0..self.graph.shape(input).len() {
                if let AxisUse::Kept(to) = self.graph.axis_use(node, operand, axis) {
                    self.link((input, axis), (first, to));
                }
            }
        }
        for &other in others {
            match &node.op {
                Op::Recurrent(layer) => {
                    self.link((first, layer.time_and_batch_axes().1), (other, 1));
                }
                _ => self.pair(&[first], &[other], 0),
            }
        }
    }

    /// The axes that are linked to `seed`, unless that is two of one value, or one that it lacks.
    fn reached_from(mut self, seed: Place) -> Option<BatchAxes> {
        let mut axes = BatchAxes::new();
        let mut pending = vec![seed];
        while let Some((value, axis)) = pending.pop() {
            if *axes.entry(value).or_insert(axis) != axis || axis >= self.graph.shape(value).len() {
                return None;
            }
            pending.extend(self.neighbours.remove(&(value, axis)).unwrap_or_default());
        }
        Some(axes)
    }
}

/// The reduction that a node makes over the batch, if it is one that finished examples can be
/// without effect on. Whether they are is for [`super::finished`] to prove.
pub(super) fn total(axes: &BatchAxes, node: &Node) -> Option<Reduction> {
    let Op::Lanes(along, Lanes::Reduce(reduction @ (Reduction::Sum | Reduction::Max))) = node.op
    else {
        return None;
    };
    (axes.get(&node.inputs[0]) == Some(&along)).then_some(reduction)
}

/// The batch axes in `repeat`, given a vector with an element for each example. `None` unless each
/// node of the body is a [`total`], or gives for some examples what it gives them among all.
pub(super) fn batch_axes(graph: &Graph, repeat: &Node, vector: ValueId) -> Option<BatchAxes> {
    let parts = repeat.loop_parts();
    let nodes = parts.body.all_nodes();
    let mut links = Links {
        graph,
        neighbours: HashMap::new(),
    };
    links.pair(parts.params, parts.initial, 0);
    links.pair(parts.params, parts.next, 0);
    nodes.iter().for_each(|node| links.add(node));
    let axes = links.reached_from((vector, 0))?;

    // An axis that is kept may yet be one of size 1, which broadcasts.
    let count = &graph.shape(vector)[0];
    let is_whole = |value| {
        let axis = axes.get(&value);
        axis.is_none_or(|&axis| graph.shape(value)[axis] == *count)
    };
    let keeps_apart = |node: &Node| {
        if let Some(inner) = node.as_loop() {
            return inner.stacks.iter().all(|it| axes.get(it) != Some(&0));
        } else if node.op == Op::If {
            return true;
        }
        let mut is_inherited = false;
        for (operand, input) in node.inputs.iter().enumerate() {
            match axes.get(input).map(|&it| graph.axis_use(node, operand, it)) {
                None | Some(AxisUse::Measured | AxisUse::Checked) => {}
                Some(AxisUse::Kept(_)) => is_inherited = true,
                Some(AxisUse::Mixed) if total(&axes, node).is_some() => {}
                Some(_) => return false,
            }
        }
        is_inherited
            || !axes.contains_key(&node.outputs[0])
            || matches!(node.op, Op::Undefined { .. })
            || node.op == Op::Expand && is_whole(node.outputs[0])
    };
    let holds = repeat.reads().all(is_whole) && nodes.into_iter().all(keeps_apart);
    holds.then_some(axes)
}
