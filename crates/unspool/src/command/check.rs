//! Comparing the GPU, the CPU and the export in ONNX Runtime, with each other and with a test's expected outputs.

use std::io::Write;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::Args;
use unspool_ir::Op;

use super::arguments::ModelFile;
use super::made_up::GivenOrMadeUp;
use super::terminal::note;
use super::{FAILURE, SUCCESS};
use crate::{
    DType, Device, Error, ErrorKind, ExportOptions, Model, NamedTensors, OnnxRuntime, Port,
    Session, Tensor, arrays, pipelines,
};

const NO_TELEMETRY: &str = "ORT_DISABLE_TELEMETRY";

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelFile,
    #[command(flatten)]
    inputs: GivenOrMadeUp,
    /// The largest difference that passes; relative for values beyond 1 [default: 1e-4; 4e-3 for float16;
    /// 2e-2 with DynamicQuantizeLSTM]
    #[arg(long)]
    tolerance: Option<f64>,
}

struct Case {
    title: String,
    inputs: NamedTensors,
    expected: Option<NamedTensors>,
}

impl Case {
    fn of(inputs: NamedTensors) -> Self {
        Self {
            title: String::new(),
            inputs,
            expected: None,
        }
    }
}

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
        let (name, tensor) = arrays::read_onnx_tensor(path)?;
        let name = if name.is_empty() { &port.name } else { &name };
        Ok((name.clone(), tensor))
    };
    paths.zip(ports).map(read).collect()
}

fn test_cases(folder: &Path, model: &Model) -> Result<Vec<Case>> {
    // Files without names give the inputs that have no default first.
    let mut inputs = Vec::from_iter(model.inputs());
    inputs.sort_by_key(|port| port.optional);
    let mut cases = Vec::new();
    for entry in folder.read_dir()? {
        let entry = entry?;
        let title = entry.file_name().to_string_lossy().into_owned();
        if title.starts_with("test_data_set") {
            cases.push(Case {
                title,
                inputs: numbered(&entry.path(), "input", inputs.iter().copied())?,
                expected: Some(numbered(&entry.path(), "output", model.outputs().iter())?),
            });
        }
    }
    ensure!(
        !cases.is_empty(),
        "{} has no test_data_set_N folder",
        folder.display()
    );
    cases.sort_by(|a, b| a.title.cmp(&b.title));
    Ok(cases)
}

/// The export's outputs. A state dict is exported with the inputs that the case has.
fn in_onnxruntime(
    model: &Model,
    inputs: &NamedTensors,
    outputs: &NamedTensors,
) -> crate::Result<NamedTensors> {
    let has = |name| inputs.get(name).is_some();
    let mut options = ExportOptions::new();
    let mut given = Vec::from_iter(inputs.clone());
    if model.0.state_dict.is_some() {
        let has_state = has("h0") || has("c0");
        options = options.lengths(has("lengths")).initial_state(has_state);
        // An export takes all of the state or none of it.
        for (first, last) in [("h0", "h_n"), ("c0", "c_n")] {
            if has_state
                && !has(first)
                && let Some(last) = outputs.get(last)
            {
                given.push((first.into(), Tensor::zeros(DType::F32, last.shape())?));
            }
        }
    }
    OnnxRuntime::find()?;
    OnnxRuntime::new(&model.to_onnx(&options)?)?.run(given)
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
        false => vec![Case::of(arguments.inputs.get(&model, &mut note)?)],
    };
    let passed = compare(out, &mut note, &model, cases, arguments.tolerance)?;
    writeln!(out, "{}", if passed { "ok" } else { "FAILED" })?;
    Ok(if passed { SUCCESS } else { FAILURE })
}

