"""What stands in the user's variables and lists for things that only the run knows."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from . import sizes
from .graph import Size
from .origin import Refusal

NO_NUMPY = "NumPy cannot be captured; use PyTorch's own functions"

_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor".split()
_OTHER_METHODS = "lt le gt ge neg invert abs getitem setitem".split()


@dataclass(eq=False)
class Segment:
    """Any number of a list's items. It stands in a real list, so that `append`, `+` and the like need no help."""

    count: Size
    # Takes a position from 0 to `count - 1`, and may be called in any block.
    item: Callable[[Size], Any]

    def __eq__(self, other: object) -> NoReturn:
        raise Refusal("this is not supported on a list whose length only the run knows")

    __hash__ = object.__hash__


def has_segment(items: Any) -> bool:
    return isinstance(items, list | tuple) and any(isinstance(item, Segment) for item in items)


class Undefined:
    """malt's value for a variable before it is assigned."""

    def __init__(self, name: str = "") -> None:
        self.name = name


class NoReturnYet(Undefined):
    """malt's value for a function's result before `return`. Nothing ever reads it."""


class Proxy:
    """Acts as what `unwrapped` gives."""

    def unwrapped(self) -> Any:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.unwrapped(), name)

    def __iter__(self) -> Any:
        return iter(self.unwrapped())


def _forward(name: str, is_reflected: bool) -> None:
    function = getattr(operator, f"__{name}__")

    def method(self: Proxy, *others: Any) -> Any:
        return function(*others, self.unwrapped()) if is_reflected else function(self.unwrapped(), *others)

    setattr(Proxy, f"__{'r' * is_reflected}{name}__", method)


for _name in _OPERATORS + _OTHER_METHODS:
    _forward(_name, False)
for _name in _OPERATORS:
    _forward(_name, True)


@dataclass(eq=False)
class Maybe(Proxy):
    """A value on some paths, and on the others `absent`: `None`, or `Undefined`."""

    is_present: Any
    content: Any
    absent: Undefined | None

    def unwrapped(self) -> Any:
        sizes.require(self.is_present, "a variable is used that is None or has not been assigned")
        return self.content


@dataclass(eq=False)
class Unusable(Proxy):
    """What paths have left different things in. That is an error only if it is used."""

    reason: str

    def unwrapped(self) -> NoReturn:
        raise Refusal(self.reason)


@dataclass(eq=False)
class Integers(Proxy):
    """What `numpy()` gives for a tensor of integers, since much code takes lengths so to `pack_padded_sequence`."""

    tensor: Any

    def tolist(self) -> Any:
        return self.tensor.tolist()

    def unwrapped(self) -> NoReturn:
        raise Refusal(NO_NUMPY)


def is_sometimes_missing(thing: Any) -> bool:
    return isinstance(thing, Maybe) and thing.absent is not None


def unwrapped(value: Any) -> Any:
    """`value` without proxies, in its lists and tuples too."""
    if isinstance(value, Proxy):
        return unwrapped(value.unwrapped())
    if type(value) in (list, tuple):
        items = list(map(unwrapped, value))
        return value if all(map(operator.is_, items, value)) else type(value)(items)
    return value
