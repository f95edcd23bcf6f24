//! Removes packed sequences: each `Pack` sinks below its consumers until it meets an `Unpack`, and the two cancel.

use unspool_ir::internal::VarInternals;
use unspool_ir::{
    AxisUse, Dim, Draft, Graph, Node, Op, Pass, RecurrentOperands, Result, Rewriter, Type, ValueId,
    Var, bail, rewrite,
};

use crate::lengths::{checked_lengths, longest, valid_steps, within_total};
use crate::remove_dead;

/// Moves each `Pack` below the operators that treat every step alone, and below recurrent layers, which get its
/// lengths.
pub fn sink_packs(graph: &Graph) -> Result<Graph> {
    remove_dead(&rewrite(graph, &mut Sink)?)
}

/// Replaces each `Unpack` of a `Pack` by what the pair does. Any packed value that is left is an error.
pub fn cancel_packs(graph: &Graph) -> Result<Graph> {
    let graph = remove_dead(&rewrite(graph, &mut Cancel)?)?;
    let is_packed = |value: &ValueId| matches!(graph.ty(*value), Type::Packed(_));
    let nodes = graph.body.all_nodes();
    let reader = nodes.iter().find(|node| {
        node.inputs.iter().any(is_packed) || node.op == Op::If && node.outputs.iter().any(is_packed)
    });
    if let Some(node) = reader {
        bail!(
            Unsupported,
            "{node}: this cannot work on a packed sequence; call pad_packed before it"
        );
    } else if let Some(node) = nodes.iter().find(|node| node.op == Op::Pack) {
        bail!(
            Unsupported,
            "{node}: a packed sequence is left over; call pad_packed on it"
        );
    }
    Ok(graph)
}

/// The padded tensor and the lengths that a value was packed from.
fn packed_from(value: Var<'_>) -> Option<(Var<'_>, Var<'_>)> {
    Draft::of(value)
        .definition(value)
        .filter(|(op, _)| *op == Op::Pack)
        .map(|(_, inputs)| (inputs[0], inputs[1]))
}

struct Sink;

impl Pass for Sink {
    fn node<'g>(
        &mut self,
        rewriter: &Rewriter<'g>,
        node: &'g Node,
        inputs: &[Var<'g>],
    ) -> Vec<Var<'g>> {
        let draft = rewriter.draft;
        let packs: Vec<_> = inputs.iter().map(|&input| packed_from(input)).collect();
        let Some(&(first, mut lengths)) = packs.iter().flatten().next() else {
            return rewriter.copy(self, node, inputs);
        };
        if matches!(node.op, Op::Size(_)) {
            return draft.apply_many(node.op.clone(), &[first]);
        } else if !treats_steps_alone(rewriter.source, node) {
            return rewriter.copy(self, node, inputs);
        }
        let first_lengths = lengths.value_id();
        let mut same_time = true;
        for &(x, other) in packs.iter().flatten() {
            same_time &= draft.dim(x, 0) == draft.dim(first, 0);
            if other.value_id() != first_lengths {
                let message = "the packed operands have different lengths";
                lengths = draft.check(lengths, lengths.equal(other), message);
            }
        }
        let unpacked = |(pack, &input): (&Option<(Var<'g>, _)>, &Var<'g>)| match *pack {
            Some((x, _)) if same_time => x,
            Some((x, _)) => x.slice(0, 0, longest(lengths)),
            None => input,
        };
        let mut padded: Vec<_> = packs.iter().zip(inputs).map(unpacked).collect();
        // Whatever the padding holds must not be a bad index or a zero divisor.
        if let Some(hazard) = node.op.hazard()
            && packs[1].is_some()
            && !padded[1].dtype().is_float()
        {
            padded[1] = valid_steps(padded[1], lengths).select(padded[1], hazard.harmless());
        }
        let mut outputs = match &node.op {
            Op::Recurrent(layer) => draft.recurrent(
                layer,
                RecurrentOperands {
                    lengths: Some(lengths),
                    ..layer.operands(&padded)
                },
            ),
            op => draft.apply_many(op.clone(), &padded),
        };
        outputs[0] = outputs[0].pack_padded(lengths);
        outputs
    }
}

/// Whether a node with packed operands gives, at each step of each sequence, a function of that step alone, or is a
/// recurrent layer over the steps.
fn treats_steps_alone(graph: &Graph, node: &Node) -> bool {
    let is_layer = matches!(node.op, Op::Recurrent(_));
    if matches!(&node.op, Op::Recurrent(layer) if layer.operands(&node.inputs).lengths.is_some()) {
        return false;
    }
    let fits = |(operand, &input): (usize, &ValueId)| {
        let shape = graph.shape(input);
        let use_of = |axis| graph.axis_use(node, operand, axis);
        if matches!(graph.ty(input), Type::Packed(_)) {
            shape.len() >= 2
                && matches!(use_of(0), AxisUse::Kept(0) | AxisUse::Scanned(0))
                && use_of(1) == AxisUse::Kept(1)
        } else {
            // Packed steps have no position in time that a plain tensor could be lined up with.
            (0..shape.len()).all(|axis| match use_of(axis) {
                AxisUse::Kept(0) => shape[axis].is(1),
                other => other != AxisUse::Scanned(0),
            })
        }
    };
    // Only a node's first result is packed. A layer's others are its last states.
    (node.outputs.len() == 1 || is_layer) && node.inputs.iter().enumerate().all(fits)
}

struct Cancel;

impl Pass for Cancel {
    fn node<'g>(
        &mut self,
        rewriter: &Rewriter<'g>,
        node: &'g Node,
        inputs: &[Var<'g>],
    ) -> Vec<Var<'g>> {
        let draft = rewriter.draft;
        let pack = (node.op == Op::Unpack).then(|| packed_from(inputs[0]));
        let Some((mut x, mut lengths)) = pack.flatten() else {
            return rewriter.copy(self, node, inputs);
        };
        let padding = inputs[1];
        let time = x.size(0);
        let pads_with_zero = draft
            .as_constant(padding)
            .is_some_and(|c| c.tensor.to_vec::<f64>() == [0.0]);
        if !(pads_with_zero && comes_from_layer(x, lengths)) {
            lengths = checked_lengths(lengths, time);
            x = valid_steps(x, lengths).select(x, padding);
        }
        let is_time = |total| {
            draft.content(total) == draft.content(time) && draft.content(time) != Dim::Unknown
        };
        x = match inputs.get(2) {
            None => x.slice(0, 0, longest(lengths)),
            Some(&total) if is_time(total) => x,
            Some(&total) => {
                let x = within_total(x, lengths, total);
                let missing = (total - time).maximum(0);
                x.pad(0, 0, missing, padding).slice(0, 0, total)
            }
        };
        vec![x, lengths]
    }
}

/// Whether `x` is a recurrent layer's output for these lengths. The layer has checked them and zeroed the padding.
fn comes_from_layer<'g>(x: Var<'g>, lengths: Var<'g>) -> bool {
    match Draft::of(x).definition(x) {
        Some((Op::Recurrent(layer), inputs)) => {
            layer.operands(&inputs).lengths.map(Var::value_id) == Some(lengths.value_id())
        }
        Some((Op::Reshape | Op::Squeeze(2), inputs)) => {
            Draft::of(x).shape(x).get(..2) == Draft::of(x).shape(inputs[0]).get(..2)
                && comes_from_layer(inputs[0], lengths)
        }
        _ => false,
    }
}
