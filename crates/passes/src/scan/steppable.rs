//! Which nodes the step of a scan can hold.

use unspool_ir::internal::DTypeInternals;
use unspool_ir::{Class, DType, Graph, Lanes, Node, Op, Reduction, ValueId};

/// The operands of a node of the step that hold elements. The others are sizes and indices.
pub(super) fn tensor_operands(node: &Node) -> &[ValueId] {
    match node.op {
        Op::Reshape | Op::Expand | Op::Slice(_) | Op::Gather(_) => &node.inputs[..1],
        _ => &node.inputs,
    }
}

/// Whether a value is a tensor that is held as float32.
pub(super) fn is_single(graph: &Graph, value: ValueId) -> bool {
    let ty = graph.ty(value).tensor();
    ty.is_some_and(|ty| ty.dtype.storage_class() == Class::Single)
}

fn is_flags(graph: &Graph, value: ValueId) -> bool {
    let ty = graph.ty(value).tensor();
    ty.is_some_and(|ty| ty.dtype == DType::Bool)
}

/// Whether a gather takes one fixed place, which exists.
pub(super) fn picks_known_place(graph: &Graph, gather: &Node, axis: usize) -> bool {
    let size = graph.shape(gather.inputs[0])[axis].fixed();
    let known = size.zip(graph.integer(gather.inputs[1]));
    known.is_some_and(|(size, index)| (-size..size).contains(&index))
}

#[deny(clippy::wildcard_enum_match_arm)]
pub(super) fn is_steppable(graph: &Graph, node: &Node) -> bool {
    let are_known = |scalars: &[ValueId]| scalars.iter().all(|&it| graph.integer(it).is_some());
    let fits = match &node.op {
        Op::Unary(_)
        | Op::Binary(_)
        | Op::Select
        | Op::Reshape
        | Op::Squeeze(_)
        | Op::Unsqueeze(_)
        | Op::Transpose(_)
        | Op::Expand
        | Op::Concat(_)
        | Op::MatMul { .. } => true,
        Op::Cast(dtype) => *dtype != DType::F16,
        Op::Slice(_) => are_known(&node.inputs[1..]),
        Op::Gather(axis) => picks_known_place(graph, node, *axis),
        Op::Lanes(_, function) => match function {
            Lanes::Reduce(reduction) => *reduction != Reduction::Product,
            Lanes::Softmax { .. } | Lanes::Normalize { .. } => true,
            Lanes::ArgBest { .. } | Lanes::TopK { .. } | Lanes::CumSum => false,
        },
        Op::Constant(_)
        | Op::Undefined { .. }
        | Op::Check(_)
        | Op::Size(_)
        | Op::Rank
        | Op::AssumeRank(_)
        | Op::Iota
        | Op::Seed
        | Op::GatherAlong(_)
        | Op::Scatter(..)
        | Op::Conv { .. }
        | Op::Pool { .. }
        | Op::Recurrent(_)
        | Op::Scan(_)
        | Op::If
        | Op::Loop
        | Op::Pack
        | Op::Unpack
        | Op::Tuple(_)
        | Op::List(_) => false,
    };
    let mut tensors = tensor_operands(node).iter().chain(&node.outputs);
    fits && tensors.all(|&value| is_single(graph, value) || is_flags(graph, value))
}
