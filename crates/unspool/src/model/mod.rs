//! A model: where it comes from, and what it says about itself.

mod batching;
mod compose;
mod port;
pub(crate) mod prepared;
mod raggedness;
mod ranks;
pub(crate) mod state_dict;

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use unspool_ir::internal::BuilderInternals;
use unspool_ir::{Builder, DType, Dim, Draft, Graph, Labels, Result, Tensor, ensure, to_dot};
use unspool_onnx_decode::Metadata;

use crate::{Weights, files, pipelines, seeds};
pub use batching::Batching;
pub use port::Port;
use prepared::{Prepared, Variant};
use ranks::Waiting;
pub use state_dict::StateDictOptions;
use state_dict::{OPTIONAL_INPUTS, StateDict};

/// A program with its weights. Clones are cheap.
///
/// Its sessions and streams on one device share one upload of the weights, which lasts as long as the
/// model.
///
/// Printing a model shows its graph.
#[derive(Clone)]
pub struct Model(pub(crate) Arc<Inner>);

pub(crate) struct Inner {
    /// As it was built or imported. A state dict's has all of its optional inputs.
    pub source: Graph,
    pub state_dict: Option<StateDict>,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    /// Of the axis that counts examples, if it has one.
    pub batch_label: Option<String>,
    /// What [`Model::batch`] made it from.
    pub one_example: Option<Graph>,
    pub operators: Option<BTreeMap<String, usize>>,
    /// Of the file that it came from, for its exports.
    pub metadata: Metadata,
    pub prepared: Prepared,
    /// Empty unless it draws random numbers. See [`seeds::example_counts`].
    pub example_counts: Vec<Dim>,
    /// If an input has no rank. `source` then has nothing but the inputs and outputs.
    waiting: Option<Waiting>,
}

impl Inner {
    pub fn new(source: Graph) -> Result<Self> {
        // A file whose labels contradict it can still run on sizes that disagree with them.
        let graph =
            pipelines::trusting(&source).or_else(|_| unspool_passes::remove_dead(&source))?;
        // Lowering now reports its errors early, and flattens the outputs that are tuples.
        let typed = pipelines::lower(graph)?;
        let input = |input: &unspool_ir::Input| Port {
            optional: input.default.is_some(),
            ..Port::new(&input.name, input.dtype, Some(input.axes.clone()))
        };
        let output = |(output, &value): (&unspool_ir::Output, _)| {
            Port::new(
                &output.name,
                typed.ty(value).dtype().unwrap_or(DType::F32),
                typed.axes(value),
            )
        };
        let mut inputs: Vec<_> = source.inputs.iter().map(input).collect();
        let mut outputs: Vec<_> = typed
            .outputs
            .iter()
            .zip(&typed.body.results)
            .map(output)
            .collect();
        let batch_label = raggedness::mark(&mut inputs, &mut outputs, None);
        Ok(Self {
            example_counts: seeds::example_counts(&source),
            waiting: None,
            source,
            state_dict: None,
            inputs,
            outputs,
            batch_label,
            one_example: None,
            operators: None,
            metadata: Metadata::default(),
            prepared: Prepared::default(),
        })
    }
}

impl From<Inner> for Model {
    fn from(inner: Inner) -> Self {
        Self(Arc::new(inner))
    }
}

