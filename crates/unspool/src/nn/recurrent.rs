//! PyTorch's `RNN`, `GRU` and `LSTM` modules.

use unspool_ir::{
    Activation, Cell, DType, Direction, Draft, RecurrentOperands, Result, Type, Var, bail, error,
};

use super::{Parameter, effective};
use crate::Weights;

/// The function of a plain RNN, which its weights do not record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Nonlinearity {
    /// The hyperbolic tangent.
    #[default]
    Tanh,
    /// `max(x, 0)`.
    Relu,
}

/// One direction of one layer.
#[derive(Clone, Debug)]
struct Pass {
    input: Parameter,
    hidden: Parameter,
    biases: Option<[Parameter; 2]>,
    projection: Option<Parameter>,
}

/// PyTorch's `RNN`, `GRU` or `LSTM`. The cell, sizes, layers, directions, bias and projection are read from the names
/// and shapes of its weights (`weight_ih_l0` and so on). Dropout between layers is the identity.
#[derive(Clone, Debug)]
pub struct Recurrent {
    cell: Cell,
    /// For each layer, each direction.
    layers: Vec<Vec<Pass>>,
    batch_first: bool,
    nonlinearity: Nonlinearity,
}

/// The state of a [`Recurrent`] module, as `[layers * directions, batch, size]`, or without the batch axis for one
/// sequence. The default is zero.
#[derive(Clone, Copy, Debug, Default)]
pub struct RecurrentState<'g> {
    pub(crate) h: Option<Var<'g>>,
    pub(crate) c: Option<Var<'g>>,
}

impl<'g> RecurrentState<'g> {
    /// The hidden state, and an LSTM's cell state, which is zero if it is `None`.
    pub fn new(h: Var<'g>, c: Option<Var<'g>>) -> Self {
        Self { h: Some(h), c }
    }
}

/// What a [`Recurrent`] module gives.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RecurrentOutput<'g> {
    /// The last layer's hidden states, with the directions side by side, in the form that the input had.
    pub output: Var<'g>,
    /// The hidden state after each sequence's own last step, laid out as [`RecurrentState`] says.
    pub h_n: Var<'g>,
    /// The same of an LSTM's cell state.
    pub c_n: Option<Var<'g>>,
    directions: usize,
}

impl<'g> RecurrentOutput<'g> {
    /// `h_n` and `c_n`, as the initial state of a later call or of a decoder.
    pub fn state(&self) -> RecurrentState<'g> {
        RecurrentState::new(self.h_n, self.c_n)
    }

    /// The last layer's final hidden state, with the directions side by side: a summary of each sequence.
    #[track_caller]
    pub fn last_state(&self) -> Var<'g> {
        let _here = Draft::of(self.h_n).here();
        let parts: Vec<_> = (-(self.directions as i64)..0)
            .map(|index| self.h_n.gather(0, index))
            .collect();
        self.h_n.builder().concat(-1, &parts)
    }
}

/// The layer that a name such as `bias_hh_l2_reverse` belongs to.
pub(crate) fn layer_of(name: &str) -> Option<usize> {
    let (kind, layer) = name
        .strip_suffix("_reverse")
        .unwrap_or(name)
        .rsplit_once("_l")?;
    let is_weight = ["weight_ih", "weight_hh", "weight_hr", "bias_ih", "bias_hh"].contains(&kind);
    let number: usize = layer.parse().ok()?;
    (is_weight && number.to_string() == layer).then_some(number)
}

/// Whether `RNNCell`, `GRUCell` and `LSTMCell` have a weight of this name.
pub(crate) fn is_cell_weight(name: &str) -> bool {
    ["weight_ih", "weight_hh", "bias_ih", "bias_hh"].contains(&name)
}

/// The cell that a `weight_hh` is for. With a projection, its columns are not the units.
fn cell_of(hidden: &Parameter, has_projection: bool) -> Result<Cell> {
    let (rows, width) = (hidden.size(0), hidden.size(1));
    let lstm = Cell::Lstm {
        input_forget: false,
    };
    Ok(match (rows / width, rows % width) {
        _ if has_projection && rows % 4 == 0 => lstm,
        (1, 0) => Cell::Rnn,
        (3, 0) => Cell::Gru {
            linear_before_reset: true,
        },
        (4, 0) => lstm,
        _ => bail!(
            Invalid,
            "expected '{}' to have 1, 3 or 4 rows for each column, found {rows} by {width}",
            hidden.name
        ),
    })
}

