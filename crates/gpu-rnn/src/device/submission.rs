//! Encodes and submits work, and proves at each readback that all of it ran.
//!
//! A driver may abort work and report it as finished, as Metal's watchdog does. So every compute
//! pass ends by adding one to a counter on the device, which comes back with each readback. The
//! counter belongs to the device, not to a session, because any submit may carry another session's
//! uploads. For the same reason a shortfall is never forgiven: weights may be missing for good.

use unspool_ir::{Result, ensure};
use wgpu::BufferUsages;

use super::gpu::{Gpu, Tally, lock, lost, wait_for};
use super::platform::{Fence, Mapping};

/// Compute passes in one submit. Each takes up to three command buffers, two submits are in flight
/// while a third is encoded, and Metal allows 4,096.
pub(crate) const MAX_PASSES: usize = 256;
/// What a staging buffer needs after its content, for the counter.
pub(crate) const PROOF_BYTES: u64 = 4;

/// A buffer that the host can read.
pub(crate) fn mappable(gpu: &Gpu, size: u64) -> Result<wgpu::Buffer> {
    gpu.buffer(size, BufferUsages::MAP_READ | BufferUsages::COPY_DST)
}

/// One submit, while it is encoded.
pub(crate) struct Submission<'a> {
    gpu: &'a Gpu,
    tally: &'a Tally,
    /// Before the encoder, since it must be dropped first.
    pass: Option<wgpu::ComputePass<'static>>,
    encoder: wgpu::CommandEncoder,
    tallied_passes: u32,
}

impl<'a> Submission<'a> {
    pub fn new(gpu: &'a Gpu) -> Result<Self> {
        Ok(Self {
            gpu,
            tally: gpu.tally()?,
            pass: None,
            encoder: gpu.device.create_command_encoder(&Default::default()),
            tallied_passes: 0,
        })
    }

    /// The open compute pass, or a new one.
    pub fn pass(&mut self) -> &mut wgpu::ComputePass<'static> {
        self.pass.get_or_insert_with(|| {
            self.encoder
                .begin_compute_pass(&Default::default())
                .forget_lifetime()
        })
    }

    /// The encoder, outside any pass.
    pub fn encoder(&mut self) -> &mut wgpu::CommandEncoder {
        self.end_pass();
        &mut self.encoder
    }

    fn end_pass(&mut self) {
        if let Some(mut pass) = self.pass.take() {
            pass.set_pipeline(&self.tally.pipeline);
            pass.set_bind_group(0, &self.tally.bind_group, &[]);
            pass.dispatch_workgroups(1, 1, 1);
            self.tallied_passes += 1;
        }
    }

    /// Even a submit of uploads alone must leave its mark.
    fn end_last_pass(&mut self) {
        if self.tallied_passes == 0 {
            self.pass();
        }
        self.end_pass();
    }

    /// Also gives what the counter must hold afterwards.
    fn send(self) -> Result<(Fence, u32)> {
        let commands = self.encoder.finish();
        // The lock keeps the host's count in the order of the queue.
        let mut submitted = lock(&self.gpu.submitted);
        submitted.passes = submitted.passes.wrapping_add(self.tallied_passes);
        submitted.submits += 1;
        let is_aborted = self.gpu.options.aborted_submit == Some(submitted.submits);
        let fence = Fence::submit(&self.gpu.queue, (!is_aborted).then_some(commands));
        submitted.latest.clone_from(&fence);
        Ok((
            fence.ok_or_else(|| lost("it took no more work"))?,
            submitted.passes,
        ))
    }

    pub fn submit(mut self) -> Result<Fence> {
        self.end_last_pass();
        Ok(self.send()?.0)
    }

    /// Submits, and asks for the first `bytes` of `staging` without waiting for them.
    pub fn submit_and_map(mut self, staging: wgpu::Buffer, bytes: u64) -> Result<PendingRead> {
        self.end_last_pass();
        self.encoder
            .copy_buffer_to_buffer(&self.tally.counter, 0, &staging, bytes, PROOF_BYTES);
        let (fence, expected_passes) = self.send()?;
        Ok(PendingRead {
            mapping: Mapping::start(&staging, bytes + PROOF_BYTES, fence),
            staging,
            bytes,
            expected_passes,
        })
    }
}

/// A buffer that is on its way to the host.
pub(crate) struct PendingRead {
    pub staging: wgpu::Buffer,
    bytes: u64,
    expected_passes: u32,
    mapping: Mapping,
}

impl PendingRead {
    /// Waits, and reads the content if all work so far has run. The buffer can then be used again.
    pub async fn finish<T>(
        &self,
        gpu: &Gpu,
        poll: impl Fn() -> Result<()>,
        read: impl FnOnce(&[u8]) -> T,
    ) -> Result<T> {
        wait_for(|| self.mapping.wait_briefly(&gpu.device), poll).await?;
        let view = self
            .staging
            .get_mapped_range(..self.bytes + PROOF_BYTES)
            .map_err(lost)?;
        let (content, proof) = view.split_at(self.bytes as usize);
        ensure!(
            proof == self.expected_passes.to_le_bytes(),
            Device,
            "the GPU did not run all the work that it was given, as when the system's watchdog \
             stops it; open the device again"
        );
        let result = read(content);
        drop(view);
        self.staging.unmap();
        Ok(result)
    }
}
