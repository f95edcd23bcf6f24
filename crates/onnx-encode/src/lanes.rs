//! Reductions and the other functions along an axis.

use unspool_ir::{DType, Lanes, Node, Reduction, Tensor, ValueId};

use crate::messages::Setting::{Float, Int, Ints};
use crate::messages::on;
use crate::writer::Writer;

impl Writer<'_> {
    fn reduce(&mut self, op_type: &'static str, x: &str, axis: usize) -> String {
        if op_type == "ReduceSum" || self.opset >= 18 {
            return self.with_axis(op_type, x, axis);
        }
        self.add_with(op_type, &[x], vec![("axes", Ints(vec![axis]))])
    }

    pub fn lanes(&mut self, node: &Node, axis: usize, function: Lanes, x: &str) -> Vec<String> {
        let with = |name, flag: bool| {
            on(axis)
                .into_iter()
                .chain([(name, Int(flag.into()))])
                .collect()
        };
        vec![match function {
            Lanes::Reduce(Reduction::Sum) => self.reduce("ReduceSum", x, axis),
            Lanes::Reduce(Reduction::Product) => self.reduce("ReduceProd", x, axis),
            Lanes::Reduce(Reduction::Max) => self.reduce("ReduceMax", x, axis),
            Lanes::Reduce(Reduction::Min) => self.reduce("ReduceMin", x, axis),
            Lanes::ArgBest { largest, last } => self.add_with(
                if largest { "ArgMax" } else { "ArgMin" },
                &[x],
                with("select_last_index", last),
            ),
            Lanes::TopK { largest } => {
                let k = self.vector_of(&node.inputs[1..]);
                return self.add_many("TopK", &[x, &k], with("largest", largest), 2);
            }
            Lanes::CumSum => {
                let axis = self.number(DType::I64, axis as i64);
                self.add("CumSum", &[x, &axis])
            }
            Lanes::Softmax { log } => {
                self.add_with(if log { "LogSoftmax" } else { "Softmax" }, &[x], on(axis))
            }
            Lanes::Normalize { epsilon } => self.normalize(node.inputs[0], axis, epsilon.0),
        }]
    }

    fn normalize(&mut self, value: ValueId, axis: usize, epsilon: f32) -> String {
        let (x, dtype) = (self.name(value), self.dtype(value));
        if let [size] = &self.graph.shape(value)[axis..]
            && let Some(size @ 1..=65_536) = size.size()
            && self.opset >= 17
        {
            let ones = self.constant(Tensor::from(vec![1.0_f32; size]).cast(dtype));
            return self.add_with(
                "LayerNormalization",
                &[&x, &ones],
                vec![("epsilon", Float(epsilon))],
            );
        }
        let mean = self.reduce("ReduceMean", &x, axis);
        let centred = self.add("Sub", &[&x, &mean]);
        let squares = self.add("Mul", &[&centred, &centred]);
        let variance = self.reduce("ReduceMean", &squares, axis);
        let epsilon = self.number(dtype, epsilon);
        let widened = self.add("Add", &[&variance, &epsilon]);
        let spread = self.add("Sqrt", &[&widened]);
        self.add("Div", &[&centred, &spread])
    }
}
