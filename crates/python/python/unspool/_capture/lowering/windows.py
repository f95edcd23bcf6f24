"""Convolutions and pooling."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from .. import sizes
from ..graph import Size
from ..origin import Refusal
from ..tensor import Tensor, as_type, emit, value_of
from .rules import RULES, lowers

Numbers = Sequence[int]


def _each(numbers: Numbers, axes: int) -> list[int]:
    """One number may stand for all axes."""
    return [int(number) for number in numbers] * (axes // len(numbers))


def _window_counts(x: Tensor, spans: Numbers, strides: Numbers, pads: Numbers) -> list[Size]:
    axes = len(spans)
    padded = [size + before + after for size, before, after in zip(x.shape[2:], pads[:axes], pads[axes:], strict=True)]
    return [(size - span) // stride + 1 for size, span, stride in zip(padded, spans, strides, strict=True)]


def _spans(kernel: Numbers, dilations: Numbers) -> list[int]:
    return [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]


def _windowed(op: str, inputs: Sequence[Any], shape: Sequence[Size], **attributes: Any) -> Tensor:
    result = emit(op, inputs, inputs[0].dtype, shape, **attributes)
    sizes.measure(value_of(result))
    return result


@lowers("conv1d", "conv2d", "conv3d")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Numbers = (1,),
    padding: Numbers | str = (0,),
    dilation: Numbers = (1,),
    groups: int = 1,
) -> Tensor:
    if x.ndim < weight.ndim:
        return conv(x[None], weight, bias, stride, padding, dilation, groups).squeeze(0)
    axes = weight.ndim - 2
    strides, dilations = _each(stride, axes), _each(dilation, axes)
    spans = _spans(weight.shape[2:], dilations)
    if padding == "same":
        pads = [(span - 1) // 2 for span in spans] + [span // 2 for span in spans]
    else:
        pads = _each([0] if isinstance(padding, str) else padding, axes) * 2
    shape = [x.shape[0], weight.shape[0], *_window_counts(x, spans, strides, pads)]
    if value_of(weight).known is None:
        y = _conv_by_products(x, weight, spans, strides, dilations, pads, int(groups))
        return y if bias is None else y + bias[(..., *[None] * axes)]
    window = {"strides": strides, "dilations": dilations, "pads": pads, "group": int(groups)}
    return _windowed("Conv", [x, weight, bias], shape, **window)


def _conv_by_products(
    x: Tensor, weight: Tensor, spans: Numbers, strides: Numbers, dilations: Numbers, pads: Numbers, groups: int
) -> Tensor:
    """For filters that come from the data. A `Conv` cannot be batched if they differ between examples."""
    axes = len(spans)
    x = torch.nn.functional.pad(x, [amount for at in reversed(range(axes)) for amount in pads[at::axes]])
    for axis, (span, step, gap) in enumerate(zip(spans, strides, dilations, strict=True), 2):
        x = x.unfold(axis, span, step)[..., ::gap]
    places, taps = "xyz"[:axes], "uvw"[:axes]
    operands = x.unflatten(1, [groups, -1]), weight.unflatten(0, [groups, -1])
    return torch.einsum(f"ngi{places}{taps},goi{taps}->ngo{places}", *operands).flatten(1, 2)


@lowers("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Numbers = (1,),
    padding: Numbers = (0,),
    output_padding: Numbers = (0,),
    groups: int = 1,
    dilation: Numbers = (1,),
) -> Tensor:
    if x.ndim < weight.ndim:
        return conv_transpose(x[None], weight, bias, stride, padding, output_padding, groups, dilation).squeeze(0)
    strides, pads, extras, dilations = (_each(one, x.ndim - 2) for one in (stride, padding, output_padding, dilation))
    per_axis = zip(x.shape[2:], strides, _spans(weight.shape[2:], dilations), pads, extras, strict=True)
    lengths = [(size - 1) * step + span - 2 * pad + extra for size, step, span, pad, extra in per_axis]
    window = {"strides": strides, "dilations": dilations, "pads": pads * 2, "output_padding": extras, "group": groups}
    return emit("ConvTranspose", [x, weight, bias], x.dtype, [x.shape[0], weight.shape[1] * groups, *lengths], **window)


def _pool(op: str, axes: int, x: Tensor, window: Sequence[Numbers], ceil_mode: bool, **attributes: Any) -> Tensor:
    if x.ndim == axes + 1:
        return _pool(op, axes, x[None], window, ceil_mode, **attributes).squeeze(0)
    kernel, strides, pads, dilations = (_each(numbers or window[0], axes) for numbers in window)
    spans = _spans(kernel, dilations)
    counts = _window_counts(x, spans, strides, pads * 2)
    if ceil_mode:
        # One more window may hang over the end, if it starts before the padding there.
        overhangs = [pad + stride - 1 for pad, stride in zip(pads, strides, strict=True)]
        reaching = _window_counts(x, spans, strides, pads + overhangs)
        starting = _window_counts(x, [1] * axes, strides, pads + [0] * axes)
        counts = list(map(sizes.least, reaching, starting))
    attributes |= {"kernel_shape": kernel, "strides": strides, "pads": pads * 2, "dilations": dilations}
    return _windowed(op, [x], [*x.shape[:2], *counts], ceil_mode=int(ceil_mode), **attributes)


def max_pool(
    axes: int,
    x: Tensor,
    kernel: Numbers,
    stride: Numbers = (),
    padding: Numbers = (0,),
    dilation: Numbers = (1,),
    ceil_mode: bool = False,
) -> Tensor:
    return _pool("MaxPool", axes, x, [kernel, stride, padding, dilation], ceil_mode)


def average_pool(
    axes: int,
    x: Tensor,
    kernel: Numbers,
    stride: Numbers = (),
    padding: Numbers = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    if divisor_override:
        raise Refusal("pooling with `divisor_override` is not supported")
    window = [kernel, stride, padding, [1]]
    return _pool("AveragePool", axes, x, window, ceil_mode, count_include_pad=int(count_include_pad))


def _adaptive_windows(size: Size, count: Size) -> Tensor:
    """Which of an axis's places each of `count` windows holds."""
    places, windows = torch.arange(size), torch.arange(count)[:, None]
    return (places >= windows * size // count) & (places * count < (windows + 1) * size)


def _adaptive_lanes(x: Tensor, axis: int, count: Size, outside: float) -> tuple[Tensor, Tensor]:
    """One more axis, last, with the elements of each window; and their number."""
    holds = _adaptive_windows(x.shape[axis], count)
    return x.movedim(axis, -1)[..., None, :].where(holds, outside), holds.sum(-1)


def adaptive_average(x: Tensor, counts: Sequence[Size]) -> Tensor:
    for axis, count in enumerate(counts, -len(counts)):
        if sizes.same(count, 1):
            x = x.mean(axis, keepdim=True)
        elif not sizes.same(count, x.shape[axis]):
            lanes, widths = _adaptive_lanes(x, axis, count, 0)
            x = (lanes.sum(-1) / widths).movedim(-1, axis)
    return x


def adaptive_max(x: Tensor, counts: Sequence[Size]) -> tuple[Tensor, Tensor]:
    window = x.shape[-len(counts) :]
    places = torch.arange(math.prod(window)).reshape(window).expand(x.shape)
    for axis, count in enumerate(counts[::-1], 1):
        x, chosen = _adaptive_lanes(x, -axis, count, -math.inf)[0].max(-1)
        x, places = x.movedim(-1, -axis), places.gather(-axis, chosen.movedim(-1, -axis))
    return x, places


def _scaled(size: Size, scale: Any) -> Size:
    """With a whole scale, the runtime can see that the result is a multiple."""
    return size * int(scale) if scale == int(scale) else math.floor(size * scale)


def resample(mode: str, x: Tensor, counts: Sequence[Size] | None, *options: Any) -> Tensor:
    """`interpolate`, one axis at a time."""
    scales = options[-1]
    aligns_corners = mode == "linear" and options[0]
    for axis in range(2, x.ndim):
        size, scale = x.shape[axis], scales[axis - 2] if scales else None
        count = counts[axis - 2] if counts else _scaled(size, scale)
        places = torch.arange(count)
        step = as_type(size, torch.float32) / count if scale is None else 1 / scale
        if mode != "linear":
            x = x.index_select(axis, ((places + 0.5 * (mode == "exact")) * step).long().clamp_max(size - 1))
            continue
        if aligns_corners:
            places = places * (as_type(size - 1, torch.float32) / sizes.greatest(count - 1, 1))
        else:
            places = ((places + 0.5) * step - 0.5).clamp_min(0)
        below = places.long().clamp_max(size - 1)
        part = (places - below).to(x.dtype).reshape(-1, *[1] * (x.ndim - 1 - axis))
        x = x.index_select(axis, below) * (1 - part) + x.index_select(axis, (below + 1).clamp_max(size - 1)) * part
    return x


def pool_by_size(reduce: Any, axes: int, x: Tensor, kernel: Sequence[Size]) -> Tensor:
    """Windows side by side, whose size only the run knows, as in `max_pool1d(x, x.size(2))`."""
    for axis, size in enumerate(kernel, x.ndim - axes):
        count = 1 if sizes.same(size, x.shape[axis]) else x.shape[axis] // size
        x = reduce(x.narrow(axis, 0, count * size).unflatten(axis, [count, size]), axis + 1)
    return x


@lowers("col2im")
def overlap_and_add(
    x: Tensor, size: Sequence[Size], kernel: Numbers, dilation: Numbers, padding: Numbers, stride: Numbers
) -> Tensor:
    """`fold`: each element is added at the place that `unfold` would have taken it from."""
    (height, width), area = size, math.prod(_each(kernel, 2))
    # Counted from 1, so that all of the padding is at place 0.
    image = torch.arange(1, height * width + 1).reshape(1, height, width)
    places = patches(image, kernel, dilation, padding, stride).flatten()
    pieces = x.unflatten(-2, [-1, area]).flatten(-2)
    sums = x.new_zeros(*pieces.shape[:-1], height * width + 1).index_add(-1, places, pieces)
    return sums[..., 1:].unflatten(-1, [height, width])


@lowers("im2col")
def patches(x: Tensor, kernel: Numbers, dilation: Numbers, padding: Numbers, stride: Numbers) -> Tensor:
    kernel, dilation, padding, stride = (_each(numbers, 2) for numbers in (kernel, dilation, padding, stride))
    x = torch.nn.functional.pad(x, [padding[1], padding[1], padding[0], padding[0]])
    for span, step, gap in zip(_spans(kernel, dilation), stride, dilation, strict=True):
        x = x.unfold(-2, span, step)[..., ::gap]
    return x.flatten(-4, -3).movedim(-3, -1).flatten(-4, -2)


for _axes, _linear in enumerate(["linear", "bilinear", "trilinear"], 1):
    RULES[f"upsample_nearest{_axes}d.vec"] = functools.partial(resample, "nearest")
    RULES[f"_upsample_nearest_exact{_axes}d.vec"] = functools.partial(resample, "exact")
    RULES[f"upsample_{_linear}{_axes}d.vec"] = functools.partial(resample, "linear")
    RULES[f"max_pool{_axes}d"] = functools.partial(max_pool, _axes)
    RULES[f"avg_pool{_axes}d"] = functools.partial(average_pool, _axes)
    RULES[f"adaptive_avg_pool{_axes}d"] = adaptive_average
    RULES[f"adaptive_max_pool{_axes}d"] = adaptive_max
