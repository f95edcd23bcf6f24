//! Launches an expression, alone or at the end of a product. Its results get their memory here, which
//! may be the rows that a loop collects.

use smallvec::SmallVec;
use unspool_ir::{Layout, Node, Op, Result, Shape, broadcast_sizes, ensure, error};

use super::launcher::Launcher;
use crate::backend::Backend;
use crate::execute::bind::Binding;
use crate::schedule::{Axes, Store};
use crate::value::View;

/// The axes of a product's result, as [`Launch::order`](crate::Launch::order) says.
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

    fn allocate(
        &mut self,
        store: &Store,
        shape: &[usize],
        order: &[usize],
    ) -> Result<View<B::Memory>> {
        let graph = self.machine.graph;
        let node = || {
            graph
                .definition(store.value)
                .expect("a node defines a store")
        };
        let view = self.machine.allocate_in_order(store.dtype, shape, order);
        view.map_err(|error| error.within(node()))
    }

    /// Notes in `borrowed` which of them are rows of the enclosing loop.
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
                None => self.allocate(store, shape, order)?,
            };
            self.launch.results.push(result);
            borrowed.push(is_borrowed);
        }
        Ok(())
    }

    pub(super) fn map(&mut self) -> Result<()> {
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

    pub(super) fn product(&mut self, node: &Node, binding: &mut Binding) -> Result<()> {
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
