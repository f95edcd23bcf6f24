//! Many sequences that arrive in chunks, with their state kept on the device between calls.

mod one;
mod tables;

use std::borrow::Borrow;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::atomic::{AtomicU64, Ordering};

use unspool_gpu_rnn::Value;
use unspool_ir::{Axis, Labels, Result, Tensor, bail, ensure};
use unspool_runtime::block_on;

use crate::collate::{example, stack};
use crate::engine::Engine;
use crate::{
    Batching, Canceller, Counters, Device, Model, NamedTensors, Port, SessionOptions, inputs,
};
use one::OneStream;
use tables::{INITIAL_ROW, Tables, as_row};

/// Says what a model's state is. Without any, [`Streams`] finds it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct StreamOptions {
    state: Vec<(String, String, Option<usize>)>,
    shared: Vec<(String, Tensor)>,
    session: SessionOptions,
}

impl StreamOptions {
    /// For a model that is written for a whole sequence, which needs nothing more.
    pub fn new() -> Self {
        Self::default()
    }

    /// Feeds an output to an input of the next call. If the input has a batch axis, say which. A stream starts
    /// with zeros, or with the input's default.
    #[must_use]
    pub fn state(
        mut self,
        output: &str,
        input: &str,
        batch_axis: impl Into<Option<usize>>,
    ) -> Self {
        self.state
            .push((output.into(), input.into(), batch_axis.into()));
        self
    }

    /// Gives an input one value for all streams and calls.
    #[must_use]
    pub fn shared(mut self, input: &str, value: Tensor) -> Self {
        self.shared.push((input.into(), value));
        self
    }

    /// How the calls run.
    #[must_use]
    pub fn session(self, session: SessionOptions) -> Self {
        Self { session, ..self }
    }
}

/// Names one open stream. After it is closed, or with other [`Streams`], using it is an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stream(u64);

struct Slot {
    row: usize,
    /// Whether the stream is at its start, so that its row means nothing yet.
    is_fresh: bool,
}

/// Runs one model over many sequences that arrive in chunks. Their state stays on the device.
///
/// A chunk, and each result, is what the model takes and gives for one stream: any batch axis has size 1.
/// A state dict takes `input` as `[time, features]`. Results do not depend on how a sequence is cut into chunks,
/// or on which other streams share a call.
///
/// ```
/// use unspool::{DType, Device, Model, StreamOptions, Streams, Tensor};
///
/// let model = Model::build(|g| {
///     let (chunk, before) = (g.input("chunk", DType::F32, ["time"]), g.scalar_input("before", DType::F32));
///     g.output("total", before + chunk.sum(0));
/// })?;
/// let mut streams = Streams::new(&model, &Device::cpu(), &StreamOptions::new().state("total", "before", None))?;
/// let (a, b) = (streams.open()?, streams.open()?);
/// let chunk = |values: &[f32]| [("chunk", Tensor::from(values.to_vec()))];
/// streams.advance([(a, chunk(&[1.0, 2.0])), (b, chunk(&[10.0]))], &[])?;
/// let results = streams.advance([(a, chunk(&[4.0]))], &["total"])?;
/// assert_eq!(results[0]["total"], Tensor::scalar(7.0_f32));
/// # Ok::<(), unspool::Error>(())
/// ```
pub struct Streams {
    one: OneStream,
    /// The batched model for each set of labels whose sizes have differed within a call.
    batched: HashMap<BTreeSet<String>, Model>,
    engine: Engine,
    tables: Tables,
    slots: HashMap<Stream, Slot>,
    free_rows: Vec<usize>,
}

impl Streams {
    /// Starts with no stream open. Without named state, a model that looks ahead, or at more of the
    /// past than a state of fixed size holds, is refused.
    pub fn new(model: &Model, device: &Device, options: &StreamOptions) -> Result<Self> {
        let one = OneStream::new(model, options)?;
        let tables = Tables::new(one.state.iter().map(|state| &state.initial))?;
        let batched = [(BTreeSet::new(), one.model.batch(Batching::new())?)].into();
        Ok(Self {
            one,
            batched,
            engine: Engine::new(model, device, &options.session)?,
            tables,
            slots: HashMap::new(),
            free_rows: vec![],
        })
    }

    /// What each chunk has.
    pub fn inputs(&self) -> &[Port] {
        let all = self.one.model.inputs();
        &all[..all.len() - self.one.state.len()]
    }

