//! The executor: a position in a schedule, and the values that are alive there.
//!
//! This file starts and ends runs, and pauses them for reads. `control` takes one step, on a `machine`
//! of `slots`: a `host` node, one to `arrange`, a `launch`, or a trip of one of the `loops`.

mod arrange;
mod bind;
mod control;
mod estimate;
mod host;
mod launch;
mod loops;
mod machine;
mod rows;
mod slots;

use std::sync::Arc;

use smallvec::SmallVec;
use unspool_ir::Result;
use unspool_oracle::Bounds;

use crate::backend::{Backend, Download, Fault, Request};

use crate::program::Program;

use crate::turns::give_way;
use crate::value::{Value, View};
use crate::watch::Watch;
use control::{Control, Outcome, Wanted};
use estimate::Estimate;
use machine::Machine;
use slots::Slots;

/// Why [`Executor::resume`] has returned.
pub(crate) enum Pause<B: Backend> {
    /// The outputs. They can be believed only after a read from the back end has shown no fault.
    Done(Vec<Value<B::Memory>>),
    /// The executor goes on once it has been [given](Executor::supply) this read.
    NeedsRead(B::Ticket),
    /// Some work has been issued. This is the moment to report progress, or to give up.
    Yield,
}

/// Runs one program, one call after another. It keeps what steps were bound to between calls.
pub struct Executor<B: Backend> {
    program: Arc<Program<B>>,
    bounds: Bounds,
    slots: Slots<B::Memory>,
    control: Control<B::Memory>,
    wanted: Option<Wanted>,
    /// Whether a run has started and not ended, so that the slots hold its values.
    is_running: bool,
    /// Whether a trip of this run was cut short, and left values in its slots.
    has_leftovers: bool,
}

impl<B: Backend> Executor<B> {
    /// An executor with no run in progress.
    pub fn new(program: Arc<Program<B>>, bounds: Bounds) -> Self {
        let schedule = &program.schedule;
        let control = Control::new(schedule);
        let slots = Slots::new(&schedule.graph);
        Self {
            program,
            bounds,
            slots,
            control,
            wanted: None,
            is_running: false,
            has_leftovers: false,
        }
    }

    /// What it runs.
    pub fn program(&self) -> &Arc<Program<B>> {
        &self.program
    }

    /// Runs to the end on inputs that fit the graph's, and waits whenever that needs a read.
    pub async fn run(
        &mut self,
        backend: &mut B,
        inputs: Vec<Value<B::Memory>>,
        watch: &Watch,
    ) -> Result<Vec<Value<B::Memory>>> {
        self.start(inputs, watch);
        self.drive(backend, watch)
            .await
            .inspect_err(|_| self.abandon())
    }

    async fn drive(&mut self, backend: &mut B, watch: &Watch) -> Result<Vec<Value<B::Memory>>> {
        loop {
            match self.resume(backend, watch)? {
                Pause::Done(outputs) => return Ok(outputs),
                Pause::NeedsRead(ticket) => self.supply(backend.wait(ticket).await?)?,
                Pause::Yield => {
                    backend.catch_up().await?;
                    give_way().await;
                    watch.poll(0.0)?;
                }
            }
        }
    }

    /// Begins a run on inputs that fit the graph's, and abandons any other.
    pub(crate) fn start(&mut self, inputs: Vec<Value<B::Memory>>, watch: &Watch) {
        self.abandon();
        let schedule = &self.program.schedule;
        for (&param, input) in schedule.graph.body.params.iter().zip(inputs) {
            self.slots[param] = input.into();
        }
        self.control.position = 0;
        self.control.estimate = watch
            .wants_estimate()
            .then(|| Estimate::new(schedule, &self.slots))
            .flatten();
        self.is_running = true;
    }

    /// Drops the values of a run that has failed, or is no longer wanted.
    fn abandon(&mut self) {
        if std::mem::take(&mut self.is_running) {
            self.slots = Slots::new(&self.program.schedule.graph);
            self.control.loops.clear();
            self.wanted = None;
            self.has_leftovers = false;
        }
    }

    /// Goes on with the run until there is a reason to pause. After an error it must be abandoned.
    pub(crate) fn resume(&mut self, backend: &mut B, watch: &Watch) -> Result<Pause<B>> {
        loop {
            let graph = &self.program.schedule.graph;
            let machine = &mut Machine {
                graph,
                bounds: self.bounds,
                slots: &mut self.slots,
                backend,
            };
            match self.control.step(&self.program, machine, watch) {
                Ok(Outcome::At(position)) => self.control.position = position,
                Ok(Outcome::PauseAt(position)) => {
                    self.control.position = position;
                    return Ok(Pause::Yield);
                }
                Ok(Outcome::Read(wanted)) => match self.request(backend, wanted)? {
                    Request::Ready(download) => self.supply(download)?,
                    Request::Pending(ticket) => return Ok(Pause::NeedsRead(ticket)),
                },
                Ok(Outcome::Done(outputs)) => {
                    // A run that ends in order has emptied its slots, which then need no rebuilding.
                    self.is_running = self.has_leftovers;
                    self.abandon();
                    return Ok(Pause::Done(outputs));
                }
                Err(fault) => self.fail(fault)?,
            }
        }
    }

    fn request(&mut self, backend: &mut B, wanted: Wanted) -> Result<Request<B::Ticket>> {
        let views: SmallVec<[View<B::Memory>; 2]> = match &wanted {
            Wanted::Values(values) => values
                .iter()
                .filter_map(|&value| self.slots[value].device.clone())
                .collect(),
            Wanted::Conditions => self
                .control
                .innermost()
                .unread_conditions()
                .cloned()
                .collect(),
        };
        self.wanted = Some(wanted);
        backend.request(&views)
    }

    /// Takes the read that [`Pause::NeedsRead`] asked for.
    pub(crate) fn supply(&mut self, download: Download) -> Result<()> {
        match self
            .wanted
            .take()
            .expect("the executor has asked for a read")
        {
            Wanted::Conditions => self.control.innermost().supply_conditions(download),
            Wanted::Values(values) => {
                if let Some(fault) = download.fault {
                    return self.fail(fault);
                }
                for (value, tensor) in values.into_iter().zip(download.tensors) {
                    self.slots[value].host = Some(tensor.into());
                }
            }
        }
        Ok(())
    }

    /// Ends the run, unless a loop takes the failure over.
    fn fail(&mut self, fault: Fault) -> Result<()> {
        self.control.defer(&self.program.schedule, fault)?;
        self.has_leftovers = true;
        Ok(())
    }
}
