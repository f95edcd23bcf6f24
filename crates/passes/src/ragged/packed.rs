//! Runs packed sequences as the rows that they stand for.

use std::collections::HashMap;
use std::rc::Rc;

use unspool_ir::internal::VarInternals;
use unspool_ir::{
    AxisUse, Graph, Node, Op, Pass, Recurrent, RecurrentOperands, Rewriter, Type, ValueId, Var,
    error, rewrite,
};

use crate::batch::{Layout, Rows};
use crate::lengths::{checked_lengths, longest, valid_steps, within_total};
use crate::remove_dead;

/// Replaces each packed value by its rows, `[rows, 1, ...]`. The graph must have no tuples or lists,
/// and be one whose packs cancel. It is `None` if it mixes packed values in a way that only their
/// padded forms can follow.
pub fn packs_to_rows(graph: &Graph) -> Option<Graph> {
    let rows = rewrite(graph, &mut Packs(HashMap::new()));
    remove_dead(&rows.ok()?).ok()
}

/// What a packed value was made from, in the new graph.
#[derive(Clone, Copy, PartialEq)]
struct Packed {
    padded: ValueId,
    /// As they were given, which tells packings apart.
    given_lengths: ValueId,
    lengths: ValueId,
    total: ValueId,
}

/// By the source's value.
struct Packs(HashMap<ValueId, Packed>);

impl Packed {
    fn layout<'g>(self, rewriter: &Rewriter<'g>) -> Rc<Layout<'g>> {
        Layout::compact(
            rewriter.draft.var(self.lengths),
            rewriter.draft.var(self.total),
        )
    }
}

impl Packs {
    fn pack<'g>(&mut self, node: &Node, [x, given]: [Var<'g>; 2]) -> Var<'g> {
        let lengths = checked_lengths(given.reshape([x.size(1)]), x.size(0));
        let layout = Layout::compact(lengths, lengths.sum(0));
        let packed = Packed {
            padded: x.value_id(),
            given_lengths: given.value_id(),
            lengths: lengths.value_id(),
            total: layout.total.value_id(),
        };
        self.0.insert(node.outputs[0], packed);
        let tables = layout.tables();
        x.flatten(0, 1)
            .gather(0, tables.positions * x.size(1) + tables.owners)
            .unsqueeze(1)
    }

    fn unpack<'g>(rewriter: &Rewriter<'g>, packed: Packed, inputs: &[Var<'g>]) -> Vec<Var<'g>> {
        let layout = packed.layout(rewriter);
        let lengths = layout.lengths;
        let mut rows = Rows {
            data: inputs[0].squeeze(1),
            axis: 0,
            layout,
        }
        .never_empty();
        let size = inputs.get(2).copied().unwrap_or_else(|| longest(lengths));
        rows.data = within_total(rows.data, lengths, size);
        let padded = rows.padded(size).transpose(0, 1);
        vec![
            valid_steps(padded, lengths).select(padded, inputs[1]),
            lengths,
        ]
    }

    fn operator<'g>(
        &mut self,
        rewriter: &Rewriter<'g>,
        node: &Node,
        packed: Packed,
        inputs: &[Var<'g>],
    ) -> Option<Vec<Var<'g>>> {
        let (graph, draft) = (rewriter.source, rewriter.draft);
        self.0.insert(node.outputs[0], packed);
        if let Op::Recurrent(layer) = &node.op {
            let lengths = Some(draft.var(packed.lengths));
            let joined = Recurrent {
                joined: true,
                ..(**layer).clone()
            };
            return Some(draft.recurrent(
                &joined,
                RecurrentOperands {
                    lengths,
                    ..layer.operands(inputs)
                },
            ));
        }
        // Rows have no axis of sequences for another packing, or for a plain tensor, to line up with.
        let fits = |(operand, input): (usize, &ValueId)| match self.0.get(input) {
            Some(other) => other.given_lengths == packed.given_lengths,
            None => {
                let by_sequence = |axis| graph.axis_use(node, operand, axis) == AxisUse::Kept(1);
                !(0..graph.shape(*input).len()).any(by_sequence)
            }
        };
        if !node.inputs.iter().enumerate().all(fits) {
            return None;
        }
        let mut operands = inputs.to_vec();
        if matches!(node.op, Op::Reshape | Op::Expand) {
            operands[1..3].copy_from_slice(&[inputs[0].size(0), draft.int(1)]);
        }
        Some(draft.apply_many(node.op.clone(), &operands))
    }
}

impl Pass for Packs {
    fn node<'g>(
        &mut self,
        rewriter: &Rewriter<'g>,
        node: &'g Node,
        inputs: &[Var<'g>],
    ) -> Vec<Var<'g>> {
        let draft = rewriter.draft;
        let is_packed = |value: &ValueId| matches!(rewriter.source.ty(*value), Type::Packed(_));
        let first = node.inputs.iter().find(|input| is_packed(input));
        let outputs = match (&node.op, first.and_then(|input| self.0.get(input).copied())) {
            (Op::Pack, _) => Some(vec![self.pack(node, [inputs[0], inputs[1]])]),
            (_, None) => Some(rewriter.copy(self, node, inputs)),
            (Op::Size(axis @ 0..2), Some(packed)) => {
                Some(vec![draft.var(packed.padded).size(*axis)])
            }
            (Op::Size(axis), Some(_)) => Some(vec![inputs[0].size(*axis)]),
            (Op::Unpack, Some(packed)) => Some(Self::unpack(rewriter, packed, inputs)),
            (Op::Loop, Some(_)) => None,
            (_, Some(packed)) => self.operator(rewriter, node, packed, inputs),
        };
        outputs
            .unwrap_or_else(|| vec![draft.fail(error!(Unsupported, "this needs the padded form"))])
    }
}
