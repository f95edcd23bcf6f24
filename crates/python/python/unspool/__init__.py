"""Recurrent networks on any GPU: captured from PyTorch, batched automatically and exported to ONNX.

    model = unspool.from_torch(module, tokens, dynamic_axes={"tokens": {0: "time"}})  # or unspool.load(path)
    for result in unspool.Session(model.batch(ragged="time")).map(sentences): ...

`unspool.onnxruntime`, `unspool.backend` and `unspool.dask` are imported by name.
"""

from ._check import check
from ._devices import devices
from ._errors import Error
from ._from_torch import from_torch
from ._load import load
from ._model import Model, Port
from ._native import Stream, __version__
from ._session import Session
from ._streams import Streams

__all__ = [
    "Error",
    "Model",
    "Port",
    "Session",
    "Stream",
    "Streams",
    "__version__",
    "check",
    "devices",
    "from_torch",
    "load",
]
