//! NumPy arrays to tensors and back.

use numpy::ndarray::{Array, IxDyn};
use numpy::{PyArray, PyArrayDyn, PyArrayMethods, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use unspool::for_bindings::{check_size, into_elements};
use unspool::{DType, NamedTensors, Result, Tensor, f16};

use crate::errors::{invalid, to_python};

/// `None` unless `value` is an aligned array of exactly `T`, in row-major order.
fn read_as<T: numpy::Element + unspool::Element>(value: &Bound<PyAny>) -> Option<Result<Tensor>> {
    let array = value
        .cast_exact::<PyArrayDyn<T>>()
        .ok()
        .filter(|array| array.is_c_contiguous())?;
    if let Err(error) = check_size(T::DTYPE, array.shape()) {
        return Some(Err(error));
    }
    Some(Tensor::new(array.shape(), array.to_vec().ok()?))
}

fn read(value: &Bound<PyAny>) -> Option<Result<Tensor>> {
    let readers = [
        read_as::<f32>,
        read_as::<i64>,
        read_as::<f64>,
        read_as::<i32>,
        read_as::<bool>,
        read_as::<f16>,
        read_as::<u8>,
        read_as::<i8>,
        read_as::<i16>,
    ];
    readers.iter().find_map(|reader| reader(value))
}

/// A copy of each value. `convert(name, value)` makes a plain array of any that is not one.
pub fn named_tensors(values: &Bound<PyDict>, convert: &Bound<PyAny>) -> PyResult<NamedTensors> {
    let entry = |(key, value): (Bound<PyAny>, Bound<PyAny>)| {
        let name = key.str()?.to_string();
        let tensor = match read(&value) {
            Some(tensor) => Some(tensor),
            None => read(&convert.call1((key, value))?),
        };
        let tensor = tensor.unwrap_or_else(|| Err(invalid("expected an array of numbers")));
        let tensor =
            tensor.map_err(|error| to_python(error.within(format_args!("input '{name}'"))))?;
        Ok((name, tensor))
    };
    values.iter().map(entry).collect()
}

fn array<'py, T: numpy::Element>(
    py: Python<'py>,
    shape: IxDyn,
    elements: Vec<T>,
) -> PyResult<Bound<'py, PyAny>> {
    let array = Array::from_shape_vec(shape, elements)
        .map_err(|cause| to_python(invalid(cause.to_string())))?;
    Ok(PyArray::from_owned_array(py, array).into_any())
}

/// An array that takes over the tensor's memory, where that holds the elements in their own type.
pub fn to_array(py: Python<'_>, tensor: Tensor) -> PyResult<Bound<'_, PyAny>> {
    let shape = IxDyn(tensor.shape());
    match tensor.dtype() {
        DType::F32 => array(py, shape, into_elements::<f32>(tensor)),
        DType::F64 => array(py, shape, into_elements::<f64>(tensor)),
        DType::I64 => array(py, shape, into_elements::<i64>(tensor)),
        DType::Bool => array(py, shape, into_elements::<bool>(tensor)),
        DType::F16 => array(py, shape, tensor.to_vec::<f16>()),
        DType::U8 => array(py, shape, tensor.to_vec::<u8>()),
        DType::I8 => array(py, shape, tensor.to_vec::<i8>()),
        DType::I16 => array(py, shape, tensor.to_vec::<i16>()),
        DType::I32 => array(py, shape, tensor.to_vec::<i32>()),
        other => Err(to_python(invalid(format!("NumPy has no {other}")))),
    }
}

pub fn to_dict(py: Python<'_>, tensors: NamedTensors) -> PyResult<Bound<'_, PyDict>> {
    let dict = PyDict::new(py);
    for (name, tensor) in tensors {
        dict.set_item(name, to_array(py, tensor)?)?;
    }
    Ok(dict)
}

/// Inputs that are copied now and run later, so that their source may reuse its arrays.
#[pyclass(frozen, module = "unspool._native")]
pub struct Inputs(pub NamedTensors);

#[pymethods]
impl Inputs {
    #[new]
    fn new(values: &Bound<PyDict>, convert: &Bound<PyAny>) -> PyResult<Self> {
        named_tensors(values, convert).map(Self)
    }
}
