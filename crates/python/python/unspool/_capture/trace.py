"""Captures one call."""

import contextlib
import contextvars
import itertools
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from onnx import helper
from torch import nn

from . import calls, graph, heap, lists, operators, sizes  # noqa: F401 (`operators` fills a table)
from .dispatch import Lowering
from .origin import Refusal
from .proxies import has_segment, unwrapped
from .sampling import Noise
from .signature import Call, parts_of
from .tensor import Traced, as_type, value_of
from .torch_functions import StandIns

# For each input, the label of each dynamic axis.
Labels = Mapping[str, Mapping[int, str]]


def modules_of(function: Any) -> list[nn.Module]:
    """The outermost modules that a function is, is a method of, closes over or names as globals."""
    code = getattr(function, "__code__", None)
    named = [function.__globals__.get(name) for name in code.co_names] if code else []
    found = [thing for thing in heap.reachable([function, *named]) if isinstance(thing, nn.Module)]
    inner = {id(one) for module in found for one in itertools.islice(module.modules(), 1, None)}
    return [module for module in found if id(module) not in inner]


def weight_names(modules: list[nn.Module]) -> dict[int, str]:
    """As in the state dict. With several modules, each one's come after its class's name."""
    names: dict[int, str] = {}
    for number, module in enumerate(modules):
        prefix = _prefix(module, modules[:number]) if len(modules) > 1 else ""
        for name, weight in itertools.chain(module.named_parameters(prefix), module.named_buffers(prefix)):
            names.setdefault(id(weight), name)
    return names


def _prefix(module: nn.Module, earlier: list[nn.Module]) -> str:
    """`Linear`, then `Linear_1` and so on."""
    namesakes = sum(type(other) is type(module) for other in earlier)
    return f"{type(module).__name__}_{namesakes}" if namesakes else type(module).__name__


@contextlib.contextmanager
def _intercepting(modules: list[nn.Module], noise: Noise | None) -> Iterator[None]:
    """Has all that PyTorch and these modules would compute recorded instead."""
    with contextlib.ExitStack() as stack:
        # It compares the mask's content, only to choose a faster kernel.
        detect = "torch.nn.modules.transformer._detect_is_causal_mask"
        stack.enter_context(mock.patch(detect, lambda _, given=None, *__: bool(given)))
        for module in modules:
            stack.enter_context(calls.rewriting(module))
        stack.enter_context(torch.inference_mode())
        # Views of weights are tracked here, so autograd must not.
        view_tracking = torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)
        stack.enter_context(torch._C._ExcludeDispatchKeyGuard(view_tracking))
        stack.enter_context(Lowering(noise))
        stack.enter_context(StandIns())
        yield


@contextlib.contextmanager
def evaluating(modules: list[nn.Module]) -> Iterator[heap.Snapshot]:
    """Evaluation mode, after which the modules are as they were, whatever `forward` has assigned."""
    before, is_fast = heap.Snapshot(*modules), torch.backends.mha.get_fastpath_enabled()
    # The fast path of transformers makes nested tensors.
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield heap.Snapshot(*(module.eval() for module in modules))
    finally:
        torch.backends.mha.set_fastpath_enabled(is_fast)
        before.restore()


def outputs_of(result: Any, name: str = "output") -> dict[str, Any]:
    """The tensors and numbers in a result, by name. A list whose length only the run knows is stacked."""
    result = unwrapped(result) if not isinstance(result, list | tuple) else result
    if has_segment(result):
        return {name: lists.stack_any(result)}
    if isinstance(result, (torch.Tensor, *sizes.NUMBERS)):
        return {name: result}
    if result is None:
        return {}
    if (parts := parts_of(result)) is None:
        raise Refusal(f"the result '{name}' is a {type(result).__name__}, and only tensors and numbers can be outputs")
    return {key: leaf for index, part in parts.items() for key, leaf in outputs_of(part, f"{name}.{index}").items()}


class Trace:
    """A call that has been captured."""

    def __init__(
        self,
        function: Any,
        modules: list[nn.Module],
        call: Call,
        names: Mapping[str, str],
        labels: Labels,
        noise: Noise | None,
    ) -> None:
        self.names, self.labels, self.noise = names, labels, noise
        # ONNX's description of each input, and the size of each label.
        self.declared: list[Any] = []
        self.sizes: dict[str, Any] = {}
        # The graph and its symbols are the current ones only in this context.
        self.context = contextvars.copy_context()
        self.outputs: dict[str, graph.Value] = self.context.run(self._run, function, modules, call)

    def _run(self, function: Any, modules: list[nn.Module], call: Call) -> dict[str, graph.Value]:
        taken = set(self.names.values())
        # A weight gives way to an input of its name.
        weights = {key: f"{name}_1" if name in taken else name for key, name in weight_names(modules).items()}
        graph.CURRENT.set(graph.Graph(weights))
        sizes.CURRENT.set(sizes.Symbols())
        inputs = {name: self._input(name, example) for name, example in call.tensors.items()}
        with _intercepting(modules, self.noise):
            tensors = {name: Traced(value) for name, value in inputs.items()}
            results = outputs_of(calls.call(function, *call.with_tensors(lambda name, _: tensors[name])))
            values = {name: value_of(one if torch.is_tensor(one) else _number(one)) for name, one in results.items()}
        if not values:
            raise Refusal("it returns no tensor")
        graph.graph().expect_readable(list(values.values()))
        return values

    def _input(self, name: str, example: Any) -> graph.Value:
        labels = self.labels.get(name, {})
        axes = [labels.get(axis, size) for axis, size in enumerate(example.shape)]
        self.declared.append(helper.make_tensor_value_info(self.names[name], graph.onnx_type(example.dtype), axes))
        value = graph.graph().new_value(example.dtype, [None if isinstance(axis, str) else axis for axis in axes])
        value.name = self.names[name]
        shape = list(sizes.settle(value).shape)
        for axis, label in labels.items():
            sizes.CURRENT.get().examples[sizes.key(shape[axis])] = example.shape[axis]
            first = self.sizes.setdefault(label, shape[axis])
            sizes.require(first == shape[axis], f"the axes labelled '{label}' differ in size")
            shape[axis] = first
        value.shape = tuple(shape)
        return value

    def to_bytes(self, names: Mapping[str, str]) -> bytes:
        outputs = {names[name]: value for name, value in self.outputs.items()}
        return self.context.run(lambda: graph.graph().to_bytes(self.declared, outputs))


def _number(number: Any) -> Traced:
    return as_type(number, torch.full([], number).dtype)
