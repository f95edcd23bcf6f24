//! Exporting: apply the new names and axes, infer types again, remove what ONNX lacks, and only then fold.

mod options;
mod signature;

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::io::Write;
use std::path::Path;

use unspool_ir::{
    Axis, Constant, Draft, Graph, Input, Origin, Result, Rewriter, Unchanged, ensure,
};
use unspool_onnx_encode::Encoded;
use unspool_passes::Rule;

pub use options::{ExportOptions, WeightsAs};
use signature::{check_renames, renamed};

use crate::model::state_dict::StateDict;
use crate::{Model, files, pipelines};

/// A model in ONNX's form. Printing it gives its text, one line for each node.
pub struct Export {
    encoded: Encoded,
    external: bool,
    warnings: Vec<String>,
}

impl Model {
    /// Writes an ONNX file, and logs any warnings. The same model and options always give the same bytes.
    pub fn export(&self, path: impl AsRef<Path>, options: &ExportOptions) -> Result<()> {
        let export = self.to_onnx(options)?;
        export
            .warnings
            .iter()
            .for_each(|warning| log::warn!("{warning}"));
        export.save(path)
    }

    /// Translates the model to ONNX without writing it.
    pub fn to_onnx(&self, options: &ExportOptions) -> Result<Export> {
        self.require_ranks()?;
        let layer = self.0.state_dict.as_ref().map(|layer| {
            layer.graph(|name| {
                if name == "lengths" {
                    options.lengths
                } else {
                    options.initial_state
                }
            })
        });
        let layer = layer.transpose()?;
        ensure!(
            layer.is_some() || options.lengths && !options.initial_state,
            Invalid,
            "lengths and an initial state are options for state dicts"
        );
        let (source, mut warnings) = (layer.as_ref().unwrap_or(&self.0.source), Vec::new());
        warnings.extend(self.0.state_dict.iter().filter_map(StateDict::warning));
        check_renames(&options.parameter_names, "parameter", |old| {
            source
                .constants()
                .any(|(_, own)| own.name.as_deref() == Some(old))
        })?;
        check_renames(&options.output_names, "output", |old| {
            self.outputs().iter().any(|port| port.name == old)
        })?;

        let inputs = signature::inputs(source, options, &mut warnings)?;
        let mut graph = pipelines::lower(with_signature(source, inputs, self, options)?)?;
        graph
            .outputs
            .iter_mut()
            .for_each(|output| output.name = renamed(&options.output_names, &output.name).into());
        let graph = unspool_passes::projections_to_loops(&graph)?;
        let graph = pipelines::simplify(
            &graph,
            options.fold_constants.then_some(Rule::FoldKeepingNames),
        )?;
        let output_axes = signature::output_axes(&graph, options, &mut warnings)?;
        let settings = unspool_onnx_encode::Options {
            opset: options.opset,
            origins: options.source_lines,
            output_axes,
            metadata: self.0.metadata.clone(),
        };
        let encoded = unspool_onnx_encode::encode(&graph, &settings)?;
        Ok(Export {
            external: options.weights == WeightsAs::ExternalData || encoded.needs_external_data(),
            encoded,
            warnings,
        })
    }
}

/// The graph with new inputs, and with its parameters renamed or made inputs too.
fn with_signature(
    graph: &Graph,
    inputs: Vec<Input>,
    model: &Model,
    options: &ExportOptions,
) -> Result<Graph> {
    let draft = Draft::new(graph.labels);
    let (rewriter, _origin) = (
        Rewriter::new(graph, &draft),
        draft.at(Some(Origin::Internal)),
    );
    let outputs = model
        .outputs()
        .iter()
        .map(|port| renamed(&options.output_names, &port.name).to_string());
    let mut taken: HashSet<_> = inputs
        .iter()
        .map(|input| input.name.clone())
        .chain(outputs)
        .collect();
    let keeps_defaults = options.weights != WeightsAs::Inputs;
    let inputs: Vec<_> = inputs
        .into_iter()
        .map(|input| {
            draft.input(Input {
                default: input.default.filter(|_| keeps_defaults),
                ..input
            })
        })
        .collect();

    // A layer that is applied twice makes two constants of each weight.
    let mut parameters = BTreeMap::<_, Vec<(&Constant, Vec<_>)>>::new();
    for (value, constant) in graph.constants() {
        let Some(name) = &constant.name else { continue };
        let namesakes = parameters
            .entry(renamed(&options.parameter_names, name))
            .or_default();
        match namesakes.iter_mut().find(|(known, _)| *known == constant) {
            Some((_, values)) => values.push(value),
            None => namesakes.push((constant, vec![value])),
        }
    }
    for (wanted, (constant, values)) in parameters
        .iter()
        .flat_map(|(name, namesakes)| namesakes.iter().map(move |one| (name, one)))
    {
        let others = (1..)
            .map(|number| format!("{wanted}_{number}"))
            .filter(|name| !parameters.contains_key(name.as_str()));
        let name = [wanted.to_string()]
            .into_iter()
            .chain(others)
            .find(|name| taken.insert(name.clone()))
            .unwrap_or_default();
        let tensor = constant.tensor.clone();
        let translation = match options.weights {
            WeightsAs::Initializers | WeightsAs::ExternalData => draft.parameter(Constant {
                name: Some(name.into()),
                tensor,
            }),
            WeightsAs::Inputs | WeightsAs::InputsWithDefaults => {
                let input = Input::new(
                    name,
                    tensor.dtype(),
                    tensor.shape().iter().map(|&size| Axis::Fixed(size)),
                );
                draft.input(Input {
                    default: keeps_defaults.then_some(tensor),
                    ..input
                })
            }
        };
        values
            .iter()
            .for_each(|&value| _ = rewriter.set(value, translation));
    }
    rewriter.finish(&mut Unchanged, &inputs)
}

impl Export {
    /// What the options asked for in vain: dynamic axes of unknown names, and axes given twice.
    /// Also the tensors of a state dict that are outside its recurrent module, and so not exported.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Whether [`save`](Self::save) also writes the weights, to the same path with `.data` added.
    pub fn has_external_data(&self) -> bool {
        self.external
    }

    /// The bytes of a file that holds its own weights.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        ensure!(
            !self.external,
            Invalid,
            "this export has external data, so it must be saved to a file"
        );
        self.encoded.to_bytes(None)
    }

    /// Writes the file, and its external data if it has any. Existing files are replaced only by whole ones.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        if !self.external {
            return files::replace(path, &self.to_bytes()?);
        }
        let name = format!(
            "{}.data",
            path.file_name().unwrap_or_default().to_string_lossy()
        );
        let (data, bytes) = files::write(&path.with_file_name(&name), |file| {
            self.encoded.to_bytes(Some((&name, file)))
        })?;
        let (model, ()) = files::write(path, |file| Ok(file.write_all(&bytes)?))?;
        data.commit().and_then(|()| model.commit())
    }
}

impl fmt::Display for Export {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.encoded.fmt(f)
    }
}

impl fmt::Debug for Export {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Export")
            .field("warnings", &self.warnings)
            .finish_non_exhaustive()
    }
}
