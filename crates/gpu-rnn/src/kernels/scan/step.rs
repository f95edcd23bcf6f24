//! A scan's step in the few terms from which its kernels are written. A value here has no shape: its
//! elements are numbered in row-major order, and its booleans are 0 and 1.

use std::collections::HashMap;

use unspool_ir::{
    Binary, DType, Graph, Lanes, Layout, Node, Op, Reduction, Scan, Shape, Tensor, Unary, ValueId,
    resolve_index,
};
use unspool_runtime::Function;

use crate::kernels::operands::axis_last;

/// A reduction to no more results than this is made in parts, so that more threads share it.
const FEW_RESULTS: usize = 32;
/// Weights up to this size are laid out again for the kernels that read them one by one.
const SMALL_WEIGHTS: usize = 1 << 18;

/// A value's place in [`Step::values`], which is after those of its operands.
pub(super) type Id = usize;

/// Dense `[matrices, rows, depth]` times constant weights.
#[derive(Clone)]
pub(super) struct Product {
    /// A [`Source::Copy`].
    pub left: Id,
    pub weights: Tensor,
    pub transposed: bool,
    /// One for each column.
    pub bias: Option<Tensor>,
    pub matrices: usize,
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
    /// The same elements, as a plain reduction.
    pub plain: Id,
}

impl Product {
    /// The weights as `[matrices, depth, columns]`.
    pub fn layout(&self) -> Layout {
        let shape = Layout::dense(&[self.matrices, self.depth, self.columns]);
        Layout::dense(&shape.matrices(self.transposed).shape).matrices(self.transposed)
    }
}

pub(super) enum Source {
    /// One of [`Step::states`].
    State(usize),
    /// The step's row of one of the sequences.
    Row(usize),
    Constant(Tensor),
    /// Some elements of another value.
    View(Id, Layout),
    /// All of them, in a value that may be stored apart.
    Copy(Id),
    /// A function of equally large values.
    Map(Function, Vec<Id>),
    /// Combines each run of this many elements.
    Reduce(Reduction, Id, usize),
    /// A run of each value in turn, again and again. Each has the length of its runs.
    Concat(Vec<(Id, usize)>),
    Product(Box<Product>),
}

pub(super) struct Value {
    pub source: Source,
    pub count: usize,
}

pub(super) struct State {
    pub value: Id,
    pub next: Id,
    /// Where it is in a sequence's record.
    pub offset: usize,
}

impl State {
    pub fn changes(&self) -> bool {
        self.next != self.value
    }
}

#[derive(Default)]
pub(super) struct Step {
    pub values: Vec<Value>,
    pub states: Vec<State>,
    pub rows: Vec<Id>,
    pub collected: Vec<Id>,
    /// The floats of all the states of one sequence.
    pub record: usize,
}

pub(super) fn shape_of(graph: &Graph, value: ValueId) -> Shape {
    let sizes = graph.ty(value).tensor().and_then(|ty| ty.sizes());
    sizes.expect("a step's sizes are fixed")
}

