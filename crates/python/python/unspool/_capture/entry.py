"""`from_torch`, once PyTorch has been imported."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from .._errors import Error
from .._model import DynamicAxes, Model, from_capture
from .._session import Session
from . import sampling, verify
from .origin import located
from .signature import Call, labelled, renaming
from .trace import Labels, Trace, evaluating, modules_of

Names = Iterable[str] | Mapping[str, str] | None

# A capture changes its modules, and a few settings of PyTorch, for the while.
_one_at_a_time = threading.RLock()


@dataclass
class Request:
    dynamic_axes: DynamicAxes
    input_names: Names
    output_names: Names
    tolerance: float | None
    sampling: bool


def _definition(function: Any) -> str:
    code = getattr(inspect.unwrap(getattr(function, "forward", function)), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else repr(function)


def _labels(call: Call, names: Mapping[str, str], dynamic_axes: DynamicAxes) -> Labels:
    own = {new: old for old, new in names.items()}
    if unknown := [name for name in dynamic_axes if name not in own]:
        raise Error(f"there is no input '{unknown[0]}' to give dynamic axes; found {', '.join(own)}")
    labels = {own[name]: labelled(name, call.tensors[own[name]].ndim, axes) for name, axes in dynamic_axes.items()}
    sizes: dict[str, int] = {}
    for name, axes in labels.items():
        for axis, label in axes.items():
            if sizes.setdefault(label, call.tensors[name].shape[axis]) != call.tensors[name].shape[axis]:
                raise Error(
                    f"'{label}' is {sizes[label]} in the example, but {call.tensors[name].shape[axis]} in '{name}'"
                )
    return labels


def capture(function: Any, call: Call, request: Request) -> Model:
    modules, place = modules_of(function), _definition(function)
    names = renaming(call.tensors, request.input_names, "input")
    labels = _labels(call, names, request.dynamic_axes)
    eager = functools.partial(verify.in_pytorch, function, call, request.sampling)
    with _one_at_a_time, evaluating(modules) as fresh:
        try:
            first = eager(call.tensors)
        except Exception as cause:
            raise Error(f"{place}: PyTorch itself fails on the example: {type(cause).__name__}: {cause}") from cause
        # The first is checked, and the last is kept.
        traces = []
        for noise in (sampling.fixed_noise, sampling.random_noise) if request.sampling else (None,):
            fresh.restore()
            try:
                traces.append(Trace(function, modules, call, names, labels, noise))
            except Exception as cause:
                raise located(cause, place) from cause
        outputs = renaming(traces[0].outputs, request.output_names, "output")
        if clashes := set(outputs.values()) & set(names.values()):
            raise Error(f"an input and an output are both named '{min(clashes)}'; give `output_names`")
        examples = [(call.tensors, verify.expected_outputs(first, outputs))]
        for tensors in verify.other_lengths(call.tensors, labels):
            fresh.restore()
            # The code may not take this length.
            with contextlib.suppress(Exception):
                examples.append((tensors, verify.expected_outputs(eager(tensors), outputs)))
        fresh.restore()
        eager(call.tensors)
        again = verify.expected_outputs(eager(call.tensors), outputs)
    try:
        if fault := verify.difference(again, examples[0][1], request.tolerance):
            raise Error(f"a second call gives other results ({fault}); take its state as an input", "unsupported")
        models = [from_capture(trace.to_bytes(outputs)) for trace in traces]
        session = Session(models[0], "cpu")
        for tensors, expected in examples:
            verify.verify(session, {names[name]: x for name, x in tensors.items()}, expected, request.tolerance)
    except Error as error:
        raise error.within(place) from None
    return models[-1]
