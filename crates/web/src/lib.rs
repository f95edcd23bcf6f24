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

/// A panic cannot unwind here, so its call would never end. `on_panic` is given its message.
#[wasm_bindgen]
pub fn start(on_panic: Function) {
    unspool::for_bindings::show_warnings(|warning| warn(&format!("unspool: {warning}")));
    std::panic::set_hook(Box::new(move |panic| {
        _ = on_panic.call1(&JsValue::NULL, &panic.to_string().into());
    }));
}
