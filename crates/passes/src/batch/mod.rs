//! Automatic batching: a program for one example becomes an ordinary graph for a batch, in which each example gets
//! exactly what it would get alone.
//!
//! Each value is shared, or else has a new first axis, and then each of its axes may be ragged: padded at the end,
//! with a vector of lengths beside it. Padding may hold anything, and is replaced by `select` just before an operator
//! would read it. Inside a branch or a loop only some examples are *active*; the others compute garbage that must
//! not fault and is never kept. Code that could fault with no example active does not run then.

mod branches;
mod broadcast;
mod collected;
mod edges;
mod harmless;
mod indexing;
mod joined;
mod lanes;
mod layers;
mod layout;
mod loops;
mod padded;
mod sizes;
mod value;

use std::collections::HashMap;

use unspool_ir::internal::BuilderInternals;
use unspool_ir::{
    Block, Builder, Dim, Draft, Hazard, Node, Op, Origin, Result, Rewriter, ValueId, Var, bail,
};

use crate::lengths::longest;
use edges::{Kinds, any};
pub use joined::{Form, Joined, join};
pub(crate) use joined::{Layout, Rows};
pub use padded::batch;
use value::{Extent, Value};

/// Translates some nodes of a loop's body for all of its `trips` at once, as if each trip were an
/// example. Their results get the trips as a first axis. `outer` has all else that they read.
pub(crate) fn for_all_trips<'g>(
    outer: &Rewriter<'g>,
    nodes: &[&'g Node],
    trip: ValueId,
    trips: Var<'g>,
) {
    let mut batcher = Batcher::new(Rewriter::new(outer.source, outer.draft), trips);
    let numbers = batcher.g.range(trips);
    batcher.set(trip, Value::each(numbers, []));
    outer.set(trip, numbers);
    for node in nodes {
        for &input in &node.inputs {
            if !batcher.values.contains_key(&input) {
                batcher.rewriter.set(input, outer.get(input));
            }
        }
        batcher.translate(node);
        for &output in &node.outputs {
            outer.set(output, batcher.lifted(batcher.get(output)).data);
        }
    }
}

/// Which examples the code being translated is for.
#[derive(Clone, Copy, Default)]
struct Context<'g> {
    /// Booleans `[batch]`; `None` for all.
    active: Option<Var<'g>>,
    /// Whether any example is active; `None` if that is known.
    any: Option<Var<'g>>,
}

impl<'g> Context<'g> {
    /// For code that runs only if one of these examples is active.
    fn some_of(active: Var<'g>) -> Self {
        Self {
            active: Some(active),
            any: None,
        }
    }

    /// For code that runs even if none is.
    fn maybe_none(active: Var<'g>) -> Self {
        Self {
            active: Some(active),
            any: Some(any(active)),
        }
    }
}

struct Batcher<'g> {
    rewriter: Rewriter<'g>,
    draft: &'g Draft,
    g: Builder<'g>,
    /// The number of examples.
    count: Var<'g>,
    values: HashMap<ValueId, Value<'g>>,
    context: Context<'g>,
    /// The ragged sizes met so far, in each enclosing block.
    extents: Vec<HashMap<Dim, Extent<'g>>>,
    /// What each loop's counter stays below.
    counters: HashMap<ValueId, Dim>,
    /// What is known of each branch and loop, by its first output. It only grows, so the search for it ends.
    kinds: HashMap<ValueId, Kinds>,
    /// The tensors whose padding is known to hold zeros.
    zero_padded: Vec<ValueId>,
}

impl<'g> Batcher<'g> {
    fn new(rewriter: Rewriter<'g>, count: Var<'g>) -> Self {
        Self {
            draft: rewriter.draft,
            g: Builder::for_draft(rewriter.draft),
            rewriter,
            count,
            values: HashMap::new(),
            context: Context::default(),
            extents: vec![HashMap::new()],
            counters: HashMap::new(),
            kinds: HashMap::new(),
            zero_padded: Vec::new(),
        }
    }

