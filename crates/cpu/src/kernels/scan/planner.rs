//! Turns a scan's step into a [`Plan`], with every index worked out beforehand. Views cost nothing.

use std::collections::HashMap;
use std::sync::Arc;

use unspool_ir::{
    Binary, DType, Graph, Lanes, Layout, Node, Op, Reduction, Result, Scan, Shape, Tensor, ValueId,
    bail, resolve_index,
};
use unspool_runtime::Function;

use super::instruction::{Access, Instruction, Kind, Place, Walk};
use super::plan::{Plan, State};
use crate::context::PackedWeights;
use crate::kernels::matmul::Matrices;
use crate::memory::view_of;
use crate::panels::{Panels, Recipe};

/// A last axis shorter than this gives way to a much longer one, so that runs fill vectors.
const SHORT_AXIS: usize = 32;
/// The elements of all the values of one step. Its tables and registers grow with them, and all are held
/// at once, where a plain loop frees each value after its use.
const MAX_ELEMENTS: usize = 1 << 26;

/// Says why the CPU would not run a scan well, as the end of a sentence about its loop.
pub fn check_scan(scan: &Scan) -> Result<(), String> {
    let step = &*scan.step;
    let elements = |node: &Arc<Node>| shape_of(step, node.outputs[0]).iter().product::<usize>();
    let all = step.body.nodes.iter().map(elements);
    if all.fold(0, usize::saturating_add) > MAX_ELEMENTS {
        return Err(format!("one step holds more than {MAX_ELEMENTS} numbers"));
    }
    Ok(())
}

pub(in crate::kernels) fn plan(scan: &Scan, packed: &PackedWeights) -> Result<Plan> {
    let step = &*scan.step;
    let has_weights = |node: &Arc<Node>| {
        let is_constant = |&input: &ValueId| step.constant(input).is_some();
        matches!(node.op, Op::MatMul { .. }) && node.inputs.iter().any(is_constant)
    };
    let mut planner = Planner {
        step,
        plan: Plan::default(),
        values: HashMap::new(),
        weights: vec![],
        keeps_order: step.body.nodes.iter().any(has_weights),
    };
    let (states, rows) = step.body.params.split_at(scan.states);
    states.iter().for_each(|&param| planner.add_state(param));
    rows.iter().for_each(|&param| planner.add_row(param));
    for node in &step.body.nodes {
        let result = planner.node(node)?;
        planner.values.insert(node.outputs[0], result);
    }
    let (next, collected) = step.body.results.split_at(scan.states);
    planner.close_states(next);
    collected.iter().for_each(|&row| planner.collect(row));

    let mut plan = planner.plan;
    for (tensor, transposed) in planner.weights {
        plan.weights.push(pack(packed, &tensor, transposed)?);
    }
    plan.share_registers();
    Ok(plan)
}

fn pack(packed: &PackedWeights, tensor: &Tensor, transposed: bool) -> Result<Arc<[Panels]>> {
    let as_bytes = false;
    let view = view_of(tensor);
    let pack = || {
        Ok(Matrices::new(&view, transposed, as_bytes)
            .pack_all()?
            .into())
    };
    let recipe = Recipe::Matrices {
        transposed,
        as_bytes,
    };
    packed.0.get(recipe, &[tensor], pack)
}

struct Planner<'a> {
    step: &'a Graph,
    plan: Plan,
    values: HashMap<ValueId, Access>,
    /// The constant of each product, and whether it is transposed.
    weights: Vec<(Tensor, bool)>,
    /// A product with weights wants rows as they are, so then no value is rearranged.
    keeps_order: bool,
}

fn shape_of(step: &Graph, value: ValueId) -> Shape {
    let sizes = step.ty(value).tensor().and_then(|ty| ty.sizes());
    sizes.expect("a step's sizes are fixed")
}

fn row_major(rank: usize) -> Shape {
    (0..rank).collect()
}

