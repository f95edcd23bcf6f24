//! Writes the WGSL that computes one element of a step's value, from whatever values are stored.
//!
//! No statement is written twice, and each goes into the outermost loop that has its operands. All
//! names are numbered here, so none comes from a model.

use std::collections::HashMap;
use std::fmt;

use unspool_ir::{Binary, DType, Layout, Real, Reduction, Stored, Tensor, Unary, coalesce};
use unspool_runtime::Function;

use super::batch::Operands;
use super::position::{Derived, Position, Variable};
use super::step::{Id, Source, Step};
use crate::kernels::weights::GROUPS_PER_PANEL;
use crate::kernels::wgsl;

/// The columns in a panel of the tiled product's sums.
pub(super) const PANEL_COLUMNS: usize = 4 * GROUPS_PER_PANEL;
/// The elements that a reduction takes in one trip of its loop.
const UNROLLED: usize = 4;

/// A float that has a name.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Number {
    id: usize,
    /// How many loops are around its definition.
    level: usize,
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "v{}", self.id)
    }
}

/// How a number came about.
#[derive(Clone)]
enum Origin {
    /// From no register.
    Free,
    Register,
    /// From operands of which at least one is not free.
    Applied(Function, Vec<Number>),
}

/// Where a stored value is read.
#[derive(Clone)]
pub(super) enum Home {
    /// Only these of its elements can be.
    Registers(HashMap<Position, Number>),
    /// In an array, from where this WGSL says.
    Memory(&'static str, String),
    /// In the sums of a tiled product, after this many rows of a panel for each sequence.
    Sums(usize),
    /// In `past`, which holds any four elements of products.
    Gates,
}

/// The body of a loop, or of the function.
struct Scope {
    lines: Vec<String>,
    /// How often a thread runs it in a step.
    repeats: usize,
}

/// What one thread does in a step.
#[derive(Clone, Copy, Default)]
pub(super) struct Work {
    pub statements: usize,
    /// Of all its loops, as the driver that caps them counts.
    pub trips: usize,
}

pub(super) struct Writer<'a> {
    step: &'a Step,
    pub operands: Operands,
    pub homes: HashMap<Id, Home>,
    /// The product and the position of each component of `past`.
    pub gates: Vec<(Id, Position)>,
    pub work: Work,
    /// A longer reduction is a loop.
    pub max_unrolled: usize,
    /// Writing is given up when this many numbers have names.
    max_numbers: usize,
    scopes: Vec<Scope>,
    /// The level at which `step` is defined.
    step_level: usize,
    origins: Vec<Origin>,
    /// `None` for those that the kernel counts.
    variables: Vec<Option<Derived>>,
    derived: HashMap<Derived, Variable>,
    numbers: HashMap<String, Number>,
    elements: HashMap<(Id, Position), Number>,
    /// Where each constant is among all.
    constants: HashMap<Id, usize>,
}

impl<'a> Writer<'a> {
    /// A writer for the body of a function that is given the step.
    pub fn new(step: &'a Step, operands: Operands, max_numbers: usize) -> Self {
        Self {
            step,
            operands,
            homes: HashMap::new(),
            gates: vec![],
            work: Work::default(),
            max_unrolled: usize::MAX,
            max_numbers,
            scopes: vec![Scope {
                lines: vec![],
                repeats: 1,
            }],
            step_level: 0,
            origins: vec![],
            variables: vec![],
            derived: HashMap::new(),
            numbers: HashMap::new(),
            elements: HashMap::new(),
            constants: HashMap::new(),
        }
    }

    /// Opens a loop over the steps, before which goes what is the same in all.
    pub fn begin_steps(&mut self) {
        self.step_level = self.open(1);
    }

    /// Ends the innermost loop, or else the function, after which another begins.
    pub fn take_lines(&mut self) -> Vec<String> {
        if self.scopes.len() > 1 {
            return self.scopes.pop().map_or(vec![], |scope| scope.lines);
        }
        self.derived.clear();
        self.numbers.clear();
        self.elements.clear();
        std::mem::take(&mut self.scopes[0].lines)
    }

    fn level(&self) -> usize {
        self.scopes.len() - 1
    }

