//! Runs the Rust examples of the README and the docs. The tests across crates are in `suite/`.

#![cfg(doctest)]

#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/state-dicts.md")]
#[doc = include_str!("../../docs/exporting.md")]
#[doc = include_str!("../../docs/control-flow.md")]
#[doc = include_str!("../../docs/streams.md")]
#[doc = include_str!("../../docs/ragged.md")]
#[doc = include_str!("../../docs/running.md")]
pub struct Docs;
