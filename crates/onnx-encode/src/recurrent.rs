//! A recurrent layer as one `RNN`, `GRU` or `LSTM` node.

use unspool_ir::{
    Activation, Cell, DType, Direction, Node, Op, Recurrent, Result, ValueId, bail, ensure,
};

use crate::messages::Setting::{Float, Floats, Int, Text, Texts};
use crate::messages::Settings;
use crate::writer::Writer;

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

fn activation_settings(activations: &[Activation]) -> Settings {
    let (mut names, mut alphas, mut betas) = (Vec::new(), Vec::new(), Vec::new());
    for (name, alpha, beta) in activations.iter().copied().map(describe) {
        names.push(name);
        alphas.extend(alpha);
        betas.extend(beta);
    }
    let mut settings = vec![("activations", Texts(names))];
    for (name, numbers) in [("activation_alpha", alphas), ("activation_beta", betas)] {
        if !numbers.is_empty() {
            settings.push((name, Floats(numbers)));
        }
    }
    settings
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
        settings.extend(activation_settings(&layer.activations));
    }
    settings
}

impl Writer<'_> {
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
        let (x_order, y_order) = if layer.batch_first {
            ([1, 0, 2], [2, 0, 1, 3])
        } else {
            ([0, 1, 2], [0, 2, 1, 3])
        };
        let x = self.transpose(given.x, x_order.into());
        let lengths = values.lengths.map(|lengths| self.as_int32(lengths));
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
            layer.cell.name(),
            &operands,
            layer_settings(layer, hidden),
            node.outputs.len(),
        );
        outputs[0] = self.transpose(&outputs[0], y_order.into());
        // ONNX Runtime gives zeros, not the initial state, for a sequence of length 0.
        for (last, first) in outputs[1..].iter_mut().zip([given.h0, given.c0]) {
            let (Some(first), Some(lengths)) = (first, given.lengths) else {
                continue;
            };
            let column = self.with_axis("Unsqueeze", lengths, 1);
            let zero = self.number(DType::I64, 0);
            let is_empty = self.add("Equal", &[&column, &zero]);
            *last = self.add("Where", &[&is_empty, first, last]);
        }
        Ok(outputs)
    }

    /// ONNX's lengths are int32, which is what an imported file's were cast from.
    fn as_int32(&mut self, lengths: ValueId) -> String {
        if let Some(node) = self.graph.definition(lengths)
            && matches!(node.op, Op::Cast(_))
            && self.dtype(node.inputs[0]) == DType::I32
        {
            return self.name(node.inputs[0]);
        }
        let wide = self.name(lengths);
        self.cast(&wide, DType::I32)
    }
}
