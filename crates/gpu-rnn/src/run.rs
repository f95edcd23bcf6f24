//! Walks a plan with the actual values.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use smallvec::SmallVec;
use unspool_ir::{Block, DType, Graph, Node, Op, Result, Tensor, TensorType, ValueId};
use unspool_oracle::{Bounds, evaluate};

use crate::device::lock;
use crate::kernels::{Weights, WeightsKey};
use crate::placement::Placement;
use crate::plan::{Plan, Planner, Step};
use crate::{DeviceTensor, Gpu, Recorder};

/// A tensor on either side.
#[derive(Clone)]
pub enum Value {
    Host(Tensor),
    Device(DeviceTensor),
}

impl Value {
    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        match self {
            Self::Host(tensor) => tensor.dtype(),
            Self::Device(tensor) => tensor.dtype(),
        }
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        match self {
            Self::Host(tensor) => tensor.shape(),
            Self::Device(tensor) => tensor.shape(),
        }
    }

    /// The tensor, if it is on the host.
    pub fn as_host(&self) -> Option<&Tensor> {
        if let Self::Host(tensor) = self {
            Some(tensor)
        } else {
            None
        }
    }

    pub(crate) fn as_device(&self) -> Option<&DeviceTensor> {
        if let Self::Device(tensor) = self {
            Some(tensor)
        } else {
            None
        }
    }

    pub(crate) fn ty(&self) -> TensorType {
        match self {
            Self::Host(tensor) => TensorType::of(tensor),
            Self::Device(tensor) => TensorType::concrete(tensor.dtype(), tensor.shape()),
        }
    }
}

impl Recorder {
    /// A value on the device.
    pub fn to_device(&mut self, value: &Value) -> Result<DeviceTensor> {
        match value {
            Value::Host(tensor) => self.upload(tensor),
            Value::Device(tensor) => Ok(tensor.clone()),
        }
    }

    /// Values on the host, with one readback at most. Fails if a kernel has.
    pub fn to_host(&mut self, values: &[Value]) -> Result<Vec<Tensor>> {
        let mut read = self
            .read(&Vec::from_iter(
                values.iter().filter_map(Value::as_device).cloned(),
            ))?
            .into_iter();
        Ok(values
            .iter()
            .filter_map(|value| value.as_host().cloned().or_else(|| read.next()))
            .collect())
    }
}

/// A graph that is ready to run on one GPU, from any number of sessions, which share its weights.
pub struct Program {
    pub(crate) graph: Arc<Graph>,
    pub(crate) half_weights: bool,
    plan: Plan,
    /// Whether the host needs each input.
    host_inputs: Vec<bool>,
    constants: Mutex<HashMap<ValueId, DeviceTensor>>,
    pub(crate) weights: Mutex<HashMap<WeightsKey, Arc<Weights>>>,
}

impl Program {
    /// Plans a graph of plain tensors. With `half_weights`, constant matrices are held as float16.
    pub fn new(gpu: &Gpu, graph: Arc<Graph>, half_weights: bool) -> Self {
        let max_buffers = gpu.limits.max_storage_buffers_per_shader_stage.clamp(8, 19) as usize;
        let planner = Planner {
            graph: &graph,
            placement: Placement::new(&graph),
            uses: graph.use_counts(),
            max_buffers,
            half_weights,
        };
        let plan = planner.plan(&graph.body);
        let host_inputs = graph
            .body
            .params
            .iter()
            .map(|&input| planner.placement.is_needed_on_host(input))
            .collect();
        let nodes = graph.body.all_nodes();
        // Operands count too: an input that is only compared or cast is still rounded first.
        let mut on_device = nodes
            .iter()
            .filter(|node| {
                !node
                    .outputs
                    .iter()
                    .all(|&value| planner.placement.is_on_host(value))
            })
            .flat_map(|node| node.inputs.iter().chain(&node.outputs));
        if on_device.any(|&value| graph.ty(value).dtype() == Some(DType::F64)) {
            log::warn!(
                "the GPU computes this model's float64 values in float32; the CPU path keeps all their digits"
            );
        }
        Self {
            plan,
            host_inputs,
            graph,
            half_weights,
            constants: Mutex::default(),
            weights: Mutex::default(),
        }
    }

    /// Records a run on inputs that fit the graph's. The caller must read from the recorder before it believes the
    /// outputs, and keep its inputs until the call ends.
    pub fn run(
        &self,
        recorder: &mut Recorder,
        inputs: &[Value],
        bounds: Bounds,
    ) -> Result<Vec<Value>> {
        let slots = vec![None; self.graph.value_count()];
        let mut run = Run {
            program: self,
            recorder,
            bounds,
            slots,
            destinations: HashMap::new(),
        };
        let body = &self.graph.body;
        for ((&param, input), &is_needed) in body.params.iter().zip(inputs).zip(&self.host_inputs) {
            run.set(param, input.clone());
            if is_needed && input.as_host().is_none() {
                let copy = Value::Host(run.host(param)?);
                run.slots[param.index()] = Some(Box::new(Slot(copy, Some(input.clone()))));
            }
        }
        run.block(body, &self.plan)
    }
}

