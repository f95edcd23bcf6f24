//! A loop in progress.
//!
//! When the device decides the condition, several trips are issued before it is read. The state after
//! each is kept, so a trip past the end is undone by forgetting it: its values, its rows and its
//! errors.

use unspool_ir::{DType, Result, Tensor, shapes_without_trips};
use unspool_oracle::trips_exceeded;

use super::machine::Machine;
use super::rows::{Rows, Stack};
use super::slots::{Host, Slot};
use crate::backend::{Backend, Download, Fault};
use crate::schedule::Loop;
use crate::value::View;

/// Trips between reads: half as many as have run, within these bounds.
const MIN_TRIPS_AHEAD: usize = 6;
const MAX_TRIPS_AHEAD: usize = 32;
/// Running ahead stops early when it holds this much more memory.
const MAX_BYTES_AHEAD: u64 = 64 << 20;
/// A state of more elements is better updated in place, with a read on every trip, than copied.
const MAX_COPIED_STATE: usize = 1 << 16;
/// The rows that a loop of unknown length first has room for.
const FIRST_CAPACITY: u64 = 32;

/// A trip that has been issued, and may yet turn out to lie past the end.
struct Issued<M> {
    condition: Slot<M>,
    /// The number of the first fault that belongs to a later trip.
    faults_end: usize,
}

/// What a loop does next.
pub(super) enum Next {
    /// Its parameters are set.
    Trip,
    /// It needs its [`conditions`](Running::unread_conditions).
    Read,
    End,
}

pub(super) struct Running<M> {
    /// Its position among the schedule's loops.
    pub number: usize,
    pub max_trips: usize,
    /// The trips that are known to count.
    settled: usize,
    has_ended: bool,
    issued: Vec<Issued<M>>,
    /// The state after each issued trip in turn, or with none issued the present one.
    states: Vec<Slot<M>>,
    rows: Vec<Rows<M>>,
    /// The first failure in or after the issued trips.
    failure: Option<Fault>,
    max_live_bytes: u64,
}

impl<M> Running<M> {
    /// Starts a loop, or sets the outputs of one that makes no trip.
    pub fn enter<B>(machine: &mut Machine<B>, plan: &Loop, number: usize) -> Result<Option<Self>>
    where
        B: Backend<Memory = M>,
    {
        let parts = plan.node.loop_parts();
        let max_trips = machine.integer(parts.max_trips);
        let states: Vec<_> = parts
            .initial
            .iter()
            .map(|&value| machine.slots[value].clone())
            .collect();
        if max_trips <= 0 || machine.integer(parts.condition) == 0 {
            let actual = |value| Some(machine.slots[value].ty());
            let shapes = shapes_without_trips(machine.graph, &plan.node, actual);
            for (&output, (dtype, shape)) in parts.stacks.iter().zip(shapes) {
                machine.set(output, Host::from(Tensor::zeros(dtype, shape)?));
            }
            parts
                .finals
                .iter()
                .zip(states)
                .for_each(|(&output, state)| machine.set(output, state));
            return Ok(None);
        }
        let expected = if plan.is_counted {
            machine.bounds.max_trips
        } else {
            FIRST_CAPACITY
        };
        let capacity = expected.min(max_trips as u64) as usize;
        Ok(Some(Self {
            number,
            max_trips: usize::try_from(max_trips).unwrap_or(usize::MAX),
            settled: 0,
            has_ended: false,
            issued: Vec::new(),
            states,
            rows: plan
                .collects_on_host
                .iter()
                .map(|&on_host| Rows::new(on_host, capacity))
                .collect(),
            failure: None,
            max_live_bytes: 0,
        }))
    }

    /// The number of the trip that is being issued, or is next.
    pub fn trip(&self) -> usize {
        self.settled + self.issued.len()
    }

    /// The rows of a collected value, if they are on the device.
    pub fn stack(&mut self, collected: usize) -> Option<&mut Stack<M>> {
        match &mut self.rows[collected] {
            Rows::Device(stack) => Some(stack),
            Rows::Host(_) => None,
        }
    }

    /// Whether the present trip may lie past the end, so that its failure may mean nothing.
    pub fn is_ahead(&self) -> bool {
        !self.issued.is_empty()
    }

    /// Notes a failure, to be judged when the conditions before it are known.
    pub fn defer(&mut self, fault: Fault) {
        if self
            .failure
            .as_ref()
            .is_none_or(|earlier| fault.number <= earlier.number)
        {
            self.failure = Some(fault);
        }
    }

    pub fn unread_conditions(&self) -> impl Iterator<Item = &View<M>> {
        let unread = self
            .issued
            .iter()
            .filter(|trip| trip.condition.host.is_none());
        unread.filter_map(|trip| trip.condition.device.as_ref())
    }

