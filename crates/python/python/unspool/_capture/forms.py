"""The form of a Python value: what about it is fixed, and which tensors and numbers it holds.

Where paths meet, their values' forms are joined. `packing` then makes the graph's values that tell the paths apart.
"""

import collections
import copy
import functools
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

import torch

from . import complexes, sizes
from .graph import Size, Value, graph
from .origin import is_library_class
from .proxies import Maybe, NoReturnYet, Segment, Undefined, Unusable
from .tensor import Complex, value_of

# The source of a form that stands for different objects on different paths.
VARIES = object()
NUMBER_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float32}
# Containers that lie deeper are taken as they are, which also ends the walk of one that contains itself.
MAX_DEPTH = 12


@dataclass(frozen=True, eq=False)
class Form:
    """As it is, anything that the graph cannot hold: a string, a module, a function."""

    source: Any


@dataclass(frozen=True, eq=False)
class Number(Form):
    """A Python or a symbolic one."""

    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class Array(Form):
    """A tensor. A size that differs between paths is `None`."""

    dtype: torch.dtype
    shape: tuple[Size | None, ...]
    value: Value | None = None


@dataclass(frozen=True, eq=False)
class Record(Form):
    """A list, a tuple, a dict or an object, with the form of each part. `like` is one of its type."""

    like: Any
    parts: dict[Any, Form]


@dataclass(frozen=True, eq=False)
class Growing(Form):
    """A list or a tuple of at least `least` items, all of one form."""

    like: Any
    item: Form
    least: int


@dataclass(frozen=True, eq=False)
class Sometimes(Form):
    """That of a `Maybe`."""

    content: Form
    absent: Undefined | None
    is_present: Any = None


@dataclass(frozen=True, eq=False)
class Conflict(Form):
    """What no one form covers."""

    reason: str


@dataclass(eq=False)
class Stored(Segment):
    """A segment that the graph holds, with one list for each value of its items' form."""

    form: Form
    columns: list[Value]
    # The last item's values, or placeholders. Reading these leaves the lists to be only appended to, which is fast.
    last: list[Value]
    least: int


def attributes(thing: Any) -> dict[str, Any] | None:
    """Those of an instance of one of the user's classes."""
    is_users = not is_library_class(type(thing)) and not isinstance(thing, type | torch.Tensor)
    has_own = is_users or type(thing) is types.SimpleNamespace
    return getattr(thing, "__dict__", None) if has_own else None


def describe(thing: Any, moment: int, depth: int = 0) -> Form:
    """The form of a value as it is now. It does not mention the sizes that have come about since `moment`."""

    def each(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Form]:
        return {key: describe(part, moment, depth + 1) for key, part in pairs}

    if isinstance(thing, torch.Tensor) and thing.dtype.is_complex:
        return Record(thing, Complex, each(enumerate(complexes.parts(thing))))
    if isinstance(thing, torch.Tensor):
        value = value_of(thing)
        return Array(thing, value.dtype, tuple(_if_older(size, moment) for size in value.shape), value)
    if isinstance(thing, sizes.NUMBERS):
        kind = thing.node.pytype if isinstance(thing, sizes.SYMBOLIC) else type(thing)
        return Number(thing, next(dtype for own, dtype in NUMBER_TYPES.items() if issubclass(kind, own)))
    if isinstance(thing, Maybe):
        return Sometimes(thing, describe(thing.content, moment, depth), thing.absent, thing.is_present)
    if isinstance(thing, Unusable):
        return Conflict(thing, thing.reason)
    if isinstance(thing, Segment):
        return Growing(thing, None, _item_form(thing, moment), getattr(thing, "least", 0))
    if depth > MAX_DEPTH or isinstance(thing, torch.nn.Module):
        return Form(thing)
    if isinstance(thing, list | tuple | collections.deque):
        return Record(thing, thing, each(enumerate(thing)))
    fields = thing if isinstance(thing, dict) else attributes(thing)
    return Form(thing) if fields is None else Record(thing, thing, each(fields.items()))


def _if_older(size: Size | None, moment: int) -> Size | None:
    return size if sizes.is_older(size, moment) else None


def _item_form(segment: Segment, moment: int) -> Form:
    if isinstance(segment, Stored):
        return loosened(segment.form, moment)
    with graph().aside():
        before = min(moment, sizes.mark())
        position = sizes.content(graph().new_value(torch.int64, ()), least=0)
        with sizes.assuming_natural(segment.count - 1 - position):
            return loosened(describe(segment.item(position), before))


def loosened(form: Form, moment: int | None = None) -> Form:
    """The form of anything like this, rather than of these very tensors, numbers and containers."""
    match form:
        case Array():
            shape = form.shape if moment is None else tuple(_if_older(size, moment) for size in form.shape)
            return Array(VARIES, form.dtype, shape)
        case Record() if _has_segments(form):
            return loosened(growing(form.like, [form]), moment)
        case Record():
            return Record(VARIES, form.like, {key: loosened(part, moment) for key, part in form.parts.items()})
        case Growing():
            return replace(form, source=VARIES, item=loosened(form.item, moment))
        case Sometimes():
            return Sometimes(VARIES, loosened(form.content, moment), form.absent)
        case Number() | Conflict():
            return replace(form, source=VARIES)
    return form


def is_segment(form: Form) -> bool:
    return isinstance(form.source, Segment)


def _has_segments(form: Form) -> bool:
    return isinstance(form, Record) and any(map(is_segment, form.parts.values()))


def _is_listed(form: Form) -> TypeGuard[Record | Growing]:
    return isinstance(form, Record | Growing) and type(form.like) in (list, tuple)


