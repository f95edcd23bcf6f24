//! Running a model on a device.

use std::borrow::Borrow;
use std::fmt;

use unspool_gpu_rnn::{GpuBackend, Value};
use unspool_ir::{Labels, Result, Tensor, bail};
use unspool_runtime::block_on;

use crate::engine::{Call, Engine};
use crate::options::{Canceller, Counters, KernelTime, SessionOptions};
use crate::ragged::{self, List, Window};
use crate::{Argument, Device, DeviceTensor, Model, NamedTensors, inputs};

/// Runs one model on one device, and keeps working memory between calls. Give each thread its own.
///
/// The first call prepares the model. Later calls of any batch size or length reuse that work.
///
/// Calls have async forms, which a browser needs and any executor can run. Between kernels, and while they wait for
/// the results, they let other tasks have the thread about every 10 ms. Dropping one cancels it.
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
    pub(crate) model: Model,
    pub(crate) engine: Engine,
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
            engine: Engine::new(model, device, options)?,
        })
    }

    /// Runs the model on named inputs. Floats of any width are converted unless they overflow, and
    /// integers if they stay exact. Booleans are not taken for integers.
    pub fn run(
        &mut self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Argument>)>,
    ) -> Result<NamedTensors> {
        block_on(self.run_async(inputs))
    }

    /// [`run`](Self::run) for an async caller.
    pub async fn run_async(
        &mut self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Argument>)>,
    ) -> Result<NamedTensors> {
        self.engine.watch.begin();
        let (values, labels) = self.resolve(inputs)?;
        let unpadded = ragged::run_without_padding(&mut self.engine, &self.model, &values, labels);
        let outputs = match unpadded.await? {
            Some(outputs) => outputs,
            None => self.run_as_given(values, labels).await?,
        };
        Ok(self.named(outputs))
    }

    /// Like [`run`](Self::run), but leaves the outputs on the device, for another session to take.
    pub fn run_on_device(
        &mut self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Argument>)>,
    ) -> Result<NamedTensors<DeviceTensor>> {
        block_on(self.run_on_device_async(inputs))
    }

    /// [`run_on_device`](Self::run_on_device) for an async caller.
    pub async fn run_on_device_async(
        &mut self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Argument>)>,
    ) -> Result<NamedTensors<DeviceTensor>> {
        self.engine.watch.begin();
        let (values, labels) = self.resolve(inputs)?;
        let outputs = self.engine.call(async |call| {
            let outputs = call.run(&self.model, values, labels).await?;
            // Reading nothing still finds out whether a kernel has failed.
            call.read(&[]).await?;
            Ok(outputs)
        });
        let outputs = outputs.await?.into_iter();
        let device = &self.engine.device;
        let kept = outputs.map(|value| DeviceTensor {
            value,
            device: device.clone(),
        });
        Ok(self.named(kept.collect()))
    }

    /// Does now what would slow later calls: runs the model once on typical inputs, and on a GPU also
    /// compiles the kernels that any other sizes would need. That is several times as many.
    pub fn warm_up(
        &mut self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Argument>)>,
    ) -> Result<()> {
        block_on(self.warm_up_async(inputs))
    }

    /// [`warm_up`](Self::warm_up) for an async caller.
    pub async fn warm_up_async(
        &mut self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Argument>)>,
    ) -> Result<()> {
        self.engine.watch.begin();
        let (values, labels) = self.resolve(inputs)?;
        // Its examples do not count, so that warming up changes no later draw.
        let seeds = self.engine.seeds;
        let result = self.run_both_ways(values, labels).await;
        self.engine.seeds = seeds;
        result?;
        self.engine.call(async |call| call.compile_all()).await
    }

    /// A padded batch and its real rows run different programs.
    async fn run_both_ways(&mut self, values: Vec<Option<Value>>, labels: Labels) -> Result<()> {
        ragged::run_without_padding(&mut self.engine, &self.model, &values, labels).await?;
        self.run_as_given(values, labels).await.map(drop)
    }

    fn resolve(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Argument>)>,
    ) -> Result<(Vec<Option<Value>>, Labels)> {
        let given = inputs.into_iter().map(|(name, value)| (name, value.into()));
        let values = inputs::resolve(self.model.inputs(), &self.engine.device, given)?;
        let shapes = values.iter().map(|value| value.as_ref().map(Value::shape));
        let labels = inputs::labels_for(&self.model, shapes)?;
        Ok((values, labels))
    }

    fn list(&self, shared: &[(&str, Tensor)]) -> Result<List> {
        List::new(
            &self.model,
            shared.iter().map(|(name, tensor)| (*name, tensor)),
        )
    }

    fn named<T>(&self, outputs: Vec<T>) -> NamedTensors<T> {
        let names = self.model.outputs().iter().map(|port| &port.name);
        names.zip(outputs).collect()
    }

    async fn run_as_given(
        &mut self,
        values: Vec<Option<Value>>,
        labels: Labels,
    ) -> Result<Vec<Tensor>> {
        let work = async |call: &mut Call| call.run_to_host(&self.model, values, labels).await;
        self.engine.call(work).await
    }

    /// Runs examples of different sizes together, and gives each the outputs that it would get alone.
    /// They are joined end to end, not padded, in groups that fit the
    /// [memory budget](SessionOptions::memory_budget). An error names the first example at fault.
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
        block_on(self.run_examples_async(examples, shared))
    }

    /// [`run_examples`](Self::run_examples) for an async caller.
    pub async fn run_examples_async<N: AsRef<str>, T: Borrow<Tensor>>(
        &mut self,
        examples: impl IntoIterator<Item = impl IntoIterator<Item = (N, T)>>,
        shared: &[(&str, Tensor)],
    ) -> Result<Vec<NamedTensors>> {
        self.engine.watch.begin();
        let list = self.list(shared)?;
        let examples = list.read_all(examples)?;
        list.run(&mut self.engine, &examples).await
    }

    /// [`run_examples`](Self::run_examples) for any number of examples: it reads only as many ahead
    /// as fit the memory budget, and gives the results in order. After an error it gives no more.
    pub fn map_examples<
        's,
        N: AsRef<str>,
        T: Borrow<Tensor>,
        E: IntoIterator<Item = (N, T)>,
        I: IntoIterator<Item = E>,
    >(
        &'s mut self,
        examples: I,
        shared: &[(&str, Tensor)],
    ) -> Result<impl Iterator<Item = Result<NamedTensors>> + use<'s, N, T, E, I>> {
        let mut window = Window::new(self.list(shared)?, &self.engine, 0);
        let mut source = examples.into_iter().fuse();
        let mut has_failed = false;
        let windows = std::iter::from_fn(move || {
            if has_failed {
                return None;
            }
            let advance = async { Ok(window.advance(&mut self.engine, &mut source).await) };
            let (results, error) = block_on(advance).unwrap_or_else(|error| (vec![], Some(error)));
            has_failed = error.is_some();
            let has_more = has_failed || !results.is_empty();
            has_more.then(|| results.into_iter().map(Ok).chain(error.map(Err)))
        });
        Ok(windows.flatten())
    }

    /// [`run_examples`](Self::run_examples) for a model whose examples are only its first input.
    pub fn run_sequences(&mut self, sequences: &[Tensor]) -> Result<Vec<NamedTensors>> {
        block_on(self.run_sequences_async(sequences))
    }

    /// [`run_sequences`](Self::run_sequences) for an async caller.
    pub async fn run_sequences_async(&mut self, sequences: &[Tensor]) -> Result<Vec<NamedTensors>> {
        let Some(name) = self.model.inputs().first().map(|port| port.name.clone()) else {
            bail!(Invalid, "the model has no input")
        };
        let examples = Vec::from_iter(sequences.iter().map(|sequence| [(&name, sequence)]));
        self.run_examples_async(examples, &[]).await
    }

    /// A handle with which another thread can stop this session's calls.
    pub fn canceller(&self) -> Canceller {
        self.engine.canceller()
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
        let Some(gpu) = self.engine.gpu() else {
            bail!(Unsupported, "only the GPU path has a profile")
        };
        gpu.start_profile()?;
        let result = self.run(inputs);
        let totals = self.engine.gpu().map(GpuBackend::finish_profile);
        result?;
        let mut times: Vec<_> = totals
            .transpose()?
            .into_iter()
            .flatten()
            .map(|(kernel, (dispatches, time))| KernelTime {
                kernel,
                dispatches,
                time,
            })
            .collect();
        times.sort_by_key(|kernel| std::cmp::Reverse(kernel.time));
        Ok(times)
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
