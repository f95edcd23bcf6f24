"""Python's operations on lists and tuples that hold a `Run`, or with a position that only the run knows."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from . import sizes
from .forms import Array, Conflict, Growing, Number, Optional, Record, Stored, describe, growing
from .graph import Size
from .lowering.factories import steps_between
from .lowering.rules import axis_of
from .origin import Refusal
from .packing import rows_of, slots, stacked, store, unpack
from .standins import Run, has_run, unwrapped
from .tensor import Complex, Tensor


def lazy(count: Size, item: Callable[[Size], Any]) -> list[Any]:
    """The list of `item(0)`, `item(1)` and so on."""
    count = sizes.plain(count)
    return list(map(item, range(count))) if isinstance(count, int) else [Run(sizes.greatest(count, 0), item)]


def length(items: Any) -> Size:
    if isinstance(items, torch.Tensor) and items.ndim:
        return items.shape[0]
    return sum(item.count if isinstance(item, Run) else 1 for item in items) if has_run(items) else len(items)


def is_dynamic(items: Any) -> bool:
    """Whether only the run knows how many items something has."""
    if isinstance(items, torch.Tensor):
        return bool(items.ndim) and not isinstance(items.shape[0], int)
    return has_run(items)


def stored(items: Sequence[Any]) -> Stored:
    """All of a list as one run in the graph."""
    described = describe(list(items), sizes.mark())
    assert isinstance(described, Record)
    form = growing([], [described])
    if isinstance(form, Conflict):
        raise Refusal(f"the items of a list whose length only the run knows must be alike, but {form.reason}")
    assert isinstance(form, Growing)
    return store(form, list(described.parts.values()))


def as_run(items: Any) -> Run:
    """Anything that can be iterated over, with its items by position."""
    if isinstance(items, torch.Tensor):
        return Run(items.shape[0], items.__getitem__)
    if isinstance(items, range):
        return Run(len(items), lambda at: items.start + at * items.step)
    items = list(items)
    return items[0] if len(items) == 1 and has_run(items) else stored(items)


def require_in_range(index: Size, count: Size) -> None:
    sizes.require((-count <= index) & (index < count), "the index is out of range for the list")


def from_start(index: Size, count: Size) -> Size:
    """An index that may count from the end, as one that does not."""
    return index % sizes.greatest(count, 1)


def item_at(items: Sequence[Any], index: Size) -> Any:
    if isinstance(index, int) and _comes_before_any_run(items, index):
        found = items[index]
        if not isinstance(found, Run):
            return found
        # If the run may be empty, the item may be one that stands before it.
        if index < 0 and isinstance(found, Stored) and (found.least or len(items) == -index):
            sizes.require(found.count > 0, "the list is empty")
            return unpack(found.form, iter(found.last), is_item=True)
    run = as_run(items)
    # The graph's own lists check an index, and take a negative one.
    is_checked = isinstance(run, Stored) and bool(run.columns)
    if is_checked or (sizes.at_most(0, index) and sizes.at_most(index + 1, run.count)):
        return run.item(index)
    require_in_range(index, run.count)
    return run.item(from_start(index, run.count))


def _comes_before_any_run(items: Sequence[Any], index: int) -> bool:
    """Whether only single items lie between an index and the end that it counts from."""
    passed = items[:index] if index >= 0 else items[len(items) + index + 1 :]
    return -len(items) <= index < len(items) and not has_run(passed)


def sliced(items: Sequence[Any], part: slice) -> Any:
    start, stop, step = map(sizes.number_in, (part.start, part.stop, part.step))
    step = 1 if step is None else int(step)
    if (start, stop) == (None, None) and step == 1:
        return items[:]
    run = as_run(items)
    low, high = (0, run.count) if step > 0 else (-1, run.count - 1)

    def clamped(bound: Size, default: Size) -> Size:
        if bound is None:
            return default
        bound = bound + run.count * sizes.as_number(sizes.decided(bound < 0))
        return sizes.least(sizes.greatest(bound, low), high)

    first = clamped(start, low if step > 0 else high)
    last = clamped(stop, high if step > 0 else low)
    make: Any = type(items)
    count = sizes.plain(sizes.greatest(steps_between(first, last, step), 0))
    if isinstance(run, Stored) and abs(step) == 1 and not isinstance(count, int):
        rows = rows_of(run, first if step > 0 else first - count + 1, count, is_reversed=step < 0)
        if rows is not None:
            return make([rows])
    return make(lazy(count, lambda at: run.item(first + at * step)))


def join(items: Sequence[Any], dim: int, is_new: bool) -> Tensor:
    """`torch.stack` or `torch.cat`."""
    # What stands around one run is joined to its result, so that the run is not copied item by item.
    only = _only_run_of_tensors(items)
    run = only or stored(items)
    if isinstance(run.form, Optional):
        return join([Run(run.count, lambda at: unwrapped(run.item(at)))], dim, is_new)
    is_complex = isinstance(run.form, Record) and run.form.like is Complex
    if not is_complex and not isinstance(run.form, Array):
        raise Refusal("expected a list of tensors")
    own = slots(run.form)
    axis = axis_of(torch.empty([1] * len(own[0].shape)), dim, is_new)
    parts = [slot.joined(column, axis, is_new) for slot, column in zip(own, run.columns, strict=True)]
    if not run.least:
        sizes.require(parts[0].shape[axis] > 0 if is_new else run.count > 0, "an empty list cannot be joined")
    whole = Complex(*parts) if is_complex else parts[0]
    if only is None or len(items) == 1:
        return whole

    def piece(item: Any) -> Tensor:
        if item is run:
            return whole
        return item.unsqueeze(dim) if is_new else item

    return torch.cat(list(map(piece, items)), dim)


def _only_run_of_tensors(items: Sequence[Any]) -> Stored | None:
    """A list's run, if it has just one, which the graph holds and which cannot be empty."""
    match [item for item in items if isinstance(item, Run)]:
        case [Stored(form=Array()) as run] if run.least:
            return run
    return None


def to_tensor(data: Any) -> Tensor:
    """`torch.tensor`, for nested lists that hold tensors or what only the run knows."""
    data = unwrapped(data)
    if isinstance(data, torch.Tensor):
        return data
    if not isinstance(data, list | tuple):
        return torch.full([], data)
    if not has_run(data):
        return torch.stack([_as_element(item) for item in data]) if data else torch.zeros(0)
    run = as_run(data)
    if isinstance(run, Stored) and isinstance(run.form, Number):
        return stacked(run)[0]
    return stacked(stored(lazy(run.count, lambda at: _as_element(run.item(at)))))[0]


def stack_any(items: Sequence[Any]) -> Tensor:
    """A list of tensors or numbers, which may be empty, as one tensor."""
    run = stored(items)
    if not isinstance(run.form, Array | Number):
        raise Refusal("a list whose length only the run knows can be an output only if it holds tensors or numbers")
    return stacked(run)[0]


def _as_element(item: Any) -> Tensor:
    """In a list, a tensor of one element counts as a number."""
    return item.reshape([]) if isinstance(item, torch.Tensor) else to_tensor(item)


def to_list(x: Tensor) -> Any:
    x = x.clone()
    return lazy(x.shape[0], lambda at: to_list(x[at])) if x.ndim else x.item()
