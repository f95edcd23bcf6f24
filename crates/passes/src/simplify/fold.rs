//! Constant folding, within the limits on how much it may add to a model.

use unspool_ir::internal::TensorInternals;
use unspool_ir::limits::{MAX_FOLDED_BYTES, MAX_TOTAL_FOLDED_BYTES, checked_len};
use unspool_ir::{Constant, Draft, Graph, Narrow, Node, Op, Tensor, Type, ValueId, Var};

use super::Rule;
use crate::dead::live_values;

/// The plain kernels are slow, so a larger product of constants is left to the runtime.
const MAX_FOLDED_MULTIPLICATIONS: usize = 1 << 26;

/// Whether a node of constant operands, with `count` elements in its result, is better not folded.
#[deny(clippy::wildcard_enum_match_arm)]
fn is_left_to_runtime(op: &Op, count: usize, operands: &[&Tensor]) -> bool {
    match op {
        Op::MatMul { .. } => count.saturating_mul(operands[0].len()) > MAX_FOLDED_MULTIPLICATIONS,
        Op::Conv { .. } | Op::Pool { .. } | Op::Recurrent(_) | Op::Scan(_) | Op::Seed => true,
        // As a constant it would no longer be known for a placeholder.
        Op::Undefined { .. } => true,
        Op::Constant(_)
        | Op::Check(_)
        | Op::Size(_)
        | Op::Rank
        | Op::AssumeRank(_)
        | Op::Iota
        | Op::Unary(_)
        | Op::Binary(_)
        | Op::Select
        | Op::Cast(_)
        | Op::Reshape
        | Op::Squeeze(_)
        | Op::Unsqueeze(_)
        | Op::Transpose(_)
        | Op::Expand
        | Op::Slice(_)
        | Op::Concat(_)
        | Op::Gather(_)
        | Op::GatherAlong(_)
        | Op::Scatter(..)
        | Op::Lanes(..)
        | Op::If
        | Op::Loop
        | Op::Pack
        | Op::Unpack
        | Op::Tuple(_)
        | Op::List(_) => false,
    }
}

fn recurrent_weights(graph: &Graph) -> Vec<ValueId> {
    let mut weights = Vec::new();
    for node in graph.body.all_nodes() {
        if let Op::Recurrent(layer) = &node.op {
            weights.extend(layer.operands(&node.inputs).weights());
        }
    }
    weights
}

pub(super) struct Folder {
    /// The source values into which named parameters may be folded; `None` for all.
    may_absorb_names: Option<Vec<bool>>,
    spare_bytes: u64,
}

impl Folder {
    pub fn new(graph: &Graph, rules: &[Rule]) -> Option<Self> {
        let may_absorb_names = rules
            .contains(&Rule::FoldKeepingNames)
            .then(|| live_values(graph, &recurrent_weights(graph)));
        let folds = may_absorb_names.is_some() || rules.contains(&Rule::Fold);
        folds.then_some(Self {
            may_absorb_names,
            spare_bytes: MAX_TOTAL_FOLDED_BYTES,
        })
    }

    /// The results of an operator whose first has this type, unless they are too large or too slow to make now.
    fn evaluate(&mut self, op: &Op, operands: &[&Tensor], ty: &Type) -> Option<Vec<Tensor>> {
        let given: u64 = operands.iter().map(|operand| operand.host_bytes()).sum();
        let Type::Tensor(result) = ty else {
            return None;
        };
        let most = given + MAX_FOLDED_BYTES.min(self.spare_bytes);
        let count = checked_len(result.dtype, &result.sizes()?, most).ok()?;
        if is_left_to_runtime(op, count, operands) {
            return None;
        }
        let results = unspool_oracle::evaluate(op, operands).ok()?;
        let growth = results[0].host_bytes().saturating_sub(given);
        self.spare_bytes = self.spare_bytes.saturating_sub(growth);
        Some(results.into_vec())
    }

    /// The constants that `outputs` are, if they can be computed now. An error is left for the run that meets it.
    pub fn fold<'g>(
        &mut self,
        node: &Node,
        op: &Op,
        inputs: &[Var<'g>],
        outputs: &[Var<'g>],
    ) -> Option<Vec<Var<'g>>> {
        let draft = Draft::of(outputs[0]);
        if let Some(number) = draft.content(outputs[0]).fixed() {
            return Some(vec![
                draft.constant(Tensor::scalar(number).cast(outputs[0].dtype())),
            ]);
        }
        let operands: Vec<_> = inputs
            .iter()
            .map(|&input| draft.as_constant(input))
            .collect::<Option<_>>()?;
        let name = operands.iter().find_map(|operand| operand.name.as_deref());
        let name = name.map(|name| format!("{}_folded", name.trim_end_matches("_folded")));
        let absorbers = self.may_absorb_names.as_ref();
        let may_absorb_name = absorbers.is_none_or(|may| may[node.outputs[0].index()]);
        if name.is_some() && !may_absorb_name {
            return None;
        }
        let operands: Vec<_> = operands.iter().map(|operand| &operand.tensor).collect();
        let results = match Narrow::evaluate(op, &operands) {
            Some(narrow) => vec![narrow],
            None => self.evaluate(op, &operands, &draft.ty(outputs[0]))?,
        };
        let constant = |tensor: Tensor| match &name {
            Some(name) if !tensor.shape().is_empty() => draft.parameter(Constant {
                name: Some(name.as_str().into()),
                tensor,
            }),
            _ => draft.constant(tensor),
        };
        Some(results.into_iter().map(constant).collect())
    }
}
