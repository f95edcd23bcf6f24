//! Makes a graph that takes a padded batch take one example, by giving it a batch of one that has
//! no padding. Its masks then say nothing, and `find_scalars` removes them.

use unspool_ir::{Draft, Graph, Input, Labels, Origin, Output, Result, Rewriter, Unchanged, bail};

/// Where a padded graph has one of an example's outputs.
#[derive(Clone, Copy)]
pub struct Place {
    /// Its position among the outputs.
    pub output: usize,
    /// The axis that counts examples.
    pub batch_axis: usize,
    /// The output that gives each example's shape of this one.
    pub shapes: Option<usize>,
}

/// How a graph's inputs and outputs hold a batch.
pub struct Padding<'a> {
    /// Of the batch axis.
    pub label: &'a str,
    /// The name of each input of lengths, and the label of the axis that it measures.
    pub lengths: Vec<(&'a str, &'a str)>,
    /// Those of an example.
    pub outputs: Vec<Place>,
}

/// The graph must have only tensors. The new one has neither lengths nor shapes.
pub fn one_example(graph: &Graph, padding: &Padding) -> Result<Graph> {
    let draft = Draft::new(Labels::Trusted);
    let _origin = draft.at(Some(Origin::Internal));
    let measured = |input: &Input| padding.lengths.iter().find(|(name, _)| *name == input.name);
    let add_input = |input: &Input| {
        let Some(axis) = input.axis_labelled(padding.label) else {
            return draft.input(input.clone());
        };
        let mut axes = input.axes.clone();
        axes.remove(axis);
        draft
            .input(Input::new(&input.name, input.dtype, axes))
            .unsqueeze(axis)
    };
    let given: Vec<_> = graph
        .inputs
        .iter()
        .map(|input| measured(input).is_none().then(|| add_input(input)))
        .collect();
    let size_of = |label| {
        let mut inputs = graph.inputs.iter().zip(&given);
        inputs.find_map(|(input, &x)| Some(x?.size(input.axis_labelled(label)?)))
    };
    // The one example is as long as the axis that its length measures.
    let lengths_for = |input: &Input| {
        let &(_, label) = measured(input)?;
        Some(size_of(label)?.cast(input.dtype).unsqueeze(0))
    };
    let mut arguments = Vec::new();
    for (input, x) in graph.inputs.iter().zip(&given) {
        let Some(argument) = x.or_else(|| lengths_for(input)) else {
            bail!(
                Invalid,
                "no input has the axis that '{}' measures",
                input.name
            )
        };
        arguments.push(argument);
    }
    let results = Rewriter::new(graph, &draft).inline(&mut Unchanged, &graph.body, &arguments);
    for place in &padding.outputs {
        let mut own = results[place.output].gather(place.batch_axis, 0);
        if let Some(shapes) = place.shapes {
            for axis in 0..own.rank() {
                own = own.slice(axis, 0, results[shapes].gather(1, axis).gather(0, 0));
            }
        }
        draft.output(Output::new(&graph.outputs[place.output].name), own);
    }
    draft.finish()
}
