//! Evaluates a graph on the host.
//!
//! The plain kernels are short, compute products in float64, and serve as the oracle and for constant folding.
//! The tuned kernels replace them for the float32 operators that take the time.
//!
//! This crate is internal to Unspool: only what the `unspool` crate re-exports is stable.

#![allow(
    clippy::disallowed_methods,
    reason = "not yet on `unspool_ir::internal`"
)]

mod layout;
mod packing;
mod plain;
mod program;
mod tuned;

pub use layout::{Layout, Strides, coalesce};
pub use packing::{Packing, live_rows};
pub use plain::{concat, evaluate, index_error, resolve_index};
pub use program::{Bounds, Kernels, Program, Value, release_points, trips_exceeded};
