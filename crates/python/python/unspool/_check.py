"""Comparing the GPU, the CPU and the export in ONNX Runtime."""

import importlib.machinery
import os
import pathlib
from typing import Any

from . import _native
from ._arrays import by_name, to_array
from ._errors import Error, checking_arguments
from ._limits import check_tolerance
from ._model import Model, check_model


def point_to_onnxruntime() -> None:
    """Has the native module load the ONNX Runtime of this Python, rather than that of the first on `PATH`."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    # Not through `sys.modules`, where the stand-in may be.
    spec = importlib.machinery.PathFinder.find_spec("onnxruntime")
    if spec and spec.origin:
        folder = pathlib.Path(spec.origin).parent / "capi"
        for library in *folder.glob("libonnxruntime.*"), *folder.glob("onnxruntime.dll"):
            os.environ.setdefault("ORT_DYLIB_PATH", str(library))


def check(model: Model, inputs: Any = None, *, tolerance: float | None = None) -> str:
    """Runs a model on the GPU, on the CPU and, exported, in ONNX Runtime; on made-up inputs if there are none.

    Gives the table of the largest differences, and raises an error that holds it if one is past `tolerance`.
    """
    check_model(model)
    check_tolerance(tolerance)
    point_to_onnxruntime()
    with checking_arguments("check"):
        names = [port.name for port in model.inputs]
        given = None if inputs is None else _native.Inputs(by_name(inputs, names), to_array)
        passed, table = model._native.check(given, tolerance)
    if not passed:
        raise Error(f"the check failed:\n{table}")
    return table
