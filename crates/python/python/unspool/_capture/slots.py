"""The values that `If` and `Loop` hand on, and how the graph holds a list.

A list whose items have one known shape is a tensor with one more axis. Any other is one of ONNX's sequences.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from . import sizes
from .graph import Block, Size, Value, graph, onnx_type
from .lowering.shapes import expanded
from .tensor import Tensor, Traced, as_type, emit, value_of


@dataclass(frozen=True)
class Slot:
    """The type of one value: a tensor, or a list of such tensors."""

    dtype: torch.dtype
    shape: tuple[Size | None, ...] = ()
    is_list: bool = False

    @property
    def is_steady(self) -> bool:
        return all(size is not None for size in self.shape)

    def new_value(self) -> Value:
        if self.is_list and not self.is_steady:
            return graph().new_value(self.dtype, ())
        return sizes.settle(graph().new_value(self.dtype, (None,) * self.is_list + self.shape))

    def placeholder(self) -> Value:
        """For a path that has no value to give. A list is empty."""
        if self.is_steady:
            return value_of(expanded(as_type(0, self.dtype), (0,) * self.is_list + self.shape))
        if self.is_list:
            return graph().node("SequenceEmpty", [], self.dtype, dtype=onnx_type(self.dtype))
        attributes = {"to": onnx_type(self.dtype), "rank": len(self.shape)}
        return value_of(emit("unspool.Undefined", [], self.dtype, self.shape, **attributes))

    def inserted(self, items: Value, item: Value, is_first: bool = False) -> Value:
        """A list of this slot's tensors with one more at its end, or at its start."""
        if not self.is_steady:
            return graph().node("SequenceInsert", [items, item, *[graph().literal(0)] * is_first], self.dtype)
        parts = [items, value_of(Traced(item)[None])]
        longer = value_of(emit("Concat", parts[::-1] if is_first else parts, self.dtype, (None, *self.shape), axis=0))
        longer.appends = None if is_first else (items, item)
        return longer

    def item(self, items: Value, position: Size) -> Value:
        return value_of(emit("Gather" if self.is_steady else "SequenceAt", [items, sizes.scalar(position)], self.dtype, self.shape))

    def joined(self, items: Value, axis: int, is_new: bool) -> Tensor:
        """The tensors of a list that is not empty, stacked on a new axis or concatenated."""
        if self.is_steady:
            stacked = Traced(items).movedim(0, axis).clone()
            return stacked if is_new else stacked.flatten(axis, axis + 1)
        shape = [*self.shape[:axis], None, *self.shape[axis + (not is_new) :]]
        return emit("ConcatFromSequence", [items], self.dtype, shape, axis=axis, new_axis=int(is_new))


def add_loop(
    inputs: Sequence[Value | None], body: Block, parameters: Sequence[Value], results: Sequence[Value], own: Sequence[Slot]
) -> list[Value]:
    """Adds a `Loop` that carries values of these slots, and gives their last values.

    A list that gets one item on each trip, and is not read, is collected instead. That takes linear time, and is the
    form that the runtime makes a fast recurrence of.
    """
    results, rows, reads = list(results), {}, graph().reads
    for at, (before, after) in enumerate(zip(parameters[2:], results[1:], strict=True)):
        if after.appends and after.appends[0] is before and (reads[before.name], reads[after.name]) == (1, 0):
            results[1 + at], rows[at] = before, after.appends[1]
    outputs, stacks = [slot.new_value() for slot in own], [own[at].new_value() for at in rows]
    if outputs:
        graph().add("Loop", inputs, outputs + stacks, body=body.to_onnx(parameters, [*results, *rows.values()]))
    for at, stack in zip(rows, stacks, strict=True):
        # After no trips, the rows have only the sizes that the body's types show.
        shaped = emit("Reshape", [stack, sizes.vector(stack.shape)], stack.dtype, stack.shape, allowzero=1)
        start = inputs[2 + at]
        is_empty = start is None or sizes.same(start.shape[0], 0)
        outputs[at] = value_of(shaped if is_empty else emit("Concat", [start, shaped], stack.dtype, (None, *own[at].shape), axis=0))
    return outputs
