//! A state dict's recurrent module as a whole model.

use std::collections::BTreeSet;

use unspool_ir::{Axis, Builder, DType, Draft, Graph, Labels, Origin, Result, axes, bail};

use crate::Weights;
use crate::nn::{Nonlinearity, Recurrent, RecurrentState, layer_of};

/// What a state dict cannot say about its recurrent module.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct StateDictOptions {
    prefix: Option<String>,
    batch_first: bool,
    nonlinearity: Nonlinearity,
}

impl StateDictOptions {
    /// The only recurrent module in the file, with time first, and tanh if it is a plain RNN.
    pub fn new() -> Self {
        Self::default()
    }

    /// Picks the module whose names start with this, such as `encoder.rnn`.
    #[must_use]
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        Self {
            prefix: Some(prefix.into()),
            ..self
        }
    }

    /// Whether `input` and `output` are `[batch, time, features]`.
    #[must_use]
    pub fn batch_first(self, batch_first: bool) -> Self {
        Self {
            batch_first,
            ..self
        }
    }

    /// The function of a plain RNN.
    #[must_use]
    pub fn nonlinearity(self, nonlinearity: Nonlinearity) -> Self {
        Self {
            nonlinearity,
            ..self
        }
    }
}

/// The inputs that a caller may leave out.
pub(crate) const OPTIONAL_INPUTS: [&str; 3] = ["lengths", "h0", "c0"];

pub(crate) struct StateDict {
    module: Recurrent,
    batch_first: bool,
}

/// What comes before the name of one of a recurrent module's weights.
fn module_prefix(name: &str) -> Option<&str> {
    let (prefix, own) = name.split_at(name.rfind('.').map_or(0, |dot| dot + 1));
    layer_of(own).map(|_| prefix)
}

impl StateDict {
    pub fn new(weights: &Weights, options: &StateDictOptions) -> Result<Self> {
        let found: BTreeSet<_> = weights.names().filter_map(module_prefix).collect();
        let listed = Vec::from_iter(
            found
                .iter()
                .map(|prefix| format!("'{}'", prefix.escape_debug())),
        )
        .join(", ");
        let module = match (&options.prefix, found.first()) {
            (_, None) => bail!(
                Invalid,
                "there is no recurrent module: no weight is named like weight_ih_l0"
            ),
            (None, Some(only)) if found.len() == 1 => weights.module(only),
            (None, _) => {
                bail!(
                    Invalid,
                    "there are several recurrent modules; choose one with a prefix (--prefix): {listed}"
                )
            }
            (Some(prefix), _)
                if weights
                    .module(prefix)
                    .names()
                    .any(|name| layer_of(name).is_some()) =>
            {
                weights.module(prefix)
            }
            (Some(prefix), _) => {
                bail!(
                    Invalid,
                    "no recurrent module has the prefix '{prefix}'; the prefixes are {listed}"
                )
            }
        };
        let module = Recurrent::load(&module)?
            .batch_first(options.batch_first)
            .nonlinearity(options.nonlinearity);
        Ok(Self {
            module,
            batch_first: options.batch_first,
        })
    }

    /// The model for a batch, with those of the optional inputs for which `has` holds.
    pub fn graph(&self, has: impl Fn(&str) -> bool) -> Result<Graph> {
        let leading = if self.batch_first {
            ["batch", "time"]
        } else {
            ["time", "batch"]
        };
        self.build(&leading, has)
    }

    /// The model for one sequence, from a zero state.
    pub fn for_one_sequence(&self) -> Result<Graph> {
        self.build(&["time"], |_| false)
    }

    fn build(&self, leading: &[&str], has: impl Fn(&str) -> bool) -> Result<Graph> {
        let draft = Draft::new(Labels::Trusted);
        let (g, _origin) = (Builder::new(&draft), draft.at(Some(Origin::Internal)));
        let x = g.input(
            "input",
            DType::F32,
            leading
                .iter()
                .map(|&label| Axis::from(label))
                .chain([self.module.input_size().into()]),
        );
        let lengths = has("lengths").then(|| g.input("lengths", DType::I64, ["batch"]));
        let sizes = self.module.state_sizes();
        let state = |index: usize| {
            let (name, &(count, size)) = (OPTIONAL_INPUTS[1 + index], sizes.get(index)?);
            has(name).then(|| g.input(name, DType::F32, axes![count, "batch", size]))
        };
        let result = self.module.forward_with(
            x,
            lengths,
            RecurrentState {
                h: state(0),
                c: state(1),
            },
        );
        g.output("output", result.output);
        g.output("h_n", result.h_n);
        result.c_n.inspect(|&c_n| g.output("c_n", c_n));
        draft.finish()
    }
}
