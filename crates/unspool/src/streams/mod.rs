//! Many sequences that arrive in chunks, with their state kept on the device between calls.

mod chunks;
mod one;
mod tables;

use std::borrow::Borrow;
use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::{AtomicU64, Ordering};

use unspool_gpu_rnn::Value;
use unspool_ir::{Labels, Result, Tensor, bail, ensure};
use unspool_runtime::block_on;

use crate::collate::{example, stack};
use crate::engine::{Call, Engine};
use crate::{
    Batching, Canceller, Counters, Device, Model, NamedTensors, Port, SessionOptions, inputs,
};
use chunks::{Chunks, Wanted, host_inputs, ragged_lengths};
use one::OneStream;
use tables::{INITIAL_ROW, Tables, as_row};

/// Says what a model's state is. Without any, [`Streams`] finds it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct StreamOptions {
    state: Vec<NamedState>,
    shared: Vec<(String, Tensor)>,
    session: SessionOptions,
}

/// An output that feeds an input of the next call.
#[derive(Clone, Debug)]
struct NamedState {
    output: String,
    input: String,
    batch_axis: Option<usize>,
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
        self.state.push(NamedState {
            output: output.into(),
            input: input.into(),
            batch_axis: batch_axis.into(),
        });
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

impl Slot {
    /// The row that holds the stream's state now. Its next state always goes to its own.
    fn present_row(&self) -> usize {
        if self.is_fresh { INITIAL_ROW } else { self.row }
    }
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
        // The initial row comes before those of the streams.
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
        let row = self.slot(stream)?.present_row();
        let read = async |call: &mut Call| {
            let rows = self.tables.read(call, &[row])?;
            call.read(&rows).await
        };
        let rows = self.engine.call(read).await?;
        let names = self.one.state.iter().map(|state| &state.input);
        Ok(names
            .zip(rows.iter().map(|row| example(row, 0, None)))
            .collect())
    }

    /// Replaces a stream's state by one that was saved, from any stream of the same model on any device.
    pub fn restore(&mut self, stream: Stream, state: &NamedTensors) -> Result<()> {
        let row = self.slot(stream)?.row;
        let values = host_inputs(self.state_ports(), state.iter())?;
        let values = values.iter().map(as_row).collect::<Result<Vec<_>>>()?;
        let write = async |call: &mut Call| self.tables.write(call, &[row], &values);
        block_on(self.engine.call(write))?;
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
        for name in outputs {
            inputs::position(self.outputs(), "output", name)?;
        }
        let chunks = self.read(chunks)?;
        if chunks.tensors.is_empty() {
            return Ok(vec![]);
        }
        let lengths = ragged_lengths(self.inputs(), &chunks.tensors);
        let model = self.batched_for(lengths.keys().cloned().collect())?;
        let mut padded = Vec::new();
        for input in 0..self.inputs().len() {
            let column = Vec::from_iter(chunks.tensors.iter().map(|chunk| &chunk[input]));
            padded.push(Value::Host(stack(&column, 0)?));
        }
        let wanted = Wanted::new(&model, outputs)?;
        let step = async |call: &mut Call| {
            let state = self.tables.read(call, &chunks.present_rows)?;
            let lengths = lengths.into_values().map(|it| Value::Host(it.into()));
            let inputs = Vec::from_iter(padded.into_iter().chain(state).chain(lengths).map(Some));
            let results = call.run(&model, inputs, Labels::Trusted).await?;
            // The state is only written once the device has said that nothing failed.
            let read = call.read(&wanted.among(&results)).await?;
            let next_state = &results[results.len() - self.one.state.len()..];
            self.tables.write(call, &chunks.next_rows, next_state)?;
            Ok(read)
        };
        let read = self.engine.call(step).await?;
        for &stream in &chunks.streams {
            self.slot(stream)?.is_fresh = false;
        }
        let results = (0..chunks.tensors.len()).map(|chunk| wanted.of_chunk(&read, chunk));
        Ok(results.collect())
    }

    /// Checks and converts what a caller gives.
    fn read<N: AsRef<str>, T: Borrow<Tensor>>(
        &mut self,
        given: impl IntoIterator<Item = (Stream, impl IntoIterator<Item = (N, T)>)>,
    ) -> Result<Chunks> {
        let mut chunks = Chunks::default();
        for (stream, chunk) in given {
            ensure!(
                chunks.streams.insert(stream),
                Invalid,
                "{stream:?} has two chunks in one call"
            );
            let slot = self.slot(stream)?;
            chunks.present_rows.push(slot.present_row());
            chunks.next_rows.push(slot.row);
            let tensors = host_inputs(self.inputs(), chunk.into_iter())
                .map_err(|error| error.within(format_args!("{stream:?}")))?;
            chunks.tensors.push(tensors);
        }
        Ok(chunks)
    }

    /// The model for chunks that differ on these labels.
    fn batched_for(&mut self, ragged: BTreeSet<String>) -> Result<Model> {
        if let Some(model) = self.batched.get(&ragged) {
            return Ok(model.clone());
        }
        let labels = ragged.iter().map(String::as_str);
        let batching = labels.fold(Batching::new(), Batching::ragged);
        let model = self.one.model.batch(batching)?;
        self.batched.insert(ragged, model.clone());
        Ok(model)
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

impl std::fmt::Debug for Streams {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Streams")
            .field("device", &self.engine.device)
            .field("open", &self.slots.len())
            .finish_non_exhaustive()
    }
}
