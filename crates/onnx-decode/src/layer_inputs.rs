//! Finds the values of a file whose elements reach a product, a convolution or a recurrent layer.

use std::collections::HashSet;

use unspool_onnx_proto::{GraphProto, NodeProto};

use crate::nodes::blocks;

const LAYERS: &[&str] = &[
    "Attention",
    "CausalConvWithState",
    "Conv",
    "ConvInteger",
    "ConvTranspose",
    "DynamicQuantizeLSTM",
    "DynamicQuantizeMatMul",
    "Einsum",
    "FusedConv",
    "FusedGemm",
    "FusedMatMul",
    "GRU",
    "Gemm",
    "LSTM",
    "LinearAttention",
    "MatMul",
    "MatMulInteger",
    "MatMulIntegerToFloat",
    "QGemm",
    "QLinearConv",
    "QLinearMatMul",
    "RNN",
    "unspool.LSTM",
];

/// Their names.
pub(crate) fn find(graph: &GraphProto) -> HashSet<&str> {
    let mut names = HashSet::new();
    add_names(graph, &mut names);
    names
}

fn add_names<'g>(graph: &'g GraphProto, names: &mut HashSet<&'g str>) {
    for node in graph.node.iter().rev() {
        let is_read = node.output.iter().any(|name| names.contains(name.as_str()));
        let hands_on_elements = !["Shape", "Size"].contains(&node.op_type.as_str());
        if has_layer(node) || is_read && hands_on_elements {
            let inputs = node.input.iter().filter(|name| !name.is_empty());
            names.extend(inputs.map(String::as_str));
            for block in blocks(node) {
                names.extend(block.output.iter().map(|info| info.name.as_str()));
                add_names(block, names);
            }
        }
    }
}

fn has_layer(node: &NodeProto) -> bool {
    LAYERS.contains(&node.op_type.as_str())
        || blocks(node).flat_map(|block| &block.node).any(has_layer)
}
