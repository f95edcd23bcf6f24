//! Recognises an index that is a loop's trip number, through all that exporters wrap it in.

use unspool_ir::{Binary, DType, Graph, Node, Op, ValueId};

/// Bounds the search, which may branch.
const MAX_VALUES: usize = 200;

/// What every element of an integer tensor is.
#[derive(Clone, Copy, PartialEq)]
enum Index {
    Trip,
    Zero,
}

/// Whether every element of `value` is `trip`.
pub(super) fn is_trip(graph: &Graph, trip: ValueId, value: ValueId) -> bool {
    let mut search = Search {
        graph,
        trip,
        budget: MAX_VALUES,
    };
    search.index(value) == Some(Index::Trip)
}

struct Search<'g> {
    graph: &'g Graph,
    trip: ValueId,
    /// The values that it may still look at.
    budget: usize,
}

impl Search<'_> {
    fn index(&mut self, value: ValueId) -> Option<Index> {
        self.budget = self.budget.checked_sub(1)?;
        if value == self.trip {
            return Some(Index::Trip);
        }
        let node = self.graph.definition(value)?;
        match (&node.op, &node.inputs[..]) {
            (Op::Constant(constant), _) => {
                let elements = constant.tensor.to_vec::<f64>();
                elements.iter().all(|&it| it == 0.0).then_some(Index::Zero)
            }
            (
                Op::Squeeze(_)
                | Op::Unsqueeze(_)
                | Op::Reshape
                | Op::Expand
                | Op::Transpose(_)
                | Op::Cast(DType::I32 | DType::I64),
                &[x, ..],
            ) => self.index(x),
            (&Op::Gather(axis), &[table, picks]) => match self.graph.definition(table) {
                Some(Node { op: Op::Iota, .. }) => self.index(picks),
                Some(joined) if joined.op == Op::Concat(axis) => {
                    self.index(self.column(joined, axis, picks)?)
                }
                _ => self.index(table),
            },
            (Op::Binary(Binary::Add), &[a, b]) => match (self.index(a)?, self.index(b)?) {
                (Index::Zero, other) | (other, Index::Zero) => Some(other),
                (Index::Trip, Index::Trip) => None,
            },
            (Op::Binary(Binary::Mul), &[a, b]) => {
                let mut factors = [a, b].into_iter().filter_map(|it| self.index(it));
                factors.find(|&factor| factor == Index::Zero)
            }
            // Neither is negative, so counting from the end does not apply.
            (Op::Select, &[condition, _, otherwise]) => {
                let test = self.graph.definition(condition)?;
                let is_sign_test = test.op == Op::Binary(Binary::Less)
                    && self.index(test.inputs[0]).is_some()
                    && self.index(test.inputs[1]) == Some(Index::Zero);
                self.index(otherwise).filter(|_| is_sign_test)
            }
            _ => None,
        }
    }

    /// The part of a concat of single columns that a constant picks.
    fn column(&self, joined: &Node, axis: usize, pick: ValueId) -> Option<ValueId> {
        let parts = &joined.inputs;
        let are_single = parts.iter().all(|&it| self.graph.shape(it)[axis].is(1));
        let at = usize::try_from(self.graph.integer(pick)?).ok()?;
        parts.get(at).copied().filter(|_| are_single)
    }
}
