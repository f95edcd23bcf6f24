//! Gathers the operands of a kernel, gives its results their memory, and issues it.

use smallvec::SmallVec;
use unspool_ir::{
    Layout, Node, Op, Result, Shape, Stored, ValueId, broadcast_sizes, ensure, error, resolve_index,
};

use super::bind::Binding;
use super::loops::Running;
use super::machine::Machine;
use super::slots::{Host, Slot};
use crate::backend::Backend;
use crate::kernel::{KernelSpec, Launch};
use crate::schedule::{Axes, Call, Store};
use crate::value::{Value, View};

/// Copying a tensor of fewer elements is cheaper than looking for what else holds it.
const MIN_UNSHARED: usize = 4096;

/// One launch step in progress.
pub(super) struct Launcher<'a, 'm, B: Backend> {
    pub machine: &'a mut Machine<'m, B>,
    pub call: &'a Call,
    pub spec: &'a KernelSpec,
    pub kernel: &'a B::Kernel,
    /// What nothing reads after this step.
    pub dying: &'a [ValueId],
    /// The loop whose body this step is in.
    pub enclosing: Option<&'a mut Running<B::Memory>>,
    /// Empty, but with room from earlier steps.
    pub launch: &'a mut Launch<B::Memory>,
}

/// The axes of a product's result, as [`Launch::order`] says.
fn product_order(op: &Op, weights: &[usize], rank: usize) -> Shape {
    if matches!(op, Op::Conv { .. }) {
        return [0].into_iter().chain(2..rank).chain([1]).collect();
    }
    let missing = rank - weights.len();
    let is_stacked =
        |axis: usize| (missing..rank - 2).contains(&axis) && weights[axis - missing] != 1;
    let mut order: Shape = (0..rank).collect();
    order.sort_by_key(|&axis| !is_stacked(axis));
    order
}

impl<B: Backend> Launcher<'_, '_, B> {
    pub fn run(mut self, binding: &mut Binding) -> Result<()> {
        let result = match self.spec {
            KernelSpec::Map(_) => self.map(),
            KernelSpec::Product(operator, _) => self.product(&operator.node, binding),
            KernelSpec::Operator(operator) => self
                .operator(&operator.node, binding)
                .map_err(|error| error.within(&operator.node)),
        };
        self.launch.operands.clear();
        self.launch.loads.clear();
        self.launch.scalars.clear();
        self.launch.results.clear();
        result
    }

    fn issue(&mut self) -> Result<()> {
        self.machine
            .backend
            .issue(self.spec, self.kernel, self.launch)
    }

    fn bind(&mut self, node: &Node, binding: &mut Binding) -> Result<()> {
        let max_bytes = self.machine.bounds.max_tensor_bytes;
        self.launch
            .shapes
            .clone_from(binding.shapes(node, self.machine.slots, max_bytes)?);
        Ok(())
    }

    /// Adds the node's operands from position `first` on.
    fn add_operands(&mut self, node: &Node, first: usize) -> Result<()> {
        for (&value, &on_host) in node.inputs.iter().zip(&self.call.on_host).skip(first) {
            self.launch.operands.push(match on_host {
                true => Value::Host(self.machine.host(value).tensor()),
                false => Value::Device(self.machine.device(value)?.clone()),
            });
        }
        Ok(())
    }

    fn operator(&mut self, node: &Node, binding: &mut Binding) -> Result<()> {
        self.bind(node, binding)?;
        match &node.op {
            Op::Check(message) => return self.check(node, message),
            Op::Gather(axis) => match self.machine.slots[node.inputs[1]].integer() {
                Some(index) => return self.take_one(node, *axis, index),
                None if self.takes_prefix(node, *axis) => return self.take_prefix(node, *axis),
                None => self.add_operands(node, 0)?,
            },
            Op::Scatter(..) => self.add_scatter_operands(node)?,
            _ => self.add_operands(node, 0)?,
        }
        self.issue()?;
        for (&output, result) in node.outputs.iter().zip(self.launch.results.drain(..)) {
            self.machine.set(output, result);
        }
        Ok(())
    }

    /// The kernel, which gets only the condition, is needed only if the host does not have that.
    fn check(&mut self, node: &Node, message: &str) -> Result<()> {
        let holds = match &self.machine.slots[node.inputs[1]].host {
            Some(Host::Integer(_, flag)) => *flag != 0,
            Some(Host::Tensor(flags)) => bool::view(flags).iter().all(|&flag| flag),
            None => {
                self.add_operands(node, 1)?;
                self.issue()?;
                true
            }
        };
        ensure!(holds, Invalid, "{message}");
        self.machine
            .set(node.outputs[0], self.machine.slots[node.inputs[0]].clone());
        Ok(())
    }

