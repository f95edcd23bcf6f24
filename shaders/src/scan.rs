//! The steps of compiled recurrences, as the WGSL that the back end writes for `wgsl/scan`.
//!
//! Their lines may use all that `scan/operands.wgsl` declares, the `sequence` and its `step`.

use serde::Serialize;

/// One element of a state, which a thread keeps for itself.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Register {
    /// Where it is in a sequence's record.
    pub position: String,
    /// Whether this thread writes it back. Several may compute the same element.
    pub is_owner: String,
    /// What the lines call it.
    pub name: String,
    /// Its value after the step.
    pub next: String,
    /// The factor by which `next` depends on it, if the step is affine.
    pub slope: Option<String>,
}

/// What one thread does in a step, if it needs no other: its work on one `channel`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct ChannelStep {
    /// The buffers that hold the sequences' rows.
    pub row_buffers: usize,
    /// Threads for each sequence.
    pub channels: usize,
    /// The lines that are the same in every step.
    pub setup: Vec<String>,
    /// The others. After a product, they read its gates from `past`.
    pub lines: Vec<String>,
    /// The lines that write what is collected.
    pub stores: Vec<String>,
    pub registers: Vec<Register>,
    /// The register that is the left operand of the product, if there is one.
    pub multiplied: Option<usize>,
}

/// Which steps of a dispatch a thread of `scan/channels.wgsl` takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Sweep {
    /// All of them.
    Whole,
    /// One chunk, of which it stores only how its last state follows from its first.
    Summaries,
    /// One chunk, whose first state it finds from those summaries.
    Chunks,
}

/// What the threads of a workgroup do together in a step, or between two of its products.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct TeamStep {
    /// The buffers that hold the sequences' rows.
    pub row_buffers: usize,
    /// The size of `nearby`, which is workgroup memory.
    pub nearby_floats: usize,
    /// They read the record at `before`, and write the one at `after`.
    pub lines: Vec<String>,
    /// What the next step must do before its first product.
    pub ahead: Vec<String>,
}
