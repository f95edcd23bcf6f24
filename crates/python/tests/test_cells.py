"""Capturing recurrent layers, cells and scans, as people write them."""

import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from conftest import frames, words
from torch import nn
from torch.nn.utils import rnn


class Tagger(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.embed, self.rnn, self.head = nn.Embedding(20, 6), layer, nn.LazyLinear(5)

    def forward(self, tokens):
        self.rnn.flatten_parameters()
        y, last = self.rnn(self.embed(tokens).unsqueeze(int(not self.rnn.batch_first)))
        return F.log_softmax(self.head(y.view(len(tokens), -1)), dim=1), last


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.LSTM(6, 8, 2, bidirectional=True, proj_size=3, dropout=0.3),
        lambda: nn.GRU(6, 8, 2, batch_first=True, bias=False),
        lambda: nn.RNN(6, 8, nonlinearity="relu", bidirectional=True),
    ],
)
def test_layers_stay_whole_and_weights_keep_their_names(captures, layer):
    module = Tagger(layer())
    module(**words()[0])
    model = captures(module, words(), gpu=True)
    assert "Loop" not in model.operators()
    assert model.parameters().keys() == module.state_dict().keys()


class StackedCells(nn.Module):
    def __init__(self):
        super().__init__()
        self.cells = nn.ModuleList([nn.LSTMCell(6, 8), nn.LSTMCell(8, 8)])

    def forward(self, x):
        h = [x.new_zeros(1, 8) for _ in self.cells]
        c = [torch.zeros_like(one) for one in h]
        outputs = []
        for step in x.split(1):
            for i, cell in enumerate(self.cells):
                h[i], c[i] = cell(step, (h[i], c[i]))
                step = h[i]
            outputs += [step]
        return torch.cat(outputs), torch.stack(h)


class StateStartsAsNone(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 8, batch_first=True)

    def forward(self, x):
        x, state, outputs = x[None], None, []
        for t in range(x.size(1)):
            y, state = self.lstm(x[:, t : t + 1], state)
            outputs.append(y.squeeze(1))
        return torch.stack(outputs, dim=1), state


class WritesBothWays(nn.Module):
    def __init__(self):
        super().__init__()
        self.ahead, self.back = nn.GRUCell(6, 4), nn.RNNCell(6, 4)

    def forward(self, x):
        steps, _ = x.shape
        out = torch.empty(steps, 8, device=x.device, dtype=x.dtype)
        h = g = torch.zeros(4)
        for t in range(steps):
            h = self.ahead(x[t], h)
            out[t, :4] = h
        for t in reversed(range(steps)):
            g = self.back(x[t], g)
            out[t][4:] = g
        return out


class State(NamedTuple):
    c: torch.Tensor
    n: torch.Tensor
    m: torch.Tensor


