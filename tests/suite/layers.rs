//! The `nn` layers and state dicts against PyTorch's own results, and packed sequences.

use fastrand::Rng;
use unspool::nn::{
    BatchNorm, Conv1d, Conv2d, Embedding, GruCell, LayerNorm, Linear, LstmCell, Nonlinearity, Pool,
    Recurrent, RnnCell,
};
use unspool::{
    DType, Device, ExportOptions, Model, NamedTensors, Session, StateDictOptions, Tensor, Var,
    Weights, arrays, axes,
};

use crate::support::{
    assert_close, assert_refused, check_devices, check_everywhere, check_export, check_refused,
    floats, gpu, ints, named, path, random, recurrent, run,
};

/// Both files are written by `tests/data/make.py`.
fn pytorch() -> (Weights, Weights) {
    let load = |name| Weights::load(path("tests/data").join(name)).unwrap();
    (load("modules.safetensors"), load("results.safetensors"))
}

fn all_of(weights: &Weights, names: &[&str]) -> NamedTensors {
    names
        .iter()
        .filter_map(|&name| Some((name, weights.get(name).ok()?)))
        .collect()
}

fn module(name: &str, options: StateDictOptions) -> (Model, NamedTensors, NamedTensors) {
    let (weights, results) = pytorch();
    let options = options.prefix(name).nonlinearity(if name == "relu" {
        Nonlinearity::Relu
    } else {
        Nonlinearity::Tanh
    });
    let inputs = all_of(&results, &["input", "lengths"])
        .into_iter()
        .chain(all_of(&results.module(name), &["h0", "c0"]));
    (
        Model::from_state_dict(&weights, &options).unwrap(),
        inputs.collect(),
        all_of(&results.module(name), &["output", "h_n", "c_n"]),
    )
}

#[test]
fn state_dicts_give_what_pytorch_gives_and_so_do_their_exports() {
    for name in ["lstm", "projected", "gru", "tanh", "relu"] {
        let (model, inputs, expected) = module(name, StateDictOptions::new());
        assert_close(&check_devices(&model, &inputs), &expected, name);
        check_export(
            &model,
            &ExportOptions::new().initial_state(true),
            &inputs,
            &expected,
        );
    }
}

#[test]
fn a_list_of_sequences_needs_no_padding_in_either_layout() {
    for batch_first in [false, true] {
        let (model, inputs, expected) =
            module("lstm", StateDictOptions::new().batch_first(batch_first));
        let part = |all: &Tensor, index: usize, steps: usize| {
            unspool_ir::Layout::dense(all.shape())
                .at(1, index)
                .narrowed(0, 0, steps.min(all.shape()[0]))
                .read(all)
        };
        let example = |all: &NamedTensors, index| {
            let steps = |name| {
                if matches!(name, "input" | "output") {
                    inputs["lengths"].to_vec::<i64>()[index] as usize
                } else {
                    usize::MAX
                }
            };
            all.iter()
                .filter(|(name, _)| *name != "lengths")
                .map(|(name, x)| (name, part(x, index, steps(name))))
                .collect::<NamedTensors>()
        };
        let results = Session::new(&model, &gpu())
            .unwrap()
            .run_examples((0..3).map(|index| example(&inputs, index)), &[])
            .unwrap();
        (0..3).for_each(|index| assert_close(&results[index], &example(&expected, index), index));
    }
}

