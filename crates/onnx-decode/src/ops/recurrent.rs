//! `RNN`, `GRU` and `LSTM`.

use unspool_ir::{
    Activation, Cell, DType, Direction, Real, Recurrent, RecurrentOperands, Result, Var, bail,
    ensure,
};

use super::Outputs;
use crate::call::Call;

pub(super) fn layer<'g>(call: &Call<'_, 'g>, cell: Cell) -> Outputs<'g> {
    let direction = match call.text("direction", "forward").as_str() {
        "forward" => Direction::Forward,
        "reverse" => Direction::Reverse,
        "bidirectional" => Direction::Both,
        other => bail!(
            Invalid,
            "expected the direction forward, reverse or bidirectional, found '{other}'"
        ),
    };
    let mut layer = Recurrent::new(cell, direction);
    layer.batch_first = call.flag("layout", false);
    layer.may_round_to_bytes = call.node.op_type == "DynamicQuantizeLSTM";
    layer.clip = call.optional_float("clip").map(Real);
    if let Some(mut activations) = activations(call)?.filter(|activations| !activations.is_empty())
    {
        // The specification's own default for RNN lists two, whatever the direction.
        if cell == Cell::Rnn && activations.len() == 2 {
            activations.truncate(direction.count());
        }
        layer.activations = activations;
    }
    let hidden_weights = call.ranked(2, 3)?;
    if let Some(stated) = call.optional_int("hidden_size") {
        let found = call.draft.dim(hidden_weights, 2);
        ensure!(
            found.fixed().is_none_or(|found| found == stated),
            Invalid,
            "hidden_size is {stated}, but R is for {found}"
        );
    }
    let state_layout = |state: Var<'g>| {
        if layer.batch_first {
            state.permute([1, 0, 2])
        } else {
            state
        }
    };
    let operands = RecurrentOperands {
        bias: call.optional(3),
        lengths: call.optional(4).map(|lengths| lengths.cast(DType::I64)),
        h0: call.optional(5).map(state_layout),
        c0: call.optional(6).map(state_layout),
        peepholes: call.optional(7),
        projection: call
            .optional(8)
            .filter(|_| call.node.op_type == super::captured::PROJECTED_LSTM),
        ..RecurrentOperands::new(call.input(0)?, call.input(1)?, hidden_weights)
    };
    let outputs = call.draft.recurrent(&layer, operands);
    let y = if layer.batch_first {
        outputs[0]
    } else {
        outputs[0].permute([0, 2, 1, 3])
    };
    Ok([y]
        .into_iter()
        .chain(outputs[1..].iter().copied().map(state_layout))
        .collect())
}

fn activations(call: &Call) -> Result<Option<Vec<Activation>>> {
    let Some(names) = call.texts("activations") else {
        return Ok(None);
    };
    let mut alphas = call.floats("activation_alpha").iter().copied();
    let mut betas = call.floats("activation_beta").iter().copied();
    let mut alpha = |default| Real(alphas.next().unwrap_or(default));
    let mut beta = |default| Real(betas.next().unwrap_or(default));
    let parse = |name: &Vec<u8>| {
        let name = String::from_utf8_lossy(name);
        Ok(match name.to_ascii_lowercase().as_str() {
            "relu" => Activation::Relu,
            "tanh" => Activation::Tanh,
            "sigmoid" => Activation::Sigmoid,
            "affine" => Activation::Affine(alpha(1.0), beta(0.0)),
            "leakyrelu" => Activation::LeakyRelu(alpha(0.01)),
            "thresholdedrelu" => Activation::ThresholdedRelu(alpha(1.0)),
            "scaledtanh" => Activation::ScaledTanh(alpha(1.0), beta(1.0)),
            "hardsigmoid" => Activation::HardSigmoid(alpha(0.2), beta(0.5)),
            "elu" => Activation::Elu(alpha(1.0)),
            "softsign" => Activation::Softsign,
            "softplus" => Activation::Softplus,
            _ => bail!(
                Unsupported,
                "the activation '{}' is not supported",
                name.escape_debug()
            ),
        })
    };
    names.iter().map(parse).collect::<Result<_>>().map(Some)
}
