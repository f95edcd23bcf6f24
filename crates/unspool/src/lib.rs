//! Recurrent networks on any GPU, batched automatically and exported to ONNX.
//!
//! A [`Model`] is loaded from ONNX or a PyTorch state dict, or built in Rust from [`nn`] layers and [`Var`]
//! arithmetic. A [`Session`] runs it on a [`Device`]. [`Model::batch`] turns a model for one example into one for a
//! batch, [`Model::export`] writes ONNX, and [`Streams`] keeps many sequences' state between calls.
//!
//! ```
//! use unspool::{Batching, DType, Device, Model, Session, Tensor};
//!
//! // Written for one sequence: its running sum.
//! let one = Model::build(|g| {
//!     let x = g.input("x", DType::F32, ["time"]);
//!     let (_, sums) = g.scan(x, g.constant(0.0_f32), |sum, step| (sum + step, sum + step));
//!     g.output("sums", sums);
//! })?;
//! let batched = one.batch(Batching::new().ragged("time"))?;
//! let mut session = Session::new(&batched, &Device::auto()?)?;
//! let results = session.run_sequences(&[[1.0_f32, 2.0, 3.0].into(), [5.0_f32].into()])?;
//! assert_eq!(results[0]["sums"], Tensor::from([1.0_f32, 3.0, 6.0]));
//! assert_eq!(results[1]["sums"], Tensor::from([5.0_f32]));
//! # Ok::<(), unspool::Error>(())
//! ```
//!
//! Warnings go to the `log` crate. The feature `cli` (default) builds the command, and `onnxruntime` adds
//! `OnnxRuntime` for cross-checks.

#![deny(missing_docs)]

pub mod arrays;
mod collate;
#[cfg(feature = "cli")]
mod command;
mod convert;
mod decoders;
mod device;
mod engine;
mod export;
mod files;
#[doc(hidden)]
pub mod for_bindings;
mod inputs;
#[cfg(feature = "cli")]
mod listings;
mod model;
mod named;
pub mod nn;
#[cfg(feature = "onnxruntime")]
mod onnxruntime;
mod options;
mod pipelines;
mod ragged;
mod seeds;
mod session;
mod streams;
mod weights;

pub use decoders::{
    Crf, Hypotheses, Search, Tagging, Transcript, Transducer, beam_search, greedy_ctc,
    greedy_search, greedy_transducer, viterbi,
};
pub use device::{Device, DeviceTensor};
pub use export::{Export, ExportOptions, WeightsAs};
pub use half::f16;
pub use inputs::Argument;
pub use model::{Batching, Model, Port, StateDictOptions};
pub use named::NamedTensors;
#[cfg(feature = "onnxruntime")]
pub use onnxruntime::OnnxRuntime;
pub use options::{Canceller, Counters, KernelTime, SessionOptions};
pub use session::Session;
pub use streams::{Stream, StreamOptions, Streams};
pub use unspool_ir::{
    Axis, Builder, DType, Element, Error, ErrorKind, Operand, PadMode, Result, Signature, State,
    Tensor, Var, axes, sizes,
};
pub use unspool_runtime::Progress;
pub use weights::Weights;
/// The version of wgpu that [`Device::from_wgpu`] takes.
pub use wgpu;
