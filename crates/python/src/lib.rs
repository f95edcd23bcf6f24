//! The module `unspool._native`: thin wrappers of the `unspool` crate. The package in `python/` gives
//! them their public form, and `python/unspool/_native.pyi` lists them with their types.

#![cfg(feature = "bindings")]

mod arrays;
mod errors;
mod interrupt;
mod model;
mod session;
mod streams;

use std::ffi::OsString;

use pyo3::prelude::*;
use unspool::for_bindings;

use errors::detached;

/// Hands a warning to Python's `logging`.
fn warn(warning: &str) {
    Python::try_attach(|py| -> PyResult<()> {
        let logger = py
            .import("logging")?
            .call_method1("getLogger", ("unspool",))?;
        logger.call_method1("warning", (warning,)).map(drop)
    });
}

#[pyfunction]
fn adapters(py: Python) -> PyResult<Vec<String>> {
    detached(py, || Ok(unspool::Device::adapters()))
}

#[pyfunction]
fn hardware_adapters(py: Python) -> PyResult<Vec<usize>> {
    detached(py, || Ok(for_bindings::hardware_adapters()))
}

#[pyfunction]
fn command(py: Python, words: Vec<OsString>) -> PyResult<u8> {
    detached(py, || Ok(for_bindings::command(words)))
}

/// For the test that a panic becomes an `unspool.Error`.
#[pyfunction]
fn panic(py: Python) -> PyResult<()> {
    detached(py, || panic!("on purpose"))
}

#[pymodule(name = "_native")]
fn native(module: &Bound<PyModule>) -> PyResult<()> {
    for_bindings::show_warnings(warn);
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<arrays::Inputs>()?;
    module.add_class::<model::Model>()?;
    module.add_class::<session::Device>()?;
    module.add_class::<session::Session>()?;
    module.add_class::<session::Window>()?;
    module.add_class::<streams::Stream>()?;
    module.add_class::<streams::Streams>()?;
    module.add_function(wrap_pyfunction!(adapters, module)?)?;
    module.add_function(wrap_pyfunction!(hardware_adapters, module)?)?;
    module.add_function(wrap_pyfunction!(command, module)?)?;
    module.add_function(wrap_pyfunction!(panic, module)?)
}
