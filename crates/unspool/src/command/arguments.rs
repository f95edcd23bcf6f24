//! The command line, and its translation into the library's options.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::{Args, Parser, ValueEnum};

use super::terminal::note;
use crate::nn::Nonlinearity;
use crate::{
    Device, ExportOptions, Model, NamedTensors, SessionOptions, StateDictOptions, WeightsAs, arrays,
};

/// Runs recurrent networks on any GPU, and exports them to ONNX.
#[derive(Parser)]
#[command(name = "unspool", version)]
pub enum Command {
    /// Run a built-in model on a ragged batch, export it, and compare GPU and CPU
    Demo {
        /// Keep the export in this file
        #[arg(long, value_name = "OUT.onnx")]
        output: Option<PathBuf>,
    },
    /// List the devices, best first
    Devices,
    /// Run a model
    Run {
        #[command(flatten)]
        model: ModelFile,
        #[command(flatten)]
        inputs: Inputs,
        /// Where the outputs go
        #[arg(long, value_name = "OUT.npz")]
        output: PathBuf,
        #[command(flatten)]
        running: Running,
    },
    /// Run a model for one example over a file of examples of different sizes
    Map(super::map::Arguments),
    /// Write a model as ONNX
    Export {
        #[command(flatten)]
        model: ModelFile,
        #[command(flatten)]
        export: Export,
    },
    /// Compare the GPU, the CPU and the export in ONNX Runtime; MODEL may be a folder in ONNX's test layout
    Check(super::check::Arguments),
    /// Show a model's inputs, outputs, dynamic axes, parameters, operators, and which loops are compiled
    Inspect {
        #[command(flatten)]
        model: ModelFile,
        /// Also print the graph
        #[arg(long)]
        graph: bool,
        /// Also print the steps that a call takes on the device
        #[arg(long)]
        schedule: bool,
        /// Also print the WGSL of each kernel that a call may dispatch on the GPU
        #[arg(long)]
        kernels: bool,
        /// The device for the loops, --schedule and --kernels
        #[arg(long, default_value = "auto")]
        device: DeviceKind,
        /// Draw the graph for Graphviz
        #[arg(long, value_name = "OUT.dot")]
        dot: Option<PathBuf>,
    },
    /// Turn a model for one example into one for a batch, and write it as ONNX
    Batch {
        #[command(flatten)]
        model: ModelFile,
        /// A labelled axis whose size differs between examples; adds the input DIM_lengths
        #[arg(long, value_name = "DIM")]
        ragged: Vec<String>,
        /// An input that all examples share
        #[arg(long, value_name = "INPUT")]
        shared: Vec<String>,
        #[command(flatten)]
        export: Export,
    },
    /// Time a model, from host arrays to host arrays
    Bench(super::bench::Arguments),
}

#[derive(Clone, Copy, ValueEnum)]
enum Function {
    Tanh,
    Relu,
}

#[derive(Args)]
pub struct ModelFile {
    /// An .onnx file, or a PyTorch state dict as .safetensors
    #[arg(value_name = "MODEL")]
    pub path: PathBuf,
    /// The rank of an input that declares none, where no array shows it
    #[arg(long, value_name = "INPUT=N", value_parser = sized)]
    rank: Vec<(String, usize)>,
    /// The module to take from a larger state dict, such as encoder.rnn
    #[arg(long, value_name = "P", help_heading = "State dicts")]
    prefix: Option<String>,
    /// The input and output are [batch, time, features]
    #[arg(long, help_heading = "State dicts")]
    batch_first: bool,
    /// The function of a plain RNN
    #[arg(long, default_value = "tanh", help_heading = "State dicts")]
    nonlinearity: Function,
}

impl ModelFile {
    pub fn is_state_dict(&self) -> bool {
        let extension = self.path.extension();
        extension.is_some_and(|extension| extension.eq_ignore_ascii_case("safetensors"))
    }

    pub fn load(&self) -> Result<Model> {
        let nonlinearity = match self.nonlinearity {
            Function::Tanh => Nonlinearity::Tanh,
            Function::Relu => Nonlinearity::Relu,
        };
        let options = StateDictOptions::new()
            .batch_first(self.batch_first)
            .nonlinearity(nonlinearity);
        let options = self.prefix.iter().fold(options, StateDictOptions::prefix);
        let model = Model::load_with(&self.path, &options)?;
        let mut ranks = self.rank.iter();
        Ok(ranks.try_fold(model, |model, (input, rank)| model.with_rank(input, *rank))?)
    }
}

