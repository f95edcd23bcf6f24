"""The tensors that the user's code holds during a capture.

The graph's values never change, so a write gives a tensor's storage a new value. A view is the way from its storage to
itself, which is followed again after each write, and backwards for a write into the view.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch._prims_common import make_contiguous_strides_for

from . import sizes
from .graph import Block, Size, Storage, Value, graph
from .origin import Refusal

Tensor = Any


@dataclass(frozen=True)
class View:
    """One step from a base to a view of it."""

    read: Callable[[Tensor], Tensor]
    # From the base and the view's new content to the base's.
    write: Callable[[Tensor, Tensor], Tensor]
    # Whether it is contiguous in PyTorch if its base is, which decides whether `reshape` copies.
    keeps_order: bool


class Traced(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    store: Storage
    path: tuple[View, ...]
    # The storage's value when this was last read, and its own value then.
    seen: tuple[Value, Value]
    made_in: Block

    @staticmethod
    def __new__(cls, value: Value, store: Storage | None = None, path: tuple[View, ...] = ()) -> Self:
        strides = make_contiguous_strides_for(value.shape)
        self = torch.Tensor._make_wrapper_subclass(cls, value.shape, strides, 0, dtype=value.dtype, device="cpu")
        self.store, self.path = store or Storage(value), path
        self.seen, self.made_in = (self.store.value, value), graph().open[-1]
        return self

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise Refusal("a captured tensor is used outside its capture")

    def __repr__(self, **_: Any) -> str:
        return f"captured({self.seen[1].dtype}, {list(self.seen[1].shape)})"


class Complex(torch.Tensor):
    """A complex tensor, which the graph has as two real ones."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    __torch_dispatch__ = Traced.__torch_dispatch__

    parts: tuple[Tensor, Tensor]

    @staticmethod
    def __new__(cls, real: Tensor, imaginary: Tensor) -> Self:
        strides, dtype = make_contiguous_strides_for(real.shape), real.dtype.to_complex()
        self = torch.Tensor._make_wrapper_subclass(cls, real.shape, strides, 0, dtype=dtype, device="cpu")
        self.parts = real, imaginary
        return self


def traced(tensor: Tensor) -> Traced:
    if isinstance(tensor, Traced):
        return tensor
    store = graph().outside(tensor)
    return Traced(store.value, store)


def value_of(tensor: Tensor) -> Value:
    """What a tensor holds now."""
    if not isinstance(tensor, Traced):
        if tensor.dtype.is_complex:
            raise Refusal("a complex tensor is not supported here; use `torch.view_as_real`")
        return graph().outside(tensor).value
    base, own = tensor.seen
    if base is not tensor.store.value or not graph().can_read(own):
        latest = Traced(tensor.store.value)
        for view in tensor.path:
            latest = view.read(latest)
        own = replace(value_of(latest), shape=own.shape)
        tensor.seen = tensor.store.value, own
    return own


def view_of(base: Tensor, view: View) -> Traced:
    base = traced(base)
    return Traced(value_of(view.read(copy_of(base))), base.store, (*base.path, view))


def alias_of(tensor: Tensor) -> Traced:
    tensor = traced(tensor)
    return Traced(value_of(tensor), tensor.store, tensor.path)


def copy_of(tensor: Tensor) -> Traced:
    return Traced(value_of(tensor))


def is_contiguous(tensor: Tensor) -> bool:
    return all(view.keeps_order for view in traced(tensor).path)


def write(target: Tensor, content: Tensor) -> None:
    """Gives a tensor, and so its base and its views, a new content of its own type and shape."""
    target = traced(target)
    if target.store.is_outside:
        raise Refusal("it writes into a weight or another tensor that outlives the call; clone that first")
    bases = [Traced(target.store.value)]
    for view in target.path[:-1]:
        bases.append(view.read(bases[-1]))
    for view, base in reversed(list(zip(target.path, bases, strict=False))):
        content = view.write(base, content)
    target.store.value = replace(value_of(content), shape=target.store.value.shape)


def operand(x: Any) -> Value | None:
    return value_of(x) if isinstance(x, torch.Tensor) else x


def emit(op: str, inputs: Sequence[Any], dtype: torch.dtype, shape: Sequence[Size | None], **attributes: Any) -> Traced:
    """Adds an ONNX node. A size that is `None` is one that only the run knows."""
    return emit_several(op, inputs, [(dtype, shape)], **attributes)[0]


def emit_several(
    op: str, inputs: Sequence[Any], types: Sequence[tuple[torch.dtype, Sequence[Size | None]]], **attributes: Any
) -> list[Traced]:
    outputs = [graph().new_value(dtype, shape) for dtype, shape in types]
    graph().add(op, list(map(operand, inputs)), outputs, **attributes)
    return [Traced(sizes.settle(output)) for output in outputs]


def as_type(x: Any, dtype: torch.dtype) -> Traced:
    """A tensor or a number as a new tensor of this type."""
    return Traced(graph().cast(value_of(x), dtype) if isinstance(x, torch.Tensor) else sizes.scalar(x, dtype))
