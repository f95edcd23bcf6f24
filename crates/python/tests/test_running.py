"""Models, sessions and streams."""

import itertools
import os
import pickle
import signal
import subprocess
import sys
import sysconfig
import threading
import xml.etree.ElementTree
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pyarrow as pa
import pytest
import torch
from conftest import CHECKOUT, parsed, sums

import unspool

STATE_DICT = CHECKOUT / "tests/data/lstm.safetensors"


def endless():
    body = "b (int64 trip, bool on, float before) => (bool on, float after) { after = Cos(before) }"
    return parsed(f'(float x) => (y) {{ y = Loop <body = {body}> ("", "", x) }}')


def sequence(index):
    return np.arange(2 * (index % 5), dtype=np.float32).reshape(-1, 2) + index


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "uint8", "int8", "int16", "int32", "int64", "bool"])
def test_each_element_type_goes_in_and_comes_out(dtype):
    name = {"float32": "float", "float64": "double"}.get(dtype, dtype)
    session, x = (
        unspool.Session(parsed(f"({name}[n] x) => (y) {{ y = Identity(x) }}"), "cpu"),
        np.array([1, 0, 1], dtype),
    )
    y = session.run(x)["y"]
    np.testing.assert_array_equal(y, x, strict=True)
    y[0] = 0
    assert x[0] == 1


def test_inputs_come_in_any_layout_and_from_any_library():
    x, session = sequence(4), unspool.Session(sums(), "cpu")
    lists = pa.array([[9, 9], *x.tolist()])[1:]
    forms = np.asfortranarray(x), x.astype(">f8"), x.astype("uint64"), np.repeat(x, 2, 0)[::2], x.tolist(), lists
    tensors = torch.tensor(x, requires_grad=True), torch.tensor(x).bfloat16()
    arrows = lists.cast(pa.list_(pa.float32(), 2)), pa.scalar(x.tolist()), pa.chunked_array([lists[:1], lists[1:]])
    for given in *forms, *tensors, *arrows:
        np.testing.assert_array_equal(session.run(x=given)["y"], x.cumsum(0))
    assert session.run([])["y"].shape == (0, 2)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([[1, 2], [3]], "'x' is not a rectangular"),
        ("text", "'x': expected floats"),
        (None, "'x'"),
        (np.zeros((3, 3)), r"'x' to have the shape \[time, 2\], found \[3, 3\]"),
        (np.ma.masked_equal([[1, 2]], 1), "'x': it has masked"),
        (pa.array([[1.0, None]]), "'x': it holds a null"),
        (pa.array([[1, 2, 3], [4]]), "'x': it holds lists of different lengths"),
    ],
)
def test_bad_input_is_refused_by_name(given, message):
    with pytest.raises(unspool.Error, match=message):
        unspool.Session(sums(), "cpu").run({"x": given})


def test_every_failure_is_one_error_that_pickles(tmp_path):
    failures = {
        "io": lambda: unspool.load(tmp_path / "missing.onnx"),
        "damaged": lambda: unspool.load(b"not a model"),
        "invalid": lambda: unspool.Session(sums(), threads=-1),
        "device": lambda: unspool.Session(sums(), "gpu:99"),
        "limit": lambda: unspool.Session(endless(), "cpu", max_trips=5).run(1.0),
        "bug": unspool._native.panic,
    }
    for kind, fail in failures.items():
        with pytest.raises(unspool.Error) as raised:
            fail()
        copy = pickle.loads(pickle.dumps(raised.value))
        assert (copy.kind, str(copy)) == (kind, str(raised.value))


@pytest.mark.parametrize("batched", [False, True])
def test_map_reads_a_bounded_way_ahead_and_keeps_the_order(batched):
    counter = itertools.count()
    results = unspool.Session(sums().batch("time") if batched else sums(), "cpu").map(map(sequence, counter))
    for index, result in enumerate(itertools.islice(results, 600)):
        np.testing.assert_array_equal(result["y"], sequence(index).cumsum(0))
    assert next(counter) <= 256 + 1024


def test_map_reads_ahead_no_more_than_its_memory_budget_holds():
    counter = itertools.count()
    examples = (np.ones((1000, 2), "float32") for _ in counter)
    next(unspool.Session(sums().batch("time"), "cpu", memory_budget=80_000).map(examples))
    assert 1 < next(counter) <= 10


def test_the_source_of_map_may_use_its_session_and_may_fail():
    def failing():
        yield from (one["y"] for one in session.map(map(sequence, range(3))))
        raise OSError("unplugged")

    session = unspool.Session(sums().batch("time"), "cpu")
    results = session.map(failing())
    for index in range(3):
        np.testing.assert_array_equal(next(results)["y"], sequence(index).cumsum(0).cumsum(0))
    with pytest.raises(OSError, match="unplugged"):
        next(results)


