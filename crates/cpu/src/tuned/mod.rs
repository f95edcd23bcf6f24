//! Float32 kernels that use SIMD and all cores. Whatever they decline goes to the plain ones.

mod layers;
mod product;
mod recurrent;

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use rten_simd::{SimdOp, SimdUnaryOp};
use smallvec::smallvec;
use unspool_ir::{Class, Graph, Lanes, Node, Op, Result, Stored, Tensor, Unary, ValueId};

use crate::plain::{self, Outputs};
use product::Panels;

/// With fewer filters in a group, most of a product's tile would be empty.
const MIN_FILTERS_FOR_PRODUCT: usize = 4;

/// Packed at the first use, and shared by the nodes that apply the same weights in the same way.
type Packed = Arc<OnceLock<Arc<[Panels]>>>;

/// The packed weights of one graph, by the first output of each node that uses them.
pub(crate) struct Tuned {
    packed: HashMap<ValueId, Packed>,
}

impl Tuned {
    pub fn new(graph: &Graph) -> Self {
        let mut by_weights = HashMap::<_, Packed>::new();
        let packed = |node: &'_ Node| {
            let weights: Vec<_> = match &node.op {
                Op::MatMul { .. } | Op::Conv { .. } => vec![node.inputs[1]],
                Op::Recurrent(layer) => layer.operands(&node.inputs).weights().collect(),
                _ => return None,
            };
            let constants: Vec<_> = weights
                .iter()
                .map(|&value| graph.constant(value).cloned())
                .collect::<Option<_>>()?;
            Some((
                node.outputs[0],
                by_weights
                    .entry((node.op.clone(), constants))
                    .or_default()
                    .clone(),
            ))
        };
        Self {
            packed: graph
                .body
                .all_nodes()
                .into_iter()
                .filter_map(packed)
                .collect(),
        }
    }

    fn weights(&self, node: &Node, pack: impl FnOnce() -> Vec<Panels>) -> Arc<[Panels]> {
        match self.packed.get(&node.outputs[0]) {
            Some(cached) => cached.get_or_init(|| pack().into()).clone(),
            None => pack().into(),
        }
    }

    /// The node's outputs, the first of which has `shape`, or `None` if there is no tuned kernel for it.
    pub fn compute(
        &self,
        node: &Node,
        inputs: &[&Tensor],
        shape: &[usize],
    ) -> Result<Option<Outputs>> {
        let Some(x) = inputs
            .first()
            .filter(|x| x.dtype().class() == Class::Single)
        else {
            return Ok(None);
        };
        if inputs.iter().any(|input| input.is_empty()) {
            return Ok(None);
        }
        let values = match &node.op {
            Op::Unary(function) => match unary(*function, f32::view(x)) {
                Some(values) => values,
                None => return Ok(None),
            },
            Op::Lanes(axis, Lanes::Softmax { log }) if axis + 1 == shape.len() => {
                softmax(x, shape[*axis], *log)
            }
            Op::MatMul {
                transpose_a,
                transpose_b,
            } => {
                let weights = self.weights(node, || layers::pack_matrices(inputs[1], *transpose_b));
                layers::matmul(inputs, *transpose_a, &weights, shape)
            }
            Op::Conv { window, groups }
                if shape[1] / groups < MIN_FILTERS_FOR_PRODUCT && *groups > 1 =>
            {
                return Ok(Some(smallvec![plain::windows::conv::<f32>(
                    window, *groups, inputs, shape
                )?]));
            }
            Op::Conv { window, groups } => layers::conv(
                window,
                inputs,
                &self.weights(node, || layers::pack_filters(inputs[1], *groups)),
                shape,
            )?,
            Op::Recurrent(layer) => {
                let weights = self.weights(node, || recurrent::pack(layer, inputs));
                return recurrent::run(layer, inputs, &weights, shape).map(Some);
            }
            _ => return Ok(None),
        };
        Ok(Some(smallvec![f32::tensor(x.dtype(), shape, values)]))
    }
}

fn unary(function: Unary, x: &[f32]) -> Option<Vec<f32>> {
    fn vectorised(function: impl SimdUnaryOp<f32>, x: &[f32]) -> Vec<f32> {
        let mut values = x.to_vec();
        function.map_mut(&mut values);
        values
    }
    Some(match function {
        Unary::Sigmoid => vectorised(rten_vecmath::Sigmoid {}, x),
        Unary::Tanh => vectorised(rten_vecmath::Tanh {}, x),
        Unary::Exp => vectorised(rten_vecmath::Exp {}, x),
        Unary::Erf => with_small_erfs(vectorised(rten_vecmath::Erf {}, x), x),
        Unary::Relu => x.iter().map(|&x| if x < 0.0 { 0.0 } else { x }).collect(),
        Unary::Sqrt => x.iter().map(|x| x.sqrt()).collect(),
        Unary::Neg => x.iter().map(|x| -x).collect(),
        Unary::Abs => x.iter().map(|x| x.abs()).collect(),
        _ => return None,
    })
}

/// Takes Taylor's series near 0, where the library's error of 1e-7 is most of the value.
fn with_small_erfs(mut values: Vec<f32>, x: &[f32]) -> Vec<f32> {
    for (value, &x) in values.iter_mut().zip(x) {
        let square = x * x;
        let series = 1.0 - square * (1.0 / 3.0 - square * (0.1 - square / 42.0));
        let near_zero = std::f32::consts::FRAC_2_SQRT_PI * x * series;
        *value = if x.abs() < 0.25 { near_zero } else { *value };
    }
    values
}

fn softmax(x: &Tensor, size: usize, log: bool) -> Vec<f32> {
    let (mut values, mut powers) = (f32::view(x).to_vec(), vec![0.0; size]);
    for lane in values.chunks_exact_mut(size) {
        let largest = lane.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        lane.iter_mut().for_each(|value| *value -= largest);
        powers.copy_from_slice(lane);
        rten_vecmath::Exp {}.map_mut(&mut powers);
        let total = rten_vecmath::Sum::new(&powers).dispatch();
        let log_total = total.ln();
        lane.iter_mut().zip(&powers).for_each(|(value, power)| {
            *value = if log {
                *value - log_total
            } else {
                power / total
            }
        });
    }
    values
}
