//! Inputs for `check` and `bench` when the user gives none.

use anyhow::{Result, bail, ensure};
use clap::Args;
use fastrand::Rng;
use unspool_ir::allocate;
use unspool_ir::limits::{MAX_TENSOR_BYTES, checked_len};

use super::arguments::{Inputs, sized};
use crate::{Axis, DType, Model, NamedTensors, Port, Tensor};

const BATCH: usize = 4;
const OTHER_SIZES: usize = 32;

#[derive(Args, Default)]
pub struct GivenOrMadeUp {
    #[command(flatten)]
    pub given: Inputs,
    /// The size of a labelled axis in made-up inputs [default: 4 for a batch, else 32]
    #[arg(long, value_name = "LABEL=SIZE", value_parser = sized, conflicts_with = "files")]
    dim: Vec<(String, usize)>,
}

/// The elements of a tensor, if that is within the limits.
fn count(dtype: DType, shape: &[usize]) -> Result<usize> {
    Ok(checked_len(dtype, shape, MAX_TENSOR_BYTES)?)
}

pub fn random(rng: &mut Rng, shape: &[usize], scale: f32) -> Result<Tensor> {
    let values = (0..count(DType::F32, shape)?).map(|_| (2.0 * rng.f32() - 1.0) * scale);
    Ok(Tensor::new(shape, allocate::collected(values)?)?)
}

/// Lengths are spread from `longest` down. Other integers are 0 or 1, which any table has,
/// and one that `is_lone` in its example is 1, since it may count trips.
fn integers(
    rng: &mut Rng,
    shape: &[usize],
    longest: Option<usize>,
    is_lone: bool,
) -> Result<Tensor> {
    let count = count(DType::I64, shape)?;
    let values = (0..count).map(|index| match longest {
        Some(longest) => (longest - index * longest / count) as i64,
        None if is_lone => 1,
        None => rng.i64(0..2),
    });
    Ok(Tensor::new(shape, allocate::collected(values)?)?)
}

fn is_batch(label: &str) -> bool {
    label.to_lowercase().contains("batch")
}

/// The label that an input gives the lengths of. Files name theirs in many ways, so this guesses.
fn measured_label<'a>(port: &'a Port, labels: &[&'a str]) -> Option<&'a str> {
    if !port.name.contains("length") {
        return None;
    }
    let named = port.name.strip_suffix("_lengths");
    let known = port
        .lengths_of
        .as_deref()
        .or(named.filter(|label| labels.contains(label)));
    known.or_else(|| labels.iter().copied().find(|label| !is_batch(label)))
}

impl GivenOrMadeUp {
    /// Tells `note` of each input that it makes up.
    pub fn get(&self, model: &Model, note: &mut impl FnMut(String)) -> Result<NamedTensors> {
        if !self.given.files.is_empty() {
            return self.given.read();
        }
        let ports = model.inputs();
        let labels: Vec<_> = ports.iter().flat_map(Port::labels).flatten().collect();
        for (label, _) in &self.dim {
            ensure!(
                labels.contains(&label.as_str()),
                "no input has an axis labelled '{label}'"
            );
        }
        let mut rng = Rng::with_seed(0);
        let wanted = ports
            .iter()
            .filter(|port| !port.optional || port.name == "lengths");
        let entries = wanted.map(|port| {
            let tensor = self.make_up(port, &labels, &mut rng)?;
            let name = port.name.escape_debug();
            note(format!(
                "made up {name}: {}{:?}",
                port.dtype,
                tensor.shape()
            ));
            Ok((&port.name, tensor))
        });
        entries.collect()
    }

    fn size(&self, label: &str) -> usize {
        match self.dim.iter().rfind(|(given, _)| given == label) {
            Some((_, size)) => *size,
            None if is_batch(label) => BATCH,
            None => OTHER_SIZES,
        }
    }

    fn make_up(&self, port: &Port, labels: &[&str], rng: &mut Rng) -> Result<Tensor> {
        let name = port.name.escape_debug();
        let Some(axes) = &port.axes else {
            bail!(
                "input '{name}' has no declared rank; give it with --input, or its rank with --rank {name}=N"
            )
        };
        let size = |axis: &Axis| {
            let label = axis.label().unwrap_or_default();
            axis.size().unwrap_or_else(|| self.size(label))
        };
        let shape: Vec<_> = axes.iter().map(size).collect();
        let tensor = if port.dtype.is_float() {
            random(rng, &shape, 1.0)?
        } else {
            let longest = measured_label(port, labels).map(|label| self.size(label));
            let is_lone = port.labels().all(|label| label.is_some_and(is_batch));
            integers(rng, &shape, longest, is_lone)?
        };

        Ok(tensor.cast(port.dtype))
    }
}
