//! One session's stream of commands: uploads, dispatches, and the submits that it is cut into.

use std::ops::Range;
use std::sync::Arc;

use unspool_ir::limits::{MAX_TENSOR_BYTES, checked_len};
use unspool_ir::{DType, ErrorKind, Layout, Result, Tensor, ensure};
use unspool_runtime::{Watch, block_on};
use unspool_shaders::PARAMS_BYTES;

use super::arena::Arena;
use super::bindings::{BindGroups, Binding};
use super::commands::{Command, Pending, Place};
use super::cost::Cost;
use super::elements::{element_bytes, tensor_bytes, words_of};
use super::faults::{STATUS_BYTES, Suspect, Suspects};
use super::gpu::Gpu;
use super::pipeline::Pipeline;
use super::platform::{CAN_BLOCK, Fence};
use super::pool::{Allocation, Pool, View, Writer};
use super::profile::Profile;
use super::progress::Portion;
use super::submission::Submission;
use crate::tuning::Tuning;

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

/// One run of a pipeline, which its kernel has cut to fit the budget.
pub struct Dispatch<'a> {
    pub pipeline: &'a Arc<Pipeline>,
    pub bindings: &'a [Binding],
    pub workgroups: [usize; 3],
    pub cost: Cost,
}

/// A kernel's table of words, on the device.
pub struct Table {
    pub binding: Binding,
    /// The position of its first word in the binding.
    pub start: usize,
    pub len: usize,
}

/// Records one session's calls, and submits them in slices.
pub struct Encoder {
    pub gpu: Arc<Gpu>,
    pub tuning: Arc<Tuning>,
    pub pool: Pool,
    /// Of the present or latest call.
    pub counts: Counts,
    pub profile: Option<Profile>,
    pub suspects: Suspects,
    /// Where kernels report a failure.
    pub status: Arc<Allocation>,
    /// For a binding that a variant of a kernel does not need. It stays zero.
    pub zeros: Arc<Allocation>,
    /// The same, but it may be written.
    pub unused: Arc<Allocation>,
    /// The kernel that copies each class of element, once it has been needed.
    pub copy_pipelines: [Option<Arc<Pipeline>>; 3],

    /// The part of the present kernel that is being recorded. A kernel narrows it as it goes.
    pub portion: Portion,
    /// Called with the dispatches so far, each time that a long call submits a part of its work.
    pub on_progress: Option<Arc<dyn Fn(u64) + Send + Sync>>,
    /// Whether the rest of this call must be made even if it is cancelled.
    pub is_committed: bool,
    /// Whether a full submit waits for the one before it.
    pub may_wait: bool,
    watch: Arc<Watch>,

    pending: Pending,
    in_flight: Option<Fence>,
    /// An earlier submit that the host must not run further ahead of.
    awaited: Option<Fence>,
    is_in_call: bool,
    /// The commands at which to submit although there is room, so that an idle device gets work.
    early_submit: usize,
    arena: Arena,
    bind_groups: BindGroups,
    /// Room in which parameters and tables are written, so that a dispatch allocates nothing.
    scratch: Vec<u32>,
}

impl Encoder {
    pub fn new(gpu: Arc<Gpu>, tuning: Arc<Tuning>, watch: Arc<Watch>) -> Result<Self> {
        let small = || Allocation::new(&gpu, STATUS_BYTES).map(Arc::new);
        Ok(Self {
            early_submit: tuning.first_submit,
            status: small()?,
            zeros: small()?,
            unused: small()?,
            gpu,
            tuning,
            pool: Pool::default(),
            counts: Counts::default(),
            profile: None,
            suspects: Suspects::default(),
            copy_pipelines: Default::default(),
            portion: Portion::default(),
            on_progress: None,
            is_committed: false,
            may_wait: true,
            watch,
            pending: Pending::default(),
            in_flight: None,
            awaited: None,
            is_in_call: false,
            arena: Arena::default(),
            bind_groups: BindGroups::default(),
            scratch: Vec::new(),
        })
    }

    pub fn begin_call(&mut self) {
        // An async call may be dropped at any wait.
        if std::mem::replace(&mut self.is_in_call, true) {
            self.clean_up(false);
        }
        self.counts = Counts::default();
        self.is_committed = false;
        self.expect_idle_device();
        self.pool.begin_call();
    }

