//! The builder that users write models with. The importer and the passes decompose operators with it too.

mod control;
mod internal;
mod layout;
mod math;
mod tuples;

pub use internal::{BuilderInternals, VarInternals};
pub use layout::PadMode;
pub use tuples::{Signature, State};

use crate::dtype::DTypeInternals;
use crate::{Axis, Constant, DType, Draft, Element, Input, Op, Output, Tensor, ValueId, error};

/// Adds inputs, outputs, constants and control flow to the model being built.
///
/// Nothing here returns an error: the first mistake comes back from `Model::build`, with the line that made it.
#[derive(Clone, Copy)]
pub struct Builder<'g> {
    draft: &'g Draft,
}

/// A value in the model being built: a tensor, a packed batch of sequences, or a tuple.
///
/// The operators `+ - * / % & | ^ !` work on it, and broadcast as in NumPy. A Rust number takes the element type
/// of the other operand. Wherever an axis or an index is asked for, a negative one counts from the end.
#[derive(Clone, Copy)]
pub struct Var<'g> {
    pub(crate) draft: &'g Draft,
    pub(crate) id: ValueId,
}

impl std::fmt::Debug for Var<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Var({})", self.draft.ty(*self))
    }
}

/// A [`Var`] or a Rust number. [`sizes!`](crate::sizes) makes an array that mixes them.
#[derive(Clone, Copy, Debug)]
pub struct Operand<'g>(Literal<'g>);

#[derive(Clone, Copy, Debug)]
enum Literal<'g> {
    Var(Var<'g>),
    Float(f64),
    Integer(i64),
}

/// An array of [`Operand`]s, for a shape that mixes numbers and run-time sizes: `sizes![x.size(0), 4, -1]`.
#[macro_export]
macro_rules! sizes {
    ($($size:expr),* $(,)?) => { [$($crate::Operand::from($size)),*] };
}

macro_rules! operands {
    ($($type:ty: $convert:expr),*) => {$(
        impl<'g> From<$type> for Operand<'g> {
            fn from(value: $type) -> Self {
                Self($convert(value))
            }
        }
    )*};
}

operands!(Var<'g>: Literal::Var, f64: Literal::Float, f32: |v: f32| Literal::Float(v.into()), i64: Literal::Integer);
operands!(i32: |v: i32| Literal::Integer(v.into()), bool: |v: bool| Literal::Integer(v.into()));
operands!(usize: |v: usize| Literal::Integer(v.try_into().unwrap_or(i64::MAX)));

impl<'g> Operand<'g> {
    /// The value itself, or a number as a scalar of `dtype`.
    #[track_caller]
    fn typed(self, draft: &'g Draft, dtype: DType) -> Var<'g> {
        match self.0 {
            Literal::Var(value) => value,
            Literal::Float(number) if dtype.is_float() => {
                draft.constant(Tensor::scalar(number).cast(dtype))
            }
            Literal::Integer(number) if dtype.wrapped(number) == number => {
                draft.constant(Tensor::scalar(number).cast(dtype))
            }
            Literal::Float(number) => draft.fail(error!(
                Invalid,
                "expected a {dtype} operand, found {number:?}"
            )),
            Literal::Integer(number) => {
                draft.fail(error!(Invalid, "{number} does not fit in {dtype}"))
            }
        }
    }

    /// As int64, for a size or an index.
    #[track_caller]
    fn index(self, draft: &'g Draft) -> Var<'g> {
        let value = self.typed(draft, DType::I64);
        if value.dtype().is_integer() {
            value.cast(DType::I64)
        } else {
            value
        }
    }
}

impl<'g> Builder<'g> {
    /// An input. Each axis is a size or a label; [`axes!`](crate::axes) mixes the two.
    #[track_caller]
    pub fn input(
        self,
        name: &str,
        dtype: DType,
        axes: impl IntoIterator<Item = impl Into<Axis>>,
    ) -> Var<'g> {
        self.draft
            .input(Input::new(name, dtype, axes.into_iter().map(Into::into)))
    }

    /// An input with no axes.
    #[track_caller]
    pub fn scalar_input(self, name: &str, dtype: DType) -> Var<'g> {
        self.draft.input(Input::new(name, dtype, []))
    }

    /// An output. The tensors of a tuple become the outputs `name.0`, `name.1.0` and so on.
    #[track_caller]
    pub fn output(self, name: &str, value: impl State<'g>) {
        let _here = self.draft.here();
        self.draft.output(Output::new(name), value.to_var(self));
    }

    /// A constant scalar.
    pub fn constant(self, value: impl Element) -> Var<'g> {
        self.tensor(Tensor::scalar(value))
    }

    /// A constant tensor.
    pub fn tensor(self, tensor: impl Into<Tensor>) -> Var<'g> {
        self.draft.constant(tensor.into())
    }

    /// A weight, which keeps its name in an export.
    pub fn parameter(self, name: &str, tensor: Tensor) -> Var<'g> {
        self.draft.parameter(Constant {
            name: Some(name.into()),
            tensor,
        })
    }

    /// A tensor of zeros.
    #[track_caller]
    pub fn zeros(
        self,
        dtype: DType,
        sizes: impl IntoIterator<Item = impl Into<Operand<'g>>>,
    ) -> Var<'g> {
        Operand::from(0).typed(self.draft, dtype).expand(sizes)
    }

    /// The int64 vector `0, 1, ..., count - 1`.
    #[track_caller]
    pub fn range(self, count: impl Into<Operand<'g>>) -> Var<'g> {
        self.draft
            .apply(Op::Iota, &[count.into().index(self.draft)])
    }
}

/// An array of [`Axis`] that mixes sizes and labels: `axes!["time", "batch", 40]`.
#[macro_export]
macro_rules! axes {
    ($($axis:expr),* $(,)?) => { [$($crate::Axis::from($axis)),*] };
}

impl<'g> Var<'g> {
    /// The builder of the model that this value is in.
    pub fn builder(self) -> Builder<'g> {
        Builder { draft: self.draft }
    }

    /// The type of a tensor's elements.
    pub fn dtype(self) -> DType {
        self.draft.ty(self).dtype().unwrap_or(DType::F32)
    }

    /// The number of a tensor's axes. A packed batch counts time and the batch as two.
    pub fn rank(self) -> usize {
        self.draft.shape(self).len()
    }

    /// A number as a scalar of this tensor's element type.
    #[track_caller]
    pub fn scalar_like(self, number: impl Into<Operand<'g>>) -> Self {
        number.into().typed(self.draft, self.dtype())
    }

    /// Counts a negative axis from the end of `count` axes.
    #[track_caller]
    fn axis_among(self, axis: impl TryInto<i64>, count: usize) -> usize {
        let axis = axis.try_into().unwrap_or(i64::MAX);
        match usize::try_from(if axis < 0 { axis + count as i64 } else { axis }) {
            Ok(resolved) if resolved < count => return resolved,
            _ => self.draft.fail(error!(
                Invalid,
                "axis {axis} is out of range for {}",
                self.draft.ty(self)
            )),
        };
        0
    }

    #[track_caller]
    fn then(self, op: Op, others: &[Self]) -> Self {
        self.draft.apply(op, &[&[self], others].concat())
    }
}
