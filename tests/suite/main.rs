//! Tests across the crates. `cargo xtask test` sets up what they need.
//!
//! Those under `gpu` need only an adapter, so the bundle can run them on any host.

mod axes;
mod batching;
mod batching_corners;
mod cells;
mod composing;
mod conformance;
mod control_flow;
mod conversions;
mod corners;
mod examples;
mod export;
mod gpu;
mod import;
mod import_files;
mod import_forms;
mod labelling;
mod layers;
mod loop_costs;
mod machine_code;
mod modules;
mod mutations;
mod operators;
mod passes;
mod ragged;
#[allow(clippy::disallowed_methods, reason = "it names the forwarders too")]
mod released;
mod rendered_kernels;
mod robustness;
mod running;
mod sampling;
mod state_dicts;
mod stream_state;
mod streams;
mod support;
