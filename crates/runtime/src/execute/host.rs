//! The steps that the host computes.

use smallvec::SmallVec;
use unspool_ir::{DType, Node, Op, Result, Tensor};
use unspool_oracle::{evaluate_within, integer_function};

use super::machine::Machine;
use super::slots::Host;
use crate::backend::Backend;
use crate::watch::Watch;

/// The result of a node that gives an integer from sizes and integers, which takes no tensor.
fn integer<B: Backend>(machine: &Machine<B>, node: &Node) -> Option<Host> {
    let size = |size: usize| Some(Host::Integer(DType::I64, size as i64));
    match node.op {
        Op::Size(axis) => size(machine.slots[node.inputs[0]].shape()[axis]),
        Op::Rank => size(machine.slots[node.inputs[0]].shape().len()),
        _ => {
            let dtype = machine.graph.ty(node.outputs[0]).dtype()?;
            let operands = node
                .inputs
                .iter()
                .map(|&value| machine.slots[value].integer());
            let operands = operands.collect::<Option<SmallVec<[i64; 3]>>>()?;
            Some(Host::Integer(
                dtype,
                integer_function(&node.op, dtype, &operands)?,
            ))
        }
    }
}

pub(super) fn compute<B: Backend>(
    machine: &mut Machine<B>,
    node: &Node,
    watch: &Watch,
) -> Result<()> {
    if let Some(result) = integer(machine, node) {
        machine.set(node.outputs[0], result);
        return Ok(());
    }
    let operands: SmallVec<[Tensor; 4]> = node
        .inputs
        .iter()
        .map(|&value| machine.host(value).tensor())
        .collect();
    let operands: SmallVec<[&Tensor; 4]> = operands.iter().collect();
    let max_bytes = machine.bounds.max_tensor_bytes;
    let results = evaluate_within(&node.op, &operands, max_bytes, &|| watch.check())?;
    for (&output, result) in node.outputs.iter().zip(results) {
        machine.set(output, Host::from(result));
    }
    Ok(())
}
