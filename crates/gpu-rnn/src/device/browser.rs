//! What differs in a browser, where nothing may block and errors come late. `native.rs` has the same
//! items for every other platform.

use std::borrow::Cow;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Poll, Waker};

use js_sys::{Function, Promise, Reflect};
use wasm_bindgen::prelude::wasm_bindgen;
use wasm_bindgen_futures::JsFuture;

pub(crate) const CAN_BLOCK: bool = false;

/// How long a wait goes on before the caller can give up.
const PATIENCE_MS: u32 = 20;

#[wasm_bindgen]
extern "C" {
    #[wasm_bindgen(js_name = setTimeout)]
    fn set_timeout(callback: &Function, milliseconds: u32);
}

/// The browser offers one at a time.
pub(crate) async fn adapters(instance: &wgpu::Instance) -> Vec<wgpu::Adapter> {
    let fastest = wgpu::RequestAdapterOptions {
        power_preference: wgpu::PowerPreference::HighPerformance,
        ..Default::default()
    };
    Vec::from_iter(instance.request_adapter(&fastest).await)
}

/// Browsers keep the description to themselves, which is all that wgpu reads.
pub(crate) fn adapter_info(device: &wgpu::Device) -> wgpu::AdapterInfo {
    let mut info = device.adapter_info();
    let field = |name: &str| {
        let all = Reflect::get(device.as_webgpu()?, &"adapterInfo".into()).ok()?;
        Reflect::get(&all, &name.into()).ok()?.as_string()
    };
    if info.name.is_empty() {
        let words = Vec::from_iter(["vendor", "architecture"].into_iter().filter_map(field));
        info.name = words.join(" ").trim().into();
    }
    info
}

/// The standard requires this directive, and naga refuses it.
pub(crate) fn with_directives(source: &str) -> Cow<'_, str> {
    match source.contains("@builtin(subgroup_") {
        true => format!("enable subgroups;\n{source}").into(),
        false => source.into(),
    }
}

/// A browser reports an error only later, on its console. It also drops each submit that the error
/// has spoilt, which the next readback finds.
pub(crate) fn catching<T>(_: &wgpu::Device, work: impl FnOnce() -> T) -> (T, Option<wgpu::Error>) {
    (work(), None)
}

#[derive(Default)]
struct Answer {
    outcome: Option<Result<(), String>>,
    waker: Option<Waker>,
}

/// The end of a submit.
#[derive(Clone, Default)]
pub(crate) struct Fence(Arc<Mutex<Answer>>);

impl Fence {
    pub fn submit(queue: &wgpu::Queue, commands: Option<wgpu::CommandBuffer>) -> Option<Self> {
        queue.submit(commands);
        let fence = Self::default();
        let own = fence.clone();
        queue.on_submitted_work_done(move || own.answer(Ok(())));
        Some(fence)
    }

    fn lock(&self) -> MutexGuard<'_, Answer> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn answer(&self, outcome: Result<(), String>) {
        let mut answer = self.lock();
        answer.outcome = Some(outcome);
        if let Some(waker) = answer.waker.take() {
            waker.wake();
        }
    }

    /// Waits a moment, and says whether the submit has ended, or why it never will.
    pub async fn wait_briefly(&self, _: &wgpu::Device) -> Result<bool, String> {
        let timer = Promise::new(&mut |resolve, _| set_timeout(&resolve, PATIENCE_MS));
        let mut timer = std::pin::pin!(JsFuture::from(timer));
        std::future::poll_fn(|context| {
            let mut answer = self.lock();
            if let Some(outcome) = answer.outcome.clone() {
                return Poll::Ready(outcome.map(|()| true));
            }
            answer.waker = Some(context.waker().clone());
            timer.as_mut().poll(context).map(|_| Ok(false))
        })
        .await
    }
}

/// The moment at which a buffer can be read.
pub(crate) struct Mapping(Fence);

impl Mapping {
    /// Asks for the first `bytes` of a buffer that the submit fills.
    pub fn start(buffer: &wgpu::Buffer, bytes: u64, _submit: Fence) -> Self {
        let mapped = Fence::default();
        let own = mapped.clone();
        buffer.map_async(wgpu::MapMode::Read, ..bytes, move |result| {
            own.answer(result.map_err(|error| error.to_string()))
        });
        Self(mapped)
    }

    /// As [`Fence::wait_briefly`].
    pub async fn wait_briefly(&self, device: &wgpu::Device) -> Result<bool, String> {
        self.0.wait_briefly(device).await
    }
}