    fn open(&mut self, trips: usize) -> usize {
        let reached = self.scopes[self.level()].repeats;
        self.work.trips += reached * (trips + 1);
        self.scopes.push(Scope {
            lines: vec![],
            repeats: reached * trips,
        });
        self.level()
    }

    fn write_at(&mut self, level: usize, line: String) {
        self.work.statements += self.scopes[level].repeats;
        self.scopes[level].lines.push(line);
    }

    pub fn write(&mut self, line: String) {
        self.write_at(self.level(), line);
    }

    fn variable(&mut self, size: usize, level: usize, derived: Option<Derived>) -> Variable {
        let id = self.variables.len();
        self.variables.push(derived);
        Variable { id, size, level }
    }

    /// A variable that a thread has from the start.
    pub fn given(&mut self, size: usize, value: &str) -> Variable {
        let variable = self.variable(size, 0, None);
        self.write_at(0, format!("let {variable} = {value};"));
        variable
    }

    /// The value of every variable, from those of the [given](Self::given) ones.
    pub fn variables_at(&self, given: &[usize]) -> Vec<usize> {
        let mut values = given.to_vec();
        for derived in self.variables.iter().flatten() {
            values.push(derived.at(&values));
        }
        values
    }

    /// A loop over the numbers below `size`, of which a thread takes at most `trips`.
    pub fn each(
        &mut self,
        size: usize,
        [first, stride]: [&str; 2],
        trips: usize,
        body: impl FnOnce(&mut Self, Position) -> Option<()>,
    ) -> Option<()> {
        let level = self.open(trips);
        let index = self.variable(size, level, None);
        body(self, index.into())?;
        let lines = self.take_lines();
        self.write(format!(
            "for (var {index} = {first}; {index} < {size}u; {index} += {stride}) {{"
        ));
        let around = &mut self.scopes[level - 1].lines;
        around.extend(lines.iter().map(|line| format!("    {line}")));
        around.push("}".into());
        Some(())
    }

    fn derive(&mut self, derived: Derived) -> Position {
        if let Some(&variable) = self.derived.get(&derived) {
            return variable.into();
        }
        let level = derived.source().level();
        let variable = self.variable(derived.size(), level, Some(derived.clone()));
        self.write_at(level, format!("let {variable} = {derived};"));
        self.derived.insert(derived, variable);
        variable.into()
    }

    /// The quotient and the remainder.
    fn divide(&mut self, position: &Position, divisor: usize) -> [Position; 2] {
        let [whole, rest] = position.split(divisor);
        if rest.bounds()[1] < divisor as isize {
            return [whole, rest];
        }
        let carried = self.derive(Derived::Quotient(rest.clone(), divisor));
        [
            whole.plus(&carried, 1),
            self.derive(Derived::Remainder(rest, divisor)),
        ]
    }

    /// Where an element of a view is in the value that it views.
    fn viewed(&mut self, position: &Position, layout: &Layout) -> Position {
        let mut layout = layout.clone();
        coalesce(std::slice::from_mut(&mut layout));
        let mut found = Position::from(layout.offset);
        let mut rest = position.clone();
        for axis in (0..layout.shape.len()).rev() {
            let [outer, own] = match axis {
                0 => [Position::default(), rest],
                _ => self.divide(&rest, layout.shape[axis]),
            };
            found = found.plus(&own, layout.strides[axis]);
            rest = outer;
        }
        found
    }

    fn name(&mut self, level: usize, origin: Origin) -> Number {
        let id = self.origins.len();
        self.origins.push(origin);
        Number { id, level }
    }

    /// A name for an element of a state, which the template defines in each step.
    pub fn register(&mut self) -> Number {
        self.name(self.step_level, Origin::Register)
    }

    fn define(&mut self, text: String, level: usize, origin: Origin) -> Number {
        if let Some(&number) = self.numbers.get(&text) {
            return number;
        }
        let number = self.name(level, origin);
        self.write_at(level, format!("let {number} = {text};"));
        self.numbers.insert(text, number);
        number
    }

    fn literal(&mut self, number: f32) -> Number {
        self.define(wgsl::literal(Real(number)), 0, Origin::Free)
    }

    fn is_free(&self, number: Number) -> bool {
        matches!(self.origins[number.id], Origin::Free)
    }

