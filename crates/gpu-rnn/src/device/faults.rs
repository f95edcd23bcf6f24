//! Finds the node behind a kernel's failure.
//!
//! A dispatch that may fail is given its position among those since the last read. If it fails, it
//! leaves that and a value in the status buffer, where the earliest position wins.

use std::sync::Arc;

use unspool_ir::{Node, Op, error, index_error};
use unspool_runtime::Fault;

pub const STATUS_BYTES: u64 = 16;

/// What it means if a dispatch fails.
#[derive(Clone)]
pub enum Suspect {
    /// The value is an index out of range for this size.
    Index(Arc<Node>, usize),
    /// The value says which of these nodes found a false condition or a zero divisor.
    Among(Arc<[Arc<Node>]>),
}

/// The dispatches that may have failed since the status was last read. Each has a number, in order.
#[derive(Default)]
pub struct Suspects {
    first_number: usize,
    list: Vec<Suspect>,
}

impl Suspects {
    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    /// The number that the next one gets.
    pub fn next_number(&self) -> usize {
        self.first_number + self.list.len()
    }

    /// Gives the position that the dispatch must report.
    pub fn push(&mut self, suspect: Suspect) -> usize {
        self.list.push(suspect);
        self.list.len() - 1
    }

    /// Removes them all. The numbers go on.
    pub fn take(&mut self) -> Self {
        let rest = Self {
            first_number: self.next_number(),
            list: Vec::new(),
        };
        std::mem::replace(self, rest)
    }

    /// The failure that the status buffer holds, if any.
    pub fn explain(&self, status: &[u8]) -> Option<Fault> {
        let [inverted_position, value]: [i64; 2] = bytemuck::pod_read_unaligned(status);
        // Kernels keep the maximum of inverted positions, so that a cleared word names no suspect.
        let position = !(inverted_position as u32) as usize;
        let error = match self.list.get(position)? {
            Suspect::Index(node, size) => index_error(value, *size).within(node),
            Suspect::Among(nodes) => {
                let node = nodes.get(value as usize)?;
                if let Op::Check(message) = &node.op {
                    error!(Invalid, "{node}: {message}")
                } else {
                    error!(Invalid, "{node}: integer division by zero")
                }
            }
        };
        Some(Fault {
            number: self.first_number + position,
            error,
        })
    }
}
