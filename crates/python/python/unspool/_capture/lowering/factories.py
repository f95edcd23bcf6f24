"""New tensors, and single numbers out of them."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from .. import sizes
from ..graph import Size, graph, untraced
from ..tensor import Tensor, Traced, as_type, emit, value_of
from .pointwise import common_type
from .rules import RULES, lowers
from .shapes import expanded


def type_of_numbers(*numbers: Any) -> torch.dtype:
    return common_type(*map(sizes.number_in, numbers))


@lowers("full")
def full(shape: Sequence[Size], value: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return expanded(as_type(value, dtype or type_of_numbers(value)), shape)


@lowers("full_like", "fill")
def full_like(x: Tensor, value: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return full(x.shape, value, dtype or x.dtype)


@lowers("new_full")
def new_full(x: Tensor, shape: Sequence[Size], value: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return full(shape, value, dtype or x.dtype)


def _add_rules_that_fill(name: str, value: int) -> None:
    RULES[name] = lambda shape, dtype=None, **_: full(shape, value, dtype or torch.get_default_dtype())
    RULES[f"{name}_like"] = lambda x, **options: full_like(x, value, **options)
    RULES[f"new_{name}"] = lambda x, shape, **options: new_full(x, shape, value, **options)


_add_rules_that_fill("zeros", 0)
_add_rules_that_fill("ones", 1)
# What `empty` holds is not defined, so it may as well be zeros.
_add_rules_that_fill("empty", 0)
RULES["zero"] = RULES["zeros_like"]
RULES["scalar_tensor"] = lambda value, dtype=None, **_: full([], value, dtype or torch.get_default_dtype())
RULES["lift_fresh"] = RULES["lift_fresh_copy"] = lambda x: x if isinstance(x, Traced) else Traced(graph().constant(x))


@lowers("arange")
def arange(*bounds: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    start, end, step = start_end_and_step(bounds)
    count = sizes.greatest(steps_between(start, end, step), 0)
    places: Tensor = emit("Range", [sizes.scalar(number) for number in (0, count, 1)], torch.int64, [count])
    places = places if sizes.same(step, 1) else places * step
    return as_type(places if sizes.same(start, 0) else places + start, dtype or type_of_numbers(*bounds))


def start_end_and_step(bounds: Sequence[Any]) -> tuple[Any, ...]:
    """From the one, two or three arguments of a range."""
    return (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]


def steps_between(start: Any, end: Any, step: Any) -> Size:
    """The length of a range, or less than 0 for an empty one."""
    if type_of_numbers(start, end, step).is_floating_point:
        return math.ceil((end - start) / step)
    if isinstance(step, int):
        return sizes.plain(((end - start if step > 0 else start - end) + abs(step) - 1) // abs(step))
    return -((start - end) // step)


def linspace(start: Any, end: Any, steps: Size, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    points = start + torch.arange(steps) / sizes.greatest(steps - 1, 1) * (end - start)
    return as_type(points, dtype or points.dtype)


@lowers("eye")
def eye(rows: Size, columns: Size = None, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    ones = torch.arange(rows)[:, None] == torch.arange(rows if columns is None else columns)
    return as_type(ones, dtype or torch.get_default_dtype())


@lowers("one_hot")
def one_hot(x: Tensor, num_classes: Size = -1) -> Tensor:
    count = x.max().item() + 1 if sizes.same(num_classes, -1) else num_classes
    graph().require(value_of((x >= 0) & (x < count)), "a class is out of range")
    return (x[..., None] == torch.arange(count)).long()


@lowers("item", "_local_scalar_dense")
def item(x: Tensor) -> Any:
    known = value_of(x).known
    if known is not None:
        with untraced():
            return known.item()
    return sizes.content(value_of(x.reshape([])))
