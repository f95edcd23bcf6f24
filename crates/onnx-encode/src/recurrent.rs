//! A recurrent layer as one `RNN`, `GRU` or `LSTM` node.

use unspool_ir::{Activation, Cell, DType, Direction, Node, Op, Recurrent, Result, bail, ensure};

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
            layer.cell.name(),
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
