"""Running a model over the rows of a Dask frame, on a cluster of any size."""

import pickle
import secrets
import threading
import uuid
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from . import _arrow, _native
from ._arrays import to_array
from ._devices import Options
from ._errors import Error, checking_arguments, require
from ._model import Model, Port, check_model
from ._session import Session

__all__ = ["predict"]

require("dask.dataframe", "unspool.dask", "unspool[dask]")

# A worker keeps the sessions of this many jobs.
_KEPT_SESSIONS = 4

_sessions: OrderedDict[str, Session] = OrderedDict()
_sessions_lock = threading.Lock()


@dataclass(frozen=True)
class _Output:
    column: str
    dtype: Any
    # That of one example's result.
    rank: int


@dataclass(frozen=True)
class _Job:
    """What every partition needs besides the model."""

    key: str
    device: str
    options: Options
    # The column of each input.
    inputs: dict[str, str]
    outputs: dict[str, _Output]
    shared: dict[str, Any]


def predict(
    model: Model,
    frame: Any,
    *,
    device: str = "auto",
    threads: int = 0,
    half_weights: bool = False,
    max_trips: int | None = None,
    memory_budget: int | None = None,
    columns: Mapping[str, str] | None = None,
    shared: Mapping[str, Any] | None = None,
) -> Any:
    """The frame with one more column for each output, computed lazily. Each row is one example of `Session.map`.

    A column has the name of its input or output, unless `columns` gives that another. Each worker has one session,
    with as many `threads` as the worker by default. With "auto" or "gpu", the workers of a host take its GPUs in turn.
    The other options are those of a `Session`.
    """
    import dask

    check_model(model)
    # Wrong options are refused here, rather than later on each worker.
    options = Options(threads, half_weights, max_trips, None, memory_budget)
    with checking_arguments("predict"):
        names, present = dict(columns or {}), list(frame.columns)
        if unknown := names.keys() - {port.name for port in (*model.inputs, *model.outputs)}:
            raise Error(f"there is no input or output '{min(unknown)}'")
        common = {name: to_array(name, value) for name, value in (shared or {}).items()}
        inputs = _input_columns(model, names, common, present)
        outputs = {port.name: _output(model, port, names, present) for port in model.outputs if not port.shape_of}
    job = _Job(uuid.uuid4().hex, device, options, inputs, outputs, common)
    # As one task's result, the weights travel to each worker once.
    pickled = dask.delayed(pickle.dumps(model), name=f"unspool-model-{job.key}", traverse=False)
    return frame.map_partitions(_predict_partition, pickled, job, meta=_with_results(frame._meta, job, []))


def _input_columns(model: Model, names: dict[str, str], shared: dict[str, Any], present: list[str]) -> dict[str, str]:
    inputs = {}
    for port in model.inputs:
        column = names.get(port.name, port.name)
        if port.name in shared or port.lengths_of or (port.optional and column not in present):
            continue
        if column not in present:
            raise Error(f"there is no column '{column}' for the input {port}; found {', '.join(map(str, present))}")
        inputs[port.name] = column
    return inputs


def _output(model: Model, port: Port, names: dict[str, str], present: list[str]) -> _Output:
    column = names.get(port.name, port.name)
    if column in present:
        raise Error(f"the frame has a column '{column}' already; give the output another with `columns`")
    if port.axes is None:
        raise Error(f"the output {port} has no fixed rank, so it fits no column", "unsupported")
    is_batched = model._batch_label is not None
    return _Output(column, port.dtype, len(port.axes) - is_batched)


def _with_results(partition: Any, job: _Job, results: list[dict[str, Any]]) -> Any:
    import pandas as pd

    wider = partition.copy(deep=False)
    for name, output in job.outputs.items():
        lists = _arrow.to_column([result[name] for result in results], output.dtype, output.rank)
        wider[output.column] = pd.arrays.ArrowExtensionArray(lists)
    return wider


def _predict_partition(partition: Any, pickled: bytes, job: _Job, partition_info: Any = None) -> Any:
    rows = zip(*(_arrow.rows(partition[column]) for column in job.inputs.values()), strict=True)
    examples = [dict(zip(job.inputs, row, strict=True)) for row in rows]
    results: list[dict[str, Any]] = []
    try:
        results.extend(_session(pickled, job).map(examples, shared=job.shared, progress=False))
    except Error as error:
        # `map` gives every result before the example at fault, and starts its message with that one's number.
        position = len(results)
        before, is_rows_own, reason = str(error).partition(f"example {position}: ")
        if before or not is_rows_own:
            raise
        number = f" of partition {partition_info['number']}" if partition_info else ""
        raise Error(f"row {position}{number} (index {partition.index[position]}): {reason}", error.kind) from None
    return _with_results(partition, job, results)


def _session(pickled: bytes, job: _Job) -> Session:
    """Made on first use, so a worker that joins or restarts needs no setting up."""
    with _sessions_lock:
        if job.key not in _sessions:
            device, threads = _share_of_host(job.device)
            # With one seed, the workers of a model that samples would all draw the same numbers.
            options = replace(job.options, threads=job.options.threads or threads, seed=secrets.randbits(64))
            _sessions[job.key] = Session(pickle.loads(pickled), device, **vars(options))
            if len(_sessions) > _KEPT_SESSIONS:
                _sessions.popitem(last=False)
        _sessions.move_to_end(job.key)
        return _sessions[job.key]


def _share_of_host(device: str) -> tuple[str, int]:
    """This worker's device and threads."""
    try:
        import distributed

        worker = distributed.get_worker()
    except (ImportError, ValueError):
        return device, 0
    gpus = _native.hardware_adapters() if device in ("auto", "gpu") else []
    if len(gpus) > 1:
        workers = distributed.get_client().scheduler_info(n_workers=-1)["workers"]
        device = f"gpu:{gpus[_rank_on_host(worker.address, workers) % len(gpus)]}"
    return device, worker.state.nthreads


def _rank_on_host(address: str, workers: Mapping[str, Mapping[str, Any]]) -> int:
    """By name, which a restarted worker keeps, so that it gets the same GPU again."""
    own = workers[address]
    return sum(other["host"] == own["host"] and str(other["name"]) < str(own["name"]) for other in workers.values())
