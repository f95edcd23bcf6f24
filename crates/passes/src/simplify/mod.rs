//! Local rewrites, all applied in one walk. Each rule sees a node whose operands are already simplified.

mod cheaper;
mod fold;
mod identities;

use std::collections::HashMap;

use unspool_ir::internal::VarInternals;
use unspool_ir::{
    Dim, Draft, Graph, LoopInputs, LoopParts, Node, Op, Pass, Result, Rewriter, Trip, ValueId, Var,
    rewrite,
};

use crate::remove_dead;
use fold::Folder;

/// One kind of local rewrite.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// Computes what follows from constants and fixed sizes, and takes the branches that those decide.
    Fold,
    /// Like `Fold`, but leaves named parameters as they are, unless a recurrent layer needs them rearranged.
    FoldKeepingNames,
    /// Computes each thing once.
    Repeats,
    /// Drops operators that change nothing, and carried values that a loop never changes.
    Identities,
    /// Merges consecutive transposes, and drops those that do nothing.
    Transposes,
    /// Folds transposes into the products that read them.
    Products,
    /// Drops an `Expand` that its consumer's broadcasting covers.
    Expands,
    /// Such as squaring by multiplying, and letting convolutions pad for themselves. For running only.
    Cheaper,
}

impl Rule {
    /// The rules that suit every graph.
    pub const STRUCTURAL: [Self; 5] = [
        Self::Repeats,
        Self::Identities,
        Self::Transposes,
        Self::Products,
        Self::Expands,
    ];
}

/// Applies `rules` in every block, then removes what they left unused.
pub fn simplify(graph: &Graph, rules: &[Rule]) -> Result<Graph> {
    let mut pass = Simplifier {
        rules,
        folder: Folder::new(graph, rules),
        seen: HashMap::new(),
        scalars: HashMap::new(),
    };
    remove_dead(&rewrite(graph, &mut pass)?)
}

struct Simplifier<'a> {
    rules: &'a [Rule],
    folder: Option<Folder>,
    /// The outputs of the latest node with this operator and these operands.
    seen: HashMap<(Op, Vec<ValueId>), Vec<ValueId>>,
    /// The latest int64 scalar with this content.
    scalars: HashMap<Dim, ValueId>,
}

impl Pass for Simplifier<'_> {
    fn node<'g>(
        &mut self,
        rewriter: &Rewriter<'g>,
        node: &'g Node,
        inputs: &[Var<'g>],
    ) -> Vec<Var<'g>> {
        let draft = rewriter.draft;
        match &node.op {
            Op::If => match draft
                .content(inputs[0])
                .fixed()
                .filter(|_| self.folder.is_some())
            {
                Some(taken) => rewriter.inline(self, node.side(taken != 0), &[]),
                None => rewriter.copy(self, node, inputs),
            },
            Op::Loop if self.rules.contains(&Rule::Identities) => {
                self.repeat(rewriter, node.loop_parts(), LoopInputs::new(inputs))
            }
            Op::Loop => rewriter.copy(self, node, inputs),
            op => {
                let (mut op, mut inputs) = (op.clone(), inputs.to_vec());
                self.absorb_operands(draft, &mut op, &mut inputs);
                self.emit(draft, node, op, &inputs)
            }
        }
    }
}

