"""Checks a capture against PyTorch itself."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .._errors import Error
from .._session import Session
from .heap import Snapshot
from .sampling import FixedDraws
from .signature import Call, parts_of
from .trace import Labels

Tensors = dict[str, Any]

TOLERANCE, FLOAT16_TOLERANCE = 1e-3, 2e-2


def other_lengths(tensors: Tensors, labels: Labels) -> Iterator[Tensors]:
    """The example with its dynamic axes made longer by repeating, and shorter by cutting.

    Each label changes by another amount, so that sizes which happen to be equal come apart.
    """
    order = sorted({label for axes in labels.values() for label in axes.values()})
    for is_longer in (True, False) if order else ():
        other = dict(tensors)
        for name, axes in labels.items():
            for axis, label in axes.items():
                size = tensors[name].shape[axis]
                change = 1 + order.index(label)
                # PyTorch treats an axis of 1 differently in many places, so none is cut to that.
                length = size + 2 * change + 1 if is_longer else max(size // 2 - change + 1, min(size, 2))
                places = torch.arange(length if size else 0, device=tensors[name].device)
                other[name] = _repeated(other[name], axis, places)
        yield other


def _repeated(x: Any, axis: int, places: Any) -> Any:
    size = max(x.shape[axis], 1)
    longer = x.index_select(axis, places % size)
    if not x.is_floating_point():
        return longer
    # Exact copies would tie in a sort, where PyTorch promises no order.
    factors = (0.9 ** (places // size)).to(x.dtype)
    return longer * factors.reshape(-1, *[1] * (x.ndim - 1 - axis))


@dataclass
class Eager:
    """Calls the function in PyTorch itself. `fresh` has its modules as they were before any call."""

    function: Any
    call: Call
    fresh: Snapshot
    fixes_draws: bool

    def first_call(self, tensors: Tensors) -> Any:
        self.fresh.restore()
        return self._run(tensors)

    def second_call(self) -> Any:
        """On the example again, which shows any state that the modules keep."""
        self.first_call(self.call.tensors)
        return self._run(self.call.tensors)

    def at_other_lengths(self, labels: Labels, outputs: Mapping[str, str]) -> list[tuple[Tensors, Tensors]]:
        """More inputs, each with the outputs to expect."""
        cases = []
        for tensors in other_lengths(self.call.tensors, labels):
            # The code may not take this length.
            with contextlib.suppress(Exception):
                cases.append((tensors, expected_outputs(self.first_call(tensors), outputs)))
        return cases

    def _run(self, tensors: Tensors) -> Any:
        # The code may write into its inputs.
        arguments, keywords = self.call.with_tensors(lambda name, _: tensors[name].detach().clone())
        if self.fixes_draws:
            with torch.inference_mode(), FixedDraws():
                return self.function(*arguments, **keywords)
        with torch.no_grad():
            return self.function(*arguments, **keywords)


def _array(result: Any) -> Any:
    if isinstance(result, list | tuple):
        return np.array(list(map(_array, result)))
    return result.numpy(force=True) if isinstance(result, torch.Tensor) else np.array(result)


def expected_outputs(result: Any, wanted: Mapping[str, str], name: str = "output") -> dict[str, Any]:
    """PyTorch's result by the model's names. What the model lacks keeps its own."""
    parts = parts_of(result)
    if name in wanted or parts is None:
        return {} if result is None else {wanted.get(name, name): _array(result)}
    return {
        key: x for index, part in parts.items() for key, x in expected_outputs(part, wanted, f"{name}.{index}").items()
    }


def _is_close(own: Any, want: Any, tolerance: float | None) -> Any:
    if want.dtype.kind != "f":
        return own == want
    if tolerance is None:
        tolerance = FLOAT16_TOLERANCE if want.dtype == np.float16 else TOLERANCE
    # An element near 0 is the difference of larger ones, so it is held to the typical size of its tensor.
    finite = np.abs(want[np.isfinite(want)])
    typical = max(float(finite.mean()) if finite.size else 0, 0.01)
    return np.isclose(own, want, rtol=tolerance, atol=tolerance * typical, equal_nan=True)


def difference(got: Mapping[str, Any], expected: Mapping[str, Any], tolerance: float | None) -> str | None:
    """How results differ, if they do."""
    if got.keys() != expected.keys():
        return f"the outputs are {', '.join(got)}, and in PyTorch {', '.join(expected)}"
    for name, want in expected.items():
        own = got[name]
        # An empty list says nothing of what it would have held.
        if own.shape != want.shape and not (want.shape == (0,) and own.shape[:1] == (0,)):
            return f"'{name}' has the shape {list(own.shape)}, and in PyTorch {list(want.shape)}"
        if not want.size:
            continue
        wrong = ~_is_close(own, want, tolerance)
        if wrong.any():
            at = tuple(map(int, np.argwhere(wrong)[0])) if wrong.ndim else ()
            return f"'{name}' holds {own[at]} at {list(at)}, and in PyTorch {want[at]}"
    return None


def verify(session: Session, inputs: Tensors, expected: Mapping[str, Any], tolerance: float | None) -> None:
    shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in inputs.items())
    try:
        fault = difference(session.run(inputs), expected, tolerance)
    except Error as error:
        raise error.within(f"the capture fails on {shapes}, where PyTorch does not") from None
    if fault:
        raise Error(f"the capture differs from PyTorch on {shapes}: {fault}", "unsupported")
