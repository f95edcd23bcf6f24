//! Attention, the operators with a state, lists and optionals.

use fastrand::Rng;
use unspool::{NamedTensors, Tensor};
use unspool_onnx_proto::{Attribute, AttributeKind};

use super::Case;
use crate::support::onnx::{block, load};
use crate::support::{check_everywhere, check_refused, floats, ints, named, random};

#[test]
fn attention_matches_onnx_runtime() {
    let mut rng = Rng::with_seed(1);
    let constants = [
        ("cos", random(&mut rng, &[16, 2])),
        ("sin", random(&mut rng, &[16, 2])),
    ];
    let inputs =
        "q:float32[1,n,24] k:float32[1,n,12] v:float32[1,n,6] mask:float32[n,n] at:int64[1,n]";
    let nodes = "
        y0 = Attention(q,k,v) q_num_heads=4 kv_num_heads=2 is_causal=1
        y1 = Attention(q,k,v,mask) q_num_heads=4 kv_num_heads=2 softcap=2.0 scale=0.7
        y2 = RotaryEmbedding(q,cos,sin,at) num_heads=4 rotary_embedding_dim=4 interleaved=1
        y3 = RotaryEmbedding(q,cos,sin,at) num_heads=6";
    Case::new(23, inputs, nodes, &constants).check();
    let inputs = "q:float32[1,2,2,4] past:float32[1,2,n,4]";
    Case::new(
        23,
        inputs,
        "y0,y1,y2 = Attention(q,q,q,,past,past) is_causal=1",
        &[],
    )
    .check();
}

/// The gated delta rule for 2 heads, with keys of 3, values of 2 and a decay for each key.
fn gated_delta(inputs: &NamedTensors) -> NamedTensors {
    let [q, k, v, mut state, decay, beta] =
        ["q", "k", "v", "s", "decay", "beta"].map(|name| inputs[name].to_vec::<f64>());
    let mut y = Vec::new();
    for step in 0..beta.len() {
        let (keys, head) = (step * 3, step % 2);
        for column in 0..2 {
            let at = |row: usize| (head * 3 + row) * 2 + column;
            (0..3).for_each(|row| state[at(row)] *= decay[keys + row].exp());
            let held: f64 = (0..3).map(|row| state[at(row)] * k[keys + row]).sum();
            let update = beta[step] * (v[step * 2 + column] - held);
            (0..3).for_each(|row| state[at(row)] += k[keys + row] * update);
            y.push(
                (0..3)
                    .map(|row| state[at(row)] * q[keys + row])
                    .sum::<f64>()
                    / 3_f64.sqrt(),
            );
        }
    }
    named([
        ("y0", Tensor::new([1, y.len() / 4, 4], y).unwrap()),
        ("y1", Tensor::new([1, 2, 3, 2], state).unwrap()),
    ])
}

#[test]
fn linear_attention_keeps_each_examples_own_state() {
    let inputs = "q:float32[1,n,6] k:float32[1,n,6] v:float32[1,n,4] s:float32[1,2,3,2] decay:float32[1,n,6] beta:float32[1,n,2]";
    let nodes = "y0,y1 = LinearAttention(q,k,v,s,decay,beta) q_num_heads=2 kv_num_heads=2";
    Case::new(27, inputs, nodes, &[])
        .lengths(&[5, 0, 8])
        .check_against(gated_delta);
}

#[test]
fn a_causal_convolution_hands_on_its_history() {
    let weights = random(&mut Rng::with_seed(1), &[2, 1, 3]);
    let nodes = "y0,y1 = CausalConvWithState(x,w,,past) dilation=2 activation=silu";
    let case = Case::new(
        29,
        "x:float32[1,2,n] past:float32[1,2,4]",
        nodes,
        &[("w", weights.clone())],
    );
    case.lengths(&[6, 0, 1]).check_against(|inputs| {
        let [x, past, weights] =
            [&inputs["x"], &inputs["past"], &weights].map(Tensor::to_vec::<f64>);
        let time = x.len() / 2;
        let mut y = Vec::new();
        let mut present = Vec::new();
        for channel in 0..2 {
            let joined = [&past[channel * 4..][..4], &x[channel * time..][..time]].concat();
            let sum = |t: usize| {
                (0..3)
                    .map(|tap| weights[channel * 3 + tap] * joined[t + 2 * tap])
                    .sum()
            };
            y.extend((0..time).map(sum).map(|z: f64| z / (1.0 + (-z).exp())));
            present.extend(&joined[time..]);
        }
        named([
            ("y0", Tensor::new([1, 2, time], y).unwrap()),
            ("y1", Tensor::new::<f64>([1, 2, 4], present).unwrap()),
        ])
    });
}

