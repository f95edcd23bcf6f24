//! What a back end is told about a kernel: once, in a [`KernelSpec`], and each time that it runs, in
//! a [`Launch`].

use std::sync::Arc;

use smallvec::SmallVec;
use unspool_ir::{DType, Narrow, Node, Op, Shape, Tensor, TensorType};

use crate::expression::Expression;
use crate::value::{Scalar, Value, View};

/// The element type and shape of each result of an operator.
pub type Shapes = SmallVec<[(DType, Shape); 1]>;

/// One primitive, with what is known about it before any call.
pub struct Operator {
    /// Its operator, and its name for messages.
    pub node: Arc<Node>,
    /// The type of each operand.
    pub operands: Vec<TensorType>,
    /// The type of its first result.
    pub result: TensorType,
    /// For each operand, its content if that is constant.
    pub constants: Vec<Option<Tensor>>,
}

impl Operator {
    /// What it does.
    pub fn op(&self) -> &Op {
        &self.node.op
    }

    /// Whether all its weights are constant, and its matrices are [`Narrow`], with one scale and
    /// one zero point for all the weights of a sum.
    pub fn has_byte_weights(&self) -> bool {
        let constants: Vec<_> = self.constants.iter().map(Option::as_ref).collect();
        let is_bytes = match self.op() {
            // A column's weights lie along the last axis but one, unless they are transposed.
            Op::MatMul { transpose_b, .. } => {
                is_uniform(constants[1], 1, usize::from(!transpose_b))
            }
            Op::Conv { .. } => {
                let filter_axes = self.operands[1].rank() - 1;
                constants[1..].iter().all(Option::is_some)
                    && is_uniform(constants[1], filter_axes, 0)
            }
            Op::Recurrent(layer) => {
                let given = layer.operands(&constants);
                let matrices = [given.input_weights, given.hidden_weights];
                let mut matrices = matrices.into_iter().chain(given.projection);
                given.weights().all(|weight| weight.is_some())
                    && matrices.all(|it| is_uniform(it, 1, 0))
            }
            _ => false,
        };
        is_bytes && self.result.dtype == DType::F32
    }
}

/// Whether weights are [`Narrow`], with one scale and one zero point along the `summed` axes that lie
/// before the `inner` last ones.
fn is_uniform(weights: Option<&Tensor>, summed: usize, inner: usize) -> bool {
    let Some((weights, narrow)) = weights.zip(weights.and_then(Narrow::of)) else {
        return false;
    };
    let (outer, inner) = weights.shape().split_at(weights.shape().len() - inner);
    let summed = &outer[outer.len() - summed..];
    narrow.is_uniform_along(inner.iter().product(), summed.iter().product())
}

/// An expression, and where its lines came from.
pub struct Fused {
    /// What is computed for each element.
    pub expression: Expression,
    /// The node of each line, for the message of one that fails.
    pub origins: Arc<[Arc<Node>]>,
}

/// The work of one step of a schedule.
pub enum KernelSpec {
    /// Elementwise operators.
    Map(Fused),
    /// A `MatMul` or a convolution, and the elementwise operators that end it.
    Product(Operator, Fused),
    /// Any other primitive that computes or gathers.
    Operator(Operator),
}

impl KernelSpec {
    /// The primitive, unless this is only elementwise.
    pub fn operator(&self) -> Option<&Operator> {
        match self {
            Self::Map(_) => None,
            Self::Product(operator, _) | Self::Operator(operator) => Some(operator),
        }
    }

    /// The elementwise part, if there is one.
    pub fn fused(&self) -> Option<&Fused> {
        match self {
            Self::Map(fused) | Self::Product(_, fused) => Some(fused),
            Self::Operator(_) => None,
        }
    }
}

/// The operands of one run of a kernel. The type rule has accepted them.
///
/// | Spec | `operands`, `shapes` | `loads`, `scalars` | `results` when it is issued |
/// |---|---|---|---|
/// | `Map` | none | the expression's | one for each store, dense, of the loads' shape |
/// | `Product` | the operator's | the expression's | one for each store, dense in `order` |
/// | `Operator` | the operator's | none | none: the kernel adds them |
///
/// Two operators lack their first operand. A `Check` has only its condition, and gives no result. A
/// `Scatter` has it as its one result instead: dense, not shared, and to be updated in place.
///
/// The results of a `Map` or a `Product` are never empty.
pub struct Launch<M> {
    /// An operand is on the host if it is a size, lengths or a mask of rows, or if it is a constant
    /// that the back end [packs](crate::Target::packs). The others are on the device.
    pub operands: Vec<Value<M>>,
    /// Of the operator's results.
    pub shapes: Shapes,
    /// Each is broadcast to the shape of the results.
    pub loads: Vec<View<M>>,
    /// The expression's scalars.
    pub scalars: Vec<Scalar>,
    /// The axes of a product's results from the outermost in memory to the innermost: those on which
    /// the weights differ, then the other rows, then the columns or filters.
    pub order: Shape,
    /// Nothing else can see the elements of these.
    pub results: Vec<View<M>>,
}

impl<M> Default for Launch<M> {
    fn default() -> Self {
        Self {
            operands: Vec::new(),
            shapes: Shapes::new(),
            loads: Vec::new(),
            scalars: Vec::new(),
            order: Shape::new(),
            results: Vec::new(),
        }
    }
}

impl<M> Launch<M> {
    /// An operand that is on the device. Panics if it is one of those that the host keeps.
    pub fn view(&self, operand: usize) -> &View<M> {
        self.operands[operand]
            .as_device()
            .expect("this operand is placed on the device")
    }

    /// The shape of the operator's first result.
    pub fn shape(&self) -> &[usize] {
        &self.shapes[0].1
    }
}
