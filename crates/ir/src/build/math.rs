//! Arithmetic, activations, reductions and products.

use super::VarInternals;
use super::{Operand, Var};
use crate::{Binary, DType, Lanes, Op, Real, Reduction, Unary};

macro_rules! unary {
    ($($(#[$doc:meta])* $name:ident: $function:ident,)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(self) -> Self {
            self.then(Op::Unary(Unary::$function), &[])
        }
    )*};
}

macro_rules! binary {
    ($($(#[$doc:meta])* $name:ident: $function:ident,)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(self, other: impl Into<Operand<'g>>) -> Self {
            self.then(Op::Binary(Binary::$function), &[self.scalar_like(other)])
        }
    )*};
}

macro_rules! along_axis {
    ($($(#[$doc:meta])* $name:ident: $function:expr, $keep:literal,)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(self, axis: impl TryInto<i64>) -> Self {
            let axis = self.resolve_axis(axis);
            let result = self.then(Op::Lanes(axis, $function), &[]);
            if $keep { result } else { result.squeeze(axis) }
        }
    )*};
}

impl<'g> Var<'g> {
    unary! {
        /// The magnitude.
        abs: Abs,
        /// -1, 0 or 1.
        sign: Sign,
        /// `max(x, 0)`.
        relu: Relu,
        /// The square root.
        sqrt: Sqrt,
        /// `e` to this power.
        exp: Exp,
        /// The natural logarithm.
        log: Log,
        /// The error function.
        erf: Erf,
        /// The sine.
        sin: Sin,
        /// The cosine.
        cos: Cos,
        /// Rounds down.
        floor: Floor,
        /// Rounds up.
        ceil: Ceil,
        /// Rounds to the nearest integer, and to the even one in a tie.
        round: Round,
        /// `1 / (1 + exp(-x))`.
        sigmoid: Sigmoid,
        /// The hyperbolic tangent.
        tanh: Tanh,
        /// `log(1 + exp(x))`.
        softplus: Softplus,
        /// Whether each element is NaN.
        is_nan: IsNan,
    }

    binary! {
        /// Raises to a power.
        pow: Pow,
        /// The remainder with the divisor's sign, as in Python. `%` gives the dividend's, as in Rust.
        modulo: Mod,
        /// The smaller of each pair.
        minimum: Min,
        /// The larger of each pair.
        maximum: Max,
        /// `==` on each pair.
        equal: Equal,
        /// `<` on each pair.
        lt: Less,
        /// `<=` on each pair.
        le: LessOrEqual,
    }

    along_axis! {
        /// The sum along an axis, which is removed.
        sum: Lanes::Reduce(Reduction::Sum), false,
        /// The product along an axis, which is removed.
        product: Lanes::Reduce(Reduction::Product), false,
        /// The largest element along an axis, which is removed.
        max: Lanes::Reduce(Reduction::Max), false,
        /// The smallest element along an axis, which is removed.
        min: Lanes::Reduce(Reduction::Min), false,
        /// The index of the first largest element along an axis, which is removed.
        argmax: Lanes::ArgBest { largest: true, last: false }, false,
        /// The index of the first smallest element along an axis, which is removed.
        argmin: Lanes::ArgBest { largest: false, last: false }, false,
        /// Running sums along an axis.
        cumsum: Lanes::CumSum, true,
        /// Probabilities along an axis.
        softmax: Lanes::Softmax { log: false }, true,
        /// Log-probabilities along an axis.
        log_softmax: Lanes::Softmax { log: true }, true,
    }

    /// `>` on each pair.
    #[track_caller]
    pub fn gt(self, other: impl Into<Operand<'g>>) -> Self {
        self.scalar_like(other).lt(self)
    }

    /// `>=` on each pair.
    #[track_caller]
    pub fn ge(self, other: impl Into<Operand<'g>>) -> Self {
        self.scalar_like(other).le(self)
    }

    /// Takes `yes` where this boolean tensor is true and `no` elsewhere. A NaN that is not taken does not spread.
    #[track_caller]
    pub fn select(self, yes: impl Into<Operand<'g>>, no: impl Into<Operand<'g>>) -> Self {
        use super::Literal::{Integer, Var};
        let (yes, no) = (yes.into(), no.into());
        let dtype = match (yes.0, no.0) {
            (Var(value), _) | (_, Var(value)) => value.dtype(),
            (Integer(_), Integer(_)) => DType::I64,
            _ => DType::F32,
        };
        self.then(
            Op::Select,
            &[yes.typed(self.draft, dtype), no.typed(self.draft, dtype)],
        )
    }

