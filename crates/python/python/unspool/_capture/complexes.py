"""Complex tensors, as pairs of real ones, for spectra and for diagonal recurrences."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from . import sizes
from .graph import Size
from .lowering.rules import axis_of, with_size
from .lowering.shapes import type_asked_for
from .origin import Refusal
from .tensor import Complex, Tensor, emit, traced

# Operators that do the same to both parts.
LINEAR = """alias cat clone contiguous copy_ cumsum detach expand expand_as flatten flip gather index index_select mean
    movedim mT narrow neg new_zeros numpy_T pad permute repeat reshape roll select slice squeeze stack sum t transpose
    unflatten unsqueeze view where zero_ zeros zeros_like empty empty_like new_empty""".split()
# Products, which are linear in each of two operands.
BILINEAR = "mul matmul mm bmm mv outer".split()


def is_complex(thing: Any) -> bool:
    dtype = thing.dtype if isinstance(thing, torch.Tensor) else thing
    return isinstance(thing, complex) or isinstance(dtype, torch.dtype) and dtype.is_complex


def parts(x: Any) -> tuple[Any, Any]:
    if isinstance(x, Complex):
        return x.parts
    if not isinstance(x, torch.Tensor):
        return (x.real, x.imag) if isinstance(x, complex) else (x, 0)
    # The graph holds a complex weight with one more axis.
    return traced(x).unbind(-1) if is_complex(x) else (x, torch.zeros_like(x))


def on_both(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Complex:
    """Calls a linear function with the real parts of its floats, and then with the imaginary ones."""

    def part(which: int, thing: Any) -> Any:
        if isinstance(thing, torch.dtype):
            return thing.to_real()
        is_split = is_complex(thing) or isinstance(thing, torch.Tensor) and thing.is_floating_point()
        return parts(thing)[which] if is_split else thing

    calls = [pytree.tree_map(functools.partial(part, which), (arguments, keywords)) for which in (0, 1)]
    return Complex(*(function(*given, **named) for given, named in calls))


def _product(function: Callable[[Any, Any], Tensor], a: Any, b: Any) -> Complex:
    if not is_complex(a):
        return Complex(*(function(a, part) for part in parts(b)))
    if not is_complex(b):
        return Complex(*(function(part, b) for part in parts(a)))
    (p, q), (r, s) = parts(a), parts(b)
    return Complex(function(p, r) - function(q, s), function(p, s) + function(q, r))


def _einsum(equation: str, operands: Any, path: Any = None) -> Complex:
    """Splits the first complex operand. Each of the two products comes back here for the next."""
    at = next(position for position, x in enumerate(operands) if is_complex(x))
    real, imaginary = (
        torch.einsum(equation, *operands[:at], part, *operands[at + 1 :]) for part in parts(operands[at])
    )
    return real + imaginary * 1j


def _add(sign: int, a: Any, b: Any, alpha: Any = 1) -> Complex:
    b = b if sizes.same(alpha, 1) else b * alpha
    pairs = zip(parts(a), parts(b), strict=True)
    return Complex(*torch.broadcast_tensors(*(x + y if sign > 0 else x - y for x, y in pairs)))


def _squared_length(x: Any) -> Any:
    real, imaginary = parts(x)
    return real * real + imaginary * imaginary


def _conjugate(x: Any) -> Any:
    return x.conjugate() if isinstance(x, complex) else Complex(parts(x)[0], -parts(x)[1])


def _divide(a: Any, b: Any) -> Complex:
    return _product(torch.mul, a, _conjugate(b)) / _squared_length(b) if is_complex(b) else _product(torch.div, a, b)


def _polar(length: Tensor, angle: Tensor) -> Complex:
    return Complex(length * angle.cos(), length * angle.sin())


def _to(x: Tensor, *arguments: Any, dtype: torch.dtype | None = None, **_: Any) -> Any:
    wanted = type_asked_for(x, *arguments, dtype)
    return Complex(*(part.to(wanted.to_real()) for part in parts(x))) if wanted.is_complex else parts(x)[0].to(wanted)


def _fitted(x: Tensor, axis: int, size: Size) -> Tensor:
    """Cut, or padded with zeros."""
    return torch.nn.functional.pad(x, [0, 0] * (x.ndim - 1 - axis) + [0, size - x.shape[axis]])


def _fourier(
    x: Any, n: Size = None, dim: int = -1, norm: str | None = None, *, is_inverse: bool = False, is_half: bool = False
) -> Complex:
    axis = axis_of(x, dim)
    n = x.shape[axis] if n is None else n
    signal = _fitted(torch.stack(parts(x), -1) if is_complex(x) else x[..., None], axis, n)
    shape = [*with_size(x.shape, axis, n // 2 + 1 if is_half else n), 2]
    inputs = [signal, None, sizes.scalar(axis)]
    spectrum = emit("DFT", inputs, signal.dtype, shape, inverse=int(is_inverse), onesided=int(is_half))
    exponent = {"forward": -1.0, "ortho": -0.5}.get(norm or "", 0) * (-1 if is_inverse else 1)
    return Complex(*(spectrum * n**exponent if exponent else spectrum).unbind(-1))


def _real_signal(x: Any, n: Size = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """`irfft`: each bin counts for its mirror image too, but for the first and the middle one."""
    axis = axis_of(x, dim)
    n = 2 * (x.shape[axis] - 1) if n is None else n
    bins = torch.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - 1 - axis))
    copies = (2 * bins <= n).float() + ((bins > 0) & (2 * bins < n))
    return _fourier(x * copies, n, axis, norm, is_inverse=True).parts[0]


def _window(n_fft: int, length: int | None, window: Tensor | None) -> Tensor:
    length = length or n_fft
    margins = [(n_fft - length) // 2, (n_fft - length + 1) // 2]
    return torch.nn.functional.pad(torch.ones(length) if window is None else window, margins)


def _stft(
    x: Tensor,
    n_fft: int,
    hop: int | None = None,
    length: int | None = None,
    window: Tensor | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Any:
    if align_to_window:
        raise Refusal("`align_to_window` is not supported")
    frames = x.unfold(-1, n_fft, hop or n_fft // 4) * _window(n_fft, length, window)
    spectrum = _fourier(frames, norm="ortho" if normalized else None, is_half=onesided is not False).transpose(-1, -2)
    return spectrum if return_complex else torch.stack(spectrum.parts, -1)


def _istft(
    x: Any,
    n_fft: int,
    hop: int | None = None,
    window_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Size = None,
    return_complex: bool = False,
) -> Tensor:
    if return_complex or x.shape[-2] != n_fft // 2 + 1:
        raise Refusal("`istft` is supported only for real signals")
    hop, window = hop or n_fft // 4, _window(n_fft, window_length, window)
    frames = _real_signal(x.transpose(-1, -2), n_fft, -1, "ortho" if normalized else None) * window
    count, margin = frames.shape[-2], n_fft // 2 * center
    places = (torch.arange(count)[:, None] * hop + torch.arange(n_fft)).flatten()

    def overlapped(pieces: Tensor) -> Tensor:
        return pieces.new_zeros(*pieces.shape[:-2], n_fft + hop * (count - 1)).index_add(-1, places, pieces.flatten(-2))

    signal = (overlapped(frames) / overlapped(window.square().expand(count, -1)))[..., margin:]
    return _fitted(signal, signal.ndim - 1, signal.shape[-1] - margin if length is None else length)


# These make complex tensors of real ones.
SOURCES: dict[str, Callable[..., Any]] = {
    "complex": lambda real, imaginary: Complex(*torch.broadcast_tensors(real.clone(), imaginary.clone())),
    "polar": _polar,
    "view_as_complex": lambda x: Complex(*x.unbind(-1)),
    "fft_fft": _fourier,
    "fft_ifft": functools.partial(_fourier, is_inverse=True),
    "fft_rfft": functools.partial(_fourier, is_half=True),
    "stft": _stft,
}
RULES: dict[str, Callable[..., Any]] = SOURCES | {
    "real": lambda x: parts(x)[0],
    "imag": lambda x: parts(x)[1],
    "view_as_real": lambda x: torch.stack(parts(x), -1),
    "abs": lambda x: _squared_length(x).sqrt(),
    "angle": lambda x: torch.atan2(*parts(x)[::-1]),
    "exp": lambda x: _polar(parts(x)[0].exp(), parts(x)[1]),
    "log": lambda x: Complex(_squared_length(x).log() / 2, x.angle()),
    "pow": lambda x, exponent: (exponent * (x.log() if torch.is_tensor(x) else math.log(x))).exp(),
    "add": functools.partial(_add, 1),
    "sub": functools.partial(_add, -1),
    "rsub": lambda a, b, alpha=1: _add(-1, b, a, alpha),
    "div": _divide,
    "reciprocal": lambda x: _conjugate(x) / _squared_length(x),
    "linear": lambda x, weight, bias=None: x @ weight.t() + (0 if bias is None else bias),
    "einsum": _einsum,
    "fft_irfft": _real_signal,
    "istft": _istft,
    "lift_fresh": lambda x: Complex(*(part.clone() for part in parts(x))),
    "ones_like": lambda x, **_: torch.zeros_like(x) + 1,
    "mul_": lambda x, other: x.copy_(x * other),
    "add_": lambda x, other, alpha=1: x.copy_(_add(1, x, other, alpha)),
    **dict.fromkeys(("conj", "_conj", "conj_physical"), _conjugate),
    **dict.fromkeys(("to", "_to_copy", "type_as"), _to),
    **dict.fromkeys(("resolve_conj", "resolve_neg"), lambda x: x),
}


def is_concerned(op: Any, arguments: Any, keywords: Any) -> bool:
    return op.overloadpacket.__name__ in SOURCES or any(map(is_complex, pytree.tree_leaves((arguments, keywords))))


def lower(op: Any, arguments: Any, keywords: Any) -> Any:
    name = op.overloadpacket.__name__
    if name in RULES:
        return RULES[name](*arguments, **keywords)
    if name in BILINEAR:
        return _product(getattr(torch, name), *arguments)
    if name in LINEAR and not any(isinstance(argument, float) and argument for argument in arguments):
        result = on_both(op, *arguments, **keywords)
        return arguments[0] if op._schema.is_mutable else result
    raise Refusal(f"{op} is not supported on complex tensors")
