"""Recurrent layers, which stay whole, their cells, and packed sequences."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from .. import sizes
from ..graph import Value, graph
from ..tensor import Tensor, emit_several, value_of
from .layers import linear
from .rules import RULES, lowers

# ONNX's operator for each of PyTorch's modes, and the order in which it wants the gates.
CELLS = {"LSTM": ("LSTM", [0, 3, 1, 2]), "GRU": ("GRU", [1, 0, 2]), "RNN_TANH": ("RNN", [0]), "RNN_RELU": ("RNN", [0])}

# The padded batch and the lengths behind a packed sequence's `data`. What reads these leaves the packing dead code.
_padded: weakref.WeakKeyDictionary[Value, tuple[Tensor, Tensor]] = weakref.WeakKeyDictionary()


def _layer(mode: str, x: Tensor, state: list[Tensor], passes: Sequence[Sequence[Tensor]], lengths: Any) -> list[Tensor]:
    """One layer. Each of its passes has its two matrices, then any biases, then any projection."""
    op, order = CELLS[mode]

    def gates(weight: Tensor) -> Tensor:
        return weight.unflatten(0, [len(order), -1])[order].flatten(0, 1) if len(order) > 1 else weight

    matrices = [torch.stack([gates(weights[at]) for weights in passes]) for at in (0, 1)]
    has_bias = len(passes[0]) in (4, 5)
    has_projection = len(passes[0]) in (3, 5)
    bias = torch.stack([torch.cat([gates(own[2]), gates(own[3])]) for own in passes]) if has_bias else None
    inputs = [x, *matrices, bias, lengths, *state]
    if has_projection:
        op, inputs = "unspool.LSTM", [*inputs, None, torch.stack([weights[-1] for weights in passes])]
    attributes: dict[str, Any] = {"direction": "bidirectional" if len(passes) == 2 else "forward"}
    if mode == "GRU":
        attributes["linear_before_reset"] = 1
    elif mode == "RNN_RELU":
        attributes["activations"] = ["Relu"] * len(passes)
    # ONNX's result is [time, directions, batch, size].
    steps = x.shape[0], len(passes), x.shape[1], state[0].shape[2]
    types = [(x.dtype, shape) for shape in (steps, *(part.shape for part in state))]
    y, *last = emit_several(op, inputs, types, **attributes)
    return [y.transpose(1, 2).flatten(2), *last]


def _stack(mode: str, x: Tensor, state: Any, weights: Sequence[Tensor], layers: int, both: bool, lengths: Any) -> Any:
    """All layers, with time first. Gives the output, and then the parts of the last state."""
    directions = 2 if both else 1
    parts = list(state) if mode == "LSTM" else [state]
    finals = []
    each = len(weights) // (layers * directions)
    passes = [weights[first : first + each] for first in range(0, len(weights), each)]
    for first in range(0, len(passes), directions):
        own = slice(first, first + directions)
        x, *last = _layer(mode, x, [part[own] for part in parts], passes[own], lengths)
        finals.append(last)
    return x, *(torch.cat(part) for part in zip(*finals, strict=True))


def padded_layers(mode: str, x: Tensor, state: Any, weights: Sequence[Tensor], *options: Any) -> Any:
    _has_biases, layers, _dropout, _is_training, both, batch_first = options
    y, *last = _stack(mode, x.transpose(0, 1) if batch_first else x, state, weights, layers, both, None)
    return y.transpose(0, 1) if batch_first else y, *last


RULES.update({f"{mode.lower()}.input": functools.partial(padded_layers, mode) for mode in CELLS})


def packed_layers(module: nn.RNNBase, input: PackedSequence, hx: Any = None) -> tuple[PackedSequence, Any]:
    """A recurrent module's `forward` for a packed sequence."""
    x, lengths = _unpacked(input)
    if hx is None:
        first = module.num_layers * (1 + module.bidirectional), x.shape[1]
        h, c = (x.new_zeros(*first, size) for size in (module.proj_size or module.hidden_size, module.hidden_size))
        hx = (h, c) if module.mode == "LSTM" else h
    weights = [getattr(module, name) for name in module._flat_weights_names]
    y, *last = _stack(module.mode, x, hx, weights, module.num_layers, module.bidirectional, lengths)
    return _packed(y, lengths, input.sorted_indices), tuple(last) if module.mode == "LSTM" else last[0]


