//! ONNX Runtime, as the outside check on exports.

use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use half::f16;
use ort::session::builder::GraphOptimizationLevel;
use ort::value::{DynValue, PrimitiveTensorElementType};
use unspool_ir::{Element, Error, Result, Tensor, bail, ensure, error, with_element};

use crate::files::unfinished::Unfinished;
use crate::{Export, Model, NamedTensors, inputs};

/// `python -c` puts the current folder first on its path, as "". Before 3.11 only this takes it off.
const FIND_LIBRARY: &str = "import sys; sys.path[:] = filter(None, sys.path); \
    import importlib.util, pathlib; \
    capi = pathlib.Path(importlib.util.find_spec('onnxruntime').origin).parent / 'capi'; \
    print(next(p for name in ('libonnxruntime.*', 'onnxruntime.dll') for p in capi.glob(name)))";

/// An ONNX file loaded in ONNX Runtime's CPU provider.
///
/// The library is the one at `ORT_DYLIB_PATH`, or else that of the active Python's `onnxruntime` package. Start the
/// program with `ORT_DISABLE_TELEMETRY=1` to keep it from reporting home.
pub struct OnnxRuntime {
    session: ort::session::Session,
    /// The same file as Unspool reads it, for converting inputs.
    model: Model,
}

fn failed(cause: impl std::fmt::Display) -> Error {
    error!(Invalid, "ONNX Runtime: {cause}")
}

/// `PYTHONPATH` without the entries that mean the current folder, such as the empty one that
/// `PYTHONPATH=$PYTHONPATH:more` leaves.
fn python_path() -> OsString {
    let given = std::env::var_os("PYTHONPATH").unwrap_or_default();
    let elsewhere = std::env::split_paths(&given)
        .filter(|entry| entry.components().any(|part| part != Component::CurDir));
    std::env::join_paths(elsewhere).unwrap_or_default()
}

/// The current folder may be a downloaded model's, so no code from there is run or loaded.
fn library_of(python: &str) -> Option<PathBuf> {
    let done = Command::new(python)
        .args(["-c", FIND_LIBRARY])
        .env("PYTHONSAFEPATH", "1")
        .env("PYTHONPATH", python_path())
        // On Windows it would print in the system's code page.
        .env("PYTHONIOENCODING", "utf-8")
        .output()
        .ok()?;
    let path = String::from_utf8(done.stdout).ok()?;
    done.status.success().then(|| path.trim().into())
}

fn library() -> Option<PathBuf> {
    // A virtual environment on Windows has only `python`, so `python3` would be another one.
    let pythons = match cfg!(windows) {
        true => ["python", "python3"],
        false => ["python3", "python"],
    };
    let named = std::env::var_os("ORT_DYLIB_PATH").map(PathBuf::from);
    named.or_else(|| pythons.into_iter().find_map(library_of))
}

fn to_value<T: Element + PrimitiveTensorElementType + std::fmt::Debug + 'static>(
    tensor: &Tensor,
) -> ort::Result<DynValue> {
    Ok(ort::value::Tensor::from_array((tensor.shape().to_vec(), tensor.to_vec::<T>()))?.into_dyn())
}

fn from_value<T: Element + PrimitiveTensorElementType>(value: &DynValue) -> Result<Tensor> {
    let (shape, elements) = value.try_extract_tensor::<T>().map_err(failed)?;
    Tensor::new(
        Vec::from_iter(shape.iter().map(|&size| size as usize)),
        elements.to_vec(),
    )
}

impl OnnxRuntime {
    /// Loads the library, or says how to get it.
    pub fn find() -> Result<()> {
        Self::environment().map(drop)
    }

    fn environment() -> Result<&'static ort::environment::Environment> {
        static LOADED: OnceLock<Result<ort::environment::Environment>> = OnceLock::new();
        let load = || {
            let Some(path) = library() else {
                bail!(
                    Unsupported,
                    "ONNX Runtime was not found; run `pip install onnxruntime`, or set ORT_DYLIB_PATH to its library"
                )
            };
            let builder = ort::init_from(&path)
                .map_err(|cause| error!(Unsupported, "cannot load {}: {cause}", path.display()))?;
            builder.with_telemetry(false).build().map_err(failed)
        };
        LOADED.get_or_init(load).as_ref().map_err(Error::clone)
    }

    /// Loads an export.
    pub fn new(export: &Export) -> Result<Self> {
        let folder = Unfinished::new(tempfile::tempdir)?;
        let path = folder.path().join("export.onnx");
        export.save(&path).and_then(|()| Self::load(&path))
    }

    /// Loads a file that Unspool can read too.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let builder = ort::session::Session::builder(Self::environment()?).map_err(failed)?;
        let builder = builder
            .with_log_level(ort::logging::LogLevel::Fatal)
            .map_err(failed)?;
        let mut builder = builder
            .with_optimization_level(GraphOptimizationLevel::All)
            .map_err(failed)?;
        Ok(Self {
            model: Model::load(&path)?,
            session: builder.commit_from_file(path).map_err(failed)?,
        })
    }

    /// Runs the file on named inputs, which are converted as [`Session::run`](crate::Session::run) converts them.
    pub fn run(
        &mut self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl std::borrow::Borrow<Tensor>)>,
    ) -> Result<NamedTensors> {
        let (operators, ports) = (self.model.operators(), self.model.inputs());
        let is_recurrent = ["RNN", "GRU", "LSTM"]
            .iter()
            .any(|name| operators.contains_key(*name));
        let mut values = Vec::new();
        for (name, tensor) in inputs {
            let port = &ports[inputs::position(ports, "input", name.as_ref())?];
            let tensor = inputs::converted(port, tensor.borrow())?;
            ensure!(
                !(is_recurrent && tensor.is_empty()),
                Unsupported,
                "ONNX Runtime aborts on an empty batch, and '{}' is empty",
                port.name
            );
            let value = with_element!(tensor.dtype(), T => to_value::<T>(&tensor), to_value::<bool>(&tensor));
            values.push((port.name.clone(), value.map_err(failed)?));
        }
        let outputs = self.session.run(values).map_err(failed)?;
        let output = |port: &crate::Port| {
            let value = outputs
                .get(&port.name)
                .ok_or_else(|| failed(format_args!("it gave no '{}'", port.name)))?;
            Ok((
                port.name.clone(),
                with_element!(port.dtype, T => from_value::<T>(value), from_value::<bool>(value))?,
            ))
        };
        self.model.outputs().iter().map(output).collect()
    }
}

impl std::fmt::Debug for OnnxRuntime {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("OnnxRuntime")
            .field("model", &self.model)
            .finish_non_exhaustive()
    }
}
