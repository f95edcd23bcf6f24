//! Walks ONNX graphs, resolving names through nested scopes.

use std::cell::{OnceCell, RefCell};
use std::collections::{HashMap, HashSet};
use std::path::Path;

use unspool_ir::{
    Axis, Constant, DType, Draft, Graph, Input, Labels, Op, Origin, Output, Result, Tensor, Type,
    Unary, ValueId, Var, bail, ensure, error, verify,
};
use unspool_onnx_proto::{GraphProto, NodeProto, TensorProto, ValueInfo};

use crate::call::Call;
use crate::elements::Elements;
use crate::nodes::{describe, operator_name};
use crate::{float_reads, layer_inputs, ops, tensors};

/// Operators that hand a tensor on without needing its rank.
const RANK_BLIND: [&str; 2] = ["Identity", "Loop"];

/// What is imported. Its nodes are in order, and call no function.
pub(crate) struct Source<'g> {
    pub graph: &'g GraphProto,
    pub opset: i64,
    pub ir_version: i64,
    /// The model's file, beside which its external data is.
    pub path: Option<&'g Path>,
    /// Of the inputs that declare none.
    pub ranks: HashMap<&'g str, usize>,
}

impl<'g> Source<'g> {
    /// The graph's outputs, each name once.
    pub fn outputs(&self) -> impl Iterator<Item = &'g ValueInfo> {
        let mut seen = HashSet::new();
        self.graph
            .output
            .iter()
            .filter(move |info| seen.insert(&info.name))
    }
}

pub(crate) fn import(source: &Source) -> Result<Graph> {
    let draft = Draft::new(Labels::Untrusted);
    Importer::new(&draft, source).model()?;
    let graph = draft.finish()?;
    verify(&graph)?;
    Ok(graph)
}

/// bfloat16 is held as float32, so a value that is declared to be one is rounded.
fn as_declared<'g>(value: Var<'g>, info: &ValueInfo) -> Var<'g> {
    let draft = Draft::of(value);
    let code = tensors::declared_type(info).map(|ty| ty.elem_type.into());
    let is_single = matches!(draft.ty(value), Type::Tensor(ty) if ty.dtype == DType::F32);
    if code.is_some_and(tensors::is_bfloat) && is_single {
        draft.apply(Op::Unary(Unary::RoundToBfloat), &[value])
    } else {
        value
    }
}

fn fixed_axes(tensor: &Tensor) -> Vec<Axis> {
    tensor.shape().iter().copied().map(Axis::Fixed).collect()
}

fn is_of_type(tensor: &Tensor, dtype: DType, axes: &[Axis]) -> bool {
    let shape = tensor.shape();
    let fits = |(axis, &size): (&Axis, &usize)| axis.size().is_none_or(|own| own == size);
    tensor.dtype() == dtype && shape.len() == axes.len() && axes.iter().zip(shape).all(fits)
}

pub(crate) struct Importer<'g> {
    pub draft: &'g Draft,
    pub source: &'g Source<'g>,
    pub elements: Elements<'g>,
    /// Quantised tensors as the floats that they were cast from, which spares a product the way back.
    pub whole_floats: RefCell<HashMap<ValueId, Var<'g>>>,
    layer_inputs: HashSet<&'g str>,
    float_reads: OnceCell<HashSet<&'g str>>,
    /// Innermost last.
    scopes: RefCell<Vec<HashMap<&'g str, Var<'g>>>>,
    /// A loop's body may be imported several times, but each of its tensors is read once.
    tensors: RefCell<HashMap<*const TensorProto, Var<'g>>>,
}

impl<'g> Importer<'g> {
    pub fn new(draft: &'g Draft, source: &'g Source<'g>) -> Self {
        Self {
            draft,
            source,
            elements: Elements::new(draft),
            whole_floats: RefCell::default(),
            layer_inputs: layer_inputs::find(source.graph),
            float_reads: OnceCell::new(),
            scopes: RefCell::default(),
            tensors: RefCell::default(),
        }
    }

