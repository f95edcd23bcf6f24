//! Encodes and submits work, and proves at each readback that all of it ran.
//!
//! A driver may abort work and report it as finished, as Metal's watchdog does. So every compute
//! pass ends by adding one to a counter on the device, which comes back with each readback. The
//! counter belongs to the device, not to a session, because any submit may carry another session's
//! uploads. For the same reason a shortfall is never forgiven: weights may be missing for good.

use std::sync::{Mutex, mpsc};
use std::time::Duration;

use unspool_ir::{Result, ensure};
use wgpu::BufferUsages;

use super::gpu::{Gpu, Tally, lock, lost};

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
    fn send(self) -> Result<(wgpu::SubmissionIndex, u32)> {
        let commands = self.encoder.finish();
        // The lock keeps the host's count in the order of the queue.
        let mut submitted = lock(&self.gpu.submitted);
        submitted.passes = submitted.passes.wrapping_add(self.tallied_passes);
        submitted.submits += 1;
        let is_aborted = self.gpu.options.aborted_submit == Some(submitted.submits);
        let index = self.gpu.queue.submit((!is_aborted).then_some(commands));
        submitted.latest.clone_from(&index);
        Ok((
            index.ok_or_else(|| lost("it took no more work"))?,
            submitted.passes,
        ))
    }

    pub fn submit(mut self) -> Result<wgpu::SubmissionIndex> {
        self.end_last_pass();
        Ok(self.send()?.0)
    }

    /// Submits, and asks for the first `bytes` of `staging` without waiting for them.
    pub fn submit_and_map(mut self, staging: wgpu::Buffer, bytes: u64) -> Result<PendingRead> {
        self.end_last_pass();
        self.encoder
            .copy_buffer_to_buffer(&self.tally.counter, 0, &staging, bytes, PROOF_BYTES);
        let (submission, expected_passes) = self.send()?;
        let (sender, mapped) = mpsc::channel();
        staging.map_async(wgpu::MapMode::Read, ..bytes + PROOF_BYTES, move |result| {
            _ = sender.send(result)
        });
        Ok(PendingRead {
            staging,
            bytes,
            submission,
            expected_passes,
            mapped: mapped.into(),
        })
    }
}

/// A buffer that is on its way to the host.
pub(crate) struct PendingRead {
    pub staging: wgpu::Buffer,
    bytes: u64,
    submission: wgpu::SubmissionIndex,
    expected_passes: u32,
    /// The lock is only there to keep a session `Sync`.
    mapped: Mutex<mpsc::Receiver<Result<(), wgpu::BufferAsyncError>>>,
}

impl PendingRead {
    /// Waits, and reads the content if all work so far has run. The buffer can then be used again.
    pub fn finish<T>(
        &self,
        gpu: &Gpu,
        poll: &dyn Fn() -> Result<()>,
        read: impl FnOnce(&[u8]) -> T,
    ) -> Result<T> {
        self.wait_until_mapped(gpu, poll)?;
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

    fn wait_until_mapped(&self, gpu: &Gpu, poll: &dyn Fn() -> Result<()>) -> Result<()> {
        // Another thread's wait may be the one that runs the callback.
        loop {
            gpu.wait(&self.submission, poll)?;
            match lock(&self.mapped).recv_timeout(Duration::from_millis(1)) {
                Err(mpsc::RecvTimeoutError::Timeout) => {}
                answer => return answer.map_err(lost)?.map_err(lost),
            }
        }
    }
}
