//! How elements are held on the device: floats of every width in 32 bits, integers in 64, and
//! booleans in a word.

use unspool_ir::internal::DTypeInternals;
use unspool_ir::{DType, Stored, Tensor};
use unspool_shaders::Class;

use super::copying;

pub fn class(dtype: DType) -> Class {
    if dtype.is_float() {
        Class::Float
    } else if dtype.is_integer() {
        Class::Int
    } else {
        Class::Bool
    }
}

/// Bytes of one element on the device.
pub fn element_bytes(dtype: DType) -> u64 {
    if dtype.is_integer() { 8 } else { 4 }
}

/// A tensor's elements as the device holds them.
pub fn words_of(tensor: &Tensor) -> std::borrow::Cow<'_, [u32]> {
    match tensor.dtype().storage_class() {
        unspool_ir::Class::Single => bytemuck::cast_slice(f32::view(tensor)).into(),
        unspool_ir::Class::Integer => bytemuck::cast_slice(i64::view(tensor)).into(),
        unspool_ir::Class::Double => f64::view(tensor)
            .iter()
            .map(|&value| (value as f32).to_bits())
            .collect(),
        unspool_ir::Class::Boolean => bool::view(tensor)
            .iter()
            .map(|&value| u32::from(value))
            .collect(),
    }
}

/// The inverse of [`words_of`].
pub fn tensor_of(dtype: DType, shape: &[usize], bytes: &[u8]) -> Tensor {
    match class(dtype) {
        Class::Int => i64::tensor(dtype, shape, copying::read(bytes)),
        Class::Float => f32::tensor(DType::F32, shape, copying::read(bytes)).cast(dtype),
        Class::Bool => bool::tensor(
            dtype,
            shape,
            bytes.iter().step_by(4).map(|&byte| byte != 0).collect(),
        ),
    }
}

/// Bytes of a dense tensor on the device.
pub fn tensor_bytes(dtype: DType, shape: &[usize]) -> u64 {
    shape.iter().product::<usize>() as u64 * element_bytes(dtype)
}
