//! Files that version 0.1.0 wrote, with `tests/data/released/make.rs`.

use std::path::PathBuf;

use unspool::{Device, Model, Session, StreamOptions, Streams, Tensor, arrays};

use crate::support::{
    assert_close, check_everywhere, devices, floats, ints, named, path, pytorch, run,
};

fn stored(name: &str) -> PathBuf {
    path("tests/data/released").join(name)
}

#[test]
fn an_export_and_saved_results_give_what_pytorch_gives() {
    let expected = pytorch(&["output", "h_n", "c_n"]);
    let model = Model::load(stored("exported.onnx")).unwrap();
    let outputs = check_everywhere(&model, &pytorch(&["input", "lengths", "h0", "c0"]));
    assert_close(&outputs, &expected, "the export");
    let results = arrays::read_npz(stored("results.npz")).unwrap();
    assert_close(&results, &expected, "the results");
}

#[test]
fn a_batched_file_with_a_ragged_axis_takes_lengths_and_gives_shapes() {
    let model = Model::load(stored("ragged.onnx")).unwrap();
    let matrix = |values: &[f32]| floats(values).reshape([2, 3]).unwrap();
    let inputs = named([
        ("x", matrix(&[1.0, 2.0, 4.0, -5.0, 99.0, f32::NAN])),
        ("time_lengths", ints(&[3, 1])),
    ]);
    let expected = named([
        ("sums", matrix(&[1.0, 3.0, 7.0, -5.0, 0.0, 0.0])),
        ("sums_shape", ints(&[3, 1]).reshape([2, 1]).unwrap()),
        ("largest", floats(&[4.0, -5.0])),
    ]);
    assert_close(&check_everywhere(&model, &inputs), &expected, "padded");
    for device in devices() {
        let mut session = Session::new(&model, &device).unwrap();
        let results = session
            .run_sequences(&[floats(&[-5.0]), floats(&[1.0, 2.0])])
            .unwrap();
        assert_eq!(results[0]["sums"], floats(&[-5.0]));
        assert_eq!(results[1]["sums"], floats(&[1.0, 3.0]));
    }
}

#[test]
fn a_batched_file_with_a_loop_gives_each_example_its_own_trips() {
    let model = Model::load(stored("loop.onnx")).unwrap();
    let outputs = check_everywhere(&model, &named([("n", ints(&[4, 1, 5]))]));
    assert_eq!(outputs["path_shape"].to_vec::<i64>(), [2, 0, 5]);
    for device in devices() {
        let mut session = Session::new(&model, &device).unwrap();
        let results = session
            .run_sequences(&[4_i64, 1, 5].map(Tensor::scalar))
            .unwrap();
        let paths = Vec::from_iter(results.iter().map(|result| result["path"].to_vec::<i64>()));
        assert_eq!(paths, [vec![2, 1], vec![], vec![16, 8, 4, 2, 1]]);
    }
}

#[test]
fn a_saved_stream_goes_on_where_it_stopped() {
    let model = Model::load(path("tests/data/lstm.safetensors")).unwrap();
    let steps: Vec<_> = (1..=12).map(|n| n as f32 / 10.0).collect();
    let whole = named([("input", floats(&steps).reshape([3, 1, 4]).unwrap())]);
    let whole = run(&model, &Device::reference(), &whole).unwrap();
    let expected = named([("output", whole["h_n"].reshape([1, 8]).unwrap())]);
    let saved = arrays::read_npz(stored("stream.npz")).unwrap();
    for device in devices() {
        let mut streams = Streams::new(&model, &device, &StreamOptions::new()).unwrap();
        let stream = streams.open().unwrap();
        streams.restore(stream, &saved).unwrap();
        assert_eq!(streams.save(stream).unwrap(), saved);
        let last = [("input", floats(&steps[8..]).reshape([1, 4]).unwrap())];
        let results = streams.advance([(stream, last)], &["output"]).unwrap();
        assert_close(&results[0], &expected, device);
    }
}
