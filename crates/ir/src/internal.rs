//! Methods that Unspool's own crates need on the types that users see.
//!
//! They are on traits that the `unspool` crate does not export, so they are free to change. Their
//! names differ from those in `forwarders.rs`, because an inherent method hides a trait's.

pub use crate::build::{BuilderInternals, VarInternals};
pub use crate::bytes::FileBytes;
pub use crate::dtype::DTypeInternals;
pub use crate::tensor::TensorInternals;

/// What the command and the tests ask of `unspool::Device`.
pub trait DeviceInternals: Sized {
    /// How to open a GPU.
    type Options;
    /// A GPU kernel.
    type Kernel;

    /// The best adapter, with these options.
    fn open_gpu(options: Self::Options) -> crate::Result<Self>;
    /// This device under each table of kernels, with the table's name. The default is first.
    fn under_each_tuning(&self) -> Vec<(String, Self)>;
    /// The kernels compiled so far.
    fn compiled_kernels(&self) -> Vec<Self::Kernel>;
}