#[test]
fn the_other_layers_give_what_pytorch_gives() {
    let (weights, results) = pytorch();
    let of = |name| weights.module(name);
    let model = Model::build(|g| {
        let image = g.input("image", DType::F32, axes!["batch", 4, 7, 6]);
        let [x, h, c, tokens] =
            ["input", "h", "c", "lengths"].map(|name| g.tensor(results.get(name).unwrap()));
        let x = x.gather(0, 0) + image.sum(0).sum(0).sum(0).sum(0) * 0.0;
        g.output(
            "batch_norm",
            BatchNorm::load(&of("batch_norm"))
                .unwrap()
                .epsilon(1e-3)
                .forward(image),
        );
        g.output(
            "layer_norm",
            LayerNorm::load(&of("layer_norm")).unwrap().forward(image),
        );
        g.output(
            "conv2d",
            Conv2d::load(&of("conv2d"))
                .unwrap()
                .stride([2, 1])
                .padding([1, 2])
                .dilation([1, 2])
                .groups(2)
                .forward(image),
        );
        g.output(
            "conv1d",
            Conv1d::load(&of("conv1d"))
                .unwrap()
                .padding([1])
                .forward(image.gather(0, 0).gather(0, 0)),
        );
        g.output(
            "max_pool",
            Pool::max([3, 3])
                .stride([2, 2])
                .padding([1, 1])
                .forward(image),
        );
        g.output(
            "average_pool",
            Pool::average([2, 3]).padding([1, 1]).forward(image),
        );
        g.output(
            "linear",
            Linear::load(&of("linear")).unwrap().forward(image),
        );
        g.output(
            "embedding",
            Embedding::load(&of("embedding")).unwrap().forward(tokens),
        );
        g.output(
            "lstm_cell",
            LstmCell::load(&of("lstm_cell")).unwrap().step((h, c), x),
        );
        g.output(
            "gru_cell",
            GruCell::load(&of("gru_cell")).unwrap().step(h, x),
        );
        g.output(
            "rnn_cell",
            RnnCell::load(&of("rnn_cell"))
                .unwrap()
                .nonlinearity(Nonlinearity::Relu)
                .step(h, x),
        );
    });
    let outputs = check_everywhere(&model.unwrap(), &all_of(&results, &["image"]));
    assert_close(
        &outputs,
        &outputs
            .iter()
            .map(|(name, _)| (name, results.get(name).unwrap()))
            .collect(),
        "PyTorch",
    );
}

#[test]
fn random_layers_export_to_what_the_reference_gives() {
    for seed in 0..36 {
        let (model, batches) = recurrent::layer(seed);
        for inputs in &batches {
            check_export(
                &model,
                &ExportOptions::new(),
                inputs,
                &run(&model, &Device::reference(), inputs).unwrap(),
            );
        }
    }
}

#[test]
fn a_state_dict_that_is_not_one_whole_module_is_refused_by_name() {
    let load = |weights: &Weights, options| Model::from_state_dict(weights, &options);
    let (all, one) = (
        pytorch().0,
        recurrent::weights(4, 3, 2, &["_l0", "_l0_reverse"]),
    );
    assert_refused(
        load(&all, StateDictOptions::new()),
        &["'gru.'", "'lstm.'", "prefix"],
    );
    assert_refused(
        load(&all, StateDictOptions::new().prefix("lsmt")),
        &["'lsmt'", "'lstm.'"],
    );
    assert_refused(
        load(
            &one,
            StateDictOptions::new().nonlinearity(Nonlinearity::Relu),
        ),
        &["nonlinearity", "LSTM"],
    );
    for missing in one.names() {
        let rest = one
            .names()
            .filter(|&name| name != missing)
            .map(|name| (name, one.get(name).unwrap()));
        assert_refused(
            load(&rest.collect(), StateDictOptions::new()),
            &[&format!("'{missing}' is missing")],
        );
    }
    let first = recurrent::weights(4, 3, 2, &["_l0"]);
    let twice = first.names().flat_map(|name| {
        [name.into(), name.replace("_l0", "_l1")].map(|own: String| (own, first.get(name).unwrap()))
    });
    assert_refused(
        load(&twice.collect(), StateDictOptions::new()),
        &["weight_ih_l1", "[8, 2]", "[8, 3]"],
    );
}

