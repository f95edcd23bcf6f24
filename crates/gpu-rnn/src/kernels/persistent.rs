//! The persistent kernel (`persistent.wgsl`) of a built-in layer or a compiled recurrence.

use std::sync::Arc;

use unspool_ir::Result;
use unspool_shaders::{Kernel, Product, Residence};

use super::pipelines::LazyPipelines;
use super::weights::Weights;
use crate::device::gpu::Gpu;
use crate::device::pipeline::Pipeline;
use crate::tuning::Tuning;

pub struct Persistent {
    step: Product,
    pipelines: LazyPipelines<(usize, Residence)>,
}

impl Persistent {
    pub fn new(step: &Product) -> Self {
        Self {
            step: step.clone(),
            pipelines: LazyPipelines::new(),
        }
    }

    /// `None` if it cannot run so many units here.
    pub fn residence(&self, gpu: &Gpu, tuning: &Tuning, units: usize) -> Option<Residence> {
        let scan = self.step.scan.as_ref();
        let other_floats = scan.map_or(0, |scan| scan.setup.len() + scan.registers.len());
        tuning.residence(&gpu.limits, units, self.step.components.len(), other_floats)
    }

    /// The same for packed weights, which it binds all at once.
    pub fn residence_of(&self, gpu: &Gpu, tuning: &Tuning, weights: &Weights) -> Option<Residence> {
        let fits_binding = weights.memory.buffer.size() <= gpu.max_span();
        self.residence(gpu, tuning, weights.groups)
            .filter(|_| fits_binding)
    }

    fn kernel(&self, hidden: usize, residence: Residence) -> Kernel {
        Kernel::Persistent {
            product: self.step.clone(),
            hidden,
            residence,
        }
    }

    pub fn variant(&self, gpu: &Gpu, tuning: &Tuning, units: usize) -> Option<Kernel> {
        Some(self.kernel(units, self.residence(gpu, tuning, units)?))
    }

    pub fn pipeline(&self, gpu: &Gpu, units: usize, residence: Residence) -> Result<Arc<Pipeline>> {
        let kernel = || self.kernel(units, residence);
        self.pipelines.get(gpu, (units, residence), kernel)
    }
}
