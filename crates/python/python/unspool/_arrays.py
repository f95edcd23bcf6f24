"""What users have, as the plain NumPy arrays that the native module reads."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _arrow, _limits
from ._errors import Error

Array = NDArray[Any]
Arrays = dict[str, Array]
# A size, a label or `None` for each axis.
Axes = tuple[int | str | None, ...]

NATIVE_TYPES = {"float16", "float32", "float64", "uint8", "int8", "int16", "int32", "int64", "bool"}


def to_array(name: str, value: Any) -> Array:
    """An aligned, row-major array of a type that Unspool has. It is a view where the layout allows."""
    try:
        array = _as_numpy(value)
        if array.dtype == object:
            # How pandas holds a nested list: an array of arrays.
            check_size(array)
            array = np.array(array.tolist())
        _limits.check_tensor(array.shape, array.dtype)
        return np.require(array, _native_type(array), ["C_CONTIGUOUS", "ALIGNED", "ENSUREARRAY"])
    except Error as error:
        raise error.within(f"input '{name}'") from None
    except (TypeError, ValueError, RuntimeError, OverflowError) as cause:
        is_bundle = isinstance(value, tuple | list) and any(hasattr(item, "shape") for item in value)
        advice = "; several inputs go in a mapping, and several examples to `map`" if is_bundle else ""
        raise Error(f"input '{name}' is not a rectangular array of numbers{advice}: {cause}") from cause


def _as_numpy(value: Any) -> Array:
    if _arrow.is_array(value):
        return _arrow.to_array(value)
    if _is_torch_tensor(value):
        return _from_torch(value)
    if np.ma.is_masked(value):
        raise Error("it has masked elements")
    if not isinstance(value, np.ndarray):
        check_size(value)
    return np.asarray(value)


def _from_torch(tensor: Any) -> Array:
    """A view if it can be one, which is measured later. NumPy has no bfloat16."""
    is_bfloat16 = tensor.dtype == sys.modules["torch"].bfloat16
    if is_bfloat16 or not tensor.is_cpu:
        check_size(tensor)
    return (tensor.float() if is_bfloat16 else tensor).numpy(force=True)


def _is_torch_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def check_size(value: Any) -> int:
    """Gives the bytes that a value would take in the runtime, and refuses it if it is past a limit.

    A broadcast array or lists that share their rows can stand for terabytes, and a list can contain itself. Only the
    first item of each level is looked at: NumPy stops at once at any other that has another shape.
    """
    shape: list[int] = []
    for _ in range(_limits.MAX_AXES + 1):
        if isinstance(value, np.ndarray) and value.dtype == object and value.size:
            shape += value.shape
            value = value.flat[0]
        elif isinstance(value, Sequence) and not isinstance(value, str | bytes | memoryview):
            # An empty list counts as an element, since it takes as long to visit.
            shape.append(len(value) or 1)
            value = value[0] if value else 0
        else:
            # A lazy array, such as Dask's, may not know a size.
            shape += [size for size in getattr(value, "shape", ()) if isinstance(size, int)]
            return _limits.check_tensor(shape, _element_type(value))
    raise _limits.past_limit("a tensor", f"{_limits.MAX_AXES} axes", "lists that are nested deeper")


def check_size_of(place: str, value: Any) -> int:
    """`check_size`, whose error names the place."""
    try:
        return check_size(value)
    except Error as error:
        raise error.within(place) from None


def _element_type(value: Any) -> np.dtype[Any]:
    """Near enough to tell how many bytes an element takes."""
    if _is_torch_tensor(value):
        if value.is_floating_point():
            return np.dtype("float64" if value.element_size() == 8 else "float32")
        return np.dtype("bool" if value.dtype == sys.modules["torch"].bool else "int64")
    dtype = getattr(value, "dtype", None)
    return dtype if isinstance(dtype, np.dtype) else np.dtype("bool" if isinstance(value, bool) else "float64")


def _native_type(array: Array) -> str:
    if array.dtype.name in NATIVE_TYPES:
        return array.dtype.name
    if array.dtype.kind == "u" and array.max(initial=0) <= np.iinfo(np.int64).max:
        return "int64"
    raise Error(f"expected floats, booleans or integers that fit int64, found {array.dtype}")


class Converter:
    """`to_array` for inputs of known axes, which say what an empty list is a list of."""

    def __init__(self, axes: Mapping[str, Axes | None]) -> None:
        self.axes = axes

    def __call__(self, name: str, value: Any) -> Array:
        array = to_array(name, value)
        missing = (self.axes.get(name) or ())[array.ndim :]
        if array.size or not missing:
            return array
        return array.reshape(*array.shape, *(size if isinstance(size, int) else 0 for size in missing))


def by_name(inputs: Any, names: Sequence[str]) -> dict[str, Any]:
    """A mapping as a dict. Anything else is the first input."""
    if isinstance(inputs, Mapping):
        return dict(inputs)
    if not names:
        raise Error("the model has no input")
    return {names[0]: inputs}
