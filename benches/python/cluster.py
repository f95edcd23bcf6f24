"""Times `unspool.dask.predict` from Parquet to Parquet on one worker and on two: cluster.py FOLDER SHRINK

The folder has `model.onnx` for one example, and the examples in `inputs.npz`. It prints the rows of a table.
"""

import statistics
import sys
import time
from pathlib import Path

import dask.dataframe
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from distributed import Client, LocalCluster

import unspool.dask

PARTITIONS, COPIES, ROUNDS = 16, 5, 3


def seconds(folder: Path, workers: int) -> float:
    model = unspool.load(folder / "model.onnx").batch(ragged="time")
    # Other settings make Dask probe an outside address or listen on every interface.
    local = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": None}
    times = []
    with LocalCluster(n_workers=workers, threads_per_worker=1, processes=True, **local) as cluster, Client(cluster):
        frame = dask.dataframe.read_parquet(folder / "rows", dtype_backend="pyarrow")
        results = unspool.dask.predict(model, frame, device="cpu")
        for round_ in range(1 + ROUNDS):
            start = time.perf_counter()
            results.to_parquet(folder / f"results-{workers}-{round_}")
            times.append(time.perf_counter() - start)
    # The first round imports the libraries and prepares the model.
    return statistics.median(times[1:])


def main() -> None:
    folder, shrink = Path(sys.argv[1]), int(sys.argv[2])
    examples = list(np.load(folder / "inputs.npz").values()) * max(COPIES // shrink, 1)
    (folder / "rows").mkdir()
    for partition in range(PARTITIONS):
        pq.write_table(pa.table({"input": examples}), folder / f"rows/{partition}.parquet")
    times = {workers: seconds(folder, workers) for workers in (1, 2)}
    for workers, own in times.items():
        print(f"| {workers} | {PARTITIONS * len(examples)} | {own:.2f} | {times[1] / own:.2f}x |")


if __name__ == "__main__":
    main()