def test_examples_that_differ_on_an_axis_that_is_not_ragged_run_apart():
    examples = [sequence(index) for index in (1, 1, 2, 3)]
    results = unspool.Session(sums().batch(), "cpu").map(examples)
    np.testing.assert_equal([one["y"] for one in results], [x.cumsum(0) for x in examples])


def test_ports_say_what_is_ragged():
    batched = sums().batch("time")
    marks = [(port.name, port.ragged_axes, port.lengths_of, port.shape_of) for port in batched.inputs + batched.outputs]
    assert marks == [
        ("x", (1,), None, None),
        ("time_lengths", (), "time", None),
        ("y", (1,), None, None),
        ("y_shape", (), None, "y"),
    ]


def test_map_copies_what_a_generator_reuses_and_shows_its_progress(capsys):
    def refilled(buffer):
        for index in range(3):
            buffer[:] = index
            yield buffer

    session = unspool.Session(sums().batch("time"), "cpu")
    assert [one["y"][0, 0] for one in session.map(refilled(np.zeros((1, 2), "float32")))] == [0, 1, 2]
    list(session.map([sequence(1)] * 7, progress=True))
    assert "7/7" in capsys.readouterr().err


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 1, 3, 2)])
def test_map_takes_arrow_tensors_in_any_order_of_axes(order):
    x = np.arange(72, dtype="float32").reshape(3, 2, 3, 4).transpose(order)
    session = unspool.Session(parsed("(float[a, b, c] x) => (y) { y = Identity(x) }"), "cpu")
    results = session.map(pa.FixedShapeTensorArray.from_numpy_ndarray(x)[1:])
    np.testing.assert_array_equal([result["y"] for result in results], x[1:])


def test_map_takes_arrow_columns_and_tables():
    rows = [sequence(index).tolist() for index in range(8)]
    column = pa.chunked_array([pa.array(rows[:1] + rows[:5])[1:], rows[5:]])
    for examples in column, pa.table({"x": column}):
        results = unspool.Session(sums().batch("time"), "cpu").map(examples)
        assert [one["y"].tolist() for one in results] == [sequence(index).cumsum(0).tolist() for index in range(8)]


@pytest.mark.parametrize(("bad", "message"), [([7], "index 7"), ([[0]], "'tokens'"), (["a"], "'tokens'")])
def test_map_names_the_example_at_fault_after_the_results_before_it(bad, message):
    lookup = parsed("(int64[time] tokens, float[3] table) => (y) { y = Gather(table, tokens) }")
    model = lookup.batch("time", shared="table")
    results = unspool.Session(model, "cpu").map([*[[2, 0]] * 300, bad, [1]], shared={"table": [5, 6, 7]})
    assert [one["y"].tolist() for one in itertools.islice(results, 300)] == [[7, 5]] * 300
    with pytest.raises(unspool.Error, match=f"^example 300: .*{message}"):
        next(results)


def test_each_kind_of_model_survives_pickling():
    x, state_dict = np.ones((3, 4), "float32"), unspool.load(STATE_DICT, batch_first=True)
    captured = unspool.from_torch(torch.nn.GRU(4, 2), torch.ones(2, 4), dynamic_axes={"input": {0: "time"}})
    for model, example in (
        (state_dict, x),
        (state_dict.batch("time"), x),
        (captured, x),
        (sums().batch("time"), x[:, :2]),
    ):
        session = unspool.Session(model, "cpu", threads=1)
        copy = pickle.loads(pickle.dumps(session))
        assert (copy.model.inputs, copy.model.outputs) == (model.inputs, model.outputs)
        np.testing.assert_equal(list(copy.map([example])), list(session.map([example])))


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_checkpoint_gives_its_weights_and_runs_no_code(tmp_path):
    layer, x = torch.nn.GRU(4, 3), torch.randn(5, 2, 4)
    torch.save({"epoch": 3, "state_dict": torch.nn.ModuleDict({"rnn": layer}).state_dict()}, tmp_path / "good.ckpt")
    got = unspool.Session(unspool.load(tmp_path / "good.ckpt", prefix="rnn"), "cpu").run(x)["output"]
    np.testing.assert_allclose(got, layer(x)[0].detach(), atol=1e-5)
    torch.save(Planted(tmp_path / "ran"), tmp_path / "bad.pt")
    with pytest.raises(unspool.Error, match=r"bad\.pt: torch\.load\(weights_only=True\)"):
        unspool.load(tmp_path / "bad.pt")
    assert not (tmp_path / "ran").exists()


