"""However Python steps through time, the loop is compiled."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from conftest import frames
from torch import nn

torch.manual_seed(0)
CELL, SHIFT, MIX = nn.GRUCell(6, 8), nn.ZeroPad2d((0, 0, 1, -1)), nn.Linear(6, 6)


def joins_its_list(x):
    h, rows = torch.zeros(1, 8), []
    for t in range(x.size(0)):
        h = CELL(x[t : t + 1], h)
        rows.append(h)
    return torch.cat(rows), h


def starts_as_none(x):
    h, rows = None, []
    for row in x:
        h = CELL(row, h)
        rows.append(h)
    return torch.stack(rows)


def asks_whether_it_is_first(x):
    for t in range(len(x)):
        if t == 0:
            h = CELL(x[t])
            out = h[None]
        else:
            h = CELL(x[t], h)
            out = torch.cat([out, h[None]])
    return out


def counts_by_hand(x):
    t, h, rows = 0, torch.zeros(8), []
    while t < len(x):
        h = CELL(x[t], h)
        rows.append(h)
        t += 1
    return torch.stack(rows), t


def counts_down_by_hand(x):
    t, h = len(x) - 1, torch.zeros(8)
    while t >= 0:
        h = CELL(x[t], h)
        t -= 1
    return h, t


def grows_a_tensor(x):
    h, out = torch.zeros(8), torch.ones(8, 1)
    for row in x:
        h = CELL(row, h)
        out = torch.cat((out, torch.stack([h, -h], 1)), 1)
    return out


def prepends(x):
    h, rows = torch.zeros(8), []
    for t in range(len(x) - 1, -1, -1):
        h = CELL(x[t], h)
        rows.insert(0, h)
    return torch.stack(rows), rows[-1]


def reverses_its_list(x):
    h, rows = torch.zeros(8), []
    for row in reversed(x.unbind(0)):
        h = CELL(row, h)
        rows.append(h)
    return torch.stack(rows[::-1])


def keeps_its_state_in_its_list(x):
    states = [torch.zeros(8)]
    for row in x:
        states.append(CELL(row, states[-1]))
    return torch.stack(states[1:])


def mixes_with_the_step_before(x):
    keys = MIX(x + SHIFT(x))
    out, total = torch.zeros_like(keys), torch.zeros(6)
    for t in range(len(keys)):
        total = total * F.sigmoid(keys[t]) + keys[t]
        out[t] = total
    return out


@pytest.mark.parametrize(
    "function",
    [
        joins_its_list,
        starts_as_none,
        asks_whether_it_is_first,
        counts_by_hand,
        counts_down_by_hand,
        grows_a_tensor,
        prepends,
        reverses_its_list,
        keeps_its_state_in_its_list,
        mixes_with_the_step_before,
    ],
)
def test_a_loop_over_time_is_compiled(captures, function):
    (verdict,) = captures(function, frames()).loops()
    assert verdict.endswith(": compiled")


def counters(x):
    low, high, step, seen = 1, 3 * len(x), 0, []
    while low + 2 <= high:
        seen.append(low * step)
        low, high, step = low + 3, high - 1, step + len(x)
    return low, high, step, torch.tensor(seen, dtype=torch.long)


def a_bound_that_moves(x):
    t, bound = 0, len(x)
    while t < bound:
        bound -= int(x[t, 0] > 0)
        t += 1
    return t, bound


def counts_without_end(x):
    for step in itertools.count(3, 2):
        if step * x.abs().sum() > 200 or step > 50:
            break
    return step


def leaves_the_rest_of_an_iterator(x):
    numbers = iter(range(9))
    for number in numbers:
        if number == 2:
            break
    return x * next(numbers)


@pytest.mark.parametrize("function", [counters, a_bound_that_moves, counts_without_end, leaves_the_rest_of_an_iterator])
def test_a_loop_on_counters_makes_the_trips_that_python_does(captures, function):
    captures(function, frames(lengths=(6, 0, 1, 2, 3, 4, 5, 13)))
