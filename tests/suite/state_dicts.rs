//! State dicts that hold more than plain weights.

use std::collections::BTreeMap;

use unspool::nn::{Conv2d, Linear, LstmCell};
use unspool::{
    DType, Device, ExportOptions, Model, StateDictOptions, Tensor, Weights, for_bindings,
};

use crate::support::{
    assert_close, assert_refused, check_export, floats, named, path, pytorch, random, run,
};

type Tensors = BTreeMap<String, Tensor>;
/// Stores a weight of this name in another form.
type Form = fn(&str, &Tensor) -> Vec<(String, Tensor)>;

/// A module that PyTorch wrote.
fn module(name: &str) -> Tensors {
    let all = Weights::load(path("tests/data/modules.safetensors")).unwrap();
    let own = all.module(name);
    own.names()
        .map(|name| (name.into(), own.get(name).unwrap()))
        .collect()
}

fn mapped(tensor: &Tensor, function: impl Fn(usize, f32) -> f32) -> Tensor {
    let values = tensor.to_vec().into_iter().enumerate();
    Tensor::new(
        tensor.shape(),
        values.map(|(at, value)| function(at, value)).collect(),
    )
    .unwrap()
}

fn stale(weight: &Tensor) -> Tensor {
    mapped(weight, |at, value| value * (at % 2 * 2) as f32)
}

fn dropped(name: &str, weight: &Tensor) -> Vec<(String, Tensor)> {
    vec![
        (format!("{name}_raw"), weight.clone()),
        (name.into(), stale(weight)),
    ]
}

/// The mask holds powers of two, so that the product is PyTorch's weight and neither factor is.
fn masked(name: &str, weight: &Tensor) -> Vec<(String, Tensor)> {
    let factor = |at: usize| [1.0, 0.5, 4.0][at % 3];
    vec![
        (
            format!("{name}_orig"),
            mapped(weight, |at, value| value / factor(at)),
        ),
        (format!("{name}_mask"), mapped(weight, |at, _| factor(at))),
    ]
}

/// The `g` and `v` of `weight_norm(dim=axis)`, where each slice of `v` has a scale of its own.
fn magnitude_and_direction(weight: &Tensor, axis: Option<usize>) -> [Tensor; 2] {
    let shape = weight.shape();
    let slice_of = |at: usize| {
        axis.map_or(0, |axis| {
            at / shape[axis + 1..].iter().product::<usize>() % shape[axis]
        })
    };
    let kept = axis.map_or(vec![], |axis| {
        Vec::from_iter((0..shape.len()).map(|own| if own == axis { shape[own] } else { 1 }))
    });
    let mut squares = vec![0.0; kept.iter().product()];
    for (at, value) in weight.to_vec::<f64>().into_iter().enumerate() {
        squares[slice_of(at)] += value * value;
    }
    [
        Tensor::new(kept, squares.into_iter().map(f64::sqrt).collect()).unwrap(),
        mapped(weight, |at, value| value * (2 + slice_of(at)) as f32),
    ]
}

fn normed(name: &str, weight: &Tensor, axis: Option<usize>) -> Vec<(String, Tensor)> {
    let [g, v] = magnitude_and_direction(weight, axis);
    vec![(format!("{name}_g"), g), (format!("{name}_v"), v)]
}

fn parametrized(name: &str, weight: &Tensor) -> Vec<(String, Tensor)> {
    let names = [0, 1].map(|index| format!("parametrizations.{name}.original{index}"));
    names
        .into_iter()
        .zip(magnitude_and_direction(weight, Some(0)))
        .collect()
}

const FORMS: [Form; 8] = [
    dropped,
    |name, weight| vec![(format!("{name}_raw"), weight.clone())],
    masked,
    |name, weight| normed(name, weight, Some(0)),
    |name, weight| normed(name, weight, Some(weight.shape().len() - 1)),
    |name, weight| normed(name, weight, None),
    parametrized,
    |name, weight| {
        let [g, v] = magnitude_and_direction(weight, Some(0));
        let mut stored = masked(&format!("{name}_v"), &v);
        stored.extend([(format!("{name}_g"), g), (name.into(), stale(weight))]);
        stored
    },
];

fn in_form(tensors: &Tensors, form: Form) -> Tensors {
    tensors
        .iter()
        .flat_map(|(name, weight)| form(name, weight))
        .collect()
}

fn under(prefix: &str, tensors: Tensors) -> impl Iterator<Item = (String, Tensor)> {
    tensors
        .into_iter()
        .map(move |(name, tensor)| (format!("{prefix}{name}"), tensor))
}

