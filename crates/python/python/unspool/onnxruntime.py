"""Stands in for the part of ONNX Runtime that applications use: `import unspool.onnxruntime as onnxruntime`.

A list of providers is only a hint. One that has just the CPU's takes the CPU, and any other a hardware GPU if there is
one. The variable `UNSPOOL_DEVICE` overrides both, and `InferenceSession.device` says what was taken.
"""

import enum
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from . import _native
from ._arrays import Array
from ._errors import Error
from ._load import load
from ._model import Path, Port
from ._session import Session

__all__ = [
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "RunOptions",
    "SessionOptions",
    "__version__",
    "disable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
]

# The release whose interface this follows. Clients compare it with the oldest that they need.
__version__ = "1.32.0"

_CPU, _GPU = "CPUExecutionProvider", "WebGpuExecutionProvider"
_Providers = Sequence[str | tuple[str, Mapping[str, Any]]]


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass(kw_only=True)
class SessionOptions:
    """Only `intra_op_num_threads` has an effect. The others tune parts that Unspool does not have."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    use_deterministic_compute: bool = False
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise Error(f"there is no configuration entry '{key}'")
        return self._entries[key]


@dataclass(kw_only=True)
class RunOptions:
    """None of these has an effect."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    domain: str
    version: int
    description: str
    graph_name: str
    graph_description: str
    custom_metadata_map: dict[str, str]
    producer_name: str = "unspool"


def _described(port: Port) -> NodeArg:
    element = {"float32": "float", "float64": "double"}.get(port.dtype.name, port.dtype.name)
    return NodeArg(port.name, f"tensor({element})", list(port.axes or ()))


class InferenceSession:
    def __init__(
        self,
        path_or_bytes: Path | bytes,
        sess_options: SessionOptions | None = None,
        providers: _Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        self._model = load(path_or_bytes)
        self._options = sess_options or SessionOptions()
        self.set_providers(providers)

    def set_providers(self, providers: _Providers | None = None, provider_options: object = None) -> None:
        names = {entry if isinstance(entry, str) else entry[0] for entry in providers or ()}
        device = os.environ.get("UNSPOOL_DEVICE") or ("cpu" if names == {_CPU} else "auto")
        self._session = Session(self._model, device, threads=max(self._options.intra_op_num_threads, 0))

    @property
    def device(self) -> str:
        """The description of the device that the session took. ONNX Runtime has no such attribute."""
        return self._session.device

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Array]:
        outputs = self._session.run(input_feed)
        if not output_names:
            return list(outputs.values())
        try:
            return [outputs[name] for name in output_names]
        except KeyError as name:
            raise Error(f"there is no output {name}; expected one of: {', '.join(outputs)}") from None

    def get_inputs(self) -> list[NodeArg]:
        return [_described(port) for port in self._model.inputs if not port.optional]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [_described(port) for port in self._model.inputs if port.optional]

    def get_outputs(self) -> list[NodeArg]:
        return [_described(port) for port in self._model.outputs]

    def get_providers(self) -> list[str]:
        return [_GPU if self._session._device.is_gpu else _CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {provider: {} for provider in self.get_providers()}

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_modelmeta(self) -> ModelMetadata:
        fields, properties = map(dict, self._model._native.metadata())
        texts: dict[str, Any] = {**fields, "version": int(fields["version"])}
        return ModelMetadata(**texts, custom_metadata_map=properties)

    def disable_fallback(self) -> None:
        """There is none: what a device cannot run is an error."""


def get_available_providers() -> list[str]:
    return [_GPU, _CPU] if _native.hardware_adapters() else [_CPU]


def get_all_providers() -> list[str]:
    return [_GPU, _CPU]


def get_device() -> str:
    return "GPU" if _native.hardware_adapters() else "CPU"


def set_default_logger_severity(severity: int) -> None:
    """Has no effect: Unspool's few warnings go to the logger `unspool`."""


def disable_telemetry_events() -> None:
    """Unspool has no telemetry."""
