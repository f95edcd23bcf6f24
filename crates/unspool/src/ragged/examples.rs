//! The examples of a batched model: reading them, padding them into a batch, and taking a padded
//! batch apart.

use std::borrow::Borrow;

use unspool_ir::{Axis, Layout, Result, Shape, Tensor, bail, ensure};
use unspool_passes::Place;

use crate::Port;
use crate::collate::{corner, example, stack};
use crate::inputs;
use crate::model::Model;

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

/// A port that has a batch axis.
struct Batched {
    axis: usize,
    /// What is left of it for one example.
    one: Port,
}

impl Batched {
    fn new(port: &Port, label: &str) -> Option<Self> {
        let axis = port.axis_of(label)?;
        let mut one = port.clone();
        one.axes.as_mut()?.remove(axis);
        Some(Self { axis, one })
    }
}

/// How a model holds a batch of examples.
pub(crate) struct Collation {
    pub model: Model,
    pub label: String,
    /// For each input of the model, if examples give it.
    own: Vec<Option<Batched>>,
    /// The position of each input of lengths, and the label that it measures.
    pub lengths: Vec<(usize, String)>,
}

impl Collation {
    pub fn new(model: &Model) -> Result<Self> {
        let has_label = |label: &&String| {
            let mut ports = model.inputs().iter();
            ports.any(|port| port.axis_of(label).is_some())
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
            .map(|port| Batched::new(port, &label).filter(|_| port.lengths_of.is_none()));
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

    /// The inputs that examples give, by their positions, as they are for one.
    fn own_ports(&self) -> impl Iterator<Item = (usize, &Port)> + Clone {
        let all = self.own.iter().enumerate();
        all.filter_map(|(at, own)| Some((at, &own.as_ref()?.one)))
    }

    /// The position of an axis's label among those that have lengths.
    fn ragged_label(&self, axis: &Axis) -> Option<usize> {
        self.lengths
            .iter()
            .position(|(_, label)| axis.label() == Some(label))
    }

    fn measure(&self, tensors: Vec<Option<Tensor>>) -> Result<Example> {
        let mut lengths = vec![None; self.lengths.len()];
        for (input, port) in self.own_ports() {
            let Some(tensor) = &tensors[input] else {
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
        for (name, tensor) in given {
            let ports = self.own_ports().map(|(_, port)| port);
            let number = inputs::position(ports, "input of an example", name.as_ref())?;
            let (at, port) = self.own_ports().nth(number).expect("it was found there");
            let tensor = inputs::accepted(port, tensor.borrow())?;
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
        for (input, port) in self.own_ports() {
            let (a, b) = match (&first.tensors[input], &other.tensors[input]) {
                (Some(a), Some(b)) => (a.shape(), b.shape()),
                (None, None) => continue,
                _ => bail!(Invalid, "each example must give '{}' once", port.name),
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
        let own = self.own[input].as_ref()?;
        Some(self.unpadded(own, all, index, lengths))
    }

    fn unpadded(&self, port: &Batched, all: &Tensor, index: usize, lengths: &[usize]) -> Tensor {
        let size = |axis| self.ragged_label(axis).map_or(usize::MAX, |at| lengths[at]);
        let largest: Shape = port.one.axes.iter().flatten().map(size).collect();
        let padded = Layout::dense(all.shape()).at(port.axis, index);
        corner(padded, &largest).read(all)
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
            if let (Some(own), Some(column)) = (own, column) {
                inputs[at] = Some(stack(&column, own.axis)?);
            }
        }
        for (label, (at, _)) in self.lengths.iter().enumerate() {
            let port = &self.model.inputs()[*at];
            inputs[*at] = Some(inputs::converted(port, &Self::lengths_of(examples, label))?);
        }
        Ok(inputs)
    }

    /// Where the model has each output of an example.
    pub fn outputs(&self) -> Result<Vec<Place>> {
        let place = |(output, port): (usize, &Port)| {
            let shapes = self.model.shapes_of(port);
            let batch_axis = match self.model.0.metadata.is_batched || shapes.is_some() {
                true => 0,
                false => self.labelled_batch_axis(port)?,
            };
            Ok(Place {
                output,
                batch_axis,
                shapes,
            })
        };
        let ports = self.model.outputs().iter().enumerate();
        let own = ports.filter(|(_, port)| port.shape_of.is_none());
        own.map(place).collect()
    }

    /// Of an output that only its labels describe. An axis that has none could be ragged.
    fn labelled_batch_axis(&self, port: &Port) -> Result<usize> {
        let is_known = port.axes.iter().flatten().all(|axis| *axis != Axis::Any);
        match port.axis_of(&self.label) {
            Some(axis) if is_known => Ok(axis),
            _ => bail!(
                Unsupported,
                "cannot tell each example's part of the output {port}"
            ),
        }
    }

    /// For each output of an example, that of every example, from the model's padded outputs.
    pub fn unpad(&self, examples: &[&Example], outputs: &[Tensor]) -> Result<Vec<Vec<Tensor>>> {
        let column = |place: Place| {
            let all = &outputs[place.output];
            let shapes = place.shapes.map(|at| &outputs[at]);
            let port = Batched::new(&self.model.outputs()[place.output], &self.label);
            let part = |index: usize| match (&port, shapes) {
                (Some(port), None) => self.unpadded(port, all, index, &examples[index].lengths),
                _ => example(all, index, shapes),
            };
            (0..examples.len()).map(part).collect()
        };
        Ok(self.outputs()?.into_iter().map(column).collect())
    }
}
