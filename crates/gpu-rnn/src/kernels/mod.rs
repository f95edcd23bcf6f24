//! Each primitive as views and dispatches.

mod elementwise;
mod indexing;
mod lanes;
mod product;
mod recurrent;
mod views;
mod weights;

use std::sync::Arc;

use smallvec::SmallVec;
use unspool_ir::{
    DType, Lanes, Layout, Node, Op, Result, Shape, Stored, Tensor, bail, ensure, infer_concrete,
    resolve_index,
};

pub(crate) use product::{Tiles, uses_tiles};
pub(crate) use weights::{Weights, WeightsKey};

use crate::Value;
use crate::run::Run;

type Shapes = SmallVec<[(DType, Shape); 1]>;

impl Run<'_> {
    /// The types of a node's outputs, or the type rule's objection to its operands.
    fn output_shapes(&mut self, node: &Node) -> Result<Shapes> {
        let first_size = match node.op {
            Op::Iota => 0,
            Op::Reshape | Op::Expand | Op::Slice(_) | Op::Lanes(_, Lanes::TopK { .. }) => 1,
            _ => node.inputs.len(),
        };
        let mut types = SmallVec::<[_; 6]>::new();
        for (index, &id) in node.inputs.iter().enumerate() {
            types.push(
                if index < first_size {
                    self.value(id)
                } else {
                    Value::Host(self.host(id)?)
                }
                .ty(),
            );
        }
        infer_concrete(&node.op, &types, self.bounds.max_tensor_bytes)
            .map_err(|error| error.within(node))
    }

    /// Records a node that is in no group.
    pub fn on_device(&mut self, node: &Arc<Node>) -> Result<Vec<Value>> {
        let shapes = self.output_shapes(node)?;
        if let Op::Recurrent(layer) = &node.op {
            // Before the node's name goes on errors: a readback may report those of earlier nodes.
            layer
                .operands(&node.inputs)
                .lengths
                .map(|lengths| self.host(lengths))
                .transpose()?;
        }
        self.record(node, &shapes)
            .map_err(|error| error.within(node))
    }

    fn record(&mut self, node: &Arc<Node>, shapes: &Shapes) -> Result<Vec<Value>> {
        let (dtype, shape, inputs) = (shapes[0].0, &shapes[0].1[..], &node.inputs[..]);
        let one = match &node.op {
            Op::Check(message) => {
                match self.known(inputs[1]) {
                    Some(condition) => {
                        ensure!(
                            bool::view(condition).iter().all(|&holds| holds),
                            Invalid,
                            "{message}"
                        );
                    }
                    None => self
                        .device(inputs[1])
                        .and_then(|condition| self.recorder.require(node, &condition))?,
                }
                return Ok(vec![self.value(inputs[0])]);
            }
            Op::Undefined { .. } => return Ok(vec![Value::Host(Tensor::zeros(dtype, shape)?)]),
            Op::Iota => self.recorder.iota(shape[0])?,
            Op::AssumeRank(_)
            | Op::Reshape
            | Op::Squeeze(_)
            | Op::Unsqueeze(_)
            | Op::Transpose(_)
            | Op::Expand
            | Op::Slice(_) => {
                let x = self.device(inputs[0])?;
                match x.layout.view(&node.op, shape, |at| {
                    self.known(inputs[at])
                        .and_then(Tensor::as_integer)
                        .unwrap_or(0)
                }) {
                    Some(layout) => x.viewed(layout),
                    None => self
                        .recorder
                        .dense(&x)
                        .map(|dense| dense.viewed(Layout::dense(shape)))?,
                }
            }
            Op::Concat(axis) => {
                let (joined, mut start) = (self.recorder.allocate(dtype, shape)?, 0);
                for &part in inputs {
                    let part = self.device(part)?;
                    self.recorder
                        .copy(&part, &joined.narrowed(*axis, start, part.shape()[*axis]))?;
                    start += part.shape()[*axis];
                }
                joined
            }
            Op::Gather(axis) => {
                let x = self.device(inputs[0])?;
                match self
                    .known(inputs[1])
                    .filter(|index| index.shape().is_empty())
                    .and_then(Tensor::as_integer)
                {
                    Some(_) if shape.contains(&0) => x.viewed(Layout::dense(shape)),
                    Some(index) => {
                        x.viewed(x.layout.at(*axis, resolve_index(index, x.shape()[*axis])?))
                    }
                    None => self.device(inputs[1]).and_then(|indices| {
                        self.recorder.gather(Some(node), *axis, &x, &indices)
                    })?,
                }
            }
            Op::GatherAlong(axis) => {
                let (x, indices) = (self.device(inputs[0])?, self.device(inputs[1])?);
                self.recorder
                    .gather_along(Some(node), *axis, &x, &indices, shape)?
            }
            Op::Scatter(axis, reduction) => {
                let (x, indices, updates) = (
                    self.device(inputs[0])?,
                    self.device(inputs[1])?,
                    self.device(inputs[2])?,
                );
                self.recorder
                    .scatter(node, *axis, *reduction, [&x, &indices, &updates])?
            }
            Op::Lanes(axis, function) => {
                let x = self.device(inputs[0])?;
                return Ok(self
                    .recorder
                    .lanes(*axis, *function, &x, shape)?
                    .into_iter()
                    .map(Value::Device)
                    .collect());
            }
            Op::MatMul {
                transpose_a,
                transpose_b,
            } => {
                let (a, b) = (self.device(inputs[0])?, self.device(inputs[1])?);
                let (a, b) = (
                    a.viewed(a.layout.matrices(*transpose_a)),
                    b.viewed(b.layout.matrices(*transpose_b)),
                );
                self.recorder.dot_products(&a, &b, shape)?
            }
            Op::Conv { window, groups } => {
                let operands = inputs
                    .iter()
                    .map(|&id| self.device(id))
                    .collect::<Result<Vec<_>>>()?;
                self.recorder
                    .direct_conv(window, *groups, &operands, shape)?
            }
            Op::Pool {
                kind,
                kernel,
                window,
            } => self
                .device(inputs[0])
                .and_then(|x| self.recorder.pool(*kind, kernel, window, &x, shape))?,
            Op::Recurrent(layer) => {
                return Ok(self
                    .recurrent(layer, node, shape)?
                    .into_iter()
                    .map(Value::Device)
                    .collect());
            }
            Op::Constant(_)
            | Op::Size(_)
            | Op::Rank
            | Op::Unary(_)
            | Op::Binary(_)
            | Op::Select
            | Op::Cast(_)
            | Op::If
            | Op::Loop => {
                unreachable!("the plan has other steps for these")
            }
            Op::Pack | Op::Unpack | Op::Tuple(_) | Op::List(_) => {
                bail!(Unsupported, "the GPU runs only plain tensors")
            }
        };
        Ok(vec![Value::Device(one)])
    }
}