#[test]
fn inputs_that_do_not_fit_are_refused_by_name() {
    let (model, x) = (
        module("tanh", StateDictOptions::new()).0,
        Tensor::zeros(DType::F64, [3, 2, 4]).unwrap(),
    );
    let with = |name, tensor| named([("input", x.clone()), (name, tensor)]);
    check_refused(&model, &with("lengths", ints(&[1, 4])), &["lengths[1] = 4"]);
    check_refused(
        &model,
        &with("lengths", ints(&[-1, 1])),
        &["lengths[0] = -1"],
    );
    check_refused(
        &model,
        &with("lengths", ints(&[1, 1, 1])),
        &["'batch' is 2", "3 in input 'lengths'"],
    );
    check_refused(
        &model,
        &with("lengths", floats(&[1.0, 1.0])),
        &["'lengths'", "int64", "float32"],
    );
    check_refused(
        &model,
        &with("lenghts", ints(&[1, 1])),
        &["'lenghts'", "lengths"],
    );
    check_refused(&model, &with("input", x.clone()), &["twice"]);
    check_refused(
        &model,
        &named([("lengths", ints(&[1, 1]))]),
        &["'input' is missing", "float32[time, batch, 4]"],
    );
    check_refused(
        &model,
        &named([("input", x.reshape([3, 4, 2]).unwrap())]),
        &["[time, batch, 4]", "[3, 4, 2]"],
    );
}

#[test]
fn arrays_are_read_in_any_order_and_written_whole() {
    let counting = Tensor::new([2, 3, 4], (0..24_i64).collect()).unwrap();
    assert_eq!(
        arrays::read_npy(path("tests/data/fortran.npy")).unwrap(),
        counting
    );
    assert_refused(
        arrays::read_npy(path("tests/data/objects.npy")),
        &["objects.npy", "object array", "np.savez"],
    );
    let (folder, dtypes) = (
        tempfile::tempdir().unwrap(),
        [
            DType::F16,
            DType::F64,
            DType::U8,
            DType::I16,
            DType::I32,
            DType::Bool,
        ],
    );
    let all: NamedTensors = dtypes
        .map(|dtype| (format!("../a/{dtype}"), counting.cast(dtype)))
        .into_iter()
        .collect();
    arrays::write_npz(folder.path().join("all.npz"), all.iter()).unwrap();
    assert_eq!(
        arrays::read_npz(folder.path().join("all.npz")).unwrap(),
        all
    );
}

fn packing(finish: for<'g> fn(Var<'g>, Var<'g>) -> Var<'g>) -> unspool::Result<Model> {
    Model::build(|g| {
        let (x, lengths) = (
            g.input("x", DType::F32, axes!["time", "batch", 1]),
            g.input("lengths", DType::I64, ["batch"]),
        );
        g.output("y", finish(x.pack_padded(lengths), lengths));
    })
}

#[test]
fn a_pack_and_its_pad_rewrite_the_padding_and_trim_or_extend_time() {
    let x = Tensor::new([3, 2, 1], vec![1.0, 2.0, f32::NAN, 4.0, f32::NAN, 6.0]).unwrap();
    let inputs = |lengths: &[i64]| named([("x", x.clone()), ("lengths", ints(lengths))]);
    let trimmed = packing(|packed, _| (packed + packed * 2).pad_packed(-1).0).unwrap();
    assert_eq!(
        check_everywhere(&trimmed, &inputs(&[1, 2]))["y"].to_vec::<f32>(),
        [3.0, 6.0, -1.0, 12.0]
    );
    assert_eq!(
        check_everywhere(&trimmed, &inputs(&[0, 0]))["y"].shape(),
        [0, 2, 1]
    );
    check_refused(&trimmed, &inputs(&[0, 4]), &["lengths"]);
    let total =
        packing(|packed, lengths| packed.pad_packed_to(0, lengths.gather(0, 0) * 4).0).unwrap();
    assert_eq!(
        check_everywhere(&total, &inputs(&[1, 2]))["y"].to_vec::<f32>(),
        [1.0, 2.0, 0.0, 4.0, 0.0, 0.0, 0.0, 0.0]
    );
    check_refused(&total, &inputs(&[0, 1]), &["total length"]);
}

#[test]
fn a_packed_value_that_is_left_over_names_its_node() {
    assert_refused(
        packing(|packed, _| packed.relu()),
        &["layers.rs", "left over", "pad_packed"],
    );
    assert_refused(
        packing(|packed, _| packed.cumsum(0).pad_packed(0).0),
        &["CumSum at", "layers.rs", "packed"],
    );
}

