//! What the IR says that an operator does with an axis is what its plain kernel does.

use std::collections::{BTreeSet, HashMap};

use fastrand::Rng;
use unspool::nn::{Conv1d, Pool, Recurrent};
use unspool::{Builder, DType, Tensor, Weights};
use unspool_ir::{AxisUse, Graph, Node, Op, ValueId};
use unspool_oracle::evaluate;

use crate::support::{graph, ints, random, recurrent};

/// Applies every kind of operator on tensors.
fn program(g: Builder, rng: &mut Rng) {
    let x = g.input("x", DType::F32, [2, 3, 4]);
    let mut constant = |shape: &[usize]| g.tensor(random(rng, shape));
    let indices = g.tensor(ints(&[0, 1, 1, 0, 1, 1]).reshape([2, 3]).unwrap());
    let product = |transpose_a, transpose_b, a, b| {
        let op = Op::MatMul {
            transpose_a,
            transpose_b,
        };
        unspool_ir::Draft::of(x).apply(op, &[a, b])
    };
    let conv = |taps: usize| {
        let weights = random(&mut Rng::with_seed(1), &[5, 3, taps]);
        Conv1d::load(&Weights::from_iter([("weight", weights)])).unwrap()
    };
    let layer = Recurrent::load(&recurrent::weights(4, 4, 3, &["_l0"])).unwrap();
    let all_indices = indices.unsqueeze(2).expand([2, 3, 4]);
    let results = [
        (x + constant(&[3, 1])).tanh(),
        x.gt(0).select(x, constant(&[4])),
        x.reshape([2, 12]),
        x.reshape([6, 1, 4]).squeeze(1),
        x.reshape([4, 3, 2]),
        x.permute([2, 0, 1]).unsqueeze(1).expand([2, 4, 5, 2, 3]),
        g.concat(1, &[x.reverse(2), x]),
        x.gather(1, indices),
        x.gather(1, 0),
        x.gather_along(2, indices.unsqueeze(2)),
        x.scatter(1, all_indices, -x),
        x.scatter(1, indices.unsqueeze(2), constant(&[2, 3, 1])),
        x.softmax(0).cumsum(1).sum(2),
        x.top_k(2, 2).0,
        product(false, false, x, constant(&[4, 5])),
        product(true, false, x, constant(&[1, 3, 5])),
        product(false, true, constant(&[5, 4]), x),
        conv(1).forward(x),
        conv(3).padding([1]).forward(x),
        Pool::max([2]).forward(x),
        layer.forward(x).output,
    ];
    g.output("all", results);
}

/// The positions of an axis in reverse order, but with the first twice and the last left out.
fn picked(tensor: &Tensor, axis: usize) -> Tensor {
    let size = tensor.shape()[axis] as i64;
    let order: Vec<_> = (0..size).map(|at| (size - 2 - at).max(0)).collect();
    evaluate(&Op::Gather(axis), &[tensor, &ints(&order)]).unwrap()[0].clone()
}

/// Checks that picking positions commutes with a node, on each axis of its result that some operand
/// keeps. Gives those axes.
fn check_kept(graph: &Graph, node: &Node, operands: &[Tensor], result: &Tensor) -> Vec<usize> {
    let mut kept = Vec::new();
    for to in 0..result.shape().len() {
        let mut changed = operands.to_vec();
        for (operand, tensor) in changed.iter_mut().enumerate() {
            let is_kept = |&axis: &usize| graph.axis_use(node, operand, axis) == AxisUse::Kept(to);
            if let Some(axis) = (0..tensor.shape().len()).find(is_kept) {
                *tensor = picked(tensor, axis);
                kept.push(to);
            }
        }
        if kept.contains(&to) {
            let got = evaluate(&node.op, &Vec::from_iter(&changed)).unwrap();
            assert_eq!(got[0], picked(result, to), "axis {to} of {node}");
        }
    }
    kept
}

#[test]
fn positions_that_are_kept_can_be_picked_before_an_operator_or_after_it() {
    let mut rng = Rng::with_seed(0);
    let graph = graph(|g| program(g, &mut rng));
    let constants = graph.constants().map(|(id, it)| (id, it.tensor.clone()));
    let mut values: HashMap<ValueId, Tensor> = constants.collect();
    values.insert(graph.body.params[0], random(&mut rng, &[2, 3, 4]));
    let mut found = BTreeSet::new();
    for node in &graph.body.nodes {
        if matches!(node.op, Op::Tuple(_)) {
            continue;
        }
        let operands: Vec<_> = node.inputs.iter().map(|id| values[id].clone()).collect();
        let results = evaluate(&node.op, &Vec::from_iter(&operands)).unwrap();
        for axis in check_kept(&graph, node, &operands, &results[0]) {
            found.insert(format!("{}:{axis}", node.op.name()));
        }
        values.extend(node.outputs.iter().copied().zip(results));
    }
    // Saying that nothing is kept would pass the check above.
    let expected = "\
        Add:0 Add:1 Add:2 Concat:0 Concat:1 Concat:2 Conv:0 Conv:2 CumSum:0 CumSum:2 Expand:0 \
        Expand:1 Expand:3 Expand:4 Gather:0 Gather:1 Gather:2 Gather:3 GatherAlong:0 \
        GatherAlong:1 GatherAlong:2 LSTM:1 Less:0 Less:1 Less:2 MatMul:0 MatMul:1 MatMul:2 \
        MaxPool:0 MaxPool:1 Neg:0 Neg:1 Neg:2 ReduceSum:0 ReduceSum:1 Reshape:0 Reshape:1 \
        Reshape:2 Scatter:0 Scatter:2 Select:0 Select:1 Select:2 Slice:0 Slice:1 Softmax:1 \
        Softmax:2 Squeeze:0 Squeeze:1 Squeeze:2 Tanh:0 Tanh:1 Tanh:2 TopK:0 TopK:1 Transpose:0 \
        Transpose:1 Transpose:2 Unsqueeze:0 Unsqueeze:1 Unsqueeze:2 Unsqueeze:3";
    assert_eq!(Vec::from_iter(found).join(" "), expected);
}
