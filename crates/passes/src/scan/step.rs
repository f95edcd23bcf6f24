//! Writes the step of a loop as a graph of its own, for one sequence.

use unspool_ir::{Axis, DType, Draft, Graph, Input, Labels, Output, Result, Rewriter, ValueId};

use super::split::Split;
use super::steppable::tensor_operands;
use crate::{Rule, simplify};

/// Booleans cross the edge of a scan as numbers.
pub(super) fn passed_as(dtype: DType) -> DType {
    if dtype == DType::Bool {
        DType::F32
    } else {
        dtype
    }
}

/// Its inputs are the states, the held values and the rows. Its outputs are the next states, the held
/// values again, and what it collects.
pub(super) fn extract(graph: &Graph, split: &Split) -> Result<Graph> {
    let draft = Draft::new(Labels::Trusted);
    let rewriter = Rewriter::new(graph, &draft);
    let parts = split.parts;
    let mut inputs = Vec::new();
    let operands = parts.params.iter().chain(&split.held).chain(&split.rows);
    for (number, &value) in operands.enumerate() {
        let axes = graph
            .shape(value)
            .iter()
            .map(|dim| Axis::Fixed(dim.size().unwrap_or(1)));

        let dtype = graph.ty(value).dtype().unwrap_or(DType::F32);

        let input = draft.input(Input::new(format!("input{number}"), passed_as(dtype), axes));
        rewriter.set(value, input.cast(dtype));
        inputs.push(input);
    }
    for node in &split.stepped {
        let _origin = draft.at(Some(node.origin.clone()));
        let tensors = tensor_operands(node);
        let mut operands = rewriter.get_all(tensors);
        // The one size that is not fixed counts the sequences.
        let number = |&scalar: &ValueId| draft.int(graph.integer(scalar).unwrap_or(1));
        operands.extend(node.inputs[tensors.len()..].iter().map(number));
        rewriter.set(node.outputs[0], draft.apply(node.op.clone(), &operands));
    }
    let mut results: Vec<_> = split.results().map(|result| rewriter.get(result)).collect();
    let held = &inputs[parts.params.len()..][..split.held.len()];
    results.splice(parts.params.len()..parts.params.len(), held.iter().copied());
    for (number, result) in results.into_iter().enumerate() {
        draft.output(Output::new(format!("output{number}")), result);
    }
    simplify(
        &draft.finish()?,
        &[Rule::Fold, Rule::Identities, Rule::Products],
    )
}