#[test]
fn packing_inside_a_block_runs_and_exports() {
    let model = packing(|packed, lengths| {
        let (g, gru) = (
            packed.builder(),
            Recurrent::load(&recurrent::weights(3, 1, 1, &["_l0"])).unwrap(),
        );
        g.for_loop(2, packed.pad_packed(0).0, |x, _| {
            (
                gru.forward(x.pack_padded(lengths)).output.pad_packed(0.5).0,
                (),
            )
        })
        .0
    });
    check_everywhere(
        &model.unwrap(),
        &named([
            ("x", random(&mut Rng::with_seed(0), &[5, 3, 1])),
            ("lengths", ints(&[2, 4, 1])),
        ]),
    );
}

#[test]
fn batch_norm_finds_its_channels_in_a_packed_batch_and_in_one_example() {
    let weights = Weights::from_iter([
        ("running_mean", floats(&[1.0, 2.0])),
        ("running_var", floats(&[1.0, 4.0])),
    ]);
    let norm = BatchNorm::load(&weights).unwrap().epsilon(0.0);
    let model = Model::build(|g| {
        let x = g.input("x", DType::F32, ["time", "batch", "channels"]);
        g.output(
            "packed",
            norm.forward(x.pack_padded(g.tensor(vec![2_i64, 1])))
                .pad_packed_to(0, 2)
                .0,
        );
        g.output(
            "first",
            norm.clone().channel_axis(0).forward(x.gather(0, 0)),
        );
        g.output(
            "last",
            norm.clone().channel_axis(-1).forward(x.gather(0, 0)),
        );
    })
    .unwrap();
    let threes = |channels: usize| {
        named([(
            "x",
            floats(&vec![3.0; 4 * channels])
                .reshape([2, 2, channels])
                .unwrap(),
        )])
    };
    let outputs = check_everywhere(&model, &threes(2));
    assert_eq!(
        outputs["packed"].to_vec::<f32>(),
        [2.0, 0.5, 2.0, 0.5, 2.0, 0.5, 0.0, 0.0]
    );
    assert_eq!(outputs["first"].to_vec::<f32>(), [2.0, 2.0, 0.5, 0.5]);
    assert_eq!(outputs["last"].to_vec::<f32>(), [2.0, 0.5, 2.0, 0.5]);
    check_refused(&model, &threes(1), &["expected 2 channels"]);
}

#[test]
fn the_mean_of_a_narrow_type_does_not_overflow() {
    for (dtype, value, count) in [(DType::F16, 100.0, 70_000), (DType::U8, 200.0, 300)] {
        let model = Model::build(|g| g.output("y", g.input("x", dtype, ["n"]).mean(0))).unwrap();
        let outputs = check_everywhere(
            &model,
            &named([("x", floats(&vec![value; count]).cast(dtype))]),
        );
        assert_eq!(outputs["y"].to_vec::<f32>(), [value]);
    }
}

#[test]
fn one_calls_final_state_continues_another() {
    let lstm = Recurrent::load(&recurrent::weights(4, 3, 3, &["_l0", "_l1"])).unwrap();
    let model = Model::build(|g| {
        let x = g.input("x", DType::F32, axes!["time", 3]);
        g.output("whole", lstm.forward(x).h_n);
        g.output(
            "halves",
            lstm.forward_with(
                x.slice(0, 2, i64::MAX),
                None,
                lstm.forward(x.slice(0, 0, 2)).state(),
            )
            .h_n,
        );
    });
    let outputs = check_everywhere(
        &model.unwrap(),
        &named([("x", random(&mut Rng::with_seed(0), &[5, 3]))]),
    );
    assert_close(
        &outputs,
        &named([("halves", outputs["whole"].clone())]),
        "two halves",
    );
}

#[test]
fn plain_lengths_measure_time_or_the_only_other_label() {
    let echoed = |labels: [&str; 3]| {
        let model = Model::build(|g| {
            g.input("x", DType::F32, labels);
            g.output("y", g.input("lengths", DType::I64, ["batch"]));
        });
        Session::new(&model?, &Device::cpu())?.run_sequences(&[Tensor::zeros(DType::F32, [2, 3])?])
    };
    assert_eq!(
        echoed(["batch", "bands", "time"]).unwrap()[0]["y"],
        Tensor::scalar(3_i64)
    );
    assert_refused(echoed(["batch", "bands", "frames"]), &["lengths"]);
}