impl Recurrent {
    /// Reads the module's weights. Those of an `RNNCell`, `GRUCell` or `LSTMCell` are one layer.
    pub fn load(weights: &Weights) -> Result<Self> {
        let own = || {
            weights
                .names()
                .map(effective::owner)
                .filter(|(inner, _)| inner.is_empty())
        };
        let is_cell = own().any(|(_, name)| is_cell_weight(name))
            && own().all(|(_, name)| layer_of(name).is_none());
        let is_weight = |name: &str| {
            if is_cell {
                is_cell_weight(name)
            } else {
                layer_of(name).is_some()
            }
        };
        let name_of = |kind: &str, layer: usize, suffix: &str| {
            if is_cell {
                kind.into()
            } else {
                format!("{kind}_l{layer}{suffix}")
            }
        };
        let weights = &effective::weights(weights, is_weight)?;
        let names: Vec<_> = weights.names().collect();
        let has = |part: &str| names.iter().any(|name| name.contains(part));
        let suffixes = &["", "_reverse"][..1 + usize::from(has("_reverse"))];
        let first = Parameter::load(weights, &name_of("weight_hh", 0, ""), &[None, None])?;
        let (rows, width) = (first.size(0), first.size(1));
        let cell = cell_of(&first, has("weight_hr"))?;
        let features =
            Parameter::load(weights, &name_of("weight_ih", 0, ""), &[Some(rows), None])?.size(1);
        let pass = |layer: usize, suffix: &str| -> Result<_> {
            let load = |kind: &str, shape: &[usize]| {
                let shape = Vec::from_iter(shape.iter().copied().map(Some));
                Parameter::load(weights, &name_of(kind, layer, suffix), &shape)
            };
            let columns = match layer {
                0 => features,
                _ => width * suffixes.len(),
            };
            Ok(Pass {
                input: load("weight_ih", &[rows, columns])?,
                hidden: load("weight_hh", &[rows, width])?,
                biases: if has("bias") {
                    Some([load("bias_ih", &[rows])?, load("bias_hh", &[rows])?])
                } else {
                    None
                },
                projection: has("weight_hr")
                    .then(|| load("weight_hr", &[width, rows / 4]))
                    .transpose()?,
            })
        };
        let last = names
            .iter()
            .filter_map(|name| layer_of(name))
            .max()
            .unwrap_or(0);
        let layers = (0..=last)
            .map(|layer| suffixes.iter().map(|suffix| pass(layer, suffix)).collect())
            .collect::<Result<_>>()?;
        Ok(Self {
            cell,
            layers,
            batch_first: false,
            nonlinearity: Nonlinearity::Tanh,
        })
    }

    /// Whether a padded batch is `[batch, time, features]`. By default, and when packed, time is first.
    #[must_use]
    pub fn batch_first(self, batch_first: bool) -> Self {
        Self {
            batch_first,
            ..self
        }
    }

    /// The function of a plain RNN; tanh by default. Any other is a mistake for a GRU or an LSTM.
    #[must_use]
    pub fn nonlinearity(self, nonlinearity: Nonlinearity) -> Self {
        Self {
            nonlinearity,
            ..self
        }
    }

    /// The features of each step of the input.
    pub fn input_size(&self) -> usize {
        self.layers[0][0].input.size(1)
    }

    /// The first and last sizes of `h`, and of `c` if there is one.
    pub(crate) fn state_sizes(&self) -> Vec<(usize, usize)> {
        let (count, hidden) = (
            self.layers.len() * self.layers[0].len(),
            &self.layers[0][0].hidden,
        );
        [(count, hidden.size(1))]
            .into_iter()
            .chain(self.cell.is_lstm().then(|| (count, hidden.size(0) / 4)))
            .collect()
    }