    /// Adds the model's inputs, and gives them by name.
    pub fn inputs(&self) -> Result<Vec<(&'g str, Var<'g>)>> {
        let graph = self.source.graph;
        let defaults: HashMap<_, _> = graph
            .initializer
            .iter()
            .map(|tensor| (tensor.name.as_str(), tensor))
            .collect();
        let mut arguments = Vec::new();
        for info in &graph.input {
            let default = defaults.get(info.name.as_str()).copied();
            // Before IR version 4 every initializer had to be listed as an input.
            if default.is_none() || self.source.ir_version >= 4 {
                let input = self
                    .input(info, default)
                    .map_err(|error| error.within(format_args!("input '{}'", info.name)))?;
                let _origin = self.draft.at(Some(Origin::Internal));
                arguments.push((
                    info.name.as_str(),
                    as_declared(self.draft.input(input), info),
                ));
            }
        }
        Ok(arguments)
    }

    fn model(&self) -> Result<()> {
        let graph = self.source.graph;
        let results = self.block(graph, self.inputs()?);
        let results: HashMap<_, _> = graph
            .output
            .iter()
            .map(|info| &info.name)
            .zip(results)
            .collect();
        let _origin = self.draft.at(Some(Origin::Internal));
        for info in self.source.outputs() {
            let Some(&value) = results.get(&info.name) else {
                break;
            };
            ensure!(
                !matches!(self.draft.ty(value), Type::Tuple(_)),
                Unsupported,
                "output '{}' is an optional; take its value with OptionalGetElement",
                info.name
            );
            let output = Output {
                name: info.name.clone(),
                declared: tensors::declared_axes(info),
            };
            self.draft.output(output, as_declared(value, info));
        }
        Ok(())
    }

    /// Whether nothing reads the first result of `node` but casts to float32.
    pub fn is_read_as_float(&self, node: &NodeProto) -> bool {
        let names = self
            .float_reads
            .get_or_init(|| float_reads::find(self.source.graph));
        node.output
            .first()
            .is_some_and(|name| names.contains(name.as_str()))
    }

    /// Whether a product, a convolution or a recurrent layer reads what follows from `node`.
    pub fn reaches_layer(&self, node: &NodeProto) -> bool {
        node.output
            .iter()
            .any(|name| self.layer_inputs.contains(name.as_str()))
    }

    fn input(&self, info: &ValueInfo, default: Option<&TensorProto>) -> Result<Input> {
        let default = default
            .map(|proto| tensors::read(proto, self.source.path))
            .transpose()?;
        let Some(declared) = tensors::declared_type(info) else {
            bail!(Unsupported, "only tensors can be inputs")
        };
        let dtype = tensors::dtype(declared.elem_type.into())?;
        let given_axes = || Some(vec![Axis::Any; *self.source.ranks.get(info.name.as_str())?]);
        let axes = tensors::declared_axes(info)
            .or_else(|| default.as_ref().map(fixed_axes))
            .or_else(given_axes)
            .ok_or_else(|| error!(Invalid, "its rank is not known"))?;
        if let Some(default) = &default {
            ensure!(
                is_of_type(default, dtype, &axes),
                Damaged,
                "its initializer, {}{:?}, is not of its declared type",
                default.dtype(),
                default.shape()
            );
        }
        Ok(Input {
            name: info.name.clone(),
            dtype,
            axes,
            default,
        })
    }

