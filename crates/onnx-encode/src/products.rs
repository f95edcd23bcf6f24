//! Matrix products, as `MatMul` or `Gemm`.

use unspool_ir::{Binary, Node, Op, ValueId};

use crate::messages::Setting::Int;
use crate::writer::Writer;

impl Writer<'_> {
    fn fits_gemm(&self, node: &Node) -> bool {
        let is_matrix =
            |&value: &ValueId| self.graph.shape(value).len() == 2 && self.dtype(value).is_float();
        node.inputs[..2].iter().all(is_matrix)
    }

    /// A product. `bias` is empty unless the product fits `Gemm`.
    pub fn product(
        &mut self,
        node: &Node,
        operands: [&str; 2],
        transposed: [bool; 2],
        bias: &str,
    ) -> String {
        let mut operands = operands.map(String::from);
        if self.fits_gemm(node) && (transposed.contains(&true) || !bias.is_empty()) {
            let settings = ["transA", "transB"]
                .into_iter()
                .zip(transposed)
                .filter(|(_, set)| *set)
                .map(|(name, _)| (name, Int(1)));
            return self.add_with(
                "Gemm",
                &[&operands[0], &operands[1], bias],
                settings.collect(),
            );
        }
        for at in (0..2).filter(|&at| transposed[at]) {
            let rank = self.graph.shape(node.inputs[at]).len();
            operands[at] = self.transpose(
                &operands[at],
                (0..rank - 2).chain([rank - 1, rank - 2]).collect(),
            );
        }
        self.add("MatMul", &[&operands[0], &operands[1]])
    }

    /// One `Gemm` for an `Add` whose first operand is a product that nothing else reads.
    pub fn gemm_with_bias(&mut self, node: &Node) -> Option<String> {
        let (&[sum, bias], Op::Binary(Binary::Add)) = (&node.inputs[..], &node.op) else {
            return None;
        };
        let product = self.graph.definition(sum)?;
        let Op::MatMul {
            transpose_a,
            transpose_b,
        } = product.op
        else {
            return None;
        };
        if !self.fits_gemm(product) || self.uses[sum.index()] != 1 {
            return None;
        }
        let name = self.name(sum);
        let bias = self.name(bias);
        let [a, b] = [0, 1].map(|at| self.name(product.inputs[at]));
        let is_local = ["Gemm", "MatMul"]
            .iter()
            .any(|op_type| self.producer(&name, op_type).is_some());
        (is_local && self.graph.shape(sum) == self.graph.shape(node.outputs[0]))
            .then(|| self.product(product, [&a, &b], [transpose_a, transpose_b], &bias))
    }
}
