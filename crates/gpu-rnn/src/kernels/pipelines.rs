//! What a kernel keeps of its pipelines. Each is compiled when it is first dispatched.

use std::sync::{Arc, Mutex, OnceLock};

use unspool_ir::Result;
use unspool_shaders::Kernel;

use crate::device::gpu::{Gpu, lock};
use crate::device::pipeline::Pipeline;

/// A kernel that has only one variant.
pub struct LazyPipeline {
    pub variant: Kernel,
    compiled: OnceLock<Arc<Pipeline>>,
}

impl LazyPipeline {
    pub fn new(variant: Kernel) -> Self {
        Self {
            variant,
            compiled: OnceLock::new(),
        }
    }

    pub fn get(&self, gpu: &Gpu) -> Result<&Arc<Pipeline>> {
        if let Some(pipeline) = self.compiled.get() {
            return Ok(pipeline);
        }
        let pipeline = gpu.pipeline(&self.variant)?;
        Ok(self.compiled.get_or_init(|| pipeline))
    }
}

/// The few variants of one kernel that sizes and the tuning choose among, by a small `Key`.
pub struct LazyPipelines<Key>(Mutex<Vec<(Key, Arc<Pipeline>)>>);

impl<Key: PartialEq> LazyPipelines<Key> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    pub fn get(
        &self,
        gpu: &Gpu,
        key: Key,
        variant: impl FnOnce() -> Kernel,
    ) -> Result<Arc<Pipeline>> {
        if let Some((_, pipeline)) = lock(&self.0).iter().find(|(own, _)| *own == key) {
            return Ok(pipeline.clone());
        }
        // Compiling holds no lock, so that it stalls no session that wants another variant.
        let pipeline = gpu.pipeline(&variant())?;
        lock(&self.0).push((key, pipeline.clone()));
        Ok(pipeline)
    }
}