    /// A tensor of the file as a constant, which is a parameter if it is `named`.
    pub fn tensor(&self, proto: &'g TensorProto, named: bool) -> Result<Var<'g>> {
        if let Some(&known) = self.tensors.borrow().get(&std::ptr::from_ref(proto)) {
            return Ok(known);
        }
        let tensor = tensors::read(proto, self.source.path)
            .map_err(|error| error.within(format_args!("tensor '{}'", proto.name)))?;
        let value = self.draft.parameter(Constant {
            name: named.then(|| proto.name.as_str().into()),
            tensor,
        });
        self.tensors.borrow_mut().insert(proto, value);
        Ok(value)
    }

    /// Imports a graph into the draft's open block, and gives its results. After a mistake there may be none.
    pub fn block(&self, graph: &'g GraphProto, arguments: Vec<(&'g str, Var<'g>)>) -> Vec<Var<'g>> {
        let mut scope: HashMap<_, _> = arguments.into_iter().collect();
        for proto in &graph.initializer {
            scope.entry(&proto.name).or_insert_with(|| {
                self.tensor(proto, true)
                    .unwrap_or_else(|error| self.draft.record(error))
            });
        }
        if !graph.sparse_initializer.is_empty() {
            self.draft
                .record(error!(Unsupported, "sparse initializers are not supported"));
        }
        self.in_scope(scope, &graph.node, &graph.output)
    }

    fn in_scope(
        &self,
        scope: HashMap<&'g str, Var<'g>>,
        nodes: &'g [NodeProto],
        outputs: &'g [ValueInfo],
    ) -> Vec<Var<'g>> {
        self.scopes.borrow_mut().push(scope);
        let results = self.nodes(nodes, outputs);
        self.scopes.borrow_mut().pop();
        results
    }

    fn nodes(&self, nodes: &'g [NodeProto], outputs: &'g [ValueInfo]) -> Vec<Var<'g>> {
        for (index, node) in nodes.iter().enumerate() {
            if self.draft.has_failed() {
                return vec![];
            }
            let _origin = self.draft.at(Some(Origin::Named(describe(node).into())));
            let inputs: Vec<_> = node
                .input
                .iter()
                .map(|name| (!name.is_empty()).then(|| self.value(name)))
                .collect();
            if let Some((name, ranks)) = self.input_that_needs_rank(node, &inputs) {
                return self.for_each_rank(name, ranks, &nodes[index..], outputs);
            }
            if let Err(error) = self.node(node, inputs) {
                self.draft.fail(error);
            }
        }
        outputs.iter().map(|info| self.value(&info.name)).collect()
    }

    /// The first input whose rank `node` needs and only the run knows, with the ranks that it may have.
    fn input_that_needs_rank(
        &self,
        node: &'g NodeProto,
        inputs: &[Option<Var<'g>>],
    ) -> Option<(&'g str, u16)> {
        if RANK_BLIND.contains(&node.op_type.as_str()) {
            return None;
        }
        let mut named = node.input.iter().zip(inputs);
        named.find_map(|(name, &value)| match self.draft.ty(value?) {
            Type::Unranked(_, ranks) => Some((name.as_str(), ranks)),
            _ => None,
        })
    }

    /// Imports the rest of a graph once for each rank that a value may have. `ranks` has a bit for each.
    fn for_each_rank(
        &self,
        name: &'g str,
        ranks: u16,
        rest: &'g [NodeProto],
        outputs: &'g [ValueInfo],
    ) -> Vec<Var<'g>> {
        let value = self.value(name);
        let lowest = ranks.trailing_zeros() as usize;
        let higher = ranks & (ranks - 1);
        let assuming_lowest = || {
            let ranked = self.draft.apply(Op::AssumeRank(lowest), &[value]);
            self.in_scope([(name, ranked)].into(), rest, outputs)
        };
        if higher == 0 {
            return assuming_lowest();
        }
        let is_lowest = self.draft.apply(Op::Rank, &[value]).equal(lowest);
        self.draft.lenient_branch(is_lowest, |is_lowest| {
            if is_lowest {
                assuming_lowest()
            } else {
                self.for_each_rank(name, higher, rest, outputs)
            }
        })
    }

    fn value(&self, name: &str) -> Var<'g> {
        let found = self
            .scopes
            .borrow()
            .iter()
            .rev()
            .find_map(|scope| scope.get(name).copied());
        found.unwrap_or_else(|| {
            self.draft.fail(error!(
                Damaged,
                "nothing defines the value '{}'",
                name.escape_debug()
            ))
        })
    }

    fn node(&self, node: &'g NodeProto, inputs: Vec<Option<Var<'g>>>) -> Result<()> {
        let Some((_, _, import)) =
            ops::find(&operator_name(node)).filter(|_| !self.draft.has_failed())
        else {
            return Ok(());
        };
        let outputs = import(&Call::new(self, node, inputs))?;
        let wanted = node
            .output
            .iter()
            .rposition(|name| !name.is_empty())
            .map_or(0, |last| last + 1);
        ensure!(
            wanted <= outputs.len(),
            Invalid,
            "expected at most {} outputs, found {wanted}",
            outputs.len()
        );
        for (name, value) in node.output.iter().zip(outputs) {
            let is_integer_scalar = self.draft.ty(value).ranks() == 1 && !value.dtype().is_float();
            let value = if is_integer_scalar {
                self.elements.get(value, 0)
            } else {
                value
            };
            if let Some(scope) = self.scopes.borrow_mut().last_mut() {
                scope.insert(name, value);
            }
        }
        Ok(())
    }
}
