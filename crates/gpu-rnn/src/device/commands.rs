//! The commands that have been recorded for the next submit.

use std::sync::Arc;

use super::pipeline::Pipeline;
use super::profile::Profile;
use super::submission::{MAX_PASSES, Submission};

/// Commands in one submit. It bounds the memory of a long loop, and the time of tiny dispatches.
const MAX_COMMANDS: usize = 2048;

/// A byte of a buffer.
pub struct Place {
    buffer: wgpu::Buffer,
    offset: u64,
}

impl Place {
    pub fn new(buffer: &wgpu::Buffer, offset: u64) -> Self {
        Self {
            buffer: buffer.clone(),
            offset,
        }
    }

    pub fn after(&self, bytes: u64) -> Self {
        Self::new(&self.buffer, self.offset + bytes)
    }
}

pub enum Command {
    Dispatch {
        pipeline: Arc<Pipeline>,
        bind_group: wgpu::BindGroup,
        params_offset: u32,
        workgroups: [u32; 3],
    },
    Clear {
        from: Place,
        bytes: u64,
    },
    Copy {
        from: Place,
        to: Place,
        bytes: u64,
    },
}

#[derive(Default)]
pub struct Pending {
    commands: Vec<Command>,
    /// Their estimated nanoseconds on the device.
    pub time: f64,
    passes: usize,
}

impl Pending {
    pub fn len(&self) -> usize {
        self.commands.len()
    }

    pub fn is_empty(&self) -> bool {
        self.commands.is_empty()
    }

    /// Whether a command that takes `time` may join them in a submit of at most `slice`. The first always may.
    pub fn has_room(&self, time: f64, slice: f64) -> bool {
        let is_full =
            self.len() >= MAX_COMMANDS || self.passes >= MAX_PASSES || self.time + time > slice;
        !is_full || self.is_empty()
    }

    /// Neighbouring dispatches share a compute pass, unless each `is_timed`.
    pub fn push(&mut self, command: Command, is_timed: bool) {
        let is_dispatch = |it: &Command| matches!(it, Command::Dispatch { .. });
        let joins_pass = !is_timed && self.commands.last().is_some_and(is_dispatch);
        self.passes += usize::from(is_dispatch(&command) && !joins_pass);
        self.commands.push(command);
    }

    pub fn clear(&mut self) {
        self.commands.clear();
        self.time = 0.0;
        self.passes = 0;
    }

    /// Moves them all into a submit. Gives the pipelines of the dispatches that `profile` times.
    pub(super) fn encode(
        &mut self,
        submission: &mut Submission,
        profile: Option<&Profile>,
    ) -> Vec<Arc<Pipeline>> {
        let mut timed = Vec::new();
        for command in self.commands.drain(..) {
            match command {
                Command::Clear { from, bytes } => {
                    let encoder = submission.encoder();
                    encoder.clear_buffer(&from.buffer, from.offset, Some(bytes));
                }
                Command::Copy { from, to, bytes } => {
                    let encoder = submission.encoder();
                    encoder.copy_buffer_to_buffer(
                        &from.buffer,
                        from.offset,
                        &to.buffer,
                        to.offset,
                        bytes,
                    );
                }
                Command::Dispatch {
                    pipeline,
                    bind_group,
                    params_offset,
                    workgroups: [x, y, z],
                } => {
                    let encode = |pass: &mut wgpu::ComputePass| {
                        pass.set_pipeline(&pipeline.raw);
                        pass.set_bind_group(0, &bind_group, &[params_offset]);
                        pass.dispatch_workgroups(x, y, z);
                    };
                    if let Some(profile) = profile {
                        // A timed pass holds nothing else, so only its submit is tallied.
                        let descriptor = profile.pass(timed.len());
                        encode(&mut submission.encoder().begin_compute_pass(&descriptor));
                        timed.push(pipeline);
                    } else {
                        encode(submission.pass());
                    }
                }
            }
        }
        self.clear();
        timed
    }
}
