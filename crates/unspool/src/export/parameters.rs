//! The names of an export's weights, and whether they are constants or inputs.

use std::collections::{BTreeMap, HashSet};

use unspool_ir::{
    Axis, Constant, Draft, Graph, Input, Origin, Result, Rewriter, Tensor, Unchanged, ValueId, Var,
};

use super::signature::renamed;
use super::{ExportOptions, WeightsAs};
use crate::Port;

/// One weight, and the values that hold it: a layer that is applied twice makes two of each.
struct Parameter<'a> {
    constant: &'a Constant,
    values: Vec<ValueId>,
}

/// The weights by the name that they should get. Different ones may want the same.
fn by_name<'a>(
    graph: &'a Graph,
    options: &'a ExportOptions,
) -> BTreeMap<&'a str, Vec<Parameter<'a>>> {
    let mut all = BTreeMap::<_, Vec<Parameter>>::new();
    for (value, constant) in graph.constants() {
        let Some(name) = &constant.name else { continue };
        let namesakes = all
            .entry(renamed(&options.parameter_names, name))
            .or_default();
        match namesakes.iter_mut().find(|it| it.constant == constant) {
            Some(known) => known.values.push(value),
            None => namesakes.push(Parameter {
                constant,
                values: vec![value],
            }),
        }
    }
    all
}

fn declare<'g>(draft: &'g Draft, name: String, tensor: Tensor, weights: WeightsAs) -> Var<'g> {
    match weights {
        WeightsAs::Initializers | WeightsAs::ExternalData => {
            let name = Some(name.into());
            draft.parameter(Constant { name, tensor })
        }
        WeightsAs::Inputs | WeightsAs::InputsWithDefaults => {
            let axes = tensor.shape().iter().map(|&size| Axis::Fixed(size));
            let mut input = Input::new(name, tensor.dtype(), axes);
            input.default = (weights == WeightsAs::InputsWithDefaults).then_some(tensor);
            draft.input(input)
        }
    }
}

/// The graph with new inputs, and with its parameters renamed or made inputs too.
pub(super) fn with_signature(
    graph: &Graph,
    mut inputs: Vec<Input>,
    outputs: &[Port],
    options: &ExportOptions,
) -> Result<Graph> {
    let draft = Draft::new(graph.labels);
    let rewriter = Rewriter::new(graph, &draft);
    let _origin = draft.at(Some(Origin::Internal));
    let mut taken: HashSet<String> = inputs.iter().map(|input| input.name.clone()).collect();
    for port in outputs {
        taken.insert(renamed(&options.output_names, &port.name).into());
    }
    if options.weights == WeightsAs::Inputs {
        inputs.iter_mut().for_each(|input| input.default = None);
    }
    let inputs: Vec<_> = inputs.into_iter().map(|input| draft.input(input)).collect();

    let parameters = by_name(graph, options);
    for (wanted, namesakes) in &parameters {
        let numbered = (1..).map(|number| format!("{wanted}_{number}"));
        let spare = numbered.filter(|name| !parameters.contains_key(name.as_str()));
        let names = [wanted.to_string()].into_iter().chain(spare);
        let free = names.filter(|name| taken.insert(name.clone()));
        for (parameter, name) in namesakes.iter().zip(free) {
            let tensor = parameter.constant.tensor.clone();
            let translation = declare(&draft, name, tensor, options.weights);
            for &value in &parameter.values {
                rewriter.set(value, translation);
            }
        }
    }
    rewriter.finish(&mut Unchanged, &inputs)
}
