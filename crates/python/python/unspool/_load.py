"""Models from ONNX files, state dicts and checkpoints."""

import os
from collections.abc import Mapping
from typing import Any, Literal

from . import _limits, _native
from ._arrays import Arrays, check_size_of, to_array
from ._errors import Error, checking_arguments, require
from ._model import Model, Path

CHECKPOINTS = (".pt", ".pth", ".ckpt", ".bin")
# Where training scripts and frameworks put the state dict among other things.
STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model")
MAX_ENTRIES = 100_000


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
            return _from_bytes(source)
        if isinstance(source, Mapping):
            return _from_state_dict(_tensors(source), options)
        if callable(source):
            raise Error(f"expected a file or a state dict, found {type(source).__name__}; from_torch takes a module")
        return _from_file(os.fspath(source), options)


def _check_file_size(what: str, size: int) -> None:
    if size > _limits.MAX_FILE_BYTES:
        raise _limits.past_limit(what, _limits.in_gib(_limits.MAX_FILE_BYTES), f"{size:,} bytes")


def _from_bytes(data: bytes | bytearray | memoryview) -> Model:
    _check_file_size("a file", memoryview(data).nbytes)
    return Model(_native.Model.from_onnx(bytes(data)))


def _from_file(path: str, options: dict[str, Any]) -> Model:
    if path.lower().endswith(CHECKPOINTS):
        try:
            return _from_state_dict(_tensors(_read_checkpoint(path)), options)
        except Error as error:
            raise error.within(path) from error.__cause__
    native = _native.Model.load(path, options)
    return _state_dict_model(native, options) if path.lower().endswith(".safetensors") else Model(native)


def _from_state_dict(tensors: Arrays, options: dict[str, Any]) -> Model:
    return _state_dict_model(_native.Model.from_state_dict(_native.Inputs(tensors, to_array), options), options)


def _state_dict_model(native: _native.Model, options: dict[str, Any]) -> Model:
    """It is pickled as its weights, since an export would lose its optional inputs."""
    return Model(native, lambda: (_from_state_dict, (native.parameters(), options)))


def _read_checkpoint(path: str) -> Mapping[str, Any]:
    torch = require("torch", "a checkpoint", "unspool[torch]")
    try:
        _check_file_size("a file", os.path.getsize(path))
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Error:
        raise
    except OSError as cause:
        raise Error(str(cause), "io") from cause
    except Exception as cause:
        advice = "save `module.state_dict()`, or give the module itself to from_torch"
        raise Error(f"torch.load(weights_only=True) cannot read it; {advice}", "damaged") from cause
    if not isinstance(content, Mapping):
        raise Error(f"expected a state dict, found {type(content).__name__}")
    return next((content[key] for key in STATE_DICT_KEYS if isinstance(content.get(key), Mapping)), content)


def _tensors(state: Mapping[str, Any]) -> dict[str, Any]:
    """Those of nested mappings, by their dotted names.

    Mappings can contain themselves and tensors can share their memory, so a small checkpoint may stand for any size.
    """
    tensors: dict[str, Any] = {}
    entries = 0

    def add(mapping: Mapping[str, Any], prefix: str, depth: int) -> None:
        nonlocal entries
        entries += len(mapping)
        if entries > MAX_ENTRIES:
            raise _limits.past_limit("a state dict", f"{MAX_ENTRIES:,} entries", f"{entries:,} or more")
        if depth > _limits.MAX_NESTING:
            raise _limits.past_limit("the nesting of a state dict", f"{_limits.MAX_NESTING}", f"more at '{prefix}'")
        for key, value in mapping.items():
            if isinstance(value, Mapping):
                add(value, f"{prefix}{key}.", depth + 1)
            elif hasattr(value, "shape"):
                tensors[f"{prefix}{key}"] = value

    add(state, "", 1)
    sizes = (check_size_of(f"tensor '{name}'", tensor) for name, tensor in tensors.items())
    _check_file_size("a state dict", sum(sizes))
    return tensors