/// Whether a model passes on these inputs, or on made-up ones, and the notes and table that show it.
pub fn report(
    model: &Model,
    inputs: Option<NamedTensors>,
    tolerance: Option<f64>,
) -> crate::Result<(bool, String)> {
    let is_made_up = inputs.is_none();
    let mut table = Vec::new();
    let mut notes = String::new();
    let note = &mut |line: String| notes.extend([&line, "\n"]);
    let passed = inputs
        .map_or_else(|| GivenOrMadeUp::default().get(model, note), Ok)
        .and_then(|inputs| compare(&mut table, note, model, vec![Case::of(inputs)], tolerance));
    // The library's own errors keep their kind.
    let passed = passed.map_err(|error| {
        let invalid = |other| Error::new(ErrorKind::Invalid, format!("{other:#}"));
        let error: Error = error.downcast().unwrap_or_else(invalid);
        match is_made_up {
            true => error.within("on made-up inputs"),
            false => error,
        }
    })?;
    Ok((passed, notes + &String::from_utf8_lossy(&table)))
}

fn compare(
    out: &mut impl Write,
    note: &mut impl FnMut(String),
    model: &Model,
    cases: Vec<Case>,
    tolerance: Option<f64>,
) -> Result<bool> {
    let gpu = Device::gpu().inspect(|gpu| note(format!("device: {gpu}")));

    let mut passed = true;
    for case in cases {
        let on = |device: &Device| Session::new(model, device)?.run(case.inputs.iter());
        let cpu = on(&Device::cpu())?;
        let mut columns = Vec::from_iter(case.expected.map(|expected| ("expected", expected)));
        match &gpu {
            Ok(gpu) => columns.push(("GPU", on(gpu)?)),
            Err(error) => note(format!("the GPU column is missing: {error}")),
        }
        match in_onnxruntime(model, &case.inputs, &cpu) {
            Ok(outputs) => columns.push(("ONNX Runtime", outputs)),
            Err(error) => {
                note(format!("the ONNX Runtime column is missing: {error}"));
                passed &= error.kind() == ErrorKind::Unsupported;
            }
        }
        if columns.is_empty() {
            columns.push(("reference", on(&Device::reference())?));
        }
        columns.push(("CPU", cpu));
        passed &= table(out, &case.title, model, &columns, tolerance)?;
    }
    Ok(passed)
}

fn usual_tolerance(model: &Model, output: &Port) -> f64 {
    let may_round = |op: &Op| matches!(op, Op::Recurrent(layer) if layer.may_round_to_bytes);
    if pipelines::has(&model.0.source, may_round) {
        2e-2
    } else if output.dtype == DType::F16 {
        4e-3
    } else {
        1e-4
    }
}

/// Prints the largest difference of each output for each pair of columns, and says whether all pass.
fn table(
    out: &mut impl Write,
    title: &str,
    model: &Model,
    columns: &[(&str, NamedTensors)],
    tolerance: Option<f64>,
) -> Result<bool> {
    let mut pairs = Vec::new();
    for (at, (first, expected)) in columns.iter().enumerate() {
        for (second, found) in &columns[at + 1..] {
            pairs.push((format!("{first} / {second}"), expected, found));
        }
    }
    let names = model.outputs().iter().map(|port| port.name.len());
    let width = names.fold(title.len(), usize::max);
    write!(out, "{title:width$}")?;
    for (heading, ..) in &pairs {
        write!(out, "   {heading}")?;
    }
    writeln!(out)?;
    let mut passed = true;
    for port in model.outputs() {
        let tolerance = tolerance.unwrap_or_else(|| usual_tolerance(model, port));
        write!(out, "{:width$}", port.name.escape_debug().to_string())?;
        for (heading, expected, found) in &pairs {
            // A test need not give every output.
            let own = expected
                .get(&port.name)
                .map(|tensor| (&port.name, tensor.clone()));
            let difference = found.largest_difference(&NamedTensors::from_iter(own));
            let is_close = difference <= tolerance;
            passed &= is_close;
            let cell = format!("{}{difference:.1e}", if is_close { "" } else { "! " });
            write!(out, "   {cell:>0$}", heading.len())?;
        }
        writeln!(out)?;
    }
    Ok(passed)
}
