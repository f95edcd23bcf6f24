//! The shapes of what a loop collects when it makes no trip.

use crate::{
    Arithmetic, Axis, Binary, DType, Dim, Draft, Graph, Input, Labels, Node, Rewriter, Shape,
    Tensor, TensorType, Unchanged, ValueId, Var,
};

/// The collected outputs of a `Loop` that makes no trip: `[0, ...]` with the sizes that a first trip would have
/// given, or 0 where those are unknown. `actual` gives the type of each tensor that the node reads.
pub fn shapes_without_trips(
    graph: &Graph,
    node: &Node,
    actual: impl Fn(ValueId) -> Option<TensorType>,
) -> Vec<(DType, Shape)> {
    let known = node.reads().filter_map(|id| Some((id, actual(id)?)));
    let mut outside = Outside {
        graph,
        known: known.collect(),
    };

    // The type rule is run on a first trip, in a draft that is then thrown away.
    let draft = Draft::new(Labels::Untrusted);
    let rewriter = Rewriter::new(graph, &draft);
    for (number, (value, ty)) in outside.known.iter().enumerate() {
        if graph.constant(*value).is_none() {
            rewriter.set(*value, stand_in(&draft, number, ty));
        }
    }
    let parts = node.loop_parts();
    let initial = rewriter.get_all(parts.initial);
    let trip = rewriter.inline_trip(&mut Unchanged, parts, draft.int(0), &initial);

    let mut shapes = Vec::new();
    for (&inferred, &row) in trip.collected.iter().zip(parts.rows) {
        let mut shape = Shape::from_slice(&[0]);
        for (axis, dim) in graph.shape(row).iter().enumerate() {
            let size = draft.dim(inferred, axis).size();
            // Where a first trip would have been invalid, the row's own type may still tell.
            let size = size.filter(|_| !draft.has_failed());
            shape.push(size.or_else(|| outside.size_of(dim)).unwrap_or(0));
        }
        let dtype = graph.ty(row).dtype().expect("collected values are tensors");
        shapes.push((dtype, shape));
    }
    shapes
}

/// A value of this type: a constant if its content is known, and else an input named by `number`.
fn stand_in<'g>(draft: &'g Draft, number: usize, ty: &TensorType) -> Var<'g> {
    if let Some(content) = ty.value.fixed() {
        return draft.constant(Tensor::scalar(content).cast(ty.dtype));
    }
    let axis = |dim: &Dim| dim.size().map_or(Axis::Any, Axis::Fixed);
    let axes = ty.shape.iter().map(axis);
    draft.input(Input::new(number.to_string(), ty.dtype, axes))
}

/// The actual sizes and scalars of the values that a node reads.
struct Outside<'a> {
    graph: &'a Graph,
    known: Vec<(ValueId, TensorType)>,
}

impl Outside<'_> {
    fn size_of(&mut self, dim: &Dim) -> Option<usize> {
        let number = self.find(|own| own == dim).or_else(|| dim.evaluate(self)?);
        number?.try_into().ok()
    }

    /// The actual number behind some dim, in the types of the values read, that passes a test.
    fn find(&self, test: impl Fn(&Dim) -> bool) -> Option<i64> {
        self.known.iter().find_map(|(value, actual)| {
            let typed = self.graph.ty(*value).tensor()?;
            let sizes = typed.shape.iter().zip(&actual.shape);
            let mut dims = sizes.chain([(&typed.value, &actual.value)]);
            dims.find(|(dim, _)| test(dim))?.1.fixed()
        })
    }
}

impl Arithmetic for Outside<'_> {
    /// `None` if it is not known, or overflows.
    type Number = Option<i64>;

    fn number(&mut self, number: i64) -> Option<i64> {
        Some(number)
    }

    fn size(&mut self, value: ValueId, axis: usize) -> Option<Option<i64>> {
        Some(self.find(|dim| dim.source() == Some((value, Some(axis)))))
    }

    fn content(&mut self, value: ValueId) -> Option<Option<i64>> {
        Some(self.find(|dim| dim.source() == Some((value, None))))
    }

    fn binary(&mut self, function: Binary, a: Option<i64>, b: Option<i64>) -> Option<i64> {
        match function {
            Binary::Add => a?.checked_add(b?),
            Binary::Sub => a?.checked_sub(b?),
            Binary::Mul => a?.checked_mul(b?),
            Binary::Div => a?.checked_div(b?),
            Binary::Mod => a?.checked_rem_euclid(b?),
            Binary::Min => Some(a?.min(b?)),
            Binary::Max => Some(a?.max(b?)),
            _ => None,
        }
    }
}
