//! Casts, selections, and functions of one or two elements.

use unspool_ir::{Binary, DRAWN_BITS, DType, Unary};
use unspool_onnx_proto::DataType;

use crate::messages::Setting::{Float, Int};
use crate::messages::data_type;
use crate::writer::Writer;

impl Writer<'_> {
    pub fn cast(&mut self, x: &str, dtype: DType) -> String {
        self.add_with("Cast", &[x], vec![("to", Int(data_type(dtype).into()))])
    }

    pub fn unary(&mut self, function: Unary, x: &str, dtype: DType) -> String {
        let op_type = match function {
            Unary::Relu if dtype.is_integer() => {
                let zero = self.number(dtype, 0);
                return self.add("Max", &[x, &zero]);
            }
            Unary::RoundToBfloat => {
                let narrow =
                    self.add_with("Cast", &[x], vec![("to", Int(DataType::Bfloat16 as i64))]);
                return self.cast(&narrow, dtype);
            }
            Unary::Neg => "Neg",
            Unary::Abs => "Abs",
            Unary::Sign => "Sign",
            Unary::Relu => "Relu",
            Unary::Sqrt => "Sqrt",
            Unary::Exp => "Exp",
            Unary::Log => "Log",
            Unary::Erf => "Erf",
            Unary::Sin => "Sin",
            Unary::Cos => "Cos",
            Unary::Atan => "Atan",
            Unary::Floor => "Floor",
            Unary::Ceil => "Ceil",
            Unary::Round => "Round",
            Unary::Sigmoid => "Sigmoid",
            Unary::Tanh => "Tanh",
            Unary::Softplus => "Softplus",
            Unary::IsNan => "IsNaN",
            Unary::Not => "Not",
        };
        self.add_with(op_type, &[x], vec![])
    }

    pub fn binary(&mut self, function: Binary, a: &str, b: &str, dtype: DType) -> String {
        let op_type = match function {
            Binary::Rem => return self.remainder(a, b, dtype),
            Binary::Mod if dtype.is_float() => return self.float_modulo(a, b, dtype),
            Binary::Byte => unreachable!("only a graph for running looks into words"),
            Binary::Draw => return self.draw(a, b),
            Binary::Add => "Add",
            Binary::Sub => "Sub",
            Binary::Mul => "Mul",
            Binary::Div => "Div",
            Binary::Mod => "Mod",
            Binary::Pow => "Pow",
            Binary::Min => "Min",
            Binary::Max => "Max",
            Binary::Equal => "Equal",
            Binary::Less => "Less",
            Binary::LessOrEqual => "LessOrEqual",
            Binary::And => "And",
            Binary::Or => "Or",
            Binary::Xor => "Xor",
        };
        self.add_with(op_type, &[a, b], vec![])
    }

    /// Random numbers from the runtime's own generator. The operands give only the shape.
    fn draw(&mut self, key: &str, counter: &str) -> String {
        let like = self.add("Add", &[key, counter]);
        let like = self.cast(&like, DType::F32);
        let settings = vec![("high", Float((1 << DRAWN_BITS) as f32))];
        let numbers = self.add_with("RandomUniformLike", &[&like], settings);
        self.cast(&numbers, DType::I64)
    }

    /// With the sign of the dividend.
    fn remainder(&mut self, a: &str, b: &str, dtype: DType) -> String {
        if dtype.is_float() {
            return self.add_with("Mod", &[a, b], vec![("fmod", Int(1))]);
        }
        let quotient = self.add("Div", &[a, b]);
        let whole = self.add("Mul", &[&quotient, b]);
        self.add("Sub", &[a, &whole])
    }

    /// With the sign of the divisor, which ONNX has only for integers.
    fn float_modulo(&mut self, a: &str, b: &str, dtype: DType) -> String {
        let rest = self.remainder(a, b, dtype);
        let zero = self.number(dtype, 0);
        let direction = self.add("Sign", &[b]);
        let signed = self.add("Mul", &[&rest, &direction]);
        let is_opposite = self.add("Less", &[&signed, &zero]);
        let shifted = self.add("Add", &[&rest, b]);
        self.add("Where", &[&is_opposite, &shifted, &rest])
    }

    pub fn select(&mut self, condition: &str, yes: &str, no: &str, dtype: DType) -> String {
        if dtype != DType::Bool {
            return self.add("Where", &[condition, yes, no]);
        }
        // ONNX Runtime has no boolean Where.
        let otherwise = self.add("Not", &[condition]);
        let yes = self.add("And", &[condition, yes]);
        let no = self.add("And", &[&otherwise, no]);
        self.add("Or", &[&yes, &no])
    }
}
