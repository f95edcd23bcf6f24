//! What comes back from the device: tensors, the error word, and timestamps.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use unspool_ir::{Error, Node, Op, Result, Tensor, ensure, error, index_error};

use crate::device::Pipeline;
use crate::memory::{Allocation, element_bytes, tensor_of};
use crate::recorder::{Binding, MAX_PASSES};
use crate::submission::{PROOF_BYTES, Submission, mappable};
use crate::{DeviceTensor, Gpu, Recorder};

const STATUS_BYTES: u64 = 16;

/// What it means if a dispatch sets the error word.
#[derive(Clone)]
pub(crate) enum Fault {
    /// The word's value is an index out of range for this size.
    Index(Arc<Node>, usize),
    /// The word's value says which of these nodes found a false condition or a zero divisor.
    Among(Arc<[Arc<Node>]>),
}

/// The dispatches that may have failed since the error word was last read. Each has a number, in order.
pub(crate) struct Faults {
    status: Arc<Allocation>,
    pending: Vec<Fault>,
    first: usize,
}

impl Faults {
    pub fn new(status: Arc<Allocation>) -> Self {
        Self {
            status,
            pending: Vec::new(),
            first: 0,
        }
    }

    /// The number that the next one gets.
    pub fn next(&self) -> usize {
        self.first + self.pending.len()
    }

    pub fn forget(&mut self) {
        self.first = self.next();
        self.pending.clear();
    }

    fn explain(&self, status: &[u8]) -> Option<(usize, Error)> {
        let [position, value]: [i64; 2] = bytemuck::pod_read_unaligned(status);
        let position = !(position as u32) as usize;
        let error = match self.pending.get(position)? {
            Fault::Index(node, size) => index_error(value, *size).within(node),
            Fault::Among(nodes) => match nodes.get(value as usize)?.as_ref() {
                node @ Node {
                    op: Op::Check(message),
                    ..
                } => error!(Invalid, "{node}: {message}"),
                node => error!(Invalid, "{node}: integer division by zero"),
            },
        };
        Some((self.first + position, error))
    }
}

/// Tensors, and the number and meaning of the first failure.
type Downloaded = (Vec<Tensor>, Option<(usize, Error)>);

impl Recorder {
    /// Notes that the next dispatch may fail. Gives what it must report, and where.
    pub(crate) fn may_fail(&mut self, fault: Fault) -> Result<(usize, Binding)> {
        let memory = self.faults.status.clone();
        if self.faults.pending.is_empty() {
            self.clear_buffer(&memory.buffer, STATUS_BYTES)?;
        }
        self.faults.pending.push(fault);
        let status = Binding {
            memory,
            offset: 0,
            size: STATUS_BYTES,
        };
        Ok((self.faults.pending.len() - 1, status))
    }

    /// Copies tensors to the host, and fails if a kernel has. With nothing to copy or to check, it does not wait.
    pub fn read(&mut self, tensors: &[DeviceTensor]) -> Result<Vec<Tensor>> {
        let (tensors, failure) = self.read_despite_faults(tensors)?;
        failure.map_or(Ok(tensors), |(_, error)| Err(error))
    }

