//! What the command and the Python and npm packages need besides the public interface; not stable.

use std::sync::Arc;

use unspool_ir::{Error, Result, Storage, Stored, Tensor};

use crate::ragged::List;
pub use crate::ragged::Window;
use crate::{Device, Model, NamedTensors, Session, SessionOptions};
#[cfg(feature = "cli")]
pub use crate::{
    command::{check::report as check, main as command},
    listings::{examples, loops},
};
use unspool_runtime::block_on;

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

/// What an imported file says about itself: its named fields, and then its `metadata_props`.
pub fn metadata(model: &Model) -> [Vec<(String, String)>; 2] {
    model.0.metadata.as_text()
}

/// Runs one stretch of a lazy map, which starts at the example numbered `first`. Adds to `results`
/// those before any that fails.
pub async fn map_stretch(
    session: &mut Session,
    first: usize,
    examples: &[NamedTensors],
    shared: &[(&str, Tensor)],
    results: &mut Vec<NamedTensors>,
) -> Result<()> {
    session.map_stretch(first, examples, shared, results).await
}

/// The label of the axis along which a model takes its examples, if it has one.
pub fn batch_label(model: &Model) -> Option<&str> {
    model.0.batch_label.as_deref()
}

/// What [`Session::map_examples`] is made of, for a source that may itself use the session.
pub fn window(session: &Session, shared: &[(&str, Tensor)]) -> Result<Window> {
    let list = List::new(&session.model, shared)?;
    Ok(Window::new(list, &session.engine, 0))
}

/// Runs the examples that wait. Gives the results up to the first that fails, and its error.
pub fn run_window(
    session: &mut Session,
    window: &mut Window,
) -> Result<(Vec<NamedTensors>, Option<Error>)> {
    session.engine.watch.begin();
    block_on(async { Ok(window.run(&mut session.engine).await) })
}
