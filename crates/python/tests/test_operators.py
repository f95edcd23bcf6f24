"""Capturing PyTorch's functions and layers on an axis of any length, and Python's own operations."""

import collections
import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import frames
from torch import nn

W = torch.linspace(-1, 1, 36).reshape(6, 6).sin()

# Each takes `[time, 6]`, and gives many results, so that few captures cover much.
FUNCTIONS = {
    "activations": lambda x: [
        f(x)
        for f in (F.elu, F.selu, F.celu, F.gelu, F.silu, F.mish, F.hardswish, F.hardsigmoid, F.hardtanh, F.relu6)
        + (F.leaky_relu, F.softsign, F.tanhshrink, F.softshrink, F.logsigmoid, F.glu, torch.erfc, torch.special.expit)
    ],
    "arithmetic": lambda x: (
        *(1 - x, 2 / x, 2**x, x.abs() ** 0.3, x // 0.7, x % 0.7, x.fmod(0.7), x.trunc(), x.frac(), x.expm1()),
        *(x.abs().log1p(), torch.logaddexp(x, x.flip(0)), x.addcmul(x, x, value=2), x.clamp(x[0], x[0] + 1)),
        *(x.log().nan_to_num(), x.sigmoid().logit(), torch.xlogy(x, x.abs()), x.atan(), x.round(decimals=1)),
    ),
    "integers": lambda x: (
        *((x * 9).long() // 4, (x * 9).int() % -4, (x * 9).long() / 2, (x > 0) + (x > 1), (x > 0) * 2.5),
        *((x > 0) ^ (x < 1), (x > 0).sum(), (x > 0).cumsum(0), F.one_hot(x.argmax(1), 6), x.half().double()),
    ),
    "reductions": lambda x: (
        *(x.mean(0), x.std(0, unbiased=False), x.var(), x.amax((0, 1)), x.min(0), x.argmin(), x.prod(1), x.norm(dim=0)),
        *(x.norm(1), (x > 1).any(0), x.cumprod(0), x.cummax(0), x.sort(0), x.topk(min(2, len(x)), 0, False)),
        *(
            torch.var_mean(x, 1),
            F.normalize(x, dim=0),
            F.cosine_similarity(x, x[:1]),
            F.softmin(x, 0),
            x.aminmax(dim=0),
        ),
    ),
    "shapes": lambda x: (
        *(x.T, x.mT, x.movedim(0, 1), x.roll(2, 0), x.repeat(2, 1), x.tile(2), x.repeat_interleave(2, 0), x.ravel()),
        *(
            x.unflatten(1, (2, 3)),
            x.tensor_split(2, 1),
            torch.hstack([x, x]),
            torch.vstack([x, x[0]]),
            x.unfold(1, 3, 2),
        ),
        *(x[::2], x[-2:], x[1:-1], x[: len(x) // 2], x[None, ..., None], x.narrow(0, len(x) - 1, 1), x.diff(dim=0)),
        *((x @ x.T).tril(-1), (x @ x.T).diagonal(), torch.diag(x[:, 0]), torch.diag_embed(x), torch.atleast_3d(x)),
    ),
    "indexing": lambda x: (
        *(x[:, [4, 0]], x[torch.arange(len(x)), x.argmax(1)], x.view(-1, 2, 3)[[0, -1], :, [2, 1]], x[x[:, 0] > 0]),
        *(x.gather(0, x.argsort(0)), x.take_along_dim(x.argmax(1, True), 1), x.scatter(1, x.argmax(1, True), 9.0)),
        *(torch.zeros(6, 6).index_add(0, x.argmax(1), x), x.masked_select(x > 1), torch.where(x > 1)),
        *(x.index_fill(1, torch.tensor([1]), 3.0), torch.zeros(6).scatter_reduce(0, x.argmax(1), x[:, 0], "amax")),
        *(
            torch.bucketize(x, W[0].sort()[0]),
            torch.searchsorted(x[:, 0].sort()[0], W[0]),
            torch.isin(x.argmax(1), torch.tensor([1, 2])),
        ),
    ),
    "products": lambda x: (
        *(x @ W, x @ W[0], torch.outer(x[:, 0], W[0]), torch.addmm(W[0], x, W, beta=2), torch.tensordot(x, W, 1)),
        *(
            torch.einsum("...i,...i", x, x),
            F.bilinear(x, x, W.expand(2, 6, 6)),
            torch.cdist(x, W),
            torch.trace(x.T @ x),
        ),
        *(
            F.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=True),
            x @ torch.linalg.inv(W + torch.eye(6)),
        ),
        *(F.cross_entropy(x, x.argmin(1)), F.mse_loss(x, x * 2), F.pairwise_distance(x, x.flip(0))),
    ),
    "factories": lambda x: (
        *(torch.arange(len(x), 0, -2), torch.arange(0, len(x), 0.5), torch.linspace(0, 1, len(x)), torch.eye(len(x))),
        *(x.new_full((len(x), 2), len(x)), torch.tensor([len(x), 2]), torch.as_tensor(x.shape), x.new_tensor(len(x))),
        *(torch.meshgrid(x[:, 0], W[0], indexing="ij"), torch.zeros((x[:, 0] > 0).sum(), 2), torch.hann_window(6) * x),
    ),
    "numbers": lambda x: (
        *(x / math.sqrt(len(x)), x * len(x) ** -0.5, math.ceil(len(x) / 4), -len(x) // 4, -len(x) % 4, x.numel()),
        *(max(len(x), 4), abs(3 - len(x)), math.log(len(x) + 1), round(len(x) / 2), 2 ** len(x), divmod(len(x), 4)),
        *(
            1 < len(x) <= 6,
            x.shape == (6, 6),
            isinstance(len(x), int),
            sum(row.max() > 1 for row in x),
            float(len(x) > 2),
        ),
    ),
    "bits and counts": lambda x: (
        *((x * 9).long() & -3, (x * 9).int() | 4, ~(x * 9).long() ^ x.argmax(), (x * 99).long() >> 2),
        *(
            len(x).bit_length(),
            1 << len(x),
            2 ** math.ceil(math.log2(8 * len(x))),
            int(np.ceil(len(x) / 2)),
            torch.bincount(x.argmax(1), minlength=3),
            x.median(),
            x.median(0),
        ),
        *(x.argmax(1).unique(return_inverse=True, return_counts=True), x.kthvalue(2, 1, True)),
    ),
    "bags": lambda x: [
        F.embedding_bag(x.argmax(1), W, torch.tensor([0, 1, 1]), mode=mode, padding_idx=2)
        for mode in ("sum", "mean", "max")
    ],
    "equations": lambda x: (
        *(
            torch.linalg.solve(W + torch.eye(6).flip(0) * (4 + x[0, 0].tanh()), x.T),
            torch.inverse(x.T @ x + 9 * torch.eye(6)),
        ),
        *(torch.linalg.cholesky(x.T @ x + torch.eye(6)), torch.linalg.solve(3 * torch.eye(6) + W * x[0].tanh(), x[0])),
        torch.linalg.solve_triangular(W * x[0], x, upper=False, left=False, unitriangular=True),
    ),
    "padding": lambda x: (
        *(F.pad(x, (1, 2, 3, 0), value=2), F.pad(x, (0, 0, 1, -1)), F.pad(x.T, (2, 1), "replicate")),
        *(F.pad(x, (2, 2), "reflect"), F.pad(x, (0, 0, 0, -len(x) % 4)), F.pad(x[None], (1, 1), "circular")),
    ),
    "windows": lambda x: (
        *(F.max_pool1d(x.T, 2, ceil_mode=True), F.avg_pool1d(x.T, 3, 2, 1), F.adaptive_avg_pool1d(x.T, 4)),
        *(
            F.adaptive_max_pool1d(x.T, 1),
            F.conv_transpose1d(x.T, W.view(6, 2, 3), stride=2),
            F.conv1d(x.T, W.view(3, 6, 2), padding="same"),
        ),
        *(
            F.max_pool1d(x.T, x.size(0)),
            F.avg_pool2d(x[None], (len(x), 2)),
            x.flatten().as_strided((len(x), 2), (5, 1)),
        ),
        F.fold(F.unfold(x[None, None], (3, 2), padding=(2, 0), stride=2), x.shape, (3, 2), padding=(2, 0), stride=2),
        *(F.interpolate(x.T[None], scale_factor=2), F.interpolate(x.T[None], size=5, mode="linear")),
        *(
            F.interpolate(x[None, None], scale_factor=2.0, mode="bilinear", align_corners=True),
            F.unfold(x[None, None], (1, 3)),
        ),
    ),
}


@pytest.mark.parametrize("family", FUNCTIONS)
def test_functions(captures, family):
    captures(FUNCTIONS[family], frames())


def writes(x):
    y = x.clone()
    first, column, flat, copied = y[0], y[:, 1], y.view(-1), y.t().contiguous()
    y += 1
    first.mul_(2)
    column[::2] = -1
    flat[-1] = 7
    y.t()[2].zero_()
    y[y > 2] = 2
    y[:, [3, 5]] *= 3
    y[-1:, 4] += x[0, 0]
    y.chunk(2, 1)[1].clamp_(max=4)
    y[x[:, 0] > 0] = x[x[:, 0] > 0] * 2
    torch.add(y[:, 0], 1, out=y[:, 2])
    square = x @ x.T
    square.fill_diagonal_(0)
    copied += 100
    x.relu_()
    return y, first, column, copied, square, x


def test_writes_reach_every_view(captures):
    # With one row, PyTorch takes the transpose for contiguous, and does not copy it.
    captures(writes, frames(lengths=(6, 2, 13, 3)), gpu=True)


def returns_early(x):
    if len(x) == 1:
        return x[0], -1
    found = None
    for t, row in enumerate(x):
        if row.max() > 1.8:
            found = t
            break
    if found is None:
        return x.mean(0), len(x)
    return x[found], found


def writes_in_branches(x):
    y, parts = torch.zeros_like(x), [x[0]]
    if x.sum() > 0:
        y[0] = 1
        parts.append(x[-1])
    elif not (len(x) > 2 and x[2, 0] > 0):
        y -= x
    return y, torch.stack(parts)


def fills_a_list(x):
    rows = [None] * len(x)
    for t in range(len(x) - 1, -1, -1):
        rows[t] = x[t] if t == len(x) - 1 else x[t] + rows[t + 1]
    return torch.stack(rows)


def grows_tuples_and_tensors(x):
    past, joined = (), torch.tensor([])
    for row in x:
        past = past + (row * len(past),)
        joined = torch.cat([joined, row[None]])
    return torch.stack(past, -1), joined


def gathers_pairs(x):
    pairs = [(row.min(), row.argmax()) for row in x]
    least, places = zip(*pairs, strict=True)
    return torch.stack(least), torch.stack(places)


def searches_lists(x):
    tags = x.argmax(1).tolist()
    ranked = sorted((tag, -t) for t, tag in enumerate(tags))
    rest = [*tags, 0]
    rest.remove(max(tags))
    del rest[len(rest) // 2]
    first = next((t for t, tag in enumerate(tags) if tag > 3), -1)
    totals = list(itertools.accumulate(filter(None, [1, *tags])))
    return torch.tensor(ranked), tags.index(min(tags)), tags.count(tags[0]), torch.tensor([0, *rest]), first, totals


def fills_dicts(x):
    rows, marks = collections.defaultdict(list), {}
    for t, row in enumerate(x):
        rows["all"].append(row)
        if row[0] > 0.5 and "first" not in marks:
            marks["first"] = t
        if row[1] > 1:
            marks["last"] = t
    return torch.stack(rows["all"]), marks.get("first", -1), marks.setdefault("last", 9), bool(marks)


def pads_pieces(x):
    return nn.utils.rnn.pad_sequence([x[: t + 1] for t in range(len(x))], batch_first=True)


@pytest.mark.parametrize(
    "function",
    [
        returns_early,
        writes_in_branches,
        fills_a_list,
        grows_tuples_and_tensors,
        gathers_pairs,
        searches_lists,
        fills_dicts,
        pads_pieces,
    ],
)
def test_python(captures, function):
    captures(function, frames(lengths=(6, 1, 13, 3, 2, 4, 5)))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(18))

    def forward(self, x):
        x = torch.stack([self.experts[row[:3].argmax()](row) for row in x])
        for i in range(len(self.layers)):
            x = x + self.layers[i](x).tanh()
            if x.abs().max() > 6:
                break
        return x


def test_modules_chosen_by_data(captures):
    captures(Experts(), frames())


class Crnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(
            *(nn.Conv2d(1, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d((2, 1), ceil_mode=True)),
            *(nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, (3, 1), padding=(2, 0), dilation=2)), nn.PReLU(4)),
            *(nn.Dropout2d(), nn.InstanceNorm2d(4, affine=True), nn.AdaptiveAvgPool2d((None, 2))),
        )
        self.front[1].running_var.uniform_(1, 2)
        self.encoder, self.rnn = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), nn.GRU(8, 5, batch_first=True)

    def forward(self, x):
        assert x.dim() == 2 and x.size(0) > 0, f"expected frames, found {x.shape}"
        y = self.front(x[None, None])
        b, c, t, f = y.size()
        return self.rnn(self.encoder(y.transpose(1, 2).contiguous().view(b, t, c * f)))[0]


class Spectrogram(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(12))
        self.conv = nn.Conv1d(9, 4, 3, padding=1)

    def forward(self, x):
        spectrum = torch.stft(x.flatten(), 16, 4, 12, self.window, return_complex=True)
        framed = torch.fft.rfft(x.flatten().unfold(0, 12, 6) * self.window)
        again = torch.istft(spectrum * spectrum.abs().sigmoid(), 16, 4, 12, self.window, length=x.numel())
        return self.conv(spectrum.abs().pow(2).clamp(min=1e-5).log10()), framed.real**2 + framed.imag**2, again


class ComplexRecurrence(nn.Module):
    def __init__(self):
        super().__init__()
        self.decay, self.turn = nn.Parameter(torch.rand(4)), nn.Parameter(torch.rand(4))
        self.into, self.out_of = nn.Parameter(torch.randn(4, 6, dtype=torch.cfloat)), nn.Parameter(torch.randn(3, 4, 2))

    def forward(self, x):
        factor, h, ys = torch.exp(-self.decay.exp() + 1j * self.turn), torch.zeros(4, dtype=torch.cfloat), []
        for row in x.to(torch.cfloat) @ self.into.T:
            h = factor * h + row
            ys.append(h)
        return (torch.stack(ys) @ torch.view_as_complex(self.out_of).conj().T).real


@pytest.mark.parametrize("make", [Crnn, Spectrogram, ComplexRecurrence])
def test_front_ends(captures, make):
    captures(make(), frames(lengths=(9, 2, 14, 5)), gpu=make is Crnn)
