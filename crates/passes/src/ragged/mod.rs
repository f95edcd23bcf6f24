//! Gets graphs ready to run on their real rows.
//!
//! The joining itself is a form of batching, in `batch::joined`, and starts from the program for one
//! example. [`one_example`] finds that in a graph that takes a padded batch.

mod footprint;
mod one_example;
mod packed;

pub use footprint::Footprint;
pub use one_example::{Padding, Place, one_example};
pub use packed::packs_to_rows;
