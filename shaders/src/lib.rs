//! Unspool's WGSL kernels: the templates in `wgsl/`, and the descriptions that choose a variant of each.
//!
//! Binding 0 of every kernel is its [`Params`], followed there by scalar operands and strided views. The storage
//! buffers come next, in the order of their numbers.
//!
//! This crate is internal to Unspool: only what the `unspool` crate re-exports is stable.

mod kernel;
mod params;
mod samples;
mod scan;
mod templates;
mod tile;

pub use kernel::{Cell, Class, Expression, Kernel, LaneFunction, Product, Stage, WeightFormat};
pub use params::{
    ChannelsParams, ElementwiseParams, IndexedParams, LanesParams, Layer, LeftRows, MergeParams,
    Panels, Params, PersistentParams, PersistentScanParams, ProductParams, Ranking, ScanParams,
    ScanStepParams, Share, StepParams, Sums, WaveParams,
};
pub use samples::samples;
pub use scan::{ChannelStep, Register, Sweep, TeamStep};
pub use templates::{
    GROUPS_PER_PANEL, LANES_THREADS, LIBRARY, MAP_THREADS, MATRIX_ROW, PARAMS_BYTES, TALLY,
};
pub use tile::{Residence, Staging, Tile};
