//! Models that call other models.

use fastrand::Rng;
use unspool::{DType, Model, NamedTensors, Search, Session, Tensor, Var, axes, beam_search};

use crate::operators::{Case, check_alone_and_batched, integers};
use crate::support::onnx::{block, file, load};
use crate::support::{
    assert_close, assert_refused, check_everywhere, check_refused, devices, floats, ints, named,
    path, pytorch, random, scaled,
};

#[test]
fn an_encoder_and_a_decoder_from_two_files_are_one_beam_search() {
    let mut rng = Rng::with_seed(2);
    let [source, target, mix, head] =
        [[3, 4], [5, 4], [4, 4], [4, 5]].map(|shape| scaled(&mut rng, &shape, 2.0));
    // The files use one name for different weights.
    let nodes = "rows = Gather(table,source)\ny = ReduceMean(rows) axes=[0] keepdims=0";
    let encoder =
        load(&Case::new(17, "source:int64[n]", nodes, &[("table", source.clone())]).file).unwrap();
    let nodes = "
        row = Gather(table,token)
        mixed = MatMul(state,mix)
        sum = Add(row,mixed)
        y_state = Tanh(sum)
        y_logits = MatMul(y_state,head)";
    let constants = [
        ("table", target.clone()),
        ("mix", mix.clone()),
        ("head", head.clone()),
    ];
    let decoder = load(
        &Case::new(
            17,
            "state:float32[beam,4] token:int64[beam]",
            nodes,
            &constants,
        )
        .file,
    )
    .unwrap();

    let search = || Search::new(0, 1, 6).beam(3).best(2);
    let joined = Model::build(|g| {
        let start = encoder.call(g, [("source", g.input("source", DType::I64, ["n"]))])["y"];
        let found = beam_search(g, start, search(), |state, token| {
            let outputs = decoder.call(g, [("state", state), ("token", token)]);
            (outputs["y_state"], outputs["y_logits"])
        });
        g.output("tokens", found.tokens);
        g.output("scores", found.scores);
    })
    .unwrap();
    let by_hand = Model::build(|g| {
        let [source, target, mix, head] =
            [source, target, mix, head].map(|weights| g.tensor(weights));
        let start = source
            .gather(0, g.input("source", DType::I64, ["n"]))
            .mean(0);
        let found = beam_search(g, start, search(), |state: Var, token| {
            let state = (target.gather(0, token) + state.matmul(mix)).tanh();
            (state, state.matmul(head))
        });
        g.output("tokens", found.tokens);
        g.output("scores", found.scores);
    })
    .unwrap();
    let examples = [4, 1, 7].map(|length| named([("source", integers(&mut rng, &[length], 0..3))]));
    let mut reference = Session::new(&by_hand, &unspool::Device::reference()).unwrap();
    let expected: Vec<NamedTensors> = examples
        .iter()
        .map(|inputs| reference.run(inputs.iter()).unwrap())
        .collect();
    check_alone_and_batched(&joined, &examples, &expected, "joined");
}

#[test]
fn a_called_state_dict_takes_only_the_inputs_that_are_given() {
    let lstm = Model::load(path("tests/data/lstm.safetensors")).unwrap();
    let inputs = pytorch(&["input", "lengths"]);
    let model = Model::build(|g| {
        let x = g.input(
            "input",
            DType::F32,
            axes!["time", "batch", inputs["input"].shape()[2]],
        );
        let lengths = g.input("lengths", DType::I64, ["batch"]);
        g.output(
            "output",
            lstm.call(g, [("input", x), ("lengths", lengths)])["output"],
        );
    })
    .unwrap();
    let mut alone = Session::new(&lstm, &devices()[1]).unwrap();
    assert_close(
        &alone.run(inputs.iter()).unwrap(),
        &check_everywhere(&model, &inputs),
        "called",
    );
}

#[test]
fn a_call_gives_an_input_its_rank() {
    let inner = load(&file(
        17,
        block("x:float32[...]", "y = Softmax(x)", "y:float32[...]", &[]),
        &[],
    ))
    .unwrap();
    let model = Model::build(|g| {
        g.output(
            "y",
            inner.call(g, [("x", g.input("x", DType::F32, [1, 2]))])["y"],
        )
    })
    .unwrap();
    let x = floats(&[3.0, 3.0]).reshape([1, 2]).unwrap();
    assert_eq!(
        check_everywhere(&model, &named([("x", x)]))["y"].to_vec::<f32>(),
        [0.5, 0.5]
    );
}

#[test]
fn a_call_checks_its_inputs_as_a_session_does() {
    let inner = Model::build(|g| {
        g.output(
            "y",
            g.input("a", DType::F32, axes!["n", 2]).sum(1) + g.input("b", DType::F32, ["n"]),
        )
    })
    .unwrap();
    let calling = |given: &[(&str, Tensor)]| {
        Model::build(|g| {
            g.output(
                "y",
                inner.call(g, given.iter().map(|(name, x)| (name, g.tensor(x.clone()))))["y"],
            )
        })
    };
    let a = random(&mut Rng::with_seed(0), &[3, 2]);
    assert_refused(
        calling(&[("a", a.clone())]),
        &["composing.rs", "input 'b' is missing"],
    );
    assert_refused(calling(&[("c", a.clone())]), &["no input 'c'", "a, b"]);
    assert_refused(
        calling(&[("b", ints(&[1]))]),
        &["input 'b' to be float32[n]", "int64[1]"],
    );
    assert_refused(
        calling(&[("a", a.reshape([2, 3]).unwrap())]),
        &["float32[n, 2]", "float32[2, 3]"],
    );

    let open = Model::build(|g| {
        let given = [
            ("a", g.input("a", DType::F32, ["rows", "columns"])),
            ("b", g.input("b", DType::F32, ["count"])),
        ];
        g.output("y", inner.call(g, given)["y"]);
    })
    .unwrap();
    let inputs = |shape: [usize; 2], count: usize| {
        named([
            ("a", a.reshape(shape).unwrap()),
            ("b", floats(&vec![1.0; count])),
        ])
    };
    check_everywhere(&open, &inputs([3, 2], 3));
    check_refused(
        &open,
        &inputs([2, 3], 2),
        &["input 'a' to be float32[n, 2]"],
    );
    check_refused(
        &open,
        &inputs([3, 2], 1),
        &["'n' has another size in input 'b'"],
    );
}
