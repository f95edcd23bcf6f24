//! The primitives. Each variant's comment gives its operands; "scalar" means an int64 tensor of rank 0.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use crate::dtype::DTypeInternals;
use crate::tensor::TensorInternals;
use crate::{DType, Recurrent, Scan, Tensor};

/// A float attribute, compared by its bits.
#[derive(Clone, Copy)]
pub struct Real(pub f32);

impl PartialEq for Real {
    fn eq(&self, other: &Self) -> bool {
        self.0.to_bits() == other.0.to_bits()
    }
}

impl Eq for Real {}

impl Hash for Real {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.to_bits().hash(state);
    }
}

impl std::fmt::Debug for Real {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

/// A tensor in a graph. With a name it is one of the model's parameters.
#[derive(Clone, Debug)]
pub struct Constant {
    /// The user's name for it.
    pub name: Option<Arc<str>>,
    /// The elements, which passes share and never copy.
    pub tensor: Tensor,
}

impl PartialEq for Constant {
    fn eq(&self, other: &Self) -> bool {
        let (a, b) = (&self.tensor, &other.tensor);
        (&self.name, a.storage_address(), a.dtype(), a.shape())
            == (&other.name, b.storage_address(), b.dtype(), b.shape())
    }
}

impl Eq for Constant {}

impl Hash for Constant {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.tensor.storage_address().hash(state);
    }
}

/// Functions of one element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unary {
    Neg,
    Abs,
    Sign,
    Relu,
    Sqrt,
    Exp,
    Log,
    Erf,
    Sin,
    Cos,
    Atan,
    Floor,
    Ceil,
    /// To the nearest integer, and to the even one in a tie.
    Round,
    /// To the nearest float32 that bfloat16 can hold, and to the even one in a tie.
    RoundToBfloat,
    Sigmoid,
    Tanh,
    Softplus,
    IsNan,
    Not,
}

/// Functions of two elements of one type, with NumPy's broadcasting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    /// Integers round towards zero, and dividing one by zero is an error.
    Div,
    /// The remainder with the sign of the dividend.
    Rem,
    /// The remainder with the sign of the divisor.
    Mod,
    Pow,
    /// NaN if either is.
    Min,
    /// NaN if either is.
    Max,
    Equal,
    Less,
    LessOrEqual,
    And,
    Or,
    Xor,
    /// Of an int64 key and an int64 counter: a random number below 2 to the power of [`DRAWN_BITS`].
    /// Equal operands give equal numbers on every device, but not in an export.
    Draw,
    /// Of an int64 and a place from 0 to 7: that byte of it, the lowest first. For running only.
    Byte,
}

/// The bits of one random number, which are as many as float32 holds.
pub const DRAWN_BITS: u32 = 24;

impl Binary {
    /// Whether the result is a boolean whatever the operands are.
    pub fn compares(self) -> bool {
        matches!(self, Self::Equal | Self::Less | Self::LessOrEqual)
    }

    /// Whether a second integer operand of zero is an error.
    pub fn divides(self) -> bool {
        matches!(self, Self::Div | Self::Rem | Self::Mod)
    }
}

/// Ways to combine many numbers into one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reduction {
    Sum,
    Product,
    Max,
    Min,
}

impl Reduction {
    /// The function that combines two.
    pub fn binary(self) -> Binary {
        match self {
            Self::Sum => Binary::Add,
            Self::Product => Binary::Mul,
            Self::Max => Binary::Max,
            Self::Min => Binary::Min,
        }
    }

    /// The scalar that changes no result, which is also the result for no elements.
    pub fn identity(self, dtype: DType) -> Tensor {
        let (least, greatest) = dtype.value_range();
        let (float, integer) = match self {
            Self::Sum => (0.0, 0),
            Self::Product => (1.0, 1),
            Self::Max => (f64::NEG_INFINITY, least),
            Self::Min => (f64::INFINITY, greatest),
        };
        if dtype.is_float() {
            Tensor::scalar(float)
        } else {
            Tensor::scalar(integer)
        }
        .cast(dtype)
    }
}

/// Functions of each lane: the elements whose indices differ only on one axis. The result keeps that axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Lanes {
    /// `(x)`. The axis gets size 1.
    Reduce(Reduction),
    /// `(x)`. The index of the largest or smallest element, the first or last in a tie. NaN is beyond all numbers.
    ArgBest { largest: bool, last: bool },
    /// `(x, k: scalar)` gives the best `k` values in order, and their indices. NaN is the largest value.
    TopK { largest: bool },
    /// `(x)`. Sums of each element and those before it.
    CumSum,
    /// `(x)`.
    Softmax { log: bool },
    /// `(x)`. `(x - mean) / sqrt(variance + epsilon)`.
    Normalize { epsilon: Real },
}

/// How a window moves over the axes after `[batch, channels]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    /// The distance between windows.
    pub strides: Vec<usize>,
    /// The distance between a window's elements.
    pub dilations: Vec<usize>,
    /// Padding before and after each axis.
    pub pads: Vec<(usize, usize)>,
}

