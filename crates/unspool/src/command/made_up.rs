//! Inputs for `check` and `bench` when the user gives none.

use anyhow::{Result, ensure};
use clap::Args;

use super::arguments::{Inputs, sized};
use super::terminal::note;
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

pub fn random(rng: &mut fastrand::Rng, shape: &[usize], scale: f32) -> Result<Tensor> {
    let count = Tensor::zeros(DType::Bool, shape)?.len();
    Ok(Tensor::new(
        shape,
        (0..count)
            .map(|_| (2.0 * rng.f32() - 1.0) * scale)
            .collect(),
    )?)
}

impl GivenOrMadeUp {
    pub fn get(&self, model: &Model) -> Result<NamedTensors> {
        if !self.given.files.is_empty() {
            return self.given.read();
        }
        let labels: Vec<_> = model
            .inputs()
            .iter()
            .flat_map(|port| port.axes.iter().flatten())
            .filter_map(Axis::label)
            .collect();
        for (label, _) in &self.dim {
            ensure!(
                labels.contains(&label.as_str()),
                "no input has an axis labelled '{label}'"
            );
        }
        let size = |label: &str| match self.dim.iter().rfind(|(given, _)| given == label) {
            Some((_, size)) => *size,
            None if label.to_lowercase().contains("batch") => BATCH,
            None => OTHER_SIZES,
        };
        let mut rng = fastrand::Rng::with_seed(0);
        let make = |port: &Port| {
            let name = port.name.escape_debug();
            ensure!(
                port.axes.is_some(),
                "input '{name}' has no declared rank; give it with --input, or its rank with --rank {name}=N"
            );
            let sizes = port.axes.iter().flatten().map(|axis| {
                axis.size()
                    .unwrap_or_else(|| size(axis.label().unwrap_or_default()))
            });
            let shape: Vec<_> = sizes.collect();
            let mut tensor = random(&mut rng, &shape, 1.0)?;
            if !port.dtype.is_float() {
                // Lengths are spread over their axis. Other integers are 0 or 1, which any table has.
                let own = port
                    .name
                    .strip_suffix("_lengths")
                    .filter(|label| labels.contains(label));
                let longest = own.or_else(|| {
                    labels
                        .iter()
                        .copied()
                        .find(|label| !label.to_lowercase().contains("batch"))
                });
                let (count, longest) = (
                    tensor.len(),
                    longest.filter(|_| port.name.contains("length")).map(size),
                );
                let value = |index: usize| {
                    longest.map_or_else(
                        || rng.i64(0..2),
                        |longest| (longest - index * longest / count) as i64,
                    )
                };
                tensor = Tensor::new(&shape, (0..count).map(value).collect())?;
            }
            note(format_args!(
                "made up {}: {}{shape:?}",
                port.name.escape_debug(),
                port.dtype
            ));
            Ok((port.name.clone(), tensor.cast(port.dtype)))
        };
        model
            .inputs()
            .iter()
            .filter(|port| !port.optional || port.name == "lengths")
            .map(make)
            .collect()
    }
}
