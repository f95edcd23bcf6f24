//! Comparing the GPU, the CPU and the export in ONNX Runtime, with each other and with a test's expected outputs.

use std::io::Write;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::Args;

use super::arguments::ModelFile;
use super::made_up::GivenOrMadeUp;
use super::terminal::note;
use super::{FAILURE, SUCCESS};
use crate::{
    DType, Device, ErrorKind, ExportOptions, Model, NamedTensors, OnnxRuntime, Port, Session,
    Tensor, arrays,
};

const NO_TELEMETRY: &str = "ORT_DISABLE_TELEMETRY";

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelFile,
    #[command(flatten)]
    inputs: GivenOrMadeUp,
    /// The largest difference that passes; relative for values beyond 1 [default: 1e-4, or 4e-3 for float16]
    #[arg(long)]
    tolerance: Option<f64>,
}

/// A name, inputs, and the expected outputs if they are known.
type Case = (String, NamedTensors, Option<NamedTensors>);

/// The files `input_0.pb`, `input_1.pb`, ... of a data set. One without a name is for the port at its position.
fn numbered<'a>(
    folder: &Path,
    stem: &str,
    ports: impl Iterator<Item = &'a Port>,
) -> Result<NamedTensors> {
    let paths = (0..)
        .map(|index| folder.join(format!("{stem}_{index}.pb")))
        .take_while(|path| path.exists());
    let read = |(path, port): (_, &Port)| {
        arrays::read_onnx_tensor(path).map(|(name, x)| {
            (
                if name.is_empty() {
                    port.name.clone()
                } else {
                    name
                },
                x,
            )
        })
    };
    Ok(paths.zip(ports).map(read).collect::<Result<_, _>>()?)
}

fn test_cases(folder: &Path, model: &Model) -> Result<Vec<Case>> {
    let mut cases = Vec::new();
    for entry in folder.read_dir()? {
        let (name, path) = entry.map(|entry| {
            (
                entry.file_name().to_string_lossy().into_owned(),
                entry.path(),
            )
        })?;
        if name.starts_with("test_data_set") {
            let (required, optional): (Vec<_>, Vec<_>) =
                model.inputs().iter().partition(|port| !port.optional);
            let inputs = numbered(&path, "input", required.into_iter().chain(optional))?;
            cases.push((
                name,
                inputs,
                Some(numbered(&path, "output", model.outputs().iter())?),
            ));
        }
    }
    ensure!(
        !cases.is_empty(),
        "{} has no test_data_set_N folder",
        folder.display()
    );
    cases.sort_by(|a, b| a.0.cmp(&b.0));
    Ok(cases)
}

/// The export's outputs. A state dict is exported with the inputs that the case has.
fn in_onnxruntime(
    model: &Model,
    is_state_dict: bool,
    inputs: &NamedTensors,
    outputs: &NamedTensors,
) -> crate::Result<NamedTensors> {
    let (mut options, mut inputs) = (ExportOptions::new(), inputs.clone());
    if is_state_dict {
        let states = [("h0", "h_n"), ("c0", "c_n")];
        let has_state = states.iter().any(|(first, _)| inputs.get(first).is_some());
        let missing = states
            .iter()
            .filter(|(first, _)| has_state && inputs.get(first).is_none());
        let zeros = missing.filter_map(|(first, last)| {
            Some((
                first.to_string(),
                Tensor::zeros(DType::F32, outputs.get(last)?.shape()).ok()?,
            ))
        });
        options = options
            .lengths(inputs.get("lengths").is_some())
            .initial_state(has_state);
        inputs = inputs.clone().into_iter().chain(zeros).collect();
    }
    OnnxRuntime::find()?;
    OnnxRuntime::new(&model.to_onnx(&options)?)?.run(inputs)
}

