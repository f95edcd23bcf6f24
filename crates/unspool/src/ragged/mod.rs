//! Runs examples of different sizes at the cost of their real rows.
//!
//! A batched model is padded, which is what it means and what it exports. To run, the program for one
//! example is batched again with the examples joined end to end (`plan`). A list is cut into
//! `groups` that fit the memory budget, and each of those is joined, `run`, and taken apart.

mod examples;
mod groups;
mod lists;
mod padded;
mod plan;
mod run;
mod window;

#[cfg(feature = "cli")]
pub(crate) use examples::Collation;
pub(crate) use lists::List;
pub(crate) use padded::run_without_padding;
pub(crate) use plan::Plan;
pub use window::Window;
