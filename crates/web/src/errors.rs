//! Errors on their way to JavaScript, and options on their way from it.

use serde::de::DeserializeOwned;
use unspool::{Error, ErrorKind};
use wasm_bindgen::prelude::*;

pub type Result<T> = std::result::Result<T, Thrown>;

/// It is thrown as `[kind, message]`, of which the package makes an `UnspoolError`.
pub struct Thrown(Error);

impl From<Error> for Thrown {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl From<Thrown> for JsValue {
    fn from(Thrown(error): Thrown) -> Self {
        let kind = format!("{:?}", error.kind()).to_lowercase();
        js_sys::Array::of2(&kind.into(), &error.to_string().into()).into()
    }
}

pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Invalid, message)
}

/// Options come as JSON, so that a misspelt name or a wrong type is an error.
pub fn parse_options<T: DeserializeOwned>(json: &str) -> Result<T> {
    serde_json::from_str(json).map_err(|cause| {
        let cause = cause.to_string();
        // The caller never saw the text that the position is in.
        let cause = cause.rsplit_once(" at line ").map_or(&*cause, |cut| cut.0);
        invalid(format!("the options: {cause}")).into()
    })
}
