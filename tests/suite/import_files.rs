//! What an ONNX file holds besides its nodes' meaning: attributes' kinds, metadata and external data.

use std::path::Path;

use prost::Message;
use unspool::{Batching, Device, ExportOptions, Model};
use unspool_onnx_proto::{AttributeKind, Entry, ModelProto, Property, TensorProto};

use crate::support::onnx::{block, file, initializer, load};
use crate::support::{assert_refused, floats, named, run};

fn one_node(opset: i64, node: &str) -> ModelProto {
    file(opset, block("x:float32[1,2,2]", node, "y", &[]), &[])
}

#[test]
fn an_attribute_of_the_wrong_kind_is_refused() {
    let cases = [
        (
            17,
            "LeakyRelu(x) alpha=2",
            "'alpha' to be a float, found an integer",
        ),
        (
            17,
            "Softmax(x) axis=1.0",
            "'axis' to be an integer, found a float",
        ),
        (
            17,
            "Concat(x,x) axis=[1]",
            "'axis' to be an integer, found a list of integers",
        ),
        (
            17,
            "ArgMax(x) keepdims=no",
            "'keepdims' to be an integer, found a string",
        ),
        (
            17,
            "ReduceMax(x) axes=1",
            "'axes' to be a list of integers, found an integer",
        ),
        (
            17,
            "Transpose(x) perm=[0.0,2.0,1.0]",
            "found a list of floats",
        ),
        (
            17,
            "MaxPool(x) kernel_shape=2",
            "'kernel_shape' to be a list",
        ),
        (20, "Gelu(x) approximate=1", "'approximate' to be a string"),
        (7, "Clip(x) min=1", "'min' to be a float"),
        (
            17,
            "Constant() value_float=1",
            "'value_float' to be a float",
        ),
        (
            17,
            "Constant() value_ints=[0.5]",
            "'value_ints' to be a list of integers",
        ),
        (17, "ConstantOfShape(x) value=1.0", "'value' to be a tensor"),
        (17, "RNN(x,x,x) clip=1", "'clip' to be a float"),
        (
            17,
            "RNN(x,x,x) activations=Relu",
            "'activations' to be a list of strings",
        ),
        (
            17,
            "RNN(x,x,x) activations=[Elu] activation_alpha=[2]",
            "'activation_alpha'",
        ),
    ];
    for (opset, node, complaint) in cases {
        assert_refused(
            load(&one_node(opset, &format!("y = {node}"))),
            &["node 'y'", complaint],
        );
    }
}

#[test]
fn an_attribute_that_declares_no_kind_is_known_by_its_field() {
    let undeclared = |node| {
        let mut file = one_node(17, node);
        file.graph.as_mut().unwrap().node[0].attribute[0].set_kind(AttributeKind::Undefined);
        load(&file)
    };
    let inputs = named([("x", floats(&[-1.0; 4]).reshape([1, 2, 2]).unwrap())]);
    let model = undeclared("y = LeakyRelu(x) alpha=2.0").unwrap();
    assert_eq!(
        run(&model, &Device::cpu(), &inputs).unwrap()["y"].to_vec::<f32>(),
        [-2.0; 4]
    );
    assert_refused(
        undeclared("y = LeakyRelu(x) alpha=2"),
        &["found an integer"],
    );
}

#[test]
fn metadata_survives_batching_and_export() {
    let property = |key: &str, value: &[u8]| Property {
        key: Some(key.into()),
        value: Some(value.into()),
    };
    let mut source = ModelProto {
        domain: "org.example".into(),
        model_version: Some(3),
        doc_string: "A tagger".into(),
        metadata_props: vec![
            property("vocabulary", b"a\nb\n\xff"),
            property("blank", b""),
        ],
        ..one_node(17, "y = Relu(x)")
    };
    let graph = source.graph.as_mut().unwrap();
    graph.doc_string = "Its graph".into();
    graph.metadata_props = vec![property("rate", b"16000")];
    let said = |file: ModelProto| {
        let graph = file.graph.unwrap();
        (
            (
                file.domain,
                file.model_version,
                file.doc_string,
                file.metadata_props,
            ),
            (graph.name, graph.doc_string, graph.metadata_props),
        )
    };
    let model = load(&source).unwrap();
    for model in [model.batch(Batching::new()).unwrap(), model] {
        let bytes = model
            .to_onnx(&ExportOptions::new())
            .unwrap()
            .to_bytes()
            .unwrap();
        let export = ModelProto::decode(&bytes[..]).unwrap();
        assert_eq!(export.producer_name, "unspool");
        assert_eq!(said(export), said(source.clone()));
    }
}

