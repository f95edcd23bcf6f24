"""What users have, as the plain NumPy arrays that the native module reads."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _arrow
from ._errors import Error

Array = NDArray[Any]
Arrays = dict[str, Array]
Shape = tuple[int | str | None, ...]

NATIVE_TYPES = {"float16", "float32", "float64", "uint8", "int8", "int16", "int32", "int64", "bool"}


def to_array(name: str, value: Any) -> Array:
    """An aligned, row-major array of a type that Unspool has. It is a view where the layout allows."""
    try:
        array = np.asarray(_unwrapped(value))
        if array.dtype == object:
            # How pandas holds a nested list: an array of arrays.
            array = np.array(array.tolist())
        return np.require(array, _native_type(array), ["C_CONTIGUOUS", "ALIGNED", "ENSUREARRAY"])
    except Error as error:
        raise error.within(f"input '{name}'") from None
    except (TypeError, ValueError, RuntimeError, OverflowError) as cause:
        raise Error(f"input '{name}' is not a rectangular array of numbers: {cause}") from cause


def _unwrapped(value: Any) -> Any:
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if np.ma.is_masked(value):
        raise Error("it has masked elements")
    return _arrow.to_array(value) if _arrow.is_array(value) else value


def _native_type(array: Array) -> str:
    if array.dtype.name in NATIVE_TYPES:
        return array.dtype.name
    if array.dtype.kind == "u" and array.max(initial=0) <= np.iinfo(np.int64).max:
        return "int64"
    raise Error(f"expected floats, booleans or integers that fit int64, found {array.dtype}")


class Converter:
    """`to_array` for inputs of known shapes, which say what an empty list is a list of."""

    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        self.shapes = shapes

    def __call__(self, name: str, value: Any) -> Array:
        array = to_array(name, value)
        missing = self.shapes.get(name, ())[array.ndim :]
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
