//! Loops, and the values that they collect.
//!
//! When the device decides the condition, several trips are recorded before it is read. Values are never changed in
//! place, so a trip after the end is undone by forgetting it: its values, its rows and its errors.

use unspool_ir::{Result, Tensor, ensure, shapes_without_trips};
use unspool_oracle::{concat, trips_exceeded};

use crate::device::lock;
use crate::plan::Loop;
use crate::run::Run;
use crate::{DeviceTensor, Recorder, Value};

/// Trips between readbacks: half as many as have run, within these bounds.
const TRIPS_AHEAD: (i64, i64) = (6, 32);
/// Running ahead stops early when it holds this much more memory.
const MAX_BYTES_AHEAD: u64 = 64 << 20;

/// The rows of one collected value.
enum Rows {
    Host(Vec<Tensor>),
    /// With spare room, which doubles when it runs out.
    Device(Option<DeviceTensor>),
}

fn same_shape(first: &[usize], row: &[usize]) -> Result<()> {
    ensure!(
        first == row,
        Invalid,
        "a collected value changed its shape from {first:?} to {row:?}"
    );
    Ok(())
}

impl Rows {
    /// Where row `index` goes, if an earlier one has shown its shape.
    fn place(&mut self, recorder: &mut Recorder, index: usize) -> Result<Option<DeviceTensor>> {
        let Self::Device(Some(all)) = self else {
            return Ok(None);
        };
        if index == all.shape()[0] {
            let larger =
                recorder.allocate(all.dtype, &[&[2 * index], &all.shape()[1..]].concat())?;
            recorder.copy(all, &larger.narrowed(0, 0, index))?;
            *all = larger;
        }
        Ok(Some(all.viewed(all.layout.at(0, index))))
    }

    fn push(
        &mut self,
        recorder: &mut Recorder,
        index: usize,
        row: Value,
        capacity: usize,
    ) -> Result<()> {
        match self {
            Self::Host(rows) => {
                let row = row
                    .as_host()
                    .cloned()
                    .map_or_else(|| recorder.to_host(&[row]).map(|mut one| one.remove(0)), Ok)?;
                rows.push(row.reshape([&[1], row.shape()].concat())?);
                return same_shape(&rows[0].shape()[1..], row.shape());
            }
            Self::Device(Some(_)) => {}
            Self::Device(None) => {
                *self = Self::Device(Some(
                    recorder.allocate(row.dtype(), &[&[capacity], row.shape()].concat())?,
                ))
            }
        }
        let (place, row) = (
            self.place(recorder, index)?
                .expect("it was allocated above"),
            recorder.to_device(&row)?,
        );
        same_shape(place.shape(), row.shape())?;
        if place.memory.id == row.memory.id {
            Ok(())
        } else {
            recorder.copy(&row, &place)
        }
    }

    fn first(&self, count: usize) -> Option<Value> {
        match self {
            Self::Host(rows) => Some(Value::Host(concat(
                0,
                &rows[..count].iter().collect::<Vec<_>>(),
            ))),
            Self::Device(all) => Some(Value::Device(all.as_ref()?.narrowed(0, 0, count))),
        }
    }
}

/// A trip that has been recorded.
struct Recorded {
    condition: Value,
    carried: Vec<Value>,
    /// The number of the first fault that belongs to a later trip.
    faults_end: usize,
}

