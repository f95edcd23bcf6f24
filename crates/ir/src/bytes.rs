//! Tensors as little-endian bytes, which is how ONNX, safetensors and npy files hold them.

use half::f16;

use crate::dtype::DTypeInternals;
use crate::limits::{MAX_TENSOR_BYTES, checked_len};
use crate::{DType, Result, Tensor, allocate, ensure};

/// Evaluates `$numbers` with `$T` naming the Rust type of a numeric [`DType`], or else `$booleans`.
#[macro_export]
macro_rules! with_element {
    ($dtype:expr, $T:ident => $numbers:expr, $booleans:expr) => {
        match $dtype {
            $crate::DType::F16 => $crate::with_stored!(@as f16, $T, $numbers),
            $crate::DType::F32 => $crate::with_stored!(@as f32, $T, $numbers),
            $crate::DType::F64 => $crate::with_stored!(@as f64, $T, $numbers),
            $crate::DType::U8 => $crate::with_stored!(@as u8, $T, $numbers),
            $crate::DType::I8 => $crate::with_stored!(@as i8, $T, $numbers),
            $crate::DType::I16 => $crate::with_stored!(@as i16, $T, $numbers),
            $crate::DType::I32 => $crate::with_stored!(@as i32, $T, $numbers),
            $crate::DType::I64 => $crate::with_stored!(@as i64, $T, $numbers),
            _ => $booleans,
        }
    };
}

/// A tensor to and from the bytes of its elements in a file.
pub trait FileBytes: Sized {
    /// Fails unless the bytes fill the shape exactly.
    fn from_file_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Self>;
    /// The elements in row-major order.
    fn to_file_bytes(&self) -> Vec<u8>;
}

impl FileBytes for Tensor {
    fn from_file_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Self> {
        let expected = checked_len(dtype, shape, MAX_TENSOR_BYTES)? * dtype.file_bytes();
        ensure!(
            bytes.len() == expected,
            Damaged,
            "{dtype}{shape:?} needs {expected} bytes, found {}",
            bytes.len()
        );
        with_element!(
            dtype,
            T => Self::new(shape, allocate::collected(bytes.as_chunks().0.iter().map(|&element| T::from_le_bytes(element)))?),
            Self::new(shape, allocate::collected(bytes.iter().map(|&byte| byte != 0))?)
        )
    }

    fn to_file_bytes(&self) -> Vec<u8> {
        with_element!(
            self.dtype(),
            T => self.to_vec::<T>().into_iter().flat_map(T::to_le_bytes).collect(),
            self.to_vec::<u8>()
        )
    }
}
