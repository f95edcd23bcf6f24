//! What every primitive means: one short kernel for each, and a small walker of graphs.
//!
//! The kernels compute products in float64. They fold constants, compute sizes for the runtime, and
//! take what a back end has no faster kernel for. The walker shares nothing with the runtime, so
//! that tests can check one against the other.
//!
//! This crate is internal to Unspool: only what the `unspool` crate re-exports is stable.

mod kernels;
mod schedule;
mod walker;

pub use kernels::{
    Number, Poll, Sequences, activate, concat, evaluate, evaluate_within, integer_function,
    integer_unary, real_function, scatter_into,
};
pub use walker::{Bounds, Program, Value, trips_exceeded};
