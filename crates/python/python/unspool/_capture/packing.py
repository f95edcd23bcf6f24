"""A Python value to the values of the graph that its form calls for, and back."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from . import sizes
from .forms import (
    VARIES,
    Array,
    Conflict,
    Form,
    Growing,
    Number,
    Record,
    Sometimes,
    Stored,
    describe,
    is_segment,
    rebuilt,
    signature,
)
from .graph import Size, Value, graph
from .loop_nodes import Body, Carried, add_loop
from .lowering.shapes import expanded
from .proxies import Maybe, Segment, Undefined, Unusable
from .slots import Slot
from .tensor import Tensor, Traced, as_type, value_of


def slots(form: Form, is_item: bool = False) -> list[Slot]:
    """ONNX has no list of lists, so a list within an item is stacked."""
    if form.source is not VARIES:
        return []
    match form:
        case Number():
            return [Slot(form.dtype)]
        case Array():
            return [Slot(form.dtype, form.shape)]
        case Record():
            return [slot for part in form.parts.values() for slot in slots(part, is_item)]
        case Sometimes():
            return [Slot(torch.bool, tells_from_none=form.absent is None), *slots(form.content, is_item)]
        case Growing() if is_item:
            return [
                Slot(torch.int64),
                *(Slot(slot.dtype, (None, *slot.shape)) for slot in slots(form.item, is_item=True)),
            ]
        case Growing():
            # Its length, its columns, and its last item.
            own = slots(form.item, is_item=True)
            return [Slot(torch.int64), *(replace(slot, is_list=True) for slot in own), *own]
    return []


def pack(form: Form, given: Form, is_item: bool = False) -> list[Value]:
    """The values for `given`, which `form` covers."""
    if form.source is not VARIES or isinstance(form, Conflict):
        return []
    if isinstance(form, Sometimes):
        if isinstance(given, Sometimes):
            return [sizes.scalar(given.is_present, torch.bool), *pack(form.content, given.content, is_item)]
        is_present = type(given) is not Form
        return [sizes.scalar(is_present, torch.bool), *pack(form.content, given, is_item)]
    if given.source is None or isinstance(given.source, Undefined):
        return [slot.placeholder() for slot in slots(form, is_item)]
    match form, given:
        case Number(), _:
            return [sizes.scalar(given.source, form.dtype)]
        case Array(), Array(value=Value() as value):
            return [graph().cast(value, form.dtype)]
        case Array(), _:
            shape = [1 if size is None else size for size in form.shape]
            return [value_of(expanded(as_type(given.source, form.dtype), shape))]
        case Record(), Record():
            parts = [(part, given.parts.get(key, Form(None))) for key, part in form.parts.items()]
            return [value for part, own in parts for value in pack(part, own, is_item)]
        case Growing(), Record():
            segment = store(form, list(given.parts.values()))
            lists = map(value_of, stacked(segment)) if is_item else [*segment.columns, *segment.last]
            return [sizes.scalar(segment.count), *lists]
    raise AssertionError(f"{form} does not cover {given}")


def unpack(form: Form, values: Iterator[Value], is_item: bool = False) -> Any:
    """The Python value for these values of the graph."""
    if form.source is not VARIES:
        return form.source
    match form:
        case Number():
            return sizes.content(next(values))
        case Array():
            return Traced(next(values))
        case Record():
            return rebuilt(form.like, {key: unpack(part, values, is_item) for key, part in form.parts.items()})
        case Sometimes():
            return Maybe(sizes.content(next(values)), unpack(form.content, values, is_item), form.absent)
        case Growing():
            count, own = sizes.content(next(values), form.least), slots(form.item, is_item=True)
            columns = [next(values) for _ in own]
            if is_item:
                return type(form.like)([Segment(count, lambda at: _row(form.item, columns, at))])
            return type(form.like)([_stored(form, count, columns, [next(values) for _ in own])])
        case Conflict():
            return Unusable(form.reason)
    raise AssertionError(f"{form} cannot vary")


def _row(form: Form, stacks: Sequence[Value], position: Size) -> Any:
    return unpack(form, (value_of(Traced(stack)[position]) for stack in stacks), is_item=True)


def _stored(form: Growing, count: Size, columns: list[Value], last: list[Value]) -> Stored:
    def item(position: Size) -> Any:
        pairs = zip(slots(form.item, is_item=True), columns, strict=True)
        return unpack(form.item, (slot.item(column, position) for slot, column in pairs), is_item=True)

    return Stored(count, item, form.item, columns, last, form.least)


def store(form: Growing, parts: Sequence[Form]) -> Stored:
    """One segment in the graph for a list's parts, which are items and other segments."""
    own = slots(form.item, is_item=True)
    start = _reusable_part(form, parts)
    if start is None:
        count, last = 0, [slot.placeholder() for slot in own]
        columns = [replace(slot, is_list=True).placeholder() for slot in own]
    else:
        count, columns, last = _after_items(form.item, parts[:start], parts[start].source)
        parts = parts[start + 1 :]
    for part in parts:
        if is_segment(part):
            columns, last = _extended(form.item, columns, last, part.source)
            count = count + part.source.count
        else:
            last = pack(form.item, part, is_item=True)
            columns = _inserted(own, columns, last)
            count = count + 1
    return _stored(form, count, columns, last)