    /// A gather of one index that the host knows is a view.
    fn take_one(&mut self, node: &Node, axis: usize, index: i64) -> Result<()> {
        let x = self.machine.device(node.inputs[0])?;
        let layout = match self.launch.shape() {
            // An index is checked only if some element is moved by it.
            shape if shape.contains(&0) => Layout::dense(shape),
            _ => x.layout.at(axis, resolve_index(index, x.shape()[axis])?),
        };
        let row = x.viewed(layout);
        self.machine.set(node.outputs[0], row);
        Ok(())
    }

    /// Whether a gather's indices count from 0 and stay in range, as those of a compiled loop's rows do.
    fn takes_prefix(&self, node: &Node, axis: usize) -> bool {
        let indices = self.machine.graph.definition(node.inputs[1]);
        indices.is_some_and(|it| it.op == Op::Iota)
            && self.launch.shape()[axis] <= self.machine.slots[node.inputs[0]].shape()[axis]
    }

    /// Such a gather is a view too.
    fn take_prefix(&mut self, node: &Node, axis: usize) -> Result<()> {
        let rows =
            self.machine
                .device(node.inputs[0])?
                .narrowed(axis, 0, self.launch.shape()[axis]);
        self.machine.set(node.outputs[0], rows);
        Ok(())
    }

    /// A scatter updates its first operand in place if nothing else can see that, and else a copy.
    fn add_scatter_operands(&mut self, node: &Node) -> Result<()> {
        let updated = node.inputs[0];
        let mut target = self.machine.device(updated)?.clone();
        if self.dying.contains(&updated) && !node.inputs[1..].contains(&updated) {
            self.machine.slots[updated] = Slot::default();
            self.unshare(&target)?;
        }
        self.add_operands(node, 1)?;
        if !target.is_unique() || !target.layout.is_dense() {
            let copy = self.machine.duplicate(&target)?;
            self.machine
                .backend
                .release(std::mem::replace(&mut target, copy));
        }
        self.launch.results.push(target);
        Ok(())
    }

    /// Gives small views of a large tensor, such as a row that was read from it, their own memory.
    fn unshare(&mut self, target: &View<B::Memory>) -> Result<()> {
        let Machine { slots, backend, .. } = self.machine;
        let count = target.layout.count();
        if target.is_unique() || count < MIN_UNSHARED.max(slots.len()) {
            return Ok(());
        }
        let is_small_part = |view: &&mut View<_>| {
            view.shares_memory_with(target) && view.layout.count() <= count / 8
        };
        for part in slots.views_mut().filter(is_small_part) {
            let mut copy = backend.allocate(part.dtype, part.shape())?;
            backend.copy(part, &mut copy)?;
            *part = copy;
        }
        Ok(())
    }

    /// Adds an expression's operands with the group's axes, broadcast with each other and with
    /// `shape`. Gives the shape that they then have.
    fn add_loads(&mut self, mut shape: Shape) -> Result<Shape> {
        for load in &self.call.group.loads {
            let view = self.machine.device(load.value)?;
            let misfit = || {
                error!(
                    Invalid,
                    "{}: cannot broadcast {:?}",
                    load.reader,
                    view.shape()
                )
            };
            let layout = load.axes.to_group(&view.layout).ok_or_else(misfit)?;
            if layout.shape != shape {
                shape = broadcast_sizes(&shape, &layout.shape)
                    .map_err(|error| error.within(&load.reader))?;
            }
            self.launch.loads.push(view.viewed(layout));
        }
        for view in self
            .launch
            .loads
            .iter_mut()
            .filter(|view| view.layout.shape != shape)
        {
            view.layout = view.layout.broadcast(&shape);
        }
        let scalars = self.call.group.scalars.iter();
        self.launch
            .scalars
            .extend(scalars.map(|&value| self.machine.host(value).scalar()));
        Ok(shape)
    }