def growing(like: Any, lists: Iterable[Record | Growing]) -> Form:
    """The form that covers these lists, whatever their lengths."""
    contents = list(map(_items_and_least, lists))
    item = functools.reduce(join, (item for items, _ in contents for item in items))
    return conflict_in(item) or Growing(VARIES, like, item, min(least for _, least in contents))


def _items_and_least(form: Record | Growing) -> tuple[list[Form], int]:
    """The forms of a list's items, and how many items it has at least."""
    if isinstance(form, Growing):
        return [form.item], form.least
    segments = [part for part in form.parts.values() if isinstance(part, Growing) and is_segment(part)]
    singles = [loosened(part) for part in form.parts.values() if part not in segments]
    return [segment.item for segment in segments] + singles, sum(segment.least for segment in segments) + len(singles)


def join(a: Form, b: Form) -> Form:
    """The form that covers both."""
    if _is_same(a.source, b.source):
        return a
    for own, other in (a, b), (b, a):
        if isinstance(own, Conflict) or isinstance(other.source, NoReturnYet):
            return loosened(own)
    if any(isinstance(form, Sometimes) or _is_absent(form) for form in (a, b)):
        return _join_optional(a, b)
    match a, b:
        case Number(), Number():
            return Number(VARIES, torch.promote_types(a.dtype, b.dtype))
        case Array(), Array() if len(a.shape) == len(b.shape):
            shape = tuple(x if sizes.same(x, y) else None for x, y in zip(a.shape, b.shape, strict=True))
            return Array(VARIES, torch.promote_types(a.dtype, b.dtype), shape)
        # A sum that starts as 0, or a token that starts as an `int`.
        case (Array() as array, Number() as number) | (Number() as number, Array() as array):
            if all(size is not None for size in array.shape):
                is_kept = array.dtype.is_floating_point or not number.dtype.is_floating_point
                return Array(VARIES, array.dtype if is_kept else number.dtype, array.shape)
        case Record(), Record() if type(a.like) is type(b.like) and (record := _join_records(a, b)):
            return record
    if _is_listed(a) and _is_listed(b):
        return growing(a.like, [a, b])
    return Conflict(VARIES, f"it is {_named(a)} on one path or trip, and {_named(b)} on another")


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, Undefined) and type(a) is type(b):
        return True
    is_plain = isinstance(a, (*sizes.NUMBERS, str)) and type(a) is type(b)
    return a is not VARIES and (a is b or (is_plain and sizes.same(a, b)))


def _is_absent(form: Form) -> bool:
    return form.source is None or isinstance(form.source, Undefined)


def _join_optional(a: Form, b: Form) -> Form:
    contents = [form.content if isinstance(form, Sometimes) else form for form in (a, b) if not _is_absent(form)]
    if not contents:
        return Form(None)
    absents = [form.absent if isinstance(form, Sometimes) else form.source for form in (a, b)]
    absent = None if any(one is None for one in absents) else Undefined()
    content = functools.reduce(join, map(loosened, contents))
    return content if isinstance(content, Conflict) else Sometimes(VARIES, content, absent)


def _join_records(a: Record, b: Record) -> Form | None:
    """`None` for lists that do not line up."""
    keys = list(a.parts | b.parts)
    pairs = [(a.parts.get(key, Form(Undefined())), b.parts.get(key, Form(Undefined()))) for key in keys]
    if isinstance(a.like, list | tuple | collections.deque):
        differ = any((is_segment(x) or is_segment(y)) and x.source is not y.source for x, y in pairs)
        if differ or len(a.parts) != len(b.parts):
            return None
    return Record(VARIES, a.like, {key: join(*pair) for key, pair in zip(keys, pairs, strict=True)})


def _named(form: Form) -> str:
    if isinstance(form, Array):
        return f"a tensor of rank {len(form.shape)}"
    if isinstance(form, Record):
        return f"a {type(form.like).__name__} of {len(form.parts)}"
    if isinstance(form, Growing):
        return "a list"
    return "a number" if isinstance(form, Number) else repr(form.source)[:40]


def walk(form: Form) -> Iterable[Form]:
    """A form and all its parts that vary."""
    if form.source is not VARIES:
        return
    yield form
    match form:
        case Record():
            for part in form.parts.values():
                yield from walk(part)
        case Growing():
            yield from walk(form.item)
        case Sometimes():
            yield from walk(form.content)


def conflict_in(form: Form) -> Conflict | None:
    return next((part for part in walk(form) if isinstance(part, Conflict)), None)


def signature(form: Form) -> Any:
    """Equal for forms that are packed alike."""
    if form.source is not VARIES:
        return id(form.source)
    match form:
        case Array():
            return form.dtype, tuple(map(sizes.key, form.shape))
        case Number():
            return form.dtype
        case Record():
            return {key: signature(part) for key, part in form.parts.items()}
        case Growing():
            return [signature(form.item), form.least]
        case Sometimes():
            return [signature(form.content)]
    return None


def rebuilt(like: Any, parts: dict[Any, Any]) -> Any:
    """A container of the type of `like`."""
    if like is Complex:
        return Complex(*parts.values())
    if isinstance(like, collections.deque):
        return collections.deque(parts.values(), like.maxlen)
    if isinstance(like, list | tuple):
        make: Callable[[Any], Any] = getattr(like, "_make", type(like))
        return make(list(parts.values()))
    thing = copy.copy(like)
    fields = thing if isinstance(thing, dict) else vars(thing)
    fields.clear()
    fields.update(parts)
    return thing
