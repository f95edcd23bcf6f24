"""Products, normalisation and attention."""

import math
import string
from collections.abc import Sequence
from typing import Any

import torch

from ..graph import Size
from ..origin import Refusal
from ..tensor import Tensor, emit
from .rules import RULES, broadcast, lowers


@lowers("matmul", "mm", "bmm", "mv", "dot", "vdot", "linalg_matmul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    columns = b.shape[-1:] if b.ndim > 1 else ()
    return emit("MatMul", [a, b], a.dtype, [*broadcast(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns])


@lowers("linear")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = matmul(x, weight.t())
    return product if bias is None else product + bias


@lowers("addmm", "baddbmm", "addmv")
def add_product(x: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    product = matmul(a, b) if alpha == 1 else matmul(a, b) * alpha
    return product.add(x, alpha=beta) if beta else product


@lowers("bilinear")
def bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = einsum("...oj,...j->...o", [einsum("...i,oij->...oj", [a, weight]), b])
    return product if bias is None else product + bias


@lowers("einsum")
def einsum(equation: str, operands: Sequence[Tensor], path: Any = None) -> Tensor:
    terms, result = _spelled_out(equation, [x.ndim for x in operands])
    lettered = [pair for term, x in zip(terms, operands, strict=True) for pair in zip(term, x.shape, strict=True)]
    shape = [broadcast(*([size] for own, size in lettered if own == letter))[0] for letter in result]
    return emit("Einsum", operands, operands[0].dtype, shape, equation=f"{','.join(terms)}->{result}")


def _spelled_out(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """The term of each operand and that of the result, with letters in place of "..."."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    counts = [
        rank - len(term.replace("...", "")) if "..." in term else 0 for term, rank in zip(terms, ranks, strict=True)
    ]
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)[: max(counts)]
    # As in broadcasting, an operand with fewer such axes has the last ones.
    terms = [term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, counts, strict=True)]
    if arrow:
        return terms, result.replace("...", spare)
    used_once = sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1)
    return terms, spare + "".join(used_once)


@lowers("tensordot")
def tensordot(a: Tensor, b: Tensor, own: Sequence[int], other: Sequence[int]) -> Tensor:
    count = len(own)
    a, b = a.movedim(list(own), list(range(-count, 0))), b.movedim(list(other), list(range(count)))
    rows, columns, inner = a.shape[: a.ndim - count], b.shape[count:], math.prod(b.shape[:count])
    return matmul(a.reshape(*rows, inner), b.reshape(inner, math.prod(columns))).reshape([*rows, *columns])


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int = 0) -> Tensor:
    spread = (..., *[None] * trailing)
    x = x if weight is None else x * weight[spread]
    return x if bias is None else x + bias[spread]


@lowers("layer_norm")
def layer_norm(
    x: Tensor, shape: Sequence[Size], weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Any:
    inputs = [x, x.new_ones(shape) if weight is None else weight, *([] if bias is None else [bias])]
    return emit("LayerNormalization", inputs, x.dtype, x.shape, axis=-len(shape), epsilon=float(eps))


@lowers("rms_norm")
def rms_norm(x: Tensor, shape: Sequence[Size], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    mean = x.square().mean(list(range(-len(shape), 0)), keepdim=True)
    return _affine(x * (mean + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt(), weight, None)


@lowers("group_norm")
def group_norm(x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any) -> Tensor:
    grouped = x.unflatten(1, [groups, -1])
    axes = list(range(2, grouped.ndim))
    centred = grouped - grouped.mean(axes, keepdim=True)
    scaled = centred * (centred.square().mean(axes, keepdim=True) + eps).rsqrt()
    return _affine(scaled.flatten(1, 2), weight, bias, x.ndim - 2)


@lowers("batch_norm")
def batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, measures: bool, _: Any, eps: float, *__: Any
) -> Any:
    if measures:
        axes = [0, *range(2, x.ndim)]
        mean, variance = x.mean(axes), x.var(axes, correction=0)
    weight = torch.ones_like(mean) if weight is None else weight
    bias = torch.zeros_like(mean) if bias is None else bias
    return emit("BatchNormalization", [x, weight, bias, mean, variance], x.dtype, x.shape, epsilon=float(eps))


@lowers("instance_norm")
def instance_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, measures: bool, _: Any, eps: float, *__: Any
) -> Any:
    if measures:
        return group_norm(x, x.shape[1], weight, bias, eps)
    return batch_norm(x, weight, bias, mean, variance, False, None, eps)


@lowers("_weight_norm")
def weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Tensor:
    others = [axis for axis in range(direction.ndim) if axis != dim]
    return direction * (length / (direction.norm(2, others, keepdim=True) if others else direction.abs()))


@lowers("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout", "dropout_", "feature_dropout_")
def dropout(x: Tensor, probability: float, train: bool) -> Tensor:
    if train and probability:
        raise Refusal("this dropout is random in evaluation mode too; pass it `training=self.training`")
    return x


@lowers("scaled_dot_product_attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = matmul(query, key.transpose(-1, -2)) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    if attn_mask is None:
        return matmul(dropout(scores.softmax(-1), dropout_p, True), value)
    scores = scores.masked_fill(~attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    # A query that may see nothing gets zeros.
    weights = scores.softmax(-1).masked_fill(scores.amax(-1, keepdim=True) == -math.inf, 0)
    return matmul(dropout(weights, dropout_p, True), value)


@lowers("nll_loss_nd", "nll_loss")
def nll_loss(
    x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = 1, ignored: int = -100
) -> Tensor:
    """`reduction` is 0 for none, 1 for the mean and 2 for the sum."""
    axis = min(x.ndim - 1, 1)
    is_counted = target != ignored
    target = target * is_counted
    weights = is_counted if weight is None else weight[target] * is_counted
    losses = (-x.gather(axis, target.unsqueeze(axis)).squeeze(axis) * weights).where(is_counted, 0)
    return losses if reduction == 0 else losses.sum() / (weights.sum() if reduction == 1 else 1)


@lowers("cross_entropy_loss")
def cross_entropy(x: Tensor, target: Tensor, *options: Any) -> Tensor:
    if target.is_floating_point() or any(options[3:]):
        raise Refusal("`cross_entropy` is supported only for classes, without smoothing")
    return nll_loss(x.log_softmax(min(x.ndim - 1, 1)), target, *options[:3])


RULES["cdist"] = lambda a, b, p=2, mode=None: (a[..., None, :] - b[..., None, :, :]).norm(p, -1)
RULES["trace"] = lambda x: x.diagonal().sum()
RULES["outer"] = RULES["ger"] = lambda a, b: a[:, None] * b
RULES["inner"] = lambda a, b: tensordot(a, b, [-1], [-1]) if a.ndim and b.ndim else a * b
RULES["prelu"] = lambda x, weight: x.where(x >= 0, _affine(x, weight, None, max(x.ndim - 2, 0)).reshape(x.shape))
RULES["glu"] = lambda x, dim=-1: x.chunk(2, dim)[0] * x.chunk(2, dim)[1].sigmoid()
