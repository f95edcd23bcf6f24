//! The stated limits, files that are no models, and writes that fail.

use unspool::{DType, Device, ErrorKind, ExportOptions, Model, Tensor, arrays};
use unspool_onnx_proto::GraphProto;

use crate::operators::Case;
use crate::support::onnx::{block, file, load};
use crate::support::{assert_refused, check_refused, floats, ints, named, run};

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
fn sampling_and_integer_sums_name_their_limits() {
    let model = |inputs, nodes| load(&Case::new(17, inputs, nodes, &[]).file);
    let zeros = |dtype, shape: [usize; 2]| named([("x", Tensor::zeros(dtype, shape).unwrap())]);

    let many_samples = "y = Multinomial(x) sample_size=100000";
    let limit = ["Multinomial", "limit of 268435456"];
    assert_refused(model("x:float32[1,50000]", many_samples), &limit);
    let any_size = model("x:float32[1,n]", many_samples).unwrap();
    check_refused(&any_size, &zeros(DType::F32, [1, 50_000]), &limit);

    let many_draws = model(
        "x:float32[1,1]",
        "z = RandomNormal() shape=[40000,40000]\ny = Add(x,z)",
    );
    check_refused(
        &many_draws.unwrap(),
        &zeros(DType::F32, [1, 1]),
        &["[40000, 40000]", "limit"],
    );

    let product = model("x:uint8[1,n]", "t = Transpose(x)\ny = MatMulInteger(x,t)").unwrap();
    let limit = ["MatMulInteger", "limit of 65536 terms"];
    check_refused(&product, &zeros(DType::U8, [1, 65_537]), &limit);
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
