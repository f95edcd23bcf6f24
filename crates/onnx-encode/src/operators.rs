//! Each primitive as ONNX nodes.

use unspool_ir::{
    Binary, DType, Lanes, Node, Op, Reduction, Result, Tensor, Unary, ValueId, bail, ensure,
};

use crate::writer::Setting::{Float, Int, Ints, Text};
use crate::writer::{Writer, data_type, on};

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
            Op::Slice(axis) => {
                let [start, end, step] = [1, 2, 3].map(|at| self.vector_of(&node.inputs[at..=at]));
                let axis = self.constant(vec![*axis as i64].into());
                self.add(
                    "Slice",
                    &[
                        x,
                        &start,
                        &end,
                        &axis,
                        if self.graph.integer(node.inputs[3]) == Some(1) {
                            ""
                        } else {
                            &step
                        },
                    ],
                )
            }
            Op::Concat(axis) => self.add_with("Concat", inputs, on(*axis)),
            Op::Gather(axis) => self.add_with("Gather", inputs, on(*axis)),
            Op::GatherAlong(axis) => {
                let [x, indices] = [(0, 1), (1, 0)]
                    .map(|(own, other)| self.covering(node.inputs[own], node.inputs[other], *axis));
                self.add_with("GatherElements", &[&x, &indices], on(*axis))
            }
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
            Op::If => {
                let (yes, no) = (
                    self.subgraph(node, node.side(true))?,
                    self.subgraph(node, node.side(false))?,
                );
                return Ok(self.add_many(
                    "If",
                    inputs,
                    vec![("then_branch", yes), ("else_branch", no)],
                    node.outputs.len(),
                ));
            }
            Op::Loop => {
                let body = self.subgraph(node, &node.blocks[0])?;
                let count = if self.graph.integer(node.inputs[0]) == Some(i64::MAX) {
                    ""
                } else {
                    x
                };
                let mut outputs = self.add_many(
                    "Loop",
                    &[&[count], &inputs[1..]].concat(),
                    vec![("body", body)],
                    node.outputs.len(),
                );
                self.restore_row_shapes(node, &mut outputs);
                return Ok(outputs);
            }
            Op::Pack | Op::Unpack | Op::Tuple(_) | Op::List(_) => {
                bail!(Unsupported, "ONNX has no such operator")
            }
        };
        Ok(vec![one])
    }

    pub fn cast(&mut self, x: &str, dtype: DType) -> String {
        self.add_with("Cast", &[x], vec![("to", Int(data_type(dtype).into()))])
    }

    pub fn with_axis(&mut self, op_type: &'static str, x: &str, axis: usize) -> String {
        let axes = self.constant(vec![axis as i64].into());
        self.add(op_type, &[x, &axes])
    }

    pub fn size(&mut self, x: &str, axis: usize) -> String {
        let (shape, axis) = (
            self.add("Shape", &[x]),
            self.number(DType::I64, axis as i64),
        );
        self.add("Gather", &[&shape, &axis])
    }

    /// Merges with the transposes that this crate puts around recurrent layers and products.
    pub fn transpose(&mut self, x: &str, mut order: Vec<usize>) -> String {
        let mut source = x.to_string();
        if let Some(inner) = self.producer(x, "Transpose") {
            order
                .iter_mut()
                .for_each(|axis| *axis = inner.attribute[0].ints[*axis] as usize);
            source.clone_from(&inner.input[0]);
        }
        if order.is_sorted() {
            source
        } else {
            self.add_with("Transpose", &[&source], vec![("perm", Ints(order))])
        }
    }

    /// ONNX has no assertion, but an index out of range is an error, and runtimes quote the node's name.
    fn check(&mut self, x: &str, condition: ValueId, message: &str) -> String {
        let holds = self.name(condition);
        let fails = self.add("Not", &[&holds]);
        let mut failures = self.cast(&fails, DType::I64);
        if !self.graph.shape(condition).is_empty() {
            failures = self.add_with("ReduceSum", &[&failures], vec![("keepdims", Int(0))]);
        }
        // A gather that moves no element may not look at its index, and `x` may be empty.
        let only_zero = self.constant(vec![0_i64].into());
        let zero = self.add_with("Gather", &[&only_zero, &failures], vec![]);
        if let Some(node) = self.producer(&zero, "Gather") {
            node.name = format!("{}: {message}", node.name);
        }
        let only_x = self.with_axis("Unsqueeze", x, 0);
        self.add("Gather", &[&only_x, &zero])
    }

    fn unary(&mut self, function: Unary, x: &str, dtype: DType) -> String {
        let op_type = match function {
            Unary::Relu if dtype.is_integer() => {
                let zero = self.number(dtype, 0);
                return self.add("Max", &[x, &zero]);
            }
            Unary::Neg => "Neg",
            Unary::Abs => "Abs",
            Unary::Sign => "Sign",
            Unary::Relu => "Relu",
            Unary::Sqrt => "Sqrt",
            Unary::Exp => "Exp",
            Unary::Log => "Log",
            Unary::Erf => "Erf",
            Unary::Sin => "Sin",
            Unary::Cos => "Cos",
            Unary::Floor => "Floor",
            Unary::Ceil => "Ceil",
            Unary::Round => "Round",
            Unary::Sigmoid => "Sigmoid",
            Unary::Tanh => "Tanh",
            Unary::Softplus => "Softplus",
            Unary::IsNan => "IsNaN",
            Unary::Not => "Not",
        };
        self.add_with(op_type, &[x], vec![])
    }

    pub fn binary(&mut self, function: Binary, a: &str, b: &str, dtype: DType) -> String {
        let op_type = match function {
            Binary::Rem => return self.remainder(a, b, dtype),
            Binary::Mod if dtype.is_float() => return self.float_modulo(a, b, dtype),
            Binary::Add => "Add",
            Binary::Sub => "Sub",
            Binary::Mul => "Mul",
            Binary::Div => "Div",
            Binary::Mod => "Mod",
            Binary::Pow => "Pow",
            Binary::Min => "Min",
            Binary::Max => "Max",
            Binary::Equal => "Equal",
            Binary::Less => "Less",
            Binary::LessOrEqual => "LessOrEqual",
            Binary::And => "And",
            Binary::Or => "Or",
            Binary::Xor => "Xor",
        };
        self.add_with(op_type, &[a, b], vec![])
    }

    /// With the sign of the dividend.
    fn remainder(&mut self, a: &str, b: &str, dtype: DType) -> String {
        if dtype.is_float() {
            return self.add_with("Mod", &[a, b], vec![("fmod", Int(1))]);
        }
        let quotient = self.add("Div", &[a, b]);
        let whole = self.add("Mul", &[&quotient, b]);
        self.add("Sub", &[a, &whole])
    }

    /// With the sign of the divisor, which ONNX has only for integers.
    fn float_modulo(&mut self, a: &str, b: &str, dtype: DType) -> String {
        let rest = self.remainder(a, b, dtype);
        let zero = self.number(dtype, 0);
        let direction = self.add("Sign", &[b]);
        let signed = self.add("Mul", &[&rest, &direction]);
        let is_opposite = self.add("Less", &[&signed, &zero]);
        let shifted = self.add("Add", &[&rest, b]);
        self.add("Where", &[&is_opposite, &shifted, &rest])
    }

    fn select(&mut self, condition: &str, yes: &str, no: &str, dtype: DType) -> String {
        if dtype != DType::Bool {
            return self.add("Where", &[condition, yes, no]);
        }
        // ONNX Runtime has no boolean Where.
        let otherwise = self.add("Not", &[condition]);
        let (yes, no) = (
            self.add("And", &[condition, yes]),
            self.add("And", &[&otherwise, no]),
        );
        self.add("Or", &[&yes, &no])
    }

    fn scatter(
        &mut self,
        axis: usize,
        reduction: Option<Reduction>,
        inputs: &[&str],
    ) -> Result<String> {
        let mut settings = on(axis);
        if let Some(reduction) = reduction {
            let (name, since) = match reduction {
                Reduction::Sum => ("add", 16),
                Reduction::Product => ("mul", 16),
                Reduction::Max => ("max", 18),
                Reduction::Min => ("min", 18),
            };
            ensure!(
                self.opset >= since,
                Unsupported,
                "the reduction '{name}' needs opset {since}, found {}",
                self.opset
            );
            settings.push(("reduction", Text(name)));
        }
        Ok(self.add_with("ScatterElements", inputs, settings))
    }

    fn reduce(&mut self, op_type: &'static str, x: &str, axis: usize) -> String {
        if op_type == "ReduceSum" || self.opset >= 18 {
            return self.with_axis(op_type, x, axis);
        }
        self.add_with(op_type, &[x], vec![("axes", Ints(vec![axis]))])
    }

    fn lanes(&mut self, node: &Node, axis: usize, function: Lanes, x: &str) -> Vec<String> {
        let with = |name, flag: bool| {
            on(axis)
                .into_iter()
                .chain([(name, Int(flag.into()))])
                .collect()
        };
        vec![match function {
            Lanes::Reduce(Reduction::Sum) => self.reduce("ReduceSum", x, axis),
            Lanes::Reduce(Reduction::Product) => self.reduce("ReduceProd", x, axis),
            Lanes::Reduce(Reduction::Max) => self.reduce("ReduceMax", x, axis),
            Lanes::Reduce(Reduction::Min) => self.reduce("ReduceMin", x, axis),
            Lanes::ArgBest { largest, last } => self.add_with(
                if largest { "ArgMax" } else { "ArgMin" },
                &[x],
                with("select_last_index", last),
            ),
            Lanes::TopK { largest } => {
                let k = self.vector_of(&node.inputs[1..]);
                return self.add_many("TopK", &[x, &k], with("largest", largest), 2);
            }
            Lanes::CumSum => {
                let axis = self.number(DType::I64, axis as i64);
                self.add("CumSum", &[x, &axis])
            }
            Lanes::Softmax { log } => {
                self.add_with(if log { "LogSoftmax" } else { "Softmax" }, &[x], on(axis))
            }
            Lanes::Normalize { epsilon } => self.normalize(node.inputs[0], axis, epsilon.0),
        }]
    }

    fn normalize(&mut self, value: ValueId, axis: usize, epsilon: f32) -> String {
        let (x, dtype) = (self.name(value), self.dtype(value));
        if let [size] = &self.graph.shape(value)[axis..]
            && let Some(size @ 1..=65_536) = size.size()
            && self.opset >= 17
        {
            let ones = self.constant(Tensor::from(vec![1.0_f32; size]).cast(dtype));
            return self.add_with(
                "LayerNormalization",
                &[&x, &ones],
                vec![("epsilon", Float(epsilon))],
            );
        }
        let mean = self.reduce("ReduceMean", &x, axis);
        let centred = self.add("Sub", &[&x, &mean]);
        let squares = self.add("Mul", &[&centred, &centred]);
        let (variance, epsilon) = (
            self.reduce("ReduceMean", &squares, axis),
            self.number(dtype, epsilon),
        );
        let widened = self.add("Add", &[&variance, &epsilon]);
        let spread = self.add("Sqrt", &[&widened]);
        self.add("Div", &[&centred, &spread])
    }
}
