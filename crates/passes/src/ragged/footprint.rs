//! Estimates the memory that an example takes while it runs, to cut lists into groups.

use std::collections::HashSet;

use unspool_ir::internal::DTypeInternals;
use unspool_ir::{Arithmetic, Binary, Dim, Graph, Op, ValueId};
use unspool_oracle::Number;

/// How many of the largest tensors are taken to be alive at once.
const LIVE_TENSORS: usize = 3;
/// The length at which tensors are compared.
const TYPICAL_LENGTH: usize = 1000;

/// The largest tensors of a graph.
pub struct Footprint {
    /// The bytes of an element, and the sizes.
    largest: Vec<(usize, Vec<Dim>)>,
    /// The input axes that count examples, which are taken to have size 1.
    batch: Vec<(ValueId, usize)>,
}

/// Takes every size that is not fixed to be the example's length.
struct AtLength<'a> {
    batch: &'a [(ValueId, usize)],
    length: i64,
}

impl Arithmetic for AtLength<'_> {
    type Number = i64;

    fn number(&mut self, number: i64) -> i64 {
        number
    }

    fn size(&mut self, value: ValueId, axis: usize) -> Option<i64> {
        let counts_examples = self.batch.contains(&(value, axis));
        Some(if counts_examples { 1 } else { self.length })
    }

    fn content(&mut self, _: ValueId) -> Option<i64> {
        Some(self.length)
    }

    fn binary(&mut self, function: Binary, a: i64, b: i64) -> i64 {
        i64::arithmetic(function, a, b)
    }
}

/// The values that take memory of their own for each example.
fn stored_values(graph: &Graph) -> Vec<ValueId> {
    // Whatever follows from constants alone is the same for all examples.
    let mut common: HashSet<_> = graph.constants().map(|(value, _)| value).collect();
    let mut values = graph.body.params.clone();
    for node in graph.body.all_nodes() {
        let is_view = matches!(
            node.op,
            Op::Expand | Op::Squeeze(_) | Op::Unsqueeze(_) | Op::Transpose(_)
        );
        if node.reads().all(|value| common.contains(&value)) {
            common.extend(&node.outputs);
        } else if !is_view {
            values.extend(&node.outputs);
        }
    }
    values
}

impl Footprint {
    /// For a graph of one example, or one whose axes with `batch_label` count examples.
    pub fn new(graph: &Graph, batch_label: Option<&str>) -> Self {
        let mut footprint = Self {
            largest: vec![],
            batch: vec![],
        };
        for (input, &param) in graph.inputs.iter().zip(&graph.body.params) {
            let axes = (0..input.axes.len())
                .filter(|&at| batch_label.is_some() && input.axes[at].label() == batch_label);
            footprint.batch.extend(axes.map(|axis| (param, axis)));
        }
        let values = stored_values(graph);
        let tensors = values.iter().filter_map(|&value| graph.ty(value).tensor());
        let mut all: Vec<_> = tensors
            .map(|ty| (ty.dtype.storage_class().bytes(), ty.shape.to_vec()))
            .collect();
        all.sort_by_cached_key(|tensor| {
            std::cmp::Reverse(footprint.bytes_of(tensor, TYPICAL_LENGTH))
        });
        all.truncate(LIVE_TENSORS);
        Self {
            largest: all,
            ..footprint
        }
    }

    fn bytes_of(&self, (element, dims): &(usize, Vec<Dim>), length: usize) -> u64 {
        let length = length as i64;
        let batch = &self.batch;
        let size = |dim: &Dim| {
            dim.evaluate(&mut AtLength { batch, length })
                .unwrap_or(length)
        };
        let sizes = dims.iter().map(|dim| size(dim).max(1) as u64);
        sizes.fold(*element as u64, u64::saturating_mul)
    }

    /// For an example whose ragged axes are at most this long.
    pub fn bytes(&self, length: usize) -> u64 {
        let each = self
            .largest
            .iter()
            .map(|tensor| self.bytes_of(tensor, length));
        each.fold(0, u64::saturating_add)
    }
}
