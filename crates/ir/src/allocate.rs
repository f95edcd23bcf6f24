//! Memory for tensors, where running out of it is an error instead of an abort.

use crate::{Error, Result, error};

fn out_of_memory<T>(len: usize) -> Error {
    let bytes = len.saturating_mul(size_of::<T>());
    error!(Limit, "out of memory: cannot allocate {bytes} bytes")
}

/// An empty vector with room for `len` elements.
pub fn room_for<T>(len: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    let reserved = values.try_reserve_exact(len);
    reserved.map_err(|_| out_of_memory::<T>(len))?;
    Ok(values)
}

/// A vector of these elements.
pub fn collected<T>(elements: impl ExactSizeIterator<Item = T>) -> Result<Vec<T>> {
    let mut values = room_for(elements.len())?;
    values.extend(elements);
    Ok(values)
}

/// A vector of zeros, whose pages cost nothing until they are written.
pub fn zeroed<T: bytemuck::Zeroable>(len: usize) -> Result<Vec<T>> {
    bytemuck::allocation::try_zeroed_vec(len).map_err(|()| out_of_memory::<T>(len))
}
