"""Views, and the operators that only move elements."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import sizes
from ..graph import MAX_INT64, Size, graph
from ..origin import Refusal
from ..tensor import Tensor, View, alias_of, as_type, copy_of, emit, is_contiguous, value_of, view_of
from .pointwise import common_type
from .rules import RULES, axis_of, broadcast, is_one, lowers, with_size


def numel(x: Tensor) -> Size:
    return math.prod(x.shape)


def _reshaped(x: Tensor, shape: Sequence[Size]) -> Tensor:
    if len(shape) == x.ndim and all(map(sizes.same, shape, x.shape)):
        return x
    return emit("Reshape", [x, sizes.vector(shape)], x.dtype, shape, allowzero=1)


def _reordering(x: Tensor, read: Callable[[Tensor], Tensor]) -> Tensor:
    """A view with all of the elements, in their order."""
    return view_of(x, View(read, lambda base, new: _reshaped(new, base.shape), keeps_order=True))


def any_view(x: Tensor, read: Callable[[Tensor], Tensor]) -> Tensor:
    """A view that is written by finding out where each of its elements came from."""

    def write(base: Tensor, new: Tensor) -> Tensor:
        places = read(torch.arange(numel(base)).reshape(base.shape))
        return base.flatten().scatter(0, places.flatten(), new.flatten()).reshape(base.shape)

    return view_of(x, View(read, write, keeps_order=False))


@lowers("view", "_unsafe_view")
def view(x: Tensor, shape: Sequence[Size]) -> Tensor:
    if isinstance(shape, torch.dtype):
        raise Refusal("viewing a tensor as another type is not supported")
    given = math.prod(size for size in shape if not sizes.same(size, -1))
    shape = [sizes.plain(numel(x) // given if sizes.same(size, -1) else size) for size in shape]
    return _reordering(x, lambda base: _reshaped(base, shape))


@lowers("reshape")
def reshape(x: Tensor, shape: Sequence[Size]) -> Tensor:
    return view(contiguous(x), shape)


@lowers("contiguous")
def contiguous(x: Tensor, memory_format: Any = None) -> Tensor:
    return x if is_contiguous(x) else copy_of(x)


@lowers("flatten")
def flatten(x: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    first, last = axis_of(x, start_dim), axis_of(x, end_dim) + 1
    return reshape(x, [*x.shape[:first], math.prod(x.shape[first:last]), *x.shape[last:]])


@lowers("unflatten")
def unflatten(x: Tensor, dim: int, parts: Sequence[Size]) -> Tensor:
    rest = x.shape[dim] // math.prod(size for size in parts if not sizes.same(size, -1))
    return view(x, with_size(x.shape, axis_of(x, dim), *(rest if sizes.same(size, -1) else size for size in parts)))


@lowers("unsqueeze")
def unsqueeze(x: Tensor, dim: int) -> Tensor:
    axis = axis_of(x, dim, 1)
    shape = [*x.shape[:axis], 1, *x.shape[axis:]]
    return _reordering(x, lambda base: emit("Unsqueeze", [base, graph().literal([axis])], x.dtype, shape))


@lowers("squeeze")
def squeeze(x: Tensor, dims: int | Sequence[int] | None = None) -> Tensor:
    """A tensor's rank is fixed, so a dynamic axis goes only if it is named, and may be 1 in the example."""
    if dims is None:
        axes = [axis for axis, size in enumerate(x.shape) if sizes.in_example(size) == 1]
    else:
        named = [axis_of(x, dim) for dim in ([dims] if isinstance(dims, int) else dims) if x.ndim]
        axes = [axis for axis in named if sizes.in_example(x.shape[axis]) in (1, None)]
    if not axes:
        return alias_of(x)
    shape = [size for axis, size in enumerate(x.shape) if axis not in axes]
    return _reordering(x, lambda base: emit("Squeeze", [base, graph().literal(axes)], x.dtype, shape))