    fn apply(&mut self, function: Function, operands: Vec<Number>) -> Number {
        let level = operands.iter().map(|it| it.level).max().unwrap_or(0);
        // These functions have loops of their own.
        let trips = match function {
            Function::Binary(Binary::Pow) => 8,
            Function::Binary(Binary::Rem | Binary::Mod) => 33,
            _ => 0,
        };
        self.work.trips += trips * self.scopes[level].repeats;
        let names: Vec<_> = operands.iter().map(Number::to_string).collect();
        let origin = if operands.iter().all(|&it| self.is_free(it)) {
            Origin::Free
        } else {
            Origin::Applied(function, operands)
        };
        self.define(wgsl::on_floats(function, &names), level, origin)
    }

    /// Where a step's row of an operand starts, as WGSL. What is collected follows the sequences.
    pub fn row_start(operand: usize) -> String {
        format!("row_of({operand}u, sequence, step)")
    }

    /// One element of a value. `None` if a register lacks what it needs, or the kernel grows too long.
    pub fn element(&mut self, id: Id, position: &Position) -> Option<Number> {
        let key = (id, position.clone());
        if let Some(&number) = self.elements.get(&key) {
            return Some(number);
        }
        // Views and repeats name no number, but take time too.
        if self.origins.len() > self.max_numbers || self.elements.len() > 8 * self.max_numbers {
            return None;
        }
        let number = match self.homes.contains_key(&id) {
            true => self.load(id, position)?,
            false => self.compute(id, position)?,
        };
        self.elements.insert(key, number);
        Some(number)
    }

    fn load(&mut self, id: Id, position: &Position) -> Option<Number> {
        let text = match &self.homes[&id] {
            Home::Registers(registers) => return registers.get(position).copied(),
            Home::Memory(array, start) => format!("{array}[{start} + {position}]"),
            &Home::Sums(first) => self.sum(id, first, position)?,
            Home::Gates => {
                self.gates.push((id, position.clone()));
                format!("past.{}", "xyzw".chars().nth(self.gates.len() - 1)?)
            }
        };
        Some(self.define(text, position.level().max(self.step_level), Origin::Free))
    }

    /// An element of a product, where `sum_position` in `weights.wgsl` has put it.
    fn sum(&mut self, id: Id, first: usize, position: &Position) -> Option<String> {
        let product = self.step.product(id)?;
        let panels = product.columns.div_ceil(PANEL_COLUMNS);
        let (mut matrix, mut row) = (Position::default(), Position::default());
        let mut column = position.clone();
        if product.matrices * product.rows > 1 {
            [row, column] = self.divide(position, product.columns);
            [matrix, row] = self.divide(&row, product.rows);
        }
        let [panel, column] = self.divide(&column, PANEL_COLUMNS);
        let rows_before = panel.plus(&matrix, panels as isize).times(product.rows);
        let outer = rows_before.shifted(first as isize).times(PANEL_COLUMNS);
        let inner = column.plus(&row, PANEL_COLUMNS as isize);
        let each = product.rows * PANEL_COLUMNS;
        Some(format!(
            "sums[p.sequences * ({outer}) + rank * {each}u + {inner}]"
        ))
    }

    fn constant(&mut self, id: Id, tensor: &Tensor, position: &Position) -> Number {
        if tensor.len() == 1 {
            return self.literal(f32::view(&tensor.cast(DType::F32))[0]);
        }
        let place = || self.operands.add_constant(tensor);
        let start = *self.constants.entry(id).or_insert_with(place);
        let text = format!("constants[{}]", position.clone().shifted(start as isize));
        self.define(text, position.level(), Origin::Free)
    }

    fn compute(&mut self, id: Id, position: &Position) -> Option<Number> {
        let step = self.step;
        Some(match &step.values[id].source {
            Source::State(state) => {
                let offset = step.states[*state].offset;
                let text = format!("held(sequence, {offset}u + {position})");
                self.define(text, position.level(), Origin::Free)
            }
            &Source::Row(row) => {
                let buffer = self.operands.row_buffers[row];
                let text = format!("rows{buffer}[{} + {position}]", Self::row_start(row));
                self.define(text, position.level().max(self.step_level), Origin::Free)
            }
            Source::Constant(tensor) => self.constant(id, tensor, position),
            Source::View(x, layout) => {
                let position = self.viewed(position, layout);
                self.element(*x, &position)?
            }
            Source::Copy(x) => self.element(*x, position)?,
            Source::Product(product) => self.element(product.plain, position)?,
            Source::Map(function, operands) => {
                let mut numbers = Vec::new();
                for &operand in operands {
                    numbers.push(self.element(operand, position)?);
                }
                self.apply(*function, numbers)
            }
            &Source::Reduce(reduction, x, length) => {
                self.reduce(reduction, x, &position.times(length), length)?
            }
            Source::Concat(parts) => self.concat(parts, position)?,
        })
    }

