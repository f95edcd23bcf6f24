//! The recurrent primitive: one RNN, GRU or LSTM layer, with ONNX's weight layout and options.

use crate::Real;

/// What one step computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cell {
    /// One gate.
    Rnn,
    /// Gates in the order update, reset, candidate. PyTorch applies the reset after the product.
    Gru { linear_before_reset: bool },
    /// Gates in the order input, output, forget, candidate. With `input_forget`, forget is `1 - input`.
    Lstm { input_forget: bool },
}

impl Cell {
    /// ONNX's name for the layer.
    pub fn name(self) -> &'static str {
        match self {
            Self::Rnn => "RNN",
            Self::Gru { .. } => "GRU",
            Self::Lstm { .. } => "LSTM",
        }
    }

    /// Rows of weights for each hidden unit.
    pub fn gates(self) -> usize {
        match self {
            Self::Rnn => 1,
            Self::Gru { .. } => 3,
            Self::Lstm { .. } => 4,
        }
    }

    /// Whether there is a cell state beside the hidden one.
    pub fn is_lstm(self) -> bool {
        matches!(self, Self::Lstm { .. })
    }

    /// The usual functions for the gates, the candidate and the output, as far as the cell has them.
    pub fn default_activations(self) -> &'static [Activation] {
        match self {
            Self::Rnn => &[Activation::Tanh],
            Self::Gru { .. } => &[Activation::Sigmoid, Activation::Tanh],
            Self::Lstm { .. } => &[Activation::Sigmoid, Activation::Tanh, Activation::Tanh],
        }
    }
}

/// Which way a layer reads its sequences.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    Forward,
    /// From each sequence's own last step.
    Reverse,
    /// Forward, then reverse, each with its own weights.
    Both,
}

impl Direction {
    /// How many sets of weights there are.
    pub fn count(self) -> usize {
        if self == Self::Both { 2 } else { 1 }
    }

    /// Whether the set of weights at `index` reads backwards.
    pub fn is_reversed(self, index: usize) -> bool {
        self == Self::Reverse || index == 1
    }
}

/// A gate's function, with ONNX's alpha and beta where it takes them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Activation {
    Relu,
    Tanh,
    Sigmoid,
    Affine(Real, Real),
    LeakyRelu(Real),
    ThresholdedRelu(Real),
    ScaledTanh(Real, Real),
    HardSigmoid(Real, Real),
    Elu(Real),
    Softsign,
    Softplus,
}

/// A layer's options. It gives `y: [time, batch, directions, width]`, zero past each sequence's end, then the
/// final `h: [directions, batch, width]` and, for an LSTM, `c: [directions, batch, hidden]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Recurrent {
    /// What one step computes.
    pub cell: Cell,
    /// Which way it reads.
    pub direction: Direction,
    /// The functions of each direction in turn.
    pub activations: Vec<Activation>,
    /// A bound on the gates' pre-activations.
    pub clip: Option<Real>,
    /// Whether `x` and `y` start with `[batch, time]`.
    pub batch_first: bool,
    /// Whether the sequences follow each other along time, in a batch axis of size 1. The lengths
    /// then say how many there are. Only a graph that is prepared for running has this.
    pub joined: bool,
    /// Whether a product with quantised weights may round its rows to 8 bits, as the model's own
    /// runtime does.
    pub may_round_to_bytes: bool,
    /// Which of the optional operands the node has, in the order of [`RecurrentOperands`].
    pub present: [bool; 6],
    /// More than 1 makes this a stack of one-way layers of the same size, each of which reads the `y` of
    /// the one below. Their operands follow each other, but only the lowest has `x` and the lengths. It
    /// gives the top `y`, and then each layer's final states. Only a graph that is prepared for a GPU has this.
    pub layers: usize,
}

/// A layer's operands by name. The width is the hidden size, or the projection's if there is one.
#[derive(Clone, Copy, Debug)]
pub struct RecurrentOperands<T> {
    /// `[time, batch, features]`.
    pub x: T,
    /// `[directions, gates * hidden, features]`.
    pub input_weights: T,
    /// `[directions, gates * hidden, width]`.
    pub hidden_weights: T,
    /// `[directions, 2 * gates * hidden]`: the input product's, then the hidden product's.
    pub bias: Option<T>,
    /// int64 `[batch]`.
    pub lengths: Option<T>,
    /// `[directions, batch, width]`.
    pub h0: Option<T>,
    /// `[directions, batch, hidden]`.
    pub c0: Option<T>,
    /// `[directions, 3 * hidden]`, for the input, output and forget gates.
    pub peepholes: Option<T>,
    /// `[directions, width, hidden]`.
    pub projection: Option<T>,
}

