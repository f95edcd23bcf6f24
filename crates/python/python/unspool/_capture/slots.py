"""The values that `If` and `Loop` hand on, and how the graph holds a list.

A list whose items have one known shape is a tensor with one more axis. Any other is one of ONNX's sequences.
"""

from dataclasses import dataclass

import torch

from . import sizes
from .graph import Size, Value, graph, onnx_type
from .lowering.shapes import cat, expanded
from .tensor import Tensor, Traced, as_type, emit, value_of


@dataclass(frozen=True)
class Slot:
    """The type of one value: a tensor, or a list of such tensors."""

    dtype: torch.dtype
    shape: tuple[Size | None, ...] = ()
    is_list: bool = False
    # Whether it is the flag that says that a value is not `None`.
    tells_from_none: bool = False

    @property
    def is_steady(self) -> bool:
        """Whether its shape is the same on every path and trip."""
        return all(size is not None for size in self.shape)

    @property
    def whole_shape(self) -> tuple[Size | None, ...]:
        """That of the tensor which holds it, unless that is a sequence."""
        return (None, *self.shape) if self.is_list else self.shape

    def new_value(self) -> Value:
        if self.is_list and not self.is_steady:
            return graph().new_value(self.dtype, ())
        return sizes.settle(graph().new_value(self.dtype, self.whole_shape))

    def placeholder(self) -> Value:
        """For a path that has no value to give. A steady tensor holds zeros, and a list is empty."""
        if self.is_steady:
            return value_of(expanded(as_type(0, self.dtype), (0, *self.shape) if self.is_list else self.shape))
        if self.is_list:
            return graph().node("SequenceEmpty", [], self.dtype, dtype=onnx_type(self.dtype))
        attributes = {"to": onnx_type(self.dtype), "rank": len(self.shape)}
        return value_of(emit("unspool.Undefined", [], self.dtype, self.shape, **attributes))

    def inserted(self, items: Value, item: Value, is_first: bool = False) -> Value:
        """A list of this slot's tensors with one more at its end, or at its start."""
        if not self.is_steady:
            position = [graph().literal(0)] if is_first else []
            return graph().node("SequenceInsert", [items, item, *position], self.dtype)
        parts = [Traced(items), Traced(item)[None]]
        return value_of(cat(parts[::-1] if is_first else parts))

    def last_item(self, items: Value) -> Value:
        """A placeholder if the list is empty."""
        return self.item(self.inserted(items, self.placeholder(), is_first=True), -1)

    def item(self, items: Value, position: Size) -> Value:
        op = "Gather" if self.is_steady else "SequenceAt"
        return value_of(emit(op, [items, sizes.scalar(position)], self.dtype, self.shape))

    def joined(self, items: Value, axis: int, is_new: bool) -> Tensor:
        """The tensors of a list that is not empty, stacked on a new axis or concatenated."""
        if self.is_steady:
            stacked = Traced(items).movedim(0, axis).clone()
            return stacked if is_new else stacked.flatten(axis, axis + 1)
        after = self.shape[axis:] if is_new else self.shape[axis + 1 :]
        shape = [*self.shape[:axis], None, *after]
        return emit("ConcatFromSequence", [items], self.dtype, shape, axis=axis, new_axis=int(is_new))
