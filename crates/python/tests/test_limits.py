"""What is past a stated limit is refused at once. Most of these would otherwise take terabytes, or never end."""

import functools
import itertools

import numpy as np
import pyarrow as pa
import pytest
import torch
from conftest import parsed, sums
from torch import nn

import unspool
from unspool._capture import graph, statements

MILLION = 10**6
TOO_LARGE = r"a tensor is limited to 4 GiB, found [\d,]+ bytes for the shape"
TOO_DEEP = "a tensor is limited to 15 axes"


def refused(message, kind="limit"):
    return pytest.raises(unspool.Error, match=message, check=lambda error: error.kind == kind)


def nested(depth, wrap, innermost=1.0):
    return functools.reduce(lambda inner, _: wrap(inner), range(depth), innermost)


def list_in_itself():
    outer = []
    outer += [outer, outer]
    return outer


def array_in_itself():
    outer = np.empty((), object)
    outer[()] = outer
    return outer


def arrow_list(inner):
    return pa.ListArray.from_arrays([0, len(inner)], inner)


INPUTS = {
    "broadcast": (lambda: np.broadcast_to(np.float32(0), (MILLION, MILLION)), TOO_LARGE),
    "bytes that widen": (lambda: np.broadcast_to(np.int8(0), (2**28 + 1, 2)), TOO_LARGE),
    "dense bytes that widen": (lambda: np.zeros((2**28 + 1, 2), np.uint8), "a uint8 tensor of shape .* is too large"),
    "expanded": (lambda: torch.zeros(1).expand(MILLION, MILLION), TOO_LARGE),
    "expanded bfloat16": (lambda: torch.zeros(1, dtype=torch.bfloat16).expand(MILLION, MILLION), TOO_LARGE),
    "shared rows": (lambda: [[0.0] * MILLION] * MILLION, TOO_LARGE),
    "shared empty rows": (lambda: [[[]] * MILLION] * MILLION, TOO_LARGE),
    "list of arrays": (lambda: [np.zeros(MILLION)] * MILLION, TOO_LARGE),
    "objects": (lambda: np.broadcast_to(np.array(0, object), (MILLION, MILLION)), TOO_LARGE),
    "range": (lambda: range(10**12), "the size of an axis is limited to 2,147,483,647"),
    "deep": (lambda: nested(10_000, lambda inner: [inner]), TOO_DEEP),
    "list in itself": (list_in_itself, TOO_DEEP),
    "array in itself": (array_in_itself, TOO_DEEP),
    "deep arrow": (lambda: nested(40, arrow_list, pa.array([1.0])), TOO_DEEP),
    "shared chunks": (lambda: pa.chunked_array([pa.array(np.zeros(MILLION))] * 1000), TOO_LARGE),
}


@pytest.mark.parametrize("name", INPUTS)
def test_an_input_past_a_limit(name):
    make, message = INPUTS[name]
    with refused(f"^input 'x': {message}"):
        unspool.Session(sums(), "cpu").run(x=make())


def test_every_way_in_has_those_limits():
    huge = np.broadcast_to(np.float32(0), (MILLION, MILLION))
    streams = unspool.Streams(sums(), "cpu")
    batched = unspool.Session(sums().batch("time"), "cpu")
    for call in (
        lambda: list(batched.map([huge])),
        lambda: list(batched.map([], shared={"x": huge})),
        lambda: streams.advance({streams.open(): huge}),
        lambda: streams.restore(streams.open(), {"x": huge}),
        lambda: unspool.check(sums(), huge),
        lambda: unspool.load({"x": huge}),
        lambda: unspool.from_torch(lambda x: x + 1, torch.zeros(1).expand(huge.shape)),
    ):
        with refused(f"'x': {TOO_LARGE}"):
            call()


def test_fifteen_axes_are_within_the_limit():
    session = unspool.Session(parsed(f"(float[{', '.join('1' * 15)}] x) => (y) {{ y = Neg(x) }}"), "cpu")
    lists = nested(15, lambda inner: [inner])
    for given in lists, pa.array(lists):
        assert session.run(x=given)["y"].item() == -1
    assert next(session.map(pa.array([lists])))["y"].item() == -1


@pytest.mark.parametrize("first", [[1.0], []])
def test_a_list_in_itself_after_a_plain_row(first):
    with refused("'x' is not a rectangular", "invalid"):
        unspool.Session(sums(), "cpu").run(x=[first, list_in_itself()])


def with_offsets(*offsets):
    buffers = [None, pa.py_buffer(np.int32(offsets))]
    return pa.Array.from_buffers(pa.list_(pa.float64()), len(offsets) - 1, buffers, children=[pa.array(np.ones(4))])


def tensors_with_a_null():
    rows = pa.array([[1, 2], [3, None]], pa.list_(pa.float32(), 2))
    return pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(pa.float32(), [2]), rows)


def nulls(count):
    return pa.Array.from_buffers(pa.null(), count, [None])


