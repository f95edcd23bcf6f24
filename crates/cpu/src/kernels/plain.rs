//! Hands an operator that has no tuned kernel to the oracle.

use smallvec::SmallVec;
use unspool_ir::limits::MAX_TENSOR_BYTES;
use unspool_ir::{Op, Result, Storage, Tensor};
use unspool_runtime::{Launch, Value};

use super::copy::tensor_of;
use crate::context::Context;
use crate::memory::view_of;

pub(super) fn run(context: &mut Context, op: &Op, launch: &mut Launch<Storage>) -> Result<()> {
    let mut operands = SmallVec::<[Tensor; 4]>::new();
    for operand in &launch.operands {
        operands.push(match operand {
            Value::Host(tensor) => tensor.clone(),
            Value::Device(view) => tensor_of(context, view)?,
        });
    }
    let operands: SmallVec<[&Tensor; 4]> = operands.iter().collect();
    let poll = || context.watch.poll(0.0);
    let results = unspool_oracle::evaluate_within(op, &operands, MAX_TENSOR_BYTES, &poll)?;
    launch.results.extend(
        results
            .iter()
            .map(|result| context.pool.adopt(view_of(result))),
    );
    Ok(())
}
