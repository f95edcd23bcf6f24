"""Running a model on a device."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import closing
from typing import Any

from . import _arrow, _native
from ._arrays import Arrays, Converter, by_name, to_array
from ._devices import Options, holders, open_device
from ._errors import Error, checking_arguments
from ._model import Model, check_model
from ._progress import Bar

# A source of unknown length may be slow, so its first results come after this many examples. Then it grows fourfold.
FIRST_WINDOW = 256


class Session:
    """Runs one model on one device.

    `device` is "auto" (a hardware GPU, or else the CPU), "cpu", "gpu", or one of `devices()`. `threads` gives the
    CPU path its own threads, `half_weights` holds a GPU's weights as float16, and `max_trips` bounds each loop.
    `memory_budget` is the bytes that examples which run together may take, 256 MiB by default. `seed` decides the
    draws of a model that samples.

    Calls release the GIL. Threads that share a session take turns, so give each its own.
    """

    __module__ = "unspool"

    model: Model

    def __init__(
        self,
        model: Model,
        device: str = "auto",
        *,
        threads: int = 0,
        half_weights: bool = False,
        max_trips: int | None = None,
        memory_budget: int | None = None,
        seed: int | None = None,
    ) -> None:
        check_model(model)
        self.model = model
        self._device_name = device
        self._options = Options(threads, half_weights, max_trips, seed, memory_budget)
        self._names = [port.name for port in model.inputs]
        self._convert = Converter({port.name: port.axes for port in model.inputs})
        self._native: _native.Session | None = None
        self._start()
        holders.add(self)

    def _start(self) -> _native.Session:
        self._device = open_device(self._device_name)
        with checking_arguments("Session"):
            self._native = _native.Session(self.model._native, self._device, self._options.for_this_process())
        return self._native

    def _live(self) -> _native.Session:
        """After `fork` the session is made again."""
        return self._native or self._start()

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
        # A small model's call takes microseconds, so the usual one calls no other Python function.
        if type(inputs) is not dict or named:
            inputs = named if inputs is None else by_name(inputs, self._names) | named
        return (self._native or self._start()).run(inputs, self._convert)

    def map(
        self, examples: Iterable[Any], *, shared: Mapping[str, Any] | None = None, progress: bool | None = None
    ) -> Iterator[Arrays]:
        """Each example's outputs, in order. It reads ahead one memory budget's worth, so `examples` may be endless.

        An example is a mapping of inputs, or the first input alone; an Arrow column or table has one in each row.
        If the model has a batch axis, examples leave it out and run together. Otherwise they run one by one.
        `shared` has the inputs that all have in common. An error comes after the results before it.
        """
        with checking_arguments("map"):
            total = len(examples) if isinstance(examples, Sized) else None
            rows = _arrow.rows(examples)
            common = dict(shared or {})
            bar = Bar(total, progress)
        if self.model._batch_label is None:
            return self._one_by_one(rows, common, bar)
        return self._together(rows, common, bar, total or FIRST_WINDOW)

    def _one_by_one(self, examples: Iterator[Any], shared: dict[str, Any], bar: Bar) -> Iterator[Arrays]:
        shared = {name: self._convert(name, value) for name, value in shared.items()}
        names = [name for name in self._names if name not in shared]
        with closing(bar):
            for number, example in enumerate(examples):
                try:
                    own = by_name(example, names)
                    if twice := own.keys() & shared.keys():
                        raise Error(f"input '{min(twice)}' is given twice")
                    result = self.run(own | shared)
                except Error as error:
                    raise error.within(f"example {number}") from None
                bar.advance(1)
                yield result

    def _together(self, examples: Iterator[Any], shared: dict[str, Any], bar: Bar, limit: int) -> Iterator[Arrays]:
        """Fills a window with up to `limit` examples, runs it, and so on."""
        own = self.model._inputs_of_an_example()
        names = [name for name in own if name not in shared]
        convert = Converter(own)
        window = self._live().window(_native.Inputs(shared, to_array))

        def fill() -> Exception | None:
            """Gives what ended the examples, if anything did."""
            try:
                for _ in range(limit):
                    if window.is_full():
                        break
                    window.add(by_name(next(examples), names), convert)
            except Exception as stop:  # noqa: BLE001 (it is raised after the results before it)
                return stop
            return None

        with closing(bar):
            stop = None
            while stop is None or not window.is_empty():
                stop = stop or fill()
                results, fault = self._live().run_window(window)
                bar.advance(len(results))
                yield from results
                # Otherwise two windows' results would be held at once.
                del results
                if fault:
                    raise fault
                limit *= 4
            if not isinstance(stop, StopIteration):
                raise stop

    def cancel(self) -> None:
        """From another thread, makes the call in progress raise an error of the kind "cancelled"."""
        if self._native:
            self._native.cancel()

    def counters(self) -> dict[str, int]:
        """What the latest call did: dispatches, readbacks, bytes moved and peak memory."""
        return dict(self._live().counters())

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.model, self._device_name, self._options)

    def __repr__(self) -> str:
        return f"<unspool.Session on {self.device} of {self.model!r}>"


def _unpickled(model: Model, device: str, options: Options) -> Session:
    return Session(model, device, **vars(options))
