//! Turns shape vectors into scalars, by following each element back through the operators that made the vector.
//!
//! `Concat(Gather(Shape(x), 0), [-1])` becomes `Size(x, 0)` and the constant -1, and the vector itself is then dead.

use std::cell::RefCell;
use std::collections::HashMap;

use unspool_ir::internal::{TensorInternals, VarInternals};
use unspool_ir::{DType, Draft, Lanes, Layout, Op, Shape, Tensor, ValueId, Var, resolve_index};
use unspool_oracle::evaluate;

/// Longer tensors are data, not shapes.
const MAX_ELEMENTS: usize = 64;
/// Bounds the recursion. Past it an element is read when the model runs.
const MAX_DEPTH: usize = 48;

pub(crate) struct Elements<'g> {
    draft: &'g Draft,
    known: RefCell<HashMap<(ValueId, usize), ValueId>>,
}

impl<'g> Elements<'g> {
    pub fn new(draft: &'g Draft) -> Self {
        Self {
            draft,
            known: RefCell::default(),
        }
    }

    /// The element at a row-major position, as a scalar.
    pub fn get(&self, tensor: Var<'g>, position: usize) -> Var<'g> {
        self.follow(tensor, position, MAX_DEPTH)
    }

    fn follow(&self, tensor: Var<'g>, position: usize, depth: usize) -> Var<'g> {
        let key = (tensor.value_id(), position);
        if let Some(&known) = self
            .known
            .borrow()
            .get(&key)
            .filter(|&&known| self.draft.is_visible(known))
        {
            return self.draft.var(known);
        }
        let element = depth
            .checked_sub(1)
            .and_then(|depth| self.through_definition(tensor, position, depth));
        let element = element.unwrap_or_else(|| match tensor.rank() {
            0 => tensor,
            rank => tensor.flatten(0, rank - 1).gather(0, position),
        });
        self.known.borrow_mut().extend([
            (key, element.value_id()),
            ((element.value_id(), 0), element.value_id()),
        ]);
        element
    }

    fn small_shape(&self, tensor: Var<'g>) -> Option<Shape> {
        let shape = self.draft.ty(tensor).tensor()?.sizes()?;
        shape
            .iter()
            .try_fold(1_usize, |count, &size| count.checked_mul(size.max(1)))
            .filter(|&count| count <= MAX_ELEMENTS)?;
        Some(shape)
    }

    fn through_definition(
        &self,
        tensor: Var<'g>,
        position: usize,
        depth: usize,
    ) -> Option<Var<'g>> {
        let (op, inputs) = self.draft.definition(tensor)?;
        if let Op::Constant(constant) = &op {
            let element = Layout {
                offset: position,
                ..Layout::dense(&[])
            };
            return (position < constant.tensor.len())
                .then(|| self.draft.constant(element.read(&constant.tensor)));
        }
        let shape = self
            .small_shape(tensor)
            .filter(|shape| position < shape.iter().product())?;
        let number = |operand: Var<'g>, at| {
            self.draft
                .as_constant(self.follow(operand, at, depth))?
                .tensor
                .single_integer()
        };
        let from = |operand, view: Layout| {
            Some(self.follow(operand, *view.positions().get(position)?, depth))
        };
        let layout = |operand| self.small_shape(operand).map(|shape| Layout::dense(&shape));
        match &op {
            Op::Iota => Some(self.draft.int(position as i64)),
            Op::Reshape | Op::Squeeze(_) | Op::Unsqueeze(_) => from(inputs[0], layout(inputs[0])?),
            Op::Transpose(_) | Op::Expand => {
                from(inputs[0], layout(inputs[0])?.view(&op, &shape, |_| 0)?)
            }
            Op::Slice(_) => {
                let bounds = [
                    0,
                    number(inputs[1], 0)?,
                    number(inputs[2], 0)?,
                    number(inputs[3], 0)?,
                ];
                from(
                    inputs[0],
                    layout(inputs[0])?.view(&op, &shape, |at| bounds[at])?,
                )
            }
            Op::Concat(0) => {
                let mut rest = position;
                for &part in &inputs {
                    match rest.checked_sub(layout(part)?.count()) {
                        Some(beyond) => rest = beyond,
                        None => return Some(self.follow(part, rest, depth)),
                    }
                }
                None
            }
            Op::Gather(0) if inputs[0].rank() == 1 => {
                let index =
                    resolve_index(number(inputs[1], position)?, layout(inputs[0])?.count()).ok()?;
                Some(self.follow(inputs[0], index, depth))
            }
            Op::Lanes(0, Lanes::Reduce(reduction)) if shape.len() == 1 => {
                let elements =
                    (0..layout(inputs[0])?.count()).map(|at| self.follow(inputs[0], at, depth));
                elements.reduce(|a, b| self.apply(Op::Binary(reduction.binary()), &[a, b]))
            }
            op if op.is_elementwise() => {
                let element_of = |&operand| from(operand, layout(operand)?.broadcast(&shape));
                let operands: Vec<_> = inputs.iter().map(element_of).collect::<Option<_>>()?;
                if self.would_only_repeat(&operands, &inputs) {
                    return Some(tensor);
                }
                Some(self.apply(op.clone(), &operands))
            }
            _ => None,
        }
    }

    /// Whether an operator on `operands` is the one that is there already, on `inputs`, and cannot be folded.
    fn would_only_repeat(&self, operands: &[Var<'g>], inputs: &[Var<'g>]) -> bool {
        let is_same = |(new, old): (&Var<'g>, &Var<'g>)| new.value_id() == old.value_id();
        let is_constant = |&operand: &Var<'g>| self.draft.as_constant(operand).is_some();
        operands.iter().zip(inputs).all(is_same) && !operands.iter().all(is_constant)
    }

    /// The size that `scalar` is a cast of. Keras computes its shapes in int32, which any size fits.
    fn size_in_int32(&self, scalar: Var<'g>) -> Option<Var<'g>> {
        let (Op::Cast(DType::I32), wide) = self.draft.definition(scalar)? else {
            return None;
        };
        matches!(self.draft.definition(wide[0])?.0, Op::Size(_)).then_some(wide[0])
    }

    /// Applies an elementwise operator to scalars, at once if they are constants.
    fn apply(&self, op: Op, operands: &[Var<'g>]) -> Var<'g> {
        let constants: Vec<Tensor> = operands
            .iter()
            .map_while(|&operand| Some(self.draft.as_constant(operand)?.tensor))
            .collect();
        if let (Op::Select, Some(condition)) = (&op, constants.first()) {
            let holds = condition.single_integer() == Some(1);
            return if holds { operands[1] } else { operands[2] };
        }
        if op == Op::Cast(DType::I64)
            && let Some(size) = self.size_in_int32(operands[0])
        {
            return size;
        }
        if constants.len() == operands.len()
            && let Ok(results) = evaluate(&op, &Vec::from_iter(&constants))
        {
            return self.draft.constant(results[0].clone());
        }
        self.draft.apply(op, operands)
    }
}
