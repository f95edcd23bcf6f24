//! Tuples in the graph, and their correspondence with Rust's.

use super::{Builder, Operand, Var};
use crate::tensor::TensorInternals;
use crate::{Axis, DType, Op, TupleOp, Type, error};

/// What branches and loops can carry: a [`Var`], or tuples, arrays and vectors of them at any depth.
///
/// Implement it for a struct of your own by going through a tuple of its fields.
pub trait State<'g>: Sized {
    /// This as one value in the graph.
    fn to_var(&self, builder: Builder<'g>) -> Var<'g>;

    /// The inverse of [`to_var`](Self::to_var).
    fn from_var(value: Var<'g>) -> Self;
}

impl<'g> State<'g> for Var<'g> {
    fn to_var(&self, _: Builder<'g>) -> Self {
        *self
    }

    fn from_var(value: Self) -> Self {
        value
    }
}

impl<'g, S: State<'g>> State<'g> for Vec<S> {
    fn to_var(&self, builder: Builder<'g>) -> Var<'g> {
        builder.tuple(
            &self
                .iter()
                .map(|element| element.to_var(builder))
                .collect::<Vec<_>>(),
        )
    }

    fn from_var(value: Var<'g>) -> Self {
        value.unpack().into_iter().map(S::from_var).collect()
    }
}

impl<'g, S: State<'g>, const N: usize> State<'g> for [S; N] {
    fn to_var(&self, builder: Builder<'g>) -> Var<'g> {
        builder.tuple(&self.each_ref().map(|element| element.to_var(builder)))
    }

    fn from_var(value: Var<'g>) -> Self {
        std::array::from_fn(|index| S::from_var(value.get(index)))
    }
}

impl<'g> State<'g> for () {
    fn to_var(&self, builder: Builder<'g>) -> Var<'g> {
        builder.tuple(&[])
    }

    fn from_var(_: Var<'g>) {}
}

macro_rules! tuple_states {
    ($(($($S:ident $index:tt),*))*) => {$(
        impl<'g, $($S: State<'g>),*> State<'g> for ($($S,)*) {
            fn to_var(&self, builder: Builder<'g>) -> Var<'g> {
                builder.tuple(&[$(self.$index.to_var(builder)),*])
            }

            fn from_var(value: Var<'g>) -> Self {
                ($($S::from_var(value.get($index)),)*)
            }
        }
    )*};
}

tuple_states! {
    (A 0) (A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4) (A 0, B 1, C 2, D 3, E 4, F 5)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6) (A 0, B 1, C 2, D 3, E 4, F 5, G 6, H 7)
}

/// The type of an input that is a tuple.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Signature {
    /// A tensor.
    Tensor(DType, Vec<Axis>),
    /// A tuple.
    Tuple(Vec<Signature>),
}

impl<'g> Builder<'g> {
    /// A tuple in the graph.
    #[track_caller]
    pub fn tuple(self, elements: &[Var<'g>]) -> Var<'g> {
        self.draft.apply(Op::Tuple(TupleOp::Make), elements)
    }

    /// An input that is a tuple. Callers give its tensors as `name.0`, `name.1.0` and so on.
    #[track_caller]
    pub fn tuple_input(self, name: &str, signature: &Signature) -> Var<'g> {
        let _here = self.draft.here();
        match signature {
            Signature::Tensor(dtype, axes) => self.input(name, *dtype, axes.clone()),
            Signature::Tuple(elements) => {
                let element =
                    |(index, element)| self.tuple_input(&format!("{name}.{index}"), element);
                self.tuple(&elements.iter().enumerate().map(element).collect::<Vec<_>>())
            }
        }
    }

    /// Stands for a tensor that only the other branch sets. Reading it gives meaningless values or an error.
    #[track_caller]
    pub fn uninitialized(self, dtype: DType, rank: usize) -> Var<'g> {
        self.draft.apply(Op::Undefined { dtype, rank }, &[])
    }
}

impl<'g> Var<'g> {
    /// The number of elements, if this is a tuple.
    pub fn tuple_len(self) -> Option<usize> {
        if let Type::Tuple(elements) = self.draft.ty(self) {
            Some(elements.len())
        } else {
            None
        }
    }

    /// An element of a tuple. An index known only at run time needs elements of one type and rank.
    #[track_caller]
    pub fn get(self, index: impl Into<Operand<'g>>) -> Self {
        let index = index.into().index(self.draft);
        let count = self.tuple_len().unwrap_or(0) as i64;
        match self
            .draft
            .as_constant(index)
            .and_then(|constant| constant.tensor.single_integer())
        {
            Some(index) if index < -count => self.draft.fail(error!(
                Invalid,
                "index {index} is out of range for {}",
                self.draft.ty(self)
            )),
            Some(index) => self.then(
                Op::Tuple(TupleOp::Get(
                    if index < 0 { index + count } else { index } as _
                )),
                &[],
            ),
            None => self.then(Op::Tuple(TupleOp::Choose), &[index]),
        }
    }

    /// All elements of a tuple.
    #[track_caller]
    pub fn unpack(self) -> Vec<Self> {
        let _here = self.draft.here();
        if self.tuple_len().is_none() {
            self.draft.fail(error!(
                Invalid,
                "expected a tuple, found {}",
                self.draft.ty(self)
            ));
        }
        (0..self.tuple_len().unwrap_or(0))
            .map(|index| self.get(index))
            .collect()
    }

    /// Python's `tuple[start:end]`.
    #[track_caller]
    pub fn tuple_slice(self, start: i64, end: i64) -> Self {
        let elements = self.unpack();
        let count = elements.len() as i64;
        let [start, end] =
            [start, end].map(|at| if at < 0 { at + count } else { at }.clamp(0, count) as usize);
        self.builder().tuple(&elements[start..end.max(start)])
    }

    /// Applies `function` to this tensor, or to each tensor of this tuple at any depth, in order.
    #[track_caller]
    pub fn map_tensors(self, function: &mut impl FnMut(Self) -> Self) -> Self {
        let _here = self.draft.here();
        if self.tuple_len().is_none() {
            return function(self);
        }
        let elements: Vec<_> = self
            .unpack()
            .into_iter()
            .map(|element| element.map_tensors(function))
            .collect();
        self.builder().tuple(&elements)
    }
}
