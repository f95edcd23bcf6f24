"""A captured model gives, chunk by chunk, what PyTorch gives for the whole sequence."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import frames
from torch import nn

import unspool

torch.manual_seed(0)
CONV, STRIDED, IMAGE = nn.Conv1d(6, 8, 4), nn.Conv1d(6, 8, 4, stride=2), nn.Conv2d(1, 4, 3, stride=2)
GRU, GRU_CELL, LSTM_CELL = nn.GRU(8, 5), nn.GRUCell(8, 5), nn.LSTMCell(8, 5)

FRONT_ENDS = {
    "causal": lambda x: CONV(F.pad(x.T, (3, 0))).T,
    "unpadded": lambda x: CONV(x.T).T,
    "strided": lambda x: STRIDED(F.pad(x.T, (3, 0))).T,
    "pooled": lambda x: F.max_pool1d(CONV(x.T), 2).T,
    "image": lambda x: IMAGE(x[None]).transpose(0, 1).flatten(1),
}


def layer(y):
    return GRU(y)[0]


def cell_by_position(y):
    h, rows = torch.zeros(5), []
    for t in range(y.size(0)):
        h = GRU_CELL(y[t], h)
        rows.append(h)
    return torch.stack(rows)


def cell_from_none(y):
    state, rows = None, []
    for row in y:
        state = LSTM_CELL(row, state)
        rows.append(state[0])
    return torch.stack(rows)


@pytest.mark.parametrize("recurrence", [layer, cell_by_position, cell_from_none])
@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_a_front_end_and_a_recurrence_stream(front_end, recurrence):
    def recognise(x):
        return recurrence(FRONT_ENDS[front_end](x))

    x = torch.randn(30, 6)
    streams = unspool.Streams(unspool.from_torch(recognise, x[:12], dynamic_axes={"x": {0: "time"}}), "cpu")
    stream = streams.open()
    chunks = [streams.advance({stream: chunk})[stream]["output"] for chunk in x.split([2, 7, 1, 1, 19])]
    np.testing.assert_allclose(np.concatenate(chunks), recognise(x).detach(), atol=1e-5)


def last_state(x):
    h = None
    for row in x:
        h = GRU_CELL(row, hx=h)
    return h


def test_a_state_that_starts_as_none_is_an_output_of_a_stream_and_an_error_after_no_trip():
    x = torch.randn(9, 8)
    model = unspool.from_torch(last_state, x, dynamic_axes={"x": {0: "time"}})
    streams = unspool.Streams(model, "cpu")
    stream = streams.open()
    for end in 3, 6, 9:
        got = streams.advance({stream: x[end - 3 : end]})[stream]["output"]
        np.testing.assert_allclose(got, last_state(x[:end]).detach(), atol=1e-5)
    with pytest.raises(unspool.Error, match="is None"):
        unspool.Session(model, "cpu").run(x[:0])


def forgets_on_some_steps(x):
    h, rows = None, []
    for row in x:
        h = GRU_CELL(row, h)
        rows.append(h)
        if row[0] > 0:
            h = None
    return torch.stack(rows)


def test_a_state_that_becomes_none_again_counts_as_zeros(captures):
    captures(forgets_on_some_steps, frames(width=8))
