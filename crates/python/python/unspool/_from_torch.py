"""`from_torch`, which imports PyTorch only when it is called."""

import importlib.util  # noqa: F401 (malt uses it without importing it)
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ._errors import Error, checking_arguments, require
from ._limits import check_tolerance
from ._model import DynamicAxes, Model


def from_torch(
    module: Callable[..., Any],
    /,
    *example: Any,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_axes: DynamicAxes | None = None,
    input_names: Iterable[str] | Mapping[str, str] | None = None,
    output_names: Iterable[str] | Mapping[str, str] | None = None,
    tolerance: float | None = None,
    sampling: bool = False,
) -> Model:
    """Captures a PyTorch module, method or function in evaluation mode, with Python's own control flow.

    `example` and `kwargs` are the arguments of one call. Their tensors become the inputs, named after the parameters,
    and everything else is fixed. `dynamic_axes` gives the axes that may have any size, such as
    `{"tokens": {0: "time"}}`. The outputs are `output`, or `output.0`, `output.1.0` and so on. New names are given in
    order, or by the old ones.

    The capture is compared with PyTorch on the example and at other lengths, to a relative `tolerance` of 1e-3 by
    default. What cannot be captured is an error with its file and line.

    Random draws are refused, unless `sampling` says that they are meant. The comparison is then made with a fixed
    sequence in their place.
    """
    check_tolerance(tolerance)
    for dependency in "torch", "malt", "onnx":
        require(dependency, "from_torch", "unspool[torch]")
    from ._capture import driver, signature

    if not callable(module):
        raise Error(f"expected a module or a function, found {type(module).__name__}")
    with checking_arguments("from_torch"):
        call = signature.Call(module, example, kwargs or {})
        request = driver.Request(dict(dynamic_axes or {}), input_names, output_names, tolerance, sampling)
    return driver.capture(module, call, request)
