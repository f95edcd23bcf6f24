//! The types of values, and how control flow joins them.

use std::fmt;

use smallvec::SmallVec;

use crate::tensor::TensorInternals;
use crate::{DType, Dim, Result, Tensor, bail};

/// The sizes of a tensor's axes, as far as they are known.
pub type Dims = SmallVec<[Dim; 4]>;

/// A tensor of known rank.
#[derive(Clone, Debug, PartialEq)]
pub struct TensorType {
    /// The type of the elements.
    pub dtype: DType,
    /// The size of each axis.
    pub shape: Dims,
    /// The content of an integer or boolean scalar. Otherwise unknown.
    pub value: Dim,
}

/// What a value is.
#[derive(Clone, Debug, PartialEq)]
pub enum Type {
    /// A tensor.
    Tensor(TensorType),
    /// A tensor whose rank depends on the path taken. Bit `r` of the mask is set if it may be `r`.
    Unranked(DType, u16),
    /// Sequences without their padding. The shape is that of the padded form, `[time, batch, ...]`.
    Packed(TensorType),
    /// A fixed number of values.
    Tuple(Vec<Type>),
    /// Any number of tensors of one rank, with the sizes that they all share. No shape while it must be empty.
    List(DType, Option<Dims>),
}

impl TensorType {
    /// A tensor of unknown content.
    pub fn new(dtype: DType, shape: impl IntoIterator<Item = Dim>) -> Self {
        Self {
            dtype,
            shape: shape.into_iter().collect(),
            value: Dim::Unknown,
        }
    }

    /// A tensor of known shape and unknown content.
    pub fn concrete(dtype: DType, shape: &[usize]) -> Self {
        Self::new(dtype, shape.iter().map(|&size| Dim::Fixed(size as i64)))
    }

    /// The type of exactly this tensor.
    pub fn of(tensor: &Tensor) -> Self {
        let value = tensor
            .single_integer()
            .filter(|_| tensor.shape().is_empty())
            .map_or(Dim::Unknown, Dim::Fixed);
        Self {
            value,
            ..Self::concrete(tensor.dtype(), tensor.shape())
        }
    }

    /// An integer or boolean scalar.
    pub fn scalar(dtype: DType, value: Dim) -> Self {
        Self {
            dtype,
            shape: Dims::new(),
            value,
        }
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The shape, if all of it is known.
    pub fn sizes(&self) -> Option<crate::Shape> {
        self.shape.iter().map(Dim::size).collect()
    }
}

fn join_dim(a: &Dim, b: &Dim) -> Dim {
    if a == b { a.clone() } else { Dim::Unknown }
}

pub(crate) fn join_dims(a: &[Dim], b: &[Dim]) -> Dims {
    a.iter().zip(b).map(|(a, b)| join_dim(a, b)).collect()
}

impl Type {
    /// The tensor type, or the padded form of a packed sequence.
    pub fn tensor(&self) -> Option<&TensorType> {
        match self {
            Self::Tensor(tensor) | Self::Packed(tensor) => Some(tensor),
            Self::Unranked(..) | Self::Tuple(_) | Self::List(..) => None,
        }
    }

    /// The element type of anything but a tuple.
    pub fn dtype(&self) -> Option<DType> {
        match self {
            Self::Tensor(tensor) | Self::Packed(tensor) => Some(tensor.dtype),
            Self::Unranked(dtype, _) | Self::List(dtype, _) => Some(*dtype),
            Self::Tuple(_) => None,
        }
    }

    /// Bit `r` is set if this may be a plain tensor of rank `r`.
    pub fn ranks(&self) -> u16 {
        match self {
            Self::Tensor(tensor) => 1 << tensor.rank(),
            Self::Unranked(_, ranks) => *ranks,
            Self::Packed(_) | Self::Tuple(_) | Self::List(..) => 0,
        }
    }

