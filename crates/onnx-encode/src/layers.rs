//! Products, convolution, pooling and recurrent layers as ONNX nodes.

use unspool_ir::{
    Activation, Binary, Cell, DType, Direction, Node, Op, Pooling, Recurrent, Result, Tensor,
    ValueId, Window, bail, ensure,
};

use crate::writer::Setting::{Float, Floats, Int, Ints, Text, Texts};
use crate::writer::{Settings, Writer};

fn window_settings(window: &Window) -> Settings {
    let (before, after): (Vec<_>, Vec<_>) = window.pads.iter().copied().unzip();
    let mut settings = vec![
        ("pads", Ints([before, after].concat())),
        ("strides", Ints(window.strides.clone())),
    ];
    settings.extend(
        window
            .dilations
            .iter()
            .any(|&gap| gap > 1)
            .then(|| ("dilations", Ints(window.dilations.clone()))),
    );
    settings
}

/// ONNX's name for a function, and its alpha and beta where it takes them.
fn describe(activation: Activation) -> (&'static str, Option<f32>, Option<f32>) {
    match activation {
        Activation::Relu => ("Relu", None, None),
        Activation::Tanh => ("Tanh", None, None),
        Activation::Sigmoid => ("Sigmoid", None, None),
        Activation::Affine(alpha, beta) => ("Affine", Some(alpha.0), Some(beta.0)),
        Activation::LeakyRelu(alpha) => ("LeakyRelu", Some(alpha.0), None),
        Activation::ThresholdedRelu(alpha) => ("ThresholdedRelu", Some(alpha.0), None),
        Activation::ScaledTanh(alpha, beta) => ("ScaledTanh", Some(alpha.0), Some(beta.0)),
        Activation::HardSigmoid(alpha, beta) => ("HardSigmoid", Some(alpha.0), Some(beta.0)),
        Activation::Elu(alpha) => ("Elu", Some(alpha.0), None),
        Activation::Softsign => ("Softsign", None, None),
        Activation::Softplus => ("Softplus", None, None),
    }
}

fn op_type(cell: Cell) -> &'static str {
    match cell {
        Cell::Rnn => "RNN",
        Cell::Gru { .. } => "GRU",
        Cell::Lstm { .. } => "LSTM",
    }
}

fn layer_settings(layer: &Recurrent, hidden: usize) -> Settings {
    let mut settings = vec![("hidden_size", Int(hidden as i64))];
    settings.extend(match layer.direction {
        Direction::Forward => None,
        Direction::Reverse => Some(("direction", Text("reverse"))),
        Direction::Both => Some(("direction", Text("bidirectional"))),
    });
    settings.extend(match layer.cell {
        Cell::Gru {
            linear_before_reset: true,
        } => Some(("linear_before_reset", Int(1))),
        Cell::Lstm { input_forget: true } => Some(("input_forget", Int(1))),
        Cell::Rnn | Cell::Gru { .. } | Cell::Lstm { .. } => None,
    });
    settings.extend(layer.clip.map(|clip| ("clip", Float(clip.0))));
    if layer.activations != Recurrent::new(layer.cell, layer.direction).activations {
        let functions = layer.activations.iter().copied().map(describe);
        settings.push((
            "activations",
            Texts(functions.clone().map(|function| function.0).collect()),
        ));
        let alphas: Vec<_> = functions
            .clone()
            .filter_map(|function| function.1)
            .collect();
        let betas: Vec<_> = functions.filter_map(|function| function.2).collect();
        let numbers = [("activation_alpha", alphas), ("activation_beta", betas)];
        settings.extend(
            numbers
                .into_iter()
                .filter(|(_, all)| !all.is_empty())
                .map(|(name, all)| (name, Floats(all))),
        );
    }
    settings
}