fn load(tensors: impl IntoIterator<Item = (String, Tensor)>) -> unspool::Result<Model> {
    Model::from_state_dict(&Weights::from_iter(tensors), &StateDictOptions::new())
}

#[track_caller]
fn check_lstm(model: &Model) {
    let inputs = pytorch(&["input", "lengths", "h0", "c0"]);
    let expected = pytorch(&["output", "h_n", "c_n"]);
    assert_close(
        &run(model, &Device::cpu(), &inputs).unwrap(),
        &expected,
        "CPU",
    );
    let options = ExportOptions::new().initial_state(true);
    check_export(model, &options, &inputs, &expected);
    assert_eq!(model.to_onnx(&options).unwrap().warnings(), [""; 0]);
}

#[test]
fn a_recurrent_module_in_each_form_gives_what_pytorch_gives() {
    for (index, form) in FORMS.into_iter().enumerate() {
        let prefix = ["", "encoder.rnn."][index % 2];
        check_lstm(&load(under(prefix, in_form(&module("lstm"), form))).unwrap());
    }
}

#[test]
fn raw_weights_are_found_on_a_wrapper() {
    let mut tensors = Tensors::from_iter(under("rnn.module.", module("lstm")));
    for name in ["weight_hh_l0", "weight_hh_l1_reverse"] {
        let weight = tensors.remove(&format!("rnn.module.{name}")).unwrap();
        tensors.insert(format!("rnn.{name}_raw"), weight);
    }
    tensors.insert(
        "rnn.module.weight_hh_l0".into(),
        stale(&tensors["rnn.weight_hh_l0_raw"]),
    );
    let (weights, options) = (Weights::from_iter(tensors), StateDictOptions::new());
    for options in [
        options.clone(),
        options.clone().prefix("rnn"),
        options.prefix("rnn.module"),
    ] {
        check_lstm(&Model::from_state_dict(&weights, &options).unwrap());
    }
}

#[test]
fn other_layers_in_each_form_give_what_pytorch_gives() {
    let given = pytorch(&["image", "input", "h", "c"]);
    let expected = pytorch(&["linear", "conv2d", "lstm_cell.0", "lstm_cell.1"]);
    for (index, form) in FORMS.into_iter().enumerate() {
        let of = |name| Weights::from_iter(in_form(&module(name), form));
        let linear = Linear::load(&of("linear")).unwrap();
        let conv = Conv2d::load(&of("conv2d")).unwrap();
        let conv = conv
            .stride([2, 1])
            .padding([1, 2])
            .dilation([1, 2])
            .groups(2);
        let cell = LstmCell::load(&of("lstm_cell")).unwrap();
        let model = Model::build(|g| {
            let [image, x, h, c] =
                ["image", "input", "h", "c"].map(|name| g.tensor(given[name].clone()));
            g.output("linear", linear.forward(image));
            g.output("conv2d", conv.forward(image));
            g.output("lstm_cell", cell.step((h, c), x.gather(0, 0)));
        });
        let outputs = run(&model.unwrap(), &Device::cpu(), &named([])).unwrap();
        assert_close(&outputs, &expected, format_args!("form {index}"));
    }
}

#[test]
fn a_pruned_weight_counts_as_zero() {
    let row = |values: [f32; 3]| floats(&values).reshape([1, 3]).unwrap();
    let linear = Linear::load(&Weights::from_iter([
        ("weight_orig", row([1.0, 10.0, 100.0])),
        ("weight_mask", row([1.0, 0.0, 1.0]).cast(DType::Bool)),
    ]))
    .unwrap();
    let model = Model::build(|g| g.output("y", linear.forward(g.tensor([1.0_f32; 3])))).unwrap();
    assert_eq!(
        run(&model, &Device::cpu(), &named([])).unwrap()["y"],
        floats(&[101.0])
    );
}

#[test]
fn any_other_tensor_in_the_module_is_refused_by_name() {
    let strays: [&[&str]; 9] = [
        &["gain"],
        &["weight_hh_l0_scale"],
        &["weight_hh_l00"],
        &["weight_hh_l0_mask"],
        &["weight_hh_l0_g"],
        &["weight_hh_l0_orig", "weight_hh_l0_u", "weight_hh_l0_v"],
        &["parametrizations.weight_hh_l0.original"],
        &["parametrizations.weight_hh_l0.0.lora_a"],
        &["norm.weight"],
    ];
    for names in strays {
        for prefix in ["", "rnn."] {
            let mut tensors = module("tanh");
            let like = tensors["weight_hh_l0"].clone();
            tensors.extend(names.iter().map(|name| (name.to_string(), like.clone())));
            let quoted = Vec::from_iter(names.iter().map(|name| format!("'{prefix}{name}'")));
            assert_refused(load(under(prefix, tensors)), &[&quoted.join(", ")]);
        }
    }
    let mut tensors = module("linear");
    tensors.insert("lora_a".into(), floats(&[1.0]));
    assert_refused(Linear::load(&Weights::from_iter(tensors)), &["'lora_a'"]);
}

