//! Devices and sessions.

use pyo3::prelude::*;
use pyo3::types::PyDict;
use unspool::{SessionOptions, for_bindings};

use crate::arrays::{Inputs, named_tensors, to_dict};
use crate::errors::{detached, invalid};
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
    seed: Option<u64>,
}

impl From<Options> for SessionOptions {
    fn from(given: Options) -> Self {
        let options = Self::new()
            .threads(given.threads)
            .half_weights(given.half_weights);
        let options = given.seed.into_iter().fold(options, Self::seed);
        polling(given.max_trips.into_iter().fold(options, Self::max_trips))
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

    /// Runs the examples as one batch, or else one after the other. Gives the number of elements in
    /// the results too.
    fn run_examples<'py>(
        &self,
        py: Python<'py>,
        examples: Vec<Py<Inputs>>,
        shared: &Inputs,
        as_batch: bool,
    ) -> PyResult<(Vec<Bound<'py, PyDict>>, usize)> {
        let results = self.0.call(py, |session| {
            let examples = examples.iter().map(|example| example.get().0.iter());
            if !as_batch {
                return examples
                    .map(|own| session.run(own.chain(shared.0.iter())))
                    .collect();
            }
            let shared =
                Vec::from_iter(shared.0.iter().map(|(name, tensor)| (name, tensor.clone())));
            session.run_examples(examples, &shared)
        })?;
        let size = results
            .iter()
            .flatten()
            .map(|(_, tensor)| tensor.len())
            .sum();
        let dicts = results.into_iter().map(|result| to_dict(py, result));
        Ok((dicts.collect::<PyResult<_>>()?, size))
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
