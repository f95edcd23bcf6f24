//! The executor: a position in a schedule, and the values that are alive there.

mod arrange;
mod bind;
mod estimate;
mod host;
mod launch;
mod loops;
mod machine;
mod rows;
mod slots;

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;
use unspool_ir::{Error, ErrorKind, Result, ValueId};
use unspool_oracle::Bounds;

use crate::backend::{Backend, Download, Fault, Request};
use crate::kernel::Launch;
use crate::program::Program;
use crate::schedule::{Instruction, Step};
use crate::turns::give_way;
use crate::value::{Value, View};
use crate::watch::{Watch, within};
use bind::Binding;
use estimate::Estimate;
use launch::Launcher;
use loops::{Next, Running};
use machine::Machine;
use slots::{Slot, Slots};

/// Why [`Executor::resume`] has returned.
pub enum Pause<B: Backend> {
    /// The outputs. They can be believed only after a read from the back end has shown no fault.
    Done(Vec<Value<B::Memory>>),
    /// The executor goes on once it has been [given](Executor::supply) this read.
    NeedsRead(B::Ticket),
    /// Some work has been issued. This is the moment to report progress, or to give up.
    Yield,
}

/// What a read is for.
enum Wanted {
    Values(SmallVec<[ValueId; 4]>),
    /// Those of the innermost loop's issued trips.
    Conditions,
}

/// What comes of one step.
enum Outcome<M> {
    /// Go on at this position.
    At(usize),
    /// The same, after a pause.
    PauseAt(usize),
    /// Take this step again after a read.
    Read(Wanted),
    Done(Vec<Value<M>>),
}

/// All of a run but its slots, which steps reach through a [`Machine`].
struct Control<M> {
    position: usize,
    /// The loops that the position is in, outermost first.
    loops: Vec<Running<M>>,
    /// One for each step.
    bindings: Vec<Binding>,
    launch: Launch<M>,
    estimate: Option<Estimate>,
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
        let control = Control {
            position: 0,
            loops: Vec::new(),
            bindings: schedule.steps.iter().map(|_| Binding::default()).collect(),
            launch: Launch::default(),
            estimate: None,
        };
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
    pub fn start(&mut self, inputs: Vec<Value<B::Memory>>, watch: &Watch) {
        self.abandon();
        let schedule = &self.program.schedule;
        for (&param, input) in schedule.graph.body.params.iter().zip(inputs) {
            self.slots[param] = input.into();
        }
        self.control.position = 0;
        self.control.estimate = watch
            .reports()
            .then(|| Estimate::new(schedule, &self.slots))
            .flatten();
        self.is_running = true;
    }

    /// Drops the values of a run that has failed, or is no longer wanted.
    pub fn abandon(&mut self) {
        if std::mem::take(&mut self.is_running) {
            self.slots = Slots::new(&self.program.schedule.graph);
            self.control.loops.clear();
            self.wanted = None;
            self.has_leftovers = false;
        }
    }

