//! Seeded weights, inputs and lengths.

use anyhow::Result;
use unspool::{NamedTensors, Tensor, Weights};

pub struct Random(fastrand::Rng);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(fastrand::Rng::with_seed(seed))
    }

    /// Uniform between `-scale` and `scale`.
    pub fn tensor(&mut self, shape: &[usize], scale: f32) -> Result<Tensor> {
        let values = (0..shape.iter().product()).map(|_| (2.0 * self.0.f32() - 1.0) * scale);
        Ok(Tensor::new(shape, values.collect())?)
    }

    pub fn tokens(&mut self, count: usize, vocabulary: usize) -> Tensor {
        let token = |_| self.0.i64(0..vocabulary as i64);
        (0..count).map(token).collect()
    }

    /// A `weight` of this shape, outputs first, and its `bias`.
    pub fn layer(&mut self, shape: &[usize]) -> Result<Weights> {
        let scale = (shape[1..].iter().product::<usize>() as f32).powf(-0.5);
        Ok(Weights::from_iter([
            ("weight", self.tensor(shape, scale)?),
            ("bias", self.tensor(&shape[..1], scale)?),
        ]))
    }

    /// The state dict of a recurrent module.
    pub fn recurrent(
        &mut self,
        gates: usize,
        features: usize,
        hidden: usize,
        layers: usize,
        directions: usize,
    ) -> Result<NamedTensors> {
        let rows = gates * hidden;
        let scale = (hidden as f32).powf(-0.5);
        let mut all = Vec::new();
        for layer in 0..layers {
            let inputs = if layer == 0 {
                features
            } else {
                directions * hidden
            };
            let parts: [(&str, &[usize]); 4] = [
                ("weight_ih", &[rows, inputs]),
                ("weight_hh", &[rows, hidden]),
                ("bias_ih", &[rows]),
                ("bias_hh", &[rows]),
            ];
            for direction in &["", "_reverse"][..directions] {
                for (name, shape) in parts {
                    let name = format!("{name}_l{layer}{direction}");
                    all.push((name, self.tensor(shape, scale)?));
                }
            }
        }
        Ok(all.into_iter().collect())
    }

    /// A length whose logarithm is normal, by the Box-Muller transform.
    pub fn log_normal(&mut self, median: f64, deviation: f64) -> usize {
        let radius = (-2.0 * (1.0 - self.0.f64()).ln()).sqrt();
        let normal = radius * (std::f64::consts::TAU * self.0.f64()).cos();
        (median * (deviation * normal).exp()).ceil() as usize
    }
}
