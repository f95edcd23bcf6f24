//! One straightforward kernel for each primitive, for every element type.

mod elementwise;
mod indexing;
mod lanes;
mod random;
mod recurrent;
mod scan;
mod sequences;
mod windows;

use smallvec::{SmallVec, smallvec};
use unspool_ir::internal::{DTypeInternals, TensorInternals};
use unspool_ir::limits::MAX_TENSOR_BYTES;
use unspool_ir::{
    DType, Layout, Op, Result, Stored, Tensor, TensorType, allocate, bail, ensure, infer_concrete,
    try_cast, with_stored,
};

pub use elementwise::{Number, integer_function, integer_unary, real_function};
pub use indexing::{concat, scatter_into};
pub use recurrent::activate;
pub use sequences::Sequences;

/// A result of this many bytes is tried for first, so that a lack of memory is an error, not an abort.
const LARGE_BYTES: usize = 1 << 24;

/// What a long kernel calls now and then. Its error ends the kernel.
pub type Poll<'a> = &'a dyn Fn() -> Result<()>;

pub(crate) type Outputs = SmallVec<[Tensor; 1]>;

/// Applies one operator on plain tensors.
pub fn evaluate(op: &Op, inputs: &[&Tensor]) -> Result<Outputs> {
    evaluate_within(op, inputs, MAX_TENSOR_BYTES, &|| Ok(()))
}

/// The same, with a limit on the results, and a way to stop.
pub fn evaluate_within(op: &Op, inputs: &[&Tensor], max_bytes: u64, poll: Poll) -> Result<Outputs> {
    let types: SmallVec<[TensorType; 6]> =
        inputs.iter().map(|input| TensorType::of(input)).collect();
    let (dtype, shape) = &infer_concrete(op, &types, max_bytes)?[0];
    let bytes = shape.iter().product::<usize>() * dtype.storage_class().bytes();
    if bytes >= LARGE_BYTES {
        std::hint::black_box(allocate::room_for::<u8>(bytes)?);
    }
    compute(op, inputs, *dtype, shape, poll)
}

/// The type rule has accepted the operands, and says that the first output has this `dtype` and `shape`.
fn compute(
    op: &Op,
    inputs: &[&Tensor],
    dtype: DType,
    shape: &[usize],
    poll: Poll,
) -> Result<Outputs> {
    let one = match op {
        Op::Constant(constant) => constant.tensor.clone(),
        Op::Undefined { .. } => Tensor::zeros(dtype, shape)?,
        Op::Check(message) => {
            ensure!(
                bool::view(inputs[1]).iter().all(|&holds| holds),
                Invalid,
                "{message}"
            );
            inputs[0].clone()
        }
        Op::Size(axis) => Tensor::scalar(inputs[0].shape()[*axis] as i64),
        Op::Rank => Tensor::scalar(inputs[0].shape().len() as i64),
        Op::Iota => (0..shape[0] as i64).collect::<Vec<_>>().into(),
        Op::Seed => bail!(Unsupported, "only a session has a seed"),
        Op::Unary(function) => elementwise::unary(*function, inputs[0]),
        Op::Binary(function) => elementwise::binary(*function, inputs[0], inputs[1], shape)?,
        Op::Select => elementwise::select(inputs[0], inputs[1], inputs[2], shape),
        Op::Cast(_) => try_cast(inputs[0], dtype)?,
        Op::AssumeRank(_) | Op::Reshape | Op::Squeeze(_) | Op::Unsqueeze(_) => {
            inputs[0].reshape(shape)?
        }
        Op::Transpose(_) | Op::Expand | Op::Slice(_) => {
            let view = Layout::dense(inputs[0].shape()).view(op, shape, |index| {
                inputs[index].single_integer().unwrap_or(0)
            });
            view.expect("these operators only change the view")
                .read(inputs[0])
        }
        Op::Concat(axis) => concat(*axis, inputs),
        Op::Gather(axis) => indexing::gather(*axis, inputs[0], inputs[1], shape)?,
        Op::GatherAlong(axis) => indexing::gather_along(*axis, inputs[0], inputs[1], shape)?,
        Op::Scatter(axis, reduction) => {
            indexing::scatter(*axis, *reduction, inputs[0], inputs[1], inputs[2])?
        }
        Op::Lanes(axis, function) => {
            let x = inputs[0];
            return with_stored!(x.dtype(), T => lanes::apply::<T>(*axis, *function, x, shape, poll));
        }
        Op::MatMul {
            transpose_a,
            transpose_b,
        } => widened(inputs, |wide| {
            windows::matmul([*transpose_a, *transpose_b], wide, shape, poll)
        })?,
        Op::Conv { window, groups } => widened(inputs, |wide| {
            windows::conv::<f64>(window, *groups, wide, shape, poll)
        })?,
        Op::Pool {
            kind,
            kernel,
            window,
        } => windows::pool(*kind, kernel, window, inputs[0], shape)?,
        Op::Recurrent(layer) => return recurrent::run(layer, inputs, shape, poll),
        Op::Scan(scan) => return scan::run(scan, inputs, poll),
        Op::If | Op::Loop | Op::Pack | Op::Unpack | Op::Tuple(_) | Op::List(_) => {
            bail!(
                Unsupported,
                "{} is not an operator on plain tensors",
                op.name()
            )
        }
    };
    Ok(smallvec![one])
}

/// Computes on floats in float64, and gives the result the operands' type.
fn widened(
    inputs: &[&Tensor],
    compute: impl FnOnce(&[&Tensor]) -> Result<Tensor>,
) -> Result<Tensor> {
    let dtype = inputs[0].dtype();
    let widest = if dtype.is_float() {
        DType::F64
    } else {
        DType::I64
    };
    let wide = inputs.iter().map(|x| try_cast(x, widest));
    let wide: Vec<_> = wide.collect::<Result<_>>()?;
    try_cast(&compute(&Vec::from_iter(&wide))?, dtype)
}

/// The sizes before an axis, of it, and after it.
pub(crate) fn split_at_axis(shape: &[usize], axis: usize) -> (usize, usize, usize) {
    (
        shape[..axis].iter().product(),
        shape[axis],
        shape[axis + 1..].iter().product(),
    )
}
