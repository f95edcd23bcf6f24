//! Models: loading, batching and exporting.

use std::collections::BTreeMap;

use js_sys::Array;
use serde::Deserialize;
use serde_json::{Value, json};
use unspool::nn::Nonlinearity;
use unspool::{
    Axis, Batching, ExportOptions, Port, StateDictOptions, Weights, WeightsAs, for_bindings,
};
use wasm_bindgen::prelude::*;

use crate::arrays::{Inputs, entries};
use crate::errors::{Result, parse_options};

/// A list of the package's `Port`.
pub fn describe(ports: &[Port]) -> Value {
    let axis = |axis: &Axis| axis.size().map_or(json!(axis.label()), Value::from);
    let one = |port: &Port| {
        let axes = port.axes.as_ref();
        json!({
            "name": port.name,
            "dtype": port.dtype.to_string(),
            "axes": axes.map(|axes| Value::from_iter(axes.iter().map(axis))),
            "optional": port.optional,
            "raggedAxes": port.ragged_axes,
            "lengthsOf": port.lengths_of,
            "shapeOf": port.shape_of,
        })
    };
    ports.iter().map(one).collect()
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum NonlinearityName {
    Tanh,
    Relu,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct StateDictFields {
    prefix: Option<String>,
    batch_first: bool,
    nonlinearity: Option<NonlinearityName>,
}

fn state_dict_options(json: &str) -> Result<StateDictOptions> {
    let given: StateDictFields = parse_options(json)?;
    let nonlinearity = match given.nonlinearity {
        Some(NonlinearityName::Relu) => Nonlinearity::Relu,
        Some(NonlinearityName::Tanh) | None => Nonlinearity::Tanh,
    };
    let options = StateDictOptions::new()
        .batch_first(given.batch_first)
        .nonlinearity(nonlinearity);
    Ok(match given.prefix {
        Some(prefix) => options.prefix(prefix),
        None => options,
    })
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct BatchFields {
    ragged: Vec<String>,
    shared: Vec<String>,
    dims: BTreeMap<String, usize>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum WeightsName {
    #[default]
    Initializers,
    Inputs,
    InputsWithDefaults,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct ExportFields {
    opset: Option<i64>,
    dynamic_axes: BTreeMap<String, BTreeMap<i64, String>>,
    dims: BTreeMap<String, usize>,
    rename_inputs: BTreeMap<String, String>,
    rename_outputs: BTreeMap<String, String>,
    rename_parameters: BTreeMap<String, String>,
    weights: WeightsName,
    source_lines: bool,
    fold_constants: Option<bool>,
    lengths: Option<bool>,
    initial_state: bool,
}

fn export_options(json: &str) -> Result<ExportOptions> {
    let given: ExportFields = parse_options(json)?;
    let weights = match given.weights {
        WeightsName::Initializers => WeightsAs::Initializers,
        WeightsName::Inputs => WeightsAs::Inputs,
        WeightsName::InputsWithDefaults => WeightsAs::InputsWithDefaults,
    };
    let mut options = ExportOptions::new()
        .weights(weights)
        .source_lines(given.source_lines)
        .fold_constants(given.fold_constants.unwrap_or(true))
        .lengths(given.lengths.unwrap_or(true))
        .initial_state(given.initial_state);
    if let Some(opset) = given.opset {
        options = options.opset(opset);
    }
    for (name, axes) in &given.dynamic_axes {
        for (&axis, label) in axes {
            options = options.dynamic_axis(name, axis, label);
        }
    }
    for (label, &size) in &given.dims {
        options = options.dim(label, size);
    }
    for (old, new) in &given.rename_inputs {
        options = options.rename_input(old, new);
    }
    for (old, new) in &given.rename_outputs {
        options = options.rename_output(old, new);
    }
    for (old, new) in &given.rename_parameters {
        options = options.rename_parameter(old, new);
    }
    Ok(options)
}

#[wasm_bindgen]
pub struct Model(pub(crate) unspool::Model);

#[wasm_bindgen]
impl Model {
    pub fn from_bytes(bytes: Vec<u8>, options: &str) -> Result<Self> {
        let options = state_dict_options(options)?;
        Ok(Self(for_bindings::model_from_bytes(bytes, &options)?))
    }

    pub fn from_state_dict(tensors: Inputs, options: &str) -> Result<Self> {
        let weights = Weights::from_iter(tensors.into_named());
        let options = state_dict_options(options)?;
        Ok(Self(unspool::Model::from_state_dict(&weights, &options)?))
    }

    /// As JSON.
    pub fn describe(&self) -> String {
        let [_, metadata] = for_bindings::metadata(&self.0);
        let all = json!({
            "inputs": describe(self.0.inputs()),
            "outputs": describe(self.0.outputs()),
            "batchLabel": for_bindings::batch_label(&self.0),
            "metadata": Value::from_iter(metadata),
            "operators": Value::from_iter(self.0.operators()),
        });
        all.to_string()
    }

    pub fn parameters(&self) -> Result<Array> {
        entries(self.0.parameters())
    }

    pub fn graph(&self) -> String {
        self.0.to_string()
    }

    pub fn batch(&self, options: &str) -> Result<Self> {
        let given: BatchFields = parse_options(options)?;
        let mut batching = Batching::new();
        for label in &given.ragged {
            batching = batching.ragged(label);
        }
        for input in &given.shared {
            batching = batching.shared(input);
        }
        for (label, &size) in &given.dims {
            batching = batching.dim(label, size);
        }
        Ok(Self(self.0.batch(batching)?))
    }

    pub fn to_onnx(&self, options: &str) -> Result<Vec<u8>> {
        let export = self.0.to_onnx(&export_options(options)?)?;
        for warning in export.warnings() {
            log::warn!("{warning}");
        }
        Ok(export.to_bytes()?)
    }
}
