"""The limits on what comes in from Python, which are checked before anything is copied."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from ._errors import Error

GIB = 2**30

# These are the runtime's own. It would find them out only after the copy, or without the option's name.
MAX_AXES = 15
MAX_AXIS_SIZE = 2**31 - 1
MAX_TENSOR_BYTES = 4 * GIB
MAX_FILE_BYTES = 16 * GIB
MAX_ONNX_BYTES = 2 * GIB
MAX_NESTING = 30
MAX_THREADS = 1024
MAX_UINT64 = 2**64 - 1


def past_limit(what: str, limit: str, found: object) -> Error:
    return Error(f"{what} is limited to {limit}, found {found}", "limit")


def in_gib(size: int) -> str:
    return f"{size // GIB} GiB"


def _host_bytes(shape: Sequence[int], dtype: np.dtype[Any]) -> int:
    """The runtime holds every integer in 8 bytes, and float16 in 4."""
    element = 1 if dtype.kind == "b" else max(dtype.itemsize, 4) if dtype.kind == "f" else 8
    return math.prod(shape) * element


def check_tensor(shape: Sequence[int], dtype: np.dtype[Any]) -> int:
    """Gives the bytes that it takes in the runtime."""
    if len(shape) > MAX_AXES:
        raise past_limit("a tensor", f"{MAX_AXES} axes", len(shape))
    if max(shape, default=0) > MAX_AXIS_SIZE:
        raise past_limit("the size of an axis", f"{MAX_AXIS_SIZE:,}", f"the shape {list(shape)}")
    size = _host_bytes(shape, dtype)
    if size > MAX_TENSOR_BYTES:
        raise past_limit("a tensor", in_gib(MAX_TENSOR_BYTES), f"{size:,} bytes for the shape {list(shape)}")
    return size


def check_integer(option: str, value: object, most: int) -> None:
    if not isinstance(value, numbers.Integral):
        raise Error(f"expected an integer for `{option}`, found {type(value).__name__}")
    number = int(value)
    if not 0 <= number <= most:
        # Python refuses to print an integer of thousands of digits.
        found = f"{number:,}" if number.bit_length() <= 128 else f"an integer of {number.bit_length():,} bits"
        kind = "invalid" if number < 0 else "limit"
        raise Error(f"expected `{option}` from 0 to {most:,}, found {found}", kind)


def check_tolerance(tolerance: object) -> None:
    """NaN or infinity would make a check that cannot fail."""
    if tolerance is not None and not (isinstance(tolerance, numbers.Real) and 0 <= float(tolerance) < math.inf):
        raise Error(f"expected a finite `tolerance` of 0 or more, found {tolerance!r}")
