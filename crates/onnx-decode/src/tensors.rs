//! Element types, declared axes, and tensors in raw, typed or external form.

use std::path::Path;

use half::{bf16, f16};
use unspool_ir::internal::{DTypeInternals, FileBytes};
use unspool_ir::limits::{MAX_TENSOR_BYTES, checked_len};
use unspool_ir::{Axis, DType, Narrow, Result, Stored, Tensor, allocate, bail, error};
use unspool_onnx_proto::{DataType, TensorProto, TensorType, ValueInfo};

use crate::data_files;

pub(crate) fn is_bfloat(code: i64) -> bool {
    code == DataType::Bfloat16 as i64
}

/// bfloat16 is held as float32.
pub(crate) fn dtype(code: i64) -> Result<DType> {
    Ok(
        match i32::try_from(code)
            .ok()
            .and_then(|code| DataType::try_from(code).ok())
        {
            Some(DataType::Float16) => DType::F16,
            Some(DataType::Float | DataType::Bfloat16) => DType::F32,
            Some(DataType::Double) => DType::F64,
            Some(DataType::Uint8) => DType::U8,
            Some(DataType::Int8) => DType::I8,
            Some(DataType::Int16) => DType::I16,
            Some(DataType::Int32) => DType::I32,
            Some(DataType::Int64) => DType::I64,
            Some(DataType::Bool) => DType::Bool,
            Some(other) => bail!(
                Unsupported,
                "the element type {} is not supported",
                format!("{other:?}").to_lowercase()
            ),
            None => bail!(
                Unsupported,
                "the element type with number {code} is not supported"
            ),
        },
    )
}

pub(crate) fn declared_type(info: &ValueInfo) -> Option<&TensorType> {
    info.ty.as_ref()?.tensor.as_ref()
}

pub(crate) fn declared_axes(info: &ValueInfo) -> Option<Vec<Axis>> {
    let axes =
        declared_type(info)?
            .shape
            .as_ref()?
            .dim
            .iter()
            .map(|dim| match (dim.value, dim.param()) {
                (Some(size @ 0..), _) => Axis::Fixed(size.try_into().unwrap_or(usize::MAX)),
                (_, "" | "?" | "-1") => Axis::Any,
                (_, label) => Axis::Named(label.into()),
            });
    Some(axes.collect())
}

pub(crate) fn read(proto: &TensorProto, model: Option<&Path>) -> Result<Tensor> {
    if !is_bfloat(proto.data_type.into()) {
        return read_as(dtype(proto.data_type.into())?, proto, model);
    }
    let bits = read_as(DType::I16, proto, model)?;
    let widen = |&bits: &i64| bf16::from_bits(bits as u16).to_f32();
    Tensor::new(
        bits.shape(),
        allocate::collected(i64::view(&bits).iter().map(widen))?,
    )
}

fn read_as(dtype: DType, proto: &TensorProto, model: Option<&Path>) -> Result<Tensor> {
    let shape: Result<Vec<usize>, _> = proto.dims.iter().map(|&size| size.try_into()).collect();
    let shape =
        shape.map_err(|_| error!(Damaged, "the shape {:?} has a negative size", proto.dims))?;
    let bytes = checked_len(dtype, &shape, MAX_TENSOR_BYTES)? * dtype.file_bytes();
    let tensor = match (&proto.raw_data, dtype) {
        _ if proto.is_external => from_bytes(
            dtype,
            &shape,
            &data_files::read(proto, model, bytes as u64)?,
        ),
        (Some(raw), _) if !raw.is_empty() => from_bytes(dtype, &shape, raw),
        (_, DType::U8 | DType::I8) => {
            let bytes = Vec::from_iter(proto.int32_data.iter().map(|&number| number as u8));
            from_bytes(dtype, &shape, &bytes)
        }
        (_, DType::F32) => Tensor::new(&shape, proto.float_data.clone()),
        (_, DType::F64) => Tensor::new(&shape, proto.double_data.clone()),
        (_, DType::I64) => Tensor::new(&shape, proto.int64_data.clone()),
        (_, DType::F16) => Tensor::new(
            &shape,
            proto
                .int32_data
                .iter()
                .map(|&bits| f16::from_bits(bits as u16))
                .collect(),
        ),
        _ => Tensor::new(&shape, proto.int32_data.clone()).map(|tensor| tensor.cast(dtype)),
    };
    tensor.map_err(|cause| error!(Damaged, "{cause}"))
}

fn from_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Tensor> {
    /// Fewer are more likely to be zero points or indices than weights.
    const MIN_NARROW: usize = 256;
    if matches!(dtype, DType::U8 | DType::I8) && bytes.len() >= MIN_NARROW {
        Narrow::from_file_bytes(dtype, shape, bytes)
    } else {
        Tensor::from_file_bytes(dtype, shape, bytes)
    }
}
