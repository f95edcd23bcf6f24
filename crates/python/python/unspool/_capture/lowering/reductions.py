"""Functions along axes."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from .. import sizes
from ..graph import Size, graph
from ..tensor import Tensor, as_type, emit, emit_several, value_of
from .rules import RULES, axis_of, lowers, with_size

Dims = int | Sequence[int] | None


def _axes(x: Tensor, dim: Dims) -> list[int]:
    listed = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return sorted(axis_of(x, one) for one in listed) if x.ndim else []


def reduce(op: str, x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    x, axes = as_type(x, dtype or x.dtype), _axes(x, dim)
    if x.dtype == torch.bool:
        return reduce(op, x.long(), dim, keepdim).bool()
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdim or axis not in axes]
    return emit(op, [x, graph().literal(axes)], x.dtype, shape, keepdims=int(keepdim)) if axes else x


def _widened(x: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    return dtype or (x.dtype if x.is_floating_point() else torch.int64)


def accumulate(op: str, x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    return reduce(op, x, dim, keepdim, _widened(x, dtype))


def running(op: str, x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    x = as_type(x, _widened(x, dtype))
    return emit(op, [x, sizes.scalar(dim)], x.dtype, x.shape) if x.ndim else x


def best_index(op: str, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    if dim is None or not x.ndim:
        return best_index(op, x.flatten(), 0).reshape([1] * x.ndim * keepdim)
    axis = axis_of(x, dim)
    shape = with_size(x.shape, axis, *[1] * keepdim)
    return emit(op, [x.long() if x.dtype == torch.bool else x], torch.int64, shape, axis=axis, keepdims=int(keepdim))


def best(which: str, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    values = reduce(f"Reduce{which}", x, dim, keepdim)
    return values if dim is None else (values, best_index(f"Arg{which}", x, dim, keepdim))


def running_best(which: str, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """By doubling the distance, as often as the longest axis allows."""
    x = x.movedim(dim, -1)
    places = torch.arange(x.shape[-1])
    values, indices = x, places.expand(x.shape)
    for shift in range(int(x.shape[-1]).bit_length() if isinstance(x.shape[-1], int) else 31):
        earlier = (places - 2**shift).clamp_min(0)
        rival = values[..., earlier]
        wins = (rival > values if which == "Max" else rival < values) | rival.isnan() & ~values.isnan()
        values, indices = rival.where(wins, values), indices[..., earlier].where(wins, indices)
    return values.movedim(-1, dim), indices.movedim(-1, dim)


def softmax(op: str, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    x = as_type(x, dtype if isinstance(dtype, torch.dtype) else x.dtype)
    return emit(op, [x], x.dtype, x.shape, axis=dim) if x.ndim else softmax(op, x[None], 0)[0]


@lowers("topk")
def topk(x: Tensor, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Tensor, ...]:
    axis = axis_of(x, dim)
    types = [(dtype, with_size(x.shape, axis, k)) for dtype in (x.dtype, torch.int64)]
    return tuple(emit_several("TopK", [x, sizes.vector([k])], types, axis=axis, largest=int(largest)))


def variance(x: Tensor, dim: Dims, correction: float | None = None, keepdim: bool = False) -> Tensor:
    count = math.prod(x.shape[axis] for axis in _axes(x, dim))
    freedom = as_type(count - (1 if correction is None else correction), x.dtype).clamp_min(0)
    return (x - x.mean(dim, keepdim=True)).square().sum(dim, keepdim=keepdim) / freedom


@lowers("linalg_vector_norm")
def vector_norm(x: Tensor, p: float = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    x = as_type(x, dtype or x.dtype)
    if p == 2:
        return reduce("ReduceSum", x * x, dim, keepdim).sqrt()
    if math.isinf(p):
        return reduce("ReduceMax" if p > 0 else "ReduceMin", x.abs(), dim, keepdim)
    if p in (0, 1):
        return reduce("ReduceSum", x.abs() if p else x != 0, dim, keepdim, x.dtype)
    return reduce("ReduceSum", x.abs() ** p, dim, keepdim) ** (1 / p)


@lowers("kthvalue")
def kth_smallest(x: Tensor, k: Size, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    return tuple(part.narrow(dim, k - 1, 1) if keepdim else part.select(dim, k - 1) for part in topk(x, k, dim, False))


@lowers("median")
def median(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return median(x.flatten(), 0)[0]
    values, indices = kth_smallest(x, (x.shape[dim] + 1) // 2, dim, keepdim)
    largest, where = best("Max", x, dim, keepdim)
    return largest.where(largest.isnan(), values), where.where(largest.isnan(), indices)


@lowers("bincount")
def bincount(x: Tensor, weights: Tensor | None = None, minlength: Size = 0) -> Tensor:
    graph().require(value_of(x >= 0), "`bincount` takes no negative number")
    weights = torch.ones_like(x, dtype=torch.int64) if weights is None else weights
    needed = torch.cat([x + 1, x.new_zeros(1)]).max().item()
    return weights.new_zeros(sizes.greatest(needed, minlength)).index_add(0, x, weights)


@lowers("_unique2")
def unique(x: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False) -> Any:
    ascending, order = x.flatten().sort()
    values, groups, counts = ascending.unique_consecutive(return_inverse=True, return_counts=True)
    return values, groups.scatter(0, order, groups).reshape(x.shape), counts


@lowers("_is_all_true")
def validated(x: Tensor) -> Tensor:
    """`torch.distributions` asks this before it raises an error, which is left to the run."""
    graph().require(value_of(x), "a distribution has a parameter or a value outside its range")
    return torch.tensor(True)


for _which in "Min", "Max":
    RULES[_which.lower()] = functools.partial(best, _which)
    RULES[f"a{_which.lower()}"] = functools.partial(reduce, f"Reduce{_which}")
    RULES[f"arg{_which.lower()}"] = functools.partial(best_index, f"Arg{_which}")
    RULES[f"cum{_which.lower()}"] = functools.partial(running_best, _which)
RULES["softmax"] = RULES["_softmax"] = functools.partial(softmax, "Softmax")
RULES["log_softmax"] = RULES["_log_softmax"] = functools.partial(softmax, "LogSoftmax")
RULES.update(
    {
        "sum": functools.partial(accumulate, "ReduceSum"),
        "prod": functools.partial(accumulate, "ReduceProd"),
        "mean": functools.partial(reduce, "ReduceMean"),
        "logsumexp": lambda x, dim, keepdim=False: reduce("ReduceLogSumExp", x * 1.0, dim, keepdim),
        "any": lambda x, dim=None, keepdim=False: accumulate("ReduceSum", x.bool(), dim, keepdim) > 0,
        "all": lambda x, dim=None, keepdim=False: accumulate("ReduceSum", ~x.bool(), dim, keepdim) == 0,
        "count_nonzero": lambda x, dim=None: accumulate("ReduceSum", x.bool(), dim),
        "cumsum": functools.partial(running, "CumSum"),
        "cumprod": functools.partial(running, "CumProd"),
        "logcumsumexp": functools.partial(running, "LogCumSumExp"),
        "sort": lambda x, dim=-1, descending=False, stable=None: topk(x, x.shape[dim], dim, descending),
        "argsort": lambda x, dim=-1, descending=False, stable=None: topk(x, x.shape[dim], dim, descending)[1],
        "var.correction": lambda x, dim=None, **options: variance(x, dim, **options),
        "var.dim": lambda x, dim, unbiased=True, keepdim=False: variance(x, dim, int(unbiased), keepdim),
        "var.default": lambda x, unbiased=True: variance(x, None, int(unbiased)),
        "std": lambda *arguments, **options: torch.var(*arguments, **options).sqrt(),
        "norm": lambda x, p=2, dim=None, keepdim=False, **_: vector_norm(x, 2 if p is None else p, dim, keepdim),
    }
)
