//! The device's own timing of each dispatch.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use unspool_ir::{Result, ensure};
use unspool_runtime::block_on;
use wgpu::BufferUsages;

use super::gpu::Gpu;
use super::pipeline::Pipeline;
use super::submission::{MAX_PASSES, PROOF_BYTES, PendingRead, Submission, mappable};

/// For each kernel's label, its dispatches and their total time.
pub type KernelTimes = BTreeMap<String, (u64, Duration)>;

pub struct Profile {
    queries: wgpu::QuerySet,
    /// For each submit, its dispatches and their timestamps.
    submits: Vec<(Vec<Arc<Pipeline>>, PendingRead)>,
}

impl Profile {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let has_timestamps = gpu
            .device
            .features()
            .contains(wgpu::Features::TIMESTAMP_QUERY);
        ensure!(has_timestamps, Unsupported, "this GPU has no timestamps");
        let descriptor = wgpu::QuerySetDescriptor {
            label: None,
            ty: wgpu::QueryType::Timestamp,
            count: 2 * MAX_PASSES as u32,
        };
        Ok(Self {
            queries: gpu.guarded(|| Ok(gpu.device.create_query_set(&descriptor)))?,
            submits: Vec::new(),
        })
    }

    /// A pass for the dispatch at this position in its submit.
    pub fn pass(&self, position: usize) -> wgpu::ComputePassDescriptor<'_> {
        wgpu::ComputePassDescriptor {
            label: None,
            timestamp_writes: Some(wgpu::ComputePassTimestampWrites {
                query_set: &self.queries,
                beginning_of_pass_write_index: Some(2 * position as u32),
                end_of_pass_write_index: Some(2 * position as u32 + 1),
            }),
        }
    }

    /// Asks for the timestamps of the dispatches that were just submitted.
    pub fn request(&mut self, gpu: &Gpu, dispatched: Vec<Arc<Pipeline>>) -> Result<()> {
        if dispatched.is_empty() {
            return Ok(());
        }
        let bytes = 16 * dispatched.len() as u64;
        let resolved = gpu.buffer(bytes, BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC)?;
        let staging = mappable(gpu, bytes + PROOF_BYTES)?;
        let mut submission = Submission::new(gpu)?;
        let encoder = submission.encoder();
        encoder.resolve_query_set(&self.queries, 0..2 * dispatched.len() as u32, &resolved, 0);
        encoder.copy_buffer_to_buffer(&resolved, 0, &staging, 0, bytes);
        self.submits
            .push((dispatched, submission.submit_and_map(staging, bytes)?));
        Ok(())
    }

    /// Waits for all the timestamps, and adds them up.
    pub fn finish(self, gpu: &Gpu) -> Result<KernelTimes> {
        let mut totals = KernelTimes::new();
        let period = gpu.queue.get_timestamp_period();
        for (dispatched, read) in self.submits {
            let ticks: Vec<[u64; 2]> =
                block_on(read.finish(gpu, || Ok(()), bytemuck::pod_collect_to_vec))?;
            for (pipeline, [start, end]) in dispatched.iter().zip(ticks) {
                let (count, time) = totals.entry(pipeline.label.clone()).or_default();
                *count += 1;
                *time += Duration::from_nanos(end.saturating_sub(start)).mul_f32(period);
            }
        }
        Ok(totals)
    }
}
