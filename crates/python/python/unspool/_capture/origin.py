"""Which of the user's lines is at work, and errors that name it."""

import functools
import sys
import sysconfig
import traceback
from pathlib import Path
from types import FrameType

from .._errors import Error

_LIBRARIES = {"unspool", "torch", "malt", "sympy", "numpy", "einops", "onnx"} | sys.stdlib_module_names
_STANDARD = sysconfig.get_path("stdlib")


class Refusal(Exception):
    """Code that cannot be captured."""


class PastLimit(Refusal):
    """Code that would take too long or too much memory to capture."""


@functools.cache
def _is_library(module: str, file: str) -> bool:
    package = module.partition(".")[0]
    # A user's module may have the name of a standard one.
    is_shadowed = package in sys.stdlib_module_names and not file.startswith((_STANDARD, "<"))
    return package in _LIBRARIES and not is_shadowed


def is_library(namespace: dict[str, object], file: str) -> bool:
    """Whether code with these globals runs as it is, and is left out of messages."""
    return _is_library(str(namespace.get("__name__")), file)


def is_library_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return module is not None and is_library(vars(module), getattr(module, "__file__", None) or "<built-in>")


def here() -> str:
    """The innermost line of the user's that is running."""
    frame: FrameType | None = sys._getframe(1)
    while frame and is_library(frame.f_globals, frame.f_code.co_filename):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else "?"


def located(cause: Exception, fallback: str) -> Error:
    """The error for users, which names the innermost of their lines that `cause` passed through."""
    frames = [
        (frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(cause.__traceback__)
        if not is_library(frame.f_globals, frame.f_code.co_filename)
    ]
    reason = str(cause) if isinstance(cause, Refusal) else f"{type(cause).__name__}: {cause}"
    if isinstance(cause, TypeError) and "unhashable type" in reason and "Sym" in reason:
        reason = "a value that only the run knows cannot be a dict's key or be in a set; use a tensor or a list"
    kind = "limit" if isinstance(cause, PastLimit) else "unsupported"
    if not frames:
        return Error(f"{fallback}: cannot capture this: {reason}", kind)
    file, line = frames[-1]
    source = traceback.FrameSummary(file, line, "").line
    return Error(f"{file}:{line}: cannot capture `{source}`: {reason}", kind)
