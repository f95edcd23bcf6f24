//! Files in the less usual forms: with functions, out of order, in bfloat16, or without ranks.

use unspool::{Batching, Device, ErrorKind, ExportOptions, Model, Session, Tensor};
use unspool_onnx_proto::{
    DataType, FunctionProto, GraphProto, ModelProto, OperatorSetId, TensorProto,
};

use crate::operators::Case;
use crate::support::onnx::{attribute, block, file, load};
use crate::support::{assert_refused, check_everywhere, devices, floats, named, run};

fn own_domain() -> OperatorSetId {
    OperatorSetId {
        domain: Some("own".into()),
        version: 1,
    }
}

/// A function in the domain `own`.
fn function(name: &str, body: GraphProto) -> FunctionProto {
    FunctionProto {
        name: name.into(),
        domain: "own".into(),
        input: body.input.into_iter().map(|info| info.name).collect(),
        output: body.output.into_iter().map(|info| info.name).collect(),
        node: body.node,
        opset_import: vec![
            OperatorSetId {
                domain: Some(String::new()),
                version: 17,
            },
            own_domain(),
        ],
        ..FunctionProto::default()
    }
}

fn calling(
    first: &str,
    functions: impl IntoIterator<Item = FunctionProto>,
) -> unspool::Result<Model> {
    load(&ModelProto {
        functions: functions.into_iter().collect(),
        ..file(
            17,
            block("x:float32[n]", &format!("y = own.{first}(x)"), "y", &[]),
            &[],
        )
    })
}

pub fn nested_functions() -> Case {
    // Each uses the names of its caller for other things.
    let leaky = block(
        "x high",
        "y = LeakyRelu(x) alpha=$slope\nz = Clip(y,,high)",
        "z y",
        &[],
    );
    let leaky = FunctionProto {
        defaults: vec![attribute("slope=0.25")],
        ..function("Leaky", leaky)
    };
    let sides = [
        block("", "z = own.Leaky(y) slope=$steep", "z", &[]),
        block("", "z = Abs(y)", "z", &[]),
    ];
    let outer = block(
        "y c",
        "z0 = If(c) then_branch=@0 else_branch=@1\nx = Add(z0,y)",
        "x",
        &sides,
    );
    let nodes = "
        y0 = own.Leaky(x)
        y1,y2 = own.Leaky(x,high) slope=0.5
        y3 = own.Outer(x,c) steep=3.0";
    let mut case = Case::new(
        17,
        "x:float32[n] c:bool[]",
        nodes,
        &[("high", Tensor::scalar(0.3_f32))],
    );
    case.file.functions = vec![leaky, function("Outer", outer)];
    case
}

#[test]
fn functions_nest_and_take_attributes_and_optional_inputs() {
    nested_functions()
        .lengths(&[3, 5, 4, 1, 6])
        .check_against(|inputs| {
            let each = |function: &dyn Fn(f32) -> f32| {
                inputs["x"].to_vec().into_iter().map(function).collect()
            };
            let leaky = |x: f32, slope: f32| if x < 0.0 { x * slope } else { x };
            let is_taken = inputs["c"].to_vec::<bool>()[0];
            named([
                ("y0", each(&|x| leaky(x, 0.25))),
                ("y1", each(&|x| leaky(x, 0.5).min(0.3))),
                ("y2", each(&|x| leaky(x, 0.5))),
                (
                    "y3",
                    each(&|x| x + if is_taken { leaky(x, 3.0) } else { x.abs() }),
                ),
            ])
        });
}

#[test]
fn functions_that_recur_or_grow_past_the_limits_are_refused() {
    let body = |nodes: &str| block("x", nodes, "y", &[]);
    let circle = [
        function("A", body("y = own.B(x)")),
        function("B", body("y = own.A(x)")),
    ];
    assert_refused(calling("A", circle), &["function 'A' calls itself"]);

    let chain = |depth: usize, calls: &'static str| {
        (0..depth).map(move |at| {
            let next = if at + 1 < depth {
                format!("own.F{}", at + 1)
            } else {
                "Neg".into()
            };
            function(&format!("F{at}"), body(&calls.replace("NEXT", &next)))
        })
    };
    let model = calling("F0", chain(30, "y = NEXT(x)")).unwrap();
    assert_eq!(
        run(&model, &Device::cpu(), &named([("x", floats(&[2.0]))])).unwrap()["y"],
        floats(&[-2.0])
    );
    assert_refused(
        calling("F0", chain(31, "y = NEXT(x)")),
        &["deeper than the limit of 30"],
    );
    let doubling = calling("F0", chain(29, "z = NEXT(x)\ny = NEXT(z)"));
    assert_eq!(doubling.as_ref().unwrap_err().kind(), ErrorKind::Limit);
    assert_refused(doubling, &["limit of 1000000 nodes"]);
    assert_refused(
        calling("A", [function("A", body("y = Twist(x)"))]),
        &["Twist (first at node 'y/y')"],
    );
}

