"""Opening devices once for a process, and what becomes of them after `fork`."""

import ctypes
import os
import weakref
from dataclasses import dataclass, replace
from typing import Protocol

from . import _native
from ._errors import Error, checking_arguments
from ._limits import MAX_THREADS, MAX_UINT64, check_integer

AFTER_FORK = (
    "a GPU that was opened before fork cannot be used after it; start processes with 'spawn', or use device='cpu'"
)


@dataclass(frozen=True)
class Options:
    """How a session or a set of streams runs."""

    threads: int
    half_weights: bool
    max_trips: int | None
    seed: int | None
    memory_budget: int | None = None

    def __post_init__(self) -> None:
        check_integer("threads", self.threads, MAX_THREADS)
        for option in "max_trips", "seed", "memory_budget":
            if getattr(self, option) is not None:
                check_integer(option, getattr(self, option), MAX_UINT64)

    def for_this_process(self) -> "Options":
        # The threads that sessions share do not survive a fork.
        return replace(self, threads=self.threads or os.cpu_count() or 1) if _is_forked else self


class Holder(Protocol):
    """What holds threads or a GPU's objects, of which a child process has only dead copies."""

    def _forget(self) -> object:
        """Stops using the native object, and gives it."""


holders: weakref.WeakSet[Holder] = weakref.WeakSet()
_opened: dict[str, _native.Device] = {}
_is_forked = False
_has_lost_gpu = False


def _after_fork() -> None:
    global _is_forked, _has_lost_gpu
    _is_forked = True
    _has_lost_gpu = _has_lost_gpu or any(device.is_gpu for device in _opened.values())
    # Freeing these would wait for threads that are gone, so they are leaked.
    dead = [*_opened.values(), *(holder._forget() for holder in holders)]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(dead))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def open_device(name: str) -> _native.Device:
    """Sessions on one device share their model's weights, so each name is opened once."""
    with checking_arguments("device"):
        if _has_lost_gpu and (_opened[name].is_gpu if name in _opened else name.startswith("gpu")):
            raise Error(AFTER_FORK, "device")
        if name not in _opened:
            _opened[name] = _native.Device(name)
        return _opened[name]


def devices() -> dict[str, str]:
    """What `device=` takes on this machine besides "auto" and "gpu", each with its description; the best GPU first."""
    gpus = {f"gpu:{position}": description for position, description in enumerate(_native.adapters())}
    return gpus | {"cpu": "CPU"}
