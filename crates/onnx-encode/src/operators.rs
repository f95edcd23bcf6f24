//! Which translation each primitive gets. The longer ones are in the modules beside this.

use unspool_ir::{DType, Node, Op, Result, Tensor, ValueId, bail};

use crate::messages::on;
use crate::writer::Writer;

/// Whether an operator computes with its operands' elements, and does not just move them.
fn computes(op: &Op) -> bool {
    match op {
        Op::Unary(_)
        | Op::Binary(_)
        | Op::Select
        | Op::Scatter(_, Some(_))
        | Op::Lanes(..)
        | Op::MatMul { .. }
        | Op::Conv { .. }
        | Op::Pool { .. }
        | Op::Recurrent(_) => true,
        Op::Constant(_)
        | Op::Undefined { .. }
        | Op::Check(_)
        | Op::Size(_)
        | Op::Rank
        | Op::AssumeRank(_)
        | Op::Iota
        | Op::Seed
        | Op::Cast(_)
        | Op::Reshape
        | Op::Squeeze(_)
        | Op::Unsqueeze(_)
        | Op::Transpose(_)
        | Op::Expand
        | Op::Slice(_)
        | Op::Concat(_)
        | Op::Gather(_)
        | Op::GatherAlong(_)
        | Op::Scatter(_, None)
        | Op::If
        | Op::Loop
        | Op::Pack
        | Op::Unpack
        | Op::Tuple(_)
        | Op::Scan(_)
        | Op::List(_) => false,
    }
}

fn is_narrow(dtype: DType) -> bool {
    matches!(dtype, DType::U8 | DType::I8 | DType::I16)
}

impl Writer<'_> {
    /// Writes a node, and gives the names of its outputs.
    ///
    /// Arithmetic on 8- and 16-bit integers is missing from ONNX or ONNX Runtime for many operators
    /// and opsets. It is done in int32, from which a cast wraps to the same result.
    pub fn translate(&mut self, node: &Node) -> Result<Vec<String>> {
        let widens = computes(&node.op);
        let mut inputs = Vec::new();
        for &value in &node.inputs {
            let name = self.name(value);
            inputs.push(if widens && is_narrow(self.dtype(value)) {
                self.cast(&name, DType::I32)
            } else {
                name
            });
        }
        let inputs: Vec<_> = inputs.iter().map(String::as_str).collect();
        let mut outputs = self.operator(node, &inputs)?;
        for (name, &value) in outputs.iter_mut().zip(&node.outputs) {
            if widens && is_narrow(self.dtype(value)) {
                *name = self.cast(name, self.dtype(value));
            }
        }
        Ok(outputs)
    }

    /// The element type in which operators compute with `value`.
    fn computed_as(&self, value: ValueId) -> DType {
        Some(self.dtype(value))
            .filter(|&dtype| !is_narrow(dtype))
            .unwrap_or(DType::I32)
    }

    fn operator(&mut self, node: &Node, inputs: &[&str]) -> Result<Vec<String>> {
        let x = inputs.first().copied().unwrap_or_default();
        let one = match &node.op {
            Op::Constant(_) => self.name(node.outputs[0]),
            Op::Undefined { dtype, rank } => self.constant(Tensor::zeros(*dtype, vec![0; *rank])?),
            Op::Check(message) => self.check(x, node.inputs[1], message),
            Op::Size(axis) => self.size(x, *axis),
            Op::Rank => {
                let shape = self.add("Shape", &[x]);
                self.add("Size", &[&shape])
            }
            Op::AssumeRank(_) => x.into(),
            Op::Iota => {
                let [zero, one] = [0, 1].map(|number| self.number(DType::I64, number));
                self.add("Range", &[&zero, x, &one])
            }
            Op::Seed => self.number(DType::I64, 0),
            Op::Unary(function) => self.unary(*function, x, self.computed_as(node.inputs[0])),
            Op::Binary(function) => match self.gemm_with_bias(node) {
                Some(sum) => sum,
                None => self.binary(*function, x, inputs[1], self.computed_as(node.inputs[0])),
            },
            Op::Select => self.select(x, inputs[1], inputs[2], self.computed_as(node.outputs[0])),
            Op::Cast(dtype) => self.cast(x, *dtype),
            Op::Reshape => self.reshape(node, x),
            Op::Squeeze(axis) => self.with_axis("Squeeze", x, *axis),
            Op::Unsqueeze(axis) => self.with_axis("Unsqueeze", x, *axis),
            Op::Transpose(order) => self.transpose(x, order.clone()),
            Op::Expand => {
                let shape = self.vector_of(&node.inputs[1..]);
                self.add("Expand", &[x, &shape])
            }
            Op::Slice(axis) => self.slice(node, x, *axis),
            Op::Concat(axis) => self.add_with("Concat", inputs, on(*axis)),
            Op::Gather(axis) => self.add_with("Gather", inputs, on(*axis)),
            Op::GatherAlong(axis) => self.gather_along(node, *axis),
            Op::Scatter(axis, reduction) => self.scatter(*axis, *reduction, inputs)?,
            Op::Lanes(axis, function) => return Ok(self.lanes(node, *axis, *function, x)),
            Op::MatMul {
                transpose_a,
                transpose_b,
            } => self.product(node, [x, inputs[1]], [*transpose_a, *transpose_b], ""),
            Op::Conv { window, groups } => self.conv(window, *groups, inputs),
            Op::Pool {
                kind,
                kernel,
                window,
            } => self.pool(*kind, kernel, window, node.inputs[0])?,
            Op::Recurrent(layer) => return self.recurrent(layer, node, inputs),
            Op::If => return self.branch(node, x),
            Op::Loop => return self.repeat(node, inputs),
            Op::Scan(_) | Op::Pack | Op::Unpack | Op::Tuple(_) | Op::List(_) => {
                bail!(Unsupported, "ONNX has no such operator")
            }
        };
        Ok(vec![one])
    }
}
