//! A graph under construction: what the importer, the passes and the user's builder all write to.
//!
//! Building never returns an error. The first mistake is recorded, every later operation gives a meaningless
//! value, and [`Draft::finish`] reports the mistake.

mod control;
mod keys;

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::panic::Location;
use std::sync::Arc;

pub use control::Trip;

use crate::graph::ValueInfo;
use crate::infer::infer;
use crate::limits::{MAX_RANK, MAX_SIZE, MAX_VALUES};
use crate::tensor::TensorInternals;
use crate::{
    Axis, Block, Constant, DType, Dim, Dims, Error, Graph, Input, Node, Op, Origin, Output,
    Recurrent, RecurrentOperands, Result, Tensor, TensorType, Type, ValueId, Var, error, verify,
};

/// What every operation gives once the draft has failed.
const POISON: ValueId = ValueId(0);
/// The most outputs that an operator without blocks has, other than a scan or a stack of layers.
const MAX_OUTPUTS: usize = 3;

/// Whether input axes with one label may be taken to have one size. Published files break that promise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Labels {
    /// The sizes have been checked, or are the program's own contract.
    Trusted,
    /// Each axis has a size of its own.
    Untrusted,
}

/// A graph under construction.
pub struct Draft {
    labels: Labels,
    inner: RefCell<Inner>,
}

#[derive(Default)]
struct Inner {
    values: Vec<ValueInfo>,
    /// The block that defines each value, as an index into `is_open`.
    owners: Vec<usize>,
    is_open: Vec<bool>,
    /// The open blocks, outermost first.
    blocks: Vec<(usize, Block)>,
    inputs: Vec<Input>,
    outputs: Vec<Output>,
    input_names: HashSet<String>,
    output_names: HashSet<String>,
    labelled: HashMap<String, Dim>,
    scalars: HashMap<(DType, i64), ValueId>,
    /// How many keys for random numbers have been made.
    keys: i64,
    origin: Option<Origin>,
    error: Option<Error>,
}

impl Inner {
    /// Adds a value, and gives each unknown in its type an atom of its own.
    fn add_value(&mut self, mut ty: Type, owner: usize) -> ValueId {
        let id = ValueId(self.values.len() as u32);
        let integer_scalar = ty
            .dtype()
            .filter(|dtype| dtype.is_integer() && ty.ranks() == 1 && ty.tensor().is_some());
        // A list's elements need not share an unknown size.
        let is_list = matches!(ty, Type::List(..));
        let mut sizes = 0;
        ty.for_each_dim(&mut |dim, is_size| {
            if *dim == Dim::Unknown && is_size && !is_list {
                *dim = Dim::size_of(id, sizes);
            } else if *dim == Dim::Unknown
                && let Some(dtype) = integer_scalar
            {
                *dim = Dim::value_of(id, dtype);
            }
            sizes += usize::from(is_size);
        });
        self.values.push(ValueInfo {
            ty,
            definition: None,
        });
        self.owners.push(owner);
        id
    }

    fn innermost(&mut self) -> &mut (usize, Block) {
        self.blocks
            .last_mut()
            .expect("the outermost block is never closed")
    }
}

/// Restores the origin that held before [`Draft::at`] or [`Draft::here`].
#[must_use]
pub struct OriginGuard<'g>(&'g Draft, Option<Origin>);

impl Drop for OriginGuard<'_> {
    fn drop(&mut self) {
        self.0.inner.borrow_mut().origin = self.1.take();
    }
}

impl Draft {
    /// An empty graph.
    pub fn new(labels: Labels) -> Self {
        let mut inner = Inner {
            is_open: vec![true],
            blocks: vec![(0, Block::default())],
            ..Inner::default()
        };
        inner.add_value(Type::Tensor(TensorType::new(DType::F32, [])), 0);
        Self {
            labels,
            inner: RefCell::new(inner),
        }
    }

    /// The draft that a value belongs to.
    pub fn of(value: Var<'_>) -> &Self {
        value.draft
    }

