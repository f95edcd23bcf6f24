//! The shapes of what a loop collects when it makes no trip.

use crate::{
    Arithmetic, Axis, Binary, DType, Dim, Draft, Graph, Input, Labels, Node, Rewriter, Shape,
    TensorType, Unchanged, ValueId,
};

/// The collected outputs of a `Loop` that makes no trip: `[0, ...]` with the sizes that a first trip would have
/// given, or 0 where those are unknown. `actual` gives the type of each tensor that the node reads.
pub fn shapes_without_trips(
    graph: &Graph,
    node: &Node,
    actual: impl Fn(ValueId) -> Option<TensorType>,
) -> Vec<(DType, Shape)> {
    let draft = Draft::new(Labels::Untrusted);
    let rewriter = Rewriter::new(graph, &draft);
    for (index, value) in node
        .reads()
        .filter(|&value| graph.constant(value).is_none())
        .enumerate()
    {
        let Some(TensorType {
            dtype,
            shape,
            value: content,
        }) = actual(value)
        else {
            continue;
        };
        let axes = shape
            .iter()
            .map(|dim| dim.size().map_or(Axis::Any, Axis::Fixed));
        let known = content
            .fixed()
            .map(|number| draft.constant(crate::Tensor::scalar(number).cast(dtype)));
        rewriter.set(
            value,
            known.unwrap_or_else(|| draft.input(Input::new(index.to_string(), dtype, axes))),
        );
    }
    let parts = node.loop_parts();
    let initial = rewriter.get_all(parts.initial);
    let trip = rewriter.inline_trip(&mut Unchanged, parts, draft.int(0), &initial);
    let rows = trip.collected.iter().zip(parts.rows);
    let mut outside = Outside {
        graph,
        known: node
            .reads()
            .filter_map(|id| Some((id, actual(id)?)))
            .collect(),
    };
    rows.map(|(&inferred, &row)| {
        // Where a first trip would have been invalid, the row's own type may still tell.
        let size = |(axis, dim): (usize, &Dim)| {
            let inferred = draft
                .dim(inferred, axis)
                .size()
                .filter(|_| !draft.has_failed());
            inferred.or_else(|| outside.size_of(dim)).unwrap_or(0)
        };
        let sizes = graph.shape(row).iter().enumerate().map(size);
        let dtype = graph.ty(row).dtype().expect("collected values are tensors");
        (dtype, [0].into_iter().chain(sizes).collect())
    })
    .collect()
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
