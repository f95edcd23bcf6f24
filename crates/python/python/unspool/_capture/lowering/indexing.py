"""Gathers, scatters, and Python's brackets."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from .. import sizes
from ..origin import Refusal
from ..tensor import Tensor, alias_of, as_type, emit, write
from . import shapes
from .rules import RULES, axis_of, is_one, lowers, with_size

REDUCTIONS = {None: "none", "add": "add", "sum": "add", "multiply": "mul", "prod": "mul", "amax": "max", "amin": "min"}

Indices = Sequence[Tensor | None]


def take(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    return emit("Gather", [x, indices.long()], x.dtype, with_size(x.shape, axis, *indices.shape), axis=axis)


@lowers("embedding")
def embedding(weight: Tensor, indices: Tensor, *_: Any) -> Tensor:
    return take(weight, 0, indices)


@lowers("embedding_bag")
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    factors: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Tensor, ...]:
    """`mode` is 0 for the sum, 1 for the mean and 2 for the maximum."""
    count = offsets.shape[0] - include_last_offset
    bags = (offsets <= torch.arange(indices.shape[0])[:, None]).sum(1) - 1
    # One more bag takes what counts for none.
    bags = bags if padding_idx is None else bags.masked_fill(indices == padding_idx, count)
    rows = take(weight, 0, indices) if factors is None else take(weight, 0, indices) * factors[:, None]
    empty = weight.new_zeros(count + 1, weight.shape[1])
    result = scatter_reduce(empty, 0, bags[:, None].expand(rows.shape), rows, ("sum", "mean", "amax")[mode], False)
    # The other results serve only the gradient.
    return result[:count], offsets, offsets, offsets


@lowers("index_select")
def index_select(x: Tensor, dim: int, indices: Tensor) -> Tensor:
    return take(x, axis_of(x, dim), indices.flatten())


@lowers("gather")
def gather(x: Tensor, dim: int, indices: Tensor, sparse_grad: bool = False) -> Tensor:
    if not indices.ndim:
        return gather(x.flatten(), 0, indices[None])[0]
    return emit("GatherElements", [x, indices], x.dtype, indices.shape, axis=dim)


@lowers("take_along_dim")
def take_along_dim(x: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        return take(x.flatten(), 0, indices.flatten())
    axis = axis_of(x, dim)
    lanes = torch.broadcast_tensors(x.sum(axis, keepdim=True), indices.sum(axis, keepdim=True))[0].shape
    x, indices = (one.expand(with_size(lanes, axis, one.shape[axis])) for one in (x, indices))
    return gather(x, axis, indices)


@lowers("searchsorted")
def searchsorted(
    edges: Tensor, x: Any, out_int32: bool = False, right: bool = False, side: Any = None, sorter: Any = None
) -> Tensor:
    """By counting, which takes a comparison for each pair."""
    x = x if isinstance(x, torch.Tensor) else torch.full([], x)
    edges = edges if edges.ndim == 1 else edges[..., None, :]
    # Negated, so that NaN comes after everything.
    is_after = ~(edges > x[..., None]) if right or side == "right" else ~(edges >= x[..., None])
    return is_after.sum(-1).to(torch.int32 if out_int32 else torch.int64)


@lowers("isin")
def isin(x: Any, options: Any, assume_unique: bool = False, invert: bool = False) -> Tensor:
    return (torch.as_tensor(x)[..., None] == torch.as_tensor(options).flatten()).any(-1) ^ invert


@lowers("scatter")
def scatter(x: Tensor, dim: int, indices: Tensor, source: Any, reduce: str | None = None) -> Tensor:
    if reduce not in REDUCTIONS:
        raise Refusal(f"scattering with the reduction '{reduce}' is not supported")
    indices = indices if indices.ndim else indices[None]
    source = as_type(source, x.dtype)
    # The source may be larger than the indices.
    for axis in range(source.ndim):
        source = source.narrow(axis, 0, indices.shape[axis])
    inputs = [x, indices.long(), source.expand(indices.shape)]
    return emit("ScatterElements", inputs, x.dtype, x.shape, axis=dim, reduction=REDUCTIONS[reduce])


@lowers("scatter_reduce")
def scatter_reduce(x: Tensor, dim: int, indices: Tensor, source: Tensor, reduce: str, include_self: bool = True) -> Any:
    if not include_self:
        # The places that are written start from something that changes no result.
        x = scatter(x, dim, indices, source if reduce in ("amax", "amin") else int(reduce == "prod"))
    if reduce != "mean":
        return scatter(x, dim, indices, source, reduce)
    counts = scatter(torch.full_like(x, int(include_self)), dim, indices, 1, "sum").clamp_min(1)
    return scatter(x, dim, indices, source, "sum").div(counts, rounding_mode=None if x.is_floating_point() else "floor")


@lowers("nonzero")
def nonzero(x: Tensor) -> Tensor:
    return emit("NonZero", [x], torch.int64, [x.ndim, None]).t()


def _is_mask(index: Any) -> bool:
    return isinstance(index, torch.Tensor) and index.dtype in (torch.bool, torch.uint8)


def _without_masks(x: Tensor, indices: Indices) -> dict[int, Tensor]:
    """The integer indices for each axis that has any."""
    listed: list[Tensor | None] = []
    for index in indices:
        if index is None or not _is_mask(index):
            listed.append(index)
            continue
        for own, size in zip(index.shape, x.shape[len(listed) :], strict=False):
            sizes.require(own == size, "the shape of a mask is not that of its tensor")
        listed += nonzero(index).unbind(1)
    return {axis: index for axis, index in enumerate(listed) if index is not None}


def _as_one_axis(x: Tensor, indices: dict[int, Tensor]) -> tuple[Tensor, int, Tensor, list[int]]:
    """`x` with the indexed axes side by side, the first of them, one index into all of them, and the axes' order.

    As in NumPy, they stay where they are if they are neighbours, and else come first.
    """
    axes = list(indices)
    are_neighbours = axes[-1] - axes[0] == len(axes) - 1
    others = [axis for axis in range(x.ndim) if axis not in indices]
    order = list(range(x.ndim)) if are_neighbours else axes + others
    flat = indices[axes[0]].long()
    if len(axes) > 1:
        # Looking each index up checks it, and counts a negative one from the end.
        places = [take(torch.arange(x.shape[axis]), 0, indices[axis]) for axis in axes]
        flat = places[0]
        for axis, place in zip(axes[1:], places[1:], strict=True):
            flat = flat * x.shape[axis] + place
    return x.permute(order), order.index(axes[0]), flat, order


@lowers("index", "_unsafe_index")
def index(x: Tensor, indices: Indices) -> Tensor:
    by_axis = _without_masks(x, indices)
    ordered, first, flat, _ = _as_one_axis(x, by_axis)
    return take(ordered.flatten(first, first + len(by_axis) - 1), first, flat)


@lowers("index_put", "_unsafe_index_put")
def index_put(x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Tensor:
    values = as_type(values, x.dtype)
    given = [(axis, one) for axis, one in enumerate(indices) if one is not None]
    axis, mask = given[0]
    if len(given) == 1 and _is_mask(mask) and not accumulate:
        rest = x.ndim - axis - mask.ndim
        leading = max(values.ndim - rest, 0)
        # One value for all the chosen places needs no list of them, whose length only the run knows.
        if all(map(is_one, values.shape[:leading])):
            is_chosen = mask.bool().reshape(*mask.shape, *[1] * rest)
            return shapes.expanded(values.reshape(values.shape[leading:]).where(is_chosen, x), x.shape)
    by_axis = _without_masks(x, indices)
    ordered, first, flat, order = _as_one_axis(x, by_axis)
    merged = ordered.flatten(first, first + len(by_axis) - 1)
    count = math.prod(flat.shape)
    values = _fitted(values, with_size(merged.shape, first, *flat.shape)).reshape(with_size(merged.shape, first, count))
    places = flat.reshape(count, *[1] * (merged.ndim - first - 1)).expand(values.shape)
    result = scatter(merged, first, places, values, "add" if accumulate else None)
    return result.reshape(ordered.shape).permute([order.index(axis) for axis in range(x.ndim)])


def _fitted(values: Tensor, shape: Sequence[Any]) -> Tensor:
    """What is assigned, broadcast to its place. It may have more axes than that, of size 1."""
    return values.reshape(values.shape[max(values.ndim - len(shape), 0) :]).expand(shape)


def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return index(x, [mask])


def _on_axis(x: Tensor, dim: int, indices: Tensor) -> Indices:
    return [*[None] * axis_of(x, dim), indices.flatten()]


RULES.update(
    {
        "scatter_add": lambda x, dim, indices, source: scatter(x, dim, indices, source, "add"),
        "index_copy": lambda x, dim, indices, source: index_put(x, _on_axis(x, dim, indices), source),
        "index_fill": lambda x, dim, indices, value: index_put(x, _on_axis(x, dim, indices), value),
        "index_add": lambda x, dim, at, source, alpha=1: index_put(x, _on_axis(x, dim, at), source * alpha, True),
        "masked_select": masked_select,
        "nonzero_numpy": lambda x: nonzero(x).unbind(1),
        "where.default": lambda x: nonzero(x).unbind(1),
        "argwhere": nonzero,
        "take": lambda x, indices: take(x.flatten(), 0, indices),
        "bucketize": lambda x, edges, **options: searchsorted(edges, x, **options),
        "fill_diagonal": lambda x, value, wrap=False: x.masked_fill(torch.eye(*x.shape, dtype=torch.bool), value),
    }
)


@lowers("unique_consecutive")
def unique_consecutive(x: Tensor, inverse: bool = False, counts: bool = False, dim: int | None = None) -> Any:
    if dim is not None and x.ndim > 1:
        raise Refusal("unique_consecutive is supported only on single elements")
    flat = x.flatten()
    is_first = (torch.arange(flat.shape[0]) == 0) | (flat != flat.roll(1))
    starts = nonzero(is_first)[:, 0]
    ends = torch.cat([starts, torch.full([1], flat.shape[0])])[1:]
    return flat[starts], (is_first.cumsum(0) - 1).reshape(x.shape), ends - starts


@lowers("equal")
def equal(a: Tensor, b: Tensor) -> Any:
    if a.ndim != b.ndim:
        return False
    verdict = torch.ones([], dtype=torch.bool)
    for axis, (own, other) in enumerate(zip(a.shape, b.shape, strict=True)):
        verdict = verdict & as_type(own == other, torch.bool)
        a, b = (x.narrow(axis, 0, sizes.least(own, other)) for x in (a, b))
    return (verdict & (a == b).all()).item()


def _number(index: Any) -> Any:
    """An index or a slice's bound, with a tensor that is one integer as that."""
    is_number = isinstance(index, torch.Tensor) and not index.ndim and not _is_mask(index)
    return index.item() if is_number else index


