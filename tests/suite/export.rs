//! The export's options, and the shape of the files that it writes.

use expect_test::expect;
use fastrand::Rng;
use unspool::nn::{Conv2d, Linear};
use unspool::{
    DType, Device, ExportOptions, Model, NamedTensors, OnnxRuntime, StateDictOptions, Tensor,
    Weights, WeightsAs, axes,
};
use unspool_ir::{Draft, Op, Reduction};
use unspool_onnx_proto::GraphProto;

use crate::support::{
    assert_close, assert_refused, check_export, floats, ints, named, onnx, random, recurrent, run,
};

fn exported(model: &Model, options: &ExportOptions) -> GraphProto {
    onnx::decode(&model.to_onnx(options).unwrap().to_bytes().unwrap())
}

fn signature(model: &Model, options: &ExportOptions) -> String {
    let text = model.to_onnx(options).unwrap().to_string();
    text.lines()
        .filter(|line| line.starts_with("input") || line.starts_with("output"))
        .collect::<Vec<_>>()
        .join("\n")
}

fn initializers(graph: &GraphProto) -> Vec<&str> {
    graph
        .initializer
        .iter()
        .map(|tensor| tensor.name.as_str())
        .collect()
}

fn weights() -> Weights {
    let shapes: [(_, &[usize]); 5] = [
        ("fc2.weight", &[2, 40]),
        ("fc1.weight", &[40, 12]),
        ("fc1.bias", &[40]),
        ("conv.weight", &[3, 3, 3, 3]),
        ("conv.bias", &[3]),
    ];
    let mut rng = Rng::with_seed(0);
    shapes
        .into_iter()
        .map(|(name, shape)| (name, random(&mut rng, shape)))
        .collect()
}

fn linear(name: &str) -> Linear {
    Linear::load(&weights().module(name)).unwrap()
}

/// From `x: [5, 3, 2, 2]` to `y: [5, 2]`.
fn perceptron() -> Model {
    Model::build(|g| {
        g.output(
            "y",
            linear("fc2").forward(
                linear("fc1")
                    .forward(g.input("x", DType::F32, [5, 3, 2, 2]).flatten(1, 3))
                    .relu(),
            ),
        )
    })
    .unwrap()
}

/// Inputs for the perceptron, and its outputs.
fn sample(name: &str) -> (NamedTensors, NamedTensors) {
    let x = random(&mut Rng::with_seed(1), &[5, 3, 2, 2]);
    (
        named([(name, x.clone())]),
        run(&perceptron(), &Device::reference(), &named([("x", x)])).unwrap(),
    )
}

