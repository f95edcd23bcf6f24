//! Damaged files, the stated limits, and writes that fail.

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;
use prost::Message;
use unspool::{
    Batching, DType, Device, ErrorKind, ExportOptions, Model, Session, SessionOptions,
    StateDictOptions, Tensor, Weights, arrays,
};
use unspool_onnx_proto::{GraphProto, ModelProto};

use crate::support::onnx::{block, file, load};
use crate::support::{
    assert_refused, check_refused, floats, ints, named, path, programs, recurrent, run,
};
use crate::{import_forms, operators, sampling};

const EDGES: [i64; 12] = [
    0,
    1,
    -1,
    2,
    3,
    -2,
    16,
    -17,
    1 << 31,
    1 << 40,
    i64::MAX,
    i64::MIN,
];

fn mutate_bytes(rng: &mut Rng, bytes: &mut Vec<u8>) {
    // Headers come first, and are where the damage matters.
    let at = rng.usize(..bytes.len()).min(rng.usize(..bytes.len()));
    match rng.usize(..8) {
        0 => bytes.truncate(at + 1),
        1 => bytes.insert(at, rng.u8(..)),
        2 => bytes[at] = rng.digit(10) as u8,
        3 => bytes[at] = rng.u8(..),
        _ => bytes[at] ^= 1 << rng.u8(..8),
    }
}

/// Damage that leaves a valid protobuf, and so reaches the operators.
fn mutate_graph(rng: &mut Rng, graph: &mut GraphProto) {
    let names: Vec<_> = graph
        .node
        .iter()
        .flat_map(|node| node.input.iter().chain(&node.output))
        .cloned()
        .collect();
    let edge = EDGES[rng.usize(..EDGES.len())];
    let Some(node) = rng.choice(&mut graph.node) else {
        return;
    };
    match (rng.usize(..8), rng.choice(&mut node.attribute)) {
        (0..6, Some(attribute)) if attribute.graph.is_some() => attribute
            .graph
            .iter_mut()
            .for_each(|inner| mutate_graph(rng, inner)),
        (0..3, Some(attribute)) => {
            *rng.choice(&mut attribute.ints)
                .unwrap_or(attribute.int.insert(0)) = edge
        }
        (3, _) => {
            let names = unspool_onnx_decode::operators().map(|(name, _)| name);
            let name = rng.choice(Vec::from_iter(names)).unwrap();
            let (domain, op_type) = name.rsplit_once('.').unwrap_or(("", name));
            node.domain = domain.into();
            node.op_type = op_type.into();
        }
        (4, _) => _ = node.input.pop(),
        (5, _) => {
            let literals = graph
                .node
                .iter_mut()
                .filter_map(|node| node.attribute.first_mut()?.tensor.as_deref_mut());
            _ = rng
                .choice(Vec::from_iter(literals.chain(&mut graph.initializer)))
                .filter(|x| x.dims.len() < 2)
                .map(|x| x.raw_data = Some(edge.to_le_bytes().to_vec().into()))
        }
        _ => {
            _ = rng
                .choice(&mut node.input)
                .zip(rng.choice(names))
                .map(|(input, other)| *input = other)
        }
    }
}

fn mutate_file(rng: &mut Rng, file: &mut ModelProto) {
    let Some(function) = rng.choice(&mut file.functions).filter(|_| rng.bool()) else {
        return mutate_graph(rng, file.graph.as_mut().unwrap());
    };
    let mut body = GraphProto {
        node: std::mem::take(&mut function.node),
        ..GraphProto::default()
    };
    mutate_graph(rng, &mut body);
    function.node = body.node;
}

/// Files with what ONNX's own tests lack: functions, sampling, and ONNX Runtime's operators.
fn beyond_onnx_tests() -> Vec<ModelProto> {
    let cases = [
        import_forms::nested_functions(),
        sampling::every_kind(10),
        operators::fused::every_kind(),
        operators::quantised::dynamic(),
        operators::quantised::fixed_scales(),
        operators::quantised::lstm(operators::quantised::LSTM),
        operators::sequences::split_and_erased(),
        operators::sequences::optional_state(),
    ];
    cases.map(|case| case.file).into()
}

