//! Gathers the operands of a kernel, gives its results their memory, and issues it.

mod fused;
mod launcher;
mod operator;

use unspool_ir::Result;

use super::bind::Binding;
use crate::backend::Backend;
use crate::kernel::KernelSpec;
pub(super) use launcher::Launcher;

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
}
