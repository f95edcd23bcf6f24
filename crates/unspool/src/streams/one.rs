//! A model as it is for one stream: with a batch of 1, its shared inputs bound, and all its state in the open.

use std::collections::HashMap;

use unspool_ir::{
    Axis, Constant, DType, Dim, Draft, Graph, Input, Labels, Node, Op, Origin, Output, Pass,
    Result, Rewriter, Tensor, Type, Unchanged, ValueId, Var, bail, ensure,
};
use unspool_passes::Rule;

use super::{NamedState, StreamOptions};
use crate::model::Inner;
use crate::{Model, inputs, pipelines};

/// One tensor of a stream's state.
pub(super) struct StateTensor {
    pub input: String,
    pub initial: Tensor,
}

/// Its inputs are the chunk's and then the state's. Its outputs are the user's and then the state's.
pub(super) struct OneStream {
    pub model: Model,
    pub state: Vec<StateTensor>,
}

/// One stream fills its chunk, so packing by the lengths that say so changes nothing.
struct WithoutPacking {
    /// Those lengths in the source, and the chunk's length.
    full: Option<(ValueId, Dim)>,
}

impl Pass for WithoutPacking {
    fn node<'g>(
        &mut self,
        rewriter: &Rewriter<'g>,
        node: &'g Node,
        inputs: &[Var<'g>],
    ) -> Vec<Var<'g>> {
        let (draft, Some((lengths, time))) = (rewriter.draft, &self.full) else {
            return rewriter.copy(self, node, inputs);
        };
        let is_full = |value: ValueId| {
            let cast = rewriter
                .source
                .definition(value)
                .filter(|node| matches!(node.op, Op::Cast(_)));
            cast.map_or(value, |cast| cast.inputs[0]) == *lengths
        };
        match &node.op {
            Op::Pack if is_full(node.inputs[1]) && draft.dim(inputs[0], 0) == *time => {
                vec![inputs[0]]
            }
            Op::Unpack if !matches!(draft.ty(inputs[0]), Type::Packed(_)) => {
                let (x, lengths) = (inputs[0], rewriter.get(*lengths).cast(DType::I64));
                match inputs
                    .get(2)
                    .filter(|&&total| draft.content(total) != *time)
                {
                    Some(&total) => {
                        draft.apply_many(Op::Unpack, &[x.pack_padded(lengths), inputs[1], total])
                    }
                    None => vec![x, lengths],
                }
            }
            _ => rewriter.copy(self, node, inputs),
        }
    }
}

/// The source's inputs with a batch of 1, and with a label on each axis of no fixed size.
fn with_one_stream(model: &Model, source: &Graph, options: &StreamOptions) -> Result<Vec<Input>> {
    let mut declared = source.inputs.clone();
    let mut batch_labels = vec![Axis::from("batch")];
    for NamedState {
        input, batch_axis, ..
    } in &options.state
    {
        let axes = &mut declared[inputs::position(model.inputs(), "input", input)?].axes;
        let Some(axis) = *batch_axis else { continue };
        let Some(batch) = axes.get_mut(axis) else {
            bail!(
                Invalid,
                "the input '{input}' has no axis {axis} for the batch"
            )
        };
        ensure!(
            batch.size().is_none_or(|size| size == 1),
            Invalid,
            "axis {axis} of the input '{input}' is fixed at {batch}, not 1"
        );
        if batch.label().is_some() {
            batch_labels.push(batch.clone());
        }
        *batch = Axis::Fixed(1);
    }
    for input in &mut declared {
        for (index, axis) in input.axes.iter_mut().enumerate() {
            if batch_labels.contains(axis) {
                *axis = Axis::Fixed(1);
            } else if *axis == Axis::Any {
                *axis = Axis::Named(format!("{}:{index}", input.name));
            }
        }
    }
    Ok(declared)
}

/// For each input, the value that it has in every call: a shared one, or a default that is no state's.
fn bound_values(
    model: &Model,
    source: &Graph,
    options: &StreamOptions,
) -> Result<Vec<Option<Tensor>>> {
    let is_state = |name: &str| options.state.iter().any(|state| state.input == name);
    let default = |input: &Input| input.default.clone().filter(|_| !is_state(&input.name));
    let mut bound: Vec<_> = source.inputs.iter().map(default).collect();
    for (name, tensor) in &options.shared {
        let index = inputs::position(model.inputs(), "input", name)?;
        bound[index] = Some(inputs::accepted(&model.inputs()[index], tensor)?);
    }
    Ok(bound)
}