impl Window {
    /// A window that moves by one, has no gaps, and stays inside.
    pub fn dense(axes: usize) -> Self {
        Self {
            strides: vec![1; axes],
            dilations: vec![1; axes],
            pads: vec![(0, 0); axes],
        }
    }

    /// How many elements a kernel of this size spans on an axis.
    pub fn span(&self, axis: usize, kernel: usize) -> usize {
        kernel
            .saturating_sub(1)
            .saturating_mul(self.dilations[axis])
            .saturating_add(1)
    }
}

/// What pooling makes of a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pooling {
    /// The largest element, ignoring the padding.
    Max,
    /// The mean, counting the padding as zeros.
    Mean,
}

/// Operators on tuples.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TupleOp {
    /// `(elements...)`.
    Make,
    /// `(tuple)`.
    Get(usize),
    /// `(tuple, index: scalar)`. A negative index counts from the end.
    Choose,
}

/// Operators on lists of tensors. A negative position counts from the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ListOp {
    /// `(elements...)`.
    Make(DType),
    /// `(list, element)` appends, and `(list, element, position: scalar)` inserts.
    Insert,
    /// `(list, position: scalar)`.
    At,
    /// `(list, position: scalar)` removes an element.
    Erase,
    /// `(x)` gives the list of the slices along its first axis.
    Unstack,
    /// `(list)`.
    Length,
    /// `(list)`. Joins the elements along an existing axis, or a new one.
    Join { axis: usize, new_axis: bool },
}

/// What a node does.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// `()`.
    Constant(Constant),
    /// `()`. Stands for a result that this branch does not set. Its content and sizes mean nothing.
    Undefined { dtype: DType, rank: usize },
    /// `(x, condition)` gives `x`, or this error unless every element of the condition is true.
    Check(Arc<str>),
    /// `(x)` gives the size of an axis as a scalar.
    Size(usize),
    /// `(x)` gives the rank as a scalar. Like `AssumeRank`, it accepts a tensor of unknown rank.
    Rank,
    /// `(x)` gives `x`, which must have this rank.
    AssumeRank(usize),
    /// `(n: scalar)` gives the int64 vector `0, 1, ..., n - 1`.
    Iota,
    /// `(count: scalar)` gives the int64 seed of the first of the `count` examples in this call; the
    /// others' follow it. A session puts an input in its place, so no back end meets it.
    Seed,
    /// `(x)`.
    Unary(Unary),
    /// `(a, b)`.
    Binary(Binary),
    /// `(condition, if_true, if_false)`, broadcast together.
    Select,
    /// `(x)`.
    Cast(DType),
    /// `(x, sizes: scalar...)`. No size has a special meaning.
    Reshape,
    /// `(x)` removes an axis of size 1.
    Squeeze(usize),
    /// `(x)` inserts an axis of size 1.
    Unsqueeze(usize),
    /// `(x)`. Axis `i` of the result is axis `order[i]` of `x`.
    Transpose(Vec<usize>),
    /// `(x, sizes: scalar...)` broadcasts `x` to exactly these sizes.
    Expand,
    /// `(x, start: scalar, end: scalar, step: scalar)` on one axis, with ONNX's clamping.
    Slice(usize),
    /// `(parts...)`.
    Concat(usize),
    /// `(x, indices)` replaces an axis by the axes of the int64 indices. Negative ones count from the end.
    Gather(usize),
    /// `(x, indices)` of one rank: NumPy's `take_along_axis`. The other axes broadcast.
    GatherAlong(usize),
    /// `(x, indices, updates)`: ONNX's `ScatterElements`. Without a reduction the last update wins.
    Scatter(usize, Option<Reduction>),
    /// A function of each lane along an axis.
    Lanes(usize, Lanes),
    /// `(a, b)` of rank 2 or more; leading axes broadcast.
    MatMul {
        transpose_a: bool,
        transpose_b: bool,
    },
    /// `(x: [batch, channels, ...], weights: [filters, channels / groups, ...])`, and maybe a `bias: [filters]`.
    Conv { window: Box<Window>, groups: usize },
    /// `(x: [batch, channels, ...])`.
    Pool {
        kind: Pooling,
        kernel: Vec<usize>,
        window: Box<Window>,
    },
    /// See [`RecurrentOperands`](crate::RecurrentOperands).
    Recurrent(Box<Recurrent>),
    /// See [`ScanOperands`](crate::ScanOperands).
    Scan(Scan),
    /// `(condition)` with two blocks without parameters; gives the results of the one that ran.
    If,
    /// `(max_trips: scalar, condition, carried...)` with a block from `(trip, carried...)` to
    /// `(condition, carried..., collected...)`; gives the last carried values, then each collected value stacked.
    Loop,
    /// `(x: [time, batch, ...], lengths: [batch])` gives a packed sequence.
    Pack,
    /// `(packed, padding)`, and maybe `total_length: scalar`, gives the padded tensor and the lengths.
    Unpack,
    /// An operator on tuples.
    Tuple(TupleOp),
    /// An operator on lists.
    List(ListOp),
}

