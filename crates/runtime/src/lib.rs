//! Lowers a graph once to a flat schedule, and runs it with one executor on any [`Backend`].
//!
//! | Stage | When | What |
//! |---|---|---|
//! | lower | once for a graph and a device | a [`Schedule`]: what the host computes, what fuses, and when each value dies |
//! | prepare | the same | a [`Program`]: the back end's kernel for each [`KernelSpec`] |
//! | bind | when a step meets new sizes | the type rule checks the operands, and gives the results' shapes |
//! | issue | on every call and trip | the back end gets a [`Launch`]: views and host values, never the graph |
//!
//! An [`Executor`] never blocks. It pauses when it needs a value from the device, and after each
//! piece of work, which is where a [`Watch`] reports progress and cancels. [`Executor::run`] is the
//! one driver. It is async, and [`block_on`] makes a blocking call of it.
//!
//! This crate is internal to Unspool: only what the `unspool` crate re-exports is stable.

mod backend;
mod execute;
mod expression;
mod kernel;
mod lower;
mod packing;
mod print;
mod program;
mod schedule;
mod turns;
mod value;
mod watch;
mod weights;

#[cfg(test)]
mod tests;

pub use backend::{Backend, Download, Fault, Request, Target};
pub use execute::Executor;
pub use expression::{Expression, Function, Line, Term};
pub use kernel::{Fused, KernelSpec, Launch, Operator, Shapes};

pub use packing::Packing;
pub use program::Program;
pub use schedule::Schedule;
pub use turns::{block_on, give_way, is_blocking};
pub use unspool_oracle::Bounds;
pub use value::{Scalar, Value, View};
pub use watch::{Progress, Reporter, Watch};
pub use weights::WeightCache;
