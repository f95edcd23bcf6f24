//! What lowering knows about the whole graph while it works on one block.

use std::collections::HashSet;
use std::sync::Arc;

use unspool_ir::{DType, Graph, Node, Op, TensorType, ValueId};

use super::placement::Placement;
use crate::backend::Target;
use crate::kernel::Operator;

pub(super) struct Planner<'a> {
    pub graph: &'a Graph,
    pub target: Target,
    pub placement: Placement<'a>,
    /// How often each value is an operand or a result.
    pub uses: Vec<u32>,
    /// The values that would be copied if they were not in row-major order.
    pub wanted_dense: HashSet<ValueId>,
}

impl<'a> Planner<'a> {
    pub fn new(graph: &'a Graph, target: Target) -> Self {
        let mut wanted_dense = HashSet::new();
        graph.body.for_each_block(&mut |block| {
            let reshapes = block.nodes.iter().filter(|node| node.op == Op::Reshape);
            wanted_dense.extend(reshapes.map(|node| node.inputs[0]));
            wanted_dense.extend(&block.results);
        });
        let placement = Placement::new(graph, target.shares_memory);
        Self {
            graph,
            target,
            placement,
            uses: graph.use_counts(),
            wanted_dense,
        }
    }

    pub fn dtype(&self, value: ValueId) -> DType {
        self.graph
            .ty(value)
            .dtype()
            .expect("only tensors are lowered")
    }

    pub fn operator(&self, node: &Arc<Node>) -> Operator {
        let ty =
            |&value: &ValueId| TensorType::new(self.dtype(value), self.graph.shape(value).to_vec());
        let constant = |&value: &ValueId| Some(self.graph.constant(value)?.tensor.clone());
        Operator {
            node: node.clone(),
            operands: node.inputs.iter().map(ty).collect(),
            result: ty(&node.outputs[0]),
            constants: node.inputs.iter().map(constant).collect(),
        }
    }

    /// Whether a node is a product that can end in an expression.
    pub fn takes_epilogue(&self, node: &Arc<Node>) -> bool {
        let is_product = matches!(node.op, Op::MatMul { .. } | Op::Conv { .. });
        is_product && (self.target.takes_epilogue)(&self.operator(node))
    }
}
