//! Brings the ways in which a loop reads and writes rows into the one form that is compiled.

use unspool_ir::{
    AxisUse, Dim, Graph, LoopInputs, LoopParts, Node, Op, Pass, Result, Rewriter, ValueId, Var,
    rewrite,
};

/// How far back the making of a row is followed.
const MAX_PRODUCERS: usize = 8;

/// Collects the buffers that loops fill a row at a time, and computes within a loop each row of a
/// tensor that is much larger than what it is made from.
pub(super) fn normalise(graph: &Graph) -> Result<Graph> {
    rewrite(graph, &mut Normaliser::new(graph))
}

/// The graph with the buffers that loops fill collected instead, if it has any. That must come before
/// batching, whose masks would copy the whole buffer on every trip.
pub fn collect_buffers(graph: &Graph) -> Result<Option<Graph>> {
    let mut pass = Normaliser::new(graph);
    let nodes = graph.body.all_nodes();
    let loops = nodes.iter().filter(|node| node.op == Op::Loop);
    let fills =
        |parts: LoopParts| (0..parts.params.len()).any(|at| pass.filled(parts, at).is_some());
    let has_any = loops.map(|node| node.loop_parts()).any(fills);
    has_any.then(|| rewrite(graph, &mut pass)).transpose()
}

struct Normaliser<'a> {
    graph: &'a Graph,
    uses: Vec<u32>,
    /// The counters of the enclosing loops.
    trips: Vec<ValueId>,
}

/// A carried buffer, each row of which one trip writes and none reads.
#[derive(Clone, Copy)]
struct Filled {
    axis: usize,
    /// With an axis of size 1.
    row: ValueId,
    is_backwards: bool,
}

impl<'a> Normaliser<'a> {
    fn new(graph: &'a Graph) -> Self {
        Self {
            graph,
            uses: graph.use_counts(),
            trips: vec![],
        }
    }

    fn filled(&self, parts: LoopParts, at: usize) -> Option<Filled> {
        let graph = self.graph;
        let (buffer, next) = (parts.params[at], parts.next[at]);
        let scatter = graph.definition(next)?;
        let (&Op::Scatter(axis, None), &[target, mut index, row]) =
            (&scatter.op, &scatter.inputs[..])
        else {
            return None;
        };
        while let Some(view) = graph.definition(index)
            && matches!(view.op, Op::Expand | Op::Reshape | Op::Unsqueeze(_))
        {
            index = view.inputs[0];
        }
        let mut one_row = graph.shape(buffer).to_vec();
        let size = std::mem::replace(&mut one_row[axis], Dim::Fixed(1));

        let is_private =
            target == buffer && [buffer, next].map(|it| self.uses[it.index()]) == [1, 1];
        let is_whole = graph.shape(row) == one_row && *graph.content(parts.max_trips) == size;
        let [index, trip] = [index, parts.trip].map(|it| graph.content(it));
        let is_backwards = &(index + trip) + &Dim::Fixed(1) == size;
        let is_in_turn = index == trip || is_backwards;
        (parts.is_counted(graph) && is_private && is_whole && is_in_turn).then_some(Filled {
            axis,
            row,
            is_backwards,
        })
    }