/// Writes the model `y = x * w`, whose `w` is external.
fn write_model(path: &Path, location: &str, offset: &str) {
    let mut graph = block("x:float32[1]", "y = Mul(x,w)", "y", &[]);
    let entry = |(key, value): (&str, &str)| Entry {
        key: key.into(),
        value: value.into(),
    };
    graph.initializer.push(TensorProto {
        is_external: true,
        external_data: [("location", location), ("offset", offset)]
            .map(entry)
            .into(),
        raw_data: None,
        ..initializer("w", &floats(&[0.0]))
    });
    std::fs::write(path, file(17, graph, &[]).encode_to_vec()).unwrap();
}

fn write_weights(path: &Path) {
    std::fs::write(path, [9.0_f32, 2.0].map(f32::to_le_bytes).concat()).unwrap();
}

fn weight_of(model: &Model) -> f32 {
    run(model, &Device::cpu(), &named([("x", floats(&[1.0]))])).unwrap()["y"].to_vec()[0]
}

#[test]
fn external_data_comes_only_from_inside_the_models_folder() {
    let outer = tempfile::tempdir().unwrap();
    let folder = outer.path().join("model");
    std::fs::create_dir(&folder).unwrap();
    write_weights(&outer.path().join("w.bin"));
    write_weights(&folder.join("w.bin"));
    let from = |location: &str, offset: &str| {
        write_model(&folder.join("model.onnx"), location, offset);
        Model::load(folder.join("model.onnx"))
    };
    assert_eq!(weight_of(&from("w.bin", "4").unwrap()), 2.0);
    assert_refused(from("w.bin", "6"), &["w.bin", "10 bytes"]);
    assert_refused(from("missing.bin", "0"), &["tensor 'w'", "missing.bin"]);
    assert_refused(from("../w.bin", "0"), &["../w.bin", "outside"]);
    assert_refused(
        from(outer.path().join("w.bin").to_str().unwrap(), "0"),
        &["outside"],
    );
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink("../w.bin", folder.join("link.bin")).unwrap();
        assert_refused(from("link.bin", "0"), &["link.bin", "outside"]);
    }
}

#[test]
#[cfg(unix)]
fn external_data_may_be_a_link_into_the_folder_that_the_model_links_into() {
    let cache = tempfile::tempdir().unwrap();
    let blobs = cache.path().join("blobs");
    let snapshot = cache.path().join("snapshots/main");
    std::fs::create_dir_all(blobs.join("deeper")).unwrap();
    std::fs::create_dir_all(&snapshot).unwrap();
    let link = |target: &str, name: &str| {
        std::os::unix::fs::symlink(Path::new("../..").join(target), snapshot.join(name)).unwrap();
    };
    link("blobs/0a", "model.onnx");
    let from = |target: &str, name: &str| {
        write_weights(&cache.path().join(target));
        link(target, name);
        write_model(&blobs.join("0a"), name, "0");
        Model::load(snapshot.join("model.onnx"))
    };
    assert_eq!(
        weight_of(&from("blobs/1b", "model.onnx_data").unwrap()),
        9.0
    );
    assert_refused(from("other", "above.bin"), &["above.bin", "outside"]);
    assert_refused(
        from("blobs/deeper/2c", "below.bin"),
        &["below.bin", "outside"],
    );
}
