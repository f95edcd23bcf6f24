//! Every failure, a panic too, reaches Python as an `unspool.Error`.

use std::panic::{AssertUnwindSafe, catch_unwind};

use pyo3::prelude::*;
use unspool::{Error, ErrorKind, Result};

mod python {
    pyo3::import_exception!(unspool._errors, Error);
}

pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Invalid, message)
}

pub fn to_python(error: Error) -> PyErr {
    let kind = format!("{:?}", error.kind()).to_lowercase();
    python::Error::new_err((error.to_string(), kind))
}

/// Runs `work`, and makes an error of a panic. PyO3's own exception for one is not an `Exception`, so
/// callers such as Dask's workers would not handle it.
pub fn caught<T>(work: impl FnOnce() -> Result<T>) -> PyResult<T> {
    let result = catch_unwind(AssertUnwindSafe(work)).map_err(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text
            .or_else(|| panic.downcast_ref().copied())
            .unwrap_or_default();
        python::Error::new_err((format!("a bug in Unspool: {text}"), "bug"))
    })?;
    result.map_err(to_python)
}

/// [`caught`], without the GIL.
pub fn detached<T: Send>(py: Python, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    py.detach(|| caught(work))
}

/// An `unspool.Error` with the place where it arose before its message. Any other stays as it is.
pub fn within(py: Python, error: PyErr, place: &str) -> PyResult<PyErr> {
    if !error.is_instance_of::<python::Error>(py) {
        return Ok(error);
    }
    error
        .value(py)
        .call_method1("within", (place,))
        .map(PyErr::from_value)
}
