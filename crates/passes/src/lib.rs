//! Passes: each reads a graph and gives a new one that computes the same.
//!
//! | Pass | Afterwards |
//! |---|---|
//! | [`lower_tuples`], [`lower_lists`], [`sink_packs`] then [`cancel_packs`] | every value is a tensor |
//! | [`simplify`], [`remove_dead`] | the graph is smaller |
//! | [`hoist`], then [`narrow_loops`], then [`multiply_steps_in_blocks`] | loops do less on each trip; for running only |
//! | [`use_narrow_weights`] | quantised weights stay one byte each; for running only |
//! | [`guard_poles`] | a float64 sum that float32 would cancel at a pole is an error; for a GPU |
//! | [`stack_layers`] | one-way layers that feed each other are one node; the last pass for a GPU |
//! | [`projections_to_loops`] | ONNX can express every recurrent layer |
//! | [`batch`] | a program for one example takes a padded batch |
//! | [`find_scalars`] | the types know the indices and lengths that hid in tensors; for running only |
//! | [`compile_loops`] | recurrences are scans; for running only |
//! | [`one_example`], [`join`], [`packs_to_rows`] | ragged sequences are rows, with no padding; for running only |
//! | [`keep_empty_chunks`], then [`stream()`] | a program for a whole sequence takes a chunk of it, and a state |
//!
//! This crate is internal to Unspool: only what the `unspool` crate re-exports is stable.

mod batch;
mod byte_weights;
mod dead;
mod hoist;
mod lengths;
mod lists;
mod narrow;
mod nesting;
mod packing;
mod poles;
mod projection;
mod ragged;
mod scan;
mod simplify;
mod stacks;
mod step_products;
mod stream;
mod tuples;
mod uniform;

pub use batch::{Form, Joined, batch, join};
pub use byte_weights::use_narrow_weights;
pub use dead::remove_dead;
pub use hoist::hoist;
pub use lists::lower_lists;
pub use narrow::{Thrift, narrow_loops};
pub use packing::{cancel_packs, sink_packs};
pub use poles::guard_poles;
pub use projection::projections_to_loops;
pub use ragged::{Footprint, Padding, Place, one_example, packs_to_rows};
pub use scan::{Accepts, Refusal, Verdict, collect_buffers, compile_loops};
pub use simplify::{Rule, simplify};
pub use stacks::stack_layers;
pub use step_products::{BLOCK_ELEMENTS, multiply_steps_in_blocks};
pub use stream::{keep_empty_chunks, stream};
pub use tuples::{lower_local_tuples, lower_tuples};
pub use uniform::find_scalars;