def _reusable_part(form: Growing, parts: Sequence[Form]) -> int | None:
    """The position of the first segment, if its columns can be added to as they are, rather than copied."""
    for position, part in enumerate(parts):
        if is_segment(part):
            is_alike = isinstance(part.source, Stored) and signature(part.source.form) == signature(form.item)
            return position if is_alike else None
    return None


def _after_items(form: Form, items: Sequence[Form], segment: Stored) -> tuple[Size, list[Value], list[Value]]:
    """The count, the columns and the last item of a segment that has got these items in front."""
    own = slots(form, is_item=True)
    columns, last = segment.columns, segment.last
    for item in reversed(items):
        columns = _inserted(own, columns, pack(form, item, is_item=True), is_first=True)
    if items and not segment.least:
        last = _last_after_inserting(own, columns, segment.count, last, pack(form, items[-1], is_item=True))
    return segment.count + len(items), columns, last


def _last_after_inserting(
    own: Sequence[Slot], columns: Sequence[Value], count: Size, last: Sequence[Value], row: Sequence[Value]
) -> list[Value]:
    """The last item of lists that had `count` items, and have got `row` before those. It avoids reading them."""

    def choose(slot: Slot, column: Value, old: Value, new: Value) -> Value:
        if not slot.is_steady:
            return slot.item(column, -1)
        return value_of(Traced(old).where(as_type(count > 0, torch.bool), Traced(new)))

    return list(map(choose, own, columns, last, row))


def rows_of(segment: Stored, start: Size, count: Size, is_reversed: bool) -> Stored | None:
    """Some neighbouring items as a segment, with no loop, if the lists are tensors."""
    own = slots(segment.form, is_item=True)
    if not own or not all(slot.is_steady for slot in own):
        return None
    parts = [Traced(column)[start : start + count] for column in segment.columns]
    columns = [value_of(part.flip(0) if is_reversed else part) for part in parts]
    form = Growing(VARIES, [], segment.form, int(sizes.at_most(1, count)))
    return _stored(form, count, columns, list(map(Slot.last_item, own, columns)))


def _inserted(
    own: Sequence[Slot], columns: Sequence[Value], row: Sequence[Value], is_first: bool = False
) -> list[Value]:
    return [slot.inserted(column, value, is_first) for slot, column, value in zip(own, columns, row, strict=True)]


def _extended(form: Form, columns: list[Value], last: list[Value], segment: Segment) -> tuple[list[Value], list[Value]]:
    """Appends a segment's items in a loop."""
    own = slots(form, is_item=True)
    types = [replace(slot, is_list=True) for slot in own] + own
    moment = sizes.mark()
    with graph().aside() as block:
        trip, *before = (slot.new_value() for slot in (Slot(torch.int64), *types))
        position = sizes.content(trip, least=0)
        with sizes.assuming_natural(segment.count - 1 - position):
            row = pack(form, describe(segment.item(position), sizes.mark()), is_item=True)
        after = [*_inserted(own, before[: len(own)], row), *row]
    carried = list(map(Carried, types, columns + last, before, after))
    outputs = add_loop(segment.count, True, Body(block, moment, trip, carried))
    return outputs[: len(own)], outputs[len(own) :]


def stacked(segment: Stored) -> list[Tensor]:
    """Each column of a segment that may be empty, stacked."""

    def stack(slot: Slot, column: Value, last: Value) -> Tensor:
        if slot.is_steady or segment.least:
            return slot.joined(column, 0, True)
        # An empty sequence cannot be joined, so it gets one more item for the while.
        return slot.joined(slot.inserted(column, last), 0, True)[:-1]

    return list(map(stack, slots(segment.form, is_item=True), segment.columns, segment.last))
