"""`for` and `while`: which loops become nodes, and which are unrolled."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sized
from contextvars import ContextVar
from typing import Any

import torch

from . import heap, lists, uncertain_keys
from .control import Thunk, branch, loop, passes
from .graph import Block, Size, graph, setting
from .origin import PastLimit
from .proxies import Segment, unwrapped

# A loop of more trips than this becomes a node if it can, although Python could run it.
MOST_UNROLLED = 16
# Past this many trips in Python, a loop that cannot become a node is taken to be endless.
MAX_TRIPS = 100_000
# Of those, the trips that only the run can tell are made. Each is a branch, and so costs far more.
MAX_UNCERTAIN_TRIPS = 1_024

# Set while a loop is tried as a node that can be unrolled instead.
IS_TRYING: ContextVar[bool] = ContextVar("is trying", default=False)

_END: Any = object()


def for_each(items: Any, body: Callable[[Any], Any], test: Thunk | None = None) -> None:
    """`for item in items`. With `break` or `return` in it, `test` says whether it goes on."""
    items = unwrapped(items)
    if uncertain_keys.has_uncertain_keys(items):
        uncertain_keys.require_all(items)
    if isinstance(items, range | torch.Tensor):
        segment = lists.as_segment(items)
        _counted(segment.count, test, lambda trip: body(segment.item(trip)))
    else:
        _each_item(items, test, body)


def _each_item(items: Iterable[Any], test: Thunk | None, body: Callable[[Any], Any]) -> None:
    """Unrolls, with a node for each segment among the items."""
    unrolling = _Unrolling(len(items) if isinstance(items, Sized) else None, may_end_early=test is not None)
    remaining = iter(items)
    # The test comes first, so that a loop that has ended takes no more from an iterator.
    while (goes_on := passes(test)) is not False and (item := next(remaining, _END)) is not _END:
        if isinstance(item, Segment):
            _each_of_segment(item, test, body)
        elif goes_on is not True and isinstance(items, itertools.count):
            return _count_on(item, next(items) - item, test, body)
        else:
            unrolling.add_trip(goes_on, functools.partial(body, item))


def _each_of_segment(segment: Segment, test: Thunk | None, body: Callable[[Any], Any]) -> None:
    loop(segment.count, test, lambda trip: body(segment.item(trip)))


def _count_on(first: Any, step: Any, test: Thunk | None, body: Callable[[Any], Any]) -> None:
    """The rest of a loop over `itertools.count`, which only its data can end."""
    loop(None, test, lambda trip: body(first + step * trip))


class _Unrolling:
    """Adds a loop's trips one after another, within the limits. `count` is their number, if that is known."""

    def __init__(self, count: int | None, may_end_early: bool) -> None:
        self.count = count
        self.may_end_early = may_end_early
        self.trips = 0
        self.uncertain_trips = 0

    def add_trip(self, is_made: Any, trip: Thunk) -> None:
        # Where the count is known, the trips to come are counted now, so that the refusal comes at once.
        ahead = 1 if self.count is None else max(self.count - self.trips, 1)
        self._check(self.trips + (1 if self.may_end_early else ahead), MAX_TRIPS, "trips")
        if is_made is not True:
            self._check(self.uncertain_trips + ahead, MAX_UNCERTAIN_TRIPS, "trips that depend on data")
            self.uncertain_trips += 1
        self.trips += 1
        branch(is_made, trip, lambda: None)

    def _check(self, trips: int, limit: int, what: str) -> None:
        if trips > limit:
            found = "more" if self.count is None else f"{self.count:,}"
            raise PastLimit(f"a loop that must be unrolled is limited to {limit:,} {what}, found {found}")


def while_true(test: Thunk, body: Thunk) -> None:
    _counted(None, test, lambda _: body())


def _counted(count: Size | None, test: Thunk | None, body: Callable[[Size], Any]) -> None:
    """A loop of at most `count` trips: unrolled if it is short, else a node if it can be one, else unrolled."""
    if isinstance(count, torch.SymInt):
        return loop(count, test, body)
    if test is None and count is not None and count <= MOST_UNROLLED:
        return _unroll(count, test, body)
    start = heap.around(test, body)
    for attempt in _while_short, _as_node:
        with graph().inside(Block()) as block:
            is_done = attempt(count, test, body)
        if is_done:
            return graph().adopt(block)
        start.restore()
    return _unroll(count, test, body)


def _trips(count: int | None) -> Iterable[int]:
    yield from range(MAX_TRIPS if count is None else count)
    if count is None:
        raise PastLimit(f"a loop that must be unrolled is limited to {MAX_TRIPS:,} trips, found more")


def _while_short(count: int | None, test: Thunk | None, body: Callable[[Size], Any]) -> bool:
    """Unrolls, and says whether that got to the end before the loop proved long or dependent on data.

    A loop that makes no node is plain Python, whose results may be needed as such, however long it is.
    """
    nodes = graph().node_count
    for trip in _trips(count):
        goes_on = passes(test)
        if goes_on is False:
            break
        is_long = trip >= MOST_UNROLLED or test is None
        if goes_on is not True or (is_long and graph().node_count > nodes):
            return False
        body(trip)
    return True


def _as_node(count: int | None, test: Thunk | None, body: Callable[[Size], Any]) -> bool:
    try:
        with setting(IS_TRYING, count is not None):
            loop(count, test, body)
    except Exception:  # noqa: BLE001 (a real fault comes up again when the loop is unrolled)
        return False
    return True


def _unroll(count: int | None, test: Thunk | None, body: Callable[[Size], Any]) -> None:
    unrolling = _Unrolling(count, may_end_early=test is not None)
    for trip in _trips(count):
        goes_on = passes(test)
        if goes_on is False:
            return
        if count is None and goes_on is not True:
            return loop(None, test, body)
        unrolling.add_trip(goes_on, functools.partial(body, trip))
