"""Running a model on a device."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import closing
from typing import Any

from . import _arrow, _native
from ._arrays import Arrays, Converter, by_name, to_array
from ._devices import Options, holders, open_device
from ._errors import Error, checking_arguments
from ._model import Model
from ._progress import Bar

# `map` holds one chunk at a time. The first is small, because the size of its results is not known yet.
FIRST_CHUNK, LARGEST_CHUNK = 256, 4096
CHUNK_ELEMENTS = 1 << 24


class Session:
    """Runs one model on one device.

    `device` is "auto" (a hardware GPU, or else the CPU), "cpu", "gpu", or one of `devices()`. `threads` gives the
    CPU path its own threads, `half_weights` holds a GPU's weights as float16, `max_trips` bounds each loop, and
    `seed` fixes the draws of a model that samples.

    Calls release the GIL. Threads that share a session take turns, so give each its own.
    """

    __module__ = "unspool"

    def __init__(
        self,
        model: Model,
        device: str = "auto",
        *,
        threads: int = 0,
        half_weights: bool = False,
        max_trips: int | None = None,
        seed: int | None = None,
    ) -> None:
        if not isinstance(model, Model):
            raise Error(f"expected a model from unspool.load or unspool.from_torch, found {type(model).__name__}")
        self.model, self._device_name, self._options = model, device, Options(threads, half_weights, max_trips, seed)
        self._names = [port.name for port in model.inputs]
        self._convert = Converter({port.name: port.shape or () for port in model.inputs})
        self._native: _native.Session | None = None
        self._start()
        holders.add(self)

    def _start(self) -> _native.Session:
        self._device = open_device(self._device_name)
        with checking_arguments("Session"):
            self._native = _native.Session(self.model._native, self._device, self._options.for_this_process())
        return self._native

    def _forget(self) -> object:
        native, self._native = self._native, None
        return native, self.model

    @property
    def device(self) -> str:
        """The description of the device that it took."""
        return str(self._device)

    def run(self, inputs: Any = None, /, **named: Any) -> Arrays:
        """The outputs by name. Give the inputs as a mapping, as keywords, or the first one alone.

        Each may be a NumPy array, a list, a PyTorch tensor or an Arrow array.
        """
        if type(inputs) is not dict or named:
            inputs = named if inputs is None else by_name(inputs, self._names) | named
        return (self._native or self._start()).run(inputs, self._convert)

    def map(
        self, examples: Iterable[Any], *, shared: Mapping[str, Any] | None = None, progress: bool | None = None
    ) -> Iterator[Arrays]:
        """Each example's outputs, in order. It reads `examples` a bounded chunk at a time, so they may be endless.

        An example is a mapping of inputs, or the first input alone; an Arrow column or table has one in each row.
        If the model has a batch axis, examples leave it out and run together. Otherwise they run one by one.
        `shared` has the inputs that all have in common. An error comes after the results before it.
        """
        with checking_arguments("map"):
            total = len(examples) if isinstance(examples, Sized) else None
            rows = _arrow.rows(examples)
        return self._map(rows, dict(shared or {}), Bar(total, progress), "example {}".format)

    def _map(
        self, examples: Iterator[Any], shared: dict[str, Any], bar: Bar, describe: Callable[[int], str]
    ) -> Iterator[Arrays]:
        job = _Job(self, shared, describe)
        with closing(bar):
            limit = FIRST_CHUNK
            while True:
                chunk, stop = job.take(examples, limit)
                yield from job.run(chunk)
                bar.advance(len(chunk))
                if isinstance(stop, StopIteration):
                    return
                if stop:
                    raise stop
                limit = min(LARGEST_CHUNK, max(1, CHUNK_ELEMENTS * job.done // max(job.result_elements, 1)))

    def cancel(self) -> None:
        """From another thread, makes the call in progress raise an error of the kind "cancelled"."""
        if self._native:
            self._native.cancel()

    def counters(self) -> dict[str, int]:
        """What the latest call did: dispatches, readbacks, bytes moved and peak memory."""
        return dict((self._native or self._start()).counters())

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.model, self._device_name, self._options)

    def __repr__(self) -> str:
        return f"<unspool.Session on {self.device} of {self.model!r}>"


def _unpickled(model: Model, device: str, options: Options) -> Session:
    return Session(model, device, **vars(options))


class _Job:
    """The state of one `map`."""

    def __init__(self, session: Session, shared: dict[str, Any], describe: Callable[[int], str]) -> None:
        model = session.model
        batched = {port.name: shape for port in model.inputs if (shape := model._for_one_example(port)) is not None}
        self.session, self.describe, self.shared = session, describe, _native.Inputs(shared, to_array)
        self.as_batch = bool(batched)
        self.convert = Converter(batched) if batched else session._convert
        self.names = [name for name in batched or session._names if name not in shared]
        self.done = self.result_elements = 0

    def take(self, examples: Iterator[Any], limit: int) -> tuple[list[_native.Inputs], Exception | None]:
        """The next chunk, and what ended the examples if anything did."""
        chunk: list[_native.Inputs] = []
        elements = 0
        while len(chunk) < limit and elements < CHUNK_ELEMENTS:
            try:
                example = next(examples)
            except Exception as stop:  # noqa: BLE001 (it is raised after the results before it)
                return chunk, stop
            try:
                chunk.append(_native.Inputs(by_name(example, self.names), self.convert))
            except Error as error:
                return chunk, error.within(self.describe(self.done + len(chunk)))
            elements += chunk[-1].size
        return chunk, None

    def run(self, chunk: list[_native.Inputs]) -> Iterator[Arrays]:
        """A batch fails as a whole, so one that does is halved until the example at fault is alone."""
        native = self.session._native or self.session._start()
        try:
            results, elements = native.run_examples(chunk, self.shared, self.as_batch)
        except Error as error:
            if error.kind in ("cancelled", "bug") or not chunk:
                raise
            if len(chunk) == 1:
                alone = Error(str(error).removeprefix("example 0: "), error.kind)
                raise alone.within(self.describe(self.done)) from None
        else:
            self.done += len(results)
            self.result_elements += elements
            yield from results
            return
        yield from self.run(chunk[: len(chunk) // 2])
        yield from self.run(chunk[len(chunk) // 2 :])