@lowers("permute")
def permute(x: Tensor, dims: Sequence[int]) -> Tensor:
    order = [axis_of(x, dim) for dim in dims]
    if order == sorted(order):
        return alias_of(x)

    def read(base: Tensor) -> Tensor:
        return emit("Transpose", [base], x.dtype, [base.shape[axis] for axis in order], perm=order)

    inverse = [order.index(axis) for axis in range(x.ndim)]
    return view_of(x, View(read, lambda _, new: permute(new, inverse), keeps_order=False))


@lowers("transpose", "swapaxes", "swapdims")
def transpose(x: Tensor, first: int, second: int) -> Tensor:
    a, b = axis_of(x, first), axis_of(x, second)
    return permute(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.ndim)])


def _scattered(base: Tensor, axis: int, places: Tensor, new: Tensor) -> Tensor:
    """`base` with `new` at these places on an axis."""
    places = places.reshape([size if own == axis else 1 for own, size in enumerate(new.shape)])
    return emit("ScatterElements", [base, places.expand(new.shape), new], base.dtype, base.shape, axis=axis)


@lowers("select")
def select(x: Tensor, dim: int, index: Size) -> Tensor:
    axis = axis_of(x, dim)
    if isinstance(index, int) and isinstance(x.shape[axis], int) and not -x.shape[axis] <= index < x.shape[axis]:
        raise IndexError(f"index {index} is out of range for an axis of size {x.shape[axis]}")

    def read(base: Tensor) -> Tensor:
        return emit("Gather", [base, sizes.scalar(index)], x.dtype, with_size(x.shape, axis), axis=axis)

    def write(base: Tensor, new: Tensor) -> Tensor:
        return _scattered(base, axis, as_type(index, torch.int64), new.unsqueeze(axis))

    return view_of(x, View(read, write, keeps_order=axis == 0))


def _clamped(bound: Size, size: Size) -> Size | None:
    if sizes.at_most(0, bound):
        return size if sizes.same(bound, MAX_INT64) else sizes.least(bound, size)
    return sizes.greatest(size + bound, 0) if sizes.at_most(bound, -1) else None


