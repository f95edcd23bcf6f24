//! Streams. The package makes one call at a time on them.

use js_sys::Array;
use serde_json::json;
use unspool::StreamOptions;
use wasm_bindgen::prelude::*;

use crate::arrays::{Inputs, entries, lists_of_entries};
use crate::errors::{Result, parse_options};
use crate::model::{Model, describe};
use crate::session::{Canceller, Device, session_options};

/// Names one open stream.
#[wasm_bindgen]
pub struct Stream(unspool::Stream);

#[wasm_bindgen]
impl Stream {
    /// A list of objects can be passed only by giving them up.
    pub fn copy(&self) -> Self {
        Self(self.0)
    }
}

#[wasm_bindgen]
pub struct Streams(unspool::Streams);

#[wasm_bindgen]
impl Streams {
    /// `state` is a JSON list of `[output, input, batch axis or null]`.
    #[wasm_bindgen(constructor)]
    pub fn new(
        model: &Model,
        device: &Device,
        options: &str,
        state: &str,
        shared: Inputs,
    ) -> Result<Self> {
        let mut options = StreamOptions::new().session(session_options(options)?);
        for (output, input, axis) in parse_options::<Vec<(String, String, Option<usize>)>>(state)? {
            options = options.state(&output, &input, axis);
        }
        for (name, tensor) in shared.into_named() {
            options = options.shared(&name, tensor);
        }
        Ok(Self(unspool::Streams::new(&model.0, &device.0, &options)?))
    }

    /// As JSON.
    pub fn describe(&self) -> String {
        let all =
            json!({ "inputs": describe(self.0.inputs()), "outputs": describe(self.0.outputs()) });
        all.to_string()
    }

    pub fn canceller(&self) -> Canceller {
        Canceller(self.0.canceller())
    }

    pub fn open(&mut self) -> Result<Stream> {
        Ok(Stream(self.0.open()?))
    }

    pub fn reset(&mut self, stream: &Stream) -> Result<()> {
        Ok(self.0.reset(stream.0)?)
    }

    pub fn close(&mut self, stream: &Stream) -> Result<()> {
        Ok(self.0.close(stream.0)?)
    }

    pub async fn save(&mut self, stream: &Stream) -> Result<Array> {
        entries(self.0.save_async(stream.0).await?.iter())
    }

    pub fn restore(&mut self, stream: &Stream, state: Inputs) -> Result<()> {
        Ok(self.0.restore(stream.0, &state.into_named())?)
    }

    pub async fn advance(
        &mut self,
        streams: Vec<Stream>,
        chunks: Vec<Inputs>,
        outputs: Vec<String>,
    ) -> Result<Array> {
        let outputs = Vec::from_iter(outputs.iter().map(String::as_str));
        let streams = streams.into_iter().map(|stream| stream.0);
        let chunks = streams.zip(chunks.into_iter().map(Inputs::into_named));
        lists_of_entries(&self.0.advance_async(chunks, &outputs).await?)
    }
}
