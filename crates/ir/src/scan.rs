//! The compiled recurrence: any step of fixed sizes, along each of some sequences.
//!
//! Only the passes that prepare a graph for running make one, so it is never exported.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use crate::Graph;

/// A recurrence. It gives the last value of each state as `[batch, ...]`, and then each collected
/// value as `[time, batch, ...]`, zero past a sequence's end. See [`ScanOperands`].
#[derive(Clone)]
pub struct Scan {
    /// One step of one sequence: from the states and a row of each sequence, to the next states and
    /// the rows to collect. Every size in it is fixed, it has no blocks, and it cannot fail.
    pub step: Arc<Graph>,
    /// How many of the step's inputs, and of its outputs, are states.
    pub states: usize,
    /// Whether the sequences follow each other along time, in a batch axis of size 1.
    pub joined: bool,
}

/// A scan's operands by name.
#[derive(Clone, Copy)]
pub struct ScanOperands<'a, T> {
    /// int64 `[batch]`.
    pub lengths: &'a T,
    /// Each `[batch, ...]`.
    pub states: &'a [T],
    /// Each `[time, batch, ...]`. There is at least one.
    pub sequences: &'a [T],
}

impl Scan {
    /// Names a node's operands.
    pub fn operands<'a, T>(&self, inputs: &'a [T]) -> ScanOperands<'a, T> {
        let (states, sequences) = inputs[1..].split_at(self.states);
        ScanOperands {
            lengths: &inputs[0],
            states,
            sequences,
        }
    }
}

impl PartialEq for Scan {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.step, &other.step) && self.joined == other.joined
    }
}

impl Eq for Scan {}

impl Hash for Scan {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.step).hash(state);
    }
}

impl fmt::Debug for Scan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nodes = self.step.body.nodes.len();
        let joined = if self.joined { ", joined" } else { "" };
        write!(f, "{} states, {nodes} nodes{joined}", self.states)
    }
}
