//! The recurrent layer on packed rows: one product for the inputs of all steps, and then one
//! dispatch a step for both directions, until few enough sequences are left for the persistent
//! kernel. The kernels read and write the padded tensors through tables, so nothing is packed or
//! unpacked by a copy, and nothing touches the padding.
//!
//! `stack` runs layers one after another or on a `diagonal`. `layer` chooses the kernels of one and
//! packs its weights. `parts` cuts a batch that exceeds a binding, and `steps` dispatches one that
//! does not, with the help of `state` and `tables`.

mod diagonal;
mod layer;
mod parts;
mod stack;
mod state;
mod steps;
mod tables;

use unspool_ir::Op;
use unspool_runtime::Operator;

pub use self::stack::Stack;
use super::weights::are_constant;

/// Whether an operator is a recurrent layer that packs this operand on the host.
pub fn packs(operator: &Operator, operand: usize) -> bool {
    let Op::Recurrent(stack) = operator.op() else {
        return false;
    };
    stack::positions(stack, operator).iter().any(|given| {
        given.weights().any(|weight| weight == operand) && are_constant(operator, given.weights())
    })
}
