//! One line of an expression, over one strip.

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};
use unspool_ir::internal::DTypeInternals;
use unspool_ir::{Binary, Class, DType, Result, Unary, ensure, with_stored};
use unspool_oracle::{Number, integer_unary, real_function};
use unspool_runtime::{Function, Line};

use super::slices::{Part, Slice, Typed};
use super::vector::{self, Erf, Sigmoid, Tanh};

/// A line with what it reads and what it writes, which are equally long.
pub(super) struct Strip<'a> {
    pub line: &'a Line,
    pub operands: [Slice<'a>; 3],
    pub result: Part<'a>,
}

impl<'a> Strip<'a> {
    #[inline(always)]
    fn operand<T: Typed>(&self, position: usize) -> &'a [T] {
        T::slice(self.operands[position])
    }

    #[inline(always)]
    fn result<T: Typed>(self) -> &'a mut [T] {
        T::part(self.result)
    }

    #[inline(always)]
    fn map<T: Typed, U: Typed>(self, function: impl Fn(T) -> U) {
        let x = self.operand(0);
        for (result, &x) in self.result().iter_mut().zip(x) {
            *result = function(x);
        }
    }

    #[inline(always)]
    fn zip<T: Typed, U: Typed>(self, function: impl Fn(T, T) -> U) {
        let (a, b) = (self.operand(0), self.operand(1));
        for (result, (&a, &b)) in self.result().iter_mut().zip(a.iter().zip(b)) {
            *result = function(a, b);
        }
    }

    #[inline(always)]
    fn binary<T: Number + Typed>(self, function: Binary) {
        let dtype = self.line.dtype;
        // A loop for each function, so that the compiler can vectorise it.
        macro_rules! arithmetic {
            ($($name:ident)*) => {
                match function {
                    Binary::Equal => self.zip(|a: T, b| a == b),
                    Binary::Less => self.zip(|a: T, b| a < b),
                    Binary::LessOrEqual => self.zip(|a: T, b| a <= b),
                    $(Binary::$name => {
                        self.zip(|a, b| T::arithmetic(Binary::$name, a, b).wrapped(dtype))
                    })*
                }
            };
        }
        arithmetic!(Add Sub Mul Div Rem Mod Pow Min Max And Or Xor Draw Byte)
    }

    #[inline(always)]
    fn select<T: Typed>(self) {
        let (flags, yes, no) = (
            self.operand::<bool>(0),
            self.operand::<T>(1),
            self.operand::<T>(2),
        );
        let choices = flags.iter().zip(yes.iter().zip(no));
        for (result, (&flag, (&yes, &no))) in self.result().iter_mut().zip(choices) {
            *result = if flag { yes } else { no };
        }
    }

    /// With explicit vectors, since the compiler makes a choice between two loads a gather.
    #[inline(always)]
    fn select_floats<I: Isa>(self, isa: I) {
        let ops = isa.f32();
        let (flags, yes, no) = (
            self.operand::<bool>(0),
            self.operand::<f32>(1),
            self.operand::<f32>(2),
        );
        let results = self.result::<f32>();
        for (result, &flag) in results.iter_mut().zip(flags) {
            *result = u8::from(flag).into();
        }
        let whole = results.len() / ops.len() * ops.len();
        for at in (0..whole).step_by(ops.len()) {
            let holds = ops.gt(ops.load(&results[at..]), ops.zero());
            let chosen = ops.select(ops.load(&yes[at..]), ops.load(&no[at..]), holds);
            ops.store(chosen, &mut results[at..]);
        }
        for at in whole..results.len() {
            results[at] = if flags[at] { yes[at] } else { no[at] };
        }
    }

    fn unary<T: Typed>(self, function: Unary) {
        match function {
            Unary::IsNan => self.map(|x: T| x.convert::<f64>().is_nan()),
            _ => self.map(|x: T| T::from_f64(real_function(function, x.convert()))),
        }
    }

    fn cast<From: Typed>(self) {
        let dtype = self.line.dtype;
        match dtype.storage_class() {
            _ if dtype == DType::F16 => {
                self.map(|x: From| half::f16::from_f32(x.convert()).to_f32())
            }
            Class::Integer => self.map(|x: From| dtype.wrapped(x.convert())),
            Class::Single => self.map(From::convert::<f32>),
            Class::Double => self.map(From::convert::<f64>),
            Class::Boolean => self.map(From::convert::<bool>),
        }
    }

    pub fn run(self) -> Result<()> {
        let Line {
            function,
            operand_dtype,
            dtype,
            ..
        } = *self.line;
        if self.line.can_fail() {
            ensure!(
                !self.operand::<i64>(1).contains(&0),
                Invalid,
                "integer division by zero"
            );
        }
        let computed_as = if function == Function::Select {
            dtype
        } else {
            operand_dtype
        };
        match (function, computed_as.storage_class()) {
            (Function::Cast, _) => with_stored!(operand_dtype, T => self.cast::<T>()),
            (_, Class::Single) => self.dispatch(),
            (Function::Unary(Unary::Not), _) => self.map(|flag: bool| !flag),
            (Function::Unary(function), Class::Integer) => {
                self.map(|x| dtype.wrapped(integer_unary(function, x)));
            }
            (Function::Unary(function), _) => self.unary::<f64>(function),
            (Function::Binary(function), _) => {
                with_stored!(operand_dtype, T => self.binary::<T>(function))
            }
            (Function::Select, _) => with_stored!(dtype, T => self.select::<T>()),
        }
        Ok(())
    }
}