    /// The handle for an id that `Var::value_id` or one of this draft's nodes gave.
    pub fn var(&self, id: ValueId) -> Var<'_> {
        Var { draft: self, id }
    }

    pub(crate) fn poison(&self) -> Var<'_> {
        self.var(POISON)
    }

    /// Attributes new nodes to `origin` while the guard lives. With `None`, each goes to its caller's line.
    pub fn at(&self, origin: Option<Origin>) -> OriginGuard<'_> {
        OriginGuard(
            self,
            std::mem::replace(&mut self.inner.borrow_mut().origin, origin),
        )
    }

    /// Attributes new nodes to the caller's line while the guard lives, unless they have an origin already.
    #[track_caller]
    pub fn here(&self) -> OriginGuard<'_> {
        self.at(Some(self.origin()))
    }

    #[track_caller]
    fn origin(&self) -> Origin {
        self.inner
            .borrow()
            .origin
            .clone()
            .unwrap_or(Origin::Line(Location::caller()))
    }

    /// Records a mistake at the present origin, unless there is an earlier one.
    #[track_caller]
    pub fn fail(&self, error: Error) -> Var<'_> {
        self.record(match self.origin() {
            Origin::Internal => error,
            Origin::Line(line) => error.within(line),
            Origin::Named(name) => error.within(name),
        })
    }

    /// Records a mistake whose message says where it is, unless there is an earlier one.
    pub fn record(&self, error: Error) -> Var<'_> {
        self.inner.borrow_mut().error.get_or_insert(error);
        self.poison()
    }

    /// Whether a mistake has been recorded.
    pub fn has_failed(&self) -> bool {
        self.inner.borrow().error.is_some()
    }

    /// A value's type.
    pub fn ty(&self, value: Var<'_>) -> Type {
        self.inner.borrow().values[value.id.index()].ty.clone()
    }

    /// A value's shape; empty for anything but a tensor of known rank.
    pub fn shape(&self, value: Var<'_>) -> Dims {
        self.inner.borrow().values[value.id.index()]
            .ty
            .tensor()
            .map(|t| t.shape.clone())
            .unwrap_or_default()
    }

    /// What is known of the size of one axis.
    pub fn dim(&self, value: Var<'_>, axis: usize) -> Dim {
        self.shape(value).get(axis).cloned().unwrap_or(Dim::Unknown)
    }

    /// What is known of a scalar's content.
    pub fn content(&self, value: Var<'_>) -> Dim {
        self.inner.borrow().values[value.id.index()]
            .ty
            .tensor()
            .map_or(Dim::Unknown, |t| t.value.clone())
    }

    /// The operator and operands that define a value; none for a block's parameter.
    pub fn definition(&self, value: Var<'_>) -> Option<(Op, Vec<Var<'_>>)> {
        let node = self.node(value)?;
        Some((
            node.op.clone(),
            node.inputs.iter().map(|&id| self.var(id)).collect(),
        ))
    }

    /// The node that defines a value.
    pub fn node(&self, value: Var<'_>) -> Option<Arc<Node>> {
        self.inner.borrow().values[value.id.index()]
            .definition
            .clone()
    }

    /// The constant that a value is.
    pub fn as_constant(&self, value: Var<'_>) -> Option<Constant> {
        if let Op::Constant(constant) = &self.node(value)?.op {
            Some(constant.clone())
        } else {
            None
        }
    }

    /// Whether the block that defines a value is still open, so that a new node may read it.
    pub fn is_visible(&self, id: ValueId) -> bool {
        let inner = self.inner.borrow();
        id != POISON && inner.is_open[inner.owners[id.index()]]
    }

    /// Adds an input to the graph.
    #[track_caller]
    pub fn input(&self, input: Input) -> Var<'_> {
        let name = &input.name;
        if !self.inner.borrow_mut().input_names.insert(name.clone()) {
            return self.fail(error!(Invalid, "there are two inputs named '{name}'"));
        }
        if input.axes.len() > MAX_RANK || input.axes.iter().any(|axis| axis.size() > Some(MAX_SIZE))
        {
            return self.fail(error!(
                Limit,
                "input '{name}' exceeds the limit of {MAX_RANK} axes of {MAX_SIZE}"
            ));
        }
        let inner = &mut *self.inner.borrow_mut();
        let id = ValueId(inner.values.len() as u32);
        let shape = input
            .axes
            .iter()
            .enumerate()
            .map(|(index, axis)| match axis {
                Axis::Fixed(size) => (*size).into(),
                Axis::Named(label) if self.labels == Labels::Trusted => inner
                    .labelled
                    .entry(label.clone())
                    .or_insert(Dim::size_of(id, index))
                    .clone(),
                Axis::Named(_) | Axis::Any => Dim::Unknown,
            });
        let ty = Type::Tensor(TensorType::new(input.dtype, shape));
        inner.add_value(ty, 0);
        inner.blocks[0].1.params.push(id);
        inner.inputs.push(input);
        self.var(id)
    }

    /// Adds all the inputs of another graph.
    pub fn inputs_of(&self, graph: &Graph) -> Vec<Var<'_>> {
        let inputs = graph.inputs.iter();
        inputs.map(|input| self.input(input.clone())).collect()
    }

    /// Adds an output to the graph.
    #[track_caller]
    pub fn output(&self, output: Output, value: Var<'_>) {
        if !self
            .inner
            .borrow_mut()
            .output_names
            .insert(output.name.clone())
        {
            self.fail(error!(
                Invalid,
                "there are two outputs named '{}'", output.name
            ));
        } else if self.can_read(&[value]) {
            let mut inner = self.inner.borrow_mut();
            inner.outputs.push(output);
            inner.blocks[0].1.results.push(value.id);
        }
    }

    /// An anonymous constant. Equal scalars are one value.
    pub fn constant(&self, tensor: Tensor) -> Var<'_> {
        let bits = || {
            tensor
                .single_integer()
                .unwrap_or_else(|| tensor.to_vec::<f64>()[0].to_bits() as i64)
        };
        let key = tensor.shape().is_empty().then(|| (tensor.dtype(), bits()));
        if let Some(id) = key.and_then(|key| self.inner.borrow().scalars.get(&key).copied()) {
            return self.var(id);
        }
        let value = self.parameter(Constant { name: None, tensor });
        self.inner
            .borrow_mut()
            .scalars
            .extend(key.map(|key| (key, value.id)));
        value
    }

    /// A constant that may have a name.
    pub fn parameter(&self, constant: Constant) -> Var<'_> {
        let inner = &mut *self.inner.borrow_mut();
        let id = inner.add_value(Type::Tensor(TensorType::of(&constant.tensor)), 0);
        let (op, origin) = (Op::Constant(constant), Origin::Internal);
        let node = Node {
            op,
            inputs: vec![],
            outputs: vec![id],
            blocks: vec![],
            origin,
            captures: vec![],
        };
        inner.values[id.index()].definition = Some(Arc::new(node));
        self.var(id)
    }

    /// An int64 scalar.
    pub fn int(&self, value: i64) -> Var<'_> {
        self.constant(Tensor::scalar(value))
    }

    /// A boolean scalar.
    pub fn flag(&self, value: bool) -> Var<'_> {
        self.constant(Tensor::scalar(value))
    }

    #[track_caller]
    fn can_read(&self, values: &[Var<'_>]) -> bool {
        if !values
            .iter()
            .all(|value| std::ptr::eq(value.draft, self) && self.is_visible(value.id))
        {
            self.fail(error!(
                Invalid,
                "a value is used outside the branch, loop or model that made it"
            ));
        }
        !self.has_failed()
    }

    /// Adds a node, and gives its first output.
    #[track_caller]
    pub fn apply(&self, op: Op, inputs: &[Var<'_>]) -> Var<'_> {
        self.apply_many(op, inputs)[0]
    }

    /// Adds a node of any operator but `Constant`, `If` and `Loop`.
    #[track_caller]
    pub fn apply_many(&self, op: Op, inputs: &[Var<'_>]) -> Vec<Var<'_>> {
        if self.can_read(inputs) {
            let inner = self.inner.borrow();
            let types = infer(
                &op,
                &inputs
                    .iter()
                    .map(|v| &inner.values[v.id.index()].ty)
                    .collect::<Vec<_>>(),
            );
            drop(inner);
            match types {
                Ok(types) => return self.add_node(op, inputs, vec![], types),
                Err(error) => _ = self.record(error.within(self.origin().describe(&op))),
            }
        }
        let count = match &op {
            Op::Scan(scan) => scan.step.outputs.len(),
            _ => MAX_OUTPUTS,
        };
        vec![self.poison(); count]
    }

    /// Adds a recurrent layer.
    #[track_caller]
    pub fn recurrent(
        &self,
        layer: &Recurrent,
        operands: RecurrentOperands<Var<'_>>,
    ) -> Vec<Var<'_>> {
        let mut layer = layer.clone();
        let inputs = layer.list(operands);
        self.apply_many(Op::Recurrent(Box::new(layer)), &inputs)
    }

    /// Gives `x`, or fails with `message` when the model runs unless all of `condition` is true.
    #[track_caller]
    pub fn check(&self, x: Var<'_>, condition: Var<'_>, message: &str) -> Var<'_> {
        self.apply(Op::Check(message.into()), &[x, condition])
    }

    #[track_caller]
    fn add_node(
        &self,
        op: Op,
        inputs: &[Var<'_>],
        blocks: Vec<Block>,
        types: Vec<Type>,
    ) -> Vec<Var<'_>> {
        if self.inner.borrow().values.len() > MAX_VALUES {
            self.record(error!(
                Limit,
                "the graph has more values than the limit of {MAX_VALUES}"
            ));
        }
        let origin = self.origin();
        let inner = &mut *self.inner.borrow_mut();
        let owner = inner.innermost().0;
        let outputs = types
            .into_iter()
            .map(|ty| inner.add_value(ty, owner))
            .collect();
        let mut captures: Vec<_> = blocks.iter().flat_map(Block::captures).collect();
        captures.sort();
        captures.dedup();
        let inputs = inputs.iter().map(|value| value.id).collect();
        let node = Arc::new(Node {
            op,
            inputs,
            outputs,
            blocks,
            origin,
            captures,
        });
        node.outputs
            .iter()
            .for_each(|id| inner.values[id.index()].definition = Some(node.clone()));
        inner.innermost().1.nodes.push(node.clone());
        node.outputs.iter().map(|&id| self.var(id)).collect()
    }

    /// The graph, or the first mistake. The draft cannot be used afterwards.
    pub fn finish(&self) -> Result<Graph> {
        let Inner {
            values,
            mut blocks,
            inputs,
            outputs,
            error,
            ..
        } = self.inner.take();
        if let Some(error) = error {
            return Err(error);
        }
        let graph = Graph {
            inputs,
            outputs,
            body: blocks.swap_remove(0).1,
            labels: self.labels,
            values,
        };
        if cfg!(debug_assertions) {
            verify(&graph)?;
        }
        Ok(graph)
    }
}
