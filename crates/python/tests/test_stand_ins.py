"""`unspool.onnxruntime` and `unspool.backend`."""

import json
import subprocess
import sys
import unittest
from pathlib import Path

import numpy as np
import onnx.backend.test
import onnx.parser
import onnxruntime
import pytest

import unspool.backend
import unspool.onnxruntime as stand_in

SCALED = """
<ir_version: 8, opset_import: ["" : 17], doc_string: "Scales.", model_version: 3, metadata_props: ["rate": "16000"]>
scaled (float[time, 2] x, float factor) => (float[time, 2] y, int64[time] best) <float factor = {2}> {
    y = Mul(x, factor)
    best = ArgMax <axis = 1, keepdims = 0> (y)
}
"""


def test_a_session_says_and_gives_what_onnx_runtimes_does():
    data = onnx.parser.parse_model(SCALED).SerializeToString()
    own, peer = (
        module.InferenceSession(data, providers=["CPUExecutionProvider"]) for module in (stand_in, onnxruntime)
    )
    for method in "get_inputs", "get_outputs", "get_overridable_initializers":
        first, second = ([(x.name, x.type, x.shape) for x in getattr(session, method)()] for session in (own, peer))
        assert first == second
    for field in "custom_metadata_map", "description", "version", "graph_name":
        assert getattr(own.get_modelmeta(), field) == getattr(peer.get_modelmeta(), field)
    assert own.get_providers() == peer.get_providers()
    for names in None, [], ["best", "y"]:
        feed = {"x": [[1.0, 3.0], [2.0, -1.0]]}
        np.testing.assert_equal(own.run(output_names=names, input_feed=feed), peer.run(names, feed))
    with pytest.raises(unspool.Error, match="no output 'z'; expected one of: y, best"):
        own.run(["z"], feed)


def test_providers_are_a_hint_and_the_session_says_what_it_took(monkeypatch):
    data = onnx.parser.parse_model(SCALED).SerializeToString()
    wishful = stand_in.InferenceSession(
        data, None, [("CUDAExecutionProvider", {"device_id": 0}), "CPUExecutionProvider"]
    )
    assert wishful.device == unspool.Session(unspool.load(data)).device
    monkeypatch.setenv("UNSPOOL_DEVICE", "gpu")
    forced = stand_in.InferenceSession(data, providers=["CPUExecutionProvider"])
    assert (forced.device, forced.get_providers()) == (unspool.devices()["gpu:0"], ["WebGpuExecutionProvider"])


def test_published_packages_answer_as_on_onnx_runtime():
    script = Path(__file__).with_name("clients.py")
    runs = [
        subprocess.Popen([sys.executable, script, name], stdout=subprocess.PIPE) for name in ("unspool", "onnxruntime")
    ]
    own, peer = (json.loads(run.communicate()[0].splitlines()[-1]) for run in runs)
    assert max(peer["silero"]) > 0.5 and "start" in peer["silero spans"] and "start" in peer["whisper spans"]
    assert peer["ddddocr beta=True"].lower() == "k7w3" and "maeo" in peer["thai2rom"]
    assert own == {name: pytest.approx(one, abs=1e-4) if isinstance(one, list) else one for name, one in peer.items()}


# ONNX computes the expected values of all its tests, some of which overflow on purpose.
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_onnxs_own_tests_of_recurrent_operators_run_through_the_backend():
    cases = onnx.backend.test.BackendTest(unspool.backend, __name__).test_cases["OnnxBackendNodeModelTest"]
    names = [name for name in dir(cases) if name.startswith(("test_lstm_", "test_gru_", "test_rnn_", "test_scan9_sum"))]
    result = unittest.TestResult()
    unittest.TestSuite(map(cases, names)).run(result)
    assert result.testsRun > 20 and not (result.errors or result.failures or result.skipped), result.errors


def test_the_backend_runs_one_node_and_knows_what_it_cannot():
    node = onnx.helper.make_node("Sub", ["a", "b"], ["c"])
    assert unspool.backend.run_node(node, [np.float32([5]), np.float32([2])]).c == [3]
    unknown = onnx.parser.parse_model(SCALED.replace("Mul", "Unheard"))
    assert not unspool.backend.is_compatible(unknown)
