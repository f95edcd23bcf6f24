//! Devices and sessions. The package makes one call at a time on each session.

use js_sys::{Array, Function};
use serde::Deserialize;
use unspool::{NamedTensors, SessionOptions, for_bindings};
use wasm_bindgen::prelude::*;

use crate::arrays::{Inputs, entries, lists_of_entries};
use crate::errors::{Result, Thrown, parse_options};
use crate::model::Model;

#[wasm_bindgen]
pub struct Device(pub(crate) unspool::Device);

#[wasm_bindgen]
impl Device {
    pub fn cpu() -> Self {
        Self(unspool::Device::cpu())
    }

    pub fn reference() -> Self {
        Self(unspool::Device::reference())
    }

    pub async fn gpu() -> Result<Self> {
        Ok(Self(unspool::Device::gpu_async().await?))
    }

    pub fn describe(&self) -> String {
        self.0.to_string()
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct SessionFields {
    half_weights: bool,
    max_trips: Option<u64>,
    memory_budget: Option<u64>,
    seed: u64,
}

pub fn session_options(json: &str) -> Result<SessionOptions> {
    let given: SessionFields = parse_options(json)?;
    let mut options = SessionOptions::new()
        .threads(1)
        .half_weights(given.half_weights)
        .seed(given.seed);
    if let Some(trips) = given.max_trips {
        options = options.max_trips(trips);
    }
    if let Some(bytes) = given.memory_budget {
        options = options.memory_budget(bytes);
    }
    Ok(options)
}

/// An object of its own, since a session is borrowed for as long as a call lasts.
#[wasm_bindgen]
pub struct Canceller(pub(crate) unspool::Canceller);

#[wasm_bindgen]
impl Canceller {
    pub fn cancel(&self) {
        self.0.cancel();
    }
}

#[wasm_bindgen]
pub struct Session(unspool::Session);

#[wasm_bindgen]
impl Session {
    /// `report` is given the milliseconds so far, and the part that is done if that is known.
    #[wasm_bindgen(constructor)]
    pub fn new(model: &Model, device: &Device, options: &str, report: Function) -> Result<Self> {
        let options = session_options(options)?.report_progress(move |progress| {
            let elapsed = progress.elapsed.as_secs_f64() * 1e3;
            _ = report.call2(&JsValue::NULL, &elapsed.into(), &progress.fraction.into());
        });
        Ok(Self(unspool::Session::with_options(
            &model.0, &device.0, &options,
        )?))
    }

    pub fn canceller(&self) -> Canceller {
        Canceller(self.0.canceller())
    }

    pub async fn run(&mut self, inputs: Inputs) -> Result<Array> {
        entries(self.0.run_async(inputs.into_named()).await?.iter())
    }

    /// Gives the results before any example that fails, and then that one's error or `undefined`.
    pub async fn map(
        &mut self,
        first: usize,
        examples: Vec<Inputs>,
        shared: Inputs,
    ) -> Result<Array> {
        let examples: Vec<NamedTensors> = examples.into_iter().map(Inputs::into_named).collect();
        let mut window = for_bindings::window(&self.0, &shared.into_named(), first)?;
        let (results, error) =
            for_bindings::run_through_window(&mut self.0, &mut window, &examples).await;
        let error = error.map_or(JsValue::UNDEFINED, |error| Thrown::from(error).into());
        Ok(Array::of2(&lists_of_entries(&results)?.into(), &error))
    }

    /// As JSON.
    pub fn counters(&self) -> String {
        let counters = self.0.counters();
        let all = serde_json::json!({
            "dispatches": counters.dispatches,
            "submits": counters.submits,
            "readbacks": counters.readbacks,
            "uploadedBytes": counters.uploaded_bytes,
            "downloadedBytes": counters.downloaded_bytes,
            "peakBytes": counters.peak_bytes,
        });
        all.to_string()
    }
}