def slice_size(size: Size, start: Size, end: Size, step: Size) -> Size | None:
    """The length of a slice with a positive step, unless that depends on the sign of a bound."""
    first, last = _clamped(start, size), _clamped(end, size)
    if first is None or last is None:
        return None
    return sizes.plain((sizes.greatest(last - first, 0) + step - 1) // step)


@lowers("slice")
def slice_of(x: Tensor, dim: int = 0, start: Size = None, end: Size = None, step: Size = 1) -> Tensor:
    axis = axis_of(x, dim)
    start = 0 if start is None else start
    end = MAX_INT64 if end is None else end
    if sizes.at_most(step, 0):
        raise ValueError("the step of a slice must be positive")
    size = slice_size(x.shape[axis], start, end, step)
    if sizes.same(size, x.shape[axis]):
        return alias_of(x)
    # A loop's `x[t : t + 1]` is then the same row as `x[t]`.
    if is_one(size) and isinstance(start, torch.SymInt) and sizes.at_most(0, start):
        return unsqueeze(select(x, axis, start), axis)

    def cut(base: Tensor, own: int) -> Tensor:
        bounds = [sizes.vector([number]) for number in (start, end, own, step)]
        return emit("Slice", [base, *bounds], base.dtype, with_size(base.shape, own, size))

    def write(base: Tensor, new: Tensor) -> Tensor:
        return _scattered(base, axis, cut(torch.arange(base.shape[axis]), 0), new)

    return view_of(x, View(lambda base: cut(base, axis), write, keeps_order=axis == 0 and is_one(step)))


@lowers("narrow")
def narrow(x: Tensor, dim: int, start: Size, length: Size) -> Tensor:
    axis, start = axis_of(x, dim), sizes.number_in(start)
    start = start + x.shape[axis] if sizes.at_most(start, -1) else start
    part = slice_of(x, axis, start, start + length)
    # The reshape fails when the run finds the axis too short.
    return view(part, with_size(x.shape, axis, length))


@lowers("split_with_sizes", "unsafe_split_with_sizes", "split.sizes")
def split_with_sizes(x: Tensor, parts: Sequence[Size], dim: int = 0) -> list[Tensor]:
    sizes.require(sum(parts) == x.shape[dim], "the sizes of the parts do not add up to that of the axis")
    return [narrow(x, dim, sum(parts[:index]), size) for index, size in enumerate(parts)]


@lowers("split", "unsafe_split")
def split(x: Tensor, size: Size, dim: int = 0) -> list[Tensor]:
    count = int(max((x.shape[dim] + size - 1) // size, 1))
    return [slice_of(x, dim, index * size, (index + 1) * size) for index in range(count)]


@lowers("chunk", "unsafe_chunk")
def chunk(x: Tensor, chunks: int, dim: int = 0) -> list[Tensor]:
    whole = x.shape[dim]
    size = sizes.plain((whole + chunks - 1) // chunks)
    if isinstance(whole, int) and whole:
        return split(x, size, dim)
    sizes.require((size * (chunks - 1) < whole) | (whole == 0), f"the axis is too short for {chunks} chunks")
    return [slice_of(x, dim, index * size, (index + 1) * size) for index in range(chunks)]


def expanded(x: Tensor, shape: Sequence[Size]) -> Tensor:
    own = [1] * (len(shape) - x.ndim) + list(x.shape)
    wanted = [old if sizes.same(new, -1) else new for old, new in zip(own, shape, strict=True)]
    if x.ndim == len(wanted) and all(map(sizes.same, own, wanted)):
        return x
    return emit("Expand", [x, sizes.vector(wanted)], x.dtype, wanted)


@lowers("expand", "broadcast_to")
def expand(x: Tensor, shape: Sequence[Size], implicit: bool = False) -> Tensor:
    return any_view(x, lambda base: expanded(base, shape))


@lowers("broadcast_tensors")
def broadcast_tensors(tensors: Sequence[Tensor]) -> list[Tensor]:
    shape = broadcast(*(x.shape for x in tensors))
    if any(size is None for size in shape):
        shape = functools.reduce(torch.add, (torch.zeros(x.shape) for x in tensors)).shape
    return [expand(x, shape) for x in tensors]


@lowers("unfold")
def unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    axis = axis_of(x, dim)
    sizes.require(x.shape[axis] >= size, "the axis is shorter than the window")
    count = (x.shape[axis] - size) // step + 1

    def read(base: Tensor) -> Tensor:
        places = torch.arange(count)[:, None] * step + torch.arange(size)
        windows = emit("Gather", [base, places], base.dtype, with_size(x.shape, axis, count, size), axis=axis)
        return windows.movedim(axis + 1, -1)

    return any_view(x, read)


@lowers("as_strided")
def as_strided(x: Tensor, shape: Sequence[Size], strides: Sequence[Size], offset: Size = None) -> Tensor:
    """Every captured tensor reports the strides of a contiguous one, so these count in that order."""
    if offset is not None and not sizes.same(offset, 0):
        raise Refusal("`as_strided` is not supported with an offset; slice the tensor first")

    def read(base: Tensor) -> Tensor:
        places = torch.zeros([], dtype=torch.int64)
        for size, stride in zip(shape, strides, strict=True):
            places = places[..., None] + torch.arange(size) * stride
        return emit("Gather", [base.flatten(), places], base.dtype, shape, axis=0)

    return any_view(x, read)


@lowers("diagonal")
def diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    rows, columns = max(-offset, 0), max(offset, 0)
    count = sizes.greatest(sizes.least(x.shape[dim1] - rows, x.shape[dim2] - columns), 0)

    def read(base: Tensor) -> Tensor:
        return base.movedim((dim1, dim2), (-2, -1))[..., torch.arange(count) + rows, torch.arange(count) + columns]

    return any_view(x, read)


@lowers("cat", "concat", "concatenate")
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    dtype = common_type(*(x if x.ndim else x[None] for x in tensors))
    # PyTorch lets an empty vector stand beside tensors of any rank.
    parts = [as_type(x, dtype) for x in tensors if x.ndim != 1 or not sizes.same(x.shape[0], 0)]
    if not parts:
        return as_type(tensors[0], dtype)
    axis = axis_of(parts[0], dim)
    # On the other axes all parts have one size, of which a fixed one says the most.
    best = [min(own, key=lambda size: not isinstance(size, int)) for own in zip(*(x.shape for x in parts), strict=True)]
    joined = emit("Concat", parts, dtype, with_size(best, axis, sum(x.shape[axis] for x in parts)), axis=axis)
    if len(parts) == 2:
        value_of(joined).joins = value_of(parts[0]), value_of(parts[1]), axis
    return joined


@lowers("tensor_split")
def tensor_split(x: Tensor, cuts: Any, dim: int = 0) -> list[Tensor]:
    if isinstance(cuts, int):
        size, longer = x.shape[dim] // cuts, x.shape[dim] % cuts
        cuts = [index * size + sizes.least(index, longer) for index in range(1, cuts)]
    bounds = [0, *map(sizes.number_in, cuts), MAX_INT64]
    return [slice_of(x, dim, start, end) for start, end in itertools.pairwise(bounds)]


@lowers("diff")
def diff(x: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None) -> Tensor:
    x = cat([part for part in (prepend, x, append) if part is not None], dim)
    for _ in range(n):
        later, earlier = slice_of(x, dim, 1), slice_of(x, dim, 0, -1)
        x = later != earlier if x.dtype == torch.bool else later - earlier
    return x


@lowers("diag_embed")
def diag_embed(x: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    columns = pad(x, [max(offset, 0), max(-offset, 0)])[..., None, :]
    repeated = columns.expand(with_size(columns.shape, x.ndim - 1, columns.shape[-1]))
    square = triangle(repeated, lambda own: own == offset)
    return square.movedim((-2, -1), (dim1, dim2))


@lowers("meshgrid")
def meshgrid(tensors: Sequence[Tensor], indexing: str = "ij") -> list[Tensor]:
    order = list(range(len(tensors)))
    if indexing == "xy":
        order[:2] = reversed(order[:2])
    return broadcast_tensors([x.reshape([-1 if own == axis else 1 for own in order]) for axis, x in enumerate(tensors)])


@lowers("flip")
def flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    if not dims or not x.ndim:
        return copy_of(x)
    bounds = [[-1] * len(dims), [-MAX_INT64] * len(dims), list(dims), [-1] * len(dims)]
    return emit("Slice", [x, *map(graph().literal, bounds)], x.dtype, x.shape)


@lowers("roll")
def roll(x: Tensor, shifts: Sequence[Size], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return roll(x.flatten(), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        x = x.index_select(dim, (torch.arange(x.shape[dim]) - shift) % sizes.greatest(x.shape[dim], 1))
    return x


@lowers("repeat", "tile")
def repeat(x: Tensor, repeats: Sequence[Size]) -> Tensor:
    repeats = [1] * (x.ndim - len(repeats)) + list(repeats)
    x = reshape(x, [1] * (len(repeats) - x.ndim) + list(x.shape))
    shape = [size * count for size, count in zip(x.shape, repeats, strict=True)]
    return emit("Tile", [x, sizes.vector(repeats)], x.dtype, shape)


@lowers("repeat_interleave.self_int", "repeat_interleave.self_Tensor")
def repeat_interleave(x: Tensor, repeats: Any, dim: int | None = None, output_size: Size = None) -> Tensor:
    x, axis = (x.flatten(), 0) if dim is None else (x, axis_of(x, dim))
    if isinstance(repeats, torch.Tensor):
        ends = repeats.expand(x.shape[axis]).cumsum(0)
        places = torch.arange(repeats.expand(x.shape[axis]).sum().item())
        return x.index_select(axis, (ends <= places[:, None]).sum(1))
    copies = x.unsqueeze(axis + 1).expand(with_size(x.shape, axis, x.shape[axis], repeats))
    return copies.flatten(axis, axis + 1)


@lowers("pad")
def pad(x: Tensor, amounts: Sequence[Size], mode: str = "constant", value: Any = None) -> Tensor:
    if mode == "constant" and any(isinstance(amount, int) and amount < 0 for amount in amounts):
        # Cutting last lets the runtime see that a shift keeps the length.
        cuts = [-amount if isinstance(amount, int) and amount < 0 else 0 for amount in amounts]
        x = pad(x, [amount + cut for amount, cut in zip(amounts, cuts, strict=True)], mode, value)
        for back, (first, last) in enumerate(zip(cuts[::2], cuts[1::2], strict=True), 1):
            x = slice_of(x, -back, first, x.shape[-back] - last)
        return x
    # PyTorch gives a pair for each axis, from the last one back.
    unpadded = [0] * (x.ndim - len(amounts) // 2)
    before, after = unpadded + list(amounts[-2::-2]), unpadded + list(amounts[::-2])
    shape = [sum(parts) for parts in zip(before, x.shape, after, strict=True)]
    inputs = [x, sizes.vector(before + after), as_type(0 if value is None else value, x.dtype)]
    return emit("Pad", inputs, x.dtype, shape, mode={"replicate": "edge", "circular": "wrap"}.get(mode, mode))


def triangle(x: Tensor, keeps: Callable[[Tensor], Tensor]) -> Tensor:
    """Zeros but on the diagonals whose offset it `keeps`."""
    rows, columns = x.shape[-2:]
    return torch.where(keeps(torch.arange(columns) - torch.arange(rows)[:, None]), x, as_type(0, x.dtype))


def type_asked_for(x: Tensor, *arguments: Any) -> torch.dtype:
    """By the arguments of any overload of `to`, among which may be a type or a tensor."""
    named = [getattr(argument, "dtype", argument) for argument in arguments]
    return next((argument for argument in named if isinstance(argument, torch.dtype)), x.dtype)


def _to(x: Tensor, *arguments: Any, dtype: torch.dtype | None = None, copy: bool = False, **_: Any) -> Tensor:
    """Every overload of `to`. Devices mean nothing here."""
    wanted = type_asked_for(x, *arguments, dtype)
    # These are `non_blocking` and then `copy`.
    flags = [argument for argument in arguments if isinstance(argument, bool)]
    return as_type(x, wanted) if wanted != x.dtype or copy or any(flags[1:]) else x


RULES.update(dict.fromkeys(("alias", "detach", "detach_", "resolve_conj", "resolve_neg", "view_of"), alias_of))
RULES.update(
    {
        "to": _to,
        "type_as": _to,
        "convert_element_type": _to,
        "_to_copy": lambda x, dtype=None, **_: as_type(x, dtype or x.dtype),
        "clone": lambda x, **_: copy_of(x),
        "copy": lambda x, source, non_blocking=False: expanded(as_type(source, x.dtype), x.shape),
        "diag": lambda x, offset=0: (diag_embed if x.ndim == 1 else diagonal)(x, offset),
        "t": lambda x: transpose(x, 0, -1),
        "view_as": lambda x, other: view(x, other.shape),
        "reshape_as": lambda x, other: reshape(x, other.shape),
        "expand_as": lambda x, other: expand(x, other.shape),
        "unbind": lambda x, dim=0: [select(x, dim, index) for index in range(x.shape[dim])],
        "stack": lambda tensors, dim=0: cat([unsqueeze(x, dim) for x in tensors], dim),
        "constant_pad_nd": lambda x, amounts, value=0: pad(x, amounts, "constant", value),
        "tril": lambda x, diagonal=0: triangle(x, lambda offset: offset <= diagonal),
        "triu": lambda x, diagonal=0: triangle(x, lambda offset: offset >= diagonal),
    }
)
