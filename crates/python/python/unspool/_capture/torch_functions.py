"""The functions and methods of PyTorch that cannot wait for the dispatcher.

They take or give Python lists, read a tensor's content, or do their work in C++ on plain sizes.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from . import complexes, lists, sizes
from .graph import Size, graph, untraced
from .lowering import factories, indexing, shapes, windows
from .origin import Refusal
from .proxies import NO_NUMPY, Integers, Proxy, Segment, has_segment, unwrapped
from .rewrite import is_prepared_for_segments
from .tensor import Complex, Tensor, Traced, alias_of, as_type, value_of

RESHAPING = "squeeze", "unsqueeze", "transpose", "t"
POOLS = {
    "max_pool1d": (torch.amax, 1),
    "max_pool2d": (torch.amax, 2),
    "avg_pool1d": (torch.mean, 1),
    "avg_pool2d": (torch.mean, 2),
}


def is_captured(data: Any) -> bool:
    """Whether nested lists hold anything but plain numbers."""
    if isinstance(data, list | tuple):
        return any(map(is_captured, data))
    return isinstance(data, (torch.Tensor, Segment, Proxy, *sizes.SYMBOLIC))


def _tensor(data: Any, dtype: torch.dtype | None = None, *_: Any, **__: Any) -> Tensor:
    if not is_captured(data):
        with untraced():
            real = torch.tensor(data, dtype=dtype)
        return Complex(*complexes.parts(real)) if real.dtype.is_complex else Traced(graph().constant(real))
    tensor = torch.full([], data, dtype=dtype) if isinstance(data, sizes.SYMBOLIC) else lists.to_tensor(data)
    return as_type(tensor, dtype or tensor.dtype)


def _as_tensor(data: Any, dtype: torch.dtype | None = None, *_: Any, **__: Any) -> Tensor:
    return data.to(dtype or data.dtype) if isinstance(data, torch.Tensor) else _tensor(data, dtype)


def _joining(function: Callable[..., Tensor], is_new: bool) -> Callable[..., Tensor]:
    def join(tensors: Sequence[Any], dim: int = 0, *, axis: int | None = None, **options: Any) -> Tensor:
        dim = dim if axis is None else axis
        return lists.join(tensors, dim, is_new) if has_segment(tensors) else function(tensors, dim, **options)

    return join


def _unbind(input: Tensor, dim: int = 0) -> tuple[Any, ...]:
    return tuple(lists.lazy(input.shape[dim], lambda at: input.select(dim, at)))


def _iterate(x: Tensor) -> Iterator[Any]:
    if not x.ndim:
        raise TypeError("iteration over a 0-d tensor")
    # Code that has not been rewritten would take the segment for one item.
    if lists.is_dynamic(x) and not is_prepared_for_segments(sys._getframe(1)):
        raise sizes.Undecided("it iterates over an axis whose size only the run knows")
    return iter(_unbind(x))


def _split(x: Tensor, split_size: Any = None, dim: int = 0, split_size_or_sections: Any = None) -> tuple[Any, ...]:
    size = as_numbers(split_size_or_sections if split_size is None else split_size)
    if has_segment(size):
        parts = lists.to_tensor(size)
        starts = parts.cumsum(0) - parts
        return tuple(lists.lazy(parts.shape[0], lambda at: x.narrow(dim, starts[at].item(), parts[at].item())))
    if isinstance(size, list | tuple):
        return tuple(shapes.split_with_sizes(x, size, dim))

    def part(at: Size) -> Tensor:
        return shapes.slice_of(x, dim, at * size, (at + 1) * size)

    if sizes.same(size, 1):
        return tuple(lists.lazy(x.shape[dim], lambda at: shapes.select(x, dim, at).unsqueeze(dim)))
    return tuple(lists.lazy(sizes.greatest((x.shape[dim] + size - 1) // size, 1), part))


def _chunk(input: Tensor, chunks: Size, dim: int = 0) -> tuple[Any, ...]:
    if isinstance(chunks, int):
        return tuple(shapes.chunk(input, chunks, dim))
    whole = input.shape[dim]
    return _split(input, 1 if sizes.same(whole, chunks) else (whole + chunks - 1) // chunks, dim)


def _numpy(x: Tensor, *arguments: Any, **options: Any) -> Any:
    known = value_of(x).known
    if known is None:
        raise Refusal(NO_NUMPY)
    with untraced():
        return known.numpy().copy()


def _to_numpy(x: Tensor, **_: Any) -> Any:
    return Integers(x.clone()) if x.dtype in (torch.int32, torch.int64) and value_of(x).known is None else _numpy(x)


def _to_list(x: Tensor) -> Any:
    return lists.to_list(x) if value_of(x).known is None else _numpy(x).tolist()


def _reshaping_in_place(name: str) -> Callable[..., Tensor]:
    def change(x: Tensor, *arguments: Any, **options: Any) -> Tensor:
        changed = getattr(alias_of(x), name)(*arguments, **options)
        # No branch or loop can change the shape of a tensor from outside it. There the variable is assigned instead.
        if not isinstance(x, Traced) or x.made_in is not graph().open[-1]:
            return changed
        own = alias_of(changed)
        with untraced():
            torch.utils.swap_tensors(x, own)
        return x

    return change


def as_numbers(argument: Any) -> Any:
    """With the numbers that integer tensors without axes hold."""
    if type(argument) in (list, tuple):
        return type(argument)(map(as_numbers, argument))
    is_number = isinstance(argument, torch.Tensor) and not argument.ndim and not argument.is_floating_point()
    return argument.item() if is_number else argument


def _get_item(x: Tensor, key: Any) -> Tensor:
    if complexes.is_complex(x):
        return Complex(*(indexing.get_item(part, key) for part in complexes.parts(x)))
    return indexing.get_item(x, key)


def _set_item(x: Tensor, key: Any, values: Any) -> None:
    if not complexes.is_complex(x):
        return indexing.set_item(x, key, values)
    for part, own in zip(complexes.parts(x), complexes.parts(values), strict=True):
        indexing.set_item(part, key, own)


def _instance_norm(input: Tensor, running_mean: Any = None, running_var: Any = None, **options: Any) -> Tensor:
    """PyTorch's own first asks whether the axes hold one element."""
    weight, bias, measures, eps = (options[name] for name in ("weight", "bias", "use_input_stats", "eps"))
    return torch.instance_norm(input, weight, bias, running_mean, running_var, measures, 0, eps, False)