pub fn run(arguments: &Arguments, out: &mut impl Write) -> Result<u8> {
    // ONNX Runtime reads this from its environment, and safe code can only set that for a new process.
    if std::env::var_os(NO_TELEMETRY).is_none() {
        let status = Command::new(std::env::current_exe()?)
            .args(std::env::args_os().skip(1))
            .env(NO_TELEMETRY, "1")
            .status()?;
        let code = status
            .code()
            .with_context(|| format!("the check ended with {status}"))?;
        return Ok(code as u8);
    }
    let path = &arguments.model.path;
    let model = if path.is_dir() {
        Model::load(path.join("model.onnx"))?
    } else {
        arguments.model.load()?
    };
    let cases = match path.is_dir() && arguments.inputs.given.files.is_empty() {
        true => test_cases(path, &model)?,
        false => vec![(String::new(), arguments.inputs.get(&model)?, None)],
    };
    let passed = compare(out, &model, cases, arguments.tolerance)?;
    writeln!(out, "{}", if passed { "ok" } else { "FAILED" })?;
    Ok(if passed { SUCCESS } else { FAILURE })
}

/// Whether a model passes on these inputs, or on made-up ones, and the table that shows it.
pub fn report(
    model: &Model,
    inputs: Option<NamedTensors>,
    tolerance: Option<f64>,
) -> Result<(bool, String)> {
    let inputs = inputs.map_or_else(|| GivenOrMadeUp::default().get(model), Ok)?;
    let mut table = Vec::new();
    let passed = compare(
        &mut table,
        model,
        vec![(String::new(), inputs, None)],
        tolerance,
    )?;
    Ok((passed, String::from_utf8(table)?))
}

fn compare(
    out: &mut impl Write,
    model: &Model,
    cases: Vec<Case>,
    tolerance: Option<f64>,
) -> Result<bool> {
    let gpu = Device::gpu().inspect(|gpu| note(format_args!("device: {gpu}")));
    let is_state_dict = model.0.state_dict.is_some();
    let mut passed = true;
    for (title, inputs, expected) in cases {
        let cpu = Session::new(model, &Device::cpu())?.run(inputs.iter())?;
        let mut columns = Vec::from_iter(expected.map(|expected| ("expected", expected)));
        match &gpu {
            Ok(gpu) => columns.push(("GPU", Session::new(model, gpu)?.run(inputs.iter())?)),
            Err(error) => note(format_args!("the GPU column is missing: {error}")),
        }
        match in_onnxruntime(model, is_state_dict, &inputs, &cpu) {
            Ok(outputs) => columns.push(("ONNX Runtime", outputs)),
            Err(error) => {
                note(format_args!("the ONNX Runtime column is missing: {error}"));
                passed &= error.kind() == ErrorKind::Unsupported;
            }
        }
        if columns.is_empty() {
            columns.push((
                "reference",
                Session::new(model, &Device::reference())?.run(inputs.iter())?,
            ));
        }
        columns.push(("CPU", cpu));
        passed &= table(out, &title, model, &columns, tolerance)?;
    }
    Ok(passed)
}

/// Prints the largest difference of each output for each pair of columns, and says whether all pass.
fn table(
    out: &mut impl Write,
    title: &str,
    model: &Model,
    columns: &[(&str, NamedTensors)],
    tolerance: Option<f64>,
) -> Result<bool> {
    let pairs: Vec<_> = (0..columns.len())
        .flat_map(|first| {
            columns[first + 1..]
                .iter()
                .map(move |second| (&columns[first], second))
        })
        .collect();
    let headings: Vec<_> = pairs
        .iter()
        .map(|(a, b)| format!("{} / {}", a.0, b.0))
        .collect();
    let width = model
        .outputs()
        .iter()
        .map(|port| port.name.len())
        .fold(title.len(), usize::max);
    writeln!(out, "{title:width$}   {}", headings.join("   "))?;
    let mut passed = true;
    for port in model.outputs() {
        let tolerance = tolerance.unwrap_or(if port.dtype == DType::F16 { 4e-3 } else { 1e-4 });
        write!(out, "{:width$}", port.name.escape_debug().to_string())?;
        for ((a, b), heading) in pairs.iter().zip(&headings) {
            let difference = b.1.largest_difference(
                &a.1.clone()
                    .into_iter()
                    .filter(|(name, _)| *name == port.name)
                    .collect(),
            );
            passed &= difference <= tolerance;
            write!(
                out,
                "   {:>1$}",
                format!(
                    "{}{difference:.1e}",
                    if difference <= tolerance { "" } else { "! " }
                ),
                heading.len()
            )?;
        }
        writeln!(out)?;
    }
    Ok(passed)
}
