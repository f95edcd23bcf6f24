//! The runtime's back end for any GPU, through wgpu.
//!
//! | Part | Its job |
//! |---|---|
//! | `backend` | [`GpuBackend`]: what the executor calls |
//! | `kernels/` | turns one launch, which is views and host scalars, into dispatches |
//! | `device/` | buffers, the stream of commands and the submits that it is cut into, readbacks |
//! | `tuning` | the tables and the costs that choose among a kernel's variants |
//!
//! Each uses only those below it.
//!
//! This crate is internal to Unspool: only what the `unspool` crate re-exports is stable.

mod backend;
mod device;
mod kernels;
mod tuning;

pub use backend::GpuBackend;
pub use device::adapter::{adapters, check_limits, find_adapters};
pub use device::encoder::Counts;
pub use device::gpu::{Gpu, GpuOptions};
pub use device::pool::{Value, View};
pub use kernels::scan::check_scan;
pub use kernels::weights::UploadedWeights;
pub use tuning::{Tuning, When};
pub use unspool_shaders::{Kernel, LIBRARY, Staging, Tile};
