//! Walks a graph's blocks, keeping each value only as long as something will read it.

use std::sync::Arc;

use smallvec::SmallVec;
use unspool_ir::internal::TensorInternals;
use unspool_ir::limits::{DEFAULT_MAX_TRIPS, MAX_TENSOR_BYTES, checked_len};
use unspool_ir::{
    Block, Error, Graph, Node, Op, Result, Stored, Tensor, TensorType, TupleOp, ValueId, bail,
    ensure, error, resolve_index, shapes_without_trips, with_stored,
};

use crate::kernels::{Outputs, Poll, evaluate_within};
use crate::schedule::Schedule;

/// What one run may use.
#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    /// Trips of one loop.
    pub max_trips: u64,
    /// Bytes of one tensor.
    pub max_tensor_bytes: u64,
}

impl Default for Bounds {
    fn default() -> Self {
        Self {
            max_trips: DEFAULT_MAX_TRIPS,
            max_tensor_bytes: MAX_TENSOR_BYTES,
        }
    }
}

/// The error for a loop that does not end.
pub fn trips_exceeded(node: &Node, bounds: Bounds) -> Error {
    error!(
        Limit,
        "{node}: the loop has not ended after {} trips, the limit that max_trips sets",
        bounds.max_trips
    )
}

/// A value while a program runs.
#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    /// A tensor.
    Tensor(Tensor),
    /// A tuple.
    Tuple(Arc<[Value]>),
}

impl Value {
    /// The tensors in this value, in order.
    pub fn tensors(&self) -> Vec<Tensor> {
        match self {
            Self::Tensor(tensor) => vec![tensor.clone()],
            Self::Tuple(elements) => elements.iter().flat_map(Self::tensors).collect(),
        }
    }

    fn bytes(&self) -> u64 {
        if let Self::Tensor(tensor) = self {
            tensor.host_bytes()
        } else {
            0
        }
    }
}

/// A graph that is ready to run on the host, from any number of threads.
pub struct Program {
    graph: Arc<Graph>,
    schedule: Schedule,
}

impl Program {
    /// Prepares a graph. It may have tuples, but no lists or packed sequences.
    pub fn new(graph: Arc<Graph>) -> Self {
        Self {
            schedule: Schedule::new(&graph.body),
            graph,
        }
    }

    /// Runs on inputs that fit the graph's. Gives the outputs, and the most bytes that tensors held at once.
    pub fn run(
        &self,
        inputs: Vec<Tensor>,
        bounds: Bounds,
        poll: Poll,
    ) -> Result<(Vec<Value>, u64)> {
        let mut run = Run {
            program: self,
            poll,
            bounds,
            slots: vec![None; self.graph.value_count()],
            bytes: 0,
            peak: 0,
        };
        let results = run.block(
            &self.graph.body,
            &self.schedule,
            inputs.into_iter().map(Value::Tensor),
        )?;
        Ok((results, run.peak))
    }
}

struct Run<'a> {
    program: &'a Program,
    poll: Poll<'a>,
    bounds: Bounds,
    slots: Vec<Option<Value>>,
    bytes: u64,
    peak: u64,
}

