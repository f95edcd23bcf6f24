//! One session's stream of commands: uploads, dispatches, and the submits that it is cut into.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use smallvec::SmallVec;
use unspool_ir::limits::{MAX_TENSOR_BYTES, checked_len};
use unspool_ir::{DType, Layout, Result, Tensor};
use unspool_shaders::PARAMS_BYTES;

use crate::cost::Cost;
use crate::device::{Pipeline, lock};
use crate::memory::{Allocation, Pool, element_bytes, words_of};
use crate::readback::{Faults, Profile};
use crate::submission::Submission;
use crate::{DeviceTensor, Gpu, Tuning};

/// Parameters, tables and small tensors share buffers of this many words.
const ARENA_WORDS: usize = 1 << 16;
/// Commands in one submit. It bounds the memory of a long loop, and the time of tiny dispatches.
const MAX_COMMANDS: usize = 2048;
/// Compute passes in one submit. Each takes up to three command buffers, two submits are in flight
/// while a third is encoded, and Metal allows 4,096.
pub(crate) const MAX_PASSES: usize = 256;
const MAX_BIND_GROUPS: usize = 4096;

/// What one call did.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub dispatches: u64,
    pub submits: u64,
    pub readbacks: u64,
    /// Of tensors, not of the kernels' parameters and tables.
    pub uploaded_bytes: u64,
    pub downloaded_bytes: u64,
    /// The most that the session's buffers held at once. Weights are not counted.
    pub peak_bytes: u64,
}

/// The part of a buffer that a kernel sees.
#[derive(Clone)]
pub(crate) struct Binding {
    pub memory: Arc<Allocation>,
    pub offset: u64,
    pub size: u64,
}

enum Command {
    Dispatch(Arc<Pipeline>, wgpu::BindGroup, u32, [u32; 3]),
    Clear(wgpu::Buffer, Range<u64>),
    /// From a buffer and an offset, to a buffer and an offset, this many bytes.
    Copy(wgpu::Buffer, u64, wgpu::Buffer, u64, u64),
}

/// The commands of the next submit.
#[derive(Default)]
struct Pending {
    commands: Vec<Command>,
    /// Their estimated nanoseconds on the device.
    time: f64,
    passes: usize,
}

/// Words on their way to one buffer.
struct Arena {
    memory: Arc<Allocation>,
    /// How many have been written before `pending`.
    written: usize,
    pending: Vec<u32>,
}

/// The pipeline's address, and each buffer's id and offset.
type BindKey = (usize, SmallVec<[(u64, u64); 8]>);

/// Records and runs one session's calls.
pub struct Recorder {
    pub(crate) gpu: Arc<Gpu>,
    pub(crate) tuning: Arc<Tuning>,
    pub(crate) pool: Arc<Mutex<Pool>>,
    pending: Pending,
    pub(crate) faults: Faults,
    pub(crate) staging: Option<wgpu::Buffer>,
    pub(crate) profile: Option<Profile>,
    /// For bindings that a variant of a kernel does not use: one that stays zero, and one that may be written.
    pub(crate) zeros: Arc<Allocation>,
    pub(crate) unused: Arc<Allocation>,
    arena: Option<Arena>,
    bind_groups: HashMap<BindKey, wgpu::BindGroup>,
    in_flight: Option<wgpu::SubmissionIndex>,
    /// Of the present or latest call.
    pub counts: Counts,
    /// Called with the dispatches so far, each time that a long call submits a part of its work.
    pub on_progress: Option<Arc<dyn Fn(u64) + Send + Sync>>,
}

impl Recorder {
    /// A recorder with no buffers yet.
    pub fn new(gpu: Arc<Gpu>, tuning: Arc<Tuning>) -> Result<Self> {
        let small = || Allocation::new(&gpu, 16).map(Arc::new);
        Ok(Self {
            faults: Faults::new(small()?),
            zeros: small()?,
            unused: small()?,
            gpu,
            tuning,
            pool: Arc::default(),
            pending: Pending::default(),
            staging: None,
            profile: None,
            arena: None,
            bind_groups: HashMap::new(),
            in_flight: None,
            counts: Counts::default(),
            on_progress: None,
        })
    }