class MatrixMemory(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.gates, self.norm = nn.Linear(6, 24), nn.Linear(6, 4), nn.GroupNorm(2, 8)

    def step(self, q, k, v, i, f, state: State) -> tuple[torch.Tensor, State]:
        m = torch.max(F.logsigmoid(f) + state.m, i)
        i, f = torch.exp(i - m)[:, None], torch.exp(F.logsigmoid(f) + state.m - m)[:, None]
        c = f[..., None] * state.c + i[..., None] * torch.einsum("hi,hj->hij", v, k)
        n = f * state.n + i * k
        return (c @ q.unsqueeze(-1)).squeeze(-1) / (n * q).sum(-1, keepdim=True).abs().clamp(min=1), State(c, n, m)

    def forward(self, x):
        q, k, v = self.qkv(x).view(-1, 3, 2, 4).unbind(1)
        state: State = State(torch.zeros(2, 4, 4), torch.zeros(2, 4), torch.zeros(2))
        ys = []
        for inputs in zip(q, k / math.sqrt(4), v, *self.gates(x).chunk(2, dim=-1), strict=True):
            y, state = self.step(*inputs, state)
            ys.append(y.flatten())
        return self.norm(torch.stack(ys))


class SelectiveScan(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.conv = nn.Linear(6, 16), nn.Conv1d(8, 8, 4, groups=8, padding=3)
        self.select, self.dt, self.norm = nn.Linear(8, 2 + 6), nn.Linear(2, 8), nn.RMSNorm(6)
        self.a_log, self.d = nn.Parameter(torch.arange(1, 4.0).log().repeat(8, 1)), nn.Parameter(torch.ones(8))

    def forward(self, x):
        x = self.norm(x).unsqueeze(0)
        b, length, _ = x.shape
        u, gate = self.inner(x).split([8, 8], dim=-1)
        u = F.silu(self.conv(u.transpose(1, 2))[:, :, :length].transpose(1, 2))
        delta, into, out_of = torch.split(self.select(u), [2, 3, 3], -1)
        delta = F.softplus(self.dt(delta))
        decay = torch.exp(torch.einsum("bld,dn->bldn", delta, -torch.exp(self.a_log.float())))
        drive = torch.einsum("bld,bln,bld->bldn", delta, into, u)
        h, ys = torch.zeros((b, 8, 3), device=decay.device), []
        for i in range(length):
            h = decay[:, i] * h + drive[:, i]
            ys.append(torch.einsum("bdn,bn->bd", h, out_of[:, i, :]))
        return (torch.stack(ys, dim=1) + u * self.d) * F.silu(gate)


def chunked_scan(x):
    decay, h, chunks = torch.sigmoid(x), 0, []
    for start in range(0, len(x), 4):
        a, b = decay[start : start + 4], x[start : start + 4]
        through = a.log().cumsum(0).exp()
        y = through * (h + (b / through).cumsum(0))
        h = y[-1]
        chunks.append(y)
    return torch.cat(chunks, 0)


def doubling_scan(x):
    a, b, shift = x.sigmoid(), x.clone(), 1
    while shift < x.shape[0]:
        b[shift:] = b[shift:] + a[shift:] * b[:-shift]
        a = torch.cat([a[:shift], a[shift:] * a[:-shift]])
        shift *= 2
    return b


def log_space_scan(x):
    log_a, log_b = -F.softplus(x), -F.softplus(-x) + torch.where(x >= 0, (F.relu(x) + 0.5).log(), -F.softplus(-x))
    total = log_a.cumsum(dim=0)
    return (total + torch.logcumsumexp(log_b - total, dim=0)).exp()


def reads_its_own_list(x):
    hs = [torch.zeros(6)]
    for t, row in enumerate(x):
        hs.append(torch.tanh(row + hs[-1] + hs[t // 2]))
    return torch.stack(hs[1:]), torch.stack([h.sum() for h in hs[::-1]])


def reads_its_own_rows(x):
    h = x.new_zeros(x.size(0) + 1, 6)
    for t in range(1, x.size(0) + 1):
        h[t] = 0.9 * h[t - 1] + x[t - 1]
        h[t, 0] += 1
    return h[1:]


def delay_line(x):
    recent, total = deque([torch.zeros(6)] * 3, maxlen=3), torch.zeros(6)
    for row in x:
        total += recent[0] * row
        recent.append(row)
    return total / len(x), sum(recent)


@dataclass
class Cache:
    keys: torch.Tensor | None = None
    seen: int = 0


class KeepsStateInObjects(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(6, 6)

    def attend(self, row, cache, totals):
        cache.keys = row[None] if cache.keys is None else torch.cat([cache.keys, row[None]])
        cache.seen += 1
        totals["sum"] = totals["sum"] + row
        self.weights = (cache.keys @ self.mix(row) / math.sqrt(cache.seen)).softmax(0)
        return self.weights @ cache.keys

    @torch.no_grad()
    def forward(self, x):
        cache, totals = Cache(), {"sum": 0.0}
        return {"y": torch.stack([self.attend(row, cache, totals) for row in x]), "mean": totals["sum"] / cache.seen}


class Ponders(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.halt = nn.GRUCell(6, 8), nn.Linear(8, 1)

    def forward(self, x):
        h, counts = torch.zeros(8), []
        for row in x.unbind(0):
            budget, steps = 0.0, 0
            while budget < 0.99 and steps < 5:
                h = self.cell(row, h)
                budget += torch.sigmoid(self.halt(h) * 8).item()
                steps += 1
            counts.append(steps)
        return h, torch.tensor(counts)


class SkipsQuietSteps(nn.Module):
    def __init__(self):
        super().__init__()
        self.slow, self.fast = nn.GRUCell(6, 8), nn.GRUCell(6, 8)

    def forward(self, x):
        h, kept = None, []
        for t in range(len(x)):
            if x[t].norm() < 2 and t > 0:
                continue
            h = self.slow(x[t], h) if t % 3 == 0 else self.fast(x[t], h)
            kept.append(h)
        return torch.stack(kept)


class Kalman(nn.Module):
    def __init__(self):
        super().__init__()
        self.move, self.see = nn.Parameter(torch.randn(3, 3) * 0.3), nn.Parameter(torch.randn(2, 3))

    def forward(self, x):
        mean, spread, means = torch.zeros(3), torch.eye(3), []
        for seen in x[:, :2]:
            mean, spread = self.move @ mean, self.move @ spread @ self.move.T + 0.1 * torch.eye(3)
            gain = spread @ self.see.T @ torch.linalg.inv(self.see @ spread @ self.see.T + torch.eye(2))
            mean, spread = mean + gain @ (seen - self.see @ mean), spread - gain @ self.see @ spread
            means.append(mean)
        return torch.distributions.Normal(torch.stack(means), spread.diag().sqrt()).log_prob(x[:, :3])


class ShiftsItsFocus(nn.Module):
    """The filter of its convolution comes from the data, as in a neural Turing machine."""

    def __init__(self):
        super().__init__()
        self.__shift, self.kind = nn.Linear(6, 3), "circular"

    def forward(self, x):
        focus = torch.eye(5)[:1]
        for row in x:
            match self.kind:
                case "open" | None:
                    padded = F.pad(focus, (1, 1))
                case _:
                    padded = F.pad(focus, (1, 1), self.kind)
            focus = F.conv1d(padded, self.__shift(row).softmax(0).view(1, 1, 3))
        return focus


class Leaky(nn.GRUCell):
    def forward(self, x):
        h = torch.zeros(self.hidden_size)
        for row in x:
            h = torch.lerp(h, super().forward(row, h), 0.5)
        return h


MODULES = StackedCells, StateStartsAsNone, WritesBothWays, MatrixMemory, SelectiveScan, KeepsStateInObjects, Ponders


@pytest.mark.parametrize("make", [*MODULES, SkipsQuietSteps, Kalman, ShiftsItsFocus])
def test_cells(captures, make):
    captures(make(), frames(), gpu=make in (WritesBothWays, SelectiveScan, Ponders))


@pytest.mark.parametrize(
    "function", [chunked_scan, doubling_scan, log_space_scan, reads_its_own_list, reads_its_own_rows, delay_line]
)
def test_scans(captures, function):
    captures(function, frames())


def test_a_subclass_within_a_sequential(captures):
    captures(nn.Sequential(nn.Linear(6, 6), Leaky(6, 4), nn.Tanh()), [{"input": one["x"]} for one in frames()])


def test_a_long_loop_of_fixed_length_is_not_unrolled(captures):
    model = captures(WritesBothWays(), frames(lengths=(40, 40)), {"x": {}})
    assert model.operators()["Loop"] == 2


class Packs(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.first, self.second = nn.Embedding(20, 6), nn.LSTM(6, 4, 2, bidirectional=True), nn.GRU(8, 3)

    def forward(self, tokens, lengths):
        packed = rnn.pack_padded_sequence(self.embed(tokens), lengths.cpu(), batch_first=True, enforce_sorted=False)
        packed, (h, _) = self.first(packed)
        y, _ = rnn.pad_packed_sequence(self.second(packed)[0], batch_first=True, total_length=tokens.size(1))
        return y, torch.cat((h[-2], h[-1]), dim=1)


class SortsAndPacks(Packs):
    def forward(self, tokens, lengths):
        lengths, order = lengths.sort(0, descending=True)
        packed = rnn.pack_padded_sequence(self.embed(tokens[order]).transpose(0, 1), lengths.tolist())
        y, lengths = rnn.pad_packed_sequence(self.first(packed, (torch.ones(4, len(order), 4),) * 2)[0])
        mask = torch.arange(lengths.max())[:, None] < lengths
        return ((y * mask.unsqueeze(-1)).sum(0) / lengths[:, None])[order.argsort()]


class WorksOnPackedData(Packs):
    def forward(self, tokens, lengths):
        packed = rnn.pack_padded_sequence(tokens, lengths, batch_first=True, enforce_sorted=False)
        packed, _ = self.first(packed._replace(data=self.embed(packed.data)))
        doubled = rnn.PackedSequence(
            packed.data * 2, packed.batch_sizes, packed.sorted_indices, packed.unsorted_indices
        )
        return rnn.pad_packed_sequence(doubled, padding_value=7)[0], packed.batch_sizes


class PacksAList(Packs):
    def forward(self, tokens, lengths):
        sentences = [self.embed(row[:length]) for row, length in zip(tokens, lengths, strict=True)]
        packed, (h, _) = self.first(rnn.pack_sequence(sentences, enforce_sorted=False))
        again = rnn.pack_padded_sequence(self.embed(tokens), lengths.cpu().numpy(), True, False)
        return torch.stack([y.mean(0) for y in rnn.unpack_sequence(packed)]), h, self.first(again)[1]


@pytest.mark.parametrize("make", [Packs, SortsAndPacks, WorksOnPackedData, PacksAList])
def test_packed_sequences(captures, make):
    examples = [
        {"tokens": torch.randint(20, [len(n), 7]), "lengths": torch.tensor(n)} for n in ([4, 7, 2], [3], [1, 5, 6, 2])
    ]
    captures(
        make(), examples, {"tokens": {0: "rows", 1: "time"}, "lengths": {0: "rows"}}, batches=False, gpu=make is Packs
    )
