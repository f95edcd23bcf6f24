//! Marks the ports that are ragged, and those that measure them.
//!
//! Batching says which they are. A file can only say so by its names and types.

use unspool_ir::{Axis, DType, Output};

use crate::Port;

/// What batching knows, and names would only suggest.
pub(crate) struct Known<'a> {
    pub label: &'a str,
    pub ragged: &'a [String],
    /// The outputs that one example has. The others are shapes.
    pub own_outputs: &'a [Output],
}

fn is_vector_of(port: &Port, label: &str) -> bool {
    port.dtype.is_integer() && port.labels().eq([Some(label)])
}

fn all_labels(ports: &[Port]) -> impl Iterator<Item = &str> {
    ports.iter().flat_map(Port::labels).flatten()
}

/// A label such as `batch_1`, if this is a vector of lengths along it.
fn numbered_batch_label(port: &Port) -> Option<&str> {
    let label = port.labels().next()??;
    let is_numbered = label.strip_prefix("batch_")?.parse::<u32>().is_ok();
    (is_numbered && port.name.ends_with("_lengths") && is_vector_of(port, label)).then_some(label)
}

/// `batch`, unless the example has an axis of that name itself, and lengths show another.
fn batch_label(inputs: &[Port]) -> Option<&str> {
    let numbered = inputs.iter().find_map(numbered_batch_label);
    numbered.or_else(|| all_labels(inputs).find(|&label| label == "batch"))
}

/// The label of the axis that an input gives the lengths of.
fn measured(port: &Port, inputs: &[Port], batch: &str, known: Option<&Known>) -> Option<String> {
    let others = || all_labels(inputs).filter(|&label| label != batch);
    let label = match (port.name.strip_suffix("_lengths"), known) {
        (Some(named), Some(known)) => known.ragged.iter().find(|label| *label == named)?,
        (Some(named), None) => named,
        (None, None) if port.name == "lengths" => {
            others().find(|&label| label == "time" || others().all(|other| other == label))?
        }
        (None, _) => return None,
    };
    (is_vector_of(port, batch) && others().any(|other| other == label)).then(|| label.into())
}

/// The output that another gives the shapes of.
fn shaped(port: &Port, outputs: &[Port], known: Option<&Known>) -> Option<String> {
    let name = port.name.strip_suffix("_shape")?;
    let whole = outputs.iter().find(|output| output.name == name)?;
    let rank = whole.axes.as_ref()?.len().checked_sub(1)?;
    let fits = matches!(port.axes.as_deref(), Some([_, size]) if size.size() == Some(rank));
    let own_outputs = known.map_or(&[][..], |known| known.own_outputs);
    let is_users = own_outputs.iter().any(|own| own.name == port.name);
    (fits && port.dtype == DType::I64 && !is_users).then(|| name.into())
}

/// Fills in `ragged_axes`, `lengths_of` and `shape_of`. Gives the label of the batch axis, if there is one.
pub(crate) fn mark(
    inputs: &mut [Port],
    outputs: &mut [Port],
    known: Option<&Known>,
) -> Option<String> {
    let batch = known
        .map(|known| known.label)
        .or_else(|| batch_label(inputs))?
        .to_string();
    let measures: Vec<_> = inputs
        .iter()
        .map(|port| measured(port, inputs, &batch, known))
        .collect();
    let shapes: Vec<_> = outputs
        .iter()
        .map(|port| shaped(port, outputs, known))
        .collect();
    let is_measured = |axis: &Axis| {
        axis.label()
            .is_some_and(|label| measures.iter().flatten().any(|it| it == label))
    };
    let axes_where = |port: &Port, test: &dyn Fn(usize, &Axis) -> bool| {
        let axes = port.axes.iter().flatten().enumerate();
        Vec::from_iter(axes.filter(|&(at, axis)| test(at, axis)).map(|(at, _)| at))
    };
    for (port, label) in inputs.iter_mut().zip(&measures) {
        port.ragged_axes = axes_where(port, &|_, axis| is_measured(axis));
        port.lengths_of.clone_from(label);
    }
    for (port, name) in outputs.iter_mut().zip(&shapes) {
        port.ragged_axes = match shapes.iter().flatten().any(|name| *name == port.name) {
            true => axes_where(port, &|at, axis| at > 0 && axis.size().is_none()),
            false => axes_where(port, &|_, axis| is_measured(axis)),
        };
        port.shape_of.clone_from(name);
    }
    Some(batch)
}