    /// Runs from a zero state over one sequence `[time, features]`, a padded batch, or a packed one.
    #[track_caller]
    pub fn forward<'g>(&self, x: Var<'g>) -> RecurrentOutput<'g> {
        self.forward_with(x, None, RecurrentState::default())
    }

    /// Like [`forward`](Self::forward), with an initial state, and the int64 `[batch]` lengths of a padded batch.
    /// The output is zero past each sequence's end.
    #[track_caller]
    pub fn forward_with<'g>(
        &self,
        x: Var<'g>,
        lengths: Option<Var<'g>>,
        initial: RecurrentState<'g>,
    ) -> RecurrentOutput<'g> {
        let (draft, g, directions) = (Draft::of(x), x.builder(), self.layers[0].len());
        let _here = draft.here();
        let layer = self.layer_for(x);
        let batched = |value: Var<'g>| {
            if x.rank() == 2 {
                value.unsqueeze(1)
            } else {
                value
            }
        };
        let unbatched = |value: Var<'g>| {
            if x.rank() == 2 {
                value.squeeze(1)
            } else {
                value
            }
        };
        let count = self.layers.len() * directions;
        let message = format!(
            "expected an initial state with {count} (layers times directions) on its first axis"
        );
        let initial = [initial.h, initial.c].map(|state| {
            state.map(|state| batched(draft.check(state, state.size(0).equal(count), &message)))
        });

        // Lengths that are not integers are left for the type rule to refuse.
        let lengths = lengths.map(|lengths| match lengths.dtype().is_integer() {
            true => lengths.cast(DType::I64),
            false => lengths,
        });

        let (mut y, mut finals) = (batched(x), [vec![], vec![]]);
        for (index, passes) in self.layers.iter().enumerate() {
            let stacked = |part: &dyn Fn(&Pass) -> Option<Var<'g>>| {
                Some(g.stack(0, &passes.iter().map(part).collect::<Option<Vec<_>>>()?))
            };
            let gates = |weight: &Parameter| self.in_onnx_order(weight.beside(x));
            let [h0, c0] = initial.map(|state| {
                state.map(|state| state.slice(0, index * directions, (index + 1) * directions))
            });
            let matrices = [
                stacked(&|pass| Some(gates(&pass.input))),
                stacked(&|pass| Some(gates(&pass.hidden))),
            ];
            let operands = RecurrentOperands {
                bias: stacked(&|pass| {
                    Some(g.concat(0, &pass.biases.as_ref()?.each_ref().map(gates)))
                }),
                projection: stacked(&|pass| Some(pass.projection.as_ref()?.beside(x))),
                lengths,
                h0,
                c0,
                ..RecurrentOperands::new(y, matrices[0].unwrap_or(x), matrices[1].unwrap_or(x))
            };
            let outputs = draft.recurrent(&layer, operands);
            y = if directions == 1 {
                outputs[0].squeeze(2)
            } else {
                outputs[0].flatten(2, 3)
            };
            finals
                .iter_mut()
                .zip(&outputs[1..])
                .for_each(|(all, &own)| all.push(own));
        }
        let last = |parts: &[Var<'g>]| unbatched(g.concat(0, parts));
        RecurrentOutput {
            output: unbatched(y),
            h_n: last(&finals[0]),
            c_n: self.cell.is_lstm().then(|| last(&finals[1])),
            directions,
        }
    }

    /// The operator of each of its layers, on an input like `x`.
    #[track_caller]
    fn layer_for(&self, x: Var<'_>) -> unspool_ir::Recurrent {
        let draft = Draft::of(x);
        let direction = match self.layers[0].len() {
            2 => Direction::Both,
            _ => Direction::Forward,
        };
        let mut layer = unspool_ir::Recurrent::new(self.cell, direction);
        let is_packed = matches!(draft.ty(x), Type::Packed(_));
        layer.batch_first = self.batch_first && x.rank() == 3 && !is_packed;
        match (self.nonlinearity, self.cell) {
            (Nonlinearity::Tanh, _) => {}
            (Nonlinearity::Relu, Cell::Rnn) => layer.activations.fill(Activation::Relu),
            (_, cell) => {
                draft.fail(error!(
                    Invalid,
                    "only a plain RNN has a nonlinearity, and this is a {}",
                    cell.name()
                ));
            }
        }
        layer
    }

    /// PyTorch's gates are input, forget, candidate, output, or reset, update, candidate.
    fn in_onnx_order<'g>(&self, weight: Var<'g>) -> Var<'g> {
        let order: Vec<i64> = match self.cell {
            Cell::Rnn => return weight,
            Cell::Gru { .. } => vec![1, 0, 2],
            Cell::Lstm { .. } => vec![0, 3, 1, 2],
        };
        weight
            .unflatten(0, [order.len() as i64, -1])
            .gather(0, weight.builder().tensor(order))
            .flatten(0, 1)
    }
}
