//! The type rule of every operator but `If` and `Loop`, whose rules are in the draft that builds their blocks.
//!
//! The same rule runs on symbolic sizes while a graph is built, and on actual sizes before each node runs. So it
//! rejects only what is known to be wrong, and kernels can rely on whatever it checks.

mod aggregate;
mod elementwise;
mod layers;
mod layout;
mod recurrences;

use smallvec::{SmallVec, smallvec};

pub use elementwise::broadcast_sizes;
pub use layout::slice_bounds;

use crate::limits::{MAX_RANK, checked_len};
use crate::{DType, Dim, Lanes, Op, Result, Shape, TensorType, Type, bail, ensure, error};

type Types = SmallVec<[TensorType; 1]>;

/// The types of a node's outputs.
pub(crate) fn infer(op: &Op, inputs: &[&Type]) -> Result<Vec<Type>> {
    let types = match aggregate::infer(op, inputs)? {
        Some(types) => types,
        None => infer_padded(op, inputs)?,
    };
    let rank = types
        .iter()
        .filter_map(Type::tensor)
        .map(TensorType::rank)
        .max()
        .unwrap_or(0);
    ensure!(
        rank <= MAX_RANK,
        Limit,
        "a tensor of rank {rank} exceeds the limit of {MAX_RANK}"
    );
    Ok(types)
}

/// An operator sees a packed operand as its padded form, and its result is packed too. Whether that means
/// anything is for the passes that remove packing to say.
fn infer_padded(op: &Op, inputs: &[&Type]) -> Result<Vec<Type>> {
    let tensors = inputs.iter().map(|ty| {
        ty.tensor()
            .ok_or_else(|| error!(Invalid, "expected a tensor, found {ty}"))
    });
    let types = infer_tensors(op, &tensors.collect::<Result<Vec<_>>>()?)?;
    let packed =
        inputs.iter().any(|ty| matches!(ty, Type::Packed(_))) && !matches!(op, Op::Size(_));
    let wrap = |(index, tensor)| {
        if packed && index == 0 {
            Type::Packed(tensor)
        } else {
            Type::Tensor(tensor)
        }
    };
    Ok(types.into_iter().enumerate().map(wrap).collect())
}

/// The element types and shapes of a node's outputs, given operands whose sizes are all known.
pub fn infer_concrete(
    op: &Op,
    inputs: &[TensorType],
    max_bytes: u64,
) -> Result<SmallVec<[(DType, Shape); 1]>> {
    let inputs: SmallVec<[&TensorType; 6]> = inputs.iter().collect();
    let concrete = |ty: TensorType| {
        let shape = ty
            .sizes()
            .ok_or_else(|| error!(Limit, "the result, {ty}, is too large"))?;
        checked_len(ty.dtype, &shape, max_bytes)?;
        Ok((ty.dtype, shape))
    };
    infer_tensors(op, &inputs)?
        .into_iter()
        .map(concrete)
        .collect()
}

