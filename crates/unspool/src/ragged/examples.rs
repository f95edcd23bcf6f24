//! The examples of a batched model: reading them, padding them into a batch, and taking a padded
//! batch apart.

use std::borrow::Borrow;

use unspool_ir::{Axis, Layout, Result, Shape, Tensor, bail, ensure, error};

use crate::collate::{corner, example, stack};
use crate::inputs;
use crate::model::Model;
use crate::Port;

/// One example's inputs.
pub(crate) struct Example {
    /// For each input of the model that has a batch axis and is given.
    pub tensors: Vec<Option<Tensor>>,
    /// For each ragged label.
    pub lengths: Vec<usize>,
}

impl Example {
    /// What the example's cost goes by.
    pub fn length(&self) -> usize {
        self.lengths.iter().copied().max().unwrap_or(1)
    }
}

/// How a model holds a batch of examples.
pub(crate) struct Collation {
    pub model: Model,
    pub label: String,
    /// For each input that examples give: where its batch axis is, and what is left for one.
    own: Vec<Option<(usize, Port)>>,
    /// The position of each input of lengths, and the label that it measures.
    pub lengths: Vec<(usize, String)>,
}

/// Where a port has its batch axis, and what is left of it for one example.
fn for_one(port: &Port, label: &str) -> Option<(usize, Port)> {
    let axis = port.labels().position(|own| own == Some(label))?;
    let mut own = port.clone();
    own.axes.as_mut()?.remove(axis);
    Some((axis, own))
}

impl Collation {
    pub fn new(model: &Model) -> Result<Self> {
        let has_label = |label: &&String| {
            model
                .inputs()
                .iter()
                .any(|port| for_one(port, label).is_some())
        };
        let Some(label) = model.0.batch_label.as_ref().filter(has_label).cloned() else {
            bail!(
                Invalid,
                "no input has an axis labelled 'batch'; if the model is for one example, call Model::batch first"
            )
        };
        let ports = model.inputs().iter();
        let own = ports
            .clone()
            .map(|port| for_one(port, &label).filter(|_| port.lengths_of.is_none()));
        let lengths = ports
            .enumerate()
            .filter_map(|(at, port)| Some((at, port.lengths_of.clone()?)));
        Ok(Self {
            own: own.collect(),
            lengths: lengths.collect(),
            model: model.clone(),
            label,
        })
    }

    /// Whether examples give an input.
    pub fn is_own(&self, input: usize) -> bool {
        self.own[input].is_some()
    }

    fn ragged_label(&self, axis: &Axis) -> Option<usize> {
        self.lengths
            .iter()
            .position(|(_, label)| axis.label() == Some(label))
    }

    fn measure(&self, tensors: Vec<Option<Tensor>>) -> Result<Example> {
        let mut lengths = vec![None; self.lengths.len()];
        for (own, tensor) in self.own.iter().zip(&tensors) {
            let (Some((_, port)), Some(tensor)) = (own, tensor) else {
                continue;
            };
            for (axis, &size) in port.axes.iter().flatten().zip(tensor.shape()) {
                let known = self
                    .ragged_label(axis)
                    .map(|at| *lengths[at].get_or_insert(size));
                ensure!(
                    known.is_none_or(|known| known == size),
                    Invalid,
                    "its inputs differ in '{axis}'"
                );
            }
        }
        Ok(Example {
            tensors,
            lengths: lengths.into_iter().map(Option::unwrap_or_default).collect(),
        })
    }

    /// Checks and converts what a caller gives for one example.
    pub fn read<N: AsRef<str>, T: Borrow<Tensor>>(
        &self,
        given: impl IntoIterator<Item = (N, T)>,
    ) -> Result<Example> {
        let mut tensors = vec![None; self.own.len()];
        let ports = || {
            self.own
                .iter()
                .enumerate()
                .filter_map(|(at, own)| Some((at, &own.as_ref()?.1)))
        };
        for (name, tensor) in given {
            let number = inputs::position(
                ports().map(|(_, port)| port),
                "input of an example",
                name.as_ref(),
            )?;
            let (at, port) = ports().nth(number).expect("it was found there");
            let tensor = inputs::converted(port, tensor.borrow())?;
            inputs::check_shape(port, tensor.shape())?;
            ensure!(
                tensors[at].replace(tensor).is_none(),
                Invalid,
                "each example must give '{}' once",
                port.name
            );
        }
        self.measure(tensors)
    }