    /// The translation of a value. One that has not been set is a constant, or comes from outside.
    fn get(&self, id: ValueId) -> Value<'g> {
        let constant = || Value {
            dims: self.rewriter.source.shape(id).into(),
            ..Value::shared(self.rewriter.get(id))
        };
        self.values.get(&id).cloned().unwrap_or_else(constant)
    }

    /// Says what a value translates to, and learns the ragged sizes that it brings.
    fn set(&mut self, id: ValueId, mut value: Value<'g>) {
        let dims = self.rewriter.source.shape(id);
        value.dims = dims.into();
        value.lengths.resize(dims.len(), None);
        for (axis, dim) in dims.iter().enumerate() {
            if value.lengths[axis].is_none() {
                continue;
            }
            if let Some(size) = dim.fixed() {
                // The example's types know more than the rule did.
                value = value.resized(axis, self.draft.int(size));
                value.lengths[axis] = None;
            } else if self.known_extent(dim).is_none() {
                self.remember(dim.clone(), value.extent(axis));
            }
        }
        self.values.insert(id, value);
    }

    /// Translates a block into the draft's open one. After a mistake there are no results.
    fn block(&mut self, block: &'g Block, arguments: Vec<Value<'g>>) -> Vec<Value<'g>> {
        for (&param, argument) in block.params.iter().zip(arguments) {
            self.set(param, argument);
        }
        for node in &block.nodes {
            self.translate(node);
        }
        if self.draft.has_failed() {
            return vec![];
        }
        block.results.iter().map(|&id| self.get(id)).collect()
    }

    fn translate(&mut self, node: &'g Node) {
        if self.draft.has_failed() {
            return;
        }
        // Errors must name the user's operator, not the helpers that it becomes.
        let _origin = self.draft.at(Some(Origin::Named(node.to_string().into())));
        match self.node(node) {
            Ok(outputs) => {
                for (&id, value) in node.outputs.iter().zip(outputs) {
                    self.set(id, value);
                }
            }
            Err(error) => {
                let error = error.within(format_args!("cannot batch {node}"));
                self.draft.record(error);
            }
        }
    }

    #[deny(clippy::wildcard_enum_match_arm)]
    fn node(&mut self, node: &'g Node) -> Result<Vec<Value<'g>>> {
        let inputs: Vec<_> = node.inputs.iter().map(|&id| self.get(id)).collect();
        let is_shared = inputs.iter().all(|input| !input.each) && node.op != Op::Seed;
        if node.blocks.is_empty() && is_shared {
            return Ok(self.shared(&node.op, inputs));
        }
        let x = inputs[0].clone();
        let dims = self.rewriter.source.shape(node.outputs[0]);
        let one = match &node.op {
            Op::Check(message) => {
                let holds = self.filled(&inputs[1], true).data;
                x.with(self.draft.check(x.data, holds, message))
            }
            Op::Size(axis) => Value::of_numbers(x.size(*axis)),
            Op::Rank => Value::shared(self.draft.apply(Op::Rank, &[x.data]) - 1),
            Op::AssumeRank(rank) => x.with(self.draft.apply(Op::AssumeRank(rank + 1), &[x.data])),
            Op::Iota => {
                let Extent { lengths, padded } = self.extent(&dims[0], &x);
                Value::each(self.g.range(padded).expand([self.count, padded]), [lengths])
            }
            Op::Seed => {
                // An example is several where a batch is batched again.
                let stride = if x.each { longest(x.data) } else { x.data };
                let first = self.draft.apply(Op::Seed, &[stride * self.count]);
                Value::each(first + self.g.range(self.count) * stride, [])
            }
            Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Cast(_) => {
                self.elementwise(&node.op, inputs)
            }
            Op::Reshape => self.reshape(x, &inputs[1..], dims),
            Op::Squeeze(axis) => self.squeeze(x, *axis),
            Op::Unsqueeze(axis) => x.unsqueezed(*axis),
            Op::Transpose(order) => x.permuted(order),
            Op::Expand => self.expand(x, &inputs[1..], dims),
            Op::Slice(axis) => self.slice(node, *axis, &inputs),
            Op::Concat(axis) => self.concat(*axis, inputs),
            Op::Gather(axis) => self.gather(node, *axis, x, inputs[1].clone()),
            Op::GatherAlong(axis) => self.gather_along(*axis, inputs),
            Op::Scatter(axis, reduction) => self.scatter(*axis, *reduction, inputs),
            Op::Lanes(axis, function) => return Ok(self.lanes(*axis, *function, &inputs, dims)),
            Op::MatMul {
                transpose_a,
                transpose_b,
            } => self.matmul([*transpose_a, *transpose_b], inputs),
            Op::Conv { window, .. } | Op::Pool { window, .. } => {
                self.windowed(&node.op, window, inputs)?
            }
            Op::Recurrent(layer) => return self.recurrent(layer, &inputs),
            Op::Scan(scan) => return Ok(self.scan(scan, &inputs)),
            Op::If => return self.branch(node, x),
            Op::Loop => return self.repeat(node),
            Op::Constant(_)
            | Op::Undefined { .. }
            | Op::Pack
            | Op::Unpack
            | Op::Tuple(_)
            | Op::List(_) => {
                bail!(
                    Unsupported,
                    "only operators on plain tensors can be batched"
                )
            }
        };
        Ok(vec![one])
    }

    /// A node of shared operands stays as it is, but must not fault on behalf of no example.
    fn shared(&self, op: &Op, mut inputs: Vec<Value<'g>>) -> Vec<Value<'g>> {
        match op.hazard() {
            Some(Hazard::Condition) => inputs[1] = self.filled(&inputs[1], true),
            Some(Hazard::Index(axis)) => {
                inputs[1] = self.safe_indices(&inputs[1], &inputs[0].dims[axis])
            }
            Some(Hazard::Divisor) if !self.is_safe_divisor(&inputs[1]) => {
                inputs[1] = self.filled(&inputs[1], 1)
            }
            Some(Hazard::Divisor) | None => {}
        }
        let operands: Vec<_> = inputs.iter().map(|input| input.data).collect();
        let results = self.draft.apply_many(op.clone(), &operands);
        results.into_iter().map(Value::shared).collect()
    }
}
