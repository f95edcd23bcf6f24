"""`from_torch`, once PyTorch has been imported: traces the call, and has the result checked."""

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
    """Its file and line, for errors that have no line of their own."""
    code = getattr(inspect.unwrap(getattr(function, "forward", function)), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else repr(function)


def _labels(call: Call, names: Mapping[str, str], dynamic_axes: DynamicAxes) -> Labels:
    """`dynamic_axes`, checked against the example, by the names that the inputs had before renaming."""
    own = {new: old for old, new in names.items()}
    if unknown := [name for name in dynamic_axes if name not in own]:
        raise Error(
            f"there is no input '{unknown[0]}' to give dynamic axes; found {', '.join(own)}. "
            "Unlike `torch.onnx.export`, this takes the arguments one by one, and no axes for outputs"
        )
    labels = {own[name]: labelled(name, call.tensors[own[name]].ndim, axes) for name, axes in dynamic_axes.items()}
    sizes: dict[str, int] = {}
    for name, axes in labels.items():
        for axis, label in axes.items():
            size = call.tensors[name].shape[axis]
            if sizes.setdefault(label, size) != size:
                raise Error(f"'{label}' is {sizes[label]} in the example, but {size} in '{name}'")
    return labels


def capture(function: Any, call: Call, request: Request) -> Model:
    modules, place = modules_of(function), _definition(function)
    names = renaming(call.tensors, request.input_names, "input")
    labels = _labels(call, names, request.dynamic_axes)

    with _one_at_a_time, evaluating(modules) as fresh:
        eager = verify.Eager(function, call, fresh, fixes_draws=request.sampling)
        try:
            first_result = eager.first_call(call.tensors)
        except Exception as cause:
            raise Error(f"{place}: PyTorch itself fails on the example: {type(cause).__name__}: {cause}") from cause

        def trace(noise: sampling.Noise | None) -> Trace:
            fresh.restore()
            try:
                return Trace(function, modules, call, names, labels, noise)
            except Exception as cause:
                raise located(cause, place) from cause

        # A model that samples is checked with fixed numbers in place of its draws.
        checked = trace(sampling.fixed_noise if request.sampling else None)
        kept = trace(sampling.random_noise) if request.sampling else checked

        outputs = renaming(checked.outputs, request.output_names, "output")
        if clashes := set(outputs.values()) & set(names.values()):
            raise Error(f"an input and an output are both named '{min(clashes)}'; give `output_names`")
        expected = verify.expected_outputs(first_result, outputs)
        cases = [(call.tensors, expected), *eager.at_other_lengths(labels, outputs)]
        again = verify.expected_outputs(eager.second_call(), outputs)

    try:
        if fault := verify.difference(again, expected, request.tolerance):
            raise Error(f"a second call gives other results ({fault}); take its state as an input", "unsupported")
        model = from_capture(checked.to_bytes(outputs))
        session = Session(model, "cpu")
        for tensors, wanted in cases:
            verify.verify(session, {names[name]: x for name, x in tensors.items()}, wanted, request.tolerance)
        return model if kept is checked else from_capture(kept.to_bytes(outputs))
    except Error as error:
        raise error.within(place) from None
