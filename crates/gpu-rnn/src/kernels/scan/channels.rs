//! A recurrence whose channels are independent: a thread takes many steps of one, in registers. If
//! that leaves the GPU idle and the step is affine, the steps are cut into chunks that run at once.

use unspool_ir::{Result, Scan};
use unspool_shaders::{ChannelStep, ChannelsParams, Kernel, MAP_THREADS, Params, Sweep};

use super::batch::{Batch, Needs, Operands, RECORDS, Run};
use super::owners::Owners;
use super::step::Step;
use super::writer::{Work, Writer};
use crate::device::cost::Cost;
use crate::device::encoder::{Dispatch, Encoder};
use crate::device::pool::View;
use crate::kernels::operands::{MAX_TRIPS, grid};
use crate::kernels::pipelines::LazyPipelines;
use crate::kernels::weights::UploadedWeights;

/// The elements of the states that one thread keeps: a column of a head of 128, and a few more.
const MAX_REGISTERS: usize = 160;
const MAX_STATEMENTS: usize = 2048;
/// With fewer channels than this, all but a short step is better shared by a team.
const FEW_CHANNELS: usize = 8;
const SHORT_STEP: usize = 256;

pub(super) struct Channels {
    code: ChannelStep,
    operands: Operands,
    work: Work,
    pipelines: LazyPipelines<Sweep>,
}

impl Channels {
    /// `None` if the step has no such form.
    pub fn new(scan: &Scan, step: &Step) -> Option<Self> {
        let owners = Owners::new(scan, step, None);
        let is_few = owners.channels() < FEW_CHANNELS;
        let most = if is_few { SHORT_STEP } else { MAX_STATEMENTS };
        let mut writer = Writer::new(step, Operands::new(step, 0), most);
        let code = owners.write(step, &mut writer, None, MAX_REGISTERS)?;
        (writer.work.trips < MAX_TRIPS).then(|| Self {
            code,
            operands: writer.operands,
            work: writer.work,
            pipelines: LazyPipelines::new(),
        })
    }

    pub fn operands(&self) -> &Operands {
        &self.operands
    }

    fn is_affine(&self) -> bool {
        self.code.registers.iter().all(|it| it.slope.is_some())
    }

    fn variant(&self, sweep: Sweep) -> Kernel {
        Kernel::Channels {
            scan: self.code.clone(),
            sweep,
        }
    }

    fn sweeps(chunks: usize) -> &'static [Sweep] {
        match chunks {
            1 => &[Sweep::Whole],
            _ => &[Sweep::Summaries, Sweep::Chunks],
        }
    }

    pub fn variants(&self) -> Vec<Kernel> {
        let sweeps = (1..=1 + usize::from(self.is_affine())).flat_map(Self::sweeps);
        sweeps.map(|&sweep| self.variant(sweep)).collect()
    }

    /// Of one step of one sequence.
    pub fn cost(&self) -> Cost {
        Cost::scan_step(self.code.channels, self.work.statements, 1)
    }

    pub fn channels(&self) -> usize {
        self.code.channels
    }

    fn chunks(&self, encoder: &Encoder, live: usize, steps: usize) -> usize {
        if !self.is_affine() || live == 0 {
            return 1;
        }
        let threads = live * self.code.channels;
        let registers = self.code.registers.len();
        let tuning = &encoder.tuning;
        tuning.chunks(threads, steps, self.work.statements, registers)
    }

    pub fn run(
        &self,
        encoder: &mut Encoder,
        uploaded: &UploadedWeights,
        step: &Step,
        batch: &Batch,
    ) -> Result<Vec<View>> {
        let packing = batch.packing()?;
        // Room for the summaries of as many chunks as can be of use at once.
        let summary = 2 * self.code.registers.len() * self.code.channels;
        let room = encoder.gpu.floats_in_binding() - RECORDS * batch.lengths.len() * step.record;
        let slots_from = |(rank, &length): (usize, &usize)| {
            let chunks = self.chunks(encoder, rank + 1, length);
            if chunks > 1 { (rank + 1) * chunks } else { 0 }
        };
        let wanted = packing.lengths.iter().enumerate().map(slots_from).max();
        let slots = wanted.unwrap_or(0).min(room / summary.max(1));
        let needs = Needs {
            operands: &self.operands,
            scratch: slots * summary,
            lefts: &[],
            sums: None,
        };
        let mut run = Run::new(encoder, uploaded, step, batch, packing, needs)?;

        // A chunk may have to take all the steps before it, so chunks allow a dispatch no more.
        while let Some(steps) = run.advance(
            encoder,
            run.most_steps(encoder, self.cost(), self.work.trips),
        ) {
            let live = run.packing.live(steps.start);
            let chunks = self
                .chunks(encoder, live, steps.len())
                .min(slots / live)
                .max(1);
            let params = ChannelsParams {
                scan: run.params,
                live,
                chunks,
                chunk_steps: steps.len().div_ceil(chunks),
            };
            for &sweep in Self::sweeps(chunks) {
                let pipeline = self
                    .pipelines
                    .get(&encoder.gpu, sweep, || self.variant(sweep))?;
                let dispatch = Dispatch {
                    pipeline: &pipeline,
                    bindings: &run.bindings,
                    workgroups: grid(live * chunks * self.code.channels, MAP_THREADS),
                    cost: self.cost().side_by_side(live).repeated(steps.len()),
                };
                encoder.dispatch(dispatch, |words| {
                    params.write(words);
                    run.write_views(words);
                })?;
            }
            run.turn();
        }
        Ok(run.results)
    }
}
