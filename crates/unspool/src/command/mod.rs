//! The `unspool` command. Results go to stdout or the named file, and warnings and progress to stderr.

mod arguments;
mod bench;
pub mod check;
mod demo;
mod export;
mod inspect;
mod interrupt;
mod made_up;
mod map;
mod outputs;
mod run;
mod terminal;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;

use crate::{Device, for_bindings};
use terminal::note;

const SUCCESS: u8 = 0;
const FAILURE: u8 = 1;

/// Runs recurrent networks on any GPU, and exports them to ONNX.
#[derive(Parser)]
#[command(name = "unspool", version)]
enum Command {
    /// Run a built-in model on a ragged batch, export it, and compare GPU and CPU
    Demo {
        /// Keep the export in this file
        #[arg(long, value_name = "OUT.onnx")]
        output: Option<PathBuf>,
    },
    /// List the devices, best first
    Devices,
    /// Run a model
    Run(run::Arguments),
    /// Run a model for one example over a file of examples of different sizes
    Map(map::Arguments),
    /// Write a model as ONNX
    Export(export::Arguments),
    /// Compare the GPU, the CPU and the export in ONNX Runtime; MODEL may be a folder in ONNX's test layout
    Check(check::Arguments),
    /// Show a model's inputs, outputs, dynamic axes, parameters, operators, and which loops are compiled
    Inspect(inspect::Arguments),
    /// Turn a model for one example into one for a batch, and write it as ONNX
    Batch(export::BatchArguments),
    /// Time a model, from host arrays to host arrays
    Bench(bench::Arguments),
}

/// Runs the command line `words`, whose first is the program's name, and gives the exit code.
pub fn main(words: impl IntoIterator<Item = OsString>) -> u8 {
    for_bindings::show_warnings(|warning| note(format_args!("warning: {warning}")));
    match dispatch(Command::parse_from(words), &mut io::stdout()) {
        Ok(code) => code,
        // A reader such as `head` has had all that it wants.
        Err(error) if is_broken_pipe(&error) => SUCCESS,
        Err(error) => {
            note(format_args!("error: {error:#}"));
            FAILURE
        }
    }
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe)
}

fn dispatch(command: Command, out: &mut impl Write) -> Result<u8> {
    interrupt::watch()?;
    outputs::check(&command)?;
    match command {
        Command::Demo { output } => demo::run(output, out)?,
        Command::Devices => list_devices(out)?,
        Command::Run(arguments) => run::run(&arguments)?,
        Command::Map(arguments) => map::run(&arguments)?,
        Command::Export(arguments) => export::run(&arguments, out)?,
        Command::Check(arguments) => return check::run(&arguments, out),
        Command::Inspect(arguments) => inspect::run(&arguments, out)?,
        Command::Batch(arguments) => export::run_batch(arguments, out)?,
        Command::Bench(arguments) => bench::run(&arguments, out)?,
    }
    Ok(SUCCESS)
}

fn list_devices(out: &mut impl Write) -> Result<()> {
    for adapter in Device::adapters() {
        writeln!(out, "{adapter}")?;
    }
    writeln!(out, "{}\n", Device::cpu())?;
    Ok(writeln!(out, "auto takes: {}", Device::auto()?)?)
}
