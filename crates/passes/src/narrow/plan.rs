//! Recognises a loop that its finished examples can leave, and estimates what each of them costs.

use unspool_ir::{Binary, Block, DType, Dim, Graph, LoopParts, Node, Op, ValueId};

use super::axes::{BatchAxes, batch_axes};
use super::finished::{Content, Control, Finished};

/// Stands for a size, or a number of inner trips, that is not known before the run.
const TYPICAL_SIZE: f64 = 16.0;
/// What writing one element costs, in a product's multiply-adds.
const ELEMENT_WORK: f64 = 8.0;

/// What has been proved of one loop.
pub(super) struct Plan {
    pub control: Control,
    pub axes: BatchAxes,
    /// For each carried value, whether zeros may be added to it.
    pub is_padded: Vec<bool>,
    /// For each collected value, what a finished example collects.
    pub fillers: Vec<i64>,
    /// The multiply-adds of one trip of one example, roughly.
    pub work: f64,
}

impl Plan {
    pub fn find(graph: &Graph, repeat: &Node) -> Option<Self> {
        let parts = repeat.as_loop()?;
        if graph.integer(parts.max_trips).is_some_and(|it| it < 2) {
            return None;
        }
        let mut controls = candidates(graph, parts).into_iter();
        controls.find_map(|control| Self::prove(graph, repeat, control))
    }

    fn prove(graph: &Graph, repeat: &Node, control: Control) -> Option<Self> {
        let parts = repeat.loop_parts();
        let vector = match control {
            Control::Counts(counts) => counts,
            Control::Flags(at) => parts.initial[at],
        };
        if graph.shape(vector).first()?.size().is_some_and(|it| it < 2) {
            return None;
        }
        let axes = batch_axes(graph, repeat, vector)?;
        let finished = Finished::new(graph, parts, control, &axes);

        let is_padded = |(at, (own, &next))| match (finished.content(next), control) {
            _ if !axes.contains_key(own) => Some(false),
            (Content::Kept { param, is_padded }, _) if param == *own => Some(is_padded),
            (Content::Number(0), Control::Flags(flags)) if flags == at => Some(false),
            _ => None,
        };
        let filler = |&row: &ValueId| match finished.content(row) {
            Content::Number(number) => axes.contains_key(&row).then_some(number),
            Content::Kept { .. } | Content::Unknown => None,
        };
        let carried = parts.params.iter().zip(parts.next).enumerate();
        let is_padded = carried.map(is_padded).collect::<Option<_>>()?;
        let fillers = parts.rows.iter().map(filler).collect::<Option<_>>()?;
        finished.totals_ignore_them().then(|| Self {
            control,
            is_padded,
            fillers,
            work: work(graph, parts.body, &axes),
            axes,
        })
    }
}

/// What might say which examples are active.
fn candidates(graph: &Graph, parts: LoopParts) -> Vec<Control> {
    let is_vector =
        |value, dtype| graph.shape(value).len() == 1 && graph.ty(value).dtype() == Some(dtype);
    let counts = |node: &Node| match (&node.op, &node.inputs[..]) {
        (Op::Binary(Binary::Less), &[trip, counts])
            if trip == parts.trip && counts < trip && is_vector(counts, DType::I64) =>
        {
            Some(Control::Counts(counts))
        }
        _ => None,
    };
    if parts.is_counted(graph) {
        let nodes = parts.body.nodes.iter();
        return nodes.filter_map(|node| counts(node)).collect();
    }
    let flags = (0..parts.params.len()).filter(|&at| is_vector(parts.params[at], DType::Bool));
    flags.rev().map(Control::Flags).collect()
}

/// The multiply-adds of one run of a block for one example, roughly.
fn work(graph: &Graph, block: &Block, axes: &BatchAxes) -> f64 {
    let elements = |dims: &[Dim], skipped: Option<usize>| -> f64 {
        let counted = (0..dims.len()).filter(|&axis| Some(axis) != skipped);
        let size = |axis: usize| dims[axis].size().map_or(TYPICAL_SIZE, |size| size as f64);
        counted.map(size).product()
    };
    let of_node = |node: &Node| {
        let inner: f64 = node.blocks.iter().map(|it| work(graph, it, axes)).sum();
        let shape = |operand: usize| graph.shape(node.inputs[operand]);
        let result = node.outputs[0];
        let for_each_element = match &node.op {
            Op::Loop => return TYPICAL_SIZE * inner,
            Op::If => return inner,
            _ if !axes.contains_key(&result) => return 0.0,
            Op::MatMul { transpose_a, .. } => {
                let summed = shape(0).len() - 1 - usize::from(*transpose_a);
                elements(&shape(0)[summed..=summed], None)
            }
            Op::Conv { .. } => elements(shape(1), Some(0)),
            // Each unit has a few gates, which read the inputs and all the units.
            Op::Recurrent(_) => 8.0 * elements(&graph.shape(node.outputs[1])[2..], None),
            Op::Squeeze(_) | Op::Unsqueeze(_) | Op::Transpose(_) | Op::Expand | Op::Slice(_) => 0.0,
            _ => ELEMENT_WORK,
        };
        for_each_element * elements(graph.shape(result), axes.get(&result).copied())
    };
    block.nodes.iter().map(|node| of_node(node)).sum()
}
