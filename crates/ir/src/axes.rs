//! The one answer to "how does this operator treat this axis of this operand?"
//!
//! Packed sequences, finished rows and streams all rest on it: each may treat the positions of an
//! axis apart for as long as every operator keeps them apart.

use self::AxisUse::{Checked, Kept, Measured, Mixed, Repeated, Scanned, Windowed};
use crate::{Dim, Graph, Lanes, Node, Op, Window};

/// What an operator does with the positions along one axis of one operand. An axis in a variant is
/// one of the node's first result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AxisUse {
    /// Each position goes to the same position on this axis, and to no other. Every position is
    /// treated alike, so picking or reordering them before the operator is the same as after it,
    /// if that is done to every operand that keeps an axis there.
    ///
    /// Where the operator broadcasts, a size that the types do not know may still turn out to be 1.
    Kept(usize),
    /// Its one position goes to every position on this axis.
    Repeated(usize),
    /// A window slides along it, and gives this axis.
    Windowed(usize),
    /// A recurrent layer steps along it, and gives this axis, which has the same size.
    Scanned(usize),
    /// Only its size is read.
    Measured,
    /// Its elements decide only whether the node fails.
    Checked,
    /// Its positions are combined, moved or picked from, or nothing is known.
    Mixed,
}

impl Graph {
    /// How `node` treats `axis` of its input number `operand`, which must have that axis.
    #[deny(clippy::wildcard_enum_match_arm)]
    pub fn axis_use(&self, node: &Node, operand: usize, axis: usize) -> AxisUse {
        let shape = self.shape(node.inputs[operand]);
        let result = node.outputs.first().map_or(&[][..], |&it| self.shape(it));
        let broadcast_to = |to: usize| {
            if shape[axis].is(1) && !result[to].is(1) {
                Repeated(to)
            } else {
                Kept(to)
            }
        };
        // Broadcasting lines up the last axes.
        let lined_up = || axis + result.len() - shape.len();
        let kept_beside = |along: usize| if axis == along { Mixed } else { Kept(axis) };
        match &node.op {
            Op::Size(_) | Op::Rank => Measured,
            Op::Check(_) if operand == 1 => Checked,
            Op::Check(_) | Op::AssumeRank(_) => Kept(axis),
            Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Cast(_) | Op::Expand => {
                broadcast_to(lined_up())
            }
            Op::Reshape => reshaped(shape, axis, result),
            Op::Squeeze(removed) if axis == *removed => Mixed,
            Op::Squeeze(removed) => Kept(axis - usize::from(axis > *removed)),
            Op::Unsqueeze(inserted) => Kept(axis + usize::from(axis >= *inserted)),
            Op::Transpose(order) => order.iter().position(|&it| it == axis).map_or(Mixed, Kept),
            Op::Slice(along) | Op::Concat(along) => kept_beside(*along),
            Op::Lanes(
                along,
                Lanes::Reduce(_)
                | Lanes::ArgBest { .. }
                | Lanes::TopK { .. }
                | Lanes::CumSum
                | Lanes::Softmax { .. }
                | Lanes::Normalize { .. },
            ) => kept_beside(*along),
            Op::Gather(along) if operand == 1 => Kept(along + axis),
            Op::Gather(along) if axis > *along => Kept(lined_up()),
            Op::Gather(along) => kept_beside(*along),
            Op::GatherAlong(along) if operand == 0 && axis == *along => Mixed,
            Op::GatherAlong(_) => broadcast_to(axis),
            Op::Scatter(along, _) => {
                // The updates may cover only the first positions of the other axes.
                let is_covered = self.shape(node.inputs[1])[axis] == result[axis];
                if is_covered {
                    kept_beside(*along)
                } else {
                    Mixed
                }
            }
            Op::MatMul { .. } if axis + 2 < shape.len() => broadcast_to(lined_up()),
            Op::MatMul {
                transpose_a,
                transpose_b,
            } => {
                let is_transposed = [*transpose_a, *transpose_b][operand];
                let is_columns = (axis + 1 == shape.len()) != is_transposed;
                match (operand, is_columns) {
                    (0, false) => Kept(result.len() - 2),
                    (1, true) => Kept(result.len() - 1),
                    _ => Mixed,
                }
            }
            Op::Conv { .. } if operand > 0 || axis == 1 => Mixed,
            Op::Conv { .. } | Op::Pool { .. } if axis < 2 => Kept(axis),
            Op::Conv { window, .. } => windowed(window, axis, &self.shape(node.inputs[1])[axis]),
            Op::Pool { window, kernel, .. } => windowed(window, axis, &kernel[axis - 2].into()),
            Op::Recurrent(layer) if layer.joined || layer.layers > 1 => Mixed,
            Op::Scan(scan) if scan.joined => Mixed,
            Op::Scan(scan) => {
                // The first result is a state, unless there is none.
                let batch = usize::from(scan.states == 0);
                let own_batch = usize::from(operand > scan.states);
                if axis == own_batch {
                    Kept(batch)
                } else {
                    Mixed
                }
            }
            Op::Recurrent(layer) => {
                let (time, batch) = layer.time_and_batch_axes();
                let given = layer.operands(&Vec::from_iter(0..node.inputs.len()));
                let is_state = [given.h0, given.c0].contains(&Some(operand));
                if operand == given.x && axis == time {
                    Scanned(time)
                } else if operand == given.x && axis == batch
                    || Some(operand) == given.lengths
                    || is_state && axis == 1
                {
                    Kept(batch)
                } else {
                    Mixed
                }
            }
            // No operand of these has an axis.
            Op::Constant(_) | Op::Undefined { .. } | Op::Iota | Op::Seed | Op::If => Mixed,
            Op::Loop | Op::Pack | Op::Unpack | Op::Tuple(_) | Op::List(_) => Mixed,
        }
    }
}

/// A reshape keeps an axis if the result has one of its size, with as many elements before it.
fn reshaped(shape: &[Dim], axis: usize, result: &[Dim]) -> AxisUse {
    let before = Dim::product(&shape[..axis]);
    let is_same = |&to: &usize| {
        result.get(to) == Some(&shape[axis])
            && before != Dim::Unknown
            && before == Dim::product(&result[..to])
    };
    // Among several axes of size 1, the one in the same place comes first.
    let mut candidates = [axis].into_iter().chain(0..result.len());
    candidates.find(is_same).map_or(Mixed, Kept)
}

fn windowed(window: &Window, axis: usize, taps: &Dim) -> AxisUse {
    if taps.is(1) && window.strides[axis - 2] == 1 && window.pads[axis - 2] == (0, 0) {
        Kept(axis)
    } else {
        Windowed(axis)
    }
}