impl Simplifier<'_> {
    /// Lets an operator read past the operators that made its operands.
    fn absorb_operands<'g>(&self, draft: &'g Draft, op: &mut Op, inputs: &mut Vec<Var<'g>>) {
        for rule in self.rules {
            match rule {
                Rule::Transposes => merge_transposes(draft, op, inputs),
                Rule::Products => {
                    merge_rows(draft, op, inputs);
                    fold_transposes(draft, op, inputs);
                }
                Rule::Expands if op.is_elementwise() => drop_expands(draft, inputs),
                Rule::Identities => identities::absorb(draft, op, inputs),
                Rule::Cheaper => cheaper::absorb(draft, op, inputs),
                Rule::Expands | Rule::Fold | Rule::FoldKeepingNames | Rule::Repeats => {}
            }
        }
    }

    fn emit<'g>(
        &mut self,
        draft: &'g Draft,
        node: &Node,
        op: Op,
        inputs: &[Var<'g>],
    ) -> Vec<Var<'g>> {
        let merges = self.rules.contains(&Rule::Repeats);
        let key = (op, inputs.iter().map(|&input| input.value_id()).collect());
        if let Some(earlier) = self
            .seen
            .get(&key)
            .filter(|earlier| earlier.iter().all(|&id| draft.is_visible(id)))
        {
            return earlier.iter().map(|&id| draft.var(id)).collect();
        }
        // The node is added even if it is then replaced, so that the type rule checks it.
        let op = &key.0;
        let mut outputs = draft.apply_many(op.clone(), inputs);
        if draft.has_failed() {
            return outputs;
        }
        let rule = if matches!(op, Op::Transpose(_)) {
            Rule::Transposes
        } else {
            Rule::Identities
        };
        if let Some(same) = self
            .rules
            .contains(&rule)
            .then(|| identities::same_as(op, inputs, outputs[0]))
            .flatten()
        {
            outputs = vec![same];
        } else if let Some(folded) = self
            .folder
            .as_mut()
            .and_then(|folder| folder.fold(node, op, inputs, &outputs))
        {
            outputs = folded;
        } else if merges {
            outputs[0] = self.equal_scalar(draft, outputs[0]);
        }
        if merges {
            self.seen.insert(
                key,
                outputs.iter().map(|&output| output.value_id()).collect(),
            );
        }
        outputs
    }

    /// An earlier scalar that is known to equal `value`, or else `value`.
    fn equal_scalar<'g>(&mut self, draft: &'g Draft, value: Var<'g>) -> Var<'g> {
        let content = draft.content(value);
        if value.dtype() != unspool_ir::DType::I64 || !matches!(content, Dim::Symbolic(_)) {
            return value;
        }
        let itself = content
            .source()
            .map(|(id, _)| id)
            .filter(|&id| draft.content(draft.var(id)) == content);
        let earlier = itself.or_else(|| self.scalars.get(&content).copied());
        match earlier.filter(|&id| draft.is_visible(id) && draft.var(id).dtype() == value.dtype()) {
            Some(earlier) => draft.var(earlier),
            None => {
                self.scalars.insert(content, value.value_id());
                value
            }
        }
    }

    /// Copies a loop without the carried values that its body hands on unchanged.
    fn repeat<'g>(
        &mut self,
        rewriter: &Rewriter<'g>,
        parts: LoopParts<'g>,
        given: LoopInputs<Var<'g>>,
    ) -> Vec<Var<'g>> {
        let initial = given.initial;
        let changes = |at: usize| ![parts.params[at], parts.initial[at]].contains(&parts.next[at]);
        let changing = |all: &[Var<'g>]| {
            (0..all.len())
                .filter(|&at| changes(at))
                .map(|at| all[at])
                .collect::<Vec<_>>()
        };
        let restore = |some: &[Var<'g>]| {
            let mut some = some.iter().copied();
            let all = (0..initial.len()).filter_map(|at| {
                if changes(at) {
                    some.next()
                } else {
                    Some(initial[at])
                }
            });
            let all: Vec<_> = all.collect();
            all.into_iter().chain(some).collect::<Vec<_>>()
        };
        restore(&rewriter.draft.repeat(
            given.max_trips,
            given.condition,
            &changing(initial),
            |trip, carried| {
                let trip = rewriter.inline_trip(self, parts, trip, &restore(carried));
                Trip {
                    carried: changing(&trip.carried),
                    ..trip
                }
            },
        ))
    }
}

fn merge_transposes<'g>(draft: &'g Draft, op: &mut Op, inputs: &mut Vec<Var<'g>>) {
    if let Op::Transpose(outer) = op
        && let Some((Op::Transpose(inner), source)) = draft.definition(inputs[0])
    {
        outer.iter_mut().for_each(|axis| *axis = inner[*axis]);
        *inputs = source;
    }
}

/// A vector's product, once batched, is a stack of one-row matrices. Their rows are better off as one matrix.
fn merge_rows<'g>(draft: &'g Draft, op: &mut Op, inputs: &mut Vec<Var<'g>>) {
    if let Op::Squeeze(axis @ 1..) = *op
        && let Some((
            product @ Op::MatMul {
                transpose_a: false, ..
            },
            factors,
        )) = draft.definition(inputs[0])
        && let Some((Op::Unsqueeze(inserted), rows)) = draft.definition(factors[0])
        && (inserted, factors[0].rank(), factors[1].rank()) == (axis, axis + 2, 2)
    {
        (*op, *inputs) = (product, vec![rows[0], factors[1]]);
    }
}

fn fold_transposes<'g>(draft: &'g Draft, op: &mut Op, inputs: &mut [Var<'g>]) {
    let Op::MatMul {
        transpose_a,
        transpose_b,
    } = op
    else {
        return;
    };
    for (input, transposed) in inputs.iter_mut().zip([transpose_a, transpose_b]) {
        if let Some((Op::Transpose(order), source)) = draft.definition(*input)
            && let [outer @ .., row, column] = &order[..]
            && outer.iter().copied().eq(0..outer.len())
            && row > column
        {
            (*input, *transposed) = (source[0], !*transposed);
        }
    }
}

fn drop_expands<'g>(draft: &'g Draft, inputs: &mut [Var<'g>]) {
    for index in 0..inputs.len() {
        let Some((Op::Expand, source)) = draft.definition(inputs[index]) else {
            continue;
        };
        let wanted = draft.shape(inputs[index]);
        let shapes: Vec<_> = (0..inputs.len())
            .map(|at| draft.shape(if at == index { source[0] } else { inputs[at] }))
            .collect();
        let covered = |(back, dim): (usize, &Dim)| {
            shapes
                .iter()
                .any(|shape| shape.iter().rev().nth(back) == Some(dim))
        };
        if wanted.iter().rev().enumerate().all(covered) {
            inputs[index] = source[0];
        }
    }
}
