"""A model, and what can be made of it."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypedDict, Unpack

import numpy as np

from . import _native, _picture
from ._arrays import Arrays, Shape
from ._devices import open_device
from ._errors import Error, checking_arguments

Path = str | os.PathLike[str]
DynamicAxes = Mapping[str, Mapping[int, str] | Iterable[int]]
# A function and its arguments, which make a model again.
Recipe = tuple[Callable[..., "Model"], tuple[Any, ...]]


def _printable(text: object) -> str:
    return repr(str(text))[1:-1]


@dataclass(frozen=True)
class Port:
    """An input or an output. Each axis is a size, a label or None, and an output of varying rank has no shape.

    The examples of a batch can differ in size on the `ragged_axes`. An input that gives those sizes has their label
    as `lengths_of`, and an output that gives each example's shape of another has that one's name as `shape_of`.
    """

    name: str
    dtype: np.dtype[Any]
    shape: Shape | None
    optional: bool
    ragged_axes: tuple[int, ...] = ()
    lengths_of: str | None = None
    shape_of: str | None = None

    def __str__(self) -> str:
        axes = "..." if self.shape is None else ", ".join("?" if axis is None else str(axis) for axis in self.shape)
        return _printable(f"{self.name}: {self.dtype}[{axes}]{' (optional)' if self.optional else ''}")


def _port(fields: "_native._Port") -> Port:
    axes = fields["axes"]
    return Port(
        name=fields["name"],
        dtype=np.dtype(fields["dtype"]),
        shape=None if axes is None else tuple(label if size is None else size for size, label in axes),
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


def _export_fields(options: ExportOptions) -> dict[str, Any]:
    if unknown := options.keys() - ExportOptions.__annotations__.keys():
        raise Error(f"there is no export option '{min(unknown)}'; expected {', '.join(ExportOptions.__annotations__)}")
    fields: dict[str, Any] = {"opset": 17, "weights": "initializers", "fold_constants": True, "lengths": True}
    fields |= {"source_lines": False, "initial_state": False, **options}
    for key in "dims", "rename_inputs", "rename_outputs", "rename_parameters":
        fields[key] = list(fields.get(key, {}).items())
    fields["dynamic_axes"] = [
        (name, axis, axes[axis] if isinstance(axes, Mapping) else None)
        for name, axes in options.get("dynamic_axes", {}).items()
        for axis in axes
    ]
    return fields


def _names(given: str | Iterable[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


class Model:
    """A program with its weights, from `load` or `from_torch`. It never changes, and can be pickled."""

    __module__ = "unspool"

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]

    def __init__(self, native: _native.Model, recipe: Recipe | None) -> None:
        self._native = native
        self._recipe = recipe
        self._batch_label = native.batch_label()
        self.inputs, self.outputs = map(ports, native.ports())

    def batch(
        self, ragged: str | Iterable[str] = (), shared: str | Iterable[str] = (), dims: Mapping[str, int] | None = None
    ) -> "Model":
        """The model for a batch, in which each example gets exactly what it would get alone.

        Examples may differ on the axes with a `ragged` label. They have one value of each `shared` input. `dims`
        fixes the sizes of labels first.
        """
        with checking_arguments("batch"):
            ragged, shared, dims = _names(ragged), _names(shared), dict(dims or {})
            native = self._native.batch(ragged, shared, list(dims.items()))
        return Model(native, (Model.batch, (self, ragged, shared, dims)))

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

    def loops(self, device: str = "cpu") -> list[str]:
        """A line for each loop, which says whether it is compiled for a device, and if not, why."""
        return self._native.loops(open_device(device))

    def graph(self) -> str:
        """The program as text, one line for each node."""
        return self._native.graph()

    def draw(self, path: Path) -> None:
        """Writes the whole graph in Graphviz's DOT language."""
        with checking_arguments("draw"):
            self._native.draw(path)

    def _inputs_of_an_example(self) -> dict[str, Shape]:
        """The inputs that have a batch axis and are not lengths, each with its shape without that axis."""
        own = {}
        for port in self.inputs:
            if self._batch_label and port.shape and self._batch_label in port.shape and not port.lengths_of:
                at = port.shape.index(self._batch_label)
                own[port.name] = port.shape[:at] + port.shape[at + 1 :]
        return own

    def __reduce__(self) -> Recipe:
        return self._recipe or (_from_export, (self.to_onnx(fold_constants=False),))

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, side)) for side in (self.inputs, self.outputs))
        return f"<unspool.Model ({inputs}) -> ({outputs}), {self._native.parameter_count():,} parameters>"

    def _repr_svg_(self) -> str:
        commonest = sorted(self.operators().items(), key=lambda item: -item[1])
        body = [f"{count} {_printable(name)}" for name, count in commonest]
        inputs, outputs = ([str(port) for port in side] for side in (self.inputs, self.outputs))
        title = f"{self._native.parameter_count():,} parameters"
        return _picture.svg([("inputs", inputs), (title, body), ("outputs", outputs)])


def _from_export(data: bytes) -> Model:
    return Model(_native.Model.from_onnx(data), None)


def from_capture(data: bytes) -> Model:
    """Keeps the bytes for pickling, because they can hold what no export can."""
    return Model(_native.Model.from_onnx(data), (from_capture, (data,)))
