//! The chunks of one call on their way into a batch, and their results on the way out.

use std::borrow::Borrow;
use std::collections::{BTreeMap, HashSet};

use unspool_gpu_rnn::Value;
use unspool_ir::{Result, Tensor};

use super::Stream;
use crate::collate::example;
use crate::{Device, Model, NamedTensors, Port, inputs};

/// The rows and tensors are in the caller's order.
#[derive(Default)]
pub(super) struct Chunks {
    pub streams: HashSet<Stream>,
    pub present_rows: Vec<usize>,
    pub next_rows: Vec<usize>,
    pub tensors: Vec<Vec<Tensor>>,
}

/// The tensor for each port.
pub(super) fn host_inputs<N: AsRef<str>>(
    ports: &[Port],
    given: impl Iterator<Item = (N, impl Borrow<Tensor>)>,
) -> Result<Vec<Tensor>> {
    let given = given.map(|(name, tensor)| (name, tensor.borrow().into()));
    let values = inputs::resolve(ports, &Device::cpu(), given)?;
    let tensors = values.iter().flatten().filter_map(Value::as_host);
    let tensors: Vec<_> = tensors.cloned().collect();
    inputs::check_labels(ports.iter().zip(tensors.iter().map(Tensor::shape)))?;
    Ok(tensors)
}

/// For each label on which the chunks differ, the size of each.
pub(super) fn ragged_lengths(ports: &[Port], chunks: &[Vec<Tensor>]) -> BTreeMap<String, Vec<i64>> {
    let mut lengths = BTreeMap::new();
    for (input, port) in ports.iter().enumerate() {
        for (axis, label) in port.labels().enumerate() {
            let Some(label) = label else { continue };
            let sizes = Vec::from_iter(chunks.iter().map(|it| it[input].shape()[axis] as i64));
            if sizes.iter().any(|&size| size != sizes[0]) {
                lengths.insert(label.into(), sizes);
            }
        }
    }
    lengths
}

/// The outputs that a caller has asked for.
pub(super) struct Wanted<'a> {
    /// Of the batched model's outputs that must be read back.
    positions: Vec<usize>,
    /// Each one's name, and where it and its shapes are among those that are read.
    outputs: Vec<(&'a str, usize, Option<usize>)>,
}

impl<'a> Wanted<'a> {
    pub fn new(batched: &Model, names: &[&'a str]) -> Result<Self> {
        let mut positions = Vec::new();
        let mut read = |position| {
            positions.push(position);
            positions.len() - 1
        };
        let mut outputs = Vec::new();
        for &name in names {
            let position = inputs::position(batched.outputs(), "output", name)?;
            let shapes = batched.shapes_of(&batched.outputs()[position]);
            outputs.push((name, read(position), shapes.map(&mut read)));
        }
        Ok(Self { positions, outputs })
    }

    /// What must be read back of the batched model's results.
    pub fn among(&self, results: &[Value]) -> Vec<Value> {
        self.positions
            .iter()
            .map(|&at| results[at].clone())
            .collect()
    }

    /// One chunk's part of what was read.
    pub fn of_chunk(&self, read: &[Tensor], chunk: usize) -> NamedTensors {
        let part = |&(name, at, shapes): &(&'a str, usize, Option<usize>)| {
            (name, example(&read[at], chunk, shapes.map(|at| &read[at])))
        };
        self.outputs.iter().map(part).collect()
    }
}
