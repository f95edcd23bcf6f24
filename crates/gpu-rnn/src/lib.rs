//! Runs a graph of plain tensors on a GPU.
//!
//! A [`Program`] decides once where each value lives and which operators fuse. Each call walks that plan with the
//! actual shapes, checks them with the graph's type rule, and writes dispatches to a [`Recorder`], which submits
//! them when the host needs a result. Slices, transposes and broadcasts are views, and cost no dispatch.
//!
//! This crate is internal to Unspool: only what the `unspool` crate re-exports is stable.

#![allow(
    clippy::disallowed_methods,
    reason = "not yet on `unspool_ir::internal`"
)]

mod cost;
mod device;
mod functions;
mod fusion;
mod kernels;
mod loops;
mod memory;
mod placement;
mod plan;
mod polling;
mod readback;
mod recorder;
mod run;
mod submission;
mod tuning;

pub use device::{Gpu, GpuOptions, adapters, check_limits};
pub use memory::DeviceTensor;
pub use recorder::{Counts, Recorder};
pub use run::{Program, Value};
pub use tuning::Tuning;
pub use unspool_shaders::{Kernel, Staging, Tile};
