//! What every kind of launch needs: its operands, and the shapes of its results.

use unspool_ir::{Node, Result, ValueId};

use crate::backend::Backend;
use crate::execute::bind::Binding;
use crate::execute::loops::Running;
use crate::execute::machine::Machine;
use crate::kernel::{KernelSpec, Launch};
use crate::schedule::Call;
use crate::value::Value;

/// One launch step in progress.
pub(in crate::execute) struct Launcher<'a, 'm, B: Backend> {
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

impl<B: Backend> Launcher<'_, '_, B> {
    pub(super) fn issue(&mut self) -> Result<()> {
        self.machine
            .backend
            .issue(self.spec, self.kernel, self.launch)
    }

    pub(super) fn bind(&mut self, node: &Node, binding: &mut Binding) -> Result<()> {
        let max_bytes = self.machine.bounds.max_tensor_bytes;
        self.launch
            .shapes
            .clone_from(binding.shapes(node, self.machine.slots, max_bytes)?);
        Ok(())
    }

    /// Adds the node's operands from position `first` on.
    pub(super) fn add_operands(&mut self, node: &Node, first: usize) -> Result<()> {
        for (&value, &on_host) in node.inputs.iter().zip(&self.call.on_host).skip(first) {
            self.launch.operands.push(match on_host {
                true => Value::Host(self.machine.host(value).tensor()),
                false => Value::Device(self.machine.device(value)?.clone()),
            });
        }
        Ok(())
    }
}
