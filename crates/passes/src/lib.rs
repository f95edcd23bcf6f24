//! Passes: each reads a graph and gives a new one that computes the same.
//!
//! | Pass | Afterwards |
//! |---|---|
//! | [`lower_tuples`], [`lower_lists`], [`sink_packs`] then [`cancel_packs`] | every value is a tensor |
//! | [`simplify`], [`remove_dead`] | the graph is smaller |
//! | [`mark_live_rows`], [`hoist`] | loops do less on each trip; for running only |
//! | [`projections_to_loops`] | ONNX can express every recurrent layer |
//! | [`batch`] | a program for one example takes a batch |
//!
//! This crate is internal to Unspool: only what the `unspool` crate re-exports is stable.

mod batch;
mod dead;
mod hoist;
mod lists;
mod live_rows;
mod packing;
mod projection;
mod simplify;
mod tuples;

pub use batch::batch;
pub use dead::remove_dead;
pub use hoist::hoist;
pub use lists::lower_lists;
pub use live_rows::mark_live_rows;
pub use packing::{cancel_packs, sink_packs};
pub use projection::projections_to_loops;
pub use simplify::{Rule, simplify};
pub use tuples::{lower_local_tuples, lower_tuples};
