//! Everything between a dispatch and wgpu. Nothing here knows what a kernel computes.

pub mod adapter;
mod arena;
pub mod bindings;
mod commands;
mod copying;
pub mod cost;
pub mod elements;
pub mod encoder;
pub mod faults;
pub mod gpu;
pub mod pipeline;
#[cfg_attr(target_family = "wasm", path = "browser.rs")]
#[cfg_attr(not(target_family = "wasm"), path = "native.rs")]
mod platform;
pub mod pool;
pub mod profile;
pub mod progress;
pub mod readback;
mod submission;
