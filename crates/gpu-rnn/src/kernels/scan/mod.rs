//! Compiled recurrences. Their kernels are written from the step, in the first form that fits it.
//!
//! | Form | The step | A dispatch takes |
//! |---|---|---|
//! | `cell` | a state times weights, then work on each unit's gates | a step, or many, as a built-in layer's does |
//! | `channels` | has channels that never read each other's state | many steps |
//! | `team` | anything else | many steps; with large weights, a step's product or all the rest |
//!
//! `lowering` turns the graph into a `step`. `owners` and `phases` share its work among threads, and
//! `writer` prints it, with the help of `position`. `parts` cuts a batch that exceeds a binding, and
//! `batch` lays out one that does not.

mod batch;
mod cell;
mod channels;
mod lowering;
mod owners;
mod parts;
mod phases;
mod position;
mod step;
mod team;
mod writer;

use unspool_ir::{Result, Stored};
use unspool_runtime::Launch;
use unspool_shaders::Kernel;

use self::batch::{Batch, Operands, RECORDS, SEQUENCE_WORDS};
use self::cell::Cell;
use self::channels::Channels;
use self::step::Step;
use self::team::Team;
use super::operands::{MAX_GROUPS, MAX_THREADS};
use super::tiled::ROW_WORDS;
use super::weights::UploadedWeights;
use crate::device::encoder::Encoder;
use crate::device::gpu::Gpu;
use crate::device::pool::{Allocation, View};
use crate::tuning::Tuning;

/// The sequences and collected values that a kernel's parameters can describe.
const MAX_OPERANDS: usize = 120;
/// Writing a step recurses through its nodes.
const MAX_NODES: usize = 400;
/// What one step of one sequence may take of any buffer: a quarter of the smallest binding.
const MAX_FLOATS: usize = 1 << 23;

enum Form {
    Cell(Box<Cell>),
    Channels(Box<Channels>),
    Team {
        /// With the tiled kernel for its products, if it has any.
        team: Box<Team>,
        /// The same without, if it has some and they are small.
        alone: Option<Box<Team>>,
    },
}

pub struct Scan {
    step: Step,
    form: Form,
    joined: bool,
}

/// Says why the GPU would not run a scan well, as the end of a sentence about its loop.
pub fn check_scan(scan: &unspool_ir::Scan) -> Result<(), String> {
    Scan::plan(scan, false).map(drop)
}

impl Scan {
    /// For a scan that has passed [`check_scan`].
    pub fn new(scan: &unspool_ir::Scan, half_weights: bool) -> Self {
        Self::plan(scan, half_weights).expect("a loop is compiled only if its step was accepted")
    }

    fn plan(scan: &unspool_ir::Scan, half_weights: bool) -> Result<Self, String> {
        if scan.step.body.nodes.len() > MAX_NODES {
            return Err(format!("its step has more than {MAX_NODES} operators"));
        }
        let step = lowering::lower(scan)?;
        if step.rows.len() + step.collected.len() > MAX_OPERANDS {
            return Err(format!(
                "it reads and collects more than {MAX_OPERANDS} sequences"
            ));
        }
        let team = |is_tiled| Team::new(&step, is_tiled, half_weights).map(Box::new);
        let form = if let Some(cell) = Cell::new(scan, &step, half_weights) {
            Form::Cell(Box::new(cell))
        } else if let Some(channels) = Channels::new(scan, &step) {
            Form::Channels(Box::new(channels))
        } else {
            let tiled = team(true).ok_or("its step is too much work for one workgroup")?;
            Form::Team {
                alone: tiled.has_tiled_products().then(|| team(false)).flatten(),
                team: tiled,
            }
        };
        let planned = Self {
            step,
            form,
            joined: scan.joined,
        };
        if planned.most_floats() > MAX_FLOATS {
            return Err(format!("one step holds more than {MAX_FLOATS} numbers"));
        }
        Ok(planned)
    }