    /// Makes one call. All that `work` recorded is submitted if it succeeds, and dropped if not.
    pub fn call<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.counts = Counts::default();
        let pool = self.pool.clone();
        let live_bytes = lock(&pool).live_bytes;
        lock(&pool).peak_bytes = live_bytes;
        let result = self.gpu.clone().guarded(|| {
            let result = work(self)?;
            if !self.pending.commands.is_empty()
                || self
                    .arena
                    .as_ref()
                    .is_some_and(|arena| !arena.pending.is_empty())
            {
                self.submit_and_go_on()?;
            }
            Ok(result)
        });
        self.pending = Pending::default();
        self.faults.forget();
        // A new arena for each call gives each call the same buffers, and so the same bind groups.
        self.arena = None;
        let pool = &mut *lock(&pool);
        pool.submit += 1;
        self.counts.peak_bytes = pool.peak_bytes;
        if pool.trim(
            result
                .as_ref()
                .is_err_and(|error| error.kind() == unspool_ir::ErrorKind::Device),
        ) {
            self.bind_groups.clear();
        }
        result
    }

    /// A dense tensor of any content.
    pub fn allocate(&mut self, dtype: DType, shape: &[usize]) -> Result<DeviceTensor> {
        let bytes = checked_len(dtype, shape, MAX_TENSOR_BYTES)? as u64 * element_bytes(dtype);
        Ok(DeviceTensor {
            memory: Pool::take(&self.pool, &self.gpu, bytes, false)?,
            layout: Layout::dense(shape),
            dtype,
        })
    }

    /// Zeroes a tensor that has just been allocated.
    pub(crate) fn clear(&mut self, tensor: &DeviceTensor) -> Result<()> {
        let bytes = tensor.layout.count() as u64 * element_bytes(tensor.dtype);
        self.clear_buffer(&tensor.memory.buffer, bytes)
    }

    pub(crate) fn clear_buffer(&mut self, buffer: &wgpu::Buffer, bytes: u64) -> Result<()> {
        self.transfer(bytes, |part| Command::Clear(buffer.clone(), part))
    }

    /// Copies `bytes` between two places, each a buffer and an offset.
    pub(crate) fn copy_buffer(
        &mut self,
        (from, start): (&wgpu::Buffer, u64),
        (to, at): (&wgpu::Buffer, u64),
        bytes: u64,
    ) -> Result<()> {
        self.transfer(bytes, |part| {
            Command::Copy(
                from.clone(),
                start + part.start,
                to.clone(),
                at + part.start,
                part.end - part.start,
            )
        })
    }

    /// Records a command for each part of `bytes` that fits the budget.
    fn transfer(&mut self, bytes: u64, command: impl Fn(Range<u64>) -> Command) -> Result<()> {
        const BLOCK: u64 = 256;
        let most = BLOCK * self.gpu.budget().most_side_by_side(Cost::transfer(BLOCK)) as u64;
        for start in (0..bytes.div_ceil(most)).map(|part| part * most) {
            let end = bytes.min(start + most);
            self.make_room(Cost::transfer(end - start))?;
            self.pending.commands.push(command(start..end));
        }
        Ok(())
    }

    /// Accounts for the next command, after a submit if it would not fit in this one. Apart from
    /// readbacks, this is the only place where a call is cut.
    fn make_room(&mut self, cost: Cost) -> Result<()> {
        let budget = self.gpu.budget();
        let time = budget.time(cost);
        let is_full = self.pending.commands.len() >= MAX_COMMANDS
            || self.pending.passes >= MAX_PASSES
            || self.pending.time + time > budget.slice;
        if is_full && !self.pending.commands.is_empty() {
            self.submit_and_go_on()?;
            if let Some(report) = &self.on_progress {
                report(self.counts.dispatches);
            }
        }
        self.pending.time += time;
        Ok(())
    }

    /// A copy of a host tensor, which kernels must only read.
    pub fn upload(&mut self, tensor: &Tensor) -> Result<DeviceTensor> {
        let words = words_of(tensor);
        self.counts.uploaded_bytes += 4 * words.len() as u64;
        let (memory, start) = self.place(&words, 2)?;
        let layout = Layout {
            offset: start * 4 / element_bytes(tensor.dtype()) as usize,
            ..Layout::dense(tensor.shape())
        };
        Ok(DeviceTensor {
            memory,
            layout,
            dtype: tensor.dtype(),
        })
    }

    /// Puts words on the device, and gives their buffer and their position in it, a multiple of `alignment`.
    pub(crate) fn place(
        &mut self,
        words: &[u32],
        alignment: usize,
    ) -> Result<(Arc<Allocation>, usize)> {
        if words.len() > ARENA_WORDS / 4 {
            let memory = Pool::take(&self.pool, &self.gpu, 4 * words.len() as u64, true)?;
            self.gpu
                .queue
                .write_buffer(&memory.buffer, 0, bytemuck::cast_slice(words));
            return Ok((memory, 0));
        }
        let start =
            |arena: &Arena| (arena.written + arena.pending.len()).next_multiple_of(alignment);
        let room = words.len().max(PARAMS_BYTES as usize / 4);
        if self
            .arena
            .as_ref()
            .is_none_or(|arena| start(arena) + room > ARENA_WORDS)
        {
            self.write_arena();
            let memory = Pool::take(&self.pool, &self.gpu, 4 * ARENA_WORDS as u64, true)?;
            self.arena = Some(Arena {
                memory,
                written: 0,
                pending: Vec::new(),
            });
        }
        let arena = self.arena.as_mut().expect("it was made above");
        let start = start(arena);
        arena.pending.resize(start - arena.written, 0);
        arena.pending.extend_from_slice(words);
        Ok((arena.memory.clone(), start))
    }

    fn write_arena(&mut self) {
        if let Some(Arena {
            memory,
            written,
            pending,
        }) = self
            .arena
            .as_mut()
            .filter(|arena| !arena.pending.is_empty())
        {
            self.gpu.queue.write_buffer(
                &memory.buffer,
                4 * *written as u64,
                bytemuck::cast_slice(pending),
            );
            *written += pending.len();
            pending.clear();
        }
    }

    /// Records a dispatch, which its kernel has cut to fit the budget.
    pub(crate) fn dispatch(
        &mut self,
        pipeline: &Arc<Pipeline>,
        params: &[u32],
        bindings: &[Binding],
        groups: [usize; 3],
        cost: Cost,
    ) -> Result<()> {
        self.make_room(cost)?;
        let (memory, start) = self.place(
            params,
            self.gpu.limits.min_uniform_buffer_offset_alignment as usize / 4,
        )?;
        let params = Binding {
            memory,
            offset: 0,
            size: PARAMS_BYTES,
        };
        let all = || [&params].into_iter().chain(bindings);
        if self.bind_groups.len() >= MAX_BIND_GROUPS {
            self.bind_groups.clear();
        }
        let key = (
            Arc::as_ptr(pipeline) as usize,
            all()
                .map(|binding| (binding.memory.id, binding.offset))
                .collect(),
        );
        let bind_group = self.bind_groups.entry(key).or_insert_with(|| {
            let entries = all().zip(0..).map(
                |(
                    Binding {
                        memory,
                        offset,
                        size,
                    },
                    binding,
                )| {
                    let buffer = wgpu::BufferBinding {
                        buffer: &memory.buffer,
                        offset: *offset,
                        size: wgpu::BufferSize::new(*size),
                    };
                    wgpu::BindGroupEntry {
                        binding,
                        resource: wgpu::BindingResource::Buffer(buffer),
                    }
                },
            );
            let entries = &entries.collect::<Vec<_>>();
            self.gpu
                .device
                .create_bind_group(&wgpu::BindGroupDescriptor {
                    label: None,
                    layout: &pipeline.layout,
                    entries,
                })
        });
        let follows_dispatch = matches!(self.pending.commands.last(), Some(Command::Dispatch(..)));
        self.pending.passes += usize::from(!follows_dispatch || self.profile.is_some());
        self.pending.commands.push(Command::Dispatch(
            pipeline.clone(),
            bind_group.clone(),
            4 * start as u32,
            groups.map(|count| count as u32),
        ));
        self.counts.dispatches += 1;
        Ok(())
    }

    /// Submits, and lets the host run at most one submit ahead of the device.
    fn submit_and_go_on(&mut self) -> Result<()> {
        let index = self.submit_with(|submission| submission.submit())?;
        self.in_flight
            .replace(index)
            .map_or(Ok(()), |earlier| self.gpu.wait(earlier))
    }

    /// Encodes the pending commands, for `send` to submit.
    pub(crate) fn submit_with<T>(
        &mut self,
        send: impl FnOnce(Submission) -> Result<T>,
    ) -> Result<T> {
        self.write_arena();
        let mut submission = Submission::new(&self.gpu)?;
        let mut timed = Vec::new();
        self.pending.time = 0.0;
        self.pending.passes = 0;
        for command in self.pending.commands.drain(..) {
            match command {
                Command::Clear(buffer, part) => submission.encoder().clear_buffer(
                    &buffer,
                    part.start,
                    Some(part.end - part.start),
                ),
                Command::Copy(from, start, to, at, bytes) => submission
                    .encoder()
                    .copy_buffer_to_buffer(&from, start, &to, at, bytes),
                Command::Dispatch(pipeline, bind_group, offset, [x, y, z]) => {
                    let encode = |pass: &mut wgpu::ComputePass| {
                        pass.set_pipeline(&pipeline.raw);
                        pass.set_bind_group(0, &bind_group, &[offset]);
                        pass.dispatch_workgroups(x, y, z);
                    };
                    let Some(profile) = &self.profile else {
                        encode(submission.pass());
                        continue;
                    };
                    // A timed pass holds nothing else, so only its submit is tallied.
                    let descriptor = wgpu::ComputePassDescriptor {
                        label: None,
                        timestamp_writes: Some(profile.writes(timed.len())),
                    };
                    encode(&mut submission.encoder().begin_compute_pass(&descriptor));
                    timed.push(pipeline);
                }
            }
        }
        let sent = send(submission)?;
        lock(&self.pool).submit += 1;
        self.counts.submits += 1;
        if let Some(profile) = &mut self.profile {
            profile.collect(&self.gpu, &timed)?;
        }
        Ok(sent)
    }
}
