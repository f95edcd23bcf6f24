"""PyTorch's random functions, all made of uniform numbers.

Draws cannot be compared with PyTorch's. So for the check, PyTorch and a second capture both get one fixed sequence in
their place, through these same rules.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .graph import EagerMode, Size, graph
from .origin import Refusal
from .tensor import Tensor, Traced, emit, value_of

# Gives float32 numbers from 0 up to 1, of a shape.
Noise = Callable[[Sequence[Size]], Tensor]

# The fixed sequence steps through the multiples of 1 / PRIME.
PRIME, STRIDE = 8191, 5063


def random_noise(shape: Sequence[Size]) -> Tensor:
    return emit("RandomUniformLike", [torch.zeros(shape, dtype=torch.float32)], torch.float32, shape)


def _sequence(start: Any, shape: Sequence[Size]) -> Tensor:
    places = start + torch.arange(math.prod(shape)).reshape(shape)
    return (places * STRIDE % PRIME + 0.5).float() / PRIME


def fixed_noise(shape: Sequence[Size]) -> Tensor:
    drawn = graph().drawn
    start = Traced(drawn.value)
    drawn.value = value_of(start + math.prod(shape))
    return _sequence(start, shape)


def _exponential(noise: Noise, shape: Sequence[Size]) -> Tensor:
    return (-(-noise(shape)).log1p()).clamp_min(1e-20)


def _normal(noise: Noise, shape: Sequence[Size]) -> Tensor:
    """By the Box-Muller transform."""
    return (2 * _exponential(noise, shape)).sqrt() * (2 * math.pi * noise(shape)).cos()


def _multinomial(noise: Noise, weights: Tensor, count: Size, replacement: bool = False, **_: Any) -> Tensor:
    """The classes race, each with an exponential time at the rate of its weight."""
    if not replacement:
        return (weights / _exponential(noise, weights.shape)).topk(count)[1]
    times = _exponential(noise, [*weights.shape[:-1], count, weights.shape[-1]])
    return (weights[..., None, :] / times).argmax(-1)


def _integers(noise: Noise, *arguments: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    high, shape = arguments[-2:]
    low = arguments[0] if len(arguments) == 3 else 0
    return ((noise(shape) * (high - low)).long().clamp_max(high - low - 1) + low).to(dtype or torch.int64)


def _around(noise: Noise, mean: Any, deviation: Any = 1, shape: Any = None, **_: Any) -> Tensor:
    return mean + deviation * _normal(noise, (mean + deviation).shape if shape is None else shape)


def _bernoulli(noise: Noise, x: Tensor, chance: Any = None, **_: Any) -> Tensor:
    return (noise(x.shape) < (x if chance is None else chance)).to(x.dtype)


def _dropout(noise: Noise, x: Tensor, chance: float, train: bool) -> Tensor:
    return x * (noise(x.shape) >= chance) / (1 - chance or 1)


_RULES: dict[str, Callable[..., Tensor]] = {
    "rand": lambda noise, shape, dtype=None, **_: noise(shape).to(dtype or torch.float32),
    "rand_like": lambda noise, x, dtype=None, **_: noise(x.shape).to(dtype or x.dtype),
    "randn": lambda noise, shape, dtype=None, **_: _normal(noise, shape).to(dtype or torch.float32),
    "randn_like": lambda noise, x, dtype=None, **_: _normal(noise, x.shape).to(dtype or x.dtype),
    "randint": _integers,
    "randperm": lambda noise, count, **_: noise([count]).argsort(stable=True),
    "normal": _around,
    "bernoulli": _bernoulli,
    "multinomial": _multinomial,
    "dropout": _dropout,
    "uniform_": lambda noise, x, low=0, high=1, **_: x.copy_(low + (high - low) * noise(x.shape)),
    "normal_": lambda noise, x, mean=0, deviation=1, **_: x.copy_(_around(noise, mean, deviation, x.shape)),
    "exponential_": lambda noise, x, rate=1, **_: x.copy_(_exponential(noise, x.shape) / rate),
    "bernoulli_": lambda noise, x, chance=0.5, **_: x.copy_(_bernoulli(noise, x, chance)),
}


def rule_for(op: Any, arguments: Sequence[Any], noise: Noise | None) -> Callable[..., Tensor] | None:
    """`None` unless the operator draws. With no noise that is refused."""
    name = op.overloadpacket.__name__
    # The other arguments of `dropout` are its chance and whether it is training.
    if name not in _RULES or (name == "dropout" and not all(arguments[1:])):
        return None
    if noise is None:
        advice = "pass it `training=self.training`, or " if name == "dropout" else ""
        raise Refusal(f"{op} draws random numbers; {advice}give from_torch `sampling=True` if that is meant")
    return functools.partial(_RULES[name], noise)


class FixedDraws(EagerMode):
    """Gives PyTorch itself the fixed sequence. Needs inference mode, in which `dropout` arrives whole."""

    def __init__(self) -> None:
        super().__init__()
        self.drawn = 0

    def _noise(self, shape: Sequence[int]) -> Tensor:
        start, self.drawn = self.drawn, self.drawn + math.prod(shape)
        return _sequence(start, shape)

    def __torch_dispatch__(self, op: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        return (rule_for(op, arguments, self._noise) or op)(*arguments, **keywords or {})