    pub(crate) fn read_despite_faults(&mut self, tensors: &[DeviceTensor]) -> Result<Downloaded> {
        let size =
            |tensor: &DeviceTensor| tensor.layout.count() as u64 * element_bytes(tensor.dtype);
        let (payload, checks) = (
            tensors.iter().map(size).sum::<u64>(),
            !self.faults.pending.is_empty(),
        );
        let total = STATUS_BYTES + payload + PROOF_BYTES;
        let limit = self.gpu.limits.max_buffer_size;
        if payload == 0 && !checks {
            return Ok((
                tensors
                    .iter()
                    .map(|tensor| tensor_of(tensor.dtype, tensor.shape(), &[]))
                    .collect(),
                None,
            ));
        } else if total > limit {
            ensure!(
                tensors.len() > 1,
                Limit,
                "an output of {payload} bytes exceeds this GPU's limit of {limit} for one buffer"
            );
            let (first, rest) = (
                self.read_despite_faults(&tensors[..1])?,
                self.read_despite_faults(&tensors[1..])?,
            );
            return Ok(([first.0, rest.0].concat(), first.1.or(rest.1)));
        }
        let kept = self
            .staging
            .take()
            .filter(|buffer| (total..=(1 << 20) + 8 * total).contains(&buffer.size()));
        let roomy = (total + total / 4).next_multiple_of(16).min(limit);
        let staging = kept.map_or_else(|| mappable(&self.gpu, roomy), Ok)?;
        // All dispatches come first, so that the copies share a command buffer with the proof.
        let filled = tensors.iter().filter(|tensor| size(tensor) > 0);
        let dense = filled
            .map(|tensor| self.dense(tensor))
            .collect::<Result<Vec<_>>>()?;
        let mut end = STATUS_BYTES;
        for tensor in &dense {
            let start = tensor.layout.offset as u64 * element_bytes(tensor.dtype);
            self.copy_buffer(
                (&tensor.memory.buffer, start),
                (&staging, end),
                size(tensor),
            )?;
            end += size(tensor);
        }
        if checks {
            let status = self.faults.status.clone();
            self.copy_buffer((&status.buffer, 0), (&staging, 0), STATUS_BYTES)?;
        }
        let unpack = |bytes: &[u8]| {
            let (status, mut rest) = bytes.split_at(STATUS_BYTES as usize);
            let next = |tensor: &DeviceTensor| {
                tensor_of(
                    tensor.dtype,
                    tensor.shape(),
                    rest.split_off(..size(tensor) as usize).unwrap_or_default(),
                )
            };
            (tensors.iter().map(next).collect(), status.to_vec())
        };
        let (read, status) =
            self.submit_with(|submission| submission.submit_and_read(&staging, end, unpack))?;
        let failure = self.faults.explain(&status);
        self.staging = Some(staging);
        self.faults.forget();
        self.counts.readbacks += 1;
        self.counts.downloaded_bytes += payload;
        Ok((read, failure))
    }

    /// Times every dispatch from now on, which makes calls slower.
    pub fn start_profile(&mut self) -> Result<()> {
        let device = &self.gpu.device;
        ensure!(
            device.features().contains(wgpu::Features::TIMESTAMP_QUERY),
            Unsupported,
            "this GPU has no timestamps"
        );
        let descriptor = wgpu::QuerySetDescriptor {
            label: None,
            ty: wgpu::QueryType::Timestamp,
            count: 2 * MAX_PASSES as u32,
        };
        let queries = self
            .gpu
            .guarded(|| Ok(device.create_query_set(&descriptor)))?;
        self.profile = Some(Profile {
            queries,
            totals: BTreeMap::new(),
        });
        Ok(())
    }

    /// Ends the timing, and gives each kernel's dispatches and their total time.
    pub fn finish_profile(&mut self) -> BTreeMap<String, (u64, Duration)> {
        self.profile
            .take()
            .map(|profile| profile.totals)
            .unwrap_or_default()
    }
}

pub(crate) struct Profile {
    queries: wgpu::QuerySet,
    totals: BTreeMap<String, (u64, Duration)>,
}

impl Profile {
    pub fn writes(&self, dispatch: usize) -> wgpu::ComputePassTimestampWrites<'_> {
        let [beginning_of_pass_write_index, end_of_pass_write_index] =
            [0, 1].map(|end| Some(2 * dispatch as u32 + end));
        wgpu::ComputePassTimestampWrites {
            query_set: &self.queries,
            beginning_of_pass_write_index,
            end_of_pass_write_index,
        }
    }

    /// Adds the times of the dispatches that were just submitted.
    pub fn collect(&mut self, gpu: &Gpu, dispatched: &[Arc<Pipeline>]) -> Result<()> {
        if dispatched.is_empty() {
            return Ok(());
        }
        let size = 16 * dispatched.len() as u64;
        let resolved = gpu.buffer(
            size,
            wgpu::BufferUsages::QUERY_RESOLVE | wgpu::BufferUsages::COPY_SRC,
        )?;
        let staging = mappable(gpu, size + PROOF_BYTES)?;
        let mut submission = Submission::new(gpu)?;
        let encoder = submission.encoder();
        encoder.resolve_query_set(&self.queries, 0..2 * dispatched.len() as u32, &resolved, 0);
        encoder.copy_buffer_to_buffer(&resolved, 0, &staging, 0, size);
        let ticks: Vec<[u64; 2]> =
            submission.submit_and_read(&staging, size, bytemuck::pod_collect_to_vec)?;
        for (pipeline, [start, end]) in dispatched.iter().zip(ticks) {
            let (count, time) = self.totals.entry(pipeline.label.clone()).or_default();
            *count += 1;
            *time += Duration::from_nanos(end.saturating_sub(start))
                .mul_f32(gpu.queue.get_timestamp_period());
        }
        Ok(())
    }
}