    /// Fails unless two examples can be in one batch.
    pub fn check_alike(&self, first: &Example, other: &Example) -> Result<()> {
        for (own, pair) in self
            .own
            .iter()
            .zip(first.tensors.iter().zip(&other.tensors))
        {
            let (port, a, b) = match (own, pair) {
                (Some((_, port)), (Some(a), Some(b))) => (port, a.shape(), b.shape()),
                (Some((_, port)), (Some(_), None) | (None, Some(_))) => {
                    bail!(Invalid, "each example must give '{}' once", port.name)
                }
                _ => continue,
            };
            for (at, axis) in port.axes.iter().flatten().enumerate() {
                ensure!(
                    a[at] == b[at] || self.ragged_label(axis).is_some(),
                    Invalid,
                    "the examples differ on axis {at} of '{}', which is not ragged",
                    port.name
                );
            }
        }
        Ok(())
    }

    /// One example's part of an input that has been checked, without its padding.
    pub fn part(
        &self,
        input: usize,
        all: &Tensor,
        index: usize,
        lengths: &[usize],
    ) -> Option<Tensor> {
        let (axis, port) = self.own[input].as_ref()?;
        Some(
            self.unpadded(port, Layout::dense(all.shape()).at(*axis, index), lengths)
                .read(all),
        )
    }

    fn unpadded(&self, own: &Port, layout: Layout, lengths: &[usize]) -> Layout {
        let size = |axis| self.ragged_label(axis).map_or(usize::MAX, |at| lengths[at]);
        corner(
            layout,
            &own.axes.iter().flatten().map(size).collect::<Shape>(),
        )
    }

    /// The examples' lengths for one ragged label.
    pub fn lengths_of(examples: &[&Example], label: usize) -> Tensor {
        examples
            .iter()
            .map(|example| example.lengths[label] as i64)
            .collect::<Vec<_>>()
            .into()
    }

    /// The model's inputs for a padded batch.
    pub fn pad(
        &self,
        examples: &[&Example],
        shared: &[Option<Tensor>],
    ) -> Result<Vec<Option<Tensor>>> {
        let mut inputs = shared.to_vec();
        for (at, own) in self.own.iter().enumerate() {
            let column: Option<Vec<_>> = examples
                .iter()
                .map(|example| example.tensors[at].as_ref())
                .collect();
            if let (Some((axis, _)), Some(column)) = (own, column) {
                inputs[at] = Some(stack(&column, *axis)?);
            }
        }
        for (label, (at, _)) in self.lengths.iter().enumerate() {
            let port = &self.model.inputs()[*at];
            inputs[*at] = Some(inputs::converted(port, &Self::lengths_of(examples, label))?);
        }
        Ok(inputs)
    }

    /// For each output of an example: its position, its batch axis, and the position of its shapes.
    pub fn outputs(&self) -> Result<Vec<(usize, usize, Option<usize>)>> {
        let ports = self.model.outputs();
        let place = |(at, port): (usize, &Port)| {
            let shapes = self.model.shapes_of(port);
            if self.model.0.metadata.is_batched || shapes.is_some() {
                return Ok((at, 0, shapes));
            }
            let is_known = !port.axes.iter().flatten().any(|axis| *axis == Axis::Any);
            let own = for_one(port, &self.label).filter(|_| is_known);
            let unknown = || {
                error!(
                    Unsupported,
                    "cannot tell each example's part of the output {port}"
                )
            };
            Ok((at, own.ok_or_else(unknown)?.0, None))
        };
        ports
            .iter()
            .enumerate()
            .filter(|(_, port)| port.shape_of.is_none())
            .map(place)
            .collect()
    }

    /// For each output of an example, that of every example, from the model's padded outputs.
    pub fn unpad(&self, examples: &[&Example], outputs: &[Tensor]) -> Result<Vec<Vec<Tensor>>> {
        let column = |(at, axis, shapes): (usize, usize, Option<usize>)| {
            let all = &outputs[at];
            let own = for_one(&self.model.outputs()[at], &self.label).filter(|_| shapes.is_none());
            let part = |(index, given): (usize, &&Example)| match &own {
                Some((_, own)) => self
                    .unpadded(
                        own,
                        Layout::dense(all.shape()).at(axis, index),
                        &given.lengths,
                    )
                    .read(all),
                None => example(all, index, shapes.map(|at| &outputs[at])),
            };
            examples.iter().enumerate().map(part).collect()
        };
        Ok(self.outputs()?.into_iter().map(column).collect())
    }
}
