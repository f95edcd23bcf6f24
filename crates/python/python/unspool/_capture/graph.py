"""The ONNX graph that a capture records. Unspool's importer reads it, and infers all types again."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from .._limits import MAX_ONNX_BYTES, in_gib
from .origin import PastLimit, Refusal, here

OPSET = 24
# Those of every attempt count, so this also bounds the time of a capture.
MAX_NODES = 1_000_000
# For a count or a bound that has no end.
MAX_INT64 = 2**63 - 1
NUMPY_TYPES = {
    getattr(torch, name): np.dtype(name)
    for name in ("float16", "float32", "float64", "uint8", "int8", "int16", "int32", "int64", "bool")
}

# An `int`, or a `torch.SymInt` if only the run knows it.
Size = Any


def numpy_type(dtype: torch.dtype) -> np.dtype[Any]:
    if dtype not in NUMPY_TYPES:
        raise Refusal(f"the element type {dtype} is not supported")
    return NUMPY_TYPES[dtype]


def onnx_type(dtype: torch.dtype) -> int:
    return helper.np_dtype_to_tensor_dtype(numpy_type(dtype))


class EagerMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and importing the compiler takes seconds."""
        return False


@contextmanager
def untraced() -> Iterator[None]:
    """Lets real tensors be used as they are."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


@dataclass(eq=False)
class Block:
    """A model's body, a side of a branch or a loop's body."""

    nodes: list[onnx.NodeProto] = field(default_factory=list)
    # The block that has taken over its nodes.
    heir: "Block | None" = None

    def to_onnx(self, parameters: Sequence["Value"], results: Sequence["Value"]) -> onnx.GraphProto:
        graph().reads.update(result.name for result in results)
        inputs, outputs = ([onnx.ValueInfoProto(name=x.name) for x in side] for side in (parameters, results))
        return helper.make_graph(self.nodes, "block", inputs, outputs)


@dataclass(eq=False)
class Value:
    """A tensor in the graph, or a list of them."""

    name: str
    dtype: torch.dtype
    shape: tuple[Size, ...]
    block: Block
    # The content, where that follows from weights and constants.
    known: torch.Tensor | None = None
    # If it is two values joined, those and the axis.
    joins: "tuple[Value, Value, int] | None" = None
    # If it is an int64 that Python has had as a number, that number.
    number: Size = None


@dataclass(eq=False)
class Storage:
    """The present content of a tensor and of all its views."""

    value: Value
    # Weights and other tensors from outside the capture cannot be written.
    is_outside: bool = False


class Graph:
    def __init__(self, names: dict[int, str]) -> None:
        """`names` has the name of each weight by its `id`."""
        self.names = names
        self.constants = Block()
        # From the outermost block to the one that gets new nodes.
        self.open = [self.constants, Block()]
        self.weights: list[onnx.TensorProto] = []
        self.node_count = 0
        self._constant_bytes = 0
        # How many nodes and blocks take each value, by its name.
        self.reads: Counter[str] = Counter()
        self._numbers = itertools.count()
        self._literals: dict[object, Value] = {}
        self._outside: dict[int, tuple[Storage, torch.Tensor]] = {}
        # Every check reads this and replaces it, and the outputs read the last, so that no check is dead code.
        self.checked = Storage(self.literal(0.0, torch.float32))
        # How many numbers have been taken from the sequence that stands in for random ones.
        self.drawn = Storage(self.literal(0))

    @property
    def is_outermost(self) -> bool:
        """Whether new nodes go to the model's own body."""
        return len(self.open) == 2

    def new_value(self, dtype: torch.dtype, shape: Sequence[Size]) -> Value:
        return Value(f"%{next(self._numbers)}", dtype, tuple(shape), self.open[-1])

    def can_read(self, value: Value) -> bool:
        block = value.block
        while block.heir:
            block = block.heir
        return block in self.open

    def expect_readable(self, values: Sequence[Value | None]) -> None:
        if not all(value is None or self.can_read(value) for value in values):
            raise Refusal("a value from inside a branch or a loop is used outside it, through a global or an iterator")

    def add(self, op: str, inputs: Sequence[Value | None], outputs: Sequence[Value], **attributes: Any) -> None:
        if self.node_count >= MAX_NODES:
            raise PastLimit(f"a capture is limited to {MAX_NODES:,} nodes, and this needs more")
        self.expect_readable(inputs)
        names = ["" if value is None else value.name for value in inputs]
        self.reads.update(names)
        self.open[-1].nodes.append(helper.make_node(op, names, [x.name for x in outputs], here(), **attributes))
        self.node_count += 1

    def node(
        self,
        op: str,
        inputs: Sequence[Value | None],
        dtype: torch.dtype,
        shape: Sequence[Size] = (),
        /,
        **attributes: Any,
    ) -> Value:
        output = self.new_value(dtype, shape)
        self.add(op, inputs, [output], **attributes)
        return output

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        return value if value.dtype == dtype else self.node("Cast", [value], dtype, value.shape, to=onnx_type(dtype))

    def literal(self, numbers: Any, dtype: torch.dtype = torch.int64) -> Value:
        """A number, or a list of them."""
        key = (repr(numbers), dtype)
        if key not in self._literals:
            with np.errstate(over="ignore"):
                self._literals[key] = self._constant(np.array(numbers).astype(numpy_type(dtype)), dtype, None)
        return self._literals[key]

    def constant(self, tensor: torch.Tensor, name: str | None = None) -> Value:
        with untraced():
            known = tensor.detach().cpu()
            known = torch.view_as_real(known.resolve_conj()) if known.is_complex() else known
            # NumPy's own error for a type that it lacks would be less clear.
            numpy_type(known.dtype)
            value = self._constant(known.numpy(), known.dtype, name)
        value.known = known
        return value

    def _constant(self, array: np.ndarray[Any, Any], dtype: torch.dtype, name: str | None) -> Value:
        self._constant_bytes += array.nbytes
        if self._constant_bytes > MAX_ONNX_BYTES:
            limit = f"{in_gib(MAX_ONNX_BYTES)} of weights and constants"
            raise PastLimit(f"a capture is limited to {limit}, found {self._constant_bytes:,} bytes or more")
        value = Value(name or f"%{next(self._numbers)}", dtype, array.shape, self.constants)
        proto = numpy_helper.from_array(array, value.name)
        if name:
            self.weights.append(proto)
        else:
            self.constants.nodes.append(helper.make_node("Constant", [], [value.name], value=proto))
        return value

    def outside(self, tensor: torch.Tensor) -> Storage:
        """The storage of a real tensor, such as a weight."""
        if id(tensor) not in self._outside:
            storage = Storage(self.constant(tensor, self.names.get(id(tensor))), is_outside=True)
            # The tensor is kept, so that no other gets its id.
            self._outside[id(tensor)] = storage, tensor
        return self._outside[id(tensor)][0]

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        self.open.append(block)
        try:
            yield block
        finally:
            self.open.pop()

    @contextmanager
    def aside(self) -> Iterator[Block]:
        """A new block whose checks are not kept."""
        checked = self.checked.value
        try:
            with self.inside(Block()) as block:
                yield block
        finally:
            self.checked.value = checked

    def adopt(self, block: Block) -> None:
        """Makes a closed block's nodes part of the open one."""
        self.open[-1].nodes += block.nodes
        block.heir = self.open[-1]

    def require(self, condition: Value, message: str) -> None:
        """Makes the run fail here unless all of `condition` is true."""
        inputs = [self.checked.value, condition]
        self.checked.value = self.node("unspool.Check", inputs, torch.float32, message=message)

    def to_bytes(self, inputs: Sequence[onnx.ValueInfoProto], outputs: dict[str, Value]) -> bytes:
        has_checks = self.checked.value.block is not self.constants
        passed = self.node("Equal", [self.checked.value, self.literal(0.0, torch.float32)], torch.bool)
        for name, value in outputs.items():
            named = Value(name, value.dtype, value.shape, self.open[-1])
            if has_checks:
                self.add("unspool.Check", [value, passed], [named])
            else:
                self.add("Identity", [value], [named])
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.constants.nodes + self.open[-1].nodes, "captured", inputs, results, self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)]).SerializeToString()


@contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


CURRENT: ContextVar[Graph] = ContextVar("graph")


def graph() -> Graph:
    """That of the capture in progress."""
    return CURRENT.get()
