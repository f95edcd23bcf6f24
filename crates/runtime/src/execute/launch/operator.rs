//! Launches a primitive that is fused with nothing. Some turn out to need no kernel, and a scatter may
//! need no copy.

use unspool_ir::{Layout, Node, Op, Result, Stored, ensure, resolve_index};

use super::launcher::Launcher;
use crate::backend::Backend;
use crate::execute::bind::Binding;
use crate::execute::machine::Machine;
use crate::execute::slots::{Host, Slot};
use crate::value::View;

/// Copying a tensor of fewer elements is cheaper than looking for what else holds it.
const MIN_UNSHARED: usize = 4096;

impl<B: Backend> Launcher<'_, '_, B> {
    pub(super) fn operator(&mut self, node: &Node, binding: &mut Binding) -> Result<()> {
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
}