/// How the content of an operator's second operand can make it fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hazard {
    /// An index may be out of range for this axis of the first operand.
    Index(usize),
    /// An integer divisor may be 0.
    Divisor,
    /// A condition may be false.
    Condition,
}

impl Hazard {
    /// A content that is safe wherever the first operand has an element.
    pub fn harmless(self) -> i64 {
        match self {
            Self::Index(_) => 0,
            Self::Divisor | Self::Condition => 1,
        }
    }
}

impl Op {
    /// The plain matrix product.
    pub const MATMUL: Self = Self::MatMul {
        transpose_a: false,
        transpose_b: false,
    };

    /// Whether each element of the result depends only on the same element of each (broadcast) operand.
    #[deny(clippy::wildcard_enum_match_arm)]
    pub fn is_elementwise(&self) -> bool {
        match self {
            Self::Unary(_) | Self::Binary(_) | Self::Select | Self::Cast(_) => true,
            Self::Constant(_)
            | Self::Undefined { .. }
            | Self::Check(_)
            | Self::Size(_)
            | Self::Rank
            | Self::AssumeRank(_)
            | Self::Iota
            | Self::Seed
            | Self::Reshape
            | Self::Squeeze(_)
            | Self::Unsqueeze(_)
            | Self::Transpose(_)
            | Self::Expand
            | Self::Slice(_)
            | Self::Concat(_)
            | Self::Gather(_)
            | Self::GatherAlong(_)
            | Self::Scatter(..)
            | Self::Lanes(..)
            | Self::MatMul { .. }
            | Self::Conv { .. }
            | Self::Pool { .. }
            | Self::Recurrent(_)
            | Self::Scan(_)
            | Self::If
            | Self::Loop
            | Self::Pack
            | Self::Unpack
            | Self::Tuple(_)
            | Self::List(_) => false,
        }
    }

    /// Whether sizes of the result come from broadcasting its operands against each other.
    pub fn broadcasts(&self) -> bool {
        self.is_elementwise() || matches!(self, Self::GatherAlong(_) | Self::MatMul { .. })
    }

    /// What a pass must keep out of the second operand wherever that holds padding. Sizes, and a
    /// recurrent layer's lengths, can be wrong too, but they are never padded.
    #[deny(clippy::wildcard_enum_match_arm)]
    pub fn hazard(&self) -> Option<Hazard> {
        match self {
            Self::Gather(axis) | Self::GatherAlong(axis) | Self::Scatter(axis, _) => {
                Some(Hazard::Index(*axis))
            }
            Self::Binary(function) => function.divides().then_some(Hazard::Divisor),
            Self::Check(_) => Some(Hazard::Condition),
            Self::Constant(_)
            | Self::Undefined { .. }
            | Self::Size(_)
            | Self::Rank
            | Self::AssumeRank(_)
            | Self::Iota
            | Self::Seed
            | Self::Unary(_)
            | Self::Select
            | Self::Cast(_)
            | Self::Reshape
            | Self::Squeeze(_)
            | Self::Unsqueeze(_)
            | Self::Transpose(_)
            | Self::Expand
            | Self::Slice(_)
            | Self::Concat(_)
            | Self::Lanes(..)
            | Self::MatMul { .. }
            | Self::Conv { .. }
            | Self::Pool { .. }
            | Self::Recurrent(_)
            | Self::Scan(_)
            | Self::If
            | Self::Loop
            | Self::Pack
            | Self::Unpack
            | Self::Tuple(_)
            | Self::List(_) => None,
        }
    }

    /// What the window of a convolution or a pooling sees beyond the ends of its operand.
    pub fn window_padding(&self) -> f64 {
        let is_max = matches!(
            self,
            Self::Pool {
                kind: Pooling::Max,
                ..
            }
        );
        if is_max { f64::NEG_INFINITY } else { 0.0 }
    }

    /// A short name for messages and counts.
    pub fn name(&self) -> String {
        let full = match self {
            Self::Unary(function) => format!("{function:?}"),
            Self::Binary(function) => format!("{function:?}"),
            Self::Lanes(_, Lanes::Reduce(reduction)) => format!("Reduce{reduction:?}"),
            Self::Lanes(_, Lanes::Softmax { log: true }) => "LogSoftmax".into(),
            Self::Lanes(_, function) => format!("{function:?}"),
            Self::Pool { kind, .. } => format!("{kind:?}Pool"),
            Self::Recurrent(layer) => layer.cell.name().into(),
            Self::Tuple(op) => format!("Tuple{op:?}"),
            Self::List(op) => format!("List{op:?}"),
            other => format!("{other:?}"),
        };
        full.chars().take_while(char::is_ascii_alphabetic).collect()
    }
}
