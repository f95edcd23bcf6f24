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
from .forms import Form, Record, Sometimes, conflict_in, describe, join, signature, walk
from .graph import Block, Size, Value, graph
from .loop_nodes import Body, Carried, add_loop
from .origin import Refusal
from .packing import pack, slots, unpack
from .proxies import Maybe, Proxy, Undefined, has_segment, is_sometimes_missing
from .slots import Slot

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
        # Any other proxy cannot be used, and this raises the reason.
        thing.unwrapped()
    if isinstance(thing, torch.Tensor):
        thing = thing.bool().item()
    elif has_segment(thing):
        thing = lists.length(thing) != 0
    elif isinstance(thing, torch.SymInt | torch.SymFloat):
        thing = thing != 0
    return sizes.decided(thing) if isinstance(thing, torch.SymBool) else bool(thing)


def negation(thing: Any) -> Any:
    return torch.sym_not(truth(thing))


def passes(test: Thunk | None) -> Any:
    """The truth of a loop's test. A loop that has none always goes on."""
    return truth(test()) if test else True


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
    """One side of a branch, after it has been traced and undone."""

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
    # In a cell, the result is handed on like any other variable that the sides assign.
    result = types.CellType(None)
    start, moment = heap.around(yes, no, result), sizes.mark()
    first, second = (_trace_side(code, result, start) for code in (yes, no))
    if first.raised and second.raised:
        raise first.raised
    if second.raised:
        _take_for_granted(first, condition, _message(second.raised))
    elif first.raised:
        _take_for_granted(second, negation(condition), _message(first.raised))
    else:
        _join_sides(condition, [first, second], start, moment, unlike)
    return result.cell_contents


def _message(exception: Exception) -> str:
    return f"{type(exception).__name__}: {exception}"


def _join_sides(condition: Any, sides: list[_Side], start: heap.Snapshot, moment: int, unlike: Unlike) -> None:
    """Gives each place that either side changes the content of the side that the run takes."""
    places = list((sides[0].changed | sides[1].changed).values())
    ends = []
    for side in sides:
        side.end.restore()
        with graph().inside(side.block):
            ends.append(_describe_all(places, moment))
    start.restore()

    forms = list(map(join, *ends))
    conflicting = [at for at, form in enumerate(forms) if conflict_in(form)]
    if conflicting and unlike is Unlike.FAILS:
        _take_for_granted(sides[0], condition, "a loop made no trip, so what it sets has no value of the same form")
        return
    for at in conflicting:
        if unlike is Unlike.FAILS_IF_USED and isinstance(places[at], types.CellType):
            ends[1][at] = Form(Undefined())
            forms[at] = join(ends[0][at], ends[1][at])

    results = []
    for side, end in zip(sides, ends, strict=True):
        with graph().inside(side.block):
            results.append(_packed(forms, end))
    _unpack_into(places, forms, _choose(condition, [side.block for side in sides], results, _slots(forms)))


def _describe_all(places: list[heap.Place], moment: int) -> list[Form]:
    return [describe(heap.read(place), moment) for place in places]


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
    g = graph()
    outputs = [slot.new_value() for slot in own]
    flag = sizes.scalar(condition, torch.bool)
    is_plain = all(slot.is_steady and not slot.is_list for slot in own)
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

    If the first trip is unlike the others, it is traced apart. That is so with a body that asks whether it is the
    first or whether its state is still `None`, and with one that fails on what the first trip has not set yet.
    """
    enters = passes(test)
    if enters is False:
        return
    start = heap.around(test, body)
    # A real fault comes up again below.
    with contextlib.suppress(Exception):
        return _Loop(count, test, body, start, is_first_trip_apart=False).add(enters)
    start.restore()

    def all_trips() -> None:
        body(0)
        goes_on = passes(test)
        if goes_on is not False:
            remaining = None if count is None else count - 1
            rest = _Loop(
                remaining, test, lambda trip: body(trip + 1), heap.around(test, body), is_first_trip_apart=True
            )
            rest.add(goes_on)

    return branch(enters if count is None else enters & (count > 0), all_trips, lambda: None, Unlike.FAILS)


@dataclass
class _Loop:
    """The body is traced again until the forms of what it changes cover every trip."""

    count: Size | None
    test: Thunk | None
    body: Callable[[Size], Any]
    start: heap.Snapshot
    is_first_trip_apart: bool
    # What the body has been seen to change.
    places: list[heap.Place] = field(default_factory=list)

    def add(self, enters: Any) -> None:
        initial: list[Form] = []
        forms: list[Form] = []
        conditions = sizes.CURRENT.get().conditions
        for _ in range(MAX_ROUNDS):
            moment, asked = sizes.mark(), len(conditions)
            with graph().inside(Block()) as block:
                (trip, *before), goes_on = self._trace_trip(forms)
                ends = _describe_all(self.places, moment)
            self.start.restore()
            # A place that this round has found was traced with its content from before the loop.
            initial += _describe_all(self.places[len(initial) :], moment)
            assumed = forms + initial[len(forms) :]
            forms = list(map(join, assumed, ends))
            asks_if_first = any(sizes.singles_out_zero(one, trip.number) for one in conditions[asked:])
            self._give_up_if(asks_if_first or any(map(_first_trip_differs, forms)))
            if list(map(signature, forms)) == list(map(signature, assumed)):
                break
        else:
            raise Refusal("what this loop changes takes another form on every trip")

        with graph().inside(block):
            after = _packed(forms, ends)
        carried = list(map(Carried, _slots(forms), _packed(forms, initial), before, after))
        self._give_up_if(any(map(_asks_for_none, carried)))
        _unpack_into(self.places, forms, add_loop(self.count, enters, Body(block, moment, trip, carried, goes_on)))

    def _give_up_if(self, first_trip_differs: bool) -> None:
        if first_trip_differs and not self.is_first_trip_apart:
            raise Refusal("the first trip is unlike the others")

    def _trace_trip(self, forms: list[Form]) -> tuple[list[Value], Any]:
        """Gives the body's parameters and whether there is another trip, and notes the places that it changes."""
        parameters = [slot.new_value() for slot in (Slot(torch.int64), *_slots(forms))]
        _unpack_into(self.places, forms, parameters[1:])
        trip = sizes.content(parameters[0], least=0)
        with sizes.assuming_natural(0 if self.count is None else self.count - 1 - trip):
            self.body(trip)
        goes_on = passes(self.test)
        known = set(map(id, self.places))
        self.places += [place for key, place in self.start.changed().items() if key not in known]
        return parameters, goes_on


def _first_trip_differs(form: Form) -> bool:
    """Whether the first trip adds keys to a dict, or leaves something in another form than it found."""
    dicts = [part for part in walk(form) if isinstance(part, Record) and isinstance(part.like, dict)]
    gains_keys = any(isinstance(entry, Sometimes) for one in dicts for entry in one.parts.values())
    return gains_keys or conflict_in(form) is not None


def _asks_for_none(carried: Carried) -> bool:
    """Whether it is the flag of what may be `None`, and the body reads it or may leave it unset."""
    if not carried.slot.tells_from_none:
        return False
    return graph().reads[carried.before.name] > 0 or carried.after is not graph().literal(True, torch.bool)