/// A value, and its copy on the other side once something has needed that.
#[derive(Clone)]
struct Slot(Value, Option<Value>);

pub(crate) struct Run<'a> {
    pub program: &'a Program,
    pub recorder: &'a mut Recorder,
    pub bounds: Bounds,
    slots: Vec<Option<Box<Slot>>>,
    /// Where a loop wants the values that it collects to be written.
    pub destinations: HashMap<ValueId, DeviceTensor>,
}

impl Run<'_> {
    pub fn set(&mut self, id: ValueId, value: Value) {
        self.slots[id.index()] = Some(Box::new(Slot(value, None)));
    }

    fn constant(&self, id: ValueId) -> &Tensor {
        &self
            .program
            .graph
            .constant(id)
            .expect("a value without a slot is a constant")
            .tensor
    }

    /// A value where it was computed.
    pub fn value(&self, id: ValueId) -> Value {
        self.slots[id.index()].as_ref().map_or_else(
            || Value::Host(self.constant(id).clone()),
            |slot| slot.0.clone(),
        )
    }

    /// A value that the host has already.
    pub fn known(&self, id: ValueId) -> Option<&Tensor> {
        match self.slots[id.index()].as_deref() {
            None => Some(self.constant(id)),
            Some(Slot(Value::Host(tensor), _) | Slot(_, Some(Value::Host(tensor)))) => Some(tensor),
            Some(_) => None,
        }
    }

    pub fn host(&mut self, id: ValueId) -> Result<Tensor> {
        if let Some(tensor) = self.known(id) {
            return Ok(tensor.clone());
        }
        let tensor = self.recorder.to_host(&[self.value(id)])?.remove(0);
        if let Some(slot) = &mut self.slots[id.index()] {
            slot.1 = Some(Value::Host(tensor.clone()));
        }
        Ok(tensor)
    }

    pub fn integer(&mut self, id: ValueId) -> Result<i64> {
        Ok(self.host(id)?.as_integer().unwrap_or(0))
    }

    pub fn device(&mut self, id: ValueId) -> Result<DeviceTensor> {
        match self.slots[id.index()].as_deref_mut() {
            Some(Slot(Value::Device(tensor), _) | Slot(_, Some(Value::Device(tensor)))) => {
                Ok(tensor.clone())
            }
            Some(Slot(value, copy)) => self
                .recorder
                .to_device(value)
                .inspect(|tensor| *copy = Some(Value::Device(tensor.clone()))),
            None => {
                let mut constants = lock(&self.program.constants);
                if let Some(tensor) = constants.get(&id) {
                    return Ok(tensor.clone());
                }
                let tensor = DeviceTensor::upload(&self.recorder.gpu, self.constant(id))?;
                self.recorder.counts.uploaded_bytes += tensor.memory.buffer.size();
                Ok(constants.entry(id).or_insert(tensor).clone())
            }
        }
    }

    /// Runs a block whose parameters are set.
    pub fn block(&mut self, block: &Block, plan: &Plan) -> Result<Vec<Value>> {
        for (step, releases) in &plan.steps {
            let (outputs, values) = match step {
                Step::Host(node) => (&node.outputs[..], self.on_host(node)?),
                Step::Device(node) => (&node.outputs[..], self.on_device(node)?),
                Step::Fused(group) => (&[][..], self.fused(group).map(|()| vec![])?),
                Step::If(node, sides) => {
                    let taken = self.integer(node.inputs[0])? != 0;
                    (
                        &node.outputs[..],
                        self.block(node.side(taken), &sides[usize::from(taken)])?,
                    )
                }
                Step::Loop(repeated) => (&repeated.node.outputs[..], self.repeat(repeated)?),
            };
            outputs
                .iter()
                .zip(values)
                .for_each(|(&id, value)| self.set(id, value));
            releases.iter().for_each(|id| self.slots[id.index()] = None);
        }
        let results = block.results.iter().map(|&id| self.value(id)).collect();
        plan.own_results
            .iter()
            .for_each(|id| self.slots[id.index()] = None);
        Ok(results)
    }

    fn on_host(&mut self, node: &Node) -> Result<Vec<Value>> {
        let size = |size: usize| Ok(vec![Value::Host(Tensor::scalar(size as i64))]);
        match node.op {
            Op::Size(axis) => size(self.value(node.inputs[0]).shape()[axis]),
            Op::Rank => size(self.value(node.inputs[0]).shape().len()),
            _ => {
                let inputs = node
                    .inputs
                    .iter()
                    .map(|&id| self.host(id))
                    .collect::<Result<SmallVec<[_; 4]>>>()?;
                let outputs = evaluate(&node.op, &inputs.iter().collect::<SmallVec<[_; 4]>>());
                Ok(outputs
                    .map_err(|error| error.within(node))?
                    .into_iter()
                    .map(Value::Host)
                    .collect())
            }
        }
    }
}