#[test]
fn parts_that_do_not_fit_are_refused_by_name() {
    let zeros = |shape: &[usize]| Tensor::zeros(DType::F32, shape).unwrap();
    let linear = |tensors: [(&str, Tensor); 2]| Linear::load(&Weights::from_iter(tensors));
    for shape in [&[2][..], &[2, 3], &[3, 1]] {
        let parts = [("weight_g", zeros(shape)), ("weight_v", zeros(&[2, 3]))];
        assert_refused(linear(parts), &["'weight_g'", &format!("{shape:?}")]);
    }
    let parts = [
        ("weight_orig", zeros(&[2, 3])),
        ("weight_mask", zeros(&[3, 2])),
    ];
    assert_refused(linear(parts), &["'weight_mask'", "[3, 2]"]);
    let parts = [("weight", zeros(&[1, 1])), ("bias", [1e300].into())];
    assert_refused(linear(parts), &["'bias'", "1e300", "float32"]);
}

#[test]
fn an_export_names_what_it_leaves_out() {
    let whole = under("rnn.", module("gru"))
        .chain(under("embedding.", module("embedding")))
        .chain(under("rnn_head.", module("linear")));
    let export = load(whole).unwrap().to_onnx(&ExportOptions::new()).unwrap();
    let [warning] = export.warnings() else {
        panic!("{:?}", export.warnings())
    };
    assert!(
        warning.ends_with("leaves out 'embedding.weight', 'rnn_head.bias', 'rnn_head.weight'"),
        "{warning}"
    );
}

#[test]
fn a_cell_runs_as_a_module_of_one_layer() {
    let mut rng = fastrand::Rng::with_seed(0);
    for gates in [1, 3, 4] {
        let shapes: [(&str, &[usize]); 4] = [
            ("weight_ih", &[gates * 5, 3]),
            ("weight_hh", &[gates * 5, 5]),
            ("bias_ih", &[gates * 5]),
            ("bias_hh", &[gates * 5]),
        ];
        let tensors = shapes.map(|(name, shape)| (name, random(&mut rng, shape)));
        let stored = |prefix: &str, suffix: &str| {
            tensors
                .clone()
                .map(|(name, tensor)| (format!("{prefix}{name}{suffix}"), tensor))
        };
        let cell = stored("cell.", "");
        let layer = stored("rnn.", "_l0");
        let inputs = named([("input", random(&mut rng, &[4, 2, 3]))]);
        let results = |weights: &[(String, Tensor)], options: StateDictOptions| {
            let model =
                Model::from_state_dict(&Weights::from_iter(weights.to_vec()), &options).unwrap();
            let first = model.parameters()[0].0.to_string();
            (first, run(&model, &Device::cpu(), &inputs).unwrap())
        };
        let (_, expected) = results(&layer, StateDictOptions::new());
        let as_cell = ("cell.bias_hh".to_string(), expected.clone());
        assert_eq!(results(&cell, StateDictOptions::new()), as_cell);
        // Beside a layer, a cell has to be asked for.
        let both = [cell, layer].concat();
        assert_eq!(
            results(&both, StateDictOptions::new()),
            ("rnn.bias_hh_l0".into(), expected)
        );
        assert_eq!(
            results(&both, StateDictOptions::new().prefix("cell")),
            as_cell
        );
    }
}

#[test]
fn bytes_without_a_name_are_told_apart_by_their_start() {
    let load =
        |bytes: &[u8]| for_bindings::model_from_bytes(bytes.into(), &StateDictOptions::new());
    let state_dict = load(&std::fs::read(path("tests/data/lstm.safetensors")).unwrap()).unwrap();
    assert_eq!(state_dict.inputs().len(), 4);
    let export = state_dict.to_onnx(&ExportOptions::new()).unwrap();
    assert_eq!(load(&export.to_bytes().unwrap()).unwrap().inputs().len(), 2);

    let name = b"model/data.pkl";
    let checkpoint = [
        &b"PK\x03\x04"[..],
        &[0; 22],
        &[name.len() as u8, 0, 0, 0],
        name,
    ]
    .concat();
    assert_refused(load(&checkpoint), &["PyTorch checkpoint"]);
    assert_refused(
        load(b"version https://git-lfs.github.com/spec/v1"),
        &["git lfs pull"],
    );
}
