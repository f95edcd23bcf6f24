"""Adds a `Loop` node, in the form that the runtime compiles where there is one.

That form is counted, carries only the state, and collects its rows. Python's code has counters, lengths of lists,
`while t < len(x)`, flags and tensors that grow, and these are replaced here.
"""

from dataclasses import dataclass
from typing import Any

import sympy
import torch

from . import sizes
from .graph import MAX_INT64, Block, Size, Value, graph
from .slots import Slot
from .tensor import Tensor, Traced, emit, value_of


@dataclass
class Carried:
    """One value that each trip hands to the next."""

    slot: Slot
    initial: Value
    before: Value
    after: Value


@dataclass
class Body:
    """A traced trip. Symbols from `moment` on came about in it."""

    block: Block
    moment: int
    trip: Value
    carried: list[Carried]
    # Whether there is another trip.
    goes_on: Any = True


@dataclass
class _Growth:
    """A piece that each trip joins to one end of an axis."""

    piece: Value
    axis: int
    is_first: bool


def add_loop(count: Size | None, enters: Any, body: Body) -> list[Value]:
    """Gives the last value of everything that is carried."""
    steps = {at: step for at, one in enumerate(body.carried) if (step := _step(one, body.moment)) is not None}
    if body.goes_on is not True and (bound := _trips_allowed(body, steps, enters)) is not None:
        count = bound if count is None else sizes.least(count, bound)
        enters = body.goes_on = True
    is_counted = count is not None and enters is True and body.goes_on is True
    trips = sizes.greatest(count, 0) if is_counted else None
    if trips is not None:
        _derive_counters(body, steps)
    growths = {at: growth for at, one in enumerate(body.carried) if (growth := _growth(one))}
    outputs, stacks = _add_node(count, enters, trips, body, growths)
    for (at, growth), stack in zip(growths.items(), stacks, strict=True):
        outputs[at] = value_of(_grown(body.carried[at].initial, stack, growth))
    if trips is not None:
        for at, step in steps.items():
            outputs[at] = sizes.scalar(body.carried[at].initial.number + step * trips)
        for at, one in enumerate(body.carried):
            if _marks_a_trip(one):
                outputs[at] = sizes.scalar(trips > 0, torch.bool)
    return outputs


def _marks_a_trip(one: Carried) -> bool:
    """Whether it is a flag that starts false and that every trip sets, such as that a state is no longer `None`."""
    return one.initial is graph().literal(False, torch.bool) and one.after is graph().literal(True, torch.bool)


def _add_node(
    count: Size | None, enters: Any, trips: Size | None, body: Body, growths: dict[int, _Growth]
) -> tuple[list[Value], list[Value]]:
    """Gives the carried values, and the stacked pieces of those that grow."""
    with graph().inside(body.block):
        parameters = [body.trip, Slot(torch.bool).new_value(), *(one.before for one in body.carried)]
        results = [sizes.scalar(body.goes_on, torch.bool)]
    results += [one.before if at in growths else one.after for at, one in enumerate(body.carried)]
    results += [growth.piece for growth in growths.values()]
    outputs = [one.slot.new_value() for one in body.carried]
    stacks = []
    for at, growth in growths.items():
        shape = list(body.carried[at].slot.whole_shape)
        shape[growth.axis] = growth.piece.shape[growth.axis]
        stacks.append(Slot(growth.piece.dtype, (trips, *shape)).new_value())
    if outputs:
        inputs = [sizes.scalar(MAX_INT64 if count is None else count), sizes.scalar(enters, torch.bool)]
        inputs += [one.initial for one in body.carried]
        graph().add("Loop", inputs, outputs + stacks, body=body.block.to_onnx(parameters, results))
    return outputs, stacks


def _step(one: Carried, moment: int) -> Size | None:
    """What every trip adds, if this is a counter."""
    if any(value.number is None for value in (one.initial, one.before, one.after)):
        return None
    step = sizes.plain(one.after.number - one.before.number)
    return step if sizes.is_older(step, moment) else None


def _trips_allowed(body: Body, steps: dict[int, Size], enters: Any) -> Size | None:
    """The trips of a loop whose test is only that a counter has not reached a bound."""
    slack = sizes.slack(body.goes_on)
    if slack is None:
        return None
    trip = sympy.Dummy(integer=True)
    counters = [(body.carried[at], step) for at, step in steps.items()]
    values = {
        sizes.key(one.before.number): sizes.key(one.initial.number) + sizes.key(step) * trip for one, step in counters
    }
    # The test before the first trip is the one after trip -1.
    slack = sympy.expand(slack.subs(values).subs(trip, trip - 1))
    # The loop goes on while `first - fall * trip` is positive.
    first, fall = slack.subs(trip, 0), -slack.coeff(trip)
    is_linear = fall.is_Integer and fall > 0 and sympy.expand(slack + fall * trip - first) == 0
    if not is_linear or not sizes.is_older(sizes.from_key(first), body.moment):
        return None
    is_same_test = sizes.at_most(1, sizes.from_key(first)) if enters is True else sizes.slack(enters) == first
    return (sizes.from_key(first) + int(fall) - 1) // int(fall) if is_same_test else None


def _derive_counters(body: Body, steps: dict[int, Size]) -> None:
    """Computes each counter from the trip's number, which leaves the carried one unused."""
    nodes, body.block.nodes = body.block.nodes, []
    with graph().inside(body.block):
        for at, step in steps.items():
            one = body.carried[at]
            graph().add("Identity", [sizes.scalar(one.initial.number + step * body.trip.number)], [one.before])
            one.before = one.after = one.slot.new_value()
    body.block.nodes += nodes


def _growth(one: Carried) -> _Growth | None:
    """A list or a tensor that gets a piece on each trip, and is not read, can be collected. That takes linear time."""
    reads = graph().reads
    if not one.after.joins or (reads[one.before.name], reads[one.after.name]) != (1, 0):
        return None
    first, second, axis = one.after.joins
    if one.before.name not in (first.name, second.name):
        return None
    piece = second if first.name == one.before.name else first
    others = [size for own, size in enumerate(one.slot.whole_shape) if own != axis]
    is_steady = isinstance(piece.shape[axis], int) and all(size is not None for size in others)
    return _Growth(piece, axis, piece is first) if is_steady else None


def _grown(initial: Value, stack: Value, growth: _Growth) -> Tensor:
    axis = growth.axis
    # After no trips, the rows have only the sizes that the body's types show.
    pieces = emit("Reshape", [stack, sizes.vector(stack.shape)], stack.dtype, stack.shape, allowzero=1)
    pieces = (pieces.flip(0) if growth.is_first else pieces).movedim(0, axis)
    joined = pieces.squeeze(axis + 1) if pieces.shape[axis + 1] == 1 else pieces.flatten(axis, axis + 1)
    if sizes.same(initial.shape[axis], 0):
        return joined
    return torch.cat([joined, Traced(initial)] if growth.is_first else [Traced(initial), joined], axis)
