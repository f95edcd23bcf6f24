"""A model, and what can be made of it."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypedDict, Unpack

import numpy as np

from . import _native, _picture
from ._arrays import Arrays, Axes
from ._devices import open_device
from ._errors import Error, checking_arguments
from ._limits import MAX_AXIS_SIZE, MAX_ONNX_BYTES, check_integer, in_gib, past_limit

Path = str | os.PathLike[str]
DynamicAxes = Mapping[str, Mapping[int, str] | Iterable[int]]
# A function and its arguments, which make a model again.
Recipe = tuple[Callable[..., "Model"], tuple[Any, ...]]


def _printable(text: object) -> str:
    return repr(str(text))[1:-1]


@dataclass(frozen=True)
class Port:
    """An input or an output. Each axis is a size, a label or None. `axes` is None if the rank is not fixed.

    The examples of a batch can differ in size on the `ragged_axes`. An input that gives those sizes has their label
    as `lengths_of`, and an output that gives each example's shape of another has that one's name as `shape_of`.
    """

    name: str
    dtype: np.dtype[Any]
    axes: Axes | None
    optional: bool
    ragged_axes: tuple[int, ...]
    lengths_of: str | None
    shape_of: str | None

    def __str__(self) -> str:
        axes = "..." if self.axes is None else ", ".join("?" if axis is None else str(axis) for axis in self.axes)
        return _printable(f"{self.name}: {self.dtype}[{axes}]{' (optional)' if self.optional else ''}")


def _port(fields: "_native._Port") -> Port:
    axes = fields["axes"]
    return Port(
        name=fields["name"],
        dtype=np.dtype(fields["dtype"]),
        axes=None if axes is None else tuple(label if size is None else size for size, label in axes),
        optional=fields["optional"],
        ragged_axes=tuple(fields["ragged_axes"]),
        lengths_of=fields["lengths_of"],
        shape_of=fields["shape_of"],
    )


def ports(fields: Iterable["_native._Port"]) -> tuple[Port, ...]:
    return tuple(map(_port, fields))


class ExportOptions(TypedDict, total=False):
    """What `Model.export` takes. The page on exporting describes each."""

    opset: int
    dynamic_axes: DynamicAxes
    dims: Mapping[str, int]
    rename_inputs: Mapping[str, str]
    rename_outputs: Mapping[str, str]
    rename_parameters: Mapping[str, str]
    weights: Literal["initializers", "external-data", "inputs", "inputs-with-defaults"]
    source_lines: bool
    fold_constants: bool
    lengths: bool
    initial_state: bool


_EXPORT_DEFAULTS: ExportOptions = {
    "opset": 17,
    "dynamic_axes": {},
    "dims": {},
    "rename_inputs": {},
    "rename_outputs": {},
    "rename_parameters": {},
    "weights": "initializers",
    "source_lines": False,
    "fold_constants": True,
    "lengths": True,
    "initial_state": False,
}


def _export_fields(options: ExportOptions) -> dict[str, Any]:
    """Every option, with lists in place of mappings, for the native module."""
    if unknown := options.keys() - _EXPORT_DEFAULTS.keys():
        raise Error(f"there is no export option '{min(unknown)}'; expected {', '.join(_EXPORT_DEFAULTS)}")
    fields: dict[str, Any] = {**_EXPORT_DEFAULTS, **options}
    for key in "rename_inputs", "rename_outputs", "rename_parameters":
        fields[key] = list(fields[key].items())
    fields["dims"] = _fixed_sizes(fields["dims"])
    fields["dynamic_axes"] = [
        (name, axis, axes[axis] if isinstance(axes, Mapping) else None)
        for name, axes in fields["dynamic_axes"].items()
        for axis in axes
    ]
    return fields


def _fixed_sizes(dims: Mapping[str, int]) -> list[tuple[str, int]]:
    for label, size in dims.items():
        check_integer(f"dims[{label!r}]", size, MAX_AXIS_SIZE)
    return list(dims.items())


def listed(names: str | Iterable[str]) -> list[str]:
    """One name may stand for a list of it."""
    return [names] if isinstance(names, str) else list(names)


class Model:
    """A program with its weights, from `load` or `from_torch`. It never changes, and can be pickled."""

    __module__ = "unspool"

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]

    def __init__(self, native: _native.Model, recipe: Callable[[], Recipe] | None = None) -> None:
        """Not for users. A model without a `recipe` is pickled as its export."""
        self._native = native
        self._recipe = recipe
        self._batch_label = native.batch_label()
        self.inputs, self.outputs = map(ports, native.ports())

    def batch(
        self,
        ragged: str | Iterable[str] = (),
        *,
        shared: str | Iterable[str] = (),
        dims: Mapping[str, int] | None = None,
    ) -> "Model":
        """The model for a batch, in which each example gets exactly what it would get alone.

        Examples may differ on the axes with a `ragged` label. They have one value of each `shared` input. `dims`
        fixes the sizes of labels first.
        """
        with checking_arguments("batch"):
            return _batched(self, listed(ragged), listed(shared), _fixed_sizes(dims or {}))

    def export(self, path: Path, **options: Unpack[ExportOptions]) -> None:
        """Writes an ONNX file. An existing one is replaced only by a whole one."""
        with checking_arguments("export"):
            self._native.export(os.fspath(path), _export_fields(options))

    def to_onnx(self, **options: Unpack[ExportOptions]) -> bytes:
        """The bytes that `export` would write."""
        with checking_arguments("to_onnx"):
            return self._native.export(None, _export_fields(options)) or b""

    def parameters(self) -> Arrays:
        """A copy of each named weight."""
        return self._native.parameters()

    def operators(self) -> dict[str, int]:
        """How often each operator occurs."""
        return self._native.operators()

    @property
    def metadata(self) -> dict[str, str]:
        """The `metadata_props` of the file that it came from."""
        return dict(self._native.metadata()[1])

    def loops(self, device: str = "auto") -> list[str]:
        """A line for each loop, which says whether it is compiled for a device, and if not, why."""
        return self._native.loops(open_device(device))

    def graph(self) -> str:
        """The program as text, one line for each node."""
        return self._native.graph()

    def draw(self, path: Path) -> None:
        """Writes the whole graph in Graphviz's DOT language."""
        with checking_arguments("draw"):
            self._native.draw(path)

    def _inputs_of_an_example(self) -> dict[str, Axes]:
        """The inputs that have a batch axis and are not lengths, each with its other axes."""
        own = {}
        for port in self.inputs:
            if self._batch_label and port.axes and self._batch_label in port.axes and not port.lengths_of:
                batch_axis = port.axes.index(self._batch_label)
                own[port.name] = port.axes[:batch_axis] + port.axes[batch_axis + 1 :]
        return own

    def __reduce__(self) -> Recipe:
        if self._recipe:
            return self._recipe()
        try:
            return _from_export, (self.to_onnx(fold_constants=False),)
        except Error as error:
            # The native module refuses before it writes the bytes, but speaks of an export.
            if "external data" not in str(error):
                raise error.within("the model cannot be pickled") from None
            found = f"more in its {self._native.parameter_count():,} parameters"
            raise past_limit("the pickle of an ONNX model", in_gib(MAX_ONNX_BYTES), found) from None

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, side)) for side in (self.inputs, self.outputs))
        return f"<unspool.Model ({inputs}) -> ({outputs}), {self._native.parameter_count():,} parameters>"

    def _repr_svg_(self) -> str:
        commonest = sorted(self.operators().items(), key=lambda item: -item[1])
        body = [f"{count} {_printable(name)}" for name, count in commonest]
        inputs, outputs = ([str(port) for port in side] for side in (self.inputs, self.outputs))
        title = f"{self._native.parameter_count():,} parameters"
        return _picture.svg([("inputs", inputs), (title, body), ("outputs", outputs)])


def check_model(model: object) -> None:
    if not isinstance(model, Model):
        raise Error(f"expected a model from unspool.load or unspool.from_torch, found {type(model).__name__}")


def _batched(model: Model, ragged: list[str], shared: list[str], dims: list[tuple[str, int]]) -> Model:
    return Model(model._native.batch(ragged, shared, dims), lambda: (_batched, (model, ragged, shared, dims)))


def _from_export(data: bytes) -> Model:
    return Model(_native.Model.from_onnx(data))


def from_capture(data: bytes) -> Model:
    """Keeps the bytes for pickling, because they can hold what no export can."""
    return Model(_native.Model.from_onnx(data), lambda: (from_capture, (data,)))
