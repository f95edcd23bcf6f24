//! `unspool export` and `unspool batch`: write a model as ONNX.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, ValueEnum};

use super::arguments::{ModelFile, sized};
use super::outputs;
use crate::{Batching, ExportOptions, Model, WeightsAs};

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    pub model: ModelFile,
    #[command(flatten)]
    pub export: Export,
}

#[derive(Args)]
pub struct BatchArguments {
    #[command(flatten)]
    pub model: ModelFile,
    /// A labelled axis whose size differs between examples; adds the input LABEL_lengths
    #[arg(long, value_name = "LABEL")]
    ragged: Vec<String>,
    /// An input that all examples share
    #[arg(long, value_name = "INPUT")]
    shared: Vec<String>,
    #[command(flatten)]
    pub export: Export,
}

pub fn run(Arguments { model, export }: &Arguments, out: &mut impl Write) -> Result<()> {
    write(&model.load()?, model, export, out)
}

pub fn run_batch(mut arguments: BatchArguments, out: &mut impl Write) -> Result<()> {
    let mut batching = Batching::new();
    for label in &arguments.ragged {
        batching = batching.ragged(label);
    }
    for input in &arguments.shared {
        batching = batching.shared(input);
    }
    for (label, size) in arguments.export.take_dims() {
        batching = batching.dim(&label, size);
    }
    let batched = arguments.model.load()?.batch(batching)?;
    write(&batched, &arguments.model, &arguments.export, out)
}

fn write(model: &Model, source: &ModelFile, flags: &Export, out: &mut impl Write) -> Result<()> {
    let export = model.to_onnx(&flags.options())?;
    for warning in export.warnings() {
        log::warn!("{warning}");
    }
    if export.has_external_data {
        outputs::check_data_file(flags, source)?;
    }
    if let Some(path) = &flags.output {
        export.save(path)?;
    }
    if flags.print {
        write!(out, "{export}")?;
    }
    Ok(())
}

fn pair(text: &str) -> Result<(String, String), String> {
    text.split_once('=')
        .map(|(old, new)| (old.into(), new.into()))
        .ok_or("expected OLD=NEW".into())
}

/// A name may hold colons, as those from TensorFlow do.
fn dynamic_axis(text: &str) -> Result<(String, i64, Option<String>), String> {
    let (place, label) = text
        .split_once('=')
        .map_or((text, None), |(place, label)| (place, Some(label.into())));
    place
        .rsplit_once(':')
        .and_then(|(name, axis)| Some((name.into(), axis.parse().ok()?, label)))
        .ok_or("expected NAME:AXIS[=LABEL]".into())
}

#[derive(Clone, Copy, ValueEnum)]
enum Weights {
    /// In the file, unless they exceed 2 GiB
    Initializers,
    /// In OUT.onnx.data
    ExternalData,
    /// Left out, to be given as inputs
    Inputs,
    /// In the file, and listed as inputs too
    InputsWithDefaults,
}

#[derive(Args)]
#[group(skip)]
pub struct Export {
    /// Where the model goes
    #[arg(long, value_name = "OUT.onnx", required_unless_present = "print")]
    pub output: Option<PathBuf>,
    /// Print the export as text
    #[arg(long)]
    print: bool,
    /// From 13 to 28
    #[arg(long, value_name = "N", default_value_t = 17)]
    opset: i64,
    /// Let an axis of an input have any size, or label an axis of an output
    #[arg(long, value_name = "NAME:AXIS[=LABEL]", value_parser = dynamic_axis)]
    dynamic_axis: Vec<(String, i64, Option<String>)>,
    /// Fix the size of a labelled axis
    #[arg(long, value_name = "LABEL=SIZE", value_parser = sized)]
    dim: Vec<(String, usize)>,
    /// Rename an input
    #[arg(long, value_name = "OLD=NEW", value_parser = pair)]
    rename_input: Vec<(String, String)>,
    /// Rename an output
    #[arg(long, value_name = "OLD=NEW", value_parser = pair)]
    rename_output: Vec<(String, String)>,
    /// Rename a weight
    #[arg(long, value_name = "OLD=NEW", value_parser = pair)]
    rename_parameter: Vec<(String, String)>,
    /// Where the weights go
    #[arg(long, default_value = "initializers")]
    weights: Weights,
    /// Say in each node's doc string where it came from
    #[arg(long)]
    source_lines: bool,
    /// Do not compute what follows from constants
    #[arg(long)]
    no_fold: bool,
    /// Take no lengths: every sequence fills the time axis
    #[arg(long, help_heading = "State dicts")]
    no_lengths: bool,
    /// Take h0 and, for an LSTM, c0
    #[arg(long, help_heading = "State dicts")]
    initial_state: bool,
}

impl Export {
    /// Takes the sizes that `--dim` gives, but for labels that only `--dynamic-axis` brings in.
    fn take_dims(&mut self) -> Vec<(String, usize)> {
        let is_new = |label: &str| {
            self.dynamic_axis.iter().any(|(name, _, new)| match new {
                Some(new) => new == label,
                None => label.starts_with(&format!("{name}_dynamic_axes_")),
            })
        };
        self.dim
            .extract_if(.., |(label, _)| !is_new(label))
            .collect()
    }

    /// Where external data would go.
    pub fn data_path(&self) -> Option<PathBuf> {
        Some(self.output.as_ref()?.with_added_extension("data"))
    }

    /// The files that the flags ask for.
    pub fn paths(&self) -> Vec<PathBuf> {
        let data = self
            .data_path()
            .filter(|_| matches!(self.weights, Weights::ExternalData));
        self.output.iter().cloned().chain(data).collect()
    }

    pub fn keeps_weights(&self) -> bool {
        !matches!(self.weights, Weights::Inputs)
    }

    fn options(&self) -> ExportOptions {
        let weights = match self.weights {
            Weights::Initializers => WeightsAs::Initializers,
            Weights::ExternalData => WeightsAs::ExternalData,
            Weights::Inputs => WeightsAs::Inputs,
            Weights::InputsWithDefaults => WeightsAs::InputsWithDefaults,
        };
        let mut options = ExportOptions::new()
            .opset(self.opset)
            .weights(weights)
            .source_lines(self.source_lines)
            .fold_constants(!self.no_fold)
            .lengths(!self.no_lengths)
            .initial_state(self.initial_state);
        for (label, size) in &self.dim {
            options = options.dim(label, *size);
        }
        for (old, new) in &self.rename_input {
            options = options.rename_input(old, new);
        }
        for (old, new) in &self.rename_output {
            options = options.rename_output(old, new);
        }
        for (old, new) in &self.rename_parameter {
            options = options.rename_parameter(old, new);
        }
        for (name, axis, label) in &self.dynamic_axis {
            options = match label {
                Some(label) => options.dynamic_axis(name, *axis, label),
                None => options.dynamic_axes(name, [*axis]),
            };
        }
        options
    }
}