impl<T: Copy> RecurrentOperands<T> {
    /// Only the operands that every layer has.
    pub fn new(x: T, input_weights: T, hidden_weights: T) -> Self {
        Self {
            x,
            input_weights,
            hidden_weights,
            bias: None,
            lengths: None,
            h0: None,
            c0: None,
            peepholes: None,
            projection: None,
        }
    }

    /// The operands that are learnt.
    pub fn weights(&self) -> impl Iterator<Item = T> + use<T> {
        let all = [
            Some(self.input_weights),
            Some(self.hidden_weights),
            self.bias,
            self.peepholes,
            self.projection,
        ];
        all.into_iter().flatten()
    }
}

impl Recurrent {
    /// A layer with the usual activations.
    pub fn new(cell: Cell, direction: Direction) -> Self {
        let activations = cell.default_activations().repeat(direction.count());
        Self {
            cell,
            direction,
            activations,
            clip: None,
            batch_first: false,
            joined: false,
            may_round_to_bytes: false,
            present: [false; 6],
            layers: 1,
        }
    }

    /// Names a node's operands.
    pub fn operands<T: Copy>(&self, inputs: &[T]) -> RecurrentOperands<T> {
        let mut rest = inputs[3..].iter().copied();
        let [bias, lengths, h0, c0, peepholes, projection] =
            self.present.map(|has| has.then(|| rest.next()).flatten());
        let (x, input_weights, hidden_weights) = (inputs[0], inputs[1], inputs[2]);
        RecurrentOperands {
            x,
            input_weights,
            hidden_weights,
            bias,
            lengths,
            h0,
            c0,
            peepholes,
            projection,
        }
    }

    /// Lists a node's operands, and notes which of them it has.
    pub fn list<T>(&mut self, given: RecurrentOperands<T>) -> Vec<T> {
        let optional = [
            given.bias,
            given.lengths,
            given.h0,
            given.c0,
            given.peepholes,
            given.projection,
        ];
        self.present = optional.each_ref().map(Option::is_some);
        [given.x, given.input_weights, given.hidden_weights]
            .into_iter()
            .chain(optional.into_iter().flatten())
            .collect()
    }

    /// How many operands one layer has, and the positions of those that the layers of a stack share.
    fn count_and_shared(&self) -> (usize, Vec<usize>) {
        let count = 3 + self.present.iter().filter(|&&has| has).count();
        let given = self.operands(&Vec::from_iter(0..count));
        (count, [given.x].into_iter().chain(given.lengths).collect())
    }

    /// How many operands the node has.
    pub fn operand_count(&self) -> usize {
        let (count, shared) = self.count_and_shared();
        count + self.layers.saturating_sub(1) * (count - shared.len())
    }

    /// Lists the operands of a stack, given those of each layer, and notes how many layers it has.
    pub fn list_stack<T>(&mut self, layers: impl ExactSizeIterator<Item = Vec<T>>) -> Vec<T> {
        self.layers = layers.len();
        let (_, shared) = self.count_and_shared();
        let mut all = Vec::new();
        for (layer, operands) in layers.enumerate() {
            let own = operands
                .into_iter()
                .enumerate()
                .filter(|(at, _)| layer == 0 || !shared.contains(at));
            all.extend(own.map(|(_, operand)| operand));
        }
        all
    }

    /// The inverse of [`list_stack`](Self::list_stack), except that every layer gets the lowest one's `x`.
    pub fn operands_by_layer<T: Copy>(&self, inputs: &[T]) -> Vec<Vec<T>> {
        let (count, shared) = self.count_and_shared();
        let (lowest, others) = inputs.split_at(count);
        let completed = |own: &[T]| {
            let mut operands = own.to_vec();
            shared
                .iter()
                .for_each(|&at| operands.insert(at, lowest[at]));
            operands
        };
        let others = others.chunks(count - shared.len()).map(completed);
        [lowest.to_vec()].into_iter().chain(others).collect()
    }

    /// The functions of one direction.
    pub fn activations_of(&self, direction: usize) -> &[Activation] {
        let count = self.cell.default_activations().len();
        &self.activations[direction * count..][..count]
    }

    /// The axes of `x` and `y` that hold time and the batch.
    pub fn time_and_batch_axes(&self) -> (usize, usize) {
        if self.batch_first { (1, 0) } else { (0, 1) }
    }
}
