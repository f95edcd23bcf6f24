//! Streams.

use pyo3::prelude::*;
use pyo3::types::PyDict;
use unspool::StreamOptions;

use crate::arrays::{Inputs, to_dict};
use crate::errors::detached;
use crate::interrupt::Interruptible;
use crate::model::{Model, PortFields, fields};
use crate::session::{Device, Options};

/// Names one open stream.
#[pyclass(frozen, eq, hash, module = "unspool")]
#[derive(PartialEq, Hash)]
pub struct Stream(unspool::Stream);

#[pymethods]
impl Stream {
    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}

#[pyclass(frozen, module = "unspool._native")]
pub struct Streams(Interruptible<unspool::Streams>);

#[pymethods]
impl Streams {
    #[new]
    fn new(
        py: Python,
        model: &Model,
        device: &Device,
        options: Options,
        state: Vec<(String, String, Option<usize>)>,
        shared: &Inputs,
    ) -> PyResult<Self> {
        let mut options = StreamOptions::new().session(options.into());
        for (output, input, batch_axis) in state {
            options = options.state(&output, &input, batch_axis);
        }
        for (name, tensor) in &shared.0 {
            options = options.shared(name, tensor.clone());
        }
        let streams = detached(py, || unspool::Streams::new(&model.0, &device.0, &options))?;
        Ok(Self(Interruptible::new(streams.canceller(), streams)))
    }

    fn ports(&self, py: Python) -> PyResult<[Vec<PortFields>; 2]> {
        self.0.call(py, |streams| {
            Ok([streams.inputs(), streams.outputs()].map(fields))
        })
    }

    fn open(&self, py: Python) -> PyResult<Stream> {
        self.0.call(py, unspool::Streams::open).map(Stream)
    }

    fn reset(&self, py: Python, stream: &Stream) -> PyResult<()> {
        self.0.call(py, |streams| streams.reset(stream.0))
    }

    fn close(&self, py: Python, stream: &Stream) -> PyResult<()> {
        self.0.call(py, |streams| streams.close(stream.0))
    }

    fn save<'py>(&self, py: Python<'py>, stream: &Stream) -> PyResult<Bound<'py, PyDict>> {
        to_dict(py, self.0.call(py, |streams| streams.save(stream.0))?)
    }

    fn restore(&self, py: Python, stream: &Stream, state: &Inputs) -> PyResult<()> {
        self.0
            .call(py, |streams| streams.restore(stream.0, &state.0))
    }

    fn advance<'py>(
        &self,
        py: Python<'py>,
        chunks: Vec<(Py<Stream>, Py<Inputs>)>,
        outputs: Vec<String>,
    ) -> PyResult<Vec<Bound<'py, PyDict>>> {
        let outputs = Vec::from_iter(outputs.iter().map(String::as_str));
        let chunks = chunks
            .iter()
            .map(|(stream, chunk)| (stream.get().0, chunk.get().0.iter()));
        let results = self
            .0
            .call(py, |streams| streams.advance(chunks, &outputs))?;
        results
            .into_iter()
            .map(|result| to_dict(py, result))
            .collect()
    }
}