/// Does all that can be done with a model. Errors are welcome.
fn exercise(model: &Model, rng: &mut Rng) -> unspool::Result<()> {
    _ = (model.to_string(), model.to_onnx(&ExportOptions::new()));
    let labels = model
        .inputs()
        .iter()
        .flat_map(|port| port.axes.iter().flatten())
        .filter_map(|axis| axis.label());
    _ = model.batch(labels.fold(Batching::new(), Batching::ragged));
    let input = |port: &unspool::Port| {
        let shape = Vec::from_iter(
            port.axes
                .iter()
                .flatten()
                .map(|axis| axis.size().unwrap_or(2).min(64)),
        );
        let count = shape
            .iter()
            .try_fold(1_usize, |count, &size| count.checked_mul(size))
            .unwrap_or(0)
            .min(1 << 16);
        Ok((
            port.name.clone(),
            Tensor::new(shape, (0..count).map(|_| rng.i64(0..3)).collect())?.cast(port.dtype),
        ))
    };
    let inputs = model
        .inputs()
        .iter()
        .map(input)
        .collect::<unspool::Result<Vec<_>>>()?;
    Session::with_options(model, &Device::cpu(), &SessionOptions::new().max_trips(8))?
        .run(inputs)
        .map(drop)
}

/// `UNSPOOL_MUTATIONS` sets the number of seeds, for a longer run.
#[test]
fn mutated_files_cause_no_panic() {
    let export = |model: Model| {
        model
            .to_onnx(&ExportOptions::new())
            .unwrap()
            .to_bytes()
            .unwrap()
    };
    let mut onnx: Vec<_> = (0..12)
        .flat_map(|seed| {
            [
                export(Model::build(|g| programs::build(g, seed, true)).unwrap()),
                export(recurrent::layer(seed).0),
            ]
        })
        .collect();
    onnx.extend(beyond_onnx_tests().iter().map(Message::encode_to_vec));
    let own = onnx.len();
    let cases = std::collections::BTreeSet::from_iter(
        path("target/operator-tests")
            .read_dir()
            .unwrap()
            .map(|case| case.unwrap().path()),
    );
    onnx.extend(
        cases
            .iter()
            .filter_map(|case| std::fs::read(case.join("model.onnx")).ok()),
    );
    let others = ["lstm.safetensors", "batch.npz", "fortran.npy"]
        .map(|name| std::fs::read(path("tests/data").join(name)).unwrap());
    let scratch = tempfile::NamedTempFile::new().unwrap();
    let seeds = std::env::var("UNSPOOL_MUTATIONS").map_or(6000, |count| count.parse().unwrap());
    let survives = |seed: u64| {
        let (mut rng, kind) = (Rng::with_seed(seed), seed as usize % 8);
        let mut bytes = others
            .get(kind)
            .unwrap_or_else(|| &onnx[rng.usize(..if kind == 7 { own } else { onnx.len() })])
            .clone();
        if kind <= others.len() {
            (0..rng.usize(1..4)).for_each(|_| mutate_bytes(&mut rng, &mut bytes));
        } else {
            let mut file = ModelProto::decode(&bytes[..]).unwrap();
            (0..rng.usize(1..3)).for_each(|_| mutate_file(&mut rng, &mut file));
            bytes = file.encode_to_vec();
        }
        let attempt = || match kind {
            0 => exercise(
                &Model::from_state_dict(
                    &Weights::from_safetensors(&bytes)?,
                    &StateDictOptions::new(),
                )?,
                &mut rng,
            ),
            1 => std::fs::write(scratch.path(), bytes)
                .map(|()| _ = arrays::read_npz(scratch.path()))
                .map_err(Into::into),
            2 => std::fs::write(scratch.path(), bytes)
                .map(|()| _ = arrays::read_npy(scratch.path()))
                .map_err(Into::into),
            _ => exercise(&Model::from_onnx(bytes)?, &mut rng),
        };
        catch_unwind(AssertUnwindSafe(attempt)).is_ok()
    };
    assert_eq!(
        Vec::from_iter((0..seeds).filter(|&seed| !survives(seed))),
        [0; 0]
    );
}

#[test]
fn a_graph_of_100_000_nodes_loads_runs_and_exports() {
    let nodes: String = (0..100_000)
        .map(|index| {
            format!(
                "v{} = {}(v{index},one)\n",
                index + 1,
                ["Add", "Max"][index % 2]
            )
        })
        .collect();
    let model = load(&file(
        17,
        block("v0:float32[n]", &nodes, "v100000", &[]),
        &[("one", floats(&[1.0]))],
    ))
    .unwrap();
    assert_eq!(
        run(&model, &Device::cpu(), &named([("v0", floats(&[0.0]))])).unwrap()["v100000"],
        floats(&[50_000.0])
    );
    assert!(
        model
            .to_onnx(&ExportOptions::new())
            .unwrap()
            .to_bytes()
            .unwrap()
            .len()
            > 100_000
    );
}