/// The lines on float32, compiled for each instruction set.
impl SimdOp for Strip<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        match self.line.function {
            Function::Unary(Unary::IsNan) => self.map(f32::is_nan),
            Function::Unary(function) => {
                unary_floats(isa, function, self.operand(0), self.result())
            }
            Function::Binary(function) => self.binary::<f32>(function),
            Function::Select => self.select_floats(isa),
            Function::Cast => self.cast::<f32>(),
        }
    }
}

#[inline(always)]
fn are_small_angles(angles: &[f32]) -> bool {
    // With no early exit, so that it is vectorised.
    angles
        .iter()
        .fold(true, |all, angle| all & (angle.abs() <= vector::MAX_ANGLE))
}

/// Writes a function that gives floats, of each element of `source`, to `target`, which is as long.
#[inline(always)]
pub(super) fn unary_floats<I: Isa>(isa: I, function: Unary, source: &[f32], target: &mut [f32]) {
    macro_rules! each {
        ($function:expr) => {
            for (result, &x) in target.iter_mut().zip(source) {
                *result = $function(x);
            }
        };
    }
    match function {
        Unary::Sigmoid => vector::apply(isa, Sigmoid, source, target),
        Unary::Tanh => vector::apply(isa, Tanh, source, target),
        Unary::Exp => vector::apply(isa, rten_vecmath::Exp::default(), source, target),
        Unary::Erf => vector::apply(isa, Erf, source, target),
        Unary::Log => vector::apply(isa, rten_vecmath::Ln::default(), source, target),
        Unary::Softplus => vector::apply(isa, rten_vecmath::Softplus {}, source, target),
        Unary::Sin if are_small_angles(source) => vector::sines::<0>(source, target),
        Unary::Cos if are_small_angles(source) => vector::sines::<1>(source, target),
        Unary::Relu => each!(|x: f32| if x < 0.0 { 0.0 } else { x }),
        Unary::Sqrt => each!(f32::sqrt),
        Unary::Round => each!(f32::round_ties_even),
        Unary::Floor => each!(f32::floor),
        Unary::Neg => each!(|x: f32| -x),
        Unary::Abs => each!(f32::abs),
        _ => each!(|x: f32| real_function(function, x.into()) as f32),
    }
}
