//! Matching what a caller gives to what a model takes.

use std::collections::HashMap;

use unspool_gpu_rnn::Value;
use unspool_ir::{Error, Labels, Result, Tensor, bail, ensure, error};

use crate::{Device, DeviceTensor, Model, Port, convert};

/// How many names an error lists.
const MAX_LISTED: usize = 20;

/// An input of a run. It is made with `into` from a [`Tensor`] or a [`DeviceTensor`], or from a reference to either.
#[derive(Clone, Debug)]
pub struct Argument(Given);

#[derive(Clone, Debug)]
enum Given {
    Host(Tensor),
    Kept(DeviceTensor),
}

impl From<Tensor> for Argument {
    fn from(tensor: Tensor) -> Self {
        Self(Given::Host(tensor))
    }
}

impl From<&Tensor> for Argument {
    fn from(tensor: &Tensor) -> Self {
        tensor.clone().into()
    }
}

impl From<DeviceTensor> for Argument {
    fn from(tensor: DeviceTensor) -> Self {
        Self(Given::Kept(tensor))
    }
}

impl From<&DeviceTensor> for Argument {
    fn from(tensor: &DeviceTensor) -> Self {
        tensor.clone().into()
    }
}

/// Of the port with this name. `role` says in an error what the ports are.
pub(crate) fn position<'a>(
    ports: impl IntoIterator<Item = &'a Port, IntoIter: Clone>,
    role: &str,
    name: &str,
) -> Result<usize> {
    let ports = ports.into_iter();
    let Some(position) = ports.clone().position(|port| port.name == name) else {
        let names = ports.map(|port| port.name.escape_debug().to_string());
        let known = Vec::from_iter(names.take(MAX_LISTED)).join(", ");
        bail!(
            Invalid,
            "there is no {role} '{}'; expected one of: {known}",
            name.escape_debug()
        )
    };
    Ok(position)
}

/// Converts a tensor to a port's element type, if that loses nothing but the digits of floats.
pub(crate) fn converted(port: &Port, tensor: &Tensor) -> Result<Tensor> {
    convert::faithfully(tensor, port.dtype, format_args!("input '{}'", port.name))
}

/// A tensor of a port's element type, unless it does not fit the port.
pub(crate) fn accepted(port: &Port, tensor: &Tensor) -> Result<Tensor> {
    let tensor = converted(port, tensor)?;
    check_shape(port, tensor.shape())?;
    Ok(tensor)
}

pub(crate) fn given_twice(port: &Port) -> Error {
    error!(Invalid, "input '{}' is given twice", port.name)
}

/// Gives a port its value, unless it has one.
pub(crate) fn give_once<T>(port: &Port, slot: &mut Option<T>, value: T) -> Result<()> {
    match slot.replace(value) {
        Some(_) => Err(given_twice(port)),
        None => Ok(()),
    }
}

fn check_shape(port: &Port, shape: &[usize]) -> Result<()> {
    let Some(axes) = &port.axes else {
        return Ok(());
    };
    let fits = axes.len() == shape.len()
        && axes
            .iter()
            .zip(shape)
            .all(|(axis, &size)| axis.size().is_none_or(|own| own == size));
    ensure!(
        fits,
        Invalid,
        "expected input '{}' to have the shape {}, found {shape:?}",
        port.name,
        port.shape_text()
    );
    Ok(())
}

/// The value of each port, or `None` for an optional one that is left out.
pub(crate) fn resolve<N: AsRef<str>>(
    ports: &[Port],
    device: &Device,
    given: impl Iterator<Item = (N, Argument)>,
) -> Result<Vec<Option<Value>>> {
    let mut values = vec![None; ports.len()];
    for (name, Argument(tensor)) in given {
        let index = position(ports, "input", name.as_ref())?;
        let port = &ports[index];
        let value = match tensor {
            Given::Host(tensor) => Value::Host(converted(port, &tensor)?),
            Given::Kept(kept) if kept.device.gpu_id() == device.gpu_id() => kept.value,
            Given::Kept(kept) => {
                bail!(
                    Invalid,
                    "input '{}' is on another device, {}; copy it with to_host",
                    port.name,
                    kept.device
                )
            }
        };
        let (wanted, found) = (port.dtype, value.dtype());
        ensure!(
            found == wanted,
            Invalid,
            "expected input '{}' to be {wanted}, found {found}",
            port.name
        );
        check_shape(port, value.shape())?;
        give_once(port, &mut values[index], value)?;
    }
    check_given(ports, values.iter().map(Option::is_some))?;
    Ok(values)
}

/// Fails unless every input that is not optional is given.
pub(crate) fn check_given(ports: &[Port], given: impl Iterator<Item = bool>) -> Result<()> {
    for (port, is_given) in ports.iter().zip(given) {
        ensure!(
            is_given || port.optional,
            Invalid,
            "input '{}' is missing; expected {}{}",
            port.name,
            port.dtype,
            port.shape_text()
        );
    }
    Ok(())
}

/// Whether a model can trust its labels, given the shape of each input that it has.
pub(crate) fn labels_for<'a>(
    model: &'a Model,
    shapes: impl Iterator<Item = Option<&'a [usize]>>,
) -> Result<Labels> {
    let given = model
        .inputs()
        .iter()
        .zip(shapes)
        .filter_map(|(port, shape)| Some((port, shape?)));
    match check_labels(given) {
        Ok(()) => Ok(Labels::Trusted),
        Err(_) if model.0.source.labels == Labels::Untrusted => Ok(Labels::Untrusted),
        Err(error) => Err(error),
    }
}

/// Fails unless the equally labelled axes of these inputs have equal sizes.
pub(crate) fn check_labels<'a>(
    inputs: impl Iterator<Item = (&'a Port, &'a [usize])>,
) -> Result<()> {
    let mut seen = HashMap::new();
    for (port, shape) in inputs {
        for (label, size) in port.labels().zip(shape) {
            let Some(label) = label else { continue };
            let (first, expected) = *seen.entry(label).or_insert((&port.name, size));
            ensure!(
                size == expected,
                Invalid,
                "'{label}' is {expected} in input '{first}', but {size} in input '{}'",
                port.name
            );
        }
    }
    Ok(())
}