#[test]
fn each_limit_is_named() {
    let nested = |depth| {
        (0..depth).fold(block("", "y = Not(c)", "y", &[]), |inner, _| {
            block(
                "",
                "y = If(c) then_branch=@0 else_branch=@1",
                "y",
                &[inner, block("", "", "c", &[])],
            )
        })
    };
    let deep = |depth| {
        load(&file(
            17,
            GraphProto {
                input: block("c:bool[]", "", "", &[]).input,
                ..nested(depth)
            },
            &[],
        ))
    };
    assert_eq!(
        run(
            &deep(30).unwrap(),
            &Device::cpu(),
            &named([("c", Tensor::scalar(true))])
        )
        .unwrap()["y"],
        Tensor::scalar(false)
    );
    [31, 200]
        .into_iter()
        .for_each(|depth| assert_refused(deep(depth), &["limit of 30"]));
    assert_refused(
        Model::build(|g| g.output("y", (0..16).fold(g.constant(1), |x, _| x.unsqueeze(0)))),
        &["rank 16", "limit of 15"],
    );

    let huge = load(&file(
        17,
        block(
            "x:float32[1]",
            "z = ConstantOfShape(s)\ny = Add(x,z)",
            "y",
            &[],
        ),
        &[("s", ints(&[1 << 20, 1 << 20]))],
    ))
    .unwrap();
    check_refused(
        &huge,
        &named([("x", floats(&[1.0]))]),
        &["ConstantOfShape node 'z'", "too large"],
    );
    assert!(
        huge.to_onnx(&ExportOptions::new())
            .unwrap()
            .to_bytes()
            .unwrap()
            .len()
            < 1000,
        "it should not be folded"
    );

    let sparse = tempfile::NamedTempFile::new().unwrap();
    sparse.as_file().set_len(17 << 30).unwrap();
    assert_eq!(
        Model::load(sparse.path()).unwrap_err().kind(),
        ErrorKind::Limit
    );
}

#[test]
fn files_that_are_not_models_say_what_they_are() {
    let folder = tempfile::tempdir().unwrap();
    let load = |name: &str, bytes: &[u8]| {
        std::fs::write(folder.path().join(name), bytes)
            .map(|()| Model::load(folder.path().join(name)))
            .unwrap()
    };
    assert_refused(
        load("m.onnx", b"version https://git-lfs.github.com/spec/v1\n"),
        &["m.onnx", "Git LFS"],
    );
    assert_refused(
        load("m.onnx", b"\x3a\x7f\x0a"),
        &["m.onnx", "not a whole ONNX file"],
    );
    assert_refused(load("m.onnx", b""), &["m.onnx", "no graph"]);
    assert_refused(
        load("m.safetensors", b"{}"),
        &["m.safetensors", "not a whole safetensors file"],
    );
    assert_refused(
        load("m.PTH", b"PK"),
        &["m.PTH", "safetensors.torch.save_file"],
    );
    // The starts of what `torch.save` writes now, and of what it wrote before version 1.6.
    let archive = [
        &b"PK\x03\x04"[..],
        &[0; 22],
        &[16, 0, 0, 0],
        b"archive/data.pkl",
    ]
    .concat();
    let bare = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.";
    for start in [&archive[..], bare] {
        assert_refused(
            load("pytorch_model.bin", start),
            &[
                "pytorch_model.bin",
                "PyTorch checkpoint",
                "d.get(\"state_dict\", d)",
                "clone()",
            ],
        );
    }
}

#[test]
fn a_write_that_fails_is_an_error_and_leaves_files_whole() {
    let (folder, x) = (tempfile::tempdir().unwrap(), floats(&[1.0]));
    let model = Model::build(|g| g.output("y", -g.input("x", DType::F32, [1]))).unwrap();
    assert_refused(
        model.export(folder.path().join("missing/m.onnx"), &ExportOptions::new()),
        &["cannot write", "missing/m.onnx"],
    );
    #[cfg(target_os = "linux")]
    assert_refused(
        arrays::write_npz("/dev/full", [("x", &x)]),
        &["cannot write", "No space"],
    );
    let earlier = folder.path().join("out.npz");
    std::fs::write(&earlier, "earlier").unwrap();
    assert_refused(
        arrays::write_npz(&earlier, [("x", &x), ("x", &x)]),
        &["out.npz"],
    );
    assert_eq!(
        (
            std::fs::read_to_string(&earlier).unwrap().as_str(),
            folder.path().read_dir().unwrap().count()
        ),
        ("earlier", 1)
    );
}

#[test]
fn names_stay_text_in_a_drawing() {
    let model =
        Model::build(|g| g.output("y\"]; evil [label=\"\\N\n", -g.input("x", DType::F32, [1])))
            .unwrap();
    let drawing = tempfile::NamedTempFile::new().unwrap();
    model.draw(drawing.path()).unwrap();
    assert!(
        std::fs::read_to_string(drawing.path())
            .unwrap()
            .contains(r#"label="y\"]; evil [label=\"\\N \nfloat32[1]"];"#)
    );
}
