"""Python's operators, and its built-in functions on lists, for what only the run knows."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from . import heap, lists, sizes, uncertain_keys
from .control import Thunk, branch, negation, raising, truth
from .forms import Array, Number
from .graph import graph
from .lowering.factories import start_end_and_step, steps_between
from .origin import Refusal
from .proxies import Maybe, Proxy, Segment, has_segment, unwrapped
from .statements import IS_TRYING, for_each
from .tensor import Traced
from .torch_functions import is_captured

_NOTHING = object()


def _is_flag(thing: Any) -> bool:
    return isinstance(thing, bool | torch.SymBool) or getattr(thing, "dtype", None) == torch.bool


def _as_flag(thing: Any) -> Any:
    return truth(thing) if _is_flag(thing) else thing


def both(first: Thunk, second: Thunk) -> Any:
    """`first() and second()`."""
    left = first()
    holds = truth(left)
    if isinstance(holds, bool):
        return second() if holds else left
    kept = False if _is_flag(left) else left
    return branch(holds, lambda: _as_flag(second()), lambda: kept)


def either(first: Thunk, second: Thunk) -> Any:
    """`first() or second()`."""
    left = first()
    holds = truth(left)
    if isinstance(holds, bool):
        return left if holds else second()
    # Where it is kept it is true, and so it is not `None`.
    present = left.content if isinstance(left, Maybe) else left
    kept = True if _is_flag(left) else present
    return branch(negation(holds), lambda: _as_flag(second()), lambda: kept)


def is_none(thing: Any) -> Any:
    return negation(thing.is_present) if isinstance(thing, Maybe) else unwrapped(thing) is None


def equal(a: Any, b: Any) -> Any:
    for own, other in (a, b), (b, a):
        if isinstance(own, Maybe):
            return is_none(own) if other is None else own.is_present & truth(equal(own.content, other))
    if isinstance(a, tuple | list) and isinstance(b, tuple | list) and (is_captured(a) or is_captured(b)):
        if has_segment(a) or has_segment(b):
            return both(lambda: lists.length(a) == lists.length(b), lambda: _all(_map(equal, a, b)))
        return len(a) == len(b) and _all(map(equal, a, b))
    return a == b


def unequal(a: Any, b: Any) -> Any:
    is_compound = any(isinstance(one, Maybe | tuple | list) for one in (a, b))
    return negation(equal(a, b)) if is_compound else a != b


def contains(element: Any, items: Any) -> Any:
    if isinstance(items, torch.Tensor):
        return (items == element).any().item()
    if is_captured(element) or is_captured(items):
        return _any(_map(lambda item: item is element or equal(element, item), items))
    return uncertain_keys.has_key(items, element) if isinstance(items, dict) else element in items


@dataclass
class Choice:
    """One of several modules or functions. A call of it is a chain of branches."""

    options: list[Any]
    index: Any


def get_item(container: Any, key: Any) -> Any:
    container = unwrapped(container) if isinstance(container, Proxy) else container
    key = unwrapped(key)
    if isinstance(container, torch.Tensor):
        return container[lists.to_tensor(key) if has_segment(key) else key]
    key = sizes.plain(key.item()) if isinstance(key, Traced) else key
    if isinstance(container, collections.defaultdict) and container.default_factory and key in container:
        return uncertain_keys.set_default(container, key, container.default_factory())
    bounds = [key.start, key.stop] if isinstance(key, slice) else [key]
    is_indexed = isinstance(container, list | tuple | torch.nn.ModuleList | torch.nn.ParameterList)
    if not (is_indexed and (is_captured(bounds) or has_segment(container))):
        # In a branch of a loop, this may be a list that only later trips have filled.
        if is_indexed and isinstance(key, int) and not -len(container) <= key < len(container):
            raise raising(IndexError("the index is out of range for the list"))
        return container[key]
    items = container if isinstance(container, list | tuple) else list(container)
    if isinstance(key, slice):
        return lists.sliced(items, key)
    if has_segment(items) or not any(map(callable, items)):
        return lists.item_at(items, key)
    if IS_TRYING.get():
        raise Refusal("a loop over modules is better unrolled")
    return Choice(list(items), key)


def set_item(container: Any, key: Any, item: Any) -> None:
    key = unwrapped(key)
    if not isinstance(container, list) or not (has_segment(container) or is_captured(key)):
        container[key] = item
        return
    if isinstance(key, slice) and (key.start, key.stop, key.step) == (None, None, None):
        container[:] = _list(item)
        return
    if isinstance(key, slice) or (IS_TRYING.get() and not has_segment(container)):
        raise Refusal("this assignment needs a list of known length, and a known position")
    index, count = sizes.as_number(key), lists.length(container)
    lists.require_in_range(index, count)
    index = lists.from_start(index, count)
    if has_segment(container):
        container[:] = [*lists.sliced(container, slice(index)), item, *lists.sliced(container, slice(index + 1, None))]
    else:
        container[:] = [_chosen(index == at, item, old) for at, old in enumerate(container)]


def _chosen(condition: Any, yes: Any, no: Any) -> Any:
    return branch(condition, lambda: yes, lambda: no)


def _range(*bounds: Any) -> Any:
    bounds = tuple(sizes.plain(sizes.as_number(bound)) for bound in bounds)
    if not is_captured(bounds):
        return range(*bounds)
    start, end, step = start_end_and_step(bounds)
    count = sizes.plain(steps_between(start, end, step))
    return lists.lazy(count, lambda at: start + at * step)


def repeated(items: Any, times: Any) -> Any:
    """`[item] * times`."""
    times = sizes.plain(sizes.as_number(times))
    if not isinstance(times, torch.SymInt):
        return items * times
    return type(items)(lists.lazy(times * len(items), lambda at: lists.item_at(items, sizes.plain(at % len(items)))))


def _transposed(rows: Any) -> Any:
    """`zip(*rows)`."""
    segment = lists.stored(rows)
    width = len(getattr(segment.form, "parts", ()))
    if not width:
        raise Refusal("`zip(*rows)` needs rows of one known length")

    def column(position: int) -> tuple[Any, ...]:
        return tuple(lists.lazy(segment.count, lambda at: segment.item(at)[position]))

    return list(map(column, range(width)))


def _groupby(iterable: Any, key: Any = None) -> Any:
    if not is_captured(iterable):
        return itertools.groupby(iterable, key)
    items = _list(iterable)
    keys, counts = lists.to_tensor(_list(_map(key, items)) if key else items).unique_consecutive(return_counts=True)
    ends = counts.cumsum(0)

    def group(at: Any) -> tuple[Any, Any]:
        return keys[at].item(), lists.sliced(items, slice(ends[at] - counts[at], ends[at]))

    return lists.lazy(keys.shape[0], group)


def _zip(*all_items: Any, strict: bool = False) -> Any:
    if has_segment(all_items):
        return _transposed(all_items)
    if not any(map(lists.is_dynamic, all_items)):
        return zip(*all_items, strict=strict)
    segments = list(map(lists.as_segment, all_items))
    if strict:
        for segment in segments:
            sizes.require(segment.count == segments[0].count, "the arguments of `zip` differ in length")
    count = functools.reduce(sizes.least, (segment.count for segment in segments))
    return lists.lazy(count, lambda at: tuple(segment.item(at) for segment in segments))


def _enumerate(iterable: Any, start: Any = 0) -> Any:
    if not lists.is_dynamic(iterable):
        return zip((start + at for at in itertools.count()), iterable, strict=False)
    segment = lists.as_segment(iterable)
    return lists.lazy(segment.count, lambda at: (start + at, segment.item(at)))


def _list(items: Any = ()) -> list[Any]:
    return [lists.as_segment(items)] if isinstance(items, torch.Tensor) and lists.is_dynamic(items) else list(items)


def _reversed(items: Any) -> Any:
    if isinstance(items, range):
        return items[::-1]
    return lists.sliced(_list(items), slice(None, None, -1)) if lists.is_dynamic(items) else reversed(items)


def collect(fill: Callable[[Callable[[Any], None]], Any]) -> list[Any]:
    """A comprehension, which calls the function that it is given with each item."""
    items: list[Any] = []
    fill(items.append)
    return items


def generate(items: list[Any]) -> Iterator[Any] | list[Any]:
    """A generator expression, from all of its items."""
    return items if has_segment(items) else iter(items)


def _map(function: Callable[..., Any], *all_items: Any) -> Any:
    return generate(collect(lambda add: for_each(_zip(*all_items), lambda items: add(function(*items)))))


def _reduce(function: Callable[[Any, Any], Any], items: Any, initial: Any = _NOTHING) -> Any:
    items = _list(items)
    if initial is _NOTHING:
        initial, items = get_item(items, 0), get_item(items, slice(1, None))

    def step(item: Any) -> None:
        nonlocal initial
        initial = function(initial, item)

    for_each(items, step)
    return initial


def _sum(items: Any, start: Any = 0) -> Any:
    def add(total: Any, item: Any) -> Any:
        return total + (sizes.as_number(item) if isinstance(item, torch.SymBool) else item)

    return _reduce(add, items, start)


def _tuple(items: Any = ()) -> tuple[Any, ...]:
    return tuple(_list(items))


def _bool(thing: Any = False) -> Any:
    return truth(thing)


def _divmod(a: Any, b: Any) -> tuple[Any, Any]:
    return a // b, a % b


def _any(items: Any) -> Any:
    return _reduce(lambda found, item: found | truth(item), items, False)


def _all(items: Any) -> Any:
    return _reduce(lambda holds, item: holds & truth(item), items, True)


def extreme(beats: Callable[[Any, Any], Any], which: Any, *arguments: Any, key: Any = None, **options: Any) -> Any:
    """`min` or `max`, for which `beats` compares two keys."""
    items = _list(arguments[0]) if len(arguments) == 1 else list(arguments)
    if not items:
        return which(items, **options)

    def better(best: Any, item: Any) -> Any:
        if key is None and is_captured([best, item]) and all(isinstance(x, int | torch.SymInt) for x in (best, item)):
            return (sizes.greatest if which is max else sizes.least)(best, item)
        own, other = (item, best) if key is None else (key(item), key(best))
        return _chosen(beats(own, other), item, best)

    if "default" in options:
        return branch(items, lambda: _reduce(better, items), lambda: options["default"])
    return _reduce(better, items)


def holds_unknowns(thing: Any) -> bool:
    """Whether anything that only the run knows can be reached from it, through objects too."""
    return any(isinstance(one, (torch.Tensor, Segment, Proxy, *sizes.SYMBOLIC)) for one in heap.reachable([thing]))


def sorted_by(order_of: Callable[..., Any], iterable: Any, *, key: Any = None, reverse: bool = False) -> list[Any]:
    """`sorted`. `order_of` orders keys that are not single numbers."""
    items = _list(iterable)
    keys = _list(_map(key, items)) if key else items

    def in_python() -> list[Any]:
        return [items[at] for at in sorted(range(len(items)), key=keys.__getitem__, reverse=reverse)]

    if not holds_unknowns(keys):
        return in_python()
    if not has_segment(keys):
        # Keys may hold tensors and still be told apart by plain parts, as the items of a dict of tensors are.
        with contextlib.suppress(sizes.Undecided), graph().aside():
            return in_python()
    if isinstance(lists.stored(keys).form, Array | Number):
        order = lists.to_tensor(keys).argsort(descending=reverse, stable=True)
    else:
        order = order_of(keys, reverse)
    segment = lists.stored(items)
    return lists.lazy(segment.count, lambda at: segment.item(order[at].item()))


def _isinstance(thing: Any, kinds: Any) -> bool:
    return isinstance(thing.node.pytype() if isinstance(thing, sizes.SYMBOLIC) else unwrapped(thing), kinds)


def pop(items: list[Any], index: Any = -1) -> Any:
    index = sizes.plain(sizes.as_number(index))
    if not has_segment(items) and isinstance(index, int):
        return items.pop(index)
    item = lists.item_at(items, index)
    if isinstance(index, int) and index in (0, -1):
        items[:] = lists.sliced(items, slice(-1) if index else slice(1, None))
        return item
    count, segment = lists.length(items), lists.as_segment(items)
    index = lists.from_start(index, count)
    items[:] = lists.lazy(count - 1, lambda at: segment.item(at + sizes.as_number(at >= index)))
    return item


def _insert(items: list[Any], index: Any, item: Any) -> None:
    if sizes.same(index, 0) or not (has_segment(items) or is_captured(index)):
        items.insert(index, item)
    else:
        items[:] = [*get_item(items, slice(index)), item, *get_item(items, slice(index, None))]


def _reverse(items: list[Any]) -> None:
    items[:] = list(_reversed(items))


def _next(items: Any, *default: Any) -> Any:
    """A generator expression whose length only the run knows is a list."""
    if not isinstance(items, list):
        return next(items, *default)
    return branch(items, lambda: pop(items, 0), lambda: default[0]) if default else pop(items, 0)


# The methods of a list that are wrong as they are, if it holds a segment or only the run knows the position.
LIST_METHODS: dict[str, Callable[..., Any]] = {"pop": pop, "insert": _insert, "reverse": _reverse}

FUNCTIONS: dict[Any, Callable[..., Any]] = {
    len: lists.length,
    range: _range,
    zip: _zip,
    enumerate: _enumerate,
    reversed: _reversed,
    list: _list,
    tuple: _tuple,
    map: _map,
    sum: _sum,
    any: _any,
    all: _all,
    next: _next,
    functools.reduce: _reduce,
    itertools.groupby: _groupby,
    bool: _bool,
    divmod: _divmod,
    isinstance: _isinstance,
    **uncertain_keys.FUNCTIONS,
}
