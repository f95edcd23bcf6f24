//! Pads examples into a batch and takes the results apart again, guided by the names of a model's ports and axes.

use std::borrow::Borrow;

use unspool_ir::{Axis, Layout, Result, Shape, Stored, Tensor, bail, ensure, error, with_stored};

use crate::{Model, NamedTensors, Port, inputs};

pub(crate) struct Collation<'m> {
    model: &'m Model,
    batch_label: &'m str,
    /// Each input of lengths, and the label of the axis that it measures.
    lengths: Vec<(&'m Port, &'m str)>,
}

pub(crate) struct Batch<'m> {
    pub count: usize,
    pub inputs: Vec<(&'m str, Tensor)>,
    /// Each ragged label, and each example's size for it.
    sizes: Vec<(&'m str, Vec<usize>)>,
}

fn labels(port: &Port) -> impl Iterator<Item = Option<&str>> {
    port.axes.iter().flatten().map(Axis::label)
}

/// Pads tensors of one type and rank with zeros at their ends, and stacks them on a new axis.
pub(crate) fn stack(tensors: &[&Tensor], axis: usize) -> Result<Tensor> {
    let largest = |axis| {
        tensors
            .iter()
            .map(|tensor| tensor.shape()[axis])
            .max()
            .unwrap_or(0)
    };
    let mut shape: Shape = (0..tensors[0].shape().len()).map(largest).collect();
    shape.insert(axis, tensors.len());
    let (mut all, layout) = (
        Tensor::zeros(tensors[0].dtype(), &shape)?,
        Layout::dense(&shape),
    );
    with_stored!(all.dtype(), T => {
        let target = T::view_mut(&mut all);
        for (index, tensor) in tensors.iter().enumerate() {
            Layout::dense(tensor.shape()).copy(T::view(tensor), &corner(layout.at(axis, index), tensor.shape()), target);
        }
    });
    Ok(all)
}

fn corner(layout: Layout, shape: &[usize]) -> Layout {
    shape
        .iter()
        .enumerate()
        .fold(layout, |view, (axis, &size)| {
            view.narrowed(axis, 0, size.min(view.shape[axis]))
        })
}

/// One example's part of a batched output, given the output of all their shapes if there is one.
pub(crate) fn example(all: &Tensor, index: usize, shapes: Option<&Tensor>) -> Tensor {
    let layout = Layout::dense(all.shape()).at(0, index);
    let own = shapes.map(|shapes| {
        Layout::dense(shapes.shape())
            .at(0, index)
            .read(shapes)
            .to_vec::<i64>()
    });
    corner(
        layout,
        &own.iter()
            .flatten()
            .map(|&size| size as usize)
            .collect::<Shape>(),
    )
    .read(all)
}

impl<'m> Collation<'m> {
    pub fn new(model: &'m Model) -> Result<Self> {
        let batch_label = model
            .0
            .batched
            .as_ref()
            .map_or("batch", |batched| &batched.label);
        let all_labels = || model.inputs().iter().flat_map(labels).flatten();
        if !all_labels().any(|label| label == batch_label) {
            bail!(
                Invalid,
                "no input has an axis labelled 'batch'; if the model is for one example, call Model::batch first"
            );
        }
        let others = || all_labels().filter(|&label| label != batch_label);
        let time = others().find(|&label| label == "time" || others().all(|other| other == label));
        let measured = |port: &'m Port| {
            let label = match port.name.strip_suffix("_lengths") {
                Some(wanted) => all_labels().find(|&label| label == wanted),
                None => time.filter(|_| port.name == "lengths" && model.0.batched.is_none()),
            };
            label
                .filter(|_| labels(port).eq([Some(batch_label)]) && port.dtype.is_integer())
                .map(|label| (port, label))
        };
        Ok(Self {
            model,
            batch_label,
            lengths: model.inputs().iter().filter_map(measured).collect(),
        })
    }

    /// Where a port has its batch axis, and what is left of it for one example.
    fn for_one(&self, port: &Port) -> Option<(usize, Port)> {
        let (axis, mut own) = (
            labels(port).position(|label| label == Some(self.batch_label))?,
            port.clone(),
        );
        own.axes.as_mut()?.remove(axis);
        Some((axis, own))
    }

    pub fn join<N: AsRef<str>, T: Borrow<Tensor>>(
        &self,
        examples: impl IntoIterator<Item = impl IntoIterator<Item = (N, T)>>,
    ) -> Result<Batch<'m>> {
        let given = self
            .model
            .inputs()
            .iter()
            .filter(|port| self.lengths.iter().all(|(lengths, _)| lengths != port));
        let ports: Vec<_> = given
            .filter_map(|port| Some((port.name.as_str(), self.for_one(port)?)))
            .collect();
        let (mut columns, mut count) = (vec![Vec::new(); ports.len()], 0);
        for example in examples {
            let mut add = |(name, tensor): (N, T)| -> Result<()> {
                let index = inputs::position(
                    ports.iter().map(|(_, (_, port))| port),
                    "input of an example",
                    name.as_ref(),
                )?;
                let port = &ports[index].1.1;
                ensure!(
                    columns[index].len() == count,
                    Invalid,
                    "each example must give '{}' once",
                    port.name
                );
                let tensor = inputs::converted(port, tensor.borrow())?;
                inputs::check_shape(port, tensor.shape())?;
                columns[index].push(tensor);
                Ok(())
            };
            example
                .into_iter()
                .try_for_each(&mut add)
                .map_err(|error| error.within(format_args!("example {count}")))?;
            count += 1;
        }
        let mut batch = Batch {
            count,
            inputs: Vec::new(),
            sizes: Vec::new(),
        };
        for ((name, (batch_axis, port)), column) in ports
            .iter()
            .zip(&columns)
            .filter(|(_, column)| !column.is_empty())
        {
            ensure!(
                column.len() == count,
                Invalid,
                "each example must give '{name}' once"
            );
            for (axis, label) in labels(port).enumerate() {
                let sizes: Vec<_> = column.iter().map(|tensor| tensor.shape()[axis]).collect();
                let ragged = self
                    .lengths
                    .iter()
                    .find(|(_, measured)| Some(*measured) == label);
                match (
                    ragged,
                    batch.sizes.iter().find(|(known, _)| Some(*known) == label),
                ) {
                    (Some((_, label)), Some((_, known))) if *known != sizes => {
                        bail!(Invalid, "an example's inputs differ in '{label}'")
                    }
                    (Some(&(lengths, label)), None) => {
                        batch.inputs.push((
                            &lengths.name,
                            Vec::from_iter(sizes.iter().map(|&size| size as i64)).into(),
                        ));
                        batch.sizes.push((label, sizes));
                    }
                    (None, _) if sizes.iter().any(|&size| size != sizes[0]) => {
                        bail!(
                            Invalid,
                            "the examples differ on axis {axis} of '{name}', which is not ragged"
                        )
                    }
                    _ => {}
                }
            }
            batch.inputs.push((
                name,
                stack(&column.iter().collect::<Vec<_>>(), *batch_axis)?,
            ));
        }
        Ok(batch)
    }

    pub fn split(&self, batch: &Batch, outputs: &NamedTensors) -> Result<Vec<NamedTensors>> {
        let ports = self.model.outputs();
        let shapes_of = |port: &Port| {
            self.model
                .shapes_of(port)
                .map(|at| &outputs[&ports[at].name])
        };
        let shapes: Vec<_> = ports
            .iter()
            .filter_map(|port| Some(&ports[self.model.shapes_of(port)?]))
            .collect();
        let part = |port: &Port, index: usize| -> Result<Tensor> {
            let all = &outputs[&port.name];
            if self.model.0.batched.is_some() || shapes_of(port).is_some() {
                return Ok(example(all, index, shapes_of(port)));
            }
            let unknown = || {
                error!(
                    Unsupported,
                    "cannot tell each example's part of the output {port}"
                )
            };
            let (axis, own) = self
                .for_one(port)
                .filter(|_| !port.axes.iter().flatten().any(|axis| *axis == Axis::Any))
                .ok_or_else(unknown)?;
            let size = |label| {
                batch
                    .sizes
                    .iter()
                    .find(|(ragged, _)| Some(*ragged) == label)
                    .map_or(usize::MAX, |(_, sizes)| sizes[index])
            };
            Ok(corner(
                Layout::dense(all.shape()).at(axis, index),
                &labels(&own).map(size).collect::<Shape>(),
            )
            .read(all))
        };
        let one = |index| {
            ports
                .iter()
                .filter(|port| !shapes.contains(port))
                .map(|port| Ok((&port.name, part(port, index)?)))
                .collect()
        };
        (0..batch.count).map(one).collect()
    }
}
