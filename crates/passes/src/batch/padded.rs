//! The inputs and outputs of a padded batch.

use std::collections::HashMap;

use unspool_ir::internal::VarInternals;
use unspool_ir::{
    Axis, DType, Draft, Graph, Input, Labels, Origin, Output, Result, Rewriter, Var, bail, ensure,
};

use super::Batcher;
use super::value::Value;
use crate::lengths::{checked_lengths, longest};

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
    let add_port = |input| Port::add(&draft, input, batch_label, shared);
    let ports: Vec<_> = graph.inputs.iter().map(add_port).collect();
    let Some(first) = ports.iter().find(|port| !port.is_shared) else {
        bail!(
            Invalid,
            "every input is shared, so there is nothing to batch"
        )
    };
    let mut batcher = Batcher::new(Rewriter::new(graph, &draft), first.data.size(0));

    let mut lengths = HashMap::new();
    for label in ragged {
        lengths.insert(label.as_str(), add_lengths(&ports, label, batch_label)?);
    }
    let arguments = ports.iter().map(|port| port.value(&lengths)).collect();
    let results = batcher.block(&graph.body, arguments);
    for (output, value) in graph.outputs.iter().zip(results) {
        batcher.output(output, value);
    }
    crate::remove_dead(&draft.finish()?)
}

/// An input of the example's graph, and what stands for it in the batch's.
struct Port<'g> {
    input: &'g Input,
    is_shared: bool,
    data: Var<'g>,
}

impl<'g> Port<'g> {
    fn add(draft: &'g Draft, input: &'g Input, batch_label: &str, shared: &[String]) -> Self {
        let is_shared = shared.contains(&input.name) || input.default.is_some();
        let mut batched = input.clone();
        if !is_shared {
            batched.axes.insert(0, batch_label.into());
        }
        Self {
            input,
            is_shared,
            data: draft.input(batched),
        }
    }

    /// Given the lengths of each ragged label.
    fn value(&self, lengths: &HashMap<&str, Var<'g>>) -> Value<'g> {
        if self.is_shared {
            return Value::shared(self.data);
        }
        let own = |axis: &Axis| lengths.get(axis.label()?).copied();
        Value::each(self.data, self.input.axes.iter().map(own))
    }
}

/// Adds the input of lengths for a ragged label, and gives them once they are checked.
fn add_lengths<'g>(ports: &[Port<'g>], label: &str, batch_label: &str) -> Result<Var<'g>> {
    let holders: Vec<_> = ports
        .iter()
        .filter_map(|port| Some((port, port.input.axis_labelled(label)?)))
        .collect();
    let Some(&(holder, axis)) = holders.first() else {
        bail!(
            Invalid,
            "no input has an axis labelled '{label}'; make it a dynamic axis first"
        )
    };
    ensure!(
        holders.iter().all(|(port, _)| !port.is_shared),
        Invalid,
        "'{label}' cannot be ragged, because a shared input has it"
    );
    let draft = Draft::of(holder.data);
    let name = format!("{label}_lengths");
    ensure!(
        ports.iter().all(|port| port.input.name != name),
        Invalid,
        "there is already an input '{name}'; is the model batched already?"
    );
    let _origin = draft.at(Some(Origin::Named(format!("input '{name}'").into())));
    let given = draft.input(Input::new(name, DType::I64, [Axis::from(batch_label)]));
    Ok(checked_lengths(given, holder.data.size(axis + 1)))
}

impl<'g> Batcher<'g> {
    /// Adds an output, and gives whether it is ragged, and so is followed by one of shapes.
    pub(super) fn output(&self, output: &Output, value: Value<'g>) -> bool {
        let name = output.name.clone();
        let mut value = self.lifted(value);
        if !self.is_ranked(&value) || !value.is_ragged() {
            let with_batch = |axes: &Vec<Axis>| vec![Axis::Any; axes.len() + 1];
            let declared = output.declared.as_ref().map(with_batch);
            self.draft.output(Output { name, declared }, value.data);
            return false;
        }
        let is_clean = self.zero_padded.contains(&value.data.value_id());
        for axis in 0..value.rank() {
            if let Some(lengths) = value.lengths[axis] {
                value = value.cut(axis, longest(lengths));
            }
        }
        let sizes: Vec<_> = (0..value.rank())
            .map(|axis| value.size(axis).expand([self.count]))
            .collect();
        let clean = if is_clean { value } else { value.filled(0) };
        self.draft.output(Output::new(&name), clean.data);
        let shapes = self.g.stack(1, &sizes);
        self.draft
            .output(Output::new(format!("{name}_shape")), shapes);
        true
    }
}