impl Writer<'_> {
    fn fits_gemm(&self, node: &Node) -> bool {
        let is_matrix =
            |&value: &ValueId| self.graph.shape(value).len() == 2 && self.dtype(value).is_float();
        node.inputs[..2].iter().all(is_matrix)
    }

    /// A product. `bias` is empty unless the product fits `Gemm`.
    pub fn product(
        &mut self,
        node: &Node,
        operands: [&str; 2],
        transposed: [bool; 2],
        bias: &str,
    ) -> String {
        let mut operands = operands.map(String::from);
        if self.fits_gemm(node) && (transposed.contains(&true) || !bias.is_empty()) {
            let settings = ["transA", "transB"]
                .into_iter()
                .zip(transposed)
                .filter(|(_, set)| *set)
                .map(|(name, _)| (name, Int(1)));
            return self.add_with(
                "Gemm",
                &[&operands[0], &operands[1], bias],
                settings.collect(),
            );
        }
        for at in (0..2).filter(|&at| transposed[at]) {
            let rank = self.graph.shape(node.inputs[at]).len();
            operands[at] = self.transpose(
                &operands[at],
                (0..rank - 2).chain([rank - 1, rank - 2]).collect(),
            );
        }
        self.add("MatMul", &[&operands[0], &operands[1]])
    }

    /// One `Gemm` for an `Add` whose first operand is a product that nothing else reads.
    pub fn gemm_with_bias(&mut self, node: &Node) -> Option<String> {
        let (&[sum, bias], Op::Binary(Binary::Add)) = (&node.inputs[..], &node.op) else {
            return None;
        };
        let product = self.graph.definition(sum)?;
        let Op::MatMul {
            transpose_a,
            transpose_b,
        } = product.op
        else {
            return None;
        };
        if !self.fits_gemm(product) || self.uses[sum.index()] != 1 {
            return None;
        }
        let name = self.name(sum);
        let bias = self.name(bias);
        let [a, b] = [0, 1].map(|at| self.name(product.inputs[at]));
        let is_local = ["Gemm", "MatMul"]
            .iter()
            .any(|op_type| self.producer(&name, op_type).is_some());
        (is_local && self.graph.shape(sum) == self.graph.shape(node.outputs[0]))
            .then(|| self.product(product, [&a, &b], [transpose_a, transpose_b], &bias))
    }

    pub fn conv(&mut self, window: &Window, groups: usize, inputs: &[&str]) -> String {
        let mut settings = window_settings(window);
        settings.extend((groups > 1).then_some(("group", Int(groups as i64))));
        self.add_with("Conv", inputs, settings)
    }

    pub fn pool(
        &mut self,
        kind: Pooling,
        kernel: &[usize],
        window: &Window,
        value: ValueId,
    ) -> Result<String> {
        let (x, mut settings) = (self.name(value), window_settings(window));
        settings.push(("kernel_shape", Ints(kernel.to_vec())));
        if kind == Pooling::Max {
            return Ok(self.add_with("MaxPool", &[&x], settings));
        } else if self.opset >= 19 || window.dilations.iter().all(|&gap| gap == 1) {
            settings.push(("count_include_pad", Int(1)));
            return Ok(self.add_with("AveragePool", &[&x], settings));
        }
        let Some(channels) = self.graph.shape(value)[1].size() else {
            bail!(
                Unsupported,
                "dilated average pooling over any number of channels needs opset 19, found {}",
                self.opset
            )
        };
        let (shape, taps) = (
            [&[channels, 1], kernel].concat(),
            kernel.iter().product::<usize>(),
        );
        let count = Tensor::zeros(DType::Bool, &shape)?.len();
        let weights = self
            .constant(Tensor::new(shape, vec![1.0 / taps as f64; count])?.cast(self.dtype(value)));
        Ok(self.conv(window, channels, &[&x, &weights]))
    }

    pub fn recurrent(
        &mut self,
        layer: &Recurrent,
        node: &Node,
        inputs: &[&str],
    ) -> Result<Vec<String>> {
        let (given, values) = (layer.operands(inputs), layer.operands(&node.inputs));
        ensure!(
            given.projection.is_none(),
            Unsupported,
            "ONNX's LSTM has no projection"
        );
        let Some(hidden) = self.graph.shape(values.hidden_weights)[2].size() else {
            bail!(Unsupported, "ONNX needs the hidden size to be fixed")
        };
        // ONNX Runtime refuses `layout=1`.
        let x = self.transpose(
            given.x,
            if layer.batch_first {
                vec![1, 0, 2]
            } else {
                vec![0, 1, 2]
            },
        );
        let lengths = values
            .lengths
            .map(|lengths| match self.graph.definition(lengths) {
                Some(Node {
                    op: Op::Cast(_),
                    inputs,
                    ..
                }) if self.dtype(inputs[0]) == DType::I32 => self.name(inputs[0]),
                _ => self.cast(given.lengths.unwrap_or_default(), DType::I32),
            });
        let optional = [
            given.bias,
            lengths.as_deref(),
            given.h0,
            given.c0,
            given.peepholes,
        ]
        .map(Option::unwrap_or_default);
        let operands = [
            &[&x, given.input_weights, given.hidden_weights],
            &optional[..],
        ]
        .concat();
        let mut outputs = self.add_many(
            op_type(layer.cell),
            &operands,
            layer_settings(layer, hidden),
            node.outputs.len(),
        );
        outputs[0] = self.transpose(
            &outputs[0],
            if layer.batch_first {
                vec![2, 0, 1, 3]
            } else {
                vec![0, 2, 1, 3]
            },
        );
        // ONNX Runtime gives zeros, not the initial state, for a sequence of length 0.
        for (last, first) in outputs[1..].iter_mut().zip([given.h0, given.c0]) {
            let (Some(first), Some(lengths)) = (first, given.lengths) else {
                continue;
            };
            let (column, zero) = (
                self.with_axis("Unsqueeze", lengths, 1),
                self.number(DType::I64, 0),
            );
            let is_empty = self.add("Equal", &[&column, &zero]);
            *last = self.add("Where", &[&is_empty, first, last]);
        }
        Ok(outputs)
    }
}