pub fn split_and_erased() -> Case {
    let constants = [
        ("three", Tensor::scalar(3_i64)),
        ("last", Tensor::scalar(-1_i64)),
        ("sizes", ints(&[1, 0, 3])),
    ];
    let nodes = "
        rows = SplitToSequence(x) keepdims=0
        fewer = SequenceErase(rows,at)
        fewest = SequenceErase(fewer)
        y0 = ConcatFromSequence(fewest) axis=1 new_axis=1
        threes = SplitToSequence(x,three)
        y1 = SequenceAt(threes,last)
        y2 = SequenceLength(threes)
        columns = SplitToSequence(x,sizes) axis=1
        some = SequenceErase(columns,at)
        y3 = ConcatFromSequence(some) axis=1";
    Case::new(17, "x:float32[n,4] at:int64[]", nodes, &constants)
}

#[test]
fn tensors_split_into_lists_that_lose_elements() {
    split_and_erased().check();

    let nodes = "pieces = SplitToSequence(x,sizes)\nrest = SequenceErase(pieces,at)\ny = ConcatFromSequence(rest) axis=0";
    let model =
        load(&Case::new(17, "x:float32[n] sizes:int64[m] at:int64[]", nodes, &[]).file).unwrap();
    let inputs = |sizes: &[i64], at: i64| {
        named([
            ("x", floats(&[1.0, 2.0, 3.0, 4.0])),
            ("sizes", ints(sizes)),
            ("at", Tensor::scalar(at)),
        ])
    };
    assert_eq!(
        check_everywhere(&model, &inputs(&[1, 2, 1], -2))["y"],
        floats(&[1.0, 4.0])
    );
    check_refused(&model, &inputs(&[1, 2], 0), &["do not add up"]);
    check_refused(
        &model,
        &inputs(&[1, 3], 2),
        &["SequenceErase", "out of range"],
    );
}

pub fn optional_state() -> Case {
    let sides = [
        block(
            "",
            "held = OptionalGetElement(state)\nsum = Add(held,row)",
            "sum",
            &[],
        ),
        block("", "first = Neg(row)", "first", &[]),
    ];
    let steps = "
        row = Gather(x,t)
        has = OptionalHasElement(state)
        next = If(has) then_branch=@0 else_branch=@1
        wrapped = Optional(next)";
    let body = block("t go state", steps, "go wrapped next", &sides);
    let nodes = "
        none = Optional()
        shape = Shape(x)
        time = Gather(shape,zero)
        last,y0 = Loop(time,,none) body=@0
        y1 = OptionalGetElement(last)";
    let mut case = Case::with_blocks(
        17,
        "x:float32[n,1]",
        nodes,
        &[("zero", Tensor::scalar(0_i64))],
        &[body],
    );
    let graph = case.file.graph.as_mut().unwrap();
    graph.node[0].attribute.push(Attribute {
        name: "type".into(),
        kind: AttributeKind::Type.into(),
        ty: graph.input[0].ty.clone().map(Box::new),
        ..Attribute::default()
    });
    case
}

#[test]
fn a_loop_may_start_from_an_empty_optional() {
    let case = optional_state();
    case.check_against(|inputs| {
        let x = inputs["x"].to_vec::<f32>();
        let sums = Vec::from_iter((0..x.len()).map(|at| x[1..=at].iter().sum::<f32>() - x[0]));
        named([
            ("y1", floats(&sums[x.len() - 1..])),
            ("y0", Tensor::new([x.len(), 1], sums).unwrap()),
        ])
    });
    let empty = named([("x", Tensor::new([0, 1], Vec::<f32>::new()).unwrap())]);
    check_refused(
        &load(&case.file).unwrap(),
        &empty,
        &["OptionalGetElement", "empty"],
    );
}