def _axes_taken(part: Any) -> int:
    if part is None or part is ...:
        return 0
    return part.ndim if _is_mask(part) else 1


def _narrowed(x: Tensor, key: Any) -> tuple[Tensor, Indices]:
    """The view that the numbers and slices of a key give, and the tensors that index that."""
    parts = [torch.tensor(part) if isinstance(part, list | tuple | range) else _number(part) for part in _parts(key)]
    used = sum(map(_axes_taken, parts))
    if used > x.ndim:
        raise IndexError(f"{used} indices are too many for {x.ndim} axes")
    under_ellipsis = x.ndim - used
    x = alias_of(x)
    axis = 0
    indices: list[Tensor | None] = []
    for part in parts:
        if isinstance(part, bool | torch.SymBool) or _is_mask(part) and not part.ndim:
            raise Refusal("a single boolean as an index is not supported")
        if isinstance(part, torch.Tensor):
            indices.append(part)
            axis += _axes_taken(part)
            continue
        if part is None:
            x = shapes.unsqueeze(x, axis)
        elif isinstance(part, slice):
            bounds = [part.start, part.stop, 1 if part.step is None else part.step]
            x = shapes.slice_of(x, axis, *map(sizes.number_in, bounds))
        elif part is not ...:
            x = shapes.select(x, axis, part if isinstance(part, torch.SymInt) else part.__index__())
            continue
        passed = under_ellipsis if part is ... else 1
        indices += [None] * passed
        axis += passed
    return x, indices if any(one is not None for one in indices) else []


def _parts(key: Any) -> list[Any]:
    # PyTorch takes a list that holds slices for a tuple.
    is_tuple = isinstance(key, tuple) or isinstance(key, list) and any(isinstance(part, slice) for part in key)
    parts = list(key) if is_tuple else [key]
    return [part.tolist() if type(part).__module__ == "numpy" else part for part in parts]


def get_item(x: Tensor, key: Any) -> Tensor:
    view, indices = _narrowed(x, key)
    return index(view, indices) if indices else view


def set_item(x: Tensor, key: Any, values: Any) -> None:
    view, indices = _narrowed(x, key)
    values = as_type(values, x.dtype)
    write(view, index_put(view, indices, values) if indices else _fitted(values, view.shape))
