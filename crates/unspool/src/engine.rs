//! What sessions and streams share: compiling a model for a device, and making calls on either kind of device.

use std::sync::{Arc, PoisonError};

use unspool_cpu::{Bounds, Kernels};
use unspool_gpu_rnn::{Recorder, Value};
use unspool_ir::{Labels, Result, Tensor};

use crate::device::Backend;
use crate::{Counters, Device, Model, SessionOptions, pipelines};

/// What decides which program a call runs.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Variant {
    /// The GPU's address, or else the CPU's kernels.
    device: (usize, Option<Kernels>),
    half_weights: bool,
    /// Which inputs the caller gave.
    given: Vec<bool>,
    labels: Labels,
}

pub(crate) enum Compiled {
    Cpu(unspool_cpu::Program),
    /// With its device, whose address must stay in use.
    Gpu(unspool_gpu_rnn::Program, #[expect(dead_code)] Device),
}

/// A device with the working memory of one caller.
pub(crate) struct Engine {
    pub device: Device,
    pub recorder: Option<Recorder>,
    pub options: SessionOptions,
    host_peak: u64,
}

impl Engine {
    pub fn new(device: &Device, options: &SessionOptions) -> Result<Self> {
        let mut recorder = device.recorder()?;
        recorder
            .iter_mut()
            .for_each(|recorder| recorder.on_progress.clone_from(&options.on_progress));
        Ok(Self {
            device: device.clone(),
            recorder,
            options: options.clone(),
            host_peak: 0,
        })
    }

    /// The program for the inputs that are `given`, which the model keeps for all its sessions.
    pub fn compiled(
        &self,
        model: &Model,
        given: Vec<bool>,
        labels: Labels,
    ) -> Result<Arc<Compiled>> {
        let kernels = if let Backend::Cpu(kernels) = self.device.0 {
            Some(kernels)
        } else {
            None
        };
        let half_weights = self.options.half_weights && self.device.is_gpu();
        let variant = Variant {
            device: (self.device.address(), kernels),
            half_weights,
            given,
            labels,
        };
        let mut cache = model
            .0
            .compiled
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        if let Some(compiled) = cache.get(&variant) {
            return Ok(compiled.clone());
        }
        let graph = model.with_inputs(&variant.given, labels)?;
        let graph = Arc::new(match kernels {
            Some(Kernels::Plain) => pipelines::for_reference(graph)?,
            _ => pipelines::for_running(graph)?,
        });
        let compiled = match &self.device.0 {
            Backend::Cpu(kernels) => Compiled::Cpu(unspool_cpu::Program::new(graph, *kernels)),
            Backend::Gpu(gpu, _) => Compiled::Gpu(
                unspool_gpu_rnn::Program::new(gpu, graph, half_weights),
                self.device.clone(),
            ),
        };
        Ok(cache.entry(variant).or_insert(Arc::new(compiled)).clone())
    }

    /// Makes one call, in which `work` can run programs and move their results.
    pub fn call<T>(&mut self, work: impl FnOnce(&mut Call) -> Result<T>) -> Result<T> {
        let (bounds, host_peak) = (self.options.bounds, &mut self.host_peak);
        match &mut self.recorder {
            Some(recorder) => recorder.call(|recorder| {
                work(&mut Call {
                    recorder: Some(recorder),
                    bounds,
                    host_peak,
                })
            }),
            None => work(&mut Call {
                recorder: None,
                bounds,
                host_peak,
            }),
        }
    }

    pub fn counters(&self) -> Counters {
        let Some(recorder) = &self.recorder else {
            return Counters {
                peak_bytes: self.host_peak,
                ..Counters::default()
            };
        };
        let unspool_gpu_rnn::Counts {
            dispatches,
            submits,
            readbacks,
            uploaded_bytes,
            downloaded_bytes,
            peak_bytes,
        } = recorder.counts;
        Counters {
            dispatches,
            submits,
            readbacks,
            uploaded_bytes,
            downloaded_bytes,
            peak_bytes,
        }
    }
}

/// A call in progress. Without a recorder, every value is on the host.
pub(crate) struct Call<'a> {
    pub recorder: Option<&'a mut Recorder>,
    bounds: Bounds,
    host_peak: &'a mut u64,
}

impl Call<'_> {
    pub fn run(&mut self, compiled: &Compiled, inputs: &[Value]) -> Result<Vec<Value>> {
        match (compiled, &mut self.recorder) {
            (Compiled::Gpu(program, _), Some(recorder)) => {
                program.run(recorder, inputs, self.bounds)
            }
            (Compiled::Cpu(program), _) => {
                let outputs;
                (outputs, *self.host_peak) = program.run(self.read(inputs)?, self.bounds)?;
                Ok(outputs
                    .iter()
                    .flat_map(unspool_cpu::Value::tensors)
                    .map(Value::Host)
                    .collect())
            }
            (Compiled::Gpu(..), None) => {
                unreachable!("a program is compiled for its engine's device")
            }
        }
    }

    /// Copies values to the host, and fails if a kernel has.
    pub fn read(&mut self, values: &[Value]) -> Result<Vec<Tensor>> {
        let tensors = match &mut self.recorder {
            Some(recorder) => recorder.to_host(values)?,
            None => values.iter().filter_map(Value::as_host).cloned().collect(),
        };
        // This rounds float16, which is computed in 32 bits.
        Ok(tensors
            .iter()
            .map(|tensor| tensor.cast(tensor.dtype()))
            .collect())
    }
}
