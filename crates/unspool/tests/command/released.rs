//! Every flag of version 0.1.0, with each of its values.

use unspool::{DType, ExportOptions, Model, Tensor, arrays};

use crate::{unspool, workplace};

const MODULE: &str = "data/modules.safetensors --prefix relu --batch-first --nonlinearity relu";
const LSTM: &str = "data/lstm.safetensors --nonlinearity tanh";
const RUNNING: &str = "--max-trips 10 --half-weights";
const EXPORTING: &str = "--output out.onnx --print --opset 18 --dynamic-axis input:1=steps \
    --dynamic-axis output:0 --dim batch=2 --rename-input input=x --rename-output h_n=last \
    --source-lines --no-fold";

#[test]
fn the_command_takes_every_released_flag() {
    let folder = workplace();
    let x = Tensor::new([2, 3, 4], vec![0.5_f32; 24]).unwrap();
    arrays::write_npz(folder.path().join("x.npz"), [("input", &x)]).unwrap();
    let linear = Model::build(|g| {
        let weight = g.parameter("w", Tensor::from([1.0_f32, 2.0]));
        g.output(
            "y",
            g.input("x", DType::F32, [2]) * weight + g.scalar_input("b", DType::F32),
        );
    });
    let path = folder.path().join("linear.onnx");
    linear.unwrap().export(path, &ExportOptions::new()).unwrap();
    let lines = [
        "--version".into(),
        "-V".into(),
        "--help".into(),
        "run -h".into(),
        "help export".into(),
        "devices".into(),
        "demo --output demo.onnx".into(),
        format!("run {MODULE} --input x.npz --output out.npz --device cpu {RUNNING}"),
        format!("run {LSTM} --input input=data/fortran.npy --output out.npz --device auto"),
        format!("inspect {MODULE} --graph --dot out.dot"),
        format!("check {MODULE} --input x.npz --tolerance 0.001"),
        format!("check {LSTM} --dim time=2"),
        format!(
            "bench {MODULE} --input x.npz --device gpu {RUNNING} --runs 1 --json --profile --tune"
        ),
        format!("bench {LSTM} --dim time=2 --runs 1"),
        format!("export {MODULE} {EXPORTING} --no-lengths --initial-state"),
        format!("export {LSTM} --print --rename-parameter bias_ih_l0=b --weights inputs"),
        format!("export {LSTM} --print --weights inputs-with-defaults"),
        format!("export {LSTM} --output out.onnx --weights external-data"),
        format!("batch {MODULE} {EXPORTING} --ragged time --weights initializers"),
        "batch linear.onnx --print --rename-parameter w=weight --weights inputs".into(),
        "batch linear.onnx --print --shared x".into(),
    ];
    for line in lines {
        unspool(&folder, &[], &line, 0);
    }
    // These parse, and are then refused as options that only a state dict's own export has.
    unspool(
        &folder,
        &[],
        &format!("batch {LSTM} --print --no-lengths --initial-state"),
        1,
    );
}
