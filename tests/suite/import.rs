//! ONNX files written by hand, in the forms that the operator tests do not have.

use fastrand::Rng;
use prost::Message;
use unspool::{Batching, DType, Device, NamedTensors, OnnxRuntime, Session, Tensor};
use unspool_onnx_proto::{ModelProto, OperatorSetId};

use crate::support::onnx::{block, file, load};
use crate::support::{
    assert_close, assert_refused, check_devices, check_everywhere, check_refused, floats, ints,
    named, random, run,
};

/// Checks a file on both devices and through an export against what ONNX Runtime makes of the file itself.
#[track_caller]
pub fn check_file(file: &ModelProto, inputs: &NamedTensors) {
    let saved = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(saved.path(), file.encode_to_vec()).unwrap();
    let expected = OnnxRuntime::load(saved.path())
        .unwrap()
        .run(inputs.iter())
        .unwrap();
    assert_close(
        &check_everywhere(&load(file).unwrap(), inputs),
        &expected,
        "the file in ONNX Runtime",
    );
}

/// One float input `x` of this shape, and the output `y`.
#[track_caller]
fn check_nodes(opset: i64, shape: &[usize], nodes: &str, constants: &[(&str, Tensor)]) {
    let axes: Vec<_> = (0..shape.len()).map(|axis| format!("d{axis}")).collect();
    let graph = block(&format!("x:float32[{}]", axes.join(",")), nodes, "y", &[]);
    check_file(
        &file(opset, graph, constants),
        &named([("x", random(&mut Rng::with_seed(0), shape))]),
    );
}

fn weights(shape: &[usize]) -> Tensor {
    random(&mut Rng::with_seed(shape.len() as u64), shape)
}

#[test]
fn older_opsets_have_attributes_where_newer_ones_have_inputs() {
    let nodes = "a = Slice(x) starts=[1,-3] ends=[9223372036854775807,-1] axes=[0,2]
        b = Pad(a) pads=[0,1,0,1,0,2] value=0.5
        c,d = Split(b) axis=2 split=[1,3]
        e = Clip(d) min=-0.5
        f = Softmax(e) axis=1
        g,h = TopK(f) k=2
        i = ReduceSum(g) axes=[1]
        j = Squeeze(i) axes=[1]
        k = Dropout(j) ratio=0.5
        y = Unsqueeze(k) axes=[0,3]";
    check_nodes(7, &[3, 2, 4], nodes, &[]);
}

#[test]
fn shapes_computed_in_the_graph_follow_the_input() {
    let nodes = "s = Shape(x)
        n = Gather(s,zero)
        u = Unsqueeze(n,first)
        t = Concat(rest,u) axis=0
        r = Reshape(x,t)
        z = ConstantOfShape(u)
        w = Add(r,z)
        v = Slice(w,rest,far,first,rest)
        y = Tile(v,s)";
    check_nodes(
        13,
        &[3, 2],
        nodes,
        &[
            ("zero", Tensor::scalar(0_i64)),
            ("first", ints(&[0])),
            ("rest", ints(&[-1])),
            ("far", ints(&[i64::MIN])),
        ],
    );
}

#[test]
fn windows_follow_the_input_in_every_padding_mode() {
    let constants = [("w", weights(&[4, 2, 3, 2])), ("b", weights(&[4]))];
    for shape in [[2, 4, 7, 6], [1, 4, 8, 5]] {
        for node in [
            "Conv(x,w,b) group=2 auto_pad=SAME_LOWER strides=[2,1]",
            "ConvTranspose(x,w,b) group=2 strides=[2,3] dilations=[2,1] pads=[1,0,2,1] output_padding=[1,2]",
            "ConvTranspose(x,w) strides=[2,2] auto_pad=SAME_UPPER",
            "MaxPool(x) kernel_shape=[3,2] strides=[2,2] pads=[1,0,1,0] ceil_mode=1",
            "AveragePool(x) kernel_shape=[3,2] strides=[2,2] pads=[1,1,1,1] ceil_mode=1 count_include_pad=1",
            "AveragePool(x) kernel_shape=[3,3] strides=[2,1] auto_pad=SAME_UPPER",
        ] {
            check_nodes(17, &shape, &format!("y = {node}"), &constants);
        }
    }
}

#[test]
fn einsum_takes_several_operands_diagonals_and_an_ellipsis() {
    check_nodes(
        17,
        &[2, 3, 3],
        "y = Einsum(x,w,x) equation=...ii,ij,...kj->k...",
        &[("w", weights(&[3, 3]))],
    );
    check_nodes(17, &[2, 3], "y = Einsum(x,x) equation=ca,ba", &[]);
}