    /// Starts again with small submits.
    pub(super) fn expect_idle_device(&mut self) {
        self.early_submit = self.tuning.first_submit;
    }

    /// Submits what is pending if the call has succeeded, and drops it if not.
    pub fn end_call<T>(&mut self, result: Result<T>) -> Result<T> {
        let has_work = !self.pending.is_empty() || self.arena.has_unsent_words();
        let result = result.and_then(|value| {
            if has_work {
                self.gpu.clone().guarded(|| self.submit_and_go_on())?;
            }
            Ok(value)
        });
        self.is_in_call = false;
        self.clean_up(matches!(&result, Err(error) if error.kind() == ErrorKind::Device));
        result
    }

    fn clean_up(&mut self, may_lack_memory: bool) {
        self.pending.clear();
        self.suspects.take();
        // Starting each call afresh gives it the same buffers, and so the same bind groups.
        self.arena.reset();
        self.counts.peak_bytes = self.pool.peak_bytes();

        if self.pool.end_call(may_lack_memory) {
            self.bind_groups.clear();
        }
    }

    /// Reports progress if that is due, and fails if the call has been cancelled.
    pub fn poll(&self) -> Result<()> {
        if self.is_committed {
            Ok(())
        } else {
            self.watch.poll(self.portion.start)
        }
    }

    /// A dense tensor of any content.
    pub fn allocate(&mut self, dtype: DType, shape: &[usize]) -> Result<View> {
        let bytes = checked_len(dtype, shape, MAX_TENSOR_BYTES)? as u64 * element_bytes(dtype);
        Ok(View {
            memory: self.pool.take(&self.gpu, bytes, Writer::Device)?,
            layout: Layout::dense(shape),
            dtype,
        })
    }

    /// The same, with its axes lying in memory in this order, outermost first.
    pub fn allocate_in_order(
        &mut self,
        dtype: DType,
        shape: &[usize],
        order: &[usize],
    ) -> Result<View> {
        View::in_order(shape, order, |stored| self.allocate(dtype, stored))
    }

    /// Zeroes a tensor that has just been allocated.
    pub fn clear(&mut self, view: &View) -> Result<()> {
        let start = Place::new(&view.memory.buffer, 0);
        self.clear_bytes(start, tensor_bytes(view.dtype, view.shape()))
    }

    fn clear_bytes(&mut self, from: Place, bytes: u64) -> Result<()> {
        self.transfer(bytes, |part| Command::Clear {
            from: from.after(part.start),
            bytes: part.end - part.start,
        })
    }

    pub fn copy_bytes(&mut self, from: Place, to: Place, bytes: u64) -> Result<()> {
        self.transfer(bytes, |part| Command::Copy {
            from: from.after(part.start),
            to: to.after(part.start),
            bytes: part.end - part.start,
        })
    }

    /// Records a command for each part of `bytes` that fits the budget.
    fn transfer(&mut self, bytes: u64, command: impl Fn(Range<u64>) -> Command) -> Result<()> {
        const BLOCK: u64 = 256;
        let most = BLOCK * self.gpu.budget().most_side_by_side(Cost::transfer(BLOCK)) as u64;
        for start in (0..bytes.div_ceil(most)).map(|part| part * most) {
            let end = bytes.min(start + most);
            self.make_room(Cost::transfer(end - start))?;
            self.pending.push(command(start..end), false);
        }
        Ok(())
    }

    /// A copy of a host tensor, for this call.
    pub fn upload(&mut self, tensor: &Tensor) -> Result<View> {
        let words = words_of(tensor);
        self.counts.uploaded_bytes += 4 * words.len() as u64;
        let (memory, start) = self.arena.place(&self.gpu, &self.pool, &words, 2)?;
        let layout = Layout {
            offset: start * 4 / element_bytes(tensor.dtype()) as usize,
            ..Layout::dense(tensor.shape())
        };
        Ok(View {
            memory,
            layout,
            dtype: tensor.dtype(),
        })
    }

    /// A buffer of its own for words that outlast the session.
    pub fn upload_for_good(&mut self, words: &[u32]) -> Result<Arc<Allocation>> {
        let memory = Allocation::with_words(&self.gpu, words)?;
        self.counts.uploaded_bytes += memory.buffer.size();
        Ok(memory)
    }

