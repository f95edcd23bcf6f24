//! Walks ONNX graphs, resolving names through nested scopes.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::path::Path;

use unspool_ir::{
    Axis, Constant, Draft, Input, Op, Origin, Output, Result, Type, Var, bail, ensure, error,
};
use unspool_onnx_proto::{GraphProto, NodeProto, TensorProto, ValueInfo};

use crate::call::Call;
use crate::elements::Elements;
use crate::{layer_inputs, ops, tensors};

/// Operators that hand a tensor on without needing its rank.
const RANK_BLIND: [&str; 2] = ["Identity", "Loop"];

pub(crate) struct Importer<'g> {
    pub draft: &'g Draft,
    pub opset: i64,
    pub elements: Elements<'g>,
    /// The model's file, beside which its external data is.
    path: Option<&'g Path>,
    layer_inputs: HashSet<&'g str>,
    /// Innermost last.
    scopes: RefCell<Vec<HashMap<&'g str, Var<'g>>>>,
    /// A loop's body may be imported several times, but each of its tensors is read once.
    tensors: RefCell<HashMap<*const TensorProto, Var<'g>>>,
}

impl<'g> Importer<'g> {
    pub fn new(draft: &'g Draft, opset: i64, path: Option<&'g Path>) -> Self {
        Self {
            draft,
            opset,
            elements: Elements::new(draft),
            path,
            layer_inputs: HashSet::new(),
            scopes: RefCell::default(),
            tensors: RefCell::default(),
        }
    }

    pub fn model(mut self, graph: &'g GraphProto, ir_version: i64) -> Result<()> {
        layer_inputs::find(graph, &mut self.layer_inputs);
        let defaults: HashMap<_, _> = graph
            .initializer
            .iter()
            .map(|tensor| (tensor.name.as_str(), tensor))
            .collect();
        let mut arguments = Vec::new();
        for info in &graph.input {
            let default = defaults.get(info.name.as_str()).copied();
            // Before IR version 4 every initializer had to be listed as an input.
            if default.is_none() || ir_version >= 4 {
                let input = self
                    .input(info, default)
                    .map_err(|error| error.within(format_args!("input '{}'", info.name)))?;
                arguments.push((info.name.as_str(), self.draft.input(input)));
            }
        }
        let results = self.block(graph, arguments);
        for (index, (info, value)) in graph.output.iter().zip(results).enumerate() {
            if !graph.output[..index]
                .iter()
                .any(|earlier| earlier.name == info.name)
            {
                self.draft.output(
                    Output {
                        name: info.name.clone(),
                        declared: tensors::declared_axes(info),
                    },
                    value,
                );
            }
        }
        Ok(())
    }

    /// Whether a product, a convolution or a recurrent layer reads what follows from `node`.
    pub fn reaches_layer(&self, node: &NodeProto) -> bool {
        node.output
            .iter()
            .any(|name| self.layer_inputs.contains(name.as_str()))
    }

    fn input(&self, info: &ValueInfo, default: Option<&TensorProto>) -> Result<Input> {
        let default = default
            .map(|proto| tensors::read(proto, self.path))
            .transpose()?;
        let Some(declared) = tensors::declared_type(info) else {
            bail!(Unsupported, "only tensors can be inputs")
        };
        let dtype = tensors::dtype(declared.elem_type.into())?;
        let own_axes = || {
            Some(
                default
                    .as_ref()?
                    .shape()
                    .iter()
                    .map(|&size| Axis::Fixed(size))
                    .collect(),
            )
        };
        let Some(axes) = tensors::declared_axes(info).or_else(own_axes) else {
            bail!(
                Unsupported,
                "it has no declared rank; give it a shape, whose sizes may all be labels"
            )
        };
        if let Some(default) = &default {
            let sizes_fit = axes
                .iter()
                .zip(default.shape())
                .all(|(axis, &size)| axis.size().is_none_or(|own| own == size));
            let fits = default.dtype() == dtype && default.shape().len() == axes.len() && sizes_fit;
            ensure!(
                fits,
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
        let tensor = tensors::read(proto, self.path)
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
            let name = [&node.name]
                .into_iter()
                .chain(&node.output)
                .find(|name| !name.is_empty());
            let description = format!(
                "{} node '{}'",
                node.op_type,
                name.map_or("", |name| name).escape_debug()
            );
            let _origin = self.draft.at(Some(Origin::Named(description.into())));
            let inputs: Vec<_> = node
                .input
                .iter()
                .map(|name| (!name.is_empty()).then(|| self.value(name)))
                .collect();
            let unranked = node.input.iter().zip(&inputs).find_map(|(name, value)| {
                match self.draft.ty((*value)?) {
                    Type::Unranked(_, ranks) => Some((name.as_str(), ranks)),
                    _ => None,
                }
            });
            match unranked.filter(|_| !RANK_BLIND.contains(&node.op_type.as_str())) {
                Some((name, ranks)) => {
                    return self.for_each_rank(name, ranks, &nodes[index..], outputs);
                }
                None => self
                    .node(node, inputs)
                    .unwrap_or_else(|error| _ = self.draft.fail(error)),
            }
        }
        outputs.iter().map(|info| self.value(&info.name)).collect()
    }

    /// Imports the rest of a graph once for each rank that a value may have.
    fn for_each_rank(
        &self,
        name: &'g str,
        ranks: u16,
        rest: &'g [NodeProto],
        outputs: &'g [ValueInfo],
    ) -> Vec<Var<'g>> {
        let (value, rank) = (self.value(name), ranks.trailing_zeros() as usize);
        let assuming = || {
            self.in_scope(
                [(name, self.draft.apply(Op::AssumeRank(rank), &[value]))].into(),
                rest,
                outputs,
            )
        };
        match ranks & (ranks - 1) {
            0 => assuming(),
            others => {
                self.draft
                    .lenient_branch(self.draft.apply(Op::Rank, &[value]).equal(rank), |is| {
                        if is {
                            assuming()
                        } else {
                            self.for_each_rank(name, others, rest, outputs)
                        }
                    })
            }
        }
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
        let Some((_, _, import)) = ops::find(&node.op_type).filter(|_| !self.draft.has_failed())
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
            self.scopes
                .borrow_mut()
                .last_mut()
                .map(|scope| scope.insert(name, value));
        }
        Ok(())
    }
}
