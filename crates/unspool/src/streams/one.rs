//! A model as it is for one stream: with a batch of 1, its shared inputs bound, and all its state in the open.

use std::collections::HashMap;

use unspool_ir::{
    Axis, Constant, DType, Dim, Draft, Graph, Input, Labels, Node, Op, Origin, Output, Pass,
    Result, Rewriter, Tensor, Type, Unchanged, ValueId, Var, bail, ensure, error,
};
use unspool_passes::Rule;

use super::StreamOptions;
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

/// The graph with a batch of 1, without the inputs that callers of [`Streams`](super::Streams) do not give.
fn narrowed(model: &Model, source: &Graph, options: &StreamOptions) -> Result<Graph> {
    let mut declared = source.inputs.clone();
    let mut batch_labels = vec![Axis::from("batch")];
    for (_, input, axis) in &options.state {
        let axes = &mut declared[inputs::position(model.inputs(), "input", input)?].axes;
        let Some(axis) = *axis else { continue };
        let batch = axes.get_mut(axis).ok_or_else(|| {
            error!(
                Invalid,
                "the input '{input}' has no axis {axis} for the batch"
            )
        })?;
        ensure!(
            batch.size().is_none_or(|size| size == 1),
            Invalid,
            "axis {axis} of the input '{input}' is fixed at {batch}, not 1"
        );
        batch_labels.extend(
            Some(std::mem::replace(batch, Axis::Fixed(1))).filter(|axis| axis.label().is_some()),
        );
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
    let mut bound = Vec::from_iter(declared.iter().map(|input| {
        input
            .default
            .clone()
            .filter(|_| options.state.iter().all(|state| state.1 != input.name))
    }));
    for (name, tensor) in &options.shared {
        let index = inputs::position(model.inputs(), "input", name)?;
        let tensor = inputs::converted(&model.inputs()[index], tensor)?;
        inputs::check_shape(&model.inputs()[index], tensor.shape())?;
        bound[index] = Some(tensor);
    }

    let draft = Draft::new(Labels::Trusted);
    let is_lengths = |index: usize| {
        source.inputs[index].name == "lengths" && source.inputs[index].axes == [Axis::from("batch")]
    };
    let mut values: Vec<_> = (0..declared.len())
        .map(|index| match &bound[index] {
            Some(tensor) => draft.parameter(Constant {
                name: Some(declared[index].name.as_str().into()),
                tensor: tensor.clone(),
            }),
            None if is_lengths(index) => draft.int(0),
            None => draft.input(declared[index].clone()),
        })
        .collect();
    let mut full = None;
    if let Some(index) =
        (0..declared.len()).find(|&index| is_lengths(index) && bound[index].is_none())
    {
        let time = declared.iter().zip(&values).find_map(|(input, value)| {
            Some(value.size(input.axes.iter().position(|axis| axis.size().is_none())?))
        });
        let time = time.ok_or_else(|| {
            error!(
                Invalid,
                "the model takes 'lengths', but no input has a time axis"
            )
        })?;
        values[index] = time.expand([1]).cast(declared[index].dtype);
        full = Some((source.body.params[index], draft.content(time)));
    }
    let graph = Rewriter::new(source, &draft).finish(&mut WithoutPacking { full }, &values)?;
    let graph = unspool_passes::keep_empty_chunks(&graph)?;
    pipelines::simplify(&pipelines::lower(graph)?, Some(Rule::Fold))
}

impl StateTensor {
    fn declare<'g>(&self, draft: &'g Draft) -> Var<'g> {
        draft.input(Input::new(
            &self.input,
            self.initial.dtype(),
            self.initial.shape().iter().map(|&size| Axis::Fixed(size)),
        ))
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
    for (output, input, _) in &options.state {
        let position = inputs::position(model.outputs(), "output", output)?;
        sources.entry(input.clone()).or_insert(position);
    }
    if !sources.is_empty() {
        return Ok((graph, sources));
    }
    let chunked = unspool_passes::stream(&graph)?;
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
        let named = |input: &Input| sources.get(&input.name).copied();
        let chunk: Vec<_> = graph
            .inputs
            .iter()
            .map(|input| named(input).is_none().then(|| draft.input(input.clone())))
            .collect();
        let (mut values, mut fed) = (Vec::new(), Vec::new());
        for (input, chunk) in graph.inputs.iter().zip(chunk) {
            let Some(output) = named(input) else {
                values.extend(chunk);
                continue;
            };
            let Some(shape) = input
                .axes
                .iter()
                .map(Axis::size)
                .collect::<Option<Vec<_>>>()
            else {
                bail!(
                    Invalid,
                    "the state '{}' must have fixed sizes on all axes but the batch's",
                    input.name
                )
            };
            let state = StateTensor {
                input: input.name.clone(),
                initial: input
                    .default
                    .clone()
                    .map_or_else(|| Tensor::zeros(input.dtype, shape), Ok)?,
            };
            values.push(state.declare(&draft));
            fed.push((state, output));
        }
        let results = Rewriter::new(&graph, &draft).inline(&mut Unchanged, &graph.body, &values);
        for (output, &value) in graph.outputs[..own_outputs].iter().zip(&results) {
            draft.output(output.clone(), value);
        }

        let mut state = Vec::new();
        for (own, output) in fed {
            let next = results[output];
            let _origin = draft.at(Some(Origin::Named(
                format!("the next value of the state '{}'", own.input).into(),
            )));
            let next = draft.apply(Op::AssumeRank(own.initial.shape().len()), &[next]);
            let fits = own
                .initial
                .shape()
                .iter()
                .enumerate()
                .fold(draft.flag(true), |all, (axis, &size)| {
                    all & next.size(axis).equal(size)
                });
            let next = draft.check(
                next,
                fits,
                &format!("expected the shape {:?}", own.initial.shape()),
            );
            draft.output(
                Output::new(format!("next {}", own.input)),
                next.cast(own.initial.dtype())
                    .reshape(own.initial.shape().to_vec()),
            );
            state.push(own);
        }
        Ok(Self {
            model: Inner::new(draft.finish()?)?.into(),
            state,
        })
    }
}
