"""Many sequences that arrive in chunks."""

from collections.abc import Iterable, Mapping
from typing import Any

from . import _native
from ._arrays import Arrays, Converter, by_name, to_array
from ._devices import Options, holders, open_device
from ._errors import Error, checking_arguments
from ._limits import MAX_AXES, check_integer
from ._model import Model, Port, check_model, listed, ports
from ._native import Stream


def _state_entry(entry: Any) -> tuple[str, str, int | None]:
    match entry:
        case (str(output), str(fed)) | (str(output), str(fed), None):
            return output, fed, None
        case (str(output), str(fed), batch_axis):
            check_integer("batch_axis", batch_axis, MAX_AXES - 1)
            return output, fed, batch_axis
    raise Error(f"expected `(output, input)` or `(output, input, batch_axis)` in `state`, found {entry!r}")


class Streams:
    """Runs one model over many sequences that arrive in chunks, and keeps their state on the device.

    The state is found in the model, unless `state` names it: each entry is `(output, input)`, or
    `(output, input, batch_axis)`. `shared` gives inputs one value for all calls. The rest is as for `Session`.
    """

    __module__ = "unspool"

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]

    def __init__(
        self,
        model: Model,
        device: str = "auto",
        *,
        state: Iterable[tuple[str, str] | tuple[str, str, int]] = (),
        shared: Mapping[str, Any] | None = None,
        threads: int = 0,
        half_weights: bool = False,
        max_trips: int | None = None,
        seed: int | None = None,
    ) -> None:
        check_model(model)
        options = Options(threads, half_weights, max_trips, seed).for_this_process()
        with checking_arguments("Streams"):
            entries = list(map(_state_entry, state))
            fixed = _native.Inputs(dict(shared or {}), to_array)
            native = _native.Streams(model._native, open_device(device), options, entries, fixed)
        self._native: _native.Streams | None = native
        self.inputs, self.outputs = map(ports, native.ports())
        self._convert = Converter({port.name: port.axes for port in self.inputs})
        holders.add(self)

    def _forget(self) -> object:
        native, self._native = self._native, None
        return native

    def _live(self) -> _native.Streams:
        if self._native is None:
            raise Error("streams that were made before fork cannot be used after it", "device")
        return self._native

    def open(self) -> Stream:
        """Starts a stream."""
        return self._live().open()

    def advance(self, chunks: Mapping[Stream, Any], outputs: str | Iterable[str] | None = None) -> dict[Stream, Arrays]:
        """Gives each stream its chunk, in one batch, and reads back `outputs`; all of them by default.

        A chunk is a mapping of inputs, or the first input alone. A call that fails leaves every stream as it was.
        """
        names = [port.name for port in self.inputs]
        with checking_arguments("advance"):
            given = [(stream, _native.Inputs(by_name(chunk, names), self._convert)) for stream, chunk in chunks.items()]
            wanted = [port.name for port in self.outputs] if outputs is None else listed(outputs)
            return dict(zip(chunks, self._live().advance(given, wanted), strict=True))

    def reset(self, stream: Stream) -> None:
        """Puts a stream back at its start."""
        with checking_arguments("reset"):
            self._live().reset(stream)

    def close(self, stream: Stream) -> None:
        """Ends a stream."""
        with checking_arguments("close"):
            self._live().close(stream)

    def save(self, stream: Stream) -> Arrays:
        """A stream's state, which `restore` takes on any device."""
        with checking_arguments("save"):
            return self._live().save(stream)

    def restore(self, stream: Stream, state: Mapping[str, Any]) -> None:
        """Gives a stream a saved state."""
        with checking_arguments("restore"):
            self._live().restore(stream, _native.Inputs(dict(state), to_array))
