"""Times another runtime for the benchmark: peer.py NAME

It reads one JSON request a line and answers each with one line. {"folder": ...} loads the workload in that folder,
runs it once and saves its outputs there; {"calls": n} gives the milliseconds of n calls, from host arrays to host
arrays. The first line that it writes is its version, or an error if it cannot start on this machine.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]
Call = Callable[[], Arrays]

BUCKETS = (8, 32, 128)
TRIALS = 3


def in_buckets(session: Any, size: int, examples: Arrays, like: Arrays) -> Arrays:
    """Sorts the examples, pads each `size` of them to a batch, and cuts the results to the lengths of `like`."""
    port, *lengths_ports = session.get_inputs()
    batch_axis = port.shape.index("batch")
    time_axis = [label for label in port.shape if label != "batch"].index("time")
    order = sorted(examples, key=lambda name: examples[name].shape[time_axis])
    results = {}
    for start in range(0, len(order), size):
        names = order[start : start + size]
        longest = examples[names[-1]]
        batch = np.zeros((*longest.shape[:batch_axis], len(names), *longest.shape[batch_axis:]), longest.dtype)
        lengths = [examples[name].shape[time_axis] for name in names]
        for row, name, length in zip(batch.swapaxes(0, batch_axis), names, lengths, strict=True):
            row.swapaxes(0, time_axis)[:length] = examples[name].swapaxes(0, time_axis)
        inputs = {port.name: batch}
        for extra in lengths_ports:
            inputs[extra.name] = np.array(lengths, np.int32 if extra.type == "tensor(int32)" else np.int64)
        output = session.run(["output"], inputs)[0].swapaxes(0, batch_axis)
        results.update({name: row[: len(like[name])] for row, name in zip(output, names, strict=True)})
    return results


class OnnxRuntime:
    def __init__(self, name: str) -> None:
        import onnxruntime

        self.library, self.devices, self.version = onnxruntime, [], f"ONNX Runtime {onnxruntime.__version__}"
        onnxruntime.set_default_logger_severity(4)
        if name == "ort-webgpu":
            import onnxruntime_ep_webgpu as plugin

            onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
            self.devices = [device for device in onnxruntime.get_ep_devices() if "WebGpu" in device.ep_name][:1]
            if not self.devices:
                raise RuntimeError("the WebGPU provider found no adapter")

    def open(self, path: Path, threads: int) -> Any:
        options = self.library.SessionOptions()
        options.intra_op_num_threads = threads
        if self.devices:
            options.add_provider_for_devices(self.devices, {})
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        return self.library.InferenceSession(path, options)

    def load_list(self, folder: Path, examples: Arrays, threads: int) -> tuple[str, Call]:
        """The fastest way to run a list of examples, and its name."""
        one, padded = self.open(folder / "model.onnx", threads), self.open(folder / "padded.onnx", threads)

        def one_at_a_time() -> Arrays:
            return {name: one.run(["output"], {"input": example})[0] for name, example in examples.items()}

        expected = one_at_a_time()
        ways: dict[str, Call] = {"one at a time": one_at_a_time}
        for size in BUCKETS:
            ways[f"buckets of {size}"] = bucketed = partial(in_buckets, padded, size, examples, expected)
            for name, output in bucketed().items():
                np.testing.assert_allclose(output, expected[name], rtol=1e-3, atol=1e-3)
        times: dict[str, list[float]] = {way: [] for way in ways}
        for _ in range(TRIALS):
            for way, call in ways.items():
                # The other session's threads spin for a while after its last call.
                time.sleep(0.06)
                times[way] += [milliseconds(call), milliseconds(call)]
        best = min(ways, key=lambda way: min(times[way]))
        return best, ways[best]

    def load(self, folder: Path, inputs: Arrays, threads: int) -> Call:
        session = self.open(folder / "model.onnx", threads)
        names = [output.name for output in session.get_outputs()]
        types = {port.name: np.int32 for port in session.get_inputs() if port.type == "tensor(int32)"}
        inputs = {name: array.astype(types.get(name, array.dtype)) for name, array in inputs.items()}
        return lambda: dict(zip(names, session.run(None, inputs), strict=True))


class PyTorch:
    def __init__(self, name: str) -> None:
        import torch

        self.torch, self.packs = torch, name == "torch-packed"
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        torch.set_grad_enabled(False)
        where = f"cuDNN on {torch.cuda.get_device_name()}, TF32 off" if self.device == "cuda" else "CPU"
        self.version = f"PyTorch {torch.__version__} ({where})"

    def load(self, folder: Path, inputs: Arrays, threads: int) -> Call:
        torch, rnn = self.torch, self.torch.nn.utils.rnn
        torch.set_num_threads(threads)
        weights = {name: torch.from_numpy(array) for name, array in np.load(folder / "weights.npz").items()}
        (rows, hidden), directions = weights["weight_hh_l0"].shape, 1 + ("weight_hh_l0_reverse" in weights)
        kind = torch.nn.LSTM if rows == 4 * hidden else torch.nn.GRU
        module = kind(inputs["input"].shape[2], hidden, len(weights) // 4 // directions, bidirectional=directions == 2)
        module.load_state_dict(weights)
        module.to(self.device).eval()
        steps, batch, _ = inputs["input"].shape
        lengths = torch.from_numpy(inputs.get("lengths", np.full(batch, steps)))

        def call() -> Arrays:
            x = torch.from_numpy(inputs["input"]).to(self.device)
            y = module(rnn.pack_padded_sequence(x, lengths, enforce_sorted=False) if self.packs else x)[0]
            if self.packs:
                y = rnn.pad_packed_sequence(y, total_length=steps)[0]
            elif "lengths" in inputs:
                y = y * (torch.arange(steps)[:, None] < lengths)[..., None].to(self.device)
            return {"output": y.cpu().numpy()}

        return call


class Package:
    """Unspool's own Python package. Numbered inputs are a list of examples."""

    def __init__(self, name: str) -> None:
        import unspool

        self.library, self.version = unspool, f"Unspool {unspool.__version__} for Python"

    def load(self, folder: Path, inputs: Arrays, threads: int) -> Call:
        model = self.library.load(folder / "model.onnx")
        if "0" not in inputs:
            return partial(self.library.Session(model, "cpu").run, inputs)
        session = self.library.Session(model.batch(ragged="time"), "cpu")
        return lambda: {name: one["output"] for name, one in zip(inputs, session.map(inputs.values()), strict=True)}


def milliseconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e3


def main() -> None:
    # Libraries print to stdout, which must carry only answers.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    name = sys.argv[1]
    try:
        peer = OnnxRuntime(name) if name.startswith("ort") else Package(name) if name == "package" else PyTorch(name)
    except (ImportError, RuntimeError) as error:
        print(json.dumps({"error": str(error)}), file=answers)
        return
    print(json.dumps({"version": peer.version}), file=answers)
    call: Call = dict
    for request in map(json.loads, sys.stdin):
        answer: dict[str, Any] = {}
        try:
            if "folder" in request:
                folder = Path(request["folder"])
                inputs = dict(np.load(folder / "inputs.npz"))
                if isinstance(peer, OnnxRuntime) and (folder / "padded.onnx").exists():
                    answer["note"], call = peer.load_list(folder, inputs, request["threads"])
                else:
                    call = peer.load(folder, inputs, request["threads"])
                outputs: dict[str, Any] = call()
                np.savez(folder / f"{name}.npz", **outputs)
            else:
                answer["times"] = [milliseconds(call) for _ in range(request["calls"])]
        except Exception as error:  # noqa: BLE001 (each runtime has error types of its own)
            answer["error"] = str(error).strip()
        print(json.dumps(answer), file=answers)


if __name__ == "__main__":
    main()
