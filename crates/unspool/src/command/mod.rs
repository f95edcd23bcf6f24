//! The `unspool` command. Results go to stdout or the named file, and warnings and progress to stderr.

mod arguments;
mod bench;
pub mod check;
mod demo;
mod interrupt;
mod made_up;
mod map;
mod outputs;
mod terminal;

use std::ffi::OsString;
use std::io::Write;

use anyhow::Result;
use clap::Parser;

use crate::{Device, Model, Session, arrays};
use arguments::{Command, Export, ModelFile};
use terminal::Progress;

const SUCCESS: u8 = 0;
const FAILURE: u8 = 1;

/// Runs the command line `words`, whose first is the program's name, and gives the exit code.
pub fn main(words: impl IntoIterator<Item = OsString>) -> u8 {
    terminal::show_warnings();
    match run(Command::parse_from(words), &mut std::io::stdout()) {
        Ok(code) => code,
        Err(error)
            if error.downcast_ref().is_some_and(|error: &std::io::Error| {
                error.kind() == std::io::ErrorKind::BrokenPipe
            }) =>
        {
            SUCCESS
        }
        Err(error) => {
            terminal::note(format_args!("error: {error:#}"));
            FAILURE
        }
    }
}

fn run(command: Command, out: &mut impl Write) -> Result<u8> {
    interrupt::watch()?;
    outputs::check(&command)?;
    match command {
        Command::Demo { output } => demo::run(output, out)?,
        Command::Devices => {
            Device::adapters()
                .iter()
                .try_for_each(|adapter| writeln!(out, "{adapter}"))?;
            writeln!(out, "{}\n\nauto takes: {}", Device::cpu(), Device::auto()?)?;
        }
        Command::Run {
            model,
            inputs,
            output,
            running,
        } => {
            let (model, inputs, progress) = (model.load()?, inputs.read()?, Progress::new());
            let mut session = Session::with_options(
                &model,
                &running.device()?,
                &progress.attach(running.options()),
            )?;
            let canceller = session.canceller();
            let outputs =
                interrupt::cancelling(canceller, || progress.during(|| session.run(inputs)))?;
            arrays::write_npz(output, outputs.iter())?;
        }
        Command::Export { model, export } => write_export(&model.load()?, &model, &export, out)?,
        Command::Batch {
            model,
            ragged,
            shared,
            mut export,
        } => {
            let batching = ragged
                .iter()
                .fold(crate::Batching::new(), |batching, label| {
                    batching.ragged(label)
                });
            let batching = shared
                .iter()
                .fold(batching, |batching, input| batching.shared(input));
            let batching = export
                .take_dims()
                .iter()
                .fold(batching, |batching, (label, size)| {
                    batching.dim(label, *size)
                });
            write_export(&model.load()?.batch(batching)?, &model, &export, out)?;
        }
        Command::Inspect {
            model,
            graph,
            schedule,
            kernels,
            device,
            dot,
        } => {
            let model = model.load()?;
            dot.map(|path| model.draw(path)).transpose()?;
            inspect(&model, out)?;
            if graph {
                write!(out, "\n{model}")?;
            }
            if schedule
                || kernels
                || crate::listings::has_loops(&model)
                || model.0.metadata.is_batched
            {
                let device = device.open()?;
                let examples = match model.0.metadata.is_batched {
                    true => crate::listings::examples(&model, &device)?,
                    false => None,
                };
                // What follows is about the program that really runs.
                let model = match examples {
                    Some((how, running)) => writeln!(out, "examples: {how}").map(|()| running)?,
                    None => model,
                };
                let loops = crate::listings::loops(&model, &device)?;
                if !loops.is_empty() {
                    writeln!(out, "loops:\n  {}", loops.join("\n  "))?;
                }
                if schedule {
                    write!(out, "\n{}", crate::listings::schedule(&model, &device)?)?;
                }
                if kernels {
                    write!(out, "\n{}", crate::listings::kernels(&model, &device)?)?;
                }
            }
        }
        Command::Map(arguments) => map::run(&arguments)?,
        Command::Check(arguments) => return check::run(&arguments, out),
        Command::Bench(arguments) => bench::run(&arguments, out)?,
    }
    Ok(SUCCESS)
}

fn write_export(
    model: &Model,
    source: &ModelFile,
    arguments: &Export,
    out: &mut impl Write,
) -> Result<()> {
    let export = model.to_onnx(&arguments.options())?;
    for warning in export.warnings() {
        log::warn!("{warning}");
    }
    if export.has_external_data() {
        outputs::check_data_file(arguments, source)?;
    }
    if let Some(path) = &arguments.output {
        export.save(path)?;
    }
    if arguments.print {
        write!(out, "{export}")?;
    }
    Ok(())
}

fn inspect(model: &Model, out: &mut impl Write) -> Result<()> {
    let mut section = |title: &str, lines: Vec<String>| {
        writeln!(
            out,
            "{title}{}",
            if lines.is_empty() { ": none" } else { ":" }
        )?;
        lines.iter().try_for_each(|line| writeln!(out, "  {line}"))
    };
    section(
        "inputs",
        model.inputs().iter().map(ToString::to_string).collect(),
    )?;
    section(
        "outputs",
        model.outputs().iter().map(ToString::to_string).collect(),
    )?;
    let axes = model.inputs().iter().flat_map(|port| {
        port.axes
            .iter()
            .flatten()
            .enumerate()
            .map(move |(index, axis)| (port, index, axis))
    });
    let dynamic = axes
        .filter(|(.., axis)| axis.size().is_none())
        .map(|(port, index, axis)| format!("{}:{index}={axis}", port.name));
    section(
        "dynamic axes",
        dynamic
            .map(|line| line.escape_debug().to_string())
            .collect(),
    )?;
    let parameters = model.parameters();
    let title = format!(
        "parameters ({} numbers)",
        parameters
            .iter()
            .map(|(_, tensor)| tensor.len())
            .sum::<usize>()
    );
    section(
        &title,
        parameters
            .iter()
            .map(|(name, x)| format!("{}: {}{:?}", name.escape_debug(), x.dtype(), x.shape()))
            .collect(),
    )?;
    Ok(section(
        "operators",
        model
            .operators()
            .iter()
            .map(|(name, count)| format!("{name}: {count}"))
            .collect(),
    )?)
}
