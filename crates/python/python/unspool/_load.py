"""Models from ONNX files, state dicts and checkpoints."""

import os
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from . import _native
from ._arrays import Arrays, to_array
from ._errors import Error, checking_arguments, require
from ._model import Model, Path

CHECKPOINTS = (".pt", ".pth", ".ckpt", ".bin")
# Where training scripts and frameworks put the state dict among other things.
STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model")


def load(
    source: Path | bytes | Mapping[str, Any],
    *,
    prefix: str | None = None,
    batch_first: bool = False,
    nonlinearity: Literal["tanh", "relu"] = "tanh",
) -> Model:
    """Reads an ONNX file or its bytes, or the one recurrent module of a state dict.

    A state dict may be a mapping, a `.safetensors` file, or a checkpoint, which is read by
    `torch.load(weights_only=True)` and so runs no code. The options say what a state dict cannot.
    """
    options = {"prefix": prefix, "batch_first": batch_first, "nonlinearity": nonlinearity}
    with checking_arguments("load"):
        if isinstance(source, bytes | bytearray | memoryview):
            if (prefix, batch_first, nonlinearity) != (None, False, "tanh"):
                raise Error("a prefix, batch-first and a nonlinearity are for state dicts")
            return Model(_native.Model.from_onnx(bytes(source)), None)
        if isinstance(source, Mapping):
            return _from_state_dict(dict(_tensors(source)), options)
        path = os.fspath(source)
        if path.lower().endswith(CHECKPOINTS):
            try:
                return _from_state_dict(dict(_tensors(_read_checkpoint(path))), options)
            except Error as error:
                raise error.within(path) from error.__cause__
        native = _native.Model.load(path, options)
    is_state_dict = path.lower().endswith(".safetensors")
    return Model(native, (_from_state_dict, (native.parameters(), options)) if is_state_dict else None)


def _from_state_dict(tensors: Arrays, options: dict[str, Any]) -> Model:
    native = _native.Model.from_state_dict(_native.Inputs(tensors, to_array), options)
    return Model(native, (_from_state_dict, (native.parameters(), options)))


def _read_checkpoint(path: str) -> Mapping[str, Any]:
    torch = require("torch", "a checkpoint", "unspool[torch]")
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as cause:
        raise Error(str(cause), "io") from cause
    except Exception as cause:
        advice = "save `module.state_dict()`, or give the module itself to from_torch"
        raise Error(f"torch.load(weights_only=True) cannot read it; {advice}", "damaged") from cause
    if not isinstance(content, Mapping):
        raise Error(f"expected a state dict, found {type(content).__name__}")
    return next((content[key] for key in STATE_DICT_KEYS if isinstance(content.get(key), Mapping)), content)


def _tensors(state: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in state.items():
        if isinstance(value, Mapping):
            yield from _tensors(value, f"{prefix}{key}.")
        elif hasattr(value, "shape"):
            yield f"{prefix}{key}", value