    /// Combines `length` elements of a value, from `first` on.
    fn reduce(
        &mut self,
        reduction: Reduction,
        x: Id,
        first: &Position,
        length: usize,
    ) -> Option<Number> {
        let function = Function::Binary(wgsl::combining(reduction));
        let trips = match length > self.max_unrolled {
            true => (length - 1) / UNROLLED,
            false => 0,
        };
        let leading = length - trips * UNROLLED;
        let mut total = self.element(x, first)?;
        for index in 1..leading {
            let next = self.element(x, &first.clone().shifted(index as isize))?;
            total = self.apply(function, vec![total, next]);
        }
        if trips == 0 {
            return Some(total);
        }
        let running = self.name(self.level(), Origin::Free);
        self.write(format!("var {running} = {total};"));
        self.each(trips, ["0u", "1u"], trips, |writer, trip| {
            let start = first.clone().plus(&trip, UNROLLED as isize);
            let part = writer.reduce(reduction, x, &start.shifted(leading as isize), UNROLLED)?;
            let total = wgsl::on_floats(function, &[running, part].map(|it| it.to_string()));
            writer.write(format!("{running} = {total};"));
            Some(())
        })?;
        Some(running)
    }

    /// Reads every part that the position may be in, as near to it as that has an element.
    fn concat(&mut self, parts: &[(Id, usize)], position: &Position) -> Option<Number> {
        let [outer, inner] = self.divide(position, parts.iter().map(|part| part.1).sum());
        let [least, most] = inner.bounds().map(|bound| bound as usize);
        let mut found: Option<Number> = None;
        let mut end = 0;
        for &(part, run) in parts {
            let first = end;
            end += run;
            if end <= least || first > most {
                continue;
            }
            let own = match first <= least && most < end {
                true => inner.clone().shifted(-(first as isize)),
                false => self.derive(Derived::Within(inner.clone(), [first, end - 1])),
            };
            let number = self.element(part, &own.plus(&outer, run as isize))?;
            let Some(earlier) = found.replace(number) else {
                continue;
            };
            let text = format!("f32({inner} >= {first}u)");
            let is_reached = self.define(text, inner.level(), Origin::Free);
            found = Some(self.apply(Function::Select, vec![is_reached, number, earlier]));
        }
        found
    }

    /// If `x` is a factor times `register` plus an offset, and no register decides those: the factor.
    pub fn slope(&mut self, x: Number, register: Number) -> Option<Number> {
        let mut known = HashMap::from([(register, self.literal(1.0))]);
        self.slope_from(x, &mut known)
    }

    fn slope_from(&mut self, x: Number, known: &mut HashMap<Number, Number>) -> Option<Number> {
        if let Some(&slope) = known.get(&x) {
            return Some(slope);
        }
        let (function, mut operands) = match self.origins[x.id].clone() {
            Origin::Free => return Some(self.literal(0.0)),
            Origin::Register => return None,
            Origin::Applied(function, operands) => (function, operands),
        };
        let is_free = |at: usize| self.is_free(operands[at]);
        let linear = match function {
            Function::Binary(Binary::Add | Binary::Sub) => 0..2,
            Function::Unary(Unary::Neg) => 0..1,
            Function::Binary(Binary::Mul | Binary::Div) if is_free(1) => 0..1,
            Function::Binary(Binary::Mul) if is_free(0) => 1..2,
            Function::Select if is_free(0) => 1..3,
            _ => return None,
        };
        for operand in &mut operands[linear] {
            *operand = self.slope_from(*operand, known)?;
        }
        let slope = self.apply(function, operands);
        known.insert(x, slope);
        Some(slope)
    }
}
