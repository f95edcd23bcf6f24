"""`If` and `Loop` nodes from Python closures, whose effects are found on the heap."""

import contextlib
import enum
import functools
import operator
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from . import heap, lists, sizes
from .forms import VARIES, Form, Optional, Record, conflicts, describe, join, signature, walk
from .graph import Block, Size, Value, graph
from .loops import Body, Carried, add_loop
from .origin import Refusal
from .packing import pack, slots, unpack
from .slots import Slot
from .standins import Maybe, Proxy, Undefined, has_run, is_sometimes_missing

# Each round makes some form more general, so this is reached only by a value that nests deeper on each trip.
MAX_ROUNDS = 12

Thunk = Callable[[], Any]


def truth(thing: Any) -> Any:
    """`bool(thing)`, or a `SymBool` if only the run knows."""
    if isinstance(thing, Maybe):
        return sizes.decided(thing.is_present & truth(thing.content))
    if isinstance(thing, dict) and thing and all(map(is_sometimes_missing, thing.values())):
        return sizes.decided(functools.reduce(operator.or_, (entry.is_present for entry in thing.values())))
    if isinstance(thing, Proxy):
        thing.unwrapped()
    if isinstance(thing, torch.Tensor):
        thing = thing.bool().item()
    elif isinstance(thing, torch.SymInt | torch.SymFloat) or has_run(thing):
        thing = (lists.length(thing) if has_run(thing) else thing) != 0
    return sizes.decided(thing) if isinstance(thing, torch.SymBool) else bool(thing)


def negation(thing: Any) -> Any:
    return torch.sym_not(truth(thing))


def raising(exception: Any) -> BaseException:
    """Marks what the user's own `raise` raises, which in a branch is not a failure of the capture."""
    exception = exception() if isinstance(exception, type) else exception
    exception.is_users_own = True
    return exception


class Unlike(enum.Enum):
    """What becomes of a variable that the second side of a branch leaves in another form than the first."""

    REFUSED_IF_USED = enum.auto()
    # The second side is the way out by `break`, `continue` or `return`, where such a variable is seldom used again.
    FAILS_IF_USED = enum.auto()
    # The second side is a loop that makes no trip.
    FAILS = enum.auto()


@dataclass
class _Side:
    block: Block
    end: heap.Snapshot
    changed: dict[int, heap.Place]
    raised: Exception | None


def _trace_side(code: Thunk, result: types.CellType, start: heap.Snapshot) -> _Side:
    raised = None
    with graph().inside(Block()) as block:
        try:
            result.cell_contents = code()
        except Exception as exception:
            if not getattr(exception, "is_users_own", False):
                raise
            raised = exception
    side = _Side(block, start.again(), start.changed(), raised)
    start.restore()
    return side


def _take_for_granted(side: _Side, condition: Any, message: str) -> None:
    """Goes on as if a side were always taken, and makes the run fail where it is not."""
    sizes.require(condition, message)
    passed = graph().checked.value
    graph().adopt(side.block)
    side.end.restore()
    graph().checked.value = graph().node("Add", [passed, graph().checked.value], torch.float32)


def branch(condition: Any, yes: Thunk, no: Thunk, unlike: Unlike = Unlike.REFUSED_IF_USED) -> Any:
    """`yes() if condition else no()`."""
    condition = truth(condition)
    if isinstance(condition, bool):
        return yes() if condition else no()
    sizes.CURRENT.get().conditions.append(condition)
    result = types.CellType(None)
    start, moment = heap.around(yes, no, result), sizes.mark()
    sides = [_trace_side(code, result, start) for code in (yes, no)]
    for side, other, taken in (*sides, condition), (*sides[::-1], negation(condition)):
        if side.raised and other.raised:
            raise side.raised
        if other.raised:
            _take_for_granted(side, taken, f"{type(other.raised).__name__}: {other.raised}")
            return result.cell_contents

    places = list((sides[0].changed | sides[1].changed).values())
    ends = []
    for side in sides:
        side.end.restore()
        with graph().inside(side.block):
            ends.append([describe(heap.read(place), moment) for place in places])
    start.restore()
    forms = list(map(join, *ends))
    for at in [at for at, form in enumerate(forms) if next(conflicts(form), None)]:
        if unlike is Unlike.FAILS:
            _take_for_granted(sides[0], condition, "a loop made no trip, so what it sets has no value of the same form")
            return result.cell_contents
        if unlike is Unlike.FAILS_IF_USED and isinstance(places[at], types.CellType):
            ends[1][at] = Form(Undefined())
            forms[at] = join(ends[0][at], ends[1][at])
    results = []
    for side, end in zip(sides, ends, strict=True):
        with graph().inside(side.block):
            results.append(_packed(forms, end))
    _unpack_into(places, forms, _choose(condition, [side.block for side in sides], results, _slots(forms)))
    return result.cell_contents


def _slots(forms: list[Form]) -> list[Slot]:
    return [slot for form in forms for slot in slots(form)]


