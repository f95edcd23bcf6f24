"""`int`, `float`, `math` and their like, on numbers that only the run knows."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from . import sizes
from .tensor import as_type
from .torch_functions import is_captured


def _on_numbers(function: Callable[..., Any], dynamic: Callable[..., Any]) -> Callable[..., Any]:
    def overload(*arguments: Any, **options: Any) -> Any:
        numbers = [sizes.plain(sizes.as_number(argument)) for argument in arguments]
        return (dynamic if is_captured(numbers) else function)(*numbers, **options)

    return overload


def _through_tensors(function: Callable[..., Any]) -> Callable[..., Any]:
    def overload(*numbers: Any) -> Any:
        # Python computes in float64, which decides roundings of sizes.
        dtype = torch.float32 if any(isinstance(number, torch.SymFloat) for number in numbers) else torch.float64
        return function(*(as_type(number, dtype) for number in numbers)).item()

    return overload


def _logarithm(base: int, x: Any) -> Any:
    """Exact for the powers of its base, as in `ceil(log2(length))`."""
    exponent = x.log() / math.log(base)
    return exponent.round().where(base ** exponent.round() == x, exponent)


def power(base: Any, exponent: Any) -> Any:
    """`base ** exponent`. PyTorch would ask for the sign of the exponent, which decides the type."""
    if isinstance(base, int | torch.SymInt) and isinstance(exponent, torch.SymInt):
        sizes.require(exponent >= 0, "an integer is raised to a negative power; make it a float")
        exponent = sizes.greatest(exponent, 0)
    return base**exponent


def shifted_left(number: Any, places: Any) -> Any:
    return number * power(2, places) if isinstance(places, torch.SymInt) else number << places


def _from_numpy(function: Callable[..., Any], dynamic: Callable[..., Any]) -> Callable[..., Any]:
    """NumPy's function, which is often used on sizes in place of `math`'s."""

    def overload(x: Any, *arguments: Any, **options: Any) -> Any:
        if not isinstance(x, sizes.SYMBOLIC) or arguments or options:
            return function(x, *arguments, **options)
        return torch.sym_float(dynamic(x))

    return overload


_DYNAMIC_NUMBERS: dict[Any, Callable[..., Any]] = {
    int: torch.sym_int,
    float: torch.sym_float,
    round: round,
    math.sqrt: torch.sym_sqrt,
    math.pow: lambda base, exponent: torch.sym_float(base) ** exponent,
    math.log2: _through_tensors(functools.partial(_logarithm, 2)),
    math.log10: _through_tensors(functools.partial(_logarithm, 10)),
    math.log: _through_tensors(lambda x, base=None: x.log() if base is None else x.log() / base.log()),
    **{function: function for function in (math.floor, math.ceil, math.trunc)},
    **{
        getattr(math, name): _through_tensors(getattr(torch, name))
        for name in ("exp", "log1p", "sin", "cos", "tanh", "isnan", "isinf", "isfinite")
    },
}

FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{
        getattr(np, name): _from_numpy(getattr(np, name), _DYNAMIC_NUMBERS[getattr(math, name)])
        for name in ("sqrt", "ceil", "floor", "exp", "log", "log2")
    },
    **{function: _on_numbers(function, dynamic) for function, dynamic in _DYNAMIC_NUMBERS.items()},
}
