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
from pathlib import Path
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]
Call = Callable[[], Arrays]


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

    def load(self, folder: Path, inputs: Arrays, threads: int) -> Call:
        options = self.library.SessionOptions()
        options.intra_op_num_threads = threads
        if self.devices:
            options.add_provider_for_devices(self.devices, {})
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        session = self.library.InferenceSession(folder / "model.onnx", options)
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
        peer = OnnxRuntime(name) if name.startswith("ort") else PyTorch(name)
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
                call = peer.load(folder, dict(np.load(folder / "inputs.npz")), request["threads"])
                outputs: dict[str, Any] = call()
                np.savez(folder / f"{name}.npz", **outputs)
            else:
                answer["times"] = [milliseconds(call) for _ in range(request["calls"])]
        except Exception as error:  # noqa: BLE001 (each runtime has error types of its own)
            answer["error"] = str(error)
        print(json.dumps(answer), file=answers)


if __name__ == "__main__":
    main()
