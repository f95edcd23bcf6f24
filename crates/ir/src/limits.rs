//! Bounds, well above real use, that turn a hostile or damaged model into a quick refusal.

use crate::dtype::DTypeInternals;
use crate::{DType, Result, ensure};

/// Axes of one tensor.
pub const MAX_RANK: usize = 15;
/// Blocks within blocks, and tuples within tuples.
pub const MAX_DEPTH: usize = 30;
/// Values made while one graph is built. An ONNX node becomes a few of them.
pub const MAX_VALUES: usize = 4_000_000;
/// The size of one axis.
pub const MAX_SIZE: usize = i32::MAX as usize;
/// Host memory of one tensor. With 32-bit addresses, no allocation has more than `isize::MAX`.
pub const MAX_TENSOR_BYTES: u64 = if usize::BITS > 32 {
    4 << 30
} else {
    isize::MAX as u64
};
/// How far one folded constant may outgrow its operands. A larger result is computed when the model runs.
pub const MAX_FOLDED_BYTES: u64 = 1 << 20;
/// How far all the folded constants of one graph may outgrow their operands.
pub const MAX_TOTAL_FOLDED_BYTES: u64 = 256 << 20;
/// One file that is read: a model, its external data, or arrays.
pub const MAX_FILE_BYTES: u64 = 16 << 30;
/// Trips of one loop, unless a session says otherwise.
pub const DEFAULT_MAX_TRIPS: u64 = 1_000_000;

/// The number of elements in a tensor of this shape, or an error if it would take more than `max_bytes`.
pub fn checked_len(dtype: DType, shape: &[usize], max_bytes: u64) -> Result<usize> {
    ensure!(
        shape.len() <= MAX_RANK,
        Limit,
        "a tensor of rank {} exceeds the limit of {MAX_RANK}",
        shape.len()
    );
    // Empty axes count as 1 here, so that no product of some of the sizes can overflow later.
    let span = shape
        .iter()
        .try_fold(1_u64, |span, &size| span.checked_mul(size.max(1) as u64));
    let bytes = span.and_then(|span| span.checked_mul(dtype.storage_class().bytes() as u64));
    ensure!(
        bytes.is_some_and(|bytes| bytes <= max_bytes) && shape.iter().all(|&size| size <= MAX_SIZE),
        Limit,
        "a {dtype} tensor of shape {shape:?} is too large: the limit is {max_bytes} bytes"
    );
    Ok(shape.iter().product())
}
