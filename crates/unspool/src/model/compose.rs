//! Calling one model while another is built.

use std::collections::HashMap;

use unspool_ir::internal::VarInternals;
use unspool_ir::{Axis, Builder, Draft, Graph, Labels, Result, Rewriter, Type, Var, ensure};

use crate::seeds::Reseeded;
use crate::{Model, NamedTensors, Port, inputs, pipelines};

impl Model {
    /// Puts this model into the one being built, anywhere that a layer can go: on these inputs, it
    /// gives its outputs by name. The whole is then run, batched and exported as one model.
    ///
    /// Inputs are as in [`Session::run`](crate::Session::run), but are not converted to other types.
    ///
    /// ```
    /// use unspool::{DType, Device, Model, Session, Tensor};
    ///
    /// let double = Model::build(|g| g.output("y", g.input("x", DType::F32, ["n"]) * 2))?;
    /// let twice = Model::build(|g| {
    ///     let once = double.call(g, [("x", g.input("x", DType::F32, ["n"]))])["y"];
    ///     g.output("y", double.call(g, [("x", once)])["y"]);
    /// })?;
    /// let outputs = Session::new(&twice, &Device::cpu())?.run([("x", Tensor::from([3.0_f32]))])?;
    /// assert_eq!(outputs["y"].as_slice::<f32>()?, [12.0]);
    /// # Ok::<(), unspool::Error>(())
    /// ```
    #[track_caller]
    pub fn call<'g>(
        &self,
        g: Builder<'g>,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, Var<'g>)>,
    ) -> NamedTensors<Var<'g>> {
        let draft = Draft::of(g.constant(true));
        let _here = draft.here();
        let results = self
            .arguments(inputs)
            .and_then(|arguments| self.inline(draft, &arguments))
            .unwrap_or_else(|error| vec![draft.fail(error); self.outputs().len()]);
        let names = self.outputs().iter().map(|port| &port.name);
        names.zip(results).collect()
    }

    /// The value of each input, or `None` for an optional one that is left out.
    fn arguments<'g>(
        &self,
        given: impl IntoIterator<Item = (impl AsRef<str>, Var<'g>)>,
    ) -> Result<Vec<Option<Var<'g>>>> {
        let ports = self.inputs();
        let mut values = vec![None; ports.len()];
        for (name, value) in given {
            let at = inputs::position(ports, "input", name.as_ref())?;
            inputs::give_once(&ports[at], &mut values[at], fitted(&ports[at], value)?)?;
        }
        inputs::check_given(ports, values.iter().map(Option::is_some))?;
        Ok(values)
    }

    fn inline<'g>(&self, draft: &'g Draft, arguments: &[Option<Var<'g>>]) -> Result<Vec<Var<'g>>> {
        let model = self.for_ranks(|input| arguments[input].map(Var::rank))?;
        let given: Vec<_> = arguments.iter().map(Option::is_some).collect();
        let graph = pipelines::lower(model.with_inputs(&given, model.0.source.labels)?)?;
        let arguments = with_equal_labels(&graph, arguments.iter().flatten().copied().collect());
        // Two calls, or two trips of a loop around one, must not draw the same numbers.
        let results = Rewriter::new(&graph, draft).inline(
            &mut Reseeded(Draft::fresh_key),
            &graph.body,
            &arguments,
        );
        Ok(results
            .iter()
            .map(|result| draft.var(result.value_id()))
            .collect())
    }
}

/// `value` with the sizes that a port fixes. Those that cannot be checked now are checked in each run.
fn fitted<'g>(port: &Port, value: Var<'g>) -> Result<Var<'g>> {
    let draft = Draft::of(value);
    let expected = format!(
        "expected input '{}' to be {}{}",
        port.name,
        port.dtype,
        port.shape_text()
    );
    let axes = port
        .axes
        .clone()
        .unwrap_or_else(|| vec![Axis::Any; value.rank()]);
    let ty = draft.ty(value);
    let fits = match &ty {
        Type::Tensor(tensor) if tensor.dtype == port.dtype && tensor.rank() == axes.len() => {
            let mut sizes = tensor.shape.iter().zip(&axes);
            sizes.all(|(dim, axis)| axis.size().is_none_or(|size| !dim.differs(&size.into())))
        }
        _ => false,
    };
    ensure!(fits, Invalid, "{expected}, found {ty}");
    let mut fitted = value;
    for (index, axis) in axes.iter().enumerate() {
        if let Some(size) = axis.size()
            && draft.dim(value, index).size().is_none()
        {
            // The reshape tells the types what the check has made sure of.
            let mut sizes = fitted.sizes();
            let checked = draft.check(fitted, value.size(index).equal(size), &expected);
            sizes.splice(index..sizes.len().min(index + 1), [draft.int(size as i64)]);
            fitted = checked.reshape(sizes);
        }
    }
    Ok(fitted)
}

/// Checks that equal labels have equal sizes, if the graph was built on that.
fn with_equal_labels<'g>(graph: &Graph, mut arguments: Vec<Var<'g>>) -> Vec<Var<'g>> {
    if graph.labels == Labels::Untrusted {
        return arguments;
    }
    let mut sizes = HashMap::new();
    for (input, argument) in graph.inputs.iter().zip(&mut arguments) {
        let draft = Draft::of(*argument);
        for (index, axis) in input.axes.iter().enumerate() {
            let Some(label) = axis.label() else { continue };
            let size = argument.size(index);
            let is_same = size.equal(*sizes.entry(label).or_insert(size));
            if !draft.content(is_same).is(1) {
                let message = format!(
                    "'{label}' has another size in input '{}' than before",
                    input.name
                );
                *argument = draft.check(*argument, is_same, &message);
            }
        }
    }
    arguments
}
