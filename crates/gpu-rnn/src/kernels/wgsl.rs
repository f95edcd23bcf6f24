//! Prints the runtime's expressions as WGSL: calls of the functions in `floats.wgsl`,
//! `integers.wgsl` and `booleans.wgsl`. A function's name is a stem and its operands' class, as in
//! `add_float`.

use unspool_ir::internal::DTypeInternals;
use unspool_ir::{Activation, Binary, DType, Real, Reduction, Unary};
use unspool_runtime::{Expression, Function, Line, Term};
use unspool_shaders::Class;

use crate::device::elements::class;

fn unary_stem(function: Unary) -> &'static str {
    match function {
        Unary::Neg => "neg",
        Unary::Abs => "abs",
        Unary::Sign => "sign",
        Unary::Relu => "relu",
        Unary::Sqrt => "sqrt",
        Unary::Exp => "exp",
        Unary::Log => "log",
        Unary::Erf => "erf",
        Unary::Sin => "sin",
        Unary::Cos => "cos",
        Unary::Atan => "atan",
        Unary::Floor => "floor",
        Unary::Ceil => "ceil",
        Unary::Round => "round",
        Unary::RoundToBfloat => "round_to_bfloat",
        Unary::Sigmoid => "sigmoid",
        Unary::Tanh => "tanh",
        Unary::Softplus => "softplus",
        Unary::IsNan => "is_nan",
        Unary::Not => "not",
    }
}

fn binary_stem(function: Binary) -> &'static str {
    match function {
        Binary::Add => "add",
        Binary::Sub => "sub",
        Binary::Mul => "mul",
        Binary::Div => "div",
        Binary::Rem => "rem",
        Binary::Mod => "mod",
        Binary::Pow => "pow",
        Binary::Min => "min",
        Binary::Max => "max",
        Binary::Equal => "equal",
        Binary::Less => "less",
        Binary::LessOrEqual => "less_or_equal",
        Binary::And => "and",
        Binary::Or => "or",
        Binary::Xor => "xor",
        Binary::Draw => "draw",
        Binary::Byte => "byte",
    }
}

fn suffix(dtype: DType) -> &'static str {
    match class(dtype) {
        Class::Float => "float",
        Class::Int => "int",
        Class::Bool => "bool",
    }
}

/// The function that combines two elements.
pub fn combining(reduction: Reduction) -> Binary {
    match reduction {
        Reduction::Sum => Binary::Add,
        Reduction::Product => Binary::Mul,
        Reduction::Max => Binary::Max,
        Reduction::Min => Binary::Min,
    }
}

/// Its stem.
pub fn reduction_stem(reduction: Reduction) -> &'static str {
    binary_stem(combining(reduction))
}

/// The name that the templates give a term.
fn name(term: Term) -> String {
    match term {
        Term::Product => "product".into(),
        Term::Load(index) => format!("x{index}"),
        Term::Scalar(index) => format!("s{index}"),
        Term::Line(index) => format!("v{index}"),
    }
}

fn value(line: &Line) -> String {
    let operands: Vec<_> = line.operands.iter().copied().map(name).collect();
    let from = suffix(line.operand_dtype);
    let to = suffix(line.dtype);
    let call = |stem| format!("{stem}_{from}({})", operands.join(", "));
    let value = match line.function {
        Function::Select => {
            return format!(
                "select({}, {}, {} == 1u)",
                operands[2], operands[1], operands[0]
            );
        }
        Function::Cast if from == to => operands[0].clone(),
        Function::Cast => format!("{from}_to_{to}({})", operands[0]),
        Function::Unary(function) => call(unary_stem(function)),
        Function::Binary(function) => call(binary_stem(function)),
    };
    if line.function == Function::Cast && line.dtype == DType::F16 {
        format!("round_to_half({value})")
    } else {
        wrapped(value, line.dtype)
    }
}

/// A line that fails reports its own index.
fn statement(index: usize, line: &Line) -> String {
    let mut text = format!("let {} = {};", name(Term::Line(index)), value(line));
    if line.can_fail() {
        let divisor = name(line.operands[1]);
        text += &format!(" if int_is_zero({divisor}) {{ fail(Int({index}u, 0u)); }}");
    }
    text
}

/// An expression as the templates take it.
pub fn expression(expression: &Expression) -> unspool_shaders::Expression {
    let lines = expression.lines.iter().enumerate();
    let stores = expression.stores.iter();
    unspool_shaders::Expression {
        loads: expression.loads.iter().copied().map(class).collect(),
        scalars: expression.scalars.iter().copied().map(class).collect(),
        lines: lines.map(|(index, line)| statement(index, line)).collect(),
        stores: stores
            .map(|&(term, dtype)| (class(dtype), name(term)))
            .collect(),
        can_fail: expression.can_fail(),
    }
}

