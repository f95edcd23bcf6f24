//! Local rewrites, all applied in one walk. Each rule sees a node whose operands are already simplified.

mod cheaper;
mod fold;
mod identities;
mod views;

use std::collections::HashMap;

use unspool_ir::internal::VarInternals;
use unspool_ir::{
    DType, Dim, Draft, Graph, LoopInputs, LoopParts, Node, Op, Pass, Result, Rewriter, ValueId,
    Var, rewrite,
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
            Op::If => match draft.content(inputs[0]).fixed() {
                Some(taken) if self.folder.is_some() => {
                    rewriter.inline(self, node.side(taken != 0), &[])
                }
                _ => rewriter.copy(self, node, inputs),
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
                Rule::Transposes => views::merge_transposes(draft, op, inputs),
                Rule::Products => {
                    views::merge_rows(draft, op, inputs);
                    views::fold_transposes(draft, op, inputs);
                }
                Rule::Expands if op.is_elementwise() => views::drop_expands(draft, inputs),
                Rule::Identities => identities::absorb(draft, op, inputs),
                Rule::Cheaper => cheaper::absorb(draft, op, inputs),
                Rule::Expands | Rule::Fold | Rule::FoldKeepingNames | Rule::Repeats => {}
            }
        }
    }

    /// Adds `op` in place of `node`, unless an earlier or a simpler value will do.
    fn emit<'g>(
        &mut self,
        draft: &'g Draft,
        node: &Node,
        op: Op,
        inputs: &[Var<'g>],
    ) -> Vec<Var<'g>> {
        let merges = self.rules.contains(&Rule::Repeats);
        let key = (op, inputs.iter().map(|&input| input.value_id()).collect());
        if let Some(earlier) = self.seen.get(&key)
            && earlier.iter().all(|&id| draft.is_visible(id))
        {
            return earlier.iter().map(|&id| draft.var(id)).collect();
        }
        // The node is added even if it is then replaced, so that the type rule checks it.
        let op = &key.0;
        let mut outputs = draft.apply_many(op.clone(), inputs);
        if draft.has_failed() {
            return outputs;
        }
        if let Some(simpler) = self.simpler(node, op, inputs, &outputs) {
            outputs = simpler;
        } else if merges {
            outputs[0] = self.equal_scalar(draft, outputs[0]);
        }
        if merges {
            let ids = outputs.iter().map(|&output| output.value_id());
            self.seen.insert(key, ids.collect());
        }
        outputs
    }

    /// The operand or the constants that the `outputs` of `op` are equal to.
    fn simpler<'g>(
        &mut self,
        node: &Node,
        op: &Op,
        inputs: &[Var<'g>],
        outputs: &[Var<'g>],
    ) -> Option<Vec<Var<'g>>> {
        let rule = if matches!(op, Op::Transpose(_)) {
            Rule::Transposes
        } else {
            Rule::Identities
        };
        if self.rules.contains(&rule)
            && let Some(same) = identities::same_as(op, inputs, outputs[0])
        {
            return Some(vec![same]);
        }
        self.folder.as_mut()?.fold(node, op, inputs, outputs)
    }

    /// An earlier scalar that is known to equal `value`, or else `value`.
    fn equal_scalar<'g>(&mut self, draft: &'g Draft, value: Var<'g>) -> Var<'g> {
        let content = draft.content(value);
        if value.dtype() != DType::I64 || !matches!(content, Dim::Symbolic(_)) {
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
        // Puts the unchanged values back among `some`. What is collected follows them as it is.
        let restore = |some: &[Var<'g>]| {
            let mut some = some.iter().copied();
            let mut all = Vec::new();
            for (at, &first) in initial.iter().enumerate() {
                all.extend(if changes(at) {
                    some.next()
                } else {
                    Some(first)
                });
            }
            all.extend(some);
            all
        };
        let body = |trip, carried: &[Var<'g>]| {
            let mut next = rewriter.inline_trip(self, parts, trip, &restore(carried));
            next.carried = changing(&next.carried);
            next
        };
        let draft = rewriter.draft;
        restore(&draft.repeat(given.max_trips, given.condition, &changing(initial), body))
    }
}
