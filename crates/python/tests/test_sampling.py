"""Capturing code that draws random numbers."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import unspool

COUNT = 4000
WEIGHTS = torch.tensor([1.0, 0.0, 3.0, 4.0])

# Each takes `[time]` zeros.
DRAWS = {
    "rand": lambda x: torch.rand(len(x)),
    "randn_like": lambda x: torch.randn_like(x),
    "randint": lambda x: torch.randint(-2, 3, x.shape),
    "normal": lambda x: torch.normal(x + 1, 2.0),
    "uniform_": lambda x: x.uniform_(-1, 3),
    "bernoulli": lambda x: torch.bernoulli(x + 0.3),
    "dropout": lambda x: F.dropout(x + 1, 0.25, training=True),
    "multinomial": lambda x: torch.multinomial(WEIGHTS + x[:, None], 2)[:, 1],
    "with replacement": lambda x: torch.multinomial(WEIGHTS, 4000, replacement=True) + x.sum().long(),
    "categorical": lambda x: torch.distributions.Categorical(WEIGHTS + x[:, None]).sample(),
    "gumbel_softmax": lambda x: F.gumbel_softmax((WEIGHTS + 1).log() + x[:, None])[:, 0],
}


@pytest.mark.parametrize("name", DRAWS)
def test_draws_are_distributed_as_pytorchs(name):
    model = unspool.from_torch(DRAWS[name], torch.zeros(5), dynamic_axes={"x": {0: "time"}}, sampling=True)
    own = np.sort(unspool.Session(model, "cpu").run(np.zeros(COUNT))["output"])
    peer = np.sort(DRAWS[name](torch.zeros(COUNT)).numpy())
    assert own.dtype == peer.dtype
    # The Kolmogorov-Smirnov distance, which chance makes this large once in 10,000 times.
    points = np.concatenate([own, peer]) + 1e-6
    assert np.abs(np.searchsorted(own, points) - np.searchsorted(peer, points)).max() / COUNT < 0.05


class Writer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.cell, self.head = nn.Embedding(9, 8), nn.GRUCell(8, 8), nn.Linear(8, 9)

    def forward(self, token):
        h, written = None, []
        while token != 0:
            h = self.cell(self.embed(token), h)
            token = torch.multinomial(self.head(h).softmax(-1), 1)[0]
            written.append(token)
        return torch.stack(written)


def test_a_sampling_decoder_draws_by_its_seed_alone_and_in_a_batch():
    with pytest.raises(unspool.Error, match=r"test_sampling\.py:\d+: .*multinomial.*`sampling=True`"):
        unspool.from_torch(Writer(), torch.tensor(1))
    model = unspool.from_torch(Writer(), torch.tensor(1), sampling=True)

    def texts(model, seed):
        return [tuple(one["output"]) for one in unspool.Session(model, "cpu", seed=seed).map([1] * 8)]

    assert texts(model, 1) == texts(model.batch(), 1) != texts(model, 2)
    assert len(set(texts(model, 1))) > 4 and all(text.index(0) == len(text) - 1 for text in texts(model, 1))
