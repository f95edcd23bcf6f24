//! `unspool run`: runs a model on one set of inputs.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use super::arguments::{Inputs, ModelFile, Running};
use super::interrupt;
use super::terminal::Progress;
use crate::{Model, Session, SessionOptions, arrays};

// `unspool map` takes these too, and clap names a group after each struct.
#[derive(Args)]
#[group(skip)]
pub struct Arguments {
    #[command(flatten)]
    pub model: ModelFile,
    #[command(flatten)]
    pub inputs: Inputs,
    /// Where the outputs go
    #[arg(long, value_name = "OUT.npz")]
    pub output: PathBuf,
    #[command(flatten)]
    pub running: Running,
}

impl Arguments {
    /// Makes one call, which shows its progress and which a signal cancels.
    pub fn call<T>(
        &self,
        model: &Model,
        options: SessionOptions,
        call: impl FnOnce(&mut Session) -> crate::Result<T>,
    ) -> Result<T> {
        let progress = Progress::new();
        let device = self.running.device()?;
        let mut session = Session::with_options(model, &device, &progress.attach(options))?;
        let canceller = session.canceller();
        let shown = || progress.during(|| call(&mut session));
        Ok(interrupt::cancelling(canceller, shown)?)
    }
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let model = arguments.model.load()?;
    let inputs = arguments.inputs.read()?;
    let options = arguments.running.options();
    let outputs = arguments.call(&model, options, |session| session.run(inputs))?;
    Ok(arrays::write_npz(&arguments.output, outputs.iter())?)
}