    pub fn supply_conditions(&mut self, download: Download) {
        let unread = self
            .issued
            .iter_mut()
            .filter(|trip| trip.condition.host.is_none());
        for (trip, flag) in unread.zip(download.tensors) {
            trip.condition.host = Some(flag.into());
        }
        if let Some(fault) = download.fault {
            self.defer(fault);
        }
    }

    fn may_run_ahead<B>(&self, machine: &Machine<B>, plan: &Loop, state: &[Slot<M>]) -> bool
    where
        B: Backend<Memory = M>,
    {
        let window = (self.settled / 2).clamp(MIN_TRIPS_AHEAD, MAX_TRIPS_AHEAD);
        let is_large = |slot: &Slot<M>| slot.shape().iter().product::<usize>() > MAX_COPIED_STATE;
        plan.runs_ahead
            && self.failure.is_none()
            && self
                .issued
                .last()
                .is_some_and(|last| last.condition.host.is_none())
            && self.issued.len() < window
            && self.trip() < self.max_trips
            && (self.trip() as u64) < machine.bounds.max_trips
            && machine.backend.live_bytes() <= self.max_live_bytes
            && !(plan.scatters && state.iter().any(is_large))
    }

    /// Keeps the issued trips up to the first whose condition is false. All are on the host.
    fn settle<B>(&mut self, machine: &mut Machine<B>, carried: usize) -> Result<(), Fault>
    where
        B: Backend<Memory = M>,
    {
        let last = self
            .issued
            .iter()
            .position(|trip| trip.condition.integer() == Some(0));
        if let Some(fault) = self.failure.take()
            && last.is_none_or(|last| fault.number < self.issued[last].faults_end)
        {
            self.issued.clear();
            return Err(fault);
        }
        let kept = last.map_or(self.issued.len(), |last| last + 1);
        self.states
            .drain(kept * carried..)
            .for_each(|slot| machine.discard(slot));
        self.states
            .drain(..(kept - 1) * carried)
            .for_each(|slot| machine.discard(slot));
        self.issued
            .drain(..)
            .for_each(|trip| machine.discard(trip.condition));
        self.settled += kept;
        self.has_ended = last.is_some();
        Ok(())
    }

    pub fn next<B>(&mut self, machine: &mut Machine<B>, plan: &Loop) -> Result<Next, Fault>
    where
        B: Backend<Memory = M>,
    {
        let parts = plan.node.loop_parts();
        let latest = &self.states[self.states.len() - parts.params.len()..];
        if self.may_run_ahead(machine, plan, latest) {
            for (&param, state) in parts.params.iter().zip(latest) {
                machine.set(param, state.clone());
            }
        } else {
            if self.unread_conditions().next().is_some() {
                return Ok(Next::Read);
            } else if self.is_ahead() {
                self.settle(machine, parts.params.len())?;
            }
            if self.has_ended || self.settled == self.max_trips {
                return Ok(Next::End);
            } else if self.settled as u64 >= machine.bounds.max_trips {
                let error = trips_exceeded(&plan.node, machine.bounds);
                return Err(Fault {
                    number: machine.backend.next_fault(),
                    error,
                });
            }
            for (&param, state) in parts.params.iter().zip(self.states.drain(..)) {
                machine.set(param, state);
            }
            if plan.runs_ahead {
                self.max_live_bytes = machine.backend.live_bytes() + MAX_BYTES_AHEAD;
            }
        }
        machine.set(parts.trip, Host::Integer(DType::I64, self.trip() as i64));
        Ok(Next::Trip)
    }

    pub fn end_trip<B>(&mut self, machine: &mut Machine<B>, plan: &Loop) -> Result<()>
    where
        B: Backend<Memory = M>,
    {
        let parts = plan.node.loop_parts();
        let trip = self.trip();
        for (rows, &row) in self.rows.iter_mut().zip(parts.rows) {
            rows.push(machine, trip, row)?;
        }
        self.states
            .extend(parts.next.iter().map(|&value| machine.slots[value].clone()));
        let condition = match plan.is_counted {
            true => Host::Integer(DType::Bool, 1).into(),
            false => machine.slots[parts.go_on].clone(),
        };
        self.issued.push(Issued {
            condition,
            faults_end: machine.backend.next_fault(),
        });
        Ok(())
    }

    /// Sets the loop's outputs.
    pub fn finish<B: Backend<Memory = M>>(self, machine: &mut Machine<B>, plan: &Loop) {
        let parts = plan.node.loop_parts();
        for (&output, state) in parts.finals.iter().zip(self.states) {
            machine.set(output, state);
        }
        for (&output, rows) in parts.stacks.iter().zip(self.rows) {
            machine.set(output, rows.finish(self.settled));
        }
    }
}