    /// Converts the elements to another type.
    #[track_caller]
    pub fn cast(self, dtype: DType) -> Self {
        if self.draft.ty(self).dtype() == Some(dtype) {
            self
        } else {
            self.then(Op::Cast(dtype), &[])
        }
    }

    /// Bounds each element.
    #[track_caller]
    pub fn clip(self, low: impl Into<Operand<'g>>, high: impl Into<Operand<'g>>) -> Self {
        self.maximum(low).minimum(high)
    }

    /// Scales the negative elements by `slope`.
    #[track_caller]
    pub fn leaky_relu(self, slope: impl Into<Operand<'g>>) -> Self {
        self.lt(0).select(self * slope, self)
    }

    /// `alpha * (exp(x) - 1)` for negative elements.
    #[track_caller]
    pub fn elu(self, alpha: f32) -> Self {
        self.lt(0).select((self.exp() - 1) * alpha, self)
    }

    /// The Gaussian error linear unit, in its exact form.
    #[track_caller]
    pub fn gelu(self) -> Self {
        self * 0.5 * ((self * std::f64::consts::FRAC_1_SQRT_2).erf() + 1)
    }

    /// The mean along an axis, which is removed.
    #[track_caller]
    pub fn mean(self, axis: impl TryInto<i64>) -> Self {
        let axis = self.resolve_axis(axis);
        // In a narrow type the sum and the count would overflow where the mean does not.
        let wide = match self.dtype() {
            DType::F16 => DType::F32,
            dtype if dtype.is_integer() => DType::I64,
            dtype => dtype,
        };
        (self.cast(wide).sum(axis) / self.size(axis).cast(wide)).cast(self.dtype())
    }

    /// Gives the last axis a mean of 0 and a variance of 1: layer normalisation without its weights.
    #[track_caller]
    pub fn normalize(self, epsilon: f32) -> Self {
        self.then(
            Op::Lanes(
                self.resolve_axis(-1),
                Lanes::Normalize {
                    epsilon: Real(epsilon),
                },
            ),
            &[],
        )
    }

    /// The `k` largest elements along an axis, largest first, and their indices. Ties go to the lower index.
    #[track_caller]
    pub fn top_k(self, axis: impl TryInto<i64>, k: impl Into<Operand<'g>>) -> (Self, Self) {
        let op = Op::Lanes(self.resolve_axis(axis), Lanes::TopK { largest: true });
        let outputs = self
            .draft
            .apply_many(op, &[self, k.into().index(self.draft)]);
        (outputs[0], outputs[1])
    }

    /// NumPy's `matmul`: a vector counts as one row on the left and as one column on the right.
    #[track_caller]
    pub fn matmul(self, other: Self) -> Self {
        match (self.rank(), other.rank()) {
            (_, 1) => self.matmul(other.unsqueeze(1)).squeeze(-1),
            (1, _) => self.unsqueeze(0).matmul(other).squeeze(-2),
            _ => self.then(Op::MATMUL, &[other]),
        }
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $function:ident),*) => {$(
        impl<'g, T: Into<Operand<'g>>> std::ops::$trait<T> for Var<'g> {
            type Output = Self;

            #[track_caller]
            fn $method(self, other: T) -> Self {
                self.then(Op::Binary(Binary::$function), &[self.scalar_like(other)])
            }
        }
    )*};
}

operators!(Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, Rem rem Rem);
operators!(BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor);

macro_rules! number_on_the_left {
    ($($trait:ident $method:ident),*) => {$(
        number_on_the_left!(f64, $trait, $method);
        number_on_the_left!(i64, $trait, $method);
    )*};
    ($number:ty, $trait:ident, $method:ident) => {
        impl<'g> std::ops::$trait<Var<'g>> for $number {
            type Output = Var<'g>;

            #[track_caller]
            fn $method(self, other: Var<'g>) -> Var<'g> {
                std::ops::$trait::$method(other.scalar_like(self), other)
            }
        }
    };
}

number_on_the_left!(Add add, Sub sub, Mul mul, Div div);

impl std::ops::Neg for Var<'_> {
    type Output = Self;

    #[track_caller]
    fn neg(self) -> Self {
        self.then(Op::Unary(Unary::Neg), &[])
    }
}

impl std::ops::Not for Var<'_> {
    type Output = Self;

    #[track_caller]
    fn not(self) -> Self {
        self.then(Op::Unary(Unary::Not), &[])
    }
}