fn infer_tensors(op: &Op, inputs: &[&TensorType]) -> Result<Types> {
    let one = match op {
        Op::Constant(constant) => TensorType::of(&constant.tensor),
        Op::Undefined { dtype, rank } => TensorType::new(*dtype, vec![Dim::Fixed(0); *rank]),
        Op::Check(_) => {
            let [x, condition] = operands(inputs)?;
            expect_dtype(condition, DType::Bool, "condition")?;
            // Without its content, so that no pass replaces the checked value by an unchecked one.
            TensorType::new(x.dtype, x.shape.clone())
        }
        Op::Size(axis) => {
            TensorType::scalar(DType::I64, size(operands::<1>(inputs)?[0], *axis)?.clone())
        }
        Op::Rank => TensorType::scalar(DType::I64, operands::<1>(inputs)?[0].rank().into()),
        Op::AssumeRank(rank) => {
            let [x] = operands(inputs)?;
            ensure!(
                x.rank() == *rank,
                Invalid,
                "expected a tensor of rank {rank}, found {x}"
            );
            x.clone()
        }
        Op::Iota => TensorType::new(DType::I64, [natural(operands::<1>(inputs)?[0])?]),
        Op::Seed => {
            scalar(operands::<1>(inputs)?[0])?;
            TensorType::new(DType::I64, [])
        }
        Op::Unary(function) => elementwise::unary(*function, operands(inputs)?)?,
        Op::Binary(function) => elementwise::binary(*function, operands(inputs)?)?,
        Op::Select => elementwise::select(operands(inputs)?)?,
        Op::Cast(dtype) => elementwise::cast(*dtype, operands(inputs)?),
        Op::Reshape => layout::reshape(inputs)?,
        Op::Squeeze(axis) => layout::squeeze(*axis, operands(inputs)?)?,
        Op::Unsqueeze(axis) => layout::unsqueeze(*axis, operands(inputs)?)?,
        Op::Transpose(order) => layout::transpose(order, operands(inputs)?)?,
        Op::Expand => layout::expand(inputs)?,
        Op::Slice(axis) => layout::slice(*axis, operands(inputs)?)?,
        Op::Concat(axis) => layout::concat(*axis, inputs)?,
        Op::Gather(axis) => layout::gather(*axis, operands(inputs)?)?,
        Op::GatherAlong(axis) => layout::gather_along(*axis, operands(inputs)?)?,
        Op::Scatter(axis, _) => layout::scatter(*axis, operands(inputs)?)?,
        Op::Lanes(axis, function) => return lanes(*axis, *function, inputs),
        Op::MatMul {
            transpose_a,
            transpose_b,
        } => layers::matmul(*transpose_a, *transpose_b, operands(inputs)?)?,
        Op::Conv { window, groups } => layers::conv(window, *groups, inputs)?,
        Op::Pool { kernel, window, .. } => layers::pool(kernel, window, operands(inputs)?)?,
        Op::Recurrent(layer) => return recurrences::recurrent(layer, inputs),
        Op::Scan(scan) => return recurrences::scan(scan, inputs),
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

fn lanes(axis: usize, function: Lanes, inputs: &[&TensorType]) -> Result<Types> {
    let x = match function {
        Lanes::TopK { .. } => operands::<2>(inputs)?[0],
        _ => operands::<1>(inputs)?[0],
    };
    let length = size(x, axis)?;
    ensure!(
        x.dtype != DType::Bool,
        Invalid,
        "expected numbers, found {x}"
    );
    Ok(match function {
        Lanes::Reduce(_) => smallvec![resized(x, x.dtype, axis, Dim::Fixed(1))],
        Lanes::ArgBest { .. } => {
            ensure!(
                !length.is(0),
                Invalid,
                "axis {axis} of {x} has no element to choose"
            );
            smallvec![resized(x, DType::I64, axis, Dim::Fixed(1))]
        }
        Lanes::TopK { .. } => {
            let k = natural(inputs[1])?;
            let too_many = k
                .fixed()
                .zip(length.fixed())
                .is_some_and(|(k, length)| k > length);
            ensure!(
                !too_many,
                Invalid,
                "cannot take the best {k} of {length} elements"
            );
            smallvec![
                resized(x, x.dtype, axis, k.clone()),
                resized(x, DType::I64, axis, k)
            ]
        }
        Lanes::CumSum => smallvec![x.clone()],
        Lanes::Softmax { .. } | Lanes::Normalize { .. } => smallvec![expect_float(x)?.clone()],
    })
}

fn operands<'a, const N: usize>(inputs: &[&'a TensorType]) -> Result<[&'a TensorType; N]> {
    inputs
        .try_into()
        .map_err(|_| error!(Invalid, "expected {N} operands, found {}", inputs.len()))
}

fn size(x: &TensorType, axis: usize) -> Result<&Dim> {
    x.shape
        .get(axis)
        .ok_or_else(|| error!(Invalid, "{x} has no axis {axis}"))
}

fn resized(x: &TensorType, dtype: DType, axis: usize, size: Dim) -> TensorType {
    let mut result = TensorType::new(dtype, x.shape.clone());
    result.shape[axis] = size;
    result
}

/// The content of an int64 scalar.
fn scalar(x: &TensorType) -> Result<&Dim> {
    ensure!(
        x.dtype == DType::I64 && x.rank() == 0,
        Invalid,
        "expected an int64 scalar, found {x}"
    );
    Ok(&x.value)
}

/// The content of a scalar that is used as a size.
fn natural(x: &TensorType) -> Result<Dim> {
    let value = scalar(x)?;
    ensure!(
        value.fixed().is_none_or(|size| size >= 0),
        Invalid,
        "expected a size of 0 or more, found {value}"
    );
    Ok(value.clone())
}

fn expect_dtype(x: &TensorType, dtype: DType, role: &str) -> Result<()> {
    ensure!(
        x.dtype == dtype,
        Invalid,
        "expected the {role} to be {dtype}, found {x}"
    );
    Ok(())
}

fn expect_shape(x: &TensorType, dtype: DType, shape: &[&Dim], role: &str) -> Result<()> {
    let fits = x.dtype == dtype
        && x.rank() == shape.len()
        && x.shape.iter().zip(shape).all(|(a, b)| !a.differs(b));
    ensure!(fits, Invalid, "expected the {role} to be {}, found {x}", {
        TensorType::new(dtype, shape.iter().copied().cloned())
    });
    Ok(())
}

fn expect_float(x: &TensorType) -> Result<&TensorType> {
    ensure!(x.dtype.is_float(), Invalid, "expected floats, found {x}");
    Ok(x)
}

/// The better known of two dims that must be equal; `None` if they are known to differ.
fn unify(a: &Dim, b: &Dim) -> Option<Dim> {
    (!a.differs(b)).then(|| {
        if b.fixed().is_some() || *a == Dim::Unknown {
            b
        } else {
            a
        }
        .clone()
    })
}