    /// How deeply tuples nest, and how many types this is made of.
    pub(crate) fn extent(&self) -> (usize, usize) {
        let Self::Tuple(elements) = self else {
            return (0, 1);
        };
        elements
            .iter()
            .map(Self::extent)
            .fold((1, 1), |all, one| (all.0.max(one.0 + 1), all.1 + one.1))
    }

    /// The most precise type that covers both.
    pub(crate) fn join(&self, other: &Self) -> Result<Self> {
        let tensor = |a: &TensorType, b: &TensorType| TensorType {
            dtype: a.dtype,
            shape: join_dims(&a.shape, &b.shape),
            value: join_dim(&a.value, &b.value),
        };
        let alike = self.dtype() == other.dtype();
        Ok(match (self, other) {
            (Self::Tensor(a), Self::Tensor(b)) if alike && a.rank() == b.rank() => {
                Self::Tensor(tensor(a, b))
            }
            (Self::Packed(a), Self::Packed(b)) if alike && a.rank() == b.rank() => {
                Self::Packed(tensor(a, b))
            }
            (Self::Tensor(TensorType { dtype, .. }) | Self::Unranked(dtype, _), _)
                if alike && other.ranks() != 0 =>
            {
                Self::Unranked(*dtype, self.ranks() | other.ranks())
            }
            (Self::Tuple(a), Self::Tuple(b)) if a.len() == b.len() => Self::Tuple(
                a.iter()
                    .zip(b)
                    .map(|(a, b)| a.join(b))
                    .collect::<Result<_>>()?,
            ),
            (Self::List(_, None), list @ Self::List(..))
            | (list @ Self::List(..), Self::List(_, None))
                if alike =>
            {
                list.clone()
            }
            (Self::List(dtype, Some(a)), Self::List(_, Some(b))) if alike && a.len() == b.len() => {
                Self::List(*dtype, Some(join_dims(a, b)))
            }
            _ => bail!(
                Invalid,
                "expected values of one type, found {self} and {other}"
            ),
        })
    }

    /// Visits every dim, saying whether it is a size (or else a scalar's content).
    pub(crate) fn for_each_dim(&mut self, visit: &mut impl FnMut(&mut Dim, bool)) {
        match self {
            Self::Tensor(tensor) | Self::Packed(tensor) => {
                tensor.shape.iter_mut().for_each(|dim| visit(dim, true));
                visit(&mut tensor.value, false);
            }
            Self::List(_, shape) => shape.iter_mut().flatten().for_each(|dim| visit(dim, true)),
            Self::Tuple(elements) => elements
                .iter_mut()
                .for_each(|element| element.for_each_dim(visit)),
            Self::Unranked(..) => {}
        }
    }

    /// This type with the dims for which `test` holds made unknown.
    pub(crate) fn forgetting(&self, test: impl Fn(&Dim, bool) -> bool) -> Self {
        let mut loose = self.clone();
        loose.for_each_dim(&mut |dim, is_size| {
            if test(dim, is_size) {
                *dim = Dim::Unknown;
            }
        });
        loose
    }

    pub(crate) fn render(&self, dim: &impl Fn(&Dim) -> String) -> String {
        let shape = |dims: &[Dim]| dims.iter().map(dim).collect::<Vec<_>>().join(", ");
        match self {
            Self::Tensor(tensor) => format!("{}[{}]", tensor.dtype, shape(&tensor.shape)),
            Self::Unranked(dtype, _) => format!("{dtype}[...]"),
            Self::Packed(tensor) => format!("packed {}[{}]", tensor.dtype, shape(&tensor.shape)),
            Self::Tuple(items) => format!(
                "({})",
                items
                    .iter()
                    .map(|t| t.render(dim))
                    .collect::<Vec<_>>()
                    .join(", ")
            ),
            Self::List(dtype, None) => format!("empty list of {dtype}"),
            Self::List(dtype, Some(dims)) => format!("list of {dtype}[{}]", shape(dims)),
        }
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.render(&Dim::to_string))
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Type::Tensor(self.clone()).fmt(f)
    }
}
