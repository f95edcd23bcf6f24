//! Exporting: apply the new names and axes, infer types again, remove what ONNX lacks, and only then fold.

mod options;
mod parameters;
mod signature;

use std::fmt;
use std::io::Write;
use std::path::Path;

use unspool_ir::{Result, ensure};
use unspool_onnx_encode::Encoded;
use unspool_passes::Rule;

pub use options::{ExportOptions, WeightsAs};
use parameters::with_signature;
use signature::{check_renames, renamed};

use crate::model::state_dict::StateDict;
use crate::{Model, files, pipelines};

/// A model in ONNX's form. Printing it gives its text, one line for each node.
pub struct Export {
    encoded: Encoded,
    /// Whether the weights go to a file of their own.
    pub(crate) has_external_data: bool,
    warnings: Vec<String>,
}

impl Model {
    /// Writes an ONNX file, and logs any warnings. The same model and options always give the same bytes.
    pub fn export(&self, path: impl AsRef<Path>, options: &ExportOptions) -> Result<()> {
        let export = self.to_onnx(options)?;
        for warning in &export.warnings {
            log::warn!("{warning}");
        }
        export.save(path)
    }

    /// Translates the model to ONNX without writing it.
    pub fn to_onnx(&self, options: &ExportOptions) -> Result<Export> {
        self.require_ranks()?;
        let takes = |input: &str| match input {
            "lengths" => options.lengths,
            _ => options.initial_state,
        };
        let state_dict = self.0.state_dict.as_ref();
        let layer = state_dict.map(|it| it.graph(takes)).transpose()?;
        ensure!(
            layer.is_some() || options.lengths && !options.initial_state,
            Invalid,
            "lengths and an initial state are options for state dicts"
        );
        let source = layer.as_ref().unwrap_or(&self.0.source);
        let mut warnings = Vec::from_iter(state_dict.and_then(StateDict::warning));
        check_renames(&options.parameter_names, "parameter", |old| {
            source
                .constants()
                .any(|(_, own)| own.name.as_deref() == Some(old))
        })?;
        check_renames(&options.output_names, "output", |old| {
            self.outputs().iter().any(|port| port.name == old)
        })?;

        let inputs = signature::inputs(source, options, &mut warnings)?;
        let mut graph = pipelines::lower(with_signature(source, inputs, self.outputs(), options)?)?;
        for output in &mut graph.outputs {
            output.name = renamed(&options.output_names, &output.name).into();
        }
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
            has_external_data: options.weights == WeightsAs::ExternalData
                || encoded.needs_external_data(),
            encoded,
            warnings,
        })
    }
}

impl Export {
    /// What the options asked for in vain: dynamic axes of unknown names, and axes given twice.
    /// Also the tensors of a state dict that are outside its recurrent module, and so not exported.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// The bytes of a file that holds its own weights.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        ensure!(
            !self.has_external_data,
            Invalid,
            "this export has external data, so it must be saved to a file"
        );
        self.encoded.to_bytes(None)
    }

    /// Writes the file, and its external data if it has any. Existing files are replaced only by whole ones.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        if !self.has_external_data {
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
