//! Takes the step at a run's position, and says where the run goes on.

use std::ops::Range;

use smallvec::SmallVec;
use unspool_ir::{Error, ErrorKind, Result, ValueId};

use super::bind::Binding;
use super::estimate::Estimate;
use super::launch::Launcher;
use super::loops::{Next, Running};
use super::machine::Machine;
use super::slots::Slot;
use super::{arrange, host};
use crate::backend::{Backend, Fault};
use crate::kernel::Launch;
use crate::program::Program;
use crate::schedule::{Instruction, Schedule, Step};
use crate::value::Value;
use crate::watch::{Watch, within};

/// What a read is for.
pub(super) enum Wanted {
    Values(SmallVec<[ValueId; 4]>),
    /// Those of the innermost loop's issued trips.
    Conditions,
}

/// What comes of one step.
pub(super) enum Outcome<M> {
    /// Go on at this position.
    At(usize),
    /// The same, after a pause.
    PauseAt(usize),
    /// Take this step again after a read.
    Read(Wanted),
    Done(Vec<Value<M>>),
}

/// All of a run but its slots, which steps reach through a [`Machine`].
pub(super) struct Control<M> {
    pub position: usize,
    /// The loops that the position is in, outermost first.
    pub loops: Vec<Running<M>>,
    /// One for each step.
    bindings: Vec<Binding>,
    launch: Launch<M>,
    pub estimate: Option<Estimate>,
}

impl<M> Control<M> {
    pub fn new(schedule: &Schedule) -> Self {
        Self {
            position: 0,
            loops: Vec::new(),
            bindings: schedule.steps.iter().map(|_| Binding::default()).collect(),
            launch: Launch::default(),
            estimate: None,
        }
    }

    /// Gives the error back, unless it is in a trip that may lie past the end of its loop. That loop
    /// then reads its conditions, and judges.
    pub fn defer(&mut self, schedule: &Schedule, fault: Fault) -> Result<()> {
        match self.loops.iter().rposition(Running::is_ahead) {
            Some(depth) if fault.error.kind() != ErrorKind::Cancelled => {
                self.loops.truncate(depth + 1);
                self.position = schedule.loops[self.loops[depth].number].head;
                self.loops[depth].defer(fault);
                Ok(())
            }
            _ => Err(fault.error),
        }
    }

    pub fn innermost(&mut self) -> &mut Running<M> {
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

    pub fn step<B: Backend<Memory = M>>(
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
