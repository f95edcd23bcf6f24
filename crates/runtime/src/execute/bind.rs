//! Applies the type rule to a step's actual sizes, and keeps the answer until they change.

use smallvec::SmallVec;
use unspool_ir::{Lanes, Node, Op, Result, TensorType, infer_concrete};

use super::slots::Slots;
use crate::kernel::Shapes;

/// What one step was last bound to.
#[derive(Default)]
pub(super) struct Binding {
    /// Each operand's rank and sizes, and the content of those that are sizes themselves.
    signature: Vec<i64>,
    shapes: Shapes,
}

/// The position of the first operand whose content the shape of a node's result depends on.
fn first_size(node: &Node) -> usize {
    match node.op {
        Op::Iota => 0,
        Op::Reshape | Op::Expand | Op::Slice(_) | Op::Lanes(_, Lanes::TopK { .. }) => 1,
        _ => node.inputs.len(),
    }
}

fn signature<M>(node: &Node, slots: &Slots<M>) -> impl Iterator<Item = i64> {
    let (tensors, sizes) = node.inputs.split_at(first_size(node));
    let shapes = tensors.iter().flat_map(|&value| {
        let shape = slots[value].shape();
        [shape.len()]
            .into_iter()
            .chain(shape.iter().copied())
            .map(|size| size as i64)
    });
    shapes.chain(sizes.iter().filter_map(|&value| slots[value].integer()))
}

impl Binding {
    /// The types of a node's results, or the type rule's objection to its operands.
    pub fn shapes<M>(&mut self, node: &Node, slots: &Slots<M>, max_bytes: u64) -> Result<&Shapes> {
        if self.shapes.is_empty() || !signature(node, slots).eq(self.signature.iter().copied()) {
            let types: SmallVec<[TensorType; 6]> =
                node.inputs.iter().map(|&value| slots[value].ty()).collect();
            self.shapes = infer_concrete(&node.op, &types, max_bytes)?;
            self.signature.clear();
            self.signature.extend(signature(node, slots));
        }
        Ok(&self.shapes)
    }
}