#[test]
fn recurrent_options_are_read_as_onnx_runtime_reads_them() {
    let constants = [
        ("w", weights(&[2, 8, 3])),
        ("r", weights(&[2, 8, 2])),
        ("b", weights(&[2, 16])),
        ("p", weights(&[2, 6])),
        ("n", ints(&[1, 4]).cast(DType::I32)),
    ];
    let options = "activations=[hardsigmoid,TANH,LeakyRelu,Sigmoid,ScaledTanh,Elu] activation_alpha=[0.3,0.1,0.9,0.7] activation_beta=[0.4,1.2]";
    check_nodes(
        14,
        &[4, 2, 3],
        &format!(
            "y = LSTM(x,w,r,b,n,,,p) hidden_size=2 direction=bidirectional clip=0.8 input_forget=1 {options}"
        ),
        &constants,
    );
}

#[test]
fn recurrent_weights_may_be_inputs_with_defaults() {
    let graph = block(
        "x:float32[t,n,3] w:float32[1,6,3]",
        "r = Tanh(raw)\n,y = GRU(x,w,r) hidden_size=2 direction=reverse",
        "y",
        &[],
    );
    let (file, x) = (
        file(
            14,
            graph,
            &[("w", weights(&[1, 6, 3])), ("raw", weights(&[1, 6, 2]))],
        ),
        weights(&[4, 2, 3]),
    );
    check_file(&file, &named([("x", x.clone())]));
    let overridden = named([("x", x), ("w", weights(&[18]).reshape([1, 6, 3]).unwrap())]);
    check_file(&file, &overridden);
    assert_refused(
        run(
            &load(&ModelProto {
                ir_version: 3,
                ..file
            })
            .unwrap(),
            &Device::cpu(),
            &overridden,
        ),
        &["no input 'w'"],
    );
}

#[test]
fn declared_shapes_and_labels_are_only_hints() {
    let graph = block(
        "a:float32[n] b:float32[n] c:float32[-1]",
        "y = Concat(a,b,c) axis=0",
        "y:float32[n,7]",
        &[],
    );
    let mut file = file(17, graph, &[]);
    file.opset_import.push(OperatorSetId {
        domain: Some("com.example".into()),
        version: 99,
    });
    let outputs = check_everywhere(
        &load(&file).unwrap(),
        &named([
            ("a", floats(&[1.0])),
            ("b", floats(&[2.0, 3.0])),
            ("c", floats(&[])),
        ]),
    );
    assert_eq!(outputs["y"], floats(&[1.0, 2.0, 3.0]));
}

#[test]
fn branches_may_differ_in_rank_reuse_names_and_be_invalid_when_not_taken() {
    let sides = [
        block("", "t = Squeeze(x,first)", "t", &[]),
        block("", "t = Neg(x)", "t", &[]),
        block("", "t = MatMul(x,w)", "t", &[]),
    ];
    let nodes = "s = Size(x)\nc = Equal(s,two)\nv = If(c) then_branch=@0 else_branch=@1\nm = Softmax(v) axis=0
        n = Less(s,two)\ny = If(n) then_branch=@2 else_branch=@1";
    let constants = [
        ("first", ints(&[0])),
        ("two", Tensor::scalar(2_i64)),
        ("w", weights(&[5, 5])),
    ];
    let model = load(&file(
        17,
        block("x:float32[n,2]", nodes, "m:float32[a,b] y", &sides),
        &constants,
    ))
    .unwrap();
    let shape = |rows| {
        check_devices(&model, &named([("x", weights(&[rows, 2]))]))["m"]
            .shape()
            .to_vec()
    };
    assert_eq!([shape(1), shape(3)], [vec![2], vec![3, 2]]);
    check_everywhere(&model, &named([("x", weights(&[3, 2]))]));
    check_refused(
        &model,
        &named([("x", weights(&[0, 2]))]),
        &["MatMul node 't'", "5"],
    );
}

#[test]
fn a_loop_without_a_condition_ignores_its_bodys() {
    let body = block("i go v", "stop = Not(go)\nw = Add(v,v)", "stop w v", &[]);
    let model = load(&file(
        17,
        block(
            "x:float32[2] n:int64[1]",
            "y,rows = Loop(n,,x) body=@0",
            "y rows",
            &[body],
        ),
        &[],
    ))
    .unwrap();
    let outputs = |count| {
        check_everywhere(
            &model,
            &named([("x", floats(&[1.0, 2.0])), ("n", ints(&[count]))]),
        )
    };
    assert_eq!(
        (&outputs(3)["y"], outputs(0)["rows"].shape()),
        (&floats(&[8.0, 16.0]), &[0, 2][..])
    );
}