def _packed(x: Tensor, lengths: Tensor, order: Tensor | None) -> PackedSequence:
    is_real = torch.arange(lengths.max().item())[:, None] < (lengths if order is None else lengths[order])
    data = (x if order is None else x[:, order])[: is_real.shape[0]][is_real.nonzero().unbind(1)]
    _padded[value_of(data)] = x.clone(), lengths.clone()
    return PackedSequence._make([data, is_real.sum(1), order, None if order is None else order.argsort()])


def _unpacked(sequence: PackedSequence) -> tuple[Tensor, Tensor]:
    """The batch with time first and any padding, and its lengths, both in the user's order."""
    if value_of(sequence.data) in _padded:
        return _padded[value_of(sequence.data)]
    counts, order = sequence.batch_sizes, sequence.unsorted_indices
    places = torch.arange(counts[0].item()) if order is None else order
    is_real = places < counts[:, None]
    return sequence.data[((counts.cumsum(0) - counts)[:, None] + places) * is_real], is_real.sum(0)


def pack_padded_sequence(input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True) -> Any:
    lengths = torch.as_tensor(lengths).long()
    graph().require(value_of(lengths > 0), "the length of a packed sequence must be positive")
    if enforce_sorted:
        graph().require(value_of(lengths[:-1] >= lengths[1:]), "the lengths must be sorted in decreasing order")
    order = None if enforce_sorted else lengths.argsort(descending=True)
    return _packed(input.transpose(0, 1) if batch_first else input, lengths, order)


def pad_packed_sequence(
    sequence: PackedSequence, batch_first: bool = False, padding_value: float = 0.0, total_length: Any = None
) -> tuple[Tensor, Tensor]:
    x, lengths = _unpacked(sequence)
    longest = lengths.max().item()
    steps = sizes.greatest(longest, 0) if total_length is None else total_length
    sizes.require(longest <= steps, "`total_length` is shorter than a sequence")
    x = nn.functional.pad(x, [0, 0] * (x.ndim - 1) + [0, sizes.greatest(steps - x.shape[0], 0)]).narrow(0, 0, steps)
    is_real = torch.arange(steps)[:, None] < lengths
    x = x.masked_fill(~is_real[(..., *[None] * (x.ndim - 2))], padding_value)
    return x.transpose(0, 1) if batch_first else x, lengths.clone()


@lowers("lstm_cell")
def lstm_cell(x: Tensor, state: Any, w_x: Tensor, w_h: Tensor, b_x: Any = None, b_h: Any = None) -> Any:
    admit, keep, candidate, show = (linear(x, w_x, b_x) + linear(state[0], w_h, b_h)).chunk(4, -1)
    c = keep.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
    return show.sigmoid() * c.tanh(), c


@lowers("gru_cell")
def gru_cell(x: Tensor, h: Tensor, w_x: Tensor, w_h: Tensor, b_x: Any = None, b_h: Any = None) -> Tensor:
    given, held = linear(x, w_x, b_x).chunk(3, -1), linear(h, w_h, b_h).chunk(3, -1)
    reset, keep = (given[0] + held[0]).sigmoid(), (given[1] + held[1]).sigmoid()
    candidate = (given[2] + reset * held[2]).tanh()
    return candidate + keep * (h - candidate)


def plain_cell(function: Any, x: Tensor, h: Tensor, w_x: Tensor, w_h: Tensor, b_x: Any = None, b_h: Any = None) -> Any:
    return function(linear(x, w_x, b_x) + linear(h, w_h, b_h))


RULES["rnn_tanh_cell"] = functools.partial(plain_cell, torch.tanh)
RULES["rnn_relu_cell"] = functools.partial(plain_cell, torch.relu)