    /// What a call can give for each chunk.
    pub fn outputs(&self) -> &[Port] {
        let all = self.one.model.outputs();
        &all[..all.len() - self.one.state.len()]
    }

    fn state_ports(&self) -> &[Port] {
        &self.one.model.inputs()[self.inputs().len()..]
    }

    /// Starts a stream.
    pub fn open(&mut self) -> Result<Stream> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let row = self.free_rows.pop().unwrap_or(self.slots.len() + 1);
        if row >= self.tables.rows() {
            let rows = (2 * row).max(16);
            self.tables = block_on(self.engine.call(async |call| self.tables.grown(call, rows)))?;
        }
        let stream = Stream(NEXT.fetch_add(1, Ordering::Relaxed));
        self.slots.insert(
            stream,
            Slot {
                row,
                is_fresh: true,
            },
        );
        Ok(stream)
    }

    fn slot(&mut self, stream: Stream) -> Result<&mut Slot> {
        let Some(slot) = self.slots.get_mut(&stream) else {
            bail!(Invalid, "{stream:?} is closed, or belongs to other streams")
        };
        Ok(slot)
    }

    /// The row that holds a stream's present state, and the one for its next.
    fn rows(&mut self, stream: Stream) -> Result<(usize, usize)> {
        self.slot(stream)
            .map(|slot| (if slot.is_fresh { INITIAL_ROW } else { slot.row }, slot.row))
    }

    /// Puts a stream back at its start.
    pub fn reset(&mut self, stream: Stream) -> Result<()> {
        self.slot(stream).map(|slot| slot.is_fresh = true)
    }

    /// Ends a stream, and frees its slot.
    pub fn close(&mut self, stream: Stream) -> Result<()> {
        let row = self.slot(stream)?.row;
        self.free_rows.push(row);
        self.slots.remove(&stream);
        Ok(())
    }

    /// Copies a stream's state to the host.
    pub fn save(&mut self, stream: Stream) -> Result<NamedTensors> {
        block_on(self.save_async(stream))
    }

    /// [`save`](Self::save) for an async caller.
    pub async fn save_async(&mut self, stream: Stream) -> Result<NamedTensors> {
        self.engine.watch.begin();
        let row = self.rows(stream)?.0;
        let tensors = self
            .engine
            .call(async |call| {
                let rows = self.tables.read(call, &[row])?;
                call.read(&rows).await
            })
            .await?;
        Ok(self
            .one
            .state
            .iter()
            .zip(tensors)
            .map(|(state, row)| (&state.input, example(&row, 0, None)))
            .collect())
    }

    /// Replaces a stream's state by one that was saved, from any stream of the same model on any device.
    pub fn restore(&mut self, stream: Stream, state: &NamedTensors) -> Result<()> {
        let row = self.rows(stream)?.1;
        let values = host_inputs(self.state_ports(), state.iter())?;
        let values = values.iter().map(as_row).collect::<Result<Vec<_>>>()?;
        block_on(
            self.engine
                .call(async |call| self.tables.write(call, &[row], &values)),
        )?;
        self.slot(stream).map(|slot| slot.is_fresh = false)
    }

    /// Advances some streams, each by a chunk of its own length, in one batch. Gives these `outputs` for each chunk,
    /// and reads back nothing else. A call that fails leaves every stream as it was.
    pub fn advance<N: AsRef<str>, T: Borrow<Tensor>>(
        &mut self,
        chunks: impl IntoIterator<Item = (Stream, impl IntoIterator<Item = (N, T)>)>,
        outputs: &[&str],
    ) -> Result<Vec<NamedTensors>> {
        block_on(self.advance_async(chunks, outputs))
    }

    /// [`advance`](Self::advance) for an async caller.
    pub async fn advance_async<N: AsRef<str>, T: Borrow<Tensor>>(
        &mut self,
        chunks: impl IntoIterator<Item = (Stream, impl IntoIterator<Item = (N, T)>)>,
        outputs: &[&str],
    ) -> Result<Vec<NamedTensors>> {
        self.engine.watch.begin();
        outputs
            .iter()
            .try_for_each(|name| inputs::position(self.outputs(), "output", name).map(drop))?;
        let (mut streams, mut rows, mut given) =
            (HashSet::new(), (Vec::new(), Vec::new()), Vec::new());
        for (stream, chunk) in chunks {
            ensure!(
                streams.insert(stream),
                Invalid,
                "{stream:?} has two chunks in one call"
            );
            rows.extend([self.rows(stream)?]);
            given.push(
                host_inputs(self.inputs(), chunk.into_iter())
                    .map_err(|error| error.within(format_args!("{stream:?}")))?,
            );
        }
        if given.is_empty() {
            return Ok(vec![]);
        }
        let (model, data, lengths) = self.join(&given)?;
        let positions = |name: &&str| {
            let at = model.outputs().iter().position(|port| port.name == *name);
            [at, at.and_then(|at| model.shapes_of(&model.outputs()[at]))]
        };
        let wanted: Vec<_> = outputs.iter().flat_map(positions).collect();
        let read = self
            .engine
            .call(async |call| {
                let state = self.tables.read(call, &rows.0)?;
                let inputs = data
                    .into_iter()
                    .chain(state)
                    .chain(lengths)
                    .map(Some)
                    .collect();
                let results = call.run(&model, inputs, Labels::Trusted).await?;
                let asked = Vec::from_iter(wanted.iter().flatten().map(|&at| results[at].clone()));
                // The state is only written once the device has said that nothing failed.
                let read = call.read(&asked).await?;
                self.tables.write(
                    call,
                    &rows.1,
                    &results[results.len() - self.one.state.len()..],
                )?;
                Ok(read)
            })
            .await?;
        streams
            .iter()
            .for_each(|stream| _ = self.slots.get_mut(stream).map(|slot| slot.is_fresh = false));
        let mut read = read.iter();
        let read: Vec<_> = wanted
            .iter()
            .map(|at| at.and_then(|_| read.next()))
            .collect();
        let part = |index| {
            outputs
                .iter()
                .zip(read.chunks(2))
                .filter_map(move |(name, pair)| Some((*name, example(pair[0]?, index, pair[1]))))
        };
        Ok((0..given.len())
            .map(|index| part(index).collect())
            .collect())
    }

    /// The model for these chunks, their padded inputs, and the lengths of the axes on which they differ.
    fn join(&mut self, chunks: &[Vec<Tensor>]) -> Result<(Model, Vec<Value>, Vec<Value>)> {
        let mut lengths = BTreeMap::new();
        for (index, port) in self.inputs().iter().enumerate() {
            for (axis, label) in port.axes.iter().flatten().map(Axis::label).enumerate() {
                let sizes: Vec<_> = chunks
                    .iter()
                    .map(|chunk| chunk[index].shape()[axis] as i64)
                    .collect();
                lengths.extend(
                    label
                        .filter(|_| sizes.iter().any(|&size| size != sizes[0]))
                        .map(|label| (label.to_string(), sizes)),
                );
            }
        }
        let ragged: BTreeSet<_> = lengths.keys().cloned().collect();
        if !self.batched.contains_key(&ragged) {
            let model = self.one.model.batch(
                ragged
                    .iter()
                    .fold(Batching::new(), |batching, label| batching.ragged(label)),
            )?;
            self.batched.insert(ragged.clone(), model);
        }
        let column = |index| {
            stack(
                &Vec::from_iter(chunks.iter().map(|chunk: &Vec<Tensor>| &chunk[index])),
                0,
            )
            .map(Value::Host)
        };
        let data = (0..self.inputs().len())
            .map(column)
            .collect::<Result<_>>()?;
        Ok((
            self.batched[&ragged].clone(),
            data,
            lengths
                .into_values()
                .map(|sizes| Value::Host(sizes.into()))
                .collect(),
        ))
    }

    /// A handle with which another thread can stop a call of [`advance`](Self::advance).
    pub fn canceller(&self) -> Canceller {
        self.engine.canceller()
    }

    /// What the latest call did.
    pub fn counters(&self) -> Counters {
        self.engine.counters()
    }
}

/// The tensor for each port.
fn host_inputs<N: AsRef<str>>(
    ports: &[Port],
    given: impl Iterator<Item = (N, impl Borrow<Tensor>)>,
) -> Result<Vec<Tensor>> {
    let values = inputs::resolve(
        ports,
        &Device::cpu(),
        given.map(|(name, tensor)| (name, tensor.borrow().into())),
    )?;
    let tensors: Vec<_> = values
        .iter()
        .flatten()
        .filter_map(Value::as_host)
        .cloned()
        .collect();
    inputs::check_labels(ports.iter().zip(tensors.iter().map(Tensor::shape))).map(|()| tensors)
}

impl std::fmt::Debug for Streams {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Streams")
            .field("device", &self.engine.device)
            .field("open", &self.slots.len())
            .finish_non_exhaustive()
    }
}
