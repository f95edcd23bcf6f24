//! Refusing, before any work is done, an output that cannot be written or would destroy an input.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::arguments::ModelFile;
use super::export::{self, BatchArguments, Export};
use super::{Command, map};
use crate::files::{check_writable, data_files};

pub fn check(command: &Command) -> Result<()> {
    match command {
        Command::Demo { output: Some(path) } => check_writable(path)?,
        Command::Run(run) | Command::Map(map::Arguments { run, .. }) => {
            check_output(&run.output, &run.model)?;
            refuse_inputs(&run.output, run.inputs.paths())?;
        }
        Command::Export(export::Arguments { model, export })
            if replaces_its_model(export, model) =>
        {
            for path in export.paths() {
                check_writable(&path)?;
            }
        }
        Command::Export(export::Arguments { model, export })
        | Command::Batch(BatchArguments { model, export, .. }) => {
            for path in export.paths() {
                check_output(&path, model)?;
            }
        }
        Command::Inspect(inspect) => {
            if let Some(path) = &inspect.dot {
                check_output(path, &inspect.model)?;
            }
        }
        Command::Demo { output: None }
        | Command::Devices
        | Command::Check(_)
        | Command::Bench(_) => {}
    }
    Ok(())
}

/// An export can only grow too large for one file once it is made, so this is checked late.
pub fn check_data_file(export: &Export, model: &ModelFile) -> Result<()> {
    match export.data_path() {
        Some(path) if !replaces_its_model(export, model) => check_output(&path, model),
        _ => Ok(()),
    }
}

/// An ONNX file may give way to its own export, as long as that keeps the weights.
fn replaces_its_model(export: &Export, model: &ModelFile) -> bool {
    // Another hard link to the model would outlive the export, and could lose its external data.
    let is_model = |path: &PathBuf| match (path.canonicalize(), model.path.canonicalize()) {
        (Ok(output), Ok(model)) => output == model,
        _ => false,
    };
    !model.is_state_dict() && export.keeps_weights() && export.output.as_ref().is_some_and(is_model)
}

fn check_output(output: &Path, model: &ModelFile) -> Result<()> {
    refuse_inputs(output, [&model.path])?;
    // Finding the external data reads the model, which a pipe allows only once.
    if output.is_file() && model.path.is_file() && !model.is_state_dict() {
        refuse_inputs(output, data_files(&model.path)?)?;
    }
    Ok(check_writable(output)?)
}

fn refuse_inputs(output: &Path, inputs: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<()> {
    for input in inputs {
        let input = input.as_ref();
        // Comparing opens both, which for a pipe would wait.
        let is_same = output.is_file()
            && input.is_file()
            && same_file::is_same_file(output, input).unwrap_or(false);
        ensure!(
            !is_same,
            "cannot write {}: it is the input {}, which would be lost; choose another output",
            output.display(),
            input.display()
        );
    }
    Ok(())
}
