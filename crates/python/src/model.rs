//! Models: loading, batching, exporting and checking.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use unspool::nn::Nonlinearity;
use unspool::{
    Batching, ExportOptions, Port, Result, StateDictOptions, Weights, WeightsAs, for_bindings,
};

use crate::arrays::{Inputs, to_dict};
use crate::errors::{detached, invalid};
use crate::session::Device;

/// A size, or else a label if there is one.
type AxisFields = (Option<usize>, Option<String>);

/// What the package makes its `Port` of.
#[derive(IntoPyObject)]
pub struct PortFields {
    name: String,
    dtype: String,
    axes: Option<Vec<AxisFields>>,
    optional: bool,
    ragged_axes: Vec<usize>,
    lengths_of: Option<String>,
    shape_of: Option<String>,
}

pub fn fields(ports: &[Port]) -> Vec<PortFields> {
    let axis = |axis: &unspool::Axis| (axis.size(), axis.label().map(String::from));
    let of = |port: &Port| PortFields {
        name: port.name.clone(),
        dtype: port.dtype.to_string(),
        axes: port
            .axes
            .as_ref()
            .map(|axes| axes.iter().map(axis).collect()),
        optional: port.optional,
        ragged_axes: port.ragged_axes.clone(),
        lengths_of: port.lengths_of.clone(),
        shape_of: port.shape_of.clone(),
    };
    ports.iter().map(of).collect()
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct StateDictFields {
    prefix: Option<String>,
    batch_first: bool,
    nonlinearity: String,
}

impl StateDictFields {
    fn options(self) -> Result<StateDictOptions> {
        let nonlinearity = match self.nonlinearity.as_str() {
            "tanh" => Nonlinearity::Tanh,
            "relu" => Nonlinearity::Relu,
            other => {
                return Err(invalid(format!(
                    "expected the nonlinearity tanh or relu, found '{other}'"
                )));
            }
        };
        let options = StateDictOptions::new()
            .batch_first(self.batch_first)
            .nonlinearity(nonlinearity);
        Ok(match self.prefix {
            Some(prefix) => options.prefix(prefix),
            None => options,
        })
    }
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct ExportFields {
    opset: i64,
    rename_inputs: Vec<(String, String)>,
    rename_outputs: Vec<(String, String)>,
    rename_parameters: Vec<(String, String)>,
    dynamic_axes: Vec<(String, i64, Option<String>)>,
    dims: Vec<(String, usize)>,
    weights: String,
    source_lines: bool,
    fold_constants: bool,
    lengths: bool,
    initial_state: bool,
}

impl ExportFields {
    fn options(self) -> Result<ExportOptions> {
        let weights = match self.weights.as_str() {
            "initializers" => WeightsAs::Initializers,
            "external-data" => WeightsAs::ExternalData,
            "inputs" => WeightsAs::Inputs,
            "inputs-with-defaults" => WeightsAs::InputsWithDefaults,
            other => {
                let known = "initializers, external-data, inputs or inputs-with-defaults";
                return Err(invalid(format!(
                    "expected the weights as {known}, found '{other}'"
                )));
            }
        };
        let mut options = ExportOptions::new()
            .opset(self.opset)
            .weights(weights)
            .source_lines(self.source_lines)
            .fold_constants(self.fold_constants)
            .lengths(self.lengths)
            .initial_state(self.initial_state);
        for (old, new) in &self.rename_inputs {
            options = options.rename_input(old, new);
        }
        for (old, new) in &self.rename_outputs {
            options = options.rename_output(old, new);
        }
        for (old, new) in &self.rename_parameters {
            options = options.rename_parameter(old, new);
        }
        for (name, axis, label) in &self.dynamic_axes {
            options = match label {
                Some(label) => options.dynamic_axis(name, *axis, label),
                None => options.dynamic_axes(name, [*axis]),
            };
        }
        for (label, size) in &self.dims {
            options = options.dim(label, *size);
        }
        Ok(options)
    }
}

#[pyclass(frozen, module = "unspool._native")]
pub struct Model(pub unspool::Model);

#[pymethods]
impl Model {
    #[staticmethod]
    fn load(py: Python, path: PathBuf, options: StateDictFields) -> PyResult<Self> {
        detached(py, || unspool::Model::load_with(path, &options.options()?)).map(Self)
    }

    #[staticmethod]
    fn from_onnx(py: Python, bytes: &[u8]) -> PyResult<Self> {
        detached(py, || unspool::Model::from_onnx(bytes)).map(Self)
    }

    #[staticmethod]
    fn from_state_dict(py: Python, tensors: &Inputs, options: StateDictFields) -> PyResult<Self> {
        let weights = || Weights::from_iter(tensors.0.clone());
        detached(py, || {
            unspool::Model::from_state_dict(&weights(), &options.options()?)
        })
        .map(Self)
    }

    fn ports(&self) -> [Vec<PortFields>; 2] {
        [self.0.inputs(), self.0.outputs()].map(fields)
    }

    fn batch_label(&self) -> Option<&str> {
        for_bindings::batch_label(&self.0)
    }

    fn loops(&self, py: Python, device: &Device) -> PyResult<Vec<String>> {
        detached(py, || for_bindings::loops(&self.0, &device.0))
    }

    fn parameters<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let named = self.0.parameters().into_iter();
        to_dict(
            py,
            named.map(|(name, tensor)| (name, tensor.clone())).collect(),
        )
    }

    fn parameter_count(&self) -> usize {
        self.0
            .parameters()
            .iter()
            .map(|(_, tensor)| tensor.len())
            .sum()
    }

    fn operators(&self) -> BTreeMap<String, usize> {
        self.0.operators()
    }

    fn metadata(&self) -> [Vec<(String, String)>; 2] {
        for_bindings::metadata(&self.0)
    }

    fn graph(&self, py: Python) -> PyResult<String> {
        detached(py, || Ok(self.0.to_string()))
    }

    fn draw(&self, py: Python, path: PathBuf) -> PyResult<()> {
        detached(py, || self.0.draw(path))
    }

    fn batch(
        &self,
        py: Python,
        ragged: Vec<String>,
        shared: Vec<String>,
        dims: Vec<(String, usize)>,
    ) -> PyResult<Self> {
        let mut batching = Batching::new();
        for label in &ragged {
            batching = batching.ragged(label);
        }
        for input in &shared {
            batching = batching.shared(input);
        }
        for (label, size) in &dims {
            batching = batching.dim(label, *size);
        }
        detached(py, || self.0.batch(batching)).map(Self)
    }

    /// Writes the export to `path`, or gives its bytes if there is none.
    fn export(
        &self,
        py: Python,
        path: Option<PathBuf>,
        options: ExportFields,
    ) -> PyResult<Option<Cow<'static, [u8]>>> {
        detached(py, || {
            let export = self.0.to_onnx(&options.options()?)?;
            for warning in export.warnings() {
                log::warn!("{warning}");
            }
            match path {
                Some(path) => export.save(path).map(|()| None),
                None => export.to_bytes().map(|bytes| Some(bytes.into())),
            }
        })
    }

    fn check(
        &self,
        py: Python,
        inputs: Option<&Inputs>,
        tolerance: Option<f64>,
    ) -> PyResult<(bool, String)> {
        let inputs = inputs.map(|inputs| inputs.0.clone());
        detached(py, || for_bindings::check(&self.0, inputs, tolerance))
    }
}
