//! One copy of each weight for all the programs of a model.
//!
//! Each program folds its own constants, so equal weights arrive as different tensors. They are
//! therefore found by their content.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use unspool_ir::internal::DTypeInternals;
use unspool_ir::{Class, DType, Narrow, Result, Shape, Stored, Tensor};

/// The bytes of a tensor that go into its key. The others are compared.
const SAMPLES: usize = 64;

#[derive(PartialEq, Eq, Hash)]
struct Sample {
    dtype: DType,
    shape: Shape,
    bytes: Vec<u8>,
}

fn bytes_of(tensor: &Tensor) -> &[u8] {
    if let Some(narrow) = Narrow::of(tensor) {
        return narrow.codes();
    }
    match tensor.dtype().storage_class() {
        Class::Single => bytemuck::cast_slice(f32::view(tensor)),
        Class::Double => bytemuck::cast_slice(f64::view(tensor)),
        Class::Integer => bytemuck::cast_slice(i64::view(tensor)),
        Class::Boolean => bytemuck::cast_slice(bool::view(tensor)),
    }
}

impl Sample {
    fn of(tensor: &Tensor) -> Self {
        let bytes = bytes_of(tensor);
        // An odd step visits every byte of an element in turn.
        let step = (bytes.len() / SAMPLES) | 1;
        Self {
            dtype: tensor.dtype(),
            shape: tensor.shape().into(),
            bytes: bytes.iter().step_by(step).copied().collect(),
        }
    }
}

struct Entry<V> {
    sources: Vec<Tensor>,
    /// Locked while it is made, which stalls only those who want the same.
    made: Mutex<Option<V>>,
}

impl<V> Entry<V> {
    fn is_from(&self, sources: &[&Tensor]) -> bool {
        self.sources.iter().zip(sources).all(|(own, other)| {
            if let Some((own, other)) = Narrow::of(own).zip(Narrow::of(other)) {
                return own.is_same(other);
            }
            let (own, other) = (bytes_of(own), bytes_of(other));
            std::ptr::eq(own, other) || own == other
        })
    }
}

type Entries<How, V> = HashMap<(How, Vec<Sample>), Vec<Arc<Entry<V>>>>;

/// What has been made from constants, by their content and by `How` it was made.
pub struct WeightCache<How, V>(Mutex<Entries<How, V>>);

impl<How, V> Default for WeightCache<How, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

/// A panic leaves nothing that these locks guard half changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<How: Eq + Hash, V: Clone> WeightCache<How, V> {
    /// What `make` gives, or gave before for the same `how` and sources with the same bits. Finding
    /// it may read all of the sources, so a kernel keeps what it gets.
    pub fn get(
        &self,
        how: How,
        sources: &[&Tensor],
        make: impl FnOnce() -> Result<V>,
    ) -> Result<V> {
        let entry = self.entry(how, sources);
        let mut made = lock(&entry.made);
        match &*made {
            Some(value) => Ok(value.clone()),
            None => Ok(made.insert(make()?).clone()),
        }
    }

    fn entry(&self, how: How, sources: &[&Tensor]) -> Arc<Entry<V>> {
        let samples = sources.iter().map(|source| Sample::of(source)).collect();
        let mut entries = lock(&self.0);
        let alike = entries.entry((how, samples)).or_default();
        if let Some(entry) = alike.iter().find(|entry| entry.is_from(sources)) {
            return entry.clone();
        }
        let sources = sources.iter().map(|&source| source.clone()).collect();
        let entry = Arc::new(Entry {
            sources,
            made: Mutex::default(),
        });
        alike.push(entry.clone());
        entry
    }
}

#[cfg(test)]
mod tests {
    use unspool_ir::error;

    use super::*;

    #[test]
    fn weights_are_shared_only_if_every_bit_and_the_recipe_agree() {
        let cache = WeightCache::default();
        let get =
            |how: u8, values: &[f32], made: u8| cache.get(how, &[&values.into()], || Ok(made));
        let mut values = vec![f32::NAN; 5000];
        assert_eq!(get(0, &values, 1), Ok(1));
        assert_eq!(get(0, &values, 2), Ok(1));
        assert_eq!(get(1, &values, 3), Ok(3));
        values[1] = 0.0;
        assert_eq!(get(0, &values, 4), Ok(4));
        values[1] = -0.0;
        assert_eq!(get(0, &values, 5), Ok(5));
    }

    #[test]
    fn a_failure_is_not_kept() {
        let cache = WeightCache::default();
        let source = Tensor::scalar(1.0_f32);
        assert!(
            cache
                .get((), &[&source], || Err(error!(Device, "out of memory")))
                .is_err()
        );
        assert_eq!(cache.get((), &[&source], || Ok(1)), Ok(1));
    }
}
