//! Running a model on a device.

use std::borrow::Borrow;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use unspool_cpu::Bounds;
use unspool_gpu_rnn::{Recorder, Value};
use unspool_ir::{Labels, Result, Tensor, bail};

use crate::collate::Collation;
use crate::engine::{Call, Engine};
use crate::{Argument, Device, DeviceTensor, Model, NamedTensors, inputs};

/// How a [`Session`] runs.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct SessionOptions {
    pub(crate) bounds: Bounds,
    pub(crate) half_weights: bool,
    pub(crate) on_progress: Option<Arc<dyn Fn(u64) + Send + Sync>>,
}

impl SessionOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The trips after which a loop ends in an error; 1,000,000 by default.
    #[must_use]
    pub fn max_trips(mut self, max_trips: u64) -> Self {
        self.bounds.max_trips = max_trips;
        self
    }

    /// Holds the weights of products, convolutions and recurrent layers as float16 on a GPU, and still sums in
    /// float32. That halves their memory, and rounds each by up to 1 part in 2,048. The CPU path ignores it.
    #[must_use]
    pub fn half_weights(self, half_weights: bool) -> Self {
        Self {
            half_weights,
            ..self
        }
    }

    /// Called with the number of dispatches so far, each time that a long call on a GPU submits part of its work.
    #[must_use]
    pub fn on_progress(self, report: impl Fn(u64) + Send + Sync + 'static) -> Self {
        Self {
            on_progress: Some(Arc::new(report)),
            ..self
        }
    }
}

impl fmt::Debug for SessionOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            bounds,
            half_weights,
            ..
        } = self;
        f.debug_struct("SessionOptions")
            .field("max_trips", &bounds.max_trips)
            .field("half_weights", half_weights)
            .finish_non_exhaustive()
    }
}

/// What one call did. On the CPU path only `peak_bytes` is counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Kernels launched.
    pub dispatches: u64,
    /// Batches of work handed to the GPU.
    pub submits: u64,
    /// Times that the host waited for a result.
    pub readbacks: u64,
    /// Bytes of tensors sent to the GPU, which include the weights only on their first use.
    pub uploaded_bytes: u64,
    /// Bytes of tensors fetched from it.
    pub downloaded_bytes: u64,
    /// The most memory that tensors other than weights held at once.
    pub peak_bytes: u64,
}

/// The GPU's own timing of one kernel over one call.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelTime {
    /// A description for people; not stable.
    pub kernel: String,
    /// How often it was launched.
    pub dispatches: u64,
    /// The time of all of them.
    pub time: Duration,
}

/// Runs one model on one device, and keeps working memory between calls. Give each thread its own.
///
/// The first call prepares the model. Later calls of any batch size or length reuse that work.
///
/// ```
/// use unspool::{DType, Device, Model, Session, Tensor};
///
/// let model = Model::build(|g| g.output("y", g.input("x", DType::F32, ["n"]).relu()))?;
/// let mut session = Session::new(&model, &Device::cpu())?;
/// let outputs = session.run([("x", Tensor::from([-1.0_f32, 2.0]))])?;
/// assert_eq!(outputs["y"].as_slice::<f32>()?, [0.0, 2.0]);
/// # Ok::<(), unspool::Error>(())
/// ```
pub struct Session {
    model: Model,
    engine: Engine,
}

impl Session {
    /// A session with the default options.
    pub fn new(model: &Model, device: &Device) -> Result<Self> {
        Self::with_options(model, device, &SessionOptions::new())
    }

    /// A session with options.
    pub fn with_options(model: &Model, device: &Device, options: &SessionOptions) -> Result<Self> {
        Ok(Self {
            model: model.clone(),
            engine: Engine::new(device, options)?,
        })
    }