    /// Uploads the words that `write` gives.
    pub fn table(&mut self, write: impl FnOnce(&mut Vec<u32>)) -> Result<Table> {
        self.scratch.clear();
        write(&mut self.scratch);
        let bytes = 4 * self.scratch.len() as u64;
        let limit = self.gpu.max_span();
        ensure!(
            bytes <= limit,
            Limit,
            "a kernel's table exceeds this GPU's limit of {limit} bytes for a binding"
        );
        let (memory, start) = self.arena.place(&self.gpu, &self.pool, &self.scratch, 1)?;
        let binding = Binding::window(&self.gpu, &memory, 4 * start as u64, bytes);
        Ok(Table {
            start: start - binding.offset as usize / 4,
            len: self.scratch.len(),
            binding,
        })
    }

    /// Notes that the next dispatch may fail. Gives what it must report, and where.
    pub fn may_fail(&mut self, suspect: Suspect) -> Result<(usize, Binding)> {
        if self.suspects.is_empty() {
            self.clear_bytes(Place::new(&self.status.buffer, 0), STATUS_BYTES)?;
        }
        Ok((
            self.suspects.push(suspect),
            Binding::whole(&self.gpu, &self.status),
        ))
    }

    /// Records a dispatch, with the parameters that `write` gives.
    pub fn dispatch(
        &mut self,
        dispatch: Dispatch,
        write: impl FnOnce(&mut Vec<u32>),
    ) -> Result<()> {
        if self.pending.len() >= self.early_submit {
            self.early_submit *= 2;
            self.submit_and_go_on()?;
        }
        self.make_room(dispatch.cost)?;

        self.scratch.clear();
        write(&mut self.scratch);
        let alignment = self.gpu.limits.min_uniform_buffer_offset_alignment as usize / 4;
        let (memory, start) = self
            .arena
            .place(&self.gpu, &self.pool, &self.scratch, alignment)?;
        let params = Binding {
            memory,
            offset: 0,
            size: PARAMS_BYTES,
        };
        let bind_group =
            self.bind_groups
                .get(&self.gpu, dispatch.pipeline, &params, dispatch.bindings);

        let command = Command::Dispatch {
            pipeline: dispatch.pipeline.clone(),
            bind_group,
            params_offset: 4 * start as u32,
            workgroups: dispatch.workgroups.map(|count| count as u32),
        };
        self.pending.push(command, self.profile.is_some());
        self.counts.dispatches += 1;
        Ok(())
    }

    /// Accounts for the next command, after a submit if it would not fit in this one. Apart from
    /// readbacks and early submits, this is the only place where a call is cut.
    fn make_room(&mut self, cost: Cost) -> Result<()> {
        let budget = self.gpu.budget();
        let time = budget.time(cost);
        if !self.pending.has_room(time, budget.slice) {
            self.poll()?;
            self.submit_and_go_on()?;
            if let Some(report) = &self.on_progress {
                report(self.counts.dispatches);
            }
        }
        self.pending.time += time;
        Ok(())
    }

    /// Submits, and lets the host run at most one submit ahead of the device.
    fn submit_and_go_on(&mut self) -> Result<()> {
        let submission = self.submit_with(|submission| submission.submit())?;
        self.awaited = self.in_flight.replace(submission);
        if CAN_BLOCK && self.may_wait {
            block_on(self.catch_up())?;
        }
        Ok(())
    }

    /// Waits until at most one submit is left. A browser can do that only between kernels.
    pub async fn catch_up(&mut self) -> Result<()> {
        match self.awaited.take() {
            Some(earlier) => self.gpu.wait(&earlier, || self.poll()).await,
            None => Ok(()),
        }
    }

    /// Encodes the pending commands, for `send` to submit.
    pub(super) fn submit_with<T>(
        &mut self,
        send: impl FnOnce(Submission) -> Result<T>,
    ) -> Result<T> {
        self.arena.send(&self.gpu);
        let mut submission = Submission::new(&self.gpu)?;
        let timed = self.pending.encode(&mut submission, self.profile.as_ref());
        self.gpu.wait_until_ready(&|| self.poll())?;
        let sent = send(submission)?;
        self.pool.end_submit();
        self.counts.submits += 1;
        if let Some(profile) = &mut self.profile {
            profile.request(&self.gpu, timed)?;
        }
        Ok(sent)
    }
}
