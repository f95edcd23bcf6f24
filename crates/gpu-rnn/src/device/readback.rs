//! Brings tensors to the host, with the status of the kernels before them.

use smallvec::SmallVec;
use unspool_ir::{DType, Result, Shape, ensure};
use unspool_runtime::{Download, Request};

use super::commands::Place;
use super::elements::{element_bytes, tensor_bytes, tensor_of};
use super::encoder::Encoder;
use super::faults::{STATUS_BYTES, Suspects};
use super::pool::View;
use super::submission::{PROOF_BYTES, PendingRead, mappable};

/// A staging buffer holds the status, then the tensors, then the proof that all work has run.
const OVERHEAD_BYTES: u64 = STATUS_BYTES + PROOF_BYTES;

/// The tensors that share one staging buffer.
struct Parcel {
    tensors: SmallVec<[(DType, Shape); 2]>,
    read: PendingRead,
}

/// A read that has been submitted.
pub struct Ticket {
    parcels: Vec<Parcel>,
    suspects: Suspects,
}

fn bytes_of(view: &View) -> u64 {
    tensor_bytes(view.dtype, view.shape())
}

/// How many of the first views fit one staging buffer of at most `limit` bytes.
fn fitting(views: &[View], limit: u64) -> Result<usize> {
    let mut total = OVERHEAD_BYTES;
    let fits = |view: &&View| {
        total += bytes_of(view);
        total <= limit
    };
    let count = views.iter().take_while(fits).count();
    ensure!(
        count > 0 || views.is_empty(),
        Limit,
        "an output of {} bytes exceeds this GPU's limit of {limit} for one buffer",
        bytes_of(&views[0])
    );
    Ok(count)
}

/// Makes one session's reads.
#[derive(Default)]
pub struct Reader {
    /// From the latest read.
    staging: Option<wgpu::Buffer>,
}

impl Reader {
    /// Submits all work so far, and copies of dense views. With nothing to copy or to check, it does
    /// neither.
    pub fn request(&mut self, encoder: &mut Encoder, views: &[View]) -> Result<Request<Ticket>> {
        if encoder.suspects.is_empty() && views.iter().all(|view| bytes_of(view) == 0) {
            let empty = |view: &View| tensor_of(view.dtype, view.shape(), &[]);
            let tensors = views.iter().map(empty).collect();
            return Ok(Request::Ready(Download {
                tensors,
                fault: None,
            }));
        }
        let mut parcels = Vec::new();
        let mut rest = views;
        while parcels.is_empty() || !rest.is_empty() {
            let (first, others) = rest.split_at(fitting(rest, encoder.gpu.limits.max_buffer_size)?);
            parcels.push(self.send(encoder, first)?);
            rest = others;
        }
        Ok(Request::Pending(Ticket {
            parcels,
            suspects: encoder.suspects.take(),
        }))
    }

    fn staging(&mut self, encoder: &Encoder, bytes: u64) -> Result<wgpu::Buffer> {
        let suitable = bytes..=(1 << 20) + 8 * bytes;
        match self.staging.take() {
            Some(kept) if suitable.contains(&kept.size()) => Ok(kept),
            _ => {
                let roomy = (bytes + bytes / 4).next_multiple_of(16);
                mappable(&encoder.gpu, roomy.min(encoder.gpu.limits.max_buffer_size))
            }
        }
    }

    fn send(&mut self, encoder: &mut Encoder, views: &[View]) -> Result<Parcel> {
        let payload: u64 = views.iter().map(bytes_of).sum();
        let staging = self.staging(encoder, OVERHEAD_BYTES + payload)?;
        let mut end = STATUS_BYTES;
        for view in views {
            let start = view.layout.offset as u64 * element_bytes(view.dtype);
            let from = Place::new(&view.memory.buffer, start);
            encoder.copy_bytes(from, Place::new(&staging, end), bytes_of(view))?;
            end += bytes_of(view);
        }
        if !encoder.suspects.is_empty() {
            let status = Place::new(&encoder.status.buffer, 0);
            encoder.copy_bytes(status, Place::new(&staging, 0), STATUS_BYTES)?;
        }
        let read = encoder.submit_with(|submission| submission.submit_and_map(staging, end))?;
        encoder.expect_idle_device();
        encoder.counts.readbacks += 1;
        encoder.counts.downloaded_bytes += payload;
        let tensors = views
            .iter()
            .map(|view| (view.dtype, view.shape().into()))
            .collect();
        Ok(Parcel { tensors, read })
    }

    /// Waits until a read has come, or the call is cancelled.
    pub async fn wait(&mut self, encoder: &Encoder, ticket: Ticket) -> Result<Download> {
        let mut download = Download::default();
        for Parcel { tensors, read } in ticket.parcels {
            read.finish(
                &encoder.gpu,
                || encoder.poll(),
                |bytes| {
                    let (status, mut rest) = bytes.split_at(STATUS_BYTES as usize);
                    download.fault = ticket.suspects.explain(status);
                    for (dtype, shape) in tensors {
                        let (own, others) = rest.split_at(tensor_bytes(dtype, &shape) as usize);
                        download.tensors.push(tensor_of(dtype, &shape, own));
                        rest = others;
                    }
                },
            )
            .await?;
            self.staging = Some(read.staging);
        }
        Ok(download)
    }
}