def _packed(forms: list[Form], given: list[Form]) -> list[Value]:
    values = [value for form, own in zip(forms, given, strict=True) for value in pack(form, own)]
    graph().expect_readable(values)
    return values


def _unpack_into(places: list[heap.Place], forms: list[Form], values: list[Value]) -> None:
    remaining = iter(values)
    for place, form in zip(places, forms, strict=True):
        heap.write(place, unpack(form, remaining))


def _choose(condition: Any, blocks: list[Block], results: list[list[Value]], own: list[Slot]) -> list[Value]:
    g, outputs = graph(), [slot.new_value() for slot in own]
    flag = sizes.scalar(condition, torch.bool)
    is_plain = not any(slot.is_list or any(size is None for size in slot.shape) for slot in own)
    # Sides that compute nothing, such as that of `if token == end: break`, need no branch.
    if is_plain and not any(block.nodes for block in blocks):
        for output, yes, no in zip(outputs, *results, strict=True):
            is_flag = yes is g.literal(True, torch.bool) and no is g.literal(False, torch.bool)
            op, inputs = ("Identity", [flag]) if is_flag else ("Where", [flag, yes, no])
            g.add(op, inputs, [output])
    elif outputs:
        then, otherwise = (block.to_onnx([], values) for block, values in zip(blocks, results, strict=True))
        g.add("If", [flag], outputs, then_branch=then, else_branch=otherwise)
    return outputs


def loop(count: Size | None, test: Thunk | None, body: Callable[[Size], Any]) -> None:
    """Calls `body` with 0, 1 and so on, while fewer than `count` trips are done and `test()` holds.

    If the first trip is unlike the others, it is traced apart. That is so with a state that starts as `None`, with
    a body that asks whether it is the first, and with one that fails on what the first trip has not set yet.
    """
    enters = truth(test()) if test else True
    if enters is False:
        return
    start = heap.around(test, body)
    with contextlib.suppress(Exception):
        return _Loop(count, test, body, start).add(enters, is_first_trip_apart=False)
    start.restore()

    def all_trips() -> None:
        body(0)
        goes_on = truth(test()) if test else True
        if goes_on is not False:
            rest = _Loop(
                None if count is None else count - 1, test, lambda trip: body(trip + 1), heap.around(test, body)
            )
            rest.add(goes_on, is_first_trip_apart=True)

    return branch(enters if count is None else enters & (count > 0), all_trips, lambda: None, Unlike.FAILS)


@dataclass
class _Loop:
    """The body is traced again until the forms of what it changes cover every trip."""

    count: Size | None
    test: Thunk | None
    body: Callable[[Size], Any]
    start: heap.Snapshot
    places: list[heap.Place] = field(default_factory=list)

    def add(self, enters: Any, is_first_trip_apart: bool) -> None:
        initial: list[Form] = []
        forms: list[Form] = []
        conditions = sizes.CURRENT.get().conditions
        for _ in range(MAX_ROUNDS):
            moment, asked = sizes.mark(), len(conditions)
            with graph().inside(Block()) as block:
                (trip, *before), goes_on = self._trace_trip(forms)
                ends = [describe(heap.read(place), moment) for place in self.places]
            self.start.restore()
            initial += [describe(heap.read(place), moment) for place in self.places[len(initial) :]]
            assumed = forms + initial[len(forms) :]
            forms = list(map(join, assumed, ends))
            asks_if_first = any(sizes.singles_out_zero(one, trip.number) for one in conditions[asked:])
            if not is_first_trip_apart and (asks_if_first or any(map(_first_trip_differs, forms))):
                raise Refusal("the first trip is unlike the others")
            if list(map(signature, forms)) == list(map(signature, assumed)):
                break
        else:
            raise Refusal("what this loop changes takes another form on every trip")

        with graph().inside(block):
            after = _packed(forms, ends)
        carried = list(map(Carried, _slots(forms), _packed(forms, initial), before, after))
        _unpack_into(self.places, forms, add_loop(self.count, enters, Body(block, moment, trip, carried, goes_on)))

    def _trace_trip(self, forms: list[Form]) -> tuple[list[Value], Any]:
        """Gives the body's parameters and whether there is another trip, and notes the places that it changes."""
        parameters = [slot.new_value() for slot in (Slot(torch.int64), *_slots(forms))]
        _unpack_into(self.places, forms, parameters[1:])
        trip = sizes.content(parameters[0], least=0)
        with sizes.assuming_natural(0 if self.count is None else self.count - 1 - trip):
            self.body(trip)
        goes_on = truth(self.test()) if self.test else True
        known = set(map(id, self.places))
        self.places += [place for key, place in self.start.changed().items() if key not in known]
        return parameters, goes_on


def _first_trip_differs(form: Form) -> bool:
    starts_as_none = any(isinstance(part, Optional) and part.absent is None for part in walk(form))
    dicts = [part for part in walk(form) if isinstance(part, Record) and isinstance(part.like, dict)]
    gains_keys = any(isinstance(entry, Optional) for one in dicts for entry in one.parts.values())
    return form.source is VARIES and (starts_as_none or gains_keys or next(conflicts(form), None) is not None)