    /// The most that one step of one sequence takes of any buffer.
    fn most_floats(&self) -> usize {
        let step = &self.step;
        let (operands, own): (&Operands, _) = match &self.form {
            Form::Cell(cell) => (cell.operands(), self.floats(None)),
            Form::Channels(channels) => (channels.operands(), self.floats(None)),
            Form::Team { team, .. } => (team.operands(), self.floats(Some(team))),
        };
        let rows = step.rows.iter().chain(&step.collected);
        let rows: usize = rows.map(|&row| step.count(row)).sum();
        own.max(rows).max(operands.constant_floats)
    }

    /// The most that a sequence takes of the state, the sums or the tables.
    fn floats(&self, team: Option<&Team>) -> usize {
        let state = RECORDS * self.step.record + team.map_or(0, Team::scratch_floats);
        let sums = team.map_or(0, Team::sum_floats);
        // A cell has one row for each sequence, and channels have fewer.
        let rows = team.map_or(1, |team| team.left_rows(&self.step));
        state.max(sums).max(SEQUENCE_WORDS + ROW_WORDS * rows)
    }

    pub fn variants(&self, gpu: &Gpu, tuning: &Tuning) -> Vec<Kernel> {
        match &self.form {
            Form::Cell(cell) => cell.variants(gpu, tuning),
            Form::Channels(channels) => channels.variants(),
            Form::Team { team, alone } => {
                let both = [team].into_iter().chain(alone);
                both.flat_map(|it| it.variants(gpu, tuning)).collect()
            }
        }
    }

    /// Whether a team should make its products itself, at a batch's mean number of live sequences.
    fn is_better_alone(
        &self,
        encoder: &Encoder,
        tiled: &Team,
        alone: &Team,
        batch: &Batch,
    ) -> bool {
        let longest = batch.lengths.iter().copied().fold(1, i64::max);
        let live = (batch.lengths.iter().sum::<i64>() / longest).max(1) as usize;
        let floats = alone
            .operands()
            .constant_floats
            .max(self.floats(Some(alone)));
        let tuning = &encoder.tuning;
        let products = tiled.product_sizes(&self.step, live);
        floats <= encoder.gpu.floats_in_binding()
            && tuning.multiplies_in_team(live, alone.threads(tuning), &products)
    }

    /// Gives the last states, and then what is collected.
    pub fn run(
        &self,
        encoder: &mut Encoder,
        uploaded: &UploadedWeights,
        launch: &Launch<Allocation>,
    ) -> Result<Vec<View>> {
        let step = &self.step;
        let first_row = 1 + step.states.len();
        let views = |operands: std::ops::Range<usize>| operands.map(|it| launch.view(it).clone());
        let lengths = launch.operands[0].as_host();
        let batch = Batch {
            states: views(1..first_row).collect(),
            rows: views(first_row..launch.operands.len()).collect(),
            lengths: i64::view(lengths.expect("the host keeps lengths")).to_vec(),
            joined: self.joined,
            collected: &launch.shapes[step.states.len()..],
        };
        // This checks the lengths, which cutting the batch into parts would clamp.
        batch.packing()?;

        let budget = encoder.gpu.budget();
        let in_binding = encoder.gpu.floats_in_binding();
        let fitting = |team| (in_binding / self.floats(team)).min(MAX_GROUPS);
        match &self.form {
            Form::Cell(cell) => {
                parts::run(encoder, step, &batch, fitting(None), |encoder, part| {
                    cell.run(encoder, uploaded, step, part)
                })
            }
            Form::Channels(channels) => {
                let most = fitting(None)
                    .min(MAX_THREADS / channels.channels())
                    .min(budget.most_side_by_side(channels.cost()));
                parts::run(encoder, step, &batch, most, |encoder, part| {
                    channels.run(encoder, uploaded, step, part)
                })
            }
            Form::Team { team, alone } => {
                let alone = alone.as_ref();
                let alone = alone.filter(|it| self.is_better_alone(encoder, team, it, &batch));
                let team = alone.unwrap_or(team);
                let most =
                    fitting(Some(team)).min(budget.most_side_by_side(team.cost(&encoder.tuning)));
                parts::run(encoder, step, &batch, most, |encoder, part| {
                    team.run(encoder, uploaded, step, part)
                })
            }
        }
    }
}