impl Run<'_> {
    pub fn repeat(&mut self, repeated: &Loop) -> Result<Vec<Value>> {
        let (node, graph) = (&repeated.node, &self.program.graph);
        let (max_trips, mut go_on) = (
            self.integer(node.inputs[0])?,
            self.integer(node.inputs[1])? != 0,
        );
        let mut carried: Vec<_> = node.inputs[2..].iter().map(|&id| self.value(id)).collect();
        if !go_on || max_trips <= 0 {
            for (dtype, shape) in shapes_without_trips(graph, node, |id| Some(self.value(id).ty()))
            {
                carried.push(Value::Host(Tensor::zeros(dtype, shape)?));
            }
            return Ok(carried);
        }
        let is_counted = graph.integer(node.blocks[0].results[0]) == Some(1);
        let capacity = (max_trips as u64).min(if is_counted {
            self.bounds.max_trips
        } else {
            32
        }) as usize;
        let empty = |&(on_host, _): &(bool, bool)| {
            if on_host {
                Rows::Host(vec![])
            } else {
                Rows::Device(None)
            }
        };
        let (mut rows, mut trips) = (repeated.rows.iter().map(empty).collect::<Vec<_>>(), 0);
        while go_on && trips < max_trips {
            let ahead = if repeated.runs_ahead {
                (trips / 2).clamp(TRIPS_AHEAD.0, TRIPS_AHEAD.1)
            } else {
                1
            };
            let (mut recorded, mut failure) = (Vec::<Recorded>::new(), None);
            let memory_bound = lock(&self.recorder.pool).live_bytes + MAX_BYTES_AHEAD;
            for trip in trips..max_trips.min(trips + ahead) {
                let state = recorded
                    .last()
                    .map_or_else(|| std::mem::take(&mut carried), |last| last.carried.clone());
                match self.trip(repeated, trip, state, &mut rows, capacity) {
                    Ok(trip) => recorded.push(trip),
                    Err(error) => failure = Some(error),
                }
                let is_decided = recorded
                    .last()
                    .is_some_and(|last| matches!(last.condition, Value::Host(_)));
                if failure.is_some()
                    || is_decided
                    || lock(&self.recorder.pool).live_bytes > memory_bound
                {
                    break;
                }
            }
            let end = self.last_trip(&recorded)?;
            if let Some(error) = failure.filter(|_| end.is_none()) {
                return Err(error);
            }
            recorded.truncate(end.map_or(usize::MAX, |last| last + 1));
            (go_on, trips) = (end.is_none(), trips + recorded.len() as i64);
            carried = recorded.pop().map(|last| last.carried).unwrap_or_default();
        }
        carried.extend(rows.iter().filter_map(|rows| rows.first(trips as usize)));
        Ok(carried)
    }

    fn trip(
        &mut self,
        repeated: &Loop,
        trip: i64,
        state: Vec<Value>,
        rows: &mut [Rows],
        capacity: usize,
    ) -> Result<Recorded> {
        let (node, body) = (&repeated.node, &repeated.node.blocks[0]);
        if trip as u64 >= self.bounds.max_trips {
            return Err(trips_exceeded(node, self.bounds));
        }
        let collected = &body.results[body.params.len()..];
        for ((rows, &value), _) in rows
            .iter_mut()
            .zip(collected)
            .zip(&repeated.rows)
            .filter(|(_, (_, only_collected))| *only_collected)
        {
            let place = rows
                .place(self.recorder, trip as usize)
                .map_err(|error| error.within(node))?;
            self.destinations.extend(place.map(|place| (value, place)));
        }
        let arguments = [Value::Host(Tensor::scalar(trip))].into_iter().chain(state);
        body.params
            .iter()
            .zip(arguments)
            .for_each(|(&param, argument)| self.set(param, argument));
        let results = self.block(body, &repeated.body);
        collected
            .iter()
            .for_each(|value| _ = self.destinations.remove(value));
        let mut carried = results?;
        for (rows, row) in rows.iter_mut().zip(carried.split_off(body.params.len())) {
            rows.push(self.recorder, trip as usize, row, capacity)
                .map_err(|error| error.within(node))?;
        }
        Ok(Recorded {
            condition: carried.remove(0),
            carried,
            faults_end: self.recorder.faults.next(),
        })
    }

    /// Which of these trips ended the loop, if any did. Fails if a kernel of that trip or an earlier one has.
    fn last_trip(&mut self, recorded: &[Recorded]) -> Result<Option<usize>> {
        let on_device: Vec<_> = recorded
            .iter()
            .filter_map(|trip| trip.condition.as_device())
            .cloned()
            .collect();
        let (read, fault) = if on_device.is_empty() {
            Default::default()
        } else {
            self.recorder.read_despite_faults(&on_device)?
        };
        let mut read = read.iter();
        let mut flags = recorded
            .iter()
            .filter_map(|trip| trip.condition.as_host().or_else(|| read.next()));
        let end = flags.position(|flag| flag.as_integer() == Some(0));
        match fault {
            Some((number, error)) if end.is_none_or(|last| number < recorded[last].faults_end) => {
                Err(error)
            }
            _ => Ok(end),
        }
    }
}
