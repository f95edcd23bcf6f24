"""`unspool.dask`, on a cluster of two processes."""

import importlib
import os
import signal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from distributed import Client, LocalCluster

import unspool.dask


@pytest.fixture(scope="module")
def client():
    # Other settings make Dask probe an outside address or listen on every interface.
    local = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": None}
    with LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **local) as cluster, Client(cluster) as own:
        yield own


@pytest.fixture(scope="module")
def model():
    def statistics(x):
        return x[x[:, 0] > 0].cumsum(0), x.sum()

    names = {"output_names": ["positive", "total"], "dynamic_axes": {"x": {0: "time"}}}
    return unspool.from_torch(statistics, torch.ones(3, 2), **names).batch("time")


def row(index):
    return (np.arange(index % 4 * 2.0).reshape(-1, 2) - 1).tolist()


def parquet(folder, rows):
    for first in range(0, len(rows), 10):
        part = {
            "id": range(first, first + 10),
            "frames": pa.array(rows[first : first + 10], pa.list_(pa.list_(pa.float32()))),
        }
        pq.write_table(pa.table(part), folder / f"{first:03}.parquet")
    return dd.read_parquet(folder, dtype_backend="pyarrow")


def assert_right(result, count):
    assert list(result["id"]) == list(range(count))
    for index, positive, total in zip(result["id"], result["positive"], result["total"], strict=True):
        assert positive == np.array(row(index)[1:]).cumsum(0).tolist() and total == np.sum(row(index))


def test_parquet_to_parquet_with_one_session_for_each_worker(client, model, tmp_path):
    frame = parquet(tmp_path, list(map(row, range(60))))
    before = client.run(lambda: len(importlib.import_module("unspool.dask")._sessions))
    unspool.dask.predict(model, frame, columns={"x": "frames"}).to_parquet(tmp_path / "results")
    assert_right(pd.read_parquet(tmp_path / "results", dtype_backend="pyarrow"), 60)
    after = client.run(lambda: len(importlib.import_module("unspool.dask")._sessions))
    assert max(after[worker] - before[worker] for worker in after) == 1


def test_empty_partitions_without_a_cluster(model, tmp_path):
    frame = parquet(tmp_path, list(map(row, range(30))))
    result = unspool.dask.predict(model, frame[frame["id"] < 15], columns={"x": "frames"})
    assert_right(result.compute(scheduler="threads"), 15)


@pytest.mark.parametrize("bad", [None, [[1, 2, 3]], [[1, 2], [3]]])
def test_a_bad_row_is_named(client, model, tmp_path, bad):
    frame = parquet(tmp_path, [bad if index == 23 else row(index) for index in range(30)])
    with pytest.raises(unspool.Error, match=r"row 3 of partition 2 \(index 3\): .*'x'"):
        unspool.dask.predict(model, frame, columns={"x": "frames"}).compute()


def test_a_missing_or_taken_column_is_refused_at_once(model, tmp_path):
    frame = parquet(tmp_path, [row(1)] * 10)
    with pytest.raises(unspool.Error, match="no column 'x'.*found id, frames"):
        unspool.dask.predict(model, frame)
    with pytest.raises(unspool.Error, match="column 'id' already"):
        unspool.dask.predict(model, frame, columns={"x": "frames", "total": "id"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threads": 2000}, "`threads` from 0 to 1,024, found 2,000"),
        ({"memory_budget": -1}, "`memory_budget` from 0 to"),
        ({"shared": {"x": np.broadcast_to(0.0, (10**6, 10**6))}}, "input 'x': a tensor is limited to 4 GiB"),
    ],
)
def test_what_is_past_a_limit_is_refused_before_any_task(model, tmp_path, options, message):
    with pytest.raises(unspool.Error, match=message):
        unspool.dask.predict(model, parquet(tmp_path, [row(1)] * 10), columns={"x": "frames"}, **options)


def test_a_killed_worker_loses_nothing(client, model, tmp_path):
    def die_once(partition, mark=tmp_path / "died"):
        if 35 in set(partition["id"]) and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return partition

    results = unspool.dask.predict(model, parquet(tmp_path, list(map(row, range(60)))), columns={"x": "frames"})
    assert_right(results.map_partitions(die_once, meta=results._meta).compute(), 60)
    assert (tmp_path / "died").exists()


def test_the_workers_of_each_host_take_its_gpus_in_turn():
    hosts = {"a": ("first", 0), "b": ("second", 1), "c": ("first", 2), "d": ("second", 3), "e": ("first", 4)}
    workers = {address: {"host": host, "name": name} for address, (host, name) in hosts.items()}
    assert [unspool.dask._rank_on_host(address, workers) for address in workers] == [0, 0, 1, 1, 2]
