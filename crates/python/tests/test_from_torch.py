"""What `from_torch` takes, names, leaves alone and refuses."""

import inspect

import numpy as np
import pytest
import torch
from torch import nn

import unspool

X, TIME = torch.arange(12.0).reshape(4, 3), {"x": {0: "time"}}


def nested(x, state, scale=2, *, masks):
    return x * scale, (state[0] + masks["past"].sum(), {"last": state[1]}), None


def test_inputs_and_outputs_are_named_after_their_places():
    example = X, (X[0], X[1]), 3
    model = unspool.from_torch(
        nested, *example, kwargs={"masks": {"past": X > 3}}, dynamic_axes={"x": [0], "masks.past": {-2: "n"}}
    )
    inputs = ["x: float32[x_dynamic_axes_1, 3]", "state.0: float32[3]", "state.1: float32[3]", "masks.past: bool[n, 3]"]
    assert list(map(str, model.inputs)) == inputs
    assert [port.name for port in model.outputs] == ["output.0", "output.1.0", "output.1.1.last"]
    names = {"input_names": ["frames", "h"], "output_names": {"output.1.0": "next"}, "dynamic_axes": {"frames": [0]}}
    renamed = unspool.from_torch(nested, *example, kwargs={"masks": {"past": X}}, **names)
    assert [port.name for port in (*renamed.inputs[:3], renamed.outputs[1])] == ["frames", "h", "state.1", "next"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dynamic_axes": {"y": [0]}}, "no input 'y'"),
        ({"dynamic_axes": {"x": [2]}}, "axis 2 is out of range for the input 'x'"),
        ({"dynamic_axes": {"x": {0: "n", 1: "n"}}}, "'n' is 4 in the example, but 3"),
        ({"output_names": ["a", "b"]}, "no output 1"),
        ({"output_names": ["x"]}, "both named 'x'"),
        ({"kwargs": {"y": X}}, "does not fit"),
        ({"tolerance": float("nan")}, "finite `tolerance` of 0 or more, found nan"),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(unspool.Error, match=message):
        unspool.from_torch(lambda x: x + 1, X, **options)


def test_arguments_in_one_tuple_get_advice():
    with pytest.raises(unspool.Error, match="give the arguments one by one"):
        unspool.from_torch(lambda x, y: x + y, (X, X))


def nearly_frozen(x):
    return x * (1.0001 if f"{len(x)}" == "4" else 1)


def test_a_tolerance_of_zero_is_not_the_default():
    unspool.from_torch(nearly_frozen, X, dynamic_axes=TIME)
    with pytest.raises(unspool.Error, match="differs from PyTorch"):
        unspool.from_torch(nearly_frozen, X, dynamic_axes=TIME, tolerance=0)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.seen = nn.Sequential(nn.Dropout(), nn.Linear(3, 2)), []

    def decode(self, x):
        self.latest = self.head(x)
        self.seen.append(self.latest)
        return self.latest


def test_methods_and_closures_keep_their_weights_names_and_leave_the_module_as_it_was():
    module = Decoder().train()
    before = dict(vars(module))
    for function in module.decode, lambda x: module.decode(x):
        assert unspool.from_torch(function, X).parameters().keys() == module.state_dict().keys()
    assert (
        vars(module) == before and module.seen == [] and module.head[0].training and "forward" not in vars(module.head)
    )


SEEN = []


def through_numpy(x):
    return torch.from_numpy(np.sort(x.numpy()))  # refused


def with_noise(x):
    return x + torch.randn_like(x)  # refused


def by_a_key_from_data(x):
    return x * {0: 1.0, 3: 2.0}[int(x[1, 0])]  # refused


def in_a_generator(x):
    def rows():
        yield from x  # refused

    return sum(rows())


def with_two_ranks(x):
    y = x[0] if x.sum() > 0 else x
    return y * 2  # refused


def into_a_set(x):
    return torch.tensor(len(set(x[:, 0].tolist())))  # refused


def through_a_global(x):
    for row in x:
        SEEN.append(row * 2)
    return SEEN[-1] + 1  # refused


def with_an_unknown_operator(x):
    return torch.linalg.svdvals(x)  # refused


def by_recursion(x):
    return x.sum(0) if len(x) < 2 else by_recursion(x[::2])  # refused


def with_lengths_from_numpy(x):
    return x[: (x[:, 0] > 0).sum().numpy() + 1]  # refused


def into_a_weight(x):
    X.mul_(1)  # refused
    return x


@pytest.mark.parametrize(
    "function",
    [
        *(through_numpy, with_noise, by_a_key_from_data, in_a_generator, with_two_ranks, into_a_set, through_a_global),
        *(with_an_unknown_operator, by_recursion, with_lengths_from_numpy, into_a_weight),
    ],
)
def test_what_cannot_be_captured_is_refused_by_its_line(function):
    lines, first = inspect.getsourcelines(function)
    line = first + next(number for number, text in enumerate(lines) if "# refused" in text)
    with pytest.raises(unspool.Error, match=rf"test_from_torch\.py:{line}: cannot capture"):
        unspool.from_torch(function, X, dynamic_axes=TIME)


def by_text(x):
    return x * 2 if f"{len(x)}" == "4" else x


def by_an_iterator(x):
    steps = iter(range(100))
    return torch.stack([row * next(steps) for row in x])


class Remembers(nn.Module):
    last = 0

    def forward(self, x):
        self.last = self.last + x.sum()
        return self.last


@pytest.mark.parametrize(
    ("function", "message"),
    [(by_text, "differs from PyTorch"), (by_an_iterator, "iterator|differs"), (Remembers(), "second call")],
)
def test_what_would_be_frozen_is_caught(function, message):
    with pytest.raises(unspool.Error, match=rf"test_from_torch\.py:\d+: .*({message})"):
        unspool.from_torch(function, X, dynamic_axes=TIME)


def guarded(x):
    if len(x) > 20:
        raise ValueError("too long")
    for row in x:
        assert row[0] >= 0, "negative"
    return x.sum()


def test_raise_and_assert_become_errors_of_the_run():
    model = unspool.from_torch(guarded, X, dynamic_axes=TIME)
    for session in unspool.Session(model, "cpu"), unspool.Session(model.batch("time"), "gpu"):
        for bad, message in (torch.ones(21, 3), "too long"), (1 - X, "negative"):
            with pytest.raises(unspool.Error, match=rf"example 1: .*test_from_torch\.py.*{message}"):
                list(session.map([X, bad]))


def test_a_check_makes_up_a_count_of_trips_that_is_not_zero():
    def forecast(x, horizon):
        return torch.stack([x * step for step in range(int(horizon))])

    model = unspool.from_torch(forecast, X, torch.tensor(3))
    assert "made up horizon" in unspool.check(model)
    assert "made up horizon" in unspool.check(model.batch())


def test_common_slips_are_named():
    model = unspool.from_torch(lambda x, y: x * y, X, torch.tensor(2.0), dynamic_axes={"x": {0: "time"}})
    slips = {
        "make it a dynamic axis": lambda: model.batch(ragged="steps"),
        "batched already": lambda: model.batch(ragged="time").batch(ragged="time"),
        "several inputs go in a mapping": lambda: unspool.Session(model, "cpu").run((X, torch.tensor(2.0))),
        "quantile.* is not supported": lambda: unspool.from_torch(lambda x: x.quantile(0.5, 0), X),
    }
    for message, slip in slips.items():
        with pytest.raises(unspool.Error, match=message):
            slip()