def test_export_takes_its_options_and_logs_its_warnings(tmp_path, caplog):
    renames = {"rename_inputs": {"input": "frames"}, "rename_outputs": {"h_n": "last"}}
    options = {"dims": {"batch": 1}, "dynamic_axes": {"nothing": [0]}, "lengths": False, "initial_state": True}
    unspool.load(STATE_DICT).export(tmp_path / "a.onnx", opset=14, weights="external-data", **renames, **options)
    peer = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    assert [port.name for port in peer.get_inputs() + peer.get_outputs()] == "frames h0 c0 output last c_n".split()
    assert peer.get_inputs()[0].shape == ["time", 1, 4] and (tmp_path / "a.onnx.data").exists()
    assert onnx.load(tmp_path / "a.onnx").opset_import[0].version == 14 and "nothing" in caplog.text
    with pytest.raises(unspool.Error, match="no export option 'opsets'"):
        sums().to_onnx(opsets=14)


def test_a_model_describes_itself_and_its_names_stay_text():
    assert repr(sums()) == "<unspool.Model (x: float32[time, 2]) -> (y: float32[time, 2]), 0 parameters>"
    picture = unspool.load(sums().to_onnx(rename_inputs={"x": "<script>\0"}))._repr_svg_()
    assert r"<script>\x00: float32[time, 2]" in xml.etree.ElementTree.fromstring(picture).itertext()


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_streams_give_what_whole_sequences_do(device):
    model, x = unspool.load(STATE_DICT), np.random.default_rng(0).normal(size=(7, 4))
    whole = next(unspool.Session(model, "cpu").map([x]))["output"]
    streams = unspool.Streams(model, device)
    first, second = streams.open(), streams.open()
    early = streams.advance({first: x[:3], second: {"input": x[:1]}}, ["output"])[first]["output"]
    streams.restore(second, streams.save(first))
    streams.close(first)
    np.testing.assert_allclose(np.vstack([early, streams.advance({second: x[3:]})[second]["output"]]), whole, atol=1e-5)
    with pytest.raises(unspool.Error, match="closed"):
        streams.reset(first)


def test_streams_take_named_state_and_one_output_name():
    model = parsed("(float[2] x, float[2] before) => (after) { after = Add(x, before) }")
    streams = unspool.Streams(model, "cpu", state=[("after", "before")])
    stream = streams.open()
    totals = [streams.advance({stream: [1, 2]}, "after")[stream]["after"].tolist() for _ in range(2)]
    assert totals == [[1, 2], [2, 4]]
    with pytest.raises(unspool.Error, match=r"expected `\(output, input\)`.* found 'after'"):
        unspool.Streams(model, "cpu", state={"after": "before"})


def test_check_compares_the_devices_and_onnx_runtime():
    assert "GPU / ONNX Runtime" in unspool.check(unspool.load(STATE_DICT))
    with pytest.raises(unspool.Error, match="(?s)the check failed.*output +!"):
        unspool.check(unspool.load(STATE_DICT), np.ones((9, 2, 4)), tolerance=0)


def test_another_thread_runs_during_a_call_and_can_cancel_it():
    session = unspool.Session(endless(), "cpu", max_trips=2**62)
    with ThreadPoolExecutor() as pool:
        call = pool.submit(session.run, 1.0)
        while not call.done():
            session.cancel()
    assert call.exception().kind == "cancelled"


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_ctrl_c_stops_a_call(device):
    # A job in the background of a shell starts with the signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    session = unspool.Session(endless(), device, max_trips=2**62)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
            session.run(1.0)


def test_after_fork_the_cpu_works_and_the_rest_fails_clearly():
    model = parsed("(float[n, n] x) => (y) { y = MatMul(x, x) }")
    x, streams = np.ones((200, 200), "float32"), unspool.Streams(unspool.load(STATE_DICT), "cpu")
    sessions = [unspool.Session(model, "cpu"), unspool.Session(model, "cpu", threads=2), unspool.Session(model, "gpu")]
    for session in sessions:
        session.run(x)
    if not (child := os.fork()):
        signal.alarm(60)
        try:
            assert all(one.run(x)["y"][0, 0] == 200 for one in (*sessions[:2], unspool.Session(model, "cpu")))
            for fail in lambda: sessions[2].run(x), lambda: unspool.Session(model, "gpu"), streams.open:
                with pytest.raises(unspool.Error, match="before fork"):
                    fail()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_the_package_needs_only_numpy_and_has_the_command():
    imports = "import sys, unspool.onnxruntime; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", imports], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "onnx", "onnxruntime", "pyarrow", "dask"} & set(loaded)
    folders = os.pathsep.join([sysconfig.get_path("scripts"), os.path.join(unspool.__path__[0], "../bin")])
    for words, code, text in (["inspect", STATE_DICT], 0, "h_n"), (["inspect", "gone"], 1, "gone"), (["x"], 2, "Usage"):
        done = subprocess.run(
            ["unspool", *words], env={**os.environ, "PATH": folders}, capture_output=True, text=True, check=False
        )
        assert done.returncode == code and text in done.stdout + done.stderr
