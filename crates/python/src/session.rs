//! Devices and sessions.

use pyo3::prelude::*;
use pyo3::types::PyDict;
use unspool::{SessionOptions, for_bindings};

use crate::arrays::{Inputs, named_tensors, to_dict};
use crate::errors::{caught, detached, invalid, to_python, within};
use crate::interrupt::{Interruptible, polling};
use crate::model::Model;

#[pyclass(frozen, module = "unspool._native")]
pub struct Device(pub unspool::Device);

#[pymethods]
impl Device {
    #[new]
    fn new(py: Python, name: &str) -> PyResult<Self> {
        let position = name
            .strip_prefix("gpu:")
            .and_then(|number| number.parse().ok());
        let open = || match (name, position) {
            ("auto", _) => unspool::Device::auto(),
            ("cpu", _) => Ok(unspool::Device::cpu()),
            ("gpu", _) => unspool::Device::gpu(),
            ("reference", _) => Ok(unspool::Device::reference()),
            (_, Some(position)) => for_bindings::open_adapter(position),
            _ => Err(invalid(format!(
                "expected the device auto, cpu, gpu, gpu:N or reference, found '{name}'"
            ))),
        };
        detached(py, open).map(Self)
    }

    #[getter]
    fn is_gpu(&self) -> bool {
        self.0.is_gpu()
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }
}

/// The fields of the package's `Options`.
#[derive(FromPyObject)]
pub struct Options {
    threads: usize,
    half_weights: bool,
    max_trips: Option<u64>,
    memory_budget: Option<u64>,
    seed: Option<u64>,
}

impl From<Options> for SessionOptions {
    fn from(given: Options) -> Self {
        let mut options = Self::new()
            .threads(given.threads)
            .half_weights(given.half_weights)
            .seed(given.seed.unwrap_or(0));
        if let Some(trips) = given.max_trips {
            options = options.max_trips(trips);
        }
        if let Some(bytes) = given.memory_budget {
            options = options.memory_budget(bytes);
        }
        polling(options)
    }
}

/// The examples of a `map` that have been read, and have not run yet.
#[pyclass(module = "unspool._native")]
pub struct Window(for_bindings::Window);

#[pymethods]
impl Window {
    /// Copies an example, so that its source may reuse its arrays. An error names it.
    fn add(&mut self, example: &Bound<PyDict>, convert: &Bound<PyAny>) -> PyResult<()> {
        let py = example.py();
        let tensors = named_tensors(example, convert).or_else(|error| {
            let place = format!("example {}", self.0.next_number());
            Err(within(py, error, &place)?)
        })?;
        // Only the first may take long. Giving up the GIL for each would mean waiting for it again.
        match self.0.is_empty() {
            true => detached(py, || self.0.add(tensors)),
            false => caught(|| self.0.add(tensors)),
        }
    }

    fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn is_full(&self) -> bool {
        self.0.is_full()
    }
}

#[pyclass(frozen, module = "unspool._native")]
pub struct Session(Interruptible<unspool::Session>);

#[pymethods]
impl Session {
    #[new]
    fn new(py: Python, model: &Model, device: &Device, options: Options) -> PyResult<Self> {
        let session = detached(py, || {
            unspool::Session::with_options(&model.0, &device.0, &options.into())
        })?;
        Ok(Self(Interruptible::new(session.canceller(), session)))
    }

    fn run<'py>(
        &self,
        inputs: &Bound<'py, PyDict>,
        convert: &Bound<PyAny>,
    ) -> PyResult<Bound<'py, PyDict>> {
        let tensors = named_tensors(inputs, convert)?;
        let outputs = self.0.call(inputs.py(), |session| session.run(tensors))?;
        to_dict(inputs.py(), outputs)
    }

    fn window(&self, py: Python, shared: &Inputs) -> PyResult<Window> {
        self.0
            .call(py, |session| for_bindings::window(session, &shared.0, 0))
            .map(Window)
    }

    /// Gives the results up to the first example that fails, and its error.
    fn run_window<'py>(
        &self,
        py: Python<'py>,
        window: &mut Window,
    ) -> PyResult<(Vec<Bound<'py, PyDict>>, Option<PyErr>)> {
        let (results, fault) = self.0.call(py, |session| {
            for_bindings::run_window(session, &mut window.0)
        })?;
        let dicts = results.into_iter().map(|result| to_dict(py, result));
        Ok((dicts.collect::<PyResult<_>>()?, fault.map(to_python)))
    }

    fn cancel(&self) {
        self.0.canceller.cancel();
    }

    fn counters(&self, py: Python) -> PyResult<[(&'static str, u64); 6]> {
        let counters = self.0.call(py, |session| Ok(session.counters()))?;
        Ok([
            ("dispatches", counters.dispatches),
            ("submits", counters.submits),
            ("readbacks", counters.readbacks),
            ("uploaded_bytes", counters.uploaded_bytes),
            ("downloaded_bytes", counters.downloaded_bytes),
            ("peak_bytes", counters.peak_bytes),
        ])
    }
}
