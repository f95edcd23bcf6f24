//! A state dict's recurrent module as a whole model.

use std::collections::BTreeSet;

use unspool_ir::internal::BuilderInternals;
use unspool_ir::{Axis, Builder, DType, Draft, Graph, Labels, Origin, Result, axes, bail};

use crate::Weights;
use crate::nn::effective::{WRAPPED, owner, quoted, refuse_strays};
use crate::nn::{Nonlinearity, Recurrent, RecurrentState, is_cell_weight, layer_of};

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
    /// The names of the tensors outside the module.
    left_out: Vec<String>,
}

/// The prefix of the module, if this names one of a recurrent module's weights or a part of one.
fn module_prefix(name: &str) -> Option<&str> {
    let (prefix, weight) = owner(name);
    (layer_of(weight).is_some() || is_cell_weight(weight)).then_some(prefix)
}

/// The prefix of the recurrent module that the user means.
fn choose_module(weights: &Weights, wanted: Option<&str>) -> Result<String> {
    // Beside a layer, a cell is a part of a decoder, and is taken only if it is asked for.
    let is_in_layer = |name: &str| layer_of(owner(name).1).is_some();
    let takes_cells = wanted.is_some() || !weights.names().any(is_in_layer);
    let names = weights
        .names()
        .filter(|name| takes_cells || is_in_layer(name));
    let all: BTreeSet<_> = names.filter_map(module_prefix).collect();
    let inside = |prefix: &str| all.get(format!("{prefix}{WRAPPED}").as_str()).copied();
    // A weight-dropout wrapper has only `_raw` weights, and stands for the layer inside it.
    let is_wrapper = |prefix: &str| {
        let mut own = weights
            .names()
            .filter(|name| module_prefix(name) == Some(prefix));
        inside(prefix).is_some() && own.all(|name| name.contains("_raw"))
    };
    let found: Vec<_> = all
        .iter()
        .copied()
        .filter(|prefix| !is_wrapper(prefix))
        .collect();
    let listed = quoted(&found);
    match (wanted, &found[..]) {
        (_, []) => bail!(
            Invalid,
            "there is no recurrent module: no weight is named like weight_ih_l0 or weight_ih"
        ),
        (None, [only]) => Ok(only.to_string()),
        (None, _) => bail!(
            Invalid,
            "there are several recurrent modules; choose one with a prefix (--prefix): {listed}"
        ),
        (Some(wanted), _) => {
            let prefix = Weights::default().module(wanted).full_name("");
            let exact = found.iter().copied().find(|own| *own == prefix);
            match exact.or_else(|| inside(&prefix)) {
                Some(prefix) => Ok(prefix.into()),
                None => bail!(
                    Invalid,
                    "no recurrent module has the prefix '{wanted}'; the prefixes are {listed}"
                ),
            }
        }
    }
}

impl StateDict {
    pub fn new(weights: &Weights, options: &StateDictOptions) -> Result<Self> {
        let prefix = choose_module(weights, options.prefix.as_deref())?;
        let own = weights.module(&prefix);
        let module = Recurrent::load(&own)?
            .batch_first(options.batch_first)
            .nonlinearity(options.nonlinearity);
        // PyTorch's layers have no modules inside them, so one that has computes something else.
        refuse_strays(&own, own.names().filter(|name| !owner(name).0.is_empty()))?;
        let wrapper = prefix.strip_suffix(WRAPPED);
        let is_used = |name: &str| {
            name.starts_with(&prefix) || wrapper.is_some() && module_prefix(name) == wrapper
        };
        let left_out = weights.names().filter(|name| !is_used(name));
        Ok(Self {
            module,
            batch_first: options.batch_first,
            left_out: left_out.map(|name| weights.full_name(name)).collect(),
        })
    }

    /// For whoever makes a file of this, and may take it for their whole model.
    pub fn warning(&self) -> Option<String> {
        (!self.left_out.is_empty()).then(|| {
            format!(
                "only the recurrent module of the state dict is used, which leaves out {}",
                quoted(&self.left_out)
            )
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
        let (g, _origin) = (Builder::for_draft(&draft), draft.at(Some(Origin::Internal)));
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
