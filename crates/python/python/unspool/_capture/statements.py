"""`for` and `while`: which loops become nodes, and which are unrolled."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

import torch

from . import entries, heap, lists
from .control import Thunk, branch, loop, truth
from .graph import Block, Size, graph
from .origin import Refusal
from .standins import Run, unwrapped

# A loop of more trips than this becomes a node if it can, although Python could run it.
MOST_UNROLLED = 16
# Past this a `while` that cannot become a node is taken to be endless.
MOST_TRIPS = 100_000

# Set while a loop is tried as a node that can be unrolled instead.
IS_TRYING: ContextVar[bool] = ContextVar("is trying", default=False)


def for_each(items: Any, body: Callable[[Any], Any], test: Thunk | None = None) -> None:
    """`for item in items`. With `break` or `return` in it, `test` says whether it goes on."""
    items = unwrapped(items)
    if entries.has_uncertain_keys(items):
        entries.require_all(items)
    if isinstance(items, range | torch.Tensor):
        run = lists.as_run(items)
        _counted(run.count, test, lambda trip: body(run.item(trip)))
        return
    for item in items:
        goes_on = truth(test()) if test else True
        if goes_on is False:
            return
        if isinstance(item, Run):
            loop(item.count, test, lambda trip, run=item: body(run.item(trip)))  # type: ignore[misc]
        else:
            branch(goes_on, lambda item=item: body(item), lambda: None)  # type: ignore[misc]


def while_true(test: Thunk, body: Thunk) -> None:
    _counted(None, test, lambda _: body())


def _counted(count: Size | None, test: Thunk | None, body: Callable[[Size], Any]) -> None:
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
    yield from range(MOST_TRIPS if count is None else count)
    if count is None:
        raise Refusal(f"this loop has not ended after {MOST_TRIPS:,} trips")


def _while_short(count: int | None, test: Thunk | None, body: Callable[[Size], Any]) -> bool:
    """Unrolls, and says whether that got to the end before the loop proved long or dependent on data.

    A loop that makes no node is plain Python, whose results may be needed as such, however long it is.
    """
    nodes = graph().node_count
    for trip in _trips(count):
        goes_on = truth(test()) if test else True
        if goes_on is False:
            break
        is_long = trip >= MOST_UNROLLED or test is None
        if goes_on is not True or is_long and graph().node_count > nodes:
            return False
        body(trip)
    return True


def _as_node(count: int | None, test: Thunk | None, body: Callable[[Size], Any]) -> bool:
    token = IS_TRYING.set(count is not None)
    try:
        loop(count, test, body)
    except Exception:  # noqa: BLE001 (a real fault comes up again when the loop is unrolled)
        return False
    finally:
        IS_TRYING.reset(token)
    return True


def _unroll(count: int | None, test: Thunk | None, body: Callable[[Size], Any]) -> None:
    for trip in _trips(count):
        goes_on = truth(test()) if test else True
        if goes_on is False:
            return
        if count is None and goes_on is not True:
            return loop(None, test, body)
        branch(goes_on, lambda trip=trip: body(trip), lambda: None)  # type: ignore[misc]
