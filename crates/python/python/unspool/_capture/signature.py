"""The names of a capture's inputs and outputs, and the dynamic axes of the inputs."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from .._arrays import check_size_of
from .._errors import Error
from .._limits import MAX_NESTING, past_limit
from .._model import listed
from .forms import rebuilt


def parts_of(thing: Any) -> dict[Any, Any] | None:
    """Those of a tuple, a list, a dict or a dataclass."""
    if isinstance(thing, list | tuple):
        return dict(enumerate(thing))
    if dataclasses.is_dataclass(thing) and not isinstance(thing, type | dict):
        return dict(vars(thing))
    return dict(thing) if isinstance(thing, dict) else None


def map_tensors(thing: Any, name: str, function: Callable[[str, Any], Any], depth: int = 0) -> Any:
    """`thing` with `function(name, tensor)` for each tensor. Those in a tuple `x` are `x.0`, `x.1.0` and so on."""
    if isinstance(thing, torch.Tensor | np.ndarray):
        return function(name, torch.as_tensor(thing) if isinstance(thing, np.ndarray) else thing)
    if (parts := parts_of(thing)) is None or isinstance(thing, torch.Size):
        return thing
    if depth == MAX_NESTING:
        raise past_limit("the nesting of an argument", f"{MAX_NESTING}", f"more at '{name}'")
    return rebuilt(thing, {key: map_tensors(part, f"{name}.{key}", function, depth + 1) for key, part in parts.items()})


class Call:
    """The example's arguments. Their tensors are the inputs, and the rest is fixed."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> None:
        self.signature = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
        try:
            self.arguments = dict(self.signature.bind(*arguments, **keywords).arguments)
        except TypeError as cause:
            # As `torch.onnx.export` takes them.
            is_bundled = len(arguments) == 1 and isinstance(arguments[0], tuple | list)
            advice = "; give the arguments one by one, as in `from_torch(module, *example)`" if is_bundled else ""
            raise Error(f"the example does not fit {self.signature}: {cause}{advice}") from None
        self.tensors: dict[str, Any] = {}
        self.with_tensors(self._add_input)

    def _add_input(self, name: str, tensor: Any) -> None:
        check_size_of(f"input '{name}'", tensor)
        self.tensors.setdefault(name, tensor)

    def with_tensors(self, function: Callable[[str, Any], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments and keywords, with `function(name, tensor)` in place of each tensor."""
        arguments = {name: map_tensors(argument, name, function) for name, argument in self.arguments.items()}
        bound = inspect.BoundArguments(self.signature, arguments)
        return bound.args, bound.kwargs


def renaming(own: Iterable[str], new: Iterable[str] | Mapping[str, str] | None, role: str) -> dict[str, str]:
    """The name in the model for each name of the capture's own."""
    own = list(own)
    # By the old name, or by position.
    given: dict[Any, str] = dict(new) if isinstance(new, Mapping) else dict(enumerate(listed(new or ())))
    if unknown := [key for key in given if key not in own and key not in range(len(own))]:
        raise Error(f"there is no {role} {unknown[0]!r} to rename; found {', '.join(own)}")
    names = {name: given.get(name, given.get(position, name)) for position, name in enumerate(own)}
    if len(set(names.values())) < len(own):
        raise Error(f"two {role}s have one name, among {', '.join(names.values())}")
    return names


def labelled(name: str, rank: int, axes: Mapping[int, str] | Iterable[int]) -> dict[int, str]:
    """An input's dynamic axes with their labels, which are made up as in an export where there are none."""
    labels = axes if isinstance(axes, Mapping) else {axis: f"{name}_dynamic_axes_{k}" for k, axis in enumerate(axes, 1)}
    if wrong := [axis for axis in labels if not -rank <= axis < rank]:
        raise Error(f"the dynamic axis {wrong[0]} is out of range for the input '{name}', which has {rank}")
    return {axis % rank: str(label) for axis, label in labels.items()}