#[derive(Args, Default)]
pub struct Inputs {
    /// Named arrays, or one array and its name
    #[arg(long = "input", value_name = "FILE.npz|NAME=FILE.npy")]
    pub files: Vec<String>,
}

/// Splits `NAME=FILE`, unless a file has that whole name.
fn named_array(given: &str) -> Option<(&str, &str)> {
    given.split_once('=').filter(|_| !Path::new(given).exists())
}

impl Inputs {
    pub fn paths(&self) -> impl Iterator<Item = &str> {
        let files = self.files.iter();
        files.map(|given| named_array(given).map_or(given.as_str(), |(_, path)| path))
    }

    pub fn read(&self) -> Result<NamedTensors> {
        let mut all = Vec::new();
        for given in &self.files {
            match named_array(given) {
                Some((name, path)) => all.push((name.to_string(), arrays::read_npy(path)?)),
                None if given.ends_with(".npy") => {
                    anyhow::bail!(
                        "{given} holds one array, which needs a name: --input NAME={given}"
                    )
                }
                None => all.extend(arrays::read_npz(given)?),
            }
        }
        Ok(all.into_iter().collect())
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum DeviceKind {
    /// A hardware GPU, or else the CPU path
    Auto,
    /// The best adapter, a software one included
    Gpu,
    /// The CPU path
    Cpu,
}

#[derive(Args)]
pub struct Running {
    /// Where to run
    #[arg(long, default_value = "auto")]
    device: DeviceKind,
    /// The trips after which a loop ends in an error [default: 1000000]
    #[arg(long, value_name = "N")]
    max_trips: Option<u64>,
    /// Hold weights as float16 on the GPU, and still sum in float32
    #[arg(long)]
    half_weights: bool,
    /// The threads of the CPU path [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// Decides the numbers that a sampling model draws
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
}

impl DeviceKind {
    pub fn open(self) -> Result<Device> {
        let device = match self {
            Self::Auto => Device::auto()?,
            Self::Gpu => Device::gpu()?,
            Self::Cpu => Device::cpu(),
        };
        note(format_args!("device: {device}"));
        Ok(device)
    }
}

impl Running {
    pub fn device(&self) -> Result<Device> {
        self.device.open()
    }

    pub fn options(&self) -> SessionOptions {
        self.max_trips.into_iter().fold(
            SessionOptions::new()
                .half_weights(self.half_weights)
                .threads(self.threads.unwrap_or(0))
                .seed(self.seed),
            SessionOptions::max_trips,
        )
    }
}

fn pair(text: &str) -> Result<(String, String), String> {
    text.split_once('=')
        .map(|(old, new)| (old.into(), new.into()))
        .ok_or("expected OLD=NEW".into())
}

pub fn sized(text: &str) -> Result<(String, usize), String> {
    text.rsplit_once('=')
        .and_then(|(label, size)| Some((label.into(), size.parse().ok()?)))
        .ok_or("expected LABEL=SIZE".into())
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
    pub print: bool,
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
    pub fn take_dims(&mut self) -> Vec<(String, usize)> {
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

    pub fn options(&self) -> ExportOptions {
        let weights = match self.weights {
            Weights::Initializers => WeightsAs::Initializers,
            Weights::ExternalData => WeightsAs::ExternalData,
            Weights::Inputs => WeightsAs::Inputs,
            Weights::InputsWithDefaults => WeightsAs::InputsWithDefaults,
        };
        let mut options = ExportOptions::new()
            .opset(self.opset)
            .weights(weights)
            .source_lines(self.source_lines);
        options = options
            .fold_constants(!self.no_fold)
            .lengths(!self.no_lengths)
            .initial_state(self.initial_state);
        options = self
            .dim
            .iter()
            .fold(options, |options, (label, size)| options.dim(label, *size));
        options = self
            .rename_input
            .iter()
            .fold(options, |options, (old, new)| {
                options.rename_input(old, new)
            });
        options = self
            .rename_output
            .iter()
            .fold(options, |options, (old, new)| {
                options.rename_output(old, new)
            });
        options = self
            .rename_parameter
            .iter()
            .fold(options, |options, (old, new)| {
                options.rename_parameter(old, new)
            });
        self.dynamic_axis
            .iter()
            .fold(options, |options, (name, axis, label)| match label {
                Some(label) => options.dynamic_axis(name, *axis, label),
                None => options.dynamic_axes(name, [*axis]),
            })
    }
}
