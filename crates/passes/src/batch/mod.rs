//! Automatic batching: a program for one example becomes an ordinary graph for a batch, in which each example gets
//! exactly what it would get alone.
//!
//! Each value is shared, or else has a new first axis, and then each of its axes may be ragged: padded at the end,
//! with a vector of lengths beside it. Padding may hold anything, and is replaced by `select` just before an operator
//! would read it. Inside a branch or a loop only some examples are *active*; the others compute garbage that must
//! not fault and is never kept. Code that could fault with no example active does not run then.

mod branches;
mod broadcast;
mod edges;
mod harmless;
mod indexing;
mod joined;
mod layers;
mod layout;
mod loops;
mod rows;
mod sizes;
mod value;

use std::collections::HashMap;

use unspool_ir::internal::{BuilderInternals, VarInternals};
use unspool_ir::{
    Axis, Block, Builder, DType, Dim, Draft, Graph, Hazard, Input, Labels, Node, Op, Origin,
    Output, Result, Rewriter, Type, ValueId, Var, bail, ensure,
};

use crate::lengths::{checked_lengths, longest};
use edges::{Kinds, any};
pub use joined::{Form, Joined, join};
pub(crate) use joined::{Layout, Rows};
use value::{Extent, Value};

/// Gives every input but the `shared` ones, and every output, a first axis labelled `batch_label`.
///
/// Each `ragged` label adds the input `LABEL_lengths`. An output whose shape can differ between examples is padded
/// with zeros and comes with `NAME_shape`. The graph must have only tensors, and labels that are trusted.
pub fn batch(
    graph: &Graph,
    batch_label: &str,
    ragged: &[String],
    shared: &[String],
) -> Result<Graph> {
    let draft = Draft::new(Labels::Trusted);
    let _origin = draft.at(Some(Origin::Internal));
    let is_shared = |input: &Input| shared.contains(&input.name) || input.default.is_some();
    let add_input = |input: &Input| {
        let axes = (!is_shared(input))
            .then(|| batch_label.into())
            .into_iter()
            .chain(input.axes.clone());
        draft.input(Input {
            axes: axes.collect(),
            ..input.clone()
        })
    };
    let data: Vec<_> = graph.inputs.iter().map(add_input).collect();
    let Some((_, first)) = graph
        .inputs
        .iter()
        .zip(&data)
        .find(|(input, _)| !is_shared(input))
    else {
        bail!(
            Invalid,
            "every input is shared, so there is nothing to batch"
        )
    };
    let mut batcher = Batcher::new(Rewriter::new(graph, &draft), first.size(0));

    let mut lengths = HashMap::new();
    for label in ragged {
        let has_label = |(input, &data): (&Input, _)| {
            Some((
                is_shared(input),
                data,
                input
                    .axes
                    .iter()
                    .position(|axis| axis.label() == Some(label))?,
            ))
        };
        let holders: Vec<_> = graph
            .inputs
            .iter()
            .zip(&data)
            .filter_map(has_label)
            .collect();
        let Some(&(_, holder, axis)) = holders.first() else {
            bail!(Invalid, "no input has an axis labelled '{label}'")
        };
        ensure!(
            holders.iter().all(|holder| !holder.0),
            Invalid,
            "'{label}' cannot be ragged, because a shared input has it"
        );
        let name = format!("{label}_lengths");
        let _origin = draft.at(Some(Origin::Named(format!("input '{name}'").into())));
        let given = draft.input(Input::new(name, DType::I64, [Axis::from(batch_label)]));
        lengths.insert(
            label.as_str(),
            checked_lengths(given, Var::size(holder, axis + 1)),
        );
    }
    let argument = |(input, &data): (&Input, &Var<'_>)| match is_shared(input) {
        true => Value::shared(draft.var(data.value_id())),
        false => Value::each(
            draft.var(data.value_id()),
            input
                .axes
                .iter()
                .map(|axis| lengths.get(axis.label()?).copied()),
        ),
    };
    let results = batcher.block(
        &graph.body,
        graph.inputs.iter().zip(&data).map(argument).collect(),
    );
    graph
        .outputs
        .iter()
        .zip(results)
        .for_each(|(output, value)| _ = batcher.output(output, value));
    crate::remove_dead(&draft.finish()?)
}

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
        for &input in node
            .inputs
            .iter()
            .filter(|input| !batcher.values.contains_key(input))
        {
            batcher.rewriter.set(input, outer.get(input));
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
        let (draft, (values, context, counters, kinds, zero_padded)) =
            (rewriter.draft, Default::default());
        Self {
            rewriter,
            draft,
            g: Builder::for_draft(draft),
            count,
            values,
            context,
            extents: vec![HashMap::new()],
            counters,
            kinds,
            zero_padded,
        }
    }

    fn get(&self, id: ValueId) -> Value<'g> {
        let constant = || Value {
            dims: self.rewriter.source.shape(id).into(),
            ..Value::shared(self.rewriter.get(id))
        };
        self.values.get(&id).cloned().unwrap_or_else(constant)
    }

    fn set(&mut self, id: ValueId, mut value: Value<'g>) {
        value.dims = self.rewriter.source.shape(id).into();
        value.lengths.resize(value.dims.len(), None);
        for axis in 0..value.dims.len() {
            let (dim, Some(lengths)) = (value.dims[axis].clone(), value.lengths[axis]) else {
                continue;
            };
            match dim.fixed() {
                Some(size) => {
                    value = value
                        .resized(axis, self.draft.int(size))
                        .with_lengths(axis, None)
                }
                None if self.known_extent(&dim).is_none() => self.remember(
                    dim,
                    Extent {
                        lengths: Some(lengths),
                        padded: value.padded(axis),
                    },
                ),
                None => {}
            }
        }
        self.values.insert(id, value);
    }

    /// Translates a block into the draft's open one. After a mistake there are no results.
    fn block(&mut self, block: &'g Block, arguments: Vec<Value<'g>>) -> Vec<Value<'g>> {
        block
            .params
            .iter()
            .zip(arguments)
            .for_each(|(&param, argument)| self.set(param, argument));
        for node in &block.nodes {
            self.translate(node);
        }
        block
            .results
            .iter()
            .filter(|_| !self.draft.has_failed())
            .map(|&result| self.get(result))
            .collect()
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
                _ = self
                    .draft
                    .record(error.within(format_args!("cannot batch {node}")))
            }
        }
    }

    fn node(&mut self, node: &'g Node) -> Result<Vec<Value<'g>>> {
        let inputs: Vec<_> = node.inputs.iter().map(|&id| self.get(id)).collect();
        let is_shared = inputs.iter().all(|input| !input.each) && node.op != Op::Seed;
        if node.blocks.is_empty() && is_shared {
            return Ok(self.shared(&node.op, inputs));
        }
        let (x, dims) = (
            inputs[0].clone(),
            self.rewriter.source.shape(node.outputs[0]),
        );
        let one = match &node.op {
            Op::Check(message) => Value {
                data: self
                    .draft
                    .check(x.data, self.filled(&inputs[1], true).data, message),
                ..x
            },
            Op::Size(axis) => x.lengths[*axis].map_or_else(
                || Value::shared(x.padded(*axis)),
                |lengths| Value::each(lengths, []),
            ),
            Op::Rank => Value::shared(self.draft.apply(Op::Rank, &[x.data]) - 1),
            Op::AssumeRank(rank) => Value {
                data: self.draft.apply(Op::AssumeRank(rank + 1), &[x.data]),
                ..x
            },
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
        self.draft
            .apply_many(
                op.clone(),
                &Vec::from_iter(inputs.iter().map(|input| input.data)),
            )
            .into_iter()
            .map(Value::shared)
            .collect()
    }

    /// Gives whether the output comes with one of shapes.
    fn output(&self, output: &Output, value: Value<'g>) -> bool {
        let declared = output
            .declared
            .as_ref()
            .map(|axes| vec![Axis::Any; axes.len() + 1]);
        let mut value = self.lifted(value);
        if !matches!(self.draft.ty(value.data), Type::Tensor(_)) || !value.is_ragged() {
            let name = output.name.clone();
            self.draft.output(Output { name, declared }, value.data);
            return false;
        }
        let is_clean = self.zero_padded.contains(&value.data.value_id());
        for axis in 0..value.rank() {
            value = value.lengths[axis]
                .map_or(value.clone(), |lengths| value.cut(axis, longest(lengths)));
        }
        let sizes: Vec<_> = (0..value.rank())
            .map(|axis| value.size(axis).expand([self.count]))
            .collect();
        self.draft.output(
            Output::new(&output.name),
            if is_clean {
                value.data
            } else {
                value.filled(0).data
            },
        );
        self.draft.output(
            Output::new(format!("{}_shape", output.name)),
            self.g.stack(1, &sizes),
        );
        true
    }
}
