//! The graph that every other Unspool crate reads or writes.
//!
//! A [`Graph`] is in SSA form. A [`Block`] has parameters, nodes and results; `If` and `Loop` nodes own blocks,
//! which may read outer values. Three choices shape everything else:
//!
//! - **Sizes are scalar operands.** `Reshape`, `Expand` and `Slice` take one int64 scalar for each size, so each
//!   size is on its own constant, shared or per-example, and no pass has to look inside a shape vector.
//! - **Operators know their operands' ranks.** Control flow may yield a tensor of several possible ranks, but a
//!   program must branch on [`Op::Rank`] before it computes with one.
//! - **Types are derived, never declared.** There is one type rule: for building, verifying and running.
//!
//! Graphs are immutable. A [`Draft`] builds one, and a [`Pass`] translates one into another.
//!
//! This crate is internal to Unspool: only what the `unspool` crate re-exports is stable.

pub mod allocate;
mod axes;
mod build;
mod bytes;
mod dim;
mod dot;
mod draft;
mod dtype;
mod error;
mod forwarders;
mod graph;
mod infer;
pub mod internal;
mod layout;
pub mod limits;
mod loops;
mod narrow;
mod no_trips;
mod op;
mod print;
mod recurrent;
mod rewrite;
mod runs;
mod scan;
mod storage;
mod tensor;
mod types;
mod verify;

pub use axes::AxisUse;
pub use build::{Builder, Operand, PadMode, Signature, State, Var};
pub use dim::{Arithmetic, Dim};
pub use dot::to_dot;
pub use draft::{Draft, Labels, OriginGuard, Trip};
pub use dtype::{Class, DType};
pub use error::{Error, ErrorKind, Result};
pub use graph::{Axis, Block, Graph, Input, Node, Origin, Output, ValueId};
pub use infer::{broadcast_sizes, infer_concrete, slice_bounds};
pub use layout::{Layout, Strides, index_error, resolve_index};
pub use loops::{LoopInputs, LoopParts};
pub use narrow::{Narrow, Periodic};
pub use no_trips::shapes_without_trips;
pub use op::{
    Binary, Constant, DRAWN_BITS, Hazard, Lanes, ListOp, Op, Pooling, Real, Reduction, TupleOp,
    Unary, Window,
};
pub use print::Listing;
pub use recurrent::{Activation, Cell, Direction, Recurrent, RecurrentOperands};
pub use rewrite::{Pass, Rewriter, Unchanged, rewrite};
pub use runs::{Run, coalesce, for_each_run, try_for_each_run};
pub use scan::{Scan, ScanOperands};
pub use storage::Storage;
pub use tensor::{Element, Shape, Stored, Tensor, try_cast};
pub use types::{Dims, TensorType, Type};
pub use verify::verify;