#[test]
fn nodes_may_be_out_of_order_but_not_in_a_cycle() {
    let sides = [
        block("", "z = Neg(inner)\ninner = Mul(late,x)", "z", &[]),
        block("", "", "x", &[]),
    ];
    let nodes = "y = If(c) then_branch=@0 else_branch=@1\nlate = Add(early,x)\nearly = Abs(x)";
    let model = load(&file(
        17,
        block("x:float32[n] c:bool[]", nodes, "y", &sides),
        &[],
    ))
    .unwrap();
    let inputs = named([("x", floats(&[3.0, -1.0])), ("c", Tensor::scalar(true))]);
    assert_eq!(
        check_everywhere(&model, &inputs)["y"],
        floats(&[-18.0, 0.0])
    );

    let nodes = "y = Neg(a)\na = Add(x,b)\nb = Abs(a)";
    assert_refused(
        load(&file(17, block("x:float32[n]", nodes, "y", &[]), &[])),
        &["Add node 'a'", "cycle"],
    );
}

#[test]
fn bfloat16_is_rounded_at_casts_and_at_the_models_edges() {
    let nodes = "narrow = Cast(x) to=16\ny0 = Cast(narrow) to=1\nw32 = Cast(w) to=1\ny1 = Mul(h,w)";
    let mut graph = block(
        "x:float32[n] h:bfloat16[1]",
        nodes,
        "y0 y1:bfloat16[1] w32",
        &[],
    );
    graph.initializer.push(TensorProto {
        name: "w".into(),
        dims: vec![1],
        data_type: DataType::Bfloat16.into(),
        int32_data: vec![0xc041],
        ..TensorProto::default()
    });
    let model = load(&file(17, graph, &[])).unwrap();
    // Two ties, which go to the even neighbour, a number just past one, and an overflow.
    let x = floats(&[257.0, 259.0, -257.01, 3.4e38, 1e-30]);
    let outputs = check_everywhere(&model, &named([("x", x), ("h", floats(&[100.1]))]));
    let tiny = f32::from_bits(0x0da2_0000);
    assert_eq!(
        outputs["y0"],
        floats(&[256.0, 260.0, -258.0, f32::INFINITY, tiny])
    );
    assert_eq!(outputs["w32"], floats(&[-3.015_625]));
    assert_eq!(outputs["y1"], floats(&[-302.0]));
}

#[test]
fn an_input_with_no_rank_is_prepared_for_each_that_is_seen() {
    let nodes = "sum = Add(x,z)\ny = ReduceMax(sum) axes=[-1] keepdims=0";
    let model = load(&file(
        17,
        block(
            "x:float32[...] z:float32[...]",
            nodes,
            "y:float32[...]",
            &[],
        ),
        &[],
    ))
    .unwrap();
    assert_eq!(model.inputs()[0].to_string(), "x: float32[...]");
    let inputs = |shape: &[usize]| {
        named([
            ("x", floats(&[1.0, 5.0, 3.0, 2.0]).reshape(shape).unwrap()),
            ("z", Tensor::scalar(1.0_f32)),
        ])
    };
    for device in devices() {
        let mut session = Session::new(&model, &device).unwrap();
        for _ in 0..2 {
            assert_eq!(
                session.run(inputs(&[4])).unwrap()["y"],
                Tensor::scalar(6.0_f32)
            );
            assert_eq!(
                session.run(inputs(&[2, 2])).unwrap()["y"],
                floats(&[6.0, 4.0])
            );
        }
        let scalars = ["x", "z"].map(|name| (name, Tensor::scalar(1.0_f32)));
        assert_refused(session.run(scalars), &["ReduceMax node 'y'", "0 axes"]);
    }

    let half = model.with_rank("x", 2).unwrap();
    assert_refused(
        model.to_onnx(&ExportOptions::new()),
        &["input 'x' has no declared rank", "with_rank"],
    );
    assert_refused(
        half.batch(Batching::new()),
        &["input 'z' has no declared rank"],
    );
    assert_refused(
        run(&half, &Device::cpu(), &inputs(&[4])),
        &["input 'x'", "[4]"],
    );
    assert_refused(model.with_rank("x", usize::MAX), &["limit of 15"]);
    let whole = half.with_rank("z", 0).unwrap();
    assert_eq!(
        check_everywhere(&whole, &inputs(&[2, 2]))["y"],
        floats(&[6.0, 4.0])
    );
    whole.batch(Batching::new()).unwrap();
}