    /// Runs the model on named inputs. Floats of any width are converted unless they overflow, and
    /// integers if they stay exact. Booleans are not taken for integers.
    pub fn run(
        &mut self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Argument>)>,
    ) -> Result<NamedTensors> {
        self.run_and_then(inputs, |call, values| call.read(&values))
    }

    /// Like [`run`](Self::run), but leaves the outputs on the device, for another session to take.
    pub fn run_on_device(
        &mut self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Argument>)>,
    ) -> Result<NamedTensors<DeviceTensor>> {
        let device = self.engine.device.clone();
        self.run_and_then(inputs, |call, values| {
            call.read(&[])?;
            Ok(values
                .into_iter()
                .map(|value| DeviceTensor {
                    value,
                    device: device.clone(),
                })
                .collect())
        })
    }

    fn run_and_then<T>(
        &mut self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Argument>)>,
        finish: impl FnOnce(&mut Call, Vec<Value>) -> Result<Vec<T>>,
    ) -> Result<NamedTensors<T>> {
        let (ports, source) = (self.model.inputs(), &self.model.0.source);
        let values = inputs::resolve(
            ports,
            &self.engine.device,
            inputs.into_iter().map(|(name, value)| (name, value.into())),
        )?;
        let shapes = ports
            .iter()
            .zip(&values)
            .filter_map(|(port, value)| Some((port, value.as_ref()?.shape())));
        let labels = match inputs::check_labels(shapes) {
            Ok(()) => Labels::Trusted,
            Err(_) if source.labels == Labels::Untrusted => Labels::Untrusted,
            Err(error) => return Err(error),
        };
        let compiled = self.engine.compiled(
            &self.model,
            values.iter().map(Option::is_some).collect(),
            labels,
        )?;
        let values: Vec<_> = values.into_iter().flatten().collect();
        let outputs = self.engine.call(|call| {
            call.run(&compiled, &values)
                .and_then(|outputs| finish(call, outputs))
        })?;
        Ok(self
            .model
            .outputs()
            .iter()
            .map(|port| &port.name)
            .zip(outputs)
            .collect())
    }

    /// Runs examples of different sizes as one batch, and gives each its own outputs. It does the padding itself.
    ///
    /// Each example has its inputs without the batch axis, and `shared` has those that have none. This works for a
    /// state dict, for a model from [`Model::batch`], and for any other that names things as those do: an axis
    /// labelled `batch`, and an input `LABEL_lengths` for each axis that differs between examples. Plain `lengths`
    /// measures the axis labelled `time`, or else the only other one that has a label.
    pub fn run_examples<N: AsRef<str>, T: Borrow<Tensor>>(
        &mut self,
        examples: impl IntoIterator<Item = impl IntoIterator<Item = (N, T)>>,
        shared: &[(&str, Tensor)],
    ) -> Result<Vec<NamedTensors>> {
        let model = self.model.clone();
        let collation = Collation::new(&model)?;
        let batch = collation.join(examples)?;
        if batch.count == 0 {
            return Ok(vec![]);
        }
        let outputs = self.run(
            batch
                .inputs
                .iter()
                .map(|(name, tensor)| (*name, tensor))
                .chain(shared.iter().map(|(name, tensor)| (*name, tensor))),
        )?;
        collation.split(&batch, &outputs)
    }

    /// [`run_examples`](Self::run_examples) for a model whose examples are only its first input.
    pub fn run_sequences(&mut self, sequences: &[Tensor]) -> Result<Vec<NamedTensors>> {
        let Some(name) = self.model.inputs().first().map(|port| port.name.clone()) else {
            bail!(Invalid, "the model has no input")
        };
        self.run_examples(sequences.iter().map(|sequence| [(&name, sequence)]), &[])
    }

    /// What the latest call did.
    pub fn counters(&self) -> Counters {
        self.engine.counters()
    }

    /// Runs the model once on a GPU, and gives the time of each kernel, longest first.
    pub fn profile(
        &mut self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Argument>)>,
    ) -> Result<Vec<KernelTime>> {
        let Some(recorder) = &mut self.engine.recorder else {
            bail!(Unsupported, "only the GPU path has a profile")
        };
        recorder.start_profile()?;
        let result = self.run(inputs);
        let totals = self
            .engine
            .recorder
            .iter_mut()
            .flat_map(Recorder::finish_profile);
        let mut times: Vec<_> = totals
            .map(|(kernel, (dispatches, time))| KernelTime {
                kernel,
                dispatches,
                time,
            })
            .collect();
        times.sort_by_key(|kernel| std::cmp::Reverse(kernel.time));
        result.map(|_| times)
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session")
            .field("model", &self.model)
            .field("device", &self.engine.device)
            .finish_non_exhaustive()
    }
}