    fn repeat<'g>(
        &mut self,
        rewriter: &Rewriter<'g>,
        parts: LoopParts<'g>,
        given: LoopInputs<Var<'g>>,
    ) -> Vec<Var<'g>> {
        let filled: Vec<_> = (0..parts.params.len())
            .map(|at| self.filled(parts, at))
            .collect();
        self.trips.push(parts.trip);
        // The buffers are still carried, but nothing reads them afterwards.
        let body = |trip, carried: &[Var<'g>]| {
            let mut next = rewriter.inline_trip(self, parts, trip, carried);
            let row = |filled: &Filled| rewriter.get(filled.row).squeeze(filled.axis);
            next.collected.extend(filled.iter().flatten().map(row));
            next
        };
        let draft = rewriter.draft;
        let mut outputs = draft.repeat(given.max_trips, given.condition, given.initial, body);
        self.trips.pop();
        let stacks = outputs.split_off(outputs.len().min(parts.finals.len() + parts.stacks.len()));
        let buffers = outputs
            .iter_mut()
            .zip(filled)
            .filter_map(|(output, filled)| Some((output, filled?)));
        for ((output, filled), stack) in buffers.zip(stacks) {
            let in_order = if filled.is_backwards {
                stack.reverse(0)
            } else {
                stack
            };
            *output = in_order.move_axis(0, filled.axis);
        }
        outputs
    }

    /// The elementwise node that makes a tensor for one reader, with the axis of each operand that
    /// becomes `axis`.
    fn producer(&self, value: ValueId, axis: usize) -> Option<(&Node, Vec<Option<usize>>)> {
        let graph = self.graph;
        let node = graph
            .definition(value)
            .filter(|node| node.op.is_elementwise())?;
        let dtype = graph.ty(value).dtype()?;
        let shape = graph.shape(value);
        let own_axis = |(operand, &input): (usize, &ValueId)| {
            let own = (axis + graph.shape(input).len()).checked_sub(shape.len());
            let is_plain = own.is_none_or(|own| {
                graph.shape(input)[own] == shape[axis]
                    || graph.axis_use(node, operand, own) == AxisUse::Repeated(axis)
            });
            is_plain.then_some(own)
        };
        let axes = node
            .inputs
            .iter()
            .enumerate()
            .map(own_axis)
            .collect::<Option<_>>()?;
        (dtype.is_float() && self.uses[value.index()] == 1).then_some((node, axes))
    }

    /// Whether a tensor comes, by elementwise nodes, from some that are all smaller.
    fn is_widened(&self, value: ValueId, axis: usize, depth: usize) -> bool {
        let Some((node, axes)) = self.producer(value, axis).filter(|_| depth > 0) else {
            return false;
        };
        let shape = |value| self.graph.shape(value).iter().filter(|dim| !dim.is(1));
        let is_smaller = |&input: &ValueId| shape(input).count() < shape(value).count();
        let mut operands = node.inputs.iter().zip(axes);
        node.inputs.iter().all(is_smaller)
            || operands
                .any(|(&input, own)| own.is_some_and(|own| self.is_widened(input, own, depth - 1)))
    }

    /// One row of a tensor, computed from rows if the tensor is widened.
    fn row<'g>(
        &self,
        rewriter: &Rewriter<'g>,
        value: ValueId,
        axis: usize,
        index: Var<'g>,
    ) -> Var<'g> {
        let whole = rewriter.get(value);
        let producer = self.producer(value, axis);
        let Some((node, axes)) = producer.filter(|_| self.is_widened(value, axis, MAX_PRODUCERS))
        else {
            return whole.gather(axis, index);
        };
        let operand = |(&input, own): (&ValueId, Option<usize>)| match own {
            None => rewriter.get(input),
            Some(own) if self.graph.shape(input)[own] != self.graph.shape(value)[axis] => {
                rewriter.get(input).squeeze(own)
            }
            Some(own) => self.row(rewriter, input, own, index),
        };
        let operands: Vec<_> = node.inputs.iter().zip(axes).map(operand).collect();
        rewriter.draft.apply(node.op.clone(), &operands)
    }
}

impl Pass for Normaliser<'_> {
    fn node<'g>(
        &mut self,
        rewriter: &Rewriter<'g>,
        node: &'g Node,
        inputs: &[Var<'g>],
    ) -> Vec<Var<'g>> {
        match (&node.op, self.trips.last()) {
            (Op::Loop, _) => self.repeat(rewriter, node.loop_parts(), LoopInputs::new(inputs)),
            (&Op::Gather(axis), Some(&trip)) => {
                let index = self.graph.content(node.inputs[1]);
                let follows_trip = index.mentions(&|value| value == trip);
                match follows_trip && node.inputs[0] < trip {
                    true => vec![self.row(rewriter, node.inputs[0], axis, inputs[1])],
                    false => rewriter.copy(self, node, inputs),
                }
            }
            _ => rewriter.copy(self, node, inputs),
        }
    }
}
