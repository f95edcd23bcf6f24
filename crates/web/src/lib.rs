//! Thin wrappers of the `unspool` crate for JavaScript. The modules in `library/` give them their
//! public form.

#![cfg(target_family = "wasm")]

mod arrays;
mod errors;
mod model;
mod session;
mod streams;

use js_sys::Function;
use wasm_bindgen::prelude::*;

#[wasm_bindgen]
extern "C" {
    #[wasm_bindgen(js_namespace = console)]
    fn warn(message: &str);
}

/// Hands the library's warnings to the console.
struct Warnings;

impl log::Log for Warnings {
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        metadata.target().starts_with("unspool")
    }

    fn log(&self, record: &log::Record) {
        if self.enabled(record.metadata()) {
            warn(&format!("unspool: {}", record.args()));
        }
    }

    fn flush(&self) {}
}

/// A panic cannot unwind here, so its call would never end. `on_panic` is given its message.
#[wasm_bindgen]
pub fn start(on_panic: Function) {
    if log::set_logger(&Warnings).is_ok() {
        log::set_max_level(log::LevelFilter::Warn);
    }
    std::panic::set_hook(Box::new(move |panic| {
        _ = on_panic.call1(&JsValue::NULL, &panic.to_string().into());
    }));
}