impl Step {
    pub fn new(scan: &Scan) -> Result<Self, String> {
        let graph = &*scan.step;
        let mut lowering = Lowering {
            graph,
            step: Self::default(),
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
        let mut results: Vec<_> = results.map(|&it| lowering.get(it).0).collect();
        let mut step = lowering.step;
        step.collected = results.split_off(scan.states);
        for (state, next) in step.states.iter_mut().zip(results) {
            state.next = next;
        }
        Ok(step)
    }

    pub fn count(&self, id: Id) -> usize {
        self.values[id].count
    }

    pub fn product(&self, id: Id) -> Option<&Product> {
        let Source::Product(product) = &self.values[id].source else {
            return None;
        };
        Some(product)
    }

    /// The state that is all of a product's left operand, if one that changes is.
    pub fn multiplied_state(&self, product: &Product) -> Option<usize> {
        let Source::Copy(left) = self.values[product.left].source else {
            return None;
        };
        let mut states = self.states.iter();
        states.position(|state| state.value == left && state.changes())
    }

    fn add(&mut self, source: Source, count: usize) -> Id {
        self.values.push(Value { source, count });
        self.values.len() - 1
    }

    fn add_input(&mut self, is_state: bool, count: usize) -> Id {
        if !is_state {
            let row = self.add(Source::Row(self.rows.len()), count);
            self.rows.push(row);
            return row;
        }
        let value = self.add(Source::State(self.states.len()), count);
        self.states.push(State {
            value,
            next: value,
            offset: self.record,
        });
        self.record += count;
        value
    }

    fn constant(&mut self, tensor: Tensor) -> Id {
        let count = tensor.len();
        self.add(Source::Constant(tensor), count)
    }

    fn view(&mut self, x: Id, layout: Layout) -> Id {
        let count = layout.count();
        if layout.is_dense() && count == self.count(x) {
            return x;
        }
        self.add(Source::View(x, layout), count)
    }

    /// Each element `times` in a row.
    fn repeated(&mut self, x: Id, times: usize) -> Id {
        self.view(x, Layout::dense(&[self.count(x)]).with_axis(1, times, 0))
    }

    fn unary(&mut self, function: Unary, x: Id) -> Id {
        self.add(
            Source::Map(Function::Unary(function), vec![x]),
            self.count(x),
        )
    }

    fn binary(&mut self, function: Binary, a: Id, b: Id) -> Id {
        self.add(
            Source::Map(Function::Binary(function), vec![a, b]),
            self.count(a),
        )
    }

    /// A number, as often as `like` has elements.
    fn filled(&mut self, number: f32, like: Id) -> Id {
        let single = self.constant(Tensor::from(vec![number]));
        self.repeated(single, self.count(like))
    }

    fn reduce(&mut self, reduction: Reduction, x: Id, length: usize) -> Id {
        let results = self.count(x) / length;
        let parts = if length < 256 { 8 } else { 32 };
        if results > FEW_RESULTS || length < 8 * parts {
            return self.add(Source::Reduce(reduction, x, length), results);
        }
        let (each, rest) = (length / parts, length % parts);
        let lanes = Layout::dense(&[results, length]);
        let interleaved = lanes
            .narrowed(1, 0, parts)
            .with_axis(2, each, parts as isize);
        let shares = self.view(x, interleaved);
        let mut partial = self.add(Source::Reduce(reduction, shares, each), results * parts);
        if rest > 0 {
            let tail = self.view(x, lanes.narrowed(1, length - rest, rest));
            let both = Source::Concat(vec![(partial, parts), (tail, rest)]);
            partial = self.add(both, results * (parts + rest));
        }
        self.add(Source::Reduce(reduction, partial, parts + rest), results)
    }

    fn mean(&mut self, x: Id, length: usize) -> Id {
        let sum = self.reduce(Reduction::Sum, x, length);
        let divisor = self.filled(length as f32, sum);
        self.binary(Binary::Div, sum, divisor)
    }

    /// Combines each element with the one number that its lane has in `of_lanes`.
    fn with_lanes(&mut self, function: Binary, x: Id, of_lanes: Id) -> Id {
        let repeated = self.repeated(of_lanes, self.count(x) / self.count(of_lanes));
        self.binary(function, x, repeated)
    }

    // Here and in `softmax` a difference is made twice, which costs less than storing it.
    fn normalize(&mut self, x: Id, length: usize, epsilon: f32) -> Id {
        let mean = self.mean(x, length);
        let centred = self.with_lanes(Binary::Sub, x, mean);
        let squares = self.binary(Binary::Mul, centred, centred);
        let variance = self.mean(squares, length);
        let [epsilon, one] = [epsilon, 1.0].map(|number| self.filled(number, mean));
        let widened = self.binary(Binary::Add, variance, epsilon);
        let deviation = self.unary(Unary::Sqrt, widened);
        let scale = self.binary(Binary::Div, one, deviation);
        let centred = self.with_lanes(Binary::Sub, x, mean);
        self.with_lanes(Binary::Mul, centred, scale)
    }

    fn softmax(&mut self, x: Id, length: usize, log: bool) -> Id {
        let largest = self.reduce(Reduction::Max, x, length);
        let shifted = self.with_lanes(Binary::Sub, x, largest);
        let powers = self.unary(Unary::Exp, shifted);
        let sum = self.reduce(Reduction::Sum, powers, length);
        if !log {
            return self.with_lanes(Binary::Div, powers, sum);
        }
        let log_sum = self.unary(Unary::Log, sum);
        let shifted = self.with_lanes(Binary::Sub, x, largest);
        self.with_lanes(Binary::Sub, shifted, log_sum)
    }

    /// The matrix product of two views, whose result has this shape.
    fn dot(&mut self, a: (Id, &Layout), b: (Id, &Layout), shape: &[usize]) -> Id {
        let [a_rank, b_rank] = [a.1, b.1].map(|layout| layout.shape.len());
        let depth = a.1.shape[a_rank - 1];
        let all: Shape = shape.iter().copied().chain([depth]).collect();
        let columns = b.1.matrices(true).with_axis(b_rank - 2, 1, 0);
        let a = self.view(a.0, a.1.with_axis(a_rank - 1, 1, 0).broadcast(&all));
        let b = self.view(b.0, columns.broadcast(&all));
        let products = self.binary(Binary::Mul, a, b);
        self.reduce(Reduction::Sum, products, depth)
    }

    /// The same with constant weights, unless they are repeated over only some of the result's stack.
    fn weighted(
        &mut self,
        a: (Id, &Layout),
        (weights, transposed): (&Tensor, bool),
        shape: &[usize],
    ) -> Option<Id> {
        let (&columns, row_shape) = shape.split_last()?;
        let depth = *a.1.shape.last()?;
        let matrices = weights.len() / (depth * columns);
        if matrices > 1 && matrices != shape[..shape.len() - 2].iter().product() {
            return None;
        }
        let rows = row_shape.iter().product::<usize>() / matrices;
        let left_shape: Shape = row_shape.iter().copied().chain([depth]).collect();
        let left = self.view(a.0, a.1.broadcast(&left_shape));
        let mut product = Product {
            left: self.add(Source::Copy(left), self.count(left)),
            weights: weights.clone(),
            transposed,
            bias: None,
            matrices,
            rows,
            depth,
            columns,
            plain: 0,
        };
        let mut layout = product.layout();
        let mut weights = weights.clone();
        if weights.len() <= SMALL_WEIGHTS {
            // Neighbouring threads take neighbouring columns.
            weights = layout.read(&weights);
            layout = Layout::dense(&layout.shape);
        }
        let right = self.constant(weights);
        product.plain = self.dot(
            (product.left, &Layout::dense(&[matrices, rows, depth])),
            (right, &layout),
            &[matrices, rows, columns],
        );
        Some(self.add(
            Source::Product(Box::new(product)),
            matrices * rows * columns,
        ))
    }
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

    fn get(&mut self, value: ValueId) -> (Id, Layout) {
        let constant = self.constant(value);
        let define = || {
            self.step
                .constant(constant.expect("operands come first").clone())
        };
        let id = *self.ids.entry(value).or_insert_with(define);
        (id, Layout::dense(&shape_of(self.graph, value)))
    }

    fn broadcast(&mut self, value: ValueId, shape: &[usize]) -> Id {
        let (x, layout) = self.get(value);
        self.step.view(x, layout.broadcast(shape))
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
        let [(a, a_layout), (b, b_layout)] = [0, 1].map(|at| {
            let (x, layout) = self.get(node.inputs[at]);
            (x, layout.matrices(transposed[at]))
        });
        if let Some(weights) = self.constant(node.inputs[1])
            && let Some(id) = self
                .step
                .weighted((a, &a_layout), (weights, transposed[1]), shape)
        {
            return id;
        }
        let flipped = Layout::dense(shape).matrices(true).shape;
        let left = (b, &b_layout.matrices(true));
        if let Some(weights) = self.constant(node.inputs[0])
            && let Some(id) = self
                .step
                .weighted(left, (weights, !transposed[0]), &flipped)
        {
            return self.step.view(id, Layout::dense(&flipped).matrices(true));
        }
        self.step.dot((a, &a_layout), (b, &b_layout), shape)
    }

    fn lanes(&mut self, input: ValueId, axis: usize, function: Lanes) -> Option<Id> {
        let (x, layout) = self.get(input);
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
            let (x, layout) = self.get(input);
            (x, layout.shape[axis..].iter().product())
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
        let (x, layout) = self.get(*node.inputs.first()?);
        let view = if let Op::Gather(axis) = node.op {
            layout.at(axis, resolve_index(scalar(1), layout.shape[axis]).ok()?)
        } else {
            layout.view(&node.op, &shape, scalar)?
        };
        Some(self.step.view(x, view))
    }
}
