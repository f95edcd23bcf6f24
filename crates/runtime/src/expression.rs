//! A fused group of elementwise operators, as a typed program for one element. The GPU prints it as
//! WGSL, and the CPU runs it over strips.

use std::fmt;

use smallvec::SmallVec;
use unspool_ir::{Binary, DType, Op, Unary};

/// Where a number comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Term {
    /// The sum of the product that the expression ends.
    Product,
    /// An element of one of the loaded tensors.
    Load(usize),
    /// One of the host's scalars.
    Scalar(usize),
    /// The result of an earlier line.
    Line(usize),
}

/// What a line computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Function {
    /// Of one operand.
    Unary(Unary),
    /// Of two operands of one type.
    Binary(Binary),
    /// Of a condition, the value if it is true, and the value if not.
    Select,
    /// To the line's type.
    Cast,
}

impl Function {
    /// The function of an elementwise operator.
    pub fn of(op: &Op) -> Option<Self> {
        match op {
            Op::Unary(function) => Some(Self::Unary(*function)),
            Op::Binary(function) => Some(Self::Binary(*function)),
            Op::Select => Some(Self::Select),
            Op::Cast(_) => Some(Self::Cast),
            _ => None,
        }
    }
}

/// One operator of an expression.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Line {
    /// What it computes.
    pub function: Function,
    /// What from.
    pub operands: SmallVec<[Term; 3]>,
    /// The type of the first operand.
    pub operand_dtype: DType,
    /// The type of the result. Integers wrap into it, and a cast to float16 rounds.
    pub dtype: DType,
}

impl Line {
    /// The type of the operand at a position.
    pub fn dtype_of(&self, position: usize) -> DType {
        if self.function == Function::Select && position > 0 {
            self.dtype
        } else {
            self.operand_dtype
        }
    }

    /// Whether a second operand of zero is an error.
    pub fn can_fail(&self) -> bool {
        let divides = matches!(self.function, Function::Binary(function) if function.divides());
        divides && self.operand_dtype.is_integer()
    }
}

/// What is computed for each element.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Expression {
    /// The type of each tensor that is read.
    pub loads: Vec<DType>,
    /// The type of each scalar from the host.
    pub scalars: Vec<DType>,
    /// In the order in which they run.
    pub lines: Vec<Line>,
    /// What each result is, and its type.
    pub stores: Vec<(Term, DType)>,
}

impl Expression {
    /// Whether a line [can fail](Line::can_fail).
    pub fn can_fail(&self) -> bool {
        self.lines.iter().any(Line::can_fail)
    }
}

impl fmt::Display for Term {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Product => f.write_str("product"),
            Self::Load(index) => write!(f, "x{index}"),
            Self::Scalar(index) => write!(f, "s{index}"),
            Self::Line(index) => write!(f, "v{index}"),
        }
    }
}

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self.function {
            Function::Unary(function) => Op::Unary(function).name(),
            Function::Binary(function) => Op::Binary(function).name(),
            Function::Select => Op::Select.name(),
            Function::Cast => self.dtype.to_string(),
        };
        let operands: Vec<_> = self.operands.iter().map(Term::to_string).collect();
        write!(f, "{name}({})", operands.join(", "))
    }
}

impl fmt::Display for Expression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, line) in self.lines.iter().enumerate() {
            write!(f, "{} = {line}; ", Term::Line(index))?;
        }
        let stores: Vec<_> = self
            .stores
            .iter()
            .map(|(term, _)| term.to_string())
            .collect();
        write!(f, "store {}", stores.join(", "))
    }
}
