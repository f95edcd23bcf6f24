//! The host's copies to and from the device's staging buffers. The device waits for both, and one
//! core cannot use the memory's bandwidth, so large ones are shared among rayon's threads.

use bytemuck::Pod;
use rayon::prelude::*;

/// Less is copied before other threads would wake.
const MIN_SHARED_BYTES: usize = 1 << 20;
/// The elements that are moved as one.
const BLOCK: usize = 1024;

fn is_shared(bytes: &[u8]) -> bool {
    let has_threads = !cfg!(target_family = "wasm");
    has_threads && bytes.len() >= MIN_SHARED_BYTES && rayon::current_num_threads() > 1
}

/// Writes the start of a buffer, before the next submit.
pub fn write(queue: &wgpu::Queue, buffer: &wgpu::Buffer, words: &[u32]) {
    let bytes: &[u8] = bytemuck::cast_slice(words);
    let size = wgpu::BufferSize::new(bytes.len() as u64).filter(|_| is_shared(bytes));
    let Some(size) = size else {
        return queue.write_buffer(buffer, 0, bytes);
    };
    // wgpu has reported why, if it gives no view.
    if let Some(mut staging) = queue.write_buffer_with(buffer, 0, size) {
        write_halves(staging.slice(..), bytes);
    }
}

fn write_halves(mut target: wgpu::WriteOnly<[u8]>, source: &[u8]) {
    if source.len() < MIN_SHARED_BYTES {
        return target.copy_from_slice(source);
    }
    let (first, second) = source.split_at(source.len() / 2);
    let (for_first, for_second) = target.split_at(first.len());
    rayon::join(
        || write_halves(for_first, first),
        || write_halves(for_second, second),
    );
}

/// The elements that some mapped bytes hold.
pub fn read<T: Pod + Send + Sync>(bytes: &[u8]) -> Vec<T> {
    let Ok(elements) = bytemuck::try_cast_slice::<u8, T>(bytes) else {
        return bytemuck::pod_collect_to_vec(bytes);
    };
    if !is_shared(bytes) {
        return elements.to_vec();
    }
    let (blocks, rest) = elements.as_chunks::<BLOCK>();
    let mut copies: Vec<[T; BLOCK]> = Vec::with_capacity(blocks.len() + 1);
    copies.par_extend(blocks);
    let mut all = copies.into_flattened();
    all.extend_from_slice(rest);
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_gives_every_element_at_any_size_and_alignment() {
        let words = Vec::from_iter(0..MIN_SHARED_BYTES as u32 / 2 + 7);
        let bytes: &[u8] = bytemuck::cast_slice(&words);
        assert_eq!(read::<u32>(bytes), words);
        assert_eq!(read::<u32>(&bytes[..12]), [0, 1, 2]);
        for first in [0, 1] {
            assert_eq!(
                read::<u64>(&bytes[4 * first..][..8]),
                [(first as u64 + 1) << 32 | first as u64]
            );
        }
    }
}
