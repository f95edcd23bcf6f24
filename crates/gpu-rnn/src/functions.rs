//! Elementwise operators as calls of the WGSL functions in `floats.wgsl`, `integers.wgsl` and
//! `booleans.wgsl`. A function's name is a stem and its operands' class, as in `add_float`.

use unspool_ir::{Binary, DType, Op, Unary};
use unspool_shaders::Class;

use crate::memory::class;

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
        Unary::Floor => "floor",
        Unary::Ceil => "ceil",
        Unary::Round => "round",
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
    }
}

fn suffix(dtype: DType) -> &'static str {
    match class(dtype) {
        Class::Float => "float",
        Class::Int => "int",
        Class::Bool => "bool",
    }
}

/// An elementwise operator on these expressions. `from` is the first one's type, `to` the result's.
pub(crate) fn wgsl(op: &Op, operands: &[String], from: DType, to: DType) -> String {
    let call = |stem| format!("{stem}_{}({})", suffix(from), operands.join(", "));
    let value = match op {
        Op::Select => {
            return format!(
                "select({}, {}, {} == 1u)",
                operands[2], operands[1], operands[0]
            );
        }
        Op::Cast(_) if class(from) == class(to) => operands[0].clone(),
        Op::Cast(_) => format!("{}_to_{}({})", suffix(from), suffix(to), operands[0]),
        Op::Unary(function) => call(unary_stem(*function)),
        Op::Binary(function) => call(binary_stem(*function)),
        _ => unreachable!("{} is not elementwise", op.name()),
    };
    match to {
        DType::F16 if matches!(op, Op::Cast(_)) => format!("round_to_half({value})"),
        _ => wrapped(value, to),
    }
}

/// Wraps an integer into the range of its type.
pub(crate) fn wrapped(value: String, dtype: DType) -> String {
    if class(dtype) != Class::Int || dtype == DType::I64 {
        return value;
    }
    let (least, greatest) = dtype.integer_range();
    format!("wrap_int({value}, i32({least}), {}u)", greatest - least)
}
