//! What the command and the Python and npm packages need besides the public interface; not stable.

use std::sync::{Arc, OnceLock};

use unspool_ir::limits::{MAX_TENSOR_BYTES, checked_len};
use unspool_ir::{DType, Error, Result, Storage, Stored, Tensor};
use unspool_runtime::block_on;

use crate::ragged::List;
pub use crate::ragged::Window;
use crate::{Device, Model, NamedTensors, Session, SessionOptions, StateDictOptions, files};
#[cfg(feature = "cli")]
pub use crate::{
    command::{check::report as check, main as command},
    listings::{examples, loops},
};

/// A logger that takes only this library's records.
struct Warnings(fn(&str));

impl log::Log for Warnings {
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        metadata.target().starts_with("unspool")
    }

    fn log(&self, record: &log::Record) {
        if self.enabled(record.metadata()) {
            self.0(&record.args().to_string());
        }
    }

    fn flush(&self) {}
}

/// Hands each warning to `show`, unless the process has a logger already.
pub fn show_warnings(show: fn(&str)) {
    static LOGGER: OnceLock<Warnings> = OnceLock::new();
    if log::set_logger(LOGGER.get_or_init(|| Warnings(show))).is_ok() {
        log::set_max_level(log::LevelFilter::Warn);
    }
}

/// [`Model::load_with`] for a file that has no name to tell its format by.
pub fn model_from_bytes(bytes: Vec<u8>, options: &StateDictOptions) -> Result<Model> {
    files::refuse_lookalikes(&bytes)?;
    // It starts with the length of a JSON object, and then that.
    let is_safetensors = matches!(bytes[..], [_, _, _, _, 0, 0, 0, 0, b'{', ..]);
    Model::from_file(bytes, is_safetensors, None, options)
}

/// What an imported file says about itself: its named fields, and then its `metadata_props`.
pub fn metadata(model: &Model) -> [Vec<(String, String)>; 2] {
    model.0.metadata.as_text()
}

/// The label of the axis along which a model takes its examples, if it has one.
pub fn batch_label(model: &Model) -> Option<&str> {
    model.0.batch_label.as_deref()
}

/// Refuses a tensor that is past a limit, before its elements are copied.
pub fn check_size(dtype: DType, shape: &[usize]) -> Result<()> {
    checked_len(dtype, shape, MAX_TENSOR_BYTES).map(drop)
}

/// The elements of a tensor that holds them as `T`, with no copy unless something else shares them.
pub fn into_elements<T: Stored>(tensor: Tensor) -> Vec<T> {
    let storage = Storage::of(&tensor).clone();
    drop(tensor);
    match Arc::try_unwrap(storage) {
        Ok(mut own) => std::mem::take(T::elements_mut(&mut own)),
        Err(shared) => T::elements(&shared).to_vec(),
    }
}

/// Calls `poll` where a report of progress would be made, and saves each call its estimate.
pub fn with_poll(
    options: SessionOptions,
    poll: impl Fn() + Send + Sync + 'static,
) -> SessionOptions {
    SessionOptions {
        only_polls: true,
        ..options.report_progress(move |_| poll())
    }
}

/// The adapter at this position in [`Device::adapters`].
pub fn open_adapter(position: usize) -> Result<Device> {
    Device::at(position)
}

/// One position in [`Device::adapters`] for each hardware GPU, which may be listed once for each API.
pub fn hardware_adapters() -> Vec<usize> {
    Device::hardware_positions()
}

/// What [`Session::map_examples`] is made of, for a source that may itself use the session. Errors
/// count its examples from `first`.
pub fn window(session: &Session, shared: &NamedTensors, first: usize) -> Result<Window> {
    let list = List::new(&session.model, shared.iter())?;
    Ok(Window::new(list, &session.engine, first))
}

/// Runs the examples that wait. Gives the results up to the first that fails, and its error.
pub fn run_window(
    session: &mut Session,
    window: &mut Window,
) -> Result<(Vec<NamedTensors>, Option<Error>)> {
    session.engine.watch.begin();
    block_on(async { Ok(window.run(&mut session.engine).await) })
}

/// Runs all of `examples` through a window. Gives the results up to the first that fails, and its error.
pub async fn run_through_window(
    session: &mut Session,
    window: &mut Window,
    examples: &[NamedTensors],
) -> (Vec<NamedTensors>, Option<Error>) {
    let mut source = examples.iter().map(NamedTensors::iter);
    let mut results = Vec::new();
    loop {
        let (more, error) = window.advance(&mut session.engine, &mut source).await;
        let has_ended = more.is_empty() || error.is_some();
        results.extend(more);
        if has_ended {
            return (results, error);
        }
    }
}
