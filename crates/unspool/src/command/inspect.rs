//! `unspool inspect`: what a model holds, and what a device makes of it.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use super::arguments::{DeviceKind, ModelFile};
use crate::{Model, Port, Tensor, listings};

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    pub model: ModelFile,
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
    pub dot: Option<PathBuf>,
}

pub fn run(arguments: &Arguments, out: &mut impl Write) -> Result<()> {
    let model = arguments.model.load()?;
    if let Some(path) = &arguments.dot {
        model.draw(path)?;
    }
    summary(&model, out)?;
    if arguments.graph {
        write!(out, "\n{model}")?;
    }
    // Opening a device takes time, so that waits until there is something to say about it.
    let is_asked = arguments.schedule || arguments.kernels;
    if is_asked || listings::has_loops(&model) || model.0.metadata.is_batched {
        on_device(arguments, model, out)?;
    }
    Ok(())
}

fn section(out: &mut impl Write, title: &str, lines: impl Iterator<Item = String>) -> Result<()> {
    let mut lines = lines.peekable();
    let none = if lines.peek().is_none() { " none" } else { "" };
    writeln!(out, "{title}:{none}")?;
    Ok(lines.try_for_each(|line| writeln!(out, "  {line}"))?)
}

/// As `--dynamic-axis` takes them.
fn dynamic_axes(port: &Port) -> impl Iterator<Item = String> {
    let axes = port.axes.iter().flatten().enumerate();
    axes.filter(|(_, axis)| axis.size().is_none())
        .map(|(index, axis)| format!("{}:{index}={axis}", port.name))
        .map(|line| line.escape_debug().to_string())
}

fn summary(model: &Model, out: &mut impl Write) -> Result<()> {
    let (inputs, outputs) = (model.inputs(), model.outputs());
    section(out, "inputs", inputs.iter().map(Port::to_string))?;
    section(out, "outputs", outputs.iter().map(Port::to_string))?;
    section(out, "dynamic axes", inputs.iter().flat_map(dynamic_axes))?;

    let parameters = model.parameters();
    let numbers: usize = parameters.iter().map(|(_, tensor)| tensor.len()).sum();
    let title = format!("parameters ({numbers} numbers)");
    let parameter = |(name, tensor): (&str, &Tensor)| {
        format!(
            "{}: {}{:?}",
            name.escape_debug(),
            tensor.dtype(),
            tensor.shape()
        )
    };
    section(out, &title, parameters.into_iter().map(parameter))?;

    let operator = |(name, count)| format!("{name}: {count}");
    section(
        out,
        "operators",
        model.operators().into_iter().map(operator),
    )
}

fn on_device(arguments: &Arguments, mut model: Model, out: &mut impl Write) -> Result<()> {
    let device = arguments.device.open()?;
    if model.0.metadata.is_batched
        && let Some((how, running)) = listings::examples(&model, &device)?
    {
        writeln!(out, "examples: {how}")?;
        // What follows is about the program that really runs.
        model = running;
    }
    let loops = listings::loops(&model, &device)?;
    if !loops.is_empty() {
        section(out, "loops", loops.into_iter())?;
    }
    if arguments.schedule {
        write!(out, "\n{}", listings::schedule(&model, &device)?)?;
    }
    if arguments.kernels {
        write!(out, "\n{}", listings::kernels(&model, &device)?)?;
    }
    Ok(())
}
