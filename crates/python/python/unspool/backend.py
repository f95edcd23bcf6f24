"""Unspool as an `onnx.backend`. The device "CPU" is the CPU path, and "CUDA" or "GPU" any GPU."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from . import _native
from ._errors import Error
from ._load import load
from ._session import Session

__all__ = ["Backend", "is_compatible", "prepare", "run", "run_model", "run_node", "supports_device"]


def _device_name(device: str) -> str | None:
    kind, colon, number = device.upper().partition(":")
    return {"CPU": "cpu", "CUDA": f"gpu{colon}{number}", "GPU": f"gpu{colon}{number}"}.get(kind)


class _Prepared(base.BackendRep):
    def __init__(self, session: Session) -> None:
        self._session = session

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes the inputs by name, or in order. The outputs can be indexed by either."""
        if isinstance(inputs, list | tuple):
            names = [port.name for port in sorted(self._session.model.inputs, key=lambda port: port.optional)]
            if len(inputs) > len(names):
                raise Error(f"expected at most {len(names)} inputs, found {len(inputs)}")
            inputs = dict(zip(names, inputs, strict=False))
        outputs = self._session.run(inputs)
        return base.namedtupledict("Outputs", list(outputs))(*outputs.values())


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        name = _device_name(device)
        return name == "cpu" or (name is not None and bool(_native.adapters()))

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            load(model.SerializeToString())
        except Error:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> _Prepared:
        return _Prepared(Session(load(model.SerializeToString()), _device_name(device) or device))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        helper = onnx.helper
        named = inputs if isinstance(inputs, Mapping) else dict(zip(filter(None, node.input), inputs, strict=True))
        arrays = {name: np.asarray(value) for name, value in named.items()}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in arrays.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid("", kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], "node", declared, results), opset_imports=[opset])
        return cls.prepare(model, device).run(arrays)


is_compatible, supports_device = Backend.is_compatible, Backend.supports_device
prepare, run_model, run_node = Backend.prepare, Backend.run_model, Backend.run_node
run = run_model
