//! The flags that several commands take, and their translation into the library's options.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::{Args, ValueEnum};

use super::terminal::note;
use crate::nn::Nonlinearity;
use crate::{Device, Model, NamedTensors, SessionOptions, StateDictOptions, arrays, files};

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
    #[arg(long, value_name = "INPUT=N", value_parser = ranked)]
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
        files::is_safetensors(&self.path)
    }

    pub fn load(&self) -> Result<Model> {
        let nonlinearity = match self.nonlinearity {
            Function::Tanh => Nonlinearity::Tanh,
            Function::Relu => Nonlinearity::Relu,
        };
        let mut options = StateDictOptions::new()
            .batch_first(self.batch_first)
            .nonlinearity(nonlinearity);
        if let Some(prefix) = &self.prefix {
            options = options.prefix(prefix);
        }
        let mut model = Model::load_with(&self.path, &options)?;
        for (input, rank) in &self.rank {
            model = model.with_rank(input, *rank)?;
        }
        Ok(model)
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
        let options = SessionOptions::new()
            .half_weights(self.half_weights)
            .threads(self.threads.unwrap_or(0))
            .seed(self.seed);
        match self.max_trips {
            Some(trips) => options.max_trips(trips),
            None => options,
        }
    }
}

fn ranked(text: &str) -> Result<(String, usize), String> {
    sized(text).map_err(|_| "expected INPUT=N".into())
}

pub fn sized(text: &str) -> Result<(String, usize), String> {
    text.rsplit_once('=')
        .and_then(|(label, size)| Some((label.into(), size.parse().ok()?)))
        .ok_or("expected LABEL=SIZE".into())
}
