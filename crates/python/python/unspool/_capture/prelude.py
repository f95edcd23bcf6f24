"""Functions of Python and PyTorch that are written in C or that look into lists, in plain Python.

These are rewritten as the user's own code is, so their branches and loops may depend on data.
"""

import heapq
import itertools
import math
import operator
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.utils import rnn


def is_less(a: Any, b: Any) -> Any:
    if not isinstance(a, list | tuple):
        return bool(a < b)
    for x, y in zip(a, b, strict=False):
        # Python comes to such items only after a tie, so they are an error of the run.
        if not _can_be_compared(x):
            raise TypeError("after a tie, the next items cannot be compared")
        if x != y:
            return is_less(x, y)
    return len(a) < len(b)


def _can_be_compared(thing: Any) -> Any:
    if isinstance(thing, torch.Tensor):
        return thing.numel() == 1
    return isinstance(thing, int | float | list | tuple) or isinstance(type(thing).__lt__, types.FunctionType)


def stable_order(keys: list[Any], count: Any, reverse: bool) -> Any:
    """The positions of the keys in sorted order, by comparing each pair."""
    ranks = torch.zeros(count, dtype=torch.long)
    for later in range(count):
        for earlier in range(later):
            overtakes = is_less(keys[earlier], keys[later]) if reverse else is_less(keys[later], keys[earlier])
            ranks[earlier if overtakes else later] += 1
    return ranks.argsort()


def _index(items: list[Any], wanted: Any) -> Any:
    for position, item in enumerate(items):
        if item is wanted or item == wanted:
            return position
    raise ValueError("the item is not in the list")


def _remove(items: list[Any], wanted: Any) -> None:
    items.pop(_index(items, wanted))


def _count(items: list[Any], wanted: Any) -> Any:
    return sum(bool(item is wanted or item == wanted) for item in items)


def _largest(n: Any, iterable: Any, key: Any = None) -> Any:
    return sorted(iterable, key=key, reverse=True)[:n]


def _smallest(n: Any, iterable: Any, key: Any = None) -> Any:
    return sorted(iterable, key=key)[:n]


def _filter(keeps: Any, items: Any) -> Any:
    return (item for item in items if (item if keeps is None else keeps(item)))


def _flattened(lists: Any) -> Any:
    return (item for items in lists for item in items)


def _chain(*lists: Any) -> Any:
    return _flattened(lists)


def _pairwise(items: Any) -> Any:
    items = list(items)
    return [(items[at], items[at + 1]) for at in range(len(items) - 1)]


def _accumulate(items: Any, func: Callable[[Any, Any], Any] = operator.add, *, initial: Any = None) -> Any:
    items = list(items)
    if initial is None:
        initial, items = items[0], items[1:]
    totals = [initial]
    for item in items:
        totals.append(func(totals[-1], item))
    return totals


def _product(items: Any, *, start: Any = 1) -> Any:
    for item in items:
        start = start * item
    return start


def _bit_length(number: Any) -> Any:
    return (2 ** torch.arange(63) <= abs(number)).sum().item()


def _pad_sequence(
    sequences: Any, batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Any:
    longest = max(len(x) for x in sequences)
    padded = []
    for x in sequences:
        margins = [0, longest - len(x)] if padding_side == "right" else [longest - len(x), 0]
        padded.append(nn.functional.pad(x, [0, 0] * (x.ndim - 1) + margins, value=padding_value))
    return torch.stack(padded, 0 if batch_first else 1)


def _unpad_sequence(padded_sequences: Any, lengths: Any, batch_first: bool = False) -> Any:
    rows = padded_sequences if batch_first else padded_sequences.transpose(0, 1)
    return [row[:length] for row, length in zip(rows, lengths, strict=True)]


# What takes the place of a function, if its arguments hold anything that only the run knows.
FUNCTIONS: dict[Any, Callable[..., Any]] = {
    filter: _filter,
    heapq.nlargest: _largest,
    heapq.nsmallest: _smallest,
    itertools.accumulate: _accumulate,
    itertools.chain: _chain,
    itertools.chain.from_iterable: _flattened,
    itertools.pairwise: _pairwise,
    math.prod: _product,
    rnn.pad_sequence: _pad_sequence,
    rnn.unpad_sequence: _unpad_sequence,
    torch.SymInt.bit_length: _bit_length,
}
SEARCHES: dict[str, Callable[..., Any]] = {"index": _index, "remove": _remove, "count": _count}