impl Model {
    /// Reads an ONNX file, or a `.safetensors` state dict with one recurrent module in it.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::load_with(path, &StateDictOptions::new())
    }

    /// Like [`load`](Self::load), with options, which only a state dict takes.
    pub fn load_with(path: impl AsRef<Path>, options: &StateDictOptions) -> Result<Self> {
        let path = path.as_ref();
        files::parse(path, |bytes| {
            Self::from_file(bytes, files::is_safetensors(path), Some(path), options)
        })
    }

    /// External data is looked for beside `path`.
    pub(crate) fn from_file(
        bytes: Vec<u8>,
        is_safetensors: bool,
        path: Option<&Path>,
        options: &StateDictOptions,
    ) -> Result<Self> {
        if is_safetensors {
            return Self::from_state_dict(&Weights::from_safetensors(&bytes)?, options);
        }
        ensure!(
            *options == StateDictOptions::new(),
            Invalid,
            "a prefix, batch-first and a nonlinearity are for state dicts"
        );
        Self::decode(bytes, path)
    }

    /// Reads the bytes of an ONNX file that has no external data.
    pub fn from_onnx(bytes: impl Into<Vec<u8>>) -> Result<Self> {
        Self::decode(bytes.into(), None)
    }

    fn decode(bytes: Vec<u8>, path: Option<&Path>) -> Result<Self> {
        let decoded = unspool_onnx_decode::decode(bytes, path)?;
        let mut inner = match decoded.unranked {
            None => Inner::new(decoded.graph)?,
            Some(file) => {
                let ranks = vec![None; file.inputs().len()];
                Inner::waiting(Arc::new(file), ranks)?
            }
        };
        inner.operators = Some(decoded.operators);
        inner.metadata = decoded.metadata;
        Ok(inner.into())
    }

    /// A PyTorch `RNN`, `GRU` or `LSTM` as a model, or one of their cells as a module of one layer.
    ///
    /// It takes `input`, and optionally `lengths`, `h0` and `c0`. It gives `output` (as long as `input`, and zero past
    /// each sequence's end), `h_n` and `c_n`, all laid out as in PyTorch.
    pub fn from_state_dict(weights: &Weights, options: &StateDictOptions) -> Result<Self> {
        let state_dict = StateDict::new(weights, options)?;
        let mut inner = Inner::new(state_dict.graph(|_| true)?)?;
        for port in &mut inner.inputs {
            port.optional = OPTIONAL_INPUTS.contains(&port.name.as_str());
        }
        inner.state_dict = Some(state_dict);
        Ok(inner.into())
    }

    /// Builds a model in Rust. The first mistake in `build` comes back as an error that names its line.
    ///
    /// Input axes with one label must have one size when the model runs.
    pub fn build(build: impl for<'g> FnOnce(Builder<'g>)) -> Result<Self> {
        let draft = Draft::new(Labels::Trusted);
        build(Builder::for_draft(&draft));
        let graph = draft.finish()?;
        ensure!(
            !graph.outputs.is_empty(),
            Invalid,
            "the model has no output"
        );
        // The builder assumes nothing about a loop's sizes, so this finds the mistakes that it could not.
        Ok(Inner::new(pipelines::trusting(&graph)?)?.into())
    }

    /// What the model takes.
    pub fn inputs(&self) -> &[Port] {
        &self.0.inputs
    }

    /// What the model gives.
    pub fn outputs(&self) -> &[Port] {
        &self.0.outputs
    }

    /// The named weights, sorted by name.
    pub fn parameters(&self) -> Vec<(&str, &Tensor)> {
        let graph = &self.0.source;
        let named = graph
            .constants()
            .filter_map(|(_, constant)| Some((constant.name.as_deref()?, &constant.tensor)));
        let defaults = graph
            .inputs
            .iter()
            .filter_map(|input| Some((input.name.as_str(), input.default.as_ref()?)));
        named
            .chain(defaults)
            .collect::<BTreeMap<_, _>>()
            .into_iter()
            .collect()
    }

    /// How often each operator occurs: ONNX's for an imported model, and else Unspool's own.
    pub fn operators(&self) -> BTreeMap<String, usize> {
        if let Some(imported) = &self.0.operators {
            return imported.clone();
        }
        let mut counts = BTreeMap::new();
        for node in self.0.source.body.all_nodes() {
            *counts.entry(node.op.name()).or_default() += 1;
        }
        counts
    }

    /// Draws the graph into a file, in Graphviz's DOT language.
    pub fn draw(&self, path: impl AsRef<Path>) -> Result<()> {
        self.require_ranks()?;
        let graph = unspool_passes::remove_dead(&self.0.source)?;
        files::replace(path.as_ref(), to_dot(&graph).as_bytes())
    }
}

impl Model {
    /// Whether it draws random numbers.
    pub(crate) fn draws(&self) -> bool {
        !self.0.example_counts.is_empty()
    }

    /// The graph that a call runs. If it draws random numbers, its last input is the seed.
    pub(crate) fn for_variant(&self, variant: &Variant) -> Result<Graph> {
        let graph = self.with_inputs(&variant.given, variant.labels)?;
        if self.draws() {
            seeds::with_seed_input(&graph)
        } else {
            Ok(graph)
        }
    }

    /// The graph that takes only the inputs that are `given`.
    pub(crate) fn with_inputs(&self, given: &[bool], labels: Labels) -> Result<Graph> {
        if let Some(state_dict) = &self.0.state_dict {
            let position = |name: &str| self.inputs().iter().position(|port| port.name == name);
            return state_dict.graph(|name| position(name).is_some_and(|at| given[at]));
        }
        pipelines::with_defaults(&self.0.source, given, labels)
    }

    /// The position of the output that gives each example's shape of `output`.
    pub(crate) fn shapes_of(&self, output: &Port) -> Option<usize> {
        self.outputs()
            .iter()
            .position(|port| port.shape_of.as_ref() == Some(&output.name))
    }
}

impl fmt::Display for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        unspool_passes::lower_local_tuples(&self.0.source)
            .as_ref()
            .unwrap_or(&self.0.source)
            .fmt(f)
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model")
            .field("inputs", &self.0.inputs)
            .field("outputs", &self.0.outputs)
            .finish_non_exhaustive()
    }
}
