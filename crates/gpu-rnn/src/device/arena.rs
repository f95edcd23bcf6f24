//! Packs parameters, tables and small tensors into shared buffers, so that few writes send them.

use std::sync::Arc;

use unspool_ir::Result;
use unspool_shaders::PARAMS_BYTES;

use super::copying;
use super::gpu::Gpu;
use super::pool::{Allocation, Pool, Writer};

const BUFFER_WORDS: usize = 1 << 16;

#[derive(Default)]
pub struct Arena {
    memory: Option<Arc<Allocation>>,
    /// How many of its words have been sent.
    sent: usize,
    /// Those that follow.
    unsent: Vec<u32>,
}

impl Arena {
    /// Gives words a buffer, and a position in it that is a multiple of `alignment`.
    pub fn place(
        &mut self,
        gpu: &Gpu,
        pool: &Pool,
        words: &[u32],
        alignment: usize,
    ) -> Result<(Arc<Allocation>, usize)> {
        if words.len() > BUFFER_WORDS / 4 {
            let memory = pool.take(gpu, 4 * words.len() as u64, Writer::Host)?;
            copying::write(&gpu.queue, &memory.buffer, words);
            return Ok((memory, 0));
        }
        let mut start = (self.sent + self.unsent.len()).next_multiple_of(alignment);
        // A kernel's binding covers a whole block of parameters, however few it has.
        let room = words.len().max(PARAMS_BYTES as usize / 4);
        let memory = match &self.memory {
            Some(memory) if start + room <= BUFFER_WORDS => memory.clone(),
            _ => {
                self.send(gpu);
                let memory = pool.take(gpu, 4 * BUFFER_WORDS as u64, Writer::Host)?;
                self.sent = 0;
                start = 0;
                self.memory.insert(memory).clone()
            }
        };
        self.unsent.resize(start - self.sent, 0);
        self.unsent.extend_from_slice(words);
        Ok((memory, start))
    }

    pub fn has_unsent_words(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Hands the words to the queue, which writes them before its next submit.
    pub fn send(&mut self, gpu: &Gpu) {
        if let Some(memory) = self.memory.as_ref().filter(|_| self.has_unsent_words()) {
            let bytes = bytemuck::cast_slice(&self.unsent);
            gpu.queue
                .write_buffer(&memory.buffer, 4 * self.sent as u64, bytes);
            self.sent += self.unsent.len();
            self.unsent.clear();
        }
    }

    /// Lets go of the buffer, and of what has not been sent.
    pub fn reset(&mut self) {
        self.memory = None;
        self.unsent.clear();
    }
}
