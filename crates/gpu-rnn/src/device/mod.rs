//! Everything between a dispatch and wgpu. Nothing here knows what a kernel computes.

pub mod adapter;
mod arena;
pub mod bindings;
pub mod cost;
pub mod elements;
pub mod encoder;
pub mod faults;
pub mod gpu;
pub mod pipeline;
mod polling;
pub mod pool;
pub mod profile;
pub mod progress;
pub mod readback;
mod submission;
