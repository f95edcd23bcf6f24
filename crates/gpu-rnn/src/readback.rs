//! What comes back from the device: tensors, the error word, and timestamps.

use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use unspool_cpu::index_error;
use unspool_ir::{Error, Node, Op, Result, Tensor, ensure, error};

use crate::device::{Pipeline, lost};
use crate::memory::{Allocation, element_bytes, tensor_of};
use crate::recorder::{Binding, Command, MAX_DISPATCHES};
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

fn mappable(gpu: &Gpu, size: u64) -> wgpu::Buffer {
    let usage = wgpu::BufferUsages::MAP_READ | wgpu::BufferUsages::COPY_DST;
    gpu.device.create_buffer(&wgpu::BufferDescriptor {
        label: None,
        size,
        usage,
        mapped_at_creation: false,
    })
}

/// Waits for a submit, and reads the start of a buffer that it wrote.
fn read_mapped<T>(
    gpu: &Gpu,
    submission: wgpu::SubmissionIndex,
    buffer: &wgpu::Buffer,
    bytes: u64,
    read: impl FnOnce(&[u8]) -> T,
) -> Result<T> {
    let (sender, receiver) = mpsc::channel();
    buffer.map_async(wgpu::MapMode::Read, ..bytes, move |result| {
        _ = sender.send(result)
    });
    // Another thread's wait may be the one that runs the callback.
    let mapped = loop {
        gpu.wait(submission.clone())?;
        match receiver.recv_timeout(Duration::from_millis(1)) {
            Err(mpsc::RecvTimeoutError::Timeout) => {}
            answer => break answer,
        }
    };
    mapped.map_err(lost)?.map_err(lost)?;
    let result = read(&buffer.get_mapped_range(..bytes).map_err(lost)?);
    buffer.unmap();
    Ok(result)
}

/// Tensors, and the number and meaning of the first failure.
type Downloaded = (Vec<Tensor>, Option<(usize, Error)>);

impl Recorder {
    /// Notes that the next dispatch may fail. Gives what it must report, and where.
    pub(crate) fn may_fail(&mut self, fault: Fault) -> (usize, Binding) {
        let memory = self.faults.status.clone();
        if self.faults.pending.is_empty() {
            self.commands
                .push(Command::Clear(memory.buffer.clone(), STATUS_BYTES));
        }
        self.faults.pending.push(fault);
        (
            self.faults.pending.len() - 1,
            Binding {
                memory,
                offset: 0,
                size: STATUS_BYTES,
            },
        )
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
        let (total, limit) = (STATUS_BYTES + payload, self.gpu.limits.max_buffer_size);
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
        let staging = kept.unwrap_or_else(|| {
            mappable(
                &self.gpu,
                (total + total / 4).next_multiple_of(16).min(limit),
            )
        });
        let mut end = STATUS_BYTES;
        for tensor in tensors.iter().filter(|tensor| size(tensor) > 0) {
            let dense = self.dense(tensor)?;
            let start = dense.layout.offset as u64 * element_bytes(dense.dtype);
            self.commands.push(Command::Copy(
                dense.memory.buffer.clone(),
                start,
                staging.clone(),
                end,
                size(tensor),
            ));
            end += size(tensor);
        }
        if checks {
            self.commands.push(Command::Copy(
                self.faults.status.buffer.clone(),
                0,
                staging.clone(),
                0,
                STATUS_BYTES,
            ));
        }
        let submission = self.submit()?;
        let downloaded = read_mapped(&self.gpu, submission, &staging, total, |bytes| {
            let (status, mut rest) = bytes.split_at(STATUS_BYTES as usize);
            let next = |tensor: &DeviceTensor| {
                tensor_of(
                    tensor.dtype,
                    tensor.shape(),
                    rest.split_off(..size(tensor) as usize).unwrap_or_default(),
                )
            };
            (
                tensors.iter().map(next).collect(),
                self.faults.explain(status),
            )
        })?;
        self.staging = Some(staging);
        self.faults.forget();
        self.counts.readbacks += 1;
        self.counts.downloaded_bytes += payload;
        Ok(downloaded)
    }

    /// Times every dispatch from now on, which makes calls slower.
    pub fn start_profile(&mut self) -> Result<()> {
        let device = &self.gpu.device;
        ensure!(
            device.features().contains(wgpu::Features::TIMESTAMP_QUERY),
            Unsupported,
            "this GPU has no timestamps"
        );
        let count = 2 * MAX_DISPATCHES as u32;
        let queries = device.create_query_set(&wgpu::QuerySetDescriptor {
            label: None,
            ty: wgpu::QueryType::Timestamp,
            count,
        });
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
        let (size, usage) = (
            16 * dispatched.len() as u64,
            wgpu::BufferUsages::QUERY_RESOLVE | wgpu::BufferUsages::COPY_SRC,
        );
        let resolved = gpu.device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size,
            usage,
            mapped_at_creation: false,
        });
        let (staging, mut encoder) = (
            mappable(gpu, size),
            gpu.device.create_command_encoder(&Default::default()),
        );
        encoder.resolve_query_set(&self.queries, 0..2 * dispatched.len() as u32, &resolved, 0);
        encoder.copy_buffer_to_buffer(&resolved, 0, &staging, 0, size);
        let ticks: Vec<[u64; 2]> = read_mapped(
            gpu,
            gpu.submit(encoder)?,
            &staging,
            size,
            bytemuck::pod_collect_to_vec,
        )?;
        for (pipeline, [start, end]) in dispatched.iter().zip(ticks) {
            let (count, time) = self.totals.entry(pipeline.label.clone()).or_default();
            *count += 1;
            *time += Duration::from_nanos(end.saturating_sub(start))
                .mul_f32(gpu.queue.get_timestamp_period());
        }
        Ok(())
    }
}
