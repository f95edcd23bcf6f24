//! The CPU back end: SIMD kernels on strided views, over several threads.
//!
//! Elementwise expressions run over strips that stay in the nearest cache. One matrix product serves
//! `MatMul`, convolution and the recurrent layers. What is rare (float64 and integer products,
//! sorting) goes to the oracle's plain kernels.
//!
//! This crate is internal to Unspool: only what the `unspool` crate re-exports is stable.

mod backend;
mod codes;
mod context;
mod kernels;
mod memory;
mod panels;
mod threads;
mod widths;

#[cfg(test)]
mod tests;

pub use backend::Cpu;
pub use context::PackedWeights;
pub use kernels::check_scan;
pub use threads::Threads;
