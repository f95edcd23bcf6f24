//! Turns the graph of a scan's step into a [`Step`].

use std::collections::HashMap;

use unspool_ir::{
    Binary, DType, Graph, Lanes, Layout, Node, Op, Reduction, Scan, Shape, Tensor, ValueId,
    resolve_index,
};
use unspool_runtime::Function;

use super::step::{Id, Source, Step, Viewed};
use crate::kernels::operands::axis_last;

pub(super) fn shape_of(graph: &Graph, value: ValueId) -> Shape {
    let sizes = graph.ty(value).tensor().and_then(|ty| ty.sizes());
    sizes.expect("a step's sizes are fixed")
}

/// Fails with the end of a sentence about the loop.
pub(super) fn lower(scan: &Scan) -> Result<Step, String> {
    let graph = &*scan.step;
    let mut lowering = Lowering {
        graph,
        step: Step::default(),
        ids: HashMap::new(),
    };
    for (at, &param) in graph.body.params.iter().enumerate() {
        let count = shape_of(graph, param).iter().product();
        let id = lowering.step.add_input(at < scan.states, count);
        lowering.ids.insert(param, id);
    }
    for node in &graph.body.nodes {
        let id = lowering.node(node);
        let id = id.ok_or_else(|| format!("no kernel of a compiled loop has {node}"))?;
        lowering.ids.insert(node.outputs[0], id);
    }
    let results = graph.body.results.iter();
    let mut results: Vec<_> = results.map(|&it| lowering.get(it).id).collect();
    let mut step = lowering.step;
    step.collected = results.split_off(scan.states);
    for (state, next) in step.states.iter_mut().zip(results) {
        state.next = next;
    }
    Ok(step)
}

struct Lowering<'a> {
    graph: &'a Graph,
    step: Step,
    ids: HashMap<ValueId, Id>,
}

impl<'a> Lowering<'a> {
    fn constant(&self, value: ValueId) -> Option<&'a Tensor> {
        Some(&self.graph.constant(value)?.tensor)
    }

    fn get(&mut self, value: ValueId) -> Viewed {
        let constant = self.constant(value);
        let define = || {
            self.step
                .constant(constant.expect("operands come first").clone())
        };
        let id = *self.ids.entry(value).or_insert_with(define);
        Viewed {
            id,
            layout: Layout::dense(&shape_of(self.graph, value)),
        }
    }

    fn broadcast(&mut self, value: ValueId, shape: &[usize]) -> Id {
        let x = self.get(value);
        self.step.view(x.id, x.layout.broadcast(shape))
    }

    /// The sum of a product and a constant for each of its columns, as a product.
    fn biased(&mut self, sums: ValueId, bias: ValueId, shape: &[usize]) -> Option<Id> {
        let tensor = self.constant(bias)?;
        let id = *self.ids.get(&sums)?;
        let mut product = self.step.product(id)?.clone();
        let count = self.step.count(id);
        let is_by_column = tensor.len() == product.columns
            && tensor.shape().last() == Some(&product.columns)
            && shape.iter().product::<usize>() == count;
        if !is_by_column || product.bias.is_some() {
            return None;
        }
        product.bias = Some(tensor.clone());
        let bias = self.broadcast(bias, shape);
        product.plain = self.step.binary(Binary::Add, product.plain, bias);
        Some(self.step.add(Source::Product(Box::new(product)), count))
    }

    fn elementwise(&mut self, function: Function, node: &Node, shape: &[usize]) -> Id {
        if let (Function::Binary(Binary::Add), &[a, b]) = (function, &node.inputs[..])
            && let Some(sum) = self
                .biased(a, b, shape)
                .or_else(|| self.biased(b, a, shape))
        {
            return sum;
        }
        let inputs = node.inputs.iter();
        let operands: Vec<_> = inputs.map(|&it| self.broadcast(it, shape)).collect();
        if function == Function::Cast && node.op != Op::Cast(DType::Bool) {
            return operands[0];
        }
        let count = shape.iter().product();
        self.step.add(Source::Map(function, operands), count)
    }

    fn matmul(&mut self, node: &Node, transposed: [bool; 2], shape: &[usize]) -> Id {
        let [a, b] = [0, 1].map(|at| self.get(node.inputs[at]).matrices(transposed[at]));
        if let Some(weights) = self.constant(node.inputs[1])
            && let Some(id) = self.step.weighted(&a, weights, transposed[1], shape)
        {
            return id;
        }
        // With the weights on the left, the product is made transposed.
        let flipped = Layout::dense(shape).matrices(true).shape;
        let left = b.matrices(true);
        if let Some(weights) = self.constant(node.inputs[0])
            && let Some(id) = self.step.weighted(&left, weights, !transposed[0], &flipped)
        {
            return self.step.view(id, Layout::dense(&flipped).matrices(true));
        }
        self.step.dot(&a, &b, shape)
    }

    fn lanes(&mut self, input: ValueId, axis: usize, function: Lanes) -> Option<Id> {
        let Viewed { id: x, layout } = self.get(input);
        let order = axis_last(layout.shape.len(), axis);
        let length = layout.shape[axis];
        let by_lane = layout.permuted(order.iter().copied());
        let as_given = Layout::dense(&by_lane.shape).unpermuted(&order);
        let x = self.step.view(x, by_lane);
        let are_flags = self.graph.ty(input).dtype() == Some(DType::Bool);
        let result = match function {
            Lanes::Reduce(Reduction::Sum) if are_flags => {
                return Some(self.step.reduce(Reduction::Max, x, length));
            }
            Lanes::Reduce(reduction) => return Some(self.step.reduce(reduction, x, length)),
            Lanes::Softmax { log } => self.step.softmax(x, length, log),
            Lanes::Normalize { epsilon } => self.step.normalize(x, length, epsilon.0),
            Lanes::ArgBest { .. } | Lanes::TopK { .. } | Lanes::CumSum => return None,
        };
        Some(self.step.view(result, as_given))
    }

    fn concat(&mut self, node: &Node, axis: usize, shape: &[usize]) -> Id {
        let part = |&input: &ValueId| {
            let x = self.get(input);
            (x.id, x.layout.shape[axis..].iter().product())
        };
        let parts = node.inputs.iter().map(part).filter(|&(_, run)| run > 0);
        let source = Source::Concat(parts.collect());
        self.step.add(source, shape.iter().product())
    }

    fn node(&mut self, node: &Node) -> Option<Id> {
        let graph = self.graph;
        let shape = shape_of(graph, node.outputs[0]);
        let scalar = |at: usize| graph.integer(node.inputs[at]).unwrap_or(0);
        if let Some(function) = Function::of(&node.op) {
            return Some(self.elementwise(function, node, &shape));
        }
        if let Op::MatMul {
            transpose_a,
            transpose_b,
        } = node.op
        {
            return Some(self.matmul(node, [transpose_a, transpose_b], &shape));
        }
        if let Op::Concat(axis) = node.op {
            return Some(self.concat(node, axis, &shape));
        }
        if let Op::Lanes(axis, function) = node.op {
            return self.lanes(node.inputs[0], axis, function);
        }
        let Viewed { id: x, layout } = self.get(*node.inputs.first()?);
        let view = if let Op::Gather(axis) = node.op {
            layout.at(axis, resolve_index(scalar(1), layout.shape[axis]).ok()?)
        } else {
            layout.view(&node.op, &shape, scalar)?
        };
        Some(self.step.view(x, view))
    }
}