/// Dense, with its axes in memory in `order`.
fn dense_in(shape: &[usize], order: &[usize]) -> Layout {
    let stored: Shape = order.iter().map(|&axis| shape[axis]).collect();
    Layout::dense(&stored).unpermuted(order)
}

impl Planner<'_> {
    /// The order in memory of a new value's axes.
    fn order_for(&self, shape: &[usize]) -> Shape {
        let mut order = row_major(shape.len());
        let last = shape.iter().rfind(|&&size| size > 1).copied().unwrap_or(1);
        let longest = (0..shape.len()).max_by_key(|&axis| shape[axis]);
        if let Some(longest) = longest
            && !self.keeps_order
            && last < SHORT_AXIS
            && shape[longest] >= 4 * last
        {
            order.remove(longest);
            order.push(longest);
        }
        order
    }

    fn fresh(&mut self, shape: &[usize], order: &[usize]) -> Access {
        self.plan.registers.push(shape.iter().product());
        Access {
            place: Place::Register(self.plan.registers.len() - 1),
            layout: dense_in(shape, order),
        }
    }

    fn constant(&mut self, tensor: Tensor, layout: Layout) -> Access {
        self.plan.constants.push(tensor.cast(DType::F32));
        let place = Place::Constant(self.plan.constants.len() - 1);
        Access { place, layout }
    }

    fn get(&mut self, value: ValueId) -> Access {
        if let Some(access) = self.values.get(&value) {
            return access.clone();
        }
        let constant = self.step.constant(value).expect("operands are defined");
        let layout = Layout::dense(constant.tensor.shape());
        let access = self.constant(constant.tensor.clone(), layout);
        self.values.insert(value, access.clone());
        access
    }

    fn emit(&mut self, kind: Kind, result: &Access, operands: &[Access]) {
        if result.layout.count() == 0 {
            return;
        }
        self.plan.instructions.push(Instruction {
            kind,
            walk: Walk::new(result, operands),
        });
    }

    fn copied(&mut self, x: &Access, order: &[usize]) -> Access {
        let copy = self.fresh(&x.layout.shape, order);
        self.emit(Kind::Copy, &copy, std::slice::from_ref(x));
        copy
    }

    /// `x`, such that its elements are neighbours or all one along the last long axis of `order`.
    fn runnable(&mut self, x: Access, order: &[usize]) -> Access {
        let shape = x.layout.shape.clone();
        let inner = order.iter().rfind(|&&axis| shape[axis] > 1);
        if inner.is_none_or(|&axis| matches!(x.layout.strides[axis], 0 | 1)) {
            return x;
        }
        // What a broadcast repeats is copied only once.
        let mut distinct = x.layout.clone();
        for (size, &stride) in distinct.shape.iter_mut().zip(&x.layout.strides) {
            *size = if stride == 0 { 1 } else { *size };
        }
        let copy = match x.place {
            Place::Register(_) => self.copied(&x.viewed(distinct), order),
            Place::Constant(index) => {
                let stored = distinct.permuted(order.iter().copied());
                let tensor = stored.read(&self.plan.constants[index]);
                self.constant(tensor, dense_in(&distinct.shape, order))
            }
        };
        copy.viewed(copy.layout.broadcast(&shape))
    }

    /// The register that is all of `x` in this layout, which is a copy's if there is none.
    fn whole(&mut self, x: &Access, layout: &Layout) -> usize {
        let is_same =
            |axis: usize| layout.shape[axis] == 1 || x.layout.strides[axis] == layout.strides[axis];
        match x.place {
            Place::Register(register)
                if self.plan.registers[register] == layout.count()
                    && (0..layout.shape.len()).all(is_same) =>
            {
                register
            }
            _ => self.copied(x, &layout.memory_order()).register(),
        }
    }

    fn elementwise(&mut self, function: Function, node: &Node, shape: &[usize]) -> Access {
        let order = self.order_for(shape);
        let mut operands = Vec::new();
        for &input in &node.inputs {
            let x = self.get(input);
            operands.push(self.runnable(x.viewed(x.layout.broadcast(shape)), &order));
        }
        let is_test = self.step.ty(node.outputs[0]).dtype() == Some(DType::Bool);
        let function = match function {
            Function::Cast if !is_test => return operands.remove(0),
            Function::Binary(Binary::And) => Function::Binary(Binary::Mul),
            Function::Binary(Binary::Or) => Function::Binary(Binary::Max),
            other => other,
        };
        let result = self.fresh(shape, &order);
        self.emit(Kind::Map(function), &result, &operands);
        result
    }

    /// Combines the products of `factors` along their last axis, which the result lacks.
    fn reduce(&mut self, reduction: Reduction, factors: &[Access]) -> Access {
        let last = factors[0].layout.shape.len() - 1;
        let count = factors[0].layout.shape[last];
        let steps = factors.iter().map(|x| x.layout.strides[last]).collect();
        let firsts: Vec<_> = factors
            .iter()
            .map(|x| x.viewed(x.layout.at(last, 0)))
            .collect();
        let shape = firsts[0].layout.shape.clone();
        let result = self.fresh(&shape, &self.order_for(&shape));
        self.emit(
            Kind::Reduce {
                reduction,
                count,
                steps,
            },
            &result,
            &firsts,
        );
        result
    }

    fn lanes(&mut self, axis: usize, function: Lanes, x: &Access) -> Access {
        let shape = &x.layout.shape;
        let mut order = row_major(shape.len());
        order.remove(axis);
        order.push(axis);
        if let Lanes::Reduce(reduction) = function {
            let reduced = self.reduce(reduction, &[x.viewed(x.layout.permuted(order))]);
            return reduced.viewed(reduced.layout.with_axis(axis, 1, 0));
        }
        // The kernel uses its operand as working memory.
        let copy = self.copied(x, &order);
        let result = self.fresh(shape, &order);
        let size = shape[axis];
        self.emit(Kind::Lanes { function, size }, &result, &[copy]);
        result
    }

    /// `left` times a constant, as `[..., rows, columns]`.
    fn with_weights(
        &mut self,
        left: &Access,
        weights: &Tensor,
        transposed: bool,
        shape: &[usize],
    ) -> Access {
        let last = left.layout.shape.len() - 1;
        let depth = left.layout.shape[last];
        let has_dense_rows = depth == 1 || left.layout.strides[last] == 1;
        let left = match left.place {
            Place::Register(_) if has_dense_rows => left.clone(),
            _ => self.copied(left, &row_major(last + 1)),
        };
        let rows = &shape[..shape.len() - 1];
        let stack = &weights.shape()[..weights.shape().len() - 2];
        let matrices = Layout::dense(stack).with_axis(stack.len(), 1, 0);
        let kind = Kind::Product {
            weights: self.weights.len(),
            starts: left.layout.at(last, 0).broadcast(rows).positions(),
            matrices: matrices.broadcast(rows).positions(),
        };
        self.weights.push((weights.clone(), transposed));
        let result = self.fresh(shape, &row_major(shape.len()));
        let walk = Walk::between(&result, &left);
        self.plan.instructions.push(Instruction { kind, walk });
        result
    }

    fn matmul(&mut self, node: &Node, transposed: [bool; 2], shape: &[usize]) -> Access {
        let rank = shape.len();
        let step = self.step;
        let constant = |at: usize| Some(&step.constant(node.inputs[at])?.tensor);
        let mut matrices = |at: usize, transposed: bool| {
            let x = self.get(node.inputs[at]);
            x.viewed(x.layout.matrices(transposed))
        };
        if let Some(weights) = constant(1) {
            let a = matrices(0, transposed[0]);
            return self.with_weights(&a, weights, transposed[1], shape);
        }
        // With the depth last, as `a` has it.
        let b = matrices(1, !transposed[1]);
        if let Some(weights) = constant(0) {
            let flipped = Layout::dense(shape).matrices(true).shape;
            let result = self.with_weights(&b, weights, !transposed[0], &flipped);
            return result.viewed(result.layout.matrices(true));
        }
        let a = matrices(0, transposed[0]);
        let [a_rank, b_rank] = [&a, &b].map(|x| x.layout.shape.len());
        let mut all = Shape::from_slice(shape);
        all.insert(rank, a.layout.shape[a_rank - 1]);
        let factors = [
            a.viewed(a.layout.with_axis(a_rank - 1, 1, 0).broadcast(&all)),
            b.viewed(b.layout.with_axis(b_rank - 2, 1, 0).broadcast(&all)),
        ];
        self.reduce(Reduction::Sum, &factors)
    }

    fn concat(&mut self, axis: usize, node: &Node, shape: &[usize]) -> Access {
        let result = self.fresh(shape, &self.order_for(shape));
        let mut first = 0;
        for &input in &node.inputs {
            let part = self.get(input);
            let size = part.layout.shape[axis];
            let place = result.viewed(result.layout.narrowed(axis, first, size));
            self.emit(Kind::Copy, &place, &[part]);
            first += size;
        }
        result
    }

    fn node(&mut self, node: &Node) -> Result<Access> {
        let step = self.step;
        let shape = shape_of(self.step, node.outputs[0]);
        let scalar = |at: usize| step.integer(node.inputs[at]).unwrap_or(0);
        if let Some(function) = Function::of(&node.op) {
            return Ok(self.elementwise(function, node, &shape));
        }
        Ok(match &node.op {
            Op::MatMul {
                transpose_a,
                transpose_b,
            } => self.matmul(node, [*transpose_a, *transpose_b], &shape),
            Op::Concat(axis) => self.concat(*axis, node, &shape),
            op => {
                let x = self.get(node.inputs[0]);
                match (op, x.layout.view(op, &shape, scalar)) {
                    (_, Some(layout)) => x.viewed(layout),
                    (Op::Lanes(axis, function), _) => self.lanes(*axis, *function, &x),
                    (Op::Gather(axis), _) => {
                        let index = resolve_index(scalar(1), x.layout.shape[*axis])?;
                        x.viewed(x.layout.at(*axis, index))
                    }
                    (Op::Reshape, _) => {
                        let copy = self.copied(&x, &row_major(x.layout.shape.len()));
                        copy.viewed(Layout::dense(&shape))
                    }
                    _ => bail!(Unsupported, "{node} cannot be in a compiled loop"),
                }
            }
        })
    }

    fn add_state(&mut self, param: ValueId) {
        let shape = shape_of(self.step, param);
        let access = self.fresh(&shape, &self.order_for(&shape));
        self.plan.states.push(State {
            register: access.register(),
            next: access.register(),
            layout: access.layout.clone(),
        });
        self.values.insert(param, access);
    }

    fn add_row(&mut self, param: ValueId) {
        let shape = shape_of(self.step, param);
        let access = self.fresh(&shape, &row_major(shape.len()));
        self.plan.rows.push(access.register());
        self.values.insert(param, access);
    }

    fn collect(&mut self, row: ValueId) {
        let x = self.get(row);
        let register = self.whole(&x, &Layout::dense(&x.layout.shape));
        self.plan.collected.push(register);
    }

    /// Finds the register that each state trades places with. It must be that state's alone.
    fn close_states(&mut self, results: &[ValueId]) {
        let mut taken: Vec<_> = self
            .plan
            .states
            .iter()
            .map(|state| state.register)
            .collect();
        for (at, &result) in results.iter().enumerate() {
            let x = self.get(result);
            let State {
                register, layout, ..
            } = &self.plan.states[at];
            let (own, layout) = (*register, layout.clone());
            let mut next = self.whole(&x, &layout);
            if next != own && taken.contains(&next) {
                next = self.copied(&x, &layout.memory_order()).register();
            }
            taken.push(next);
            self.plan.states[at].next = next;
        }
    }
}