#[test]
fn a_scan_follows_its_axes_and_directions() {
    let body = block(
        "s:float32[3] a:float32[3] b:float32[3]",
        "p = Mul(s,a)\nt = Add(p,b)\nu = Identity(t)",
        "t:float32[3] u:float32[3] p:float32[3]",
        &[],
    );
    let nodes = "z = Transpose(x)\ns,u,p = Scan(first,x,z) body=@0 num_scan_inputs=2 scan_input_axes=[0,-1] scan_input_directions=[1,0] scan_output_axes=[1,0] scan_output_directions=[0,1]";
    check_file(
        &file(
            17,
            block("x:float32[t,3]", nodes, "s u p", &[body]),
            &[("first", weights(&[3]))],
        ),
        &named([("x", weights(&[4, 3]))]),
    );
}

fn list_of_prefixes(body: &str, after: &str) -> ModelProto {
    let mut body = block(
        "i:int64[] go:bool[] list",
        &format!("e = Unsqueeze(i,first)\npart = Slice(x,first,e)\non = Identity(go)\n{body}"),
        "on:bool[] longer",
        &[],
    );
    // ONNX Runtime infers the list's type.
    body.input[2].ty = None;
    let nodes = format!(
        "start = SequenceConstruct(x)\nn = Size(x)\nall = Loop(n,yes,start) body=@0\n{after}"
    );
    let constants = [
        ("first", ints(&[0])),
        ("yes", Tensor::scalar(true)),
        ("back", Tensor::scalar(-1_i64)),
    ];
    file(
        17,
        block("x:float32[time]", &nodes, "y", &[body]),
        &constants,
    )
}

#[test]
fn lists_may_hold_tensors_of_different_shapes() {
    let sequences = [
        floats(&[1.0, 2.0, 3.0, 4.0]),
        floats(&[]),
        floats(&[5.0, 6.0]),
    ];
    for body in [
        "longer = SequenceInsert(list,part)",
        "longer = SequenceInsert(list,part,back)",
        "last = SequenceAt(list,back)\nlonger = SequenceInsert(list,last)",
    ] {
        for after in [
            "y = ConcatFromSequence(all) axis=0",
            "y = SequenceAt(all,back)",
            "y = SequenceLength(all)",
        ] {
            let file = list_of_prefixes(body, after);
            check_file(&file, &named([("x", sequences[0].clone())]));
            let one = load(&file).unwrap();
            let batched = Session::new(
                &one.batch(Batching::new().ragged("time")).unwrap(),
                &Device::cpu(),
            )
            .unwrap()
            .run_sequences(&sequences);
            assert_eq!(
                batched.unwrap(),
                sequences
                    .clone()
                    .map(|x| run(&one, &Device::cpu(), &named([("x", x)])).unwrap())
            );
        }
    }
    let stacked = load(&list_of_prefixes(
        "longer = SequenceInsert(list,part)",
        "y = ConcatFromSequence(all) axis=0 new_axis=1",
    ))
    .unwrap();
    check_refused(&stacked, &named([("x", sequences[0].clone())]), &["shape"]);
}

#[test]
fn what_is_not_supported_is_listed_in_one_error() {
    let inner = block("", "t = Twist(x)", "t", &[]);
    let nodes = "a = Wobble(x)\nb = If(x) then_branch=@0 else_branch=@0\nc = Wobble(x)\ny = Det(x)";
    assert_refused(
        load(&file(17, block("x:float32[1]", nodes, "y", &[inner]), &[])),
        &[
            "Det (first at node 'y'), Twist (first at node 't'), Wobble (first at node 'a')",
            "extract_model",
        ],
    );
    let one = |opset, node| load(&file(opset, block("x:float32[1]", node, "y", &[]), &[]));
    assert_refused(
        one(6, "y = Add(x,x) broadcast=1"),
        &["Add", "opset 6", "version_converter"],
    );
    assert_refused(one(30, "y = Neg(x)"), &["opset 30"]);
    assert_refused(one(17, "y = Cast(x) to=12"), &["Cast node 'y'", "uint32"]);
    assert_refused(one(17, "y = Add(x,ghost)"), &["Add node 'y'", "'ghost'"]);
}