/// A function of floats, among which booleans are 0 and 1. A cast is one to a boolean.
pub fn on_floats(function: Function, operands: &[String]) -> String {
    let call = |stem| format!("{stem}_float({})", operands.join(", "));
    let first = &operands[0];
    match function {
        Function::Select => format!("select({}, {}, {first} != 0.0)", operands[2], operands[1]),
        Function::Cast => format!("f32(float_to_bool({first}))"),
        Function::Unary(Unary::Not) => format!("1.0 - {first}"),
        Function::Unary(function) => format!("f32({})", call(unary_stem(function))),
        Function::Binary(Binary::And) => call("mul"),
        Function::Binary(Binary::Or) => call("max"),
        Function::Binary(Binary::Xor) => format!("abs({})", call("sub")),
        Function::Binary(function) => format!("f32({})", call(binary_stem(function))),
    }
}

/// What a scatter makes of the element that is `held` and its `update`.
pub fn combination(reduction: Reduction, dtype: DType) -> String {
    let call = format!(
        "{}_{}(held, update)",
        reduction_stem(reduction),
        suffix(dtype)
    );
    wrapped(call, dtype)
}

/// Whether a type has fewer bits than the 64 in which kernels compute every integer.
pub fn is_narrow(dtype: DType) -> bool {
    dtype.is_integer() && dtype != DType::I64
}

/// Wraps an integer into the range of its type.
pub fn wrapped(value: String, dtype: DType) -> String {
    if !is_narrow(dtype) {
        return value;
    }
    let (least, greatest) = dtype.value_range();
    format!("wrap_int({value}, i32({least}), {}u)", greatest - least)
}

/// A number, to the bit.
pub fn literal(number: Real) -> String {
    format!("from_bits({}u)", number.0.to_bits())
}

/// A function as a WGSL expression of `x`.
pub fn activation(activation: Activation) -> String {
    match activation {
        Activation::Relu => "relu_float(x)".into(),
        Activation::Tanh => "tanh_float(x)".into(),
        Activation::Sigmoid => "sigmoid_float(x)".into(),
        Activation::Affine(a, b) => format!("{} * x + {}", literal(a), literal(b)),
        Activation::LeakyRelu(a) => format!("select(x, {} * x, x < 0.0)", literal(a)),
        Activation::ThresholdedRelu(a) => {
            format!("keep_nan(select(0.0, x, x > {}), x)", literal(a))
        }
        Activation::ScaledTanh(a, b) => format!("{} * tanh_float({} * x)", literal(a), literal(b)),
        Activation::HardSigmoid(a, b) => format!(
            "keep_nan(clamp({} * x + {}, 0.0, 1.0), x)",
            literal(a),
            literal(b)
        ),
        Activation::Elu(a) => format!("select(x, {} * (exp_float(x) - 1.0), x < 0.0)", literal(a)),
        Activation::Softsign => "x / (1.0 + abs(x))".into(),
        Activation::Softplus => "softplus_float(x)".into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(function: Function, operands: &[Term], operand_dtype: DType, dtype: DType) -> Line {
        Line {
            function,
            operands: operands.into(),
            operand_dtype,
            dtype,
        }
    }

    #[test]
    fn an_expression_wraps_rounds_and_reports_the_line_that_fails() {
        use DType::{Bool, F16, I8};
        use Term::{Line, Load, Product, Scalar};
        let printed = expression(&Expression {
            loads: vec![I8, Bool],
            scalars: vec![I8],
            lines: vec![
                line(Function::Select, &[Load(1), Load(0), Scalar(0)], Bool, I8),
                line(Function::Binary(Binary::Div), &[Load(0), Line(0)], I8, I8),
                line(Function::Cast, &[Line(1)], I8, F16),
                line(Function::Binary(Binary::Div), &[Product, Line(2)], F16, F16),
            ],
            stores: vec![(Line(3), F16)],
        });
        assert_eq!(
            printed.lines,
            [
                "let v0 = select(s0, x0, x1 == 1u);",
                "let v1 = wrap_int(div_int(x0, v0), i32(-128), 255u); \
                 if int_is_zero(v0) { fail(Int(1u, 0u)); }",
                "let v2 = round_to_half(int_to_float(v1));",
                "let v3 = div_float(product, v2);",
            ]
        );
        assert_eq!(printed.loads, [Class::Int, Class::Bool]);
        assert_eq!(printed.stores, [(Class::Float, "v3".into())]);
        assert!(printed.can_fail);
    }
}
