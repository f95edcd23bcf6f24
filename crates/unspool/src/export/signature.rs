//! The names and axes of an export's inputs and outputs.

use std::collections::{BTreeMap, HashSet};

use unspool_ir::{Axis, Graph, Input, Result, bail, ensure, error};

use super::ExportOptions;
use crate::pipelines;

pub(super) fn renamed<'a>(renames: &'a [(String, String)], name: &'a str) -> &'a str {
    renames
        .iter()
        .rfind(|(old, _)| old == name)
        .map_or(name, |(_, new)| new)
}

pub(super) fn check_renames(
    renames: &[(String, String)],
    role: &str,
    exists: impl Fn(&str) -> bool,
) -> Result<()> {
    for (old, new) in renames {
        ensure!(exists(old), Invalid, "there is no {role} '{old}' to rename");
        ensure!(
            !new.is_empty(),
            Invalid,
            "the new name of the {role} '{old}' is empty"
        );
    }
    Ok(())
}

/// The label asked for on each axis of one input or output.
fn labels(
    options: &ExportOptions,
    name: &str,
    rank: usize,
    warnings: &mut Vec<String>,
) -> Result<BTreeMap<usize, String>> {
    let mut labels = BTreeMap::new();
    let asked = options.dynamic_axes.iter().filter(|(own, ..)| own == name);
    for (position, (_, axis, label)) in asked.enumerate() {
        let out_of_range = |_| {
            error!(
                Invalid,
                "dynamic axis {axis} is out of range for '{name}', which has {rank} axes"
            )
        };
        let resolved = unspool_ir::resolve_index(*axis, rank).map_err(out_of_range)?;
        if labels.contains_key(&resolved) {
            warnings.push(format!(
                "dynamic axis {axis} of '{name}' is given more than once; the first one counts"
            ));
        }
        labels.entry(resolved).or_insert_with(|| {
            label
                .clone()
                .unwrap_or_else(|| format!("{name}_dynamic_axes_{}", position + 1))
        });
    }
    Ok(labels)
}

pub(super) fn inputs(
    graph: &Graph,
    options: &ExportOptions,
    warnings: &mut Vec<String>,
) -> Result<Vec<Input>> {
    check_renames(&options.input_names, "input", |old| {
        graph.inputs.iter().any(|input| input.name == old)
    })?;
    let mut inputs = graph.inputs.clone();
    for input in &mut inputs {
        input.name = renamed(&options.input_names, &input.name).into();
        for (axis, label) in labels(options, &input.name, input.axes.len(), warnings)? {
            input.axes[axis] = Axis::Named(label);
        }
    }
    for (label, size) in &options.pinned {
        let axes = inputs
            .iter_mut()
            .flat_map(|input| &mut input.axes)
            .filter(|axis| axis.label() == Some(label));
        ensure!(
            axes.map(|axis| *axis = Axis::Fixed(*size)).count() > 0,
            Invalid,
            "no input has an axis labelled '{label}'"
        );
    }
    check_freedom(graph, &inputs)?;
    Ok(inputs)
}

/// An axis of an input that was fixed, and no longer is.
struct Freed {
    input: usize,
    axis: usize,
    size: usize,
}

/// Fails if the model's types rule out other sizes for the freed axes, each alone or all together.
fn check_freedom(graph: &Graph, inputs: &[Input]) -> Result<()> {
    let mut freed = Vec::new();
    for (input, (new, old)) in inputs.iter().zip(&graph.inputs).enumerate() {
        for (axis, (new, old)) in new.axes.iter().zip(&old.axes).enumerate() {
            if let (None, Some(size)) = (new.size(), old.size()) {
                freed.push(Freed { input, axis, size });
            }
        }
    }
    let largest = freed.iter().map(|it| it.size).fold(1, usize::max);
    let together = (freed.len() > 1).then_some(&freed[..]);
    for trial in freed.chunks(1).chain(together) {
        let attempt = |resize: &dyn Fn(usize) -> usize| {
            let mut resized = inputs.to_vec();
            for it in trial {
                resized[it.input].axes[it.axis] = Axis::Fixed(resize(it.size));
            }
            let mut resized = resized.into_iter();
            pipelines::rebind(graph, graph.labels, |draft, old| {
                draft.input(resized.next().unwrap_or_else(|| old.clone()))
            })
        };
        // A model may need its sizes to keep their differences, or else their ratios.
        let outcome = attempt(&|size| size + largest).or_else(|_| attempt(&|size| 2 * size.max(1)));
        if let Err(cause) = outcome {
            let describe = |Freed { input, axis, size }: &Freed| {
                format!("axis {axis} of '{}' at {size}", inputs[*input].name)
            };
            bail!(
                Invalid,
                "the model fixes {}, so it cannot be dynamic. At another size: {cause}",
                Vec::from_iter(trial.iter().map(describe)).join(" and ")
            );
        }
    }
    Ok(())
}

/// The declared axes of each output of the finished graph.
pub(super) fn output_axes(
    graph: &Graph,
    options: &ExportOptions,
    warnings: &mut Vec<String>,
) -> Result<Vec<Vec<Axis>>> {
    let names: HashSet<_> = graph
        .inputs
        .iter()
        .map(|input| &input.name)
        .chain(graph.outputs.iter().map(|output| &output.name))
        .collect();
    let unknown: std::collections::BTreeSet<_> = options
        .dynamic_axes
        .iter()
        .map(|(name, ..)| name)
        .filter(|name| !names.contains(name))
        .collect();
    warnings.extend(
        unknown.iter().map(|name| {
            format!("dynamic axes are given for '{name}', which is no input or output")
        }),
    );

    // Labels only describe, so here they can be believed even where the graph itself may not rely on them.
    let trusting = pipelines::trusting(graph);
    let typed = trusting.as_ref().unwrap_or(graph);
    let input_axes: HashSet<_> = graph.inputs.iter().flat_map(|input| &input.axes).collect();
    let axes_of = |(output, &value): (&unspool_ir::Output, _)| {
        let declared = output.declared.as_deref();
        let mut axes = typed.axes(value).unwrap_or_else(|| {
            let highest_rank = typed.ty(value).ranks().ilog2() as usize;
            vec![Axis::Any; declared.map_or(highest_rank, <[_]>::len)]
        });
        // An imported label is kept where nothing is known, unless it would claim an input's size.
        let hints = declared.filter(|declared| declared.len() == axes.len());
        for (axis, hint) in axes.iter_mut().zip(hints.unwrap_or_default()) {
            if *axis == Axis::Any && hint.label().is_some() && !input_axes.contains(hint) {
                *axis = hint.clone();
            }
        }
        for (axis, label) in labels(options, &output.name, axes.len(), warnings)? {
            axes[axis] = Axis::Named(label);
        }
        Ok(axes)
    };
    graph
        .outputs
        .iter()
        .zip(&typed.body.results)
        .map(axes_of)
        .collect()
}