    /// Goes on with the run until there is a reason to pause. After an error it must be abandoned.
    pub fn resume(&mut self, backend: &mut B, watch: &Watch) -> Result<Pause<B>> {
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
    pub fn supply(&mut self, download: Download) -> Result<()> {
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

    /// Ends the run, unless the failure is in a trip that may lie past the end of its loop. That loop
    /// then reads its conditions, and judges.
    fn fail(&mut self, fault: Fault) -> Result<()> {
        let Control {
            loops, position, ..
        } = &mut self.control;
        match loops.iter().rposition(Running::is_ahead) {
            Some(depth) if fault.error.kind() != ErrorKind::Cancelled => {
                loops.truncate(depth + 1);
                *position = self.program.schedule.loops[loops[depth].number].head;
                loops[depth].defer(fault);
                self.has_leftovers = true;
                Ok(())
            }
            _ => Err(fault.error),
        }
    }
}

impl<M> Control<M> {
    fn innermost(&mut self) -> &mut Running<M> {
        self.loops.last_mut().expect("the position is in a loop")
    }

    /// The part of the run that the present step is.
    fn part<B: Backend>(&self, program: &Program<B>) -> Option<Range<f64>> {
        let parts = &self.estimate.as_ref()?.0;
        let narrow = |outer: Range<f64>, inner: &Range<f64>| {
            within(&outer, inner.start)..within(&outer, inner.end)
        };
        let present_trip = self.loops.iter().fold(0.0..1.0, |outer, running| {
            let whole = narrow(outer, &parts[program.schedule.loops[running.number].head]);
            let (trip, trips) = (running.trip() as f64, running.max_trips as f64);
            narrow(whole, &(trip / trips..(trip + 1.0) / trips))
        });
        Some(narrow(present_trip, &parts[self.position]))
    }

    fn step<B: Backend<Memory = M>>(
        &mut self,
        program: &Program<B>,
        machine: &mut Machine<B>,
        watch: &Watch,
    ) -> Result<Outcome<M>, Fault> {
        let step = &program.schedule.steps[self.position];
        let operands = step.host_operands.iter().copied();
        let unread: SmallVec<_> = operands
            .filter(|&value| machine.slots[value].host.is_none())
            .collect();
        if !unread.is_empty() {
            return Ok(Outcome::Read(Wanted::Values(unread)));
        }
        let outcome = match step.instruction {
            Instruction::NextTrip(number) => self.next_trip(program, number, machine)?,
            _ => self
                .perform(program, step, machine, watch)
                .map_err(|error| Fault {
                    number: machine.backend.next_fault(),
                    error,
                })?,
        };
        for &value in &step.releases {
            machine.release(value);
        }
        Ok(outcome)
    }

    fn next_trip<B: Backend<Memory = M>>(
        &mut self,
        program: &Program<B>,
        number: usize,
        machine: &mut Machine<B>,
    ) -> Result<Outcome<M>, Fault> {
        let plan = &program.schedule.loops[number];
        Ok(match self.innermost().next(machine, plan)? {
            Next::Trip => Outcome::At(plan.head + 1),
            Next::Read => Outcome::Read(Wanted::Conditions),
            Next::End => {
                self.loops
                    .pop()
                    .expect("the position is in a loop")
                    .finish(machine, plan);
                Outcome::At(plan.exit)
            }
        })
    }

    /// Any step but `NextTrip`, which alone can fail for an earlier step.
    fn perform<B: Backend<Memory = M>>(
        &mut self,
        program: &Program<B>,
        step: &Step,
        machine: &mut Machine<B>,
        watch: &Watch,
    ) -> Result<Outcome<M>> {
        let schedule = &program.schedule;
        let following = self.position + 1;
        let blaming = |node| move |error: Error| error.within(node);
        Ok(match &step.instruction {
            Instruction::Host(node) => {
                host::compute(machine, node, watch).map_err(blaming(node))?;
                Outcome::At(following)
            }
            Instruction::Arrange(node) => {
                let binding = &mut self.bindings[self.position];
                arrange::arrange(machine, node, binding).map_err(blaming(node))?;
                Outcome::At(following)
            }
            Instruction::Launch(call) => {
                if self.estimate.is_some() {
                    watch.enter_step(self.part(program));
                }
                let launcher = Launcher {
                    machine,
                    call,
                    spec: &schedule.kernels[call.kernel],
                    kernel: &program.kernels[call.kernel],
                    dying: &step.releases,
                    enclosing: self.loops.last_mut(),
                    launch: &mut self.launch,
                };
                launcher.run(&mut self.bindings[self.position])?;
                Outcome::PauseAt(following)
            }
            Instruction::Branch {
                condition,
                otherwise,
            } => Outcome::At(if machine.integer(*condition) != 0 {
                following
            } else {
                *otherwise
            }),
            Instruction::Join {
                results,
                outputs,
                end,
            } => {
                for (&output, &result) in outputs.iter().zip(results) {
                    machine.set(output, Slot::clone(&machine.slots[result]));
                }
                Outcome::At(*end)
            }
            Instruction::EnterLoop(number) => {
                let plan = &schedule.loops[*number];
                let running =
                    Running::enter(machine, plan, *number).map_err(blaming(&plan.node))?;
                let position = if running.is_some() {
                    plan.head
                } else {
                    plan.exit
                };
                self.loops.extend(running);
                Outcome::At(position)
            }
            Instruction::EndTrip(number) => {
                let plan = &schedule.loops[*number];
                self.innermost()
                    .end_trip(machine, plan)
                    .map_err(blaming(&plan.node))?;
                Outcome::PauseAt(plan.head)
            }
            Instruction::Release => Outcome::At(following),
            Instruction::Return => {
                let results = schedule.graph.body.results.iter();
                Outcome::Done(results.map(|&value| machine.slots[value].value()).collect())
            }
            Instruction::NextTrip(_) => unreachable!("`step` takes these itself"),
        })
    }
}
