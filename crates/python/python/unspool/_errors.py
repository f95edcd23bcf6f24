"""The one exception."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType


class Error(Exception):
    """Any failure in Unspool.

    `kind` is one of invalid, unsupported, limit, damaged, io, device, cancelled and bug.
    """

    __module__ = "unspool"

    kind: str

    def __init__(self, message: str, kind: str = "invalid") -> None:
        super().__init__(message)
        self.kind = kind

    def within(self, place: object) -> "Error":
        """The same error, with the place where it arose before its message."""
        return Error(f"{place}: {self}", self.kind)


@contextmanager
def checking_arguments(function: str) -> Iterator[None]:
    """Makes an `Error` of an argument that has the wrong type or range for a native call."""
    try:
        yield
    except (TypeError, ValueError, OverflowError, AttributeError) as cause:
        raise Error(f"a wrong argument of {function}: {cause}") from cause


def require(module: str, purpose: str, package: str) -> ModuleType:
    """Imports an optional dependency, or says how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError as cause:
        raise Error(f"{purpose} needs {module}: pip install '{package}'", "unsupported") from cause