def _has_pooling_options(
    padding: Any = 0, *others: Any, dilation: Any = 1, ceil_mode: Any = False, return_indices: Any = False, **_: Any
) -> bool:
    return bool(padding or others or dilation != 1 or ceil_mode or return_indices)


def _pooling(function: Callable[..., Tensor], reduce: Callable[..., Tensor], axes: int) -> Callable[..., Tensor]:
    def pool(input: Tensor, kernel_size: Any, stride: Any = None, *rest: Any, **options: Any) -> Tensor:
        kernel, strides = (list(one) if isinstance(one, Sequence) else [one] * axes for one in (kernel_size, stride))
        if not is_captured(kernel):
            return function(input, kernel_size, stride or kernel_size, *rest, **options)
        is_whole = all(map(sizes.same, kernel, input.shape[-axes:]))
        is_side_by_side = stride is None or all(map(sizes.same, kernel, strides))
        if _has_pooling_options(*rest, **options) or not (is_whole or is_side_by_side):
            raise Refusal("pooling by a size that only the run knows takes no other stride, and no other option")
        return windows.pool_by_size(reduce, axes, input, kernel)

    return pool


def _istft(
    input: Tensor, n_fft: int, hop_length: Any = None, win_length: Any = None, *rest: Any, **options: Any
) -> Any:
    """PyTorch's own takes no `length` that only the run knows."""
    return complexes.RULES["istft"](input, n_fft, hop_length, win_length, *rest, **options)


METHODS: dict[str, Callable[..., Any]] = {
    "__getitem__": _get_item,
    "__setitem__": _set_item,
    "__array__": _numpy,
    "numpy": _to_numpy,
    "tolist": _to_list,
    "contiguous": lambda x, **_: x if complexes.is_complex(x) else shapes.contiguous(x),
    "numel": shapes.numel,
    "nelement": shapes.numel,
    "unbind": _unbind,
    "split": _split,
    "chunk": _chunk,
    "new_tensor": lambda x, data, dtype=None, **_: _tensor(data, dtype or x.dtype),
    "equal": indexing.equal,
    "allclose": lambda *arguments, **options: torch.isclose(*arguments, **options).all().item(),
    "__contains__": lambda x, element: (x == element).any().item(),
    "requires_grad_": lambda x, *_, **__: x,
    "cuda": lambda x, *_, **__: x,
    **{f"{name}_": _reshaping_in_place(name) for name in RESHAPING},
}
STAND_INS: dict[Any, Callable[..., Any]] = {
    **{getattr(torch.Tensor, name): method for name, method in METHODS.items()},
    **{getattr(torch, name): METHODS[name] for name in ("unbind", "split", "chunk", "numel", "equal", "allclose")},
    **{function: _joining(function, False) for function in (torch.cat, torch.concat, torch.concatenate)},
    F.instance_norm: _instance_norm,
    **{getattr(F, name): _pooling(getattr(F, name), *how) for name, how in POOLS.items()},
    torch.istft: _istft,
    torch.linspace: factories.linspace,
    torch.stack: _joining(torch.stack, True),
    torch.tensor: _tensor,
    torch.as_tensor: _as_tensor,
    torch.arange: lambda *bounds, **options: torch.arange(*as_numbers(bounds), **options),
    torch.vstack: lambda tensors: _joining(torch.cat, False)(_each(torch.atleast_2d, tensors)),
}
# Inside PyTorch's own functions the mode below is switched off.
for _name in "__getitem__", "__setitem__", "contiguous":
    setattr(Traced, _name, METHODS[_name])
Traced.__iter__ = _iterate


def _each(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    segment = lists.as_segment(items) if has_segment(items) else None
    return lists.lazy(segment.count, lambda at: function(segment.item(at))) if segment else list(map(function, items))


class StandIns(TorchFunctionMode):
    """Has the stand-ins used also by code that has not been rewritten."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if function in STAND_INS:
            return STAND_INS[function](*unwrapped(arguments), **keywords)
        try:
            return function(*arguments, **keywords)
        except (sizes.Undecided, TypeError) as failure:
            # A tensor may stand for a size, as in `torch.zeros(lengths.max())`, which PyTorch asks for its value.
            # A first argument that has axes is the operand itself.
            first = 1 if arguments and isinstance(arguments[0], torch.Tensor) and arguments[0].ndim else 0
            numbers = {name: as_numbers(argument) for name, argument in keywords.items()}
            try:
                return function(*arguments[:first], *as_numbers(tuple(arguments[first:])), **numbers)
            except TypeError:
                raise failure from None