COLUMNS = {
    "falling offsets": (lambda: with_offsets(0, 3, 1, 4), "example 1: .*offsets .* found 3 to 1", "damaged"),
    "offsets past the end": (lambda: with_offsets(0, 9, 4), "example 0: .*at most 4, found 0 to 9", "damaged"),
    "negative offsets": (lambda: with_offsets(0, -2, 4), "example 0: .*found 0 to -2", "damaged"),
    "null row": (lambda: pa.array([[1], None]), "example 1: input 'x': it holds a null", "invalid"),
    "null in a tensor": (tensors_with_a_null, "example 1: input 'x': it holds a null", "invalid"),
    "endless nulls": (lambda: nulls(10**12), "example 0: input 'x': it holds a null", "invalid"),
    "text": (lambda: pa.array([["a"]]), "example 0: input 'x': expected Arrow lists of .* found string", "invalid"),
    "runs": (lambda: pa.RunEndEncodedArray.from_arrays([10**12], [1.0]), "example 0: .*found run_end", "invalid"),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_a_bad_arrow_column(name):
    make, message, kind = COLUMNS[name]
    model = parsed("(float[time] x) => (y) { y = Neg(x) }").batch("time")
    with refused(message, kind):
        list(unspool.Session(model, "cpu").map(make()))


@pytest.mark.parametrize(
    ("option", "value", "message", "kind"),
    [
        ("threads", 1025, "`threads` from 0 to 1,024, found 1,025", "limit"),
        ("threads", 2.5, "an integer for `threads`, found float", "invalid"),
        ("seed", -1, "`seed` from 0 to 18,446,744,073,709,551,615, found -1", "invalid"),
        ("seed", 2**64, "`seed` from 0 to", "limit"),
        pytest.param("max_trips", 2**20_000, "`max_trips` .* found an integer of 20,001 bits", "limit", id="huge"),
        ("memory_budget", -1, "`memory_budget` from 0 to", "invalid"),
    ],
)
def test_an_option_out_of_range(option, value, message, kind):
    with refused(message, kind):
        unspool.Session(sums(), "cpu", **{option: value})


def test_the_largest_options_work():
    largest = dict.fromkeys(["seed", "max_trips", "memory_budget"], 2**64 - 1)
    session = unspool.Session(sums().batch("time"), "cpu", threads=np.int64(1), **largest)
    assert next(session.map([[[1, 2], [3, 4]]]))["y"].tolist() == [[1, 2], [4, 6]]


def test_a_fixed_size_or_a_tolerance_out_of_range():
    for call in sums().batch, sums().to_onnx:
        with refused(r"`dims\['time'\]` from 0 to 2,147,483,647, found 4,294,967,296"):
            call(dims={"time": 2**32})
    with refused("finite `tolerance` of 0 or more, found inf", "invalid"):
        unspool.check(sums(), tolerance=np.inf)


def test_a_state_dict_past_a_limit(tmp_path):
    in_itself = {}
    in_itself["again"] = in_itself
    with refused("the nesting of a state dict is limited to 30, found more at 'again.again"):
        unspool.load(in_itself)
    with refused("a state dict is limited to 100,000 entries"):
        unspool.load(nested(25, lambda inner: {"a": inner, "b": inner}))
    torch.save({name: torch.zeros(1).expand(2**30) for name in "abcde"}, tmp_path / "small.pt")
    with refused(r"small\.pt: a state dict is limited to 16 GiB, found 21,474,836,480 bytes"):
        unspool.load(tmp_path / "small.pt")


def test_the_bytes_of_a_file_past_the_limit():
    with refused("a file is limited to 16 GiB, found 1,000,000,000,000 bytes"):
        unspool.load(memoryview(np.broadcast_to(np.uint8(0), 10**12)))


def test_an_example_that_contains_itself():
    with refused(r"the nesting of an argument is limited to 30, found more at 'x\.0\.0"):
        unspool.from_torch(lambda x: x, list_in_itself())


def names_each_trip(x):
    for trip in range(10**9):
        x = x * {0: 2}.get(trip, 3)
        if x.sum() > 9:
            break
    return x


def cycles(x):
    for factor in itertools.cycle([2, 3]):
        x = x * factor
        if x.sum() > 9:
            break
    return x


def never_ends_in_a_branch(x):
    if x.sum() < 0:
        for _ in itertools.repeat(None):
            pass
    return x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (names_each_trip, "20 trips that depend on data, found 1,000,000,000"),
        (cycles, "20 trips that depend on data, found more"),
        (never_ends_in_a_branch, "100,000 trips, found more"),
    ],
)
def test_unrolling_past_a_limit(function, message, monkeypatch):
    monkeypatch.setattr(statements, "MAX_UNCERTAIN_TRIPS", 20)
    with refused(rf"test_limits\.py:\d+: .*`for .*is limited to {message}"):
        unspool.from_torch(function, torch.ones(2))


def test_a_capture_of_too_many_nodes(monkeypatch):
    monkeypatch.setattr(graph, "MAX_NODES", 50)
    with refused("a capture is limited to 50 nodes"):
        unspool.from_torch(nn.Sequential(*[nn.Tanh()] * 60), torch.ones(2))


def test_a_capture_of_too_many_weights():
    table = nn.Embedding.from_pretrained(torch.zeros(1, 2).expand(2**29, 2))
    with refused(r"limited to 2 GiB of weights and constants, found 4,294,967,\d+ bytes"):
        unspool.from_torch(table, torch.tensor([1]))