    /// The row that the loop keeps for a store, with the group's axes, if it has this shape.
    fn borrow_row(&mut self, store: &Store, shape: &[usize]) -> Result<Option<View<B::Memory>>> {
        let Some((running, collected)) = self.enclosing.as_deref_mut().zip(store.collected) else {
            return Ok(None);
        };
        let trip = running.trip();
        let Some(stack) = running.stack(collected) else {
            return Ok(None);
        };
        let Some(row) = stack.lend(self.machine, trip)? else {
            return Ok(None);
        };
        match store
            .axes
            .to_group(&row.layout)
            .filter(|layout| *layout.shape == *shape)
        {
            Some(layout) => Ok(Some(row.with_layout(layout))),
            None => {
                stack.take_back(row);
                Ok(None)
            }
        }
    }

    /// Gives the stores memory whose group axes lie in `order`, and issues the kernel on views that
    /// `present` has turned from the group's axes into the kernel's. `restore` is its inverse.
    fn issue_stores(
        &mut self,
        shape: &[usize],
        order: &[usize],
        present: impl Fn(Layout) -> Layout,
        restore: impl Fn(&Layout) -> Layout,
    ) -> Result<()> {
        let stores = &self.call.group.stores;
        let mut borrowed = SmallVec::<[bool; 16]>::new();
        let issued = self
            .add_results(shape, order, &mut borrowed)
            .and_then(|()| {
                for view in self.launch.loads.iter_mut().chain(&mut self.launch.results) {
                    view.layout = present(std::mem::take(&mut view.layout));
                }
                if shape.contains(&0) {
                    Ok(())
                } else {
                    self.issue()
                }
            });
        // The loop gets its rows back even after a failure, which may lie past its end.
        for ((store, result), is_borrowed) in stores
            .iter()
            .zip(self.launch.results.drain(..))
            .zip(borrowed)
        {
            let running = self.enclosing.as_deref_mut().filter(|_| is_borrowed);
            if let Some(stack) = running.and_then(|running| running.stack(store.collected?)) {
                stack.take_back(result.clone());
            }
            if issued.is_ok() {
                let layout = store.axes.to_node(restore(&result.layout));
                self.machine.set(store.value, result.with_layout(layout));
            }
        }
        issued
    }

    fn add_results(
        &mut self,
        shape: &[usize],
        order: &[usize],
        borrowed: &mut SmallVec<[bool; 16]>,
    ) -> Result<()> {
        for store in &self.call.group.stores {
            let row = if order.is_sorted() {
                self.borrow_row(store, shape)?
            } else {
                None
            };
            let is_borrowed = row.is_some();
            let result = match row {
                Some(row) => row,
                None => self
                    .machine
                    .allocate_in_order(store.dtype, shape, order)
                    .map_err(|error| {
                        let graph = self.machine.graph;
                        error.within(
                            graph
                                .definition(store.value)
                                .expect("a node defines a store"),
                        )
                    })?,
            };
            self.launch.results.push(result);
            borrowed.push(is_borrowed);
        }
        Ok(())
    }

    fn map(&mut self) -> Result<()> {
        let shape = self.add_loads(Shape::new())?;
        // Results lie in memory as the first whole operand does, so that both are walked in order.
        let mut order: Shape = (0..shape.len()).collect();
        let whole = self.launch.loads.iter().find(|view| !view.layout.repeats());
        if let Some(whole) = whole
            && !self.call.group.stores.iter().any(|store| store.wants_dense)
        {
            order = whole.layout.memory_order();
        }
        if order.is_sorted() {
            return self.issue_stores(&shape, &order, |layout| layout, Layout::clone);
        }
        let present = |layout: Layout| layout.permuted(order.iter().copied());
        self.issue_stores(&shape, &order, present, |layout| layout.unpermuted(&order))
    }

    fn product(&mut self, node: &Node, binding: &mut Binding) -> Result<()> {
        self.bind(node, binding)
            .and_then(|()| self.add_operands(node, 0))
            .map_err(|error| error.within(node))?;
        let axes = Axes::of(self.machine.graph.shape(node.outputs[0]));
        let own_shape: Shape = axes.kept().map(|axis| self.launch.shape()[axis]).collect();
        let shape = self.add_loads(own_shape.clone())?;
        ensure!(
            shape == own_shape,
            Invalid,
            "{node}: cannot broadcast {own_shape:?} with {shape:?}"
        );

        let weights = self.launch.operands[1].shape();
        self.launch.order = product_order(&node.op, weights, self.launch.shape().len());
        let in_group = |&axis: &usize| axes.kept().position(|kept| kept == axis);
        let order: Shape = self.launch.order.iter().filter_map(in_group).collect();
        let restore = |layout: &Layout| layout.permuted(axes.kept());
        self.issue_stores(&shape, &order, |layout| axes.to_node(layout), restore)
    }
}
