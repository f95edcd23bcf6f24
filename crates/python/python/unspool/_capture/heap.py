"""Finds what a piece of code changes, by copying all that it can reach before it runs.

malt makes each variable that a branch or a loop assigns a closure's cell. So variables, lists, dicts, attributes and
the content of tensors are all just places, which can be compared, put back and overwritten.
"""

import collections
import functools
import operator
import types
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch

from .forms import attributes
from .graph import Storage, graph
from .origin import Refusal
from .proxies import Maybe, Segment, Undefined, Unusable
from .tensor import Complex, Traced, value_of

Place = types.CellType | list[Any] | collections.deque[Any] | dict[Any, Any] | set[Any] | Storage
PLACES = (types.CellType, list, collections.deque, dict, set, Storage)
_EMPTY = Undefined()


def _copy(place: Place) -> Any:
    if isinstance(place, types.CellType):
        try:
            return place.cell_contents
        except ValueError:
            return _EMPTY
    if isinstance(place, Storage):
        return place.value
    return dict(place) if isinstance(place, dict) else place.copy()


def _put(place: Place, content: Any) -> None:
    if isinstance(place, types.CellType):
        place.cell_contents = content
    elif isinstance(place, Storage):
        place.value = content
    elif isinstance(place, dict | set):
        place.clear()
        place.update(content)
    else:
        place.clear()
        place.extend(content)


def _is_unchanged(place: Place, before: Any) -> bool:
    now = _copy(place)
    if isinstance(place, types.CellType | Storage):
        return now is before
    # By identity, since comparing tensors or symbolic numbers would add nodes.
    if len(now) != len(before) or not all(map(operator.is_, now, before)):
        return False
    return not isinstance(place, dict) or all(map(operator.is_, now.values(), before.values()))


def read(place: Place) -> Any:
    """A place's content, as a value that has a form."""
    return Traced(place.value) if isinstance(place, Storage) else _copy(place)


def write(place: Place, content: Any) -> None:
    if isinstance(place, Storage):
        _put(place, replace(value_of(content), shape=place.value.shape))
    elif isinstance(content, Unusable) and not isinstance(place, types.CellType):
        raise Refusal(f"a {type(place).__name__} that a branch or a loop changes cannot be captured: {content.reason}")
    else:
        _put(place, content)


def _neighbours(thing: Any) -> Iterable[Any]:
    match thing:
        case types.CellType():
            return [_copy(thing)]
        case Traced():
            return [thing.store]
        case Complex():
            return thing.parts
        case dict():
            return thing.values()
        case list() | tuple() | collections.deque():
            return thing
        case types.FunctionType():
            return [thing.__closure__, thing.__defaults__]
        case types.MethodType() | types.BuiltinMethodType():
            return [thing.__self__, getattr(thing, "__func__", None)]
        case functools.partial():
            return [thing.func, thing.args, thing.keywords]
        case Maybe():
            return [thing.content]
        case Segment():
            return [thing.item]
        case torch.nn.Module():
            return [vars(thing)]
    return [attributes(thing)]


def reachable(roots: Iterable[Any]) -> Iterator[Any]:
    # It keeps the objects, so that no other gets one's id.
    seen: dict[int, Any] = {}
    waiting = list(roots)
    while waiting:
        thing = waiting.pop()
        if thing is not None and not isinstance(thing, int | float | str) and id(thing) not in seen:
            seen[id(thing)] = thing
            waiting += _neighbours(thing)
            yield thing


class Snapshot:
    """The content of every place that can be reached from some objects."""

    def __init__(self, *roots: Any) -> None:
        self.contents = [(place, _copy(place)) for place in reachable(roots) if isinstance(place, PLACES)]

    def changed(self) -> dict[int, Place]:
        """By their `id`."""
        return {id(place): place for place, before in self.contents if not _is_unchanged(place, before)}

    def restore(self) -> None:
        for place, before in self.contents:
            if not _is_unchanged(place, before):
                _put(place, before)

    def again(self) -> "Snapshot":
        """The same places as they are now."""
        later = Snapshot()
        later.contents = [(place, _copy(place)) for place, _ in self.contents]
        return later


def around(*code: Any) -> Snapshot:
    """All that some closures may change during a capture."""
    return Snapshot(graph().checked, graph().drawn, *code)
