//! The steps that compute nothing: views, and the copies behind `Concat` and some reshapes.

use unspool_ir::{DType, Layout, Node, Op, Result};

use super::bind::Binding;
use super::machine::Machine;
use crate::backend::Backend;
use crate::value::View;

pub(super) fn arrange<B: Backend>(
    machine: &mut Machine<B>,
    node: &Node,
    binding: &mut Binding,
) -> Result<()> {
    let (dtype, shape) = &binding.shapes(node, machine.slots, machine.bounds.max_tensor_bytes)?[0];
    let result = match node.op {
        Op::Concat(axis) => concat(machine, node, axis, *dtype, shape)?,
        _ => view(machine, node, shape)?,
    };
    machine.set(node.outputs[0], result);
    Ok(())
}

fn view<B: Backend>(
    machine: &mut Machine<B>,
    node: &Node,
    shape: &[usize],
) -> Result<View<B::Memory>> {
    let x = machine.device(node.inputs[0])?.clone();
    match x.layout.view(&node.op, shape, |operand| {
        machine.integer(node.inputs[operand])
    }) {
        Some(layout) => Ok(x.with_layout(layout)),
        // A reshape that no strides can express.
        None => Ok(machine.duplicate(&x)?.with_layout(Layout::dense(shape))),
    }
}

fn concat<B: Backend>(
    machine: &mut Machine<B>,
    node: &Node,
    axis: usize,
    dtype: DType,
    shape: &[usize],
) -> Result<View<B::Memory>> {
    let is_whole = |&&part: &&_| machine.slots[part].shape()[axis] == shape[axis];
    if let Some(&only) = node.inputs.iter().find(is_whole) {
        return machine.device(only).cloned();
    }
    // The result lies in memory as its longest part does, so that most of it is copied in order.
    let longest = node
        .inputs
        .iter()
        .max_by_key(|&&part| machine.slots[part].shape()[axis]);
    let order = machine
        .device(*longest.expect("a concat has parts"))?
        .layout
        .memory_order();
    let mut joined = machine.allocate_in_order(dtype, shape, &order)?;
    let whole = joined.layout.clone();
    let mut start = 0;
    for &part in &node.inputs {
        let part = machine.device(part)?.clone();
        let size = part.shape()[axis];
        joined.layout = whole.narrowed(axis, start, size);
        machine.backend.copy(&part, &mut joined)?;
        start += size;
    }
    Ok(joined.with_layout(whole))
}
