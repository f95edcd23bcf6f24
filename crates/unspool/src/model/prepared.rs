//! What a model keeps for all its sessions and streams: its programs, and its weights as each device
//! wants them.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use unspool_cpu::{Cpu, PackedWeights};
use unspool_gpu_rnn::{GpuBackend, UploadedWeights};
use unspool_ir::{Labels, Result};
use unspool_runtime::Program;

use crate::pipelines::Processor;
use crate::ragged::Plan;

/// What, besides the device, decides which program a call runs.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Variant {
    /// Which inputs the caller gave.
    pub given: Vec<bool>,
    pub labels: Labels,
}

/// Things that are made once. Making one stalls only those who want the same.
pub(crate) struct Once<Key, T>(Mutex<HashMap<Key, Arc<Entry<T>>>>);

/// Locked while it is made.
type Entry<T> = Mutex<Option<Arc<T>>>;

impl<Key, T> Default for Once<Key, T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

/// A panic leaves nothing that these locks guard half changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<Key: Clone + Eq + Hash, T> Once<Key, T> {
    pub fn get(&self, key: &Key, make: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        let entry = lock(&self.0).entry(key.clone()).or_default().clone();
        let mut made = lock(&entry);
        match &*made {
            Some(value) => Ok(value.clone()),
            None => Ok(made.insert(Arc::new(make()?)).clone()),
        }
    }
}

#[derive(Default)]
pub(crate) struct Prepared {
    pub reference: Once<Variant, unspool_oracle::Program>,
    pub cpu: Once<Variant, Program<Cpu>>,
    /// For lists of examples, by which inputs they give.
    pub plans: Once<(Vec<bool>, Processor), Plan>,
    pub cpu_weights: Arc<PackedWeights>,
    /// By the GPU's id, and whether weights are float16.
    pub gpu: Once<(u64, bool, Variant), Program<GpuBackend>>,
    /// By the GPU's id.
    pub gpu_weights: Once<u64, UploadedWeights>,
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn making_one_thing_does_not_stall_another() {
        let once = &Once::default();
        let (started, has_started) = mpsc::channel();
        let (finish, may_finish) = mpsc::channel();
        std::thread::scope(|scope| {
            scope.spawn(move || {
                once.get(&"slow", || {
                    started.send(()).unwrap();
                    Ok(may_finish.recv().unwrap())
                })
            });
            has_started.recv().unwrap();
            assert_eq!(*once.get(&"quick", || Ok(1)).unwrap(), 1);
            finish.send(2).unwrap();
            assert_eq!(*once.get(&"slow", || Ok(3)).unwrap(), 2);
        });
    }
}
