//! Each primitive as dispatches. A kernel sees the encoder, views and host values, never the graph.
//!
//! `choice` says which kernel runs what. `groups`, `operands`, `persistent`, `pipelines`, `tiled`,
//! `weights` and `wgsl` are what the kernels share.

pub mod choice;
pub mod elementwise;
mod groups;
pub mod indexing;
mod lanes;
mod operands;
mod persistent;
mod pipelines;
pub mod product;
mod recurrent;
pub mod scan;
mod sort;
mod tiled;
pub mod weights;
mod wgsl;
mod windows;