#[test]
fn a_plain_model_is_clean_keeps_its_names_and_always_has_the_same_bytes() {
    let options = ExportOptions::new().dynamic_axis("x", 0, "batch");
    expect![[r#"
        opset 17, IR version 8
        initializer fc1.bias: float32[40]
        initializer fc1.weight: float32[40, 12]
        initializer fc2.weight: float32[2, 40]
        input x: float[batch, 3, 2, 2]
        constant_5 = Constant() value=int64[2] [0, 12]
        t_6 = Reshape(x, constant_5)
        t_8 = Gemm(t_6, fc1.weight, fc1.bias) transB=1
        t_9 = Relu(t_8)
        y = Gemm(t_9, fc2.weight) transB=1
        output y: float[batch, 2]
    "#]]
    .assert_eq(&perceptron().to_onnx(&options).unwrap().to_string());
    let bytes = || perceptron().to_onnx(&options).unwrap().to_bytes().unwrap();
    assert!((0..5).all(|_| bytes() == bytes()));
}

#[test]
fn each_layer_is_one_node_and_nothing_fixes_the_batch() {
    let model = Model::from_state_dict(
        &recurrent::weights(3, 2, 2, &["_l0", "_l1"]),
        &StateDictOptions::new(),
    )
    .unwrap();
    expect![[r#"
        opset 17, IR version 8
        initializer bias_ih_l0_folded: float32[1, 12]
        initializer bias_ih_l1_folded: float32[1, 12]
        initializer weight_hh_l0_folded: float32[1, 6, 2]
        initializer weight_hh_l1_folded: float32[1, 6, 2]
        initializer weight_ih_l0_folded: float32[1, 6, 2]
        initializer weight_ih_l1_folded: float32[1, 6, 2]
        input input: float[time, batch, 2]
        input lengths: int64[batch]
        constant_5 = Constant() value=int64[1] [2]
        t_1 = Cast(lengths) to=6
        t_2, t_3 = GRU(input, weight_ih_l0_folded, weight_hh_l0_folded, bias_ih_l0_folded, t_1) hidden_size=2 linear_before_reset=1
        t_4 = Transpose(t_2) perm=[0, 2, 1, 3]
        t_6 = Squeeze(t_4, constant_5)
        t_7 = Cast(lengths) to=6
        t_8, t_9 = GRU(t_6, weight_ih_l1_folded, weight_hh_l1_folded, bias_ih_l1_folded, t_7) hidden_size=2 linear_before_reset=1
        t_10 = Transpose(t_8) perm=[0, 2, 1, 3]
        output = Squeeze(t_10, constant_5)
        h_n = Concat(t_3, t_9) axis=0
        output output: float[time, batch, 2]
        output h_n: float[2, batch, 2]
    "#]].assert_eq(&model.to_onnx(&ExportOptions::new()).unwrap().to_string());
    let inputs_of_layer = |options| {
        exported(&model, &options)
            .node
            .into_iter()
            .find(|node| node.op_type == "GRU")
            .unwrap()
            .input
    };
    assert_eq!(
        inputs_of_layer(ExportOptions::new().lengths(false)).len(),
        4
    );
    assert_eq!(
        inputs_of_layer(ExportOptions::new().lengths(false).initial_state(true))[4],
        ""
    );
}

#[test]
fn a_model_built_at_one_size_runs_at_others() {
    let conv = Conv2d::load(&weights().module("conv")).unwrap();
    let at = |shape: [usize; 4]| {
        let built = Model::build(|g| {
            let y = conv.forward(g.input("input_1", DType::F32, shape));
            let flat = y.flatten(1, 3);
            g.output("y", y);
            g.output(
                "flat",
                g.concat(1, &[flat, g.zeros(DType::F32, flat.sizes())]),
            );
        });
        built.unwrap()
    };
    let options = ExportOptions::new()
        .dynamic_axes("input_1", [0, 2, 3])
        .dynamic_axis("y", 1, "filters")
        .dynamic_axes("y", [-1]);
    expect![[r#"
        input input_1: float[input_1_dynamic_axes_1, 3, input_1_dynamic_axes_2, input_1_dynamic_axes_3]
        output y: float[input_1_dynamic_axes_1, filters, ?, y_dynamic_axes_2]
        output flat: float[input_1_dynamic_axes_1, ?]"#]]
    .assert_eq(&signature(&at([5, 3, 6, 6]), &options));
    assert!(
        at([5, 3, 6, 6])
            .to_onnx(&options)
            .unwrap()
            .warnings()
            .is_empty()
    );
    let inputs = named([("input_1", random(&mut Rng::with_seed(0), &[2, 3, 9, 4]))]);
    check_export(
        &at([5, 3, 6, 6]),
        &options,
        &inputs,
        &run(&at([2, 3, 9, 4]), &Device::reference(), &inputs).unwrap(),
    );
    assert!(
        signature(&at([5, 3, 6, 6]), &options.dim("input_1_dynamic_axes_2", 7))
            .contains("y: float[input_1_dynamic_axes_1, filters, 5, ")
    );
}

#[test]
fn dynamic_axes_that_make_no_sense_are_warnings_or_errors() {
    let export = |options| perceptron().to_onnx(&options);
    let warned = export(
        ExportOptions::new()
            .dynamic_axes("x", [0, -4])
            .dynamic_axes("z", [0, 1]),
    )
    .unwrap();
    expect![[r#"
        dynamic axis -4 of 'x' is given more than once; the first one counts
        dynamic axes are given for 'z', which is no input or output"#]]
    .assert_eq(&warned.warnings().join("\n"));
    assert_refused(
        export(ExportOptions::new().dynamic_axes("y", [2])),
        &["axis 2", "'y'", "out of range"],
    );
    assert_refused(
        export(ExportOptions::new().dynamic_axes("x", [0, 1])),
        &["axis 1 of 'x'", "cannot be dynamic"],
    );
    assert_refused(
        export(ExportOptions::new().dynamic_axes("x", [2, 3])),
        &["axis 2 of 'x'", "cannot be dynamic"],
    );
    assert_refused(export(ExportOptions::new().dim("batch", 2)), &["'batch'"]);
    assert_refused(
        export(ExportOptions::new().rename_parameter("fc3.bias", "b")),
        &["'fc3.bias'"],
    );
    assert_refused(
        export(ExportOptions::new().rename_output("y", "x")),
        &["both named 'x'"],
    );
}

#[test]
fn an_input_may_take_a_parameters_name() {
    let options = ExportOptions::new()
        .rename_input("x", "fc1.bias")
        .rename_parameter("fc2.weight", "a")
        .fold_constants(false);
    let graph = exported(&perceptron(), &options);
    assert!(
        initializers(&graph).is_sorted()
            && ["a", "fc1.bias_1"]
                .iter()
                .all(|name| initializers(&graph).contains(name))
    );
    let (inputs, expected) = sample("fc1.bias");
    check_export(&perceptron(), &options, &inputs, &expected);
}

#[test]
fn scalar_and_integer_parameters_keep_their_names() {
    let model = Model::build(|g| {
        let picked = g
            .input("x", DType::F32, [3])
            .gather(0, g.parameter("order", ints(&[2, 0])));
        g.output("y", picked * g.parameter("scale", Tensor::scalar(2.0_f32)));
    });
    let model = model.unwrap();
    assert_eq!(
        initializers(&exported(&model, &ExportOptions::new())),
        ["order", "scale"]
    );
    check_export(
        &model,
        &ExportOptions::new(),
        &named([("x", floats(&[1.0, 2.0, 3.0]))]),
        &named([("y", floats(&[6.0, 2.0]))]),
    );
}

#[test]
fn weights_can_be_inputs_or_go_to_a_data_file() {
    let (model, (inputs, expected)) = (perceptron(), sample("x"));
    let all: NamedTensors = inputs
        .clone()
        .into_iter()
        .chain(
            model
                .parameters()
                .into_iter()
                .map(|(name, x)| (name.into(), x.clone())),
        )
        .collect();
    let [left_out, listed] = [WeightsAs::Inputs, WeightsAs::InputsWithDefaults]
        .map(|place| ExportOptions::new().weights(place));
    assert!(!initializers(&exported(&model, &left_out)).contains(&"fc1.bias"));
    check_export(&model, &left_out, &all, &expected);
    check_export(&model, &listed, &inputs, &expected);
    let overridden = named([
        ("x", inputs["x"].clone()),
        ("fc2.weight", Tensor::zeros(DType::F32, [2, 40]).unwrap()),
    ]);
    check_export(
        &model,
        &listed,
        &overridden,
        &named([("y", Tensor::zeros(DType::F32, [5, 2]).unwrap())]),
    );

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.onnx");
    model
        .export(
            &path,
            &ExportOptions::new().weights(WeightsAs::ExternalData),
        )
        .unwrap();
    assert_eq!(
        folder
            .path()
            .join("model.onnx.data")
            .metadata()
            .unwrap()
            .len(),
        40 * 12 * 4
    );
    assert_close(
        &OnnxRuntime::load(&path)
            .unwrap()
            .run(inputs.iter())
            .unwrap(),
        &expected,
        "external data",
    );
    assert_close(
        &run(&Model::load(&path).unwrap(), &Device::cpu(), &inputs).unwrap(),
        &expected,
        "external data",
    );
}

#[test]
fn weights_past_two_gibibytes_must_go_to_a_data_file() {
    // Zeros that are never touched take no memory.
    let big = || Tensor::zeros(DType::F32, [300 << 20]).unwrap();
    let model = Model::build(|g| {
        g.output(
            "y",
            [big(), big()].map(|table| {
                g.parameter("w", table)
                    .gather(0, g.range(2) + g.tensor(ints(&[1])))
            }),
        )
    });
    assert_refused(
        model
            .unwrap()
            .to_onnx(&ExportOptions::new())
            .unwrap()
            .to_bytes(),
        &["external data"],
    );
}

#[test]
fn every_opset_runs_or_says_what_it_lacks() {
    let model = Model::build(|g| {
        let x = g.input("x", DType::F32, axes!["n", 3]);
        g.output(
            "y",
            (
                x.normalize(1e-5).max(0),
                x.sum(1),
                x.modulo(-0.3),
                x.reshape([x.size(1), x.size(0)]),
                x.gt(0).select(x.lt(0.5), x.lt(-0.5)),
            ),
        );
    });
    let (model, inputs) = (
        model.unwrap(),
        named([("x", random(&mut Rng::with_seed(0), &[2, 3]))]),
    );
    for opset in 13..=28 {
        check_export(
            &model,
            &ExportOptions::new().opset(opset),
            &inputs,
            &run(&model, &Device::reference(), &inputs).unwrap(),
        );
    }
    let header = |opset| {
        model
            .to_onnx(&ExportOptions::new().opset(opset))
            .map(|export| export.to_string().lines().next().unwrap().to_string())
    };
    assert_eq!(
        [13, 17, 19, 28].map(|opset| header(opset)
            .unwrap()
            .split(' ')
            .next_back()
            .unwrap()
            .to_string()),
        ["7", "8", "9", "14"]
    );
    [12, 29]
        .into_iter()
        .for_each(|opset| assert_refused(header(opset), &["13 to 28"]));
    let scatter = Model::build(|g| {
        let x = g.input("x", DType::I64, [2]);
        g.output(
            "y",
            Draft::of(x).apply(Op::Scatter(0, Some(Reduction::Max)), &[x; 3]),
        );
    });
    assert_refused(
        scatter.unwrap().to_onnx(&ExportOptions::new()),
        &["Scatter at", "opset 18"],
    );
}

#[test]
fn source_lines_and_folding_are_options() {
    let model = Model::build(|g| {
        g.output(
            "y",
            g.input("x", DType::F32, [2]) + g.constant(4.0_f32).sqrt(),
        )
    })
    .unwrap();
    let nodes = |options| {
        Vec::from_iter(
            exported(&model, &options)
                .node
                .into_iter()
                .filter(|node| node.op_type != "Constant")
                .map(|node| (node.op_type, node.doc_string.contains("export.rs:"))),
        )
    };
    assert_eq!(nodes(ExportOptions::new()), [("Add".into(), false)]);
    assert_eq!(
        nodes(
            ExportOptions::new()
                .fold_constants(false)
                .source_lines(true)
        ),
        [("Sqrt".into(), true), ("Add".into(), true)]
    );
}

#[test]
fn a_check_still_fails_in_onnx_runtime() {
    let model =
        Model::build(|g| g.output("y", g.input("x", DType::F32, ["n"]).chunks::<2>(0))).unwrap();
    let mut runtime = OnnxRuntime::new(&model.to_onnx(&ExportOptions::new()).unwrap()).unwrap();
    assert_refused(
        runtime.run([("x", floats(&[1.0; 3]))]),
        &["cannot be cut into 2 equal parts"],
    );
}