/// The graph with a batch of 1, without the inputs that callers of [`Streams`](super::Streams) do not give.
fn narrowed(model: &Model, source: &Graph, options: &StreamOptions) -> Result<Graph> {
    let declared = with_one_stream(model, source, options)?;
    let bound = bound_values(model, source, options)?;
    let is_lengths = |input: &Input| input.name == "lengths" && input.axes == [Axis::from("batch")];
    let lengths = source.inputs.iter().position(is_lengths);
    let lengths = lengths.filter(|&index| bound[index].is_none());

    let draft = Draft::new(Labels::Trusted);
    let mut values = Vec::new();
    for (index, (input, bound)) in declared.iter().zip(bound).enumerate() {
        values.push(match bound {
            Some(tensor) => draft.parameter(Constant {
                name: Some(input.name.as_str().into()),
                tensor,
            }),
            // It is filled in below, from an input that may come later.
            None if lengths == Some(index) => draft.int(0),
            None => draft.input(input.clone()),
        });
    }
    let mut full = None;
    if let Some(index) = lengths {
        let time = declared.iter().zip(&values).find_map(|(input, value)| {
            Some(value.size(input.axes.iter().position(|axis| axis.size().is_none())?))
        });
        let Some(time) = time else {
            bail!(
                Invalid,
                "the model takes 'lengths', but no input has a time axis"
            )
        };
        values[index] = time.expand([1]).cast(declared[index].dtype);
        full = Some((source.body.params[index], draft.content(time)));
    }
    let graph = Rewriter::new(source, &draft).finish(&mut WithoutPacking { full }, &values)?;
    let graph = unspool_passes::keep_empty_chunks(&graph)?;
    pipelines::simplify(&pipelines::lower(graph)?, Some(Rule::Fold))
}

impl StateTensor {
    fn new(input: &Input) -> Result<Self> {
        let sizes = input.axes.iter().map(Axis::size);
        let Some(shape) = sizes.collect::<Option<Vec<_>>>() else {
            bail!(
                Invalid,
                "the state '{}' must have fixed sizes on all axes but the batch's",
                input.name
            )
        };
        let initial = match &input.default {
            Some(default) => default.clone(),
            None => Tensor::zeros(input.dtype, shape)?,
        };
        Ok(Self {
            input: input.name.clone(),
            initial,
        })
    }

    fn declare<'g>(&self, draft: &'g Draft) -> Var<'g> {
        let axes = self.initial.shape().iter().map(|&size| Axis::Fixed(size));
        draft.input(Input::new(&self.input, self.initial.dtype(), axes))
    }

    /// Makes an output of its next value, which must fit the row that it goes to.
    fn give_next<'g>(&self, draft: &'g Draft, next: Var<'g>) {
        let (name, shape) = (&self.input, self.initial.shape());
        let origin = format!("the next value of the state '{name}'");
        let _origin = draft.at(Some(Origin::Named(origin.into())));
        let next = draft.apply(Op::AssumeRank(shape.len()), &[next]);
        let mut fits = draft.flag(true);
        for (axis, &size) in shape.iter().enumerate() {
            fits = fits & next.size(axis).equal(size);
        }
        let next = draft.check(next, fits, &format!("expected the shape {shape:?}"));
        let next = next.cast(self.initial.dtype()).reshape(shape.to_vec());
        draft.output(Output::new(format!("next {name}")), next);
    }
}

/// The graph with all its state as inputs, and for each of those the position of the output that
/// feeds it.
fn with_state(
    model: &Model,
    graph: Graph,
    options: &StreamOptions,
) -> Result<(Graph, HashMap<String, usize>)> {
    let mut sources = HashMap::new();
    for NamedState { output, input, .. } in &options.state {
        let position = inputs::position(model.outputs(), "output", output)?;
        sources.entry(input.clone()).or_insert(position);
    }
    if !sources.is_empty() {
        return Ok((graph, sources));
    }
    let chunked =
        unspool_passes::stream(&graph).map_err(|error| match model.0.metadata.is_batched {
            true => {
                error.within("the model is batched, and streams take the one from before `batch`")
            }
            false => error,
        })?;
    let found = chunked.inputs[graph.inputs.len()..].iter();
    sources.extend(found.map(|it| it.name.clone()).zip(graph.outputs.len()..));
    Ok((chunked, sources))
}

impl OneStream {
    pub fn new(model: &Model, options: &StreamOptions) -> Result<Self> {
        model.require_ranks()?;
        let graph = match &model.0.state_dict {
            Some(state_dict) if options.state.is_empty() && options.shared.is_empty() => {
                narrowed(model, &state_dict.for_one_sequence()?, options)?
            }
            _ => narrowed(model, &model.0.source, options)?,
        };
        let own_outputs = graph.outputs.len();
        let (graph, sources) = with_state(model, graph, options)?;
        let draft = Draft::new(Labels::Trusted);
        let _origin = draft.at(Some(Origin::Internal));
        let source_of = |input: &Input| sources.get(&input.name).copied();
        // The chunk's inputs are declared before any of the state's.
        let declare = |input: &Input| {
            source_of(input)
                .is_none()
                .then(|| draft.input(input.clone()))
        };
        let chunk: Vec<_> = graph.inputs.iter().map(declare).collect();
        let (mut values, mut state) = (Vec::new(), Vec::new());
        for (input, chunk) in graph.inputs.iter().zip(chunk) {
            values.push(match chunk {
                Some(value) => value,
                None => {
                    let own = StateTensor::new(input)?;
                    let value = own.declare(&draft);
                    state.push(own);
                    value
                }
            });
        }
        let results = Rewriter::new(&graph, &draft).inline(&mut Unchanged, &graph.body, &values);
        for (output, &value) in graph.outputs[..own_outputs].iter().zip(&results) {
            draft.output(output.clone(), value);
        }
        for own in &state {
            own.give_next(&draft, results[sources[&own.input]]);
        }
        Ok(Self {
            model: Inner::new(draft.finish()?)?.into(),
            state,
        })
    }
}