impl Run<'_> {
    fn set(&mut self, id: ValueId, value: Option<Value>) {
        self.bytes += value.as_ref().map_or(0, Value::bytes);
        self.peak = self.peak.max(self.bytes);
        let old = std::mem::replace(&mut self.slots[id.index()], value);
        self.bytes -= old.as_ref().map_or(0, Value::bytes);
    }

    fn tensor(&self, id: ValueId) -> &Tensor {
        if let Some(Value::Tensor(tensor)) = &self.slots[id.index()] {
            return tensor;
        }
        let constant = self.program.graph.constant(id);
        &constant
            .expect("operands are defined, and typed as tensors")
            .tensor
    }

    fn value(&self, id: ValueId) -> Value {
        self.slots[id.index()]
            .clone()
            .unwrap_or_else(|| Value::Tensor(self.tensor(id).clone()))
    }

    fn integer(&self, id: ValueId) -> i64 {
        self.tensor(id).single_integer().unwrap_or(0)
    }

    fn block(
        &mut self,
        block: &Block,
        schedule: &Schedule,
        arguments: impl Iterator<Item = Value>,
    ) -> Result<Vec<Value>> {
        (self.poll)()?;
        for (&param, argument) in block.params.iter().zip(arguments) {
            self.set(param, Some(argument));
        }
        for (at, node) in block.nodes.iter().enumerate() {
            let outputs = self.node(node, &schedule.inner[at])?;
            for (&id, value) in node.outputs.iter().zip(outputs) {
                self.set(id, Some(value));
            }
            self.release(&schedule.releases[at]);
        }
        let results = block.results.iter().map(|&id| self.value(id)).collect();
        self.release(&schedule.own_results);
        Ok(results)
    }

    fn release(&mut self, values: &[ValueId]) {
        for &id in values {
            self.set(id, None);
        }
    }

    /// `inner` has the schedules of the node's blocks.
    fn node(&mut self, node: &Node, inner: &[Schedule]) -> Result<SmallVec<[Value; 1]>> {
        let named = |error: Error| error.within(node);
        Ok(match &node.op {
            Op::If => {
                let side = usize::from(self.integer(node.inputs[0]) == 0);
                let results = self.block(&node.blocks[side], &inner[side], std::iter::empty())?;
                results.into()
            }
            Op::Loop => self.repeat(node, &inner[0])?.into(),
            Op::Tuple(op) => [self.tuple(*op, &node.inputs).map_err(named)?].into(),
            _ => {
                let tensors = self.compute(node).map_err(named)?;
                tensors.into_iter().map(Value::Tensor).collect()
            }
        })
    }

    fn compute(&self, node: &Node) -> Result<Outputs> {
        let inputs: SmallVec<[&Tensor; 6]> =
            node.inputs.iter().map(|&id| self.tensor(id)).collect();
        evaluate_within(&node.op, &inputs, self.bounds.max_tensor_bytes, self.poll)
    }

    fn tuple(&self, op: TupleOp, inputs: &[ValueId]) -> Result<Value> {
        if op == TupleOp::Make {
            return Ok(Value::Tuple(
                inputs.iter().map(|&id| self.value(id)).collect(),
            ));
        }
        let Value::Tuple(elements) = self.value(inputs[0]) else {
            bail!(Invalid, "expected a tuple")
        };
        let index = if let TupleOp::Get(index) = op {
            index as i64
        } else {
            self.integer(inputs[1])
        };
        Ok(elements[resolve_index(index, elements.len())?].clone())
    }

    fn repeat(&mut self, node: &Node, schedule: &Schedule) -> Result<Vec<Value>> {
        let parts = node.loop_parts();
        let max_trips = self.integer(parts.max_trips);
        let mut go_on = self.integer(parts.condition) != 0;
        let mut carried: Vec<_> = parts.initial.iter().map(|&id| self.value(id)).collect();
        let mut collected = vec![Vec::new(); parts.rows.len()];
        let mut trip = 0;
        while go_on && trip < max_trips {
            if trip as u64 >= self.bounds.max_trips {
                return Err(trips_exceeded(node, self.bounds));
            }

            let arguments = [Value::Tensor(Tensor::scalar(trip))]
                .into_iter()
                .chain(carried);
            let mut results = self.block(parts.body, schedule, arguments)?.into_iter();
            go_on = matches!(results.next(), Some(Value::Tensor(flag)) if flag.single_integer() == Some(1));
            carried = results.by_ref().take(parts.next.len()).collect();
            for (rows, row) in collected.iter_mut().zip(results) {
                self.bytes += row.bytes();
                rows.extend(row.tensors());
                self.check_rows(rows).map_err(|error| error.within(node))?;
            }
            trip += 1;
        }
        if trip == 0 {
            let shapes = shapes_without_trips(&self.program.graph, node, |id| self.actual_type(id));
            let empty = shapes
                .into_iter()
                .map(|(dtype, shape)| Tensor::zeros(dtype, shape).map(Value::Tensor));
            return carried.into_iter().map(Ok).chain(empty).collect();
        }
        self.bytes -= collected
            .iter()
            .flatten()
            .map(Tensor::host_bytes)
            .sum::<u64>();
        carried.extend(collected.iter().map(|rows| Value::Tensor(stack(rows))));
        Ok(carried)
    }

    fn check_rows(&self, rows: &[Tensor]) -> Result<()> {
        let (first, last) = (rows[0].shape(), rows[rows.len() - 1].shape());
        ensure!(
            first == last,
            Invalid,
            "a collected value changed its shape from {first:?} to {last:?}"
        );
        checked_len(
            rows[0].dtype(),
            &[&[rows.len()], first].concat(),
            self.bounds.max_tensor_bytes,
        )
        .map(drop)
    }

    fn actual_type(&self, id: ValueId) -> Option<TensorType> {
        if let Value::Tensor(tensor) = self.value(id) {
            Some(TensorType::of(&tensor))
        } else {
            None
        }
    }
}

fn stack(rows: &[Tensor]) -> Tensor {
    let (dtype, shape) = (rows[0].dtype(), [&[rows.len()], rows[0].shape()].concat());
    with_stored!(dtype, T => T::tensor(dtype, &shape, rows.iter().map(T::view).collect::<Vec<_>>().concat()))
}
