"""Python's operations on lists and tuples that hold a `Segment`, or with a position that only the run knows."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from . import sizes
from .forms import Array, Conflict, Growing, Number, Record, Sometimes, Stored, describe, growing
from .graph import Size
from .lowering.factories import steps_between
from .lowering.rules import axis_of
from .origin import Refusal
from .packing import rows_of, slots, stacked, store, unpack
from .proxies import Segment, has_segment, unwrapped
from .tensor import Complex, Tensor


def lazy(count: Size, item: Callable[[Size], Any]) -> list[Any]:
    """The list of `item(0)`, `item(1)` and so on."""
    count = sizes.plain(count)
    return list(map(item, range(count))) if isinstance(count, int) else [Segment(sizes.greatest(count, 0), item)]


def length(items: Any) -> Size:
    if isinstance(items, torch.Tensor) and items.ndim:
        return items.shape[0]
    return sum(item.count if isinstance(item, Segment) else 1 for item in items) if has_segment(items) else len(items)


def is_dynamic(items: Any) -> bool:
    """Whether only the run knows how many items something has."""
    if isinstance(items, torch.Tensor):
        return bool(items.ndim) and not isinstance(items.shape[0], int)
    return has_segment(items)


def stored(items: Sequence[Any]) -> Stored:
    """All of a list as one segment in the graph."""
    described = describe(list(items), sizes.mark())
    assert isinstance(described, Record)
    form = growing([], [described])
    if isinstance(form, Conflict):
        raise Refusal(f"the items of a list whose length only the run knows must be alike, but {form.reason}")
    assert isinstance(form, Growing)
    return store(form, list(described.parts.values()))


def as_segment(items: Any) -> Segment:
    """Anything that can be iterated over, with its items by position."""
    if isinstance(items, torch.Tensor):
        return Segment(items.shape[0], items.__getitem__)
    if isinstance(items, range):
        return Segment(len(items), lambda at: items.start + at * items.step)
    items = list(items)
    return items[0] if len(items) == 1 and has_segment(items) else stored(items)


def require_in_range(index: Size, count: Size) -> None:
    sizes.require((-count <= index) & (index < count), "the index is out of range for the list")


def from_start(index: Size, count: Size) -> Size:
    """An index that may count from the end, as one that does not."""
    return index % sizes.greatest(count, 1)


def item_at(items: Sequence[Any], index: Size) -> Any:
    if isinstance(index, int) and _comes_before_any_segment(items, index):
        found = items[index]
        if not isinstance(found, Segment):
            return found
        # If the segment may be empty, the item may be one that stands before it.
        if index < 0 and isinstance(found, Stored) and (found.least or len(items) == -index):
            sizes.require(found.count > 0, "the list is empty")
            return unpack(found.form, iter(found.last), is_item=True)
    segment = as_segment(items)
    # The graph's own lists check an index, and take a negative one.
    is_checked = isinstance(segment, Stored) and bool(segment.columns)
    if is_checked or (sizes.at_most(0, index) and sizes.at_most(index + 1, segment.count)):
        return segment.item(index)
    require_in_range(index, segment.count)
    return segment.item(from_start(index, segment.count))


def _comes_before_any_segment(items: Sequence[Any], index: int) -> bool:
    """Whether only single items lie between an index and the end that it counts from."""
    passed = items[:index] if index >= 0 else items[len(items) + index + 1 :]
    return -len(items) <= index < len(items) and not has_segment(passed)


def sliced(items: Sequence[Any], part: slice) -> Any:
    start, stop, step = map(sizes.number_in, (part.start, part.stop, part.step))
    step = 1 if step is None else int(step)
    if (start, stop) == (None, None) and step == 1:
        return items[:]
    segment = as_segment(items)
    low, high = (0, segment.count) if step > 0 else (-1, segment.count - 1)

    def clamped(bound: Size, default: Size) -> Size:
        if bound is None:
            return default
        bound = bound + segment.count * sizes.as_number(sizes.decided(bound < 0))
        return sizes.least(sizes.greatest(bound, low), high)

    first = clamped(start, low if step > 0 else high)
    last = clamped(stop, high if step > 0 else low)
    make: Any = type(items)
    count = sizes.plain(sizes.greatest(steps_between(first, last, step), 0))
    if isinstance(segment, Stored) and abs(step) == 1 and not isinstance(count, int):
        rows = rows_of(segment, first if step > 0 else first - count + 1, count, is_reversed=step < 0)
        if rows is not None:
            return make([rows])
    return make(lazy(count, lambda at: segment.item(first + at * step)))


def join(items: Sequence[Any], dim: int, is_new: bool) -> Tensor:
    """`torch.stack` or `torch.cat`."""
    # What stands around one segment is joined to its result, so that it is not copied item by item.
    only = _only_segment_of_tensors(items)
    segment = only or stored(items)
    if isinstance(segment.form, Sometimes):
        return join([Segment(segment.count, lambda at: unwrapped(segment.item(at)))], dim, is_new)
    is_complex = isinstance(segment.form, Record) and segment.form.like is Complex
    if not is_complex and not isinstance(segment.form, Array):
        raise Refusal("expected a list of tensors")
    own = slots(segment.form)
    axis = axis_of(torch.empty([1] * len(own[0].shape)), dim, is_new)
    parts = [slot.joined(column, axis, is_new) for slot, column in zip(own, segment.columns, strict=True)]
    if not segment.least:
        sizes.require(parts[0].shape[axis] > 0 if is_new else segment.count > 0, "an empty list cannot be joined")
    whole = Complex(*parts) if is_complex else parts[0]
    if only is None or len(items) == 1:
        return whole

    def piece(item: Any) -> Tensor:
        if item is segment:
            return whole
        return item.unsqueeze(dim) if is_new else item

    return torch.cat(list(map(piece, items)), dim)


def _only_segment_of_tensors(items: Sequence[Any]) -> Stored | None:
    """A list's segment, if it has just one, which the graph holds and which cannot be empty."""
    match [item for item in items if isinstance(item, Segment)]:
        case [Stored(form=Array()) as segment] if segment.least:
            return segment
    return None


def to_tensor(data: Any) -> Tensor:
    """`torch.tensor`, for nested lists that hold tensors or what only the run knows."""
    data = unwrapped(data)
    if isinstance(data, torch.Tensor):
        return data
    if not isinstance(data, list | tuple):
        return torch.full([], data)
    if not has_segment(data):
        return torch.stack([_as_element(item) for item in data]) if data else torch.zeros(0)
    segment = as_segment(data)
    if isinstance(segment, Stored) and isinstance(segment.form, Number):
        return stacked(segment)[0]
    return stacked(stored(lazy(segment.count, lambda at: _as_element(segment.item(at)))))[0]


def stack_any(items: Sequence[Any]) -> Tensor:
    """A list of tensors or numbers, which may be empty, as one tensor."""
    segment = stored(items)
    if not isinstance(segment.form, Array | Number):
        raise Refusal("a list whose length only the run knows can be an output only if it holds tensors or numbers")
    return stacked(segment)[0]


def _as_element(item: Any) -> Tensor:
    """In a list, a tensor of one element counts as a number."""
    return item.reshape([]) if isinstance(item, torch.Tensor) else to_tensor(item)


def to_list(x: Tensor) -> Any:
    x = x.clone()
    return lazy(x.shape[0], lambda at: to_list(x[at])) if x.ndim else x.item()
